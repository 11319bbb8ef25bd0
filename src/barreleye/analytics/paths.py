"""Simplified paths: the samples of a track's ground contact point that are stored and counted.

Simplification is causal and independent of the shapes, so live counts equal a later recount.
"""

import math
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from operator import truediv
from typing import NamedTuple

import numpy as np

from barreleye.camera.ground import GroundPlane
from barreleye.structures import Objects

# A path's columns. Times are seconds since its start, and a speed of 0 is unknown.
TIME, FRAME, X, Y, WIDTH, SPEED, FLAGS = range(7)
UNITS = np.array([0.01, 1, 0.25, 0.25, 0.25, 0.05, 1])  # of the stored integers
IS_JUMP, IS_INTERPOLATED = 1, 2  # flags. The step to a jump crosses nothing.

_MIN_PERIOD, _MAX_PERIOD = 0.399, 60.0  # seconds between samples: moving, and long stationary
# Distances, in object widths:
_MIN_STEP = 0.4  # a stationary object's detections jitter by less
_MAX_STEP = 1.5  # a longer step is curved in a fisheye image
_SEAM_JUMP = 3.0
_MAX_SUBDIVISIONS = 64
_NO_FOOTPRINT = (math.nan,) * 4


class Point(NamedTuple):
    """An observation of a track. Lengths are in reference pixels, `speed` in meters per second."""

    x: float
    y: float
    time: float
    frame: float
    width: float
    speed: float
    stationary_seconds: float
    track: int
    label: str
    footprint: Sequence[float] = _NO_FOOTPRINT  # length, width, height in meters, and heading


class TrackState(IntEnum):
    ACTIVE = 0
    LOST = 1
    INTERRUPTED = 2  # still in view when the video ended


@dataclass(eq=False)
class Track:
    """A track's path so far. `start_time` is the timestamp of `first`."""

    start_time: float
    first: Point
    latest: Point
    last_sample: Point | None = None
    samples: array = field(default_factory=lambda: array("q"))  # rows of the columns, in `UNITS`
    state: TrackState = TrackState.ACTIVE
    is_resumed: bool = False
    score_sum: float = 0.0
    detection_count: int = 0

    def add_point(self, point: Point, plane: GroundPlane, scale: np.ndarray) -> None:
        """Extend the path. `scale` converts the pixels of `plane` to reference pixels."""
        previous, self.latest = self.latest, point
        if (sample := self.last_sample) is None:
            self.add_sample(point)
            return
        if (step := math.dist(point[:2], previous[:2]) / point.width) > _MAX_STEP:
            self.add_sample(previous)
            count = min(int(step / _MAX_STEP), _MAX_SUBDIVISIONS)
            fractions = np.arange(1, count + 2)[:, None] / (count + 1)
            start, end = plane.from_pixels(np.array([previous[:2], point[:2]]) / scale)
            rows = previous[:5] + fractions * np.subtract(point[:5], previous[:5])
            rows[:-1, :2] = plane.to_pixels(start + fractions[:-1] * (end - start)) * scale
            for index, row in enumerate(rows.tolist()):
                between = point if index == count else Point._make((*row, *point[5:]))
                is_jump = math.dist(row[:2], previous[:2]) > _SEAM_JUMP * point.width
                flags = IS_JUMP if is_jump and plane.camera.lens.has_seam else 0
                self.add_sample(between, flags | (IS_INTERPOLATED if index < count else 0))
                previous = between
            return
        distance, elapsed = math.dist(point[:2], sample[:2]) / point.width, point.time - sample.time
        period = min(max(point.stationary_seconds / 4, _MIN_PERIOD), _MAX_PERIOD)
        if elapsed >= period or distance >= (_MAX_STEP if elapsed < _MIN_PERIOD else _MIN_STEP):
            if elapsed > 1 and distance >= _MIN_STEP:  # date the start of the motion
                self.add_sample(previous)
            self.add_sample(point)

    def add_sample(self, point: Point, flags: int = 0) -> None:
        if point is not self.last_sample and math.isfinite(point.x + point.y):
            speed = max(point.speed, UNITS[SPEED]) if math.isfinite(point.speed) else 0
            row = point.time - self.first.time, point.frame, *point[:2], point.width, speed, flags
            self.samples.extend(map(round, map(truediv, row, UNITS.tolist(), strict=True)))
            self.last_sample = point

    def to_array(self) -> np.ndarray:
        """Return the path as (N, 7) integers in `UNITS`."""
        return np.array(self.samples).reshape(-1, len(UNITS))


