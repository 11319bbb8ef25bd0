"""Lines, zones and bays, on scenes with ground truth."""

from dataclasses import replace

import numpy as np
import pytest
import shapely
from analytics.scenes import (
    MovingObject,
    get_track_ids,
    make_config,
    make_rectangle,
    run_scene,
    simulate_detections,
)
from support import make_camera

from barreleye import Objects
from barreleye.analytics.analyzer import CameraAnalyzer
from barreleye.analytics.bays import BayMonitor
from barreleye.analytics.counting import Shape
from barreleye.analytics.paths import Point
from barreleye.camera.config import CameraConfig
from barreleye.camera.tracker_config import TrackerConfig

CEILING, POLE = make_camera(90), make_camera(90, height=7)
# It runs left to right in the image, so `in` is down the image, which is towards -x.
DOOR = {"door": [(0, 4), (0, -4)]}


HALL = {"room": make_rectangle(0.5, -2, 3, 2)}
BAYS = {f"b{index}": make_rectangle(5, 2.5 * index, 10, 2.5 * index + 2.5) for index in range(3)}


def summarize_events(events):
    return [(event.direction or event.event, event.name) for event in events]


def test_in_is_to_the_right_of_someone_who_walks_the_line_on_screen():
    config = CameraConfig(lines={"up": [(320, 600), (320, 40)]})
    to_the_right = MovingObject("person", [(0, 1, 2), (4, 1, -2)])
    clip = list(simulate_detections(CEILING, config, [to_the_right], np.arange(0, 4, 0.2)))
    assert clip[0].objects.boxes[0, 0] < 320 < clip[-1].objects.boxes[0, 0]
    analyzer = CameraAnalyzer(config)
    for frame in clip:
        analyzer.update(frame)
    assert analyzer.counts == {"up": {"in": 1, "out": 0}}


@pytest.mark.parametrize("y", [0, 2.5])
@pytest.mark.parametrize("walks_up", [True, False])
def test_swaying_on_a_line_is_no_crossing(y, walks_up):
    sway = [(2 + t, 0.25 * np.cos(2.1 * t), y) for t in np.arange(0, 8, 0.1)]
    moving_object = MovingObject("person", [(0, 2, y)] * walks_up + sway)
    assert run_scene(CEILING, [moving_object], 9.5, lines=DOOR)[0] == []


@pytest.mark.parametrize("rate", [2, 10])
def test_turning_back_is_one_crossing_each_way_and_passing_the_end_is_none(rate):
    turns = MovingObject("person", [(0, 2, 1), (3, -1, 1), (6, 2, 1)])
    passes = MovingObject("person", [(0, 3, -4.8), (6, -3, -4.8)])
    events, _ = run_scene(CEILING, [turns, passes], 6, rate, lines=DOOR)
    assert summarize_events(events) == [("in", "door"), ("out", "door")]
    assert [event.time for event in events] == pytest.approx([2, 4], abs=0.2)


@pytest.mark.parametrize("rate", [2, 10])
@pytest.mark.parametrize("hidden", [(), [(2.6, 3.4)], [(1.8, 4.4)]], ids=["seen", "pole", "blind"])
def test_a_hidden_vehicle_is_one_track_and_crosses_when_it_did(rate, hidden):
    car = MovingObject("car", [(0, -18, 0.5), (6, 18, 0.5)], hidden=hidden)
    [event], tracked = run_scene(POLE, [car], 6, rate, lines=DOOR)
    assert get_track_ids(tracked) == {1} and (event.direction, event.label) == ("out", "car")
    assert event.time == pytest.approx(3, abs=0.2)
    assert event.frame == pytest.approx(3 * rate, abs=2)
    assert event.speed == pytest.approx(6, rel=0.2)


