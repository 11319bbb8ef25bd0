import numpy as np
import pytest
import shapely
from hypothesis import given
from support import make_bright_box_frame, make_star_polygon, seeds

from barreleye import BarreleyeError, read_dataset
from barreleye.media.images import write_image

BOX, TRIANGLE = "0 .5 .5 .25 .25", "0 .25 .25 .75 .25 .25 .75"
KEYPOINTS = ((0.42, 0.42), (0.58, 0.42), (0.58, 0.58), (0.42, 0.58))


def format_keypoints(suffix, count=4):
    return "".join(f" {x} {y}{suffix}" for x, y in KEYPOINTS[:count])


@pytest.mark.parametrize(
    ("extras", "kpt_shape"),
    [
        ([" .9"], None),
        ([" .9 1", " .8 12"], None),  # a score and a track id
        ([" 1", " 7"], None),
        ([format_keypoints("")], "[4, 2]"),
        ([format_keypoints("", 1)], "[1, 2]"),
        ([format_keypoints(" 2"), ""], "[4, 3]"),
        ([format_keypoints(" .7") + " .9"], "[4, 3]"),
        ([format_keypoints("")], None),
        ([format_keypoints("") + " .9"], None),
        ([format_keypoints(" 1")], None),
        ([format_keypoints(" .7")], None),
        ([format_keypoints(" 2", 2), format_keypoints(" 2", 3) + " 0 0 0", " .9"], None),
    ],
)
def test_box_with_extra_columns_is_read_as_a_box(write_files, extras, kpt_shape):
    files = {
        "labels/a.txt": "\n".join(BOX + extra for extra in extras),
        "data.yaml": "names: [car]\n" + (f"kpt_shape: {kpt_shape}" if kpt_shape else ""),
    }
    dataset = read_dataset(write_files(files))
    assert dataset[0].objects.boxes.tolist() == [[60, 45, 100, 75]] * len(extras)
    assert not dataset[0].objects.has_polygon.any()
    assert "keypoints, score" in dataset.warning_messages[0]


@pytest.mark.parametrize("extra", [" .9", " .9 3"])
def test_polygon_with_score_is_read_as_a_polygon(write_files, extra):
    [polygon] = read_dataset(write_files({"labels/a.txt": TRIANGLE + extra}))[0].objects.outlines
    assert polygon.equals(shapely.Polygon([(40, 30), (120, 30), (40, 90)]))


@given(seeds)
def test_polygons_and_rotated_boxes_are_not_read_as_keypoints(tmp_path_factory, rng):
    directory, center = tmp_path_factory.mktemp("yolo"), rng.uniform(0.3, 0.7, 2)
    box = shapely.affinity.rotate(shapely.box(*center - 0.1, *center + 0.15), rng.uniform(0, 360))
    points = shapely.get_coordinates(
        make_star_polygon(rng, center, 0.2) if rng.random() < 0.5 else box
    )[:-1]
    write_image(directory / "a.jpg", make_bright_box_frame())
    (directory / "a.txt").write_text("0 " + " ".join(map(str, points.ravel())))
    assert np.allclose(read_dataset(directory)[0].objects.polygons[0], points * (160, 120))


def test_row_that_contradicts_kpt_shape_is_rejected(write_files):
    files = {"labels/a.txt": TRIANGLE, "data.yaml": "names: [car]\nkpt_shape: [17, 3]"}
    with pytest.raises(BarreleyeError, match=r"line 1: expected 55 numbers .* keypoints, got 6"):
        read_dataset(write_files(files))


def get_splits(dataset):
    return {sample.path.stem: sample.split for sample in dataset.samples}


@pytest.mark.parametrize("relative_path", ["", "data.yaml"])
def test_only_listed_images_are_read(write_files, relative_path):
    files = {f"labels/train/{name}.txt": BOX for name in "abcd"} | {
        "train.txt": "./images/train/a.jpg\n/missing/z.jpg\n",
        "lists/1.txt": "D:\\set\\images\\train\\b.jpg\r\n",
        "data.yaml": "path: /elsewhere/set\ntrain: train.txt\nval: [lists/1.txt]\nnames: [car]",
    }
    path = write_files(files, [f"images/train/{name}.jpg" for name in "abcd"]) / relative_path
    dataset = read_dataset(path)
    assert get_splits(dataset) == {"a": "train", "b": "val"}
    assert get_splits(read_dataset(path, "train")) == {"a": "train"}
    assert "in no split: 2" in dataset.warning_messages[0]
    assert "z.jpg" in dataset.warning_messages[1]


@pytest.mark.parametrize("relative_path", ["cfg", "cfg/cars.yaml"])
def test_data_yaml_paths_define_the_dataset(write_files, tmp_path, relative_path):
    image_directories = {
        "a": "one/images/x",
        "b": "two/images",
        "c": "three/images",
        "d": "cfg/old/images",
    }
    files = {
        f"{directory.replace('images', 'labels')}/{name}.txt": BOX
        for name, directory in image_directories.items()
    }
    files["cfg/cars.yaml"] = (
        f"train: [../one/images/x, {tmp_path}/two/images]\nValidation: ../three/images\n"
        "test:\nnames: {0: car}"
    )
    write_files(files, [f"{directory}/{name}.jpg" for name, directory in image_directories.items()])
    assert get_splits(read_dataset(tmp_path / relative_path)) == {
        "a": "train",
        "b": "train",
        "c": "val",
    }


def test_copied_dataset_ignores_path_to_the_original(write_files, tmp_path):
    settings = f"path: {tmp_path}/original\ntrain: images\nnames: [car]"
    files = {"original/labels/a.txt": BOX, "copy/labels/b.txt": BOX, "copy/data.yaml": settings}
    write_files(files, ["original/images/a.jpg", "copy/images/b.jpg"])
    assert get_splits(read_dataset(tmp_path / "copy")) == {"b": "train"}


def test_nc_without_names_gives_numeric_class_names(write_files):
    path = write_files({"labels/a.txt": BOX, "set.yaml": "train: images\nnc: 3"}) / "set.yaml"
    assert read_dataset(path).names == read_dataset(path.parent).names == ("0", "1", "2")


def test_darknet_lists_and_names_are_read(write_files):
    files = {f"obj/{name}.txt": BOX for name in "ab"} | {"obj.names": "car\n"}
    files |= {"train.txt": "data/obj/a.jpg\n", "valid.txt": "data/obj/b.jpg\n"}
    dataset = read_dataset(write_files(files, ["obj/a.jpg", "obj/b.jpg"]))
    assert (get_splits(dataset), dataset.names) == ({"a": "train", "b": "val"}, ("car",))


def test_missing_data_yaml_path_is_reported(write_files):
    path = write_files({"data.yaml": "train: ../missing/images\nnames: [car]"}, ()) / "data.yaml"
    with pytest.raises(BarreleyeError, match="missing/images: no such"):
        read_dataset(path)


def test_empty_image_list_gives_an_empty_split(write_files):
    files = {f"labels/train/{name}.txt": BOX for name in "ab"} | {"1.txt": "\n"}
    files["data.yaml"] = "train: 1.txt\nval: images/train/b.jpg\nnames: [car]"
    dataset = read_dataset(write_files(files, [f"images/train/{name}.jpg" for name in "ab"]))
    assert get_splits(dataset) == {"b": "val"}
