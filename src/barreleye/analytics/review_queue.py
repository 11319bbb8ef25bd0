"""The events that a user reviews, with their corrections, and storing a new correction."""

import heapq
import json
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from sqlite3 import Connection
from typing import Literal, NamedTuple

import numpy as np

from barreleye.analytics.catalog import StoredCamera, list_blocks, queue_recount
from barreleye.analytics.corrections import (
    ADDED_TRACK,
    DUPLICATE_SECONDS,
    MAX_SHIFT,
    Action,
    Correction,
    EventKey,
    compute_end_times,
    find_tracks,
    get_line_vector,
    list_event_keys,
)
from barreleye.analytics.counting import DIRECTIONS, ENTER, select_arms
from barreleye.analytics.coverage import OK
from barreleye.analytics.recount import Period, iter_periods, read_segments
from barreleye.errors import BarreleyeError
from barreleye.storage.database import Database

Status = Literal["unreviewed", "confirmed", "rejected", "added", "orphaned"]
Selection = Literal["unreviewed", "all", "corrected", "contradictory"]


@dataclass(slots=True)
class ReviewEvent:
    """A crossing or zone entry. `score` is its track's mean, or 1 if a user added it.

    `history` has its corrections in order, and those of its track's class. An orphaned event was
    corrected, and is no longer counted since its shape changed.
    """

    key: EventKey
    status: Status
    label: str
    raw_label: str
    score: float
    origin_id: int
    position: tuple[float, float] | None
    history: Sequence[Correction]

    @property
    def is_contradictory(self) -> bool:
        verdicts = {
            row.action == "reject"
            for row in self.history
            if (row.shape_id, row.direction) == self.key[:2]
        }
        labels = {row.label for row in self.history if row.action == "relabel"}
        return len(verdicts) > 1 or len(labels) > 1

    def is_selected(self, selection: Selection) -> bool:
        if selection == "corrected":
            return any(row.action != "confirm" for row in self.history)
        if selection == "contradictory":
            return self.is_contradictory
        return selection in ("all", self.status)


class ReviewQueue(NamedTuple):
    """Some of a period's events. The totals are by (shape id, direction, origin id)."""

    events: list[ReviewEvent]
    selection_sizes: Counter[str]
    raw_totals: Counter[tuple[int, int, int]]
    totals: Counter[tuple[int, int, int]]


def iter_review_events(period: Period) -> Iterator[ReviewEvent]:
    """Yield the crossings and entries of `period`, with the rejected and the orphaned ones."""
    histories, relabels = defaultdict(list), defaultdict(list)
    find_indices = partial(find_tracks, period.tracks, compute_end_times(period.tracks))
    for row, key in period.corrections:
        if key:
            histories[key].append(row)
        elif period.start_time <= row.time < period.end_time:
            key = EventKey(row.shape_id, row.direction, row.track, row.time)
            status: Status = "added" if row.action == "add" else "orphaned"
            yield ReviewEvent(key, status, row.label, row.label, 1, row.origin_id, None, [row])
        if row.action == "relabel":
            relabels[row.track].append(row)
    scores = dict(zip(period.tracks.numbers.tolist(), period.scores.tolist(), strict=True))
    events = period.raw_events[period.raw_events["direction"] <= ENTER]
    details = events[["label", "origin_id", "x", "y"]].tolist()
    for key, (label, origin_id, x, y) in zip(list_event_keys(events), details, strict=True):
        history, status = histories.get(key, []), "unreviewed"
        labels = [  # a number can return to a camera, as another track
            row
            for row in relabels.get(key.track, ())
            if find_indices(row.track, row.time) == find_indices(key.track, key.time)
        ]
        if history:
            status = "rejected" if history[-1].action == "reject" else "confirmed"
        yield ReviewEvent(
            *(key, status, labels[-1].label if labels else label, label),
            *(np.nan_to_num(scores[key.track]).item(), origin_id, (x, y)),
            sorted({row.id: row for row in (*history, *labels)}.values()),
        )


