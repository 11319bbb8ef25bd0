"""Match detections to ground-truth labels by COCO's rules, vectorized over a whole dataset."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import shapely

from barreleye import limits
from barreleye.geometry.boxes import compute_box_areas
from barreleye.geometry.polygon_batch_ops import (
    compute_paired_intersections,
    expand_ranges,
    split_by_cost,
)
from barreleye.geometry.polygons import make_valid_polygons
from barreleye.structures import Objects
from barreleye.threads import get_cpu_count

FP, TP, IGNORED = 0, 1, 2
IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)

_BOX_PAIRS_PER_BATCH = 200_000
_POLYGON_PAIRS_PER_BATCH = 20_000


class FrameObjects(NamedTuple):
    """N objects from many frames, with the (N,) index of each object's frame."""

    objects: Objects
    frame_indices: np.ndarray

    @classmethod
    def from_frames(cls, frames: Sequence[Objects]) -> Self:
        """Concatenate `frames`, which has one `Objects` per frame."""
        frame_indices = np.repeat(np.arange(len(frames)), [len(objects) for objects in frames])
        return cls(Objects.concatenate(frames), frame_indices)

    def select_rows(self, rows: np.ndarray) -> FrameObjects:
        """Return the objects that `rows`, an index array or a bool mask, selects."""
        return FrameObjects(self.objects[rows], self.frame_indices[rows])

    def sort_by_score(self) -> FrameObjects:
        """Sort by descending score, keeping at most the object limit per frame and class."""
        ordered = self.select_rows(np.argsort(-self.objects.scores, kind="stable"))
        if np.bincount(self.frame_indices).max(initial=0) <= limits.OBJECTS_PER_FRAME:
            return ordered
        return ordered.select_rows(ordered.rank_within_class() < limits.OBJECTS_PER_FRAME)

    def rank_within_class(self) -> np.ndarray:
        """Return each row's zero-based index among the rows with the same frame and class."""
        class_count = len(self.objects.names)
        return _rank_within_groups(self.frame_indices * class_count + self.objects.classes)


