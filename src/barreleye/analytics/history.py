"""`History`: the stored counts of all cameras, and the occupancy of sites, by day."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from typing import NamedTuple

import numpy as np

from barreleye.analytics.catalog import StoredCamera
from barreleye.analytics.counting import Shape
from barreleye.analytics.coverage import LOW_FRAME_RATE, OK
from barreleye.analytics.intervals import DAY, Clock
from barreleye.analytics.recount import (
    Count,
    aggregate_counts,
    iter_periods,
    read_counts,
    read_segment_calibration,
)
from barreleye.analytics.tables import EPSILON, CountSet, CountTable, Series
from barreleye.camera.camera import Camera
from barreleye.camera.layout import Site
from barreleye.errors import BarreleyeError
from barreleye.storage.database import Database

_MAX_EMPTY_SECONDS = 31 * DAY  # a longer time with no video gets no rows

# Returns a camera's counts from the first edge to the last, without the archived ones.
CountReader = Callable[[StoredCamera, Sequence[float]], list[Count]]


class Day(NamedTuple):
    """A day's tables by camera, and each site's occupancy and coverage for the same intervals."""

    edges: list[float]
    tables: dict[str, CountTable]
    sites: dict[str, tuple[list[int | None], list[float]]]


class History:
    """The tables of `cameras` and `sites`. By default, counts are derived from the tracks."""

    def __init__(
        self,
        database: Database,
        cameras: Sequence[StoredCamera],
        sites: Mapping[str, Site],
        clock: Clock,
        reader: CountReader | None = None,
    ) -> None:
        self.database, self.cameras, self.sites, self.clock = database, cameras, sites, clock
        self._reader = reader or self._derive_counts
        self._initial_occupancies: dict[tuple[str, float], int] = {}  # each may need a long recount
        self.is_live = database.read_state("is_live", False)
        query = (
            "SELECT (SELECT min(start_time) FROM segments WHERE camera_id = ?1), "
            "(SELECT max(end_time) FROM segments WHERE camera_id = ?1)"
        )
        ranges = {camera.name: database.query(query, camera.id)[0] for camera in cameras}
        self.ranges: dict[str, tuple[float, float]] = {
            name: (start, max(end, start + 2 * EPSILON))
            for name, (start, end) in ranges.items()
            if start is not None
        }
        self.start_time = min((start for start, _ in self.ranges.values()), default=math.inf)
        self.end_time = max((end for _, end in self.ranges.values()), default=-math.inf)

    def _derive_counts(self, camera: StoredCamera, edges: Sequence[float]) -> list[Count]:
        periods = iter_periods(self.database, camera, edges[0], edges[-1])
        return [count for period in periods for count in aggregate_counts(period, edges)]

    def select_period(
        self,
        start: str | float | datetime | None,
        end: str | float | datetime | None,
        interval: int,
        prefix: str = "--",
    ) -> tuple[float, float]:
        """Return the part of the history from `start` to `end`; by default, all of its rows.

        Error messages name them `prefix` plus "from" and "to".
        """
        clock = self.clock
        if not self.ranges:
            raise BarreleyeError(f"{self.database.path} has no video to report on yet")
        first = clock.get_bounds(self.start_time, interval)[0]
        start_time = (
            first if start is None else max(first, clock.parse_time(start, f"{prefix}from"))
        )
        end_time = min(
            math.inf if end is None else clock.parse_time(end, f"{prefix}to"), self.end_time
        )
        if max(start_time, self.start_time) >= end_time:
            raise BarreleyeError(
                f"{prefix}from and {prefix}to select no time: the video spans "
                f"{clock.format_time(self.start_time)} to {clock.format_time(self.end_time)}"
            )
        return start_time, end_time

    def read_calibration(self, camera: StoredCamera, time: float) -> Camera | None:
        """Return the lens and pose that were last used before `time`, for the reference frame."""
        calibration = read_segment_calibration(self.database, camera.id, time)
        if not (calibration and camera.size):
            return None
        return replace(calibration, lens=calibration.lens.stretch_to_frame(camera.size))

    def plan_edges(self, start: float, end: float, interval: int) -> list[float]:
        """Return the edges from `start` to the end of the interval that `end` closes.

        Archived rows cannot be split, so one that straddles an edge keeps its own bounds.
        """
        edges = np.array(self.clock.list_edges(start, end - EPSILON, interval))
        bounds = {
            row
            for camera in self.cameras
            for row in self.database.query(
                "SELECT DISTINCT start_time, end_time FROM counts "
                "WHERE camera_id = ? AND is_archived = 1 AND start_time >= ? AND start_time < ?",
                *(camera.id, start, edges[-1]),
            )
        }
        rows = np.reshape(list(bounds), (-1, 2))
        firsts, ends = np.searchsorted(edges, rows[:, 0], "right"), edges.searchsorted(rows[:, 1])
        is_split, is_long = np.zeros(len(edges), bool), firsts < ends
        for first, last in zip(firsts[is_long], ends[is_long], strict=True):
            is_split[first:last] = True
        return sorted({*edges[~is_split].tolist(), *rows[is_long].ravel().tolist()})

    def read_table(self, camera: StoredCamera, edges: Sequence[float]) -> CountTable:
        return CountTable(self.database, camera, edges, self._read_set(camera, edges, self._reader))

    def _read_set(
        self, camera: StoredCamera, edges: Sequence[float], reader: CountReader
    ) -> CountSet:
        archived = read_counts(self.database, camera.id, edges[0], edges[-1], True)
        return CountSet(archived + reader(camera, edges))

    def iter_days(
        self,
        start: float,
        end: float,
        interval: int,
        reader: CountReader | None = None,
        clip: bool = False,
    ) -> Iterator[Day]:
        """Yield the intervals from `start` to `end`, which with `clip` also ends the last one."""
        occupancies = {name: self._compute_initial_occupancy(name, start) for name in self.sites}
        while start < end - EPSILON:
            day = DAY if self.clock.is_dated else math.ceil(DAY / interval) * interval
            edges = self.plan_edges(start, min(self.clock.get_bounds(start, day)[1], end), interval)
            edges[-1] = min(edges[-1], end) if clip else edges[-1]
            setpoints = {
                name: self._list_setpoints(name, start, edges[-1], end) for name in self.sites
            }
            fine_edges = sorted({*edges, *(time for times in setpoints.values() for time in times)})
            tables = {}
            for camera in self.cameras:
                first, last = self.ranges.get(camera.name, (math.inf, -math.inf))
                if self.is_live or (first < edges[-1] and last > start):
                    counts = self._read_set(camera, fine_edges, reader or self._reader)
                    tables[camera.name] = CountTable(self.database, camera, edges, counts)
            sites = {}
            for name in self.sites:
                times, levels = _trace_occupancy(
                    {start: occupancies[name]} | setpoints[name], self._list_changes(name, tables)
                )
                values = levels[np.searchsorted(times, edges[1:]) - 1].tolist()
                coverage = self.compute_site_coverage(name, tables, len(values))
                pairs = zip(values, coverage, strict=True)
                sites[name] = [value if fraction else None for value, fraction in pairs], coverage
                occupancies[name] = values[-1]
            yield Day(edges, tables, sites)
            if (start := self._skip_empty_time(edges[-1], interval)) > edges[-1]:
                occupancies = {
                    name: self._compute_initial_occupancy(name, start) for name in self.sites
                }

    def _skip_empty_time(self, start: float, interval: int) -> float:
        query = "SELECT min(start_time) FROM segments WHERE end_time > ? AND status IN (?, ?)"
        resume_time = self.database.query_value(query, start, OK, LOW_FRAME_RATE) or start
        is_long = resume_time - start > _MAX_EMPTY_SECONDS
        return self.clock.get_bounds(resume_time, interval)[0] if is_long else start

    def list_entrances(self, site: str) -> list[tuple[StoredCamera, Shape]]:
        entrances = set(self.sites[site].entrances)
        return [
            (camera, shape)
            for camera in self.cameras
            for shape in camera.shapes
            if shape.kind == "line" and (camera.name, shape.name) in entrances
        ]

    def _list_setpoints(self, site: str, start: float, end: float, now: float) -> dict[float, int]:
        """Return the corrections in this range, and the resets up to `now`, as occupancies."""
        setpoints, time = {}, min(end, now) - 1e-6
        while (time := self.clock.get_last_reset(time, self.sites[site].reset)) >= start:
            setpoints[time], time = 0, time - 1
        return setpoints | dict(
            self.database.query(_CORRECTIONS + "AND time >= ? ORDER BY id", site, end, start)
        )

    def find_last_setpoint(self, site: str, end: float) -> tuple[float, int]:
        """Return the time and occupancy of the site's last reset or correction before `end`."""
        reset_time = self.clock.get_last_reset(end - 1e-6, self.sites[site].reset)
        rows = self.database.query(_CORRECTIONS + "ORDER BY time DESC, id DESC LIMIT 1", site, end)
        return rows[0] if rows and rows[0][0] >= reset_time else (reset_time, 0)

    def _compute_initial_occupancy(self, site: str, end: float) -> int:
        if (site, end) in self._initial_occupancies:
            return self._initial_occupancies[site, end]
        start, occupancy = self.find_last_setpoint(site, end)
        if (start := max(start, self.start_time)) < end:
            for camera, line in self.list_entrances(site):
                table = self.read_table(replace(camera, shapes=[line]), [start, end])
                entered, left = (
                    table.get_values(Series("line", line.name, d)) for d in ("in", "out")
                )
                occupancy += int(entered[0] - left[0])
        self._initial_occupancies[site, end] = occupancy
        return occupancy

    def _list_changes(self, site: str, tables: Mapping[str, CountTable]) -> np.ndarray:
        """Return the (2, N) times and amounts by which the entrances change the occupancy."""
        changes = [
            table.counts.get_columns(key)[:2] * [[1], [1 if key[1] == "in" else -1]]
            for camera, line in self.list_entrances(site)
            if (table := tables.get(camera.name))
            for key in table.counts.rows
            if key[0] == line.id
        ]
        return np.hstack([np.zeros((2, 0)), *changes])

    def trace_occupancy(
        self, site: str, tables: Mapping[str, CountTable], start: float, end: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the times from `start` at which the occupancy changes, and its new values."""
        setpoints = {start: self._compute_initial_occupancy(site, start)}
        setpoints |= self._list_setpoints(site, start, end, end)
        return _trace_occupancy(setpoints, self._list_changes(site, tables))

    def compute_site_coverage(
        self, site: str, tables: Mapping[str, CountTable], length: int
    ) -> list[float]:
        """Return the least coverage of the site's entrances, or of all cameras if it has none."""
        entrances = self.sites[site].entrances or [(name, "") for name in tables]
        fractions = [
            tables[camera].get_coverage(Series("line", line, "in"))
            if camera in tables
            else np.zeros(length)
            for camera, line in entrances
        ]
        return np.min(fractions or [np.zeros(length)], axis=0).tolist()


_CORRECTIONS = (
    "SELECT time, CAST(value AS INTEGER) FROM corrections "
    "WHERE kind = 'site_occupancy' AND subject = ? AND time < ? "
)


def _trace_occupancy(
    setpoints: Mapping[float, int], changes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sorted times of `setpoints` and (2, N) `changes`, and the occupancy after each.

    A setpoint precedes the changes of the same time, and the first one precedes all.
    """
    times = np.r_[list(setpoints), changes[0]]
    order = np.argsort(times, stable=True)
    sums = np.r_[np.zeros(len(setpoints)), changes[1]][order].cumsum()
    latest = np.maximum.accumulate(np.arange(len(order)) * (order < len(setpoints)))
    levels = np.array(list(setpoints.values()))[order[latest]] + sums - sums[latest]
    is_last = np.diff(times[order], append=math.inf) > 0
    return times[order][is_last], levels[is_last].astype(int)
