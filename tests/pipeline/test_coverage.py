"""Unusable video: frozen frames, error cards and a camera that has moved."""

from itertools import groupby

import cv2
import numpy as np
import pytest

from barreleye.camera.config import CameraConfig
from barreleye.camera.pipeline_config import CoverageConfig
from barreleye.pipeline.coverage import CoverageMonitor
from barreleye.pipeline.results import FrameResult
from barreleye.pipeline.timeline import Timeline
from barreleye.structures import Objects

DOOR = {"door": [(100, 20), (100, 200)]}


def make_scene(seed=0):
    levels = np.random.default_rng(seed).integers(40, 200, (30, 40, 1), np.uint8).repeat(3, 2)
    return cv2.resize(levels, (320, 240), interpolation=cv2.INTER_CUBIC)


def make_card(color, text=""):
    image = np.full((240, 320, 3), color, np.uint8)
    return cv2.putText(image, text, (60, 120), cv2.FONT_HERSHEY_SIMPLEX, 0.7, (255, 255, 255), 1)


def transform_scene(angle=0, shift=0):
    matrix = cv2.getRotationMatrix2D((160, 120), angle, 1)
    matrix[0, 2] += shift
    return cv2.warpAffine(SCENE, matrix, (320, 240), borderMode=cv2.BORDER_REFLECT)


def add_truck(left):
    image = SCENE.copy()
    image[20:220, max(0, left) : left + 220] = make_scene(1)[20:220, max(0, -left) : 320 - left][
        :, : 220 + min(0, left)
    ]
    return image


SCENE = make_scene()


def list_states(images, live=False, confirm_index=None, **config):
    """Return (state, first second) for each run of states, for `images` one second apart."""
    timeline = Timeline("gate", CameraConfig(**{"lines": DOOR} | config), [], False)
    monitor, states = CoverageMonitor(timeline), []
    for index, image in enumerate(images):
        if index == confirm_index:
            timeline.confirm_view()
        result = FrameResult(
            "a.mp4", index, index, (320, 240), Objects(), image, None, timeline.config, index, live
        )
        states += [
            (getattr(i, "reason", "usable"), i.timestamp) for i in monitor.check_frame(result)
        ]
    return [next(run) for _, run in groupby(states, lambda state: state[0])]


def test_only_a_stream_that_repeats_one_image_for_the_timeout_is_frozen():
    noisy = SCENE.copy()
    noisy[7, 7] += 1
    images = [SCENE] * 15 + [noisy] * 25 + [SCENE]
    assert list_states(images, live=True) == [("usable", 0), ("frozen", 35), ("usable", 40)]
    assert list_states(images) == [("usable", 0)]
    assert list_states(images, True, coverage=CoverageConfig(frozen_timeout=None)) == [
        ("usable", 0)
    ]


@pytest.mark.parametrize(
    ("card", "is_recognized_alone"),
    [
        (make_card((0, 0, 255)), True),
        (make_card(40, "Camera unavailable"), True),
        (make_card(0), False),
    ],
)
def test_a_card_is_no_signal(card, is_recognized_alone, caplog):
    states = list_states([SCENE, card, card, SCENE])
    assert states == [("usable", 0), ("no_signal", 1), ("usable", 3)]
    assert caplog.text.count("error card") == 1
    assert list_states([card]) == [("no_signal" if is_recognized_alone else "usable", 0)]


@pytest.mark.parametrize(
    "moved", [transform_scene(shift=14), transform_scene(angle=9), make_scene(2)]
)
def test_a_moved_camera_is_unusable_until_it_returns_or_is_confirmed(moved):
    images = [SCENE] * 4 + [moved] * 8 + [SCENE]
    assert list_states(images) == [("usable", 0), ("moved", 6), ("usable", 12)]
    assert list_states(images, confirm_index=8) == [("usable", 0), ("moved", 6), ("usable", 8)]


def test_a_moved_camera_without_shapes_is_only_logged(caplog):
    assert list_states([SCENE] * 4 + [transform_scene(shift=14)] * 8, lines={}) == [("usable", 0)]
    assert caplog.text.count("the camera has moved") == 1


@pytest.mark.parametrize(
    "images",
    [
        pytest.param([SCENE // 6] * 9, id="lights"),
        pytest.param([255 - SCENE] * 9, id="infrared"),
        pytest.param(
            [transform_scene(shift=shift) for shift in (3, -3, 12, 2, -9, 3, 3, 3)], id="shaking"
        ),
        pytest.param(
            [add_truck(left) for left in (-150, -50, *[20] * 9, *[60] * 5, 200)], id="truck"
        ),
        pytest.param([transform_scene(shift=min(120, 12 * i)) for i in range(16)], id="mobile"),
    ],
)
def test_a_changing_scene_is_not_a_moved_camera(images):
    assert list_states([SCENE] * 4 + images) == [("usable", 0)]


def test_a_mostly_black_night_scene_is_usable():
    night = np.zeros_like(SCENE)
    night[80:160, 110:210] = SCENE[80:160, 110:210] // 2
    assert list_states([SCENE] * 3 + [night] * 9) == [("usable", 0)]
