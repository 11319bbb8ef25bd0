import json

import numpy as np
import pytest
from support import find_posts, make_camera, render_posts

import barreleye
from barreleye import BarreleyeError
from barreleye.camera.views import LAYOUTS, Layout, Strip
from barreleye.detectors.downloads import Download
from barreleye.media.images import write_image


def test_the_default_student_is_upright_and_its_labels_keep_the_camera(nano, tmp_path, monkeypatch):
    monkeypatch.setitem(LAYOUTS, "best", Layout((Strip(90, -70, 10, 30),), 1, False))
    monkeypatch.setattr(Download, "fetch", lambda download: nano)
    monkeypatch.setenv("BARRELEYE_CACHE", str(tmp_path / "cache"))
    image = render_posts(make_camera(20, side=320), [(4, 1)])
    write_image(path := tmp_path / "side.png", image)
    (rig := tmp_path / "rig.yaml").write_text("cameras: [{lens: 190, pose: {pitch: 20}}]")
    student, again = tmp_path / "student", tmp_path / "again"
    barreleye.adapt(path, student, teacher=find_posts, rig=rig, size=128, set={"epochs": 1})
    spec = barreleye.load(student).spec
    assert spec.view == "upright" and spec.is_calibrated
    barreleye.train(student / "labels", again, recipe=student / "recipe.yaml")
    for run in (student, again):
        [[(_, pose)]] = json.loads((run / "cameras.json").read_text())["cameras"]
        assert np.isclose(pose["pitch"], 20)


def test_an_unknown_view_is_rejected_before_any_footage_is_read(tmp_path):
    with pytest.raises(BarreleyeError, match=r"--view.*tiled"):
        barreleye.adapt("missing.mp4", tmp_path / "student", view="tiled")
