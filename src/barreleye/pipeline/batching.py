"""Grouping images into network inputs: same-size batches, or mosaics of a fixed size."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import batched, pairwise
from math import prod
from typing import NamedTuple

import numpy as np

from barreleye.detectors.network import Candidates
from barreleye.geometry.boxes import compute_box_centers
from barreleye.geometry.letterbox import (
    PAD_VALUE,
    STRIDE,
    Size,
    compute_fitted_size,
    compute_padded_size,
    resize_image,
)

_MAX_BATCH_PIXELS = 2**20  # larger batches use more memory and are no faster
_GPU_BATCH_SIZE = 4
_MAX_GPU_BATCH_PIXELS = 2**22
# The canvases of runtimes that compile each shape. On a GPU a session costs more than padding.
CPU_CANVAS_SIZES = (
    (128, 128), (256, 128), (256, 256), (384, 256), (384, 384), (512, 384), (640, 512), (1024, 512),
)  # fmt: skip
GPU_CANVAS_SIZES = ((512, 512), (1024, 512))
_MAX_WIDTH_TRIALS = 8
MAX_WINDOW_SIZE = (1024, 512)
_CANVAS_COST = 96 * 96  # the overhead of one more inference, in pixels


def group_by_size(sizes: Sequence[Size], on_gpu: bool = False) -> Iterator[Sequence[int]]:
    """Yield batches of indices into `sizes`, such that each batch has one (width, height).

    On a GPU each input shape costs a session, so a batch has either 1 or 4 images.
    """
    for size in dict.fromkeys(sizes):
        indices = [index for index, other_size in enumerate(sizes) if other_size == size]
        if not on_gpu:
            yield from batched(indices, max(1, _MAX_BATCH_PIXELS // prod(size)), strict=False)
            continue
        for batch in batched(indices, _GPU_BATCH_SIZE, strict=False):
            if len(batch) == _GPU_BATCH_SIZE and len(batch) * prod(size) <= _MAX_GPU_BATCH_PIXELS:
                yield batch
            else:
                yield from ([index] for index in batch)


class Cell(NamedTuple):
    """The placement of one image in a mosaic.

    `size` is the image's original (width, height). `box` is x0, y0, x1, y1 in mosaic pixels.
    """

    image_index: int
    size: Size
    box: tuple[int, int, int, int]


class Mosaic(NamedTuple):
    """The layout of several images in one network input."""

    size: Size
    cells: tuple[Cell, ...]

    def render_canvas(self, images: Sequence[np.ndarray]) -> np.ndarray:
        """Return the (H, W, 3) uint8 mosaic of `images`, padded with gray."""
        canvas = np.full((self.size[1], self.size[0], 3), PAD_VALUE, np.uint8)
        for index, _, (x0, y0, x1, y1) in self.cells:
            canvas[y0:y1, x0:x1] = resize_image(images[index], (x1 - x0, y1 - y0))
        return canvas

    def split_detections(self, candidates: Candidates) -> Iterator[tuple[int, Candidates]]:
        """Yield each image's index and its detections, converted to that image's pixels.

        A detection belongs to the cell that contains its box center.
        """
        indices, sizes, boxes = zip(*self.cells, strict=True)
        if not len(candidates.scores):
            yield from ((index, candidates) for index in indices)
            return
        top_left, bottom_right = np.array(boxes).reshape(-1, 2, 2).swapaxes(0, 1)
        centers = compute_box_centers(candidates.boxes)
        is_inside = (centers >= top_left[:, None]) & (centers < bottom_right[:, None])
        cell_indices, rows = np.nonzero(is_inside[..., 0] & is_inside[..., 1])
        scales = sizes / (bottom_right - top_left)
        moved = candidates.select_rows(rows).transform(
            -top_left[cell_indices], scales[cell_indices]
        )
        ends = np.searchsorted(cell_indices, range(len(indices) + 1)).tolist()
        for index, (start, end) in zip(indices, pairwise(ends), strict=True):
            yield index, moved.select_rows(slice(start, end))


@lru_cache(maxsize=64)
def pack_mosaics(sizes: tuple[Size, ...], canvas: Size, is_centered: bool = True) -> list[Mosaic]:
    """Pack images of `sizes` into mosaics of size `canvas`; all are (width, height) in pixels.

    An image larger than `canvas` is downscaled. The packed images are centered if `is_centered`,
    and otherwise start at the top left.
    """
    fitted_sizes = [
        size if _fits(size, canvas) else compute_fitted_size(size, canvas) for size in sizes
    ]
    mosaics, remaining = [], _sort_tallest_first(fitted_sizes)
    while remaining:
        cells, remaining = _fill_canvas(fitted_sizes, remaining, canvas)
        cells = [cell._replace(size=sizes[cell.image_index]) for cell in cells]
        mosaics.append(
            Mosaic(canvas, _center_cells(cells, canvas) if is_centered else tuple(cells))
        )
    return mosaics


def pack_fixed_canvases(sizes: Sequence[Size], canvas_sizes: Sequence[Size]) -> list[Mosaic]:
    """Pack windows of `sizes` into canvases of `canvas_sizes`.

    Each canvas is the one that the remaining windows fill best. A window that fits none, such as a
    whole view, is its own canvas.
    """

    def compute_fill_ratio(mosaic: Mosaic) -> float:
        return sum(prod(cell.size) for cell in mosaic.cells) / (prod(mosaic.size) + _CANVAS_COST)

    mosaics, remaining = [], _sort_tallest_first(sizes)
    while remaining:
        first_size, options = sizes[remaining[0]], []
        for canvas in [size for size in canvas_sizes if _fits(first_size, size)] or [first_size]:
            cells, rest = _fill_canvas(sizes, remaining, canvas)
            options.append((Mosaic(canvas, tuple(cells)), rest))
        mosaic, remaining = max(options, key=lambda option: compute_fill_ratio(option[0]))
        mosaics.append(mosaic)
    return mosaics


def pack_smallest_canvas(sizes: Sequence[Size]) -> Mosaic:
    """Pack windows of `sizes` into one canvas of any shape, with the least padding found."""
    order, (widths, heights) = _sort_tallest_first(sizes), zip(*sizes, strict=True)
    min_width, max_width = compute_padded_size((max(widths), sum(widths)))
    mosaics = []
    for width in range(min_width, max_width + 1, STRIDE)[:_MAX_WIDTH_TRIALS]:
        cells, _ = _fill_canvas(sizes, order, (width, sum(heights)))
        canvas = compute_padded_size((width, max(cell.box[3] for cell in cells)))
        mosaics.append(Mosaic(canvas, tuple(cells)))
    return min(mosaics, key=lambda mosaic: prod(mosaic.size))


def _fits(size: Size, canvas: Size) -> bool:
    return size[0] <= canvas[0] and size[1] <= canvas[1]


def _sort_tallest_first(sizes: Sequence[Size]) -> list[int]:
    return sorted(range(len(sizes)), key=lambda index: sizes[index][::-1], reverse=True)


def _fill_canvas(
    sizes: Sequence[Size], indices: Sequence[int], canvas: Size
) -> tuple[list[Cell], list[int]]:
    """Place the images `indices` of `sizes` in order; return their cells and the other indices.

    This is guillotine packing: an image takes the topmost free rectangle that it fits, and leaves
    one free rectangle to its right and one below it.
    """
    cells, rest, free = [], [], [(0, 0, canvas[1], canvas[0])]  # y0, x0, y1, x1
    for index in indices:
        width, height = sizes[index]
        slot = min(
            (s for s in free if s[1] + width <= s[3] and s[0] + height <= s[2]), default=None
        )
        if slot is None:
            rest.append(index)
            continue
        y0, x0, y1, x1 = slot
        free.remove(slot)
        free += [(y0, x0 + width, y0 + height, x1), (y0 + height, x0, y1, x1)]
        cells.append(Cell(index, sizes[index], (x0, y0, x0 + width, y0 + height)))
    return cells, rest


def _center_cells(cells: Sequence[Cell], canvas: Size) -> tuple[Cell, ...]:
    """Center `cells` on `canvas`, since fixed-size detectors expect a symmetric letterbox."""
    used_size = np.max([cell.box[2:] for cell in cells], axis=0)
    x, y = (np.subtract(canvas, used_size) // 2).tolist()
    return tuple(
        Cell(index, size, (x0 + x, y0 + y, x1 + x, y1 + y))
        for index, size, (x0, y0, x1, y1) in cells
    )
