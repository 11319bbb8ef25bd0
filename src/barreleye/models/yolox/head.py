"""YOLOX's decoupled head, with a box, rays, or both; and its loss."""

import math
from collections.abc import Sequence
from itertools import cycle
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.functional import binary_cross_entropy_with_logits

from barreleye.models.grid import flatten_maps, mask_cells_in_boxes
from barreleye.models.layers import ClassLogits
from barreleye.models.losses import count_positives, encode_one_hot, sum_where
from barreleye.models.network import ClassOutputs, DetectionHead, Outputs, copy_class_outputs
from barreleye.models.ray_branch import RayBranch, compute_polar_iou, recast_rays
from barreleye.models.targets import Targets
from barreleye.models.yolox.assignment import Assignment, assign_simota, compute_similarity
from barreleye.models.yolox.shapes import Predictions, ShapeDecoder, Shapes
from barreleye.nn import CircleGIoULoss, ConvBlock, compute_box_iou
from barreleye.nn.blocks import ConvFactory
from barreleye.structures import Architecture
from barreleye.structures.spec import LossConfig

_PRIOR_BIAS = -math.log(99)  # for a probability of 0.01
_RAY_BRANCH_POSITIVES = 3  # of each target: those of lowest cost


class YoloxLevel(nn.Module):
    """The head of one stride. Its channels are center, size, rays, objectness and classes."""

    def __init__(
        self,
        stem: nn.Module,
        channels: int,
        output_count: int,
        architecture: Architecture,
        conv_factory: ConvFactory,
    ) -> None:
        super().__init__()
        self.stem = stem
        self.reg_convs = nn.Sequential(*(conv_factory(channels, channels, 3, 1) for _ in range(2)))
        self.cls_convs = nn.Sequential(*(conv_factory(channels, channels, 3, 1) for _ in range(2)))
        self.center_pred = nn.Conv2d(channels, 2, 1)
        head_type, ray_count = architecture.head, architecture.rays
        self.size_pred = nn.Conv2d(channels, 2, 1) if head_type != "polar" else None
        self.ray_pred = nn.Conv2d(channels, ray_count, 1) if head_type != "box" else None
        self.obj_pred = nn.Conv2d(channels, 1, 1)
        self.cls_pred = nn.Conv2d(channels, output_count, 1)
        for layer in (self.obj_pred, self.cls_pred):
            nn.init.constant_(layer.get_parameter("bias"), _PRIOR_BIAS)
        for parameter in self.ray_pred.parameters() if self.ray_pred else ():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        layers: list[Any] = [self.center_pred, self.size_pred, self.ray_pred, self.obj_pred]
        # One convolution for all of them is faster, since each has few output channels.
        weight = torch.cat([layer.weight for layer in layers if layer])
        bias = torch.cat([layer.bias for layer in layers if layer])
        regression = functional.conv2d(self.reg_convs(x), weight, bias)
        return torch.cat([regression, self.cls_pred(self.cls_convs(x))], dim=1)


