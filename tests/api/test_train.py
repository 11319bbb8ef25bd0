import csv
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import yaml
from safetensors import safe_open
from safetensors.torch import load_file
from support import TINY, make_random_model, make_star_polygon

import barreleye
from barreleye import BarreleyeError
from barreleye.geometry.polygons import convert_polygon_to_mask
from barreleye.media.images import write_image
from barreleye.models.serialization import read_model, save_model
from barreleye.structures import Dataset, Objects, Sample
from barreleye.training import validation
from barreleye.training.callbacks import Callback
from barreleye.training.recipe import DEFAULT_SETTINGS
from barreleye.training.run_directory import RunDirectory
from barreleye.training.trainer import Trainer

SMALL = TINY | {"model": "timm/test_resnet", "export_checkpoint": "last"}
FINE_TUNE = {key: value for key, value in TINY.items() if key != "tuning"}


def read_summary(run):
    return json.loads((run / "summary.json").read_text())


def read_state(run):
    with safe_open(run / "checkpoint.safetensors", "np") as file:
        return json.loads(file.metadata()["barreleye.state"])


def assert_equal_weights(*runs):
    weights = (load_file(run / "last.safetensors") for run in runs)
    torch.testing.assert_close(*weights, rtol=0, atol=0)


class InterruptAtStep(Callback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, trainer, batch, losses):
        if trainer.state.steps == self.step:
            signal.raise_signal(signal.SIGINT)


@pytest.fixture
def set_scores(monkeypatch):
    """Return a function that fixes the fitness and box AP50 of the next validations."""

    def set_values(*values):
        remaining = iter(values)

        def summarize(evaluator):
            value = next(remaining)
            return {"val_frames": len(evaluator.samples), "fitness": value, "box_ap50": value}

        monkeypatch.setattr(validation, "summarize_metrics", summarize)

    return set_values


def test_a_run_directory_has_all_of_its_files(run):
    assert {path.name for path in run.iterdir()} == {
        *("model.onnx", "best.safetensors", "last.safetensors", "checkpoint.safetensors"),
        *("recipe.yaml", "train.txt", "val.txt", "summary.json", "results.csv", "report.html"),
        *("train_batch0.jpg", "train_batch1.jpg", "val_labels.jpg", "val_predictions.jpg"),
        *("prompt.png", "tensorboard"),
    }
    assert len((run / "train.txt").read_text().splitlines()) == 8
    summary = read_summary(run)
    assert summary["finished"] and summary["steps"] == 2
    [row] = csv.DictReader((run / "results.csv").read_text().splitlines())
    assert {key: float(value) for key, value in row.items()} == summary["result"]


def test_the_stored_recipe_has_resolved_values_and_only_the_familys_keys(run):
    stored = yaml.safe_load((run / "recipe.yaml").read_text())
    assert (stored["format"], stored["model"], stored["view"]) == (2, "yolox-nano", "raw")
    assert stored["num_workers"] is not None and stored["optimizer"]["name"] == "adamw"
    assert "slim_neck" in DEFAULT_SETTINGS.keys() - stored.keys()


@pytest.mark.usefixtures("final_export_only")
def test_it_learns(tmp_path):
    """Large polygons in one whole batch, so that batch norm is the same in evaluation mode."""
    rng, samples = np.random.default_rng(0), []
    for index, center in enumerate([(24, 26), (40, 24), (26, 38), (38, 40)]):
        polygon, path = make_star_polygon(rng, center, 22), tmp_path / f"{index}.png"
        write_image(
            path, np.uint8(convert_polygon_to_mask(polygon, (64, 64))[..., None] * (255, 200, 0))
        )
        objects = Objects([polygon.bounds], [0], ["star"], outlines=[polygon])
        samples.append(Sample(path, (64, 64), objects, index))
    data = Dataset(tmp_path, tuple(samples), ("star",), (0,))
    settings = {"epochs": 120, "augment": "none", "optimizer.learning_rate": 6e-4}
    settings |= {"val_fraction": 0, "validation": False, "export_checkpoint": "last"}
    run = barreleye.train(data, tmp_path / "run", set=TINY | settings)
    assert barreleye.evaluate(run, data, split="train")["polygon"]["ap50"] > 0.5


