"""Pseudo-label the collected frames with a teacher and motion, within a time budget."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice, zip_longest
from typing import NamedTuple

import numpy as np

from barreleye.adaptation.blob_tracks import MAX_FRAME_GAP, MIN_FRAMES, Motion, find_motion
from barreleye.adaptation.ensemble import combine_detections
from barreleye.adaptation.foreground import WORKING_SIDE
from barreleye.adaptation.keyframes import (
    MAX_KEYFRAMES,
    Clip,
    Keyframe,
    KeyframeBuffer,
    delete_keyframes,
    iter_farthest_first,
)
from barreleye.adaptation.motion_labels import (
    MIN_IGNORE_SCORE,
    MIN_LABEL_SCORE,
    add_ignore_regions,
    label_clip,
    to_labels,
)
from barreleye.geometry.boxes import compute_box_iou
from barreleye.geometry.letterbox import compute_fitted_size, resize_image
from barreleye.geometry.polygons import make_valid_polygons
from barreleye.media.images import read_image
from barreleye.pipeline.camera_pipeline import CameraPipeline
from barreleye.pipeline.detector import Detector
from barreleye.progress import create_progress_bar
from barreleye.structures import ClassMatcher, Objects, Sample

_MIN_SCORE_WITH_MOTION = 0.05  # Motion or other frames can confirm a detection with this score.
_MATCH_IOU = 0.3  # Boxes in consecutive frames with a higher IoU are the same object.
# Two frames show the same scene if this fraction of the confident detections match.
_MIN_MATCHED_FRACTION = 0.6
_CALIBRATION_FRAME_COUNT = 4
# The teacher runs on a clip for this multiple of its motion analysis time, to amortize that cost.
_MIN_TEACHER_TIME_RATIO = 4
_SLOW_TIME_FRACTION = 0.5

# Where a camera's labels come from, best first. These strings are stored in adapt.json.
LABEL_SOURCES = (
    "the detector and motion",
    "the detector alone, since nothing that it knows moves",
    "the detector alone, since the camera moves or shakes",
    "the detector alone, since the frames are too few or too far apart to show motion",
)
_WITH_MOTION, _NO_MOVING_OBJECTS, _MOVING_CAMERA, _SPARSE_FRAMES = LABEL_SOURCES


class PseudoLabels(NamedTuple):
    """The labeled frames sorted by path, and one of `LABEL_SOURCES` per camera directory name."""

    samples: list[Sample]
    label_sources: dict[str, str]


@dataclass(eq=False)
class _ClipJob:
    """The labeling state of one clip, of which at most `quota` frames are labeled.

    `detections` maps a frame's index in the clip to the detections of the buffer's pipeline in that
    frame, `next_detections` to those in the following frame, and `slow_detections` to those of
    `slow_pipeline`.
    """

    buffer: KeyframeBuffer
    clip: Clip
    quota: int
    slow_pipeline: CameraPipeline | None = None
    motion: Motion | None = None
    label_source: str = _SPARSE_FRAMES
    detections: dict[int, Objects] = field(default_factory=dict)
    next_detections: dict[int, Objects] = field(default_factory=dict)
    slow_detections: dict[int, Objects] = field(default_factory=dict)
    slow_seconds: float = 0.0

    @property
    def times(self) -> np.ndarray:
        return np.array([keyframe.time or 0.0 for keyframe in self.clip])

    def find_motion(self) -> None:
        if len(self.clip) < MIN_FRAMES or np.median(np.diff(self.times)) > MAX_FRAME_GAP:
            return
        size = self.clip[0].size
        max_side = min(WORKING_SIDE, max(size))
        working_size = compute_fitted_size(size, (max_side, max_side))
        images = [resize_image(read_image(keyframe.path), working_size) for keyframe in self.clip]
        self.motion = find_motion(images, self.times, size)
        self.label_source = _NO_MOVING_OBJECTS if self.motion else _MOVING_CAMERA

    def select_frames(self) -> list[int]:
        """Return the indices of the frames to label, in farthest-first order over time.

        Frames that are not aligned with the background are excluded.
        """
        if self.motion:
            indices = np.flatnonzero(self.motion.is_aligned)
        else:
            indices = np.arange(len(self.clip))
        order = iter_farthest_first(np.abs(indices[:, None] - indices))
        return indices[list(islice(order, self.quota))].tolist()

    def detect_objects(self, index: int, elapsed_seconds: float) -> None:
        """Detect objects in frame `index` and, if there is no motion data, in the next frame.

        With motion data, the slow pipeline is limited to a fraction of the `elapsed_seconds`.
        """
        pipeline = self.buffer.pipeline
        conf = _MIN_SCORE_WITH_MOTION if self.motion else MIN_IGNORE_SCORE
        self.detections[index] = pipeline(self.clip[index].path, conf)
        has_time = self.slow_seconds <= _SLOW_TIME_FRACTION * elapsed_seconds
        if self.slow_pipeline and (has_time or not self.motion):
            start_time = time.monotonic()
            self.slow_detections[index] = self.slow_pipeline(self.clip[index].path, conf)
            self.slow_seconds += time.monotonic() - start_time
        gaps = np.diff(self.times[index : index + 2])
        if not self.motion and len(gaps) and gaps[0] < MAX_FRAME_GAP:
            self.next_detections[index] = pipeline(self.clip[index + 1].path, MIN_IGNORE_SCORE)


def generate_pseudo_labels(
    buffers: Sequence[KeyframeBuffer],
    matcher: ClassMatcher,
    time_budget: float,
    slow_teacher: Detector | None = None,
) -> PseudoLabels:
    """Label the clips in `buffers`, round-robin over the cameras, for `time_budget` seconds.

    Each camera gets at least one labeled frame. The files of the remaining frames are deleted,
    unless no object was found at all. `matcher` groups the classes that are easily confused.
    The detections of `slow_teacher`, in as many frames as time allows, are averaged with those of
    the buffers' pipelines.
    """
    deadline = time.monotonic() + time_budget
    camera_jobs = []
    for buffer in buffers:
        clips = buffer.rank_clips()
        quota = math.ceil(MAX_KEYFRAMES / len(buffers) / len(clips))
        for clip in clips[:_CALIBRATION_FRAME_COUNT]:
            buffer.pipeline.calibrate(read_image(clip[len(clip) // 2].path))
        slow = buffer.create_pipeline(slow_teacher) if slow_teacher else None
        camera_jobs.append([_ClipJob(buffer, clip, min(quota, len(clip)), slow) for clip in clips])
    jobs = [job for job in chain(*zip_longest(*camera_jobs)) if job]
    _run_teacher(jobs, len(buffers), deadline)

    detections = [
        objects
        for job in jobs
        for objects in (*job.detections.values(), *job.slow_detections.values())
    ]
    names = tuple(dict.fromkeys(name for objects in detections for name in objects.names))
    # Still images have no timestamps, but consecutive ones may be frames of a video.
    image_jobs = {(job.buffer, job.clip[0].number): job for job in jobs if job.clip[0].time is None}
    labels: dict[Keyframe, Objects] = {}
    for job in jobs:
        if next_job := image_jobs.get((job.buffer, job.clip[0].number + 1)):
            job.next_detections = next_job.detections
        for index, objects in _compute_job_labels(job, names, matcher).items():
            labels[job.clip[index]] = objects
    if any(not objects.ignore.all() for objects in labels.values()):
        delete_keyframes([frame for job in jobs for frame in job.clip if frame not in labels])
    samples = [
        Sample(keyframe.path, keyframe.size, labels[keyframe], number)
        for number, keyframe in enumerate(sorted(labels), 1)
    ]
    label_sources = {
        buffer.directory.name: min((job.label_source for job in queue), key=LABEL_SOURCES.index)
        for buffer, queue in zip(buffers, camera_jobs, strict=True)
    }
    return PseudoLabels(samples, label_sources)


def _run_teacher(jobs: Sequence[_ClipJob], camera_count: int, deadline: float) -> None:
    """Run motion analysis and the teacher on `jobs` until the `time.monotonic` value `deadline`.

    Each job gets a part of the remaining time in proportion to its quota. If time is short, a few
    clips get enough detections and the rest are skipped.
    """
    remaining_quota = sum(job.quota for job in jobs)
    with create_progress_bar("Labeling", remaining_quota) as bar:
        for job_index, job in enumerate(jobs):
            start_time = time.monotonic()
            if job_index >= camera_count and start_time > deadline:
                break
            job.find_motion()
            motion_seconds = time.monotonic() - start_time
            remaining_seconds = deadline - start_time
            seconds_per_camera = remaining_seconds / max(camera_count - job_index, 1)
            job_seconds = remaining_seconds * job.quota / remaining_quota
            for frame_index in job.select_frames():
                job.detect_objects(frame_index, time.monotonic() - start_time)
                bar.update()
                min_seconds = max(
                    _MIN_TEACHER_TIME_RATIO * motion_seconds, job.slow_seconds / _SLOW_TIME_FRACTION
                )
                timeout = max(job_seconds, min(min_seconds, seconds_per_camera))
                if time.monotonic() > start_time + timeout:
                    break
            remaining_quota -= job.quota


def _compute_job_labels(
    job: _ClipJob, names: tuple[str, ...], matcher: ClassMatcher
) -> dict[int, Objects]:
    """Return the labels of `job`'s frames by index, and update `job.label_source`."""
    detections, slow_detections = (
        {index: objects.remap_classes(names) for index, objects in by_index.items()}
        for by_index in (job.detections, job.slow_detections)
    )
    groups, size = matcher.get_group_ids(names), job.clip[0].size
    if slow_detections:
        detections = combine_detections(job.motion, detections, slow_detections, groups)
    if job.motion and names:
        labels, has_tracks = label_clip(job.motion, detections, groups, size, job.select_frames())
        if has_tracks:
            job.label_source = _WITH_MOTION
        return labels
    for index in detections.keys() & job.next_detections.keys():
        next_detections = job.next_detections[index]
        detections[index] = rescore_with_next_frame(detections[index], next_detections, matcher)
    return {index: _split_by_confidence(objects) for index, objects in detections.items()}


