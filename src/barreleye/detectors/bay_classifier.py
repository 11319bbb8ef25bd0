"""The bay classifier's model. Only its difference from YOLOX-nano is bundled."""

import json
from collections.abc import Mapping, Sequence

import numpy as np

from barreleye.detectors.downloads import YOLOX_NANO, DownloadError
from barreleye.detectors.onnx_files import read_onnx
from barreleye.detectors.partial_weights import JoinedModel, Tensors
from barreleye.detectors.runtime import Backend, Session
from barreleye.detectors.stock_yolox import StockGraph, convert_focus_kernel
from barreleye.progress import log

LAYERS_KEY = "barreleye.layers"  # in the metadata: the names of YOLOX-nano's first convolutions


def read_stock_tensors(layer_names: Sequence[str]) -> Tensors:
    """Return the fused weights of YOLOX-nano's first convolutions, under `layer_names`."""
    path = YOLOX_NANO.fetch()
    weights = StockGraph(read_onnx(path), path).get_weights()
    # The fourth input channel is the bay's mask.
    weights[0][0] = np.pad(convert_focus_kernel(weights[0][0]), [(0, 0), (0, 1), (0, 0), (0, 0)])
    return {
        f"{name}.{key}": tensor
        for name, tensors in zip(layer_names, weights, strict=False)
        for key, tensor in zip(("weight", "bias"), tensors, strict=True)
    }


def _add_stock_tensors(differences: Tensors, metadata: Mapping[str, str]) -> Tensors:
    stock = read_stock_tensors(json.loads(metadata[LAYERS_KEY]))
    return {name: stock.get(name, 0) + difference for name, difference in differences.items()}


MODEL = JoinedModel("bays", _add_stock_tensors)


def load_bay_classifier() -> Session | None:
    """Return a session from (N, 64, 64, 4) uint8 views to (N,) logits of occupancy.

    Returns None, with a warning, if YOLOX-nano cannot be downloaded.
    """
    try:
        path = MODEL.onnx()
    except DownloadError as error:
        log.warning("%s. Without the bay classifier, only tracks determine bay states.", error)
        return None
    return Session(read_onnx(path), path, Backend("onnxruntime", "cpu"), use_all_cores=False)
