"""The intervals and labels of a chart over time, for any period from seconds to years."""

from typing import NamedTuple

from barreleye.analytics.history import History
from barreleye.analytics.intervals import DAY, HOUR, MONTH, WEEK, YEAR, Clock
from barreleye.reports.document import format_duration

_INTERVALS = (1, 5, 15, 30, 60, 120, 300, 900, 1800, HOUR, 3 * HOUR, 6 * HOUR, DAY)
_CALENDAR_NAMES = {HOUR: "hour", DAY: "day", WEEK: "week", MONTH: "month", YEAR: "year"}
_MIN_LAST_FRACTION = 0.2  # a shorter last bar would look like a drop, and joins the one before


class TimeAxis(NamedTuple):
    """`interval` is in seconds, and `labels` has the start of each interval between `edges`."""

    interval: int
    edges: list[float]
    labels: list[str]

    @property
    def unit(self) -> str:
        return format_interval(self.interval)


def format_interval(interval: int) -> str:
    return _CALENDAR_NAMES.get(interval) or format_duration(interval)


def select_interval(seconds: float, max_count: int = 56) -> int:
    """Return the shortest round interval that divides `seconds` into at most `max_count`."""
    intervals = (*_INTERVALS, WEEK, MONTH)
    return next((interval for interval in intervals if seconds <= max_count * interval), YEAR)


def plan_axis(
    history: History, start: float, end: float, interval: int, clip: bool = True
) -> TimeAxis:
    """Return the axis from `start` to `end` or, unless `clip`, to the end of its interval."""
    edges = history.plan_edges(start, end, interval)
    if clip:
        is_sliver = len(edges) > 2 and end - edges[-2] < _MIN_LAST_FRACTION * min(interval, DAY)
        edges[-2 if is_sliver else -1 :] = [end]
    return TimeAxis(interval, edges, _format_labels(history.clock, edges, interval))


def _format_labels(clock: Clock, edges: list[float], interval: int) -> list[str]:
    if not clock.is_dated:
        return [clock.format_time(edge) for edge in edges[:-1]]
    seconds = edges[-1] - edges[0]
    if interval < DAY:
        day = "" if seconds <= DAY + HOUR else "%a " if seconds <= WEEK + DAY else "%d %b "
        pattern = day + ("%H:%M:%S" if interval < 60 else "%H:%M")
    else:
        day = "%d %b" if seconds < YEAR - MONTH else "%d %b %Y"
        pattern = {MONTH: "%b %Y", YEAR: "%Y"}.get(interval, day)
    return [clock.to_datetime(edge).strftime(pattern) for edge in edges[:-1]]
