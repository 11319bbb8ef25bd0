"""Training batches: windows of the pools' images, augmented and packed on the training device."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from barreleye.models.targets import Targets
from barreleye.training.batches import Batch
from recipes.overhead.pools import GRAY, ImagePool

SIDE, RAY_COUNT = 320, 24
_ROWS_PER_IMAGE = 14  # the mean that a batch's targets have space for; the smallest are dropped
_MIN_OBJECT_SIDE, _MIN_VISIBLE_FRACTION = 7, 0.3
# A detection's box is that of its rays, which miss the extreme points between them.
_RAY_SCALE = 1.025
_PACKED_PROBABILITY, _HORIZON_PROBABILITY = 0.3, 0.15


class SourceConfig(NamedTuple):
    fraction: float  # of a batch
    scales: tuple[float, float]
    rotation_probability: float
    rotation_step: float  # degrees; a box without a polygon stays tight only at right angles


SOURCES = {
    "scenes": SourceConfig(0.5, (0.8, 1.25), 0.15, 1),
    "photos": SourceConfig(0.25, (0.55, 1.35), 0.2, 90),
    "parking": SourceConfig(0.14, (0.6, 1.25), 0.3, 90),
    "clips": SourceConfig(0.14, (0.7, 1.35), 0.2, 90),
}


class Windows(NamedTuple):
    images: Tensor  # (B, 3, SIDE, SIDE) from 0 to 1
    points: Tensor  # (B, labels, points, 2)
    class_index: Tensor  # (B, labels); -1 for padding
    has_polygon: Tensor
    is_ignored: Tensor


def load_pools(
    work_directory: Path, device: torch.device, suffix: str = ""
) -> dict[str, ImagePool]:
    """Return the pool of each of `SOURCES`. The held-out pools have the suffix "-validation"."""
    pools = {name: ImagePool(work_directory / f"pools/{name}{suffix}", device) for name in SOURCES}
    for name in ("parking", "clips"):  # the teacher's polygons are too loose to learn from
        pools[name].tensors["has_polygon"].fill_(False)
    return pools


def sample_uniform(low: float, high: float, *shape: int) -> Tensor:
    return torch.empty(shape).uniform_(low, high)


def sample_log_uniform(low: float, high: float, *shape: int) -> Tensor:
    return sample_uniform(math.log(low), math.log(high), *shape).exp()


def sample_flags(probability: float, *shape: int) -> Tensor:
    return torch.rand(shape) < probability


def make_unit_vectors(count: int) -> Tensor:
    angles = torch.arange(count) * (math.tau / count)
    return torch.stack([angles.cos(), angles.sin()], dim=1)


def crop_windows(pool: ImagePool, config: SourceConfig, count: int) -> Windows:
    """Return `count` random affine crops. Images with more objects are drawn more often."""
    tensors = pool.tensors
    is_object = (tensors["class_index"] >= 0) & ~tensors["is_ignored"]
    bounds = (is_object.sum(dim=1) + 0.5).pow(0.3).cumsum(dim=0)
    indices = torch.searchsorted(bounds, torch.rand(count) * bounds[-1]).clamp(max=len(pool) - 1)
    images, sizes = tensors["images"][indices].permute(0, 3, 1, 2), tensors["sizes"][indices]

    turns = (torch.rand(count) * 360 / config.rotation_step).floor() * config.rotation_step
    is_rotated = sample_flags(config.rotation_probability, count)
    angles = torch.deg2rad(4 * torch.randn(count) + turns * is_rotated)
    rotations = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], dim=1)
    rotations = rotations.view(count, 2, 2)
    scales = sample_log_uniform(*config.scales, count, 1) * sample_log_uniform(0.9, 1.1, count, 2)
    centers = sizes / 2 + sample_uniform(-0.5, 0.5, count, 2) * (sizes - SIDE / scales).abs()
    scales[:, 0] *= 1 - 2 * sample_flags(0.5, count)

    # window = rotation @ (scale * (source - center)) + SIDE / 2
    source_side = images.shape[2]
    linear = rotations.mT / scales[..., None] * SIDE / source_side
    theta = torch.cat([linear, (2 * centers / source_side - 1)[..., None]], dim=2)
    grid = functional.affine_grid(theta, [count, 3, SIDE, SIDE], align_corners=False)
    images = functional.grid_sample(images.float() - GRAY, grid, align_corners=False)
    points = (tensors["points"][indices] - centers[:, None, None]) * scales[:, None, None]
    points = points @ rotations.mT[:, None] + SIDE / 2
    columns = (tensors[name][indices] for name in Windows._fields[2:])
    return Windows((images + GRAY) / 255, points, *columns)


def distort_colors(images: Tensor) -> Tensor:
    """Vary the color, exposure, sharpness and noise of (B, 3, H, W) images from 0 to 1."""
    count, identity = len(images), torch.eye(3)
    shape = count, 1, 1
    is_dark, is_gray = sample_flags(0.1, *shape), sample_flags(0.35, *shape)
    hue = torch.randn(shape) * (0.12 + 1.5 * sample_flags(0.1, *shape))
    skew = (identity.roll(1, 0) - identity.roll(1, 1)) / 3**0.5  # rotates about the gray axis
    chroma = hue.cos() * (identity - 1 / 3) + hue.sin() * skew
    mixing = 1 / 3 + chroma * sample_log_uniform(0.55, 1.4, *shape) * ~is_gray
    mixing = mixing * (1 + 0.05 * torch.randn(count, 3, 1) * (1 + 2 * is_dark) * ~is_gray)
    images = (mixing @ images.flatten(2)).view(images.shape).clamp(0, 1)

    shape, is_dark = (*shape, 1), is_dark[..., None]
    gain = sample_log_uniform(0.75, 1.3, *shape) * (1 - is_dark * sample_uniform(0.2, 0.7, *shape))
    shading = gain * (torch.randn(count, 1, 3, 3) * (0.1 + 0.2 * is_dark)).exp()
    shading = functional.interpolate(shading, SIDE, mode="bilinear", align_corners=True)
    images = images ** sample_log_uniform(0.75, 1.4, *shape) * shading
    # As a camera's automatic gain does; labels of invisible objects would teach false detections.
    images = images * (0.17 / (images.mean((1, 2, 3), keepdim=True) + 0.01)).clamp(min=1)
    images = images.lerp(images.mean((2, 3), keepdim=True), sample_uniform(-0.15, 0.25, *shape))
    # A negative weight sharpens.
    blurred = functional.interpolate(functional.avg_pool2d(images, 2), SIDE, mode="bilinear")
    images = images.lerp(
        blurred, sample_uniform(-0.6, 1.3, *shape).clamp(max=1) * sample_flags(0.6, *shape)
    )
    noise = functional.interpolate(torch.randn(count, 1, 200, 200), SIDE, mode="bilinear")
    return images + noise * torch.rand(shape) ** 2 * (0.02 + 0.04 * is_dark)


def pack_windows(windows: Windows, is_training: bool) -> tuple[Windows, Tensor]:
    """Divide some canvases into up to four cells, each of which shows another window.

    Return the canvases, with four times the labels, and each label's cell as (B, labels, 4).
    The top of some is blank, as a view is beyond the camera's field of view.
    """
    count, label_count = windows.class_index.shape
    is_split = sample_flags(_PACKED_PROBABILITY * is_training, count, 1) & sample_flags(
        0.75, count, 2
    )
    x, y = torch.where(is_split, 32 * torch.randint(3, SIDE // 32 - 2, (count, 2)), SIDE).float().T
    top = sample_flags(_HORIZON_PROBABILITY * is_training, count) * torch.randint(8, 80, (count,))
    zero, end, top = 0 * x, 0 * x + SIDE, top.float()
    cells = [zero, top, x, y], [x, top, end, y], [zero, y, x, end], [x, y, end, end]
    cells = torch.stack([torch.stack(cell, dim=1) for cell in cells], dim=1)
    sources = torch.stack([torch.arange(count), *torch.randint(count, (3, count))], dim=1)

    positions = torch.arange(SIDE)
    is_right = (positions >= x[:, None])[:, None, None, :]
    is_lower, is_blank = (positions >= y[:, None]), (positions < top[:, None])
    first, second, third, fourth = (windows.images[column] for column in sources.T)
    upper, lower = torch.where(is_right, second, first), torch.where(is_right, fourth, third)
    images = torch.where(is_lower[:, None, :, None], lower, upper)
    images = torch.where(is_blank[:, None, :, None], GRAY / 255, images)
    columns = (column[sources].flatten(1, 2) for column in windows[1:])
    return Windows(images, *columns), cells.repeat_interleave(label_count, dim=1)


def compute_areas(points: Tensor) -> Tensor:
    (x, y), (next_x, next_y) = points.unbind(-1), points.roll(1, -2).unbind(-1)
    return (x * next_y - y * next_x).sum(dim=-1).abs() / 2


def clip_to_cells(points: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
    """Clip (N, P, 2) convex polygons to (N, 4) boxes. Return the polygons and their bounds."""
    starts, ends = cells[:, None, :2], cells[:, None, 2:]
    is_inside = ((points >= starts) & (points <= ends)).all(dim=2, keepdim=True)
    # Clamping alone would stretch a diagonal shape along the edge that it crosses.
    is_used = is_inside | (points < starts) | (points > ends)
    points = points.clamp(starts, ends)
    low, high = (
        torch.where(is_used, points, ends).amin(1),
        torch.where(is_used, points, starts).amax(1),
    )
    high = high.maximum(low)
    return points.clamp(low[:, None], high[:, None]), torch.cat([low, high], dim=1)


def cast_rays(points: Tensor, centers: Tensor) -> Tensor:
    """Return (N, RAY_COUNT) radii from (N, 2) `centers` to the hulls of (N, P, 2) `points`."""
    directions, normals = make_unit_vectors(RAY_COUNT), make_unit_vectors(4 * RAY_COUNT)
    supports = ((points - centers[:, None]) @ normals.T).amax(dim=1).clamp(min=0.5)
    return (supports[..., None] / (normals @ directions.T).clamp(min=1e-4)).amin(dim=1)


def build_window_targets(windows: Windows, cells: Tensor) -> Targets:
    """Return a fixed number of rows, without synchronizing with the device."""
    count, label_count = windows.class_index.shape
    points, classes, has_polygon, is_ignored = (column.flatten(0, 1) for column in windows[1:])
    clipped, boxes = clip_to_cells(points, cells.flatten(0, 1))
    sizes = boxes[:, 2:] - boxes[:, :2]
    is_valid = (classes >= 0) & (sizes.amin(dim=1) > 2)
    rows = (sizes.prod(dim=1) * is_valid).topk(max(count, 8) * _ROWS_PER_IMAGE).indices
    is_valid, clipped, sizes = is_valid[rows], clipped[rows], sizes[rows]
    is_cut = compute_areas(clipped) < _MIN_VISIBLE_FRACTION * compute_areas(points[rows])
    is_ignored = is_ignored[rows] | is_cut | (sizes.prod(dim=1) < _MIN_OBJECT_SIDE**2)
    boxes = torch.where(is_valid[:, None], boxes[rows], torch.arange(4) // 2)
    centers = (boxes[:, :2] + boxes[:, 2:]) / 2
    return Targets(
        batch_indices=rows // label_count,
        boxes=boxes,
        classes=classes[rows].long().clamp(min=0),
        centers=centers,
        radii=torch.where(is_valid[:, None], _RAY_SCALE * cast_rays(clipped, centers), 1),
        has_polygon=has_polygon[rows] & ~is_ignored & is_valid,
        is_ignored=is_ignored,
        is_valid=is_valid,
    )


class WindowBatches:
    """A `BatchSource` that mixes `pools`, whose keys are those of `SOURCES`.

    Unless it `is_training`, the windows are neither distorted nor packed.
    """

    def __init__(
        self,
        pools: Mapping[str, ImagePool],
        batch_size: int,
        is_training: bool = True,
        seed: int = 0,
    ) -> None:
        self.pools, self.batch_size, self.is_training, self.seed = (
            pools,
            batch_size,
            is_training,
            seed,
        )
        self.device = next(iter(pools.values())).device

    def __len__(self) -> int:
        return 100

    def __getitem__(self, index: int) -> Batch:
        torch.manual_seed(hash((self.seed, index)))
        total = sum(SOURCES[name].fraction for name in self.pools)
        with self.device:
            parts = []
            for name, pool in self.pools.items():
                count = max(1, round(self.batch_size * SOURCES[name].fraction / total))
                parts.append(crop_windows(pool, SOURCES[name], count))
            order = torch.rand(sum(len(part.images) for part in parts)).argsort()
            windows = Windows(*(torch.cat(column)[order] for column in zip(*parts, strict=True)))
            if self.is_training:
                windows = windows._replace(images=distort_colors(windows.images))
            windows, cells = pack_windows(windows, self.is_training)
            images = (255 * windows.images + 0.5).clamp(0, 255).byte().permute(0, 2, 3, 1)
            return Batch(images.contiguous(), build_window_targets(windows, cells))
