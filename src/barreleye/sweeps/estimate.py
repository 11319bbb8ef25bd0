"""The plan of a dry run: the cells that remain, and their estimated duration."""

import time
from collections.abc import Sequence
from functools import cache
from math import prod

import torch

from barreleye.geometry.letterbox import Size, compute_padded_size
from barreleye.models.model import DetectionModel
from barreleye.structures import Architecture, Dataset, ModelSpec
from barreleye.sweeps.grid import Cell
from barreleye.training import hardware
from barreleye.training.initial_model import DEFAULT_MODEL
from barreleye.training.prompts import compute_input_size

_ASSUMED_IMAGE_COUNT, _ASSUMED_SIZE = 1000, (640, 483)  # without data
_CPU_TIMING_SIZE = (320, 256)  # time is proportional to the area, so a small image suffices
_LONG_PASS_SECONDS = 2.0  # initialization is a small part of a longer pass, so it is not repeated


def format_plan(
    cells: Sequence[Cell],
    datasets: Sequence[Dataset | None],
    completed: Sequence[bool],
    device: torch.device,
) -> str:
    lines, hours = [], {}
    for cell, dataset, is_completed in zip(cells, datasets, completed, strict=True):
        recipe, key = cell.recipe, cell.recipe.to_yaml()
        if is_completed or key in hours:
            lines.append(f"{cell.name}: {'done' if is_completed else 'the same run as above'}")
            continue
        count = len(dataset) if dataset else _ASSUMED_IMAGE_COUNT
        size = compute_input_size(dataset, recipe) if dataset else _ASSUMED_SIZE
        hours[key] = (recipe.minutes or 0) / 60
        if recipe.epochs:
            precision = hardware.resolve_hardware_settings(recipe, device).precision
            seconds = _time_image(recipe.model or DEFAULT_MODEL, size, device, precision)
            hours[key] = recipe.epochs * count * seconds / 3600
        lines.append(f"{cell.name}: {hours[key]:.2f} h")
    total = f"{len(cells)} cells, {len(hours)} runs to do: about {sum(hours.values()):,.1f} hours"
    scale = "" if datasets[0] else f" for each {_ASSUMED_IMAGE_COUNT:,} training images"
    return "\n".join(
        [*lines, f"{total} on this {'CPU' if device.type == 'cpu' else 'GPU'}{scale}.\n"]
    )


def _time_image(model_name: str, size: Size, device: torch.device, precision: str) -> float:
    """Return the seconds for one image's forward and backward pass through all weights."""
    canvas = compute_padded_size(size)
    batch_size, timing_size = (2, _CPU_TIMING_SIZE) if device.type == "cpu" else (8, canvas)
    seconds = _time_batch(model_name, batch_size, timing_size, device, precision)
    return seconds / batch_size * prod(canvas) / prod(timing_size)


@cache
def _time_batch(
    model_name: str, batch_size: int, size: Size, device: torch.device, precision: str
) -> float:
    hardware.limit_threads()
    model = DetectionModel(ModelSpec(architecture=Architecture(name=model_name), classes=("a",)))
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    images = torch.zeros(batch_size, size[1], size[0], 3, dtype=torch.uint8, device=device)
    durations = []
    for _ in range(3):
        start_time = time.perf_counter()
        with hardware.autocast(precision, device):
            maps = model(images.permute(0, 3, 1, 2)).maps
        loss = torch.stack([level.float().mean() for level in maps]).sum()
        loss.backward()
        loss.item()  # waits for a GPU
        durations.append(time.perf_counter() - start_time)
        if device.type == "cpu" and durations[-1] > _LONG_PASS_SECONDS:
            break
    return min(durations)
