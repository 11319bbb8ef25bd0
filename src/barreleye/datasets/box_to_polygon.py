"""Convert box labels to polygons by prompting a segmentation model with each box.

The model's encoder has a fixed cost per image, and misses small objects in a full frame. Each box
is therefore cropped and resized to one tile of a mosaic, and one forward pass segments all tiles.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple, Protocol

import cv2
import numpy as np
import shapely

from barreleye.datasets.labels import trace_mask
from barreleye.geometry.boxes import compute_box_iou
from barreleye.geometry.polygons import make_valid_polygons
from barreleye.media.images import read_image
from barreleye.progress import create_progress_bar
from barreleye.structures import Dataset, Sample

REJECTED_MASK = "boxes not converted because their mask failed the quality checks"

_GRID_SIZE = 5  # tiles per side of the mosaic
_CROP_SCALE = 1.4  # crop side / longer side of the box
_MIN_BOX_IOU = 0.7  # IoU between the prompt box and the mask's bounding box
_MIN_SOLIDITY = 0.6  # polygon area / convex hull area
_MIN_FILL_FRACTION = 0.2  # polygon area / box area
_MIN_PART_FRACTION = 0.1  # part area / largest part's area; smaller parts are discarded as noise
_SIMPLIFY_TOLERANCE = 1.0  # in tile pixels


class Segmenter(Protocol):
    """A box-prompted segmentation model with a square input of `size` pixels."""

    size: int

    def __call__(self, image: np.ndarray, boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Predict M candidate masks for each of (N, 4) `boxes` in a (size, size, 3) RGB `image`.

        Returns (N, M, H, W) logits that span the whole image, and (N, M) predicted IoUs.
        """
        ...


class _Crop(NamedTuple):
    sample_index: int
    row: int  # the object's index in its sample
    tile: np.ndarray
    box: np.ndarray  # in tile pixels
    image_from_tile: np.ndarray  # (2, 3) affine transform from tile pixels to image pixels


def convert_boxes_to_polygons(dataset: Dataset, segmenter: Segmenter) -> Dataset:
    """Return a copy of `dataset` with a polygon from `segmenter` for each box and rotated box.

    A box whose masks all fail the quality checks is unchanged, and is listed in `problems` under
    `REJECTED_MASK`.
    """
    tile_size, rejected = segmenter.size // _GRID_SIZE, []
    polygons = [sample.objects.outlines.copy() for sample in dataset.samples]
    boxes = [sample.objects.boxes.copy() for sample in dataset.samples]
    origins = np.indices((_GRID_SIZE, _GRID_SIZE)).T.reshape(-1, 2) * tile_size
    crops = (
        crop
        for index, sample in enumerate(dataset.samples)
        for crop in _iter_crops(index, sample, tile_size)
    )
    with create_progress_bar("Segmenting", count_boxes(dataset), unit=" boxes") as bar:
        while batch := list(islice(crops, len(origins))):
            mosaic = np.zeros((segmenter.size, segmenter.size, 3), np.uint8)
            for crop, (x, y) in zip(batch, origins, strict=False):
                mosaic[y : y + tile_size, x : x + tile_size] = crop.tile
            prompts = np.array([crop.box for crop in batch]) + np.tile(origins[: len(batch)], 2)
            for crop, origin, candidates, scores in zip(
                batch, origins, *segmenter(mosaic, prompts), strict=False
            ):
                masks = [
                    _extract_tile_mask(logits, origin, tile_size, segmenter.size)
                    for logits in candidates
                ]
                index, row = crop.sample_index, crop.row
                if (polygon := _select_best_polygon(masks, scores, crop)) is None:
                    rejected.append(f"{dataset[index].path}: label {row + 1}")
                    continue
                # The bounds of a rotated box are larger than the object, so recompute them.
                if polygons[index][row] is not None:
                    boxes[index][row] = polygon.bounds
                polygons[index][row] = polygon
            bar.update(len(batch))
    samples = (
        replace(sample, objects=replace(sample.objects, boxes=new_boxes, outlines=new_polygons))
        for sample, new_boxes, new_polygons in zip(dataset.samples, boxes, polygons, strict=True)
    )
    problems = dataset.problems | ({REJECTED_MASK: rejected} if rejected else {})
    return replace(dataset.with_samples(samples), problems=problems)


