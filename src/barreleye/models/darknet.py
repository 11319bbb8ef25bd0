"""The CSPDarknet backbone of YOLOX and YOLOv5."""

from collections.abc import Sequence

from torch import Tensor, nn

from barreleye.models.layers import SPPF, SeparableBlock
from barreleye.nn import C3, DCNC3, ConvBlock, CoordinateAttention
from barreleye.nn.blocks import ConvFactory
from barreleye.structures import Architecture


class CSPDarknet(nn.Module):
    """Returns maps at strides 8, 16 and 32, with 4, 8 and 16 times `stem_channels`.

    YOLOX has its SPPF before the last C3. YOLOv5, with `pool_last`, has it after.
    """

    def __init__(
        self,
        stem_channels: int,
        depths: Sequence[int],
        architecture: Architecture,
        separable: bool = False,
        pool_last: bool = False,
    ) -> None:
        super().__init__()
        self.out_channels = tuple(factor * stem_channels for factor in (4, 8, 16))
        self.stem = ConvBlock(3, stem_channels, 6, 2)  # equivalent to Focus, and faster
        self.stages = nn.ModuleList()
        conv_factory: ConvFactory = SeparableBlock if separable else ConvBlock
        for index, depth in enumerate(depths):
            channels, is_last = stem_channels * 2 ** (index + 1), index == len(depths) - 1
            downsample = conv_factory(channels // 2, channels, 3, 2)
            shortcut = pool_last or not is_last
            layers: list[nn.Module] = [
                DCNC3(channels, channels, depth, shortcut, separable)
                if index and architecture.deformable
                else C3(channels, channels, depth, shortcut, conv_factory)
            ]
            if is_last:
                layers.insert(1 if pool_last else 0, SPPF(channels))
            self.stages.append(nn.Sequential(downsample, *layers))
        self.attention = (
            CoordinateAttention(self.out_channels[-1])
            if architecture.coordinate_attention
            else nn.Identity()
        )

    def forward(self, pixels: Tensor) -> list[Tensor]:
        maps = [self.stem(pixels)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        return [maps[2], maps[3], self.attention(maps[4])]
