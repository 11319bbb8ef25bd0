"""The files of a run, and the lock that gives them one writer. Does not import torch."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from barreleye import limits
from barreleye.errors import BarreleyeError
from barreleye.files import LOCK_FILE_NAME, lock_directory, read_json, write_file
from barreleye.structures import Dataset
from barreleye.structures.format1 import STORED_RUN_SETTINGS
from barreleye.training.recipe import Recipe, build_recipe, read_settings

_PARTIAL_FILES = ".*.partial"  # left by a process that is killed during an atomic write


def is_directory_empty(directory: Path) -> bool:
    """The lock file and partially written files do not count."""
    return all(
        path.name == LOCK_FILE_NAME or path.match(_PARTIAL_FILES) for path in directory.glob("*")
    )


@dataclass(frozen=True)
class RunDirectory:
    path: Path

    @property
    def onnx(self) -> Path:
        return self.path / "model.onnx"

    @property
    def recipe(self) -> Path:
        return self.path / "recipe.yaml"

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint.safetensors"

    @property
    def best_weights(self) -> Path:
        return self.path / "best.safetensors"

    @property
    def last_weights(self) -> Path:
        return self.path / "last.safetensors"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def cameras(self) -> Path:
        """Each image's lens and pose, for a run in the upright view."""
        return self.path / "cameras.json"

    @property
    def features(self) -> Path:
        """The cached feature maps of a frozen backbone, until the run finishes."""
        return self.path / "features"

    @property
    def labels(self) -> Path:
        """The dataset that `adapt` generated."""
        return self.path / "labels"

    def write_split(self, split: str, dataset: Dataset) -> None:
        lines = (f"{sample.fingerprint}\t{sample.path.absolute()}\n" for sample in dataset.samples)
        write_file(self.path / f"{split}.txt", "".join(lines).encode(errors="surrogateescape"))

    def read_split(self, split: str) -> list[str]:
        """Return the fingerprints of the images in "train", "val" or "test"."""
        if not (path := self.path / f"{split}.txt").exists():
            return []
        lines = path.read_text("utf-8", "surrogateescape").splitlines()
        return [line.partition("\t")[0] for line in lines]

    def read_split_assignment(self) -> dict[str, str]:
        splits = ("test", "val", "train")
        return {fingerprint: split for split in splits for fingerprint in self.read_split(split)}

    def read_recipe(self, *layers: Mapping[str, Any]) -> Recipe:
        """Return the stored recipe, of either format, with `layers` applied over it."""
        settings = read_settings(self.recipe)
        if "format" not in settings:
            settings.pop("unlabelled", None)  # used only before the first checkpoint
            layers = (*layers, STORED_RUN_SETTINGS)
        return build_recipe(settings, *layers, origin=self.recipe)

    def read_summary(self) -> dict[str, Any]:
        """Return summary.json, or an empty dict before the first save."""
        return read_json(self.summary, limits.LABEL_FILE_BYTES) if self.summary.exists() else {}

    def get_exported_weights(self) -> Path:
        """Return the path of the weights that model.onnx was exported from."""
        if not self.recipe.exists():
            raise BarreleyeError(f"{self.path}: not a run directory (it has no recipe.yaml)")
        exports_best = self.read_recipe().export_checkpoint == "best"
        has_best = exports_best and self.best_weights.exists()
        return self.best_weights if has_best else self.last_weights

    @contextmanager
    def lock(self, resume: bool = False) -> Iterator[None]:
        """Lock the directory, which must be new or empty, or with `resume` contain a run.

        Under `accelerate launch`, rank 0 holds the lock for all processes.
        """
        if resume and not self.recipe.exists():
            raise BarreleyeError(f"{self.path} contains no run to resume; remove --resume")
        if os.environ.get("RANK", "0") != "0":
            yield
            return
        with lock_directory(self.path):
            if not resume and self.recipe.exists():
                raise BarreleyeError(f"{self.path} contains a run; add --resume, or change -o")
            if not resume and not is_directory_empty(self.path):
                raise BarreleyeError(f"{self.path} is not empty; choose a new directory for -o")
            for partial_path in self.path.glob(_PARTIAL_FILES):
                partial_path.unlink()
            yield
