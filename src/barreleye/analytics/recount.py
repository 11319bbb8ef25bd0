"""Recounting: a period's events and counts, derived from the stored tracks and bay states."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from barreleye.analytics.catalog import StoredCamera
from barreleye.analytics.corrections import (
    MAX_SHIFT,
    Correction,
    EventKey,
    apply_corrections,
    compute_end_times,
    read_corrections,
)
from barreleye.analytics.counting import (
    DIRECTIONS,
    EVENT,
    FREED,
    TAKEN,
    VISIT,
    count_tracks,
    sort_events,
)
from barreleye.analytics.coverage import Segment
from barreleye.analytics.paths import TrackBatch, decode_paths
from barreleye.camera.camera import Camera
from barreleye.datasets.detections import SavedCamera
from barreleye.storage.database import Database

ALL_BAYS = 0  # the shape id of the bays' peak
# A slice is loaded at once. It has whole hours: as many as have `_SLICE_TRACKS`, up to a day.
_HOUR, _MAX_SLICE_HOURS, _SLICE_TRACKS = 3600, 24, 3000
# A track of at most 300 seconds is found by its start, and a longer one by the index `long_tracks`.
_TRACKS_QUERY = """
SELECT path, speed, score, start_time, number, label, state, is_resumed FROM tracks
WHERE camera_id = ?1 AND start_time >= ?2 - 301 AND start_time < ?3 AND +end_time >= ?2
    AND NOT end_time - start_time > 300
UNION ALL
SELECT path, speed, score, start_time, number, label, state, is_resumed
FROM tracks INDEXED BY long_tracks
WHERE camera_id = ?1 AND end_time >= ?2 AND start_time < ?3 AND end_time - start_time > 300
"""
# The states of the bay ?1 from the time ?2 to ?3, starting with the one that holds at ?2.
BAY_STATES_QUERY = """
SELECT time, state, is_event, frame, x, y, dwell, track_number, label FROM bay_states
WHERE shape_id = ?1 AND time < ?3
    AND time >= coalesce((SELECT max(time) FROM bay_states WHERE shape_id = ?1 AND time < ?2), ?2)
ORDER BY time, rowid
"""


class Count(NamedTuple):
    """A row of the table `counts`. `raw_value` is `value` without the user's corrections."""

    start_time: float
    end_time: float
    shape_id: int
    direction: str
    origin_id: int
    label: str
    value: int
    raw_value: int


class Period(NamedTuple):
    """The corrected `EVENT`s of a period, and the tracks and `VISIT`s that overlap it.

    `corrections` pairs each correction that can apply with its automatic event, if it has one.
    """

    start_time: float
    end_time: float
    tracks: TrackBatch
    speeds: np.ndarray  # each track's median; NaN if unknown
    events: np.ndarray
    zone_visits: np.ndarray
    bay_visits: np.ndarray
    bay_known: np.ndarray  # `VISIT`s for the times in which a bay was taken or free
    scores: np.ndarray  # each track's mean
    raw_events: np.ndarray
    raw_zone_visits: np.ndarray
    corrections: Sequence[tuple[Correction, EventKey | None]]


def iter_periods(
    database: Database,
    camera: StoredCamera,
    start: float,
    end: float,
    last_correction_id: float = math.inf,
) -> Iterator[Period]:
    """Count the camera's tracks from `start` to `end`, in slices. Archived time is left out.

    The corrections up to `last_correction_id` apply.
    """
    if camera.archive_end is not None:
        start = max(start, camera.archive_end)
    while start < end:
        slice_end = min(_find_slice_end(database, camera, start), end)
        yield _count_period(database, camera, start, slice_end, last_correction_id)
        start = slice_end


