"""The totals and the charts of the HTTP API."""

import math
import time
from collections import defaultdict

import numpy as np

from barreleye.analytics.catalog import StoredCamera
from barreleye.analytics.events import Record
from barreleye.analytics.history import History
from barreleye.analytics.intervals import DAY, HOUR, WEEK
from barreleye.analytics.tables import DIRECTIONS_BY_KIND, Series
from barreleye.analytics.time_axis import TimeAxis, plan_axis, select_interval
from barreleye.reports.charts import render_bar_chart
from barreleye.service.count_cache import CountCache, Totals

RANGES = {"hour": HOUR, "day": DAY, "week": WEEK}
_MIN_BARS, _MAX_BARS = 16, 60  # more than the minimum only if there are counts for them
_MIN_CHART_WIDTH, _CHART_PADDING, _MIN_GROUP_WIDTH = 340, 16, 9  # pixels
_CHART_NAMES = {"enter": "entered", "leave": "left"}
_DIRECTIONS = DIRECTIONS_BY_KIND["line"]


class ChartGrid:
    """The charts of `history`: one for each line, each zone and each camera's bays.

    They fill a `width` in pixels; with 0, they have their values, but are not rendered.
    """

    def __init__(self, history: History, width: int = 0) -> None:
        self._history = history
        self._groups: dict[tuple[StoredCamera, str, str], list[str]] = defaultdict(list)
        for camera in history.cameras:
            for shape in camera.shapes:
                name = "Bays" if shape.kind == "bay" else shape.name
                self._groups[camera, shape.kind, name].append(shape.name)
        self._column_count = max(min(len(self._groups), width // _MIN_CHART_WIDTH), 1)
        self._width = width and max(width // self._column_count - _CHART_PADDING, 200)

    def select_interval(self, seconds: float) -> int:
        max_count = (self._width - 50) // _MIN_GROUP_WIDTH if self._width else _MAX_BARS
        return select_interval(seconds, min(max_count, _MAX_BARS))

    def build_recent(self, period: str) -> Record:
        """Return the charts of the last hour, day or week."""
        history, now, interval = self._history, time.time(), self.select_interval(RANGES[period])
        earliest = min(history.start_time, now - (_MIN_BARS - 1) * interval)
        start = history.clock.get_bounds(max(earliest, now - RANGES[period] + interval), interval)[
            0
        ]
        axis = plan_axis(history, start, now, interval, clip=False)
        # The last bar is still filling.
        elapsed = np.diff(np.minimum(axis.edges, now - 1)).clip(0.1) / np.diff(axis.edges)
        return self.build(axis, elapsed)

    def build(self, axis: TimeAxis, elapsed: np.ndarray | float = 1) -> Record:
        """Return the counts and coverage by bar. `elapsed` is the fraction of each that is past."""
        tables = {c: self._history.read_table(c, axis.edges) for c in self._history.cameras}
        coverage = {
            camera.name: (table.get_coverage() / elapsed).round(2).clip(0, 1).tolist()
            for camera, table in tables.items()
        }
        series = []
        for (camera, kind, name), names in self._groups.items():
            table, directions = tables[camera], DIRECTIONS_BY_KIND[kind]
            values = {
                _CHART_NAMES.get(direction, direction): np.sum(
                    [table.get_values(Series(kind, shape, direction)) for shape in names], axis=0
                ).tolist()
                for direction in directions
            }
            fractions = np.max(
                [table.get_coverage(Series(kind, n, directions[0])) for n in names], 0
            )
            is_known = (fractions > 0) | np.any(list(values.values()), axis=0)
            record = {"camera": camera.name, "kind": kind, "name": name, "values": values}
            series.append(record | {"known": is_known.tolist()})
            if self._width:
                caption = f"{camera.name}: " * (len(tables) > 1) + f"{name}, each {axis.unit}"
                fractions = (fractions / elapsed).round(2).clip(0, 1).tolist()
                series[-1]["figure"] = render_bar_chart(
                    caption, axis.labels, values, fractions, self._width, show_totals=True
                )
        columns = self._column_count
        return {
            "starts": axis.edges[:-1],
            "series": series,
            "watched": coverage,
            "columns": columns,
        }


def add_totals(status: Record, camera: StoredCamera, history: History, cache: CountCache) -> None:
    """Add the totals of the camera's lines and zones to its `status`."""
    totals = cache.read_totals(camera, -math.inf, math.inf)
    today = cache.read_totals(camera, *history.clock.get_bounds(time.time(), DAY))
    query = "SELECT totals.* FROM totals JOIN shapes ON id = shape_id WHERE camera_id = ?"
    published = Totals({row[:3]: row[3] for row in history.database.query(query, camera.id)})
    status["recounting"] = cache.is_recounting(camera)
    for shape in camera.shapes:
        if shape.kind == "line":
            status["counts"]["lines"][shape.name] = {
                **{
                    direction: _sum_classes(totals, shape.id, direction)
                    for direction in _DIRECTIONS
                },
                "today": {
                    direction: _sum_classes(today, shape.id, direction) for direction in _DIRECTIONS
                },
                "classes": _group_by_class(totals, shape.id),
                "published": _group_by_class(published, shape.id),
            }
        elif shape.kind == "zone":
            status["counts"]["zones"][shape.name] |= {
                "entered": _sum_classes(totals, shape.id, "enter"),
                "published": _sum_classes(published, shape.id, "enter"),
            }


def compute_site_occupancy(site: str, history: History, cache: CountCache) -> int:
    # A video that plays once can be dated slightly ahead of the clock.
    start, occupancy = history.find_last_setpoint(site, now := time.time() + 1e-3)
    for camera, line in history.list_entrances(site):
        totals = cache.read_totals(camera, start, now + DAY)
        occupancy += _sum_classes(totals, line.id, "in") - _sum_classes(totals, line.id, "out")
    return occupancy


def _sum_classes(totals: Totals, shape_id: int, direction: str) -> int:
    return sum(value for key, value in totals.items() if key[:2] == (shape_id, direction))


def _group_by_class(totals: Totals, line_id: int) -> dict[str, dict[str, int]]:
    labels = sorted({label for shape_id, _, label in totals if shape_id == line_id})
    return {label: {d: totals[line_id, d, label] for d in _DIRECTIONS} for label in labels}
