"""Synthetic detection files through `track`, with their expected counts."""

import csv
import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from analytics.scenes import (
    MovingObject,
    get_track_ids,
    make_config,
    make_rectangle,
    simulate_detections,
)
from support import make_camera, read_jsonl

import barreleye
from barreleye.analytics.tracker import Tracker

POLE, CEILING = make_camera(90, height=7), make_camera(90)


def track_scene(directory, camera, moving_objects, times, **layout):
    """Return the outcome, the events and the nonzero totals of the CSV by series."""
    config, path = make_config(camera, **layout), directory / "detections.jsonl"
    frames = simulate_detections(camera, make_config(camera), moving_objects, times)
    path.write_text("".join(json.dumps(frame.to_record()) + "\n" for frame in frames))
    shapes = {kind: getattr(config, kind) for kind in layout}
    outcome, totals = barreleye.track(path, directory / "out", interval="1d", **shapes), Counter()
    with (directory / "out/counts.csv").open() as file:
        for row in csv.DictReader(file):
            totals[row["kind"], row["name"], row["direction"]] += int(row["count"] or 0)
    return outcome, read_jsonl(directory / "out/events.jsonl"), +totals


def test_a_junction_has_one_movement_for_each_vehicle(tmp_path):
    zones = {
        "west": make_rectangle(-9, -6, -8, 6),
        "center": make_rectangle(-2, -6, 0, 6),
        "east": make_rectangle(8, -6, 9, 6),
    }
    # Each of the first four arrives where the previous one has departed.
    cars = [
        MovingObject("car", [(start, -16 * sign, sign), (start + 4, 16 * sign, sign)])
        for start, sign in ((0, 1), (5, -1), (11, 1), (23, -1))
    ]
    u_turn = [(28, -16, 2), (31, -5, 2), (32, -4, 0), (33, -5, -2), (36, -16, -2)]
    cars += [MovingObject("car", u_turn), MovingObject("car", [(34, 16, 4), (36, 4, 4)])]
    outcome, events, totals = track_scene(tmp_path, POLE, cars, np.arange(0, 38, 0.25), zones=zones)
    expected = {("west", "east"): 2, ("east", "west"): 2, ("west", "west"): 1}
    assert outcome.tracks == {"car": 6}
    assert {key[1:]: count for key, count in totals.items() if key[0] == "movement"} == expected
    assert Counter((e["from"], e["zone"]) for e in events if "from" in e) == expected
    assert outcome.movements["clip.mp4"] == {"west": {"east": 2, "west": 1}, "east": {"west": 2}}
    assert outcome.unassigned == {"clip.mp4": {"east": 1}}
    assert [e["zone"] for e in events if e["event"] == "unassigned"] == ["east"]
    assert totals["zone", "east", "unassigned"] == 1 and totals["zone", "center", "enter"] == 4


def test_people_who_pass_one_way_are_separate_tracks(tmp_path):
    people = [MovingObject("person", [(t, 0.8, 0), (t + 2, -0.8, 0)]) for t in (0, 3, 9, 29)]
    times, lines = np.arange(0, 32, 0.2), {"door": [(0, 4), (0, -4)]}
    outcome, _, totals = track_scene(tmp_path, CEILING, people, times, lines=lines)
    assert outcome.tracks == {"person": 4} and totals == {("line", "door", "in"): 4}


BAY = {"bays": {"a": make_rectangle(5, 0, 10, 2.5)}, "zones": {"lot": make_rectangle(4, -1, 11, 9)}}


def test_a_car_that_parks_where_another_has_left_is_a_new_track(tmp_path):
    cars = [
        MovingObject("car", [(0, 7.5, 1.25), (8, 7.5, 1.25), (11, -2, 1.25)]),
        MovingObject("car", [(16, -2, 1.25), (19, 7.5, 1.25), (25, 7.5, 1.25)]),
    ]
    _, events, _ = track_scene(tmp_path, POLE, cars, np.arange(0, 25, 0.5), **BAY)
    actual = [(event["event"], event["track"]) for event in events if "bay" in event]
    assert actual == [("taken", 1), ("freed", 1), ("taken", 2)]


def test_images_three_minutes_apart_give_bays_and_occupancy_dated_by_their_evidence(tmp_path):
    parked = MovingObject("car", [(530, 7.5, 1.25), (1810, 7.5, 1.25)], hidden=[(1000, 1100)])
    passing = MovingObject("car", [(2699, 7.5, 1.25), (2701, 7.5, 1.25)])
    times = np.arange(0, 3600, 180.0)
    _, events, totals = track_scene(tmp_path, POLE, [parked, passing], times, **BAY)
    assert sorted((event["time"], event["event"]) for event in events) == [
        (540, "enter"),
        (540, "taken"),
        (1980, "freed"),
        (1980, "leave"),
        (2700, "enter"),
        (2880, "leave"),
    ]
    assert totals["zone", "lot", "peak"] == totals["bay", "", "peak"] == 1


def track_people(people, seconds):
    tracker, times = Tracker(), np.arange(0, seconds, 0.25)
    return list(
        map(tracker.update, simulate_detections(CEILING, make_config(CEILING), people, times))
    )


def test_a_missed_person_is_not_counted_once_another_stops_in_their_position():
    first = MovingObject("person", [(0, 1, 1), (16, 1, 1)])
    second = MovingObject("person", [(14, -2, 1), (18, 1, 1), (20, 1, 1), (22, 1, -2)])
    tracked = track_people([first, second], 22)
    assert [frame.objects.tracks.tolist() for frame in tracked[79:]] == [[2]] * 9


def test_two_tracks_that_converge_on_one_person_are_counted_once():
    duplicate = MovingObject("person", [(0, 2.5, 0), (3, 1.05, 0), (8, 1.05, 0)])
    people, tracker = [MovingObject("person", [(0, 1, 0), (8, 1, 0)]), duplicate], Tracker()
    counts = [
        len(
            tracker.update(
                replace(frame, objects=replace(frame.objects, scores=[0.8, 0.4]))
            ).objects
        )
        for frame in simulate_detections(
            CEILING, make_config(CEILING), people, np.arange(0, 8, 0.25)
        )
    ]
    assert counts[5] == 2 and set(counts[20:]) == {1}


@pytest.mark.parametrize(("hidden", "expected_ids"), [((), {1}), ([(2.9, 5.1)], {1, 2})])
def test_a_track_reverses_only_while_it_is_detected(hidden, expected_ids):
    waypoints = [(0, -2, 1), (3, 1, 1), (7, 1, 1), (10, -2, 1)]
    tracked = track_people([MovingObject("person", waypoints, hidden=hidden)], 10)
    assert get_track_ids(tracked) == expected_ids
