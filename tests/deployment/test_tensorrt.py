import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torchvision
from onnx import TensorProto, helper, numpy_helper
from support import make_bright_box_frame, make_random_model

import barreleye
from barreleye import BarreleyeError, ModelSpec
from barreleye.deployment.tensorrt import append_nms
from barreleye.media.images import write_image
from barreleye.models.serialization import save_model

FLOATS = {"FLOAT", "FLOAT16"}
NUMBERS = FLOATS | {"INT32", "INT64"}
# The types of each operator's first input, from docs/operators.md of onnx-tensorrt 10.15.
SUPPORTED_TYPES = {
    name: types
    for names, types in [
        ("BatchNormalization Clip Conv Exp Gemm GridSample HardSigmoid HardSwish Log", FLOATS),
        ("MatMul MaxPool QuantizeLinear Reciprocal Resize Sigmoid Sqrt", FLOATS),
        ("Add Div Equal Greater GreaterOrEqual Less Max Min Mul Pow ReduceMax ReduceMean", NUMBERS),
        ("ReduceMin ReduceSum Relu ScatterElements ScatterND Sub TopK", NUMBERS),
        ("Cast Concat Expand Flatten Gather GatherElements Identity Reshape", NUMBERS | {"BOOL"}),
        ("Slice Split Squeeze Transpose Trilu Unsqueeze Where", NUMBERS | {"BOOL"}),
        ("And", {"BOOL"}),
        ("DequantizeLinear", {"INT8"}),
    ]
    for name in names.split()
}
ARCHITECTURES = {
    "ray branch": {"name": "yolox-nano", "ray_branch": True, "kinds": (1, 3)},
    "polar": {"name": "yolox-nano", "head": "polar"},
    "box": {"name": "yolox-nano", "head": "box"},
    "yolov5": {"name": "yolov5-n"},
    "parking": {
        "name": "yolov5-n",
        "deformable": True,
        "coordinate_attention": True,
        "slim_neck": True,
    },
}


def assert_tensorrt_supports(path):
    """Check the opset, operators, data types and restrictions that TensorRT documents."""
    onnx.checker.check_model(model := onnx.load(path), full_check=True)
    assert [(opset.domain, 9 <= opset.version <= 24) for opset in model.opset_import] == [
        ("", True)
    ]
    graph = onnx.shape_inference.infer_shapes(model, data_prop=True).graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    ranks = {}
    for value in (*graph.input, *graph.value_info, *graph.output):
        tensor = value.type.tensor_type
        types[value.name], ranks[value.name] = tensor.elem_type, len(tensor.shape.dim)
        assert all(dim.dim_value > 0 for dim in tensor.shape.dim), value
    assert not {TensorProto.UINT8, TensorProto.DOUBLE} & set(types.values())
    for node in graph.node:
        operator, inputs = node.op_type, node.input
        assert TensorProto.DataType.Name(types[inputs[0]]) in SUPPORTED_TYPES[operator], node
        attributes = {entry.name: helper.get_attribute_value(entry) for entry in node.attribute}
        if operator in ("QuantizeLinear", "DequantizeLinear"):
            scale, zero_point = constants[inputs[1]], constants[inputs[2]]
            assert zero_point.dtype == np.int8 and not zero_point.any() and (scale > 0).all()
            assert scale.ndim == 0 or (inputs[0] in constants and attributes["axis"] == 0)
        elif operator == "TopK":
            assert constants[inputs[1]] < 3840 and attributes.get("sorted", 1) == 1
        elif operator == "GridSample":
            assert ranks[inputs[0]] == 4
        elif operator == "Resize":
            assert attributes["mode"] in (b"nearest", b"linear") and not attributes["antialias"]
            assert attributes["coordinate_transformation_mode"] in (b"asymmetric", b"half_pixel")
        elif operator == "MaxPool":
            assert len(node.output) == 1 and set(attributes.get("dilations", [1])) == {1}
        elif operator == "ScatterND":
            assert attributes.get("reduction", b"none") == b"none"
        elif operator.startswith("Reduce") or operator in ("Squeeze", "Unsqueeze"):
            assert all(name in constants for name in inputs[1:])
    return graph


def run_graph(path, images):
    session = onnxruntime.InferenceSession(path)
    outputs = session.run(None, {"images": images})
    return {
        tensor.name: array for tensor, array in zip(session.get_outputs(), outputs, strict=True)
    }


@pytest.fixture(scope="module")
def calibration_images(tmp_path_factory):
    directory = tmp_path_factory.mktemp("calibration")
    for index in range(2):
        write_image(directory / f"{index}.png", make_bright_box_frame(left=20 + 40 * index))
    return directory


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_each_family_matches_its_dynamic_export(name, calibration_images, tmp_path):
    model, _ = make_random_model(**ARCHITECTURES[name])
    for layer in model.modules():  # With the default weight of 1, layers amplify rounding errors.
        if isinstance(layer, torch.nn.BatchNorm2d):
            torch.nn.init.constant_(layer.weight, 0.3)
    if branch := model.network.head.ray_branch:
        torch.nn.init.normal_(branch.output_layer.weight, std=0.1)
    save_model(model, tmp_path / "weights.safetensors")
    dynamic = barreleye.export(tmp_path / "weights.safetensors", tmp_path / "dynamic.onnx")
    options = {"target": "tensorrt", "static": "160x128"}
    static = barreleye.export(dynamic, tmp_path / "static.onnx", **options)
    assert_tensorrt_supports(static)
    image = np.random.default_rng(0).integers(0, 256, (1, 128, 160, 3), np.uint8)
    expected = run_graph(dynamic, image)
    actual = run_graph(static, image.transpose(0, 3, 1, 2).astype(np.float32))
    assert list(actual) == list(expected)
    for output_name, array in expected.items():
        np.testing.assert_allclose(actual[output_name], array, rtol=1e-3, atol=1e-3)

    options |= {"half": True, "nms": True, "int8": calibration_images}
    assert_tensorrt_supports(barreleye.export(dynamic, tmp_path / "int8.onnx", **options))


