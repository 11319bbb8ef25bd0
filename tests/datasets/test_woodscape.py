import json
import shutil

import cv2
import numpy as np
import pytest
import shapely
from support import find_bright, make_bright_box_frame

import barreleye
from barreleye import BarreleyeError, read_dataset
from barreleye.media.images import write_image
from barreleye.training.prompts import build_prompt_spec
from barreleye.training.recipe import Recipe
from barreleye.training.splits import load_splits

BOXES = "traffic_light,4,100,10,110,40\nvehicles,0,20,30,60,50\nperson,1,130,60,150,110\n"
LENS = {
    "k1": 42,
    "k2": 0,
    "k3": 0,
    "k4": 0,
    "width": 160,
    "height": 120,
    "cx_offset": 1,
    "cy_offset": 0,
}
HORIZONTAL_POSE = {"quaternion": [0.5, -0.5, 0.5, -0.5], "translation": [0, 0, 1]}


def make_annotation(tag, x0, y0, x1, y1, **fields):
    corners = [[x0, y0], [x1, y0], [x1, y1], [x0, y1]]
    return {"id": "x", "tags": [tag], "segmentation": corners, "z_order": 1, **fields}


ANNOTATIONS = [
    make_annotation("road_surface", 0, 0, 160, 120),
    make_annotation("van", 20, 30, 35, 50, group_id="g"),
    make_annotation("car", 70, 70, 76, 76),
    make_annotation("van", 45, 30, 60, 50, group_id="g", states={"occlusion": 1}),
    make_annotation("grouped_botts_dots", 0, 100, 160, 110),
    make_annotation("grouped_animals", 0, 0, 10, 10),
    make_annotation("rider", 80, 80, 90, 100),
    make_annotation("grouped_vehicles", 0, 90, 40, 110),
    make_annotation("traffic_light_red", 100, 10, 110, 41),
]


@pytest.fixture
def dataset_root(tmp_path):
    for directory in ("box_2d_annotations", "instance_annotations", "calibration_data/calibration"):
        (tmp_path / directory).mkdir(parents=True)
    for number in range(10):
        name = f"{number:05d}_FV"
        write_image(tmp_path / "rgb_images" / f"{name}.png", make_bright_box_frame() - number)
        (tmp_path / "box_2d_annotations" / f"{name}.txt").write_text(BOXES if number < 9 else "")
        frame = {"image_width": 160, "image_height": 120, "annotation": ANNOTATIONS, "job_id": 1}
        (tmp_path / "instance_annotations" / f"{name}.json").write_text(
            json.dumps({f"{name}.json": frame})
        )
        calibration = json.dumps({"intrinsic": LENS, "extrinsic": HORIZONTAL_POSE})
        (tmp_path / "calibration_data/calibration" / f"{name}.json").write_text(calibration)
    return tmp_path


def test_boxes_define_objects_and_match_polygons_by_iou(dataset_root):
    dataset = read_dataset(dataset_root)
    objects = dataset[0].objects
    evaluated, ignored = objects[~objects.ignore], objects[objects.ignore]
    assert evaluated.labels == ["traffic_light", "vehicles", "person"]
    assert [polygon and polygon.area for polygon in evaluated.outlines] == [310, 600, None]
    assert ignored.labels == ["vehicles", "person", "vehicles"]
    assert len(dataset) == 10
    assert dataset[9].objects.ignore.all()
    assert "no matching polygon: 9" in dataset.warning_messages[0]


def test_unknown_tag_is_reported(dataset_root):
    path = dataset_root / "instance_annotations/00000_FV.json"
    path.write_text(path.read_text().replace("rider", "rover"))
    [location] = read_dataset(dataset_root).problems[
        "polygons skipped because their tag is unknown"
    ]
    assert location.endswith("(rover)")


def test_box_file_with_bom_and_crlf_is_read(dataset_root):
    expected = read_dataset(dataset_root)[0].objects.boxes
    (dataset_root / "box_2d_annotations/00000_FV.txt").write_bytes(
        BOXES.replace("\n", "\r\n\r\n").encode("utf-8-sig")
    )
    assert (read_dataset(dataset_root)[0].objects.boxes == expected).all()


