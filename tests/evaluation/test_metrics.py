from pathlib import Path

import numpy as np
import pytest
import shapely
from hypothesis import given
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from support import make_star_polygon, seeds

from barreleye import Dataset, Objects
from barreleye.datasets.coco import write_coco
from barreleye.evaluation.metrics import Evaluator
from barreleye.geometry.polygon_batch_ops import build_polygons, compute_paired_intersections
from barreleye.structures import Sample

NAMES = ("a", "b")


def compute_metrics(samples, detections):
    return Evaluator(samples, detections).compute_metrics()


def make_objects(polygons, classes=None, **columns):
    classes = [0] * len(polygons) if classes is None else classes
    return Objects(
        shapely.bounds(polygons).reshape(-1, 4), classes, NAMES, outlines=polygons, **columns
    )


def make_sample(labels, key=1):
    return Sample(Path(f"{key}.jpg"), (800, 800), labels, key)


@pytest.mark.parametrize(
    ("shape", "iou_type", "tolerance"), [("box", "bbox", 1e-3), ("polygon", "segm", 0.015)]
)
def test_average_precision_matches_pycocotools(tmp_path, shape, iou_type, tolerance):
    rng, samples, detections, results = np.random.default_rng(0), [], [], []
    for key in range(1, 31):
        polygons = [
            make_star_polygon(rng, rng.uniform(200, 600, 2), rng.uniform(15, 120)) for _ in range(6)
        ]
        classes = rng.integers(2, size=6)
        samples.append(
            make_sample(make_objects(polygons, classes, ignore=rng.random(6) < 0.15), key)
        )
        shifted = [shapely.affinity.translate(o, *rng.normal(0, 9, 2)) for o in polygons * 2]
        detections.append(
            frame := make_objects(shifted, np.tile(classes, 2), scores=rng.random(12))
        )
        for box, index, confidence, polygon in zip(
            frame.boxes, frame.classes, frame.scores, frame.polygons, strict=True
        ):
            result = {"image_id": key, "category_id": int(index), "score": confidence}
            bbox = [*box[:2], *(box[2:] - box[:2])]
            results.append(result | {"bbox": bbox, "segmentation": [polygon.ravel().tolist()]})
    write_coco(Dataset(tmp_path, tuple(samples), NAMES, (0, 1)), tmp_path / "labels.json")
    ground_truth = COCO(tmp_path / "labels.json")
    ground_truth.dataset["info"] = {}
    reference = COCOeval(ground_truth, ground_truth.loadRes(results), iou_type)
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    actual = compute_metrics(samples, detections)[shape]
    assert 0.1 < actual["ap50"] < 0.95
    assert (actual["ap"], actual["ap50"]) == pytest.approx(reference.stats[:2], abs=tolerance)
    if shape == "box":
        by_size = [size["ap"] for size in actual["by_size"].values()]
        assert by_size == pytest.approx(reference.stats[3:6], abs=tolerance)


def test_paper_miou_excludes_misses_and_mean_iou_counts_them():
    circles = [shapely.Point(x, 100).buffer(50, 6) for x in (100, 300, 500)]
    metrics = compute_metrics(
        [make_sample(make_objects(circles[:2]))],
        [make_objects([circles[0], circles[2]], scores=[0.9, 0.9])],
    )["polygon"]
    assert metrics["paper_miou"] == pytest.approx(1)
    assert [metrics[key] for key in ("mean_iou", "precision", "recall", "f1")] == pytest.approx(
        [0.5] * 4
    )


def test_polygon_metrics_use_only_frames_with_all_polygons():
    with_polygons, boxes_only = (
        make_objects([shapely.box(0, 0, 9, 9)]),
        Objects([[0, 0, 9, 9]], [0], NAMES),
    )
    metrics = compute_metrics(
        [make_sample(with_polygons), make_sample(boxes_only, 2)],
        [with_polygons, Objects(names=NAMES)],
    )
    assert (metrics["box"]["frames"], metrics["polygon"]["frames"]) == (2, 1)
    assert (metrics["box"]["recall"], metrics["polygon"]["recall"]) == (0.5, 1)
    assert metrics["box"]["by_class"]["b"]["ap50"] is None
    assert compute_metrics([make_sample(boxes_only)], [boxes_only])["polygon"] is None


def test_aicity_f1_matches_pycocotools(tmp_path):
    """The challenge's code uses the last point of pycocotools' precision-recall curves."""
    rng, samples, detections, results = np.random.default_rng(0), [], [], []
    for key in range(1, 5):
        corners, classes = rng.uniform(0, 700, (130, 2)).round(), rng.random(130) < 0.1
        boxes = np.c_[corners, corners + 40]
        samples.append(make_sample(Objects(boxes, classes, NAMES), key))
        shifted = boxes + np.tile(rng.normal(0, 4, (130, 2)), 2)
        detections.append(Objects(shifted, classes, NAMES, scores := rng.random(130)))
        results += [
            {"image_id": key, "category_id": int(c), "bbox": [*box[:2], 40, 40], "score": score}
            for box, c, score in zip(shifted, classes, scores, strict=True)
        ]
    write_coco(Dataset(tmp_path, tuple(samples), NAMES, (0, 1)), tmp_path / "labels.json")
    ground_truth = COCO(tmp_path / "labels.json")
    reference = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
    reference.params.areaRng, f1 = [[0, 1e10]], []
    reference.evaluate()
    for category in (0, 1):
        frames = [frame for frame in reference.evalImgs if frame["category_id"] == category]
        matched = np.hstack([frame["dtMatches"] > 0 for frame in frames])
        precision = matched.mean(axis=1)
        recall = matched.sum(axis=1) / sum(len(frame["gtIds"]) for frame in frames)
        f1.append(2 * precision * recall / (precision + recall + 1e-9))
    actual = Evaluator(samples, detections).compute_aicity_metrics()
    assert actual["f1"] == pytest.approx(np.mean(f1))
    assert 0.2 < actual["f1"] <= actual["best_f1"]
    assert (
        Evaluator(samples, detections, actual["best_conf"]).compute_aicity_metrics()["f1"]
        == actual["best_f1"]
    )


@given(seeds)
def test_paired_intersections_match_geos(rng):
    shapes = [make_star_polygon(rng, rng.uniform(0, 80, 2)) for _ in range(6)]
    shapes += [shapely.box(*corner, *corner + 20) for corner in rng.integers(4, size=(4, 2)) * 10]
    shapes += [shapes[0].reverse(), shapes[1].buffer(9) - shapes[1], shapely.Polygon()]
    shapes += [shapes[2] | make_star_polygon(rng, (200, 0))]
    a, b = (np.array(shapes)[rows.ravel()] for rows in np.indices((len(shapes),) * 2))
    assert compute_paired_intersections(a, b) == pytest.approx(shapely.area(a & b), abs=1e-6)


def test_polygons_are_built_from_zero_one_or_several_parts():
    triangle = np.array([[0.0, 0], [2, 0], [0, 2]])
    polygons = build_polygons([[triangle, triangle + 5], [], [triangle], [triangle] * 3])
    assert shapely.get_num_geometries(polygons).tolist() == [2, 0, 1, 3]
    assert polygons[1] is None
    assert polygons[2].equals_exact(shapely.Polygon(triangle), 0)
