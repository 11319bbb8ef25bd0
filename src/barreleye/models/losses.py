"""Loss code that the model families share, and the registry of users' loss terms."""

from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches
from typing import TYPE_CHECKING

import torch
from torch import Tensor, distributed
from torch.nn.functional import binary_cross_entropy

from barreleye.detectors.decoding import STRIDES
from barreleye.errors import BarreleyeError
from barreleye.models.grid import flatten_maps, make_cell_grid, mask_cells_in_boxes
from barreleye.models.network import Outputs
from barreleye.models.targets import Targets

if TYPE_CHECKING:
    from barreleye.models.model import DetectionModel

type LossFunction = Callable[[DetectionModel, Outputs, Targets], Tensor]

LOSS_TERMS: dict[str, LossFunction] = {}
_BUILT_IN_TERMS = ("objectness", "class", "box", "rays", "ray_branch")


def register_loss(name: str, function: LossFunction) -> None:
    if name in _BUILT_IN_TERMS:
        raise BarreleyeError(f"Cannot register loss term {name!r}: a built-in term has that name")
    LOSS_TERMS[name] = function


def require_loss_terms(names: Iterable[str]) -> None:
    for name in names:
        if name not in LOSS_TERMS:
            nearest = get_close_matches(name, LOSS_TERMS, n=1, cutoff=0)
            hint = f"did you mean {nearest[0]}?" if nearest else "add it with register_loss"
            raise BarreleyeError(f"loss.terms {name} is not a registered loss term; {hint}")


def get_world_size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def count_positives(is_positive: Tensor) -> Tensor:
    """Return the loss's normalizer: the number of positives, averaged over the processes."""
    count = is_positive.sum()
    if get_world_size() > 1:
        distributed.all_reduce(count)
    return count.clamp(min=1) / get_world_size()


def sum_where(mask: Tensor, values: Tensor) -> Tensor:
    """Return `values[mask].sum()`, without the device synchronization of boolean indexing."""
    return torch.where(mask, values, 0).sum()


def encode_one_hot(classes: Tensor, class_count: int) -> Tensor:
    """Return a (..., class_count) bool mask. Torch's `one_hot` reads its input on the host."""
    return classes[..., None] == torch.arange(class_count, device=classes.device)


def compute_ignored_region_loss(
    scores: Tensor, teacher_scores: Tensor, maps: Sequence[Tensor], targets: Targets
) -> Tensor:
    """Return the BCE of (B, anchors, classes) `scores` to `teacher_scores`, for each object.

    Only the cells of `maps` that are in an ignore region and outside every object count.
    """
    _, cells, strides = flatten_maps(maps)
    is_ignored, is_object = (
        mask_cells_in_boxes(
            (cells + 0.5) * strides, targets.boxes, targets.batch_indices, row_mask, len(scores)
        )
        for row_mask in (targets.is_ignored & targets.is_valid, targets.is_object)
    )
    losses = binary_cross_entropy(scores.clamp(1e-6, 1 - 1e-6), teacher_scores, reduction="none")
    cell_losses = losses.view(*is_ignored.shape, -1).sum(dim=2)
    return sum_where(is_ignored & ~is_object, cell_losses) / targets.is_object.sum().clamp(
        min=len(scores)
    )


def compute_lwf_loss(
    maps: Sequence[Tensor], teacher_maps: Sequence[Tensor], targets: Targets
) -> Tensor:
    """Learning without forgetting: the MSE to the teacher's maps outside the labeled boxes.

    Only the batch's first image is used, so `teacher_maps` may have a batch size of 1.
    """
    errors, in_first_image = [], targets.is_valid & (targets.batch_indices == 0)
    for stride, student, teacher in zip(STRIDES, maps, teacher_maps, strict=True):
        boxes = torch.cat([targets.boxes[:, :2] - stride, targets.boxes[:, 2:] + stride], dim=1)
        points = (make_cell_grid(student) + 0.5) * stride
        is_labeled = mask_cells_in_boxes(
            points, boxes, 0 * targets.batch_indices, in_first_image, 1
        )
        squared_error = (student[:1].float() - teacher[:1]).square().mean(dim=1).flatten(1)
        errors.append((squared_error * ~is_labeled).mean())
    return torch.stack(errors).mean()
