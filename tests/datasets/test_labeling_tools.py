"""Tests for the format variants that specific labeling tools export."""

import base64

import numpy as np
import pytest
import shapely
from shapely.affinity import rotate
from support import make_bright_box_frame, write_video

import barreleye
from barreleye import BarreleyeError, read_dataset, read_image

ROTATED_BOX = rotate(shapely.box(20, 30, 60, 50), 30)
CORNERS = "<xmin>20</xmin><ymin>30</ymin><xmax>60</xmax><ymax>50</ymax>"
POINTS = "".join(f"<pt><x>{x}</x><y>{y}</y></pt>" for x, y in ((20, 30), (60, 30), (60, 50)))


@pytest.mark.parametrize(
    "shape",
    [
        f"<robndbox><cx>40</cx><cy>40</cy><w>40</w><h>20</h><angle>{np.pi / 6}</angle></robndbox>",
        f"<bndbox>{CORNERS}</bndbox><attributes><attribute><name>rotation</name>"
        "<value>30.0</value></attribute></attributes>",
        f"<type>bounding_box</type><polygon>{POINTS}</polygon>"
        "<attributes>track_id=0, rotation=30.0</attributes>",
    ],
    ids=["roLabelImg", "CVAT's VOC", "CVAT's LabelMe"],
)
def test_voc_rotated_boxes_are_read(write_files, shape):
    text = f"<annotation><object><name>car</name>{shape}</object></annotation>"
    [polygon] = read_dataset(write_files({"Annotations/a.xml": text}))[0].objects.outlines
    assert (polygon ^ ROTATED_BOX).area < 1e-6


def test_labelme_embedded_image_is_extracted(write_files, tmp_path):
    image_path = write_files({}, ["a.png"]) / "a.png"
    shapes = [{"label": "car", "points": [[20, 30], [60, 50]], "shape_type": "rectangle"}]
    content = {"shapes": shapes, "imageData": base64.b64encode(image_path.read_bytes()).decode()}
    write_files({"set/1.json": content, "set/2.json": {"shapes": [], "imagePath": "..\\a.png"}}, ())
    embedded, referenced = read_dataset(tmp_path / "set").samples
    assert np.array_equal(read_image(embedded.path), make_bright_box_frame())
    assert referenced.path.samefile(image_path)
    assert sorted(path.name for path in (tmp_path / "set").iterdir()) == ["1.json", "2.json"]
    converted = read_dataset(barreleye.convert(tmp_path / "set", tmp_path / "out", to="coco"))
    assert converted[0].objects.boxes.tolist() == [[20, 30, 60, 50]]


BOX = 'xtl="20" ytl="30" xbr="60" ybr="50"'


def make_cvat_files(body, meta=""):
    return {"annotations.xml": f"<annotations><meta><task>{meta}</task></meta>{body}</annotations>"}


def make_track(*frames, subset=""):
    boxes = "".join(f'<box frame="{frame}" outside="0" {BOX}/>' for frame in frames)
    return f'<track id="0" label="car" subset="{subset}">{boxes}</track>'


def summarize_samples(dataset):
    return [(s.path.stem[-1], s.split, len(s.objects)) for s in dataset.samples]


def test_cvat_frame_names_without_extension_are_resolved(write_files):
    body = (
        f'<image id="0" name="frame_000000" subset="Train"><box label="car" {BOX}/></image>'
        '<image id="0" name="frame_000000" subset="Test"/>'
    )
    images = [f"images/{subset}/frame_000000.PNG" for subset in ("Train", "Test")]
    dataset = read_dataset(write_files(make_cvat_files(body), images))
    assert summarize_samples(dataset) == [("0", "train", 1), ("0", "test", 0)]
    assert [sample.path.parent.name for sample in dataset.samples] == ["Train", "Test"]


def test_cvat_project_tracks_stay_in_their_subsets(write_files):
    images = [f"images/{subset}/frame_00000{n}.PNG" for subset in ("Train", "Test") for n in "01"]
    files = make_cvat_files(make_track(0, subset="Train") + make_track(1, subset="Test"))
    assert summarize_samples(read_dataset(write_files(files, images))) == [
        ("0", "train", 1),
        ("1", "train", 0),
        ("0", "test", 0),
        ("1", "test", 1),
    ]


def test_cvat_image_task_tracks_follow_file_order(write_files):
    meta = "<mode>annotation</mode><start_frame>0</start_frame><stop_frame>1</stop_frame>"
    dataset = read_dataset(
        write_files(make_cvat_files(make_track(1), meta), ["images/a.jpg", "images/b.jpg"])
    )
    assert summarize_samples(dataset) == [("a", None, 0), ("b", None, 1)]


