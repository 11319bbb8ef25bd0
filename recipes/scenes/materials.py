"""Random surface materials. A material is a row of `MATERIAL_COLUMNS` floats.

A surface's albedo is `base + tint * texel`, in sRGB from 0 to 1.
"""

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

BASE, TINT, TEXTURE, TEXTURE_SCALE, GLOSS, EMISSION, MATERIAL_COLUMNS = 0, 3, 6, 7, 8, 9, 10
NO_TEXTURE, BACKDROP = -1, -2

# The texture library holds VARIANT_COUNT gray textures of each pattern, then the photos.
PATTERNS = ("noise", "wrinkles", "stripes", "plaid", "tiles", "grain", "windows", "print")
VARIANT_COUNT = 12
PHOTO_COUNT = 480
FIRST_PHOTO = len(PATTERNS) * VARIANT_COUNT


def sample_log_uniform(rng: Generator, low: float, high: float) -> float:
    return low * (high / low) ** rng.random()


def sample_item(rng: Generator, items, weights=None):
    """Return one of `items`, with probabilities proportional to `weights`."""
    if weights is None:
        return items[rng.integers(len(items))]
    bounds = np.cumsum(weights)
    return items[np.searchsorted(bounds, rng.random() * bounds[-1])]


def make_material(color: ArrayLike, gloss: float = 0.0, emission: float = 0.0) -> np.ndarray:
    """Return an untextured material. `color` is RGB or one gray level."""
    material = np.zeros(MATERIAL_COLUMNS, np.float32)
    material[BASE:TINT] = color
    material[TEXTURE:] = NO_TEXTURE, 1, gloss, emission
    return material


def make_textured_material(
    texture: int, period: float, base: ArrayLike = 0, tint: ArrayLike = 1, gloss: float = 0.0
) -> np.ndarray:
    """Return a material whose texture repeats every `period` units of the mesh's uvs."""
    material = make_material(base, gloss)
    material[TINT:TEXTURE] = tint
    material[TEXTURE:GLOSS] = texture, 1 / period
    return material


def sample_pattern(
    rng: Generator, color: ArrayLike, pattern: str, period: float, contrast: float, gloss=0.0
) -> np.ndarray:
    """Return `color`, modulated by one of `PATTERNS` by up to `contrast` times its value."""
    texture = PATTERNS.index(pattern) * VARIANT_COUNT + rng.integers(VARIANT_COUNT)
    color, contrast = np.asarray(color), contrast * rng.uniform(0.4, 1)
    period *= sample_log_uniform(rng, 0.6, 1.6)
    base, tint = color * (1 - contrast), 2 * color * contrast
    return make_textured_material(texture, period, base, tint, gloss)


def sample_photo(
    rng: Generator, period: float, color: ArrayLike = 0, opacity: float = 1.0, gloss: float = 0.0
) -> np.ndarray:
    """Return `color`, blended with a photo that shows no person or vehicle."""
    texture, base = FIRST_PHOTO + rng.integers(PHOTO_COUNT), np.asarray(color) * (1 - opacity)
    period *= sample_log_uniform(rng, 0.6, 1.6)
    return make_textured_material(texture, period, base, opacity, gloss)


def sample_gray(rng: Generator, low: float, high: float) -> np.ndarray:
    return rng.uniform(low, high) * (1 + rng.normal(0, 0.03, 3))


def sample_color(rng: Generator, dark_probability: float = 0.3) -> np.ndarray:
    """Return a color of man-made objects: most are dark, gray or muted."""
    if rng.random() < dark_probability:
        return sample_gray(rng, 0.05, 0.2) + rng.random(3) * 0.03
    if rng.random() < 0.4:
        return sample_gray(rng, 0.25, 0.95)
    color = rng.random(3) ** 1.5
    color = color / color.max() * rng.uniform(0.2, 0.85)
    return color + rng.uniform(0.1, 0.8) * (color.mean() - color)


def sample_fabric(rng: Generator, color: np.ndarray | None = None) -> np.ndarray:
    """Return cloth, for people and furniture alike, so that no material identifies a person."""
    color = sample_color(rng, 0.38) if color is None else color
    pattern = sample_item(rng, ("wrinkles", "stripes", "plaid", "print", "photo"), (14, 2, 2, 2, 1))
    if pattern == "photo":
        return sample_photo(rng, 0.7, color, rng.uniform(0.3, 0.9))
    contrast = 0.45 if pattern == "wrinkles" else 0.9
    return sample_pattern(rng, color + 0.02, pattern, 0.9, contrast, 0.15 * rng.random() ** 3)


def sample_wood(rng: Generator) -> np.ndarray:
    color = np.array([0.8, rng.uniform(0.5, 0.7), rng.uniform(0.3, 0.5)]) * rng.uniform(0.35, 1.1)
    return sample_pattern(rng, color, "grain", 2, 0.35, rng.uniform(0, 0.3))


def sample_surface(rng: Generator) -> np.ndarray:
    """Return the finish of furniture or a wall."""
    kind = rng.random()
    if kind < 0.3:
        return sample_wood(rng)
    color = sample_gray(rng, 0.6, 0.95) if kind < 0.7 else sample_color(rng)
    return sample_photo(rng, 3, color, 0.3 * rng.random() ** 2, rng.uniform(0, 0.25))


def sample_packaging(rng: Generator) -> np.ndarray:
    if rng.random() < 0.5:
        return sample_photo(rng, 0.6)
    return sample_pattern(rng, sample_color(rng, 0.2), "print", 0.5, 0.8)


def sample_foliage(rng: Generator) -> np.ndarray:
    color = np.array([rng.uniform(0.12, 0.4), rng.uniform(0.3, 0.45), rng.uniform(0.08, 0.25)])
    return sample_pattern(rng, color * rng.uniform(0.6, 1.3), "noise", 4, 0.8)