def count_boxes(dataset: Dataset) -> int:
    """Return the number of objects in `dataset` that `convert_boxes_to_polygons` would segment."""
    return sum(len(_find_rectangles(sample)) for sample in dataset.samples)


def _find_rectangles(sample: Sample) -> dict[int, np.ndarray]:
    """Return the (4, 2) corners, by row, of the non-ignored boxes and rotated boxes of `sample`."""
    objects, rectangles = sample.objects, {}
    for row, shape in enumerate(objects.get_shapes()):
        corners = shapely.get_coordinates(shape)[:-1]
        is_rectangle = len(corners) == 4 and shape.area > 0.995 * shape.oriented_envelope.area
        if is_rectangle and not objects.ignore[row]:
            rectangles[row] = corners
    return rectangles


def _iter_crops(sample_index: int, sample: Sample, tile_size: int) -> Iterator[_Crop]:
    """Yield a square crop around each rectangle of `sample`, rotated to align with its edges."""
    if not (rectangles := _find_rectangles(sample)):
        return
    pyramid = [read_image(sample.path)]
    for row, corners in rectangles.items():
        # Put the more horizontal edge first, and make the two edges point right and down.
        edges = corners[1:3] - corners[:2]
        edges = edges[np.argsort(-np.abs(edges[:, 0]) / np.hypot(*edges.T))]
        edges *= np.where(np.diag(edges) < 0, -1, 1)[:, None]
        lengths = np.hypot(*edges.T)
        scale = _CROP_SCALE * lengths.max() / tile_size  # image pixels per tile pixel
        axes = (edges / lengths[:, None]).T * scale
        image_from_tile = np.c_[axes, corners.mean(axis=0) - axes.sum(axis=1) * tile_size / 2]
        level = max(0, int(np.log2(scale)))  # Sample a smaller pyramid level to avoid aliasing.
        while len(pyramid) <= level:
            pyramid.append(cv2.pyrDown(pyramid[-1]))
        # Integer coordinates are pixel centers in OpenCV, but pixel corners in labels.
        matrix = np.c_[axes, image_from_tile @ (0.5, 0.5, 1) - 0.5] / 2**level
        flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
        tile = cv2.warpAffine(pyramid[level], matrix, (tile_size, tile_size), flags=flags)
        box = tile_size / 2 + np.r_[-lengths, lengths] / scale / 2
        yield _Crop(sample_index, row, tile, box, image_from_tile)


def _extract_tile_mask(
    logits: np.ndarray, origin: np.ndarray, tile_size: int, mosaic_size: int
) -> np.ndarray:
    """Resample the mosaic's `logits` to a bool mask of the tile whose top-left is `origin`."""
    scale = len(logits) / mosaic_size
    matrix = np.c_[np.eye(2) * scale, (origin + 0.5) * scale - 0.5]
    size, flags = (tile_size, tile_size), cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(logits, matrix, size, None, flags, cv2.BORDER_REPLICATE) > 0


def _select_best_polygon(
    masks: list[np.ndarray], scores: np.ndarray, crop: _Crop
) -> shapely.Geometry | None:
    """Return the polygon, in image pixels, of the mask with the highest box IoU times score.

    Returns None if no mask passes the box IoU, solidity and fill thresholds.
    """
    box, best_polygon, best_quality = shapely.box(*crop.box), None, -np.inf
    for mask, score in zip(masks, scores, strict=True):
        if not (parts := [shapely.Polygon(part) for part in trace_mask(mask)]):
            continue
        parts = [part for part in parts if part.area >= _MIN_PART_FRACTION * parts[0].area]
        simplified = shapely.MultiPolygon(parts).simplify(_SIMPLIFY_TOLERANCE)
        [unclipped] = make_valid_polygons(np.array([simplified]))
        polygon = (unclipped & box).buffer(0)
        iou = compute_box_iou(np.array([unclipped.bounds]), crop.box[None])[0, 0]
        min_area = max(_MIN_SOLIDITY * polygon.convex_hull.area, _MIN_FILL_FRACTION * box.area)
        if iou >= _MIN_BOX_IOU and polygon.area >= min_area and iou * score > best_quality:
            best_polygon, best_quality = polygon, iou * score
    axes, offset = crop.image_from_tile[:, :2], crop.image_from_tile[:, 2]
    return shapely.transform(best_polygon, lambda points: points @ axes.T + offset)