@pytest.mark.parametrize("line", ["person,1,1,5,2,3,4", "dog,0,1,2,3,4", "person,1,nan,2,3,4"])
def test_invalid_box_line_is_reported(dataset_root, line):
    (dataset_root / "box_2d_annotations/00003_FV.txt").write_text(f"{BOXES}{line}")
    with pytest.raises(BarreleyeError, match=r"00003_FV\.txt: line 4"):
        read_dataset(dataset_root)


def test_validation_split_is_20_percent_and_depends_only_on_split_seed(dataset_root):
    def get_validation_ids(**settings):
        return [
            sample.id for sample in load_splits(dataset_root, None, Recipe(**settings)).val.samples
        ]

    assert len(get_validation_ids()) == 2
    assert get_validation_ids(seed=5) == get_validation_ids() != get_validation_ids(split_seed=1)


def test_calibrations_are_used_by_ring_prompt_and_upright_view(dataset_root, caplog):
    ring = build_prompt_spec(Recipe(prompt="ring:5", image_size=160), read_dataset(dataset_root))
    assert ring.ellipse == pytest.approx((81, 60, 73.3, 73.3), abs=0.1)
    metrics = barreleye.evaluate(find_bright, dataset_root, rename="light=vehicles")
    assert "woodscape lens, as given" in caplog.text
    assert metrics["box"]["by_class"]["vehicles"]["ap50"] > 0.8


def move_path(root, source, target):
    (root / source).rename(staged := root / "staged")
    (root / target).parent.mkdir(parents=True, exist_ok=True)
    staged.rename(root / target)


def summarize_dataset(dataset):
    return [
        (sample.id, sample.objects.labels, sample.objects.boxes.tolist(), sample.calibration.name)
        for sample in dataset.samples
    ]


@pytest.mark.parametrize(
    ("release", "images", "calibrations", "argument"),
    [
        ("", "rgb_images/rgb_images", "calibration_data/calibration", ""),
        ("", "rgb_images", "calibration/calibration", ""),
        ("WoodScape_ICCV19", "rgb_images", "calibration", ""),
        ("WoodScape_ICCV19", "rgb_images-006/rgb_images", "calibration", "WoodScape_ICCV19"),
        (
            "WoodScape_ICCV19-20251024T032614Z-1-003/WoodScape_ICCV19",
            "rgb_images",
            "calibration",
            "",
        ),
    ],
)
def test_download_layouts_equal_the_flat_layout(
    dataset_root, release, images, calibrations, argument
):
    expected = read_dataset(dataset_root)
    move_path(dataset_root, "rgb_images", images)
    move_path(dataset_root, "calibration_data/calibration", f"{release}/{calibrations}".strip("/"))
    for name in ("box_2d_annotations", "instance_annotations"):
        move_path(dataset_root, name, f"{release}/{name}/{name}".strip("/"))
        (dataset_root / release / name / f"{name}.zip").touch()  # already extracted
    (dataset_root / release / "instance_annotations/class_info.json").write_text("{}")
    (dataset_root / release / "box_2d_annotations/readme.txt").write_text("class,index,box")
    # The test set reuses the names of labeled images.
    for directory in ("rgb_images(test_set)", f"{images.split('/')[0]}/rgb_images(test_set)"):
        write_image(dataset_root / directory / "00000_FV.png", make_bright_box_frame())
    test_calibrations = dataset_root / release / calibrations.split("/")[0] / "calibration(test)"
    test_calibrations.mkdir()
    (test_calibrations / "00000_FV.json").write_text("{}")
    actual = read_dataset(dataset_root / argument)
    assert summarize_dataset(actual) == summarize_dataset(expected)
    assert actual.problems.keys() == expected.problems.keys()


@pytest.mark.parametrize(
    ("directory", "archive", "status"),
    [
        ("rgb_images", "rgb_images-006.zip", 2),
        ("box_2d_annotations", "box_2d_annotations/box_2d_annotations.zip", 2),
        ("instance_annotations", "instance_annotations/instance_annotations.zip", 0),
    ],
)
def test_archive_that_is_not_extracted_is_named(dataset_root, command, directory, archive, status):
    shutil.rmtree(dataset_root / directory)
    (dataset_root / archive).parent.mkdir(exist_ok=True)
    (dataset_root / archive).touch()
    result = command("data", "check", dataset_root)
    assert result.status == status
    assert archive in result.out + result.err
    assert "No problems" not in result.out


