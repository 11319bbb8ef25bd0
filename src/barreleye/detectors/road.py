"""`road`: its shipped neck and head, joined with DETR's backbone on first use."""

from collections.abc import Mapping

import safetensors.numpy

from barreleye.detectors.downloads import DETR_BACKBONE, fetch_detr_weights
from barreleye.detectors.partial_weights import JoinedModel, Tensors

NAME = "road"
BACKBONE = "network.backbone.body."


def _join(shipped: Tensors, metadata: Mapping[str, str]) -> Tensors:
    return shipped | {
        BACKBONE + name.removeprefix(DETR_BACKBONE): tensor
        for name, tensor in safetensors.numpy.load_file(fetch_detr_weights()).items()
        if name.startswith(DETR_BACKBONE)
    }


MODEL = JoinedModel(NAME, _join)
