"""Cut the training tiles: one dewarped square around each bay, from ACPDS and rendered frames.

python -m recipes.bays.tiles ACPDS_TRAIN_DIRECTORY ASSET_DIRECTORY OUTPUT_DIRECTORY
"""

import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from barreleye.camera.camera import Camera
from barreleye.camera.models import Ideal
from barreleye.camera.pose import Pose
from barreleye.camera.resampling import Pyramid, Resampler
from barreleye.pipeline.bay_views import TangentPlane

TILE_SIDE = 160
BAY_EXTENT = 76  # tile pixels of the longer side of the bay's bounding box
UNLABELED, FREE, OCCUPIED = range(3)  # values of a tile's fourth channel
RENDERED_FRAME_COUNT, RENDERED_FRAME_SIDE, BAYS_PER_RENDERED_FRAME = 150, 960, 56
# What auto-calibration assumes for ACPDS's frames, at their typical pitch.
ACPDS_CAMERA = Camera(Ideal.from_circle((640, 480, 800, 800), 185, (1280, 960)), Pose(pitch=48))


class LabeledFrame(NamedTuple):
    number: int
    image: np.ndarray
    camera: Camera
    polygons: np.ndarray  # (N, 4, 2) frame pixels
    is_occupied: np.ndarray  # (N,)
    selected_indices: Iterable[int]  # the bays that get a tile


def cut_tile(frame: LabeledFrame, pyramid: Pyramid, rays: np.ndarray, index: int) -> tuple:
    """Return the tile of bay `index`, and its polygon in the tile. `rays` are every bay's corners.

    The tile's channels are RGB and the state of the bay, if any, whose ground each pixel shows.
    """
    plane = TangentPlane.from_polygon(rays[index])
    points = plane.project(rays)
    low, high = points[index].min(axis=0), points[index].max(axis=0)
    scale = (high - low).max() / BAY_EXTENT
    origin = (low + high - scale * TILE_SIDE) / 2
    size = TILE_SIDE, TILE_SIDE
    image = Resampler(frame.camera, size, lambda xy: plane.unproject(origin + xy * scale))(pyramid)
    polygons, states = (points - origin) / scale, np.full(size, UNLABELED, np.uint8)
    is_near = np.abs(polygons - TILE_SIDE / 2).max(axis=(1, 2)) < 2 * TILE_SIDE
    for polygon, is_occupied in zip(polygons[is_near], frame.is_occupied[is_near], strict=True):
        cv2.fillPoly(states, [polygon.astype(np.int32)], (OCCUPIED if is_occupied else FREE,))
    return np.dstack([image, states]), polygons[index]


def write_tiles(frames: Iterable[LabeledFrame], path: Path) -> None:
    """Write the tiles to `path`.npy, and their polygons, states and frame numbers to `path`.npz."""
    rows = []
    for frame in frames:
        pyramid, rays = Pyramid(frame.image), frame.camera.unproject(frame.polygons)
        rows += [
            (*cut_tile(frame, pyramid, rays, index), frame.is_occupied[index], frame.number)
            for index in frame.selected_indices
        ]
    tiles, polygons, is_occupied, frame_numbers = map(np.array, zip(*rows, strict=True))
    np.save(path.with_suffix(".npy"), tiles)
    np.savez(path, polygons=polygons, is_occupied=is_occupied, frame_numbers=frame_numbers)


def read_acpds_frames(directory: Path) -> Iterator[LabeledFrame]:
    for name, label in json.loads((directory / "labels.json").read_text()).items():
        image = cv2.imread(directory / f"{name}.jpg", cv2.IMREAD_COLOR_RGB)
        polygons, is_occupied = np.clip(label["bays"], 0, (1280, 960)), np.array(label["taken"])
        number = int(name.removeprefix("GOPR"))
        yield LabeledFrame(number, image, ACPDS_CAMERA, polygons, is_occupied, range(len(polygons)))


def render_frames(asset_directory: Path) -> Iterator[LabeledFrame]:
    from recipes.bays.car_parks import CarPark, FisheyeView  # training needs no Numba
    from recipes.scenes.renderer import Renderer

    renderer = Renderer(asset_directory, RENDERED_FRAME_SIDE)
    view = FisheyeView.from_side(RENDERED_FRAME_SIDE, is_equidistant=False)
    for number in range(RENDERED_FRAME_COUNT):
        park = CarPark(rng := np.random.default_rng(number), renderer, view)
        vehicles = [*park.vehicles.values(), *park.sample_aisle_vehicles(rng.uniform(0, 3))]
        condition = rng.choice(["day", "night", "infrared"], p=(0.8, 0.1, 0.1))
        indices = park.labeled_indices
        # Distant bays outnumber near ones, so sample by inverse distance.
        weights = 1 / (np.hypot(*park.centers[indices].T) + park.camera_height / 2)
        count = min(BAYS_PER_RENDERED_FRAME, len(indices))
        yield LabeledFrame(
            number,
            park.render_frame(vehicles, condition),
            view.camera,
            park.project_bays(),
            np.isin(indices, list(park.vehicles)),
            rng.choice(len(indices), count, replace=False, p=weights / weights.sum()),
        )


if __name__ == "__main__":
    acpds_directory, asset_directory, output_directory = map(Path, sys.argv[1:])
    output_directory.mkdir(parents=True, exist_ok=True)
    write_tiles(read_acpds_frames(acpds_directory), output_directory / "acpds")
    write_tiles(render_frames(asset_directory), output_directory / "rendered")
