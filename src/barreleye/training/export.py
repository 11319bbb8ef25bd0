"""Exporting a model as one ONNX file that holds its prompt and its spec."""

import copy
import io
import warnings
from contextlib import nullcontext

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from barreleye.detectors.onnx_files import MAPS, add_uint8_input, freeze_prompt_mode
from barreleye.detectors.ray_branch import RAY_BRANCH_INPUTS, RAY_BRANCH_OUTPUT
from barreleye.detectors.runtime import open_session
from barreleye.errors import BarreleyeError, summarize_error
from barreleye.models.model import DetectionModel
from barreleye.models.network import DetectionNetwork
from barreleye.models.registry import get_family
from barreleye.structures.spec import SPEC_KEY

OPSET = 17

_OUTPUT_NAMES = {"centers": "centres"}  # the ONNX file's documented spelling
_RAY_BRANCH_TENSORS = (*RAY_BRANCH_INPUTS, RAY_BRANCH_OUTPUT)


class _DecodingNetwork(nn.Module):
    """Returns the decoded tensors and then the intermediate ones, by their ONNX names."""

    def __init__(self, network: DetectionNetwork) -> None:
        super().__init__()
        self.network = network

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        outputs = self.network(pixels)
        intermediates = dict(zip(MAPS, outputs.maps, strict=True))

        def store_branch_tensors(_: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
            intermediates.update(zip(_RAY_BRANCH_TENSORS, (*inputs, output), strict=True))

        branch = self.network.head.ray_branch
        with branch.register_forward_hook(store_branch_tensors) if branch else nullcontext():
            decoded = self.network.decode(outputs)
        return {_OUTPUT_NAMES.get(name, name): decoded[name] for name in decoded} | intermediates


def require_exportable(model: DetectionModel) -> None:
    """Check before training that tracing does not fix the input size, as some backbones do."""
    name = model.spec.architecture.name
    if not get_family(name).verify_export:
        return
    image = np.random.default_rng(0).integers(0, 256, (160, 256, 3), np.uint8)
    try:
        with torch.no_grad():
            pixels = torch.from_numpy(image).permute(2, 0, 1)[None].float()
            expected = model.decode(model.network.eval()(pixels))["boxes"][0].numpy()
        graph = onnx.load_model_from_string(export_onnx(model))
        actual = open_session(freeze_prompt_mode(graph, False), name)(image[None])[0][0]
        if np.allclose(actual, expected, 1e-2, 1e-1):
            return
        reason = "its ONNX export gives other results"
    except Exception as error:  # whatever a backbone raises at an unsupported size
        reason = summarize_error(error)
    raise BarreleyeError(f"{name} does not work at every image size: {reason}")


def export_onnx(model: DetectionModel, fold_constants: bool = True) -> bytes:
    """Without `fold_constants`, the initializers are the model's tensors, under their names."""
    network = _DecodingNetwork(copy.deepcopy(model.network).cpu().float())
    example = torch.zeros(1, 3, 64, 96)
    tensors = network.eval().requires_grad_(False)(example)
    outputs = {
        name: value for name, value in tensors.items() if name not in MAPS + _RAY_BRANCH_TENSORS
    }
    dynamic_axes = {name: {0: "batch", 1: "cells"} for name in outputs}
    file = io.BytesIO()
    # The tracing exporter takes a second, where the dynamo exporter takes most of a minute.
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network,
            (example,),
            file,  # type: ignore[arg-type]
            input_names=["pixels"],
            output_names=list(tensors),
            dynamic_axes={"pixels": {0: "batch", 2: "height", 3: "width"}, **dynamic_axes},
            opset_version=OPSET,
            do_constant_folding=fold_constants,
            dynamo=False,
        )
    graph = onnx.load_model_from_string(file.getvalue())
    del graph.graph.output[len(outputs) :]  # the intermediate tensors keep their names
    for output, value in zip(graph.graph.output, outputs.values(), strict=True):
        output.type.tensor_type.shape.dim[2].dim_value = value.shape[2]
    prompt = model.prompt.render().detach().float().cpu().numpy() if model.prompt else None
    add_uint8_input(graph, "pixels", prompt)
    graph.producer_name = "barreleye"
    graph.metadata_props.add(key=SPEC_KEY, value=model.spec.model_dump_json())
    return graph.SerializeToString()
