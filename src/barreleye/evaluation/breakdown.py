"""Error analysis: metrics by radial distance and camera, confusion counts, and worst errors.

In this module, `conf` is the minimum score of a detection, and matches use an IoU of 0.5.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from barreleye.camera.radial_bins import RadialBins
from barreleye.datasets.detections import serialize_objects
from barreleye.evaluation.average_precision import (
    compute_nan_mean,
    compute_precision_curve,
    compute_precision_table,
    count_labels,
    group_rows_by_class,
)
from barreleye.evaluation.matching import FP, IOU_THRESHOLDS, TP, Matching
from barreleye.geometry.boxes import compute_box_areas, compute_box_centers
from barreleye.structures import Sample

_IOU_50 = IOU_THRESHOLDS[:1]
_MAX_LISTED_ERRORS = 12
_BOOTSTRAP_SAMPLE_COUNT = 200


def _get_false_positive_mask(matching: Matching, conf: float) -> np.ndarray:
    return (matching.outcomes[0] == FP) & (matching.detections.scores >= conf)


def _compute_subset_metrics(
    matching: Matching, label_mask: np.ndarray, detection_mask: np.ndarray, conf: float
) -> dict[str, Any]:
    """Return the metrics of the labels and detections that the two bool masks select."""
    evaluated_mask = label_mask & ~matching.labels.ignore
    outcomes, _ = matching.match_detections(_IOU_50, (label_mask, detection_mask))
    return {
        "objects": int(evaluated_mask.sum()),
        "ap50": compute_nan_mean(compute_precision_table(matching, outcomes, label_mask)),
        "recall": compute_nan_mean(matching.get_recalled_mask(conf)[evaluated_mask].astype(float)),
        "false_alarms": int((detection_mask & _get_false_positive_mask(matching, conf)).sum()),
    }


def compute_metrics_by_distance(
    matching: Matching, radial_bins: RadialBins, conf: float
) -> dict[str, Any]:
    """Return the object count, AP50, recall and false positive count for each radial bin.

    An object's bin is determined by the distance of its box center from the lens center.
    """
    label_centers = compute_box_centers(matching.labels.boxes)
    label_distances = radial_bins.compute_distances(matching.label_frames, label_centers)
    detection_centers = compute_box_centers(matching.detections.boxes)
    detection_distances = radial_bins.compute_distances(
        matching.detection_frames, detection_centers
    )
    metrics = {}
    for name, low, high in radial_bins.bins:
        label_mask = (low <= label_distances) & (label_distances < high)
        detection_mask = (low <= detection_distances) & (detection_distances < high)
        metrics[name] = _compute_subset_metrics(matching, label_mask, detection_mask, conf)
    return metrics


def compute_metrics_by_camera(
    matching: Matching, radial_bins: RadialBins, conf: float
) -> dict[str, Any]:
    """Return the object count, AP50, recall and false positive count for each named camera."""
    cameras = np.array(radial_bins.cameras, dtype=object)
    label_cameras = cameras[matching.label_frames]
    detection_cameras = cameras[matching.detection_frames]
    return {
        name: _compute_subset_metrics(
            matching, label_cameras == name, detection_cameras == name, conf
        )
        for name in dict.fromkeys(radial_bins.cameras)
        if name is not None
    }


def compute_confusion(matching: Matching, conf: float) -> list[list[Any]]:
    """Return the nonzero confusion matrix cells as [true class, predicted class, count].

    A class of None is the background.
    """
    labels, detections = matching.labels, matching.detections
    outcomes, matched_pairs = matching.match_detections(_IOU_50, class_agnostic=True)
    is_confident = detections.scores >= conf
    tp, fp = (outcomes[0] == TP) & is_confident, (outcomes[0] == FP) & is_confident
    matched_rows = matching.pairs[1][matched_pairs[tp]]
    missed_classes = np.delete(labels.classes, np.r_[matched_rows, np.flatnonzero(labels.ignore)])
    true_classes = np.r_[labels.classes[matched_rows], missed_classes, np.full(fp.sum(), -1)]
    predicted_classes = np.r_[
        detections.classes[tp], np.full(len(missed_classes), -1), detections.classes[fp]
    ]
    names = (None, *labels.names)
    cell_indices = (true_classes + 1) * len(names) + predicted_classes + 1
    cells, counts = np.unique(cell_indices, return_counts=True)
    return [
        [names[cell // len(names)], names[cell % len(names)], int(count)]
        for cell, count in zip(cells, counts, strict=True)
    ]


def find_worst_errors(matching: Matching, samples: Sequence[Sample], conf: float) -> dict[str, Any]:
    """Return the largest missed labels and the highest-scoring false positives.

    Each list has at most 12 entries, and at most one per frame. An entry also contains its frame's
    image path from `samples`, labels and detections.
    """
    labels, detections = matching.labels, matching.detections
    missed_rows = np.flatnonzero(~labels.ignore & ~matching.get_recalled_mask(conf))
    missed_rows = missed_rows[np.argsort(-compute_box_areas(labels.boxes[missed_rows]))]
    false_positive_rows = np.flatnonzero(_get_false_positive_mask(matching, conf))

    def serialize_frame(frame_index: int) -> dict[str, Any]:
        label_mask = (matching.label_frames == frame_index) & ~labels.ignore
        detection_mask = (matching.detection_frames == frame_index) & (detections.scores >= conf)
        return {
            "source": str(samples[frame_index].path),
            "labels": serialize_objects(labels[label_mask]),
            "found": serialize_objects(detections[detection_mask]),
        }

    errors = {}
    for key, objects, frame_indices, rows in (
        ("misses", labels, matching.label_frames, missed_rows),
        ("false_alarms", detections, matching.detection_frames, false_positive_rows),
    ):
        first_per_frame = np.sort(np.unique(frame_indices[rows], return_index=True)[1])
        errors[key] = [
            serialize_frame(frame_indices[row]) | {"object": serialize_objects(objects[row])[0]}
            for row in rows[first_per_frame[:_MAX_LISTED_ERRORS]]
        ]
    return errors


def _compute_bootstrap_ap50(matching: Matching, frame_indices: np.ndarray) -> np.ndarray:
    """Return AP50 for each bootstrap resample of `frame_indices`.

    The seed is fixed, so that every model is evaluated on the same resamples.
    """
    rng, ap50_values = np.random.default_rng(0), []
    rows_by_class = group_rows_by_class(matching.detections)
    for _ in range(_BOOTSTRAP_SAMPLE_COUNT):
        resampled = frame_indices[rng.integers(len(frame_indices), size=len(frame_indices))]
        frame_weights = np.bincount(resampled, minlength=frame_indices.max() + 1)
        label_counts = count_labels(matching, frame_weights[matching.label_frames])
        outcomes, weights = matching.outcomes[0], frame_weights[matching.detection_frames]
        curves = [
            compute_precision_curve(outcomes[rows], label_count, weights[rows])
            for rows, label_count in zip(rows_by_class, label_counts, strict=True)
        ]
        ap50_values.append(compute_nan_mean(np.array(curves)))
    return np.array(ap50_values, dtype=float)


def compute_ap50_difference(
    candidate: Matching, baseline: Matching, frame_indices: np.ndarray
) -> dict[str, Any] | None:
    """Return `candidate`'s AP50 minus `baseline`'s, or None if there are no labels.

    `low` and `high` bound its 95% confidence interval, by a paired bootstrap over `frame_indices`.
    """
    candidate_ap50, baseline_ap50 = (
        compute_nan_mean(compute_precision_table(matching, matching.outcomes[:1]))
        for matching in (candidate, baseline)
    )
    if candidate_ap50 is None or baseline_ap50 is None:
        return None
    candidate_values = _compute_bootstrap_ap50(candidate, frame_indices)
    baseline_values = _compute_bootstrap_ap50(baseline, frame_indices)
    low, high = np.nanquantile(candidate_values - baseline_values, [0.025, 0.975]).tolist()
    return {"ap50": candidate_ap50 - baseline_ap50, "low": low, "high": high}
