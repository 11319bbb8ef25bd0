"""Render the footage of the manual's screenshots: a junction beside a car park, and its rig.

    python -m recipes.scenes.junction ASSET_DIRECTORY OUTPUT_DIRECTORY

The video loops seamlessly. It has only procedural meshes and textures, so it needs no credit.
Ground positions are complex numbers x + iy in meters, with the camera above the origin.
"""

import sys
from pathlib import Path

import av
import numpy as np
import shapely
import yaml

from recipes.bays.car_parks import FisheyeView
from recipes.scenes import materials, streets
from recipes.scenes.mesh import Mesh, make_boxes, make_rectangles
from recipes.scenes.renderer import Renderer
from recipes.scenes.scene import Scene
from recipes.scenes.vehicles import loft_body

FRAME_SIDE, FRAME_RATE, LOOP_SECONDS = 896, 5, 27
CAMERA_HEIGHT, SPEED = 9, 6  # meters, and meters per second
JUNCTION_CENTER, ARM_LENGTH = 3 - 3j, 45
ARMS = {"north": 1, "west": 1j, "south": -1, "east": -1j}
MOVEMENTS = (
    "north south", "west east", "south north", "north west", "east west", "south east",
    "north south", "west south", "south north", "east north", "north east", "south west",
)  # fmt: skip
BAY_CENTERS = [x + 5j for x in -4.5 - 2.7 * np.arange(4)]
OCCUPIED_BAYS = (0, 2)
PAINT_COLORS = ((0.65, 0.1, 0.1), (0.15, 0.3, 0.6), (0.85, 0.7, 0.2), 0.85, 0.6, 0.15)
LIGHT_SEED = 2  # the same in every frame, so that the light and the exposure are constant
VIEW = FisheyeView.from_side(FRAME_SIDE, is_equidistant=True)

type Placement = tuple[Mesh, complex, complex]  # a mesh, its position and its heading


def make_rectangle(center: complex, size: tuple, height: float, material: np.ndarray) -> Placement:
    return make_rectangles((0, 0, height), size, material), center, 1j


def make_car(rng: np.random.Generator, style: str) -> Mesh:
    mesh = loft_body(rng, style)
    paint = materials.make_material(materials.sample_item(rng, PAINT_COLORS), 0.4)
    mesh.materials[[0, 3]] = paint  # the body and the roof
    return mesh


def build_background(rng: np.random.Generator) -> list[Placement]:
    grass = materials.sample_pattern(rng, (0.33, 0.43, 0.24), "noise", 8, 0.5)
    asphalt = materials.sample_pattern(rng, (0.36, 0.36, 0.38), "noise", 10, 0.2)
    paint = materials.make_material(0.9)
    placements = [
        make_rectangle(0, (900, 900), 0, grass),
        make_rectangle(JUNCTION_CENTER, (900, 8), 0.01, asphalt),
        make_rectangle(JUNCTION_CENTER, (8, 900), 0.012, asphalt),
        make_rectangle(-10 + 7j, (17, 13), 0.014, asphalt),
    ]
    for direction in ARMS.values():
        size = (2, 0.15) if direction.real else (0.15, 2)
        for distance in range(7, 60, 5):
            center = JUNCTION_CENTER + distance * direction
            placements.append(make_rectangle(center, size, 0.02, paint))
    for center in [*BAY_CENTERS, BAY_CENTERS[-1] - 2.7]:
        placements.append(make_rectangle(center + 1.35, (0.12, 5), 0.02, paint))
    for corner in (1 + 1j, 1 - 1j, -1 - 1j):
        wall = materials.sample_pattern(
            rng, materials.sample_gray(rng, 0.6, 0.8), "windows", 12, 0.5
        )
        placements.append(
            (make_boxes((0, 0, 3), (14, 14, 6), wall), JUNCTION_CENTER + 24 * corner, 1j)
        )
        placements.append((streets.sample_tree(rng), JUNCTION_CENTER + 11 * corner, 1j))
    for index in OCCUPIED_BAYS:
        placements.append((make_car(rng, "hatchback"), BAY_CENTERS[index], 1j))
    return placements


