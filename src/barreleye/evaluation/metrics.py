"""Compute all evaluation metrics for one set of detections."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import shapely

from barreleye.camera.radial_bins import RadialBins
from barreleye.evaluation.average_precision import compute_aicity_f1, compute_precision_metrics
from barreleye.evaluation.breakdown import (
    compute_ap50_difference,
    compute_confusion,
    compute_metrics_by_camera,
    compute_metrics_by_distance,
    find_worst_errors,
)
from barreleye.evaluation.matching import IGNORED, TP, FrameObjects, Matching
from barreleye.geometry.nms import apply_box_nms
from barreleye.geometry.rays import convert_polygons_to_rays, convert_rays_to_points
from barreleye.structures import Objects, Sample

# Settings of `paper_miou`, the mean IoU as the visual-prompting paper defines it.
PAPER_CONF = 0.001
_PAPER_NMS_IOU = 0.25
_PAPER_MAX_FRAMES = 5000


class Evaluator:
    """Evaluate boxes on all frames, and polygons on the frames whose labels all have a polygon.

    Args:
        samples: The frames with their ground-truth labels.
        detections: One `Objects` per sample, in image pixels, with the same `names` as the labels.
        conf: The minimum detection score. It does not apply to `paper_miou`, which uses
            `PAPER_CONF`.
    """

    def __init__(
        self, samples: Sequence[Sample], detections: Sequence[Objects], conf: float = 0.0
    ) -> None:
        self.samples, self._detections = samples, detections
        labels = FrameObjects.from_frames([sample.objects for sample in samples])
        predictions = FrameObjects.from_frames(detections)
        predictions = predictions.select_rows(predictions.objects.scores >= conf).sort_by_score()
        self._frame_indices = {"box": np.arange(len(samples))}
        self._matchings = {"box": Matching(labels, predictions, across_classes=True)}
        is_box_only = ~labels.objects.has_polygon & ~labels.objects.ignore
        has_polygons = np.ones(len(samples), bool)
        has_polygons[labels.frame_indices[is_box_only]] = False
        if (has_polygons[labels.frame_indices] & ~labels.objects.ignore).any():
            if not has_polygons.all():
                labels = labels.select_rows(has_polygons[labels.frame_indices])
                predictions = predictions.select_rows(has_polygons[predictions.frame_indices])
            self._frame_indices["polygon"] = np.flatnonzero(has_polygons)
            self._matchings["polygon"] = Matching(labels, predictions, use_polygons=True)

    @cached_property
    def precision_metrics(self) -> dict[str, Any]:
        """The frame count, AP, precision, recall and F1 for "box" and, if evaluated, "polygon"."""
        return {
            shape: {
                "frames": len(self._frame_indices[shape]),
                **compute_precision_metrics(matching),
            }
            for shape, matching in self._matchings.items()
        }

    def compute_metrics(self) -> dict[str, Any]:
        """Return the `box` and `polygon` sections of `metrics.json`.

        `polygon` is None if no frame has a polygon for each of its labels.
        """
        metrics = dict.fromkeys(("box", "polygon"))
        for shape, shape_metrics in self.precision_metrics.items():
            frame_indices = self._frame_indices[shape]
            step = math.ceil(len(frame_indices) / _PAPER_MAX_FRAMES)
            frames = [
                (self.samples[index], self._detections[index])
                for index in frame_indices[::step].tolist()
            ]
            metrics[shape] = {
                "paper_miou": compute_paper_miou(frames, use_polygons=shape == "polygon"),
                "mean_iou": compute_strict_miou(self._matchings[shape], shape_metrics["conf"]),
                **shape_metrics,
            }
        return metrics

    def compute_aicity_metrics(self) -> dict[str, float] | None:
        """Return the AI City Challenge's F1 for boxes, or None if there are no labels."""
        return compute_aicity_f1(self._matchings["box"])

    def compute_breakdown(self, radial_bins: RadialBins) -> dict[str, Any]:
        """Return the error analysis for boxes, at the confidence threshold that maximizes F1.

        It has metrics by `radial_bins` and by camera, confusion counts, and the worst errors.
        """
        matching, conf = self._matchings["box"], self.precision_metrics["box"]["conf"]
        return {
            "in_degrees": radial_bins.in_degrees,
            "by_distance": compute_metrics_by_distance(matching, radial_bins, conf),
            "by_camera": compute_metrics_by_camera(matching, radial_bins, conf),
            "confusion": compute_confusion(matching, conf),
            **find_worst_errors(matching, self.samples, conf),
        }

    def compare_ap50(self, baseline: Evaluator) -> dict[str, Any]:
        """Return, by shape, this AP50 minus that of `baseline`, with a 95% confidence interval.

        `baseline` must have the same samples.
        """
        return {
            shape: compute_ap50_difference(
                matching, baseline._matchings[shape], self._frame_indices[shape]
            )
            for shape, matching in self._matchings.items()
        }


