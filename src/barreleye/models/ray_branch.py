"""The ray branch, which corrects a cell's radii from features sampled along its rays."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from barreleye.detectors.decoding import STRIDES

_SAMPLE_POSITIONS = (0.3, 0.6, 0.9, 1.2)  # along a ray, as fractions of the ellipse's radius
_SAMPLE_CHANNELS = 8
_HIDDEN_CHANNELS = 32
_MIN_RADIUS = 0.25  # pixels
_TOP_CELLS = 300  # of each image, where shapes must be static


class RayBranch(nn.Module):
    """Samples P3 at four points on each ray, then applies circular convolutions over the rays.

    All rays share the weights, so few polygons suffice to train it, and adjacent radii agree. It
    is the identity at initialization.
    """

    directions: Tensor
    sample_offsets: Tensor

    def __init__(self, in_channels: int, directions: Tensor) -> None:
        """`directions` has the (rays, 2) unit vectors."""
        super().__init__()
        hidden = _HIDDEN_CHANNELS
        self.reduce_conv = nn.Conv2d(in_channels, _SAMPLE_CHANNELS, 1)
        self.input_layer = nn.Linear(len(_SAMPLE_POSITIONS) * _SAMPLE_CHANNELS + 4, hidden)
        self.ray_embedding = nn.Parameter(torch.zeros(len(directions), hidden))
        self.context_layer = nn.Linear(hidden, hidden)
        self.circular_conv1 = nn.Linear(3 * hidden, hidden)
        self.circular_conv2 = nn.Linear(3 * hidden, hidden)
        self.output_layer = nn.Linear(hidden, 1)
        for parameter in self.output_layer.parameters():
            nn.init.zeros_(parameter)
        offsets = directions[:, None] * torch.tensor(_SAMPLE_POSITIONS)[:, None]
        self.register_buffer("directions", directions.clone(), persistent=False)
        self.register_buffer("sample_offsets", offsets, persistent=False)

    def compute_features(self, p3: Tensor) -> Tensor:
        """Reduce the neck's map of stride 8 to the few float32 channels that are sampled."""
        return self.reduce_conv(p3.to(self.reduce_conv.weight.dtype)).float()

    def forward(
        self, features: Tensor, batch_indices: Tensor, boxes: Tensor, radii: Tensor
    ) -> Tensor:
        """Return the corrected (N, rays) `radii` of N detections, from their boxes' centers.

        `features` is from `compute_features`. Each detection has the index of its image and a (4,)
        box. Lengths are in pixels.
        """
        ray_count, directions = len(self.directions), self.directions.to(boxes.dtype)
        centers = (boxes[:, :2] + boxes[:, 2:]) / 2
        ellipse_radii = compute_ellipse_radii(boxes, directions)
        points = centers[:, None, None] + ellipse_radii[..., None, None] * self.sample_offsets
        samples = _sample_bilinear(features, batch_indices, points.flatten(1, 2) / STRIDES[0])
        log_ellipse = ellipse_radii.log()
        inputs = [
            samples.reshape(-1, ray_count, len(_SAMPLE_POSITIONS) * _SAMPLE_CHANNELS),
            (log_ellipse - log_ellipse.mean(dim=1, keepdim=True))[..., None],
            (radii.log() - log_ellipse)[..., None],
            directions + 0 * centers[:, None],
        ]
        x = torch.cat(inputs, dim=2).to(self.ray_embedding.dtype)
        x = functional.silu(self.input_layer(x) + self.ray_embedding)
        context = self.context_layer(x.mean(dim=1, keepdim=True))
        x = x + functional.silu(self.circular_conv1(_concat_neighbors(x, 1)) + context)
        x = x + functional.silu(self.circular_conv2(_concat_neighbors(x, 2)))
        return radii * self.output_layer(x).flatten(1).clamp(-10, 10).exp()

    def refine_top_cells(self, p3: Tensor, boxes: Tensor, scores: Tensor, radii: Tensor) -> Tensor:
        """Return (B, cells, rays) `radii`, corrected at the highest-scoring cells of each image."""
        best_scores = scores.amax(dim=2)
        cell_count: Any = best_scores.shape[1]
        is_tracing = torch.jit.is_tracing()  # then cell_count is a tensor, and min() would fix it
        top_count = cell_count.clamp(max=_TOP_CELLS) if is_tracing else min(cell_count, _TOP_CELLS)
        indices = best_scores.topk(top_count).indices
        batch_indices = torch.arange(boxes.shape[0], device=boxes.device)[:, None].expand_as(
            indices
        )
        box_indices = indices[..., None].expand(-1, -1, 4)
        ray_indices = indices[..., None].expand(-1, -1, len(self.directions))
        refined = self(
            self.compute_features(p3),
            batch_indices.flatten(),
            boxes.gather(1, box_indices).flatten(0, 1),
            radii.gather(1, ray_indices).flatten(0, 1),
        )
        return radii.scatter(1, ray_indices, refined.reshape_as(ray_indices))


