"""IoU and the IoU losses of paired boxes. Boxes are x0, y0, x1, y1."""

import math

import torch
from torch import Tensor, nn

from barreleye.nn.validation import (
    Reduction,
    check_choice,
    check_minimum,
    check_shape,
    reduce_losses,
    restore_dtype,
    upcast,
)

_EPSILON = 1e-7


def compute_box_iou(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Return area(intersection) / area(union) of each pair of boxes.

    Shape:
        boxes1, boxes2: (..., 4) as x0, y0, x1, y1; they are broadcast
        result: (...)

    Example:
        >>> compute_box_iou(torch.tensor([0.0, 0, 2, 2]), torch.tensor([0.0, 0, 2, 4]))
        tensor(0.5000)
    """
    _check_broadcast_boxes(boxes1, boxes2)
    (x0, y0, x1, y1), (u0, v0, u1, v1) = (boxes.unbind(-1) for boxes in upcast(boxes1, boxes2))
    width = (torch.minimum(x1, u1) - torch.maximum(x0, u0)).clamp(min=0)
    height = (torch.minimum(y1, v1) - torch.maximum(y0, v0)).clamp(min=0)
    intersection = width * height
    union = (x1 - x0) * (y1 - y0) + (u1 - u0) * (v1 - v0) - intersection
    return restore_dtype(intersection / union.clamp(min=1e-12), boxes1, boxes2)


def _check_broadcast_boxes(boxes1: Tensor, boxes2: Tensor) -> None:
    sizes = zip(boxes1.shape[::-1], boxes2.shape[::-1], strict=False)
    is_broadcastable = all(first == second or 1 in (first, second) for first, second in sizes)
    if not (is_broadcastable and boxes1.shape[-1:] == boxes2.shape[-1:] == (4,)):
        raise ValueError(
            "boxes1 and boxes2 must have broadcastable shapes (..., 4), "
            f"got {tuple(boxes1.shape)} and {tuple(boxes2.shape)}"
        )


def _compute_diou_terms(predicted: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the (N,) DIoU loss, the (N,) IoU and the (N, 2) size of the enclosing box."""
    iou = compute_box_iou(predicted, target)
    enclosing = torch.maximum(predicted[:, 2:], target[:, 2:]) - torch.minimum(
        predicted[:, :2], target[:, :2]
    )
    offsets = (predicted[:, :2] + predicted[:, 2:] - target[:, :2] - target[:, 2:]) / 2
    penalty = offsets.square().sum(dim=1) / enclosing.square().sum(dim=1).clamp(min=_EPSILON)
    return 1 - iou + penalty, iou, enclosing


def compute_ciou_loss(predicted: Tensor, target: Tensor) -> Tensor:
    """Return the (N,) CIoU loss of (N, 4) pairs: YOLOv5's box loss.

    It equals `torchvision.ops.complete_box_iou_loss`, which indexes with a boolean mask and so
    synchronizes with the device.
    """
    loss, iou, _ = _compute_diou_terms(predicted, target)
    predicted_angle, target_angle = (
        torch.atan2(boxes[:, 2] - boxes[:, 0], boxes[:, 3] - boxes[:, 1] + _EPSILON)
        for boxes in (predicted, target)
    )
    aspect_penalty = (2 * (predicted_angle - target_angle) / math.pi) ** 2
    weight = aspect_penalty / (1 - iou + aspect_penalty + _EPSILON)
    return loss + weight.detach() * aspect_penalty


class EIoULoss(nn.Module):
    """Efficient IoU loss.

        L = IoU^focal_gamma * (1 - IoU + d^2 / (Cw^2 + Ch^2) + dw^2 / Cw^2 + dh^2 / Ch^2)

    d is the distance between the centers, dw and dh are the differences in width and height, and
    Cw and Ch are the sides of the smallest enclosing box. No gradient flows through the first
    factor. As used in Wang and Fang, "Vehicle Detection Algorithm Based on Fisheye Camera in
    Parking Environment", which gives it no equation number.

    Args:
        focal_gamma: 0 for EIoU; 0.5 for Focal-EIoU.
        reduction: "mean", "sum" or "none".

    Shape:
        predicted_boxes, target_boxes: (N, 4) as x0, y0, x1, y1
        result: a scalar, or (N,) with reduction "none"

    Example:
        >>> EIoULoss()(torch.tensor([[0.0, 0, 4, 2]]), torch.tensor([[1.0, 0, 3, 4]]))
        tensor(1.1979)
    """

    def __init__(self, focal_gamma: float = 0.0, reduction: Reduction = "mean") -> None:
        super().__init__()
        check_minimum(0, focal_gamma=focal_gamma)
        check_choice("reduction", reduction, ("mean", "sum", "none"))
        self.focal_gamma, self.reduction = focal_gamma, reduction

    def forward(self, predicted_boxes: Tensor, target_boxes: Tensor) -> Tensor:
        check_shape("predicted_boxes", predicted_boxes, "N", 4)
        check_shape("target_boxes", target_boxes, *predicted_boxes.shape)
        predicted, target = upcast(predicted_boxes, target_boxes)
        losses, iou, enclosing = _compute_diou_terms(predicted, target)
        size_errors = (predicted[:, 2:] - predicted[:, :2]) - (target[:, 2:] - target[:, :2])
        losses = losses + (size_errors.square() / enclosing.square().clamp(min=_EPSILON)).sum(dim=1)
        if self.focal_gamma:
            losses = losses * iou.detach() ** self.focal_gamma
        return restore_dtype(reduce_losses(losses, self.reduction), predicted_boxes, target_boxes)
