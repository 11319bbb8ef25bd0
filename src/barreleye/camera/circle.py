"""Detect the image circle of a fisheye frame, ignoring timestamp overlays and borders."""

from typing import NamedTuple

import cv2
import numpy as np

from barreleye.geometry.letterbox import Size, compute_fitted_size, get_image_size, resize_image
from barreleye.geometry.rays import get_ray_directions

_WORKING_SIZE = 400
_SCAN_LINE_COUNT = 240
_INLIER_TOLERANCE = 2.0  # pixels at the working size


class Circle(NamedTuple):
    """An image circle, in pixels. The two radii differ if the pixels are not square."""

    x: float
    y: float
    radius_x: float
    radius_y: float

    def is_near(self, other: Circle) -> bool:
        """Return whether every field differs from that of `other` by under 4% of `radius_x`."""
        return bool(np.abs(np.subtract(self, other)).max() < 0.04 * self.radius_x)

    def translate(self, x: float, y: float) -> Circle:
        """Return the circle shifted by (`x`, `y`) pixels."""
        return self._replace(x=self.x + x, y=self.y + y)

    def compute_normalized_radii(self, points: np.ndarray) -> np.ndarray:
        """Return the distance of (..., 2) `points` from the center, where 1 is on the circle."""
        x, y = np.moveaxis(points, -1, 0)
        return np.sqrt(((x - self.x) / self.radius_x) ** 2 + ((y - self.y) / self.radius_y) ** 2)


def find_circle(image: np.ndarray) -> Circle | None:
    """Detect the image circle in the (H, W, 3) RGB `image`.

    Returns None if the scene fills the frame, or if the frame is too dark.
    """
    size = compute_fitted_size(get_image_size(image), (_WORKING_SIZE, _WORKING_SIZE))
    downscaled = resize_image(image, size).astype(np.float32)
    left, top, right, bottom = _find_content_box(downscaled)
    if min(right - left, bottom - top) < 32:
        return None
    contrast = _compute_background_contrast(downscaled[top:bottom, left:right])
    if (circle := _fit_circle(contrast)) is None:
        return None
    circle = _find_circle_inside_ring(circle, contrast) or circle
    scale_x, scale_y = np.divide(get_image_size(image), size).tolist()
    return Circle(
        (circle.x + left) * scale_x,
        (circle.y + top) * scale_y,
        circle.radius_x * scale_x,
        circle.radius_y * scale_y,
    )


def _fit_circle(contrast: np.ndarray) -> Circle | None:
    circle = _fit_ellipse_ransac(_find_edge_points(contrast), get_image_size(contrast))
    return circle if circle and _has_uniform_background(circle, contrast) else None


def _find_circle_inside_ring(circle: Circle, contrast: np.ndarray) -> Circle | None:
    """Return the true circle if `circle` is the edge of a dim reflection in the lens barrel."""
    radii = circle.compute_normalized_radii(np.indices(contrast.shape[::-1]).T + 0.5)
    ring, scene = contrast[(radii > 0.88) & (radii < 0.97)], contrast[radii < 0.75]
    if not ring.size or (ring_level := np.quantile(ring, 0.9)) > 0.3 * np.median(scene):
        return None
    inner = _fit_circle((contrast - ring_level).clip(0))
    is_smaller = inner and inner.radius_x < 0.92 * circle.radius_x
    return (
        inner
        if inner and is_smaller and circle.is_near(circle._replace(x=inner.x, y=inner.y))
        else None
    )


def _find_content_box(image: np.ndarray) -> tuple[int, int, int, int]:
    """Return (left, top, right, bottom) of `image` without its uniformly colored borders."""
    margin = round(0.1 * min(image.shape[:2]))
    spans = []
    for lines in (image[margin:-margin].transpose(1, 0, 2), image[:, margin:-margin]):
        nonuniform = (
            np.flatnonzero(lines.std(axis=1).max(axis=1) > 4) if lines.size else np.zeros(0)
        )
        spans.append(
            (int(nonuniform[0]) + 2, int(nonuniform[-1]) - 1) if len(nonuniform) else (0, 0)
        )
    return spans[0][0], spans[1][0], spans[0][1], spans[1][1]


