"""Render the training frames of the `road` model: python render.py PHOTOS OUT

PHOTOS contains COCO's `train.json`, `backgrounds.json` and `images/`. Each frame is a 2x2 grid of
tiles. Each tile is one image projected through a random lens, with a random off-axis angle, slant
and rotation.
"""

import sys
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import shapely
from scipy.spatial.transform import Rotation

import barreleye
from barreleye.camera.models import Ideal
from barreleye.datasets.coco import write_coco
from barreleye.geometry.boxes import compute_box_areas, compute_box_centers
from barreleye.geometry.letterbox import PAD_VALUE, resize_image
from barreleye.media.images import write_image
from barreleye.structures import ClassMatcher, Dataset, Objects, Sample

NAMES = ("person", "vehicle", "bike")
FRAME_COUNT = 2000
TILE_SIZE = (320, 256)
LONGER_SIDES = (250, 480)  # range of an image's longer side in its tile, in pixels
CLOSE_UP_SIDES = (110, 360)  # smaller range for close-ups, which are rare in fisheye frames
UPRIGHT_PROBABILITY = 0.7  # the other tiles get a uniform rotation, as with a ceiling camera
MIN_BOX_AREA = 64  # square pixels
HELD_OUT_BACKGROUNDS = 40  # the first ones are used in the benchmark's validation frames


def make_rotation(axis: str, degrees: float) -> np.ndarray:
    return Rotation.from_euler(axis, degrees, degrees=True).as_matrix()


def render_tile(sample: Sample, background: Sample, rng: np.random.Generator):
    """Project `sample` onto `background`; return the RGB tile and its objects in tile pixels."""
    half_fov, off_axis_angle = np.radians(rng.uniform(15, 45)), rng.uniform(0, 65)
    scale = 2 * np.tan(half_fov) / max(sample.size)
    plane = np.c_[scale * np.eye(3)[:, :2], [*np.multiply(sample.size, -scale / 2), 0]]
    plane = make_rotation("y", rng.normal(0, 8)) @ make_rotation("x", rng.uniform(-15, 30)) @ plane
    plane[2, 2] += 1
    roll = rng.normal(0, 12) if rng.random() < UPRIGHT_PROBABILITY else rng.uniform(-180, 180)
    azimuth = rng.uniform(0, 360)
    ray_from_image = (
        make_rotation("z", azimuth)
        @ make_rotation("y", off_axis_angle)
        @ make_rotation("z", roll - azimuth)
        @ plane
    )
    close_up = (
        len(sample.objects)
        and compute_box_areas(sample.objects.boxes).min() > np.prod(sample.size) / 9
    )
    longer_side = np.exp(rng.uniform(*np.log(CLOSE_UP_SIDES if close_up else LONGER_SIDES)))
    model = rng.choice(["equidistant", "equisolid", "stereographic"], p=[0.45, 0.2, 0.35])
    focal = longer_side / (2 * half_fov) / (1.2 if model == "stereographic" else 1)
    lens = Ideal(model=model, centre=(0, 0), focal=(focal, focal), fov=rng.uniform(185, 210))

    def project_points(points: np.ndarray) -> np.ndarray:
        return lens.project(np.c_[points, np.ones(len(points))] @ ray_from_image.T)[0]

    # If the image is larger than the tile, shift the crop toward a random object.
    crop_center = np.divide(sample.size, 2)
    if len(sample.objects):
        object_center = compute_box_centers(sample.objects.boxes)[rng.integers(len(sample.objects))]
        shift_fraction = np.clip(1.2 - TILE_SIZE[0] / longer_side, 0, 1)
        crop_center += (object_center - crop_center) * shift_fraction
    corner = (
        project_points(crop_center[None])[0] - np.divide(TILE_SIZE, 2) + rng.uniform(-12, 12, 2)
    )
    rays, in_fov = lens.unproject(np.indices(TILE_SIZE).T + 0.5 + corner)
    hits = rays @ np.linalg.inv(ray_from_image).T
    points = hits[..., :2] / np.maximum(hits[..., 2:], 1e-6)
    inside = in_fov & (points > 0).all(axis=2) & (points < sample.size).all(axis=2)

    image = barreleye.read_image(sample.path)
    if longer_side < max(sample.size):  # anti-aliasing
        image = cv2.GaussianBlur(
            image, (0, 0), rng.uniform(0.25, 0.5) * max(sample.size) / longer_side
        )
    source_points = (points - 0.5).astype(np.float32)
    warped = cv2.remap(
        image, source_points, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE
    )
    tile = resize_image(barreleye.read_image(background.path), TILE_SIZE).copy()
    if rng.random() < 0.15:
        tile[:] = rng.choice([0, PAD_VALUE])
    tile[inside], tile[~in_fov] = warped[inside], 0

    objects = replace(sample.objects, outlines=shapely.segmentize(sample.objects.outlines, 8))
    objects = objects.transform_coordinates(
        lambda points: project_points(points) - corner
    ).clip_to_frame(TILE_SIZE, 0.3)
    x, y = compute_box_centers(objects.boxes).astype(int).T
    objects.ignore[(compute_box_areas(objects.boxes) < MIN_BOX_AREA) | ~in_fov[y, x]] = True
    if rng.random() < 0.5:
        tile = tile[:, ::-1]
        objects = objects.transform_coordinates(lambda points: points * (-1, 1) + (TILE_SIZE[0], 0))
    return cv2.convertScaleAbs(tile, alpha=np.exp(rng.uniform(-0.5, 0.2))), objects


