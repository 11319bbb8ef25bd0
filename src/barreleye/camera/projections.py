"""Dewarping for display: panoramas, pan-tilt views and top-down views of the ground."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal, NamedTuple

import numpy as np

from barreleye.camera.camera import Camera
from barreleye.camera.pose import Pose, convert_angles_to_rays
from barreleye.camera.resampling import Pyramid, Resampler
from barreleye.camera.views import MercatorView, View
from barreleye.errors import BarreleyeError
from barreleye.geometry.letterbox import Size, get_image_size

ProjectionName = Literal["panorama", "double", "quad", "perspective", "top"]

# The (columns, rows) of views in each projection.
GRIDS = {"panorama": (1, 1), "double": (1, 2), "quad": (2, 2), "perspective": (1, 1), "top": (1, 1)}

_MAX_ELEVATION = 70  # degrees; the Mercator projection diverges toward the poles
_WALL_ELEVATION = 40  # degrees; above this, a wall camera shows only ceiling or sky
_MAX_WIDTH = 4096  # limits the default size: some players cannot decode wider H.264
_MAX_STRIP_HEIGHT_RATIO = 0.75  # height / width
_DEFAULT_FOV = {"quad": 90.0, "perspective": 90.0, "top": 140.0}


@dataclass(frozen=True)
class PerspectiveView(View):
    """A pinhole view at `pose`. `shift` is its center's offset from the axis, in focal lengths."""

    pose: Pose
    shift: tuple[float, float] = (0.0, 0.0)

    def _unproject_plane(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        rays = np.stack([x + self.shift[0], y + self.shift[1], np.ones_like(x)], -1)
        return rays / np.linalg.norm(rays, axis=-1, keepdims=True) @ self.pose.world_from_camera.T

    def _project_to_plane(self, rays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x, y, z = np.moveaxis(rays @ self.pose.world_from_camera, -1, 0)
        depth = np.where(z > 0, z, np.nan)
        return x / depth - self.shift[0], y / depth - self.shift[1]


class _Pane(NamedTuple):
    corner: np.ndarray
    view: View
    part: int  # index into the camera's `parts`


class Projection:
    """Dewarps one camera's frames to a grid of upright views. Call it with an RGB frame.

    `size` is the dewarped image's (width, height). Points are (..., 2) pixels from an image's
    top-left corner. A point that is not visible in the other image maps to NaN.

    >>> panorama = barreleye.projection("frame.jpg", to="panorama", mount="ceiling")
    >>> dewarped = panorama(barreleye.read_image("frame.jpg"))
    >>> panorama.to_fisheye(panorama.from_fisheye([[400, 300]]))
    array([[400., 300.]])
    """

    def __init__(self, camera: Camera, views: Sequence[Sequence[View]]) -> None:
        """`views` are rows of equally sized views. With two cameras, each has half of the rows."""
        self.camera, (width, height) = camera, views[0][0].size
        self.size: Size = (width * len(views[0]), height * len(views))
        self._parts = parts = camera.parts
        self._panes = [
            _Pane(np.array([column * width, row * height]), view, row * len(parts) // len(views))
            for row, row_views in enumerate(views)
            for column, view in enumerate(row_views)
        ]

    def __call__(self, image: np.ndarray) -> np.ndarray:
        """Return the dewarped version of `image`, an (H, W, 3) uint8 frame of this camera."""
        if get_image_size(image) != self.camera.size:
            sizes = ["{}x{}".format(*size) for size in (self.camera.size, get_image_size(image))]
            raise BarreleyeError(f"this projection is for {sizes[0]} frames, not {sizes[1]}")
        dewarped = np.empty((self.size[1], self.size[0], *image.shape[2:]), np.uint8)
        self.render(image, dewarped)
        return dewarped

    def render(self, image: np.ndarray, out: np.ndarray, fill: int = 0) -> None:
        """Dewarp `image` into `out`, writing `fill` outside the camera's field of view.

        Both arrays are either full-size images or half-size chroma planes.
        """
        pyramid, step = Pyramid(image), self.size[0] // out.shape[1]
        resamplers = self._resamplers if step == 1 else self._chroma_resamplers
        for (corner, view, _), resampler in zip(self._panes, resamplers, strict=True):
            (x0, y0), (x1, y1) = corner // step, (corner + view.size) // step
            resampler(pyramid, out[y0:y1, x0:x1], fill)

    def from_fisheye(self, points: np.typing.ArrayLike) -> np.ndarray:
        """Map (..., 2) fisheye `points` to pixels of the dewarped image, or NaN if not visible.

        A point that appears in several views maps to the one whose center is nearest.

        >>> dewarped_points = panorama.from_fisheye([[400, 300]])
        """
        pixels = np.asarray(points, float)
        part_indices = self.camera.get_part_indices(pixels)
        result, min_offset = np.full(pixels.shape, np.nan), np.full(pixels.shape[:-1], 0.5 + 1e-9)
        for corner, view, part in self._panes:
            camera = self._parts[part]
            visible = camera.lens.unproject(pixels)[1] & (part_indices == part)
            view_points = view.from_rays(camera.unproject(pixels))
            offset = np.abs(view_points / view.size - 0.5).max(axis=-1)
            is_closer = visible & (offset < min_offset)
            result = np.where(is_closer[..., None], view_points + corner, result)
            min_offset = np.where(is_closer, offset, min_offset)
        return result

    def to_fisheye(self, points: np.typing.ArrayLike) -> np.ndarray:
        """Map (..., 2) `points` of the dewarped image to fisheye pixels, or NaN if not visible.

        >>> fisheye_points = panorama.to_fisheye([[120, 80]])
        """
        dewarped_points = np.asarray(points, float)
        result = np.full(dewarped_points.shape, np.nan)
        for corner, view, part in self._panes:
            pixels, visible = self._parts[part].project(view.to_rays(dewarped_points - corner))
            inside = ((dewarped_points >= corner) & (dewarped_points <= corner + view.size)).all(
                axis=-1
            )
            result = np.where((visible & inside)[..., None], pixels, result)
        return result

    @cached_property
    def _resamplers(self) -> list[Resampler]:
        return [
            Resampler(self._parts[part], view.size, view.to_rays) for _, view, part in self._panes
        ]

    @cached_property
    def _chroma_resamplers(self) -> list[Resampler]:
        def compute_chroma_rays(view: View, points: np.ndarray) -> np.ndarray:
            return view.to_rays(2 * points)

        half_size = (self.camera.size[0] // 2, self.camera.size[1] // 2)
        chroma_cameras = [
            Camera(part.lens.scale_to_frame(half_size), part.pose) for part in self._parts
        ]
        return [
            Resampler(
                chroma_cameras[part],
                (view.size[0] // 2, view.size[1] // 2),
                partial(compute_chroma_rays, view),
            )
            for _, view, part in self._panes
        ]


class _ViewOptions(NamedTuple):
    to: ProjectionName
    pan: float | None
    tilt: float | None
    fov: float | None


class _Coverage(NamedTuple):
    """A camera's visible range in degrees: `span` of azimuth centered on `pan`, and elevations."""

    pan: float
    span: float
    min_elevation: float
    max_elevation: float


def _compute_coverage(camera: Camera) -> _Coverage:
    azimuths, elevations = np.arange(360), np.arange(-_MAX_ELEVATION, _MAX_ELEVATION + 1)
    visible = camera.project(
        convert_angles_to_rays(np.radians(azimuths), np.radians(elevations)[:, None])
    )[1]
    if not visible.any():
        return _Coverage(0, 360, -_MAX_ELEVATION, _MAX_ELEVATION)
    # Ignore barely visible azimuths and elevations: the thin region visible behind a tilted camera
    # would otherwise take half of the output.
    columns = azimuths[visible.sum(axis=0) > 0.3 * visible.sum(axis=0).max()]
    rows = elevations[visible.sum(axis=1) > 0.2 * visible.sum(axis=1).max()]
    gaps = np.diff(columns, append=columns[0] + 360)
    span = 361 - gaps.max()
    pan = 0 if span == 360 else columns[gaps.argmax()] + gaps.max() + (span - 1) / 2
    is_wall = span < 360 and rows[0] < -_WALL_ELEVATION
    max_elevation = min(rows[-1], _WALL_ELEVATION) if is_wall else rows[-1]
    return _Coverage(float(pan), float(span), rows[0] - 0.5, max_elevation + 0.5)


def plan_projection(
    camera: Camera,
    to: ProjectionName = "panorama",
    pan: float | None = None,
    tilt: float | None = None,
    fov: float | None = None,
    size: Size | None = None,
) -> Projection:
    """Create the projection of type `to` for `camera`, with output `size` (width, height).

    Angles are in degrees: `pan` is to the right, `tilt` is downward, and `fov` is the horizontal
    field of one view. Arguments that are None default to the camera's visible range and native
    resolution.
    """
    columns, rows = GRIDS[to]
    pane_size = None
    if size:
        width, height = size[0] // columns, size[1] // rows // len(camera.parts)
        pane_size = width // 2 * 2, height // 2 * 2  # chroma subsampling needs even dimensions
    views: list[list[View]] = []
    for part in camera.parts:
        plan = _plan_panoramas if to in ("panorama", "double") else _plan_perspectives
        views += plan(part, _ViewOptions(to, pan, tilt, fov), pane_size)
        pane_size = views[0][0].size
    return Projection(camera, views)


def _plan_perspectives(
    camera: Camera, options: _ViewOptions, pane_size: Size | None
) -> list[list[View]]:
    coverage, (to, pan, tilt, fov) = _compute_coverage(camera), options
    fov = fov or _DEFAULT_FOV[to]
    half_width = np.tan(np.radians(fov) / 2)
    if pane_size is None:
        width = camera.lens.pixels_per_radian * 2 * min(half_width, np.radians(fov) * 0.7)
        width = np.clip(width, 640, _MAX_WIDTH / GRIDS[to][0])
        pane_size = _round_to_even_size(width, width if to == "top" else width * 3 / 4)
    create_view = partial(PerspectiveView, pane_size, pane_size[0] / 2 / half_width, False)
    pan = coverage.pan if pan is None else pan
    if to == "top":
        # Shift the view forward for a wall camera, which shows no ground behind it.
        forward_shift = 0.0 if coverage.span == 360 else half_width * pane_size[1] / pane_size[0]
        return [[create_view(Pose(yaw=-pan, pitch=90), (0.0, -forward_shift))]]
    tilt = -(coverage.min_elevation + coverage.max_elevation) / 2 if tilt is None else tilt
    if to == "perspective":
        return [[create_view(Pose(yaw=-pan, pitch=tilt))]]
    max_offset = max(coverage.span - fov, 0) / 2
    pan_offsets = (
        np.arange(4) * 90.0 if coverage.span == 360 else np.linspace(-max_offset, max_offset, 4)
    )
    return [
        [create_view(Pose(yaw=-pan - offset, pitch=tilt)) for offset in row]
        for row in pan_offsets.reshape(2, 2)
    ]


def _plan_panoramas(
    camera: Camera, options: _ViewOptions, pane_size: Size | None
) -> list[list[View]]:
    """Return Mercator strips, one per row, that cover consecutive azimuth ranges."""
    coverage, (to, pan, tilt, fov) = _compute_coverage(camera), options
    strip_count = GRIDS[to][1]
    span = np.radians(fov or coverage.span / strip_count)
    low, high = np.arcsinh(np.tan(np.radians([coverage.min_elevation, coverage.max_elevation])))
    if pane_size is None:
        width = min(span * camera.lens.pixels_per_radian, _MAX_WIDTH)
        pane_size = _round_to_even_size(
            width, width * min((high - low) / span, _MAX_STRIP_HEIGHT_RATIO)
        )
    focal = pane_size[0] / span
    center_height = (low + high) / 2
    if tilt is not None:
        center_height = np.arcsinh(np.tan(np.radians(np.clip(-tilt, -89, 89))))
    # Align the top edge, so that any strip height includes the horizon, where most objects are.
    elif high < -low / 2:
        center_height = high - pane_size[1] / focal / 2
    first_azimuth = np.radians(coverage.pan if pan is None else pan)
    first_azimuth -= 0 if coverage.span == 360 else span * (strip_count - 1) / 2
    return [
        [MercatorView(pane_size, focal, False, first_azimuth + index * span, center_height)]
        for index in range(strip_count)
    ]


def _round_to_even_size(width: float, height: float) -> Size:
    return max(2, 2 * round(width / 2)), max(2, 2 * round(height / 2))
