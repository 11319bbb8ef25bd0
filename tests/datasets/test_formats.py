import json

import numpy as np
import pytest
import shapely

from barreleye import BarreleyeError, read_dataset
from barreleye.datasets.reader import list_defined_splits

VOC = """<annotation><filename>stale.jpg</filename>
<size><width>160</width><height>120</height></size>
<object><name>car</name>
<bndbox><xmin>20</xmin><ymin>30</ymin><xmax>60</xmax><ymax>50</ymax></bndbox></object>
</annotation>
"""
LABELME = {"shapes": [{"label": "car", "points": [[60, 50], [20, 30]], "shape_type": "rectangle"}]}
CVAT = """<annotations><version>1.1</version>
<meta><task><labels><label><name>car</name></label></labels></task></meta>
<image id="0" name="é 1.JPG" width="160" height="120">{}</image>
</annotations>
"""
CVAT_BOX = '<box label="car" xtl="20" ytl="30" xbr="60" ybr="50"/>'
FILES_BY_FORMAT = {
    "yolo": {"labels/é 1.txt": "0\t0.25  0.3333333 0.25 0.1666667 \n\n", "classes.txt": "car\n\n"},
    "label studio": {
        "labels/é 1.txt": "0 0.25 0.3333333 0.25 0.1666667",
        "classes.txt": "car",
        "notes.json": '{"categories": [{"id": 0, "name": "car"}], "info": {}}',
    },
    "yolo with data.yaml": {
        "labels/é 1.txt": "0 0.25 0.3333333 0.25 0.1666667",
        "data.yaml": "names: {0: car}\n",
    },
    "voc": {"Annotations/é 1.xml": VOC},
    "labelme": {"images/é 1.json": json.dumps(LABELME, indent=1)},
    "cvat": {"annotations.xml": CVAT.format(CVAT_BOX)},
}


@pytest.mark.parametrize("name", FILES_BY_FORMAT)
def test_each_format_is_detected_with_bom_and_crlf(write_files, tmp_path, name):
    files = {
        key: text.replace("\n", "\r\n").encode("utf-8-sig")
        for key, text in FILES_BY_FORMAT[name].items()
    }
    write_files(files, ["images/é 1.JPG"])
    for path in (tmp_path, tmp_path / next(iter(files))):
        dataset = read_dataset(path)
        assert (dataset.names, dataset.warning_messages) == (("car",), [])
        assert dataset[0].objects.boxes == pytest.approx(np.array([[20, 30, 60, 50]]), abs=1e-3)


def test_yolo_mixes_boxes_and_polygons_and_clips_them(write_files, tmp_path):
    rows = "0 .5 .5 .2 .2\n1 0 0 .5 0 0 .5\n1 .5 .5 .5 0 0 .5\n2 .5 .5 1.0021 .5 .9 .9\n"
    dataset = read_dataset(write_files({"labels/a.txt": rows}))
    objects = dataset[0].objects
    assert objects.has_polygon.tolist() == [False, True, True, True]
    assert objects.boxes[3, 2] == 160
    assert np.array_equal(objects.boxes[1], objects.boxes[2])
    assert dataset.warning_messages == [
        f"labels clipped to the image: 1 ({tmp_path / 'labels/a.txt'}: line 4)"
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("0 0,5 0,5 0,2 0,2", "decimal point"),
        ("0 80 60 20 20", "pixels"),
        ("2 .5 .5 .2 .2", "class 2 is not among the 2 names"),
        ("0 .5 .5 .2 .2 -1.2", "must be a score"),
        ("0 nan .5 .2 .2", "expected a finite number, got nan"),
        ("0" + " .5" * 2_000_000, "limit of 100,000 points"),
    ],
    ids=range(6),
)
def test_invalid_yolo_row_error_names_file_line_and_reason(write_files, tmp_path, row, message):
    write_files({"labels/a.txt": f"0 .5 .5 .2 .2\n{row}\n", "classes.txt": "a\nb"})
    with pytest.raises(BarreleyeError, match=f"a.txt: line 2: .*{message}"):
        read_dataset(tmp_path)


def test_unpaired_files_are_reported_and_empty_file_is_background(write_files):
    files = {
        "labels/a.txt": "",
        "labels/b.txt": "0 .5 .5 .2 .2",
        "labels/orphan.txt": "0 .5 .5 .2 .2",
    }
    dataset = read_dataset(write_files(files, [f"images/{name}.png" for name in "abc"]))
    assert [len(sample.objects) for sample in dataset.samples] == [0, 1]
    assert "orphan.txt" in dataset.warning_messages[0]
    assert "c.png" in dataset.warning_messages[1]


def test_label_does_not_match_image_from_another_directory(write_files):
    files = {"cam1/labels/a.txt": "", "cam1/labels/b.txt": "0 .5 .5 .2 .2"}
    dataset = read_dataset(write_files(files, ["cam1/images/a.jpg", "cam2/images/b.jpg"]))
    assert len(dataset) == 1
    assert "b.txt" in dataset.warning_messages[0]


def test_data_yaml_may_be_outside_the_dataset_directory(write_files, tmp_path):
    files = {
        "set/labels/a.txt": "",
        "settings/cars.yaml": "path: ../set\ntrain: images\nnames: [car]",
    }
    write_files(files, ["set/images/a.jpg"])
    assert read_dataset(tmp_path / "settings/cars.yaml")[0].split == "train"


def test_numbered_classes_can_be_merged(shared, caplog):
    dataset = read_dataset(shared / "data/native/rolabelimg", rename="person_*=person")
    assert dataset[0].objects.labels == ["person"] * 89
    assert "--rename" not in caplog.text


