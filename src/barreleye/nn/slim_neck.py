"""The blocks of the parking paper's slim neck."""

import torch
from torch import Tensor, nn

from barreleye.nn.blocks import ConvBlock, CSPBlock


class GSConv(nn.Module):
    """A convolution for half of the output channels, and a depthwise one for the other half.

        d = Conv(x),  y = shuffle(concat(d, DepthwiseConv5x5(d)))

    The shuffle puts even channels before odd ones. As used in Wang and Fang, "Vehicle Detection
    Algorithm Based on Fisheye Camera in Parking Environment", which gives it no equation number.

    Args:
        out_channels: must be even.
        activation: whether each convolution's batch norm is followed by SiLU.

    Shape:
        (N, in_channels, H, W) to (N, out_channels, H / stride, W / stride)

    Example:
        >>> GSConv(4, 8, kernel_size=3, stride=2)(torch.rand(2, 4, 10, 12)).shape
        torch.Size([2, 8, 5, 6])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 1,
        stride: int = 1,
        activation: bool = True,
    ) -> None:
        super().__init__()
        if out_channels < 2 or out_channels % 2:
            raise ValueError(f"out_channels must be positive and even, got {out_channels}")
        half = out_channels // 2
        self.dense_conv = ConvBlock(in_channels, half, kernel_size, stride, activation=activation)
        self.depthwise_conv = ConvBlock(half, half, 5, groups=half, activation=activation)

    def forward(self, x: Tensor) -> Tensor:
        dense = self.dense_conv(x)
        depthwise = self.depthwise_conv(dense)
        parity = self.dense_conv.conv.out_channels % 2
        even = [dense[:, 0::2], depthwise[:, parity::2]]
        odd = [dense[:, 1::2], depthwise[:, 1 - parity :: 2]]
        return torch.cat([*even, *odd], dim=1)


class GSBottleneck(nn.Module):
    """Two `GSConv` layers in parallel with a 1x1 convolution.

        y = GSConv3x3(GSConv1x1(x)) + BatchNorm(Conv1x1(x))

    The 3x3 layer has no activation. As used in Wang and Fang, "Vehicle Detection Algorithm Based on
    Fisheye Camera in Parking Environment", which gives it no equation number.

    Args:
        out_channels: must be even. The default is `in_channels`.

    Shape:
        (N, in_channels, H, W) to (N, out_channels, H, W)

    Example:
        >>> GSBottleneck(4, 8)(torch.rand(2, 4, 10, 12)).shape
        torch.Size([2, 8, 10, 12])
    """

    def __init__(self, in_channels: int, out_channels: int | None = None) -> None:
        super().__init__()
        out_channels = in_channels if out_channels is None else out_channels
        self.convs = nn.Sequential(
            GSConv(in_channels, out_channels),
            GSConv(out_channels, out_channels, 3, activation=False),
        )
        self.shortcut = ConvBlock(in_channels, out_channels, activation=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.convs(x) + self.shortcut(x)


class GSCSP(CSPBlock):
    """A cross-stage partial block of `GSBottleneck` layers, which replaces `C3` in the neck.

        y = Conv(concat(GSBottlenecks(Conv(x)), Conv(x)))

    As used in Wang and Fang, "Vehicle Detection Algorithm Based on Fisheye Camera in Parking
    Environment", which gives it no equation number.

    Args:
        out_channels: must be a multiple of 4.
        depth: the number of bottlenecks.

    Shape:
        (N, in_channels, H, W) to (N, out_channels, H, W)

    Example:
        >>> GSCSP(8, 16)(torch.rand(2, 8, 10, 12)).shape
        torch.Size([2, 16, 10, 12])
    """

    def __init__(self, in_channels: int, out_channels: int, depth: int = 1) -> None:
        if out_channels % 4:
            raise ValueError(f"out_channels must be a multiple of 4, got {out_channels}")
        super().__init__(in_channels, out_channels, depth, GSBottleneck)