def test_cvat_frames_are_extracted_from_the_video(write_files):
    meta = (
        "<start_frame>2</start_frame><stop_frame>7</stop_frame>"
        "<frame_filter>step=2</frame_filter><source>clip.mp4</source>"
    )
    directory = write_files(make_cvat_files(make_track(4), meta), ())
    with pytest.raises(BarreleyeError, match="put the video in the same directory"):
        read_dataset(directory)
    write_video(
        directory / "clip.mp4", [make_bright_box_frame(left=10 * index) for index in range(10)]
    )
    dataset = read_dataset(directory)
    assert summarize_samples(dataset) == [("2", None, 0), ("4", None, 1), ("6", None, 0)]
    assert (read_image(dataset[1].path)[40, :, 0] > 128).argmax() == 40


SIZE = {"original_width": 320, "original_height": 240}
RECTANGLE = {"x": 12.5, "y": 25, "width": 25, "height": 25, "rotation": 0}
CAR = {"rectanglelabels": ["car"]}
# Output of Label Studio's encoder for a 4x3 mask with columns 1 and 2 of row 1 set.
BRUSH = [0, 0, 0, 48, 57, 27, 254, 19, 0, 159, 255, 9, 128, 0]


def make_task(*values, image="/data/upload/3/0a1b2c3d-a.jpg", **annotation):
    result = [SIZE | {"from_name": "tool", "value": value} for value in values]
    return {"annotations": [{"result": result} | annotation], "data": {"image": image}}


def test_label_studio_shape_types_are_read(write_files):
    content = make_task(
        RECTANGLE | CAR | {"rotation": 30},
        {"points": [[0, 0], [50, 0], [0, 50]], "polygonlabels": ["car"]},
        {"x": 50, "y": 50, "radiusX": 25, "radiusY": 25, "rotation": 90, "ellipselabels": ["car"]},
        {"format": "rle", "rle": BRUSH, "brushlabels": ["car"]},
        {"x": 5, "y": 5, "width": 1, "keypointlabels": ["nose"]},
        {"vertices": [], "vectorlabels": ["lane"]},
        RECTANGLE,  # One region as three results: its shape, its class and its choices.
        RECTANGLE | {"labels": ["bus"]},
        RECTANGLE | {"choices": ["parked"]},
    )
    content["annotations"][0]["result"][3] |= {"original_width": 4, "original_height": 3}
    dataset = read_dataset(write_files({"project-1.json": [content]}))
    objects = dataset[0].objects
    rotated, triangle, _, brush, _ = objects.outlines
    assert objects.labels == ["car"] * 4 + ["bus"]
    assert "a polygon: 2" in dataset.warning_messages[0]
    assert (rotated ^ rotate(shapely.box(20, 30, 60, 60), 30, (20, 30))).area < 1e-6
    assert triangle.area == 2400
    assert brush.equals(shapely.box(40, 40, 120, 80))
    assert np.allclose(objects.boxes[[2, 4]], [[50, 20, 110, 100], [20, 30, 60, 60]])


@pytest.mark.parametrize(
    "content",
    [
        make_task(RECTANGLE | CAR, image="/data/local-files/?d=north/%C3%A9%201.jpg"),
        [make_task(RECTANGLE | CAR, image="https://host/north/%C3%A9%201.jpg?token=x")],
        [{"image": "s3://bucket/north/é 1.jpg", "label": [RECTANGLE | CAR | SIZE]}],
    ],
    ids=["one task", "signed URL", "JSON-MIN"],
)
def test_label_studio_image_urls_are_resolved(write_files, content):
    [sample] = read_dataset(
        write_files({"export.json": content}, ["north/é 1.jpg", "south/é 1.jpg"])
    ).samples
    assert sample.path.parent.name == "north"
    assert sample.objects.boxes.tolist() == [[20, 30, 60, 60]]


def test_unsubmitted_label_studio_tasks_are_not_background_samples(write_files):
    annotated_twice = make_task(RECTANGLE | CAR, image="d.jpg", updated_at="2024-02")
    annotated_twice["annotations"] += make_task(updated_at="2024-01")["annotations"]
    tasks = [
        {
            "annotations": [],
            "predictions": annotated_twice["annotations"],
            "data": {"image": "a.jpg"},
        },
        make_task(image="b.jpg", was_cancelled=True),
        make_task(image="c.jpg"),
        annotated_twice,
        make_task(image="https://host/missing.jpg?token=secret"),
    ]
    dataset = read_dataset(write_files({"export.json": tasks}, [f"{n}.jpg" for n in "abcd"]))
    assert summarize_samples(dataset) == [("c", None, 0), ("d", None, 1)]
    assert [len(locations) for locations in dataset.problems.values()] == [2, 1, 1]
    assert "secret" not in str(dataset.problems)
