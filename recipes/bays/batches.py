"""Augmented batches of the tiles that `recipes.bays.tiles` wrote."""

from pathlib import Path
from typing import NamedTuple, Self

import cv2
import numpy as np
import torch
from numpy.random import Generator

from barreleye.geometry.letterbox import PAD_VALUE
from barreleye.pipeline.bay_views import INPUT_SIDE, compute_window, draw_mask
from barreleye.training.batches import Batch
from recipes.bays.network import MAP_STRIDE
from recipes.bays.tiles import BAY_EXTENT, UNLABELED

BATCH_SIZE, RENDERED_PER_BATCH = 64, 20
_MIN_ERROR, _MAX_ERROR = 0.04, 0.25  # the upper bound limits the weight of wrong labels
_ANY_ROTATION_PROBABILITY = 0.12  # auto-calibration's estimate of gravity can be wrong


class Tiles(NamedTuple):
    images: np.ndarray
    polygons: np.ndarray
    is_occupied: np.ndarray
    frame_numbers: np.ndarray

    @classmethod
    def read(cls, path: Path) -> Self:
        images = np.asarray(np.load(path.with_suffix(".npy"), mmap_mode="r"))
        return cls(images, **np.load(path.with_suffix(".npz")))


def crop_input(tile: np.ndarray, polygon: np.ndarray, matrix: np.ndarray) -> tuple:
    """Return the RGB view, mask and state map of a bay, after the (2, 2) transform `matrix`."""
    origin, size = compute_window(points := polygon @ matrix.T)
    scale = INPUT_SIDE / size
    affine = np.c_[matrix, matrix.sum(axis=1) / 2 - origin] * scale[:, None]
    affine[:, 2] -= 0.5  # OpenCV's pixel centers are at integers
    view = cv2.warpAffine(
        tile, affine, (INPUT_SIDE,) * 2, borderValue=(PAD_VALUE,) * 3 + (UNLABELED,)
    )
    states = view[MAP_STRIDE // 2 :: MAP_STRIDE, MAP_STRIDE // 2 :: MAP_STRIDE, 3]
    return view[..., :3], draw_mask((points - origin) * scale), states


def augment_colors(rng: Generator, image: np.ndarray) -> np.ndarray:
    saturation = 0 if rng.random() < 0.12 else rng.uniform(0.5, 1.4)
    channels = np.eye(3)[rng.permutation(3) if rng.random() < 0.3 else slice(None)]
    matrix = (saturation * channels + (1 - saturation) / 3) * rng.uniform(0.9, 1.1, (3, 1))
    image = cv2.transform(image, matrix * np.exp(rng.uniform(-0.6, 0.3)))
    curve = 255 * np.linspace(0, 1, 256) ** np.exp(rng.uniform(-0.5, 0.5))
    image = cv2.LUT(image, curve.astype(np.uint8))
    if rng.random() < 0.2:  # glare, and reflections on wet ground
        glare = rng.random((rng.integers(2, 7), rng.integers(3, 14), 1)) ** 6 * rng.uniform(
            0, 170, 3
        )
        glare = cv2.resize(glare.astype(np.uint8), (INPUT_SIDE,) * 2, interpolation=cv2.INTER_CUBIC)
        image = cv2.add(image, glare)
    if rng.random() < 0.2:
        side = int(rng.integers(20, 50))
        image = cv2.resize(image, (side, side), interpolation=cv2.INTER_AREA)
        image = cv2.add(image, rng.integers(0, rng.integers(1, 14), image.shape, np.uint8))
        image = cv2.resize(image, (INPUT_SIDE, INPUT_SIDE))
    return image


def sample_input(rng: Generator, tiles: Tiles, index: int) -> tuple[np.ndarray, np.ndarray]:
    """Return an augmented (H, W, 4) input of tile `index`, and its state map."""
    is_arbitrary = rng.random() < _ANY_ROTATION_PROBABILITY
    angle = rng.uniform(0, 2 * np.pi) if is_arbitrary else rng.normal(0, 0.22)
    matrix = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    matrix *= np.exp(rng.normal(0, 0.12)) * (1 - 2 * rng.integers(2)), 1
    polygon = tiles.polygons[index]
    # Corners are drawn imprecisely. A foreshortened bay must not move onto its neighbor.
    width = cv2.contourArea(polygon.astype(np.float32)) / BAY_EXTENT
    center = polygon.mean(axis=0) + rng.normal(0, 0.05 * width, 2)
    polygon = center + (polygon - polygon.mean(axis=0)) * rng.uniform(0.85, 1.1)
    polygon += rng.normal(0, 0.04 * width, polygon.shape)
    image, mask, states = crop_input(tiles.images[index], polygon, matrix)
    return np.dstack([augment_colors(rng, image), mask]), states


class BayBatches:
    """A `BatchSource` that draws from the tiles `real_indices` and `rendered_indices`.

    Most bays are easy, so a tile's probability increases with its recent error (hard example
    mining). `errors` has a row for each source, in memory that is shared with the loader's workers.
    """

    def __init__(
        self, real: Tiles, real_indices: np.ndarray, rendered: Tiles, rendered_indices: np.ndarray
    ) -> None:
        self._sources = [
            (real, real_indices, BATCH_SIZE - RENDERED_PER_BATCH),
            (rendered, rendered_indices, RENDERED_PER_BATCH),
        ]
        tile_count = max(len(real.images), len(rendered.images))
        self.errors = torch.full((2, tile_count), _MAX_ERROR).share_memory_()

    def __len__(self) -> int:
        return 100

    def __getitem__(self, index: int) -> Batch:
        rng, rows = np.random.default_rng(index), []
        for source_index, (tiles, indices, count) in enumerate(self._sources):
            weights = self.errors[source_index].numpy()[indices].clip(_MIN_ERROR, _MAX_ERROR)
            rows += [
                (*sample_input(rng, tiles, i), tiles.is_occupied[i], (source_index, i))
                for i in rng.choice(indices, count, replace=False, p=weights / weights.sum())
            ]
        images, states, is_occupied, keys = map(
            torch.from_numpy, map(np.array, zip(*rows, strict=True))
        )
        extras = {"states": states, "is_occupied": is_occupied.float(), "keys": keys}
        return Batch(images, None, extras)

    def record_errors(self, batch: Batch, logits: torch.Tensor) -> None:
        """Update the moving average of each tile's absolute error."""
        keys = tuple(batch.extras["keys"].cpu().T)
        errors = (logits.detach().sigmoid() - batch.extras["is_occupied"]).abs().cpu()
        self.errors[keys] = self.errors[keys].lerp(errors, 0.4)
