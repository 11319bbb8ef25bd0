"""Data augmentation that keeps a fisheye frame a fisheye frame."""

import cv2
import numpy as np

from barreleye.geometry.boxes import (
    compute_box_areas,
    compute_box_centers,
    compute_box_intersections,
    compute_box_sizes,
)
from barreleye.geometry.letterbox import PAD_VALUE, Size, get_image_size, pad_image
from barreleye.structures import Objects
from barreleye.training.recipe import Augmentation

_MIN_VISIBLE = 0.3  # an object cut to less of its box becomes a region to ignore
_MIN_SIDE = 2.0
_MIN_PASTED, _MAX_HIDDEN = 24, 0.2  # pixels a side; the share of a box
NEAR_OBJECT = 0.75  # the share of crops that are centred near an object


def augment(
    image: np.ndarray, objects: Objects, settings: Augmentation, rng: np.random.Generator
) -> tuple[np.ndarray, Objects]:
    """A frame that is fitted to the network's size, changed at random, with its labels."""
    size = get_image_size(image)
    if not settings.crop:  # a window is cheaper afterwards, but the frame's padding must stay grey
        image = colour_jitter(image, settings.colour, rng)
    matrix = _random_affine(size, settings, rng)
    if settings.crop:
        centre = _crop_centre(objects, size, settings.crop, rng)
        size = settings.crop, settings.crop
        matrix[:, 2] = np.divide(size, 2) - matrix[:, :2] @ centre
    # OpenCV puts pixel centres on whole numbers; our labels put them on halves.
    for_opencv = matrix + np.c_[np.zeros((2, 2)), matrix[:, :2].sum(axis=1) / 2 - 0.5]
    image = cv2.warpAffine(image, for_opencv, size, borderValue=(PAD_VALUE,) * 3)
    if settings.crop:
        image = colour_jitter(image, settings.colour, rng)
    moved = objects.transform_coordinates(lambda points: points @ matrix[:, :2].T + matrix[:, 2])
    return image, cropped(moved, size, _MIN_SIDE)


def cropped(objects: Objects, size: Size, min_side: float) -> Objects:
    """The labels within a picture. Those that are mostly cut off, or tiny, are to be ignored."""
    visible = objects.clip_to_frame(size, _MIN_VISIBLE)
    visible.ignore[compute_box_sizes(visible.boxes).min(axis=1) < min_side] = True
    return visible


def _crop_centre(objects: Objects, size: Size, crop: int, rng: np.random.Generator) -> np.ndarray:
    """The point of the frame that a window is centred on: mostly near an object."""
    boxes = objects.boxes[~objects.ignore]
    if len(boxes) and rng.random() < NEAR_OBJECT:
        weights = np.sqrt(
            compute_box_areas(boxes) + 1
        )  # small objects are many, and come along anyway
        centre = rng.choice(compute_box_centers(boxes), p=weights / weights.sum())
        return centre + rng.uniform(-0.35, 0.35, 2) * crop
    return rng.uniform(0.1, 0.9, 2) * size


def copy_paste(
    image: np.ndarray, objects: Objects, source: np.ndarray, offered: Objects
) -> tuple[np.ndarray, Objects]:
    """Add the outlined objects of another picture, where they hide no label."""
    offered = offered.clip_to_frame(get_image_size(image), _MIN_VISIBLE)
    areas, labels = compute_box_areas(offered.boxes), objects.boxes[~objects.ignore]
    hidden = compute_box_intersections(offered.boxes, labels) / np.minimum(
        areas[:, None], compute_box_areas(labels)
    )
    free = hidden.max(axis=1, initial=0) < _MAX_HIDDEN
    pasted = offered[offered.has_polygon & ~offered.ignore & free & (areas > _MIN_PASTED**2)]
    mask = np.zeros(image.shape[:2], np.float32)
    for points in pasted.polygons:
        cv2.fillPoly(mask, [np.asarray(points).astype(np.int32)], (1,))
    alpha, source = cv2.blur(mask, (3, 3)), source[: len(image), : image.shape[1]]
    image = cv2.blendLinear(pad_image(source, get_image_size(image)), image, alpha, 1 - alpha)
    return image, Objects.concatenate([objects, pasted])


def random_linear(settings: Augmentation, rng: np.random.Generator) -> np.ndarray:
    """A (2, 2) rotation, zoom and flip."""
    angle = rng.uniform(-settings.rotate, settings.rotate)
    linear = cv2.getRotationMatrix2D((0, 0), angle, settings.zoom ** rng.uniform(-1, 1))[:, :2]
    return linear * (-1, 1) if rng.random() < settings.flip else linear


def _random_affine(size: Size, settings: Augmentation, rng: np.random.Generator) -> np.ndarray:
    centre, linear = np.divide(size, 2), random_linear(settings, rng)
    shift = rng.uniform(-settings.shift, settings.shift, 2) * size
    return np.c_[linear, centre + shift - linear @ centre]


def colour_jitter(image: np.ndarray, strength: float, rng: np.random.Generator) -> np.ndarray:
    """Change gain, white balance and saturation. Black, like the lens's border, stays black."""
    if not strength:
        return image
    gains = np.exp(strength * (rng.uniform(-1, 1) + rng.uniform(-0.2, 0.2, 3)))
    saturation = 1 + 1.5 * strength * rng.uniform(-1, 1)
    mix = saturation * np.eye(3) + (1 - saturation) * np.array([0.299, 0.587, 0.114])
    return cv2.transform(image, gains[:, None] * mix)
