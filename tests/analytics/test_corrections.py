"""Corrections and audits of stored tracks whose true crossings are known."""

import json
from collections import Counter
from contextlib import closing
from itertools import pairwise

import numpy as np
import pytest

from barreleye import BarreleyeError
from barreleye.analytics.audit import finalize_audits, read_audit_results, sample_segments
from barreleye.analytics.audit_statistics import estimate_shortfall, match_times
from barreleye.analytics.catalog import read_camera, replace_shapes, save_shapes
from barreleye.analytics.corrections import EventKey
from barreleye.analytics.counting import DIRECTIONS, ENTER, IN, Shape
from barreleye.analytics.paths import UNITS, encode_path
from barreleye.analytics.recount import iter_periods
from barreleye.analytics.review_queue import delete_correction, read_review_queue, save_correction
from barreleye.storage.database import Database

LINE = [[100, 100], [100, 0]]  # `in` is to the right
ZONES = {
    name: [[x, 0], [x + 20, 0], [x + 20, 100], [x, 100]]
    for name, x in (("a", 20), ("b", 120), ("c", 170))
}
DURATION = 7200


class Road:
    """A camera whose objects, 10 pixels wide, move right at 20 pixels a second."""

    def __init__(self, database):
        self.database, self.request_count = database, 0
        with database.begin_transaction() as db:
            db.execute("INSERT INTO cameras (id, name, width, height) VALUES (1, 'cam', 240, 240)")
            db.execute(
                "INSERT INTO segments (camera_id, start_time, end_time, status) "
                "VALUES (1, 0, ?, 'ok')",
                (DURATION,),
            )
        self.draw_shapes(LINE)

    @property
    def camera(self):
        return read_camera(self.database, 1)

    def draw_shapes(self, line, zones=()):
        shapes = [Shape(0, "line", "door", np.array(line, float))]
        shapes += [Shape(0, "zone", name, np.array(ZONES[name], float)) for name in zones]
        ids = {(shape.kind, shape.name): shape.id for shape in self.camera.shapes}
        save_shapes(self.database, self.camera, shapes, ids, 0)

    def add_track(self, number, crossing_time, y=50, score=0.9):
        samples = np.array([(t, t, 20 * t, y, 10, 0, 0) for t in np.arange(0, 11.5, 0.5)])
        path, start = encode_path(np.rint(samples / UNITS).astype(int)), crossing_time - 5
        with self.database.begin_transaction() as db:
            db.execute(
                "INSERT INTO tracks (camera_id, start_time, end_time, number, label, state, "
                "is_resumed, score, path) VALUES (1, ?, ?, ?, 'car', 1, 0, ?, ?)",
                (start, start + 11, number, score, path),
            )

    def read_queue(self, selection="all"):
        periods = iter_periods(self.database, self.camera, 0, DURATION)
        return read_review_queue(periods, selection, None, False, 100).events

    def correct(self, action, track, name="door", label=None, time=None):
        [shape_id] = [shape.id for shape in self.camera.shapes if shape.name == name]
        keys = (
            e.key for e in self.read_queue() if (e.key.shape_id, e.key.track) == (shape_id, track)
        )
        key = EventKey(shape_id, IN, 0, time) if action == "add" else next(keys)
        self.request_count += 1
        save_correction(self.database, self.camera, str(self.request_count), action, key, label)
        return str(self.request_count)

    def count_events(self, camera=None, edges=(0, DURATION), field="events"):
        camera = camera or self.camera
        names = {shape.id: shape.name for shape in camera.shapes}
        return Counter(
            " ".join(filter(None, (names.get(origin_id), names[id], DIRECTIONS[direction], label)))
            for start, end in pairwise(edges)
            for period in iter_periods(self.database, camera, start, end)
            for id, origin_id, direction, label in getattr(period, field)[
                ["shape_id", "origin_id", "direction", "label"]
            ].tolist()
        )


