import json
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
import shapely
import supervision
from pycocotools.coco import COCO
from support import find_bright, make_bright_box_frame, make_star_polygon, write_video

import barreleye
from barreleye import BarreleyeError, Dataset, Objects, read_dataset, read_image
from barreleye.datasets.coco import write_coco
from barreleye.geometry.polygons import convert_polygon_to_mask, make_valid_polygons
from barreleye.media.images import write_image
from barreleye.structures import Sample

NAMES = ("<b>x", "=1+1")


@pytest.fixture
def dataset(tmp_path):
    """Two images named 1.png, each with a box, a polygon, a multipolygon and an ignore region."""
    rng, samples = np.random.default_rng(0), []
    for index, split in enumerate(("train", "val")):
        polygons = [
            None,
            make_star_polygon(rng, (50, 60), 40),
            make_star_polygon(rng, (120, 30), 15) | make_star_polygon(rng, (120, 90), 15),
            None,
        ]
        boxes = [[3.3, 4.4, 50.2, 30.9], *shapely.bounds(polygons[1:3]), [100, 100, 150, 110]]
        write_image(path := tmp_path / "in" / split / "1.png", make_bright_box_frame(left=index))
        objects = Objects(boxes, [0, 1, 1, 0], NAMES, outlines=polygons, ignore=[0, 0, 0, 1])
        samples.append(Sample(path, (160, 120), objects, index, split=split))
    return Dataset(tmp_path / "in", tuple(samples), NAMES, (3, 7))


@pytest.mark.parametrize("target", ["coco", "yolo", "voc", "labelme"])
def test_round_trip_preserves_shapes_and_splits(dataset, tmp_path, target, caplog):
    reloaded = read_dataset(barreleye.convert(dataset, tmp_path / "out", to=target))
    assert reloaded.warning_messages == []
    for before, after in zip(
        dataset.samples, sorted(reloaded.samples, key=lambda sample: sample.split), strict=True
    ):
        expected, actual = (sample.objects[~sample.objects.ignore] for sample in (before, after))
        assert (after.split, actual.labels, after.fingerprint) == (
            before.split,
            expected.labels,
            before.fingerprint,
        )
        assert np.abs(expected.boxes - actual.boxes).max() <= 0.5
        for a, b in zip(
            expected.outlines[1:], make_valid_polygons(actual.outlines[1:]), strict=True
        ):
            assert a.hausdorff_distance(b) < 0.5
        assert after.objects.ignore.sum() == (target != "yolo")
    assert ("ignore regions are omitted: 2" in caplog.text) == (target == "yolo")


def test_pycocotools_and_supervision_read_the_output(dataset, tmp_path):
    coco, yolo, voc = (
        barreleye.convert(dataset, tmp_path / to, to=to) for to in ("coco", "yolo", "voc")
    )
    assert len(COCO(coco / "val.json").anns) == 4
    readers = supervision.DetectionDataset
    for loaded in (
        readers.from_coco(str(coco), str(coco / "val.json"), mask_rasterizer="pycocotools"),
        readers.from_yolo(
            str(yolo / "images/val"), str(yolo / "labels/val"), str(yolo / "data.yaml")
        ),
        readers.from_pascal_voc(str(voc / "JPEGImages"), str(voc / "Annotations")),
    ):
        boxes = max(
            (labels.xyxy[:3] for _, _, labels in loaded),
            key=lambda xyxy: -np.abs(xyxy - dataset[1].objects.boxes[:3]).max(),
        )
        assert loaded.classes == list(NAMES)
        assert np.abs(boxes - dataset[1].objects.boxes[:3]).max() <= 1.5


def test_label_file_path_cannot_escape_the_output_directory(dataset, tmp_path):
    write_coco(dataset, labels := tmp_path / "in/deep/labels.json")
    labels.write_text(labels.read_text().replace(str(tmp_path / "in"), ".."))
    before = set(tmp_path.rglob("*"))
    barreleye.convert(labels, out := tmp_path / "out", to="labelme")
    assert sorted(path.name for path in out.iterdir()) == ["1-2.json", "1-2.png", "1.json", "1.png"]
    assert all(path.is_relative_to(out) for path in set(tmp_path.rglob("*")) - before)
    with pytest.raises(BarreleyeError, match="not empty"):
        barreleye.convert(labels, out, to="voc")


