"""Build the renderer's bodies, textures and vehicle meshes.

    python -m recipes.scenes.assets DATA_DIRECTORY OUTPUT_DIRECTORY

DATA_DIRECTORY holds photos/ and meshes/. A file that exists is kept; only bodies.npz needs anny.
"""

import io
import json
import sys
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator
from scipy import sparse

from barreleye.files import write_file
from recipes.scenes import materials
from recipes.scenes.mesh import Mesh, make_smooth_mesh
from recipes.scenes.rasterizer import MIP_LEVEL_COUNT, TEXTURE_SIDE

BODY_COUNT = 96
# The bones that a pose rotates, by anny's names. Parents come first.
_LIMB_BONES = ("upperarm01", "lowerarm01", "wrist", "upperleg01", "lowerleg01", "foot")
BONES = ("root", "spine04", "spine02", "neck01", "head")
BONES += tuple(f"{name}.{side}" for side in "LR" for name in _LIMB_BONES)
# Directory name: length in meters, class, and the number of paint colors.
VEHICLE_MESHES = {
    "hatchback_red": (4.0, "car", 12),
    "prius_hybrid": (4.6, "car", 12),
    "suv": (4.8, "car", 12),
    "bus": (12.0, "bus", 1),
    "ambulance": (6.8, "truck", 1),
    "fire_truck": (8.0, "truck", 3),
}
# The first backgrounds appear in the `warped` benchmark's validation frames.
HELD_OUT_BACKGROUND_COUNT = 40
VALIDATION_PHOTO_COUNT = 120  # the last training photos, which validate `overhead`


def save_arrays(path: Path, **arrays: np.ndarray) -> None:
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)
    write_file(path, buffer.getvalue())


def build_bodies(rng: Generator) -> dict[str, np.ndarray]:
    """Sample anny's default topology and rig, and simplify both to what a distant view needs."""
    import anny
    import torch

    model = anny.Anny().to(dtype=torch.float32)
    ranges = {"age": (0.4, 0.95), "muscle": (0.2, 0.8), "weight": (0.3, 1), "height": (0.3, 0.6)}
    phenotypes = {name: rng.uniform(*bounds, BODY_COUNT) for name, bounds in ranges.items()}
    phenotypes["gender"] = np.arange(BODY_COUNT) % 2
    output = model(phenotype_kwargs={k: torch.tensor(v).float() for k, v in phenotypes.items()})
    vertices, joints = output["rest_vertices"].numpy(), output["rest_bone_heads"].numpy()
    names, parents = list(model.bone_labels), list(model.bone_parents)

    def find_ancestor(bone: int) -> int:
        return BONES.index(names[bone]) if names[bone] in BONES else find_ancestor(parents[bone])

    ancestors = np.array([find_ancestor(bone) for bone in range(len(names))])
    one_hot = np.eye(len(BONES))[ancestors[model.vertex_bone_indices.numpy()]]
    weights = (one_hot * model.vertex_bone_weights.numpy()[..., None]).sum(axis=1)
    # Vertex clustering on a grid of 2 cm.
    cells = np.floor(vertices.mean(axis=0) / 0.02)
    _, clusters, counts = np.unique(cells, axis=0, return_inverse=True, return_counts=True)
    average = sparse.csr_array((1 / counts[clusters], (clusters, np.arange(len(clusters)))))
    faces = clusters[np.asarray(model.faces)]
    bone_indices = [names.index(name) for name in BONES]
    return {
        "vertices": np.stack([average @ body for body in vertices]).astype(np.float16),
        "faces": faces[(faces != np.roll(faces, 1, axis=1)).all(axis=1)].astype(np.int16),
        "weights": (average @ weights).astype(np.float16),
        "joints": joints[:, bone_indices],
        "eyes": joints[:, names.index("eye.L")],
        "parents": np.array([-1, *(ancestors[parents[bone]] for bone in bone_indices[1:])]),
    }


def generate_noise(rng: Generator, columns: int, rows: int) -> np.ndarray:
    coarse = rng.normal(size=(rows, columns)).astype(np.float32)
    return cv2.resize(coarse, (TEXTURE_SIDE, TEXTURE_SIDE), interpolation=cv2.INTER_CUBIC)