def test_directory_with_only_archives_names_them(tmp_path):
    for name in ("rgb_images.zip", "WoodScape_ICCV19-20251024T032614Z-1-003.zip"):
        (tmp_path / name).touch()
    with pytest.raises(BarreleyeError, match=r"extract .*rgb_images\.zip, .*-003\.zip"):
        read_dataset(tmp_path)


def test_yolo_labels_beside_an_unused_archive_are_read(write_files):
    root = write_files({"labels/a.txt": "0 .5 .5 .2 .2", "box_2d_annotations.zip": b""})
    assert read_dataset(root).format == "YOLO"


def test_split_lists_define_the_splits(dataset_root, tmp_path_factory):
    (dataset_root / "train.txt").write_text("".join(f"{n:05d}_FV.png\n" for n in range(7)))
    (dataset_root / "val.txt").write_text("00007_FV.png\r\nrgb_images\\00008_FV.png\r\n")
    (dataset_root / "test.txt").write_text("00009_FV.png\n00009_RV.png\n")  # the unlabeled set
    splits = load_splits(dataset_root, None, Recipe())
    assert len(splits.train) == 7
    assert [sample.id for sample in splits.val.samples] == ["00007_FV", "00008_FV"]
    assert len(splits.val.problems["label files skipped because they are in no split"]) == 1
    metrics = barreleye.evaluate(find_bright, dataset_root, rename="light=vehicles", view="raw")
    assert metrics["box"]["frames"] == 2
    output = barreleye.convert(dataset_root, tmp_path_factory.mktemp("coco"), to="coco")
    assert barreleye.check_data(output)["splits"] == {"train": 7, "val": 2}


def test_boxes_generated_for_other_classes_define_the_classes(dataset_root):
    annotations = [
        make_annotation("road_surface", 0, 0, 160, 120),
        make_annotation("rider", 80, 60, 90, 100, group_id="g"),
        make_annotation("motorcycle", 78, 80, 96, 110, group_id="g"),
        make_annotation("traffic_light_red", 100, 10, 110, 41),
        make_annotation("pole", 140, 10, 150, 80),
    ]
    rows = "rider,4,78,60,96,110\nroad,0,0,0,160,120\nperson,3,80,60,90,100\npost,9,140,10,150,80"
    for path in (dataset_root / "box_2d_annotations").iterdir():
        path.write_text(rows if path.stem == "00000_FV" else "")
    (dataset_root / "instance_annotations/00000_FV.json").write_text(
        json.dumps({"00000_FV.json": {"annotation": annotations}})
    )
    dataset = read_dataset(dataset_root)
    assert (dataset.names, dataset.class_ids) == (("road", "person", "rider", "post"), (0, 3, 4, 9))
    objects = dataset[0].objects
    assert objects.labels == ["rider", "road", "person", "post"]
    assert shapely.bounds(objects.outlines).tolist() == objects.boxes.tolist()
    assert not dataset.problems


@pytest.mark.parametrize("has_box_files", [False, True])
@pytest.mark.parametrize("is_raster_order", [False, True])
def test_dense_polygons_are_read(dataset_root, has_box_files, is_raster_order):
    vertices = np.array([[20, 30], [60, 30], [60, 50], [40, 38], [20, 50]])
    boundary = cv2.polylines(np.zeros((120, 160), np.uint8), [vertices], True, 255)
    points = cv2.findNonZero(boundary) if is_raster_order else vertices
    shutil.rmtree(dataset_root / "instance_annotations")
    (directory := dataset_root / "dense_polygon_annotations/polygon_annotations").mkdir(
        parents=True
    )
    (directory.parent / "readme.txt").write_text("class,index,box,points")
    for path in (dataset_root / "box_2d_annotations").iterdir():
        path.write_text(row := "vehicles,0,20,30,60,50")
        (directory / path.name).write_text(",".join([row, *map(str, points.ravel())]))
    if not has_box_files:
        shutil.rmtree(dataset_root / "box_2d_annotations")
    dataset = read_dataset(dataset_root)
    assert (dataset.format, len(dataset), dataset.problems) == ("WoodScape", 10, {})
    [polygon], expected = dataset[0].objects.outlines, shapely.Polygon(vertices)
    assert polygon.symmetric_difference(expected).area < 0.03 * expected.area
    with pytest.raises(BarreleyeError, match="WoodScape's root directory"):
        read_dataset(directory.parent)
