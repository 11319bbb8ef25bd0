"""Straight edges as evidence of the vertical axis, which needs no detected object.

The model is that of a built environment. An edge is vertical, lies along one of two perpendicular
horizontal axes, is horizontal at a random azimuth, or has a random orientation. The first two kinds
converge at vanishing points, which fix three axes precisely but do not say which is vertical. The
third kind does: perspective flattens curbs, markings and furniture only toward the true horizon.
"""

from typing import NamedTuple

import cv2
import numpy as np

from barreleye.camera.lens import Lens
from barreleye.geometry.letterbox import compute_fitted_size, get_image_size, resize_image

_DETECTION_SIZE = (1000, 1000)
_CONTRAST_LIMIT = 2.0
_MIN_PIXEL_LENGTH = 10
_MIN_EDGE_COUNT = 32  # fewer edges belong to a few objects, not to a built environment
_MAX_EDGE_COUNT = 600
_MAX_LENGTH = 0.15  # radians, so that one long edge cannot dominate
_NEIGHBOR_COSINE = np.cos(np.radians(20))
_MAX_STRUCTURE_WEIGHT = 0.35  # radians of edge length
# The prior weight of each of the three axes. Each of the two random kinds has a weight of 1. The
# weights are equal because a downward camera sees more horizontal than vertical edges.
_AXIS_WEIGHT = 0.7
# Angular errors in radians. An assumed lens bends horizontal edges more than radial, vertical ones.
_VERTICAL_ERROR, _HORIZONTAL_ERROR = 0.035, 0.05
_MIN_FORESHORTENING = 0.15  # at the horizon, where uneven ground limits the flattening
_AZIMUTH_BIN_COUNT = 30  # per 90 degrees
_CHUNK_SIZE = 64  # candidates whose intermediate arrays fit in the CPU cache


class Edges(NamedTuple):
    """Arcs of great circles: (N, 3) unit `normals` and `midpoints`, and (N,) `weights`."""

    normals: np.ndarray
    midpoints: np.ndarray
    weights: np.ndarray


def detect_edges(image: np.ndarray, lens: Lens) -> Edges:
    """Detect the longest line segments in the RGB `image`, and unproject them to camera axes.

    A short segment is nearly straight even in a fisheye image, and defines a great circle.
    """
    size = compute_fitted_size(get_image_size(image), _DETECTION_SIZE)
    gray = cv2.cvtColor(resize_image(image, size), cv2.COLOR_RGB2GRAY)
    gray = cv2.createCLAHE(_CONTRAST_LIMIT).apply(gray)  # reveals the edges of dark facades
    segments = cv2.createLineSegmentDetector().detect(gray)[0]
    endpoints = np.reshape([] if segments is None else segments, (-1, 2, 2))
    pixel_lengths = np.linalg.norm(endpoints[:, 0] - endpoints[:, 1], axis=1)
    rays, _ = lens.unproject((endpoints + 0.5) * np.divide(get_image_size(image), size))
    # The boundary of the image circle is not a scene edge.
    is_interior = (rays[..., 2] > np.cos(0.95 * lens.max_angle)).all(axis=1)
    keep_mask = is_interior & (pixel_lengths > _MIN_PIXEL_LENGTH)
    keep_mask &= keep_mask.sum() >= _MIN_EDGE_COUNT
    rays = rays[keep_mask][np.argsort(-pixel_lengths[keep_mask])[:_MAX_EDGE_COUNT]]
    normals = np.cross(rays[:, 0], rays[:, 1])
    lengths = np.linalg.norm(normals, axis=1).clip(max=_MAX_LENGTH)
    normals, midpoints = normalize_vectors(normals), normalize_vectors(rays.sum(axis=1))
    # Adjacent parallel edges, as of blinds or a crosswalk, are one structure and share its weight.
    is_neighbor = (
        np.minimum(midpoints @ midpoints.T, np.abs(normals @ normals.T)) > _NEIGHBOR_COSINE
    )
    weights = lengths / (1 + is_neighbor @ lengths / _MAX_STRUCTURE_WEIGHT)
    return Edges(*(column.astype(np.float32) for column in (normals, midpoints, weights)))