def build_route(movement: str) -> shapely.LineString:
    """Return the right-hand lane's path from one arm to another, joined by a Bezier curve."""
    entry_arm, exit_arm = (ARMS[name] for name in movement.split())
    start, end = entry_arm * (6 + 1.9j), exit_arm * (6 - 1.9j)
    t = np.linspace(0, 1, 20)
    curve = (1 - t) ** 3 * start + t**3 * end
    curve += 3 * t * (1 - t) * ((1 - t) * (start - 3 * entry_arm) + t * (end - 3 * exit_arm))
    points = np.r_[start + ARM_LENGTH * entry_arm, curve, end + ARM_LENGTH * exit_arm]
    return shapely.LineString(np.c_[points.real, points.imag])


def compute_traffic_placements(meshes: list[Mesh], seconds: float) -> list[Placement]:
    placements = []
    for index, (mesh, movement) in enumerate(zip(meshes, MOVEMENTS, strict=True)):
        route = build_route(movement)
        distance = SPEED * ((seconds - index * LOOP_SECONDS / len(meshes)) % LOOP_SECONDS)
        if distance < route.length - 2:
            rear, front = (complex(*route.interpolate(distance + d).coords[0]) for d in (0, 2))
            placements.append((mesh, JUNCTION_CENTER + (rear + front) / 2, rear - front))
    return placements


def project_to_pixels(points: np.ndarray) -> list:
    rays = np.c_[points.real, points.imag, np.full(len(points), -CAMERA_HEIGHT)]
    return VIEW.from_rays(rays).round().tolist()


def write_rig(path: Path) -> None:
    corners = np.array([-1 - 1j, 1 - 1j, 1 + 1j, -1 + 1j])
    zone, bay = 7.5 + 2 * corners.real + 4j * corners.imag, 1.3 * corners.real + 2.5j * corners.imag
    camera = {"name": "junction", "source": "junction.mp4", "lens": 180, "mount": "ceiling"}
    camera["height"] = CAMERA_HEIGHT
    camera["lines"] = {
        "main road": project_to_pixels(JUNCTION_CENTER + np.array([-4.7 - 4j, -4.7 + 4j]))
    }
    camera["zones"] = {
        name: project_to_pixels(JUNCTION_CENTER + zone * arm) for name, arm in ARMS.items()
    }
    camera["bays"] = {
        f"A{i}": project_to_pixels(center + bay) for i, center in enumerate(BAY_CENTERS, 1)
    }
    path.write_text(yaml.safe_dump({"cameras": [camera]}, default_flow_style=None, sort_keys=False))


def write_video(asset_directory: Path, path: Path) -> None:
    renderer, rng = Renderer(asset_directory, FRAME_SIDE), np.random.default_rng(3)
    renderer.textures = renderer.textures.copy()
    renderer.textures[materials.FIRST_PHOTO :] = (190, 210, 235)  # replaces third-party textures
    background = build_background(rng)
    meshes = [make_car(rng, style) for style in ("sedan", "suv", "hatchback") * 4]
    offsets = np.indices((FRAME_SIDE, FRAME_SIDE)) + 0.5 - FRAME_SIDE / 2
    lens_mask = (np.hypot(*offsets) < FRAME_SIDE / 2)[..., None]
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", FRAME_RATE, {"preset": "veryfast", "crf": "18"})
        stream.cctx.width = stream.cctx.height = FRAME_SIDE
        for index in range(LOOP_SECONDS * FRAME_RATE):
            scene = Scene(np.random.default_rng(LIGHT_SEED), VIEW, CAMERA_HEIGHT, renderer.people)
            for mesh, position, heading in background + compute_traffic_placements(
                meshes, index / FRAME_RATE
            ):
                scene.add(mesh, (position.real, position.imag), np.angle(heading / 1j))
            image = renderer.render(scene, "day", False).image * lens_mask
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
        container.mux(stream.encode())


if __name__ == "__main__":
    assets, output_directory = map(Path, sys.argv[1:])
    output_directory.mkdir(parents=True, exist_ok=True)
    write_rig(output_directory / "rig.yaml")
    write_video(assets, output_directory / "junction.mp4")
