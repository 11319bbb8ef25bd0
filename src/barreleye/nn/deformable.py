"""Modulated deformable convolution (DCNv2), and the parking paper's blocks that use it."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from barreleye.nn.blocks import C3, ConvBlock
from barreleye.nn.validation import check_shape, restore_dtype, upcast


def apply_deformable_conv(x: Tensor, offsets: Tensor, masks: Tensor, weight: Tensor) -> Tensor:
    """Modulated deformable 3x3 convolution, with stride 1 and zero padding.

        y(p) = sum_n w(p_n) * x(p + p_n + offset_n) * mask_n

    x is sampled bilinearly. Equations 3 and 4 of Wang and Fang, "Vehicle Detection Algorithm Based
    on Fisheye Camera in Parking Environment". Unit masks give equation 2, and zero offsets as well
    give equation 1. The result equals that of `torchvision.ops.deform_conv2d`, but this function
    is several times as fast on a CPU, and exports to standard ONNX operators.

    Shape:
        x: (N, C, H, W)
        offsets: (N, 18, H, W) in pixels; dy, then dx, for each tap in row-major order
        masks: (N, 9, H, W)
        weight: (out_channels, C, 3, 3), or (C, 1, 3, 3) for a depthwise convolution
        result: (N, out_channels, H, W)

    Example:
        >>> x, weight = torch.rand(1, 2, 5, 5), torch.rand(4, 2, 3, 3)
        >>> y = apply_deformable_conv(x, torch.zeros(1, 18, 5, 5), torch.ones(1, 9, 5, 5), weight)
        >>> torch.allclose(y, functional.conv2d(x, weight, padding=1), atol=1e-5)
        True
    """
    check_shape("x", x, "N", "C", "H", "W")
    batch_size, channels, height, width = x.shape
    check_shape("offsets", offsets, batch_size, 18, height, width)
    check_shape("masks", masks, batch_size, 9, height, width)
    is_depthwise = weight.shape[:2] == (channels, 1)
    check_shape("weight", weight, "out_channels", 1 if is_depthwise else channels, 3, 3)
    features, offsets, masks, weight = upcast(x, offsets, masks, weight)
    taps = torch.arange(9, device=x.device)[:, None, None]
    rows = torch.arange(height, device=x.device)[:, None] + (taps // 3 - 1)
    columns = torch.arange(width, device=x.device) + (taps % 3 - 1)
    grid = torch.stack(
        [
            (2 * offsets[:, 1::2] + (2 * columns + 1)) / width - 1,
            (2 * offsets[:, 0::2] + (2 * rows + 1)) / height - 1,
        ],
        dim=-1,
    )
    samples = functional.grid_sample(features, grid.flatten(1, 2), align_corners=False)
    samples = samples.view(batch_size, channels, 9, -1) * masks.flatten(2)[:, None]
    if is_depthwise:
        y = (samples * weight.reshape(-1, 9, 1)).sum(dim=2)
    else:
        y = torch.bmm(weight.flatten(1)[None].expand(batch_size, -1, -1), samples.flatten(1, 2))
    return restore_dtype(y.view(batch_size, -1, height, width), x)


class DCBS(ConvBlock):
    """Deformable 3x3 convolution, batch norm and SiLU.

        y = SiLU(BatchNorm(sum_n w(p_n) * x(p + p_n + offset_n) * mask_n))

    Equation 3 of Wang and Fang, "Vehicle Detection Algorithm Based on Fisheye Camera in Parking
    Environment". `offset_conv` predicts 18 offsets and 9 mask logits, and is initialized to zero.
    The mask is 2 * sigmoid(logit), so that a new DCBS equals a `ConvBlock` with the same weights.

    Args:
        groups: 1, or `in_channels` for a depthwise convolution.

    Shape:
        (N, in_channels, H, W) to (N, out_channels, H, W)

    Example:
        >>> DCBS(4, 8)(torch.rand(2, 4, 10, 12)).shape
        torch.Size([2, 8, 10, 12])
    """

    def __init__(self, in_channels: int, out_channels: int, groups: int = 1) -> None:
        if groups != 1 and not groups == in_channels == out_channels:
            raise ValueError(f"groups must be 1, or equal both channel counts, got {groups}")
        super().__init__(in_channels, out_channels, 3, groups=groups)
        self.offset_conv = nn.Conv2d(in_channels, 27, 3, padding=1)
        for parameter in self.offset_conv.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        check_shape("x", x, "N", self.conv.in_channels, "H", "W")
        [predicted] = upcast(self.offset_conv(x))
        offsets, masks = predicted[:, :18], 2 * predicted[:, 18:].sigmoid()
        y = apply_deformable_conv(x, offsets, masks, self.conv.weight)
        if not x.is_contiguous():
            y = y.contiguous(memory_format=torch.channels_last)
        return functional.silu(self.norm(y))


class DCNC3(C3):
    """A `C3` whose bottlenecks have a `DCBS` in place of their 3x3 convolution.

        y = Conv(concat(Bottlenecks(Conv(x)), Conv(x))),  Bottleneck(z) = z + DCBS(Conv(z))

    From Wang and Fang, "Vehicle Detection Algorithm Based on Fisheye Camera in Parking
    Environment"; the convolution is its equation 3.

    Args:
        depth: the number of bottlenecks.
        shortcut: whether each bottleneck has a residual connection.
        separable: use a depthwise `DCBS` and a 1x1 block, as YOLOX-nano's bottlenecks do.

    Shape:
        (N, in_channels, H, W) to (N, out_channels, H, W)

    Example:
        >>> DCNC3(8, 16, depth=2)(torch.rand(2, 8, 10, 12)).shape
        torch.Size([2, 16, 10, 12])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        depth: int = 1,
        shortcut: bool = True,
        separable: bool = False,
    ) -> None:
        def build_conv(channels: int, *_: int) -> nn.Module:
            if separable:
                depthwise = DCBS(channels, channels, groups=channels)
                return nn.Sequential(depthwise, ConvBlock(channels, channels))
            return DCBS(channels, channels)

        super().__init__(in_channels, out_channels, depth, shortcut, build_conv)