def rescore_with_next_frame(current: Objects, following: Objects, matcher: ClassMatcher) -> Objects:
    """Average each score in `current` with its match in the `following` frame, weighted 2:1.

    A confident detection that is only in `following` may be a miss in this frame, so it is added
    with the score of an ignore region. If the frames show different scenes, return `current`.
    """
    combined = Objects.concatenate([current, following])
    groups = combined.classes
    if combined.names:
        groups = matcher.get_group_ids(combined.names)[combined.classes]
    matches = compute_box_iou(current.boxes, following.boxes) > _MATCH_IOU
    matches &= groups[: len(current), None] == groups[len(current) :]
    next_scores = (matches * following.scores).max(axis=1, initial=0)
    is_confident = current.scores >= MIN_LABEL_SCORE
    if is_confident.any() and (next_scores[is_confident] > 0).mean() < _MIN_MATCHED_FRACTION:
        return current
    averaged_scores = (2 * current.scores + next_scores) / 3
    scores = np.r_[averaged_scores, np.full(len(following), MIN_IGNORE_SCORE)]
    is_missed = ~matches.any(axis=0) & (following.scores >= MIN_LABEL_SCORE)
    keep_mask = np.r_[np.ones(len(current), bool), is_missed]
    return replace(combined, scores=scores)[keep_mask]


def _split_by_confidence(detections: Objects) -> Objects:
    """Convert the confident `detections` to labels, and the others to ignore regions."""
    is_confident = detections.scores >= MIN_LABEL_SCORE
    labels = replace(detections, outlines=make_valid_polygons(detections.outlines))[is_confident]
    return add_ignore_regions(to_labels(labels), detections.boxes[~is_confident])
