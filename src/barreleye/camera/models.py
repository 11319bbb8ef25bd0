"""Lens models. To register a new model, add its class to `AnyLens`."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from pydantic import Field

from barreleye.camera.lens import Lens, Positive
from barreleye.geometry.letterbox import Size

Projection = Literal["equidistant", "equisolid", "stereographic"]


class Ideal(Lens):
    """The equidistant, equisolid or stereographic projection, for an uncalibrated lens."""

    model: Projection = "equidistant"

    def compute_radius(self, angles: np.ndarray) -> np.ndarray:
        if self.model == "equidistant":
            return angles
        return 2 * (np.sin if self.model == "equisolid" else np.tan)(angles / 2)

    @classmethod
    def from_circle(
        cls,
        circle: tuple[float, float, float, float],
        fov: float,
        size: Size,
        model: Projection = "equidistant",
    ) -> Self:
        """Create a lens whose `fov` degrees span `circle`, for images of `size` (width, height).

        `circle` is (center x, center y, radius x, radius y) in pixels.
        """
        max_radius = cls(model=model, centre=(0, 0), focal=(1, 1), fov=fov).get_image_circle()[2]
        focal = (circle[2] / max_radius, circle[3] / max_radius)
        return cls(model=model, size=size, centre=circle[:2], focal=focal, fov=fov)


class KannalaBrandt(Lens):
    """The Kannala-Brandt model: `fisheye` in OpenCV, and `equidistant` in Kalibr and ROS."""

    model: Literal["kannala-brandt"] = "kannala-brandt"
    k: tuple[float, float, float, float]

    def compute_radius(self, angles: np.ndarray) -> np.ndarray:
        return angles * np.polyval([*self.k[::-1], 1], angles**2)


class WoodScape(Lens):
    """WoodScape's model: the radius in pixels is k[0] * angle + k[1] * angle^2 + ..."""

    model: Literal["woodscape"] = "woodscape"
    k: tuple[float, ...] = Field(min_length=1, max_length=12)

    def compute_radius(self, angles: np.ndarray) -> np.ndarray:
        return np.polyval([*self.k[::-1], 0], angles)


class Scaramuzza(Lens):
    """OCamCalib's model: a ray's depth is a polynomial in the radius in pixels.

    `depth` has the coefficients of the powers 0, 1, ... As in OCamCalib, negative is forward.
    """

    model: Literal["scaramuzza"] = "scaramuzza"
    depth: tuple[float, ...] = Field(min_length=1, max_length=20)

    def compute_radius(self, angles: np.ndarray) -> np.ndarray:
        # Invert the direct polynomial numerically: OCamCalib's inverse polynomial is approximate.
        radii = np.linspace(0, 5 * abs(self.depth[0]), 16384)
        profile_angles = np.arctan2(radii, -np.polyval(self.depth[::-1], radii))
        return np.interp(angles, np.maximum.accumulate(profile_angles), radii, right=np.nan)


class DoubleSphere(Lens):
    """The double sphere model of Usenko, Demmel and Cremers: `ds` in Kalibr and Basalt."""

    model: Literal["double-sphere"] = "double-sphere"
    xi: float
    alpha: float = Field(ge=0, le=1)

    def compute_radius(self, angles: np.ndarray) -> np.ndarray:
        radial, axial = np.sin(angles), np.cos(angles) + self.xi
        return radial / (self.alpha * np.hypot(radial, axial) + (1 - self.alpha) * axial)


class ExtendedUnified(Lens):
    """The extended unified model of Khomutenko, Garcia and Martinet: `eucm`.

    With `beta` = 1, it is Basalt's `ucm`.
    """

    model: Literal["extended-unified"] = "extended-unified"
    alpha: float = Field(ge=0, le=1)
    beta: Positive = 1.0

    def compute_radius(self, angles: np.ndarray) -> np.ndarray:
        radial, axial = np.sin(angles), np.cos(angles)
        distance = np.sqrt(self.beta * radial**2 + axial**2)
        return radial / (self.alpha * distance + (1 - self.alpha) * axial)


class FieldOfView(Lens):
    """Devernay and Faugeras's model: `fov` in Kalibr, Basalt and COLMAP. `omega` is in radians."""

    model: Literal["field-of-view"] = "field-of-view"
    omega: float = Field(gt=0, lt=np.pi)

    def compute_radius(self, angles: np.ndarray) -> np.ndarray:
        return np.arctan2(2 * np.tan(self.omega / 2) * np.sin(angles), np.cos(angles)) / self.omega