def test_detections_convert_to_labels_and_coco_results(dataset, tmp_path):
    clip = write_video(
        tmp_path / "clip.mp4", [make_bright_box_frame(left=4 * index) for index in range(10)]
    )
    barreleye.detect(
        [clip, dataset[1].path], tmp_path / "detections", model=find_bright, view="raw", fps=2
    )
    detections_path = tmp_path / "detections/detections.jsonl"
    labeled = read_dataset(barreleye.convert(detections_path, tmp_path / "labels", to="coco"))
    assert [sample.path.name for sample in labeled.samples] == [
        "clip_000000.jpg",
        "clip_000005.jpg",
        "1.png",
    ]
    assert labeled[1].objects.boxes == pytest.approx(
        find_bright(read_image(labeled[1].path)).boxes, abs=1
    )
    assert "model-labelled" in (tmp_path / "labels/labels.json").read_text()

    write_coco(dataset, ground_truth := tmp_path / "truth.json")
    out = barreleye.convert(
        detections_path,
        tmp_path / "results",
        to="coco-results",
        ids=ground_truth,
        rename="light=<b>x",
    )
    [result] = COCO(ground_truth).loadRes(str(out / "results.json")).anns.values()
    assert (result["image_id"], result["category_id"]) == (1, 3)


def test_check_reports_problems_and_ray_fit(garage, tmp_path, command):
    data = barreleye.convert(garage, tmp_path / "data", to="yolo")
    shutil.copy(data / "images/train/0001.jpg", data / "images/val/0001.jpg")
    (data / "labels/train/0002.txt").write_text("0 0,5 .5 .1 .1\n9 .5 .5 .1 .1\n")
    result = command("data", "check", data, "-o", tmp_path / "out", "--lens", "170")
    statistics = json.loads((tmp_path / "out/check.json").read_text())
    assert result.status == 2
    assert "0002.txt: line 1" in result.out
    assert "0002.txt: line 2" in result.out
    assert statistics["splits"] == {"train": 8, "val": 3}
    assert len(statistics["problems"]["duplicate images across splits"]) == 1
    assert list(statistics["fit"].values()) == sorted(statistics["fit"].values())
    assert statistics["fit"]["24 rays"] > 0.9
    assert sum(statistics["by_distance"].values()) == statistics["objects"]
    assert statistics["by_distance"]["75-90°"] == 0
    assert read_image(tmp_path / "out/sheet.jpg").shape == (2560, 1920, 3)


@pytest.mark.parametrize("group", ["clip", "camera", r"(camera\d)"])
def test_grouped_split_keeps_each_group_in_one_split(dataset, tmp_path, group):
    samples = []
    for index in range(30):
        write_image(
            path := tmp_path / f"camera{index % 5}_A_{index}.png", make_bright_box_frame(left=index)
        )
        samples.append(replace(dataset[0], path=path, id=index))
    counts = barreleye.split_data(
        dataset.with_samples(samples), tmp_path / "out", ratios="3:1:1", group=group
    )
    assert counts == {"train": 18, "val": 6, "test": 6}
    output_samples = read_dataset(tmp_path / "out").samples
    camera_splits = {(sample.path.name[:7], sample.split) for sample in output_samples}
    assert len(camera_splits) == 5


def test_split_depends_on_seed_but_not_on_sample_order(garage, tmp_path):
    dataset = read_dataset(garage)

    def get_validation_fingerprints(name, data, seed):
        barreleye.split_data(data, tmp_path / name, ratios=(0.7, 0.3), seed=seed)
        return {sample.fingerprint for sample in read_dataset(tmp_path / name, "val").samples}

    assert (
        get_validation_fingerprints("a", dataset, 0)
        == get_validation_fingerprints("b", dataset.with_samples(dataset.samples[::-1]), 0)
        != get_validation_fingerprints("c", dataset, 1)
    )


def test_anchors_are_compared_with_coco_and_paper_anchors(garage, command):
    heading_lines = command("data", "anchors", garage).out.splitlines()[::2]
    assert [line.partition(":")[0] for line in heading_lines] == ["fitted", "COCO", "paper"]
    metrics = barreleye.data_anchors(garage)
    assert metrics["fitted"]["mean_iou"] > metrics["COCO"]["mean_iou"]


@pytest.mark.parametrize("mount", ["ceiling", "wall"])
def test_synthesized_polygons_align_with_warped_pixels(tmp_path, mount):
    polygon = shapely.Polygon([(40, 40), (280, 40), (160, 200)])
    source_image = np.where(
        convert_polygon_to_mask(polygon, (320, 240))[..., None], np.uint8(255), np.uint8(0)
    ).repeat(3, 2)
    write_image(tmp_path / "source.png", source_image)
    sample = Sample(
        tmp_path / "source.png",
        (320, 240),
        Objects([polygon.bounds], [0], ["a"], outlines=[polygon]),
        1,
    )
    out = barreleye.synthesise(
        Dataset(tmp_path, (sample,), ("a",), (1,)), tmp_path / "out", lens=190, mount=mount, count=2
    )
    for frame in read_dataset(out).samples:
        image = read_image(frame.path)[..., 0]
        labeled = np.any(
            [convert_polygon_to_mask(shape, frame.size) for shape in frame.objects.outlines], axis=0
        )
        border_mask = cv2.dilate(labeled.astype(np.uint8), np.ones((5, 5))) > labeled
        assert len(frame.objects) > 1
        assert (image[labeled] > 127).mean() > 0.98
        assert (image[border_mask] < 127).mean() > 0.9
