"""Combine a teacher's detections with motion tracks into pseudo-labels.

A track that the teacher classifies in some frames is labeled with that class in all of its frames.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import shapely
from scipy.spatial import KDTree

from barreleye.adaptation.blob_tracks import Motion
from barreleye.geometry.boxes import (
    compute_box_areas,
    compute_box_centers,
    compute_box_intersections,
    compute_box_iou,
)
from barreleye.geometry.letterbox import Size
from barreleye.geometry.nms import apply_box_nms
from barreleye.geometry.polygons import (
    compute_polygon_intersections,
    compute_polygon_iou,
    make_valid_polygons,
)
from barreleye.structures import Objects

MIN_LABEL_SCORE = 0.3  # A detection with at least this score is confident, and becomes a label.
MIN_IGNORE_SCORE = 0.1  # A weaker detection with at least this score becomes an ignore region.

# Boolean columns in the `data` of pseudo-labels:
FROM_MOTION = "from_motion"  # The teacher alone would not have produced the label.
TRACED = "traced"  # The label's polygon comes from a foreground blob.

_MATCH_IOU = 0.35  # A detection and a blob with a higher IoU are the same object.
_MIN_TRACK_SCORE_SUM = 0.5  # A track is classified if its detections' scores sum to this.
MIN_FOREGROUND_FRACTION = 0.3  # A detection is moving if more of its area is foreground.
_MAX_COVERED_FRACTION = 0.7  # An ignore region is dropped if a label covers this much of it.

# Thresholds for static objects. The first applies to the mean score over all frames.
_MIN_STATIC_LABEL_SCORE = 0.2
_STATIC_SCORE_MARGIN = 0.15  # A static label may score this far below the median moving detection.
_MAX_MARKING_SCORE = 0.55  # A detection with this score is never rejected as a road marking.
_MARKING_RADIUS = 0.4  # distance from a blob's center, as a fraction of the blob's size
_SIZE_RATIO_RANGE = (0.4, 3.0)  # plausible size of a static object relative to nearby moving ones
_NEIGHBOR_COUNT = 5  # number of nearest blobs that define the expected size

# Lengths as fractions of the frame's longer side:
_MAX_NEIGHBOR_DISTANCE = 0.06
_MIN_TRACED_SIZE = 1 / 32  # A smaller blob's polygon is less accurate than the teacher's.
_LARGE_OBJECT_SIZE = 0.15


class _Track(NamedTuple):
    blob_indices: np.ndarray  # only the blobs that are complete objects
    class_id: int


def label_clip(
    motion: Motion,
    detections: Mapping[int, Objects],
    groups: np.ndarray,
    size: Size,
    extra_frames: Sequence[int] = (),
) -> tuple[dict[int, Objects], bool]:
    """Compute the pseudo-labels of a clip, in frame pixel coordinates.

    Args:
        motion: The clip's foreground blobs.
        detections: The teacher's detections by frame index, for some of the frames. They include
            low scores, and all have the same class names.
        groups: A group id per class. Easily confused classes, such as car and truck, share one.
        size: The frames' width and height in pixels.
        extra_frames: Indices of frames to label from the tracks even if the teacher skipped them.

    Returns:
        The labels by frame index, and whether any track was classified.
    """
    detections = {
        frame_index: replace(objects, outlines=make_valid_polygons(objects.outlines))
        for frame_index, objects in detections.items()
    }
    tracks, longer_side = _classify_tracks(motion, detections), max(size)
    # A stationary ghost marks an object that stood still long enough to enter the background.
    ghost_boxes = motion.boxes[motion.is_ghost & motion.is_stationary]
    ghost_boxes = ghost_boxes[_deduplicate_boxes(ghost_boxes)]

    # Drop static detections that are road markings or have an implausible size.
    size_prior = _SizePrior(motion, tracks, groups, longer_side)
    tracked_blobs = np.concatenate([np.zeros(0, int), *(track.blob_indices for track in tracks)])
    for frame_index, objects in detections.items():
        is_marking = _find_road_markings(motion, tracked_blobs, objects)
        is_marking &= objects.scores < _MAX_MARKING_SCORE
        is_marking &= compute_box_iou(objects.boxes, ghost_boxes).max(axis=1, initial=0) < 0.2
        is_moving = (
            motion.compute_foreground_fraction(frame_index, objects) > MIN_FOREGROUND_FRACTION
        )
        is_plausible = size_prior.is_plausible(objects) & ~is_marking
        detections[frame_index] = objects[is_moving | is_plausible]

    static, detected_scores = _find_static_objects(motion, detections, groups)
    min_static_score = _compute_min_static_score(motion, detections)
    is_static_label = static.scores >= _MIN_STATIC_LABEL_SCORE
    is_static_label &= detected_scores >= min_static_score
    frame_indices = {*detections, *extra_frames} if tracks else set(detections)
    labels, no_objects = {}, static[:0]
    for frame_index in sorted(frame_indices):
        objects = detections.get(frame_index, no_objects)
        moving = _get_tracked_objects(motion, tracks, frame_index, objects.names)
        is_unchanged = (
            motion.compute_foreground_fraction(frame_index, static) < MIN_FOREGROUND_FRACTION
        )
        min_traced_size = _MIN_TRACED_SIZE * longer_side if frame_index in detections else 0
        # Drop confident detections that are static and score below `min_static_score`.
        keep_mask = (objects.scores >= min_static_score) | (objects.scores < MIN_LABEL_SCORE)
        keep_mask |= (
            motion.compute_foreground_fraction(frame_index, objects) > MIN_FOREGROUND_FRACTION
        )
        static_labels = static[is_unchanged & is_static_label]
        frame_labels = _merge_labels(
            objects[keep_mask], moving, static_labels, groups, min_traced_size
        )
        ignore_boxes = [
            objects.boxes[objects.scores >= MIN_IGNORE_SCORE],
            static.boxes[static.scores >= MIN_IGNORE_SCORE],
            motion.boxes[motion.get_blob_indices(frame_index)],
            ghost_boxes,
        ]
        labels[frame_index] = add_ignore_regions(frame_labels, np.vstack(ignore_boxes))
    return labels, bool(tracks)


def add_ignore_regions(labels: Objects, boxes: np.ndarray) -> Objects:
    """Return `labels` plus the (N, 4) `boxes` as ignore regions.

    Boxes that overlap a label are dropped, or duplicate detections there would not be penalized.
    """
    covered_areas = compute_box_intersections(boxes, labels.boxes).max(axis=1, initial=0)
    matches_label = compute_box_iou(boxes, labels.boxes).max(axis=1, initial=0) > _MATCH_IOU
    boxes = boxes[
        (covered_areas < _MAX_COVERED_FRACTION * compute_box_areas(boxes)) & ~matches_label
    ]
    boxes = boxes[_deduplicate_boxes(boxes)] if labels.names else boxes[:0]
    ignored = Objects(boxes, np.zeros(len(boxes)), labels.names, ignore=np.ones(len(boxes)))
    return Objects.concatenate([labels, to_labels(ignored)])


def to_labels(
    objects: Objects, from_motion: np.ndarray | bool = False, traced: bool = False
) -> Objects:
    """Return `objects` without their scores, and with the FROM_MOTION and TRACED columns."""
    data = {FROM_MOTION: np.full(len(objects), from_motion), TRACED: np.full(len(objects), traced)}
    return Objects(
        objects.boxes,
        objects.classes,
        objects.names,
        None,
        objects.outlines,
        objects.ignore,
        data=data,
    )


def _deduplicate_boxes(boxes: np.ndarray) -> np.ndarray:
    """Return the indices of the boxes that survive NMS, with larger boxes taking priority."""
    return apply_box_nms(
        boxes, compute_box_areas(boxes), np.zeros(len(boxes), int), _MAX_COVERED_FRACTION
    )


def _get_tracked_objects(
    motion: Motion, tracks: Sequence[_Track], frame_index: int, names: Sequence[str]
) -> Objects:
    """Return one object for each of the `tracks` that has a polygon in frame `frame_index`."""
    polygons, classes = [], []
    for track in tracks:
        if (polygon := motion.interpolate_polygon(frame_index, track.blob_indices)) is not None:
            polygons.append(polygon)
            classes.append(track.class_id)
    shapes = np.array(polygons, object)
    return Objects(shapely.bounds(shapes).reshape(-1, 4), classes, names, None, shapes)


def _classify_tracks(motion: Motion, detections: Mapping[int, Objects]) -> list[_Track]:
    """Return the tracks that match confident detections, classified by a score-weighted vote."""
    blob_count = len(motion.frame_indices)
    scores, classes = np.zeros(blob_count), np.zeros(blob_count, int)
    is_merged = np.zeros(blob_count, bool)
    for frame_index, objects in detections.items():
        blobs, shapes = motion.get_blob_indices(frame_index), objects.get_rounded_shapes()
        if not len(blobs) or not len(objects):
            continue
        intersections = compute_polygon_intersections(motion.polygons[blobs], shapes)
        areas, blob_areas = shapely.area(shapes), shapely.area(motion.polygons[blobs, None])
        iou = intersections / (blob_areas + areas - intersections)
        match_scores = (iou > _MATCH_IOU) * objects.scores
        scores[blobs] = match_scores.max(axis=1)
        classes[blobs] = objects.classes[match_scores.argmax(axis=1)]
        # A blob that contains two confident detections is a merge of several objects.
        is_part = intersections > 0.6 * areas
        is_part &= (areas > 0.15 * blob_areas) & (areas < 0.7 * blob_areas)
        is_merged[blobs] = (is_part & (objects.scores >= MIN_LABEL_SCORE)).sum(axis=1) > 1
    is_complete = motion.find_complete_blobs(is_merged)
    return [
        _Track(blobs[is_complete[blobs]], int(np.bincount(classes[blobs], scores[blobs]).argmax()))
        for blobs in motion.tracks
        if scores[blobs].max() >= MIN_LABEL_SCORE and scores[blobs].sum() >= _MIN_TRACK_SCORE_SUM
    ]


class _SizePrior:
    """The expected object size per class group and image position, from the moving objects."""

    def __init__(
        self, motion: Motion, tracks: Sequence[_Track], groups: np.ndarray, longer_side: int
    ) -> None:
        self._groups, self._longer_side = groups, longer_side
        self._samples_by_group = {}
        for group in {groups[track.class_id] for track in tracks}:
            blobs = np.concatenate(
                [track.blob_indices for track in tracks if groups[track.class_id] == group]
            )
            if len(blobs) >= _NEIGHBOR_COUNT:
                sizes = np.sqrt(shapely.area(motion.polygons[blobs]))
                self._samples_by_group[group] = (
                    KDTree(compute_box_centers(motion.boxes[blobs])),
                    sizes,
                )

    def is_plausible(self, objects: Objects) -> np.ndarray:
        """Return an (N,) mask of the `objects` whose size fits their class and position.

        This rejects a crosswalk stripe detected as a car, or half a street detected as a bus.
        """
        sizes = np.sqrt(shapely.area(objects.get_rounded_shapes()))
        large_size = _LARGE_OBJECT_SIZE * self._longer_side
        min_ratio, max_ratio = _SIZE_RATIO_RANGE
        mask = np.ones(len(objects), bool)
        for group, (tree, blob_sizes) in self._samples_by_group.items():
            rows = np.flatnonzero(self._groups[objects.classes] == group)
            distances, nearest = tree.query(
                compute_box_centers(objects.boxes[rows]), _NEIGHBOR_COUNT
            )
            has_neighbors = distances[:, -1] < _MAX_NEIGHBOR_DISTANCE * self._longer_side
            ratio = sizes[rows] / np.median(blob_sizes[nearest], axis=1)
            mask[rows] = ~has_neighbors | ((ratio > min_ratio) & (ratio < max_ratio))
            mask[rows] &= sizes[rows] < max(1.5 * blob_sizes.max(), large_size)
        return mask & ((sizes < large_size) | (objects.scores >= MIN_LABEL_SCORE))


def _find_road_markings(motion: Motion, blob_indices: np.ndarray, objects: Objects) -> np.ndarray:
    """Return an (N,) mask of the `objects` that the centers of two or more tracks pass over."""
    boxes = motion.boxes[blob_indices]
    radii = _MARKING_RADIUS * np.sqrt(compute_box_areas(boxes))
    neighbors = KDTree(compute_box_centers(objects.boxes)).query_ball_point(
        compute_box_centers(boxes), radii
    )
    crossings = {
        (object_index, track_id)
        for object_indices, track_id in zip(neighbors, motion.track_ids[blob_indices], strict=True)
        for object_index in object_indices
    }
    return np.bincount([object_index for object_index, _ in crossings], minlength=len(objects)) > 1


def _compute_min_static_score(motion: Motion, detections: Mapping[int, Objects]) -> float:
    """Return the minimum score of a static label, relative to the scores of moving objects.

    A static false positive repeats in every frame, so the threshold rises with the teacher's
    typical confidence.
    """
    scores = np.concatenate(
        [
            objects.scores[
                motion.compute_foreground_fraction(index, objects) > MIN_FOREGROUND_FRACTION
            ]
            for index, objects in detections.items()
        ]
    )
    confident_scores = scores[scores >= MIN_LABEL_SCORE]
    if not len(confident_scores):
        return _MIN_STATIC_LABEL_SCORE
    return max(_MIN_STATIC_LABEL_SCORE, np.median(confident_scores) - _STATIC_SCORE_MARGIN)


def _find_static_objects(
    motion: Motion, detections: Mapping[int, Objects], groups: np.ndarray
) -> tuple[Objects, np.ndarray]:
    """Cluster the detections that are not foreground into N static objects.

    Returns:
        The objects, each with its mean score over all frames; and each object's (N,) mean score
        over the frames in which it was detected.
    """
    static_detections = [
        objects[motion.compute_foreground_fraction(frame_index, objects) < MIN_FOREGROUND_FRACTION]
        for frame_index, objects in detections.items()
    ]
    pooled = Objects.concatenate(static_detections)
    static = pooled[apply_box_nms(pooled.boxes, pooled.scores, groups[pooled.classes], 0.4)]
    score_sums, detection_counts = np.zeros((2, len(static)))
    for objects in static_detections:
        matches = compute_box_iou(static.boxes, objects.boxes) > 0.5
        matches &= groups[static.classes, None] == groups[objects.classes]
        score_sums += (matches * objects.scores).max(axis=1, initial=0)
        detection_counts += matches.any(axis=1)
    mean_scores = score_sums / len(static_detections)
    return replace(static, scores=mean_scores), score_sums / detection_counts.clip(1)


def _merge_labels(
    detections: Objects,
    moving: Objects,
    static: Objects,
    groups: np.ndarray,
    min_traced_size: float,
) -> Objects:
    """Merge one frame's teacher `detections`, `moving` blobs and `static` objects into labels.

    A blob larger than `min_traced_size` pixels supplies the polygon. For smaller objects, the
    teacher's polygon is more accurate.
    """
    shapes, is_confident = detections.get_rounded_shapes(), detections.scores >= MIN_LABEL_SCORE
    blob_areas, detection_areas = shapely.area(moving.outlines), shapely.area(shapes)
    # Matrices have one row per blob and one column per detection.
    is_same_group = groups[moving.classes, None] == groups[detections.classes]
    iou = compute_polygon_iou(moving.outlines, shapes) * is_same_group
    intersections = compute_polygon_intersections(moving.outlines, shapes)
    is_large = blob_areas > min_traced_size**2
    is_confirmed = ((iou > 0.5) & is_confident).any(axis=1)
    # A confident detection overrides a blob that it overlaps but does not match, unless it covers
    # only a small part of a large blob, such as a windshield detected as a whole vehicle.
    is_part = is_large[:, None] & (intersections > 0.8 * detection_areas)
    is_part &= intersections < 0.3 * blob_areas[:, None]
    overlaps = intersections > 0.3 * np.minimum(blob_areas[:, None], detection_areas)
    is_overridden = (overlaps & is_confident & ~is_part).any(axis=1) & ~is_confirmed
    # A blob that contains a smaller track's blob is a merge of two objects.
    contains = compute_polygon_intersections(moving.outlines, moving.outlines) > 0.5 * blob_areas
    is_merged = (contains & (blob_areas < blob_areas[:, None])).any(axis=1)
    use_blob = is_large & ~is_overridden & ~is_merged
    is_replaced = (((iou > 0.5) | is_part) & use_blob[:, None]).any(axis=0)
    # A small blob promotes its best low-score detection to a label.
    is_promoted = np.zeros(len(detections), bool)
    if len(detections):
        match_scores = (iou > _MATCH_IOU) * detections.scores
        match_scores = match_scores[~is_large & ~is_confirmed & ~is_overridden]
        is_promoted[match_scores.argmax(axis=1)[match_scores.any(axis=1)]] = True
    selected = detections[(is_confident | is_promoted) & ~is_replaced]
    blob_labels = to_labels(moving, ~is_confirmed, traced=True)[use_blob]
    teacher_labels = to_labels(selected, selected.scores < MIN_LABEL_SCORE)
    labeled_boxes = np.vstack([blob_labels.boxes, teacher_labels.boxes])
    is_missed = compute_box_iou(static.boxes, labeled_boxes).max(axis=1, initial=0) < 0.3
    return Objects.concatenate([blob_labels, teacher_labels, to_labels(static[is_missed])])