def iter_points(
    objects: Objects, frames: dict[float, int], scale: np.ndarray
) -> Iterator[tuple[Point, float]]:
    """Yield the `objects` detected at a time in `frames` (time -> index), with their scores."""
    if not len(objects):
        return
    data = objects.data
    columns = [*(data["foot"] * scale).T, data["time"], data["width"] * scale[0]]
    columns += [objects.scores, data["speed"], data["still"], objects.tracks]
    footprints = np.column_stack([data["size"], data["heading"]]).tolist()
    rows = zip(*(column.tolist() for column in columns), objects.labels, footprints, strict=True)
    for x, y, time, width, score, *rest in rows:
        if time in frames:
            yield Point(x, y, time, frames[time], width, *rest), score


def encode_path(path: np.ndarray) -> bytes:
    """Encode (N, 7) integers row by row, each as its difference from the previous row's.

    The differences are Protocol Buffers' signed varints: zigzag, then 7 bits per byte.
    """
    deltas = np.diff(path, axis=0, prepend=0).reshape(-1, 1)
    groups = ((deltas << 1) ^ (deltas >> 63)) >> np.arange(0, 63, 7)
    encoded = groups & 0x7F | np.where(groups > 0x7F, 0x80, 0)
    is_used = groups > 0
    is_used[:, 0] = True
    return encoded[is_used].astype(np.uint8).tobytes()


def decode_paths(blobs: Sequence[bytes]) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated (N, 7) integers of `blobs`, and each one's row count."""
    data = np.frombuffer(b"".join(blobs), np.uint8)
    is_last_byte = data < 0x80
    last_bytes = data[is_last_byte]
    # Most varints have one byte. The others are decoded again, from their last byte down.
    rows = _decode_zigzag(last_bytes.view(np.int8)).astype(np.int64)
    continuations = np.flatnonzero(~is_last_byte)
    ranks = np.flatnonzero(is_last_byte[continuations + 1])
    positions = continuations[ranks]
    indices, pending = positions - ranks, np.arange(len(ranks))
    values = last_bytes[indices].astype(np.int64)
    while len(pending):
        values[pending] = values[pending] << 7 | data[positions] & 0x7F
        has_more = ~is_last_byte[positions - 1]
        pending, positions = pending[has_more], positions[has_more] - 1
    rows[indices] = _decode_zigzag(values)
    rows, blob_ends = rows.reshape(-1, len(UNITS)), np.cumsum([0, *map(len, blobs)])
    row_ends = (blob_ends - np.searchsorted(continuations, blob_ends)) // len(UNITS)
    if len(blobs) > 1:  # make each path's first row a difference too
        rows[row_ends[1:-1]] -= np.add.reduceat(rows, row_ends[:-1])[:-1]
    return rows.cumsum(axis=0, out=rows), np.diff(row_ends)


def _decode_zigzag(values: np.ndarray) -> np.ndarray:
    return (values >> 1) ^ -(values & 1)


class TrackBatch:
    """Tracks as arrays, from their concatenated integer `paths` and `lengths`.

    Each of `rows` is a track's (start_time, number, label, state, is_resumed).
    """

    def __init__(self, rows: Sequence[tuple], paths: np.ndarray, lengths: np.ndarray) -> None:
        columns = list(zip(*rows, strict=True)) or [()] * 5
        self.start_times, self.labels = np.array(columns[0], float), np.array(columns[2], object)
        self.numbers, self.states = np.array(columns[1], int), np.array(columns[3], int)
        self.is_resumed = np.array(columns[4], bool)
        self.samples = paths * UNITS
        self.track_indices = np.repeat(np.arange(len(rows)), lengths)
        # The index of each step's start: a track's first sample has a step of no length.
        self.previous = np.arange(len(paths)) - (np.diff(self.track_indices, prepend=-1) == 0)
        self.samples[np.cumsum(lengths) - lengths, FLAGS] = IS_JUMP
        self._step_bounds = [
            bound(values, values[self.previous]) + sign * self.samples[:, WIDTH]
            for values in np.ascontiguousarray(self.samples[:, X : Y + 1].T)
            for bound, sign in ((np.minimum, -1), (np.maximum, 1))
        ]

    @classmethod
    def from_tracks(cls, tracks: Sequence[Track]) -> TrackBatch:
        rows = [
            (t.start_time, t.first.track, t.latest.label, t.state, t.is_resumed) for t in tracks
        ]
        paths = [track.to_array() for track in tracks]
        return cls(rows, np.concatenate(paths), np.array([len(path) for path in paths]))

    def select_near(self, points: np.ndarray) -> np.ndarray:
        """Return the indices of both ends of each step within a width of the box of `points`."""
        (x0, y0), (x1, y1) = points.min(axis=0), points.max(axis=0)
        left, right, top, bottom = self._step_bounds
        is_near = (right >= x0) & (left <= x1) & (bottom >= y0) & (top <= y1)
        is_near[self.previous[is_near]] = True
        return np.flatnonzero(is_near)
