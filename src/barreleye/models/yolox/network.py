"""The networks with a YOLOX head: on CSPDarknet, on another backbone, and `road`."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from barreleye.detectors.decoding import STRIDES
from barreleye.errors import BarreleyeError
from barreleye.models.backbones import (
    PAPER_BACKBONES,
    RESNET50,
    TIMM_PREFIX,
    TimmBackbone,
    TimmConfig,
)
from barreleye.models.darknet import CSPDarknet
from barreleye.models.layers import ConvAct, SeparableBlock
from barreleye.models.necks import FPN, PAFPN, Adapters
from barreleye.models.network import DetectionNetwork
from barreleye.models.yolox.head import YoloxHead
from barreleye.nn import C3, ConvBlock
from barreleye.nn.blocks import ConvFactory
from barreleye.structures import Architecture

# The stem's channels, the depth of the shortest stage, and whether convolutions are separable.
SIZES = {
    "yolox-nano": (16, 1, True),
    "yolox-tiny": (24, 1, False),
    "yolox-s": (32, 1, False),
    "yolox-m": (48, 2, False),
    "yolox-l": (64, 3, False),
    "yolox-x": (80, 4, False),
}
_PAPER_CHANNELS = 256
_ROAD_CHANNELS = 80
_PROBE_SIZE = (64, 96)  # height and width


def _build_neck(channels: Sequence[int], depth: int, conv_factory: ConvFactory) -> PAFPN:
    stage_factory = partial(C3, depth=depth, shortcut=False, conv_factory=conv_factory)
    return PAFPN(channels, stage_factory, conv_factory)


def build_yolox(architecture: Architecture, class_count: int) -> DetectionNetwork:
    stem_channels, depth, separable = SIZES[architecture.name]
    conv_factory: ConvFactory = SeparableBlock if separable else ConvBlock
    depths = (depth, 3 * depth, 3 * depth, depth)
    backbone = CSPDarknet(stem_channels, depths, architecture, separable)
    channels = backbone.out_channels
    neck = _build_neck(channels, depth, conv_factory)
    head = YoloxHead(channels, channels[0], architecture, class_count, conv_factory)
    return DetectionNetwork(backbone, neck, head)


def build_timm_yolox(architecture: Architecture, class_count: int) -> DetectionNetwork:
    """The paper's backbones get its neck and head; other timm models get smaller ones."""
    paper_config = PAPER_BACKBONES.get(architecture.name)
    backbone = TimmBackbone(paper_config or TimmConfig(architecture.name.removeprefix(TIMM_PREFIX)))
    return _attach_neck_and_head(
        backbone,
        backbone.out_channels,
        architecture,
        class_count,
        layer_norm=backbone.is_nhwc,
        is_paper_size=paper_config is not None,
    )


def build_custom_yolox(
    factory: Callable[[], nn.Module], architecture: Architecture, class_count: int
) -> DetectionNetwork:
    """Build on a user's backbone, whose channel counts are read from one forward pass."""
    backbone = factory()
    with torch.no_grad():
        maps = backbone.eval()(torch.zeros(1, 3, *_PROBE_SIZE))
    levels = maps if isinstance(maps, list | tuple) else [maps]
    shapes = [tuple(level.shape) if isinstance(level, Tensor) else () for level in levels]
    expected = [tuple(side // stride for side in _PROBE_SIZE) for stride in STRIDES]
    if [shape[2:] for shape in shapes] != expected:
        raise BarreleyeError(
            f"Backbone {architecture.name} must return NCHW maps at strides 8, 16 and 32; for an "
            f"input of shape {(1, 3, *_PROBE_SIZE)} it returned shapes {shapes}"
        )
    out_channels = [shape[1] for shape in shapes]
    return _attach_neck_and_head(backbone.train(), out_channels, architecture, class_count)


def _attach_neck_and_head(
    backbone: nn.Module,
    out_channels: Sequence[int],
    architecture: Architecture,
    class_count: int,
    layer_norm: bool = False,
    is_paper_size: bool = False,
) -> DetectionNetwork:
    p3_channels = min(_PAPER_CHANNELS, max(64, out_channels[0] // 8 * 8))
    channels = (p3_channels, 2 * p3_channels, 4 * p3_channels)
    depth, head_channels = (3, _PAPER_CHANNELS) if is_paper_size else (1, min(p3_channels, 128))
    pafpn = _build_neck(channels, depth, ConvBlock)
    neck = nn.Sequential(Adapters(out_channels, channels, layer_norm), pafpn)
    head = YoloxHead(channels, head_channels, architecture, class_count, ConvBlock)
    return DetectionNetwork(backbone, neck, head)


def build_road(architecture: Architecture, class_count: int) -> DetectionNetwork:
    """ResNet-50, a small FPN, and one head that all strides share."""
    backbone = TimmBackbone(RESNET50)
    neck = FPN(backbone.out_channels, _ROAD_CHANNELS)
    head = YoloxHead((), _ROAD_CHANNELS, architecture, class_count, ConvAct)
    [level] = head.levels  # its boxes start 4 cells wide, centered on the cell
    nn.init.constant_(level.center_pred.bias, 0.5)
    if level.size_pred:
        nn.init.constant_(level.size_pred.bias, math.log(4))
    return DetectionNetwork(backbone, neck, head)