def test_dropped_frames_change_no_count():
    cars = [MovingObject("car", [(t, -18, 2), (t + 5, 18, 2)]) for t in (0, 2, 4)]
    cars += [MovingObject("car", [(t, 18, -2), (t + 6, -18, -2)]) for t in (1, 3.5)]
    times = np.arange(0, 10, 0.1)
    times = times[(np.random.default_rng(1).random(100) < 0.4) & (np.abs(times - 4.5) > 0.6)]
    analyzer = CameraAnalyzer(config := make_config(POLE, lines=DOOR))
    for frame in simulate_detections(POLE, config, cars, times):
        analyzer.update(frame)
    assert analyzer.counts == {"door": {"in": 2, "out": 3}}


def test_a_zone_has_occupancy_and_dwell_though_a_sitter_is_missed_for_a_while():
    sitter = MovingObject(
        "person", [(0, -2, 0), (4, 2, 0), (40, 2, 0), (44, -2, 0)], hidden=[(28, 36)]
    )
    analyzer, events = CameraAnalyzer(config := make_config(CEILING, zones=HALL)), []
    for frame in simulate_detections(CEILING, config, [sitter], np.arange(0, 44, 0.5)):
        events += analyzer.update(frame)[1]
        if 4 < frame.time < 41:
            assert analyzer.occupancy == {"room": 1}
            assert analyzer.dwell["room"][1] == pytest.approx(frame.time - 2.5, abs=0.6)
    assert summarize_events(events) == [("enter", "room"), ("leave", "room")]
    assert events[1].dwell == pytest.approx(39, abs=0.7) and analyzer.occupancy == {"room": 0}


def test_vanishing_in_a_zone_is_leaving_but_the_recordings_end_is_not():
    vanishes = MovingObject("person", [(0, -2, 1), (4, 2, 1)])
    stays = MovingObject("person", [(0, 2, -1), (12, 2, -1)])
    events, _ = run_scene(CEILING, [vanishes, stays], 12, 2, zones=HALL)
    assert [(event.event, round(event.time)) for event in events if event.event == "leave"] == [
        ("leave", 4)
    ]


def test_movements_go_from_zone_to_zone_even_through_thin_ones():
    zones = {
        "west": make_rectangle(-10, -4, -9, 4),
        "east": make_rectangle(9, -4, 10, 4),
        "north": make_rectangle(-4, 9, 4, 10),
        "all": make_rectangle(-12, -12, 12, 12),
    }
    straight = MovingObject("car", [(0, -18, -2), (5, 18, -2)])
    turning = MovingObject("truck", [(3, -18, 2), (6, -4, 2), (7, 0, 3), (8, 2, 6), (11, 2, 18)])
    events, _ = run_scene(POLE, [straight, turning], 11, 2, zones=zones)
    movements = [(event.origin, event.name, event.label) for event in events if event.origin]
    assert movements == [("west", "east", "car"), ("west", "north", "truck")]


@pytest.mark.parametrize("camera", [POLE, make_camera(35, height=5, position=(-3, -3, 5))])
def test_a_bay_is_taken_by_the_vehicle_that_parks_in_it_and_by_nothing_else(camera):
    parks = [(0, -5, 3.75), (5, 7.5, 3.75), (30, 7.5, 3.75), (35, -5, 3.75)]
    moving_objects = [
        MovingObject("truck", parks, hidden=[(18, 22)]),
        MovingObject(
            "car", [(0, 3.7, -9), (4, 3.7, 0.5), (14, 3.7, 0.5), (18, 3.7, -9)], heading=90
        ),
        MovingObject("car", [(8, 16, 6.25), (14, -4, 6.25)]),  # through b2
        MovingObject("car", [(16, 7.5, -1.3), (40, 7.5, -1.3)]),  # beside b0
        MovingObject("person", [(20, 7.5, 6.25), (40, 7.5, 6.25)]),
    ]
    events, _ = run_scene(camera, moving_objects, 40, 2, bays=BAYS)
    assert summarize_events(events) == [("taken", "b1"), ("freed", "b1")]
    assert [event.time for event in events] == pytest.approx([5, 31], abs=1.5)
    assert events[0].track == events[1].track and events[0].frame == round(2 * events[0].time)


