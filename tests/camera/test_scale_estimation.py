from copy import deepcopy

import cv2
import numpy as np
import pytest
import yaml

import barreleye
from barreleye import Objects
from barreleye.camera.models import Ideal

# Frames stay small: the estimator is told that they have four times the base pixel count.
SIDE = 640
PIXELS_PER_RADIAN = SIDE / np.pi


@pytest.fixture(autouse=True)
def small_base_resolution(monkeypatch):
    monkeypatch.setattr("barreleye.camera.scale_estimation._BASE_PIXEL_COUNT", (SIDE // 2) ** 2)


@pytest.fixture
def rig(tmp_path):
    lens = Ideal.from_circle((SIDE / 2,) * 4, 180, (SIDE, SIDE))
    camera = {"lens": lens.model_dump(mode="json"), "pose": {"pitch": 90}}
    (path := tmp_path / "rig.yaml").write_text(yaml.safe_dump({"cameras": [camera]}))
    return path


def render_disks(angular_size, count=5):
    """Draw `count` disks of diameter `angular_size` radians, 40 degrees from the nadir."""
    image = np.full((SIDE, SIDE, 3), 40, np.uint8)
    for azimuth in np.arange(count) * 1.2 + 0.3:
        center = SIDE / 2 + 0.7 * PIXELS_PER_RADIAN * np.array([np.cos(azimuth), np.sin(azimuth)])
        radius = round(16 * angular_size / 2 * PIXELS_PER_RADIAN)
        cv2.circle(
            image, (16 * center).astype(int).tolist(), radius, (255,) * 3, cv2.FILLED, shift=4
        )
    return image


def make_model(label="person", min_height=1):
    """Return a model that detects bright blobs of at least `min_height` pixels."""

    def detect_blobs(image):
        stats = cv2.connectedComponentsWithStats((image[..., 0] > 200).astype(np.uint8))[2][1:]
        boxes = [(x, y, x + w, y + h) for x, y, w, h, _ in stats if h >= min_height]
        return Objects(boxes, [0] * len(boxes), [label], [0.95] * len(boxes))

    return detect_blobs


def get_focal(pipeline):
    """Return the lowest strip resolution, which is 220 pixels per radian at scale 1."""
    return min(view.focal for view in pipeline.plan_views() if hasattr(view, "azimuth"))


@pytest.mark.parametrize(
    ("label", "classes", "angular_size", "expected_scale"),
    [
        ("person", None, 0.2, 1),
        ("person", "person", 0.075, 1.4),
        ("person", "person", 0.04, 2),
        ("car", "person,car", 0.15, 2),  # a person beside this car would be 0.045 radians
        ("car", "car", 0.15, 1),
    ],
)
def test_scale_follows_angular_size(rig, label, classes, angular_size, expected_scale):
    pipeline = barreleye.load(make_model(label), rig=rig, classes=classes).feed()
    pipeline.calibrate(render_disks(angular_size))
    assert get_focal(pipeline) == pytest.approx(220 * expected_scale)
    assert pipeline.calibrator.is_settled


@pytest.mark.parametrize(
    ("options", "expected_focal"),
    [({"size": 640}, 220), ({"size": 320}, 110), ({"effort": "fast"}, 220)],
)
def test_explicit_size_or_effort_fixes_scale(rig, options, expected_focal):
    pipeline = barreleye.load(make_model(), rig=rig, **options).feed()
    pipeline.calibrate(render_disks(0.04))
    assert get_focal(pipeline) == expected_focal


def test_low_resolution_frame_is_not_probed(rig, monkeypatch):
    monkeypatch.undo()
    images = []
    pipeline = barreleye.load(lambda image: images.append(image) or Objects(), rig=rig).feed()
    pipeline.calibrate(np.zeros((1108, 1108, 3), np.uint8))  # the pixel count of 1280x960
    assert get_focal(pipeline) == 220 and not images and pipeline.calibrator.is_settled


def test_objects_too_small_at_scale_1_are_detected_after_second_probe(rig, caplog):
    detector = barreleye.load(make_model(min_height=22), rig=rig)
    counts = [len(detector(render_disks(0.04))) for _ in range(3)]
    assert counts == [0, 0, 5]
    assert "views enlarged 2 times" in caplog.text


def test_background_scale_applies_after_fixed_frame_count_and_survives_a_copy(rig):
    pipeline = barreleye.load(make_model(), rig=rig).feed()
    pipeline.update_camera(render_disks(0.04, count=0))
    image, scales = render_disks(0.04), []
    for _ in range(9 + 8):  # the ninth frame starts the probe, whose result applies 8 frames later
        pipeline.update_camera(image, in_background=True)
        scales.append(pipeline.calibrator.view_scale)
    assert scales == [1] * 16 + [2]
    assert deepcopy(pipeline.calibrator).view_scale == 2  # as a worker starts a later chunk