def _compute_background_contrast(image: np.ndarray) -> np.ndarray:
    """Return each pixel's (H, W) difference from the median color of the image's corners."""
    patch_size = max(3, min(image.shape[:2]) // 20)
    corner_indices = np.r_[:patch_size, -patch_size:0]
    background = np.median(image[np.ix_(corner_indices, corner_indices)], axis=(0, 1))
    return cv2.medianBlur(np.maximum.reduce(cv2.split(np.abs(image - background))), 3)


def _find_edge_points(contrast: np.ndarray) -> np.ndarray:
    """Return (N, 2) candidate points on the image circle, at most one per radial scan line.

    Each is at the steepest falloff of `contrast` near the line's outermost foreground pixel.
    """
    height, width = contrast.shape
    steps = np.arange(int(np.hypot(width, height) / 2))
    points = (
        np.array([width, height]) / 2
        + get_ray_directions(_SCAN_LINE_COUNT)[:, None] * steps[:, None]
    )
    profiles = cv2.remap(contrast, (points - 0.5).astype(np.float32), None, cv2.INTER_LINEAR)
    in_bounds = ((points > 0.5) & (points < (width - 0.5, height - 0.5))).all(axis=2)
    threshold = np.clip(0.25 * np.median(profiles[:, : len(steps) // 2]), 5, 24)
    # Require 7 consecutive foreground pixels, which excludes the thin strokes of overlay text.
    foreground = cv2.morphologyEx(
        (profiles > threshold).astype(np.uint8), cv2.MORPH_OPEN, np.ones((1, 7))
    )
    last_foreground = len(steps) - 1 - foreground[:, ::-1].argmax(axis=1)
    usable = foreground.any(axis=1) & (last_foreground + 3 < in_bounds.sum(axis=1))
    # Glare extends outside the circle, so also search the 7% of the radius further inward.
    falloff = -np.gradient(np.log(profiles + 2 * threshold), axis=1)
    search_mask = (steps <= last_foreground[:, None] + 1) & (
        steps > 0.93 * last_foreground[:, None]
    )
    edge_indices = np.where(search_mask, falloff, -np.inf).argmax(axis=1)
    return points[np.arange(_SCAN_LINE_COUNT), edge_indices][usable]


def _fit_ellipse_ransac(points: np.ndarray, size: Size) -> Circle | None:
    """Fit a circle to (N, 2) `points` by RANSAC, or return None if there are too few inliers.

    An axis-aligned ellipse is returned instead if it has over 1.4 times as many inliers.
    """
    if len(points) < _SCAN_LINE_COUNT // 12:
        return None
    (x, y), short_side = points.T, min(size)
    ones = np.ones(len(points))
    fits = []
    for terms, target in (([x, y, ones], -(x**2) - y**2), ([x, y, ones, y**2], -(x**2))):
        matrix = np.stack(terms, axis=1)
        samples = np.random.default_rng(0).integers(len(points), size=(300, len(terms)))
        hypotheses = _convert_conics_to_ellipses(
            (np.linalg.pinv(matrix[samples]) @ target[samples][..., None])[..., 0]
        )
        consensus = _find_inliers(hypotheses, points, short_side)
        # Penalize off-center hypotheses: the image circle is near the sensor's center, whereas the
        # arc of a lens hood or a car body is not.
        offsets = np.linalg.norm(np.nan_to_num(hypotheses[:, :2]) / size - 0.5, axis=1)
        scores = consensus.sum(axis=1) / (1 + np.minimum(offsets / 0.1, 1) ** 2)
        inliers = consensus[scores.argmax()]
        fitted = _convert_conics_to_ellipses(
            np.linalg.lstsq(matrix[inliers], target[inliers])[0][None]
        )
        fits.append(
            (int(_find_inliers(fitted, points, short_side).sum()), Circle(*fitted[0].tolist()))
        )
    circle_fit, ellipse_fit = fits
    inlier_count, circle = ellipse_fit if ellipse_fit[0] > 1.4 * circle_fit[0] else circle_fit
    return circle if inlier_count >= max(_SCAN_LINE_COUNT // 15, 0.25 * len(points)) else None


def _convert_conics_to_ellipses(coefficients: np.ndarray) -> np.ndarray:
    """Convert rows (a, b, c[, d]) to rows (x, y, radius_x, radius_y).

    The conic is x^2 + d y^2 + a x + b y + c = 0, with d = 1 if there are only three columns.
    """
    a, b, c = coefficients.T[:3]
    d = coefficients[:, 3] if coefficients.shape[1] == 4 else np.ones(len(a))
    with np.errstate(all="ignore"):
        x, y = -a / 2, -b / (2 * d)
        radius = np.sqrt(x**2 + d * y**2 - c)
        return np.stack([x, y, radius, radius / np.sqrt(d)], axis=1)


def _find_inliers(ellipses: np.ndarray, points: np.ndarray, short_side: int) -> np.ndarray:
    """Return an (ellipses, points) inlier mask. An implausible size or shape has no inliers."""
    radii = ellipses[:, None, 2:]
    with np.errstate(all="ignore"):
        point_radii = Circle(*ellipses.T[..., None]).compute_normalized_radii(points)
        minor_radius, major_radius = radii.min(axis=2), radii.max(axis=2)
        plausible = (
            (minor_radius > 0.3 * short_side)
            & (major_radius < 1.5 * short_side)
            & (major_radius < 2 * minor_radius)
        )
        return plausible & (np.abs(point_radii - 1) * minor_radius < _INLIER_TOLERANCE)


def _has_uniform_background(circle: Circle, contrast: np.ndarray) -> bool:
    """Return whether `contrast` is low outside `circle` and high inside it.

    At least three of the image's corners must be outside the circle.
    """
    height, width = contrast.shape
    pixel_radii = circle.compute_normalized_radii(np.indices((width, height)).T + 0.5)
    corner_radii = circle.compute_normalized_radii(
        np.array([[0, 0], [width, 0], [0, height], [width, height]])
    )
    outside, inside = (
        contrast[pixel_radii > 1.04],
        contrast[(pixel_radii < 0.96) & (pixel_radii > 0.7)],
    )
    if (corner_radii > 1.04).sum() < 3 or not outside.size or not inside.size:
        return False
    # The limit on the outside level scales with the inside level, as a bright scene causes glare.
    outside_level, inside_level = float(np.quantile(outside, 0.7)), float(np.quantile(inside, 0.7))
    return outside_level < max(20, 0.18 * inside_level) and inside_level > 2.5 * outside_level + 4
