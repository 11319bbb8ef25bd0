"""PyTorch layers and losses of the two papers. Depends on torch and torchvision only.

Feature maps are NCHW. Inputs are not modified, gradients reach them, and every floating-point
dtype works. A wrong shape raises `ValueError`. docs/nn.md maps each equation to its function.
"""

from barreleye.nn.attention import CoordinateAttention
from barreleye.nn.blocks import C3, ConvBlock
from barreleye.nn.box_iou import EIoULoss, compute_box_iou
from barreleye.nn.circle_iou import (
    CircleGIoULoss,
    compute_circle_giou,
    compute_circle_intersection,
    compute_circle_iou,
)
from barreleye.nn.deformable import DCBS, DCNC3, apply_deformable_conv
from barreleye.nn.prompt import VisualPrompt
from barreleye.nn.regularization import L2SPRegularizer
from barreleye.nn.slim_neck import GSCSP, GSBottleneck, GSConv

__all__ = [
    "C3",
    "DCBS",
    "DCNC3",
    "GSCSP",
    "CircleGIoULoss",
    "ConvBlock",
    "CoordinateAttention",
    "EIoULoss",
    "GSBottleneck",
    "GSConv",
    "L2SPRegularizer",
    "VisualPrompt",
    "apply_deformable_conv",
    "compute_box_iou",
    "compute_circle_giou",
    "compute_circle_intersection",
    "compute_circle_iou",
]
