"""The cell grids of a head's maps."""

from collections.abc import Sequence

import torch
from torch import Tensor

from barreleye.detectors.decoding import STRIDES


def make_cell_grid(level: Tensor) -> Tensor:
    """Return the (rows * columns, 2) x and y index of each cell of a (B, C, rows, columns) map."""
    y, x = (torch.arange(side, device=level.device).float() for side in level.shape[2:])
    return torch.stack([x + 0 * y[:, None], y[:, None] + 0 * x], dim=-1).flatten(0, 1)


def flatten_maps(maps: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the maps as (B, cells, C), the (cells, 2) x and y indices, and (cells, 1) strides."""
    grids = [make_cell_grid(level) for level in maps]
    strides = [
        torch.full_like(grid[:, :1], stride) for grid, stride in zip(grids, STRIDES, strict=True)
    ]
    rows = torch.cat([level.flatten(2).transpose(1, 2) for level in maps], dim=1)
    return rows, torch.cat(grids), torch.cat(strides)


def mask_points_in_boxes(points: Tensor, boxes: Tensor) -> Tensor:
    """Return the (N, P) bool mask of the (P, 2) points that lie inside each of (N, 4) boxes."""
    x, y = points.T.contiguous()
    x0, y0, x1, y1 = boxes.T[..., None]
    return (x > x0) & (x < x1) & (y > y0) & (y < y1)


def mask_cells_in_boxes(
    points: Tensor, boxes: Tensor, batch_indices: Tensor, row_mask: Tensor, batch_size: int
) -> Tensor:
    """Return the (batch_size, P) bool mask of the (P, 2) points inside any box of their image.

    Of the (N, 4) `boxes`, only those where the (N,) `row_mask` is true count.
    """
    is_inside = (mask_points_in_boxes(points, boxes) & row_mask[:, None]).float()
    return is_inside.new_zeros(batch_size, len(points)).index_add(0, batch_indices, is_inside) > 0