def make_parking_scene():
    config = make_config(POLE, bays=BAYS, zones={"lot": make_rectangle(4, -1, 11, 9)})
    return config, [MovingObject("car", [(0, 7.5, 1.25), (9000, 7.5, 1.25)], hidden=[(3000, 3040)])]


def test_a_car_parked_for_an_hour_keeps_its_track_through_misses_and_an_outage():
    config, car = make_parking_scene()
    analyzer, events = CameraAnalyzer(config), []
    times = np.r_[0:10:0.5, 10:2990:60, 2990:3050, 3600:3610]
    for frame in simulate_detections(POLE, config, car, times):
        if frame.time == 3600:
            analyzer.mark_down()
            assert analyzer.occupancy == {"lot": None} and set(analyzer.bays.values()) == {None}
        tracked, new = analyzer.update(frame)
        events += new
        if frame.time > 5:
            assert tracked.objects.tracks.tolist() == [1]
            assert analyzer.bays["b0"] and analyzer.occupancy == {"lot": 1}
    assert summarize_events(events) == [("enter", "lot"), ("taken", "b0")]
    assert analyzer.bays == {"b0": True, "b1": False, "b2": False}


def test_after_a_restart_a_bay_reports_only_what_changed():
    config, car = make_parking_scene()
    analyzer = CameraAnalyzer(replace(config, zones={}), taken=["b0", "b2"])
    clip = simulate_detections(POLE, config, car, np.arange(0, 8, 0.5))
    assert summarize_events(e for frame in clip for e in analyzer.update(frame)[1]) == [
        ("freed", "b2")
    ]


def test_lights_that_go_on_and_a_shaking_camera_give_no_events():
    config, car = make_parking_scene()
    config = replace(config, lines=make_config(POLE, lines={"l": [(7.6, -3), (7.6, 9)]}).lines)
    analyzer, rng, events = CameraAnalyzer(config), np.random.default_rng(0), []
    for frame in simulate_detections(POLE, config, car, np.arange(0, 20, 0.2)):
        objects = frame.objects
        if 10 < frame.time < 10.7:  # false detections, in the same places each time
            corners = np.random.default_rng(1).uniform(100, 400, (30, 2))
            objects = Objects(np.c_[corners, corners + 30], [0] * 30, ["car"], [0.6] * 30)
        elif 13 < frame.time < 17:
            shift = rng.uniform(-8, 8, 2)
            objects = objects.transform_coordinates(lambda points, shift=shift: points + shift)
        tracked, new = analyzer.update(replace(frame, objects=objects))
        events += new
    assert summarize_events(events + analyzer.finish()) == [("enter", "lot"), ("taken", "b0")]
    assert tracked.objects.tracks.tolist() == [1]


def test_editing_the_layout_keeps_tracks_counts_and_unmoved_zones():
    walker = MovingObject("person", [(0, 2.5, 0), (8, 1, 0), (12, -3, 0)])
    analyzer, events = CameraAnalyzer(config := make_config(CEILING, zones=HALL)), []
    for frame in simulate_detections(CEILING, config, [walker], np.arange(0, 12, 0.25)):
        if frame.time == 5:
            analyzer.configure(make_config(CEILING, zones=HALL, lines=DOOR))
        events += analyzer.update(frame)[1]
    assert sorted(summarize_events(events)) == [
        ("enter", "room"),
        ("in", "door"),
        ("leave", "room"),
    ]
    assert {event.track for event in events} == {1}


