"""Blocks that the model families share, besides those of `barreleye.nn`."""

from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.nn import functional

from barreleye.nn import ConvBlock
from barreleye.structures import Architecture


class SeparableBlock(nn.Sequential):
    """A depthwise block, then a pointwise block."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, stride: int) -> None:
        depthwise = ConvBlock(in_channels, in_channels, kernel_size, stride, groups=in_channels)
        super().__init__(depthwise, ConvBlock(in_channels, out_channels))


class ConvAct(nn.Sequential):
    """Convolution and SiLU. It has no batch norm, so pyramid levels can share it."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, stride: int) -> None:
        conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2)
        nn.init.kaiming_normal_(conv.weight)
        super().__init__(conv, nn.SiLU())


class SPPF(nn.Module):
    """Spatial pyramid pooling over 5, 9 and 13 cells, as three max pools of size 5."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.input_conv = ConvBlock(channels, channels // 2)
        self.output_conv = ConvBlock(2 * channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        maps = [self.input_conv(x)]
        for _ in range(3):
            maps.append(functional.max_pool2d(maps[-1], 5, 1, 2))
        return self.output_conv(torch.cat(maps, dim=1))


class ClassLogits(nn.Module):
    """Reduces (..., output_count) to (..., classes): the maximum of each class's outputs."""

    output_indices: Tensor

    def __init__(self, architecture: Architecture, class_count: int) -> None:
        super().__init__()
        counts = architecture.kinds or (1,) * class_count
        self.output_count = sum(counts)
        # Each row is padded by repeating its last index.
        indices = [
            [min(end - count + offset, end - 1) for offset in range(max(counts))]
            for count, end in zip(counts, accumulate(counts), strict=True)
        ]
        self.register_buffer("output_indices", torch.tensor(indices), persistent=False)

    def forward(self, outputs: Tensor) -> Tensor:
        if self.output_indices.shape[1] == 1:
            return outputs
        return outputs[..., self.output_indices].amax(dim=-1)
