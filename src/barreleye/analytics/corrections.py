"""A user's corrections of line crossings and zone entries, and how they change the events.

`apply_corrections` is a pure function. A correction names its event by shape, direction, track and
time, so that it finds the event again after the shape was moved, flipped or renamed.
"""

import copy
import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from barreleye.analytics.catalog import StoredCamera
from barreleye.analytics.counting import (
    DIRECTIONS,
    ENTER,
    EVENT,
    IN,
    OUT,
    UNASSIGNED,
    Shape,
    assign_movements,
    select_arms,
    sort_events,
)
from barreleye.analytics.paths import TIME, TrackBatch
from barreleye.storage.database import Database

Action = Literal["confirm", "reject", "relabel", "add"]

ADDED_TRACK = 0  # the track number of an added event
MAX_SHIFT = 60.0  # seconds by which moving a shape can shift a corrected event
DUPLICATE_SECONDS = 2.0  # a new automatic event this near an added one is the same event


class EventKey(NamedTuple):
    """Identifies an automatic event within one recount. `direction` indexes `DIRECTIONS`."""

    shape_id: int
    direction: int
    track: int
    time: float


class Correction(NamedTuple):
    """A row of `event_corrections`, in terms of the camera's current shapes."""

    id: int
    key: str
    action: Action
    time: float
    shape_id: int
    direction: int
    track: int
    label: str
    origin_id: int
    frame: int
    known_tracks: Sequence[int]


def get_line_vector(shape: Shape) -> np.ndarray:
    """Return the (2,) vector from the first point of `shape` to its last."""
    assert shape.points is not None
    return shape.points[-1] - shape.points[0]


def read_corrections(
    database: Database, camera: StoredCamera, start: float, end: float
) -> list[Correction]:
    """Return the corrections of events in this range, in the order in which they were made.

    A line that was reversed since a correction swaps that correction's `in` and `out`.
    """
    rows = database.query(
        "SELECT id, key, action, time, shape_id, direction, track, label, origin_id, frame, "
        "known_tracks, line_x, line_y FROM event_corrections "
        "WHERE camera_id = ? AND time >= ? AND time < ? ORDER BY id",
        *(camera.id, start, end),
    )
    shapes = {shape.id: shape for shape in camera.shapes if shape.points is not None}
    corrections = []
    for *values, known_tracks, line_x, line_y in rows:
        row = Correction._make((*values, json.loads(known_tracks)))
        shape_id, origin_id = (camera.replaced_ids.get(i, i) for i in (row.shape_id, row.origin_id))
        direction, shape = DIRECTIONS.index(values[5]), shapes.get(shape_id)
        if shape and shape.kind == "line" and get_line_vector(shape) @ (line_x, line_y) < 0:
            direction = IN + OUT - direction
        origin_id = origin_id if origin_id in shapes else 0
        corrections.append(
            row._replace(shape_id=shape_id, direction=direction, origin_id=origin_id)
        )
    return corrections


def count_corrections(
    database: Database, camera: StoredCamera, start: float, end: float
) -> Counter[str]:
    """Return the number of corrections in this range, by action."""
    return Counter(row.action for row in read_corrections(database, camera, start, end))


def compute_end_times(tracks: TrackBatch) -> np.ndarray:
    """Return the timestamp of each track's last sample."""
    lasts = np.flatnonzero(np.diff(tracks.track_indices, append=-1))
    return tracks.start_times + tracks.samples[lasts, TIME]


def list_event_keys(events: np.ndarray) -> list[EventKey]:
    return list(map(EventKey._make, events[list(EventKey._fields)].tolist()))