@pytest.fixture
def road(tmp_path):
    with closing(Database(tmp_path / "barreleye.db")) as database:
        yield Road(database)


def test_corrections_survive_moving_and_flipping_the_line(road):
    for number, score in enumerate([0.9, 0.4, 0.6, 0.5], 1):
        road.add_track(number, 1200 * number - 0.1, score=score)
    assert [event.key.track for event in road.read_queue()] == [2, 4, 3, 1]
    road.correct("reject", 3)
    road.correct("relabel", 2, label="bus")
    road.correct("confirm", 1)
    road.correct("add", 0, label="bicycle", time=60.0)
    assert [event.key.track for event in road.read_queue("unreviewed")] == [4]
    assert road.count_events(field="raw_events") == {"door in car": 4}
    expected = {"door in car": 2, "door in bus": 1, "door in bicycle": 1}
    assert road.count_events() == expected
    # The rejected crossing moves past 3600, where one recount ends and the next starts.
    moved = np.add(LINE, (40, 0))
    in_report = replace_shapes(road.camera, [Shape(0, "line", "door", moved)])
    assert road.count_events(in_report, (0, 3600, DURATION)) == expected
    road.draw_shapes(moved[::-1])
    flipped = {key.replace(" in ", " out "): count for key, count in expected.items()}
    assert road.count_events(edges=(0, 3600, DURATION)) == flipped


def test_the_later_of_two_contradictory_corrections_applies_until_it_is_undone(road):
    road.add_track(1, 10)
    road.correct("reject", 1)
    assert road.read_queue("contradictory") == []
    request_key = road.correct("confirm", 1)
    [event] = road.read_queue("contradictory")
    assert [row.action for row in event.history] == ["reject", "confirm"]
    assert road.count_events() == {"door in car": 1}
    delete_correction(road.database, road.camera, request_key)
    assert (road.count_events(), road.read_queue("contradictory")) == ({}, [])


def test_an_added_event_is_not_doubled_when_a_longer_line_counts_it(road):
    road.add_track(1, 10)
    road.add_track(2, 10.5, y=150)  # passes the end of the line
    road.correct("add", 0, label="car", time=10.2)
    assert road.count_events() == {"door in car": 2}
    road.draw_shapes([[100, 200], [100, 0]])
    assert road.count_events() == {"door in car": 2}
    road.correct("reject", 1)
    road.draw_shapes([[100, 200], [100, 100]])
    assert [event.status for event in road.read_queue()] == ["confirmed", "orphaned"]


def test_a_rejected_entry_takes_its_exit_and_shortens_the_movement(road):
    road.draw_shapes(LINE, "abc")
    road.add_track(1, 10)
    road.correct("relabel", 1, label="van")
    assert road.count_events()["a c enter van"] == 1
    road.correct("reject", 1, "c")
    names = ["door in", "a enter", "a leave", "a b enter", "b leave"]
    assert road.count_events() == {f"{name} van": 1 for name in names}
    road.correct("reject", 1, "a")
    names = ["door in", "b enter", "b leave", "b unassigned"]
    assert road.count_events() == {f"{name} van": 1 for name in names}
    [period] = iter_periods(road.database, road.camera, 0, 60)
    assert (len(period.zone_visits), len(period.raw_zone_visits)) == (1, 3)


@pytest.mark.parametrize(
    ("action", "key", "message"),
    [
        ("reject", EventKey(1, IN, 7, 10.0), "no longer exists"),
        ("add", EventKey(1, IN, 0, DURATION + 5.0), "nothing was counted"),
        ("add", EventKey(1, ENTER, 0, 10.0), "no zone with the id 1"),
    ],
)
def test_an_impossible_correction_is_rejected(road, action, key, message):
    road.add_track(1, 10)
    with pytest.raises(BarreleyeError, match=message):
        save_correction(road.database, road.camera, "1", action, key, "car")


