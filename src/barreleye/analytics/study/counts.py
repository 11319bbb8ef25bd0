"""The sections that any camera can have: its scene, lines, zones and speeds."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from barreleye.analytics.catalog import BACKGROUND_SIZE, read_background
from barreleye.analytics.coverage import FAULTS, LOW_FRAME_RATE, OK
from barreleye.analytics.study.data import CameraData, Sample, divide_or_none, get_road_user
from barreleye.analytics.study.distributions import (
    describe_sample,
    render_durations,
    render_histogram,
)
from barreleye.analytics.tables import Series
from barreleye.analytics.time_axis import format_interval
from barreleye.camera.layout import Layout
from barreleye.geometry.letterbox import compute_fitted_size
from barreleye.reports.charts import render_bar_chart
from barreleye.reports.document import Column, Metric, Section, Table, format_duration
from barreleye.reports.tracking import Scene, render_scene

DURATION_COLUMNS = [Column(name, "seconds") for name in ("mean", "median", "85th percentile")]

_KMH, _MPH = 3.6, 3600 / 1609.344  # per meter per second


def build_overview(data: CameraData, is_illustrated: bool, media: bool) -> Section:
    """Return the period and its faults and, if `is_illustrated`, the trajectories and heat map."""
    camera, totals, section = data.camera, data.totals, Section("Overview")
    for fault, text in FAULTS.items():
        if seconds := totals.get_seconds(fault)[0]:
            section.warnings.append(f"For {format_duration(seconds)}, {text}.")
    if not (covered_seconds := float(totals.get_seconds(OK, LOW_FRAME_RATE)[0])):
        section.warnings.append(
            "This camera has no usable video in the period, so nothing is known."
        )
        return section
    section.metrics = [
        Metric("start", data.clock.to_time(data.start), "time"),
        Metric("end", data.clock.to_time(round(data.end)), "time"),
        Metric("usable video", covered_seconds, "seconds"),
        Metric("coverage", min(covered_seconds / (data.end - data.start), 1), "percent"),
    ]
    if not camera.shapes:
        section.warnings.append("No line, zone or bay is drawn, so nothing is counted.")
    if is_illustrated and camera.size:
        size = compute_fitted_size(camera.size, BACKGROUND_SIZE)
        scale = np.divide(size, camera.size)
        layout = Layout._make(
            {s.name: s.points * scale for s in data.list_shapes(kind) if s.points is not None}
            for kind in ("line", "zone", "bay")
        )
        background = read_background(data.history.database, camera.id) if media else None
        paths = [points * scale for _, points in data.paths]
        scene = Scene(size, layout, background)
        section.figures = render_scene(scene, f"camera{camera.id}", paths, data.summary.heat)
    return section


def build_lines(data: CameraData) -> Section:
    section, rows, table = Section("Lines"), [], data.chart_table
    for line in data.list_shapes("line"):
        directions = {d: Series("line", line.name, d) for d in ("in", "out")}
        values = {name: table.get_values(series).tolist() for name, series in directions.items()}
        caption, coverage = (
            f"{line.name}, each {data.axis.unit}",
            table.get_coverage(directions["in"]),
        )
        section.figures.append(
            render_bar_chart(caption, data.axis.labels, values, coverage.tolist(), show_totals=True)
        )
        rows += [(*series[1:], *_list_class_totals(data, series)) for series in directions.values()]
    if rows:
        columns = [Column("line", "text"), Column("direction", "text"), *_list_class_columns(data)]
        note = "In is the direction of the line's arrow in the overview."
        section.tables.append(Table("Lines", columns, rows, note))
    return section


def _list_class_columns(data: CameraData) -> list[Column]:
    return [Column("total"), *(Column(label, group="class") for label in data.labels)]


def _list_class_totals(data: CameraData, series: Series) -> list[int | None]:
    return [data.get_total(series), *(data.get_total(series, [label]) for label in data.labels)]


def build_zones(data: CameraData, has_arms: bool) -> Section:
    """Return occupancy and dwell times. With `has_arms`, the turning count has the movements."""
    section, rows, histograms = Section("Zones"), [], data.summary.histograms
    for zone in data.list_shapes("zone"):
        peak, dwell_times = Series("zone", zone.name, "peak"), data.merge_samples("leave", [zone])
        entries = data.get_total(Series("zone", zone.name, "enter"))
        mean = divide_or_none(histograms["occupied", zone.id], histograms["observed", zone.id])
        has_tracks = data.end > (data.camera.tracks_start_time or 0)
        final_count = data.final_occupancy[zone.id] if has_tracks else None
        occupancy = mean, data.get_total(peak), final_count
        rows.append((zone.name, entries, *occupancy, *describe_sample(dwell_times)))
        if has_arms:
            continue
        section.figures.append(
            render_bar_chart(
                f"{zone.name}: peak occupancy, each {data.axis.unit}",
                data.axis.labels,
                {"inside": data.chart_table.get_values(peak).tolist()},
                data.chart_table.get_coverage(peak).tolist(),
            )
        )
        if dwell_times:
            section.figures.append(render_durations(f"{zone.name}: dwell times", dwell_times))
    if rows:
        columns = [Column("zone", "text"), Column("entries"), Column("mean", "ratio", "occupancy")]
        columns += Column("peak", group="occupancy"), Column("at the end", group="occupancy")
        columns += [c._replace(group="dwell time") for c in (Column("visits"), *DURATION_COLUMNS)]
        note = "Dwell times are those of the visits that ended in the period."
        section.tables.append(Table("Zones", columns, rows, note))
    movements = [series for series in data.totals.labels if series.kind == "movement"]
    if movements and not has_arms:
        columns = [Column("from", "text"), Column("to", "text"), *_list_class_columns(data)]
        rows = [(*series[1:], *_list_class_totals(data, series)) for series in sorted(movements)]
        note = "Each track's first zone and last zone."
        section.tables.append(Table("Movements", columns, rows, note))
    return section


def build_speeds(data: CameraData) -> Section:
    section, samples = Section("Speeds"), dict[tuple[str, str], Sample]()
    for line in data.list_shapes("line"):
        for direction in ("in", "out"):
            by_user = defaultdict[str, Sample](Sample)
            for label, sample in data.samples[direction, line.id].items():
                by_user[get_road_user(label) if label else "all"].update(sample)
            samples |= {(f"{line.name}, {direction}", u): by_user[u] for u in sorted(by_user)}
    by_class = data.samples["speed", None]
    samples |= {("whole track", label): by_class[label] for label in sorted(by_class)}
    if not samples:
        return section
    rows: list[tuple] = [(*key, *describe_sample(sample, _KMH)) for key, sample in samples.items()]
    columns = [Column("where", "text"), Column("class", "text"), Column("objects")]
    columns += [Column(column.name, "decimal", "km/h") for column in DURATION_COLUMNS]
    columns.append(Column("85th percentile", "decimal", "mph"))
    note = (
        "At a line, the speed at the crossing. For a whole track, its median speed while it moved. "
        "Objects in queues are included, so these are not free-flow speeds."
    )
    rows = [(*row, row[-1] * _MPH / _KMH) for row in rows]
    section.tables.append(Table("Speeds", columns, rows, note))
    if data.calibration and data.calibration.approximate:
        section.warnings.append("The lens or the tilt is estimated, so speeds are approximate.")
    section.figures = [
        render_histogram(f"{where}: {label}, in km/h", sample, _KMH)
        for (where, label), sample in samples.items()
        if sample.total() >= 10
    ]
    return section


def build_interval_sheet(data: CameraData) -> Table:
    """Return the counts of the lines and zones by interval, for the workbook."""
    selected = [
        (series, label)
        for series, labels in data.totals.labels.items()
        if series.kind in ("line", "zone")
        for label in (None, *sorted(labels if len(data.labels) > 1 and not series.is_peak else ()))
    ]
    interval = data.period.select_sheet_interval(len(selected) + 3)

    def iter_rows() -> Iterator[tuple]:
        table = data.build_interval_table(interval)
        cells = [table.list_cells(s, None if label is None else [label]) for s, label in selected]
        times = pairwise(map(data.clock.to_time, table.edges.tolist()))
        for bounds, *row in zip(times, *cells, table.get_coverage().tolist(), strict=True):
            yield *bounds, *row

    columns = [Column("start", "time"), Column("end", "time")]
    columns += [
        Column(s.direction + (f", {label}" if label else ""), group=f"{s.kind} {s.name}")
        for s, label in selected
    ]
    note = f"Each {format_interval(interval)}. An empty cell had no coverage."
    return Table("Counts", [*columns, Column("coverage", "percent")], iter_rows(), note, False)