def read_review_queue(
    periods: Iterator[Period], selection: Selection, shape_id: int | None, by_time: bool, limit: int
) -> ReviewQueue:
    """Return the first `limit` events of `selection`: by time, or else the lowest score first."""
    queue = ReviewQueue([], Counter(), Counter(), Counter())
    for period in periods:
        columns = ["shape_id", "direction", "origin_id"]
        queue.raw_totals.update(period.raw_events[columns].tolist())
        queue.totals.update(period.events[columns].tolist())
        events = [e for e in iter_review_events(period) if shape_id in (None, e.key.shape_id)]
        for name in ("unreviewed", "all", "corrected", "contradictory"):
            queue.selection_sizes[name] += sum(event.is_selected(name) for event in events)
        queue.events[:] = heapq.nsmallest(
            limit,
            queue.events + [event for event in events if event.is_selected(selection)],
            lambda event: (0 if by_time else event.score, event.key.time, event.key),
        )
    return queue


def save_correction(
    database: Database,
    camera: StoredCamera,
    request_key: str,
    action: Action,
    event: EventKey,
    label: str | None = None,
    origin_id: int = 0,
    frame: int = 0,
) -> None:
    """Store a correction of `event`, unless one with `request_key` is stored already.

    `label` is needed to add or relabel. `origin_id` and `frame` are those of an added event.
    """
    if database.query("SELECT 1 FROM event_corrections WHERE key = ?", request_key):
        return
    shape = next((shape for shape in camera.shapes if shape.id == event.shape_id), None)
    kind = "zone" if event.direction == ENTER else "line"
    if not shape or shape.kind != kind or shape.points is None:
        raise BarreleyeError(f"the camera has no {kind} with the id {event.shape_id}")
    if action in ("add", "relabel") and not label:
        raise BarreleyeError(f"the action {action} needs a label")
    _require_tracks(camera, event.time)
    start, end = event.time - 2 * DUPLICATE_SECONDS, event.time + 2 * DUPLICATE_SECONDS
    nearby = [
        other
        for period in iter_periods(database, camera, start, end)
        for other in iter_review_events(period)
        if other.key[:2] == event[:2] and other.position
    ]
    if action == "add":
        segments = read_segments(database, camera.id, event.time, event.time + 1e-3)
        if not any(s.status == OK and event.time < s.end_time for s in segments):
            raise BarreleyeError("nothing was counted at that time, so no event can be added")
        if origin_id and not {origin_id, shape.id} <= {a.id for a in select_arms(camera.shapes)}:
            raise BarreleyeError(f"no movement leads from the zone {origin_id} to {shape.name!r}")
        event = event._replace(track=ADDED_TRACK)
    elif match := next((other for other in nearby if other.key == event), None):
        label, origin_id = label if action == "relabel" else match.label, 0
    else:
        raise BarreleyeError("this event no longer exists; its line or zone may have changed")
    known_tracks = [other.key.track for other in nearby if action == "add"]
    with database.begin_transaction() as db:
        db.execute(
            "INSERT INTO event_corrections VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (
                *(request_key, camera.id, time.time(), action, event.time, shape.id),
                *(DIRECTIONS[event.direction], event.track, label, origin_id, frame),
                *(json.dumps(known_tracks), *get_line_vector(shape).tolist()),
            ),
        )
        _queue_recount(db, camera.id, event.time, event.track)


def delete_correction(database: Database, camera: StoredCamera, request_key: str) -> None:
    """Undo a correction. Undoing it again has no effect."""
    condition = "FROM event_corrections WHERE camera_id = ? AND key = ?"
    for event_time, track in database.query(
        f"SELECT time, track {condition}", camera.id, request_key
    ):
        _require_tracks(camera, event_time)
        with database.begin_transaction() as db:
            db.execute(f"DELETE {condition}", (camera.id, request_key))
            _queue_recount(db, camera.id, event_time, track)


def _require_tracks(camera: StoredCamera, timestamp: float) -> None:
    if camera.archive_end is not None and timestamp < camera.archive_end:
        raise BarreleyeError("the counts at that time are final, since its tracks were archived")


def _queue_recount(db: Connection, camera_id: int, timestamp: float, track: int) -> None:
    """Queue the blocks of the whole track, all of whose events a correction can change."""
    query = (
        "SELECT start_time, end_time FROM tracks WHERE camera_id = ? AND start_time <= ? "
        "AND number = ? ORDER BY start_time DESC LIMIT 1"
    )
    row = (
        track != ADDED_TRACK and db.execute(query, (camera_id, timestamp + 0.01, track)).fetchone()
    )
    start, end = row or (timestamp, timestamp)
    queue_recount(db, camera_id, list_blocks(max(start - MAX_SHIFT, 0), end + MAX_SHIFT))
