"""The bay classifier's input: a dewarped, upright view of each bay, with the bay's mask."""

from typing import NamedTuple, Self

import cv2
import numpy as np
import shapely

from barreleye.camera.camera import Camera
from barreleye.camera.layout import Shapes
from barreleye.camera.resampling import Resampler
from barreleye.geometry.letterbox import Size

INPUT_SIDE = 64
# Added to a bay's bounding box at the left and top, and at the right and bottom, as fractions of
# its longer side. The top margin is larger, because a vehicle extends above its footprint.
_MARGINS = np.array([[-0.15, -0.35], [0.15, 0.22]])
_SUBPIXEL_BITS = 4
MIN_BAY_WIDTH = 4.0  # frame pixels
_SAMPLE_GRID = (np.indices((9, 9)).reshape(2, -1).T + 0.5) / 9


class TangentPlane(NamedTuple):
    """A stereographic projection, in radians at its center. The rows of `axes` are the world
    directions of right, down and forward."""

    axes: np.ndarray

    @classmethod
    def from_polygon(cls, rays: np.ndarray) -> Self:
        """Center the plane on the (K, 3) unit `rays`, with gravity pointing down in it."""
        forward = rays.mean(axis=0)
        azimuth = np.arctan2(forward[1], forward[0])  # any value is valid at the nadir
        elevation = np.arctan2(forward[2], np.hypot(forward[0], forward[1]))
        heading = np.array([np.cos(azimuth), np.sin(azimuth), 0])
        forward = np.cos(elevation) * heading + (0, 0, np.sin(elevation))
        right = np.array([heading[1], -heading[0], 0])
        return cls(np.array([right, np.cross(forward, right), forward]))

    def project(self, rays: np.ndarray) -> np.ndarray:
        """Convert (..., 3) unit world `rays` to (..., 2) points."""
        local_rays = rays @ self.axes.T
        return 2 * local_rays[..., :2] / np.maximum(1 + local_rays[..., 2:], 1e-3)

    def unproject(self, points: np.ndarray) -> np.ndarray:
        """Convert (..., 2) `points` to (..., 3) unit world rays."""
        squares = (points**2).sum(axis=-1, keepdims=True) / 4
        return np.concatenate([points, 1 - squares], axis=-1) / (1 + squares) @ self.axes


def compute_window(polygon: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the origin and the (width, height) of the window around the (K, 2) `polygon`.

    The window is resized to a square, which stretches a foreshortened bay along its short side.
    """
    box = np.array([polygon.min(axis=0), polygon.max(axis=0)])
    low, high = box + _MARGINS * max((box[1] - box[0]).max(), 1e-6)
    return low, high - low


def draw_mask(polygon: np.ndarray) -> np.ndarray:
    """Return the antialiased uint8 mask of `polygon`, which is in pixels of the input."""
    vertices = np.round((polygon - 0.5) * 2**_SUBPIXEL_BITS).astype(np.int32)
    mask = np.zeros((INPUT_SIDE, INPUT_SIDE), np.uint8)
    return cv2.fillPoly(mask, [vertices], (255,), cv2.LINE_AA, _SUBPIXEL_BITS)


class BayView(NamedTuple):
    resampler: Resampler
    mask: np.ndarray  # (INPUT_SIDE, INPUT_SIDE) uint8

    @classmethod
    def from_polygon(cls, camera: Camera, polygon: np.ndarray) -> Self:
        """Create the view of the bay whose (K, 2) `polygon` is in frame pixels."""
        camera = camera.parts[int(camera.get_part_indices(polygon.mean(axis=0)))]
        rays = camera.unproject(polygon)
        plane = TangentPlane.from_polygon(rays)
        origin, size = compute_window(points := plane.project(rays))
        scale = size / INPUT_SIDE
        resampler = Resampler(
            camera,
            (INPUT_SIDE, INPUT_SIDE),
            lambda pixels: plane.unproject(origin + pixels * scale),
        )
        return cls(resampler, draw_mask((points - origin) / scale))


def find_unobservable_bays(
    bays: Shapes, frame_size: Size, mask: np.ndarray | None, camera: Camera | None
) -> set[str]:
    """Return the names of the `bays`, in frame pixels, whose state no frame can show.

    Such a bay is narrower than `MIN_BAY_WIDTH`, or over half of it is under the (H, W) `mask`,
    outside the frame or outside the image circle of `camera`.
    """
    names = set()
    for name, vertices in bays.items():
        polygon = shapely.Polygon(vertices)
        corners = shapely.get_coordinates(shapely.oriented_envelope(polygon))
        sides = corners[[1, 3]] - corners[0]
        points = corners[0] + _SAMPLE_GRID @ sides
        points = points[shapely.contains_xy(polygon, points)]
        is_visible = ((points >= 0) & (points < frame_size)).all(axis=1)
        if mask is not None:
            x, y = points[is_visible].astype(int).T
            is_visible[is_visible] = ~mask[y, x]
        if camera:
            is_visible &= np.any([part.lens.unproject(points)[1] for part in camera.parts], axis=0)
        if np.hypot(*sides.T).min() < MIN_BAY_WIDTH or 2 * is_visible.sum() < len(points):
            names.add(name)
    return names
