"""Random car parks under a fisheye camera that faces down, with the state of every bay."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from barreleye.camera.camera import Camera
from barreleye.camera.models import Ideal
from barreleye.camera.pose import Pose
from barreleye.camera.views import View
from recipes.scenes import furniture, streets
from recipes.scenes.materials import sample_item, sample_log_uniform
from recipes.scenes.mesh import Mesh, make_quads, make_rectangles, make_rotation
from recipes.scenes.renderer import Renderer
from recipes.scenes.scene import Scene
from recipes.scenes.vehicles import sample_vehicle

MIN_DEPRESSION_DEGREES = 12  # of a labeled bay's center below the horizon
MAX_DISTANCE = 42.0  # meters
_UNLABELED_MARGIN = 7.0  # meters of parked vehicles behind the farthest labeled bay
_VEHICLE_POOL_SIZE = 16
_CORNERS = np.array([[-0.5, -0.5], [0.5, -0.5], [0.5, 0.5], [-0.5, 0.5]])


@dataclass(frozen=True)
class FisheyeView(View):
    """The whole frame of a 180-degree lens that faces down; equidistant or stereographic."""

    is_equidistant: bool

    @classmethod
    def from_side(cls, side: int, is_equidistant: bool) -> FisheyeView:
        return cls((side, side), side / (np.pi if is_equidistant else 4), False, is_equidistant)

    @property
    def camera(self) -> Camera:
        model = "equidistant" if self.is_equidistant else "stereographic"
        circle = (self.size[0] / 2,) * 4
        return Camera(Ideal.from_circle(circle, 180, self.size, model), Pose(pitch=90))

    def _unproject_plane(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        radii = np.hypot(x, y).clip(1e-9)
        angles = radii if self.is_equidistant else 2 * np.arctan(radii / 2)
        scale = np.sin(angles) / radii
        return np.stack([-y * scale, -x * scale, -np.cos(angles)], axis=-1)

    def _project_to_plane(self, rays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        distances = np.hypot(rays[..., 0], rays[..., 1]).clip(1e-9)
        angles = np.arctan2(distances, -rays[..., 2])
        scale = (angles if self.is_equidistant else 2 * np.tan(angles / 2)) / distances
        return -rays[..., 1] * scale, -rays[..., 0] * scale


class Placement(NamedTuple):
    mesh: Mesh
    position: np.ndarray  # (2,) meters
    yaw: float


class CarPark:
    """Rows of perpendicular, angled or parallel bays along x, rotated by `yaw` about the camera.

    polygons  (N, 4, 2) corners of the bays in meters, before the rotation
    vehicles  the parked vehicles by bay index
    aisles    the y of each aisle's center line
    """

    def __init__(self, rng: Generator, renderer: Renderer, view: FisheyeView) -> None:
        self.rng, self._renderer, self._view = rng, renderer, view
        self.camera_height, self.yaw = sample_log_uniform(rng, 3.5, 14), rng.uniform(0, 2 * np.pi)
        self.radius = min(
            self.camera_height / np.tan(np.radians(MIN_DEPRESSION_DEGREES)), MAX_DISTANCE
        )
        self._pool = [
            sample_vehicle(rng, renderer.vehicle_meshes, False).mesh
            for _ in range(_VEHICLE_POOL_SIZE)
        ]
        self._lay_out_bays()
        self.centers = self.polygons.mean(axis=1)
        self.labeled_indices = np.flatnonzero(np.hypot(*self.centers.T) <= self.radius)
        occupied_indices = np.flatnonzero(rng.random(len(self.centers)) < rng.uniform(0.2, 0.8))
        self.vehicles = {index: self.sample_parked_vehicle(index) for index in occupied_indices}
        self._background = [*self._sample_ground(), *self._sample_clutter()]
        self._light_seed = rng.integers(2**32)

    def sample_parked_vehicle(self, bay_index: int) -> Placement:
        rng = self.rng
        offset = make_rotation(2, self.bay_yaw)[:2, :2] @ rng.normal(0, (0.17, 0.3))
        yaw = self.bay_yaw + rng.normal(0, 0.04) + np.pi * rng.integers(2)
        return Placement(sample_item(rng, self._pool), self.centers[bay_index] + offset, yaw)

    def sample_aisle_vehicles(self, mean_count: float) -> list[Placement]:
        """Return about `mean_count` vehicles in each aisle, none of them in a bay."""
        rng, positions = self.rng, np.arange(-self.radius, self.radius, 6.5)
        return [
            Placement(sample_item(rng, self._pool), np.array([x, y + rng.uniform(-1.5, 1.5)]), 1.57)
            for y in self.aisles
            for x in positions[rng.random(len(positions)) < mean_count / len(positions)]
        ]

    def project_bays(self) -> np.ndarray:
        """Return the (M, 4, 2) frame pixels of the corners of the bays in `labeled_indices`."""
        corners = np.insert(self.polygons[self.labeled_indices], 2, -self.camera_height, axis=2)
        return self._view.from_rays(corners @ make_rotation(2, self.yaw).T)

    def render_frame(self, vehicles: list[Placement], condition: str) -> np.ndarray:
        """Return the RGB frame with `vehicles`. The light is the same in every call."""
        rng, rotation = np.random.default_rng(self._light_seed), make_rotation(2, self.yaw)[:2, :2]
        scene = Scene(rng, self._view, self.camera_height, self._renderer.people)
        for mesh, position, yaw in [*self._background, *vehicles]:
            scene.add(mesh, rotation @ position, yaw + self.yaw)
        image = self._renderer.render(scene, condition, False).image
        offsets = np.indices(image.shape[:2]) + 0.5 - len(image) / 2
        return image * (np.hypot(*offsets) < len(image) / 2)[..., None]

    def _lay_out_bays(self) -> None:
        rng, extent = self.rng, self.radius + _UNLABELED_MARGIN
        self.bay_yaw = np.radians(sample_item(rng, (0, 30, -30, 45, -45, 90), (12, 1, 1, 1, 1, 3)))
        width, length = rng.uniform((2.3, 4.7), (2.9, 5.5))
        if is_parallel := self.bay_yaw == np.pi / 2:
            size = np.array([length + 1, width])
        else:
            size = np.array([width / np.cos(self.bay_yaw), (length + abs(self.bay_yaw) * 1.5)])
            size[1] *= np.cos(self.bay_yaw)
        corners = _CORNERS * size
        corners[:, 0] -= (0 if is_parallel else np.tan(self.bay_yaw)) * corners[:, 1]
        gap = sample_item(rng, (0, rng.uniform(0.3, 2.5)))
        period = 2 * size[1] + gap + rng.uniform(5.5, 8)
        self.aisles = np.arange(-extent - period, extent + period, period) + rng.uniform(0, period)
        rows = self.aisles[:, None] + period / 2 + np.array([-1, 1]) * (size[1] + gap) / 2
        columns = np.arange(-extent, extent, size[0]) + rng.uniform(0, size[0])
        centers = np.stack(np.meshgrid(columns, rows.ravel()), axis=-1).reshape(-1, 2)
        self.polygons = centers[np.hypot(*centers.T) < extent][:, None] + corners
        self.aisles = self.aisles[np.abs(self.aisles) < self.radius]

    def _sample_ground(self) -> list[Placement]:
        """Return the pavement, which must be the first mesh of a scene, and what is drawn on it."""
        rng, polygons, origin = self.rng, self.polygons, np.zeros(2)
        meshes = [make_rectangles((0, 0, 0), (600, 600), streets.sample_pavement(rng))]
        if rng.random() < 0.3:
            meshes.append(
                make_quads(np.insert(polygons, 2, 0.008, 2), streets.sample_pavement(rng))
            )
        paint, half_width = streets.sample_road_paint(rng), rng.uniform(0.04, 0.08)
        for start, end, normal in ((1, 2, (1, 0)), (0, 1, (0, 1)), (2, 3, (0, 1))):
            if rng.random() < (0.9 if start == 1 else 0.35):
                offsets = np.outer((-1, -1, 1, 1), normal) * half_width
                lines = polygons[:, [start, end, end, start]] + offsets
                meshes.append(make_quads(np.insert(lines, 2, 0.02, axis=2), paint))
        placements = [Placement(mesh, origin, 0) for mesh in meshes]
        for center in rng.choice(self.centers, rng.integers(len(self.centers) // 8 + 1)):
            placements.append(Placement(streets.sample_marking(rng), center, self.bay_yaw))
        return placements

    def _sample_clutter(self) -> list[Placement]:
        """Return people, trees, masts and small objects, none of which occupies a bay."""
        rng, placements = self.rng, []
        for position in rng.normal(rng.choice(self.centers, rng.integers(4, 16)), 1):
            if (kind := rng.random()) < 0.3:
                mesh = self._renderer.people.sample_person(rng, "walk")
            elif kind < 0.55 or np.hypot(*position) < 6:
                mesh = furniture.sample_floor_object(rng)
            elif kind < 0.8 and self.camera_height > 6:
                mesh = streets.sample_tree(rng)
            else:
                mesh = streets.sample_mast(rng, rng.uniform(0.5, 0.9) * self.camera_height)
            placements.append(Placement(mesh, position, rng.uniform(0, 7)))
        return placements
