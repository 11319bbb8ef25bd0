"""What a study needs of each camera, collected in one pass over its tracks."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import product

import numpy as np

from barreleye.analytics.catalog import BLOCK_SECONDS, StoredCamera
from barreleye.analytics.counting import DIRECTIONS, IN, OUT, Shape
from barreleye.analytics.event_lines import format_events
from barreleye.analytics.history import History
from barreleye.analytics.intervals import DAY, HOUR
from barreleye.analytics.paths import X, Y
from barreleye.analytics.recount import (
    Count,
    Period,
    aggregate_counts,
    iter_periods,
    read_counts,
    read_segments,
)
from barreleye.analytics.summaries import Summary
from barreleye.analytics.tables import CountSet, CountTable, Series
from barreleye.analytics.time_axis import plan_axis, select_interval
from barreleye.camera.camera import Camera
from barreleye.structures.classes import is_class

COMPLETE_COVERAGE = 0.99  # an interval with less is left out of peak hours and hourly means
MOTOR_VEHICLES, PEDESTRIANS, BICYCLES = "motor vehicles", "pedestrians", "bicycles"

_MAX_PATHS, _MAX_PATH_POINTS = 400, 128
_MAX_SHEET_ROWS, _MAX_SHEET_CELLS = 10_000, 600_000  # a year of hours; seconds of writing

Sample = Counter[float]  # the number of occurrences of each value


def get_road_user(label: str) -> str:
    """Return `PEDESTRIANS`, `BICYCLES` or, for every other class, `MOTOR_VEHICLES`."""
    if is_class(label, "person"):
        return PEDESTRIANS
    return BICYCLES if is_class(label, "bicycle") else MOTOR_VEHICLES


def divide_or_none(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if denominator and numerator is not None else None


class StudyPeriod:
    """The time from `start` to `end`, in rows of `interval` seconds. `add_range` adds its days."""

    def __init__(self, history: History, start: float, end: float, interval: int) -> None:
        self.history, self.clock, self.interval = history, history.clock, interval
        self.start, self.end = start, end
        self._runs: list[list[float]] = []  # (start, end); months without video lie between them
        self._edges: dict[int, list[float]] = {}

    def add_range(self, start: float, end: float) -> None:
        if not (self._runs and self._runs[-1][1] == start):
            self._runs.append([start, end])
        self._runs[-1][1] = end

    def list_edges(self, interval: int) -> list[float]:
        """Return the edges of the intervals. Months without video are a single interval."""
        if interval not in self._edges:
            edges = self._edges[interval] = []
            for start, end in self._runs:
                run = self.history.plan_edges(start, min(end, self.end), interval)
                edges += [*run[:-1], min(run[-1], end)]
        return self._edges[interval]

    def select_sheet_interval(self, cell_count: int) -> int:
        """Return the rows' interval, or a longer one if `cell_count` for each would be too many."""
        seconds = sum(end - start for start, end in self._runs)
        max_count = min(_MAX_SHEET_ROWS, _MAX_SHEET_CELLS // cell_count)
        intervals = (i for i in (self.interval, BLOCK_SECONDS, HOUR) if i >= self.interval)
        return next((interval for interval in intervals if seconds <= max_count * interval), DAY)

    @cached_property
    def hour_indices(self) -> np.ndarray:
        """The hour of the week, from Monday 00:00, of each interval of `list_edges(HOUR)`.

        It is -1 for one that is not a whole hour.
        """
        edges = self.list_edges(HOUR)
        times = map(self.clock.to_datetime, edges[:-1])
        return np.where(np.diff(edges) == HOUR, [24 * t.weekday() + t.hour for t in times], -1)


class CameraData:
    """One camera's counts, statistics and sampled paths. Its video is from `start` to `end`."""

    def __init__(self, period: StudyPeriod, camera: StoredCamera) -> None:
        self.period, self.camera, self.clock = period, camera, period.clock
        history = self.history = period.history
        self.start, self.end = period.start, period.end
        if not history.is_live:
            first, last = history.ranges.get(camera.name, (period.start, period.start))
            self.start = min(max(first, period.start), period.end - 0.01)
            self.end = max(min(last, period.end), self.start + 0.01)
        interval = select_interval(self.end - self.start)
        start = max(self.clock.get_bounds(self.start, interval)[0], period.start)
        self.axis = plan_axis(history, start, self.end, interval)
        self.counts, self.summary, self.event_count = CountSet(), Summary(), 0
        self.final_occupancy = Counter[int]()  # by zone id
        self.paths: list[tuple[float, np.ndarray]] = []  # a uniform sample, with random keys
        self._rng = np.random.default_rng(0)
        self._events: list[np.ndarray] = []
        self._entrance_ids = {
            line.id
            for site in history.sites
            for other, line in history.list_entrances(site)
            if other is camera
        }
        archived = read_counts(history.database, camera.id, period.start, self.end, True)
        # Each at its own time, unless it is archived, so that a site's peak occupancy is exact.
        self.entrance_crossings = CountSet(c for c in archived if c.shape_id in self._entrance_ids)
        query = (
            "SELECT histograms FROM summaries "
            "WHERE camera_id = ? AND start_time > ? AND start_time < ?"
        )
        if camera.archive_end and self.start < camera.archive_end:
            for (data,) in history.database.query(query, camera.id, self.start - DAY, self.end):
                self.summary.add_bytes(data)

    def derive_counts(self, edges: Sequence[float]) -> list[Count]:
        """Count a day's tracks, split at `edges` and wherever the study's tables need it."""
        database, camera, counts = self.history.database, self.camera, list[Count]()
        start, end, chart_edges = edges[0], edges[-1], self.axis.edges
        self._segments, self._events = read_segments(database, camera.id, start, end), []
        if not (camera.size and self._segments):
            return []
        blocks = range(math.ceil(start / BLOCK_SECONDS) * BLOCK_SECONDS, int(end), BLOCK_SECONDS)
        bars = chart_edges[bisect_right(chart_edges, start) : bisect_left(chart_edges, end)]
        edges = sorted({*edges, *blocks, *bars})
        for period in iter_periods(database, camera, start, min(end, self.end + 1)):
            counts += aggregate_counts(period, edges)
            self.summary.add_period(period, camera, self._segments)
            self._events.append(period.events)
            self.event_count += len(period.events)
            self._sample_paths(period)
            self._add_entrance_crossings(period.events)
            if period.start_time < self.end <= period.end_time:
                visits = period.zone_visits[period.zone_visits["start"] < self.end]
                is_inside = visits["is_active"] | (visits["end"] > self.end - 0.05)
                self.final_occupancy = Counter(visits["shape_id"][is_inside].tolist())
        return counts

    def format_events(self) -> Iterator[tuple[float, str]]:
        """Yield the timestamps and JSON lines of the events of the latest `derive_counts`."""
        names, size = self.camera.shape_names, self.camera.size or (1, 1)
        for rows in self._events:
            yield from format_events(rows, names, self._segments, size, self.clock)

    def _add_entrance_crossings(self, events: np.ndarray) -> None:
        for line_id, code in product(self._entrance_ids, (IN, OUT)):
            times = events["time"][(events["shape_id"] == line_id) & (events["direction"] == code)]
            self.entrance_crossings.add_times((line_id, DIRECTIONS[code], 0, ""), times)

    def _sample_paths(self, period: Period) -> None:
        tracks, keys = period.tracks, self._rng.random(len(period.speeds))
        bounds = np.searchsorted(tracks.track_indices, np.arange(len(keys) + 1))
        threshold = self.paths[-1][0] if len(self.paths) == _MAX_PATHS else 1
        is_selected = (keys < threshold) & (tracks.start_times >= period.start_time)
        for index in np.flatnonzero(is_selected).tolist():
            points = tracks.samples[bounds[index] : bounds[index + 1], X : Y + 1]
            if (
                len(points) > 2
                and np.ptp(points, axis=0).max() > tracks.samples[bounds[index], Y + 1]
            ):
                self.paths.append(
                    (keys[index], points[:: math.ceil(len(points) / _MAX_PATH_POINTS)].copy())
                )
        self.paths = sorted(self.paths, key=lambda item: item[0])[:_MAX_PATHS]

    # The rest is for use after the last day.

    def build_table(self, edges: Sequence[float]) -> CountTable:
        return CountTable(self.history.database, self.camera, edges, self.counts)

    def build_interval_table(self, interval: int) -> CountTable:
        """Return the table of those intervals of the period that overlap this camera's time."""
        edges = self.period.list_edges(interval)
        first = bisect_right(edges, self.start) - 1
        return self.build_table(edges[first : max(bisect_left(edges, self.end), first + 1) + 1])

    @cached_property
    def totals(self) -> CountTable:
        """The table whose one interval is the whole period."""
        return self.build_table([self.period.start, self.end + 1e-3])

    @cached_property
    def chart_table(self) -> CountTable:
        return self.build_table(self.axis.edges)

    @cached_property
    def labels(self) -> list[str]:
        """The classes that were counted, the most frequent first."""
        totals = Counter[str]()
        for key in self.counts.rows:
            totals[key[3]] += self.counts.get_columns(key)[1].sum()
        return sorted(totals.keys() - {""}, key=lambda label: (-totals[label], label))

    def select_labels(self, road_user: str) -> list[str]:
        return [label for label in self.labels if get_road_user(label) == road_user]

    def get_total(
        self, series: Series, labels: Sequence[str] | None = None, raw: bool = False
    ) -> int | None:
        return self.totals.list_cells(series, labels, raw)[0]

    def list_shapes(self, kind: str) -> list[Shape]:
        return [shape for shape in self.camera.shapes if shape.kind == kind]

    @cached_property
    def track_counts(self) -> Counter[str]:
        histograms = self.summary.histograms.items()
        return Counter({key[1]: count for key, count in histograms if key[0] == "class"})

    @cached_property
    def samples(self) -> Mapping[tuple[str, object], Mapping[str, Sample]]:
        """The speeds and dwell times by class, for each of the keys that `Summary` describes."""
        samples: dict = defaultdict(lambda: defaultdict(Counter))
        for (kind, subject, *rest), count in self.summary.histograms.items():
            if rest:
                label = subject if kind == "speed" else "".join(rest[1:])
                samples[kind, None if kind == "speed" else subject][label][rest[0]] += count
        return samples

    def merge_samples(self, direction: str, shapes: Iterable[Shape]) -> Sample:
        merged = Sample()
        for shape in shapes:
            for sample in self.samples[direction, shape.id].values():
                merged.update(sample)
        return merged

    @cached_property
    def calibration(self) -> Camera | None:
        return self.history.read_calibration(self.camera, self.end)
