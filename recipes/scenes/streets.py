"""Outdoor layouts: roads and car parks, with markings, masts, trees and buildings."""

import cv2
import numpy as np
from numpy.random import Generator

from recipes.scenes import furniture, materials
from recipes.scenes.materials import make_material, sample_gray, sample_item, sample_pattern
from recipes.scenes.mesh import (
    Mesh,
    make_boxes,
    make_cylinder,
    make_quads,
    make_rectangles,
    merge_meshes,
)
from recipes.scenes.scene import Scene
from recipes.scenes.vehicles import Vehicle, sample_vehicle

_ROAD_TEXTS = (
    "STOP",
    "ONLY",
    "SLOW",
    "BUS",
    "YIELD",
    "TAXI",
    "AHEAD",
    "30",
    "50",
    "P",
    "X",
    "LANE",
)
_PAINT_HEIGHT = 0.02
_MAX_VEHICLE_COUNT = 36


def sample_pavement(rng: Generator) -> np.ndarray:
    color = sample_gray(rng, 0.22, 0.72)
    if (kind := rng.random()) < 0.3:
        return materials.sample_photo(rng, 14, color, rng.uniform(0.08, 0.35))
    pattern = "noise" if kind < 0.8 else sample_item(rng, ("tiles", "wrinkles", "grain"))
    return sample_pattern(rng, color, pattern, 10, 0.35, 0.5 * (rng.random() < 0.15))


def sample_road_paint(rng: Generator) -> np.ndarray:
    color = sample_gray(rng, 0.65, 0.95) * ((1, 0.85, 0.35) if rng.random() < 0.15 else 1)
    return sample_pattern(rng, color, "noise", 3, 0.4)


def sample_marking(rng: Generator) -> Mesh:
    """Return a word, an arrow, a crossing, a row of triangles, a patch or a manhole cover."""
    paint, kind = sample_road_paint(rng), rng.integers(7)
    if kind < 2:
        bitmap = np.zeros((32, 100), np.uint8)
        cv2.putText(
            bitmap, sample_item(rng, _ROAD_TEXTS), (2, 26), cv2.FONT_HERSHEY_SIMPLEX, 0.9, 255, 2
        )
        rows, columns = np.nonzero(bitmap > 127)
        pixel_size = np.array([2.6 / max(np.ptp(columns), 35), rng.uniform(0.06, 0.14)])
        centers = np.c_[columns - columns.mean(), rows.mean() - rows] * pixel_size
        return make_rectangles(np.c_[centers, 0 * rows + _PAINT_HEIGHT], pixel_size, paint)
    if kind == 2:
        bend = sample_item(rng, (0, 0, -0.8, 0.8))
        shaft = [(-0.1, -2), (0.1, -2), (0.1, 0.6), (-0.1, 0.6)]
        head = [(-0.45, 0.4 + bend / 2), (0.45, 0.4 - bend / 2), (bend, 1.9), (bend, 1.9)]
        return make_quads(np.insert([shaft, head], 2, _PAINT_HEIGHT, axis=2), paint)
    if kind < 5:
        size = rng.uniform((0.3, 0.5), (0.65, 4))
        centers = np.arange(-rng.integers(2, 8), 5)[:, None] * (2 * size[0], rng.normal(0, 0.2), 0)
        stripes = make_rectangles(centers + np.array([0, 0, _PAINT_HEIGHT]), size, paint)
        if size[1] < 1 and kind == 4:  # yield triangles
            stripes.vertices[2::4] = stripes.vertices[3::4] = stripes.vertices[2::4] - (
                size[0] / 2,
                0,
                0,
            )
        return stripes
    if kind == 5:
        return make_rectangles((0, 0, 0.015), rng.uniform(1, (2.5, 5)), sample_pavement(rng))
    return make_cylinder((0, 0, 0), (0, 0, 0.025), rng.uniform(0.3, 0.5), sample_pavement(rng))


def sample_mast(rng: Generator, height: float) -> Mesh:
    """Return a pole with an arm toward -y, which carries signals, signs or a lamp."""
    metal, arm_length = make_material(sample_gray(rng, 0.1, 0.85), 0.3), rng.uniform(1, 8)
    radius, tip = rng.uniform(0.05, 0.13), np.array([0, -arm_length, height + rng.uniform(0, 0.5)])
    parts = [
        make_cylinder((0, 0, 0), (0, 0, height + 0.3), radius * 1.3, metal, 0.7),
        make_cylinder((0, 0, height), tip, radius, metal, 0.6),
    ]
    for fraction in rng.uniform(0.3, 1, rng.integers(1, 4)):
        size = sample_item(rng, ((0.35, 0.35, 1), (0.04, 0.8, 0.8), (0.35, 0.7, 0.15)))
        material = make_material(
            sample_item(rng, ((0.85, 0.6, 0.1), 0.1, materials.sample_color(rng)))
        )
        parts.append(make_boxes((0, -arm_length * fraction, height - 0.1), size, material))
    return merge_meshes(parts)


