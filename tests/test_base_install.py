"""Smoke tests of the features that work without torch."""

import pkgutil
from importlib import import_module

import pytest
from PIL import Image
from support import find_posts, make_camera, read_jsonl, render_posts, write_video

import barreleye

NEEDS_TORCH = ("barreleye.models", "barreleye.training", "barreleye.sweeps", "barreleye.__main__")


def test_every_module_imports():
    modules = [module.name for module in pkgutil.walk_packages(barreleye.__path__, "barreleye.")]
    imported = [import_module(name) for name in modules if not name.startswith(NEEDS_TORCH)]
    assert len(imported) > 100


def test_a_usage_error_in_a_command_is_one_line(command):
    result = command("detect", "--sideways")
    assert (result.status, result.err.count("\n")) == (2, 1)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif", "avif"])
def test_images_are_read(tmp_path, suffix):
    Image.new("RGB", (32, 16), (200, 0, 0)).save(path := tmp_path / f"a.{suffix}")
    assert barreleye.read_image(path)[8, 16].tolist() == pytest.approx([200, 0, 0], abs=6)


def test_a_clip_is_tracked_dewarped_converted_and_scored(tmp_path):
    camera = make_camera(90, side=320)
    frames = [render_posts(camera, [(2, step / 4 - 1.2)]) for step in range(10)]
    clip, known = write_video(tmp_path / "a.mp4", frames), {"lens": 190, "mount": "ceiling"}
    line = {"door": [(160, 20), (160, 160)]}
    barreleye.track(clip, out := tmp_path / "out", model=find_posts, lines=line, size=320, **known)
    assert [event["event"] for event in read_jsonl(out / "events.jsonl")] == ["crossing"]
    barreleye.dewarp(clip, tmp_path / "flat", model=find_posts, **known)
    assert len(list(barreleye.read_video(tmp_path / "flat/a.mp4"))) == 10
    labels = barreleye.convert(out / "tracks.jsonl", to="coco", output=tmp_path / "labels")
    assert barreleye.check_data(labels, tmp_path / "checked")["objects"] == 10
    metrics = barreleye.evaluate(find_posts, labels, tmp_path / "scores", size=320, **known)
    assert metrics["box"]["ap50"] > 0.9


@pytest.mark.parametrize(
    ("model", "runtime"),
    [
        ("yolox_nano.onnx", "onnxruntime"),
        ("yolox_nano.onnx", "openvino"),
        ("yolo11n_int8_openvino_model", "auto"),
    ],
)
def test_each_runtime_finds_a_car(shared, model, runtime):
    detector = barreleye.load(shared / "models" / model, view="raw", runtime=runtime)
    assert "car" in detector(shared / "data/lenses/woodscape/00164_FV.jpg").labels
