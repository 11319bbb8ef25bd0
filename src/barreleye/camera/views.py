"""Plan gravity-aligned views that together cover a camera's field of view."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from barreleye.camera.camera import Camera
from barreleye.camera.pose import convert_angles_to_rays, convert_rays_to_angles
from barreleye.geometry.letterbox import STRIDE, Size


@dataclass(frozen=True)
class View(ABC):
    """A virtual view of `size` (width, height), with `focal` in pixels per radian.

    The views for detection are conformal: a small object is scaled, but not distorted.
    """

    size: Size
    focal: float
    mirrored: bool

    def to_rays(self, points: np.ndarray) -> np.ndarray:
        """Convert (..., 2) pixel `points` of the view to (..., 3) unit rays in world axes."""
        x, y = np.moveaxis((points - np.divide(self.size, 2)) / self.focal, -1, 0)
        return self._unproject_plane(-x if self.mirrored else x, y)

    def from_rays(self, rays: np.ndarray) -> np.ndarray:
        """Convert (..., 3) world `rays` to (..., 2) pixels of the view."""
        x, y = self._project_to_plane(rays)
        return np.stack([-x if self.mirrored else x, y], -1) * self.focal + np.divide(self.size, 2)

    def sample_border(self, count: int = 64) -> np.ndarray:
        """Return (4, count, 2) pixels along the left, top, right and bottom edges."""
        corners = np.array([[0, 1], [0, 0], [1, 0], [1, 1], [0, 1]]) * self.size
        return np.linspace(corners[:-1], corners[1:], count, axis=1)

    @abstractmethod
    def _unproject_plane(self, x: np.ndarray, y: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def _project_to_plane(self, rays: np.ndarray) -> tuple[np.ndarray, np.ndarray]: ...


@dataclass(frozen=True)
class MercatorView(View):
    """A Mercator strip around the vertical axis.

    Its center is at `azimuth` in radians and at `height`, the Mercator y coordinate.
    """

    azimuth: float
    height: float

    def _unproject_plane(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return convert_angles_to_rays(self.azimuth + x, np.arctan(np.sinh(self.height - y)))

    def _project_to_plane(self, rays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        azimuths, elevations = convert_rays_to_angles(rays)
        return _wrap_angles(azimuths - self.azimuth), self.height - _compute_mercator_height(
            elevations
        )


@dataclass(frozen=True)
class StereographicView(View):
    """A stereographic view of the zenith (`pole` = 1) or nadir (-1), where Mercator diverges.

    `rotation` is the angle around the vertical axis, in radians.
    """

    pole: int
    rotation: float

    def _unproject_plane(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        elevations = self.pole * (np.pi / 2 - 2 * np.arctan(np.hypot(x, y) / 2))
        return convert_angles_to_rays(self.rotation + np.arctan2(x, self.pole * y), elevations)

    def _project_to_plane(self, rays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        azimuths, elevations = convert_rays_to_angles(rays)
        radii = 2 * np.tan((np.pi / 2 - self.pole * elevations) / 2)
        relative_azimuths = azimuths - self.rotation
        return radii * np.sin(relative_azimuths), self.pole * radii * np.cos(relative_azimuths)


class Strip(NamedTuple):
    """An elevation range to cover. `focal` is for `--size 640`; the other fields are in degrees."""

    focal: float
    min_elevation: float
    max_elevation: float
    overlap: float  # between adjacent tiles, or between the two ends of a 360-degree strip


class Layout(NamedTuple):
    """The views of one `--effort` level."""

    strips: tuple[Strip, ...]
    nadir_rotation_count: int  # number of rotations at which the nadir view is rendered
    mirror: bool  # whether a mirrored copy of each view is added


# Distant, small objects are near the horizon, so the high-resolution strips cover only that range.
LAYOUTS = {
    "fast": Layout(
        (Strip(480, -32, 12, 20), Strip(220, -76, 60, 60)), nadir_rotation_count=2, mirror=False
    ),
    "best": Layout(
        (
            Strip(800, -26, 10, 20),
            Strip(540, -48, 20, 30),
            Strip(340, -68, 40, 50),
            Strip(200, -80, 62, 80),
        ),
        nadir_rotation_count=4,
        mirror=True,
    ),
}
# The pole view's side in pixels, and the angle from its center to the midpoint of an edge.
_POLE_VIEW_SIZE, _POLE_DEGREES = 384, 46
_MAX_UPSCALE = 3.0
_MIN_OVERLAP_FRACTION = 0.65  # a strip's overlap may shrink to this fraction, to need fewer tiles
_MAX_TRIM_FRACTION = 0.15  # fraction of a strip's height that may be cropped to fit a fixed input
_ROW_OVERLAP = 0.3


class _Extent(NamedTuple):
    """The visible part of a strip: `start` and `span` in radians, and Mercator `low` and `high`."""

    start: float
    span: float
    low: float
    high: float
    is_full_circle: bool


def plan_views(
    camera: Camera,
    effort: str,
    size: int,
    max_aspect: float | None = None,
    input_size: Size | None = None,
) -> list[View]:
    """Return views that cover the field of view of `camera`.

    `effort` is a key of `LAYOUTS`, whose views are scaled by `size` / 640. `max_aspect` is the
    largest width / height that the detector supports.

    `input_size` is the detector's fixed (width, height), if it has one. Each view then has that
    width and 1/n of that height, or is a square of 1/n of the shorter side, so that views pack into
    the input with little padding.
    """
    layout, scale = LAYOUTS[effort], size / 640
    max_focal = _MAX_UPSCALE * camera.lens.pixels_per_radian
    views: list[View] = []
    for strip in layout.strips:
        if extent := _find_visible_extent(camera, strip):
            focal, overlap = min(strip.focal * scale, max_focal), np.radians(strip.overlap)
            if input_size:
                views += _plan_fixed_size_tiles(extent, focal, overlap, input_size)
            else:
                views += _plan_variable_size_tiles(extent, focal, overlap, max_aspect)
    side = _round_up_to_stride(_POLE_VIEW_SIZE * scale)
    if input_size:
        side = min(input_size) // _count_rows_per_input(side, min(input_size))
    focal = side / (4 * np.tan(np.radians(_POLE_DEGREES) / 2))
    strip_top = max(strip.max_elevation for strip in layout.strips)
    for pole, rotation_count, covered_elevation in (
        (-1, layout.nadir_rotation_count, 68),
        (1, 1, strip_top),
    ):
        ring = convert_angles_to_rays(
            np.linspace(-np.pi, np.pi, 72), pole * np.radians(covered_elevation + 2)
        )
        if camera.is_visible(ring).any():
            rotations = (np.arange(rotation_count) * 2 * np.pi / rotation_count).tolist()
            views += [
                StereographicView((side, side), focal, False, pole, turn) for turn in rotations
            ]
    if layout.mirror:
        views += [_make_mirrored_view(view, layout.nadir_rotation_count) for view in views]
    return views


def _make_mirrored_view(view: View, rotation_count: int) -> View:
    """Mirror `view`. A stereographic view is also rotated halfway to the next rotation."""
    if isinstance(view, StereographicView):
        return replace(view, mirrored=True, rotation=view.rotation + np.pi / rotation_count)
    return replace(view, mirrored=True)


def _find_visible_extent(camera: Camera, strip: Strip) -> _Extent | None:
    step = np.radians(1.0)
    azimuths = np.arange(360) * step
    elevations = np.radians(np.arange(strip.min_elevation, strip.max_elevation + 1))
    visible = camera.is_visible(convert_angles_to_rays(azimuths, elevations[:, None]))
    if not visible.any():
        return None
    rows, columns = elevations[visible.any(axis=1)], azimuths[visible.any(axis=0)]
    low, high = (
        float(_compute_mercator_height(rows[0] - step)),
        float(_compute_mercator_height(rows[-1] + step)),
    )
    gaps = np.diff(columns, append=columns[0] + 2 * np.pi)
    if gaps.max() < 1.5 * step:  # all azimuths are visible: put the seam behind the camera
        return _Extent(-np.pi, 2 * np.pi, low, high, True)
    start = columns[gaps.argmax()] + gaps.max() - step
    return _Extent(start, 2 * np.pi - gaps.max() + 2 * step, low, high, False)


def _plan_variable_size_tiles(
    extent: _Extent, focal: float, overlap: float, max_aspect: float | None
) -> Iterator[MercatorView]:
    """Yield one panorama of `extent`, or tiles of it whose aspect ratio is within `max_aspect`."""
    start, span, low, high, is_full_circle = extent
    if is_full_circle:
        start, span = start - overlap / 2, span + overlap
    height = _round_up_to_stride((high - low) * focal)
    width = min(span, max(max_aspect * height / focal, 2 * overlap)) if max_aspect else span
    size = (_round_up_to_stride(width * focal), height)
    for azimuth in _compute_tile_centers(start, span, width, overlap):
        yield MercatorView(size, focal, False, azimuth, (low + high) / 2)


def _plan_fixed_size_tiles(
    extent: _Extent, focal: float, overlap: float, input_size: Size
) -> Iterator[MercatorView]:
    """Yield tiles whose height is 1/n of `input_size`, increasing `focal` slightly to fill them."""
    start, span, low, high, is_full_circle = extent
    width = input_size[0]
    height = input_size[1] // _count_rows_per_input((high - low) * focal, input_size[1])
    fill_ratio = (high - low) * focal / height
    if fill_ratio < 1:
        focal /= max(fill_ratio, 0.75)
    # crop the bottom, which the next view also covers
    elif fill_ratio < 1 / (1 - _MAX_TRIM_FRACTION):
        low = high - height / focal
    overlap = min(_MIN_OVERLAP_FRACTION * overlap, width / focal / 2)
    if is_full_circle:
        tile_count = int(np.ceil(span / (width / focal - overlap)))
        azimuths = (np.arange(tile_count) * span / tile_count).tolist()
    else:
        azimuths = _compute_tile_centers(start, span, width / focal, overlap)
    for center_height in _compute_tile_centers(
        low, high - low, height / focal, _ROW_OVERLAP * height / focal
    ):
        yield from (
            MercatorView((width, height), focal, False, azimuth, center_height)
            for azimuth in azimuths
        )


def _count_rows_per_input(height: float, input_height: int) -> int:
    return max(1, int(input_height / (height * (1 - 1.2 * _MAX_TRIM_FRACTION))))


def _compute_tile_centers(
    start: float, span: float, tile_length: float, overlap: float
) -> list[float]:
    if tile_length >= span - 1e-9:
        return [start + span / 2]
    tile_count = int(np.ceil((span - overlap) / (tile_length - overlap)))
    return np.linspace(start + tile_length / 2, start + span - tile_length / 2, tile_count).tolist()


def _round_up_to_stride(pixels: float) -> int:
    return int(np.ceil(pixels / STRIDE)) * STRIDE


def _compute_mercator_height(elevations: np.ndarray) -> np.ndarray:
    return np.arcsinh(np.tan(elevations))


def _wrap_angles(angles: np.ndarray) -> np.ndarray:
    return (angles + np.pi) % (2 * np.pi) - np.pi
