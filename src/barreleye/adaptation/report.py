"""Compare the student with baseline models on the validation split, and write `adapt`'s report."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from barreleye.adaptation.keyframes import KeyframeBuffer
from barreleye.adaptation.motion_labels import MIN_LABEL_SCORE
from barreleye.adaptation.student_data import MIN_FRAMES_TO_SPLIT, count_labels, remap_classes
from barreleye.errors import format_list
from barreleye.evaluation.metrics import Evaluator, compute_agreement
from barreleye.files import write_json
from barreleye.pipeline.detector import Detector
from barreleye.reports.page import write_report
from barreleye.structures import ClassMatcher, Objects, Sample

_MIN_CONF = 0.02


class ValidationSet:
    """Scores detectors against the pseudo-labels of the validation `samples`.

    `buffers` provide the cameras. `matcher` merges car, bus and truck into one class,
    because models confuse them. The set is falsy if it has no labels.
    """

    def __init__(
        self, samples: Sequence[Sample], buffers: Sequence[KeyframeBuffer], matcher: ClassMatcher
    ) -> None:
        self._names = sorted(set(map(matcher.get_group, count_labels(samples))))
        self._matcher = matcher
        self._buffers = buffers
        self._samples = [
            replace(sample, objects=self._group_classes(sample.objects))
            for sample in (samples if self._names else ())
        ]

    def __bool__(self) -> bool:
        return bool(self._names)

    def _group_classes(self, objects: Objects) -> Objects:
        return remap_classes(objects, self._names, self._matcher)

    def run_detector(self, detector: Detector) -> list[Objects]:
        """Return `detector`'s detections for each sample, using the sample's camera."""
        pipelines = {buffer.directory: buffer.create_pipeline(detector) for buffer in self._buffers}
        return [
            self._group_classes(pipelines[sample.path.parent](sample.path, _MIN_CONF))
            for sample in self._samples
        ]

    def compute_ap50(self, detections: Sequence[Objects]) -> float:
        """Return the box AP50 of `detections`, with each class weighted by its label count.

        Without the weights, a class with a single spurious label could decide a comparison.
        """
        class_metrics = (
            Evaluator(self._samples, detections).precision_metrics["box"]["by_class"].values()
        )
        scores = [metrics["ap50"] for metrics in class_metrics]
        label_counts = [metrics["objects"] for metrics in class_metrics]
        return float(np.average(scores, weights=label_counts))

    def measure_agreement(self, detections: Sequence[Objects]) -> dict[str, Any]:
        """Return the recall ("repeated") and precision ("confirmed") of confident `detections`."""
        confident = [objects[objects.scores >= MIN_LABEL_SCORE] for objects in detections]
        return compute_agreement([sample.objects for sample in self._samples], confident)


def format_summary_rows(summary: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return the report's (title, text) rows for `summary`, the contents of `adapt.json`."""
    teacher_seconds, student_seconds = summary["seconds"]["teacher"], summary["seconds"]["student"]
    frames_text = f"{summary['frames']} pseudo-labeled"
    if summary["user_frames"]:
        frames_text += f", and {summary['user_frames']} with your labels"
    speedup = teacher_seconds / student_seconds
    rows = [
        ("Training frames", f"{frames_text}; cameras: {len(summary['cameras'])}"),
        ("Teacher", summary["teacher"]),
        ("Label source", _format_label_sources(summary)),
        (
            "Model-labelled objects",
            f"{_format_counts(summary['labels'])}; {summary['ignored']} ignore regions",
        ),
        ("Labels from motion", _format_counts(summary["from_motion"]) or "none"),
        (
            "Student inference time",
            f"{1000 * student_seconds:.0f} ms per frame, {speedup:.1f} times the teacher's speed",
        ),
    ]
    if not (metrics := summary["agreement"]):
        reason = (
            f"no validation split, because there are under {MIN_FRAMES_TO_SPLIT} frames "
            "or too few contain objects"
        )
        return [*rows, ("Agreement with the pseudo-labels", f"not measured: {reason}")]
    recall, precision = (
        "none" if metrics[key] is None else f"{metrics[key]:.0%}"
        for key in ("repeated", "confirmed")
    )
    scores = ", ".join(
        f"{'initial model' if model == 'start' else model} {ap50:.2f}"
        for model, ap50 in summary["ap50"].items()
    )
    comparison = "worse" if summary["worse_than_start"] else "not clearly worse"
    return [
        *rows,
        (
            "Agreement with the pseudo-labels",
            f"on {metrics['frames']} validation frames, the student detects {recall} of the "
            f"{metrics['objects']} labels, and {precision} of its detections match a label",
        ),
        (
            "AP50 against the pseudo-labels",
            f"{scores}; the student is {comparison} than the initial model",
        ),
    ]


def _format_counts(counts: Mapping[str, int]) -> str:
    ranked = sorted(counts.items(), key=lambda pair: -pair[1])
    return format_list([f"{count} {name}" for name, count in ranked], 8)


def _format_label_sources(summary: Mapping[str, Any]) -> str:
    cameras_by_source: dict[str, list[str]] = {}
    for camera, label_source in summary["teachers"].items():
        cameras_by_source.setdefault(label_source, []).append(camera)
    if len(cameras_by_source) == 1:
        return next(iter(cameras_by_source))
    return "; ".join(
        f"{source} ({format_list(names)})" for source, names in cameras_by_source.items()
    )


def write_adapt_report(directory: Path, summary: Mapping[str, Any]) -> None:
    """Write `summary` to `adapt.json` and `report.html` in the run `directory`."""
    write_json(directory / "adapt.json", summary)
    footnote = "The student also learns the errors in the pseudo-labels. labels.jpg shows examples."
    if summary["from_motion"]:
        footnote += " motion.jpg shows only the labels that came from motion."
    write_report(
        directory / "report.html",
        f"Adaptation of {directory.name}",
        table=[("Item", "Value"), *format_summary_rows(summary), *summary["cameras"].items()],
        subtitle=footnote,
    )
