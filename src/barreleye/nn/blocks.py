"""YOLOv5's convolution blocks, on which the parking paper's layers are built."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from barreleye.nn.validation import check_minimum, check_shape

# Arguments: in_channels, out_channels, kernel_size, stride.
ConvFactory = Callable[[int, int, int, int], nn.Module]


class ConvBlock(nn.Module):
    """y = SiLU(BatchNorm(Conv(x))): the CBS block of YOLOv5 and YOLOX.

    Shape:
        (N, in_channels, H, W) to (N, out_channels, H / stride, W / stride)

    Example:
        >>> ConvBlock(3, 8, kernel_size=3, stride=2)(torch.rand(2, 3, 16, 16)).shape
        torch.Size([2, 8, 8, 8])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int = 1,
        stride: int = 1,
        groups: int = 1,
        activation: bool = True,
    ) -> None:
        super().__init__()
        check_minimum(
            1,
            in_channels=in_channels,
            out_channels=out_channels,
            kernel_size=kernel_size,
            stride=stride,
        )
        padding = (kernel_size - 1) // 2
        self.conv = nn.Conv2d(
            in_channels, out_channels, kernel_size, stride, padding, groups=groups, bias=False
        )
        self.norm = nn.BatchNorm2d(out_channels, eps=1e-3)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        check_shape("x", x, "N", self.conv.in_channels, "H", "W")
        x = self.norm(self.conv(x))
        return functional.silu(x) if self.activation else x

    def fuse_weights(self) -> tuple[Tensor, Tensor]:
        """Return the weight and bias of one convolution that includes the batch norm."""
        norm = self.norm
        assert norm.running_var is not None and norm.running_mean is not None
        gain = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
        return self.conv.weight * gain[:, None, None, None], norm.bias - norm.running_mean * gain

    @torch.no_grad()
    def load_fused_weights(self, weight: Tensor, bias: Tensor) -> None:
        """Load a convolution into which a batch norm was fused, preserving its outputs.

        The norms of fused kernels differ widely between channels. They are moved into the batch
        norm's variance, so that one learning rate suits every kernel.
        """
        norm = self.norm
        assert norm.running_var is not None and norm.running_mean is not None
        # The upper bound keeps the variance positive; the lower bound handles dead channels.
        scale = weight.flatten(1).norm(dim=1).clamp(1e-4, 0.9 * norm.eps**-0.5)
        self.conv.weight.copy_(weight / scale[:, None, None, None])
        norm.running_var.copy_(scale**-2 - norm.eps)
        norm.running_mean.copy_(-bias / scale)
        norm.weight.fill_(1)
        norm.bias.zero_()


class Bottleneck(nn.Module):
    """A 1x1 block and a 3x3 block from `conv_factory`, with an optional residual connection."""

    def __init__(self, channels: int, shortcut: bool, conv_factory: ConvFactory) -> None:
        super().__init__()
        self.conv1 = ConvBlock(channels, channels)
        self.conv2 = conv_factory(channels, channels, 3, 1)
        self.shortcut = shortcut

    def forward(self, x: Tensor) -> Tensor:
        y = self.conv2(self.conv1(x))
        return x + y if self.shortcut else y


class CSPBlock(nn.Module):
    """A cross-stage partial block around `depth` blocks from `block_factory(channels)`."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        depth: int,
        block_factory: Callable[[int], nn.Module],
    ) -> None:
        super().__init__()
        check_minimum(2, out_channels=out_channels)
        check_minimum(1, depth=depth)
        hidden_channels = out_channels // 2
        self.input_conv = ConvBlock(in_channels, hidden_channels)
        self.blocks = nn.Sequential(*(block_factory(hidden_channels) for _ in range(depth)))
        self.skip_conv = ConvBlock(in_channels, hidden_channels)
        self.output_conv = ConvBlock(2 * hidden_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        branches = [self.blocks(self.input_conv(x)), self.skip_conv(x)]
        return self.output_conv(torch.cat(branches, dim=1))


class C3(CSPBlock):
    """y = Conv(concat(Bottlenecks(Conv(x)), Conv(x))): YOLOv5's C3, and YOLOX's CSP layer.

    Args:
        depth: the number of bottlenecks.
        shortcut: whether each bottleneck has a residual connection.
        conv_factory: builds each bottleneck's 3x3 block.

    Shape:
        (N, in_channels, H, W) to (N, out_channels, H, W)

    Example:
        >>> C3(8, 16, depth=2)(torch.rand(2, 8, 10, 10)).shape
        torch.Size([2, 16, 10, 10])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        depth: int = 1,
        shortcut: bool = True,
        conv_factory: ConvFactory = ConvBlock,
    ) -> None:
        super().__init__(
            in_channels,
            out_channels,
            depth,
            lambda channels: Bottleneck(channels, shortcut, conv_factory),
        )