def compute_ellipse_radii(boxes: Tensor, directions: Tensor) -> Tensor:
    """Return the (..., rays) radii of the ellipse inside each of (..., 4) boxes."""
    half_sizes = (boxes[..., 2:] - boxes[..., :2]).clamp(min=1e-3) / 2
    return torch.rsqrt(half_sizes**-2 @ (directions**2).T.to(boxes.dtype))


def _concat_neighbors(x: Tensor, dilation: int) -> Tensor:
    """Concatenate the channels of each ray of (N, rays, C) with those of its two neighbors."""
    return torch.cat([x.roll(dilation, 1), x, x.roll(-dilation, 1)], dim=2)


def _sample_bilinear(features: Tensor, batch_indices: Tensor, points: Tensor) -> Tensor:
    """Sample (B, C, H, W) at (N, P, 2) points, measured in cells, and return (N, P, C).

    The images are stacked vertically, so that one call serves any number of rows for each image.
    """
    batch_size, _, height, width = features.shape
    stacked = features.transpose(0, 1).flatten(1, 2)[None]
    x, y = points[..., 0], points[..., 1].clamp(0.5, height - 0.5)
    grid = torch.stack([x / width, (y / height + batch_indices[:, None]) / batch_size], dim=2)
    if features.requires_grad:  # on a CPU, the backward pass of grid_sample segfaults on NaN
        grid = grid.nan_to_num()
    samples = functional.grid_sample(
        stacked, 2 * grid[None].float() - 1, padding_mode="border", align_corners=False
    )
    return samples.squeeze(0).permute(1, 2, 0)


@torch.no_grad()
def recast_rays(centers: Tensor, radii: Tensor, new_centers: Tensor, directions: Tensor) -> Tensor:
    """Return the (N, rays) radii of the same polygons, measured from (N, 2) `new_centers`.

    A ray ends at the farthest edge that it crosses.
    """
    vertices = (centers - new_centers)[:, None] + radii[..., None] * directions
    edges = vertices.roll(-1, 1) - vertices
    rays = directions[:, None]
    # Solve distance * ray = vertex + fraction * edge, for (N, rays, edges) pairs.
    determinant = _compute_cross_product(rays, edges[:, None])
    distance = _compute_cross_product(vertices, edges)[:, None] / determinant
    fraction = _compute_cross_product(vertices[:, None], rays) / determinant
    is_crossed = (fraction >= -1e-4) & (fraction <= 1 + 1e-4)
    return torch.where(is_crossed, distance, 0).amax(dim=2).clamp(min=_MIN_RADIUS)


def _compute_cross_product(a: Tensor, b: Tensor) -> Tensor:
    return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]


def compute_polar_iou(radii1: Tensor, radii2: Tensor) -> Tensor:
    """Return the (N,) IoU of two shapes with the same center, each a union of circular sectors."""
    intersection = torch.minimum(radii1, radii2).square().sum(dim=1)
    return intersection / torch.maximum(radii1, radii2).square().sum(dim=1)