def test_road_uses_only_supported_operators(detr, tmp_path):
    path = barreleye.export("road", tmp_path / "road.onnx", target="tensorrt", static="64x64")
    assert_tensorrt_supports(path)


@pytest.mark.parametrize("options", [{}, {"half": True, "nms": True}])
def test_detect_gives_the_objects_of_the_source_model(options, shared, nano, tmp_path, monkeypatch):
    monkeypatch.setenv("BARRELEYE_CACHE", str(tmp_path))
    (tmp_path / nano.name).write_bytes(nano.read_bytes())
    path = tmp_path / "overhead.onnx"
    barreleye.export("overhead", path, target="tensorrt", static="640x512", **options)
    graph = assert_tensorrt_supports(path)
    frame = shared / "data/lenses/woodscape/00164_FV.jpg"
    detectors = (barreleye.load(model, view="raw", conf=0.22) for model in ("overhead", path))
    expected, actual = (detector(frame) for detector in detectors)
    assert len(expected) and actual.labels == expected.labels
    assert actual.scores == pytest.approx(expected.scores, abs=0.02)
    assert actual.boxes == pytest.approx(expected.boxes, abs=2)
    assert np.array(actual.polygons) == pytest.approx(np.array(expected.polygons), abs=2)

    types = {value.name: value.type.tensor_type.elem_type for value in graph.value_info}
    network_type = TensorProto.FLOAT16 if options else TensorProto.FLOAT
    assert {types[node.output[0]] for node in graph.node if node.op_type == "Conv"} >= {
        network_type
    }
    assert {types[node.output[0]] for node in graph.node if node.op_type == "Exp"} == {
        TensorProto.FLOAT
    }


@pytest.mark.parametrize("half", [False, True])
def test_the_prompt_sets_the_size_and_applies_only_to_the_raw_view(run, tmp_path, half):
    path = barreleye.export(run, tmp_path / "model.onnx", target="tensorrt", half=half)
    graph = assert_tensorrt_supports(path)
    assert [dim.dim_value for dim in graph.input[0].type.tensor_type.shape.dim] == [1, 3, 64, 64]
    image = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    for view, has_prompt in [("raw", True), ("tiled", False)]:
        compiled = barreleye.load(path, view=view).predictor.network.session._model
        [prompt] = [
            tensor for tensor in compiled.graph.initializer if tensor.dims == [1, 3, 64, 64]
        ]
        assert numpy_helper.to_array(prompt).any() == has_prompt
    expected, actual = (barreleye.load(model, conf=0)(image) for model in (run, path))
    assert actual.scores[:5] == pytest.approx(expected.scores[:5], rel=0.05 if half else 1e-4)


def test_nms_equals_torchvision():
    rng, cell_count = np.random.default_rng(0), 600
    centers, sizes = rng.uniform(0, 200, (cell_count, 2)), rng.uniform(40, 80, (cell_count, 2))
    dense = {
        "boxes": np.hstack([centers - sizes / 2, centers + sizes / 2]).astype(np.float32)[None],
        "scores": rng.random((1, cell_count, 3), np.float32),
    }
    nodes = [
        helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))
        for name, array in dense.items()
    ]
    image, *outputs = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, array.shape)
        for name, array in ({"images": np.zeros((1, 3, 32, 32))} | dense).items()
    )
    graph = helper.make_graph(nodes, "dense", [image], outputs)
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])
    spec = ModelSpec(architecture={"name": "yolox-nano"}, classes=("person", "car", "truck"))
    serialized = append_nms(model, spec).SerializeToString()
    actual = run_graph(serialized, np.zeros((1, 3, 32, 32), np.float32))

    boxes = torch.from_numpy(dense["boxes"][0]).repeat_interleave(3, dim=0)
    scores, classes = torch.from_numpy(dense["scores"]).ravel(), torch.arange(3).repeat(cell_count)
    # Cars and trucks suppress each other.
    keep = torchvision.ops.batched_nms(boxes, scores, classes.clamp(max=1), spec.nms_iou)
    assert 50 < len(keep) < 300 and not actual["scores"][0, len(keep) :].any()
    for name, column in {"boxes": boxes, "scores": scores, "classes": classes}.items():
        np.testing.assert_array_equal(actual[name][0, : len(keep)], column[keep])


def test_the_commands_export_and_evaluate_an_int8_file(run, garage, tmp_path, command):
    path = tmp_path / "model.onnx"
    options = ("--target", "tensorrt", "--half", "--nms", "--int8", garage)
    assert command("export", run, *options, "-o", path).status == 0
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.int8.json", "model.onnx"]
    metrics = json.loads((tmp_path / "model.int8.json").read_text())
    assert set(metrics["box_ap50"]) == {"float32", "int8"}
    result = command("eval", path, garage)
    assert result.status == 0 and "ONNX Runtime" in result.err
    with pytest.raises(BarreleyeError, match="pass the model that it was exported from"):
        barreleye.export(path, tmp_path / "again.onnx", target="tensorrt")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"half": True}, "--half requires --target tensorrt, got --target onnx"),
        ({"nms": True}, "--nms requires --target tensorrt"),
        ({"target": "trt"}, "--target.*tensorrt"),
    ],
)
def test_invalid_options_are_rejected(run, tmp_path, options, message):
    with pytest.raises(BarreleyeError, match=message):
        barreleye.export(run, tmp_path / "model.onnx", **options)
    assert not any(tmp_path.iterdir())
