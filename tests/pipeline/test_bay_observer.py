"""The bays' views and states, with a stand-in classifier for which a bright bay is occupied."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import shapely
from support import make_camera

from barreleye import BarreleyeError, Objects
from barreleye.camera.config import CameraConfig
from barreleye.camera.ground import estimate_footprint_centers
from barreleye.camera.resampling import Pyramid
from barreleye.pipeline.bay_observer import BayObserver
from barreleye.pipeline.bay_views import BayView
from barreleye.structures import ClassMatcher

CAMERA = make_camera(90, height=6)
BAY = np.array([[380, 290], [470, 290], [470, 340], [380, 340]], float)
CONFIG = CameraConfig(bays={"A": BAY, "B": BAY - (200, 0)})


class BrightnessClassifier:
    """The logit is (median gray level under the mask - 120) / 10."""

    def __init__(self):
        self.view_count = 0

    def __call__(self, views):
        self.view_count += len(views)
        levels = np.array([np.median(view[view[..., 3] > 127, 0]) for view in views])
        return [(levels - 120) / 10]


def make_frame(car_offset=None, car_level=200):
    """Return a frame with a car of the size of bay A, `car_offset` pixels to the right of it."""
    image = np.full((640, 640, 3), 60, np.uint8)
    image[:40] = 140
    if car_offset is not None:
        cv2.fillPoly(image, [np.int32(BAY + np.array([car_offset, 0]))], (car_level,) * 3)
    return image


def observe_frames(frames, interval=0.5, config=CONFIG, objects=None, camera=CAMERA):
    classifier = BrightnessClassifier()
    observer = BayObserver(classifier, ClassMatcher())
    states = [
        observer(frame, objects or Objects(), interval and index * interval, camera, config)
        for index, frame in enumerate(frames)
    ]
    return states, classifier.view_count


def get_initials(states):
    return "".join(frame_states["A"][0] for frame_states in states)


def project_points(camera, points):
    return camera.project(np.subtract(points, camera.pose.position))[0]


@pytest.mark.parametrize("pitch", [90, 35])
@pytest.mark.parametrize(("x", "y"), [(0, 0), (3, -4), (12, 9), (9, -2)])
def test_a_view_is_upright_and_its_mask_covers_the_bay(pitch, x, y):
    camera = make_camera(pitch, height=6, side=1280)
    corners = np.array([[-2.5, -1.2, 0], [2.5, -1.2, 0], [2.5, 1.2, 0], [-2.5, 1.2, 0]])
    corners += (x, y, 0)
    border = shapely.get_coordinates(shapely.linearrings(corners[:, :2]).segmentize(0.2))
    image = np.zeros((1280, 1280, 3), np.uint8)
    ground = project_points(camera, np.insert(border, 2, 0, axis=1))
    cv2.fillPoly(image, [np.int32(ground)], (255, 0, 0))
    radius = int(np.ptp(ground, axis=0).max() / 20)
    roof = project_points(camera, (x, y, 1.4))
    image[..., 1] = cv2.circle(np.zeros((1280, 1280), np.uint8), np.int32(roof), radius, 255, -1)

    view = BayView.from_polygon(camera, project_points(camera, corners))
    pixels = view.resampler(Pyramid(image))
    expected, actual = pixels[..., 0] > 127, view.mask > 127
    assert (expected & actual).sum() / (expected | actual).sum() > 0.75
    roof_row, roof_column = np.argwhere((pixels[..., 1] > 127) & (pixels[..., 2] < 20)).mean(axis=0)
    bay_row, bay_column = np.argwhere(actual).mean(axis=0)
    assert abs(roof_column - bay_column) < 5
    assert roof_row < bay_row - 3 if x else abs(roof_row - bay_row) < 2


@pytest.mark.parametrize("camera", [CAMERA, None])
def test_single_images_are_independent(camera):
    frames = [make_frame(0), make_frame(), make_frame(0, 125), make_frame(0, 115)]
    states, _ = observe_frames(frames, interval=None, camera=camera)
    assert states[0] == {"A": "taken", "B": "free"} and get_initials(states) == "tftf"


def test_only_changed_bays_are_classified_again():
    rng = np.random.default_rng(0)
    frames = [make_frame()] * 5 + [make_frame(0)] * 5
    noisy_frames = [frame + rng.integers(0, 6, frame.shape, np.uint8) for frame in frames]
    states, view_count = observe_frames(noisy_frames)
    assert get_initials(states) == "fffffftttt" and view_count == 3


def test_a_vehicle_that_drives_slowly_through_a_bay_leaves_it_free():
    frames = [make_frame()] * 2 + [make_frame(offset) for offset in range(-100, 101, 7)]
    assert "t" in get_initials(observe_frames(frames, interval=None)[0])
    assert set(get_initials(observe_frames(frames)[0])) == {"f"}


def test_a_bay_that_never_stops_changing_gets_its_state_after_the_timeout():
    frames = [make_frame()] * 2 + [make_frame(0, 170), make_frame(0, 250)] * 12
    assert get_initials(observe_frames(frames)[0]) == "f" * 21 + "t" * 5
    assert get_initials(observe_frames(frames[:3], interval=180)[0]) == "fft"


def test_an_ambiguous_bay_keeps_its_state():
    # With the bias for no detection, the logits are 2, -0.7, 0.8, -0.7 and -3.3.
    frames = [make_frame(0, level) for level in (143, 116, 131, 116, 90) for _ in range(2)]
    assert get_initials(observe_frames(frames)[0]) == "t" * 9 + "f"


@pytest.mark.parametrize(
    ("label", "score", "offset", "expected"),
    [("car", 0.9, 0, "t"), ("person", 0.9, 0, "f"), ("car", 0.2, 0, "f"), ("car", 0.9, 90, "f")],
)
def test_a_detected_vehicle_decides_an_ambiguous_bay(label, score, offset, expected):
    objects = Objects([[385 + offset, 295, 465 + offset, 335]], [0], [label], [score])
    states, _ = observe_frames([make_frame(0, 119)], objects=objects)
    assert get_initials(states) == expected


@pytest.mark.parametrize("distance", [0.3, 5, 12, 25])
def test_the_footprint_center_of_a_box_is_under_it(distance):
    corners = np.indices((2, 2, 2)).reshape(3, -1).T * (1.8, 4.4, 1.5) + (distance - 0.9, -2.2, 0)
    shape = shapely.MultiPoint(project_points(CAMERA, corners)).convex_hull
    [ray] = CAMERA.unproject(estimate_footprint_centers(np.array([shape]), CAMERA))
    assert ray[:2] * 6 / -ray[2] == pytest.approx([distance, 0], abs=1.2)


def test_masked_outside_and_narrow_bays_are_unknown():
    bays = {
        "A": BAY,
        "free": BAY - (200, 100),
        "masked": BAY + np.array([0, 100]),
        "outside the frame": BAY + np.array([400, 0]),
        "outside the circle": BAY - (375, 285),
        "narrow": [[200, 400], [260, 460], [262, 458], [202, 398]],
    }
    config = CameraConfig(bays=bays, mask=[[(390, 380), (500, 380), (500, 450), (390, 450)]])
    states, _ = observe_frames([make_frame(0), np.zeros((640, 640, 3), np.uint8)], config=config)
    assert states[0] == dict.fromkeys(bays, "unknown") | {"A": "taken", "free": "free"}
    assert states[1] == dict.fromkeys(bays, "unknown")


def test_a_rig_with_most_bays_outside_the_frame_is_rejected():
    bays = {"A": BAY, "B": BAY + 400, "C": BAY + 500}
    with pytest.raises(BarreleyeError, match="bay 'B' lies outside the 640x640 frame"):
        CameraConfig(bays=bays, size=(640, 640))


def test_an_edit_classifies_the_moved_bay_and_keeps_the_other_states():
    observer = BayObserver(BrightnessClassifier(), ClassMatcher())
    for timestamp in (0, 1):
        observer(make_frame(0), Objects(), timestamp, CAMERA, CONFIG)
    edited = replace(CONFIG, bays={"A": BAY, "B": BAY + 1})
    states = observer(make_frame(0, 116), Objects(), 1.1, CAMERA, edited)
    assert states == {"A": "taken", "B": "free"}
    moved = replace(CONFIG, bays={"A": BAY - (200, 0), "B": BAY})
    assert observer(make_frame(0), Objects(), 1.2, CAMERA, moved) == {"A": "free", "B": "taken"}
