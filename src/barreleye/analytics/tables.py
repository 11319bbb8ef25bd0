"""`CountTable`: one camera's counts by interval, with their coverage."""

import math
from array import array
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from barreleye.analytics.catalog import StoredCamera
from barreleye.analytics.counting import Shape, select_arms
from barreleye.analytics.coverage import FAULTS, LOW_FRAME_RATE, OK
from barreleye.analytics.recount import (
    ALL_BAYS,
    Count,
    integrate_coverage,
    read_segments,
)
from barreleye.storage.database import Database

DIRECTIONS_BY_KIND = {"line": ("in", "out"), "zone": ("enter", "leave"), "bay": ("taken", "freed")}
EPSILON = 5e-3  # seconds; less coverage is a rounding error


class Series(NamedTuple):
    """What a row counts. A movement's `name` and `direction` are its two zones."""

    kind: str
    name: str
    direction: str

    @property
    def is_peak(self) -> bool:
        return self.direction == "peak" and self.kind != "movement"


BAY_PEAK = Series("bay", "", "peak")


class CountSet:
    """`Count`s in compact form, by shape id, direction, origin id and class."""

    def __init__(self, counts: Iterable[Count] = ()) -> None:
        self.rows: dict[tuple[int, str, int, str], array] = defaultdict(partial(array, "d"))
        for count in counts:
            self.rows[count[2:6]].extend((count.start_time, count.value, count.raw_value))

    def add_times(self, key: tuple[int, str, int, str], times: np.ndarray) -> None:
        """Add a count of 1 at each of `times`."""
        self.rows[key].frombytes(np.c_[times, np.ones((len(times), 2))].tobytes())

    def update(self, other: CountSet) -> None:
        for key, rows in other.rows.items():
            self.rows[key] += rows

    def get_columns(self, key: tuple[int, str, int, str]) -> np.ndarray:
        """Return the (3, N) start times, values and raw values."""
        return np.array(self.rows.get(key, ())).reshape(-1, 3).T