class Matching:
    """The pairwise IoUs between detections and labels, and their greedy assignment.

    Args:
        ground_truth: The labels, sorted by frame index.
        detections: The detections, sorted by descending score.
        use_polygons: Whether IoU is computed on polygons instead of boxes.
        across_classes: Whether `pairs` includes objects of different classes.

    Attributes:
        pairs: (P,) detection rows and (P,) label rows of the pairs whose boxes overlap.
        iou: (P,) IoU of each pair. For an ignore region, it is intersection / detection area.
    """

    def __init__(
        self,
        ground_truth: FrameObjects,
        detections: FrameObjects,
        use_polygons: bool = False,
        across_classes: bool = False,
    ) -> None:
        self.labels, self.label_frames = ground_truth
        self.detections, self.detection_frames = detections
        self.use_polygons = use_polygons
        if use_polygons:
            with ThreadPoolExecutor(get_cpu_count()) as pool:  # Shapely and NumPy release the GIL.
                shapes = list(pool.map(_get_valid_shapes, (self.detections, self.labels)))
                boxes = [shapely.bounds(polygons).reshape(-1, 4) for polygons in shapes]
                detection_rows, label_rows, _ = self._find_overlaps(boxes, across_classes)
                detection_shapes, label_shapes = shapes

                def compute_intersections(batch: slice) -> np.ndarray:
                    return compute_paired_intersections(
                        detection_shapes[detection_rows[batch]], label_shapes[label_rows[batch]]
                    )

                batches = split_by_cost(np.ones(len(label_rows), int), _POLYGON_PAIRS_PER_BATCH)
                batch_results = pool.map(compute_intersections, batches)
                intersections = np.concatenate([np.zeros(0), *batch_results])
            detection_areas, label_areas = map(shapely.area, shapes)
        else:
            boxes = [self.detections.boxes, self.labels.boxes]
            detection_rows, label_rows, intersections = self._find_overlaps(boxes, across_classes)
            detection_areas, label_areas = map(compute_box_areas, boxes)
        uncovered_label_areas = np.where(
            self.labels.ignore[label_rows], 0, label_areas[label_rows] - intersections
        )
        unions = detection_areas[detection_rows] + uncovered_label_areas
        self.pairs = detection_rows, label_rows
        self.iou = intersections / np.maximum(unions, 1e-12)

    def _find_overlaps(
        self, boxes: list[np.ndarray], across_classes: bool
    ) -> tuple[np.ndarray, ...]:
        """Return the detection rows, label rows and intersection areas of overlapping boxes.

        `boxes` is [(D, 4) detection boxes, (L, 4) label boxes]. Pairs never span two frames.
        """
        order = np.argsort(self.detection_frames, kind="stable")
        starts, stops = (
            np.searchsorted(self.label_frames, self.detection_frames[order], side)
            for side in ("left", "right")
        )
        detection_boxes, label_boxes = boxes[0][order].T.copy(), boxes[1].T.copy()
        results = [(np.zeros(0, int), np.zeros(0, int), np.zeros(0))]
        for batch in split_by_cost(stops - starts, _BOX_PAIRS_PER_BATCH):
            i, j = expand_ranges(starts[batch], stops[batch])
            i, areas = i + batch.start, np.ones(len(i))
            for low, high in ((0, 2), (1, 3)):
                overlaps = np.minimum(detection_boxes[high, i], label_boxes[high, j])
                overlaps -= np.maximum(detection_boxes[low, i], label_boxes[low, j])
                keep = np.flatnonzero(overlaps > 0)
                i, j, areas = i[keep], j[keep], areas[keep] * overlaps[keep]
            keep = across_classes | (self.detections.classes[order[i]] == self.labels.classes[j])
            results.append((order[i][keep], j[keep], areas[keep]))
        return tuple(map(np.concatenate, zip(*results, strict=True)))

    @cached_property
    def _greedy_order(self) -> tuple[np.ndarray, np.ndarray]:
        """The pair indices sorted by (rank, detection, descending IoU), and their ranks.

        A detection's rank is its position by score within its frame. Detections of equal rank are
        in different frames and cannot compete for a label, so they are matched in one step.
        """
        detection_rows = self.pairs[0]
        ranks = _rank_within_groups(self.detection_frames)[detection_rows]
        order = np.lexsort((-self.iou, detection_rows, ranks))
        return order, ranks[order]

    def match_detections(
        self,
        thresholds: np.ndarray,
        subset_masks: tuple[np.ndarray, np.ndarray] | None = None,
        class_agnostic: bool = False,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Assign each detection, in score order, to the unmatched label with the highest IoU.

        A detection matches an ignored label only if no other label is available.

        Args:
            thresholds: (T,) minimum IoUs. Each is matched independently.
            subset_masks: (L,) label mask and (D,) detection mask. Labels and unmatched detections
                outside them are ignored.
            class_agnostic: Whether a detection may match a label of another class.

        Returns:
            (T, D) outcomes, each TP, FP or IGNORED, and (D,) indices into `pairs` of the matches
            at the first threshold, with -1 for an unmatched detection.
        """
        (detection_rows, label_rows), labels = self.pairs, self.labels
        is_ignored = labels.ignore
        outcomes = np.full((len(thresholds), len(self.detections)), FP, np.int8)
        if subset_masks is not None:
            label_mask, detection_mask = subset_masks
            is_ignored = is_ignored | ~label_mask
            outcomes[:, ~detection_mask] = IGNORED
        matched_pairs = np.full(len(self.detections), -1)
        order, ranks = self._greedy_order
        is_same_class = self.detections.classes[detection_rows] == labels.classes[label_rows]
        is_eligible = ((class_agnostic | is_same_class) & (self.iou >= thresholds.min()))[order]
        order, ranks = order[is_eligible], ranks[is_eligible]
        is_matched = np.zeros((len(thresholds), len(labels)), bool)
        for pairs in np.split(order, np.flatnonzero(np.diff(ranks)) + 1):
            # For each detection, order the ignored labels after the others.
            sort_keys = 2 * detection_rows[pairs] + is_ignored[label_rows[pairs]]
            pairs = pairs[np.argsort(sort_keys, kind="stable")]
            rows, columns, iou = detection_rows[pairs], label_rows[pairs], self.iou[pairs]
            pair_outcomes = np.where(is_ignored[columns], IGNORED, TP).astype(np.int8)
            is_exclusive = ~labels.ignore[columns]  # An ignore region can match many detections.
            for index, threshold in enumerate(thresholds):
                available = np.flatnonzero((iou >= threshold) & ~is_matched[index][columns])
                best = available[np.diff(rows[available], prepend=-1) != 0]
                is_matched[index][columns[best]] = is_exclusive[best]
                outcomes[index][rows[best]] = pair_outcomes[best]
                if index == 0:
                    matched_pairs[rows[best]] = pairs[best]
        return outcomes, matched_pairs

    @cached_property
    def _coco_matches(self) -> tuple[np.ndarray, np.ndarray]:
        return self.match_detections(IOU_THRESHOLDS)

    @property
    def outcomes(self) -> np.ndarray:
        """The (10, D) outcome of each detection at each of `IOU_THRESHOLDS`: TP, FP or IGNORED."""
        return self._coco_matches[0]

    def get_recalled_mask(self, conf: float) -> np.ndarray:
        """Return an (L,) bool mask of the labels matched at IoU 0.5 with a score >= `conf`."""
        outcomes, matched_pairs = self._coco_matches
        is_true_positive = (outcomes[0] == TP) & (self.detections.scores >= conf)
        label_rows = self.pairs[1][matched_pairs[is_true_positive]]
        return np.bincount(label_rows, minlength=len(self.labels)) > 0


def _get_valid_shapes(objects: Objects) -> np.ndarray:
    """Return a valid Shapely geometry for each object: its polygon, or else its box."""
    return make_valid_polygons(
        objects.outlines if objects.has_polygon.all() else objects.get_shapes()
    )


def _rank_within_groups(group_ids: np.ndarray) -> np.ndarray:
    """Return, for each element of `group_ids`, the number of earlier elements that equal it."""
    order = np.argsort(group_ids, kind="stable")
    ranks = np.empty_like(order)
    ranks[order] = np.arange(len(order)) - np.searchsorted(group_ids[order], group_ids[order])
    return ranks
