"""SimOTA label assignment for a whole batch, with static shapes and no device synchronization."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from barreleye.models.grid import mask_points_in_boxes
from barreleye.models.layers import ClassLogits
from barreleye.models.losses import encode_one_hot
from barreleye.models.ray_branch import compute_ellipse_radii
from barreleye.models.targets import Targets
from barreleye.models.yolox.shapes import Predictions, ShapeDecoder, Shapes
from barreleye.nn import compute_box_iou, compute_circle_iou

_CENTER_RADIUS = 2.5  # strides
_MAX_POSITIVES = 10  # for each target
_MAX_CANDIDATES = 96  # for each target; more than the 75 cells within the center radius
_MAX_PAIRS = 2**23  # of a target and a cell at a time, which bounds the memory


class Assignment(NamedTuple):
    """The cells of each of N targets, in order of increasing cost."""

    anchor_indices: Tensor  # (N, K) indices of cells in the target's image
    is_positive: Tensor  # (N, K) bool; a cell is positive for at most one target


def compute_similarity(decoder: ShapeDecoder, shapes: Shapes, targets: Targets) -> Tensor:
    """Return the (N, K) mean circle IoU with each target, or the box IoU for the box head.

    For a target without a polygon, the ellipses inside both boxes are compared.
    """
    if shapes.radii is None:
        return compute_box_iou(shapes.boxes, targets.boxes[:, None])
    ellipse_radii = compute_ellipse_radii(shapes.boxes, decoder.directions)
    radii = torch.where(targets.has_polygon[:, None, None], shapes.radii, ellipse_radii)
    distance = (shapes.centers - targets.centers[:, None]).norm(dim=2, keepdim=True)
    return compute_circle_iou(radii, targets.radii[:, None], distance).mean(dim=2)


@torch.no_grad()
def assign_simota(
    decoder: ShapeDecoder, class_logits: ClassLogits, predictions: Predictions, targets: Targets
) -> Assignment:
    """Give each target its k cheapest candidates; k is the sum of its 10 highest similarities."""
    candidates, is_candidate = _select_candidates(decoder, predictions, targets)
    selected = predictions.select(targets.batch_indices, candidates)
    shapes = decoder(selected.regression, selected.cells, selected.strides)
    similarity = torch.where(is_candidate, compute_similarity(decoder, shapes, targets), 0)
    objectness = selected.objectness.sigmoid()[..., None]
    scores = (class_logits(selected.class_outputs).sigmoid() * objectness).sqrt()
    is_target_class = encode_one_hot(targets.classes, scores.shape[2])[:, None]
    # This is the BCE; binary_cross_entropy itself raises a device assertion on NaN.
    class_cost = -torch.where(is_target_class, scores, 1 - scores).log().clamp(min=-100).sum(dim=2)
    cost = torch.where(is_candidate, class_cost - 3 * torch.log(similarity + 1e-8), math.inf)

    max_positives = min(_MAX_POSITIVES, candidates.shape[1])
    dynamic_k = similarity.topk(max_positives).values.sum(dim=1, keepdim=True).floor().clamp(min=1)
    cost, order = cost.topk(max_positives, largest=False)
    ranks = torch.arange(max_positives, device=cost.device)
    anchor_indices = candidates.gather(1, order)
    is_positive = (ranks < dynamic_k) & is_candidate.gather(1, order)

    # A cell that several targets claim goes to the one of lowest cost, then of lowest index.
    flat_indices = targets.batch_indices[:, None] * len(predictions.cells) + anchor_indices
    gt_indices = torch.arange(len(cost), device=cost.device)[:, None].expand_as(cost)
    for key in (cost, gt_indices.to(cost.dtype)):
        key = torch.where(is_positive, key, math.inf)
        minima = key.new_full((predictions.objectness.numel(),), math.inf)
        minima = minima.scatter_reduce(0, flat_indices.flatten(), key.flatten(), "amin")
        is_positive = is_positive & (key == minima[flat_indices])
    return Assignment(anchor_indices, is_positive)


def _select_candidates(
    decoder: ShapeDecoder, predictions: Predictions, targets: Targets
) -> tuple[Tensor, Tensor]:
    """Return (N, K) cell indices, and the mask of those inside the target or near its center.

    Where more than K cells qualify, box IoU and objectness select among them.
    """
    points, radius = predictions.points, _CENTER_RADIUS * predictions.strides[:, 0]
    x, y = points.T.contiguous()
    boxes = decoder.decode_boxes(predictions.regression, predictions.cells, predictions.strides)
    coordinates = boxes.transpose(1, 2).contiguous()  # (B, 4, A): each coordinate is contiguous
    objectness_cost = -0.5 * logsigmoid(predictions.objectness.contiguous())
    chunk_size, chunks = max(1, _MAX_PAIRS // len(points)), []
    for start in range(0, len(targets.boxes), chunk_size):
        chunk = targets.select(slice(start, start + chunk_size))
        center_x, center_y = chunk.centers.T[..., None]
        is_near = ((x - center_x).abs() < radius) & ((y - center_y).abs() < radius)
        is_allowed = is_near | mask_points_in_boxes(points, chunk.boxes)
        image_boxes = coordinates.index_select(0, chunk.batch_indices).transpose(1, 2)
        iou = compute_box_iou(image_boxes, chunk.boxes[:, None])
        cost = objectness_cost.index_select(0, chunk.batch_indices) - 3 * torch.log(iou + 1e-8)
        cost = cost.masked_fill_(~is_allowed, math.inf)
        indices = cost.topk(min(_MAX_CANDIDATES, len(points)), largest=False, sorted=False).indices
        chunks.append((indices, is_near.gather(1, indices), is_allowed.gather(1, indices)))
    indices, is_near, is_allowed = (torch.cat(column) for column in zip(*chunks, strict=True))

    offsets, ray_count = points[indices] - targets.centers[:, None], targets.radii.shape[1]
    angles = torch.atan2(offsets[..., 1], offsets[..., 0])
    ray_indices = torch.round(angles * ray_count / math.tau).long() % ray_count
    is_inside = offsets.norm(dim=2) <= targets.radii.gather(1, ray_indices)
    is_allowed = is_allowed & (is_near | is_inside | ~targets.has_polygon[:, None])
    return indices, is_allowed & targets.is_object[:, None]
