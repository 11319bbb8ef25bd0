"""Necks: a PAFPN for YOLOX and YOLOv5, and an FPN for `road`. P3 to P5 have strides 8 to 32."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from barreleye.nn import ConvBlock
from barreleye.nn.blocks import ConvFactory

_FPN_DROPOUT = 0.1  # of the backbone's channels, which are frozen and overfit on few images


class PAFPN(nn.Module):
    """Path aggregation FPN: top-down, then bottom-up. Inputs and outputs have `channels`.

    `stage_factory(in_channels, out_channels)` builds the block after each concatenation.
    """

    def __init__(
        self,
        channels: Sequence[int],
        stage_factory: Callable[[int, int], nn.Module],
        downsample_factory: ConvFactory,
        reduce_factory: ConvFactory = ConvBlock,
    ) -> None:
        super().__init__()
        p3, p4, p5 = channels
        self.reduce_p5 = reduce_factory(p5, p4, 1, 1)
        self.top_down_p4 = stage_factory(2 * p4, p4)
        self.reduce_p4 = reduce_factory(p4, p3, 1, 1)
        self.top_down_p3 = stage_factory(2 * p3, p3)
        self.downsample_p3 = downsample_factory(p3, p3, 3, 2)
        self.bottom_up_p4 = stage_factory(2 * p3, p4)
        self.downsample_p4 = downsample_factory(p4, p4, 3, 2)
        self.bottom_up_p5 = stage_factory(2 * p4, p5)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        p5 = self.reduce_p5(maps[2])
        p4 = self.reduce_p4(self.top_down_p4(torch.cat([_upsample(p5), maps[1]], dim=1)))
        p3 = self.top_down_p3(torch.cat([_upsample(p4), maps[0]], dim=1))
        p4 = self.bottom_up_p4(torch.cat([self.downsample_p3(p3), p4], dim=1))
        p5 = self.bottom_up_p5(torch.cat([self.downsample_p4(p4), p5], dim=1))
        return [p3, p4, p5]


def _upsample(x: Tensor, mode: str = "nearest") -> Tensor:
    return functional.interpolate(x, scale_factor=2.0, mode=mode)


class FPN(nn.Module):
    """Top-down feature pyramid. All three output maps have `channels` channels."""

    def __init__(self, in_channels: Sequence[int], channels: int) -> None:
        super().__init__()
        self.dropout = nn.Dropout2d(_FPN_DROPOUT)
        self.lateral_p3 = ConvBlock(in_channels[0], channels)
        self.lateral_p4 = ConvBlock(in_channels[1], 2 * channels)
        self.lateral_p5 = ConvBlock(in_channels[2], 4 * channels)
        self.smooth_p5 = ConvBlock(4 * channels, 2 * channels, 3)
        self.smooth_p4 = ConvBlock(2 * channels, 2 * channels, 3)
        self.reduce_p4 = ConvBlock(2 * channels, channels)
        self.smooth_p3 = ConvBlock(channels, channels, 3)
        self.output_p4 = ConvBlock(2 * channels, channels)
        self.output_p5 = ConvBlock(2 * channels, channels, 3)

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        p3, p4, p5 = map(self.dropout, maps)
        p5 = self.smooth_p5(self.lateral_p5(p5))
        p4 = self.smooth_p4(self.lateral_p4(p4) + _upsample(p5, "bilinear"))
        p3 = self.smooth_p3(self.lateral_p3(p3) + _upsample(self.reduce_p4(p4), "bilinear"))
        return [p3, self.output_p4(p4), self.output_p5(p5)]


class _ChannelNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class Adapters(nn.Module):
    """An optional layer norm and a 1x1 block for each level, from `in_channels` to the neck's.

    They are not pretrained, so they are part of the neck, and train when the backbone is frozen.
    """

    def __init__(
        self, in_channels: Sequence[int], out_channels: Sequence[int], layer_norm: bool
    ) -> None:
        super().__init__()
        self.levels = nn.ModuleList(
            nn.Sequential(
                *([_ChannelNorm(source)] if layer_norm else []),
                *([ConvBlock(source, target)] if source != target else []),
            )
            for source, target in zip(in_channels, out_channels, strict=True)
        )

    def forward(self, maps: Sequence[Tensor]) -> list[Tensor]:
        return [level(x) for level, x in zip(self.levels, maps, strict=True)]