@pytest.mark.usefixtures("fast_saves")
@pytest.mark.parametrize("model", ["yolox-nano", "parking-n"])
def test_an_interrupted_run_resumes_to_identical_weights(garage, tmp_path, model):
    options = {"set": FINE_TUNE | {"epochs": 2, "export_checkpoint": "last"}, "device": "cpu"}
    if model == "parking-n":  # with a teacher and both regularizers in the checkpoint
        save_model(make_random_model(name="yolov5-n")[0], init := tmp_path / "init.safetensors")
        options["set"] |= {
            "init": str(init),
            "tuning": "l2sp",
            "lwf_weight": 1,
            "augment.mosaic": 1,
        }
    else:
        options["set"] |= {"tuning": "scratch", "prompt": "frame:8"}
    whole = barreleye.train(garage, tmp_path / "whole", model=model, **options)
    resumed = tmp_path / "resumed"
    with pytest.raises(KeyboardInterrupt):
        barreleye.train(garage, resumed, model=model, callbacks=[InterruptAtStep(3)], **options)
    assert read_summary(resumed)["steps"] == 3
    barreleye.train(garage, resumed, resume=True, workers=1, device="cpu")
    assert_equal_weights(resumed, whole)
    assert ("loss_distillation" in read_summary(resumed)["result"]) == (model == "parking-n")


@pytest.mark.usefixtures("final_export_only")
def test_a_killed_script_leaves_no_worker_and_no_lock_and_resumes(garage, tmp_path):
    run, script = tmp_path / "run", tmp_path / "script.py"
    options = {"set": TINY, "epochs": 10000, "workers": 1}
    # No `__main__` guard.
    script.write_text(f"import barreleye\nbarreleye.train('{garage}', '{run}', **{options})")
    with subprocess.Popen([sys.executable, script]) as process:
        try:
            while process.poll() is None and not (run / "best.safetensors").exists():
                time.sleep(0.02)
            children = psutil.Process(process.pid).children()
            assert children
            for resume in (False, True):
                with pytest.raises(BarreleyeError, match="in use by another command"):
                    barreleye.train(garage, run, resume=resume)
        finally:
            process.kill()
    deadline = time.monotonic() + 30
    for child in children:
        with suppress(psutil.NoSuchProcess):
            while child.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline
                time.sleep(0.1)
    epochs = read_state(run)["batches"] // 2 + 1
    barreleye.train(garage, run, resume=True, epochs=epochs, workers=0)
    assert read_summary(run)["finished"] and read_summary(run)["epochs"] == epochs


@pytest.mark.usefixtures("fast_saves")
def test_a_signal_to_the_workers_too_still_saves(garage, tmp_path):
    class SignalWorkers(Callback):
        def on_epoch_end(self, trainer):
            [worker] = set(multiprocessing.active_children()) - other_children
            os.kill(worker.pid, signal.SIGINT)
            os.kill(worker.pid, signal.SIGTERM)

    other_children = set(multiprocessing.active_children())
    options = {"set": SMALL, "epochs": 9, "workers": 1}
    with pytest.raises(KeyboardInterrupt):
        callbacks = [SignalWorkers(), InterruptAtStep(7)]
        barreleye.train(garage, tmp_path / "run", callbacks=callbacks, **options)
    assert read_state(tmp_path / "run")["steps"] == 7
    assert set(multiprocessing.active_children()) <= other_children


@pytest.mark.usefixtures("fast_saves")
def test_a_kill_before_any_write_leaves_a_run_that_resumes(garage, tmp_path, monkeypatch):
    """Every file is renamed into place, so a copy before each rename is what a kill leaves."""
    run, snapshots, rename = tmp_path / "run", [], Path.replace

    def copy_and_rename(source, target):
        snapshots.append(shutil.copytree(run, tmp_path / f"before-{len(snapshots)}-{target.name}"))
        return rename(source, target)

    def read_outputs(directory):
        names = ("model.onnx", "best.safetensors", "last.safetensors", "report.html")
        return {name: (directory / name).read_bytes() for name in names}

    options = {"set": SMALL | {"batch_size": 8, "export_checkpoint": "best"}, "device": "cpu"}
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_and_rename)
        barreleye.train(garage, run, **options)
    assert len(snapshots) > 10
    for snapshot in snapshots:
        assert not RunDirectory(snapshot).read_summary().get("finished")
        if (snapshot / "checkpoint.safetensors").exists() and read_state(snapshot)["progress"] >= 1:
            assert (snapshot / "model.onnx").read_bytes() == read_outputs(run)["model.onnx"]
    for snapshot in (*snapshots[:2], *snapshots[-12:]):  # the first files, and the last saves
        barreleye.train(garage, snapshot, resume=(snapshot / "recipe.yaml").exists(), **options)
        assert read_outputs(snapshot) == read_outputs(run), snapshot.name
        assert read_summary(snapshot)["finished"] and len(read_summary(snapshot)["history"]) == 1
        assert not list(snapshot.glob(".*"))


