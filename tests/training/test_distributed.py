import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from service.live import find_free_port
from support import TINY

import barreleye

TUNING_BY_MODEL = {"yolox-nano": "pt-ft", "yolov5-n": "ft"}
SETTINGS = {
    "image_size": 64,
    "batch_size": 4,
    "epochs": 2,
    "precision": "float32",
    "freeze_batch_norm": True,
    "view": "raw",
    "optimizer.name": "sgd",
    "optimizer.learning_rate": 1e-3,
}
# Runs `python -m barreleye` for each command, so that the processes import torch only once.
SCRIPT = """
import runpy, sys
for sys.argv[1:] in {commands}:
    try:
        runpy.run_module("barreleye", run_name="__main__")
    except SystemExit as result:
        if result.code:
            raise
"""


def read_history(run):
    return json.loads((run / "summary.json").read_text())["history"]


@pytest.mark.usefixtures("fast_saves")
def test_two_processes_train_and_score_as_one_does(garage, tmp_path):
    """With frozen batch norm statistics, only rounding differs."""
    commands = []
    for model, tuning in TUNING_BY_MODEL.items():
        directory, settings = tmp_path / model, SETTINGS | {"tuning": tuning}
        init_settings = TINY | {"epochs": 8, "val_interval": 8, "export_checkpoint": "last"}
        init = barreleye.train(garage, directory / "init", model=model, set=init_settings)
        barreleye.train(garage, directory / "one", init=init, set=settings)
        arguments = ["train", garage, "-o", directory / "two", "--init", init, "--device", "cpu"]
        commands.append([*map(str, arguments), *(f"--set={k}={v}" for k, v in settings.items())])
    (script := tmp_path / "script.py").write_text(SCRIPT.format(commands=commands))
    launch = f"launch --multi_gpu --num_processes 2 --main_process_port {find_free_port()}"
    command = [sys.executable, "-m", "accelerate.commands.accelerate_cli", *launch.split(), script]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    for message in ("in 2 processes", "The run is in"):
        assert process.stderr.count(message) == len(commands)
    for model in TUNING_BY_MODEL:
        runs = tmp_path / model / "two", tmp_path / model / "one"
        for actual, expected in zip(*map(read_history, runs), strict=True):
            assert actual == pytest.approx(expected, rel=1e-3, abs=1e-5), model
            assert actual["val_frames"] == 3
        actual, expected = (load_file(run / "last.safetensors") for run in runs)
        assert all(torch.allclose(actual[key], expected[key], atol=1e-4) for key in expected), model
        assert len(list((runs[0] / "tensorboard").iterdir())) == 1
