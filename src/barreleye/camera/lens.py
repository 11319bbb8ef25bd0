"""The base class of lens models, which map pixels to unit rays and back, also past 180 degrees."""

from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Annotated, ClassVar, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from barreleye.errors import BarreleyeError
from barreleye.geometry.letterbox import Size

Positive = Annotated[float, Field(gt=0)]
Side = Annotated[int, Field(gt=0, le=100_000)]


class Lens(BaseModel, ABC):
    """A mapping between pixels and rays in camera axes: x right, y down, z along the optical axis.

    Pixel coordinates start at the image's top-left corner. A subclass implements `compute_radius`,
    a ray's distance from the axis on the normalized image plane. `focal`, `skew` and `centre` (the
    principal point) map that plane to pixels. `size` is the calibrated (width, height), and `fov`
    is the full field of view in degrees, if known.

    >>> lens = barreleye.read_lens("calibration.yaml")
    >>> rays, valid = lens.unproject(np.array([[640, 480]]))
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    # Whether adjacent rays can project to distant pixels, as between two image circles.
    has_seam: ClassVar[bool] = False
    # Degrees, used if `fov` is None. Extrapolating a calibration further is unreliable.
    default_fov: ClassVar[float] = 220.0
    pixel_fields: ClassVar[tuple[str, ...]] = ("centre", "focal", "skew")

    model: str
    size: tuple[Side, Side] | None = None
    centre: tuple[float, float]
    focal: tuple[Positive, Positive]
    skew: tuple[float, float] = (0.0, 0.0)  # off-diagonal terms: (y to x, x to y)
    fov: float | None = Field(None, gt=0, lt=360)

    @abstractmethod
    def compute_radius(self, angles: np.ndarray) -> np.ndarray:
        """Return the radius on the normalized plane for `angles` from the axis, in radians."""

    def apply_distortion(self, points: np.ndarray) -> np.ndarray:
        """Apply the non-radial distortion to (..., 2) `points` on the normalized plane."""
        return points

    def remove_distortion(self, points: np.ndarray) -> np.ndarray:
        """Invert `apply_distortion` for (..., 2) `points` on the normalized plane."""
        return points

    @model_validator(mode="after")
    def _validate_invertible(self) -> Self:
        if self.max_angle < np.radians(5) or np.linalg.det(self._matrix) <= 0:
            raise ValueError(
                "invalid lens parameters: the projection must be invertible up to "
                "at least 5 degrees from the optical axis"
            )
        return self

    @property
    def max_angle(self) -> float:
        """The max angle from the axis in radians: `fov` / 2, or where the radius stops growing."""
        return float(_compute_radial_profile(self)[0][-1])

    @property
    def pixels_per_radian(self) -> float:
        """The horizontal angular resolution at the principal point."""
        return float(self.compute_radius(np.array(0.01)) / 0.01 * self.focal[0])

    @property
    def _matrix(self) -> np.ndarray:
        return np.array([[self.focal[0], self.skew[0]], [self.skew[1], self.focal[1]]])

    def project(self, rays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Project (..., 3) `rays` in camera axes to (..., 2) pixels and a (...) visibility mask.

        The rays need not be normalized. A ray beyond `max_angle` is clamped to that angle, and is
        false in the mask.

        >>> pixels, visible = lens.project(np.array([[0, 0, 1], [1, 0, 0]]))  # forward, right
        """
        rays = np.asarray(rays, dtype=float)
        radial_norms = np.hypot(rays[..., 0], rays[..., 1])
        angles = np.arctan2(radial_norms, rays[..., 2])
        scale = self.compute_radius(np.minimum(angles, self.max_angle)) / np.maximum(
            radial_norms, 1e-300
        )
        plane_points = self.apply_distortion(
            rays[..., :2] * np.where(radial_norms > 0, scale, 0)[..., None]
        )
        visible = (angles <= self.max_angle + 1e-9) & ((radial_norms > 0) | (rays[..., 2] != 0))
        return plane_points @ self._matrix.T + self.centre, visible

    def project_polygons(self, rays: np.ndarray) -> np.ndarray:
        """Project (N, K, 3) vertex `rays` to (N, K, 2) polygons, none of them split by a seam."""
        return self.project(rays)[0]

    def unproject(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Convert (..., 2) `pixels` to (..., 3) unit rays in camera axes and a (...) valid mask.

        The mask is false outside the image circle.

        >>> rays, valid = lens.unproject(np.array([[640, 480]]))
        """
        offsets = np.asarray(pixels, dtype=float) - self.centre
        plane_points = self.remove_distortion(offsets @ np.linalg.inv(self._matrix).T)
        radii = np.hypot(plane_points[..., 0], plane_points[..., 1])
        profile_angles, profile_radii = _compute_radial_profile(self)
        angles = np.interp(radii, profile_radii, profile_angles)
        xy = plane_points * (np.sin(angles) / np.maximum(radii, 1e-300))[..., None]
        rays = np.concatenate([xy, np.cos(angles)[..., None]], axis=-1)
        return rays, radii <= profile_radii[-1] * (1 + 1e-9)

    def compute_normalized_radii(self, pixels: np.ndarray) -> np.ndarray:
        """Return the distance of (..., 2) `pixels` from the center; 1 is on the image circle."""
        x, y, *radii = self.get_image_circle()
        return np.linalg.norm(np.subtract(pixels, (x, y)) / radii, axis=-1)

    def scale_to_frame(self, frame_size: Size, origin: object = "the lens") -> Self:
        """Return this lens scaled to `frame_size` (width, height).

        Raises `BarreleyeError` if the aspect ratio differs from the calibration's or, if `size` is
        None, if the principal point is far from the frame's center. `origin` identifies the lens in
        the message.
        """
        if self.size is None:
            if (np.abs(np.divide(self.centre, frame_size) - 0.5) > 0.12).any():
                raise BarreleyeError(
                    f"{origin} has no image size, and its center ({self.centre[0]:.0f}, "
                    f"{self.centre[1]:.0f}) is far from that of the "
                    f"{frame_size[0]}x{frame_size[1]} frames; "
                    "add image_width and image_height to it"
                )
            return self.model_copy(update={"size": frame_size})
        if not self.has_aspect_ratio_of(frame_size):
            raise BarreleyeError(
                f"{origin} is for {self.size[0]}x{self.size[1]} images, but the frames are "
                f"{frame_size[0]}x{frame_size[1]}: the aspect ratio differs, so they are "
                "cropped or stretched in an unknown way"
            )
        return self.stretch_to_frame(frame_size)

    def has_aspect_ratio_of(self, frame_size: Size) -> bool:
        """Return whether `size` is None or has the aspect ratio of `frame_size`, up to rounding."""
        scale_x, scale_y = np.divide(frame_size, self.size or frame_size)
        return bool(abs(scale_x / scale_y - 1) <= max(0.005, 2 / min(frame_size)))

    def stretch_to_frame(self, frame_size: Size) -> Self:
        """Return this lens scaled to `frame_size` (width, height), independently in x and y."""
        scale_x, scale_y = np.divide(frame_size, self.size or frame_size).tolist()
        pairs = {key: getattr(self, key) for key in self.pixel_fields}
        scaled = {key: (pair[0] * scale_x, pair[1] * scale_y) for key, pair in pairs.items()}
        return self.model_copy(update={"size": frame_size, **scaled})

    def get_image_circle(self) -> tuple[float, float, float, float]:
        """Return the image circle in pixels, as (center x, center y, radius x, radius y)."""
        max_radius = float(_compute_radial_profile(self)[1][-1])
        return (*self.centre, max_radius * self.focal[0], max_radius * self.focal[1])


@lru_cache(maxsize=256)
def _compute_radial_profile(lens: Lens) -> tuple[np.ndarray, np.ndarray]:
    """Return a lookup table of (angles, radii) over the range in which the radius increases.

    The table is dense enough for interpolation to invert the lens within 0.001 pixels.
    """
    angles = np.linspace(0, np.radians(lens.fov or lens.default_fov) / 2, 8192)
    with np.errstate(all="ignore"):
        radii = lens.compute_radius(angles)
        is_increasing = (np.diff(radii) > 0) & np.isfinite(radii[1:])
    end = len(angles) if is_increasing.all() else int(np.argmin(is_increasing)) + 1
    return angles[:end], radii[:end]
