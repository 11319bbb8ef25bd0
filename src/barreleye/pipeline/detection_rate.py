"""The adaptive detection rate: five frames a second, and more while an object is fast."""

import math
from typing import NamedTuple

import numpy as np

from barreleye.geometry.boxes import compute_box_centers, compute_box_sizes
from barreleye.media.frame_selection import BASE_RATE, CandidateFrame, get_slot, is_frame_due
from barreleye.structures import Objects

# Displacements are per slot, in multiples of the longer side of an object's box.
_MAX_TRACKABLE_DISPLACEMENT = 1.0  # the tracker follows an object up to this
_TARGET_DISPLACEMENT = 0.5  # between processed frames, once the rate is raised
_MAX_DISPLACEMENT = 10.0  # a car would need 800 km/h, so these are two different objects
_MIN_SCORE = 0.5  # weaker detections come and go at random
# Two unrelated objects can flicker in one slot. So unless the product of the two scores reaches
# this, a displacement must continue the previous slot's, within the angle of the cosine.
_MIN_PAIR_SCORE, _MIN_TURN_COSINE = 0.5, 0.7
_HOLD_SLOTS = 8  # for which a fast object raises the rate, since others tend to follow
# The rate depends on no earlier slots than these, so a worker can reproduce it within a video.
MEMORY_SECONDS = (_HOLD_SLOTS + 4) / BASE_RATE


class _Jump(NamedTuple):
    """An object that vanishes at row `before_row`, and one that appears at `after_row`.

    `direction` is a unit vector, and `score` the product of their scores.
    """

    before_row: int
    after_row: int
    displacement: float
    direction: np.ndarray
    score: float


class DetectionRate:
    """Chooses the frames of one video or stream to process. Times are in seconds.

    The rate in a slot depends only on the first frames of earlier slots, and so not on the order in
    which inference and decoding finish. Frames may be selected on another thread.
    """

    def __init__(self) -> None:
        self._previous: tuple[float, Objects] | None = None
        self._directions: dict[int, np.ndarray] = {}  # of the jumps into `_previous`, by row
        self._multipliers: dict[int, int] = {}  # by the slot that measured each; only those above 1

    def add_detections(self, time: float, objects: Objects) -> None:
        """Measure the speed of the `objects` of a processed frame."""
        previous, slot = self._previous, get_slot(time)
        if previous and get_slot(previous[0]) == slot:
            return
        self._previous = time, objects
        multipliers = {s: m for s, m in self._multipliers.items() if 0 < slot - s <= _HOLD_SLOTS}
        jumps = []
        if previous and slot - get_slot(previous[0]) == 1:
            jumps = _find_jumps(previous[1], objects)
        if displacements := [jump.displacement for jump in jumps if self._is_confirmed(jump)]:
            multipliers[slot] = math.ceil(max(displacements) / _TARGET_DISPLACEMENT)
        self._directions = {jump.after_row: jump.direction for jump in jumps}
        self._multipliers = multipliers

    def is_due(self, time: float, previous_time: float) -> bool:
        """Return whether to process the frame at `time`, which follows one at `previous_time`."""
        slot = get_slot(time)
        recent = (m for s, m in self._multipliers.items() if 0 < slot - s <= _HOLD_SLOTS)
        return is_frame_due(time, previous_time, max(recent, default=1))

    def select_image(self, frame: CandidateFrame) -> np.ndarray | None:
        """Return the image of `frame` if it is to be processed."""
        if frame.image is None and self.is_due(frame.time, frame.previous_time):
            return frame.read_image()
        return frame.image

    def _is_confirmed(self, jump: _Jump) -> bool:
        previous_direction = self._directions.get(jump.before_row, np.zeros(2))
        is_continued = previous_direction @ jump.direction >= _MIN_TURN_COSINE
        return bool(jump.score >= _MIN_PAIR_SCORE or is_continued)


def _find_jumps(before: Objects, after: Objects) -> list[_Jump]:
    """Return the displacements that the tracker could not follow.

    Such an object vanishes from one position, while one of its size appears at another.
    """
    sizes = [compute_box_sizes(o.boxes).max(axis=1).clip(1) for o in (before, after)]
    offsets = compute_box_centers(after.boxes)[:, None] - compute_box_centers(before.boxes)
    distances = np.linalg.norm(offsets, axis=2) / np.maximum(sizes[1][:, None], sizes[0])
    size_differences = np.abs(np.log(sizes[1][:, None] / sizes[0]))
    is_followed = (distances < _MAX_TRACKABLE_DISPLACEMENT) & (size_differences < 1)
    has_appeared = (after.scores >= _MIN_SCORE) & ~is_followed.any(axis=1)
    has_vanished = (before.scores >= _MIN_SCORE) & ~is_followed.any(axis=0)
    is_pair = has_appeared[:, None] & has_vanished & (size_differences < 0.5)
    is_pair &= distances < _MAX_DISPLACEMENT
    jumps = []
    for row in np.flatnonzero(is_pair.any(axis=1)).tolist():
        nearest = int(np.where(is_pair[row], distances[row], np.inf).argmin())
        direction = offsets[row, nearest] / np.linalg.norm(offsets[row, nearest])
        score = before.scores[nearest] * after.scores[row]
        jumps.append(_Jump(nearest, row, distances[row, nearest], direction, score))
    return jumps
