"""Visitors by hour and weekday, against the previous period; and the occupancy of sites."""

import calendar
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple

import numpy as np
from markupsafe import Markup

from barreleye.analytics.counting import Shape
from barreleye.analytics.intervals import DAY, HOUR
from barreleye.analytics.study.data import (
    COMPLETE_COVERAGE,
    CameraData,
    StudyPeriod,
    divide_or_none,
)
from barreleye.analytics.tables import DIRECTIONS_BY_KIND, CountTable, Series
from barreleye.analytics.time_axis import plan_axis, select_interval
from barreleye.reports.charts import render_bar_chart
from barreleye.reports.document import Column, Metric, Section, Table

HOUR_LABELS = [f"{hour:02d}:00" for hour in range(24)]

_MAX_COVERAGE_DIFFERENCE = 0.02  # relative; periods that differ by more are not compared

Entrances = Sequence[tuple[CameraData, Shape]]


class _Hours(NamedTuple):
    """A period's count and coverage for each interval of `StudyPeriod.list_edges(HOUR)`."""

    period: StudyPeriod
    counts: np.ndarray
    coverage: np.ndarray

    @property
    def covered_seconds(self) -> float:
        return float(np.diff(self.period.list_edges(HOUR)) @ self.coverage)

    def compute_means(self, selector: str) -> list[float | None]:
        return average_hours(self.period, self.counts, self.coverage >= COMPLETE_COVERAGE, selector)


def average_hours(
    period: StudyPeriod, values: np.ndarray, weights: np.ndarray, selector: str
) -> list[float | None]:
    """Return the weighted mean of hourly `values` for each hour of the "day" or of the "week"."""
    size, indices = 24 if selector == "day" else 168, period.hour_indices
    weights = weights * (indices >= 0)
    sums, totals = (np.bincount(indices % size, w, size) for w in (values * weights, weights))
    return list(map(divide_or_none, sums.tolist(), totals.tolist(), strict=True))


def _find_previous_period(period: StudyPeriod) -> StudyPeriod:
    """Return the period of the same clock times, the fewest whole days earlier without overlap."""
    clock, bounds = period.clock, [period.start, period.end]
    if clock.is_dated:
        first, last = (clock.to_datetime(time).replace(tzinfo=None) for time in bounds)
        shift = timedelta(math.ceil((last - first) / timedelta(1)))
        start, end = ((t - shift).replace(tzinfo=clock.zone).timestamp() for t in (first, last))
    else:
        start, end = max(2 * period.start - period.end, 0), period.start
    previous = StudyPeriod(period.history, start, end, period.interval)
    previous.add_range(start, end)
    return previous


def _count_hours(period: StudyPeriod, entrances: Entrances, is_previous: bool) -> _Hours:
    edges, counts, coverage = period.list_edges(HOUR), [], []
    for data, shape in entrances:
        if is_previous:
            table = period.history.read_table(replace(data.camera, shapes=[shape]), edges)
        else:
            table = data.build_table(edges)
        series = Series(shape.kind, shape.name, DIRECTIONS_BY_KIND[shape.kind][0])
        counts.append(table.get_values(series))
        coverage.append(table.get_coverage(series))
    return _Hours(period, np.sum(counts, axis=0), np.min(coverage, axis=0))


def build_visitors(title: str, period: StudyPeriod, groups: Mapping[str, Entrances]) -> Section:
    """Return the entries through each of `groups`: a site's lines, or a single line or zone."""
    section, previous_period = Section(title), _find_previous_period(period)
    has_previous = previous_period.end > period.history.start_time
    totals, weekdays, days = [], [], []
    for name, entrances in groups.items():
        hours = _count_hours(period, entrances, False)
        previous = _count_hours(previous_period, entrances, True) if has_previous else None
        previous = previous if previous and previous.covered_seconds else None
        total, change = int(hours.counts.sum()), None
        row: list = [name, total if total or hours.covered_seconds else None, hours.covered_seconds]
        if previous:
            previous_total, seconds = int(previous.counts.sum()), previous.covered_seconds
            if math.isclose(seconds, hours.covered_seconds, rel_tol=_MAX_COVERAGE_DIFFERENCE):
                change = divide_or_none(total - previous_total, previous_total)
            row += previous_total, seconds, change
        totals.append(row + [None] * (6 - len(row)))
        section.metrics.append(Metric(f"entries, {name}", row[1]))
        if change is not None:
            section.metrics.append(Metric(f"against the previous period, {name}", change, "change"))
        if not period.clock.is_dated or not any(m is not None for m in hours.compute_means("day")):
            continue
        series = {"this period": hours.compute_means("day")}
        series |= {"previous period": previous.compute_means("day")} if previous else {}
        coverage = [float(mean is not None) for mean in series["this period"]]
        caption = f"{name}: mean entries by hour of the day"
        section.figures.append(render_bar_chart(caption, HOUR_LABELS, series, coverage))
        week = hours.compute_means("week")
        weekdays += [
            (name, label, *week[hour::24], *(means[hour] for means in series.values()))
            + (None,) * (2 - len(series))
            for hour, label in enumerate(HOUR_LABELS)
            if any(week[hour::24])
        ]
        days += _sum_days(name, hours)
        if period.end - period.start > 2 * DAY:
            section.figures.append(_render_weekdays(name, hours, previous))
    columns = [Column("entrance", "text")]
    for group in ("this period", "previous period"):
        columns += Column("entries", group=group), Column("usable video", "seconds", group)
    dates = period.clock.format_range(previous_period.start, previous_period.end)
    note = "There is no video of the previous period."
    if any(row[3] is not None for row in totals):
        note = (
            f"The previous period is {dates}. "
            "The change is given only if both have as much usable video."
        )
    section.tables.append(Table(title, [*columns, Column("change", "change")], totals, note))
    if not days:
        requirement = "a whole hour of video" if period.clock.is_dated else "video with dates"
        section.warnings.append(f"Entries by hour and weekday need {requirement}.")
        return section
    columns = [Column("entrance", "text"), Column("hour", "text")]
    columns += [Column(name, "decimal") for name in (*calendar.day_abbr, "all days", "previous")]
    note = "The mean entries of the hours with complete coverage. Hours without any are left out."
    section.tables.append(Table(f"{title} by hour", columns, weekdays, note, is_shaded=True))
    columns = [Column("entrance", "text"), Column("day", "time"), Column("weekday", "text")]
    columns += Column("entries"), Column("coverage", "percent")
    section.tables.append(Table(f"{title} by day", columns, days, in_page=False))
    return section