def _find_slice_end(database: Database, camera: StoredCamera, start: float) -> float:
    last_time = database.query_value(
        "SELECT start_time FROM tracks WHERE camera_id = ? AND start_time >= ? "
        "ORDER BY start_time LIMIT 1 OFFSET ?",
        *(camera.id, start, _SLICE_TRACKS),
    )
    hour_count = _MAX_SLICE_HOURS if last_time is None else last_time // _HOUR - start // _HOUR
    return (start // _HOUR + min(max(hour_count, 1), _MAX_SLICE_HOURS)) * _HOUR


def _count_period(
    database: Database, camera: StoredCamera, start: float, end: float, last_correction_id: float
) -> Period:
    rows = database.query(_TRACKS_QUERY, camera.id, start, end)
    tracks = TrackBatch([row[3:] for row in rows], *decode_paths([row[0] for row in rows]))
    speeds, scores = (np.array([row[column] for row in rows], float) for column in (1, 2))
    bay_events, bay_visits, bay_known = _read_bay_states(database, camera, start, end)

    def select_events(events: np.ndarray) -> np.ndarray:
        events = sort_events([events, bay_events]) if len(bay_events) else events
        return events[(events["time"] >= start) & (events["time"] < end) & events["is_counted"]]

    events, raw_visits = count_tracks(tracks, camera.shapes)
    first, last = tracks.start_times.min(initial=start), compute_end_times(tracks).max(initial=end)
    corrections = read_corrections(database, camera, first - MAX_SHIFT, last + MAX_SHIFT)
    raw_events, visits, targets = select_events(events), raw_visits, list[EventKey | None]()
    if corrections := [row for row in corrections if row.id <= last_correction_id]:
        tracks, events, visits, targets = apply_corrections(
            tracks, events, visits, camera.shapes, corrections
        )
    return Period(
        *(start, end, tracks, speeds),
        select_events(events) if corrections else raw_events,
        *(visits, bay_visits, bay_known, scores, raw_events, raw_visits),
        list(zip(corrections, targets, strict=True)),
    )


def _read_bay_states(
    database: Database, camera: StoredCamera, start: float, end: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    events, spans = [], defaultdict(list)
    for bay in (s for s in (*camera.shapes, *camera.deleted_shapes) if s.kind == "bay"):
        rows = database.query(BAY_STATES_QUERY, bay.id, start, end)
        for index, (time, state, is_event, frame, x, y, dwell, track, label) in enumerate(rows, 1):
            if is_event:
                direction = TAKEN if state == "taken" else FREED
                events.append((time, frame, x, y, bay.id, direction, 0, dwell, track, label, True))
            if index < len(rows) or bay in camera.shapes:
                spans[state].append(
                    (bay.id, time, rows[index][0] if index < len(rows) else end, False)
                )
    taken, known = spans["taken"], spans["taken"] + spans["free"]
    return np.array(events, EVENT), np.array(taken, VISIT), np.array(known, VISIT)


def aggregate_counts(period: Period, edges: Sequence[float]) -> list[Count]:
    """Return the counts and peaks of `period`, split at the sorted `edges`.

    Zeros are left out, except for the bays' peak, which is unknown without a row.
    """
    inner_edges = edges[
        bisect_right(edges, period.start_time) : bisect_left(edges, period.end_time)
    ]
    edges = [period.start_time, *inner_edges, period.end_time]
    values = _count_values(period, period.events, period.zone_visits, edges)
    raw_values = values
    if period.corrections:
        raw_values = _count_values(period, period.raw_events, period.raw_zone_visits, edges)
    return [
        Count(edges[key[0]], edges[key[0] + 1], *key[1:], values[key], raw_values[key])
        for key in {**values, **raw_values}
    ]


def _count_values(
    period: Period, events: np.ndarray, zone_visits: np.ndarray, edges: Sequence[float]
) -> Counter[tuple[int, int, str, int, str]]:
    """Count by the index of the interval, shape id, direction, origin id and class."""
    indices = np.searchsorted(edges, events["time"], "right") - 1
    columns = indices, events["shape_id"], events["direction"], events["origin_id"], events["label"]
    values: Counter[tuple[int, int, str, int, str]] = Counter()
    for key, value in Counter(zip(*(column.tolist() for column in columns), strict=True)).items():
        index, shape_id, direction, origin_id, label = key
        values[index, shape_id, DIRECTIONS[direction], 0, label] += value
        if origin_id:
            values[index, shape_id, "movement", origin_id, label] += value
    zone_ids = zone_visits["shape_id"]
    groups = {id: zone_visits[zone_ids == id] for id in np.unique(zone_ids).tolist()}
    for shape_id, visits in (groups | {ALL_BAYS: period.bay_visits}).items():
        peaks = _compute_peaks(visits, np.array(edges))
        is_stored = (
            _compute_peaks(period.bay_known, np.array(edges)) if shape_id == ALL_BAYS else peaks
        )
        for index in np.flatnonzero(is_stored).tolist():
            values[index, shape_id, "peak", 0, ""] = int(peaks[index])
    return values


def _compute_peaks(visits: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return the most simultaneous `visits` between each pair of `edges`."""
    starts, ends = np.sort(visits["start"]), np.sort(visits["end"])
    times = np.sort(np.r_[edges[:-1], starts[(starts > edges[0]) & (starts < edges[-1])]])
    levels = np.searchsorted(starts, times, "right") - np.searchsorted(ends, times, "right")
    return np.maximum.reduceat(levels, np.searchsorted(times, edges[:-1]))


def read_counts(
    database: Database, camera_id: int, start: float, end: float, is_archived: bool
) -> list[Count]:
    """Return the archived or the cached rows that start in this range."""
    rows = database.query(
        f"SELECT {', '.join(Count._fields)} FROM counts "
        "WHERE camera_id = ? AND is_archived = ? AND start_time >= ? AND start_time < ?",
        *(camera_id, is_archived, start, end),
    )
    return list(map(Count._make, rows))


def read_segments(database: Database, camera_id: int, start: float, end: float) -> list[Segment]:
    """Return the segments that overlap this range, without their calibrations."""
    rows = database.query(
        "SELECT start_time, end_time, status, coalesce(source, ''), time_offset, frame_offset, "
        "width, height FROM segments INDEXED BY segments_by_end LEFT JOIN views ON id = view_id "
        "WHERE camera_id = ? AND end_time >= ? AND start_time < ?",
        *(camera_id, start, end),
    )
    return [Segment(*row[:6], size=row[6:]) for row in rows]  # type: ignore[misc]


def read_segment_calibration(database: Database, camera_id: int, time: float) -> Camera | None:
    """Return the lens and pose that were last used before `time`, for that segment's frame size."""
    text = database.query_value(
        "SELECT calibration FROM segments JOIN views ON id = view_id "
        "WHERE camera_id = ? AND start_time < ? ORDER BY start_time DESC LIMIT 1",
        *(camera_id, time),
    )
    return SavedCamera.model_validate_json(text).to_camera() if text else None


def integrate_coverage(
    segments: Sequence[Segment], statuses: Sequence[str], times: np.ndarray
) -> np.ndarray:
    """Return the seconds of the `segments` with these `statuses` that precede each of `times`."""
    bounds = [(s.start_time, s.end_time) for s in segments if s.status in statuses]
    origin, total = (bounds[0][0] if bounds else 0), np.zeros(len(times))
    for sign, values in zip((1, -1), np.sort(np.reshape(bounds, (-1, 2)).T) - origin, strict=True):
        passed_counts = np.searchsorted(values, times - origin)
        total += sign * (
            passed_counts * (times - origin) - np.r_[0, values.cumsum()][passed_counts]
        )
    return total
