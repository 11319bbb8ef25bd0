"""YOLOv5 in two sizes, with each of the parking paper's layers as an option."""

from functools import partial

from barreleye.models.darknet import CSPDarknet
from barreleye.models.necks import PAFPN
from barreleye.models.network import DetectionNetwork
from barreleye.models.yolov5.head import Yolov5Head
from barreleye.nn import C3, GSCSP, ConvBlock, GSConv
from barreleye.structures import Architecture

STEM_CHANNELS = {"yolov5-n": 16, "yolov5-s": 32}


def build_yolov5(architecture: Architecture, class_count: int) -> DetectionNetwork:
    stem_channels = STEM_CHANNELS[architecture.name]
    backbone = CSPDarknet(stem_channels, (1, 2, 3, 1), architecture, pool_last=True)
    if architecture.slim_neck:
        neck = PAFPN(backbone.out_channels, GSCSP, GSConv, GSConv)
    else:
        neck = PAFPN(backbone.out_channels, partial(C3, shortcut=False), ConvBlock)
    head = Yolov5Head(backbone.out_channels, architecture, class_count)
    return DetectionNetwork(backbone, neck, head, pixel_divisor=255)
