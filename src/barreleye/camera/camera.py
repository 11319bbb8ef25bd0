"""A camera: a lens and its pose in the world frame."""

from dataclasses import dataclass, field, replace

import numpy as np

from barreleye.camera.lens import Lens
from barreleye.camera.pose import GeoOrigin, Pose
from barreleye.geometry.letterbox import Size


@dataclass(frozen=True, eq=False)
class Camera:
    """A lens and a pose, which map between frame pixels and rays in world axes.

    `approximate` is true if the lens or tilt is estimated. `mask` is an (H, W) bool array that is
    true at the pixels to ignore.

    `second` is a separate camera, with its own world frame, whose image circle is in the same
    image. The methods apply to the first camera; use `parts` and `get_part_indices` for both.
    """

    lens: Lens
    pose: Pose = field(default_factory=Pose)
    approximate: bool = False
    mask: np.ndarray | None = None
    geo_origin: GeoOrigin | None = None
    second: Camera | None = None

    @property
    def parts(self) -> tuple[Camera, ...]:
        """The separate cameras in the image: only this one, unless `second` is set."""
        return (self,) if self.second is None else (replace(self, second=None), self.second)

    def get_part_indices(self, pixels: np.ndarray) -> np.ndarray:
        """Return the index in `parts` of the camera that captured each of (..., 2) `pixels`."""
        return np.argmin(
            [part.lens.compute_normalized_radii(pixels) for part in self.parts], axis=0
        )

    @property
    def is_fully_masked(self) -> bool:
        """Whether the mask covers every pixel within 90% of the lens's maximum angle."""
        grid = (np.indices((200, 200)).T + 0.5) / 200 * self.size
        rays, valid = self.lens.unproject(grid)
        is_interior = valid & (rays[..., 2] > np.cos(0.9 * self.lens.max_angle))
        return bool(self.is_masked(grid)[is_interior].all())

    @property
    def size(self) -> Size:
        assert self.lens.size is not None
        return self.lens.size

    def project(self, rays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Project (..., 3) world `rays` to (..., 2) pixels and a (...) visibility mask.

        A ray is visible if it is within both the field of view and the image bounds.
        """
        pixels, visible = self.lens.project(rays @ self.pose.world_from_camera)
        (x, y), (width, height) = np.moveaxis(pixels, -1, 0), self.size
        return pixels, visible & (x >= 0) & (x <= width) & (y >= 0) & (y <= height)

    def project_polygons(self, rays: np.ndarray) -> np.ndarray:
        """Project (N, K, 3) world `rays` to (N, K, 2) polygons, none of them split by a seam."""
        return self.lens.project_polygons(rays @ self.pose.world_from_camera)

    def unproject(self, pixels: np.ndarray) -> np.ndarray:
        """Convert (..., 2) `pixels` to (..., 3) unit rays in world axes."""
        return self.lens.unproject(pixels)[0] @ self.pose.world_from_camera.T

    def geolocate(self, positions: np.ndarray) -> np.ndarray | None:
        """Convert (N, 2) ground `positions` in meters to (latitude, longitude) in degrees.

        Returns None if the camera has no `geo_origin`.
        """
        return self.geo_origin.to_degrees(positions) if self.geo_origin else None

    def is_visible(self, rays: np.ndarray) -> np.ndarray:
        """Return a (...) mask of the (..., 3) world `rays` that are visible and not masked."""
        pixels, visible = self.project(rays)
        return visible & ~self.is_masked(pixels)

    def is_masked(self, pixels: np.ndarray) -> np.ndarray:
        """Return `mask` at (..., 2) `pixels`, which are clamped to the image bounds."""
        if self.mask is None:
            return np.zeros(pixels.shape[:-1], bool)
        x, y = np.moveaxis(np.clip(pixels, 0, np.subtract(self.size, 1)).astype(int), -1, 0)
        return self.mask[y, x]
