import json
import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from support import make_bright_box_frame, make_random_model, write_video

import barreleye
from barreleye import BarreleyeError
from barreleye.deployment.int8 import quantize_graph
from barreleye.geometry.rays import convert_rays_to_points
from barreleye.models.serialization import save_model


@pytest.fixture(autouse=True)
def short_latency_measurement(monkeypatch):
    monkeypatch.setattr("barreleye.deployment.quantize._TIMED_RUN_COUNT", 2)


@pytest.fixture
def onnxruntime_only(monkeypatch):
    """Skip OpenVINO in int8's comparison with float32, where it compiles up to four models."""
    monkeypatch.setattr("barreleye.deployment.quantize.RUNTIMES", ["onnxruntime"])


def test_the_documented_decoder_matches_the_model(tmp_path):
    model, _ = make_random_model(name="yolox-nano", kinds=(1, 3))
    with torch.no_grad():  # With batch norm statistics from few images, scores saturate and tie.
        model.train()(torch.randint(0, 256, (32, 3, 96, 160), dtype=torch.uint8))
    save_model(model.eval(), path := tmp_path / "weights.safetensors")
    board = barreleye.export(path, tmp_path / "board.onnx", static="160x96")
    onnx.checker.check_model(onnx.load(board), full_check=True)
    session, sample = onnxruntime.InferenceSession(board), np.load(tmp_path / "board.sample.npz")
    assert [tensor.shape for tensor in session.get_inputs()] == [[1, 3, 96, 160]]
    assert [(x.name, x.shape) for x in session.get_outputs()][2] == ("map32", [1, 33, 3, 5])
    maps = session.run(None, {"images": sample["images"]})
    assert maps[0] == pytest.approx(sample["map8"], abs=1e-4)

    page, example = (Path(__file__).parents[2] / "docs/deployment.md").read_text(), {}
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], example)
    label, score, polygon = max(example["decode"](maps, (1, 3), conf=0), key=lambda row: row[1])
    with torch.no_grad():
        dense = model.decode(model(torch.from_numpy(sample["images"])))
    cell, expected = divmod(int(dense["scores"].argmax()), 2)
    assert (label, score) == (expected, pytest.approx(dense["scores"].max().item(), rel=0.01))
    rays = (dense[key][0, cell : cell + 1].numpy() for key in ("centers", "radii"))
    assert polygon == pytest.approx(convert_rays_to_points(*rays)[0], abs=0.1)
    with pytest.raises(BarreleyeError, match="other toolchains"):
        barreleye.load(board)


def test_often_unsupported_operators_are_listed(tmp_path):
    model, _ = make_random_model(name="yolov5-n", deformable=True)
    save_model(model, path := tmp_path / "weights.safetensors")
    barreleye.export(path, tmp_path / "board.onnx", static="160x96")
    operators = (tmp_path / "board.operators.txt").read_text()
    assert re.search(r"GridSample 6 .*often lack", operators) and "Shape " not in operators


@pytest.mark.parametrize(("static", "has_prompt"), [("64x64", True), ("96X64", False)])
def test_a_static_export_has_the_prompt_only_at_its_canvas_size(
    run, tmp_path, static, has_prompt, caplog
):
    barreleye.export(run, tmp_path / "board.onnx", static=static)
    operators = (tmp_path / "board.operators.txt").read_text()
    assert ("Clip" in operators) == has_prompt == ("left out" not in caplog.text)
    assert "If " not in operators and "dewarped" not in caplog.text


@pytest.mark.parametrize("target", ["onnx", "tensorrt"])
def test_a_static_export_of_an_upright_view_model_warns(nano, tmp_path, target, caplog):
    barreleye.export(nano, tmp_path / "board.onnx", target=target, static="64x64")
    [warning] = [record for record in caplog.records if record.levelname == "WARNING"]
    assert "input must be dewarped" in warning.message


