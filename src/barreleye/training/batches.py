"""From labeled images to batches of tensors, deterministic for a seed."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from barreleye import limits
from barreleye.camera.camera import Camera
from barreleye.errors import BarreleyeError
from barreleye.geometry.letterbox import (
    Size,
    compute_fitted_size,
    compute_padded_size,
    get_image_size,
    pad_image,
    resize_image,
)
from barreleye.media.images import read_image
from barreleye.models.losses import get_world_size
from barreleye.models.targets import Targets, build_targets
from barreleye.structures import Dataset, ModelSpec, Objects, Sample
from barreleye.training import distributed
from barreleye.training.augmentation import (
    MIN_LABEL_SIDE,
    LabeledImage,
    apply_copy_paste,
    apply_mixup,
    augment_image,
    build_mosaic,
    crop_labels,
)
from barreleye.training.prompts import compute_input_size
from barreleye.training.recipe import Recipe
from barreleye.training.upright import WINDOW_FRACTION, WINDOWS_PER_IMAGE, render_upright_window

Transform = Callable[[np.ndarray, Objects, np.random.Generator], LabeledImage]

_CACHE_BYTES = 2**30  # of decoded images, over all workers
_MAX_REPEATS = 8  # of an image in an epoch, with balanced sampling


class Batch(NamedTuple):
    images: Tensor  # (B, H, W, 3) uint8 RGB; H and W are multiples of 32
    targets: Targets
    extras: dict[str, Any] = {}  # noqa: RUF012  # for custom loss terms; moved to the device
    fingerprints: Sequence[str] = ()  # of each image's source file
    read_errors: Sequence[str] = ()


class BatchSource(Protocol):
    """Batch `index` must depend on `index` alone for an exact resume. It continues past `len`."""

    def __len__(self) -> int:
        """Return the number of batches in an epoch."""

    def __getitem__(self, index: int) -> Batch:
        """Return this process's part of a batch."""


