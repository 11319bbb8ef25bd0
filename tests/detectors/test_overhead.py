import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import barreleye
from barreleye.api.track import load_for_tracking
from barreleye.detectors import overhead, overhead_large
from barreleye.detectors.downloads import DownloadError, get_cache_directory
from barreleye.detectors.registry import DETECTORS
from barreleye.geometry.boxes import compute_box_centers, compute_box_iou
from barreleye.models.model import TorchNetwork
from barreleye.models.pretrained import read_weights
from barreleye.pipeline.windows import WindowContext


@pytest.fixture
def cache(nano, tmp_path, monkeypatch):
    """A cache directory that holds YOLOX-nano, as an offline user would fill it."""
    monkeypatch.setenv("BARRELEYE_CACHE", str(tmp_path))
    shutil.copy(nano, get_cache_directory() / "yolox_nano.onnx")
    return tmp_path


def test_shipped_files_are_small():
    assert sum(path.stat().st_size for path in (overhead.MODEL.graph, overhead.MODEL.tensors)) < 4e6
    assert sum(path.stat().st_size for path in overhead.MODEL.graph.parent.iterdir()) < 14e6


def test_the_large_model_matches_its_torch_network_across_tiles(cache, shared):
    from recipes.overhead import networks

    try:
        model = networks.build_large_model()
    except DownloadError as error:
        pytest.skip(str(error))
    networks.load_trained_tensors(model, overhead_large.MODEL.tensors)
    image = barreleye.read_image(shared / "data/clips/plaza_001.jpg")[256:448, 128:576].copy()
    detector = barreleye.load("overhead-large")
    [actual], [reference] = (
        network([image], 0.1) for network in (detector.predictor.network, TorchNetwork(model))
    )
    assert len(actual.scores) and detector.config.view == "upright"
    assert np.sort(actual.scores) == pytest.approx(np.sort(reference.scores), abs=1e-3)


def test_the_large_model_cannot_be_trained(garage, tmp_path):
    with pytest.raises(barreleye.BarreleyeError, match="overhead-large cannot be trained"):
        barreleye.train(garage, tmp_path / "run", init="overhead-large")


@pytest.mark.parametrize(("model", "min_score"), [("overhead", 0.3), ("yolox-nano", 0.1)])
def test_only_an_uncalibrated_model_tracks_low_scores(cache, model, min_score):
    detector, conf = load_for_tracking(model, {})
    assert (detector.config.conf, conf) == pytest.approx((min_score, 0.3))


def test_it_is_joined_without_torch(cache):
    code = "import barreleye, sys; print(barreleye.load().names, 'torch' in sys.modules)"
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert result.stdout.strip() == f"{overhead.CLASSES} False"


def test_trainable_weights_match_the_onnx_model_and_frozen_stages_are_stock(cache, nano, shared):
    model, stock = read_weights(DETECTORS["overhead"].fetch_trainable_weights()), read_weights(nano)
    for name, tensor in stock.network.backbone.stages[:1].state_dict().items():
        torch.testing.assert_close(model.network.backbone.stages.state_dict()[name], tensor)
    image = barreleye.read_image(shared / "data/clips/plaza_001.jpg")[256:576, 256:576].copy()
    [actual], [reference] = (
        n([image], 0.3) for n in (barreleye.load().predictor.network, TorchNetwork(model))
    )
    assert len(actual.scores)
    assert np.sort(actual.scores) == pytest.approx(np.sort(reference.scores), abs=1e-3)


def test_it_finds_the_vehicles_right_under_a_camera_that_it_never_saw(cache, shared):
    objects = barreleye.load(mount="ceiling")(shared / "data/clips/plaza_001.jpg")
    clip = json.loads((shared / "data/clips/plaza.json").read_text())
    boxes = np.array([label["box"] for label in clip["frames"]["1"] if label["label"] != "ignore"])
    near = (
        np.linalg.norm(compute_box_centers(boxes) - clip["circle"][:2], axis=1)
        < 0.6 * clip["circle"][2]
    )
    assert near.any() and (compute_box_iou(boxes[near], objects.boxes).max(axis=1) > 0.5).all()


@pytest.mark.parametrize(
    ("classes", "count"), [("vehicle,motorbike", 6), ("person,dog", 80), ("all", 80)]
)
def test_other_classes_come_from_the_stock_weights(cache, classes, count):
    detector = barreleye.load(classes=classes)
    assert len(detector.names) == count
    assert (detector.config.context == WindowContext()) == (count == 80)


def test_the_tilt_is_estimated_by_the_stock_weights(cache, nano, shared):
    image = barreleye.read_image(shared / "data/cameras/wall-five-people.jpg")
    pipelines = [barreleye.load(model).feed() for model in ("overhead", nano)]
    for pipeline in pipelines:
        pipeline.calibrate(image)
    assert pipelines[0].camera.pose == pipelines[1].camera.pose
