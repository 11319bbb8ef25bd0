"""Drawing objects on frames."""

import colorsys
import zlib
from collections.abc import Iterable

import cv2
import numpy as np
import shapely

from barreleye.geometry.polygons import get_polygon_parts
from barreleye.structures import ClassMatcher, Objects

Color = tuple[int, ...]

_GROUP_COLORS = {"person": (60, 255, 110), "vehicle": (60, 200, 255), "bike": (255, 200, 40)}
_FRACTION_BITS = 3
_FONT = cv2.FONT_HERSHEY_SIMPLEX


def get_class_color(name: str) -> Color:
    """Return the RGB color of the class `name`. It is constant, and shared by its group."""
    group = ClassMatcher().get_group(name)
    hue = (0.72 + 0.36 * (zlib.crc32(group.encode(errors="replace")) % 12) / 12) % 1
    default_color = tuple(round(255 * channel) for channel in colorsys.hsv_to_rgb(hue, 0.55, 1))
    return _GROUP_COLORS.get(group, default_color)


def draw_lines(
    image: np.ndarray,
    lines: Iterable[np.ndarray],
    color: Color,
    closed: bool = False,
    weight: int = 1,
) -> None:
    """Draw (K, 2) polylines, in pixels, on `image` in place. `weight` multiplies the thickness."""
    fixed_point_lines = [
        np.rint((line - 0.5) * 2**_FRACTION_BITS).astype(np.int32) for line in lines
    ]
    thickness = weight * max(1, round(max(image.shape) / 700))
    cv2.polylines(image, fixed_point_lines, closed, color, thickness, cv2.LINE_AA, _FRACTION_BITS)


def draw_text(image: np.ndarray, text: str, corner: Iterable[float], color: Color) -> None:
    """Draw a label in place with its lower left at the pixel `corner`, clamped to the image."""
    scale = max(0.35, max(image.shape) / 3200)
    (width, height), baseline = cv2.getTextSize(text, _FONT, scale, 1)
    x, y = map(int, corner)
    x = max(0, min(x, image.shape[1] - width - 2))
    y = min(max(y, height + baseline + 2), image.shape[0])
    cv2.rectangle(image, (x, y - height - baseline - 2), (x + width + 2, y), color, cv2.FILLED)
    cv2.putText(image, text, (x + 1, y - baseline), _FONT, scale, (0, 0, 0), 1, cv2.LINE_AA)


def draw_objects(image: np.ndarray, objects: Objects, scores: bool = True) -> np.ndarray:
    """Return a copy of the (H, W, 3) RGB `image` with the polygons or boxes of `objects`.

    Each has a label with its class, its score if `scores` is true, and its distance if known.

    >>> annotated = barreleye.draw_objects(image, detector(image))
    """
    image = image.copy()
    rows = list(enumerate(zip(objects.labels, objects.get_shapes(), strict=True)))[::-1]
    for _, (name, shape) in rows:
        draw_lines(image, get_polygon_parts(shape), get_class_color(name), closed=True)
    for row, (name, shape) in rows:
        text = name[:40] + (f" {objects.scores[row]:.2f}" if scores else "")
        if np.isfinite(distance := np.hypot(*objects.positions[row])):
            text += f" {'~' if objects.approximate[row] else ''}{distance:.1f} m"
        points = shapely.get_coordinates(shape)
        draw_text(image, text, points[np.lexsort(points.T)[0]], get_class_color(name))
    return image
