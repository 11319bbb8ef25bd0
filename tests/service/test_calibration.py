"""A live camera's calibration lasts across mask edits and restarts, until the camera moves."""

from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from support import find_posts, make_camera, render_posts

import barreleye
from barreleye.camera.config import CameraConfig
from barreleye.media.sources import Source
from barreleye.pipeline.timeline import Timeline
from barreleye.pipeline.timeline_pipeline import TimelinePipeline
from barreleye.service.view_store import ViewStore
from barreleye.storage.database import Database

POSITIONS = np.array([(3, 0), (2, 2), (0, 3), (-2, 2), (-3, 0), (0, -3), (2, -2)])
MASK = [[(0, 0), (160, 0), (160, 319), (0, 319)]]

pytestmark = pytest.mark.usefixtures("small_probe_size")


def render_scene(pitch, positions):
    """Render posts over gray blotches, by which the view is recognized."""
    image = render_posts(make_camera(pitch, side=320, fov=185), positions)
    noise = np.random.default_rng(pitch).integers(100, 180, (24, 24), np.uint8)
    is_ground = (image == 140).all(axis=2)
    image[is_ground] = cv2.resize(noise, (320, 320), interpolation=cv2.INTER_CUBIC)[is_ground, None]
    return image


@contextmanager
def open_camera(directory, media=True, **config):
    """Yield a timeline, and a function that processes a frame and returns the estimated camera."""
    timeline = Timeline("gate", CameraConfig(**config), [Source("stream", "0", Path("0"))], True)
    pipelines = TimelinePipeline(timeline, barreleye.load(find_posts, size=320))

    def process_frame(image):
        (pipeline := pipelines.get_pipeline(image)).calibrate(image)
        pipelines.store_calibration(image)
        return pipeline.camera

    with closing(Database(directory / "barreleye.db")) as database:
        store = ViewStore(database, {1: timeline}, media)
        yield timeline, process_frame
        store.save_changes()


@pytest.mark.parametrize("media", [True, False])
def test_tilt_is_unchanged_by_a_mask_edit_and_a_restart(tmp_path, media):
    with open_camera(tmp_path, media) as (timeline, process_frame):
        first = process_frame(render_scene(70, POSITIONS))
        assert first.pose.pitch == pytest.approx(70, abs=10)
        timeline.config = replace(timeline.config, mask=MASK)
        masked = process_frame(render_scene(70, POSITIONS[:1]))
        assert masked.mask.any() and (masked.lens, masked.pose) == (first.lens, first.pose)
    for image in (np.zeros((320, 320, 3), np.uint8), render_scene(70, POSITIONS * 0.9)):
        with open_camera(tmp_path, media) as (timeline, process_frame):
            assert media or timeline.calibration.thumbnail is None
            restarted = process_frame(image)
            assert (restarted.lens, restarted.pose) == (first.lens, first.pose)


def test_moved_or_reconfigured_camera_is_calibrated_again(tmp_path):
    wall_positions = [(3, 0), (3, 2), (2, -2), (1, 3), (0.5, -3), (5, -1.5), (5, 1.5)]
    ceiling, wall = render_scene(90, POSITIONS), render_scene(20, wall_positions)
    with open_camera(tmp_path) as (timeline, process_frame):
        assert process_frame(ceiling).pose.pitch > 75
    with open_camera(tmp_path) as (timeline, process_frame):  # moved while the server was stopped
        assert process_frame(wall).pose.pitch < 45
        timeline.confirm_view()
        assert process_frame(ceiling).pose.pitch > 75
    with open_camera(tmp_path, mount="wall") as (timeline, process_frame):
        assert process_frame(ceiling).pose.pitch < 70
