import cv2
import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from support import find_posts, make_camera

import barreleye
from barreleye import Objects
from barreleye.camera.gravity import classify_mount

SIDE, FOV = 480, 185

pytestmark = pytest.mark.usefixtures("small_probe_size")


def render_room(pitch, roll=0, yaw=0):
    """Draw a room's wireframe by the closed-form equidistant projection; return it and gravity.

    The axes are those of a level camera: x right, y down, z forward. The lines along the three axes
    are statistically alike, so only the rugs, which lie at random azimuths, identify the vertical.
    """
    rng = np.random.default_rng(0)
    segments = []
    for axis in range(3):
        for _ in range(40):
            start = rng.uniform(-3, 3, 3)
            start[(axis + rng.integers(1, 3)) % 3] = rng.choice((-3, 3))
            segments.append((start, start + np.eye(3)[axis]))
    for azimuth in rng.uniform(0, np.pi, 150):
        start = np.array([rng.uniform(-6, 6), 2, rng.uniform(-6, 6)])
        segments.append((start, start + np.array([np.cos(azimuth), 0, np.sin(azimuth)])))
    rotation = Rotation.from_euler("YXZ", (yaw, -pitch, roll), degrees=True).inv()
    image = np.full((SIDE, SIDE, 3), 170, np.uint8)
    for start, end in segments:
        x, y, z = rotation.apply(np.linspace(start, end, 8)).T
        radii = np.arctan2(np.hypot(x, y), z) / np.radians(FOV / 2) * 0.49 * SIDE
        if radii.max() < 0.5 * SIDE:
            pixels = np.c_[x, y] * (radii / np.hypot(x, y))[:, None] + SIDE / 2 - 0.5
            points = np.rint(pixels * 16).astype(np.int32)
            cv2.polylines(image, [points], False, (70, 70, 70), 2, cv2.LINE_AA, 4)
    is_inside = np.hypot(*(np.indices((SIDE, SIDE)) + 0.5 - SIDE / 2)) < 0.49 * SIDE
    return image * is_inside[..., None], rotation.apply([0, 1, 0])


def calibrate_pipeline(model, image, **options):
    pipeline = barreleye.load(model, **options).feed()
    pipeline.calibrate(image)
    return pipeline


def compute_error_degrees(pipeline, expected_down):
    return np.degrees(np.arccos(min(pipeline.camera.pose.down @ expected_down, 1)))


@pytest.mark.parametrize(
    ("pitch", "roll", "yaw"), [(90, 0, 0), (70, 130, 25), (60, 0, 0), (25, 4, 40), (0, 0, 0)]
)
def test_edges_alone_give_tilt_of_empty_room_as_a_guess(pitch, roll, yaw):
    image, expected_down = render_room(pitch, roll, yaw)
    pipeline = calibrate_pipeline(lambda _: Objects(), image)
    assert compute_error_degrees(pipeline, expected_down) < 2
    assert pipeline.calibrator.is_guess  # edges cannot distinguish up from down


def test_detector_is_not_run_if_mount_is_given_and_edges_are_conclusive():
    image, expected_down = render_room(75, 60, 10)
    images = []
    pipeline = calibrate_pipeline(lambda x: images.append(x) or Objects(), image, mount="ceiling")
    assert compute_error_degrees(pipeline, expected_down) < 2
    assert pipeline.calibrator.is_settled and not pipeline.calibrator.is_guess and not images


def test_weak_detection_at_one_rotation_does_not_override_edges():
    """The views are probed in order, so this person is upright only for a wall mount."""
    image, expected_down = render_room(90)
    detections = iter([Objects([(150, 150, 170, 190)], [0], ["person"], [0.6])])
    pipeline = calibrate_pipeline(lambda _: next(detections, Objects()), image)
    assert compute_error_degrees(pipeline, expected_down) < 2


@pytest.mark.parametrize("brightness", [0, 120])
def test_featureless_frame_gives_a_guess(brightness):
    pipeline = calibrate_pipeline(find_posts, np.full((240, 320, 3), brightness, np.uint8))
    assert pipeline.calibrator.is_guess and not pipeline.calibrator.is_settled
    assert pipeline.camera.pose.down == pytest.approx([0, 0, 1], abs=1e-6)


@pytest.mark.parametrize(
    ("pitch", "roll", "expected"),
    [(90, 0, "ceiling"), (50, 0, "ceiling"), (36, 0, "wall"), (36, 30, "ceiling"), (5, 90, "wall")],
)
def test_classify_mount(pitch, roll, expected):
    assert classify_mount(make_camera(pitch, roll=roll).pose.down) == expected
