"""Render a random scene to an image, with the visible region of each person and vehicle."""

from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import shapely
from numpy.random import Generator

from recipes.scenes import lighting, materials
from recipes.scenes.assets import load_vehicle_meshes
from recipes.scenes.materials import sample_item, sample_log_uniform
from recipes.scenes.mesh import merge_meshes
from recipes.scenes.people import PersonGenerator
from recipes.scenes.rasterizer import (
    TEXTURE_SIDE,
    rasterize_faces,
    rasterize_shadow_map,
    shade_pixels,
)
from recipes.scenes.rooms import build_room
from recipes.scenes.scene import Scene, compute_pixel_rays, sample_view
from recipes.scenes.streets import build_street

SUPERSAMPLING = 1.5


class Instance(NamedTuple):
    class_name: str
    contours: list[np.ndarray]  # (K, 2) image pixels, for each connected visible part
    visibility: float  # the fraction of the object's area in the image that is not occluded

    def to_polygon(self) -> shapely.Geometry:
        """Return the visible region, without holes."""
        rings = [np.vstack([contour, contour[:1]]) for contour in self.contours]
        parts = shapely.make_valid([shapely.Polygon(ring) for ring in rings if len(ring) > 3])
        # Contours pass through the centers of the outermost samples.
        return shapely.union_all(shapely.buffer(parts, 0.5 / SUPERSAMPLING, join_style="mitre"))


class RenderedScene(NamedTuple):
    image: np.ndarray  # (side, side, 3) uint8 RGB
    instances: list[Instance]


def trace_instances(
    instance_map: np.ndarray, class_names: list[str | None], amodal_areas: np.ndarray
) -> list[Instance]:
    """Return the labeled instances that `instance_map` shows. Its -1 is the backdrop."""
    areas = np.bincount(instance_map.ravel() + 1, minlength=len(class_names) + 1)[1:]
    instances = []
    for index, class_name in enumerate(class_names):
        if class_name and areas[index] >= 8:
            mask = (instance_map == index).view(np.uint8)
            contours = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
            contours = [(contour[:, 0] + 0.5) / SUPERSAMPLING for contour in contours]
            instances.append(Instance(class_name, contours, areas[index] / amodal_areas[index]))
    return instances


def darken_creases(image: np.ndarray, inverse_depths: np.ndarray, strength: float) -> np.ndarray:
    """Approximate ambient occlusion: darken the pixels that are farther than their neighbors."""
    neighbors = cv2.blur(cv2.blur(inverse_depths, (13, 13)), (13, 13))
    occlusion = (6 * (neighbors / (inverse_depths + 0.01) - 1)).clip(0, 1) * (inverse_depths > 0)
    return image * (1 - strength * occlusion)[..., None]


class Renderer:
    """Renders `side` x `side` images from the files that `recipes.scenes.assets` wrote."""

    def __init__(self, asset_directory: Path, side: int = 384) -> None:
        self.side, self.people = side, PersonGenerator(asset_directory)
        self.vehicle_meshes = load_vehicle_meshes(asset_directory)
        self.textures = np.asarray(np.load(asset_directory / "textures.npy", mmap_mode="r"))

    def render_random_scene(self, rng: Generator, is_lobby: bool = False) -> RenderedScene:
        is_indoor = is_lobby or rng.random() < 0.64
        is_empty = rng.random() < (0.2 if is_indoor else 0.12)
        has_backdrop = rng.random() < 0.2  # a photo replaces the floor and the walls
        view = sample_view(rng, self.side)
        if is_indoor:
            camera_height = sample_log_uniform(rng, 2.4, 3.6 if rng.random() < 0.65 else 7)
            scene = Scene(rng, view, camera_height, self.people)
            build_room(scene, not has_backdrop, is_empty, is_lobby)
        else:
            scene = Scene(rng, view, sample_log_uniform(rng, 4.5, 14), self.people)
            build_street(scene, self.vehicle_meshes, not has_backdrop, is_empty)
        if has_backdrop:
            floor = materials.make_textured_material(materials.BACKDROP, 1)
            scene.meshes[0] = scene.meshes[0]._replace(materials=floor[None])
        return self.render(scene, sample_item(rng, lighting.CONDITIONS, (78, 10, 12)), is_indoor)

    def render(self, scene: Scene, condition: str, is_indoor: bool) -> RenderedScene:
        """Render `scene`, whose first mesh is the ground, in one of `lighting.CONDITIONS`."""
        rng, side = scene.rng, int(self.side * SUPERSAMPLING)
        mesh = merge_meshes(scene.meshes)
        mesh.vertices[:, 2] -= scene.camera_height
        if condition == "infrared":
            mesh = mesh._replace(materials=lighting.convert_to_infrared(rng, mesh.materials))
        face_counts = [len(part.faces) for part in scene.meshes]
        face_instances = np.repeat(np.arange(len(face_counts), dtype=np.int16), face_counts)
        rays = compute_pixel_rays(scene.view, side)
        pixels = scene.view.from_rays(mesh.vertices.astype(np.float32)) * SUPERSAMPLING
        face_map, inverse_depths, amodal_areas = rasterize_faces(
            mesh.vertices,
            pixels,
            mesh.faces,
            face_instances,
            rays,
            scene.view.focal * SUPERSAMPLING,
        )

        light = lighting.sample_light(scene, condition, is_indoor)
        points = mesh.vertices @ light.shadow_matrix[:, :3].T + light.shadow_matrix[:, 3]
        casting_faces = mesh.faces[face_counts[0] :]
        shadow_map = rasterize_shadow_map(points, casting_faces, lighting.SHADOW_MAP_SIDE)
        photo = self.textures[materials.FIRST_PHOTO + rng.integers(materials.PHOTO_COUNT)]
        photo = np.rot90(photo[:, :TEXTURE_SIDE], rng.integers(4)) / np.float32(255)
        backdrop = cv2.resize(photo, (side, side))
        image = shade_pixels(mesh, face_map, rays, self.textures, backdrop, light, shadow_map)

        size = self.side, self.side
        image = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
        image = darken_creases(image, cv2.resize(inverse_depths, size), rng.uniform(0.1, 0.45))
        instance_map = np.append(face_instances, np.int16(-1))[face_map]
        if rng.random() < (0.2 if condition == "day" else 0.5):
            is_moving = [bool(name) and rng.random() < 0.5 for name in [*scene.class_names, None]]
            mask = cv2.resize(np.array(is_moving, np.float32)[instance_map], size)
            image = lighting.apply_motion_blur(rng, image, mask)
        instances = trace_instances(instance_map, scene.class_names, amodal_areas)
        return RenderedScene(lighting.simulate_camera(rng, image, condition), instances)
