"""The turning-movement count: volumes, peak hours, heavy vehicles, and the crossings' users."""

from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise, product
from typing import NamedTuple

import numpy as np
from markupsafe import Markup
from numpy.lib.stride_tricks import sliding_window_view

from barreleye.analytics.catalog import BLOCK_SECONDS
from barreleye.analytics.counting import select_arms
from barreleye.analytics.coverage import OK
from barreleye.analytics.intervals import HOUR
from barreleye.analytics.study.arms import TURNS, Junction
from barreleye.analytics.study.data import (
    BICYCLES,
    COMPLETE_COVERAGE,
    MOTOR_VEHICLES,
    PEDESTRIANS,
    CameraData,
    divide_or_none,
)
from barreleye.analytics.tables import CountTable, Series
from barreleye.analytics.time_axis import format_interval
from barreleye.reports.charts import render_bar_chart
from barreleye.reports.document import Column, Metric, Section, Table, format_duration, format_time
from barreleye.reports.junction import render_junction
from barreleye.structures.classes import is_class

_MAX_ARMS, _MAX_DIAGRAM_ARMS, _MAX_PAGE_ROWS, _MAX_PAGE_COLUMNS = 12, 6, 100, 24
_MIN_VEHICLE_FRACTION = 0.1  # of the zone entries; fewer are false detections among people
_TIME_COLUMNS = Column("start", "time"), Column("end", "time")


class _Peak(NamedTuple):
    """A peak hour, whose four quarters start at `index` in the table of 15-minute intervals."""

    name: str
    index: int  # type: ignore[assignment]

    def select_quarters(self, values: np.ndarray) -> np.ndarray:
        return values[self.index : self.index + 4]


def is_junction(data: CameraData) -> bool:
    """Return whether the camera's zones are arms, which vehicles enter and are tracked between."""
    arms = select_arms(data.camera.shapes)
    labels = [label for label in data.labels if is_class(label, "vehicle", "bike")]
    vehicle_count, total = (
        sum(data.get_total(Series("zone", arm.name, "enter"), classes) or 0 for arm in arms)
        for classes in (labels, None)
    )
    is_tracked = data.totals.get_seconds(OK)[0] > 0
    return is_tracked and len(arms) <= _MAX_ARMS and vehicle_count > _MIN_VEHICLE_FRACTION * total


