"""YOLOv5's anchor-based head and its loss."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from scipy.special import logit
from torch import Tensor, nn

from barreleye.detectors.decoding import STRIDES
from barreleye.models.grid import make_cell_grid, mask_cells_in_boxes
from barreleye.models.layers import ClassLogits
from barreleye.models.losses import count_positives, encode_one_hot, get_world_size, sum_where
from barreleye.models.network import ClassOutputs, DetectionHead, Outputs, copy_class_outputs
from barreleye.models.targets import Targets
from barreleye.models.yolov5.assignment import assign_anchors
from barreleye.models.yolov5.losses import BOX_LOSSES, compute_score_loss
from barreleye.nn import compute_box_iou
from barreleye.structures import Architecture
from barreleye.structures.spec import LossConfig

ANCHORS_PER_LEVEL = 3

_OBJECTNESS_LEVEL_WEIGHTS = (4.0, 1.0, 0.4)


class Yolov5Level(nn.Module):
    """Its channels are x, y, width, height, objectness and the classes, each for every anchor."""

    def __init__(self, in_channels: int, output_count: int, stride: int) -> None:
        super().__init__()
        self.box_pred = nn.Conv2d(in_channels, 5 * ANCHORS_PER_LEVEL, 1)
        self.cls_pred = nn.Conv2d(in_channels, output_count * ANCHORS_PER_LEVEL, 1)
        assert self.box_pred.bias is not None and self.cls_pred.bias is not None
        # The prior: 8 objects in a 640x640 image, and all classes equally likely.
        nn.init.constant_(
            self.box_pred.bias[-ANCHORS_PER_LEVEL:], math.log(8 * (stride / 640) ** 2)
        )
        nn.init.constant_(self.cls_pred.bias, -math.log(output_count))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.box_pred(x), self.cls_pred(x)], dim=1)


def _decode_boxes(rows: Tensor, cells: Tensor, anchors: Tensor, stride: int) -> Tensor:
    doubled = 2 * rows[..., :4].sigmoid()
    centers = (doubled[..., :2] - 0.5 + cells) * stride
    half_sizes = doubled[..., 2:] ** 2 * anchors / 2
    return torch.cat([centers - half_sizes, centers + half_sizes], dim=-1)


class Yolov5Head(DetectionHead):
    anchors: Tensor  # (levels, anchors, 2) width and height in pixels
    levels: Any

    def __init__(
        self, in_channels: Sequence[int], architecture: Architecture, class_count: int
    ) -> None:
        super().__init__()
        self.class_logits = ClassLogits(architecture, class_count)
        self.levels = nn.ModuleList(
            Yolov5Level(channels, self.class_logits.output_count, stride)
            for channels, stride in zip(in_channels, STRIDES, strict=True)
        )
        anchors = torch.tensor(architecture.anchors).float().view(-1, ANCHORS_PER_LEVEL, 2)
        self.register_buffer("anchors", anchors, persistent=False)

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        return [level(x) for level, x in zip(self.levels, features, strict=True)]

    def _flatten_map(self, level: Tensor) -> Tensor:
        """Return a map as (B, cells, anchors, channels)."""
        channels = 5 + self.class_logits.output_count
        return level.reshape(level.shape[0], channels, ANCHORS_PER_LEVEL, -1).permute(0, 3, 2, 1)

    def decode(self, maps: Sequence[Tensor]) -> dict[str, Tensor]:
        boxes, scores = [], []
        for index, (level, stride) in enumerate(zip(maps, STRIDES, strict=True)):
            rows, cells = self._flatten_map(level), make_cell_grid(level)[:, None]
            boxes.append(_decode_boxes(rows, cells, self.anchors[index], stride))
            scores.append(self.class_logits(rows[..., 5:]).sigmoid() * rows[..., 4:5].sigmoid())
        return {
            "boxes": torch.cat(boxes, 1).flatten(1, 2),
            "scores": torch.cat(scores, 1).flatten(1, 2),
        }

    def compute_losses(
        self, outputs: Outputs, targets: Targets, config: LossConfig
    ) -> dict[str, Tensor]:
        maps = outputs.maps
        level_losses = [
            self._compute_level_losses(index, level, targets, config)
            for index, level in enumerate(maps)
        ]
        total_batch_size = len(maps[0]) * get_world_size()
        box, objectness, classes = (total_batch_size * torch.stack(level_losses).sum(0)).unbind()
        image_size = max(maps[0].shape[2:]) * STRIDES[0]
        return {
            "objectness": (image_size / 640) ** 2 * objectness,
            # YOLOv5's gain of 0.5 * classes / 80 is for a mean over the classes; this is a sum.
            "class": classes * 0.5 / 80,
            "box": 0.05 * box,
        }

    def _compute_level_losses(
        self, index: int, level: Tensor, targets: Targets, config: LossConfig
    ) -> Tensor:
        """Return the box, objectness and class loss of one level, as a (3,) tensor."""
        stride, anchors, rows = STRIDES[index], self.anchors[index], self._flatten_map(level)
        batch_size, _, height, width = level.shape
        cells, is_positive = assign_anchors(targets.boxes / stride, anchors / stride, width, height)
        is_positive = is_positive & targets.is_object[:, None, None]  # (N, 3, anchors)
        positive_count = count_positives(is_positive)
        batch_indices = targets.batch_indices[:, None]
        cell_indices = cells[..., 1] * width + cells[..., 0]
        selected = rows[batch_indices, cell_indices]  # (N, 3, anchors, channels)

        boxes = _decode_boxes(selected, cells[:, :, None], anchors, stride)
        target_boxes = targets.boxes[:, None, None].expand_as(boxes)
        box_losses = BOX_LOSSES[config.iou](boxes.flatten(0, 2), target_boxes.flatten(0, 2))
        box_loss = sum_where(is_positive.flatten(), box_losses) / positive_count

        logits = self.class_logits(selected[..., 5:])
        one_hot = encode_one_hot(targets.classes, logits.shape[-1])[:, None, None]
        class_losses = compute_score_loss(logits, one_hot.float().expand_as(logits), config.focal)
        class_loss = sum_where(is_positive, class_losses.sum(dim=-1)) / positive_count

        # Objectness learns the IoU: the highest one, where labels share a cell and an anchor.
        iou = torch.where(is_positive, compute_box_iou(boxes.detach(), target_boxes), 0)
        flat_indices = (batch_indices * height * width + cell_indices)[..., None].expand_as(iou)
        quality = iou.new_zeros(batch_size * height * width, ANCHORS_PER_LEVEL)
        quality = quality.scatter_reduce(0, flat_indices.flatten(0, 1), iou.flatten(0, 1), "amax")
        quality = quality.view(rows.shape[:3])
        points = (make_cell_grid(level) + 0.5) * stride
        is_ignored = mask_cells_in_boxes(
            points, targets.boxes, targets.batch_indices, targets.is_ignored, batch_size
        )
        objectness_losses = compute_score_loss(rows[..., 4], quality, config.focal)
        objectness_loss = (objectness_losses * (~is_ignored[..., None] | (quality > 0))).mean()
        return torch.stack(
            [box_loss, _OBJECTNESS_LEVEL_WEIGHTS[index] * objectness_loss, class_loss]
        )

    def get_task_layers(self) -> list[nn.Module]:
        return list(self.levels)

    def transfer_task_layers(self, source: Self, class_outputs: ClassOutputs) -> list[nn.Module]:
        for index, (old, new) in enumerate(zip(source.levels, self.levels, strict=True)):
            new.box_pred.load_state_dict(old.box_pred.state_dict())
            copy_class_outputs(old.cls_pred, new.cls_pred, class_outputs, ANCHORS_PER_LEVEL)
            if not self._has_same_anchors(source):
                _convert_anchors(
                    new, *(head.anchors[index].cpu().numpy() for head in (source, self))
                )
        return list(self.levels)

    def get_retrained_layers(self, source: Self, learns_polygons: bool) -> list[nn.Module]:
        """With new anchors, each level is assigned other object sizes than it was trained on."""
        return [] if self._has_same_anchors(source) else list(self.levels)

    def _has_same_anchors(self, source: Self) -> bool:
        return torch.allclose(self.anchors.cpu(), source.anchors.cpu())


@torch.no_grad()
def _convert_anchors(level: Yolov5Level, old_anchors: np.ndarray, new_anchors: np.ndarray) -> None:
    """Give each new anchor the outputs of the most similar old one, rescaled to equal sizes."""
    nearest = np.abs(np.log(new_anchors[:, None] / old_anchors)).sum(axis=2).argmin(axis=1)
    for parameter in level.parameters():
        rows = parameter.unflatten(0, (-1, ANCHORS_PER_LEVEL))
        rows.copy_(rows[:, nearest])
    weight, bias = (
        parameter.unflatten(0, (-1, ANCHORS_PER_LEVEL)) for parameter in level.box_pred.parameters()
    )
    for anchor, axis in np.ndindex(ANCHORS_PER_LEVEL, 2):
        old_side, new_side = old_anchors[nearest[anchor], axis], new_anchors[anchor, axis]
        slope, offset = _fit_logit_mapping(float(old_side), float(new_side))
        weight[2 + axis, anchor] *= slope
        bias[2 + axis, anchor] = slope * bias[2 + axis, anchor] + offset


def _fit_logit_mapping(old_side: float, new_side: float) -> np.ndarray:
    """Return the slope and offset that map a size's logit from the old anchor to the new one."""
    sizes = np.sqrt(old_side * new_side) * np.geomspace(0.5, 2, 9)
    sizes *= min(1.0, 3.5 * min(old_side, new_side) / sizes[-1])  # the limit is 4 times the anchor
    old_logits, new_logits = (logit(np.sqrt(sizes / side) / 2) for side in (old_side, new_side))
    return np.polyfit(old_logits, new_logits, 1)
