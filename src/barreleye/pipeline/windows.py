"""Masks of motion cells, and the inference windows that cover them."""

from typing import NamedTuple

import cv2
import numpy as np

from barreleye.geometry.letterbox import Size
from barreleye.pipeline.change_detection import CELL_SIZE

# The cost of one more window, in pixels. Nearby windows truncate each other's objects and context:
# at 48 * 48, traffic needs about a seventh fewer pixels, but precision in a crowd falls by 0.08.
# Using 48 * 48 only between disjoint windows, with a minimum side of 64 and not 96, saves about a
# tenth of the pixels, but loses 1 to 3% of the confident detections of whole views.
_WINDOW_COST = 128 * 128
_END_OFFSETS = np.array([0, 0, 1, 1])  # makes x1 and y1 exclusive cell indices
OUTWARD = np.array([-1, -1, 1, 1])  # the direction in which x0, y0, x1, y1 enlarge a box


class WindowContext(NamedTuple):
    """The image context that a detector needs around an object, in pixels."""

    margin: int = 48  # padding around the changed cells
    side: int = 256  # minimum window width and height
    max_size: Size | None = None  # a larger window is replaced by its whole region


def get_cell_centers(size: Size) -> np.ndarray:
    """Return the (rows, columns, 2) x, y cell centers, in pixels, of a region of `size`."""
    return (np.indices([-(-side // CELL_SIZE) for side in size]).T + 0.5) * CELL_SIZE


def convert_to_cell_ranges(boxes: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Convert (N, 4) pixel boxes to (N, 4) cell index ranges, clipped to the grid `cells`."""
    ranges = (boxes * (1 / CELL_SIZE)).astype(int) + _END_OFFSETS
    return np.minimum(np.maximum(ranges, 0), cells.shape[::-1] * 2)


def count_marked_cells(ranges: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Return the (N,) number of cells of the 0/1 uint8 mask `cells` in (N, 4) cell `ranges`."""
    sums, (x0, y0, x1, y1) = cv2.integral(cells), ranges.T
    return sums[y1, x1] - sums[y0, x1] - sums[y1, x0] + sums[y0, x0]


def count_cells(ranges: np.ndarray) -> np.ndarray:
    """Return the (N,) number of cells in (N, 4) cell `ranges`, or 1 for an empty range."""
    return np.maximum((ranges[:, 2] - ranges[:, 0]) * (ranges[:, 3] - ranges[:, 1]), 1)


def compute_marked_fractions(boxes: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Return the (N,) fraction of each box's cells that is set in the uint8 mask `cells`.

    `boxes` is (N, 4): x0, y0, x1, y1 in region pixels.
    """
    ranges = convert_to_cell_ranges(boxes, cells)
    return count_marked_cells(ranges, cells) / count_cells(ranges)


def render_ranges(ranges: np.ndarray, cells: np.ndarray) -> np.ndarray:
    """Return a uint8 mask with the shape of `cells`, set within the (N, 4) cell `ranges`."""
    mask = np.zeros(cells.shape, np.uint8)
    for x0, y0, x1, y1 in ranges.tolist():
        mask[y0:y1, x0:x1] = 1
    return mask


def compute_windows(cells: np.ndarray, size: Size, context: WindowContext) -> np.ndarray:
    """Return (N, 4) padded windows around the set cells, merged where that lowers the cost."""
    closed = cv2.morphologyEx(cells, cv2.MORPH_CLOSE, None)
    contours = cv2.findContours(closed, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    boxes = np.array([*map(cv2.boundingRect, contours)], int).reshape(-1, 4) * CELL_SIZE
    boxes[:, 2:] += boxes[:, :2]
    boxes = np.minimum(np.maximum(boxes + context.margin * OUTWARD, 0), size * 2)
    while len(boxes) > 1:
        top_left = np.minimum(boxes[:, None, :2], boxes[:, :2])
        bottom_right = np.maximum(boxes[:, None, 2:], boxes[:, 2:])
        sides = np.maximum(bottom_right - top_left, context.side)
        costs = sides[..., 0] * sides[..., 1]
        savings = costs.diagonal()[:, None] + costs.diagonal() + _WINDOW_COST - costs
        rows = np.arange(len(boxes))
        savings[rows, rows] = 0
        # Merge all mutually best pairs in one iteration.
        partners = savings.argmax(axis=1)
        is_merged = (partners[partners] == rows) & (savings[rows, partners] > 0)
        if not is_merged.any():
            break
        others = np.where(is_merged, partners, rows)
        boxes = np.hstack([top_left[rows, others], bottom_right[rows, others]])[rows <= others]
    sides = np.minimum(np.maximum(boxes[:, 2:] - boxes[:, :2], context.side), size)
    # Align windows to the smallest stride, so that objects fall on the same feature cells as in the
    # full region.
    corners = (boxes[:, :2] + boxes[:, 2:] - sides + CELL_SIZE) // (2 * CELL_SIZE) * CELL_SIZE
    corners = np.minimum(np.maximum(corners, 0), size - sides)
    return np.hstack([corners, corners + sides])
