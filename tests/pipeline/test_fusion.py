import cv2
import numpy as np
import pytest
import shapely
from hypothesis import given, strategies
from support import make_camera

import barreleye
from barreleye import Objects
from barreleye.camera.config import CameraConfig
from barreleye.camera.pose import convert_rays_to_angles
from barreleye.camera.views import plan_views
from barreleye.detectors.network import FunctionNetwork
from barreleye.pipeline.batching import pack_mosaics
from barreleye.pipeline.camera_pipeline import CameraPipeline, detect_batch
from barreleye.pipeline.config import DetectorConfig
from barreleye.pipeline.predictor import Predictor

CAMERA = make_camera(90)
AZIMUTHS, ELEVATIONS = np.degrees(
    convert_rays_to_angles(CAMERA.unproject(np.indices(CAMERA.size).T + 0.5))
)
INPUT_CONSTRAINTS = {
    "panorama": {},
    "tiles": {"max_aspect": 2.0},
    "fixed": {"input_size": (640, 640)},
    "small": {"input_size": (320, 256)},
}


def find_blobs(image):
    """Detect each red or green blob, truncated or not, with a score of 0.9."""
    boxes = []
    for channel in (0, 1):
        mask = (image[..., channel] > 200).astype(np.uint8)
        stats = cv2.connectedComponentsWithStats(mask)[2][1:]
        boxes += [(x, y, x + width, y + height) for x, y, width, height, area in stats if area > 30]
    return Objects(boxes, [0] * len(boxes), ["bus"], [0.9] * len(boxes))


def make_angular_mask(azimuth, width, min_elevation, max_elevation):
    """Return the (H, W) mask of a range of azimuths and elevations, in degrees."""
    azimuth_offset = (AZIMUTHS - azimuth + 180) % 360 - 180
    return (
        (np.abs(azimuth_offset) < width / 2)
        & (min_elevation < ELEVATIONS)
        & (max_elevation > ELEVATIONS)
    )


def render_frame(*masks):
    image = np.full((*CAMERA.size, 3), 60, np.uint8)
    for channel, mask in enumerate(masks):
        image[mask, channel] = 255
    return image


def make_pipeline(function=find_blobs, **constraints):
    config = CameraConfig(lens=CAMERA.lens, pose=CAMERA.pose)
    predictor = Predictor(FunctionNetwork(function), **constraints)
    return CameraPipeline(predictor, DetectorConfig("upright"), config, "test", 1)


def compute_mask_iou(polygon, mask):
    inside = shapely.contains_xy(polygon, *np.indices(CAMERA.size).swapaxes(1, 2) + 0.5)
    return (inside & mask).sum() / (inside | mask).sum()


@pytest.mark.parametrize("constraints", INPUT_CONSTRAINTS)
@pytest.mark.parametrize("width", [25, 80, 130])
def test_object_across_a_seam_is_merged_and_keeps_its_score(constraints, width):
    detect = make_pipeline(**INPUT_CONSTRAINTS[constraints])
    for azimuth in (180, 171, 97):
        mask = make_angular_mask(azimuth, width, -26, -8)
        objects = detect(render_frame(mask))
        assert objects.scores.tolist() == [0.9], azimuth
        assert compute_mask_iou(objects.outlines[0], mask) > 0.7, azimuth


@pytest.mark.parametrize("constraints", INPUT_CONSTRAINTS)
def test_adjacent_objects_on_a_seam_are_not_merged(constraints):
    detect = make_pipeline(**INPUT_CONSTRAINTS[constraints])
    for azimuth in (180, 150, 38):
        masks = [
            make_angular_mask(azimuth + azimuth_offset, 9, -45, -15) for azimuth_offset in (-4, 4)
        ]
        objects = detect(render_frame(*masks))
        assert len(objects) == 2, azimuth
        assert all(
            max(compute_mask_iou(polygon, mask) for polygon in objects.outlines) > 0.7
            for mask in masks
        )


def test_tiling_detects_small_objects_and_merges_long_ones():
    image = np.full((1000, 1500, 3), 60, np.uint8)
    image[700:707, 1200:1207, 0] = image[100:160, 200:1300, 1] = 255

    def detect_native_scale(tile):
        objects = find_blobs(tile)
        heights = np.ptp(objects.boxes[:, 1::2], axis=1)
        return objects[heights != 25]  # drop the long object's downscaled copy

    assert len(barreleye.load(find_blobs, view="raw")(image)) == 1
    objects = barreleye.load(detect_native_scale, view="tiled")(image)
    boxes = objects.boxes[objects.boxes[:, 0].argsort()]
    assert boxes == pytest.approx(np.array([[200, 100, 1300, 160], [1200, 700, 1207, 707]]), abs=2)
    assert objects.scores.tolist() == [0.9, 0.9] and not objects.has_polygon.any()


@pytest.mark.parametrize("pitch", [90, 45, 0])
@pytest.mark.parametrize("effort", ["fast", "best"])
def test_fixed_input_views_cover_the_field_of_view_with_little_padding(pitch, effort):
    camera = make_camera(pitch, side=1024)
    views = plan_views(camera, effort, 640, input_size=(640, 640))
    mosaics = pack_mosaics(tuple(view.size for view in views), (640, 640))
    assert sum(np.prod(view.size) for view in views) > 0.85 * len(mosaics) * 640**2
    rays = np.random.default_rng(0).normal(size=(3000, 3))
    rays = rays[camera.is_visible(rays)]
    in_view = [
        ((view.from_rays(rays) > 0) & (view.from_rays(rays) < view.size)).all(1) for view in views
    ]
    assert np.any(in_view, axis=0).all()


sides = strategies.integers(1, 900)


@given(strategies.lists(strategies.tuples(sides, sides), min_size=1, max_size=12))
def test_packed_images_are_in_bounds_and_do_not_overlap(sizes):
    mosaics = pack_mosaics(tuple(sizes), (640, 480))
    assert sorted(cell.image_index for mosaic in mosaics for cell in mosaic.cells) == list(
        range(len(sizes))
    )
    for mosaic in mosaics:
        boxes = shapely.box(*np.array([cell.box for cell in mosaic.cells]).T)
        assert shapely.covers(shapely.box(0, 0, 640, 480), boxes).all()
        assert shapely.union_all(boxes).area == shapely.area(boxes).sum()


def test_batched_cameras_match_individual_inference():
    first = make_pipeline(input_size=(640, 640))
    second = CameraPipeline(first.predictor, first.detector_config, first.config, "other", 1)
    images = [render_frame(make_angular_mask(azimuth, 20, -40, -10)) for azimuth in (10, 120)]
    for batched, image in zip(detect_batch([first, second], images), images, strict=True):
        assert batched.boxes == pytest.approx(first(image).boxes) and len(batched) == 1