def generate_pattern(rng: Generator, pattern: str) -> np.ndarray:
    """Return one of `materials.PATTERNS`, as a gray image from -1 to 1."""
    y, x = np.indices((TEXTURE_SIDE, TEXTURE_SIDE)) / TEXTURE_SIDE
    octaves = (4, 9, 20, 45, 100, 220)
    noise = sum(rng.uniform(0.05, 0.3) * generate_noise(rng, count, count) for count in octaves)
    count = int(rng.integers(4, 12))
    if pattern == "wrinkles":
        creases = np.abs(generate_noise(rng, count + 4, 2 * count + 8)).clip(0, 0.4)
        return 0.5 * noise + 2 * creases - 0.65
    if pattern in ("stripes", "plaid"):
        bands = np.where(np.stack([y, x]) * 2 * count % 1 < rng.uniform(0.2, 0.7), 0.9, -0.9)
        return bands[int(rng.random() < 0.2)] if pattern == "stripes" else bands.mean(axis=0)
    if pattern == "tiles":
        row_count = count * rng.choice([1, 1, 2, 4])
        rows, columns = (y * row_count).astype(int), (x * count).astype(int)
        shades = rng.normal(0, rng.uniform(0, 0.4), (row_count, count))[rows, columns]
        shades += (rng.random() < 0.2) * ((rows + columns) % 2 - 0.5)
        is_joint = (x * count % 1 < 0.04) | (y * row_count % 1 < 0.04 * row_count / count)
        return np.where(is_joint, rng.choice([-0.9, -0.5, 0.5]), shades) + 0.3 * noise
    if pattern == "grain":
        return 0.4 * generate_noise(rng, 5, 12 * count) + 0.3 * noise
    if pattern == "windows":
        is_window = (np.abs(x * count % 1 - 0.5) < 0.3) & (np.abs(y * 4 % 1 - 0.5) < 0.27)
        return np.where(is_window, -0.9, 0.2) + 0.3 * noise
    if pattern == "print":
        return np.where(generate_noise(rng, 3 * count, 3 * count) > rng.uniform(0, 1.3), 1, -0.3)
    return noise


def crop_empty_regions(photo_directory: Path, rng: Generator) -> list[np.ndarray]:
    """Return `PHOTO_COUNT` RGB squares of the training photos that overlap no label."""
    candidates = []
    for name, selection in (
        ("backgrounds.json", slice(HELD_OUT_BACKGROUND_COUNT, None)),
        ("train.json", slice(-VALIDATION_PHOTO_COUNT)),
    ):
        coco, boxes = json.loads((photo_directory / name).read_text()), defaultdict(list)
        for annotation in coco["annotations"]:
            boxes[annotation["image_id"]].append(annotation["bbox"])
        for image in coco["images"][selection]:
            size = np.array([image["width"], image["height"]])
            labels = np.reshape(boxes[image["id"]], (-1, 1, 4))
            sides = np.linspace(size.min(), 100, 200).astype(int)[:, None]
            corners = (rng.random((200, 2)) * (size - sides)).astype(int)
            starts, ends = labels[..., :2] - 8, labels[..., :2] + labels[..., 2:] + 8
            overlaps = ((corners < ends) & (corners + sides > starts)).all(axis=2).any(axis=0)
            if not overlaps[best := overlaps.argmin()]:
                candidates.append((sides[best, 0], *corners[best], image["file_name"]))
    return [
        cv2.imread(photo_directory / "images" / name, cv2.IMREAD_COLOR_RGB)[y:, x:][:side, :side]
        for side, x, y, name in sorted(candidates, reverse=True)[: materials.PHOTO_COUNT]
    ]


