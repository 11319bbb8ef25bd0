import subprocess
import sys

import numpy as np
import pytest
import torch
from support import detect_raw

import barreleye
from barreleye.detectors import road
from barreleye.models.model import TorchNetwork
from barreleye.pipeline.predictor import Predictor
from barreleye.training.initial_model import build_initial_model
from barreleye.training.recipe import build_recipe


def test_shipped_files_are_small():
    assert sum(path.stat().st_size for path in (road.MODEL.graph, road.MODEL.tensors)) < 8e6


def test_loads_without_torch_and_then_without_the_hub(detr, shared):
    script = (
        "import sys, barreleye; barreleye.load('road'); sys.modules['huggingface_hub'] = None; "
        "objects = barreleye.load('road')(sys.argv[1]); "
        "print(*objects.boxes[0], objects.labels[0], len(objects.polygons[0]), "
        "'torch' in sys.modules)"
    )
    frame = shared / "data/lenses/woodscape/00164_FV.jpg"
    fields = subprocess.check_output([sys.executable, "-c", script, frame], text=True).split()
    assert fields[4:] == ["vehicle", "24", "False"]


def test_the_initial_model_matches_the_onnx_model(detr, garage):
    dataset = barreleye.read_dataset(garage, "train")
    initial = build_initial_model(build_recipe({"init": "road"}), dataset)
    image = barreleye.read_image(dataset[0].path)
    with torch.no_grad():
        actual = detect_raw(
            Predictor(TorchNetwork(initial.model.eval()), classes=["person"]), image, 160
        )
    reference = barreleye.load("road", size=160, conf=0, classes="person")(image)
    assert actual.scores[:3] == pytest.approx(reference.scores[:3], rel=0.01)
    assert np.abs(actual.boxes[0] - reference.boxes[0]).max() < 0.5
