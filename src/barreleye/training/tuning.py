"""Tuning strategies: which tensors train in which phase, and which batch norms are frozen."""

from collections.abc import Collection, Set
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from barreleye.models.model import DetectionModel, get_bias_parameters
from barreleye.training.recipe import Tuning


class Phase(NamedTuple):
    """Lasts until the run's progress reaches `end`. A prompt trains in every phase."""

    end: float
    backbone: Literal["all", "biases", "none"]
    neck_and_head: bool = True


STRATEGIES: dict[Tuning, list[Phase]] = {
    "scratch": [Phase(1, "all")],
    "ft": [Phase(1, "all")],
    "l2sp": [Phase(1, "all")],
    "pt": [Phase(1, "none")],
    "bias": [Phase(1, "biases")],
    "pt-ft": [Phase(0.5, "none"), Phase(1, "all")],
    "prompt": [Phase(1, "none", neck_and_head=False)],
    "zero-shot": [Phase(1, "none", neck_and_head=False)],
}


def get_phase(tuning: Tuning, progress: float) -> Phase:
    phases = STRATEGIES[tuning]
    return next((phase for phase in phases if progress < phase.end), phases[-1])


def is_backbone_frozen(tuning: Tuning) -> bool:
    return all(phase.backbone == "none" for phase in STRATEGIES[tuning])


def apply_phase(
    model: DetectionModel, phase: Phase, frozen_norms: Collection[nn.Module], frozen_stages: int = 0
) -> None:
    """Set `requires_grad` and the training mode. A frozen part keeps its batch norm statistics."""
    network = model.network
    model.train()
    for part in (network.neck, network.head):
        part.requires_grad_(phase.neck_and_head).train(phase.neck_and_head)
    network.backbone.requires_grad_(phase.backbone == "all").train(phase.backbone == "all")
    if phase.backbone == "biases":
        for bias in get_bias_parameters(network.backbone):
            bias.requires_grad_(True)
    for stage in network.get_early_stages(frozen_stages) if frozen_stages else ():
        stage.requires_grad_(False).eval()
    for norm in frozen_norms:
        norm.eval()


def find_batch_norms(model: nn.Module, tensor_names: Set[str]) -> list[nn.Module]:
    """Return the batch norms whose running statistics are among `tensor_names`."""
    return [
        module
        for name, module in model.named_modules()
        if isinstance(module, nn.BatchNorm2d | nn.SyncBatchNorm)
        and f"{name}.running_var" in tensor_names
    ]


def find_trainable_batch_norms(
    model: DetectionModel, tuning: Tuning, tensor_names: Set[str]
) -> list[nn.Module]:
    """Return the batch norms among `tensor_names` whose statistics some phase updates."""
    network, phases, parts = model.network, STRATEGIES[tuning], []
    if any(phase.backbone == "all" for phase in phases):
        parts.append(network.backbone)
    if any(phase.neck_and_head for phase in phases):
        parts += [network.neck, network.head]
    return find_batch_norms(model, tensor_names & model.get_tensor_names(*parts))


@torch.no_grad()
def recalibrate_batch_norms(
    model: DetectionModel, images: Tensor, norms: Collection[nn.Module]
) -> None:
    """Set the statistics of `norms` to those of the (B, 3, H, W) `images`, preserving the outputs.

    Without this, weights with folded batch norms break at the first step in training mode.
    """

    def recalibrate(norm: Any, inputs: tuple[Tensor]) -> None:
        variance, mean = torch.var_mean(inputs[0], dim=(0, 2, 3), correction=0)
        gain = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
        norm.bias += gain * (mean - norm.running_mean)
        norm.weight.copy_(gain * torch.sqrt(variance + norm.eps))
        norm.running_mean.copy_(mean)
        norm.running_var.copy_(variance)

    model.eval()
    hooks = [norm.train().register_forward_pre_hook(recalibrate) for norm in norms]
    model(images)
    for hook in hooks:
        hook.remove()
