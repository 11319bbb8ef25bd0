"""Defaults that depend on the model family, the initial weights, the data or the device."""

import math
from typing import Any

import numpy as np
import torch

from barreleye.errors import BarreleyeError
from barreleye.geometry.letterbox import STRIDE, Size
from barreleye.models.losses import get_world_size, require_loss_terms
from barreleye.models.model import DetectionModel
from barreleye.models.registry import FAMILY_KEYS, get_family
from barreleye.progress import log
from barreleye.structures import Dataset, ModelSpec
from barreleye.training.hardware import autocast
from barreleye.training.initial_model import DEFAULT_MODEL, OPTIONAL_LAYERS
from barreleye.training.recipe import DEFAULT_SETTINGS, Recipe, TrainingView
from barreleye.training.settings import Settings, find_nearest_key

# Upright views resemble the photos that the weights were trained on, and must stay upright.
_UPRIGHT_DEFAULTS = {
    "freeze_batch_norm": True,
    "anchors": "keep",
    "augment.rotate": 5,
    "augment.scale": 1.3,
}
# A few crops around objects are too small a sample for batch norm statistics. The enlarged
# objects suit the pretrained anchors.
_CROP_DEFAULTS = {"freeze_batch_norm": True, "anchors": "keep", "augment.crop": 384}
_MIN_OBJECT_SIDE, _MAX_UPSCALE = 32, 1.5  # pixels; inference time grows with the square
_GPU_BATCH_SIZES = (16, 8, 4)  # for each process
_MIN_BATCHES_PER_EPOCH = 32  # a small dataset needs its optimizer steps more than throughput
_MEMORY_HEADROOM = 3  # peak memory of a step, relative to its saved activations


def get_unused_keys(model_name: str) -> frozenset[str]:
    return FAMILY_KEYS - get_family(model_name).supported_keys


def require_valid_keys(recipe: Recipe) -> None:
    """Reject an unknown loss term, and a key that the model's family does not use.

    Such a key is accepted with a default value, since a format 1 recipe.yaml lists every key.
    """
    require_loss_terms(recipe.loss.terms)
    name = recipe.model or DEFAULT_MODEL
    unused_keys = get_unused_keys(name)
    defaults = (DEFAULT_SETTINGS, _CROP_DEFAULTS, get_family(name).default_config)
    for key, value in recipe.get_settings(explicit_only=True).items():
        if key in unused_keys and not any((key, value) in layer.items() for layer in defaults):
            nearest = find_nearest_key(key, [k for k in DEFAULT_SETTINGS if k not in unused_keys])
            raise BarreleyeError(f"{name} does not use the key {key}; did you mean {nearest}?")


def apply_model_defaults(recipe: Recipe, source: ModelSpec | None) -> Recipe:
    """Set `model`, and the keys that the initial weights and the model's family imply."""
    name = recipe.model or (source.architecture.name if source else DEFAULT_MODEL)
    recipe = recipe.with_overrides({"model": name})
    require_valid_keys(recipe)
    family = get_family(name)
    if source:
        recipe = recipe.with_defaults(_get_inherited_settings(recipe, source))
    recipe = recipe.with_defaults(family.default_config)
    recipe = recipe.with_defaults({"ray_branch": recipe.head == "residual"})
    # An unused key may still have its common default, such as `head: residual` for YOLOv5.
    implied = DEFAULT_SETTINGS | dict(family.default_config)
    recipe = recipe.with_overrides({key: implied[key] for key in get_unused_keys(name)})
    if recipe.tuning == "prompt" and not recipe.has_prompt:
        raise BarreleyeError("--tuning prompt trains only the prompt; add --prompt frame:30")
    return disable_mixing_for_prompt(recipe)


def disable_mixing_for_prompt(recipe: Recipe) -> Recipe:
    if not (recipe.has_prompt and (recipe.augment.mosaic or recipe.augment.mixup)):
        return recipe
    log.info("Mosaic and mixup are off, since a prompt is tied to the camera's whole image.")
    return recipe.with_overrides({"augment.mosaic": 0, "augment.mixup": 0})


