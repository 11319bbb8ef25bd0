"""The outputs of a YOLOX head, and their decoding into boxes and rays."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from barreleye.geometry.rays import get_ray_directions
from barreleye.models.ray_branch import compute_ellipse_radii
from barreleye.structures import Architecture


class Predictions(NamedTuple):
    """A head's outputs at all A cells of B images, or at K cells for each of N targets."""

    rows: Tensor  # (B, A, channels) or (N, K, channels)
    cells: Tensor  # (A, 2) or (N, K, 2) x and y index
    strides: Tensor  # (A, 1) or (N, K, 1)
    objectness_channel: int

    @property
    def regression(self) -> Tensor:
        return self.rows[..., : self.objectness_channel]

    @property
    def objectness(self) -> Tensor:
        return self.rows[..., self.objectness_channel]

    @property
    def class_outputs(self) -> Tensor:
        return self.rows[..., self.objectness_channel + 1 :]

    @property
    def points(self) -> Tensor:
        """The centers of the cells, in pixels."""
        return (self.cells + 0.5) * self.strides

    def select(self, batch_indices: Tensor, anchor_indices: Tensor) -> Predictions:
        """Return the outputs at (N, K) cells of the images with (N,) `batch_indices`."""
        return self._replace(
            rows=self.rows[batch_indices[:, None], anchor_indices],
            cells=self.cells[anchor_indices],
            strides=self.strides[anchor_indices],
        )


class Shapes(NamedTuple):
    boxes: Tensor  # (..., 4) x0, y0, x1, y1
    centers: Tensor  # (..., 2)
    radii: Tensor | None  # (..., rays); None for the box head


class ShapeDecoder(nn.Module):
    """Decodes (..., channel_count) regression outputs at (..., 2) cells with (..., 1) strides.

    The channels are the center's offset in cells, then for each head type:

    box       the log width and height, in strides
    polar     the log radius of each ray, in strides
    residual  those of `box`, then each ray's log ratio to the ellipse inside the box
    """

    directions: Tensor

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.head_type, ray_count = architecture.head, architecture.rays
        channel_counts = {"box": 4, "polar": 2 + ray_count, "residual": 4 + ray_count}
        self.channel_count = channel_counts[self.head_type]
        directions = torch.tensor(get_ray_directions(ray_count), dtype=torch.float32)
        self.register_buffer("directions", directions, persistent=False)

    def forward(self, regression: Tensor, cells: Tensor, strides: Tensor) -> Shapes:
        centers = (regression[..., :2] + cells) * strides
        if self.head_type == "polar":
            radii = _exponentiate(regression[..., 2:]) * strides
            points = centers[..., None, :] + radii[..., None] * self.directions
            return Shapes(torch.cat([points.amin(-2), points.amax(-2)], dim=-1), centers, radii)
        boxes = self.decode_boxes(regression, cells, strides)
        if self.head_type == "box":
            return Shapes(boxes, centers, None)
        # Detached, so that the loss of the rays does not move the box away from its target.
        ellipse_radii = compute_ellipse_radii(boxes.detach(), self.directions)
        return Shapes(boxes, centers, ellipse_radii * _exponentiate(regression[..., 4:]))

    def decode_boxes(self, regression: Tensor, cells: Tensor, strides: Tensor) -> Tensor:
        """For the polar head, this is only an estimate, from the four rays along the axes."""
        centers = (regression[..., :2] + cells) * strides
        if self.head_type == "polar":
            rays = [regression[..., 2 + index * len(self.directions) // 4] for index in range(4)]
            radii = _exponentiate(torch.stack(rays, dim=-1)) * strides
            return torch.cat([centers - radii[..., 2:], centers + radii[..., :2]], dim=-1)
        half_sizes = _exponentiate(regression[..., 2:4]) * strides / 2
        return torch.cat([centers - half_sizes, centers + half_sizes], dim=-1)


def _exponentiate(log_lengths: Tensor) -> Tensor:
    return log_lengths.clamp(-10, 10).exp()
