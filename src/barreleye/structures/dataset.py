"""Datasets of labeled images."""

import hashlib
from collections.abc import Container, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from barreleye.errors import format_list
from barreleye.geometry.boxes import compute_box_sizes
from barreleye.geometry.letterbox import Size
from barreleye.structures.classes import ClassMatcher
from barreleye.structures.objects import Objects

_BLOCK_BYTES = 16384
SAMPLED_FINGERPRINT_LENGTH = 16  # hexadecimal digits
_COMPRESSED_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".avif", ".heic", ".heif")


@dataclass(frozen=True, eq=False)
class Sample:
    """One image of `size` (width, height) and its labels. `id` is its id in the source dataset."""

    path: Path
    size: Size
    objects: Objects
    id: int | str
    calibration: Path | None = None
    split: str | None = None

    @cached_property
    def fingerprint(self) -> str:
        """A path-independent hash of the file.

        Any edit of a compressed image changes its size or shifts its later bytes, so eight blocks
        of it suffice. A file that may be uncompressed also gets a hash of all of its bytes.
        """
        file_size = self.path.stat().st_size
        digest = hashlib.blake2b(
            str(file_size).encode(), digest_size=SAMPLED_FINGERPRINT_LENGTH // 2
        )
        is_compressed = self.path.suffix.lower() in _COMPRESSED_SUFFIXES
        is_compressed &= file_size < self.size[0] * self.size[1]
        with self.path.open("rb") as file:
            for start in range(0, file_size, max(_BLOCK_BYTES, -(-file_size // 8))):
                file.seek(start)
                digest.update(file.read(_BLOCK_BYTES))
            if is_compressed or file_size <= 8 * _BLOCK_BYTES:
                return digest.hexdigest()
            file.seek(0)
            return digest.hexdigest() + hashlib.file_digest(file, "sha256").hexdigest()[:16]

    def get_stored_fingerprint(self, stored: Container[str]) -> str:
        """Return the key of this image in `stored`. Format 1 has only the hash of the blocks."""
        sampled = self.fingerprint[:SAMPLED_FINGERPRINT_LENGTH]
        return sampled if self.fingerprint not in stored and sampled in stored else self.fingerprint


@dataclass(frozen=True, eq=False)
class Dataset:
    """Labeled images and their class `names`.

    `class_ids` has the source format's id for each name. `problems` maps each warning from reading
    the dataset to the locations that it applies to.

    >>> dataset = barreleye.read_dataset("labels.json")
    >>> print(len(dataset), dataset.names, dataset[0].objects.boxes)
    """

    path: Path
    samples: tuple[Sample, ...]
    names: tuple[str, ...]
    class_ids: tuple[int | str, ...]
    problems: dict[str, list[str]] = field(default_factory=dict)
    format: str = ""
    holdout: float = 0.1  # fraction used for validation if there is no validation split

    @property
    def warning_messages(self) -> list[str]:
        """One line for each entry of `problems`, with its count and first locations."""
        return [
            f"{message}: {len(locations)} ({format_list(locations, 5)})"
            for message, locations in self.problems.items()
        ]

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Sample:
        return self.samples[index]

    def with_samples(self, samples: Iterable[Sample]) -> Self:
        """Return a copy of the dataset that contains only `samples`."""
        return replace(self, samples=tuple(samples))

    def compute_scaled_box_sizes(self, size: int) -> np.ndarray:
        """Return the (N, 2) widths and heights of the boxes that are not marked `ignore`.

        They are in pixels, with each image's longer side scaled to `size`.
        """
        sizes = [
            compute_box_sizes(sample.objects.boxes[~sample.objects.ignore])
            * size
            / max(sample.size)
            for sample in self.samples
        ]
        return np.vstack(sizes)

    def rename_classes(self, matcher: ClassMatcher) -> Self:
        """Return a copy with the rules of `matcher` applied, merging classes of equal name."""
        names, class_map = matcher.rename_all(self.names)
        if names == self.names:
            return self
        samples = [
            replace(sample, objects=sample.objects.remap_classes(names, class_map))
            for sample in self.samples
        ]
        ids = tuple(
            self.class_ids[class_map.tolist().index(new_index)] for new_index in range(len(names))
        )
        return replace(self, samples=tuple(samples), names=names, class_ids=ids)
