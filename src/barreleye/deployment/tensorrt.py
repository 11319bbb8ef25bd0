"""Build the ONNX graph for TensorRT: static shapes, a float input, decoding and optional NMS."""

import copy
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from barreleye.deployment.static import declare_output_shapes, make_static
from barreleye.detectors.onnx_files import drop_unused
from barreleye.geometry.letterbox import Size
from barreleye.structures import ClassMatcher, ModelSpec

_OPSET = 19  # the first in which QuantizeLinear and DequantizeLinear support float16
_NMS_CANDIDATES = 2048  # TensorRT's TopK requires k < 3840
_NMS_ITERATIONS = 8  # even, so that an unconverged result has extra detections and lacks none
_MAX_DETECTIONS = 300


def build_tensorrt_graph(model: onnx.ModelProto, canvas: Size) -> onnx.ModelProto:
    """Return a float32 copy of `model` with static shapes and the same outputs.

    Args:
        model: An export with a uint8 input, after `freeze_prompt_mode`.
        canvas: The input's width and height in pixels, both multiples of 32.
    """
    model = onnx.version_converter.convert_version(model, _OPSET)
    model.ir_version = helper.find_min_ir_version_for(model.opset_import)
    return make_static(model, canvas)


def append_nms(model: onnx.ModelProto, spec: ModelSpec) -> onnx.ModelProto:
    """Return a copy of a TensorRT graph that outputs its K <= 300 best detections after box NMS.

    The outputs are (1, K, 4) `boxes`, (1, K) `scores`, (1, K) int32 `classes` and, for a head with
    rays, `centres` and `radii`. They are sorted by score, and unused rows have a score of 0.
    """
    model = copy.deepcopy(model)
    graph, add_node = model.graph, partial(_add_node, model.graph)
    output_names = [output.name for output in graph.output]
    _, cell_count, class_count = (d.dim_value for d in graph.output[1].type.tensor_type.shape.dim)
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [f"dense.{name}" if name in output_names else name for name in names]

    # A candidate is a (cell, class) pair.
    count = min(_NMS_CANDIDATES, cell_count * class_count)
    scores, pair_indices = _add_top_k(graph, add_node("Flatten", "dense.scores"), count)
    cell_indices = add_node("Div", pair_indices, class_count)
    classes = add_node("Sub", pair_indices, add_node("Mul", cell_indices, class_count))
    boxes = add_node("Gather", add_node("Squeeze", "dense.boxes", [0]), cell_indices)
    groups = add_node(
        "Gather", ClassMatcher().get_group_ids(spec.classes).astype(np.int32), classes
    )
    keep_mask = _add_cluster_nms(graph, boxes, groups, count, spec.nms_iou)
    masked_scores = add_node("Mul", scores, keep_mask)
    final_scores, rows = _add_top_k(graph, masked_scores, min(_MAX_DETECTIONS, count))

    add_node("Identity", final_scores, output="scores")
    final_classes = add_node("Unsqueeze", add_node("Gather", classes, rows), [0])
    add_node("Cast", final_classes, output="classes", to=TensorProto.INT32)
    final_cells = add_node("Gather", cell_indices, rows)
    for name in output_names:
        if name != "scores":
            add_node("Gather", f"dense.{name}", final_cells, output=name, axis=1)
    del graph.output[:]
    for name in ("boxes", "scores", "classes", *output_names[2:]):
        graph.output.add(name=name)
    drop_unused(graph)
    declare_output_shapes(model)
    return model


def _add_cluster_nms(
    graph: onnx.GraphProto, boxes: str, groups: str, count: int, iou_threshold: float
) -> str:
    """Append NMS of (count, 4) `boxes`, sorted by score, within (count,) integer `groups`.

    Returns the name of a (1, count) float mask of the boxes to keep. This is Cluster-NMS (Zheng et
    al., 2020), which converges to greedy NMS. Unlike the NonMaxSuppression operator it has static
    shapes, and TensorRT for RTX can build it.
    """
    add_node = partial(_add_node, graph)

    def add_pairwise(operator: str, values: object) -> str:
        return add_node(operator, add_node("Unsqueeze", values, [1]), values)

    x0, y0, x1, y1 = (add_node("Gather", boxes, column, axis=1) for column in range(4))
    overlap_width, overlap_height = (
        add_node("Relu", add_node("Sub", add_pairwise("Min", end), add_pairwise("Max", start)))
        for start, end in ((x0, x1), (y0, y1))
    )
    intersections = add_node("Mul", overlap_width, overlap_height)
    areas = add_node("Mul", add_node("Sub", x1, x0), add_node("Sub", y1, y0))
    unions = add_node("Sub", add_pairwise("Add", areas), intersections)
    overlaps = add_node(
        "Greater", intersections, add_node("Mul", unions, np.float32(iou_threshold))
    )
    competes = add_node("And", overlaps, add_pairwise("Equal", groups))
    # Element (i, j) is 1 if box i, which has the higher score, suppresses box j.
    suppresses = add_node("Trilu", add_node("Cast", competes, to=TensorProto.FLOAT), 1)
    keep_mask = add_node("Identity", np.ones((1, count), np.float32))
    for _ in range(_NMS_ITERATIONS):
        is_selected = add_node("Less", add_node("MatMul", keep_mask, suppresses), np.float32(0.5))
        keep_mask = add_node("Cast", is_selected, to=TensorProto.FLOAT)
    return keep_mask


def _add_top_k(graph: onnx.GraphProto, scores: str, k: int) -> tuple[str, str]:
    """Append a TopK of (1, N) `scores`; return the names of (1, k) values and (k,) indices."""
    values = _add_node(graph, "TopK", scores, [k], axis=1)
    graph.node[-1].output.append(indices := f"{values}.indices")
    return values, _add_node(graph, "Squeeze", indices, [0])


def _add_node(
    graph: onnx.GraphProto, operator: str, *inputs: object, output: str = "", **attributes: Any
) -> str:
    """Append a node, and return its output's name. `inputs` are tensor names or constants."""
    output, input_names = output or f"nms.{len(graph.node)}", []
    for index, value in enumerate(inputs):
        input_names.append(value if isinstance(value, str) else f"{output}.input{index}")
        if not isinstance(value, str):
            graph.initializer.append(numpy_helper.from_array(np.array(value), input_names[-1]))
    graph.node.append(helper.make_node(operator, input_names, [output], **attributes))
    return output
