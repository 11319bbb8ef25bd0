"""The loss with which `overhead` learns from `overhead-large`."""

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from barreleye.models.model import DetectionModel, Outputs
from barreleye.training.batches import Batch
from barreleye.training.hardware import autocast


class DistillationLoss:
    """Matches the teacher's dense predictions, also in the regions that the labels ignore."""

    def __init__(self, teacher: DetectionModel, precision: str) -> None:
        self.teacher, self.precision = teacher, precision

    def __call__(self, model: DetectionModel, batch: Batch, outputs: Outputs) -> dict[str, Tensor]:
        with torch.no_grad(), autocast(self.precision, batch.images.device):
            teacher_maps = self.teacher(batch.images.permute(0, 3, 1, 2)).maps
        student, teacher = (
            model.network.head.flatten_maps([level.float() for level in maps])
            for maps in (outputs.maps, teacher_maps)
        )
        weights = teacher.objectness.sigmoid()
        class_losses = binary_cross_entropy_with_logits(
            student.class_outputs, teacher.class_outputs.sigmoid(), reduction="none"
        )
        errors = (student.regression - teacher.regression).abs()
        shape_losses = errors[..., :4].sum(dim=2) + 2 * errors[..., 4:].mean(dim=2)
        objectness = binary_cross_entropy_with_logits(student.objectness, weights, reduction="sum")
        sums = {
            "teacher_objectness": 2 * objectness,
            "teacher_class": (class_losses.sum(dim=2) * weights).sum(),
            "teacher_shape": (shape_losses * weights).sum(),
        }
        return {name: total / weights.sum().clamp(min=len(weights)) for name, total in sums.items()}
