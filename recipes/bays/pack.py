"""Write a trained bay classifier into the package.

python -m recipes.bays.pack RUN_DIRECTORY
"""

import io
import json
import sys
import warnings
from pathlib import Path

import numpy as np
import onnx
import safetensors.numpy
import torch
from onnx import numpy_helper
from safetensors.torch import load_file
from torch import Tensor, nn

from barreleye.detectors.bay_classifier import (
    LAYERS_KEY,
    MODEL,
    load_bay_classifier,
    read_stock_tensors,
)
from barreleye.detectors.downloads import YOLOX_NANO
from barreleye.files import write_file
from barreleye.models.pretrained import read_weights
from barreleye.models.yolox.official import iterate_official_layers
from barreleye.nn import ConvBlock
from barreleye.pipeline.bay_views import INPUT_SIDE
from barreleye.training.export import OPSET
from recipes.bays.network import BayNetwork


class InferenceNetwork(nn.Module):
    """Takes (B, H, W, 4) uint8 views, and averages the logits of each view and its mirror image."""

    def __init__(self, network: BayNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, views: Tensor) -> Tensor:
        images = views.permute(0, 3, 1, 2).float()
        features = self.network.extract_features(torch.cat([images, images.flip(3)]))
        return self.network.classify(*features).view(2, -1).mean(dim=0)


def fuse_batch_norms(model: nn.Module) -> None:
    """Replace each `ConvBlock` of `model` with a sequence of a convolution and SiLU."""
    for name, block in list(model.named_modules()):
        if isinstance(block, ConvBlock):
            block.conv.weight, block.conv.bias = map(nn.Parameter, block.fuse_weights())
            model.set_submodule(name, nn.Sequential(block.conv, nn.SiLU()))


def list_stock_layers(model: InferenceNetwork) -> list[str]:
    """Return the names in the fused `model` of YOLOX-nano's convolutions, in the official order."""
    stock = read_weights(YOLOX_NANO.fetch()).network
    names = {module: f"network.{name}.0" for name, module in stock.backbone.named_modules()}
    ordered_names = (names.get(layers[0]) for _, layers in iterate_official_layers(stock))
    return [name for name in ordered_names if name in dict(model.named_modules())]


@torch.no_grad()
def pack_classifier(run_directory: Path) -> None:
    model = InferenceNetwork(BayNetwork(YOLOX_NANO.fetch())).eval()
    model.network.load_state_dict(load_file(run_directory / "last.safetensors"))
    views = torch.randint(256, (8, INPUT_SIDE, INPUT_SIDE, 4), dtype=torch.uint8)
    expected_logits = model(views).numpy()
    fuse_batch_norms(model)
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            (views,),
            file,
            input_names=["views"],
            output_names=["logits"],
            dynamic_axes={"views": {0: "batch"}, "logits": {0: "batch"}},
            opset_version=OPSET,
            do_constant_folding=False,
            dynamo=False,
        )
    graph, layer_names = onnx.load_model_from_string(file.getvalue()), list_stock_layers(model)
    stock, differences = read_stock_tensors(layer_names), {}
    for tensor in graph.graph.initializer:
        difference = numpy_helper.to_array(tensor) - stock.get(tensor.name, 0)
        differences[tensor.name] = difference.astype(np.float16)
        tensor.ClearField("raw_data")
    write_file(MODEL.graph, graph.SerializeToString())
    metadata = {LAYERS_KEY: json.dumps(layer_names)}
    write_file(MODEL.tensors, safetensors.numpy.save(differences, metadata))
    error = np.abs(load_bay_classifier()(views.numpy())[0] - expected_logits).max()
    weight_count = sum(tensor.size for tensor in differences.values())
    byte_count = MODEL.graph.stat().st_size + MODEL.tensors.stat().st_size
    print(f"{weight_count:,} weights in {byte_count:,} bytes; largest logit error {error:.3f}")


if __name__ == "__main__":
    pack_classifier(Path(sys.argv[1]))