class CountTable:
    """One camera's `counts` between consecutive `edges`, which must not split a count.

    `labels` has the classes that occur in each series.
    """

    def __init__(
        self, database: Database, camera: StoredCamera, edges: Sequence[float], counts: CountSet
    ) -> None:
        self.camera, self.edges, self.counts = camera, np.array(edges, float), counts
        self._segments = read_segments(database, camera.id, edges[0], edges[-1])
        self.labels: dict[Series, dict[str, list]] = {}  # with the keys in `counts`
        self._seconds: dict[tuple, np.ndarray] = {}
        names = {(shape.kind, shape.name) for shape in camera.shapes}
        shapes = {shape.id: shape for shape in camera.shapes} | {
            s.id: Shape(s.id, s.kind, s.name + " (deleted)" * ((s.kind, s.name) in names), None)
            for s in camera.deleted_shapes
        }
        bay_start_times = [s.start_time or -math.inf for s in camera.shapes if s.kind == "bay"]
        shapes[ALL_BAYS] = Shape(ALL_BAYS, "bay", "", None, min(bay_start_times, default=None))
        self._start_times: dict[tuple[str, str], float] = {
            (s.kind, s.name): s.start_time or -math.inf for s in shapes.values()
        }
        for shape in camera.shapes:
            for direction in DIRECTIONS_BY_KIND[shape.kind]:
                self.labels[Series(shape.kind, shape.name, direction)] = {}
        self._drawn_count = len(self.labels)
        for arm in select_arms(camera.shapes):
            # Earlier versions archived no unassigned tracks, so those counts are not known to be 0.
            if not camera.tracks_start_time or edges[-1] > camera.tracks_start_time:
                self.labels[Series("zone", arm.name, "unassigned")] = {}
        for shape in camera.shapes:
            if shape.kind != "line":
                self.labels[Series(shape.kind, shape.name * (shape.kind == "zone"), "peak")] = {}
        for key in sorted(counts.rows):
            id, direction, origin_id, label = key
            if id in shapes and origin_id in shapes:
                series = Series(shapes[id].kind, shapes[id].name, direction)
                if direction == "movement":
                    series = Series(direction, shapes[origin_id].name, shapes[id].name)
                self.labels.setdefault(series, {}).setdefault(label, []).append(key)

    def get_seconds(self, *statuses: str, start_time: float = -math.inf) -> np.ndarray:
        """Return each interval's seconds after `start_time` that have one of these `statuses`."""
        if (key := (start_time, *statuses)) not in self._seconds:
            times = np.maximum(self.edges, start_time)
            seconds = np.diff(integrate_coverage(self._segments, statuses, times))
            self._seconds[key] = np.where(seconds < EPSILON, 0, seconds)
        return self._seconds[key]

    def get_coverage(self, series: Series | None = None) -> np.ndarray:
        """Return the fraction of each interval in which `series`, or anything, could be counted."""
        kind, name, direction = series or ("", "", "")
        needs_tracks = kind in ("line", "movement") or direction == "unassigned"
        shapes = [("zone", name), ("zone", direction)] if kind == "movement" else [(kind, name)]
        seconds = self.get_seconds(
            *((OK,) if needs_tracks else (OK, LOW_FRAME_RATE)),
            start_time=max(self._start_times.get(shape, -math.inf) for shape in shapes),
        )
        fractions = seconds / np.diff(self.edges)
        return np.where(fractions > 0, fractions.round(3).clip(0.001, 1), 0)

    def get_values(
        self, series: Series, labels: Container[str] | None = None, raw: bool = False
    ) -> np.ndarray:
        """Return the count of each interval, for the classes `labels` or for all classes.

        With `raw`, it is the count without the user's corrections.
        """
        totals = np.zeros(len(self.edges) + 1, int)
        for label, keys in self.labels.get(series, {}).items():
            for key in keys if labels is None or label in labels else ():
                times, values = self.counts.get_columns(key)[[0, 2 if raw else 1]]
                indices = np.searchsorted(self.edges, times, "right")
                (np.maximum if series.is_peak else np.add).at(totals, indices, values.astype(int))
        return totals[1:-1] * (self.get_coverage(series) > 0) if series.is_peak else totals[1:-1]

    def list_cells(
        self, series: Series, labels: Container[str] | None = None, raw: bool = False
    ) -> list[int | None]:
        """Like `get_values`, with None where the count is unknown."""
        values = self.get_values(series, labels, raw)
        is_known = (values != 0) | (self.get_coverage(series) > 0)
        if series == BAY_PEAK:
            times = self.counts.get_columns((ALL_BAYS, "peak", 0, ""))[0]
            is_known &= np.diff(np.searchsorted(np.sort(times), self.edges)) > 0
        return np.where(is_known, values, None).tolist()  # type: ignore[call-overload]

    def list_columns(self, labels: Iterable[str], raw: bool) -> list[tuple]:
        """Return the names, counts, coverage and, with `raw`, raw counts of each CSV series."""
        labels = {*labels, *(label for by_label in self.labels.values() for label in by_label)}
        columns: list[tuple] = []
        series_list = list(self.labels)
        others = sorted(series_list[self._drawn_count :], key=lambda s: (s.is_peak, s))
        for series in series_list[: self._drawn_count] + others:
            coverage = self.get_coverage(series).tolist()
            for label in [""] if series.is_peak else sorted(labels - {""}) or [""]:
                counts = self.list_cells(series, [label])
                raw_counts = [self.list_cells(series, [label], raw)] if raw else []
                columns.append(([self.camera.name, *series, label], counts, coverage, *raw_counts))
        for fault in FAULTS:
            if (seconds := self.get_seconds(fault)).any():
                coverage = self.get_coverage(Series("line", "", "")).tolist()
                names = [self.camera.name, "fault", fault, "seconds", ""]
                columns.append((names, np.ceil(seconds.round(2)).astype(int).tolist(), coverage))
        return columns
