"""Read ONNX files, and edit the graphs of barreleye's exports."""

import copy
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper
from onnx.checker import ValidationError

from barreleye import limits
from barreleye.detectors.decoding import STRIDES
from barreleye.errors import BarreleyeError, summarize_error
from barreleye.files import require_file
from barreleye.structures import ModelSpec
from barreleye.structures.spec import SPEC_KEY

INPUT = "images"
MAPS = tuple(f"map{stride}" for stride in STRIDES)  # names of the head's raw output maps
_PROMPT_NODE = "prompt"


def read_onnx(path: Path) -> onnx.ModelProto:
    """Load the ONNX model at `path` with its external weights, if it has any."""
    require_file(path, limits.MODEL_FILE_BYTES)
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        raise BarreleyeError(f"{path}: not an ONNX file, or truncated") from None
    if not model.graph.node:
        raise BarreleyeError(f"{path}: not an ONNX file, or truncated")
    try:
        # PyTorch's dynamo exporter writes the weights to a separate file. The onnx package rejects
        # locations outside the model's directory.
        onnx.load_external_data_for_model(model, str(path.absolute().parent))
    except (ValidationError, OSError, ValueError) as error:
        raise BarreleyeError(
            f"{path}: cannot read its external weights file: {summarize_error(error)}"
        ) from None
    return model


def require_dynamic(model: onnx.ModelProto, origin: object) -> None:
    """Raise an error if `model` is a static barreleye export, which has a fixed float input.

    `origin` identifies the model in the error message.
    """
    if all(value.type.tensor_type.elem_type != TensorProto.UINT8 for value in model.graph.input):
        raise BarreleyeError(
            f"{origin}: a static export is for other toolchains, and cannot be used here; "
            "pass the model that it was exported from"
        )


def read_embedded_spec(model: onnx.ModelProto, origin: object) -> ModelSpec | None:
    """Return the spec in `model`'s metadata, or None. `origin` identifies the model in errors."""
    for entry in model.metadata_props:
        if entry.key == SPEC_KEY:
            return ModelSpec.from_json(entry.value, origin)
    return None


def add_uint8_input(model: onnx.ModelProto, pixels: str, prompt: np.ndarray | None = None) -> None:
    """Replace `model`'s input, in place, with a uint8 NHWC input of dynamic size.

    Args:
        model: The model to modify.
        pixels: The name of the float NCHW tensor that the new input is converted to.
        prompt: A (1, 3, H, W) visual prompt, which is added only to inputs of exactly that size.
    """
    graph = model.graph
    preprocessing = [
        helper.make_node("Transpose", [INPUT], ["planes"], perm=[0, 3, 1, 2]),
        helper.make_node(
            "Cast", ["planes"], [pixels if prompt is None else "plain"], to=TensorProto.FLOAT
        ),
    ]
    if prompt is not None:
        preprocessing += _make_prompt_nodes(graph, prompt, pixels)
    nodes = [*preprocessing, *graph.node]
    del graph.node[:], graph.input[:], graph.value_info[:]
    graph.node.extend(nodes)
    shape: list[str | int] = ["batch", "height", "width", 3]
    graph.input.append(helper.make_tensor_value_info(INPUT, TensorProto.UINT8, shape))


def _make_prompt_nodes(
    graph: onnx.GraphProto, prompt: np.ndarray, pixels: str
) -> list[onnx.NodeProto]:
    constants: dict[str, np.ndarray] = {
        "prompt": prompt.astype(np.float32),
        "prompt.size": np.array(prompt.shape[2:], np.int64),
        "prompt.black": np.array(0, np.float32),
        "prompt.white": np.array(255, np.float32),
    }
    graph.initializer.extend(
        numpy_helper.from_array(array, name) for name, array in constants.items()
    )

    def make_branch(*nodes: onnx.NodeProto) -> onnx.GraphProto:
        name = nodes[-1].output[0]
        output = helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
        return helper.make_graph(nodes, name, [], [output])

    with_prompt = make_branch(
        helper.make_node("Add", ["plain", "prompt"], ["prompt.sum"]),
        helper.make_node("Clip", ["prompt.sum", "prompt.black", "prompt.white"], ["prompt.on"]),
    )
    without_prompt = make_branch(helper.make_node("Identity", ["plain"], ["prompt.off"]))
    return [
        helper.make_node("Shape", ["plain"], ["prompt.given"], "prompt.given", start=2),
        helper.make_node("Sub", ["prompt.given", "prompt.size"], ["prompt.gap"], "prompt.gap"),
        helper.make_node("ReduceL1", ["prompt.gap"], ["prompt.total"], "prompt.total"),
        helper.make_node(
            "Cast", ["prompt.total"], ["prompt.other"], "prompt.other", to=TensorProto.BOOL
        ),
        helper.make_node(
            "If",
            ["prompt.other"],
            ["prompt.any"],
            _PROMPT_NODE,
            then_branch=without_prompt,
            else_branch=with_prompt,
        ),
        # The Relu is a no-op. OpenVINO mishandles an If node that feeds a convolution directly.
        helper.make_node("Relu", ["prompt.any"], [pixels]),
    ]


