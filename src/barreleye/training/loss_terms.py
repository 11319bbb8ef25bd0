"""The terms that a Trainer sums: the detection loss, regularizers and distillation."""

import copy
from collections.abc import Callable, Mapping, Set
from typing import Any

import torch
from torch import Tensor, nn

from barreleye.models.distillation import compute_distillation_loss
from barreleye.models.losses import compute_ignored_region_loss, compute_lwf_loss
from barreleye.models.model import DetectionModel, Outputs
from barreleye.nn import L2SPRegularizer
from barreleye.training.batches import Batch
from barreleye.training.hardware import autocast
from barreleye.training.recipe import Recipe

# Returns a weighted scalar, or several by name. A term that is an nn.Module is checkpointed.
LossTerm = Callable[[DetectionModel, Batch, Outputs], Tensor | Mapping[str, Tensor]]
_IGNORED_WEIGHT = 2.0


def build_loss_terms(
    model: DetectionModel, recipe: Recipe, pretrained: Set[str]
) -> dict[str, LossTerm]:
    """Return the terms that `recipe` enables. The regularizers refer to the current weights."""
    terms: dict[str, LossTerm] = {
        "detection": lambda model, batch, outputs: model.compute_losses(
            outputs, batch.targets, recipe.loss
        )
    }
    if recipe.tuning == "l2sp":
        terms["l2sp"] = L2SPLoss(model, pretrained, *recipe.l2sp)
    if recipe.lwf_weight:
        terms["lwf"] = LwFLoss(copy.deepcopy(model), recipe.lwf_weight, recipe.precision)
    if recipe.ignored == "keep":
        terms["ignored"] = IgnoredRegionLoss(
            copy.deepcopy(model), _IGNORED_WEIGHT, recipe.precision
        )
    return terms


class L2SPLoss(nn.Module):
    """`L2SPRegularizer` on the network, with its reference weights as the state dict."""

    def __init__(
        self, model: DetectionModel, pretrained: Set[str], alpha: float, beta: float
    ) -> None:
        super().__init__()
        names = {name.removeprefix("network.") for name in pretrained}
        names &= dict(model.network.named_parameters()).keys()
        regularizer = L2SPRegularizer(model.network, alpha, beta, names)
        self._compute, self._reference_weights = regularizer.__call__, regularizer.reference_weights

    def forward(self, model: DetectionModel, batch: Batch, outputs: Outputs) -> Tensor:
        return self._compute()

    def state_dict(self) -> dict[str, Tensor]:  # type: ignore[override]
        return dict(self._reference_weights)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:  # type: ignore[override]
        for name, weight in self._reference_weights.items():
            weight.copy_(state_dict[name])


class _TeacherLoss(nn.Module):
    def __init__(self, teacher: DetectionModel, weight: float, precision: str) -> None:
        super().__init__()
        self.teacher = teacher.eval().requires_grad_(False)
        self._weight, self._precision = weight, precision

    def _run_teacher(self, images: Tensor) -> Outputs:
        with torch.no_grad(), autocast(self._precision, images.device):
            return self.teacher(images.permute(0, 3, 1, 2))


class LwFLoss(_TeacherLoss):
    """Learning without forgetting: L2 to the teacher's outputs outside the labels.

    Only the first image of each batch is used, which keeps the teacher's pass cheap.
    """

    def forward(self, model: DetectionModel, batch: Batch, outputs: Outputs) -> Tensor:
        teacher_maps = self._run_teacher(batch.images[:1]).maps
        return self._weight * compute_lwf_loss(outputs.maps, teacher_maps, batch.targets)


class IgnoredRegionLoss(_TeacherLoss):
    """Keeps the teacher's scores in the ignore regions. Without a loss there, they would rise."""

    def forward(self, model: DetectionModel, batch: Batch, outputs: Outputs) -> Tensor:
        scores, teacher_scores = (
            model.network.head.decode([level.float() for level in result.maps])["scores"]
            for result in (outputs, self._run_teacher(batch.images))
        )
        loss = compute_ignored_region_loss(
            scores, teacher_scores.detach(), outputs.maps, batch.targets
        )
        return self._weight * loss


class NeckDistillationLoss(_TeacherLoss):
    """Matches the neck's and the head's maps to the teacher's. The weight applies to each image."""

    def forward(self, model: DetectionModel, batch: Batch, outputs: Outputs) -> Tensor:
        loss = compute_distillation_loss(outputs, self._run_teacher(batch.images))
        return self._weight * len(batch.images) * loss
