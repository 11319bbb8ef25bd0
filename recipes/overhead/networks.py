"""The networks of `overhead` and `overhead-large`, at their initial or trained weights."""

from collections.abc import Sequence
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional

from barreleye.detectors import downloads, overhead, overhead_large
from barreleye.models.model import DetectionModel
from barreleye.models.network import DetectionNetwork, Outputs
from barreleye.models.pretrained import read_weights, transfer_weights
from barreleye.models.registry import register_backbone
from barreleye.models.yolox.head import YoloxHead
from barreleye.nn import ConvBlock
from recipes.overhead import dinov2

_BASE_CHANNELS = (64, 128, 256)  # of YOLOX-nano's neck
_NECK_CHANNELS = (96, 160, 128)
_BASE_DROPOUT, _TOKEN_DROPOUT = 0.25, 0.1


def build_nano_model() -> DetectionModel:
    """Return YOLOX-nano with rays and its COCO weights, reduced to `overhead.CLASSES`."""
    stock, classes = read_weights(downloads.YOLOX_NANO.fetch()), overhead.CLASSES
    architecture = stock.spec.architecture.model_copy(
        update={"head": "residual", "ray_branch": True}
    )
    changes = {"architecture": architecture, "classes": classes, "is_calibrated": True}
    spec = stock.spec.model_copy(update=changes)
    model = DetectionModel(spec)
    transfer_weights(stock, model, [[stock.spec.classes.index(name)] for name in classes])
    return model.eval()


class FrozenBackbones(nn.Module):
    """Returns DINOv2's tokens, then the three neck features and three output maps of `base`."""

    def __init__(self, base: DetectionNetwork) -> None:
        super().__init__()
        self.base, self.dinov2 = base, dinov2.load_dinov2()

    def forward(self, pixels: Tensor, tokens: Tensor | None = None) -> list[Tensor]:
        maps, features = self.base(pixels)
        return [self.dinov2(pixels) if tokens is None else tokens, *features, *maps]


class FusionNeck(nn.Module):
    """Fuses the tokens with the base's features at stride 16, and derives strides 8 and 32."""

    def __init__(self) -> None:
        super().__init__()
        p3, p4, p5 = _NECK_CHANNELS
        self.token_conv = ConvBlock(dinov2.WIDTH * len(dinov2.OUTPUT_LAYERS), p4)
        self.lateral_convs = nn.ModuleList(
            map(ConvBlock, _BASE_CHANNELS, _NECK_CHANNELS, strict=True)
        )
        self.p3_convs, self.p4_convs, self.p5_convs = (
            nn.ModuleList(ConvBlock(channels, channels, 3) for _ in range(depth))
            for channels, depth in zip(_NECK_CHANNELS, (2, 2, 1), strict=True)
        )
        self.down_conv, self.context_conv = ConvBlock(p4, p5, 3, 2), ConvBlock(p5, p4)
        self.up_conv = ConvBlock(p4, 4 * p3)

    def forward(self, tokens: Tensor, features: Sequence[Tensor]) -> list[Tensor]:
        def apply_residuals(x: Tensor, convs: nn.ModuleList) -> Tensor:
            for conv in convs:
                x = x + conv(x)
            return x

        p3, p4, p5 = (conv(x) for conv, x in zip(self.lateral_convs, features, strict=True))
        if self.training:  # DINOv2's features transfer better from rendered to real images
            keep_mask = torch.rand(len(tokens), 1, 1, 1, device=tokens.device) > _BASE_DROPOUT
            p3, p4, p5 = p3 * keep_mask, p4 * keep_mask, p5 * keep_mask
            tokens = functional.dropout2d(tokens, _TOKEN_DROPOUT)
        p4 = apply_residuals(p4 + self.token_conv(tokens), self.p4_convs)
        p5 = apply_residuals(p5 + self.down_conv(p4), self.p5_convs)
        p4 = p4 + functional.interpolate(self.context_conv(p5), scale_factor=2)
        p3 = apply_residuals(p3 + functional.pixel_shuffle(self.up_conv(p4), 2), self.p3_convs)
        return [p3, p4, p5]


class RefinedNetwork(DetectionNetwork):
    """Adds a residual, which starts at zero, to the output maps of the frozen `base`."""

    def __init__(self, base: DetectionModel) -> None:
        def build_conv(in_channels: int, out_channels: int, *_: int) -> nn.Module:
            return ConvBlock(in_channels, out_channels)

        architecture, class_count = base.spec.architecture, len(base.spec.classes)
        head = YoloxHead(_NECK_CHANNELS, _BASE_CHANNELS[0], architecture, class_count, build_conv)
        for name, parameter in head.levels.named_parameters():
            if "_pred." in name:
                nn.init.zeros_(parameter)
        head.ray_branch, base.network.head.ray_branch = base.network.head.ray_branch, None
        super().__init__(FrozenBackbones(base.network), FusionNeck(), head)

    def forward_features(self, backbone_features: Sequence[Tensor]) -> Outputs:
        tokens, *base_outputs = backbone_features
        features, maps = base_outputs[:3], base_outputs[3:]
        residuals = self.head(self.neck(tokens, features))
        return Outputs([*map(torch.add, maps, residuals, strict=True)], features)


def build_large_model() -> DetectionModel:
    """Return `overhead-large` on the package's `overhead`, whose outputs it starts with."""
    base = read_weights(overhead.MODEL.weights())
    network = RefinedNetwork(base)
    register_backbone(overhead_large.NAME, lambda: network.backbone)  # a spec names a known model
    architecture = base.spec.architecture.model_copy(update={"name": overhead_large.NAME})
    spec = base.spec.model_copy(update={"architecture": architecture})
    return DetectionModel(spec, network).eval()


BUILDERS = {overhead.NAME: build_nano_model, overhead_large.NAME: build_large_model}


def get_trained_tensors(model: DetectionModel) -> dict[str, Tensor]:
    """Return the state dict without `FrozenBackbones`."""
    frozen = [part for part in model.modules() if isinstance(part, FrozenBackbones)]
    frozen_names = model.get_tensor_names(*frozen)
    return {name: x for name, x in model.state_dict().items() if name not in frozen_names}


def load_trained_tensors(model: DetectionModel, path: Path) -> None:
    """Load the tensors that `path` has, except `FrozenBackbones`: it may hold an older base."""
    tensors = safetensors.torch.load_file(path)
    names = tensors.keys() & get_trained_tensors(model).keys()
    model.load_state_dict(model.state_dict() | {name: tensors[name] for name in names})