@pytest.mark.parametrize(
    ("static", "message"), [("640x483", "got 640x483; use 640x512"), ("640", "WIDTHxHEIGHT")]
)
def test_an_invalid_static_size_is_rejected(run, tmp_path, static, message):
    with pytest.raises(BarreleyeError, match=message):
        barreleye.export(run, tmp_path / "board.onnx", static=static)


@pytest.mark.usefixtures("onnxruntime_only")
def test_int8_preserves_the_detections_of_a_real_model(nano, shared, tmp_path, caplog):
    frames = shared / "data/lenses/woodscape"
    small = barreleye.export(nano, tmp_path / "small.onnx", int8=frames / "0016*.jpg")
    onnx.checker.check_model(graph := onnx.load(small))
    assert {node.domain for node in graph.graph.node} == {""}
    assert sum(node.op_type == "QuantizeLinear" for node in graph.graph.node) > 80
    assert small.stat().st_size < nano.stat().st_size / 2
    metrics = json.loads((tmp_path / "small.int8.json").read_text())
    assert metrics["agreement"]["repeated"] > 0.6 and "box_ap50" not in metrics
    assert "mount" in caplog.text  # the comparison is in the model's own, upright view
    actual, reference = (
        barreleye.load(model, view="raw")(frames / "00164_FV.jpg") for model in (small, nano)
    )
    assert np.abs(actual.boxes - reference.boxes[0]).max(axis=1).min() < 12


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("max_pixel", [1, 255])
def test_int8_resolves_raw_and_normalized_pixels(max_pixel, symmetric):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 17]>
        identity (float[1, 3, 8, 8] images) => (float[1, 3, 8, 8] output) {
            hidden = Conv(images, weight)
            output = Conv(hidden, weight)
        }""")
    weight = np.eye(3, dtype=np.float32)[..., None, None]
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "weight"))
    images = max_pixel * np.random.default_rng(0).random((1, 3, 8, 8), np.float32)
    quantized = quantize_graph(model, [images], "model", symmetric).SerializeToString()
    [output] = onnxruntime.InferenceSession(quantized).run(None, {"images": images})
    assert 0 < np.abs(output - images).max() < max_pixel / 200


@pytest.mark.usefixtures("onnxruntime_only")
def test_int8_keeps_the_ray_branch_and_a_static_export_omits_it(tmp_path, caplog):
    model, _ = make_random_model(name="yolox-nano", ray_branch=True)
    save_model(model, path := tmp_path / "weights.safetensors")
    clip = write_video(tmp_path / "clip.mp4", [make_bright_box_frame()] * 2)
    small = barreleye.export(path, tmp_path / "small.onnx", int8=clip)
    assert "GridSample" in {node.op_type for node in onnx.load(small).graph.node}
    for runtime in ("onnxruntime", "openvino"):
        detector = barreleye.load(small, conf=0, runtime=runtime)
        assert detector(make_bright_box_frame()).has_polygon.all()
    barreleye.export(small, tmp_path / "board.onnx", static="160x96")
    assert "GridSample" not in (tmp_path / "board.operators.txt").read_text()
    assert "omits the ray branch" in caplog.text


def test_int8_accepts_a_labeled_dataset_or_a_video(run, garage, tmp_path, request):
    barreleye.export(run, tmp_path / "a.onnx", int8=garage)
    metrics = json.loads((tmp_path / "a.int8.json").read_text())
    assert (metrics["calibration_frames"], metrics["agreement"]["frames"]) == (8, 3)
    dtypes = {"int8", "float32"}
    assert set(metrics["box_ap50"]) == set(metrics["milliseconds"]["openvino"]) == dtypes
    for options in ({"int8": garage}, {"target": "tensorrt"}):
        with pytest.raises(BarreleyeError, match="int8 already"):
            barreleye.export(tmp_path / "a.onnx", tmp_path / "twice.onnx", **options)
    request.getfixturevalue("onnxruntime_only")
    clip = write_video(tmp_path / "clip.mp4", [make_bright_box_frame()] * 4)
    barreleye.export(run, tmp_path / "b.onnx", int8=clip, static="64x64")
    assert "QuantizeLinear" in (tmp_path / "b.operators.txt").read_text()
