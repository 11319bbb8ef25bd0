"""The feed of published events and their snapshots, whose ids never change."""

import json
import time
from collections import deque
from sqlite3 import Connection
from typing import NamedTuple

from barreleye.analytics.events import Record
from barreleye.analytics.intervals import DAY
from barreleye.storage.database import Database, write_states

_MAX_PENDING = 10_000  # events that wait in memory while the disk is full
_MAX_CLOCK_STEP = 7 * DAY  # a longer jump of the clock does not count as age


class PublishedEvent(NamedTuple):
    """`record` has `camera` and `event`. With a `shape_id`, it adds to that shape's total."""

    timestamp: float
    record: Record
    snapshot: bytes | None = None
    shape_id: int | None = None


class EventLog:
    """`pending` events are stored by `write_pending`. The other methods are thread-safe."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self.pending: deque[PublishedEvent] = deque(maxlen=_MAX_PENDING)
        clock = database.read_state("clock", {"time": time.time(), "offset": 0})
        self._clock: tuple[float, float] = clock["time"], clock["offset"]

    def get_retention_time(self) -> float:
        """Return the time on a clock that ignores large steps of the computer's."""
        now, (last_time, offset) = time.time(), self._clock
        offset += now - last_time if abs(now - last_time) > _MAX_CLOCK_STEP else 0
        self._clock = now, offset
        return now - offset

    def write_pending(self, db: Connection) -> None:
        """Store `pending` in the transaction of `db`. The caller clears it after the commit."""
        self.get_retention_time()
        now, offset = self._clock
        write_states(db, {"clock": {"time": now, "offset": offset}})
        for timestamp, record, snapshot, shape_id in self.pending:
            # An event can have been dated before a step of the clock.
            step = timestamp - now if abs(timestamp - now) > _MAX_CLOCK_STEP else 0
            row = timestamp, record["camera"], record["event"], json.dumps(record), offset + step
            id = db.execute("INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?)", row).lastrowid
            if snapshot:
                db.execute("INSERT INTO snapshots VALUES (?, ?)", (id, snapshot))
            if shape_id:
                db.execute(
                    "INSERT INTO totals VALUES (?, ?, ?, 1) "
                    "ON CONFLICT (shape_id, direction, label) DO UPDATE SET value = value + 1",
                    (shape_id, record.get("direction", record["event"]), record["label"]),
                )

    def get_last_id(self) -> int:
        """Ids rise by one, and none is used twice."""
        return (
            self.database.query_value("SELECT seq FROM sqlite_sequence WHERE name = 'events'") or 0
        )

    def list_events(
        self,
        limit: int,
        after: int | None = None,
        before: int | None = None,
        camera: str | None = None,
        kind: str | None = None,
    ) -> list[Record]:
        """Return the newest events first; or those that follow the id `after`, in order."""
        filters = {"id > ?": after, "id < ?": before, "camera = ?": camera, "kind = ?": kind}
        filters = {condition: value for condition, value in filters.items() if value is not None}
        order = "DESC" if after is None else "ASC"
        rows = self.database.query(
            "SELECT id, record, id IN (SELECT id FROM snapshots) FROM events "
            f"WHERE {' AND '.join(filters) or 1} ORDER BY id {order} LIMIT ?",
            *filters.values(),
            limit,
        )
        return [
            {"id": id, **json.loads(record)}
            | ({"picture": f"api/events/{id}.jpg"} if has_snapshot else {})
            for id, record, has_snapshot in rows
        ]

    def read_snapshot(self, id: int) -> bytes | None:
        return self.database.query_value("SELECT jpeg FROM snapshots WHERE id = ?", id)