@pytest.mark.usefixtures("fast_saves")
def test_a_finished_run_can_be_extended_but_not_changed(run, garage, tmp_path):
    copy, data = shutil.copytree(run, tmp_path / "run"), shutil.copytree(garage, tmp_path / "data")
    with pytest.raises(BarreleyeError, match="add --resume"):
        barreleye.train(garage, copy, set=TINY)
    with pytest.raises(BarreleyeError, match="trained with batch_size 4, not 2"):
        barreleye.train(garage, copy, resume=True, batch=2)
    with pytest.raises(BarreleyeError, match="trained on other images"):
        barreleye.train(garage / "val.json", copy, resume=True)
    with pytest.raises(BarreleyeError, match="validated on other images"):
        barreleye.train(garage, copy, val=garage / "train.json", resume=True)
    labels = json.loads((data / "val.json").read_text())
    (data / "val.json").write_text(json.dumps(labels | {"annotations": labels["annotations"][1:]}))
    with pytest.raises(BarreleyeError, match="labels have changed"):
        barreleye.train(data, copy, resume=True, epochs=2)
    assert read_summary(barreleye.train(garage, copy, resume=True, epochs=2))["steps"] == 4


@pytest.mark.usefixtures("fast_saves")
def test_out_of_memory_gives_options_with_which_the_run_resumes(garage, tmp_path):
    def fail_in_second_epoch(model, batch, outputs):
        if len(batch.images) > 2 and (tmp_path / "run/results.csv").exists():
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return torch.tensor(0.0)

    options = {"epochs": 2, "loss_terms": {"probe": fail_in_second_epoch}, "device": "cpu"}
    with pytest.raises(BarreleyeError, match="--resume --batch 2 --set grad_accum_steps=2"):
        barreleye.train(garage, tmp_path / "run", set=SMALL, **options)
    run = barreleye.train(
        garage, tmp_path / "run", resume=True, batch=2, set="grad_accum_steps=2", **options
    )
    assert (read_summary(run)["steps"], read_summary(run)["result"]["loss_probe"]) == (4, 0)


@pytest.mark.usefixtures("fast_saves")
def test_minutes_end_the_schedule(garage, tmp_path, monkeypatch):
    """On a clock that advances only in `train_step`."""
    clock, train_step = [0.0], Trainer.train_step

    def run_slow_step(self, batch):
        clock[0] += 5
        return train_step(self, batch)

    monkeypatch.setattr(Trainer, "train_step", run_slow_step)
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    run = barreleye.train(garage, tmp_path / "run", minutes=1, set=SMALL, workers=0)
    assert read_summary(run)["finished"] and 45 <= clock[0] <= 60


@pytest.mark.usefixtures("fast_saves")
def test_early_stopping_finishes_the_run_with_the_best_weights(garage, tmp_path, set_scores):
    set_scores(0.1, 0.3, 0.2, 0.3)
    settings = SMALL | {"epochs": 50, "early_stopping_rounds": 2, "val_interval": 2}
    run = barreleye.train(garage, tmp_path / "run", set=settings)
    summary = read_summary(barreleye.train(garage, run, set=settings, resume=True))
    assert summary["finished"] and summary["stopped_early"]
    assert [entry["epoch"] for entry in summary["history"]] == [2, 4, 6, 8]


@pytest.mark.usefixtures("fast_saves")
@pytest.mark.parametrize(
    ("settings", "known_class_count", "exports_baseline"),
    [({}, 9, True), ({}, 1, False), ({"coordinate_attention": True}, 9, False)],
)
def test_a_better_baseline_is_exported_only_if_it_is_the_requested_model(
    garage, tmp_path, set_scores, caplog, settings, known_class_count, exports_baseline
):
    names = barreleye.read_dataset(garage, "train").names[:known_class_count]
    model = barreleye.build_model("yolox-nano", names)
    save_model(model, init := tmp_path / "init.safetensors")
    set_scores(0.9, 0.1)
    run = barreleye.train(garage, tmp_path / "run", init=init, view="raw", set=FINE_TUNE | settings)
    assert read_summary(run)["kept_start"] == exports_baseline
    architecture = read_model(run / "best.safetensors").spec.architecture
    assert architecture.coordinate_attention == bool(settings)
    assert "box AP50 0.900. Fine-tuned, raw: box AP50 0.100" in caplog.text


