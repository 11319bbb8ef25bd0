"""Render the demo's data: a parking garage under a ceiling fisheye camera, with exact polygons.

Floor positions are complex numbers x + iy in meters, with the origin directly below the camera.
A heading is a unit complex number that rotates an object about the vertical axis.
"""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np
import shapely
import yaml

from barreleye.camera.camera import Camera
from barreleye.camera.models import Ideal
from barreleye.camera.pose import Pose
from barreleye.datasets.coco import write_coco
from barreleye.files import write_file
from barreleye.geometry.letterbox import resize_image
from barreleye.geometry.polygons import convert_mask_to_polygon
from barreleye.media.images import write_image
from barreleye.media.recording import Recording
from barreleye.structures import Dataset, Objects, Sample

CLASS_NAMES = ("vehicle", "person", "cone")
IMAGE_SIZE = 384  # width and height in pixels
FOV = 170  # degrees
_CAMERA_HEIGHT = 3.2  # meters

_RENDER_SIZE = 2 * IMAGE_SIZE  # Images are supersampled 2x for antialiasing.
_LIGHT_DIRECTION = np.array([0.4, 0.3, 0.87])
# Per class, in meters: minimum and maximum distance from the origin, and collision radius.
_PLACEMENT = {"vehicle": (2.0, 4.2, 1.9), "person": (0.9, 3.2, 0.7), "cone": (0.3, 2.6, 0.6)}
_MIN_VISIBLE_FRACTION = 0.5  # An object with less of its area visible becomes an ignore region.
# The affine floor-to-texture transform of the video, in meters. It aligns the aisle with y.
_VIDEO_FLOOR_TRANSFORM = np.array([[0, 1, 1.25], [1, 0, 6.5]])
_BAY_CORNERS = np.array([-1.15j, 4.4 - 1.15j, 4.4 + 1.15j, 1.15j, -1.15j])
# The video's objects: class name, heading, and waypoints as {time in seconds: floor position}.
_TRAJECTORIES: list[tuple[str, complex, dict[float, complex]]] = [
    ("vehicle", 1, {0: 3.2 + 2.5j}),
    ("vehicle", 1, {0: -3.4}),
    ("vehicle", 1, {0: 4.2 - 2.5j, 2: 3.2 - 2.5j}),
    ("person", 1j, {0: 0.8 - 1j, 7: 0.3 + 3.2j}),
    ("person", 1j, {0: -0.4 + 3j, 10: -0.9 - 2.6j}),
    ("person", 1j, {2: 0.2 - 3.2j, 10: 0.8 + 1.6j}),
]

Face = tuple[np.ndarray, np.ndarray]  # (K, 3) vertices in meters, and an RGB color


class _GarageScene:
    """The camera, with the floor position and the vignetting of each of its pixels."""

    def __init__(self) -> None:
        lens = Ideal.from_circle((_RENDER_SIZE / 2,) * 4, FOV, (_RENDER_SIZE, _RENDER_SIZE))
        self.camera = Camera(lens, Pose(pitch=90, position=(0, 0, _CAMERA_HEIGHT)))
        rays, in_lens = lens.unproject(np.indices(self.camera.size).T + 0.5)
        rays = rays @ self.camera.pose.world_from_camera.T
        floor_points = rays[..., :2] * _CAMERA_HEIGHT / np.maximum(-rays[..., 2:], 1e-3)
        self._floor_points = floor_points.astype(np.float32)
        vignette = 255 * in_lens * (0.45 + 0.55 * np.abs(rays[..., 2]))
        self._vignette = vignette[..., None].repeat(3, 2).astype(np.uint8)

    def render_floor(self, rng: np.random.Generator, axis_aligned: bool = False) -> np.ndarray:
        """Render concrete with parking bay lines, from a texture of 32 pixels per meter."""
        stains = cv2.resize(rng.normal(0, 5, (16, 10, 1)) + rng.normal(0, 4, 3), (160, 256))
        texture = (stains + rng.uniform(85, 125)).astype(np.uint8)
        texture[:160, [0, 1, 2, 80, 81, 82]] = texture[:3] = 200
        matrix = cv2.getRotationMatrix2D((0, 0), rng.uniform(0, 360), 32)
        matrix[:, 2] = rng.uniform(0, 256, 2)
        if axis_aligned:
            matrix = 32 * _VIDEO_FLOOR_TRANSFORM
        coordinates = cv2.transform(self._floor_points, matrix)
        return cv2.remap(texture, coordinates, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_WRAP)

    def apply_vignette(self, image: np.ndarray) -> np.ndarray:
        """Darken `image` toward the edge of the image circle, and make it black outside."""
        return cv2.multiply(image, self._vignette, scale=1 / 255)

    def project_polyline(self, *corners: complex) -> list[list[float]]:
        """Project a floor polyline to pixels, subdividing each segment to follow the distortion."""
        points = np.linspace(corners[:-1], corners[1:], 8, axis=1).ravel()
        points = points[np.r_[True, np.diff(points) != 0]]
        rays = np.c_[points.real, points.imag, np.full(len(points), -_CAMERA_HEIGHT)]
        return self.camera.project(rays)[0].round(1).tolist()


