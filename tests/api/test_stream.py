import inspect

import numpy as np
import pytest
from support import find_bright, make_bright_box_frame, read_jsonl, write_video

import barreleye
from barreleye import BarreleyeError, FrameResult, Objects
from barreleye.api.options import DetectorOptions
from barreleye.cli.options import DETECTOR_FLAGS
from barreleye.media.images import write_image
from barreleye.structures.classes import COCO_NAMES, has_coco_classes

RAW = {"model": find_bright, "view": "raw"}


def test_stream_yields_what_detect_writes(tmp_path):
    clip = write_video(
        tmp_path / "a.mp4", [make_bright_box_frame(left=8 * index) for index in range(4)]
    )
    results = list(barreleye.stream(clip, **RAW))
    assert all(isinstance(result, FrameResult) for result in results)
    assert [result.frame for result in results] == [0, 1, 2, 3]
    assert results[2].image.shape == (120, 160, 3) and results[2].time == pytest.approx(0.2)
    barreleye.detect(clip, tmp_path / "out", **RAW)
    assert [result.to_record() for result in results] == read_jsonl(
        tmp_path / "out/detections.jsonl"
    )


def test_stream_processes_valid_sources_and_then_reports_the_corrupt_one(tmp_path):
    (tmp_path / "1.jpg").write_text("not an image")
    write_image(tmp_path / "2.jpg", make_bright_box_frame())
    results = barreleye.stream(tmp_path, **RAW)
    assert next(results).objects.labels == ["light"]
    with pytest.raises(BarreleyeError, match=r"1\.jpg"):
        next(results)


@pytest.mark.parametrize("name", barreleye.__all__)
def test_a_public_function_shows_all_its_options(name):
    if inspect.isfunction(function := getattr(barreleye, name)):
        kinds = [parameter.kind for parameter in inspect.signature(function).parameters.values()]
        assert inspect.Parameter.VAR_KEYWORD not in kinds and function.__doc__


def test_flags_match_options_and_a_misspelled_option_is_rejected():
    assert DETECTOR_FLAGS.keys() == DetectorOptions.__annotations__.keys()
    with pytest.raises(TypeError, match="confidence"):
        barreleye.stream("clip.mp4", confidence=0.5)


def test_a_coco_detector_keeps_people_vehicles_and_bikes(shared, nano, caplog):
    empty_scene = shared / "data/cameras/empty-room.jpg"
    assert len(barreleye.load(nano, mount="ceiling")(empty_scene)) == 0
    assert caplog.text.count("Keeping people, vehicles and bikes") == 1
    street = shared / "data/lenses/woodscape/00164_FV.jpg"

    def detect_labels(**options):
        return set(barreleye.load(nano, view="raw", conf=0.01, **options)(street).labels)

    road = {"person", "car", "bus", "truck", "bicycle", "motorcycle"}
    assert "car" in detect_labels() and detect_labels() == detect_labels(
        classes="all"
    ) & road != detect_labels(classes="all")
    assert "auto" in detect_labels(rename="car=auto")


def test_a_python_function_keeps_all_its_classes():
    def find_chair(image):
        return Objects([[5, 5, 50, 50]], [COCO_NAMES.index("chair")], COCO_NAMES)

    assert barreleye.load(find_chair, view="raw")(make_bright_box_frame()).labels == ["chair"]


def test_cocos_classes_are_known_in_other_spellings_but_not_with_others_added():
    darknet = {"motorcycle": "motorbike", "airplane": "aeroplane", "tv": "tvmonitor"}
    assert has_coco_classes([darknet.get(name, name.replace(" ", "_")) for name in COCO_NAMES])
    assert has_coco_classes([*COCO_NAMES, *["N/A"] * 9, "street sign", "hat"])
    assert not has_coco_classes([*COCO_NAMES, "forklift"])
    assert not has_coco_classes(["person", "car", "dog"])


def test_other_spellings_match_a_class_and_its_group():
    def find_motorbike(image):
        return Objects([[5, 5, 50, 50], [60, 5, 90, 50]], [0, 1], ["motorbike", "Cars"])

    for classes, label in {"bike": "motorbike", "motorcycle": "motorbike", "car": "Cars"}.items():
        detector = barreleye.load(find_motorbike, view="raw", classes=classes)
        assert detector(np.zeros((99, 99, 3), np.uint8)).labels == [label]
