"""Bay events from the states of the bay classifier."""

from dataclasses import replace

import numpy as np
from analytics.scenes import MovingObject, make_config, simulate_detections
from support import make_camera

from barreleye.analytics.analyzer import CameraAnalyzer

CAMERA = make_camera(90, height=8)
BAYS = {name: [(5, y), (10, y), (10, y + 2.5), (5, y + 2.5)] for name, y in (("A", 0), ("B", 2.5))}
CONFIG = make_config(CAMERA, bays=BAYS)
STATES = {"t": "taken", "f": "free", "u": "unknown"}


def run_states(analyzer, initials, moving_objects=(), interval=1.0):
    """Give `analyzer` one frame for each initial of bay A's state, and return the events."""
    times = np.arange(len(initials)) * interval
    frames = simulate_detections(CAMERA, analyzer.config, moving_objects, times)
    return [
        event
        for frame, initial in zip(frames, initials, strict=True)
        for event in analyzer.update(replace(frame, bays={"A": STATES[initial]}))[1]
    ]


def summarize_events(events):
    return [(event.event, event.name, event.time) for event in events]


def test_a_state_applies_after_three_seconds_and_is_dated_at_its_start():
    events = run_states(CameraAnalyzer(CONFIG), "ffttfftttttffttffff")
    assert summarize_events(events) == [("taken", "A", 6), ("freed", "A", 15)]
    assert events[1].dwell == 9 and [event.frame for event in events] == [6, 15]


def test_an_initially_free_bay_is_known_from_its_first_frame(monkeypatch):
    analyzer, changes = CameraAnalyzer(CONFIG), []
    monkeypatch.setattr(analyzer, "_record_bay_change", changes.append)
    assert not run_states(analyzer, "ffffff")
    states = [(change.evidence, change.state, change.point.time) for change in changes]
    assert sorted(states) == [("classifier", "free", 0), ("tracks", "free", 0)]


def test_images_three_minutes_apart_take_and_free_a_bay():
    events = run_states(CameraAnalyzer(CONFIG), "ffttff", interval=180)
    assert summarize_events(events) == [("taken", "A", 360), ("freed", "A", 720)]


def test_tracks_decide_only_the_bays_without_a_state():
    cars = [MovingObject("car", [(0, 7.5, y), (20, 7.5, y)]) for y in (1.25, 3.75)]
    analyzer = CameraAnalyzer(CONFIG)
    assert [event.name for event in run_states(analyzer, "f" * 8, cars)] == ["B"]
    assert analyzer.bays == {"A": False, "B": True}
    events = run_states(CameraAnalyzer(CONFIG), "t" * 8, cars)
    assert {event.label for event in events} == {"car"} and len({e.track for e in events}) == 2


def test_an_unknown_bay_is_not_freed_and_not_counted():
    analyzer = CameraAnalyzer(CONFIG)
    assert summarize_events(run_states(analyzer, "tttt" + "u" * 9)) == [("taken", "A", 0)]
    assert analyzer.bays == {"A": None, "B": False} and analyzer.bay_counts == {False: 1}


def test_a_restart_reports_only_changes():
    assert not run_states(CameraAnalyzer(CONFIG, taken=["A"]), "t" * 6)
    [event] = run_states(CameraAnalyzer(CONFIG, taken=["A"]), "f" * 6)
    assert event.event == "freed" and event.dwell is None


def test_a_masked_bay_is_unknown_without_the_classifier_too():
    analyzer = CameraAnalyzer(replace(CONFIG, mask=[CONFIG.bays["B"]]))
    for frame in simulate_detections(CAMERA, analyzer.config, [], range(8)):
        analyzer.update(frame)
    assert analyzer.bays == {"A": False, "B": None}
