"""The structure that all model families share: a backbone, a neck and a head."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from barreleye.models.darknet import CSPDarknet
from barreleye.models.ray_branch import RayBranch
from barreleye.models.targets import Targets
from barreleye.structures.spec import LossConfig

ClassOutputs = Sequence[
    Sequence[int]
]  # for each class, the source's class outputs that it inherits


class Outputs(NamedTuple):
    """The (B, C, H / stride, W / stride) maps of a forward pass, for strides 8, 16 and 32."""

    maps: list[Tensor]  # the head's, not decoded
    features: list[Tensor]  # the neck's


class DetectionHead(nn.Module, ABC):
    """Maps the neck's features to `Outputs.maps`, and defines their meaning."""

    ray_branch: RayBranch | None

    def __init__(self) -> None:
        super().__init__()
        self.ray_branch = None

    @abstractmethod
    def decode(self, maps: Sequence[Tensor]) -> dict[str, Tensor]:
        """Return (B, cells, ...) `boxes` and `scores`, and with rays `centers` and `radii`."""

    @abstractmethod
    def compute_losses(
        self, outputs: Outputs, targets: Targets, config: LossConfig
    ) -> dict[str, Tensor]:
        """Return weighted scalar terms, without synchronizing with the device."""

    @abstractmethod
    def get_task_layers(self) -> list[nn.Module]:
        """Return the layers whose weights depend on the classes, rays or anchors."""

    @abstractmethod
    def transfer_task_layers(self, source: Self, class_outputs: ClassOutputs) -> list[nn.Module]:
        """Initialize the task layers from `source`, and return those that are now pretrained."""

    @abstractmethod
    def get_retrained_layers(self, source: Self, learns_polygons: bool) -> list[nn.Module]:
        """Return the layers that come from `source` but need the new-layer learning rate."""


class DetectionNetwork(nn.Module):
    """Takes (B, 3, H, W) RGB pixels from 0 to 255. H and W are multiples of 32."""

    def __init__(
        self, backbone: nn.Module, neck: nn.Module, head: DetectionHead, pixel_divisor: float = 1
    ) -> None:
        super().__init__()
        self.backbone, self.neck, self.head = backbone, neck, head
        self.pixel_divisor = pixel_divisor

    def forward(self, pixels: Tensor) -> Outputs:
        return self.forward_features(self.extract_features(pixels))

    def extract_features(self, pixels: Tensor) -> list[Tensor]:
        """Return the backbone's maps."""
        return self.backbone(pixels if self.pixel_divisor == 1 else pixels / self.pixel_divisor)

    def forward_features(self, backbone_features: Sequence[Tensor]) -> Outputs:
        features = self.neck(backbone_features)
        return Outputs(self.head(features), features)

    def decode(self, outputs: Outputs) -> dict[str, Tensor]:
        """Decode every cell, and apply the ray branch if the head has one."""
        decoded = self.head.decode(outputs.maps)
        if branch := self.head.ray_branch:
            columns = (decoded[name] for name in ("boxes", "scores", "radii"))
            decoded["radii"] = branch.refine_top_cells(outputs.features[0], *columns)
        return decoded

    def get_early_stages(self, count: int) -> list[nn.Module]:
        """Return the stem and the first `count` stages of a CSPDarknet; nothing if `count` is 0."""
        if count and isinstance(self.backbone, CSPDarknet):
            return [self.backbone.stem, *self.backbone.stages[:count]]
        return []


@torch.no_grad()
def copy_class_outputs(
    source: nn.Conv2d, target: nn.Conv2d, class_outputs: ClassOutputs, anchor_count: int = 1
) -> None:
    """Copy the inherited rows of a class predictor whose channels are (outputs, anchors)."""
    for old, new in zip(source.parameters(), target.parameters(), strict=True):
        old_rows, new_rows = (tensor.unflatten(0, (-1, anchor_count)) for tensor in (old, new))
        start = 0
        for indices in class_outputs:
            if indices:
                new_rows[start : start + len(indices)] = old_rows[list(indices)]
            elif new is target.weight:  # with random weights, a new class would fire everywhere
                new_rows[start] = 0
            start += max(len(indices), 1)
