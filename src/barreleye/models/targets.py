"""The ground truth of a batch, as tensors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from barreleye.geometry.boxes import compute_box_centers
from barreleye.geometry.rays import compute_ellipse_radii, convert_polygons_to_rays
from barreleye.structures import Architecture, Objects


class Targets(NamedTuple):
    """One row for each object of a batch. Coordinates are in pixels of the network's input."""

    batch_indices: Tensor  # (N,) index of the object's image
    boxes: Tensor  # (N, 4) x0, y0, x1, y1
    classes: Tensor  # (N,)
    centers: Tensor  # (N, 2)
    radii: Tensor  # (N, rays); the ellipse inside the box where there is no polygon
    has_polygon: Tensor  # (N,) bool
    is_ignored: Tensor  # (N,) bool; the box is a region that is neither object nor background
    is_valid: Tensor  # (N,) bool; false for padding

    @property
    def is_object(self) -> Tensor:
        return self.is_valid & ~self.is_ignored

    def select(self, index: Tensor | slice) -> Targets:
        return Targets(*(column[index] for column in self))

    def pad(self, row_count: int) -> Targets:
        """Append padding rows up to `row_count`, so that batches have equal shapes."""
        count = max(row_count - len(self.boxes), 0)
        padding = Targets(*(column.new_zeros(count, *column.shape[1:]) for column in self))
        padding.boxes[:, 2:] = 1
        padding.radii.fill_(1)
        return Targets(*map(torch.cat, zip(self, padding, strict=True)))


def build_targets(objects_per_image: Sequence[Objects], architecture: Architecture) -> Targets:
    """Return CPU targets with at least one row."""
    objects = Objects.concatenate(objects_per_image)
    centers, radii = (
        compute_box_centers(objects.boxes),
        compute_ellipse_radii(objects.boxes, architecture.rays),
    )
    has_polygon = objects.has_polygon & ~objects.ignore & (architecture.head != "box")
    centers[has_polygon], radii[has_polygon] = convert_polygons_to_rays(
        objects.outlines[has_polygon], architecture.rays, architecture.crossing
    )
    counts = [len(image_objects) for image_objects in objects_per_image]
    return Targets(
        batch_indices=torch.from_numpy(np.repeat(np.arange(len(counts)), counts)),
        boxes=torch.tensor(objects.boxes, dtype=torch.float32),
        classes=torch.tensor(objects.classes, dtype=torch.int64),
        centers=torch.from_numpy(centers).float(),
        radii=torch.from_numpy(radii).float(),
        has_polygon=torch.from_numpy(has_polygon),
        is_ignored=torch.tensor(objects.ignore),
        is_valid=torch.ones(len(objects), dtype=torch.bool),
    ).pad(1)