def compute_sampling_weight(sample: Sample) -> float:
    """Return a sampling weight that favors many objects, rare classes and polygon labels."""
    classes = sample.objects.classes
    rare_class_factor = 1 + 0.9 * (classes == 2).any() + 0.5 * (classes == 1).any()
    return (
        rare_class_factor
        * (1 + 0.5 * sample.objects.has_polygon.any())
        * (len(classes) + 0.05) ** 0.25
    )


def main(source_directory: Path, output_directory: Path) -> None:
    source = barreleye.read_dataset(source_directory / "train.json")
    class_indices = ClassMatcher().match(source.names, NAMES)
    samples = [
        replace(s, objects=s.objects.remap_classes(NAMES, class_indices)) for s in source.samples
    ]
    background_dataset = barreleye.read_dataset(source_directory / "backgrounds.json")
    backgrounds = background_dataset.samples[HELD_OUT_BACKGROUNDS:]
    rng = np.random.default_rng(0)
    # Systematic sampling: each image is used in proportion to its weight.
    cumulative_weights = np.cumsum([compute_sampling_weight(sample) for sample in samples])
    sample_indices = np.searchsorted(
        cumulative_weights,
        (np.arange(4 * FRAME_COUNT) + 0.5) * cumulative_weights[-1] / (4 * FRAME_COUNT),
    )
    corners, frames = np.indices((2, 2)).T.reshape(4, 2) * TILE_SIZE, []
    for number, tile_indices in enumerate(rng.permutation(sample_indices).reshape(-1, 4), 1):
        tiles = [
            render_tile(samples[index], backgrounds[rng.integers(len(backgrounds))], rng)
            for index in tile_indices
        ]
        tile_images = [tile_image for tile_image, _ in tiles]
        image = np.vstack([np.hstack(tile_images[:2]), np.hstack(tile_images[2:])])
        shifted_objects = [
            labels.transform_coordinates(corner.__add__)
            for (_, labels), corner in zip(tiles, corners, strict=True)
        ]
        write_image(path := output_directory / "images" / f"{number:05d}.jpg", image)
        frames.append(
            Sample(path, image.shape[1::-1], Objects.concatenate(shifted_objects), number)
        )
    dataset = Dataset(output_directory, tuple(frames), NAMES, (1, 2, 3))
    write_coco(
        dataset, output_directory / "labels.json", "synthesised from COCO's photos and labels"
    )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
