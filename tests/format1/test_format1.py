"""The files beside this one were written by release 0.2.0, for the scene below."""

from pathlib import Path

import numpy as np
import pytest
from support import find_posts, make_camera, read_jsonl, render_posts

import barreleye
from barreleye.media.images import write_image

HERE = Path(__file__).parent
[STORED] = read_jsonl(HERE / "detections.jsonl")


@pytest.fixture
def image_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_image(path := Path("hall.png"), render_posts(make_camera(80), [(3, 0), (0, 3), (-3, 0)]))
    return path


def test_a_stored_rig_gives_the_stored_lines(image_path):
    [result] = barreleye.stream(image_path, model=find_posts, rig=HERE / "rig.yaml")
    line = result.to_record()
    assert all(line[key] == STORED[key] for key in STORED.keys() - {"objects"})
    for new, stored in zip(
        *(sorted(x["objects"], key=lambda o: o["box"]) for x in (line, STORED)), strict=True
    ):
        assert new.keys() >= stored.keys() and new["label"] == stored["label"]
        assert new["box"] == pytest.approx(stored["box"], abs=1)
        assert new["ground"] == pytest.approx(stored["ground"], abs=0.05)


def test_stored_detections_are_converted_and_scored(image_path):
    labels = barreleye.convert(HERE / "detections.jsonl", to="coco", output="labels")
    [sample] = barreleye.read_dataset(labels).samples
    boxes = [stored["box"] for stored in STORED["objects"]]
    assert sample.objects.boxes == pytest.approx(np.array(boxes), abs=0.02)
    metrics = barreleye.evaluate(None, labels, detections=HERE / "detections.jsonl")
    assert metrics["polygon"]["ap50"] == 1
