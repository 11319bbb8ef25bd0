import copy
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
import torch
from support import make_bright_box_frame, make_random_model

import barreleye
from barreleye import BarreleyeError
from barreleye.detectors import runtime
from barreleye.detectors.decoding import Decoder
from barreleye.detectors.family import SessionNetwork
from barreleye.detectors.model_file import InputFormat
from barreleye.detectors.onnx_files import MAPS, strip_decoding
from barreleye.geometry.boxes import compute_box_iou
from barreleye.training.export import export_onnx


def build_stable_model(**architecture):
    """Return a random model that attenuates rounding errors, and a batch of images.

    With batch norm's default weight of 1, each layer would amplify the errors.
    """
    model, images = make_random_model(**architecture)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            torch.nn.init.constant_(layer.weight, 0.3)
            torch.nn.init.constant_(layer.bias, 0.5)
    with torch.no_grad():
        model.train()(images.permute(0, 3, 1, 2))
    return model.eval(), images


@pytest.mark.parametrize(
    "architecture",
    [
        {"name": "yolox-nano", "kinds": (1, 3)},
        {"name": "yolox-nano", "head": "polar", "rays": 12},
        {"name": "yolox-nano", "head": "box"},
        {"name": "yolov5-n", "head": "box", "kinds": (2, 1)},
    ],
)
def test_sparse_decoding_matches_dense_decoding(architecture):
    model, images = build_stable_model(**architecture)
    with torch.no_grad():
        dense = {
            name: tensor.numpy()
            for name, tensor in model.decode(model(images.permute(0, 3, 1, 2))).items()
        }
    graph = strip_decoding(onnx.load_model_from_string(export_onnx(model)), "model")
    ranked = np.sort(dense["scores"].ravel())[-60:-20]
    conf = ranked[np.diff(ranked).argmax() :][:2].mean()  # the middle of the widest score gap
    network = SessionNetwork(
        runtime.open_session(graph, "model"), Decoder(model.spec), InputFormat()
    )
    for index, candidates in enumerate(network(images.numpy(), conf)):
        cells, classes = np.nonzero(dense["scores"][index] >= conf)
        expected_order = np.lexsort((dense["boxes"][index, cells].sum(axis=1), classes))
        actual_order = np.lexsort((candidates.boxes.sum(axis=1), candidates.classes))
        assert (
            len(actual_order)
            and candidates.classes[actual_order].tolist() == classes[expected_order].tolist()
        )
        expected = dense["scores"][index, cells, classes][expected_order]
        assert candidates.scores[actual_order] == pytest.approx(expected, rel=1e-4)
        _, _, _, centers, radii, _ = candidates
        columns = {"boxes": candidates.boxes, "centers": centers, "radii": radii}
        for name in set(dense) - {"scores"}:
            expected = dense[name][index, cells[expected_order]]
            assert columns[name][actual_order] == pytest.approx(expected, abs=0.005)


def test_output_maps_are_found_with_or_without_names(run):
    named = onnx.load(run / "model.onnx")
    assert [output.name for output in named.graph.output] == ["boxes", "scores", "centres", "radii"]
    assert [output.name for output in strip_decoding(named, "model").graph.output] == list(MAPS)
    unnamed = copy.deepcopy(named)
    for node in unnamed.graph.node:
        for names in (node.input, node.output):
            names[:] = [
                f"/head/Concat_{MAPS.index(name)}" if name in MAPS else name for name in names
            ]
    image = make_bright_box_frame((64, 64))[None]
    old, new = (
        runtime.open_session(strip_decoding(model, "model"), "model")(image)
        for model in (unnamed, named)
    )
    assert len(old) == 3 and all(map(np.array_equal, old, new, strict=True))


def test_openvino_matches_onnx_runtime_without_telemetry(run, caplog):
    reference, actual = (
        barreleye.load(run, runtime=name, conf=0, precision="float32")(
            make_bright_box_frame((64, 64))
        )
        for name in runtime.RUNTIMES
    )
    assert reference.scores[:5] == pytest.approx(actual.scores[:5], rel=1e-3)
    # Also compare the unmodified graph, which is what other programs run.
    graph, image = onnx.load(run / "model.onnx"), make_bright_box_frame((64, 64))[None]
    reference, actual = (
        runtime.open_session(graph, "model", name)(image) for name in runtime.RUNTIMES
    )
    assert reference[0] == pytest.approx(actual[0], abs=0.01)
    assert "ONNX Runtime on the CPU" in caplog.text and "OpenVINO on the CPU" in caplog.text
    assert sys.modules["openvino_telemetry"] is None


def test_sigint_is_handled_after_openvino_models_are_freed(run):
    script = """
import gc, signal, sys, barreleye
first, second = (barreleye.load(sys.argv[1], runtime="openvino") for _ in range(2))
del first; gc.collect()
del second; gc.collect()
signal.signal(signal.SIGINT, lambda *_: print("stopped"))
signal.raise_signal(signal.SIGINT)
"""
    assert subprocess.check_output([sys.executable, "-c", script, run]) == b"stopped\n"


@pytest.mark.parametrize(
    ("package", "reason"), [("numpy", "no CUDA"), ("onnxruntime_gpu", "shadows")]
)
def test_missing_cuda_error_shows_install_command(run, monkeypatch, package, reason):
    monkeypatch.setattr(runtime.onnxruntime, "get_available_providers", list)
    monkeypatch.setattr(runtime, "distributions", lambda: [SimpleNamespace(name=package)])
    command = r'pip install "onnxruntime-gpu\[cuda,cudnn\]"'
    with pytest.raises(BarreleyeError, match=f"{reason}.*{command}"):
        barreleye.load(run, device="cuda")


def test_auto_precision_preserves_detections(nano, shared):
    frame = shared / "data/real/frames/ytb_000001.jpg"
    options = {"runtime": "openvino", "mount": "ceiling", "conf": 0.2}
    reference, actual = (
        barreleye.load(nano, precision=precision, **options)(frame)
        for precision in ("float32", "auto")
    )
    reference = reference[reference.scores > 0.3]
    iou = compute_box_iou(reference.boxes, actual.boxes)
    assert len(reference) > 10 and np.quantile(iou.max(axis=1), 0.1) > 0.85
    assert np.abs(actual.scores[iou.argmax(axis=1)] - reference.scores).mean() < 0.03
