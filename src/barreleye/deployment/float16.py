"""Convert a static export's network to float16, and keep its decoding in float32.

TensorRT 11 is strongly typed: each layer runs in the data type that the ONNX file gives it.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from barreleye.detectors.onnx_files import INPUT, drop_unused, strip_decoding
from barreleye.errors import BarreleyeError

_MAX_FLOAT16 = float(np.finfo(np.float16).max)


def convert_to_float16(model: onnx.ModelProto, origin: object) -> onnx.ModelProto:
    """Return a copy of `model` in which every node upstream of the head's maps uses float16.

    The input, the outputs and the decoding stay float32, because float16 has a resolution of only
    0.5 pixels for coordinates above 512. `origin` identifies the model in errors.
    """
    model = onnx.shape_inference.infer_shapes(model)
    graph = model.graph
    float_names = {
        value.name
        for value in (*graph.input, *graph.value_info)
        if value.type.tensor_type.elem_type == TensorProto.FLOAT
    }
    constants = [tensor for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT]
    float_names.update(tensor.name for tensor in constants)
    upstream_names = {output.name for output in strip_decoding(model, origin).graph.output}
    for node in reversed(graph.node):
        if upstream_names.intersection(node.output):
            upstream_names.update((*node.input, *node.output))
    half_names = {name: f"{name}.float16" for name in upstream_names & float_names}

    # Each converted tensor exists in both types, until `drop_unused` removes the unused copies.
    for tensor in constants:
        if tensor.name in half_names:
            values = numpy_helper.to_array(tensor)
            if (largest := np.abs(values).max(initial=0)) > _MAX_FLOAT16:
                raise BarreleyeError(
                    f"{origin}: --half requires weights of at most {_MAX_FLOAT16:.0f}, "
                    f"got {largest:.3g} in {tensor.name}"
                )
            half_values = values.astype(np.float16)
            graph.initializer.append(numpy_helper.from_array(half_values, half_names[tensor.name]))
    nodes = [helper.make_node("Cast", [INPUT], [half_names[INPUT]], to=TensorProto.FLOAT16)]
    for node in graph.node:
        nodes.append(node)
        if not upstream_names.intersection(node.output):
            continue
        nodes += [
            helper.make_node("Cast", [half_names[name]], [name], to=TensorProto.FLOAT)
            for name in node.output
            if name in half_names
        ]
        # The scales of a Resize are float32 in every model.
        input_count = 1 if node.op_type == "Resize" else len(node.input)
        node.input[:input_count] = [half_names.get(name, name) for name in node.input[:input_count]]
        node.output[:] = [half_names.get(name, name) for name in node.output]
        for attribute in node.attribute:
            if attribute.name == "to" and attribute.i == TensorProto.FLOAT:
                attribute.i = TensorProto.FLOAT16
    del graph.node[:]
    graph.node.extend(nodes)
    drop_unused(graph)
    return model
