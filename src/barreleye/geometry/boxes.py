"""Operations on boxes, stored as (N, 4) arrays of x0, y0, x1, y1 in pixels."""

import numpy as np


def compute_box_centers(boxes: np.ndarray) -> np.ndarray:
    """Return the (..., 2) centers of (..., 4) `boxes`."""
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def compute_box_sizes(boxes: np.ndarray) -> np.ndarray:
    """Return the (..., 2) widths and heights of (..., 4) `boxes`."""
    return boxes[..., 2:] - boxes[..., :2]


def compute_box_areas(boxes: np.ndarray) -> np.ndarray:
    """Return the (...) areas of (..., 4) `boxes`."""
    sizes = compute_box_sizes(boxes)
    return sizes[..., 0] * sizes[..., 1]


def compute_bounding_boxes(points: np.ndarray) -> np.ndarray:
    """Return the (N, 4) bounding boxes of (N, K, 2) `points`."""
    # Transpose first: min and max are much faster along a contiguous axis.
    coordinates = np.ascontiguousarray(np.swapaxes(points, -1, -2))
    return np.concatenate([coordinates.min(axis=-1), coordinates.max(axis=-1)], axis=-1)


def clip_boxes(boxes: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Clip (N, 4) `boxes` to an image of `size` (width, height)."""
    return np.clip(boxes, 0, np.tile(size, 2).astype(boxes.dtype))


def compute_box_intersections(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the (N, M) intersection areas of (N, 4) boxes `a` and (M, 4) boxes `b`."""
    width = np.minimum(a[:, None, 2], b[:, 2]) - np.maximum(a[:, None, 0], b[:, 0])
    height = np.minimum(a[:, None, 3], b[:, 3]) - np.maximum(a[:, None, 1], b[:, 1])
    return np.maximum(width, 0) * np.maximum(height, 0)


def compute_box_iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the (N, M) intersection over union of (N, 4) boxes `a` and (M, 4) boxes `b`."""
    intersection = compute_box_intersections(a, b)
    return intersection / np.maximum(
        compute_box_areas(a)[:, None] + compute_box_areas(b) - intersection, 1e-12
    )


def compute_rotated_box_corners(
    center: tuple[float, float], size: tuple[float, float], angle: float
) -> np.ndarray:
    """Return the (4, 2) corners of a box of `size`, rotated about `center`.

    `angle` is in radians, clockwise in the image.
    """
    corners = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * np.divide(size, 2)
    cos, sin = np.cos(angle), np.sin(angle)
    return corners @ np.array([[cos, sin], [-sin, cos]]) + center
