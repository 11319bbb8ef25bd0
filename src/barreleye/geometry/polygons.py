"""Operations on (N,) object arrays of shapely polygons or multipolygons; None marks no polygon."""

from collections.abc import Iterable, Sequence

import cv2
import numpy as np
import shapely

type Polygonal = shapely.Polygon | shapely.MultiPolygon


def make_polygon_array(polygons: Iterable[Polygonal | np.ndarray | None]) -> np.ndarray:
    """Build an (N,) object array from shapely geometries, (K, 2) vertex arrays or None."""
    return np.fromiter(
        (
            polygon
            if polygon is None or isinstance(polygon, shapely.Geometry)
            else shapely.Polygon(polygon)
            for polygon in polygons
        ),
        dtype=object,
    )


def build_polygon(parts: Sequence[np.ndarray]) -> Polygonal | None:
    """Build a polygon or multipolygon from the (K, 2) vertex arrays `parts`.

    Parts with fewer than 3 vertices are skipped. Returns None if no part remains.
    """
    polygons = [shapely.polygons(part) for part in parts if len(part) >= 3]
    if not polygons:
        return None
    return polygons[0] if len(polygons) == 1 else shapely.MultiPolygon(polygons)


def convert_mask_to_polygon(mask: np.ndarray) -> Polygonal | None:
    """Trace the (H, W) `mask` along its outer pixel edges, or return None if it is empty.

    The polygon has the area of the mask, with its holes filled.
    """
    # OpenCV contours pass through pixel centers. At 2x scale, those round to the pixel corners.
    upscaled = np.ascontiguousarray(mask != 0, dtype=np.uint8).repeat(2, 0).repeat(2, 1)
    contours, _ = cv2.findContours(upscaled, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return build_polygon([(contour[:, 0] + 1) // 2 for contour in contours])


def convert_polygon_to_mask(polygon: Polygonal, size: tuple[int, int]) -> np.ndarray:
    """Return the (H, W) mask of pixels whose centers are in `polygon`; `size` is (W, H)."""
    mask = np.zeros(size[::-1], bool)
    x0, y0, x1, y1 = np.clip(np.add(polygon.bounds, (0, 0, 1, 1)), 0, size * 2).astype(int)
    rows, columns = np.ogrid[y0:y1, x0:x1]
    mask[y0:y1, x0:x1] = shapely.contains_xy(polygon, columns + 0.5, rows + 0.5)
    return mask


def get_polygon_parts(polygon: Polygonal) -> list[np.ndarray]:
    """Return the (K, 2) vertices of each part, largest first, without the closing vertex."""
    if isinstance(polygon, shapely.Polygon):  # fast path: nearly all detections have one part
        ring = shapely.get_coordinates(shapely.get_exterior_ring(polygon))
        return [ring[:-1]] if len(ring) else []
    parts = sorted(shapely.get_parts(polygon), key=lambda part: -part.area)
    return [shapely.get_coordinates(part.exterior)[:-1] for part in parts if not part.is_empty]


def make_valid_polygons(polygons: np.ndarray) -> np.ndarray:
    """Return valid `polygons`, with self-intersections resolved and overlapping parts merged."""
    is_invalid = ~shapely.is_valid(polygons) & ~shapely.is_missing(polygons)
    if is_invalid.any():
        polygons = polygons.copy()
        polygons[is_invalid] = shapely.make_valid(
            polygons[is_invalid], method="structure", keep_collapsed=False
        )
    return polygons


def clip_polygons(polygons: np.ndarray, size: tuple[int, int] | np.ndarray) -> np.ndarray:
    """Clip (N,) `polygons` to `size`: one (width, height), or an (N, 2) array of them.

    A polygon inside the frame is unchanged, and one outside it becomes empty.
    """
    bounds = shapely.bounds(polygons).reshape(-1, 4)
    out_of_bounds = (bounds[:, :2] < 0).any(axis=1) | (bounds[:, 2:] > size).any(axis=1)
    if out_of_bounds.any():
        polygons = polygons.copy()
        frame_boxes = shapely.box(0, 0, *np.broadcast_to(size, (len(polygons), 2))[out_of_bounds].T)
        clipped = shapely.intersection(make_valid_polygons(polygons[out_of_bounds]), frame_boxes)
        # An edge on the frame's border adds line geometries, which a zero buffer removes.
        is_nonpolygonal = ~np.isin(
            shapely.get_type_id(clipped),
            (shapely.GeometryType.POLYGON, shapely.GeometryType.MULTIPOLYGON),
        )
        clipped[is_nonpolygonal] = shapely.buffer(clipped[is_nonpolygonal], 0)
        polygons[out_of_bounds] = clipped
    return polygons


def compute_polygon_intersections(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the exact (N, M) intersection areas of the valid polygons in `a` and `b`."""
    intersection = np.zeros((len(a), len(b)))
    rows, columns = shapely.STRtree(b).query(a)
    intersection[rows, columns] = shapely.area(shapely.intersection(a[rows], b[columns]))
    return intersection


def compute_polygon_iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the exact (N, M) IoU of the polygons in `a` and `b`, repairing invalid ones."""
    a, b = make_valid_polygons(a), make_valid_polygons(b)
    intersection = compute_polygon_intersections(a, b)
    return intersection / np.maximum(
        shapely.area(a)[:, None] + shapely.area(b) - intersection, 1e-12
    )
