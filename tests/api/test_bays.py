"""The bundled bay classifier in `detect`, `track` and `serve`, on a view from its training set."""

import json
import shutil
import time

import cv2
import numpy as np
import pytest
from support import find_bright, read_jsonl, write_video

import barreleye
from barreleye.detectors import bay_classifier
from barreleye.detectors.downloads import Download, DownloadError, get_cache_directory

VIEW_NAME = "GOPR6655"
OPTIONS = {"size": 192, "media": False}


@pytest.fixture
def car_park(shared, nano, tmp_path, monkeypatch):
    """Write park.png, park.mp4 and rig.yaml, and return the state of each bay."""
    monkeypatch.setenv("BARRELEYE_CACHE", str(tmp_path / "cache"))
    get_cache_directory().mkdir(exist_ok=True)
    shutil.copy(nano, get_cache_directory() / "yolox_nano.onnx")
    monkeypatch.chdir(tmp_path)
    directory = shared / "data/parking/train"
    label = json.loads((directory / "labels.json").read_text())[VIEW_NAME]
    image = cv2.pyrDown(barreleye.read_image(directory / f"{VIEW_NAME}.jpg"))
    cv2.imwrite("park.png", image[..., ::-1])
    write_video(tmp_path / "park.mp4", [image] * 6, rate=1)
    bays = {f"A{index}": polygon for index, polygon in enumerate(label["bays"])}
    camera = {"name": "park", "source": "park.*", "size": [1280, 960], "pose": {"pitch": 50}}
    (tmp_path / "rig.yaml").write_text(json.dumps({"cameras": [camera | {"bays": bays}]}))
    return dict(zip(bays, np.where(label["taken"], "taken", "free").tolist(), strict=True))


def test_the_bundled_files_are_under_one_megabyte():
    model = bay_classifier.MODEL
    assert model.graph.stat().st_size + model.tensors.stat().st_size < 1e6


def test_one_image_gives_the_state_of_each_bay(car_park, tmp_path):
    barreleye.detect("park.png", "out", rig="rig.yaml", **OPTIONS)
    [record] = read_jsonl(tmp_path / "out/detections.jsonl")
    assert record["bays"] == car_park and set(car_park.values()) == {"taken", "free"}


def test_a_replay_has_the_events_of_the_run_where_the_bays_are_the_same(car_park, tmp_path):
    # Without vehicle tracks, every event is due to the classifier.
    barreleye.track("park.mp4", "run", rig="rig.yaml", classes="person", **OPTIONS)
    events = read_jsonl(tmp_path / "run/events.jsonl")
    taken_names = [name for name, state in car_park.items() if state == "taken"]
    assert [event["bay"] for event in events] == taken_names

    barreleye.track("run/detections.jsonl", "replay", rig="rig.yaml")
    assert read_jsonl(tmp_path / "replay/events.jsonl") == events
    moved_bay = {taken_names[0]: [(10, 10), (200, 10), (200, 100)]}
    barreleye.track("run/detections.jsonl", "moved", rig="rig.yaml", bays=moved_bay)
    assert read_jsonl(tmp_path / "moved/events.jsonl") == events[1:]


def test_serve_reports_the_classified_states(car_park):
    options = {"rig": "rig.yaml", "classes": "person", "port": 0, "wait": False, "loop": False}
    with barreleye.serve("park.mp4", "out", **options, **OPTIONS) as server:
        deadline, counts = time.monotonic() + 60, {}
        while counts.get("bays") != car_park and time.monotonic() < deadline:
            time.sleep(0.05)
            counts = server.status()["cameras"][0]["counts"]
    assert counts["bays"] == car_park
    assert counts["bays_free"] == list(car_park.values()).count("free")


def test_a_users_model_gives_no_states(car_park):
    [result] = barreleye.stream("park.png", model=find_bright, rig="rig.yaml")
    assert result.bays is None and "bays" not in result.to_record()


def test_unavailable_weights_give_a_warning(monkeypatch, tmp_path, caplog):
    def fail_download(_download):
        raise DownloadError("yolox_nano.onnx could not be downloaded")

    monkeypatch.setenv("BARRELEYE_CACHE", str(tmp_path))
    monkeypatch.setattr(Download, "fetch", fail_download)
    assert bay_classifier.load_bay_classifier() is None
    assert "only tracks determine bay states" in caplog.text