def write_garage(directory: Path, split: str, count: int, seed: int) -> Path:
    """Render `count` images from `seed` into `directory/split`. Return the COCO file's path."""
    scene, rng, samples = _GarageScene(), np.random.default_rng(seed), []
    size = (IMAGE_SIZE, IMAGE_SIZE)
    for image_id in range(1, count + 1):
        image = scene.render_floor(rng)
        objects = _draw_random_objects(image, scene.camera, rng)
        path = directory / split / f"{image_id:04d}.jpg"
        write_image(path, resize_image(scene.apply_vignette(image), size))
        samples.append(Sample(path, size, objects.scale_coordinates(0.5, 0.5), image_id))
    label_path = directory / f"{split}.json"
    write_coco(Dataset(label_path, tuple(samples), CLASS_NAMES, (1, 2, 3)), label_path)
    return label_path


def write_garage_video(path: Path, seconds: float = 10) -> Path:
    """Write a 10 fps video to `path` in which people walk along the aisle and a car parks.

    Returns the path of a `rig.yaml` in the same directory, with a counting line and the bays.
    """
    scene, rng = _GarageScene(), np.random.default_rng(5)
    floor = scene.render_floor(rng, axis_aligned=True)
    moving_objects = [
        (_build_mesh(name, rng), heading, waypoints) for name, heading, waypoints in _TRAJECTORIES
    ]
    with closing(Recording(path, scene.camera.size)) as recording:
        for timestamp in np.arange(0, seconds, 0.1):
            image = floor.copy()
            instances = [
                (complex(np.interp(timestamp, [*waypoints], [*waypoints.values()])), mesh, heading)
                for mesh, heading, waypoints in moving_objects
            ]
            instances.sort(key=lambda instance: -abs(instance[0]))  # Draw the farthest first.
            for position, mesh, heading in instances:
                for points, color in _project_faces(scene.camera, mesh, position, heading):
                    cv2.fillPoly(image, [points], color)
            recording.write(scene.apply_vignette(image), timestamp)
    bays = {
        f"{row}{column + 1}": scene.project_polyline(*(x + 1j * y + sign * _BAY_CORNERS))[:-1]
        for row, x, sign in (("A", 1.5, 1), ("B", -1.5, -1))
        for column, y in enumerate((2.5, 0, -2.5))
    }
    camera = {
        "name": "garage",
        "lens": FOV,
        "pose": {"pitch": 90, "position": [0, 0, _CAMERA_HEIGHT]},
        "size": list(scene.camera.size),
        "lines": {"aisle": scene.project_polyline(1.4 + 0.8j, -1.4 + 0.8j)},
        "bays": bays,
    }
    rig_path = path.with_name("rig.yaml")
    write_file(rig_path, yaml.safe_dump({"cameras": [camera]}, default_flow_style=None))
    return rig_path


def _build_frustum(
    bottom: tuple[float, ...], top: tuple[float, ...], color: np.ndarray, side_count: int
) -> list[Face]:
    """Return the side faces and top face of a frustum between two horizontal polygons.

    `bottom` and `top` are each (half length, half width, height above the floor) in meters.
    """
    angles = (np.arange(side_count) + 0.5) * 2 * np.pi / side_count
    unit_polygon = np.c_[np.cos(angles), np.sin(angles)] / np.cos(np.pi / side_count)
    unit_ring = np.c_[unit_polygon, np.ones(side_count)]
    lower, upper = unit_ring * bottom, unit_ring * top
    walls = np.stack([lower, np.roll(lower, -1, 0), np.roll(upper, -1, 0), upper], axis=1)
    return [(vertices, color) for vertices in (*walls, upper)]


