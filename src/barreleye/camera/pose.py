"""Camera position and orientation. World axes are x forward, y left and z up, in meters."""

import math
from functools import lru_cache
from typing import TYPE_CHECKING, Self

import cv2
import numpy as np
from pydantic import BaseModel, ConfigDict, Field, field_validator

if TYPE_CHECKING:
    from pyproj import Proj

# The rotation from camera to world axes for a level camera that faces the world's +x.
_WORLD_FROM_LEVEL_CAMERA = np.array([[0.0, 0, 1], [-1, 0, 0], [0, -1, 0]])


@lru_cache(maxsize=256)
def _get_rotation_matrix(*degrees: float) -> np.ndarray:
    """Return the rotation by (yaw, pitch, roll). SciPy has it, but takes 0.3 s to import."""
    axes = np.diag(np.radians(degrees))[:, ::-1]  # z, y and x, each scaled by its angle
    yaw, pitch, roll = (cv2.Rodrigues(axis)[0] for axis in axes)
    return yaw @ pitch @ roll


class Pose(BaseModel):
    """A camera's orientation in degrees, and its `position` (x, y, height) in meters.

    Positive `yaw` rotates left, `pitch` down (90 for a ceiling mount) and `roll` clockwise.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    yaw: float = 0.0
    pitch: float = 0.0
    roll: float = 0.0
    position: tuple[float, float, float] | None = None

    @field_validator("position")
    @classmethod
    def _validate_height(cls, position: tuple[float, ...] | None) -> tuple[float, ...] | None:
        if position is not None and position[2] <= 0:
            raise ValueError(
                f"the camera's height (z of [x, y, z]) must be above 0, got {position[2]:g}"
            )
        return position

    @property
    def has_explicit_tilt(self) -> bool:
        """Whether `pitch` or `roll` was set explicitly."""
        return bool(self.model_fields_set & {"pitch", "roll"})

    @property
    def world_from_camera(self) -> np.ndarray:
        """The (3, 3) rotation from camera axes to world axes."""
        return _get_rotation_matrix(self.yaw, self.pitch, self.roll) @ _WORLD_FROM_LEVEL_CAMERA

    @property
    def down(self) -> np.ndarray:
        """The (3,) unit gravity direction in camera axes."""
        return -self.world_from_camera[2]

    @property
    def heading(self) -> float:
        """The `yaw` in degrees with which `from_down` reproduces this orientation.

        For a downward-facing camera it includes the roll.
        """
        rotation = self.world_from_camera @ self.from_down(self.down).world_from_camera.T
        return float(np.degrees(np.arctan2(rotation[1, 0], rotation[0, 0])))

    @classmethod
    def from_matrix(
        cls, world_from_camera: np.ndarray, position: tuple[float, float, float] | None = None
    ) -> Self:
        """Create a pose from a (3, 3) rotation matrix and a `position` in meters."""
        matrix = world_from_camera @ _WORLD_FROM_LEVEL_CAMERA.T
        pitch_cosine = np.hypot(*matrix[:2, 0])
        # The arguments of arctan2. Along the vertical, yaw and roll are the same rotation.
        if pitch_cosine < 1e-7:
            yaw_sides, roll_sides = (-matrix[0, 1], matrix[1, 1]), (0, 1)
        else:
            yaw_sides, roll_sides = (matrix[1, 0], matrix[0, 0]), (matrix[2, 1], matrix[2, 2])
        yaw, pitch, roll = (
            round(math.degrees(math.atan2(*sides)), 6) + 0.0  # never -0.0
            for sides in (yaw_sides, (-matrix[2, 0], pitch_cosine), roll_sides)
        )
        return cls(yaw=yaw, pitch=pitch, roll=roll, position=position)

    @classmethod
    def from_down(
        cls, down: np.ndarray, yaw: float = 0, position: tuple[float, float, float] | None = None
    ) -> Self:
        """Create a pose from `down`, the (3,) gravity direction in camera axes.

        With a `yaw` of 0 degrees, the world's +x is along the optical axis for a wall mount, toward
        the top of the image for a ceiling mount, and toward the bottom for a table mount.
        """
        up = -down / np.linalg.norm(down)
        is_steep = abs(up[2]) > np.sqrt(0.5)
        forward = np.cross(up, [1.0, 0, 0]) if is_steep else np.array([0.0, 0, 1]) - up * up[2]
        forward /= np.linalg.norm(forward)
        yaw_matrix = _get_rotation_matrix(yaw, 0, 0)
        return cls.from_matrix(
            yaw_matrix @ np.stack([forward, np.cross(up, forward), up]), position
        )


class GeoOrigin(BaseModel):
    """The WGS 84 coordinates of the world's (0, 0), in degrees. World x is east and y is north."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    latitude: float = Field(ge=-90, le=90)
    longitude: float = Field(ge=-180, le=180)

    def to_degrees(self, positions: np.ndarray) -> np.ndarray:
        """Convert (N, 2) `positions` in meters to (latitude, longitude). NaN rows remain NaN."""
        degrees = np.full(positions.shape, np.nan)
        is_finite = np.isfinite(positions).all(axis=1)
        east, north = positions[is_finite].T.tolist()
        degrees[is_finite] = np.transpose(_get_map_projection(self)(east, north, inverse=True))
        return degrees[:, ::-1]

    def to_meters(self, degrees: np.ndarray) -> np.ndarray:
        """Convert (N, 2) (latitude, longitude) `degrees` to meters east and north of the origin."""
        return np.transpose(_get_map_projection(self)(*degrees.T[::-1].tolist()))


@lru_cache(maxsize=16)
def _get_map_projection(origin: GeoOrigin) -> Proj:
    """Return the azimuthal equidistant projection, which preserves distance from `origin`.

    It also preserves bearings from `origin`.
    """
    from pyproj import Proj  # imported lazily: the import is slow, and few rigs have an origin

    return Proj(proj="aeqd", lat_0=origin.latitude, lon_0=origin.longitude, datum="WGS84")


def convert_angles_to_rays(azimuths: np.ndarray, elevations: np.ndarray) -> np.ndarray:
    """Convert `azimuths` and `elevations` in radians to (..., 3) unit rays in world axes.

    Azimuth is positive to the right of +x, and elevation above the horizon. They are broadcast.
    """
    cos_elevations = np.cos(elevations)
    x, y = cos_elevations * np.cos(azimuths), -cos_elevations * np.sin(azimuths)
    return np.stack(np.broadcast_arrays(x, y, np.sin(elevations)), -1)


def convert_rays_to_angles(rays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Convert (..., 3) world `rays` to (azimuths, elevations) in radians."""
    x, y, z = np.moveaxis(rays, -1, 0)
    return np.arctan2(-y, x), np.arctan2(z, np.hypot(x, y))
