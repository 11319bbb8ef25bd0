"""IoU, GIoU and the GIoU loss of paired circles."""

import math

import torch
from torch import Tensor, nn

from barreleye.nn.validation import (
    Reduction,
    check_choice,
    check_shape,
    reduce_losses,
    restore_dtype,
    upcast,
)

_MIN_AREA = 1e-12  # for two circles of radius 0


def _broadcast(radius1: Tensor, radius2: Tensor, distance: Tensor) -> list[Tensor]:
    try:
        return list(torch.broadcast_tensors(*upcast(radius1, radius2, distance)))
    except RuntimeError:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (radius1, radius2, distance))
        raise ValueError(
            f"radius1, radius2 and distance must have broadcastable shapes, got {shapes}"
        ) from None


def compute_circle_intersection(radius1: Tensor, radius2: Tensor, distance: Tensor) -> Tensor:
    """Return the intersection area of two circles whose centers are `distance` apart.

        I = 0                                if d >= r + R
        I = pi r^2                           if d <= R - r
        I = t1 r^2 + t2 R^2 - r d sin(t1)    otherwise

    r <= R are the radii, and t1 and t2 are the half angles of the arcs that bound the intersection.
    Equations 3 to 6 of "Fisheye Object Detection with Visual Prompting-Aided Fine-Tuning", where
    equation 3 calls this area the IoU. The gradient is finite everywhere, also at tangency.

    Shape:
        the arguments are broadcast, and the result has their shape

    Example:
        >>> compute_circle_intersection(torch.tensor(1.0), torch.tensor(10.0), torch.tensor(10.0))
        tensor(1.5375)
    """
    a, b, d = _broadcast(radius1, radius2, distance)
    small, large = torch.minimum(a, b), torch.maximum(a, b)
    with torch.no_grad():
        # Heron's formula: 16 times the squared area of the triangle with sides a, b and d.
        heron = (a + b + d) * (a + b - d) * (d + a - b) * (d - a + b)
        is_crossing = (d < a + b) & (d > large - small) & (heron > 0)
        root = heron.clamp(min=0).sqrt()
        angle_a = torch.atan2(root, d**2 + a**2 - b**2)
        angle_b = torch.atan2(root, d**2 + b**2 - a**2)
        chord = root / d.clamp(min=1e-9)
    # dI/dr is the arc length and dI/dd is minus the chord length. With the angles and the chord
    # detached, this expression has equation 4's value and exactly those derivatives.
    lens_area = a**2 * angle_a + b**2 * angle_b - chord * (d - d.detach() / 2)
    area = torch.where(is_crossing, lens_area, math.pi * small**2 * (d < large))
    return restore_dtype(area, radius1, radius2, distance)


def _compute_iou_and_union(a: Tensor, b: Tensor, distance: Tensor) -> tuple[Tensor, Tensor]:
    intersection = compute_circle_intersection(a, b, distance)
    union = (math.pi * (a**2 + b**2) - intersection).clamp(min=_MIN_AREA)
    return intersection / union, union


def compute_circle_iou(radius1: Tensor, radius2: Tensor, distance: Tensor) -> Tensor:
    """Return I / U for two circles, with U = pi (r^2 + R^2) - I.

    The CIOU of equation 2 of "Fisheye Object Detection with Visual Prompting-Aided Fine-Tuning".
    I and the shapes are those of `compute_circle_intersection`.

    Example:
        >>> compute_circle_iou(torch.tensor(1.0), torch.tensor(2.0), torch.tensor(0.0))
        tensor(0.2500)
    """
    iou, _ = _compute_iou_and_union(*_broadcast(radius1, radius2, distance))
    return restore_dtype(iou, radius1, radius2, distance)


def compute_circle_giou(radius1: Tensor, radius2: Tensor, distance: Tensor) -> Tensor:
    """Return I / U - (C - U) / C for two circles, with C = pi max(R, (r + R + d) / 2)^2.

    C is the area of the smallest enclosing circle. Equation 2 of "Fisheye Object Detection with
    Visual Prompting-Aided Fine-Tuning". The shapes are those of `compute_circle_intersection`.

    Example:
        >>> compute_circle_giou(torch.tensor(1.0), torch.tensor(1.0), torch.tensor(2.0))
        tensor(-0.5000)
    """
    a, b, d = _broadcast(radius1, radius2, distance)
    iou, union = _compute_iou_and_union(a, b, d)
    enclosing_radius = torch.maximum(torch.maximum(a, b), (a + b + d) / 2)
    enclosing_area = (math.pi * enclosing_radius**2).clamp(min=_MIN_AREA)
    return restore_dtype(iou - 1 + union / enclosing_area, radius1, radius2, distance)


class CircleGIoULoss(nn.Module):
    """The loss of a polygon that is encoded as a center and one radius for each ray.

        L = mean_k (1 - GIoU(circle(center, radius_k), circle(target_center, target_radius_k)))

    Equation 1 of "Fisheye Object Detection with Visual Prompting-Aided Fine-Tuning".
    `barreleye.encode_rays` computes the targets.

    Args:
        reduction: "mean", "sum" or "none", over the N objects.
        area_weighted: weight each ray by its larger radius squared, which the paper does not.
            For equal centers, the loss is then 1 - IoU of the two shapes.

    Shape:
        predicted_centers, target_centers: (N, 2)
        predicted_radii, target_radii: (N, rays), not negative
        result: a scalar, or (N,) with reduction "none"

    Example:
        >>> centers, radii = torch.zeros(5, 2), torch.ones(5, 24)
        >>> CircleGIoULoss()(centers, radii, centers, 2 * radii)
        tensor(0.7500)
    """

    def __init__(self, reduction: Reduction = "mean", area_weighted: bool = False) -> None:
        super().__init__()
        check_choice("reduction", reduction, ("mean", "sum", "none"))
        self.reduction, self.area_weighted = reduction, area_weighted

    def forward(
        self,
        predicted_centers: Tensor,
        predicted_radii: Tensor,
        target_centers: Tensor,
        target_radii: Tensor,
    ) -> Tensor:
        check_shape("predicted_centers", predicted_centers, "N", 2)
        check_shape("predicted_radii", predicted_radii, len(predicted_centers), "rays")
        check_shape("target_centers", target_centers, *predicted_centers.shape)
        check_shape("target_radii", target_radii, *predicted_radii.shape)
        inputs = (predicted_centers, predicted_radii, target_centers, target_radii)
        centers, radii, target_centers, target_radii = upcast(*inputs)
        # vector_norm has a zero gradient, not NaN, where the centers coincide.
        distance = torch.linalg.vector_norm(centers - target_centers, dim=1, keepdim=True)
        ray_losses = 1 - compute_circle_giou(radii, target_radii, distance)
        if self.area_weighted:
            weights = torch.maximum(radii, target_radii) ** 2
            losses = (ray_losses * weights).sum(dim=1) / weights.sum(dim=1).clamp(min=_MIN_AREA)
        else:
            losses = ray_losses.mean(dim=1)
        return restore_dtype(reduce_losses(losses, self.reduction), *inputs)
