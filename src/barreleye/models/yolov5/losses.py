"""The element-wise losses of YOLOv5 and of the parking paper."""

import math
from collections.abc import Callable

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from barreleye.nn import EIoULoss
from barreleye.nn.box_iou import compute_ciou_loss

# By the recipe's `loss.iou`. Each maps two (N, 4) tensors to (N,) losses.
BOX_LOSSES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "ciou": compute_ciou_loss,
    "eiou": EIoULoss(reduction="none"),
    "focal-eiou": EIoULoss(focal_gamma=0.5, reduction="none"),
}

_FOCAL_ALPHA, _FOCAL_GAMMA = 0.25, 1.5
# Focal loss shrinks the scores' gradients by about this factor; a new neck would learn only boxes.
_FOCAL_GAIN = 12.0


def compute_score_loss(logits: Tensor, targets: Tensor, focal: bool) -> Tensor:
    """Return the element-wise BCE or focal loss of logits that are log odds.

    Focal loss has its minimum at flatter and lower logits than the true log odds. The logits are
    mapped to that scale, so that a pretrained head stays calibrated and one threshold suits all.
    """
    if not focal:
        return binary_cross_entropy_with_logits(logits, targets, reduction="none")
    from torchvision.ops import sigmoid_focal_loss  # importing torchvision takes over a second

    logits = (logits + math.log(_FOCAL_ALPHA / (1 - _FOCAL_ALPHA))) / (1 + _FOCAL_GAMMA)
    return _FOCAL_GAIN * sigmoid_focal_loss(logits, targets, _FOCAL_ALPHA, _FOCAL_GAMMA)