def test_yaml_class_names_are_read_as_strings(write_files, tmp_path):
    write_files({"labels/a.txt": "", "data.yaml": "names: [no, 010, 1.50]"})
    assert read_dataset(tmp_path / "data.yaml").names == ("no", "010", "1.50")


ROW, DATA_YAML_TEMPLATE = "0 .5 .5 .2 .2", "names: [car]\ntrain: {}\nval: {}\n"
SPLIT_LAYOUTS = {
    "directories": (
        {"labels/train/a.txt": ROW, "labels/val/a.txt": ROW},
        ["images/train/a.jpg", "images/val/a.jpg"],
    ),
    "roboflow": (
        {
            "x/labels/a.txt": ROW,
            "y/labels/a.txt": ROW,
            "data.yaml": DATA_YAML_TEMPLATE.format("../x/images", "D:\\set\\y\\images"),
        },
        ["x/images/a.jpg", "y/images/a.jpg"],
    ),
    "lists": (
        {
            "labels/a.txt": ROW,
            "labels/b.txt": ROW,
            "1.txt": "./images/a.jpg\n",
            "2.txt": "images/b.jpg",
            "data.yaml": DATA_YAML_TEMPLATE.format("1.txt", "2.txt"),
        },
        ["images/a.jpg", "images/b.jpg"],
    ),
    "voc": (
        {
            "Annotations/a.xml": VOC,
            "Annotations/b.xml": VOC,
            "ImageSets/Main/train.txt": "a\n",
            "ImageSets/Main/val.txt": "b\n",
            "ImageSets/Main/trainval.txt": "a\nb\n",
        },
        ["JPEGImages/a.jpg", "JPEGImages/b.jpg", "SegmentationClass/b.png"],
    ),
    "fisheye8k": (
        {
            "train/annotations/a.xml": VOC,
            "train/labels/a.txt": ROW,
            "test/annotations/a.xml": VOC,
            "test/labels/a.txt": ROW,
        },
        ["train/images/a.png", "test/images/a.png"],
    ),
}


@pytest.mark.parametrize("name", SPLIT_LAYOUTS)
def test_defined_splits_are_read(write_files, tmp_path, name):
    files, images = SPLIT_LAYOUTS[name]
    splits = list_defined_splits(write_files(files, images))
    assert splits == ["train", "test" if name == "fisheye8k" else "val"]
    for split, image_path in zip(splits, images, strict=False):
        dataset = read_dataset(tmp_path, split)
        assert ([sample.path for sample in dataset.samples], dataset.warning_messages) == (
            [tmp_path / image_path],
            [],
        )
    assert len(read_dataset(tmp_path)) == 2


def test_cvat_shape_types_are_read(write_files):
    shapes = (
        '<box label="car" xtl="20" ytl="30" xbr="60" ybr="50" rotation="30"/>'
        '<ellipse label="car" cx="80" cy="60" rx="20" ry="10"/>'
        '<mask label="car" rle="1, 3, 4" left="10" top="20" width="4" height="2"/>'
        '<polygon label="car" points="0,0;9,0;9,9" group_id="1"/>'
        '<polygon label="car" points="20,0;29,0;29,9" group_id="1"/>'
        '<points label="car" points="1,1"/>'
    )
    dataset = read_dataset(
        write_files({"annotations.xml": CVAT.format(shapes)}, ["images/é 1.JPG"])
    )
    box, ellipse, mask, group = dataset[0].objects.outlines
    assert (box ^ shapely.affinity.rotate(shapely.box(20, 30, 60, 50), 30)).area < 1e-6
    assert ellipse.area == pytest.approx(200 * np.pi, rel=0.01)
    assert mask.equals(shapely.box(11, 20, 14, 21))
    assert group.area == 81
    assert "points 6" in dataset.warning_messages[0]


def test_cvat_tracks_are_read(write_files):
    boxes = CVAT_BOX.replace('label="car"', 'frame="0"') + CVAT_BOX.replace(
        'label="car"', 'frame="1" outside="1"'
    )
    files = {
        "annotations.xml": f'<annotations><track id="0" label="car">{boxes}</track></annotations>'
    }
    dataset = read_dataset(
        write_files(files, [f"images/frame_00000{index}.PNG" for index in range(2)])
    )
    assert [sample.objects.labels for sample in dataset.samples] == [["car"], []]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VOC.replace("160", "320"), "for 320x120, but the image is 160x120"),
        (VOC.replace("<xmax>60</xmax>", ""), "object 1: missing field 'bndbox/xmax'"),
        (VOC[:-20], "not valid XML"),
        ("", "not valid XML"),
        (f'<!DOCTYPE a [<!ENTITY b "c">]>{VOC}', "entities"),
        ("<annotation>" + "<a>" * 10_000, "limit of 100"),
    ],
    ids=range(6),
)
def test_invalid_voc_file_among_valid_files_is_reported(write_files, text, message):
    with pytest.raises(BarreleyeError, match=message):
        read_dataset(write_files({"a.xml": VOC, "b.xml": text}, ["a.jpg", "b.jpg"]))


@pytest.mark.parametrize(
    ("name", "object_count", "log_message"),
    [
        ("cepdof", 70, ""),
        ("rolabelimg", 89, "--rename 'person_*=person'"),
        ("fisheye8k", 59, "bus, bike, car, pedestrian, truck"),
        ("labelme", 14, "no area in the image: 4"),
    ],
)
def test_published_datasets_are_read_unmodified(shared, name, object_count, log_message, caplog):
    dataset = read_dataset(shared / "data/native" / name)
    assert sum(len(sample.objects) for sample in dataset.samples) == object_count
    assert log_message in caplog.text