class YoloxHead(DetectionHead):
    """Without `in_channels`, all maps have `channels` channels, and share one level."""

    levels: Any

    def __init__(
        self,
        in_channels: Sequence[int],
        channels: int,
        architecture: Architecture,
        class_count: int,
        conv_factory: ConvFactory,
    ) -> None:
        super().__init__()
        self.class_logits = ClassLogits(architecture, class_count)
        self.shape_decoder = ShapeDecoder(architecture)
        stems = (ConvBlock(count, channels) for count in in_channels)
        self.levels = nn.ModuleList(
            YoloxLevel(stem, channels, self.class_logits.output_count, architecture, conv_factory)
            for stem in (stems if in_channels else [nn.Identity()])
        )
        if architecture.ray_branch:
            p3_channels = in_channels[0] if in_channels else channels
            self.ray_branch = RayBranch(p3_channels, self.shape_decoder.directions)

    def forward(self, features: Sequence[Tensor]) -> list[Tensor]:
        return [level(x) for level, x in zip(cycle(self.levels), features)]

    def flatten_maps(self, maps: Sequence[Tensor]) -> Predictions:
        return Predictions(*flatten_maps(maps), self.shape_decoder.channel_count)

    def decode(self, maps: Sequence[Tensor]) -> dict[str, Tensor]:
        predictions = self.flatten_maps(maps)
        boxes, centers, radii = self.shape_decoder(
            predictions.regression, predictions.cells, predictions.strides
        )
        objectness = predictions.objectness.sigmoid()[..., None]
        scores = self.class_logits(predictions.class_outputs).sigmoid() * objectness
        decoded = {"boxes": boxes, "scores": scores}
        return decoded if radii is None else decoded | {"centers": centers, "radii": radii}

    def compute_losses(
        self, outputs: Outputs, targets: Targets, config: LossConfig
    ) -> dict[str, Tensor]:
        decoder, predictions = self.shape_decoder, self.flatten_maps(outputs.maps)
        assignment = assign_simota(decoder, self.class_logits, predictions, targets)
        anchor_indices, is_positive = assignment
        selected = predictions.select(targets.batch_indices, anchor_indices)
        shapes = decoder(selected.regression, selected.cells, selected.strides)
        iou = compute_box_iou(shapes.boxes, targets.boxes[:, None])
        has_polygon = targets.has_polygon[:, None]
        # The polar head predicts no box, so its box loss is only for targets without a polygon.
        is_polar = decoder.head_type == "polar"
        has_box_loss = is_positive & ~has_polygon if is_polar else is_positive
        quality = compute_similarity(decoder, shapes, targets) if is_polar else iou

        logits = self.class_logits(selected.class_outputs)
        one_hot = encode_one_hot(targets.classes, logits.shape[2])[:, None]
        class_losses = binary_cross_entropy_with_logits(
            logits, one_hot * quality.detach()[..., None], reduction="none"
        )
        sums = {
            "objectness": _sum_objectness_loss(predictions, targets, assignment),
            "class": sum_where(is_positive, class_losses.sum(dim=2)),
            "box": config.box * sum_where(has_box_loss, 1 - iou**2),
        }
        if shapes.radii is not None:
            ray_losses = CircleGIoULoss("none", config.by_area)(
                shapes.centers.flatten(0, 1),
                shapes.radii.flatten(0, 1),
                _repeat_rows(targets.centers, is_positive.shape[1]),
                _repeat_rows(targets.radii, is_positive.shape[1]),
            )
            sums["rays"] = config.rays * sum_where(
                (is_positive & has_polygon).flatten(), ray_losses
            )
        if self.ray_branch:
            sums["ray_branch"] = config.rays * _sum_ray_branch_loss(
                self.ray_branch, outputs.features[0], shapes, targets, is_positive
            )
        positive_count = count_positives(is_positive)
        return {name: total / positive_count for name, total in sums.items()}

    def get_task_layers(self) -> list[nn.Module]:
        return [*(level.cls_pred for level in self.levels), *self._get_ray_layers()]

    def _get_ray_layers(self) -> list[nn.Module]:
        layers = [*(level.ray_pred for level in self.levels), self.ray_branch]
        return [layer for layer in layers if layer]

    @torch.no_grad()
    def transfer_task_layers(self, source: Self, class_outputs: ClassOutputs) -> list[nn.Module]:
        decoder, source_decoder = self.shape_decoder, source.shape_decoder
        has_same_rays = (decoder.head_type, decoder.channel_count) == (
            source_decoder.head_type,
            source_decoder.channel_count,
        )
        for old, new in zip(source.levels, self.levels, strict=True):
            copy_class_outputs(old.cls_pred, new.cls_pred, class_outputs)
            if decoder.head_type == "polar" and old.size_pred:
                # Each log radius starts between the box's log half width and log half height.
                weights = decoder.directions**2
                new.ray_pred.weight.copy_(torch.tensordot(weights, old.size_pred.weight, dims=1))
                new.ray_pred.bias.copy_(weights @ old.size_pred.bias - math.log(2))
        transferred: list[nn.Module] = [level.cls_pred for level in self.levels]
        if has_same_rays:  # the ray branch comes last, and only one of the heads may have it
            for old, new in zip(source._get_ray_layers(), self._get_ray_layers(), strict=False):
                new.load_state_dict(old.state_dict())
                transferred.append(new)
        return transferred

    def get_retrained_layers(self, source: Self, learns_polygons: bool) -> list[nn.Module]:
        """A regression branch that was pretrained on boxes only must learn shape features."""
        gains_rays = source.shape_decoder.head_type == "box" != self.shape_decoder.head_type
        return [level.reg_convs for level in self.levels] if learns_polygons and gains_rays else []


def _repeat_rows(tensor: Tensor, count: int) -> Tensor:
    return tensor.unsqueeze(1).expand(-1, count, *tensor.shape[1:]).flatten(0, 1)


def _sum_ray_branch_loss(
    branch: RayBranch, p3: Tensor, shapes: Shapes, targets: Targets, is_positive: Tensor
) -> Tensor:
    """Sum 1 - IoU of the corrected polygon over the lowest-cost positives of each target.

    The target's rays are cast from the predicted center, so the branch also corrects its error.
    """
    assert shapes.radii is not None
    boxes, centers, radii, is_positive = (
        column.detach()[:, :_RAY_BRANCH_POSITIVES].flatten(0, 1)
        for column in (shapes.boxes, shapes.centers, shapes.radii, is_positive)
    )
    targets = Targets(*(_repeat_rows(column, _RAY_BRANCH_POSITIVES) for column in targets))
    radii = branch(branch.compute_features(p3), targets.batch_indices, boxes, radii)
    target_radii = recast_rays(targets.centers, targets.radii, centers, branch.directions)
    return sum_where(is_positive & targets.has_polygon, 1 - compute_polar_iou(radii, target_radii))


def _sum_objectness_loss(
    predictions: Predictions, targets: Targets, assignment: Assignment
) -> Tensor:
    """Sum the BCE over all cells, except the negatives inside ignored regions."""
    logits = predictions.objectness.contiguous()
    batch_size, cell_count = logits.shape
    flat_indices = targets.batch_indices[:, None] * cell_count + assignment.anchor_indices
    labels = logits.new_zeros(batch_size * cell_count).index_add(
        0, flat_indices.flatten(), assignment.is_positive.flatten().to(logits.dtype)
    )
    labels = labels.view(batch_size, cell_count)
    is_ignored = mask_cells_in_boxes(
        predictions.points, targets.boxes, targets.batch_indices, targets.is_ignored, batch_size
    )
    weights = torch.where(is_ignored, labels, 1)
    return binary_cross_entropy_with_logits(logits, labels, weights, reduction="sum")