@pytest.mark.usefixtures("fast_saves")
def test_init_keeps_the_runs_layers_and_splits(garage, tmp_path, caplog):
    data = barreleye.read_dataset(garage, "train")
    first_settings = SMALL | {"head": "polar", "rays": 36, "prompt": "frame:8", "val_fraction": 0.3}
    first = barreleye.train(data.with_samples(data.samples[:6]), tmp_path / "a", set=first_settings)
    options = {"init": first, "epochs": 1, "set": {"val_fraction": 0.4, "split_seed": 7}}
    second = barreleye.train(data, tmp_path / "b", **options)
    specs = [read_model(run / "last.safetensors").spec for run in (first, second)]
    assert (specs[1].architecture, specs[1].prompt) == (specs[0].architecture, specs[0].prompt)
    before, after = (RunDirectory(run).read_split_assignment() for run in (first, second))
    assert before.items() <= after.items() and len(after) == 8

    trained = data.with_samples(s for s in data.samples if before.get(s.fingerprint) == "train")
    third = barreleye.train(trained, tmp_path / "c", init=first, epochs=1, prompt="none", size=64)
    assert read_model(third / "last.safetensors").prompt is None
    assert read_summary(third)["result"] is None and "No validation" in caplog.text


@pytest.mark.usefixtures("fast_saves")
def test_labels_that_are_too_small_to_train_on_are_counted(garage, tmp_path, caplog):
    sample = barreleye.read_dataset(garage, "train")[0]
    objects = Objects([[0, 0, 2, 90], [0, 0, 90, 90]], [0, 0], ["a"])
    data = Dataset(tmp_path, (Sample(sample.path, sample.size, objects, 0),), ("a",), (0,))
    barreleye.train(data, tmp_path / "run", set=SMALL | {"val_fraction": 0, "validation": False})
    assert "1 of 2 labels are under 2 pixels at --size 64" in caplog.text


@pytest.mark.usefixtures("fast_saves")
def test_a_nan_stops_the_run_and_leaves_finite_weights(garage, tmp_path):
    settings = {"optimizer": {"name": "sgd", "learning_rate": 1e30}, "max_grad_norm": None}
    with pytest.raises(BarreleyeError, match=r"not finite.*last good weights"):
        barreleye.train(garage, tmp_path / "run", set=TINY | settings, epochs=9)
    weights = load_file(tmp_path / "run/last.safetensors")
    assert all(tensor.isfinite().all() for tensor in weights.values())


@pytest.mark.usefixtures("final_export_only")
def test_without_val_images_are_held_out_and_eval_uses_them(garage, tmp_path, caplog):
    labels, settings = garage / "train.json", {"val_fraction": 0.25, "precision": "bfloat16"}
    run = barreleye.train(labels, tmp_path / "run", set=TINY | settings)
    assert barreleye.evaluate(run, labels)["box"]["frames"] == 2
    assert "only the 2 of 8" in caplog.text
    assert barreleye.evaluate(run, labels, split="train")["box"]["frames"] == 6


@pytest.mark.usefixtures("fast_saves")
def test_zero_shot_changes_nothing(run, garage, tmp_path):
    assert_equal_weights(
        barreleye.train(garage, tmp_path / "run", init=run, tuning="zero-shot"), run
    )


@pytest.mark.usefixtures("fast_saves")
@pytest.mark.parametrize("split", ["train", "val"])
def test_a_corrupt_image_is_named_once_and_the_rest_are_used(garage, tmp_path, command, split):
    data = shutil.copytree(garage, tmp_path / "data")
    (corrupt := data / split / "0002.jpg").write_bytes(corrupt.read_bytes()[:3000])
    settings = (f"--set={key}={value}" for key, value in (SMALL | {"epochs": 2}).items())
    status, _, stderr = command("train", data, "-o", tmp_path / "run", *settings)
    assert status == 2 and stderr.count(str(corrupt)) == 1
    summary = read_summary(tmp_path / "run")
    assert summary["finished"] and len(summary["unreadable"]) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tuning": "scratch", "prompt": "frame:400"}, "--prompt frame:400"),
        ({"tuning": "scratch", "prompt": "fill:9"}, "--prompt fill:9"),
        ({"tuning": "l2sp", "model": "yolox-m"}, "needs pretrained weights"),
        ({"tuning": "zero-shot", "model": "timm/test_resnet"}, "pretrained head"),
        ({"model": "yolox-xl"}, "yolox-xl"),
        ({"init": "missing.onnx"}, "no such file"),
        ({"view": "tiled"}, "'raw', 'upright'"),
        ({"view": "upright", "prompt": "frame:8"}, "applies to the raw image"),
        ({"lens": 20}, "field of view"),
        ({"rig": "rig.yaml", "mount": "wall"}, "--rig"),
        ({"tuning": "scratch", "device": "cuda:99"}, "--device cuda:99"),
        ({"tuning": "scratch", "logger": "wanb"}, "did you mean wandb"),
        ({"tuning": "scratch", "set": "loss.focal=true"}, "does not use the key loss.focal"),
    ],
)
def test_invalid_options_are_rejected_before_any_write(garage, tmp_path, options, message):
    with pytest.raises(BarreleyeError, match=message):
        barreleye.train(garage, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