class DatasetBatches:
    """The `BatchSource` for a dataset: shuffled and augmented as `recipe` specifies.

    cameras    for the upright view, the camera of each image, by fingerprint
    transform  `(image, objects, rng) -> (image, objects)`, applied after the augmentation
    """

    def __init__(
        self,
        dataset: Dataset,
        recipe: Recipe,
        spec: ModelSpec,
        cameras: Mapping[str, Camera] | None = None,
        transform: Transform | None = None,
    ) -> None:
        self._dataset, self._recipe, self._spec, self._transform = dataset, recipe, spec, transform
        self._cameras = cameras if recipe.view == "upright" else None
        indices = _balance_indices(dataset) if recipe.balanced_sampling else np.arange(len(dataset))
        self._epoch_indices = np.tile(indices, WINDOWS_PER_IMAGE if self._cameras else 1)
        self._rank, self._world_size = distributed.get_rank(), get_world_size()
        if recipe.batch_size % self._world_size:
            raise BarreleyeError(
                f"--batch is the total over all processes, and must be a multiple of "
                f"{self._world_size}, got {recipe.batch_size}"
            )
        self._image_cache: dict[Sample, np.ndarray] = {}
        self._input_size = compute_input_size(dataset, recipe)
        crop = recipe.augment.crop
        if self._cameras:
            crop = crop or max(limits.NETWORK_SIZES[0], round(WINDOW_FRACTION * recipe.image_size))
        self.canvas = compute_padded_size((crop, crop) if crop else self._input_size)
        if spec.prompt:
            self.canvas = spec.prompt.canvas

    def __len__(self) -> int:
        return -(-len(self._epoch_indices) // self._recipe.batch_size)

    def __getitem__(self, index: int) -> Batch:
        slots = range(self._rank, self._recipe.batch_size, self._world_size)
        return self._build_batch(index, slots)

    def get_first_images(self, count: int) -> Tensor:
        """Return (count, 3, H, W) augmented images, the same in every process."""
        batch_size = self._recipe.batch_size
        batches = [
            self._build_batch(index, range(min(batch_size, count - start)))
            for index, start in enumerate(range(0, count, batch_size))
        ]
        return torch.cat([batch.images for batch in batches]).permute(0, 3, 1, 2)

    def _build_batch(self, index: int, slots: range) -> Batch:
        recipe, (epoch, step) = self._recipe, divmod(index, len(self))
        order = np.random.default_rng([recipe.seed, 0, epoch]).permutation(self._epoch_indices)
        images, labels, fingerprints = [], [], []
        read_errors: list[str] = []
        for slot in slots:
            rng = np.random.default_rng([recipe.seed, 1, index, slot])
            # The last batch wraps around, since a short batch has noisy batch norm statistics.
            sample_index = order[(step * recipe.batch_size + slot) % len(order)]
            sample, image = self._load_readable(sample_index, read_errors)
            image, objects = self._build_example(sample, image, rng, read_errors)
            images.append(image)
            labels.append(objects)
            fingerprints.append(sample.fingerprint)
        targets = build_targets(labels, self._spec.architecture)
        return Batch(torch.from_numpy(np.stack(images)), targets, {}, fingerprints, read_errors)

    def _build_example(
        self, sample: Sample, image: np.ndarray, rng: np.random.Generator, read_errors: list[str]
    ) -> LabeledImage:
        config = self._recipe.augment
        pending = [(sample, image)]

        def render(tile_size: Size | None = None) -> LabeledImage:
            """Augment `sample` at the first call, and a random sample at each later one."""
            if not pending:
                sample_index = int(rng.integers(len(self._dataset)))
                pending.append(self._load_readable(sample_index, read_errors))
            return self._augment(*pending.pop(), rng, tile_size)

        # A disabled transform draws no random number, so that older runs resume exactly.
        if config.mosaic and rng.random() < config.mosaic:
            example = build_mosaic(render, self.canvas, rng)
        else:
            example = render()
        if rng.random() < config.copy_paste:
            example = apply_copy_paste(example, render())
        if config.mixup and rng.random() < config.mixup:
            example = apply_mixup(self._pad(example), self._pad(render()), rng)
        if self._transform:
            example = self._check_transformed(self._transform(*example, rng))
        return self._pad(example)

    def _pad(self, example: LabeledImage) -> LabeledImage:
        return pad_image(example[0], self.canvas), example[1]

    def _check_transformed(self, example: LabeledImage) -> LabeledImage:
        image, (width, height) = example[0], self.canvas
        is_rgb = image.dtype == np.uint8 and image.shape[2:] == (3,)
        if not is_rgb or image.shape[0] > height or image.shape[1] > width:
            raise BarreleyeError(
                f"transform must return a uint8 image of at most ({height}, {width}, 3), "
                f"got {image.dtype} {image.shape}"
            )
        return np.ascontiguousarray(image), example[1]

    def _load_readable(self, index: int, read_errors: list[str]) -> tuple[Sample, np.ndarray]:
        """Return the first readable sample from `index` on, and its image."""
        for offset in range(len(self._dataset)):
            sample = self._dataset[(index + offset) % len(self._dataset)]
            try:
                return sample, self._load_image(sample)
            except BarreleyeError as error:
                read_errors.append(str(error))
        raise BarreleyeError(f"None of the training images can be read: {read_errors[0]}")

    def _load_image(self, sample: Sample) -> np.ndarray:
        if (image := self._image_cache.get(sample)) is None:
            image = read_image(sample.path)
            if not self._cameras:
                image = resize_image(image, compute_fitted_size(sample.size, self._input_size))
            if (
                len(self._image_cache) * image.nbytes * (self._recipe.num_workers or 1)
                < _CACHE_BYTES
            ):
                self._image_cache[sample] = image
        return image

    def _augment(
        self, sample: Sample, image: np.ndarray, rng: np.random.Generator, tile_size: Size | None
    ) -> LabeledImage:
        objects = sample.objects.scale_coordinates(*np.divide(get_image_size(image), sample.size))
        if self._recipe.ignored == "background":
            objects = objects[~objects.ignore]
        config = self._recipe.augment
        if self._cameras:
            camera, side = self._cameras[sample.fingerprint], max(tile_size or self.canvas)
            image, objects = render_upright_window(
                image,
                objects,
                camera,
                self._spec.size,
                side,
                config,
                rng,
                self._recipe.balanced_sampling,
            )
            if tile_size:
                image = image[: tile_size[1], : tile_size[0]]
                objects = crop_labels(objects, tile_size, MIN_LABEL_SIDE)
            return image, objects
        if any(map(sample.path.match, config.overhead)):
            config = config.model_copy(update={"rotate": 180})
        window = tile_size or ((config.crop, config.crop) if config.crop else None)
        return augment_image(image, objects, config, rng, window)


def _balance_indices(dataset: Dataset) -> np.ndarray:
    """Repeat sample indices until each image directory has about as many as the largest."""
    directories = [sample.path.parent for sample in dataset.samples]
    counts = Counter(directories)
    max_count = max(counts.values())
    repeats = [min(round(max_count / counts[path]), _MAX_REPEATS) for path in directories]
    return np.repeat(np.arange(len(dataset)), repeats)
