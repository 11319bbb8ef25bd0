"""The parking study: the bays' utilization, turnover and durations."""

from itertools import pairwise

import numpy as np

from barreleye.analytics.counting import Shape
from barreleye.analytics.coverage import LOW_FRAME_RATE, OK
from barreleye.analytics.intervals import DAY, HOUR
from barreleye.analytics.recount import BAY_STATES_QUERY, integrate_coverage, read_segments
from barreleye.analytics.study.counts import DURATION_COLUMNS
from barreleye.analytics.study.data import CameraData, divide_or_none
from barreleye.analytics.study.distributions import describe_sample, render_durations
from barreleye.analytics.study.visitors import HOUR_LABELS, average_hours
from barreleye.analytics.tables import BAY_PEAK, Series
from barreleye.camera.ground_plan import project_to_plan
from barreleye.reports.charts import render_bar_chart
from barreleye.reports.document import Column, Metric, Section, Table
from barreleye.reports.tracking import render_bay_plan

_MAX_PAGE_BAYS = 60  # with more, the page has the plan, and only the workbook lists them


def build_parking(data: CameraData) -> Section:
    section, bays = Section("Parking"), data.list_shapes("bay")
    if not bays:
        return section
    period, axis, database = data.period, data.axis, data.history.database
    hour_edges = period.list_edges(HOUR)
    times = np.union1d(hour_edges, axis.edges).clip(data.start, data.end)
    segments = read_segments(database, data.camera.id, data.start, data.end)
    bounds = np.unique(
        [data.start, data.end, *(t for s in segments for t in (s.start_time, s.end_time))]
    )
    covered = integrate_coverage(segments, (OK, LOW_FRAME_RATE), bounds)
    rows: list[tuple] = []
    totals = np.zeros((2, len(times)))  # cumulative seconds: taken, and known
    for bay in bays:
        changes = [
            row[:2] for row in database.query(BAY_STATES_QUERY, bay.id, data.start, data.end)
        ]
        states = np.array([state for _, state in changes], str)
        # In covered time, a bay's seconds grow at a constant rate between its changes.
        steps = np.interp([*(time for time, _ in changes), data.end], bounds, covered)
        seconds = np.array(
            [
                np.interp(
                    np.interp(times, bounds, covered),
                    steps,
                    np.r_[0, np.cumsum(np.diff(steps) * mask)],
                )
                for mask in (states == "taken", states != "unknown")
            ]
        )
        totals += seconds
        taken, known = (seconds[:, -1] - seconds[:, 0]).tolist()
        arrivals = data.get_total(Series("bay", bay.name, "taken"))
        statistics = describe_sample(data.merge_samples("freed", [bay]))
        final_state = changes[-1][1] if changes else "unknown"
        rows.append((bay.name, final_state, divide_or_none(taken, known), arrivals, *statistics))

    def integrate_states(edges: list[float]) -> np.ndarray:
        """Return the (2, N) seconds that bays were taken and known in each interval."""
        return np.diff([np.interp(edges, times, total) for total in totals])

    [taken], [known] = integrate_states([data.start, data.end]).tolist()
    arrivals, durations = sum(row[3] or 0 for row in rows), data.merge_samples("freed", bays)
    section.metrics = [
        Metric("bays", len(bays)),
        Metric("utilization", divide_or_none(taken, known), "percent"),
        Metric("most bays taken at once", data.get_total(BAY_PEAK)),
        Metric("arrivals", arrivals),
        Metric("turnover: arrivals per bay", arrivals / len(bays), "ratio"),
        Metric("mean duration", describe_sample(durations)[1], "seconds"),
        Metric("median duration", describe_sample(durations)[2], "seconds"),
    ]
    if known > DAY * len(bays):
        section.metrics.insert(5, Metric("turnover per day", arrivals * DAY / known, "ratio"))
    if all(bay.points is not None for bay in bays):
        section.figures.append(render_bay_plan(_project_bays(data, bays), [r[2] for r in rows]))
    percentages = [divide_or_none(100 * a, b) for a, b in integrate_states(axis.edges).T.tolist()]
    caption, coverage = f"Utilization in %, each {axis.unit}", data.chart_table.get_coverage()
    section.figures.append(
        render_bar_chart(caption, axis.labels, {"%": percentages}, coverage.tolist())
    )
    hourly = integrate_states(hour_edges)
    if data.clock.is_dated and data.end - data.start > DAY:
        means = average_hours(period, 100 * hourly[0] / hourly[1].clip(1e-9), hourly[1], "day")
        caption, is_known = "Utilization in %, by hour of the day", [m is not None for m in means]
        section.figures.append(render_bar_chart(caption, HOUR_LABELS, {"%": means}, is_known))
    if durations:
        section.figures.append(render_durations("Parking durations", durations))

    columns = [Column("bay", "text"), Column("at the end", "text")]
    columns += Column("utilization", "percent"), Column("arrivals")
    columns += [c._replace(group="duration") for c in (Column("stays"), *DURATION_COLUMNS)]
    note = "Durations are those of the stays that ended in the period."
    section.tables.append(Table("Bays", columns, rows, note, len(bays) <= _MAX_PAGE_BAYS))
    table = data.build_table(hour_edges)
    arrivals_by_hour = np.sum([table.get_values(Series("bay", b.name, "taken")) for b in bays], 0)
    hours = [
        (*pair, divide_or_none(*seconds), peak, count if count or fraction else None, fraction)
        for pair, seconds, peak, count, fraction in zip(
            pairwise(map(data.clock.to_time, hour_edges)),
            hourly.T.tolist(),
            table.list_cells(BAY_PEAK),
            arrivals_by_hour.tolist(),
            table.get_coverage().tolist(),
            strict=True,
        )
    ]
    columns = [Column("start", "time"), Column("end", "time"), Column("utilization", "percent")]
    columns += Column("most bays taken"), Column("arrivals"), Column("coverage", "percent")
    section.tables.append(Table("Parking by hour", columns, hours, in_page=1 < len(hours) <= 25))
    return section


def _project_bays(data: CameraData, bays: list[Shape]) -> dict[str, np.ndarray]:
    """Return the bays from above, with y down; or as in the image, if that is not possible."""
    pixels = {bay.name: np.asarray(bay.points) for bay in bays}
    if not (camera := data.calibration) or camera.second:
        return pixels
    plans = {name: project_to_plan(camera, points) for name, points in pixels.items()}
    if not all(is_on_ground for _, is_on_ground in plans.values()):
        return pixels
    return {name: np.c_[points.real, -points.imag] for name, (points, _) in plans.items()}
