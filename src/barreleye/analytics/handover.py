"""Track ids that several cameras share, so that an object keeps its id between their views."""

from collections.abc import Container, Hashable
from threading import Lock
from typing import NamedTuple

import numpy as np

# Two cameras see different sides of an object, so its two positions lie up to its length apart.
_LENGTHS = {"vehicle": 3.5, "bike": 1.5}
_OTHER_LENGTH = 0.7
_ERROR_PER_METER = 0.15  # of the distance from the camera
_MAX_GAP_SECONDS = 3.0  # seconds between leaving one camera's view and entering another's
_MOTION_ERROR = 0.3  # as a fraction of the distance covered while undetected
_VELOCITY_SECONDS = 0.5  # converts a velocity difference to a position error


def compute_position_tolerance(group: str, distances: np.ndarray) -> np.ndarray:
    """Return the meters by which two cameras may disagree on objects at these `distances`."""
    return _LENGTHS.get(group, _OTHER_LENGTH) + _ERROR_PER_METER * distances


class GroundTracks(NamedTuple):
    """One camera's tracks at their last detections."""

    ids: np.ndarray
    groups: np.ndarray  # the names of their class groups
    timestamps: np.ndarray  # seconds on the clock that the cameras share
    positions: np.ndarray  # (N, 2) meters
    velocities: np.ndarray  # (N, 2) meters per second


class Handover:
    """The source of track ids for all cameras' trackers. Thread-safe.

    Ids count up from `first_id`. Only cameras with a position in the rig share them.
    """

    def __init__(self, first_id: int = 1) -> None:
        self.last_id, self._lock = first_id - 1, Lock()
        self._cameras: dict[Hashable, tuple[np.ndarray, GroundTracks]] = {}

    def allocate_id(self) -> int:
        with self._lock:
            self.last_id += 1
            return self.last_id

    def publish_tracks(self, camera: Hashable, position: np.ndarray, tracks: GroundTracks) -> None:
        """Replace the tracks of `camera`, which is at the (x, y) `position`."""
        with self._lock:
            self._cameras[camera] = position, tracks

    def find_track(
        self, position: np.ndarray, new: GroundTracks, used_ids: Container[int]
    ) -> int | None:
        """Return another camera's id for the single track in `new`, unless it is in `used_ids`."""
        with self._lock:
            others = [
                (origin, tracks)
                for origin, tracks in self._cameras.values()
                if (origin != position).any()
            ]
        candidates: list[tuple[float, int]] = []
        for other_position, tracks in others:
            seconds = new.timestamps - tracks.timestamps
            displacements = (tracks.velocities + new.velocities) / 2 * seconds[:, None]
            errors = _compute_norms(tracks.positions + displacements - new.positions)
            errors += _VELOCITY_SECONDS * _compute_norms(tracks.velocities - new.velocities) / 2
            ranges = np.maximum(
                _compute_norms(tracks.positions - other_position),
                _compute_norms(new.positions - position),
            )
            errors /= compute_position_tolerance(
                new.groups[0], ranges
            ) + _MOTION_ERROR * _compute_norms(displacements)
            is_match = (
                (errors < 1) & (tracks.groups == new.groups) & (np.abs(seconds) < _MAX_GAP_SECONDS)
            )
            candidates += zip(errors[is_match].tolist(), tracks.ids[is_match].tolist(), strict=True)
        return next((track for _, track in sorted(candidates) if track not in used_ids), None)


def _compute_norms(vectors: np.ndarray) -> np.ndarray:
    return np.hypot(vectors[:, 0], vectors[:, 1])
