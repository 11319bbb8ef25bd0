"""A frozen backbone's feature maps, computed once for each image and cached on disk."""

import shutil
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from barreleye.files import replace_atomically
from barreleye.models.model import DetectionModel
from barreleye.training.recipe import Recipe
from barreleye.training.tuning import is_backbone_frozen

_FLOAT16_MAX = torch.finfo(torch.float16).max


def can_cache_features(recipe: Recipe) -> bool:
    """Return whether the backbone gets the same pixels and weights in every epoch."""
    has_fixed_pixels = not (recipe.has_prompt or recipe.has_augmentation) and recipe.view == "raw"
    return has_fixed_pixels and is_backbone_frozen(recipe.tuning)


class FeatureCache:
    """Uses at most half of the free disk space; further images are recomputed each time."""

    def __init__(self, model: DetectionModel, directory: Path) -> None:
        self._model, self._directory = model, directory

    @cached_property
    def _min_free_bytes(self) -> int:
        self._directory.mkdir(parents=True, exist_ok=True)
        return shutil.disk_usage(self._directory).free // 2

    def __call__(self, fingerprints: Sequence[str], images: Tensor) -> list[Tensor]:
        """Return the backbone's maps for the (B, 3, H, W) `images`."""
        per_image = map(self._get_maps, fingerprints, images, strict=True)
        levels = (torch.from_numpy(np.stack(level)) for level in zip(*per_image, strict=True))
        dtype = torch.bfloat16 if torch.is_autocast_enabled("cpu") else torch.float32
        return [level.to(dtype).permute(0, 3, 1, 2) for level in levels]

    def _get_maps(self, fingerprint: str, image: Tensor) -> list[np.ndarray]:
        paths = [self._directory / f"{fingerprint}-{level}.npy" for level in range(3)]
        if all(path.exists() for path in paths):
            return [np.load(path, mmap_mode="r") for path in paths]
        with torch.no_grad():
            maps = self._model.network.extract_features(image[None].float())
        # Rounded as they are when cached, so that resuming is exact.
        rounded = [
            level[0].permute(1, 2, 0).half().clamp(-_FLOAT16_MAX, _FLOAT16_MAX).numpy()
            for level in maps
        ]
        if self._min_free_bytes < shutil.disk_usage(self._directory).free:
            for path, level in zip(paths, rounded, strict=True):
                with replace_atomically(path) as partial_path, partial_path.open("wb") as file:
                    np.save(file, level)
        return rounded
