"""The raw and tiled region layouts of a frame. The upright layout is in `dewarper`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import shapely

from barreleye.camera.pipeline_config import FusionConfig
from barreleye.detectors.network import Candidates
from barreleye.geometry.boxes import clip_boxes, compute_box_sizes
from barreleye.geometry.letterbox import (
    Size,
    compute_fitted_size,
    pad_image,
    resize_image,
)
from barreleye.geometry.rays import convert_rays_to_points
from barreleye.pipeline.fusion import (
    build_objects,
    fuse_detections,
    has_polygons,
    map_detections,
)
from barreleye.pipeline.motion_gate import ArrayRegionImage, RegionImage
from barreleye.pipeline.predictor import Predictor
from barreleye.structures import Objects, PromptSpec

_TILE_OVERLAP = 0.25
_MAX_TILES_ACROSS = 6  # a frame that needs more tiles is downscaled


class Regions(Protocol):
    """The region layout of one camera. `min_conf` is the lowest score that fusion can use."""

    min_conf: float

    def get_region_images(self, image: np.ndarray) -> Sequence[RegionImage]:
        """Return the image of each region of an (H, W, 3) frame."""

    def fuse_to_objects(
        self, detections: Sequence[Candidates], predictor: Predictor, conf: float
    ) -> Objects:
        """Fuse per-region `detections`, in region pixels, into objects in frame pixels."""


class RawFrame:
    """One region: the whole frame, resized to fit `max_size` or the prompt's image size."""

    min_conf = 1.0

    def __init__(self, frame_size: Size, max_size: Size, prompt: PromptSpec | None = None) -> None:
        self._frame_size, self._prompt = frame_size, prompt
        self._input_size = compute_fitted_size(
            frame_size, prompt.image_size if prompt else max_size
        )

    def render_inputs(self, image: np.ndarray) -> list[np.ndarray]:
        """Return the network input for an (H, W, 3) frame, as a list of one image."""
        resized = resize_image(image, self._input_size)
        return [pad_image(resized, self._prompt.canvas) if self._prompt else resized]

    def get_region_images(self, image: np.ndarray) -> list[ArrayRegionImage]:
        return [ArrayRegionImage(resized) for resized in self.render_inputs(image)]

    def fuse_to_objects(
        self, detections: Sequence[Candidates], predictor: Predictor, conf: float
    ) -> Objects:
        [(boxes, classes, scores, centers, radii, polygons)] = detections
        frame_size, names = self._frame_size, predictor.names
        scale = np.divide(frame_size, self._input_size)
        if centers is None or radii is None:
            objects = Objects(boxes, classes, names, scores, polygons)
            return objects.scale_coordinates(*scale).clip_to_frame(frame_size)
        # Clamp the vertices to the frame: polygon clipping would change the vertex count.
        points = np.clip(convert_rays_to_points(centers, radii) * scale, 0, frame_size)
        boxes = clip_boxes(boxes * np.tile(scale, 2), frame_size)
        objects = Objects(boxes, classes, names, scores, shapely.polygons(points))
        return objects[(compute_box_sizes(boxes) > 0).all(axis=1)]


@dataclass(frozen=True)
class Tile:
    """A crop of the frame: `box` is x0, y0, x1, y1 in frame pixels, and is resized to `size`."""

    box: tuple[int, int, int, int]
    size: Size
    frame_size: Size

    @property
    def _scale(self) -> np.ndarray:
        return compute_box_sizes(np.array(self.box)) / self.size

    def to_plane(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        pixels = points * self._scale + self.box[:2]
        return pixels, ((pixels >= 0) & (pixels <= self.frame_size)).all(axis=-1)

    def from_plane(self, points: np.ndarray) -> np.ndarray:
        return (points - self.box[:2]) / self._scale

    def get_score_weights(self, centers: np.ndarray) -> np.ndarray:
        return np.ones(len(centers))


class TiledFrame:
    """Sliced inference: overlapping tiles at native resolution, plus the downscaled whole frame."""

    min_conf = 1.0

    def __init__(self, frame_size: Size, max_size: Size, config: FusionConfig) -> None:
        self._frame_size, self._config = frame_size, config
        self.tiles = [
            Tile((0, 0, *frame_size), compute_fitted_size(frame_size, max_size), frame_size)
        ]
        max_tiled_size = np.multiply(max_size, 1 + (_MAX_TILES_ACROSS - 1) * (1 - _TILE_OVERLAP))
        scale = max(1, *(frame_size / max_tiled_size))
        width, height = np.minimum(np.multiply(max_size, scale), frame_size).astype(int).tolist()
        size = max(1, round(width / scale)), max(1, round(height / scale))
        if (width, height) != frame_size:
            self.tiles += [
                Tile((x, y, x + width, y + height), size, frame_size)
                for y in _compute_tile_offsets(frame_size[1], height)
                for x in _compute_tile_offsets(frame_size[0], width)
            ]

    def get_region_images(self, image: np.ndarray) -> list[ArrayRegionImage]:
        boxes = ((tile.box, tile.size) for tile in self.tiles)
        return [
            ArrayRegionImage(resize_image(image[y0:y1, x0:x1], size))
            for (x0, y0, x1, y1), size in boxes
        ]

    def fuse_to_objects(
        self, detections: Sequence[Candidates], predictor: Predictor, conf: float
    ) -> Objects:
        mapped = map_detections(self.tiles, detections, predictor.groups, self._config)
        points, classes, votes = fuse_detections(mapped, len(self.tiles), predictor, self._config)
        scores = votes.max(axis=1)
        objects = build_objects(points, classes, scores, predictor.names, self._frame_size, conf)
        if all(
            candidates.radii is None and not has_polygons(candidates) for candidates in detections
        ):
            return replace(objects, outlines=np.full(len(objects), None))
        return objects


def _compute_tile_offsets(length: int, tile_length: int) -> list[int]:
    """Return evenly spaced offsets of tiles that overlap by at least `_TILE_OVERLAP`."""
    stride = tile_length * (1 - _TILE_OVERLAP)
    tile_count = 1 + int(np.ceil((length - tile_length) / stride - 1e-6))
    return np.linspace(0, length - tile_length, tile_count).round().astype(int).tolist()