def sample_tree(rng: Generator) -> Mesh:
    """Return a tree, bare in three cases of ten."""
    bark, height = make_material(sample_gray(rng, 0.15, 0.4) * (1, 0.9, 0.8)), rng.uniform(1, 3.2)
    fork, crown_radius = np.array([0, 0, height]), rng.uniform(0.6, 1.6)
    parts, tips = [make_cylinder((0, 0, 0), fork, 0.14, bark, 0.7)], []
    for joint in fork + rng.normal((0, 0, 1), (crown_radius, crown_radius, 0.3), (5, 3)):
        parts.append(make_cylinder(fork, joint, 0.06, bark, 0.5))
        tips += list(joint + rng.normal((0, 0, 0.4), 0.5 * crown_radius, (3, 3)))
        parts += [make_cylinder(joint, tip, 0.03, bark, 0.4) for tip in tips[-3:]]
    if rng.random() < 0.7:
        centers = rng.normal(np.repeat(tips, rng.integers(20, 130), axis=0), 0.3 * crown_radius)
        parts.append(furniture.sample_leaves(rng, centers, rng.uniform(0.12, 0.3)))
    return merge_meshes(parts)


def add_vehicle(scene: Scene, vehicle: Vehicle, position: np.ndarray, yaw: float) -> None:
    """Add `vehicle` if it is in the view and its footprint is free."""
    offsets = np.linspace(-1, 1, int(vehicle.length / 1.6) + 1) * (vehicle.length / 2 - 0.9)
    circles = position + offsets[:, None] * (-np.sin(yaw), np.cos(yaw))
    is_too_tall = vehicle.length > 6 and scene.camera_height < 5.5
    if not is_too_tall and all(scene.is_free(center, 0.95) for center in circles):
        scene.add(vehicle.mesh, position, yaw, vehicle.class_name)
        for center in circles:
            scene.block(center, 1.0)


def add_traffic(
    scene: Scene,
    meshes: dict[str, Mesh],
    slots: list[tuple[np.ndarray, float]],
    heavy_fraction: float,
) -> None:
    """Add a vehicle at each visible (position, yaw) of `slots`, the nearest first."""
    rng, vehicles = scene.rng, []
    slots = [slot for slot in slots if scene.is_visible(slot[0], 3)]
    for position, yaw in sorted(slots, key=lambda slot: np.hypot(*slot[0]))[:_MAX_VEHICLE_COUNT]:
        if len(vehicles) < 12:
            vehicles.append(vehicle := sample_vehicle(rng, meshes, rng.random() < heavy_fraction))
        else:
            vehicle = sample_item(rng, vehicles)
        add_vehicle(scene, vehicle, position + rng.normal(0, 0.15, 2), yaw + rng.normal(0, 0.04))


def add_road(scene: Scene, center: np.ndarray, density: float) -> list[tuple[np.ndarray, float]]:
    """Add a road along y through `center`, and return the vehicles' positions and yaws."""
    rng, lane_count, slots = scene.rng, scene.rng.integers(2, 7), []
    paint, edges = sample_road_paint(rng), (np.arange(lane_count + 1) - lane_count / 2) * 3.4
    dash = rng.uniform(0.6, 3)
    dashes = np.arange(-50, 50, dash * rng.uniform(1.6, 3))[:, None] * (0, 1, 0)
    for x in edges:
        centers, length = (dashes, dash) if rng.random() < 0.6 else (np.zeros(3), 200)
        size = rng.uniform(0.1, 0.3), length
        scene.add(make_rectangles(centers + np.array([x, 0, _PAINT_HEIGHT]), size, paint), center)
    for side in (-1, 1):
        width, verge = rng.uniform(1.5, 5), side * (edges[-1] + 0.4)
        sidewalk = make_boxes(
            (verge + side * width / 2, 0, 0), (width, 200, 0.1), sample_pavement(rng)
        )
        scene.add(sidewalk, center)
        cover = sample_item(rng, (materials.sample_foliage, sample_pavement))(rng)
        scene.add(make_rectangles((verge + side * (width + 40), 0, 0.03), (80, 200), cover), center)
    for x in edges[1:] - 1.7:
        for y in np.cumsum(rng.uniform(5.5, 8, 20)) - 65:
            if rng.random() < density:
                slots.append((center + np.array([x, y]), np.pi * (x > 0)))
    return slots


