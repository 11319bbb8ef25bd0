"""Average a fast detector's output in every frame with a slow teacher's in a few of them."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from barreleye.adaptation.blob_tracks import Motion
from barreleye.adaptation.motion_labels import MIN_FOREGROUND_FRACTION
from barreleye.geometry.boxes import compute_box_iou
from barreleye.structures import Objects

_MATCH_IOU = 0.5


def combine_detections(
    motion: Motion | None,
    fast: Mapping[int, Objects],
    slow: Mapping[int, Objects],
    groups: np.ndarray,
) -> dict[int, Objects]:
    """Return the combined detections for each frame index of `fast`.

    A frame that `slow` lacks reuses the static detections of the nearest frame that it has. The
    moving objects of such a frame keep their `fast` scores. Without `motion`, `slow` must have
    every frame. `groups` has a group id per class.
    """

    def is_static(index: int, objects: Objects) -> np.ndarray:
        assert motion is not None
        return motion.compute_foreground_fraction(index, objects) < MIN_FOREGROUND_FRACTION

    combined = {}
    for index, objects in fast.items():
        nearest = min(slow, key=lambda other: abs(other - index))
        reference, is_comparable = slow[nearest], np.ones(len(objects), bool)
        if nearest != index:
            reference = reference[is_static(nearest, reference) & is_static(index, reference)]
            is_comparable = is_static(nearest, objects) & is_static(index, objects)
        combined[index] = average_detections(objects, reference, groups, is_comparable)
    return combined


def average_detections(
    fast: Objects, slow: Objects, groups: np.ndarray, is_comparable: np.ndarray
) -> Objects:
    """Return the union of both, with mean scores. A matched pair has the shape from `slow`.

    An unmatched detection averages with 0, unless it is in `fast` and not `is_comparable`.
    """
    matches = compute_box_iou(fast.boxes, slow.boxes) > _MATCH_IOU
    matches &= groups[fast.classes, None] == groups[slow.classes]
    matched_scores = (matches * fast.scores[:, None]).max(axis=0, initial=0)
    slow = replace(slow, scores=(slow.scores + matched_scores) / 2)
    fast = replace(fast, scores=np.where(is_comparable, fast.scores / 2, fast.scores))
    return Objects.concatenate([slow, fast[~matches.any(axis=1)]])
