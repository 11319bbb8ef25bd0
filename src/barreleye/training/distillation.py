"""Warm start of a slim neck: the neck and head train on a frozen backbone, with a teacher."""

import math
import time
from collections import deque
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from barreleye.models.distillation import compute_distillation_loss, initialize_slim_neck
from barreleye.models.model import DetectionModel
from barreleye.models.network import DetectionNetwork, Outputs
from barreleye.models.targets import Targets
from barreleye.nn.blocks import CSPBlock
from barreleye.progress import create_progress_bar, log
from barreleye.training import distributed
from barreleye.training.batches import Batch, DatasetBatches
from barreleye.training.hardware import autocast
from barreleye.training.recipe import Recipe
from barreleye.training.tuning import find_batch_norms, recalibrate_batch_norms

_LEAST_SQUARES_IMAGES = 32
_BATCH_NORM_IMAGES = 8
_NECK_LEARNING_RATE, _HEAD_LEARNING_RATE = 2e-3, 4e-4
_DETECTION_LOSS_WEIGHT = 4.0
_FADE_FRACTION = 0.5  # of the warm start, over which the teacher's blocks are faded out
_STEPS_PER_TRAINING_STEP = 2  # a step of the neck alone takes about half as long
_STEPS_PER_BATCH = 4  # the backbone's pass costs more than the neck's
_REPLAY_BUFFER_BYTES = 2**29


class _ReplayEntry(NamedTuple):
    backbone_features: list[Tensor]
    teacher_outputs: Outputs
    targets: Targets


def _run_with_stage_outputs(
    network: DetectionNetwork, features: list[Tensor], teacher_neck: nn.Module, blend: float = 0.0
) -> Outputs:
    """Run the neck and head. `Outputs.features` has all four stages of the neck, not three.

    Each block of the neck passes on its output mixed with the fraction `blend` of the teacher's.
    """
    stage_outputs: list[Tensor] = []

    def blend_output(teacher: nn.Module, block: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        if isinstance(block, CSPBlock):
            stage_outputs.append(output)
        return torch.lerp(output, teacher(*inputs), blend) if blend else output

    with ExitStack() as hooks:
        for block, teacher in zip(network.neck.children(), teacher_neck.children(), strict=True):
            hooks.enter_context(block.register_forward_hook(partial(blend_output, teacher)))
        maps = network.forward_features(features).maps
    return Outputs([level.float() for level in maps], stage_outputs)


def distill_neck(
    model: DetectionModel,
    teacher: DetectionModel,
    batches: DatasetBatches,
    recipe: Recipe,
    device: torch.device,
) -> None:
    """Initialize the neck by least squares, and train it for `distillation_fraction`."""
    fraction, start_time = recipe.distillation_fraction, time.monotonic()
    batch_count = math.inf if recipe.epochs is None else recipe.epochs * len(batches)
    max_steps = _STEPS_PER_TRAINING_STEP * fraction * batch_count
    max_seconds = 60 * fraction * (recipe.minutes or math.inf)
    precision = "float32" if recipe.precision == "float16" else recipe.precision  # no loss scaling

    neck, head, teacher_neck = model.network.neck, model.network.head, teacher.network.neck
    teacher.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    images = batches.get_first_images(_LEAST_SQUARES_IMAGES).to(device)
    initialize_slim_neck(model, teacher, images)
    norms = find_batch_norms(model, model.get_tensor_names(neck))
    recalibrate_batch_norms(model, images[:_BATCH_NORM_IMAGES], norms)
    if not max_steps:  # a run of 0 epochs must not learn from the labels
        return

    def get_progress(step: int) -> float:
        # The loss has a collective operation, so all processes must take the same number of steps.
        progress = max(step / max_steps, (time.monotonic() - start_time) / max_seconds)
        return distributed.reduce_max([progress], device)[0]

    @torch.no_grad()
    def build_entry(batch: Batch) -> _ReplayEntry:
        batch = send_to_device(batch, device)
        with autocast(precision, device):
            features = teacher.network.extract_features(batch.images.permute(0, 3, 1, 2).float())
            outputs = _run_with_stage_outputs(teacher.network, features, teacher_neck)
        return _ReplayEntry(features, outputs, batch.targets)

    learning_rates = {neck: _NECK_LEARNING_RATE, head: _HEAD_LEARNING_RATE}
    groups = [{"params": part.train().requires_grad_().parameters()} for part in learning_rates]
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)
    replay_buffer: deque[_ReplayEntry] = deque()
    rng, step = np.random.default_rng(0), 0
    layout = "{desc} {percentage:3.0f}%|{bar}|"
    with create_progress_bar("Distilling the neck", 1.0, bar_format=layout) as bar:
        while (progress := get_progress(step)) < 1:
            if step % _STEPS_PER_BATCH == 0:
                replay_buffer.append(entry := build_entry(batches[step // _STEPS_PER_BATCH]))
                tensors = chain(entry.backbone_features, *entry.teacher_outputs)
                if (len(replay_buffer) - 1) * sum(x.nbytes for x in tensors) > _REPLAY_BUFFER_BYTES:
                    replay_buffer.popleft()
            step += 1
            features, teacher_outputs, targets = replay_buffer[rng.integers(len(replay_buffer))]
            blend = max(0.0, 1 - progress / _FADE_FRACTION)
            with autocast(precision, device):
                outputs = _run_with_stage_outputs(model.network, features, teacher_neck, blend)
            losses = head.compute_losses(outputs, targets, recipe.loss).values()
            # YOLOv5's detection loss is proportional to the total batch size.
            detection_loss = _DETECTION_LOSS_WEIGHT * sum(losses) / recipe.batch_size
            (compute_distillation_loss(outputs, teacher_outputs) + detection_loss).backward()
            for group, peak in zip(optimizer.param_groups, learning_rates.values(), strict=True):
                group["lr"] = peak * (1 + math.cos(math.pi * progress)) / 2
            optimizer.step()
            optimizer.zero_grad()
            bar.update(progress - bar.n)
    log.info("Distilled the pretrained neck into the slim neck for %d steps.", step)
