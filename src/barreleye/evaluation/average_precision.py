"""COCO average precision (AP), precision, recall, F1, and the AI City Challenge's F1."""

from typing import Any

import numpy as np
import shapely

from barreleye.evaluation.matching import FP, IGNORED, IOU_THRESHOLDS, TP, FrameObjects, Matching
from barreleye.geometry.boxes import compute_box_areas
from barreleye.structures import Objects

RECALL_THRESHOLDS = np.linspace(0, 1, 101)
CONF_THRESHOLDS = np.arange(1000) / 1000
_AREA_RANGES = {"small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, np.inf)}  # px²
_AICITY_MAX_DETECTIONS = 100  # per frame and class


def compute_precision_curve(
    outcomes: np.ndarray, label_count: float, weights: np.ndarray | None = None
) -> np.ndarray:
    """Return one class's (101,) interpolated precision: the maximum at or above each recall.

    Args:
        outcomes: (D,) TP, FP or IGNORED for the class's detections, by descending score.
        label_count: The number of labels of the class. If it is 0, the result is all NaN.
        weights: (D,) number of times that each detection counts, for bootstrap resampling.
    """
    if not label_count:
        return np.full(len(RECALL_THRESHOLDS), np.nan)
    tp_rows = np.flatnonzero(outcomes == TP)  # Precision has local maxima only at true positives.
    if weights is None:
        tp, fp = np.arange(1, len(tp_rows) + 1), np.cumsum(outcomes == FP)[tp_rows]
    else:
        tp, fp = np.cumsum(weights[tp_rows]), np.cumsum((outcomes == FP) * weights)[tp_rows]
    precision = tp / np.maximum(tp + fp, 1)
    envelope = np.maximum.accumulate(precision[::-1])[::-1]
    return np.append(envelope, 0)[np.searchsorted(tp / label_count, RECALL_THRESHOLDS)]


def compute_nan_mean(values: np.ndarray) -> float | None:
    """Return the mean of the non-NaN `values`, or None. NaN marks a class without labels."""
    valid_values = values[~np.isnan(values)]
    return float(valid_values.mean()) if valid_values.size else None


def group_rows_by_class(objects: Objects) -> list[np.ndarray]:
    """Return an array of ascending row indices for each class in `objects.names`."""
    order = np.argsort(objects.classes, kind="stable")
    boundaries = np.searchsorted(objects.classes[order], np.arange(1, len(objects.names)))
    return np.split(order, boundaries)


def count_labels(matching: Matching, weights: Any = 1) -> np.ndarray:
    """Return the number of non-ignored labels per class, weighted by scalar or (L,) `weights`."""
    labels = matching.labels
    return np.bincount(labels.classes, ~labels.ignore * weights, len(labels.names))


def compute_precision_table(
    matching: Matching, outcomes: np.ndarray, label_mask: Any = 1
) -> np.ndarray:
    """Return the (classes, T, 101) interpolated precision for (T, D) `outcomes`.

    `label_mask` is an (L,) bool mask of the labels to count; by default all are counted.
    """
    rows_by_class = group_rows_by_class(matching.detections)
    return np.array(
        [
            [compute_precision_curve(iou_outcomes[rows], label_count) for iou_outcomes in outcomes]
            for rows, label_count in zip(
                rows_by_class, count_labels(matching, label_mask), strict=True
            )
        ]
    )


def _compute_conf_curves(
    outcomes: np.ndarray, scores: np.ndarray, label_count: float
) -> np.ndarray:
    """Return one class's precision, recall and F1 at each of `CONF_THRESHOLDS`, as (3, 1000)."""
    if not label_count:
        return np.full((3, len(CONF_THRESHOLDS)), np.nan)
    detection_counts, tp = (
        np.searchsorted(-scores[mask], -CONF_THRESHOLDS, "right")
        for mask in (outcomes != IGNORED, outcomes == TP)
    )
    precision, recall = tp / np.maximum(detection_counts, 1), tp / label_count
    return np.stack([precision, recall, 2 * tp / (detection_counts + label_count)])


def _find_best_conf_index(f1: np.ndarray) -> int:
    """Return the index of the maximum of `f1`. If several are tied, return the median index."""
    best_indices = np.flatnonzero(f1 == f1.max())
    return best_indices[len(best_indices) // 2]


def _compute_average_precisions(table: np.ndarray) -> dict[str, float | None]:
    return {"ap50": compute_nan_mean(table[..., 0, :]), "ap": compute_nan_mean(table)}


def compute_precision_metrics(matching: Matching) -> dict[str, Any]:
    """Return AP50, AP50:95, precision, recall and F1, overall and by class, and AP by object size.

    Precision, recall and F1 are means over classes at IoU 0.5 and at `conf`, the confidence
    threshold that maximizes the mean F1. The result also has the curves for the report.
    """
    labels, detections, label_counts = matching.labels, matching.detections, count_labels(matching)
    table = compute_precision_table(matching, matching.outcomes)
    conf_curves = np.array(
        [
            _compute_conf_curves(matching.outcomes[0][rows], detections.scores[rows], label_count)
            for rows, label_count in zip(group_rows_by_class(detections), label_counts, strict=True)
        ]
    )
    f1_sum = np.nansum(conf_curves[:, 2], axis=0)
    best_index = _find_best_conf_index(f1_sum)

    def summarize_classes(classes: Any) -> dict[str, Any]:
        best_conf_metrics = {
            key: compute_nan_mean(conf_curves[classes, row, best_index])
            for row, key in enumerate(("precision", "recall", "f1"))
        }
        return {
            "objects": int(label_counts[classes].sum()),
            **_compute_average_precisions(table[classes]),
            **best_conf_metrics,
        }

    return {
        **summarize_classes(slice(None)),
        "conf": float(CONF_THRESHOLDS[best_index]),
        "by_class": {name: summarize_classes([index]) for index, name in enumerate(labels.names)},
        "by_size": _compute_ap_by_size(matching),
        "precision_by_recall": {
            name: table[index, 0].round(3).tolist()
            for index, name in enumerate(labels.names)
            if label_counts[index]
        },
        "f1_by_conf": (f1_sum[::10] / max(np.count_nonzero(label_counts), 1)).round(3).tolist(),
    }


def _compute_areas(objects: Objects, use_polygons: bool) -> np.ndarray:
    """Return (N,) areas in square pixels. An object without a polygon uses its box."""
    if not use_polygons:
        return compute_box_areas(objects.boxes)
    return np.where(
        objects.has_polygon, shapely.area(objects.outlines), compute_box_areas(objects.boxes)
    )


def _compute_ap_by_size(matching: Matching) -> dict[str, Any]:
    """Return AP for small, medium and large objects.

    As in COCO, a label's area is its polygon's, and a detection's is that of the evaluated shape.
    """
    label_areas = _compute_areas(matching.labels, use_polygons=True)
    detection_areas = _compute_areas(matching.detections, matching.use_polygons)
    ap_by_size = {}
    for name, (low, high) in _AREA_RANGES.items():
        label_mask = (low <= label_areas) & (label_areas <= high)
        detection_mask = (low <= detection_areas) & (detection_areas <= high)
        if label_mask.any():
            outcomes, _ = matching.match_detections(IOU_THRESHOLDS, (label_mask, detection_mask))
        else:
            outcomes = matching.outcomes
        table = compute_precision_table(matching, outcomes, label_mask)
        ap_by_size[name] = _compute_average_precisions(table)
    return ap_by_size


def compute_aicity_f1(matching: Matching) -> dict[str, float] | None:
    """Return the AI City Challenge's F1, averaged over classes and IoU thresholds 0.5 to 0.95.

    The challenge applies no confidence threshold, so `f1` uses all detections. `best_f1` is the
    score after filtering them at `best_conf`. Returns None if there are no labels.
    """
    detections, label_counts = matching.detections, count_labels(matching)
    ranks = FrameObjects(detections, matching.detection_frames).rank_within_class()
    outcomes = np.where(ranks < _AICITY_MAX_DETECTIONS, matching.outcomes, IGNORED)
    f1_curves = [
        _compute_conf_curves(iou_outcomes[rows], detections.scores[rows], label_count)[2]
        for rows, label_count in zip(group_rows_by_class(detections), label_counts, strict=True)
        if label_count
        for iou_outcomes in outcomes
    ]
    if not f1_curves:
        return None
    f1 = np.mean(f1_curves, axis=0)
    best_index = _find_best_conf_index(f1)
    return {
        "f1": float(f1[0]),
        "best_f1": float(f1[best_index]),
        "best_conf": float(CONF_THRESHOLDS[best_index]),
    }
