"""`overhead`: YOLOX-nano, fine-tuned for the upright views. Only the difference ships."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from barreleye.detectors.downloads import YOLOX_NANO
from barreleye.detectors.onnx_files import read_onnx
from barreleye.detectors.partial_weights import JoinedModel, Tensors
from barreleye.detectors.stock_yolox import StockGraph, convert_focus_kernel
from barreleye.structures.classes import COCO_NAMES

NAME = "overhead"
CLASSES = ("person", "bicycle", "car", "motorcycle", "bus", "truck")
LAYERS_KEY = "barreleye.layers"  # in the metadata: our layers for each of the stock convolutions
_NORM_EPSILON = 1e-3


def stock_tensors(stock: Path, layers: Sequence[Sequence[str]]) -> Tensors:
    """YOLOX-nano's weights under our tensors' names, as fine-tuning starts from them."""
    tensors: Tensors = {}
    weights = StockGraph(read_onnx(stock), stock).get_weights()
    for at, (names, (kernel, bias)) in enumerate(zip(layers, weights, strict=True)):
        if names[0].endswith(".conv"):
            kernel = convert_focus_kernel(kernel) if at == 0 else kernel
            tensors |= _unfolded(names[0].removesuffix(".conv"), kernel, bias)
            continue
        if names[0].endswith(".classes"):
            kept = [COCO_NAMES.index(name) for name in CLASSES]
            kernel, bias = kernel[kept], bias[kept]
        for key, whole in (("weight", kernel), ("bias", bias)):
            parts = zip(names, np.split(whole, len(names)), strict=True)
            tensors |= {f"{name}.{key}": part for name, part in parts}
    return tensors


def _unfolded(block: str, kernel: np.ndarray, bias: np.ndarray) -> Tensors:
    """A convolution with unit kernels and a batch norm, as `ConvBlock.load_folded` makes them."""
    length = np.linalg.norm(kernel.reshape(len(kernel), -1), axis=1)
    length = length.clip(1e-4, 0.9 * _NORM_EPSILON**-0.5)
    return {
        f"{block}.conv.weight": kernel / length[:, None, None, None],
        f"{block}.norm.running_var": length**-2 - _NORM_EPSILON,
        f"{block}.norm.running_mean": -bias / length,
        f"{block}.norm.weight": np.ones_like(bias),
        f"{block}.norm.bias": np.zeros_like(bias),
    }


def _join(differences: Tensors, metadata: Mapping[str, str]) -> Tensors:
    """The frozen layers have no difference, and the rays no stock weights."""
    stock = stock_tensors(YOLOX_NANO.fetch(), json.loads(metadata[LAYERS_KEY]))
    return stock | {name: stock.get(name, 0) + change for name, change in differences.items()}


MODEL = JoinedModel(NAME, _join)
