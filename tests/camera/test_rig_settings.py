"""A rig's source patterns, per-camera settings and validation errors."""

import re

import pytest
from support import find_bright, find_posts, make_bright_box_frame, make_camera, render_posts

import barreleye
from barreleye import BarreleyeError
from barreleye.camera.rig import find_camera_config, parse_rig, read_rig, write_rig


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("gate/gate/1.mp4", "gate"),
        ("gate/yard/1.mp4", "yard"),
        ("gate/other/1.mp4", None),
        ("disk/yard/1.mp4", "yard"),
        ("shed/1.mp4", "shed"),
        ("gate/other/front_1.jpg", "front"),
    ],
)
def test_a_pattern_matches_from_the_directory_of_the_rig(tmp_path, source, expected):
    (tmp_path / "gate/gate").mkdir(parents=True)
    patterns = {"gate": "gate/*", "yard": "./yard/*", "shed": "../shed/*", "front": "front_*"}
    entries = ", ".join(f"{{name: {name}, source: '{text}'}}" for name, text in patterns.items())
    cameras = parse_rig(f"cameras: [{entries}]", tmp_path / "gate/rig.yaml").cameras
    config = find_camera_config(cameras, str(tmp_path / source))
    assert (config and config.name) == expected


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            "alerts: [{zone: queue, capacity: 2.5}]",
            "gate: Zone 'queue': capacity must be an integer, got 2.5",
        ),
        (
            "alerts: [{zone: queue, dwell: -1}]",
            "Zone 'queue': dwell must be greater than 0, got -1",
        ),
        (
            "alerts: [{zone: queue, capcity: 2}]",
            "capcity is not a known key; did you mean capacity?",
        ),
        ("zone: {}", "gate: zone is not a known key; did you mean zones?"),
        ("tracker: {maxage: 5}", "tracker.maxage is not a known key; did you mean max_age?"),
        ("motion: {refresh_interval: 0}", "motion.refresh_interval must be greater than or equal"),
        ("mask: [[[0, 0.5], [1, 0.5], [1, 1]]]", "mask polygon 1 has all coordinates in [-1, 1]"),
        ("size: [64, 48], mask: [[[70, 0], [90, 0], [90, 9]]]", "lies outside the 64x48 frame"),
    ],
)
def test_an_error_names_the_camera_the_shape_and_the_value(tmp_path, keys, message):
    with pytest.raises(BarreleyeError, match=re.escape(message)):
        parse_rig(f"cameras: [{{name: gate, {keys}}}]", tmp_path / "rig.yaml")


def test_settings_survive_saving(tmp_path):
    keys = "tracker: {max_age: 9}, fusion: {size_tolerance: [-1, 1]}, coverage: {max_shift: null}"
    write_rig(path := tmp_path / "rig.yaml", parse_rig(f"cameras: [{{{keys}}}]", path))
    [config] = read_rig(path).cameras
    assert (config.tracker.max_age, config.fusion.size_tolerance) == (9, (-1, 1))
    assert config.coverage.max_shift is None and "motion" not in path.read_text()


def test_the_motion_settings_of_a_camera_apply(tmp_path):
    (rig := tmp_path / "rig.yaml").write_text(
        "cameras: [{name: a, source: a}, {name: b, source: b, motion: {change_threshold: 255}}]"
    )
    detector = barreleye.load(find_bright, rig=rig, view="raw", size=160, motion=True)
    for name, expected_left in (("a", 90), ("b", 20)):
        pipeline = detector.feed(name)
        pipeline(make_bright_box_frame(left=20).clip(150))
        objects = pipeline(make_bright_box_frame(left=90).clip(150))
        assert objects.boxes[:, 0].tolist() == [expected_left]


def test_the_fusion_settings_of_a_camera_apply(tmp_path):
    image, counts = render_posts(make_camera(90), [(0, 3)]), []
    for fusion in ("{}", "{border_margin: 5000, truncated_weight: 0}"):
        (rig := tmp_path / "rig.yaml").write_text(
            f"cameras: [{{lens: 190, pose: {{pitch: 90}}, fusion: {fusion}}}]"
        )
        counts.append(len(barreleye.load(find_posts, rig=rig)(image)))
    assert counts == [1, 0]
