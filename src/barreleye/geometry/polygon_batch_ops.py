"""Vectorized construction and intersection of many polygons."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import shapely

_POLYGONS_PER_BATCH = 20_000
_POINTS_PER_BATCH = 10_000  # small enough for the intermediate arrays to stay in cache
# Per pair of polygons. The sweep is quadratic in the worst case, so larger pairs use GEOS.
_MAX_SWEEP_POINTS = 1000


def build_polygons(objects: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
    """Build (N,) polygons or multipolygons from each object's list of (K >= 3, 2) vertex arrays.

    The entry of an object with no parts is None.
    """
    geometries = np.full(len(objects), None, object)
    for start in range(0, len(objects), _POLYGONS_PER_BATCH):
        batch = objects[start : start + _POLYGONS_PER_BATCH]
        if not (parts := [part for parts in batch for part in parts]):
            continue
        ring_indices = np.repeat(np.arange(len(parts)), list(map(len, parts)))
        polygons = shapely.polygons(
            shapely.linearrings(np.concatenate(parts), indices=ring_indices)
        )
        part_counts = np.array(list(map(len, batch)))
        object_indices, is_single_part = (
            np.repeat(np.arange(len(batch)), part_counts),
            np.repeat(part_counts == 1, part_counts),
        )
        target = geometries[start : start + len(batch)]
        target[object_indices[is_single_part]] = polygons[is_single_part]
        if not is_single_part.all():
            shapely.multipolygons(
                polygons[~is_single_part], indices=object_indices[~is_single_part], out=target
            )
    return geometries


def expand_ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return arrays (i, j) that list every pair with `starts[i] <= j < stops[i]`."""
    counts = stops - starts
    rows = np.repeat(np.arange(len(counts)), counts)
    return rows, np.arange(len(rows)) + np.repeat(stops - np.cumsum(counts), counts)


def split_by_cost(costs: np.ndarray, budget: int) -> Iterator[slice]:
    """Yield consecutive slices of (N,) `costs`, each summing to approximately `budget`."""
    split_indices = np.flatnonzero(np.diff(np.cumsum(costs) // budget)) + 1
    return (
        slice(*bounds)
        for bounds in pairwise([0, *split_indices.tolist(), len(costs)])
        if len(costs)
    )


def compute_paired_intersections(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the exact (N,) intersection areas of the valid polygons `a[i]` and `b[i]`."""
    point_counts = shapely.get_num_coordinates(a) + shapely.get_num_coordinates(b)
    use_sweep = (point_counts <= _MAX_SWEEP_POINTS) & _has_single_ring(a) & _has_single_ring(b)
    areas, rows = np.zeros(len(a)), np.flatnonzero(use_sweep)
    areas[~use_sweep] = shapely.area(shapely.intersection(a[~use_sweep], b[~use_sweep]))
    for batch in split_by_cost(point_counts[rows], _POINTS_PER_BATCH):
        areas[rows[batch]] = _compute_sweep_intersections(a[rows[batch]], b[rows[batch]])
    return areas


def _has_single_ring(polygons: np.ndarray) -> np.ndarray:
    is_polygon = shapely.get_type_id(polygons) == shapely.GeometryType.POLYGON
    return is_polygon & (shapely.get_num_interior_rings(polygons) == 0)


class _Edges(NamedTuple):
    """Non-vertical polygon edges, oriented left to right, sorted by polygon and then by `x0`."""

    polygon_index: np.ndarray
    x0: np.ndarray
    x1: np.ndarray
    y0: np.ndarray
    slope: np.ndarray
    direction: np.ndarray  # +1 if the ring traverses the edge left to right, otherwise -1
    # Sort keys: `x0` and `x1` plus an offset that gives each polygon a disjoint range.
    key0: np.ndarray
    key1: np.ndarray


def _extract_edges(points: np.ndarray, polygon_index: np.ndarray, key_stride: float) -> _Edges:
    x, y = points.T
    keys = x + polygon_index * key_stride
    starts = np.flatnonzero((polygon_index[:-1] == polygon_index[1:]) & (keys[:-1] != keys[1:]))
    rightward = keys[starts + 1] > keys[starts]
    order = np.argsort(keys[starts + ~rightward])
    starts, rightward = starts[order], rightward[order]
    left, right = starts + ~rightward, starts + rightward
    x0, x1, y0 = x[left], x[right], y[left]
    slope = (y[right] - y0) / (x1 - x0)
    return _Edges(
        polygon_index[left], x0, x1, y0, slope, 2.0 * rightward - 1, keys[left], keys[right]
    )


def _compute_sweep_intersections(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the (N,) intersection areas of single-ring polygons, several times faster than GEOS.

    A polygon is the signed sum of the trapezoids under its edges. The intersection area is
    therefore half the signed sum, over pairs of edges that overlap in x, of the area between the
    two edges.
    """
    rings = [shapely.get_coordinates(polygons, return_index=True) for polygons in (a, b)]
    key_stride = 1 + 2 * max(np.abs(points[:, 0]).max(initial=0) for points, _ in rings)
    edges_a, edges_b = (
        _extract_edges(points, polygon_index, key_stride) for points, polygon_index in rings
    )
    total = np.zeros(len(a))
    for first, second, include_ties in ((edges_a, edges_b, True), (edges_b, edges_a, False)):
        # Find the edges of `second` that start within the x range of each edge of `first`.
        starts = np.searchsorted(second.key0, first.key0, "left" if include_ties else "right")
        i, j = expand_ranges(starts, np.searchsorted(second.key0, first.key1))
        left, slope = second.x0[j], first.slope[i]
        width = np.minimum(first.x1[i], second.x1[j]) - left
        gap0 = first.y0[i] + slope * (left - first.x0[i]) - second.y0[j]
        gap1 = gap0 + (slope - second.slope[j]) * width
        gaps = np.abs(gap0) + np.abs(gap1)
        gaps += 2 * np.minimum(gap0 * gap1, 0) / (gaps + 1e-300)  # correction for crossing edges
        signed = width * gaps * first.direction[i] * second.direction[j]
        total += np.bincount(first.polygon_index[i], signed, len(a))
    areas = np.abs(total) / 4
    # Remove rounding error, so that disjoint polygons have an intersection of exactly 0.
    return np.where(areas > 1e-7, areas, 0)
