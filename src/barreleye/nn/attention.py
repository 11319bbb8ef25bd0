"""Coordinate attention."""

import torch
from torch import Tensor, nn

from barreleye.nn.validation import check_minimum, check_shape


class CoordinateAttention(nn.Module):
    """Scale each channel by a gate for its row and a gate for its column.

        z = Hardswish(BatchNorm(Conv(concat(mean_over_width(x), mean_over_height(x)))))
        y(i, j) = x(i, j) * 2 sigmoid(Conv_h(z))(i) * 2 sigmoid(Conv_w(z))(j)

    z has max(8, channels / 32) channels. Conv_h and Conv_w are initialized to zero, so with the
    factors of 2 a new layer is the identity, and can be inserted into a pretrained network.
    As used in Wang and Fang, "Vehicle Detection Algorithm Based on Fisheye Camera in Parking
    Environment", which gives it no equation number.

    Shape:
        (N, channels, H, W) to the same

    Example:
        >>> x = torch.rand(2, 16, 10, 12)
        >>> torch.equal(CoordinateAttention(16)(x), x)
        True
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        check_minimum(1, channels=channels)
        hidden_channels = max(8, channels // 32)
        self.squeeze = nn.Sequential(
            nn.Conv2d(channels, hidden_channels, 1),
            nn.BatchNorm2d(hidden_channels, 1e-3),
            nn.Hardswish(),
        )
        self.conv_h = nn.Conv2d(hidden_channels, channels, 1)
        self.conv_w = nn.Conv2d(hidden_channels, channels, 1)
        for parameter in (*self.conv_h.parameters(), *self.conv_w.parameters()):
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        check_shape("x", x, "N", self.conv_h.out_channels, "H", "W")
        height = x.shape[2]
        pooled = self.squeeze(torch.cat([x.mean(dim=3), x.mean(dim=2)], dim=2)[..., None])
        row_gates = self.conv_h(pooled[:, :, :height]).sigmoid()
        column_gates = self.conv_w(pooled[:, :, height:]).sigmoid().transpose(2, 3)
        return x * (4 * row_gates * column_gates)
