"""Post-training int8 quantization of convolutions, as QuantizeLinear and DequantizeLinear pairs.

One scale must serve all channels of an activation, and in small networks their ranges differ by a
factor of 100. Each activation's channels are therefore equalized first, as in SmoothQuant, and
the weights absorb the inverse.

ONNX Runtime's quantizer does not equalize channels, and loses most of YOLOX-nano's accuracy. NNCF
with SmoothQuant is as accurate and as fast as this module. However, its symmetric output contains a
uint8 tensor, which TensorRT documents as unsupported, it rejects the setting that forces signed
activations, and it would add scikit-learn, ninja and usage reporting to the base install.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from barreleye.deployment.static import fold_constants
from barreleye.detectors.onnx_files import drop_unused, find_last_convolutions, set_graph_outputs
from barreleye.detectors.runtime import open_session

# SmoothQuant's alpha: the fraction of the equalization that dense weights absorb.
_MIGRATION_STRENGTH = 0.5
_MAX_INT8 = 127
# On CPUs without VNNI, the sum of two uint8 x int8 products overflows unless weights use 7 bits.
_MAX_DENSE_CPU_WEIGHT = 63
_MIN_SCALE = float(np.finfo(np.float16).smallest_normal)  # so that `--half` keeps scales positive
_IMAGE_CHANNELS = 3
_MAX_NORMALIZED_PIXEL = 8  # YOLOv5 and timm backbones normalize pixels; YOLOX takes 0 to 255


class _ChannelStatistics(NamedTuple):
    """An activation's statistics over the calibration images, each of shape (channels,)."""

    minima: np.ndarray
    maxima: np.ndarray
    means: np.ndarray


def quantize_graph(
    model: onnx.ModelProto, batches: Iterable[np.ndarray], origin: object, symmetric: bool = False
) -> onnx.ModelProto:
    """Return a copy of `model` whose convolutions have 8-bit inputs and int8 weights.

    The last convolutions stay in float: they are cheap, and the most sensitive to rounding.

    Args:
        model: A float32 model with one input.
        batches: The calibration inputs.
        origin: The path that identifies the model in errors.
        symmetric: Whether activations are int8 with a zero point of 0, as TensorRT requires.
            Otherwise they are uint8 with a calibrated zero point, which suits CPUs.
    """
    model = fold_constants(model)
    graph = model.graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    last_convolutions, convolutions_by_input = find_last_convolutions(graph), defaultdict(list)
    for node in graph.node:
        if node.op_type == "Conv" and node.output[0] not in last_convolutions:
            weight = constants.get(node.input[1])
            if weight is not None and weight.ndim == 4:
                convolutions_by_input[node.input[0]].append(node)
    # Quantize the inputs of a channel concatenation, so that each fuses with the layer before it.
    parts_by_name = {name: [name] for name in convolutions_by_input} | {
        node.output[0]: list(node.input)
        for node in graph.node
        if node.op_type == "Concat"
        and node.output[0] in convolutions_by_input
        and node.attribute[0].i == 1
    }
    tensor_names = list(dict.fromkeys(chain(parts_by_name, *parts_by_name.values())))
    statistics = _calibrate(model, tensor_names, batches, origin)
    quantizer = _Quantizer(graph, constants, statistics, symmetric)
    nodes_before = {
        convolutions[0].output[0]: quantizer.quantize(name, parts_by_name[name], convolutions)
        for name, convolutions in convolutions_by_input.items()
    }
    nodes = [new for node in graph.node for new in (*nodes_before.get(node.output[0], ()), node)]
    del graph.node[:]
    graph.node.extend(nodes)
    drop_unused(graph)
    return model


def _calibrate(
    model: onnx.ModelProto, names: list[str], batches: Iterable[np.ndarray], origin: object
) -> dict[str, _ChannelStatistics]:
    """Run `model` on `batches`, and return the statistics of its (B, C, H, W) tensors `names`."""
    probe = onnx.ModelProto()
    probe.CopyFrom(model)
    set_graph_outputs(probe.graph, names)
    session, observations = open_session(probe, origin), defaultdict(list)
    for batch in batches:
        for name, values in zip(names, session(batch), strict=True):
            reductions = (np.min, np.max, np.mean)
            observations[name].append([reduce(values, axis=(0, 2, 3)) for reduce in reductions])
    statistics = {}
    for name, rows in observations.items():
        minima, maxima, means = np.stack(rows, axis=1)
        statistics[name] = _ChannelStatistics(minima.min(0), maxima.max(0), means.mean(0))
    return statistics