def add_car_park(
    scene: Scene, center: np.ndarray, density: float
) -> list[tuple[np.ndarray, float]]:
    """Add double rows of bays along x, and return the parked vehicles' positions and yaws."""
    rng, pitch = scene.rng, scene.rng.uniform(2.35, 2.8)
    rows = (np.arange(-2, 3)[:, None] * rng.uniform(15, 18) + (0, 5.2)).ravel()
    bays = np.stack(np.meshgrid(np.arange(-14, 15) * pitch, rows), axis=-1).reshape(-1, 2) + center
    centers = np.insert(bays + np.array([pitch / 2, 0]), 2, _PAINT_HEIGHT, axis=1)
    scene.add(make_rectangles(centers, (rng.uniform(0.08, 0.16), 5), sample_road_paint(rng)))
    return [(bay, np.pi * rng.integers(2)) for bay in bays[rng.random(len(bays)) < density]]


def build_street(scene: Scene, meshes: dict[str, Mesh], is_paved: bool, is_empty: bool) -> None:
    """Lay out a road or a car park in `scene`. The first mesh is the ground.

    Unless it `is_paved`, the vehicles stand at random, and nothing is drawn on the ground.
    """
    rng, points = scene.rng, scene.get_floor_points(60)
    scene.add(make_rectangles((0, 0, 0), (600, 600), sample_pavement(rng)))
    density, center = 0 if is_empty else rng.uniform(0.08, 0.85), sample_item(rng, points)
    is_car_park = is_paved and rng.random() < 0.35
    slots = (add_car_park if is_car_park else add_road)(scene, center, density) if is_paved else []
    if rng.random() < 0.5:
        scene.add_bulky_objects(points, 5)
    if not is_empty:
        if rng.random() < 0.5:
            scene.add_people(points, rng.integers(1, 7), 4)
        free_count = rng.integers(1, 4) if is_paved else rng.integers(2, 8)
        slots += [(position, rng.uniform(0, 7)) for position in rng.choice(points, free_count)]
        add_traffic(scene, meshes, slots, 0.02 if is_car_park else sample_item(rng, (0.08, 0.4)))
    for position in rng.choice(points, rng.integers(1, 7) * is_paved):
        marking = sample_marking(rng).place((0, 0, rng.uniform(0, 0.004)))
        scene.add(marking, position, rng.integers(4) * np.pi / 2)
    for position in rng.choice(points, rng.integers(7)):
        if scene.reserve(position, 0.4):
            scene.add(furniture.sample_floor_object(rng), position, rng.uniform(0, 7))
    for position in rng.choice(points, rng.integers(4)) + rng.normal(0, 2, 2):
        if scene.reserve(position, 0.2) and np.hypot(*position) > 3:
            mast_height = rng.uniform(0.5, 0.9) * min(scene.camera_height, 8)
            mesh = sample_tree(rng) if rng.random() < 0.5 else sample_mast(rng, mast_height)
            scene.add(mesh, position, rng.uniform(0, 7))
    for position in rng.choice(points, rng.integers(3) * is_car_park):  # over the parked cars
        if np.hypot(*position) > 4:
            scene.add(sample_tree(rng), position, rng.uniform(0, 7))
    if rng.random() < 0.35:  # the camera's own mast
        mast = sample_mast(rng, scene.camera_height - rng.uniform(1.5, 2.5))
        scene.add(mast.place((0, rng.uniform(0.7, 2.5), 0)), yaw=rng.uniform(0, 7))
    for position in rng.choice(points, rng.integers(6) * is_paved) * rng.uniform(1, 3):
        size = rng.uniform((4, 4, 2.5), (16, 16, 12))
        if np.hypot(*position) > 22 and scene.reserve(position, size[:2].max() / 2):
            facade = sample_pattern(rng, materials.sample_color(rng, 0), "windows", 12, 0.9)
            facade = facade if rng.random() < 0.5 else materials.sample_photo(rng, 12)
            scene.add(make_boxes((0, 0, size[2] / 2), size, facade), position)