def compute_paper_miou(
    frames: Sequence[tuple[Sample, Objects]], use_polygons: bool
) -> float | None:
    """Return the visual-prompting paper's mean IoU for (sample, detections) `frames`.

    Each detection scores its highest IoU with a label of any class. With `use_polygons`, a label
    is reduced to 24 rays that end at their first exit from its polygon; otherwise boxes are used.
    Missed labels, detections that overlap no label and detections that touch the image border are
    excluded. Returns None if no detection remains.
    """
    labels = FrameObjects.from_frames([sample.objects for sample, _ in frames])
    labels = labels.select_rows(~labels.objects.ignore)
    detections = FrameObjects.from_frames([_apply_paper_nms(objects) for _, objects in frames])
    bounds = shapely.bounds(detections.objects.get_shapes()).reshape(-1, 4)
    image_sizes = np.array([sample.size for sample, _ in frames])[detections.frame_indices]
    detections = detections._replace(objects=replace(detections.objects, boxes=bounds))
    is_interior = ((bounds[:, :2] > 0) & (bounds[:, 2:] < image_sizes)).all(axis=1)
    detections = detections.select_rows(is_interior)
    if use_polygons:
        points = convert_rays_to_points(
            *convert_polygons_to_rays(labels.objects.outlines, 24, "first")
        )
        labels = labels._replace(objects=replace(labels.objects, outlines=shapely.polygons(points)))
    matching = Matching(labels, detections, use_polygons, across_classes=True)
    best_ious = np.zeros(len(detections.frame_indices))
    np.maximum.at(best_ious, matching.pairs[0], matching.iou)
    return float(best_ious[best_ious > 0].mean()) if best_ious.any() else None


def _apply_paper_nms(detections: Objects) -> Objects:
    """Apply the paper's score threshold and class-agnostic box NMS."""
    rows = np.flatnonzero(detections.scores >= PAPER_CONF)
    boxes, scores = detections.boxes[rows], detections.scores[rows]
    return detections[rows[apply_box_nms(boxes, scores, np.zeros(len(rows)), _PAPER_NMS_IOU)]]


def compute_strict_miou(matching: Matching, conf: float) -> float | None:
    """Return the mean IoU over all labels, or None if there are none. A missed label counts as 0.

    Labels are matched greedily, by score, to detections of their class with a score >= `conf`.
    """
    outcomes, matched_pairs = matching.match_detections(np.array([1e-9]))
    is_true_positive = (outcomes[0] == TP) & (matching.detections.scores >= conf)
    iou = matching.iou[matched_pairs[is_true_positive]]
    label_count = np.count_nonzero(~matching.labels.ignore)
    return float(iou.sum() / label_count) if label_count else None


def compute_agreement(
    reference: Sequence[Objects], detections: Sequence[Objects]
) -> dict[str, float | None]:
    """Measure how well `detections` reproduce another model's `reference`, at a box IoU of 0.5.

    Both have one `Objects` per frame, all with the same `names`. In the result, `repeated` is the
    recall and `confirmed` is the precision with respect to `reference`. This does not measure
    accuracy, because both models may be wrong.
    """
    matching = Matching(
        FrameObjects.from_frames(reference), FrameObjects.from_frames(detections).sort_by_score()
    )
    outcomes, reference_count = matching.outcomes[0], int((~matching.labels.ignore).sum())
    match_count, detection_count = int((outcomes == TP).sum()), int((outcomes != IGNORED).sum())
    return {
        "frames": len(reference),
        "objects": reference_count,
        "repeated": match_count / reference_count if reference_count else None,
        "confirmed": match_count / detection_count if detection_count else None,
    }