def freeze_prompt_mode(model: onnx.ModelProto, enabled: bool) -> onnx.ModelProto:
    """Return a copy of `model` that adds its prompt always if `enabled`, and otherwise never.

    This replaces the If node that enables the prompt by input size.
    """
    result = copy.deepcopy(model)
    for index, node in enumerate(model.graph.node):
        if node.name == _PROMPT_NODE:
            branch = helper.get_node_attr_value(node, "else_branch" if enabled else "then_branch")
            identity = helper.make_node("Identity", [branch.output[0].name], node.output)
            del result.graph.node[index:]
            result.graph.node.extend([*branch.node, identity, *model.graph.node[index + 1 :]])
    drop_unused(result.graph)
    return result


def find_last_convolutions(graph: onnx.GraphProto) -> set[str]:
    """Return the output names of the convolutions that have no convolution downstream."""
    output_names, upstream = set[str](), set[str]()
    for node in reversed(graph.node):
        if node.op_type == "Conv" and node.output[0] not in upstream:
            output_names.add(node.output[0])
        if node.op_type == "Conv" or upstream.intersection(node.output):
            upstream.update(node.input)
    return output_names


def strip_decoding(model: onnx.ModelProto, origin: object) -> onnx.ModelProto:
    """Return a copy of a barreleye export without its decoding nodes.

    The copy outputs the head's raw map for each stride. `origin` identifies the model in errors.
    """
    tensors = {name for node in model.graph.node for name in node.output}
    maps = MAPS if tensors.issuperset(MAPS) else _find_unnamed_maps(model.graph)
    if len(maps) != len(STRIDES):
        raise BarreleyeError(
            f"{origin}: the head was modified after export: "
            f"expected {len(STRIDES)} output maps, found {len(maps)}"
        )
    result = copy.deepcopy(model)
    set_graph_outputs(result.graph, maps)
    return result


def _find_unnamed_maps(graph: onnx.GraphProto) -> Sequence[str]:
    """Return the output maps of an export from version 0.2, which did not name them.

    Each map is the concatenation of the last convolutions of one pyramid level.
    """
    convolution_outputs = find_last_convolutions(graph)
    return [
        node.output[0]
        for node in graph.node
        if node.op_type == "Concat" and convolution_outputs.issuperset(node.input)
    ]


def set_graph_outputs(graph: onnx.GraphProto, names: Sequence[str]) -> None:
    """Make the (B, C, H, W) tensors `names` the outputs of `graph`, and remove unused nodes."""
    del graph.output[:]
    shape = ["batch", None, None, None]
    graph.output.extend(
        helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in names
    )
    drop_unused(graph)


def drop_unused(graph: onnx.GraphProto) -> None:
    """Remove the nodes and initializers of `graph` that no output depends on, in place."""
    dependencies = {output.name for output in graph.output}
    # Entries are deleted by index, because rebuilding a repeated field copies all of the weights.
    for index, node in reversed(list(enumerate(graph.node))):
        if dependencies.isdisjoint(node.output):
            del graph.node[index]
            continue
        branches = [inner for attribute in node.attribute for inner in attribute.g.node]
        for consumer in (node, *branches):
            dependencies.update(consumer.input)
    for index, tensor in reversed(list(enumerate(graph.initializer))):
        if tensor.name not in dependencies:
            del graph.initializer[index]
    del graph.value_info[:]
