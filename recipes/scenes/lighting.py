"""Lighting by day, at night and in infrared, and the camera's response to it."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from recipes.scenes import materials
from recipes.scenes.materials import BASE, TEXTURE, TINT, sample_log_uniform
from recipes.scenes.scene import Scene

CONDITIONS = ("day", "night", "infrared")
SHADOW_MAP_SIDE = 512


class Light(NamedTuple):
    """Intensities are linear, with 1 for a normal exposure."""

    ambient: float
    direct: float
    sky: float  # the brightness of the backdrop and of reflections
    color: tuple[float, float, float]  # of the direct light and the lamps
    lamps: np.ndarray  # (N, 4): position relative to the camera, and intensity at 1 m
    environment: int  # the texture that glossy surfaces reflect
    shadow_matrix: np.ndarray  # (3, 4): to shadow map texels, and meters toward the light
    shadow_bias: float  # meters
    penumbra: float  # texels


def sample_light(scene: Scene, condition: str, is_indoor: bool) -> Light:
    rng, height = scene.rng, scene.camera_height
    is_sunny = condition == "day" and rng.random() < (0.1 if is_indoor else 0.55)
    direction = np.array([*rng.normal(0, 0.9 if is_sunny else 0.3, 2), 1])
    direction /= np.linalg.norm(direction)
    first_axis = np.cross(direction, (0, 1, 0))
    first_axis /= np.linalg.norm(first_axis)
    axes = np.array([first_axis, np.cross(direction, first_axis)])
    points = np.insert(scene.get_floor_points(5 * height), 2, -height, axis=1)
    projected = points @ axes.T
    texel_size = (np.ptp(projected, axis=0).max() + 4) / SHADOW_MAP_SIDE
    offsets = (2 - projected.min(axis=0))[:, None]
    shadow_matrix = np.vstack([np.hstack([axes, offsets]) / texel_size, np.append(direction, 0)])
    penumbra = 0.02 if is_sunny else rng.uniform(0.06, 0.22 if is_indoor else 0.5)

    direct = rng.uniform(0.7, 1.3) if is_sunny else rng.uniform(0.2, 0.7)
    ambient = rng.uniform(0.12, 0.45) if is_sunny else rng.uniform(0.8, 1.1) - 0.7 * direct
    lamp_positions = rng.choice(points, 2) + rng.uniform(
        (-2, -2, 0.8 * height), (2, 2, height), (2, 3)
    )
    lamps = np.c_[lamp_positions, rng.uniform(0, 0.5 if is_indoor else 0, 2) * height**2]
    color, sky = 1 + rng.uniform(-0.1, 0.2) * np.array([1, 0, -1]), rng.uniform(0.7, 1.3)
    if condition != "day":
        ambient, direct, sky = rng.uniform(0.04, 0.14), rng.uniform(0, 0.15), rng.uniform(0.1, 0.4)
        lamps[:, 3] = rng.uniform(0.1, 0.7, 2) * height**2
        color = 1 + rng.uniform(-0.15, 0.6) * np.array([0.6, 0, -1.2])
    if condition == "infrared":  # the illuminator is at the lens
        lamps = np.array([[0, 0, 0, rng.uniform(0.4, 1.2) * height**2]])
    environment = materials.FIRST_PHOTO + int(rng.integers(materials.PHOTO_COUNT))
    bias = float(1.5 * texel_size + 0.5 * penumbra)
    return Light(
        float(ambient), float(direct), float(sky), tuple(color.tolist()), lamps, environment,
        shadow_matrix, bias, float(penumbra / texel_size + 0.5),
    )  # fmt: skip


def convert_to_infrared(rng: Generator, surface_materials: np.ndarray) -> np.ndarray:
    """Return materials as near infrared shows them: most dyes, even black ones, reflect it."""
    converted = surface_materials.copy()
    lift = rng.uniform(0, 0.8, (len(converted), 1)) * (rng.random((len(converted), 1)) < 0.7)
    converted[:, BASE:TEXTURE] *= 1 - lift
    converted[:, BASE:TINT] += 0.75 * lift
    return converted


def apply_motion_blur(rng: Generator, image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Blur the objects in the float32 `mask` along one random direction."""
    kernel, (dx, dy) = np.zeros((11, 11), np.float32), rng.integers(-5, 6, 2).tolist()
    cv2.line(kernel, (5 - dx, 5 - dy), (5 + dx, 5 + dy), 1)
    kernel /= kernel.sum()
    alpha = (2 * cv2.filter2D(mask, -1, kernel)).clip(0, 1)
    return cv2.blendLinear(cv2.filter2D(image, -1, kernel), image, alpha, 1 - alpha)


def simulate_camera(rng: Generator, image: np.ndarray, condition: str) -> np.ndarray:
    """Expose the float32 sRGB `image`. Return it as uint8, with blur, noise and JPEG blocks."""
    side, is_day = len(image), condition == "day"
    target = rng.uniform(0.35, 0.6) if is_day else rng.uniform(0.2, 0.48)
    image = image * np.float32((target / (image[::4, ::4].mean() + 0.01)) ** 0.7)
    if condition == "infrared":
        image = cv2.transform(image, np.full((3, 3), 1 / 3))
    glow = cv2.blur(cv2.resize(image, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA), (7, 7))
    image = cv2.addWeighted(image, 0.94, cv2.resize(glow, (side, side)), rng.uniform(0.02, 0.16), 0)
    # A view enlarges the frame by up to 3 times, and the frame's noise and JPEG blocks with it.
    sensor_side = int(side / sample_log_uniform(rng, 1, 2.6 if rng.random() < 0.5 else 1.3))
    image = cv2.resize(image, (sensor_side, sensor_side), interpolation=cv2.INTER_AREA)
    image = cv2.GaussianBlur(image, (5, 5), rng.uniform(0.3, 0.8))
    if rng.random() < 0.4:  # the camera's sharpening
        amount = rng.uniform(0.3, 1.5)
        image = cv2.addWeighted(image, 1 + amount, cv2.blur(image, (3, 3)), -amount, 0)
    noise = rng.standard_normal((sensor_side, sensor_side, 1), np.float32)
    image = (255 * image + noise * rng.uniform(0, 3 if is_day else 9)).clip(0, 255).astype(np.uint8)
    encoded = cv2.imencode(".jpg", image, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(40, 96))])[1]
    return cv2.resize(cv2.imdecode(encoded, cv2.IMREAD_COLOR), (side, side))
