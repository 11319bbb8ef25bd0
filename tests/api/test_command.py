import json
import shutil
import subprocess
import sys
import time
from functools import partial

import pytest
from support import read_jsonl

import barreleye
from barreleye import BarreleyeError, errors, read_dataset
from barreleye.datasets.demo_scene import write_garage_video
from barreleye.datasets.detections import serialize_objects
from barreleye.training.trainer import Trainer


def test_eval_export_and_detect_follow_on_a_run(run, garage, tmp_path, command):
    result = command("eval", run, garage, "-o", tmp_path / "scores", "--conf", "0")
    assert result.status == 0 and "AP50" in result.out and "vehicle <- vehicle" in result.err
    assert command("export", run, "-o", model := tmp_path / "model.onnx").status == 0
    assert (
        command(
            "detect", garage / "val", "--model", model, "-o", tmp_path / "out", "--conf", "0"
        ).status
        == 0
    )
    assert (
        len(
            read_jsonl(detections_path := tmp_path / "out/detections.jsonl")[0]["objects"][0][
                "polygon"
            ]
        )
        == 24
    )
    direct = json.loads((tmp_path / "scores/metrics.json").read_text())["box"]
    assert barreleye.evaluate(None, garage, detections=detections_path)["box"][
        "ap50"
    ] == pytest.approx(direct["ap50"], abs=0.01)


def test_classes_are_matched_by_name_and_those_without_a_match_are_named(run, garage, caplog):
    barreleye.evaluate(
        run, read_dataset(garage, "val", rename=["cone=bollard", "vehicle=Vehicles"])
    )
    assert "Vehicles <- vehicle; person <- person; bollard <- nothing" in caplog.text
    assert "Without a match: cone" in caplog.text


def test_eval_rejects_a_runs_own_frames_wherever_they_are_moved(run, garage, tmp_path):
    moved = shutil.copytree(garage, tmp_path / "elsewhere")
    with pytest.raises(BarreleyeError, match="--split train"):
        barreleye.evaluate(run / "model.onnx", moved / "train.json")


@pytest.mark.parametrize("kind", ["lines", "coco"])
def test_another_detectors_results_are_matched_by_name_or_id(garage, tmp_path, kind):
    dataset, path = read_dataset(garage, "val"), tmp_path / "found.json"
    frames, results = [], []
    for sample in dataset.samples:
        records = serialize_objects(sample.objects)
        for record, index in zip(records, sample.objects.classes, strict=True):
            record["label"] = record["label"].replace("vehicle", "Truck")
            ids = {"image_id": sample.id, "category_id": dataset.class_ids[index]}
            results.append(ids | {"score": 1, "segmentation": [record["polygon"]]})
        frames.append(json.dumps({"source": f"C:\\train\\{sample.path.name}", "objects": []}))
        frames.append(json.dumps({"source": f"C:\\val\\{sample.path.name}", "objects": records}))
    path.write_text("\r\n".join(frames) if kind == "lines" else json.dumps(results), "utf-8-sig")
    assert barreleye.evaluate(None, dataset, detections=path)["polygon"]["ap50"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("arguments", "error_message"),
    [
        ("detect missing.jpg --model RUN -o out", "missing.jpg: no such file"),
        ("detect DATA/val --model missing.onnx -o out", "no such model"),
        ("detect DATA/val --model DATA/val.json -o out", "not an ONNX file"),
        ("detect DATA/val --model RUN -o out --view sideways", "choose from raw, tiled, upright"),
        ("detect DATA/val --model RUN -o out --classes giraffe", "has only vehicle, person, cone"),
        ("detect DATA/val --model RUN -o out --lens 5", "60 to 300"),
        ("detect DATA/val --model RUN -o out --conf 30", "from 0 to 1"),
        ("detect DATA/val --model RUN -o out --size big", "--size"),
        ("detect DATA/val --model RUN -o DATA/val.json", "is a file"),
        ("detect DATA/val.json --model RUN -o out", "val.json"),
        ("export RUN rtsp://me:hunter2@cam.test -o out.onnx", "rtsp://cam.test"),
        ("export RUN -o RUN/model.onnx --overwrite", "is an input"),
        ("eval RUN", "eval M DATA"),
        ("train missing.json -o out", "no such file"),
        ("train DATA -o out --tuning full", "'ft'"),
        ("train DATA -o DATA", "not empty"),
        ("demo -o DATA", "not empty"),
    ],
)
def test_a_usage_error_gets_one_line_and_status_2(
    arguments, error_message, run, garage, tmp_path, command, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    result = command(
        *(
            argument.replace("RUN", str(run)).replace("DATA", str(garage))
            for argument in arguments.split()
        )
    )
    assert (result.status, result.err.count("\n")) == (2, 1) and error_message in result.err
    assert not list(tmp_path.iterdir())


def test_a_missing_extra_is_named(garage, tmp_path, command, monkeypatch):
    monkeypatch.setattr(errors, "find_spec", lambda name: None)
    assert "[train] extra" in command("train", garage, "-o", tmp_path / "run").err


def test_detecting_and_scoring_import_no_torch(run, garage):
    script = (
        "import sys, barreleye; barreleye.evaluate(*sys.argv[1:]); "
        "[getattr(barreleye, name) for name in barreleye.__all__]; sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script, run, garage]).returncode == 0


@pytest.mark.usefixtures("final_export_only")
def test_the_demo_does_the_whole_job(tmp_path, command, monkeypatch):
    """The clock advances by 10 s at each training step, which ends the time budget early."""
    steps, train_step, get_time = [], Trainer.train_step, time.monotonic

    def record_step(trainer, batch):
        steps.append(None)
        return train_step(trainer, batch)

    monkeypatch.setattr(Trainer, "train_step", record_step)
    monkeypatch.setattr(time, "monotonic", lambda: get_time() + 10 * len(steps))
    write_short_video = partial(write_garage_video, seconds=2)
    monkeypatch.setattr("barreleye.api.demo.write_garage_video", write_short_video)
    monkeypatch.setattr("barreleye.api.demo._FRAMES_PER_SPLIT", {"train": 4, "val": 2, "test": 2})
    result = command("demo", "-o", tmp_path, "--minutes", "1")
    assert result.status == 0 and str(tmp_path / "detections") in result.err
    assert len(read_jsonl(tmp_path / "detections/detections.jsonl")) == 2
    assert json.loads((tmp_path / "metrics.json").read_text())["polygon"]["frames"] == 2
