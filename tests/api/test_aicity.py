import json

import pytest
from support import make_bright_box_frame

import barreleye
from barreleye import BarreleyeError
from barreleye.media.images import write_image

BOX = [40, 30, 80, 90]


def write_detections(directory, labels_by_source):
    path = directory / "detections.jsonl"
    with path.open("w") as file:
        for source, labels in labels_by_source.items():
            shape = {"score": 0.9, "box": BOX, "polygon": [[40, 30], [80, 30], [80, 90]]}
            objects = [{"label": label} | shape for label in labels]
            print(json.dumps({"source": source, "objects": objects}), file=file)
    return path


def test_submission_has_challenge_image_ids_and_class_ids(tmp_path, caplog):
    frames = {
        "images/camera29_N_97.png": ["bus", "bicycle", "motorcycle", "car", "person", "truck"],
        "D:\\images\\camera1_M_007.jpg": ["Pedestrian", "van", "dog"],
    }
    path = write_detections(tmp_path, frames)
    out = barreleye.convert(path, tmp_path / "out", to="aicity", rename="van=car")
    results = json.loads((out / "results.json").read_text())
    assert [result["image_id"] for result in results] == [29397] * 6 + [107] * 2
    assert [result["category_id"] for result in results] == [0, 1, 1, 2, 3, 4, 3, 2]
    assert results[0] == {
        "image_id": 29397,
        "category_id": 0,
        "bbox": [40, 30, 40, 60],
        "score": 0.9,
    }
    assert "1 (dog)" in caplog.text


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        ({"camera1_X_2.png": []}, r"camera1_X_2.png: .* camera<number>_<M\|A\|E\|N>_<frame>"),
        ({"camera1_A_11.png": [], "camera11_A_1.png": []}, "have the same image id, 1111"),
        ({"camera1_A_1.png": ["vehicle"]}, r"no detected class \(vehicle\) matches"),
    ],
)
def test_invalid_submission_input_is_rejected(tmp_path, frames, message):
    with pytest.raises(BarreleyeError, match=message):
        barreleye.convert(write_detections(tmp_path, frames), tmp_path / "out", to="aicity")
    assert not (tmp_path / "out").exists()


def test_eval_scores_a_submission_against_yolo_labels(tmp_path, command):
    write_image(tmp_path / "data/camera3_A_5.png", make_bright_box_frame())
    (tmp_path / "data/camera3_A_5.txt").write_text("2 .375 .5 .25 .5\n3 .8 .8 .1 .1")
    path = write_detections(tmp_path, {"camera3_A_5.png": ["car", "car"]})
    out = barreleye.convert(path, tmp_path / "out", to="aicity")
    result = command("eval", "--detections", out / "results.json", tmp_path / "data")
    assert "AI City F1 0.3333" in result.out  # mean of car F1 2/3 and pedestrian F1 0