def read_obj(path: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the vertices, uvs and faces of a triangulated OBJ file, and flags of the faces that
    have its first material, which is the body's."""
    rows, material_names = defaultdict(list), []
    for keyword, *fields in filter(None, map(str.split, path.read_text().splitlines())):
        rows[keyword].append(fields)
        if keyword == "f":
            material_names.append(rows["usemtl"][-1][0])
    corners = np.array([[corner.split("/")[:2] for corner in face] for face in rows["f"]], int) - 1
    pairs, faces = np.unique(corners.reshape(-1, 2), axis=0, return_inverse=True)
    vertices, uvs = np.array(rows["v"], float), np.array(rows["vt"], float)[:, :2]
    is_body = np.array(material_names) == material_names[0]
    return vertices[pairs[:, 0]], uvs[pairs[:, 1]], faces.reshape(-1, 3), is_body


def sample_paint_color(rng: Generator) -> np.ndarray:
    """Return a vehicle's color: white, black, gray or any other, about equally often."""
    ranges = ((0.8, 0.97), (0.04, 0.16), (0.25, 0.7), None)
    bounds = materials.sample_item(rng, ranges)
    return materials.sample_gray(rng, *bounds) if bounds else materials.sample_color(rng, 0)


def repaint_texture(texture: np.ndarray, color: np.ndarray) -> np.ndarray:
    """Replace the paint, which is the most frequent color of `texture` that is not near black."""
    bins = (texture[texture.max(axis=2) > 40] // 24).astype(int)
    values, counts = np.unique(bins, axis=0, return_counts=True)
    paint = values[counts.argmax()] * 24 + 12
    shade = texture @ paint / (paint @ paint)
    residual = np.linalg.norm(texture - shade[..., None] * paint, axis=2)
    mask = ((shade - 0.35) * 4).clip(0, 1) * (2 - residual / 20).clip(0, 1)
    return texture + mask[..., None] * (255 * color * shade[..., None].clip(0, 1.2) - texture)


def build_mipmap(image: np.ndarray) -> np.ndarray:
    mipmap = np.zeros((TEXTURE_SIDE, 2 * TEXTURE_SIDE, 3), np.uint8)
    for level in range(MIP_LEVEL_COUNT):
        side = TEXTURE_SIDE >> level
        interpolation = cv2.INTER_AREA if side < len(image) else cv2.INTER_CUBIC
        image = cv2.resize(image, (side, side), interpolation=interpolation)
        mipmap[:side, 2 * (TEXTURE_SIDE - side) :][:, :side] = image.reshape(side, side, -1)
    return mipmap


def build_assets(data_directory: Path, output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    if not (output_directory / "bodies.npz").exists():
        save_arrays(output_directory / "bodies.npz", **build_bodies(np.random.default_rng(0)))
    if (output_directory / "vehicles.npz").exists():
        return
    rng, vehicles = np.random.default_rng(1), {}
    images = [
        127.5 * (1 + generate_pattern(rng, pattern))
        for pattern in materials.PATTERNS
        for _ in range(materials.VARIANT_COUNT)
    ]
    images += crop_empty_regions(data_directory / "photos", rng)
    for name, (length, _, color_count) in VEHICLE_MESHES.items():
        directory = data_directory / "meshes" / name
        [obj_path] = directory.glob("meshes/*.obj")
        vertices, uvs, faces, is_body = read_obj(obj_path)
        vertices[:, 1] -= (vertices[:, 1].min() + vertices[:, 1].max()) / 2
        mesh = make_smooth_mesh(vertices * length / np.ptp(vertices[:, 1]), faces, [], ~is_body * 1)
        fields = mesh._replace(uvs=uvs, materials=np.array(len(images)))._asdict()
        vehicles |= {f"{name}.{field}": array for field, array in fields.items()}
        texture_path = directory / f"materials/textures/{obj_path.stem}.png"
        texture = cv2.imread(texture_path, cv2.IMREAD_COLOR_RGB)
        texture = cv2.resize(texture, (TEXTURE_SIDE, TEXTURE_SIDE), interpolation=cv2.INTER_AREA)
        images.append(texture)
        images += [
            repaint_texture(texture, sample_paint_color(rng)) for _ in range(color_count - 1)
        ]
    mipmaps = [build_mipmap(image.clip(0, 255).astype(np.uint8)) for image in images]
    np.save(output_directory / "textures.npy", np.stack(mipmaps))
    save_arrays(output_directory / "vehicles.npz", **vehicles)  # last, as it marks completion


def load_vehicle_meshes(directory: Path) -> dict[str, Mesh]:
    """Return the meshes by name. `materials` holds the index of each one's first texture."""
    with np.load(directory / "vehicles.npz") as arrays:
        return {
            name: Mesh(*(arrays[f"{name}.{field}"] for field in Mesh._fields))
            for name in VEHICLE_MESHES
        }


if __name__ == "__main__":
    build_assets(*map(Path, sys.argv[1:]))
