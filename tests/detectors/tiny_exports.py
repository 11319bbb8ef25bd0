"""Tiny ONNX models with third-party output layouts. Each detects the one red shape in an image.

A model recognizes red by its exact normalized value in channel 0, so wrong preprocessing fails.
"""

import json

import numpy as np
import onnx
from onnx import numpy_helper

NAMES = ("cell phone", "truck")
SCORES = (0.9, 0.6)
SIZE = (96, 64)
ANGLE = 0.5

# Each output column is a linear combination of the shape's x0, y0, x1, y1 and the constant 1.
X0, Y0, X1, Y1, ONE = np.eye(5)
CORNERS = [X0, Y0, X1, Y1]
CENTER_AND_SIZE = [(X0 + X1) / 2, (Y0 + Y1) / 2, X1 - X0, Y1 - Y0]
NORMALIZED_BOX = [column / side for column, side in zip(CENTER_AND_SIZE, SIZE * 2, strict=True)]

_LOCATE_RED_NODES = """
    zero = Constant<value_ints=[0]>()
    one = Constant<value_ints=[1]>()
    two = Constant<value_ints=[2]>()
    pixels = Cast<to=1>(images)
    red = Slice(pixels, zero, one, one)
    difference = Sub(red, red_value)
    distance = Abs(difference)
    is_red = Less(distance, tolerance)
    mask = Cast<to=1>(is_red)
    red_columns = ReduceMax<axes=[2], keepdims=0>(mask)
    red_rows = ReduceMax<axes=[3], keepdims=0>(mask)
    left = ArgMax<axis=2>(red_columns)
    top = ArgMax<axis=2>(red_rows)
    last_x = ArgMax<axis=2, select_last_index=1>(red_columns)
    last_y = ArgMax<axis=2, select_last_index=1>(red_rows)
    right = Add(last_x, one)
    bottom = Add(last_y, one)
    constant = Div(right, right)
    coordinates = Concat<axis=2>(left, top, right, bottom, constant)
    box = Cast<to=1>(coordinates)
    sides = Shape<start=2>(pixels)
    area = ReduceProd(sides)
    cells = Div(area, cell_area)
"""


def _build_model(body, outputs, tensors, size=SIZE, batch=1, dtype="float", inputs="", red=1.0):
    shape = f"{batch}, 3, {size[1]}, {size[0]}" if size else "batch, 3, height, width"
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 17]> tiny ({dtype}[{shape}] images {inputs}) '
        f"=> ({outputs}) {{ {_LOCATE_RED_NODES} {body} }}"
    )
    tensors = {"red_value": red, "tolerance": 0.01, "cell_area": [32 * 32]} | tensors
    for name, values in tensors.items():
        array = np.asarray(values)
        array = array.astype(np.float32 if array.dtype.kind == "f" else np.int64)
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return model


def _build_output_rows(name, rows, per_cell=0, fixed=0, padding=0.0):
    """Return the nodes and initializers of the (B, rows, columns) output `name`.

    It starts with `rows` and is padded to `per_cell` rows per 32x32 pixel cell, plus `fixed` rows.
    """
    body = f"""
        {name}_flat = MatMul(box, {name}_weights)
        {name}_detections = Reshape({name}_flat, {name}_shape)
        {name}_anchors = Mul(cells, {name}_per_cell)
        {name}_pad_count = Add({name}_anchors, {name}_fixed)
        {name}_pads = Concat<axis=0>(zero, zero, zero, zero, {name}_pad_count, zero)
        {name} = Pad({name}_detections, {name}_pads, {name}_padding)
    """
    tensors = {
        "weights": np.concatenate(rows).T,
        "shape": [0, len(rows), len(rows[0])],
        "per_cell": [per_cell],
        "fixed": [fixed - len(rows)],
        "padding": padding,
    }
    return body, {f"{name}_{key}": value for key, value in tensors.items()}


def _save_model(model, directory, **metadata):
    properties = {key: str(value) for key, value in metadata.items() if value is not None}
    onnx.helper.set_model_props(model, properties)
    onnx.save(model, path := directory / "tiny.onnx")
    return path