def compute_edge_scores(edges: Edges, verticals: np.ndarray) -> np.ndarray:
    """Return the (K,) mean log-likelihood of `edges` for each of (K, 3) unit `verticals`.

    Randomly oriented edges have a likelihood of 1. A direction and its opposite score the same.
    """
    chunks = np.array_split(verticals.astype(np.float32), 1 + len(verticals) // _CHUNK_SIZE)
    sums = [np.log(_compute_likelihoods(edges, chunk)) @ edges.weights for chunk in chunks]
    # The addend keeps the score near 0 if there are only a few edges.
    return np.concatenate(sums) / (edges.weights.sum() + 2 * _MAX_STRUCTURE_WEIGHT)


def _compute_likelihoods(edges: Edges, verticals: np.ndarray) -> np.ndarray:
    """Return the (K, N) mixture density of each edge's orientation, for (K, 3) `verticals`."""
    weights, squared_sines = _compute_axis_geometry(edges, verticals)
    vertical_densities = _compute_cauchy_density(squared_sines, _VERTICAL_ERROR)
    # Directions in a horizontal plane are compressed by the sine of the viewing elevation.
    foreshortening = np.abs(verticals @ edges.midpoints.T).clip(_MIN_FORESHORTENING)
    densities = 1 + _compute_cauchy_density(1 - squared_sines, foreshortening)
    densities += weights * vertical_densities
    total_weights = 2 + weights
    for axes in _fit_horizontal_axes(edges, verticals, 1 / (1 + vertical_densities)):
        weights, squared_sines = _compute_axis_geometry(edges, axes)
        densities += weights * _compute_cauchy_density(squared_sines, _HORIZONTAL_ERROR)
        total_weights += weights
    return densities / total_weights


def _compute_axis_geometry(edges: Edges, axes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return two (K, N) arrays for (K, 3) `axes`.

    The first is the axis's mixture weight, which falls toward its vanishing point, where lines are
    seen end-on. The second is the squared sine of the angle by which the edge misses that point.
    """
    squared_distances = np.maximum(1 - (axes @ edges.midpoints.T) ** 2, 1e-3)
    squared_sines = np.minimum((axes @ edges.normals.T) ** 2 / squared_distances, 1)
    return _AXIS_WEIGHT * np.sqrt(squared_distances), squared_sines


def _compute_cauchy_density(squared_sines: np.ndarray, scale: np.ndarray | float) -> np.ndarray:
    """Return the wrapped Cauchy density of an undirected angle, relative to the uniform one."""
    return scale / (scale**2 * (1 - squared_sines) + squared_sines)


def _fit_horizontal_axes(
    edges: Edges, verticals: np.ndarray, horizontal_weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the two perpendicular (K, 3) horizontal axes that most edges follow.

    `horizontal_weights` (K, N) is low for the edges that each of `verticals` explains.
    """
    first, second = compute_tangents(verticals)
    x, y = first @ edges.normals.T, second @ edges.normals.T
    # Each edge's azimuth if it is horizontal, in bins and modulo 90 degrees.
    bin_count, bin_width = _AZIMUTH_BIN_COUNT, np.pi / 2 / _AZIMUTH_BIN_COUNT
    azimuths = (np.arctan2(y, x) + 2 * np.pi) / bin_width
    weights = edges.weights * horizontal_weights * (x**2 + y**2)
    bins = azimuths.astype(np.int32) % bin_count + bin_count * np.arange(len(x))[:, None]
    votes = np.bincount(bins.ravel(), weights.ravel(), bin_count * len(x)).reshape(-1, bin_count)
    peaks = (votes + np.roll(votes, 1, axis=1)).argmax(axis=1, keepdims=True).astype(np.float32)
    offsets = azimuths - peaks
    offsets -= bin_count * np.rint(offsets / bin_count)
    weights *= np.abs(offsets) < 1
    peaks += (np.vecdot(weights, offsets) / (weights.sum(axis=1) + 1e-9))[:, None]
    cos, sin = np.cos(peaks * bin_width), np.sin(peaks * bin_width)
    return first * cos + second * sin, second * cos - first * sin


def compute_tangents(directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return two (..., 3) unit vectors that are perpendicular to `directions` and to each other."""
    least_aligned_axes = np.eye(3, dtype=directions.dtype)[np.abs(directions).argmin(axis=-1)]
    first = normalize_vectors(np.cross(directions, least_aligned_axes))
    return first, np.cross(directions, first)


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
