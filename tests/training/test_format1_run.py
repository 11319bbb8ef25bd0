"""format1/ holds a run that release 0.2.0 made of format1/data, stopped after two of three epochs.

Its weights are left out: only their names and shapes are kept, and seeded values fill them in.
results.json is what that release then detected with the run, and its losses on resuming it.
"""

import json
import lzma
import math
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from safetensors.numpy import save_file

import barreleye
from barreleye import ModelSpec
from barreleye.models.model import DetectionModel
from barreleye.structures.format1 import migrate_tensor_name

FIXTURE = Path(__file__).parent / "format1"
STORED = json.loads(lzma.decompress((FIXTURE / "tensors.json.xz").read_bytes()))


def generate_tensor(name, shape, dtype, rng):
    if len(shape) == 4 and "exp_avg" not in name:
        return (rng.normal(size=shape) * (2 / math.prod(shape[1:])) ** 0.5).astype(dtype)
    is_scale = name.endswith(("weight", "running_var", "step", "exp_avg_sq"))
    return np.asarray(is_scale + rng.uniform(0, 0.01, shape), dtype)


def restore_run(directory):
    shutil.copytree(FIXTURE / "run", directory)
    rng = np.random.default_rng(0)
    for file, stored in STORED["files"].items():
        tensors = {
            name: generate_tensor(name, shape, dtype, rng)
            for name, (dtype, shape) in stored["tensors"].items()
        }
        save_file(tensors, directory / file, stored["metadata"])
    graph = onnx.load_model_from_string(lzma.decompress((FIXTURE / "model.onnx.xz").read_bytes()))
    for tensor in graph.graph.initializer:  # at this scale the outputs neither vanish nor saturate
        tensor.raw_data = (
            tensor.raw_data or (0.83 * generate_tensor("", tensor.dims, "<f4", rng)).tobytes()
        )
    onnx.save(graph, directory / "model.onnx")
    return directory


@pytest.fixture
def old_run(tmp_path):
    return restore_run(tmp_path / "run")


@pytest.fixture
def results():
    return json.loads((FIXTURE / "results.json").read_text())


def test_the_detections_are_unchanged(old_run, results):
    objects = barreleye.load(old_run, runtime="onnxruntime")(FIXTURE / "data/images/0.png", conf=0)
    assert objects.boxes[:3] == pytest.approx(np.array(results["boxes"]), abs=0.1)
    assert objects.scores[:3] == pytest.approx(results["scores"], rel=1e-3)


@pytest.mark.usefixtures("final_export_only")
def test_resuming_gives_the_original_losses(old_run, results):
    before = json.loads((old_run / "summary.json").read_text())
    barreleye.train(FIXTURE / "data", old_run, resume=True)
    after = json.loads((old_run / "summary.json").read_text())
    assert (before["finished"], after["finished"], after["steps"]) == (False, True, 3)
    assert after["history"][:-1] == before["history"]
    losses = {key: after["history"][-1][key] for key in results["losses"]}
    assert losses == pytest.approx(results["losses"], rel=0.01)


@pytest.mark.parametrize("architecture", STORED["architectures"])
def test_every_family_keeps_the_shapes_and_order_of_its_tensors(architecture):
    """The order matters too: a checkpoint's optimizer state is stored by index."""
    with torch.device("meta"):
        spec = {"format": 1, "architecture": json.loads(architecture), "classes": ["a", "b"]}
        model = DetectionModel(ModelSpec.from_json(json.dumps(spec), "format 1"))
    tensors = [(name, list(tensor.shape)) for name, tensor in model.state_dict().items()]
    stored = STORED["architectures"][architecture]
    assert tensors == [(migrate_tensor_name(name), shape) for name, shape in stored.items()]
