"""YOLOv5's label assignment by anchors, with static shapes."""

import torch
from torch import Tensor

from barreleye.geometry.anchors import MAX_ANCHOR_RATIO


def assign_anchors(
    boxes: Tensor, anchors: Tensor, width: int, height: int
) -> tuple[Tensor, Tensor]:
    """Assign (N, 4) boxes to the (A, 2) anchors of a level. Both are measured in cells.

    A box is assigned to each anchor of a similar shape, in its own cell and in the nearer neighbor
    along each axis. Returns those (N, 3, 2) cells as x and y, clamped to the `width` x `height`
    grid, and the (N, 3, A) bool mask of the positives.
    """
    ratios = (boxes[:, None, 2:] - boxes[:, None, :2]) / anchors
    is_similar = torch.maximum(ratios, 1 / ratios).amax(dim=2) < MAX_ANCHOR_RATIO
    centers = (boxes[:, :2] + boxes[:, 2:]) / 2
    x, y = centers.floor().long().unbind(dim=1)
    step_x, step_y = (2 * (centers % 1 >= 0.5) - 1).unbind(dim=1)
    x, y = torch.stack([x, x + step_x, x], dim=1), torch.stack([y, y, y + step_y], dim=1)
    is_inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    cells = torch.stack([x.clamp(0, width - 1), y.clamp(0, height - 1)], dim=2)
    return cells, is_inside[..., None] & is_similar[:, None]