def store_audit(road, segments, true_times):
    """Store `segments` with the marks of a user who sees every crossing, 0.6 seconds late."""
    with road.database.begin_transaction() as db:
        db.execute(
            "INSERT INTO audits VALUES (1, 1, 0, ?, 60, 0, 0, ?, NULL)",
            (DURATION, json.dumps({1: LINE})),
        )
        for *_, first, last in segments:
            marks = [[1, "in", time + 0.6] for time in true_times if first <= time + 0.6 < last]
            row = *_, first, last, json.dumps(marks)
            db.execute("INSERT INTO audit_segments VALUES (NULL, 1, ?, ?, ?, ?, ?)", row)


def test_an_audit_of_all_the_video_gives_the_exact_errors(road):
    true_times = [599.8, *range(700, 7000, 700)]  # the first is marked in the next segment
    for number, time in enumerate([*true_times[:-3], 100, 200], 1):
        road.add_track(number, time)
    store_audit(road, sample_segments([(0, DURATION)], 600, 99), true_times)
    road.correct("reject", 8)
    both, inward, outward = read_audit_results(road.database, road.camera)
    assert (inward.precision, inward.recall) == pytest.approx((7 / 9, 7 / 10))
    assert (inward.raw_count, inward.corrected_count, inward.true_count) == (9, 8, (10, 10, 10))
    assert (inward.raw_error, inward.corrected_error) == ((-1, -1, -1), (-2, -2, -2))
    assert (both.audited_seconds, both.manual_count, outward.precision) == (DURATION, 10, None)

    road.draw_shapes(LINE[::-1])
    flipped = read_audit_results(road.database, road.camera)
    assert [result.true_count.value for result in flipped] == [10, 0, 10]
    finalize_audits(road.database, road.camera, DURATION)
    with road.database.begin_transaction() as db:
        db.execute("DELETE FROM tracks")
    assert read_audit_results(road.database, road.camera) == flipped
    road.draw_shapes(np.add(LINE, 5))
    assert read_audit_results(road.database, road.camera) == []


def test_a_sample_is_scaled_to_the_whole_period(road):
    true_times = np.arange(30, DURATION, 60.0)
    for number, time in enumerate(true_times[::2], 1):  # half are missed
        road.add_track(number, time)
    store_audit(road, sample_segments([(0, DURATION)], 120, 10), true_times.tolist())
    result = read_audit_results(road.database, road.camera)[0]
    assert (result.audited_seconds, result.recall, result.raw_count) == (1200, 0.5, 60)
    assert (
        100 < result.true_count.low < result.true_count.value == 120 < result.true_count.high < 140
    )


def test_marks_are_paired_so_that_the_most_events_match():
    is_event_matched, is_mark_matched = match_times(np.array([0, 1.5, 9]), np.array([1.4, 3.2]))
    assert (is_event_matched.tolist(), is_mark_matched.all()) == ([True, True, False], True)


@pytest.mark.parametrize("cluster_size", [1, 3])
def test_the_interval_contains_the_true_error(cluster_size):
    rng, hit_count = np.random.default_rng(0), 0
    for _ in range(1000):
        clusters = rng.poisson(np.array([[0.8], [0.3]]) / cluster_size, (2, 200))
        missed, false = clusters + rng.poisson(clusters * (cluster_size - 1))
        _, low, high = estimate_shortfall(missed[:20], false[:20], 0.1)
        hit_count += low <= (missed - false).sum() <= high
    assert 930 <= hit_count <= 970


def test_a_new_class_does_not_apply_to_a_later_track_with_the_same_number(road):
    for crossing_time in (1000, 1200):
        road.add_track(77, crossing_time)
    road.correct("relabel", 77, label="bus")
    events = [event for event in road.read_queue() if event.key.track == 77]
    assert [(event.label, len(event.history)) for event in events] == [("bus", 1), ("car", 0)]