def _get_inherited_settings(recipe: Recipe, source: ModelSpec) -> Settings:
    architecture = source.architecture
    settings: Settings = {key: True for key in OPTIONAL_LAYERS if getattr(architecture, key)}
    if source.trained_on or architecture.head != "box":  # a stock detector's box head gains rays
        settings |= architecture.model_dump(include={"head", "rays", "crossing"})
    if source.trained_on and ("head" not in recipe.model_fields_set or architecture.ray_branch):
        settings["ray_branch"] = architecture.ray_branch and recipe.head == "residual"
    if (prompt := source.prompt) and "prompt" not in recipe.model_fields_set:
        if recipe.view == "upright" or recipe.augment.crop:
            log.warning("The prompt of --init is dropped: it applies to whole raw images only.")
            return settings
        settings["prompt"] = f"{prompt.design}:{prompt.padding}"
    if prompt and settings.get("prompt", recipe.prompt) != "none":
        settings["image_size"] = source.size
    return settings


def apply_view_defaults(
    recipe: Recipe, view: TrainingView, dataset: Dataset, source: ModelSpec | None = None
) -> Recipe:
    """Return the recipe in `view`. Small objects enlarge the raw view, which then uses crops."""
    recipe = recipe.with_overrides({"view": view})
    if view == "upright":
        return recipe.with_defaults(_UPRIGHT_DEFAULTS)
    if "image_size" in recipe.model_fields_set or recipe.has_prompt:
        return recipe
    is_raw_run = source and source.trained_on and source.view == "raw"
    size = source.size if source and is_raw_run else compute_image_size(dataset)
    if size <= recipe.image_size:
        return recipe
    crop_defaults = _CROP_DEFAULTS if recipe.has_augmentation else {}
    return recipe.with_defaults({"image_size": size, **crop_defaults})


def compute_image_size(dataset: Dataset) -> int:
    """Return the default size, or a larger one at which 3/4 of the objects are 32 pixels a side.

    Small objects need more pixels: a stride-4 level doubles the CPU time and gains no accuracy.
    """
    default = DEFAULT_SETTINGS["image_size"]
    small_side = np.quantile(np.sqrt(dataset.compute_scaled_box_sizes(default).prod(axis=1)), 0.25)
    image_side = max(max(sample.size) for sample in dataset.samples)
    size = min(
        default * _MIN_OBJECT_SIDE / max(small_side, 1), _MAX_UPSCALE * min(default, image_side)
    )
    return int(max(default, STRIDE * round(size / STRIDE)))


def apply_batch_defaults(
    recipe: Recipe, model: DetectionModel, canvas: Size, examples_per_epoch: int
) -> Recipe:
    """Choose `batch_size` for the device, and scale the learning rate by its square root."""
    if "batch_size" in recipe.model_fields_set:
        return recipe
    world_size, device = get_world_size(), next(model.parameters()).device
    per_process = -(-recipe.batch_size // world_size)
    if device.type == "cuda":
        limit: Any = examples_per_epoch / _MIN_BATCHES_PER_EPOCH / world_size
        limit = min(limit, _estimate_max_batch_size(model, canvas, recipe.precision, device))
        per_process = next((size for size in _GPU_BATCH_SIZES if size <= limit), per_process)
    batch_size = per_process * world_size
    learning_rate = recipe.optimizer.learning_rate * math.sqrt(batch_size / recipe.batch_size)
    return recipe.with_defaults(
        {"batch_size": batch_size, "optimizer.learning_rate": learning_rate}
    )


def _estimate_max_batch_size(
    model: DetectionModel, canvas: Size, precision: str, device: torch.device
) -> float:
    """Measure one image's activations. Total memory gives the same result in every process."""
    image = torch.zeros(1, 3, canvas[1], canvas[0], dtype=torch.uint8, device=device)
    allocated_before = torch.cuda.memory_allocated(device)
    with autocast(precision, device):
        outputs = model.eval()(image)
    activation_bytes = torch.cuda.memory_allocated(device) - allocated_before
    del outputs
    total_bytes = torch.cuda.get_device_properties(device).total_memory
    return total_bytes / (_MEMORY_HEADROOM * activation_bytes)


def log_derived_settings(requested: Recipe, resolved: Recipe) -> None:
    before, unused_keys = requested.get_settings(), get_unused_keys(resolved.model or DEFAULT_MODEL)
    derived = [
        f"{key}={value:.3g}" if isinstance(value, float) else f"{key}={value}"
        for key, value in resolved.get_settings().items()
        if value not in (before.get(key), None) and key not in unused_keys
    ]
    if derived:
        log.info("Resolved defaults: %s.", ", ".join(derived))
