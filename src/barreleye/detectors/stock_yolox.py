"""Read the weights of official YOLOX ONNX files, and rewrite the graphs for any input size."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from barreleye.detectors.decoding import STRIDES, Decoder
from barreleye.detectors.family import Family
from barreleye.detectors.model_file import InputFormat, ModelFile
from barreleye.detectors.network import make_third_party_spec
from barreleye.detectors.onnx_files import add_uint8_input, set_graph_outputs
from barreleye.errors import BarreleyeError
from barreleye.structures import ModelSpec
from barreleye.structures.classes import COCO_NAMES

_VARIANT_BY_STEM_WIDTH = {16: "nano", 24: "tiny", 32: "s", 48: "m", 64: "l", 80: "x"}


def convert_focus_kernel(weight: np.ndarray) -> np.ndarray:
    """Fuse YOLOX's Focus (space-to-depth) layer and its convolution into one convolution.

    `weight` is the (C, 12, 3, 3) kernel for BGR input. Return the equivalent (C, 3, 6, 6) kernel
    for RGB input, to be applied with stride 2.
    """
    # Focus orders its 12 channels by column parity, then row parity, then color.
    phases = weight.reshape(-1, 2, 2, 3, 3, 3)[:, :, :, ::-1]
    return np.ascontiguousarray(phases.transpose(0, 3, 4, 2, 5, 1).reshape(-1, 3, 6, 6))


def make_stock_spec(stem_width: int, class_count: int, origin: object) -> ModelSpec:
    """Return the spec of the YOLOX variant whose stem has `stem_width` output channels.

    80 classes are assumed to be COCO's; any other `class_count` gets numeric class names.
    `origin` identifies the model in error messages.
    """
    if stem_width not in _VARIANT_BY_STEM_WIDTH:
        raise BarreleyeError(
            f"{origin}: expected a YOLOX stem width in {list(_VARIANT_BY_STEM_WIDTH)} (nano to x), "
            f"got {stem_width}"
        )
    names = COCO_NAMES if class_count == len(COCO_NAMES) else map(str, range(class_count))
    return make_third_party_spec(f"yolox-{_VARIANT_BY_STEM_WIDTH[stem_width]}", tuple(names))


class StockGraph:
    """The parsed graph of an official YOLOX ONNX file. `origin` identifies it in errors.

    Tensor names differ between exports, so layers are identified by the graph's topology.
    """

    def __init__(self, model: onnx.ModelProto, origin: object) -> None:
        self._model = model
        graph = model.graph
        self._tensors = {tensor.name: tensor for tensor in graph.initializer}
        self._producers = {name: node for node in graph.node for name in node.output}
        try:
            self._levels = self._find_level_outputs()
            self._convolutions = self._sort_convolutions()
            stem, classes = (self._tensors[self._convolutions[index].input[1]] for index in (0, -1))
            is_yolox = list(stem.dims[1:]) == [12, 3, 3]
        except KeyError, IndexError, StopIteration, RecursionError:
            is_yolox = False
        if not is_yolox:
            raise BarreleyeError(f"{origin}: expected an ONNX file exported by barreleye or YOLOX")
        self.spec = make_stock_spec(stem.dims[0], classes.dims[0], origin)

    def _find_level_outputs(self) -> list[str]:
        """Return the name of each stride's concatenated box, objectness and class tensor."""
        concats = [
            node.output[0]
            for node in self._model.graph.node
            if node.op_type == "Concat"
            and [self._producers.get(name, node).op_type for name in node.input]
            == ["Conv", "Sigmoid", "Sigmoid"]
        ]
        if len(concats) != len(STRIDES):
            raise KeyError("levels")
        return concats

    def _sort_convolutions(self) -> list[onnx.NodeProto]:
        """Return the convolutions in depth-first post-order, starting from the outputs."""
        order, visited = [], set()
        stack = [(name, False) for name in reversed(self._levels)]
        while stack:
            name, are_inputs_visited = stack.pop()
            if are_inputs_visited:
                order.append(self._producers[name])
            elif name in self._producers and name not in visited:
                visited.add(name)
                stack.append((name, True))
                stack.extend(
                    (input_name, False) for input_name in reversed(self._producers[name].input)
                )
        return [node for node in order if node.op_type == "Conv"]

    def get_weights(self) -> list[list[np.ndarray]]:
        """Return each convolution's kernel and bias, in depth-first post-order from the outputs."""
        return [
            [
                numpy_helper.to_array(self._tensors[name])
                for name in node.input[1:]
                if name in self._tensors
            ]
            for node in self._convolutions
        ]

    def build_dynamic_model(self) -> onnx.ModelProto:
        """Return a copy that takes uint8 RGB of any size and outputs one raw map per stride."""
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        graph, focus = model.graph, self._convolutions[0]
        kernel = convert_focus_kernel(numpy_helper.to_array(self._tensors[focus.input[1]]))
        graph.initializer.append(numpy_helper.from_array(kernel, "stem.kernel"))
        inputs = ["pixels", "stem.kernel", *focus.input[2:]]
        stem = helper.make_node("Conv", inputs, focus.output, strides=[2, 2], pads=[2] * 4)
        next(node for node in graph.node if node.output == focus.output).CopyFrom(stem)
        for concat in (node for node in graph.node if node.output[0] in self._levels):
            concat.input[1:] = [self._producers[sigmoid].input[0] for sigmoid in concat.input[1:]]
        set_graph_outputs(graph, self._levels)
        add_uint8_input(model, "pixels")
        return model


def _parse_graph(file: ModelFile) -> StockGraph:
    assert file.graph
    return StockGraph(file.graph, file.path)


def _is_yolox_file(file: ModelFile) -> bool:
    try:
        return file.graph is not None and len(file.inputs) == 1 and bool(_parse_graph(file))
    except BarreleyeError:
        return False


def _make_decoder(file: ModelFile) -> Decoder:
    """Return the decoder for `file`.

    YOLOX files contain no class names. A fine-tuned model uses its sidecar YAML file, or class ids.
    """
    spec = _parse_graph(file).spec
    if spec.classes != COCO_NAMES or len(file.metadata.classes) == len(COCO_NAMES):
        spec = spec.model_copy(update={"classes": file.get_class_names(len(spec.classes))})
    return Decoder(spec)


FAMILY = Family(
    "yolox",
    _is_yolox_file,
    lambda _: InputFormat(),
    _make_decoder,
    lambda file, _: _parse_graph(file).build_dynamic_model(),
)
