import inspect
import json

import numpy as np
import pytest
import yaml
from support import find_posts, make_camera, render_posts, write_video

import barreleye
from barreleye import BarreleyeError
from barreleye.adaptation.report import ValidationSet
from barreleye.adaptation.student_data import read_user_labels
from barreleye.detectors.downloads import YOLOX_NANO, Download, DownloadError
from barreleye.media.images import write_image
from barreleye.structures import ClassMatcher


@pytest.fixture
def adapt(run, tmp_path, monkeypatch, final_export_only):
    """`barreleye.adapt` made fast: one low-resolution teacher view instead of 16, and one epoch."""
    from barreleye.camera.views import LAYOUTS, Layout, Strip

    def raise_download_error(download):
        raise DownloadError("offline")

    monkeypatch.setattr(Download, "fetch", raise_download_error)
    monkeypatch.setitem(LAYOUTS, "best", Layout((Strip(90, -70, 10, 30),), 1, False))
    options = {"teacher": find_posts, "init": run, "size": 64, "set": {"epochs": 1}}
    return lambda source, **overrides: barreleye.adapt(
        source, tmp_path / "student", **options | overrides
    )


def write_rig(directory, **pitches):
    cameras = [
        {"source": f"*{name}*", "lens": 190, "pose": {"pitch": pitch}}
        for name, pitch in pitches.items()
    ]
    (path := directory / "rig.yaml").write_text(yaml.safe_dump({"cameras": cameras}))
    return path


def test_one_frame_per_camera_produces_student_and_reusable_labels(adapt, run, tmp_path):
    write_image(
        tmp_path / "in/above.png", render_posts(make_camera(90, side=320), [(3, 1), (-2, -2)])
    )
    write_image(tmp_path / "in/side.png", render_posts(make_camera(20, side=320), [(4, 1)]))
    summary = adapt(tmp_path / "in", rig=write_rig(tmp_path, above=90, side=20))
    student = tmp_path / "student"
    assert summary["labels"] == {"person": 3} and summary["agreement"] is None
    assert all(
        "too few or too far apart" in label_source for label_source in summary["teachers"].values()
    )
    assert "under 20 frames" in (page := (student / "report.html").read_text())
    assert "accuracy" not in page and "AP50" not in page
    assert "model-labelled" in (student / "labels/train.json").read_text()
    recipe = yaml.safe_load((student / "recipe.yaml").read_text())
    assert recipe["augment"]["overhead"] == ["camera-1/*"]
    assert set(barreleye.load(student).names) >= set(barreleye.load(run).names)
    assert barreleye.load(student).spec.view == "raw"
    barreleye.train(student / "labels", tmp_path / "again", recipe=student / "recipe.yaml")
    assert len((tmp_path / "again/train.txt").read_text().splitlines()) == 2


def test_motion_labels_missed_objects_and_last_frames_are_validation_split(
    adapt, tmp_path, caplog, monkeypatch
):
    camera, calls = make_camera(90, side=192), []
    frames = [
        render_posts(camera, [(2.5 * np.cos(angle), 2.5 * np.sin(angle))], radius=0.4)
        for angle in np.arange(20) / 8
    ]
    write_video(tmp_path / "clip.mp4", frames, rate=5)

    def detect_intermittently(image):
        calls.append(None)
        return find_posts(image)[: len(calls) // 4 % 2]

    scores = iter([0.9, 0.1])  # AP50 of the initial model, then of the student
    compute_ap50 = ValidationSet.compute_ap50

    def get_scripted_ap50(*arguments):
        compute_ap50(*arguments)  # Still run the real metric, so that its errors fail the test.
        return next(scores)

    monkeypatch.setattr(ValidationSet, "compute_ap50", get_scripted_ap50)
    summary = adapt(
        tmp_path / "clip.mp4", rig=write_rig(tmp_path, clip=90), teacher=detect_intermittently
    )
    assert summary["teachers"] == {"camera-1": "the detector and motion"}
    assert summary["frames"] == summary["labels"]["person"] == 16
    assert 4 <= summary["from_motion"]["person"] < 16
    assert (summary["agreement"]["frames"], summary["agreement"]["objects"]) == (4, 4)
    assert summary["worse_than_start"] and "worse than the initial model" in caplog.text
    assert "is worse than the initial model" in (tmp_path / "student/report.html").read_text()
    assert (tmp_path / "student/motion.jpg").exists()
    splits = [
        json.loads((tmp_path / f"student/labels/{name}.json").read_text())
        for name in ("train", "val")
    ]
    assert min(image["file_name"] for image in splits[1]["images"]).endswith("000017.jpg")
    file_names = sorted(image["file_name"] for split in splits for image in split["images"])
    image_paths = (tmp_path / "student/labels/images/camera-1").iterdir()
    assert file_names == sorted(f"images/camera-1/{path.name}" for path in image_paths)


def test_footage_without_objects_raises_error_and_writes_nothing(adapt, tmp_path):
    write_image(tmp_path / "floor.png", render_posts(make_camera(90, side=320), []))
    with pytest.raises(BarreleyeError, match="detected no objects"):
        adapt(tmp_path / "floor.png", rig=write_rig(tmp_path, floor=90))
    assert not list(tmp_path.glob("student/*"))


def test_signature_lists_every_option():
    assert {"lens", "rig", "classes", "runtime"} <= inspect.signature(
        barreleye.adapt
    ).parameters.keys()
    with pytest.raises(TypeError, match="effort"):
        barreleye.adapt("clip.mp4", "student", effort="fast")


def test_user_labels_are_added_and_define_classes(adapt, run, garage, tmp_path):
    write_image(tmp_path / "above.png", render_posts(make_camera(90, side=320), [(3, 1)]))
    options = {"rig": write_rig(tmp_path, above=90), "labels": garage}
    summary = adapt(tmp_path / "above.png", **options)
    user_labels = barreleye.read_dataset(garage, "train")
    assert (summary["frames"], summary["user_frames"], summary["labels"]) == (1, 8, {"person": 1})
    spec = barreleye.load(tmp_path / "student").spec
    assert spec.classes == user_labels.names and len(spec.trained_on) == 9
    assert len(barreleye.read_dataset(tmp_path / "student/labels", "train")) == 9


def test_user_labels_with_class_unknown_to_teacher_are_rejected(garage):
    with pytest.raises(BarreleyeError, match=r"does not detect: person.*--teacher"):
        read_user_labels(garage, ["car", "bus"], ClassMatcher())


def test_the_replacement_of_an_unavailable_teacher_is_named(nano, tmp_path, monkeypatch, caplog):
    def fetch_only_nano(download):
        if download != YOLOX_NANO:
            raise DownloadError("offline")
        return nano

    monkeypatch.setenv("BARRELEYE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(Download, "fetch", fetch_only_nano)
    write_image(tmp_path / "empty.png", np.full((64, 64, 3), 128, np.uint8))
    with pytest.raises(BarreleyeError, match="the teacher detected no objects"):
        barreleye.adapt(tmp_path / "empty.png", tmp_path / "student", mount="ceiling")
    assert "offline. The teacher is overhead instead of overhead-large." in caplog.text
