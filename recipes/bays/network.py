"""The bay classifier's network: the first stages of YOLOX-nano, and a head that pools the bay."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from barreleye.models.pretrained import read_weights
from barreleye.nn import ConvBlock

MAP_STRIDE = 4
_HEAD_CHANNELS = 88


class BayOutputs(NamedTuple):
    logits: Tensor  # (B,): whether the masked bay is occupied
    logit_maps: Tensor  # (B, H / MAP_STRIDE, W / MAP_STRIDE): the same for each pixel's bay


class BayNetwork(nn.Module):
    """Takes (B, 4, H, W) uint8 images: RGB, and the bay's mask. Starts from the YOLOX-nano file."""

    def __init__(self, stock_path: Path) -> None:
        super().__init__()
        backbone, channels = read_weights(stock_path).network.backbone, _HEAD_CHANNELS
        self.stem, self.stages = backbone.stem, backbone.stages[:3]
        conv = self.stem.conv  # gains an input channel for the mask, with zero weights
        conv.weight, conv.in_channels = nn.Parameter(functional.pad(conv.weight, [0] * 5 + [1])), 4
        self.downsample = ConvBlock(64 + 1, 64, 3, 2)
        self.merge = ConvBlock(64 + 128 + 1, channels)
        self.blocks = nn.ModuleList(ConvBlock(channels, channels, 3) for _ in range(2))
        self.classifier = nn.Sequential(nn.Linear(2 * channels, 64), nn.SiLU(), nn.Linear(64, 1))
        self.map_predictor = nn.Conv2d(channels, (16 // MAP_STRIDE) ** 2, 1)

    def forward(self, images: Tensor) -> BayOutputs:
        features, mask = self.extract_features(images)
        logit_maps = functional.pixel_shuffle(self.map_predictor(features), 16 // MAP_STRIDE)
        return BayOutputs(self.classify(features, mask), logit_maps[:, 0])

    def extract_features(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the head's features and the mask from 0 to 1, both at stride 16."""
        colors, mask = images.float().split([3, 1], dim=1)
        # Normalizing the contrast of each view makes night and fog resemble daylight.
        colors = colors - colors.mean((1, 2, 3), keepdim=True)
        colors = 114 + colors * (55 / (colors.abs().mean((1, 2, 3), keepdim=True) + 10))
        pixels = torch.cat([colors, mask], dim=1).contiguous(memory_format=torch.channels_last)
        p3 = self.stages[1](self.stages[0](self.stem(pixels)))
        mask8 = functional.avg_pool2d(mask, 8) / 255
        mask16 = functional.avg_pool2d(mask8, 2)
        downsampled = self.downsample(torch.cat([p3, 4 * mask8], dim=1))
        features = self.merge(torch.cat([downsampled, self.stages[2](p3), 4 * mask16], dim=1))
        for block in self.blocks:
            features = features + block(features)
        return features, mask16

    def classify(self, features: Tensor, mask: Tensor) -> Tensor:
        bay_means = (features * mask).mean((2, 3)) / (mask.mean((2, 3)) + 1e-3)
        return self.classifier(torch.cat([bay_means, features.mean((2, 3))], dim=1))[:, 0]
