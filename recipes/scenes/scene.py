"""A scene under construction: its camera, its meshes and their labels."""

import math

import cv2
import numpy as np
from numpy.random import Generator

from barreleye.camera.views import MercatorView, StereographicView, View
from recipes.scenes.furniture import sample_bulky_object
from recipes.scenes.materials import sample_item, sample_log_uniform
from recipes.scenes.mesh import Mesh
from recipes.scenes.people import POSES, PersonGenerator


def sample_view(rng: Generator, side: int, nadir_probability: float = 0.3) -> View:
    """Return a square window of an upright view, at about one of the scales that `detect` uses."""
    zoom, azimuth = sample_log_uniform(rng, 0.8, 1.4), rng.uniform(-np.pi, np.pi)
    if rng.random() < nadir_probability:
        return StereographicView((side, side), 226 * zoom, False, -1, azimuth)
    focal, dips = (480, (8, 30)) if rng.random() < 0.38 else (220, (32, 64))
    height = -math.asinh(math.tan(math.radians(rng.uniform(*dips))))
    return MercatorView((side, side), focal * zoom, False, azimuth, height)


def compute_pixel_rays(view: View, side: int) -> np.ndarray:
    """Return the (side, side, 3) float32 rays of `view`, resampled to `side`, a multiple of 4."""
    centers = (np.indices((side // 4 + 2,) * 2).T - 0.5) * 4 * view.size[0] / side
    rays = cv2.resize(view.to_rays(centers).astype(np.float32), None, fx=4, fy=4)
    return np.ascontiguousarray(rays[4:-4, 4:-4])


class Scene:
    """`class_names` has one entry for each of `meshes`: a class, or None for the background."""

    def __init__(
        self, rng: Generator, view: View, camera_height: float, people: PersonGenerator
    ) -> None:
        self.rng, self.view, self.camera_height, self.people = rng, view, camera_height, people
        self.meshes: list[Mesh] = []
        self.class_names: list[str | None] = []
        self.bounds = np.array([[-100.0, -100.0], [100.0, 100.0]])  # of the floor that is in use
        self._footprints = [(1e3, 1e3, 0.0)]
        self._rays = view.to_rays((np.indices((24, 24)).T.reshape(-1, 2) + 0.5) * view.size[0] / 24)

    def add(self, mesh: Mesh, position=(0, 0), yaw: float = 0.0, class_name=None) -> None:
        self.meshes.append(mesh.place((*position, 0), yaw))
        self.class_names.append(class_name)

    def add_person(self, position, yaw: float, pose: str) -> None:
        self.add(self.people.sample_person(self.rng, pose), position, yaw, "person")

    def is_visible(self, position, radius: float) -> bool:
        """Return whether a sphere of `radius`, 0.8 m above `position`, may be in the view."""
        offset = np.array([*position, 0.8 - self.camera_height])
        distance = math.hypot(*offset)
        angle = math.asin(min(radius / distance, 1)) + 0.04
        return (self._rays @ offset).max() > distance * math.cos(angle)

    def is_free(self, position, radius: float) -> bool:
        """Return whether a circle of the floor is unoccupied and within `bounds`."""
        footprints = np.array(self._footprints)
        gaps = np.hypot(*(footprints[:, :2] - position).T) - footprints[:, 2]
        is_inside = (position > self.bounds[0] + radius) & (position < self.bounds[1] - radius)
        return bool(gaps.min() > radius and is_inside.all())

    def reserve(self, position, radius: float) -> bool:
        """Block a circle of the floor if it is free, and return whether it was."""
        if is_free := self.is_free(position, radius):
            self.block(position, radius)
        return is_free

    def block(self, position, radius: float) -> None:
        self._footprints.append((*position, radius))

    def get_floor_points(self, max_distance: float) -> np.ndarray:
        """Return (N, 2) points below the view's rays, none farther than `max_distance`."""
        distances = (self.camera_height - 0.5) / (-self._rays[:, 2]).clip(1e-3)
        is_near = distances <= max(max_distance, np.quantile(distances, 0.1))
        return (self._rays[:, :2] * distances[:, None])[is_near]

    def add_bulky_objects(self, points: np.ndarray, max_length: float) -> None:
        """Add up to three objects at some of `points`, which are as large as vehicles."""
        rng = self.rng
        for position in rng.choice(points, rng.integers(4)):
            if self.reserve(position, 0.4 * (length := max_length * rng.uniform(0.4, 1))):
                self.add(sample_bulky_object(rng, length), position, rng.uniform(0, 7))

    def add_people(self, points: np.ndarray, group_count: int, max_group_size: int) -> None:
        """Add groups of people who stand, walk, bend or crouch around some of `points`."""
        rng = self.rng
        for _ in range(group_count):
            center, yaw = sample_item(rng, points), rng.uniform(0, 7)
            size, yaw_std = rng.integers(1, max_group_size + 1), sample_item(rng, (0.3, 3))
            for position in rng.normal(center, 0.35 * math.sqrt(size), (size, 2)):
                if self.reserve(position, 0.23):
                    pose = sample_item(rng, POSES, (9, 9, 0, 2, 1))
                    self.add_person(position, rng.normal(yaw, yaw_std), pose)
