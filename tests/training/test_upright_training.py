import json
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
import shapely
import torch
from safetensors.torch import load_file
from support import TINY, make_camera, render_posts

import barreleye
from barreleye import BarreleyeError, Objects
from barreleye.geometry.polygons import convert_mask_to_polygon
from barreleye.media.images import write_image
from barreleye.structures import Dataset, Sample
from barreleye.training.recipe import AugmentationConfig
from barreleye.training.run_writer import RunWriter
from barreleye.training.upright import render_upright_window
from barreleye.training.validation import exceeds_baseline

SMALL = {"image_size": 192, "epochs": 1, "precision": "float32"}


def render_labeled_post(camera, position):
    image = render_posts(camera, [position], radius=0.4)
    polygon = convert_mask_to_polygon(np.ptp(image, axis=2) > 100)
    return image, Objects([polygon.bounds], [0], ["person"], outlines=[polygon])


@pytest.mark.parametrize(("pitch", "position"), [(90, (-3, 0)), (90, (0.1, 0)), (30, (4, 2))])
def test_labels_lie_on_their_objects_in_every_window(pitch, position):
    """Behind the camera, where a strip has its seam; straight below it; and from a wall."""
    camera, rng, checked_count = make_camera(pitch), np.random.default_rng(0), 0
    image, objects = render_labeled_post(camera, position)
    for _ in range(12):
        window, labels = render_upright_window(
            image, objects, camera, 640, 384, AugmentationConfig(color_jitter=0, rotate=5), rng
        )
        is_colored = np.ptp(window, axis=2) > 100
        assert len(labels) or is_colored.sum() < 50
        for polygon in labels.outlines[~labels.ignore]:
            inside = shapely.contains_xy(polygon, *(np.indices((384, 384))[::-1] + 0.5))
            assert (inside & is_colored).sum() > 0.85 * (inside | is_colored).sum()
            checked_count += 1
    assert checked_count > 5


@pytest.mark.parametrize(
    ("result", "baseline", "expected"),
    [
        ((0.6, 0.8), (0.5, 0.8), True),
        ((0.6, 0.79), (0.5, 0.8), True),
        ((0.6, 0.7), (0.5, 0.8), False),
        ((0.5, 0.8), (0.5, 0.8), False),
        ((0, 0), (0, 0), True),
    ],
)
def test_exceeding_the_baseline_requires_a_box_ap50_within_the_tolerance(
    result, baseline, expected
):
    result, baseline = ({"fitness": a, "box_ap50": b} for a, b in (result, baseline))
    assert exceeds_baseline(result, baseline) == expected


def test_a_camera_that_cannot_be_estimated_is_an_error(garage, tmp_path):
    data = barreleye.read_dataset(garage, "train")
    samples = [
        replace(s, path=tmp_path / f"{index}.png") for index, s in enumerate(data.samples[:2])
    ]
    for index, sample in enumerate(samples):
        write_image(sample.path, np.full((*sample.size[::-1], 3), 150 + index, np.uint8))
    options = {"output": tmp_path / "run", "view": "upright", "set": TINY}
    with pytest.raises(BarreleyeError, match=r"no image circle.*Give --lens and --mount, or --rig"):
        barreleye.train(data.with_samples(samples), **options)
    with pytest.raises(BarreleyeError, match=r"up direction\. Give --mount,"):
        barreleye.train(data.with_samples(samples), lens=180, **options)
    assert not (tmp_path / "run").exists()


@pytest.fixture(scope="module")
def ceiling(shared, nano, tmp_path_factory):
    """Three real ceiling images, labeled by the baseline in the upright view, and their rig."""
    directory = tmp_path_factory.mktemp("ceiling")
    (directory / "rig.yaml").write_text("cameras: [{lens: 185, pose: {pitch: 90}}]")
    detector = barreleye.load(
        nano, rig=directory / "rig.yaml", size=SMALL["image_size"], classes="person"
    )
    frame = cv2.resize(barreleye.read_image(shared / "data/cameras/shop-ceiling.jpg"), (512, 512))
    samples = []
    for turns in range(3):
        write_image(
            path := directory / f"{turns}.png", np.ascontiguousarray(np.rot90(frame, turns))
        )
        objects = detector(path, conf=0.1).remap_classes(["person"])
        samples.append(Sample(path, (512, 512), objects, turns))
    return Dataset(directory, tuple(samples), ("person",), (0,)), directory / "rig.yaml"


@pytest.mark.usefixtures("final_export_only")
def test_a_harmful_run_exports_the_baseline_in_its_better_view(ceiling, nano, tmp_path, caplog):
    data, rig = ceiling
    harmful = SMALL | {"optimizer.learning_rate": 0.003, "warmup_ratio": 0}
    run = barreleye.train(data, tmp_path / "run", init=nano, rig=rig, set=harmful)
    summary = json.loads((run / "summary.json").read_text())
    assert summary["kept_start"] and summary["start"]["val_frames"] == 1
    assert summary["result"]["box_ap50"] < 0.9 < summary["start"]["box_ap50"]
    assert (
        "baseline, upright: box AP50" in caplog.text
        and "so the baseline is exported" in caplog.text
    )
    objects = barreleye.load(run, rig=rig)(data[0].path, conf=0.1)
    assert objects.boxes == pytest.approx(data[0].objects.boxes, abs=3)


@pytest.mark.usefixtures("final_export_only")
def test_an_upright_run_records_its_view_and_resumes_exactly(garage, tmp_path, monkeypatch):
    data = barreleye.read_dataset(garage, "train")
    data = data.with_samples(data.samples[:2])
    settings = TINY | {"export_checkpoint": "last", "validation": False, "val_fraction": 0}
    options = {"view": "upright", "lens": 185, "mount": "ceiling", "set": settings}
    save = RunWriter.save

    def save_and_copy(writer, trainer):
        save(writer, trainer)
        if not (tmp_path / "killed").exists():
            shutil.copytree(tmp_path / "run", tmp_path / "killed")

    monkeypatch.setattr(RunWriter, "save", save_and_copy)
    run = barreleye.train(data, tmp_path / "run", **options)
    assert barreleye.load(run).config.view == "upright"
    resumed = barreleye.train(data, tmp_path / "killed", resume=True)
    weights = (load_file(directory / "last.safetensors") for directory in (run, resumed))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