def _build_mesh(name: str, rng: np.random.Generator) -> list[Face]:
    """Return the faces of an object of class `name`, from bottom to top.

    For a ceiling camera this is back-to-front order, so the faces need no depth test.
    """
    color = rng.permutation([rng.uniform(170, 250), rng.uniform(30, 220), 30])
    dark_gray = np.full(3, 35)
    if name == "vehicle":
        half_length = rng.uniform(1.5, 1.9)
        *windows, (roof_vertices, _) = _build_frustum(
            (0.6 * half_length, 0.72, 0.8), (0.4 * half_length, 0.6, 1.3), dark_gray, 4
        )
        body = _build_frustum((half_length, 0.8, 0.1), (half_length, 0.8, 0.8), color, 4)
        return [*body, *windows, (roof_vertices, color)]
    if name == "person":
        leg_color, skin_color = dark_gray + np.array([0, 10, 50]), np.array([235, 180, 150])
        return [
            *_build_frustum((0.16, 0.24, 0), (0.2, 0.28, 0.85), leg_color, 8),
            *_build_frustum((0.2, 0.32, 0.85), (0.18, 0.32, 1.45), color, 8),
            *_build_frustum((0.13, 0.13, 1.45), (0.11, 0.11, 1.75), skin_color, 8),
        ]
    orange = np.array([255, 110, 20])
    return [
        *_build_frustum((0.34, 0.34, 0), (0.2, 0.2, 0.4), orange, 10),
        *_build_frustum((0.2, 0.2, 0.4), (0.13, 0.13, 0.6), np.full(3, 255), 10),
        *_build_frustum((0.13, 0.13, 0.6), (0.05, 0.05, 0.85), orange, 10),
    ]


def _project_faces(
    camera: Camera, faces: list[Face], position: complex, heading: complex
) -> Iterator[tuple[np.ndarray, list[float]]]:
    """Yield the (K, 2) pixel polygon and the shaded RGB color of each front-facing face."""
    for vertices, color in faces:
        floor_points = (vertices[:, 0] + 1j * vertices[:, 1]) * heading + position
        vertices = np.c_[floor_points.real, floor_points.imag, vertices[:, 2] - _CAMERA_HEIGHT]
        normal = np.cross(vertices[1] - vertices[0], vertices[2] - vertices[0])
        if normal @ vertices[0] < 0:
            edge_points = np.linspace(vertices, np.roll(vertices, -1, 0), 6, False, axis=1)
            pixels = camera.project(edge_points.reshape(-1, 3))[0].astype(np.int32)
            brightness = 0.7 + 0.3 * (normal @ _LIGHT_DIRECTION) / np.linalg.norm(normal)
            yield pixels, (color * brightness).tolist()


def _draw_random_objects(image: np.ndarray, camera: Camera, rng: np.random.Generator) -> Objects:
    """Draw objects at random non-colliding positions on `image`, and return their labels."""
    instances: list[tuple[str, complex]] = []
    for name in ["vehicle"] * rng.integers(1, 5) + list(rng.choice(CLASS_NAMES[1:], 12)):
        min_distance, max_distance, radius = _PLACEMENT[name]
        position = rng.uniform(min_distance, max_distance) * np.exp(2j * np.pi * rng.random())
        if all(
            abs(position - other_position) > radius + _PLACEMENT[other_name][2]
            for other_name, other_position in instances
        ):
            instances.append((name, position))
    instances.sort(key=lambda instance: -abs(instance[1]))
    instance_map, unoccluded_areas = np.zeros(image.shape[:2], np.uint8), []
    for instance_id, (name, position) in enumerate(instances, 1):
        heading = np.exp(2j * np.pi * rng.random())
        for points, color in _project_faces(camera, _build_mesh(name, rng), position, heading):
            cv2.fillPoly(image, [points], color)
            cv2.fillPoly(instance_map, [points], (instance_id,))
        unoccluded_areas.append(np.count_nonzero(instance_map == instance_id))
    polygons = {
        index: _trace_polygon(mask)
        for index in range(len(instances))
        if (mask := instance_map == index + 1).any()
    }
    return Objects(
        [polygon.bounds for polygon in polygons.values()],
        [CLASS_NAMES.index(instances[index][0]) for index in polygons],
        CLASS_NAMES,
        outlines=list(polygons.values()),
        ignore=[
            polygon.area < _MIN_VISIBLE_FRACTION * unoccluded_areas[index]
            for index, polygon in polygons.items()
        ],
    )


def _trace_polygon(mask: np.ndarray) -> shapely.Geometry:
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    polygon = convert_mask_to_polygon(mask[y : y + height, x : x + width])
    return shapely.transform(shapely.simplify(polygon, 1), lambda points: points + np.array([x, y]))