def _sum_days(name: str, hours: _Hours) -> list[tuple]:
    """Return (`name`, start, weekday, entries, coverage) for each day."""
    period = hours.period
    hour_edges, edges = np.array(period.list_edges(HOUR)), period.list_edges(DAY)
    indices = np.searchsorted(edges, hour_edges[:-1], "right") - 1
    counts, seconds = (
        np.bincount(indices, weights, len(edges) - 1)
        for weights in (hours.counts, hours.coverage * np.diff(hour_edges))
    )
    starts, fractions = map(period.clock.to_datetime, edges), seconds / np.diff(edges)
    return [
        (name, start, f"{start:%a}", int(count) if count or fraction else None, fraction)
        for start, count, fraction in zip(starts, counts, fractions.tolist(), strict=False)
    ]


def _render_weekdays(name: str, hours: _Hours, previous: _Hours | None) -> Markup:
    """Return the chart of each weekday's mean entries: the sum of its hours' means."""
    series = {}
    for label, source in (("this period", hours), ("previous period", previous)):
        if source:
            means = np.array(source.compute_means("week"), float).reshape(7, 24)
            is_counted = np.isfinite(means).any(axis=0)  # a camera may be off every night
            sums = means[:, is_counted].sum(axis=1) if is_counted.any() else means[:, 0]
            series[label] = [None if math.isnan(total) else total for total in sums]
    coverage = [float(mean is not None) for mean in series["this period"]]
    caption = f"{name}: mean entries by weekday"
    return render_bar_chart(caption, list(calendar.day_abbr), series, coverage)


def build_site(name: str, period: StudyPeriod, cameras: Sequence[CameraData]) -> Section:
    """Return the occupancy of the site `name`: its entries minus its exits."""
    history, section = period.history, Section(f"Site {name}")
    interval = select_interval(period.end - period.start)
    axis = plan_axis(history, period.start, period.end, interval)
    sheet_edges = period.list_edges(period.select_sheet_interval(5))
    names = {entrance.camera for entrance in history.sites[name].entrances}
    cameras = [data for data in cameras if data.camera.name in names or not names]

    def build_tables(edges: Sequence[float]) -> dict[str, CountTable]:
        return {
            d.camera.name: CountTable(history.database, d.camera, edges, d.entrance_crossings)
            for d in cameras
        }

    end = sheet_edges[-1]
    times, levels = history.trace_occupancy(
        name, build_tables([period.start, end]), period.start, end
    )

    def summarize_occupancy(edges: Sequence[float]) -> tuple[list, list, list]:
        """Return each interval's mean and peak occupancy over its covered time, and coverage."""
        steps = np.union1d(edges, times[(times > edges[0]) & (times < edges[-1])])
        values = levels[np.searchsorted(times, steps[:-1], "right") - 1]
        coverage = history.compute_site_coverage(name, build_tables(steps.tolist()), len(values))
        seconds, firsts = np.diff(steps) * coverage, np.searchsorted(steps, edges[:-1])
        sums, covered = (np.add.reduceat(a, firsts) for a in (values * seconds, seconds))
        peaks = np.maximum.reduceat(np.where(seconds > 0, values, levels.min()), firsts)
        means = list(map(divide_or_none, sums.tolist(), covered.tolist(), strict=True))
        known_peaks = [None if m is None else p for m, p in zip(means, peaks.tolist(), strict=True)]
        return means, known_peaks, (covered / np.diff(edges)).tolist()

    [mean], [peak], _ = summarize_occupancy([period.start, period.end])
    section.metrics = [Metric("mean occupancy", mean, "decimal"), Metric("peak occupancy", peak)]
    if capacity := history.sites[name].capacity:
        section.metrics += [
            Metric("capacity", capacity),
            Metric("peak, of the capacity", divide_or_none(peak, capacity), "percent"),
        ]
    if levels.min() < 0:
        section.warnings.append(
            "There were more exits than entries, so the occupancy is too low. "
            "It starts from 0, and again at each reset."
        )
    means, peaks, coverage = summarize_occupancy(axis.edges)
    caption, series = f"Occupancy, each {axis.unit}", {"peak": peaks, "mean": means}
    section.figures.append(render_bar_chart(caption, axis.labels, series, coverage))
    columns = [Column("site", "text"), Column("start", "time"), Column("mean", "decimal")]
    columns += Column("peak"), Column("coverage", "percent")
    starts = map(period.clock.to_time, sheet_edges)
    rows = ((name, *row) for row in zip(starts, *summarize_occupancy(sheet_edges), strict=False))
    section.tables.append(Table("Site occupancy", columns, rows, in_page=False))
    return section