def test_shapes_hold_for_a_substream_of_another_size():
    config = make_config(CEILING, lines=DOOR, zones=HALL)
    walker, small = MovingObject("person", [(0, 4, 1), (6, -2, 1)]), make_camera(90, side=240)
    analyzer = CameraAnalyzer(config)
    clip = simulate_detections(small, config, [walker], np.arange(0, 6, 0.2))
    events = [event for frame in clip for event in analyzer.update(frame)[1]]
    full, _ = run_scene(CEILING, [walker], 6, lines=DOOR, zones=HALL)
    assert summarize_events(events) == summarize_events(full) and len(full) == 3
    assert [e.time for e in events] == pytest.approx([e.time for e in full], abs=0.21)


def test_odd_shapes_are_tracked_with_finite_feet():
    bow_tie = shapely.Polygon([(100, 100), (140, 140), (140, 100), (100, 140)])
    ring = shapely.box(300, 300, 340, 340) - shapely.box(310, 310, 320, 320)
    parts = shapely.box(400, 100, 420, 140) | shapely.box(425, 100, 440, 140)
    shapes = [bow_tie, ring, parts, shapely.box(0, 0, 9, 9), shapely.box(500, 500, 500, 530)]
    objects = Objects(
        shapely.bounds(shapes), [0] * 5, ["thing"], outlines=[*shapes[:3], None, None]
    )
    analyzer = CameraAnalyzer(config := make_config(CEILING, lines=DOOR, zones=HALL))
    for frame in simulate_detections(CEILING, config, [], np.arange(0, 2, 0.25)):
        tracked, _ = analyzer.update(replace(frame, objects=objects))
    assert len(tracked.objects) == 5 and np.isfinite(tracked.objects.data["foot"]).all()


def test_a_bay_event_is_dated_at_the_first_frame_that_shows_it():
    monitor, changes = BayMonitor(), []
    monitor.configure(
        [Shape(1, "bay", "a", np.array([[0, 0], [100, 0], [100, 50], [0, 50]]))], None
    )
    for time in range(30):
        now = Point(0, 0, time, time, 0, np.nan, 0, -1, "car")
        vehicle = now._replace(x=50, y=25, width=40, stationary_seconds=time, track=1 + (time > 10))
        changes += monitor.update({}, [] if 10 < time < 20 else [vehicle], now, 1, 1)
    events = [(change.point.time, change.state) for change in changes if change.is_event]
    assert events == [(0, "taken"), (11, "free"), (20, "taken")]


def test_drawing_shapes_around_a_parked_car_gives_no_event():
    config, car = make_parking_scene()
    analyzer, events = CameraAnalyzer(make_config(POLE)), []
    for frame in simulate_detections(POLE, config, car, np.arange(0, 20, 0.5)):
        if frame.time == 10:
            analyzer.configure(config)
        events += analyzer.update(frame)[1]
    assert events == [] and analyzer.bays["b0"] and analyzer.occupancy == {"lot": 1}


def test_a_shape_without_a_size_scales_when_the_frame_size_changes():
    config = CameraConfig(lines=make_config(CEILING, lines=DOOR).lines)
    walker, analyzer = MovingObject("person", [(0, 3, 1), (6, -3, 1)]), CameraAnalyzer(config)
    for camera, times in ((CEILING, (0, 2)), (make_camera(90, side=240), (2, 6))):
        for frame in simulate_detections(camera, config, [walker], np.arange(*times, 0.2)):
            analyzer.update(frame)
    assert analyzer.counts == {"door": {"in": 1, "out": 0}}


def test_the_tracker_config_sets_how_long_a_lost_track_can_return():
    car = MovingObject("car", [(0, -18, 0.5), (6, 18, 0.5)], hidden=[(1.8, 4.4)])
    config = replace(make_config(POLE), tracker=TrackerConfig(max_age=1))
    analyzer = CameraAnalyzer(config)
    frames = simulate_detections(POLE, config, [car], np.arange(0, 6, 0.2))
    assert get_track_ids([analyzer.update(frame)[0] for frame in frames]) == {1, 2}