def write_yolo(
    directory, layout="anchor-free", task="detect", names=NAMES, metadata=None, **input_options
):
    scores = [score * ONE for score in np.resize(SCORES, len(names))]
    extras = {"segment": [ONE], "obb": [ANGLE * ONE], "pose": [X1, Y1, ONE] * 2}.get(task, [])
    if layout == "list":
        box = CENTER_AND_SIZE if task == "obb" else CORNERS
        rows = [[*box, score, class_id * ONE, *extras] for class_id, score in enumerate(scores)]
        body, tensors = _build_output_rows("rows", rows, fixed=30)
    elif layout == "objectness":
        row = [*CENTER_AND_SIZE, 0.95 * ONE, *(score / 0.95 for score in scores), *extras]
        body, tensors = _build_output_rows("rows", [row], per_cell=63)
    else:
        body, tensors = _build_output_rows(
            "rows", [[*CENTER_AND_SIZE, *scores, *extras]], per_cell=21
        )
    order = [0, 2, 1] if layout == "anchor-free" else [0, 1, 2]
    dtype = input_options.get("dtype", "float")
    body += f"""
        ordered = Transpose<perm={order}>(rows)
        output0 = CastLike(ordered, images)
    """
    outputs = f"{dtype}[b, m, n] output0"
    if task == "segment":
        body += """
            fraction = AveragePool<kernel_shape=[4, 4], strides=[4, 4]>(mask)
            output1 = Sub(fraction, half)
        """
        outputs, tensors = f"{outputs}, float[b, 1, h, w] output1", tensors | {"half": 0.5}
    default_metadata = {"names": dict(enumerate(names)), "stride": 32}
    if layout != "objectness":  # The classic YOLOv5 exporter writes only names and stride.
        default_metadata |= {"task": task, "imgsz": list((input_options.get("size") or SIZE)[::-1])}
    return _save_model(
        _build_model(body, outputs, tensors, **input_options),
        directory,
        **default_metadata | (metadata or {}),
    )


def write_rt_detr(directory, as_list):
    scores = [score * ONE for score in SCORES]
    detection_rows = [
        [*NORMALIZED_BOX, score, class_id * ONE] for class_id, score in enumerate(scores)
    ]
    body, tensors = _build_output_rows(
        "output0", detection_rows if as_list else [[*NORMALIZED_BOX, *scores]], fixed=30
    )
    model = _build_model(body, "float[b, q, c] output0", tensors, size=None)
    return _save_model(model, directory, names=dict(enumerate(NAMES)), imgsz=list(SIZE[::-1]))


def write_transformers(directory, softmax=False):
    """Write a model in optimum's directory layout.

    With `softmax`, as in DETR, one query cannot have both scores, so the model has two queries.
    """
    config = {"size": {"width": SIZE[0], "height": SIZE[1]}, "do_normalize": softmax}
    config |= {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.25, 0.5, 0.5]}
    if softmax:
        logits = np.log([[0.9, 1e-9, 0.1], [1e-9, 0.6, 0.4]])
    else:
        logits = np.log([np.divide(SCORES, np.subtract(1, SCORES))])
    rows = [[value * ONE for value in row] for row in logits]
    logits_body, tensors = _build_output_rows("logits", rows, fixed=2, padding=-20.0)
    boxes_body, boxes_tensors = _build_output_rows(
        "pred_boxes", [NORMALIZED_BOX] * len(rows), fixed=2
    )
    outputs = "float[b, q, c] logits, float[b, q, 4] pred_boxes"
    model = _build_model(
        logits_body + boxes_body,
        outputs,
        tensors | boxes_tensors,
        size=None,
        red=2.0 if softmax else 1.0,
    )
    (directory / "onnx").mkdir()
    onnx.save(model, directory / "onnx/model.onnx")
    (directory / "config.json").write_text(json.dumps({"id2label": dict(enumerate(NAMES))}))
    (directory / "preprocessor_config.json").write_text(json.dumps(config))
    return directory


def write_d_fine(directory, class_count=2, second_input="orig_target_sizes", names=NAMES):
    """Write a model that lists one query's top two classes, with boxes scaled to `second_input`."""
    corners = [column / side for column, side in zip(CORNERS, SIZE * 2, strict=True)]
    body, tensors = _build_output_rows("relative", [corners] * 2, fixed=2)
    body += f"""
        both = Concat<axis=1>({second_input}, {second_input})
        scale = Cast<to=1>(both)
        boxes = Mul(relative, scale)
        scores, index = TopK(all_scores, two)
        labels = Mod(index, count)
    """
    tensors |= {"all_scores": [[*SCORES, *[0.0] * (class_count - 2)]], "count": class_count}
    outputs = "int64[1, 2] labels, float[1, 2, 4] boxes, float[1, 2] scores"
    if names:
        (directory / "tiny.yaml").write_text(json.dumps({"names": names}))
    return _save_model(
        _build_model(body, outputs, tensors, inputs=f", int64[1, 2] {second_input}"), directory
    )


def draw_red_shape(size=SIZE, left=16):
    """Return an image with a red L shape in the box (left, 8, left + 32, 48)."""
    image = np.full((size[1], size[0], 3), (30, 30, 255), np.uint8)
    image[8:48, left : left + 12] = image[36:48, left : left + 32] = (255, 0, 0)
    return image
