"""Convert an export to static shapes and a float input, as embedded toolchains require."""

import copy
import io
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper

from barreleye.detectors.onnx_files import INPUT, MAPS, drop_unused, strip_decoding
from barreleye.detectors.ray_branch import RAY_BRANCH_INPUTS, RAY_BRANCH_OUTPUT
from barreleye.detectors.runtime import open_session
from barreleye.geometry.letterbox import Size

# Operators that embedded toolchains often lack, with the part of a model that needs each.
_OFTEN_UNSUPPORTED = {
    "GridSample": "from deformable convolution; train without `deformable`",
    "MatMul": "from deformable convolution or a transformer",
    "HardSwish": "from coordinate attention; train without `coordinate_attention`",
    **dict.fromkeys(("LayerNormalization", "Erf", "Softmax"), "from a transformer backbone"),
    **dict.fromkeys(("Gather", "ScatterND", "Where", "Expand"), "indexing"),
}


def make_static(model: onnx.ModelProto, canvas: Size) -> onnx.ModelProto:
    """Return a copy of `model` with static shapes and a (1, 3, H, W) float32 input.

    Args:
        model: An export with a uint8 input, after `freeze_prompt_mode`.
        canvas: The input's width and height in pixels, both multiples of 32.
    """
    model = copy.deepcopy(model)
    graph = model.graph
    cast = next(node for node in graph.node if node.input[:1] == ["planes"])
    cast.CopyFrom(helper.make_node("Identity", [INPUT], cast.output))
    shape = [1, 3, canvas[1], canvas[0]]
    graph.input[0].CopyFrom(helper.make_tensor_value_info(INPUT, TensorProto.FLOAT, shape))
    drop_unused(graph)
    model = fold_constants(model)
    declare_output_shapes(model)
    return model


def declare_output_shapes(model: onnx.ModelProto) -> None:
    """Run the static `model` once, and declare each output's dtype and shape in place."""
    tensors = _run_on_noise(model)
    for output in model.graph.output:
        array = tensors[output.name]
        data_type = helper.np_dtype_to_tensor_dtype(array.dtype)
        output.CopyFrom(helper.make_tensor_value_info(output.name, data_type, array.shape))


def fold_constants(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy of `model` with constants and batch norms folded, in standard operators."""
    model, output_count = copy.deepcopy(model), len(model.graph.output)
    # The optimizer may remove any intermediate tensor, and barreleye finds these by name.
    tensor_names = {name for node in model.graph.node for name in node.output}
    tensor_names -= {output.name for output in model.graph.output}
    model.graph.output.extend(
        helper.make_empty_tensor_value_info(name)
        for name in (*MAPS, *RAY_BRANCH_INPUTS, RAY_BRANCH_OUTPUT)
        if name in tensor_names
    )
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as temp_directory:
        options.optimized_model_filepath = str(path := Path(temp_directory, "model.onnx"))
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        folded = onnx.load_model_from_string(path.read_bytes())
    del folded.graph.output[output_count:]
    del folded.opset_import[:]  # ONNX Runtime lists every domain that it knows.
    folded.opset_import.extend(model.opset_import)
    return folded


def build_embedded_graph(model: onnx.ModelProto, canvas: Size, origin: object) -> onnx.ModelProto:
    """Return a static copy of `model` whose outputs are the head's maps, without decoding.

    `model` and `canvas` are as for `make_static`. `origin` identifies the model in errors.
    """
    model = make_static(strip_decoding(model, origin), canvas)
    graph = model.graph
    # Exports of version 0.2 have unnamed maps. The map with the most rows has the smallest stride.
    graph.output.sort(key=lambda output: -output.type.tensor_type.shape.dim[2].dim_value)
    new_names = {output.name: name for output, name in zip(graph.output, MAPS, strict=True)}
    for node in graph.node:
        node.output[:] = [new_names.get(name, name) for name in node.output]
    for output in graph.output:
        output.name = new_names[output.name]
    return model


def _run_on_noise(model: onnx.ModelProto) -> dict[str, np.ndarray]:
    """Return a seeded random input of the static `model` and its outputs, by tensor name."""
    shape = [dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim]
    pixels = np.random.default_rng(0).integers(0, 256, shape).astype(np.float32)
    outputs = open_session(model, "the export", "onnxruntime")(pixels)
    output_names = (output.name for output in model.graph.output)
    return {INPUT: pixels} | dict(zip(output_names, outputs, strict=True))


def serialize_sample(model: onnx.ModelProto) -> bytes:
    """Return an `.npz` file with one input of the static `model` and its outputs, by name."""
    file = io.BytesIO()
    np.savez_compressed(file, allow_pickle=False, **_run_on_noise(model))
    return file.getvalue()


def describe_operators(model: onnx.ModelProto) -> list[str]:
    """Return one line per operator: its name, its count, and a note if toolchains often lack it."""
    counts = sorted(Counter(node.op_type for node in model.graph.node).items())
    notes = {
        name: f"  # boards often lack this: {reason}" for name, reason in _OFTEN_UNSUPPORTED.items()
    }
    return [f"{name} {count}{notes.get(name, '')}" for name, count in counts]
