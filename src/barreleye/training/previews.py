"""Images of augmented training batches and of validation predictions."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from torch import Tensor

from barreleye.geometry.letterbox import (
    compute_fitted_size,
    get_image_size,
    pad_image,
    resize_image,
)
from barreleye.geometry.rays import convert_rays_to_points
from barreleye.media.drawing import draw_objects
from barreleye.media.images import read_image, write_image
from barreleye.structures import Objects
from barreleye.training import distributed
from barreleye.training.batches import Batch
from barreleye.training.callbacks import Callback
from barreleye.training.trainer import Trainer
from barreleye.training.validation import Validation

_BATCH_COUNT = 3
_MAX_TILES = 9
_TILE_SIZE = (480, 480)


class PreviewImages(Callback):
    """Writes train_batch0.jpg to train_batch2.jpg, val_labels.jpg and val_predictions.jpg."""

    def __init__(self, directory: Path, validation: Validation | None) -> None:
        self._directory, self._validation = directory, validation

    def on_step_end(self, trainer: Trainer, batch: Batch, losses: Mapping[str, Tensor]) -> None:
        if (index := trainer.state.steps - 1) < _BATCH_COUNT and distributed.is_main_process():
            images = batch.images[:_MAX_TILES].numpy()
            names = trainer.model.spec.classes
            has_rays = trainer.model.spec.architecture.head != "box"
            labels = [_decode_targets(batch, row, names, has_rays) for row in range(len(images))]
            write_image(self._directory / f"train_batch{index}.jpg", _draw_grid(images, labels))

    def on_train_end(self, trainer: Trainer) -> None:
        validation = self._validation
        result = validation and (validation.exported_result or validation.last_result)
        if not (result and trainer.is_finished and distributed.is_main_process()):
            return
        samples, conf = result.evaluator.samples[:_MAX_TILES], trainer.model.spec.conf
        images = [read_image(sample.path) for sample in samples]
        labels = [sample.objects[~sample.objects.ignore] for sample in samples]
        predictions = [
            objects[objects.scores >= conf] for objects in result.detections[:_MAX_TILES]
        ]
        write_image(self._directory / "val_labels.jpg", _draw_grid(images, labels))
        write_image(self._directory / "val_predictions.jpg", _draw_grid(images, predictions, True))


def _decode_targets(batch: Batch, row: int, names: Sequence[str], has_rays: bool) -> Objects:
    """Return what image `row` is trained on: the ray polygons, and boxes where there are none."""
    targets = batch.targets
    mask = ((targets.batch_indices == row) & targets.is_valid & ~targets.is_ignored).numpy()
    polygons: Any = None
    if has_rays:
        points = convert_rays_to_points(targets.centers.numpy()[mask], targets.radii.numpy()[mask])
        polygons = np.where(targets.has_polygon.numpy()[mask], shapely.polygons(points), None)
    boxes, classes = targets.boxes.numpy()[mask], targets.classes.numpy()[mask]
    return Objects(boxes, classes, names, outlines=polygons)


def _draw_grid(
    images: Sequence[np.ndarray] | np.ndarray, labels: Sequence[Objects], show_scores: bool = False
) -> np.ndarray:
    tiles = []
    for image, objects in zip(images, labels, strict=True):
        size = compute_fitted_size(get_image_size(image), _TILE_SIZE)
        scaled = objects.scale_coordinates(*np.divide(size, get_image_size(image)))
        tiles.append(draw_objects(resize_image(image, size), scaled, show_scores))
    width, height = (np.max([get_image_size(tile) for tile in tiles], axis=0) + 2).tolist()
    column_count = math.ceil(math.sqrt(len(tiles)))
    grid = np.zeros(
        (height * math.ceil(len(tiles) / column_count), width * column_count, 3), np.uint8
    )
    for index, tile in enumerate(tiles):
        row, column = divmod(index, column_count)
        x, y = column * width, row * height
        grid[y : y + height, x : x + width] = pad_image(tile, (width, height))
    return grid