class _BrownConrady(Lens):
    """A projection followed by radial and tangential (`p`) distortion on the normalized plane."""

    p: tuple[float, float] = (0.0, 0.0)

    @abstractmethod
    def _compute_undistorted_radius(self, angles: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def _compute_radial_factor(self, squared_radii: np.ndarray) -> np.ndarray: ...

    def _compute_thin_prism(self, squared_radii: np.ndarray) -> np.ndarray | float:
        return 0.0

    def compute_radius(self, angles: np.ndarray) -> np.ndarray:
        radii = self._compute_undistorted_radius(angles)
        return radii * self._compute_radial_factor(radii**2)

    def _compute_offset(self, points: np.ndarray) -> np.ndarray:
        """Return the tangential and thin prism offsets of (..., 2) radially distorted `points`.

        The offsets are defined on undistorted coordinates, so the radial factor is removed first.
        """
        radii = self._compute_undistorted_radius(np.linspace(0, self.max_angle, 2048))
        factors = self._compute_radial_factor(radii**2)
        factor = np.interp(np.linalg.norm(points, axis=-1), radii * factors, factors)
        x, y = points[..., 0] / factor, points[..., 1] / factor
        (p1, p2), squared_radii = self.p, x**2 + y**2
        tangential = [
            2 * p1 * x * y + p2 * (squared_radii + 2 * x**2),
            p1 * (squared_radii + 2 * y**2) + 2 * p2 * x * y,
        ]
        return np.stack(tangential, axis=-1) + self._compute_thin_prism(squared_radii[..., None])

    def apply_distortion(self, points: np.ndarray) -> np.ndarray:
        return points + self._compute_offset(points)

    def remove_distortion(self, points: np.ndarray) -> np.ndarray:
        estimate, max_radius = points, self.compute_radius(np.array(self.max_angle))
        for _ in range(10):
            # Clamp to `max_radius`: the fixed-point iteration diverges far outside the image
            # circle.
            lengths = np.linalg.norm(estimate, axis=-1, keepdims=True)
            estimate = points - self._compute_offset(
                estimate * (max_radius / np.maximum(lengths, max_radius))
            )
        return estimate


class Mei(_BrownConrady):
    """Mei's unified model: `omnidir` in OpenCV and `omni` in Kalibr, also used by KITTI-360."""

    model: Literal["mei"] = "mei"
    xi: float = Field(ge=0)
    k: tuple[float, float] = (0.0, 0.0)

    def _compute_undistorted_radius(self, angles: np.ndarray) -> np.ndarray:
        return np.sin(angles) / (np.cos(angles) + self.xi)

    def _compute_radial_factor(self, squared_radii: np.ndarray) -> np.ndarray:
        return np.polyval([*self.k[::-1], 1], squared_radii)


class Pinhole(_BrownConrady):
    """OpenCV's standard model. `k` is k1 to k6, and `s` is the thin prism terms s1 to s4."""

    default_fov: ClassVar[float] = 170.0

    model: Literal["pinhole"] = "pinhole"
    k: tuple[float, ...] = Field((), max_length=6)
    s: tuple[float, float, float, float] = (0.0, 0.0, 0.0, 0.0)

    def _compute_undistorted_radius(self, angles: np.ndarray) -> np.ndarray:
        return np.tan(angles)

    def _compute_radial_factor(self, squared_radii: np.ndarray) -> np.ndarray:
        numerator, denominator = ([*k[::-1], 1] for k in (self.k[:3], self.k[3:]))
        return np.polyval(numerator, squared_radii) / np.polyval(denominator, squared_radii)

    def _compute_thin_prism(self, squared_radii: np.ndarray) -> np.ndarray:
        return squared_radii * (self.s[::2] + squared_radii * self.s[1::2])


class ThinPrismFisheye(_BrownConrady):
    """COLMAP's model: Kannala-Brandt with tangential (`p`) and thin prism (`s`) distortion."""

    model: Literal["thin-prism-fisheye"] = "thin-prism-fisheye"
    k: tuple[float, float, float, float]
    s: tuple[float, float] = (0.0, 0.0)

    def _compute_undistorted_radius(self, angles: np.ndarray) -> np.ndarray:
        return angles

    def _compute_radial_factor(self, squared_radii: np.ndarray) -> np.ndarray:
        return np.polyval([*self.k[::-1], 1], squared_radii)

    def _compute_thin_prism(self, squared_radii: np.ndarray) -> np.ndarray:
        return squared_radii * self.s


class _FullSphereLens(Lens):
    """A lens that covers every direction, and therefore has a seam in the image."""

    has_seam: ClassVar[bool] = True

    def compute_radius(self, angles: np.ndarray) -> np.ndarray:
        return angles

    @property
    def max_angle(self) -> float:
        return np.pi


class Equirectangular(_FullSphereLens):
    """Longitude along x and latitude along y. +z projects to `centre`, and -z to the seam."""

    model: Literal["equirectangular"] = "equirectangular"

    @classmethod
    def from_size(cls, size: Size) -> Self:
        """Create a lens that maps the full sphere to an image of `size` (width, height)."""
        width, height = size
        focal = (width / (2 * np.pi), height / np.pi)
        return cls(size=size, centre=(width / 2, height / 2), focal=focal)

    def project(self, rays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        x, y, z = np.moveaxis(np.asarray(rays, dtype=float), -1, 0)
        angles = np.stack([np.arctan2(x, z), np.arctan2(y, np.hypot(x, z))], axis=-1)
        return angles * self.focal + self.centre, np.hypot(np.hypot(x, y), z) > 0

    def project_polygons(self, rays: np.ndarray) -> np.ndarray:
        """Unwrap a polygon that crosses the seam past the image edge nearest to its center."""
        pixels, period = self.project(rays)[0], 2 * np.pi * self.focal[0]
        centers = self.project(rays.sum(axis=1, keepdims=True))[0]
        pixels[..., 0] -= period * np.round((pixels - centers)[..., 0] / period)
        return pixels

    def unproject(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        angles = (np.asarray(pixels, dtype=float) - self.centre) / self.focal
        longitudes, latitudes = np.moveaxis(angles, -1, 0)
        cos_latitudes = np.cos(latitudes)
        rays = [
            cos_latitudes * np.sin(longitudes),
            np.sin(latitudes),
            cos_latitudes * np.cos(longitudes),
        ]
        return np.stack(rays, axis=-1), np.abs(latitudes) <= np.pi / 2 + 1e-9

    def scale_to_frame(self, frame_size: Size, origin: object = "the lens") -> Self:
        """Return the lens for `frame_size`. The sphere fills a frame of any aspect ratio."""
        return self.from_size(frame_size)


class DualFisheye(_FullSphereLens):
    """Two back-to-back equidistant lenses of `fov` degrees each, in the front lens's axes.

    The back image is rotated clockwise by `back_roll` degrees. At 0, both images have the same up
    direction.
    """

    pixel_fields: ClassVar[tuple[str, ...]] = (*Lens.pixel_fields, "back_centre", "back_focal")

    model: Literal["dual-fisheye"] = "dual-fisheye"
    fov: float = Field(ge=180, lt=360)
    back_centre: tuple[float, float]
    back_focal: tuple[Positive, Positive]
    back_roll: float = 0.0

    @classmethod
    def from_circles(
        cls, circles: Sequence[Sequence[float]], size: Size, fov: float, back_roll: float = 0
    ) -> Self:
        """Create the lens from its front and back `circles`, for images of `size` (width, height).

        Each circle is (center x, center y, radius x, radius y) in pixels.
        """
        front, back = circles
        max_angle = np.radians(fov / 2)
        return cls(
            size=size,
            fov=fov,
            centre=front[:2],
            focal=np.divide(front[2:], max_angle).tolist(),
            back_centre=back[:2],
            back_focal=np.divide(back[2:], max_angle).tolist(),
            back_roll=back_roll,
        )

    @property
    def halves(self) -> tuple[Ideal, Ideal]:
        """The front and back lenses, each in its own camera axes."""
        return (
            Ideal(size=self.size, centre=self.centre, focal=self.focal, fov=self.fov),
            Ideal(size=self.size, centre=self.back_centre, focal=self.back_focal, fov=self.fov),
        )

    @property
    def back_from_front(self) -> np.ndarray:
        """The (3, 3) rotation from the front lens's axes to the back lens's."""
        cos, sin = np.cos(np.radians(self.back_roll)), np.sin(np.radians(self.back_roll))
        return np.array([[-cos, -sin, 0], [-sin, cos, 0], [0, 0, -1]])

    def project(self, rays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rays = np.asarray(rays, dtype=float)
        return self._project_by_lens(rays, rays[..., 2:] >= 0), (rays**2).sum(axis=-1) > 0

    def project_polygons(self, rays: np.ndarray) -> np.ndarray:
        """Project a polygon that crosses the seam entirely with the lens that has its center."""
        return self._project_by_lens(rays, rays[..., 2:].sum(axis=1, keepdims=True) >= 0)

    def _project_by_lens(self, rays: np.ndarray, in_front: np.ndarray) -> np.ndarray:
        front, back = self.halves
        return np.where(
            in_front, front.project(rays)[0], back.project(rays @ self.back_from_front.T)[0]
        )

    def unproject(self, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (front, front_valid), (back, back_valid) = (half.unproject(pixels) for half in self.halves)
        in_front = np.less_equal(*(half.compute_normalized_radii(pixels) for half in self.halves))
        rays = np.where(in_front[..., None], front, back @ self.back_from_front)
        return rays, front_valid | back_valid


AnyLens = Annotated[
    DoubleSphere
    | DualFisheye
    | Equirectangular
    | ExtendedUnified
    | FieldOfView
    | Ideal
    | KannalaBrandt
    | Mei
    | Pinhole
    | Scaramuzza
    | ThinPrismFisheye
    | WoodScape,
    Field(discriminator="model"),
]