class _Quantizer(NamedTuple):
    """Edits `graph`, given its initializers as `constants` and each activation's `statistics`."""

    graph: onnx.GraphProto
    constants: dict[str, np.ndarray]
    statistics: dict[str, _ChannelStatistics]
    symmetric: bool

    def quantize(
        self, name: str, parts: Sequence[str], convolutions: Sequence[onnx.NodeProto]
    ) -> list[onnx.NodeProto]:
        """Quantize the activation `name` and its `convolutions`; return the nodes to insert.

        `parts` are the tensors that are concatenated into the activation, or only itself.
        """
        statistics = self.statistics[name]
        weights = [self.constants[node.input[1]] for node in convolutions]
        divisors = _compute_channel_divisors(statistics, weights)
        nodes = self._quantize_activation(name, parts, divisors)
        for node in convolutions:
            nodes.append(self._quantize_weight(node, divisors, statistics.means))
            node.input[0] = f"{name}.dequantized"
        return nodes

    def _add_constant(self, name: str, values: object, dtype: type = np.float32) -> str:
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(values, dtype), name))
        return name

    def _quantize_activation(
        self, name: str, parts: Sequence[str], divisors: np.ndarray
    ) -> list[onnx.NodeProto]:
        """Return nodes that divide each channel by its divisor, quantize and dequantize."""
        minima, maxima, _ = self.statistics[name]
        low = min(0, (minima / divisors).min())
        high = max(1 if len(divisors) == _IMAGE_CHANNELS else 1e-6, (maxima / divisors).max())
        if self.symmetric:
            scale, zero_point = max(max(high, -low) / _MAX_INT8, _MIN_SCALE), 0
        else:
            scale = (high - low) / 255
            zero_point = round(-low / scale)
        parameters = [
            self._add_constant(f"{name}.scale", scale),
            self._add_constant(
                f"{name}.zero_point", zero_point, np.int8 if self.symmetric else np.uint8
            ),
        ]
        nodes, outputs = [], []
        boundaries = np.cumsum([len(self.statistics[part].means) for part in parts])[:-1]
        for index, part_divisors in enumerate(np.split(divisors, boundaries)):
            prefix = f"{name}.{index}" if len(parts) > 1 else name
            factors = self._add_constant(
                f"{prefix}.factors", 1 / part_divisors[None, :, None, None]
            )
            equalized, quantized = f"{prefix}.equalized", f"{prefix}.quantized"
            outputs.append(f"{prefix}.dequantized")
            nodes += [
                helper.make_node("Mul", [parts[index], factors], [equalized]),
                helper.make_node("QuantizeLinear", [equalized, *parameters], [quantized]),
                helper.make_node("DequantizeLinear", [quantized, *parameters], outputs[-1:]),
            ]
        if len(parts) > 1:
            nodes.append(helper.make_node("Concat", outputs, [f"{name}.dequantized"], axis=1))
        return nodes

    def _quantize_weight(
        self, convolution: onnx.NodeProto, divisors: np.ndarray, input_means: np.ndarray
    ) -> onnx.NodeProto:
        """Give `convolution` int8 weights with one scale per output channel, and correct its bias.

        Returns the node that dequantizes the weights.
        """
        weight, prefix = self.constants[convolution.input[1]], convolution.output[0]
        grouped = _group_weight(weight, len(divisors))
        channel_shape = (len(grouped), 1, -1, 1)
        scaled = grouped * divisors.reshape(channel_shape)
        is_depthwise = weight.shape[1] == 1
        max_integer = _MAX_INT8 if is_depthwise or self.symmetric else _MAX_DENSE_CPU_WEIGHT
        scales = np.abs(scaled).max(axis=(2, 3), keepdims=True) / max_integer
        scales = np.maximum(scales, _MIN_SCALE if self.symmetric else 1e-12)
        integers = np.rint(scaled / scales)
        # Bias correction: rounding the weights shifts the mean of each output channel.
        errors = (integers * scales - scaled) * (input_means / divisors).reshape(channel_shape)
        bias = self.constants[convolution.input[2]] if convolution.input[2:] else 0
        convolution.input[1:] = [
            f"{prefix}.weight",
            self._add_constant(f"{prefix}.bias", bias - errors.sum(axis=(2, 3)).ravel()),
        ]
        inputs = [
            self._add_constant(f"{prefix}.weight.int8", integers.reshape(weight.shape), np.int8),
            self._add_constant(f"{prefix}.weight.scales", scales.ravel()),
            self._add_constant(f"{prefix}.weight.zero_points", np.zeros(len(weight)), np.int8),
        ]
        return helper.make_node("DequantizeLinear", inputs, [f"{prefix}.weight"], axis=0)


def _group_weight(weight: np.ndarray, input_channels: int) -> np.ndarray:
    """Reshape a weight to (groups, outputs per group, inputs per group, kernel positions)."""
    return weight.reshape(input_channels // weight.shape[1], -1, weight.shape[1], weight[0, 0].size)


def _compute_channel_divisors(
    statistics: _ChannelStatistics, weights: Sequence[np.ndarray]
) -> np.ndarray:
    """Return the (channels,) divisors that equalize an activation, given its consumers' weights."""
    magnitudes = np.maximum(statistics.maxima, -statistics.minima)
    magnitudes = np.maximum(magnitudes, magnitudes.max() / 100 + 1e-9)
    if len(magnitudes) == _IMAGE_CHANNELS:
        # An image's channels have one range already. At a scale of 1, OpenVINO would remove the
        # quantization and run the expensive first layer in float.
        is_normalized = magnitudes.max() < _MAX_NORMALIZED_PIXEL
        return np.full(_IMAGE_CHANNELS, 1.0 if is_normalized else 255.0)
    if all(weight.shape[1] == 1 for weight in weights):  # Depthwise weights absorb any divisor.
        return magnitudes
    weight_magnitudes = []
    for weight in weights:
        grouped = np.abs(_group_weight(weight, len(magnitudes)))
        normalized = grouped / (grouped.max(axis=(2, 3), keepdims=True) + 1e-12)
        weight_magnitudes.append(normalized.max(axis=(1, 3)).ravel())
    largest = np.max(weight_magnitudes, axis=0) + 1e-3
    return magnitudes**_MIGRATION_STRENGTH / largest ** (1 - _MIGRATION_STRENGTH)