def apply_corrections(
    tracks: TrackBatch,
    events: np.ndarray,
    visits: np.ndarray,
    shapes: Sequence[Shape],
    corrections: Sequence[Correction],
) -> tuple[TrackBatch, np.ndarray, np.ndarray, list[EventKey | None]]:
    """Correct `tracks` and the `events` and `visits` that `count_tracks` gave for them.

    Of two corrections of one event, the later applies. A new class applies to the whole track.

    Returns:
        The corrected tracks, events and visits, and the automatic event of each correction. That
        is None if the event no longer exists, or if it was added and still is not detected.
    """
    keys, end_times = list_event_keys(events), compute_end_times(tracks)
    indices_by_series = defaultdict(list)
    for index, key in enumerate(keys):
        indices_by_series[key[:2]].append(index)
    events, tracks = events.copy(), copy.copy(tracks)
    tracks.labels = tracks.labels.copy()
    shapes_by_id = {shape.id: shape for shape in shapes if shape.points is not None}
    is_rejected, is_added = np.zeros(len(events), bool), np.zeros(len(events), bool)
    added, targets = [], list[EventKey | None]()
    for row in corrections:
        indices = np.array(indices_by_series[row.shape_id, row.direction], int)
        numbers, shifts = events["track"][indices], abs(events["time"][indices] - row.time)
        if row.action == "add":
            in_view = tracks.numbers[(tracks.start_times <= row.time) & (row.time <= end_times)]
            is_match = np.isin(numbers, np.setdiff1d(in_view, row.known_tracks))
            is_match &= (shifts <= DUPLICATE_SECONDS) & ~is_added[indices]
        else:
            is_match = (numbers == row.track) & (shifts <= MAX_SHIFT)
        if is_match.any():
            index = indices[is_match][shifts[is_match].argmin()]
            is_rejected[index] = row.action == "reject"
            is_added[index] |= row.action == "add"
        elif row.action == "add" and row.shape_id in shapes_by_id:
            added.append(_build_added_event(row, shapes_by_id[row.shape_id]))
        targets.append(keys[index] if is_match.any() else None)
        if row.action == "relabel":
            for track_index in find_tracks(tracks, end_times, row.track, row.time):
                tracks.labels[track_index] = row.label
                events["label"][_select_events(events, tracks, end_times, track_index)] = row.label
    events, visits = _remove_events(tracks, end_times, events, visits, is_rejected, shapes)
    return tracks, sort_events([events, np.array(added, EVENT)]), visits, targets


def _build_added_event(row: Correction, shape: Shape) -> tuple:
    assert shape.points is not None
    position = row.time, row.frame, *shape.points.mean(axis=0)
    return *position, shape.id, row.direction, row.origin_id, np.nan, ADDED_TRACK, row.label, True


def find_tracks(tracks: TrackBatch, end_times: np.ndarray, number: int, time: float) -> list[int]:
    """Return the index of the track with `number` at `time`; a number can return to a camera."""
    is_present = (tracks.start_times - 0.01 <= time) & (time <= end_times + 0.01)
    return np.flatnonzero((tracks.numbers == number) & is_present).tolist()


def _select_events(
    events: np.ndarray, tracks: TrackBatch, end_times: np.ndarray, track_index: int
) -> np.ndarray:
    """Return a mask of the `events` of the track at `track_index`."""
    start, end = tracks.start_times[track_index] - 0.01, end_times[track_index] + 0.01
    is_present = (start <= events["time"]) & (events["time"] <= end)
    return (events["track"] == tracks.numbers[track_index]) & is_present


def _remove_events(
    tracks: TrackBatch,
    end_times: np.ndarray,
    events: np.ndarray,
    visits: np.ndarray,
    is_rejected: np.ndarray,
    shapes: Sequence[Shape],
) -> tuple[np.ndarray, np.ndarray]:
    """Remove the rejected events. An entry takes its visit and exit, and changes the movement."""
    keep_mask, keep_visit_mask = ~is_rejected, np.ones(len(visits), bool)
    arms, track_indices = select_arms(shapes), set()
    for entry in events[is_rejected & (events["direction"] == ENTER)]:
        is_zone = (events["shape_id"] == entry["shape_id"]) & (events["track"] == entry["track"])
        keep_mask &= ~(is_zone & (abs(events["time"] - events["value"] - entry["time"]) < 0.005))
        is_visit = (visits["shape_id"] == entry["shape_id"]) & (visits["start"] == entry["time"])
        keep_visit_mask[np.flatnonzero(is_visit & keep_visit_mask)[:1]] = False
        track_indices.update(find_tracks(tracks, end_times, entry["track"], entry["time"]))
    parts, is_arm = [], np.isin(events["shape_id"], [arm.id for arm in arms])
    for track_index in track_indices:
        is_selected = _select_events(events, tracks, end_times, track_index) & is_arm
        entries = events[is_selected & keep_mask & (events["direction"] == ENTER)]
        keep_mask &= ~(is_selected & np.isin(events["direction"], (ENTER, UNASSIGNED)))
        if len(entries):
            samples = np.flatnonzero(tracks.track_indices == track_index)
            times = tracks.samples[samples, TIME] + tracks.start_times[track_index]
            indices = samples[np.searchsorted(times[:-1], entries["time"] - 1e-3)]
            entries["origin_id"] = 0
            parts.append(assign_movements(tracks, entries, indices, arms))
    return np.concatenate([events[keep_mask], *parts]), visits[keep_visit_mask]