class TurningCount:
    """The section of a camera for which `is_junction` holds."""

    def __init__(self, data: CameraData) -> None:
        self._data, arms = data, select_arms(data.camera.shapes)
        self._arms = [arm.name for arm in arms]
        self._junction = Junction(arms, data.calibration, [path for _, path in data.paths])
        ranks, turns = {turn: rank for rank, turn in enumerate(TURNS)}, self._junction.turns
        self._movements = [
            Series("movement", origin, arm)
            for origin in self._arms
            for arm in sorted(self._arms, key=lambda a: ranks.get(turns.get((origin, a), ""), 2.5))
        ]
        self._movements += [  # the archived counts of zones that are no longer arms
            s for s in data.totals.labels if s.kind == "movement" and s not in self._movements
        ]
        self._unassigned = [Series("zone", arm, "unassigned") for arm in self._arms]
        self._vehicles = data.select_labels(MOTOR_VEHICLES)
        self._heavy = [label for label in self._vehicles if is_class(label, "bus", "truck")]
        # A class that stands for all vehicles does not tell which are heavy.
        self._has_classes = not any(is_class("car", v) and is_class("bus", v) for v in data.labels)
        self._quarters = data.build_interval_table(BLOCK_SECONDS)
        self._warnings: list[str] = []
        self._peaks, self._daily_peaks = self._find_peaks()

    def build_section(self) -> Section:
        data, movements = self._data, self._movements
        total = self._count_vehicles(movements)
        metrics = [
            Metric("motor vehicles with a movement", total),
            Metric("heavy vehicles", self._compute_heavy_fraction(movements), "percent"),
            Metric("unassigned motor vehicles", self._count_vehicles(self._unassigned)),
        ]
        for peak in self._peaks:
            name, start, _, volume, _, factor, _ = self._describe_peak(peak)
            metrics += [
                Metric(f"{name} hour starts", start, "time"),
                Metric(f"{name} hour volume", volume),
                Metric(f"{name} hour factor", factor, "ratio"),
            ]
        if any(s[1:] not in self._junction.turns for s in movements):
            self._warnings.append(
                "The zones' geometry does not tell left from right for every movement, so those "
                "are named by their zones."
            )
        chart = render_bar_chart(
            f"Motor vehicles with a movement, each {data.axis.unit}",
            data.axis.labels,
            {"vehicles": _sum_values(data.chart_table, movements, self._vehicles).tolist()},
            self._get_coverage(data.chart_table).tolist(),
        )
        tables = [self._build_approaches(), self._build_movements(), self._build_crossings()]
        tables = [*self._build_peak_tables(), *tables, *self._build_interval_tables()]
        figures = [*self._render_diagrams(), chart]
        return Section("Turning-movement count", metrics, self._warnings, figures, tables)

    def _get_coverage(self, table: CountTable) -> np.ndarray:
        return np.min([table.get_coverage(Series("movement", a, a)) for a in self._arms], axis=0)

    def _get_turn(self, movement: Series) -> str:
        return self._junction.turns.get(movement[1:], f"to {movement.direction}")

    def _count_classes(
        self, series: Sequence[Series], labels: Sequence[str], peak: _Peak | None = None
    ) -> int:
        """Return the sum of `series` for the classes `labels`, in `peak` or in the whole period."""
        if peak is None:
            return int(_sum_values(self._data.totals, series, labels)[0])
        return int(peak.select_quarters(_sum_values(self._quarters, series, labels)).sum())

    def _count_vehicles(self, series: Sequence[Series], peak: _Peak | None = None) -> int:
        return self._count_classes(series, self._vehicles, peak)

    def _compute_heavy_fraction(
        self, series: Sequence[Series], peak: _Peak | None = None
    ) -> float | None:
        heavy_count = self._count_classes(series, self._heavy, peak) if self._has_classes else None
        return divide_or_none(heavy_count, self._count_vehicles(series, peak))

    def _find_peaks(self) -> tuple[list[_Peak], list[_Peak]]:
        """Return the peak hours of the whole period, and those of each day."""
        table, clock = self._quarters, self._data.clock
        if (seconds := self._data.end - self._data.start) < COMPLETE_COVERAGE * HOUR:
            self._warnings.append(
                f"The video spans {format_duration(seconds)}, which is too short for a peak hour."
            )
            return [], []
        is_complete = self._get_coverage(table) >= COMPLETE_COVERAGE
        is_complete &= np.abs(np.diff(table.edges) - BLOCK_SECONDS) < 1e-3
        volumes = _sum_values(table, self._movements, self._vehicles)
        is_hour, hourly = (
            sliding_window_view(np.r_[values, 0, 0, 0], 4) for values in (is_complete, volumes)
        )
        is_hour, hourly = is_hour.all(axis=1), hourly.sum(axis=1)
        names, days = np.full(len(volumes), "peak"), table.edges[:-1] // (24 * HOUR)
        if clock.is_dated:
            starts = list(map(clock.to_datetime, table.edges[:-1].tolist()))
            names = np.where([start.hour < 12 for start in starts], "AM peak", "PM peak")
            days = np.array([start.toordinal() for start in starts])
        peaks, scores = [], hourly * is_hour
        for name in np.unique(names).tolist():
            index = int((scores * (names == name)).argmax())
            if not (scores[index] and names[index] == name):
                self._warnings.append(
                    f"There is no {name} hour: no whole hour has both coverage and traffic."
                )
                continue
            peaks.append(_Peak(name, index))
            if hourly[names == name].max() > scores[index]:
                self._warnings.append(
                    f"An hour with incomplete coverage had more traffic than the {name} hour."
                )
        runs = groupby(np.flatnonzero(scores).tolist(), lambda i: (days[i], str(names[i])))
        return peaks, [_Peak(key[1], max(run, key=scores.__getitem__)) for key, run in runs]

    def _describe_peak(self, peak: _Peak) -> tuple:
        volumes = peak.select_quarters(_sum_values(self._quarters, self._movements, self._vehicles))
        start, end = map(self._data.clock.to_time, self._quarters.edges[peak.index :: 4][:2])
        volume, highest = int(volumes.sum()), int(volumes.max())
        heavy_fraction = self._compute_heavy_fraction(self._movements, peak)
        return peak.name, start, end, volume, highest, volume / (4 * highest), heavy_fraction

    def _build_peak_tables(self) -> Iterator[Table]:
        columns = [Column("hour", "text"), *_TIME_COLUMNS, Column("motor vehicles")]
        columns += Column("peak 15 minutes"), Column("PHF", "ratio"), Column("heavy", "percent")
        if self._peaks:
            yield Table("Peak hours", columns, list(map(self._describe_peak, self._peaks)))
        if len(self._daily_peaks) > len(self._peaks):
            rows = list(map(self._describe_peak, self._daily_peaks))
            yield Table("Peak hours by day", columns, rows, in_page=len(rows) <= 14)

    def _build_approaches(self) -> Table:
        columns = [Column("arm", "text"), Column("entering"), Column("leaving")]
        columns += Column("heavy", "percent"), Column("unassigned")
        for name, _ in self._peaks:
            columns += Column("entering", group=name), Column("PHF", "ratio", name)
            columns.append(Column("heavy", "percent", name))
        rows = []
        for arm, unassigned in zip(self._arms, self._unassigned, strict=True):
            entering = [movement for movement in self._movements if movement.name == arm]
            leaving = [movement for movement in self._movements if movement.direction == arm]
            row = [arm, self._count_vehicles(entering), self._count_vehicles(leaving)]
            row += self._compute_heavy_fraction(entering), self._count_vehicles([unassigned])
            for peak in self._peaks:
                volumes = peak.select_quarters(
                    _sum_values(self._quarters, entering, self._vehicles)
                )
                row += int(volumes.sum()), divide_or_none(volumes.sum(), 4 * volumes.max())
                row.append(self._compute_heavy_fraction(entering, peak))
            rows.append(row)
        note = "Motor vehicles. An unassigned track was seen in this arm only, and has no movement."
        return Table("Approaches", columns, rows, note)

    def _build_movements(self) -> Table:
        labels = self._data.labels
        columns = [Column(name, "text") for name in ("from", "to", "turn")]
        columns += Column("total", group=MOTOR_VEHICLES), Column("heavy", "percent", MOTOR_VEHICLES)
        columns += [Column(name, group=MOTOR_VEHICLES) for name, _ in self._peaks]
        columns += [Column(label, group="class") for label in labels]
        rows = [
            (
                *names,
                self._count_vehicles(series),
                self._compute_heavy_fraction(series),
                *(self._count_vehicles(series, peak) for peak in self._peaks),
                *(self._count_classes(series, [label]) for label in labels),
            )
            for names, series in (
                *(((*s[1:], self._get_turn(s)), [s]) for s in self._movements),
                (("all", "", ""), self._movements),
            )
        ]
        return Table("Movements", columns, rows)

    def _build_crossings(self) -> Table:
        data, users = self._data, (PEDESTRIANS, BICYCLES)
        crossings = [(("arm", arm), [Series("zone", arm, "enter")]) for arm in self._arms]
        crossings += [
            (("line", line.name), [Series("line", line.name, d) for d in ("in", "out")])
            for line in data.list_shapes("line")
        ]
        cells = list(product(users, [None, *self._peaks]))
        columns = [Column("kind", "text"), Column("name", "text")]
        columns += [Column(peak.name if peak else "total", group=user) for user, peak in cells]
        rows = [
            (
                *names,
                *(
                    self._count_classes(series, data.select_labels(user), peak)
                    for user, peak in cells
                ),
            )
            for names, series in crossings
        ]
        note = (
            "Those who entered an arm's zone, or crossed a line in either direction. "
            "A class that the run did not detect is 0."
        )
        return Table("Pedestrians and bicycles", columns, rows, note)

    def _build_interval_tables(self) -> Iterator[Table]:
        data, movements = self._data, self._movements
        columns = [Column(self._get_turn(s), group=s.name) for s in movements]
        columns += Column("total"), Column("unassigned"), Column("coverage", "percent")

        def list_rows(table: CountTable, labels: Sequence[str]) -> list[tuple]:
            coverage = self._get_coverage(table)
            cells = [table.list_cells(movement, labels) for movement in movements]
            for series in (movements, self._unassigned):
                values = _sum_values(table, series, labels)
                cells.append(np.where((values > 0) | (coverage > 0), values, None).tolist())  # type: ignore[call-overload]
            return list(zip(*cells, coverage.tolist(), strict=True))

        interval = data.period.select_sheet_interval(len(columns))
        table = data.build_interval_table(interval)
        times = pairwise(map(data.clock.to_time, table.edges.tolist()))
        rows = [(*t, *row) for t, row in zip(times, list_rows(table, self._vehicles), strict=True)]
        note = f"Motor vehicles from each arm, each {format_interval(interval)}."
        in_page = len(rows) <= _MAX_PAGE_ROWS and len(columns) <= _MAX_PAGE_COLUMNS
        yield Table("Turning counts", [*_TIME_COLUMNS, *columns], rows, note, in_page)

        def iter_class_rows(table: CountTable) -> Iterator[tuple]:
            times = pairwise(map(data.clock.to_time, table.edges.tolist()))
            by_class = (list_rows(table, [label]) for label in data.labels)
            for bounds, *rows in zip(times, *by_class, strict=True):
                yield from ((*bounds, n, *row) for n, row in zip(data.labels, rows, strict=True))

        interval = data.period.select_sheet_interval(len(columns) * len(data.labels))
        yield Table(
            "Turning counts by class",
            [*_TIME_COLUMNS, Column("class", "text"), *columns],
            iter_class_rows(data.build_interval_table(interval)),
            f"Movements from each arm, each {format_interval(interval)}.",
            in_page=False,
        )

    def _render_diagrams(self) -> Iterator[Markup]:
        data, junction = self._data, self._junction
        if not len(junction.bearings) == len(self._arms) <= _MAX_DIAGRAM_ARMS:
            return
        for peak in (*self._peaks, None):
            caption = "Motor vehicles, whole period"
            if peak:
                start = format_time(data.clock.to_time(self._quarters.edges[peak.index]))
                caption = f"Motor vehicles, {peak.name} hour from {start}"
            volumes = {s[1:]: self._count_vehicles([s], peak) for s in self._movements}
            yield render_junction(caption, junction.bearings, volumes, junction.drives_on_left)


def _sum_values(table: CountTable, series: Sequence[Series], labels: Sequence[str]) -> np.ndarray:
    zeros = np.zeros(len(table.edges) - 1, int)
    return sum((table.get_values(item, labels) for item in series), zeros)
