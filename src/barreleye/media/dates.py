"""The start times that recorders write into file and directory names."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from pathlib import PurePosixPath
from typing import Literal, NamedTuple

from barreleye.errors import BarreleyeError, require_choice

DATE_ORDERS = ("dmy", "mdy", "ymd")

_MAX_DEPTH = 8  # directories above a file that may hold its date; Dahua's recorders use 7
# Each pattern has three groups, and the orders in which they can be read.
_YEAR_FIRST = r"(20\d\d)[-_./Y ]?(\d\d)[-_./M ]?(\d\d)D?(?=(?:\d\d|\d{4}|\d{6}|\d{9})?(?!\d))"
_DATE_PATTERNS = (
    (_YEAR_FIRST, ("ymd",)),
    (r"(20\d\d)[-_./](\d\d?)[-_./](\d\d?)(?!\d)", ("ymd",)),
    (r"(\d\d?)[-_.](\d\d?)[-_.](20\d\d)(?!\d)", ("dmy", "mdy")),
    (r"(\d\d)(\d\d)(20\d\d)(?=(?:\d{6})?(?!\d))", ("dmy", "mdy")),
)
_SHORT_YEAR_PATTERNS = (
    (r"(\d\d)-(\d\d)-(\d\d)(?=[-_T ]\d\d[-_.:]\d\d[-_.:]\d\d(?!\d))", DATE_ORDERS),
    (r"(\d\d)(\d\d)(\d\d)(?=[-_T ]\d{6}(?!\d))", DATE_ORDERS),
)
_FILE_NAME = r"(?=[^/]*$)"
_TIME_SUFFIX = (
    r"(?!\d)(?:[ _]?(?P<half>[AaPp])[Mm](?![A-Za-z]))?"
    r"(?:[ _]?(?P<utc>Z|UTC|GMT)(?![A-Za-z]))?"
    r"(?P<offset>(?(utc)[-+]\d\d?(?:[-:]?[03]0|45)?|[-+](?:0\d|1[0-4]):?(?:[03]0|45))(?!\d))?"
)
_SEPARATED_TIME = (
    r"(?<!\d)(?P<hour>\d\d?)(?:(?P<separator>[-_.: ])|h)(?P<minute>\d\d)"
    r"(?(separator)(?P=separator)|m)(?P<second>\d\d)s?(?:[-.](?P<fraction>\d{6}|\d{3}))?"
)
_COMPACT_TIME = r"(?P<hour>\d\d)(?P<minute>\d\d)(?P<second>\d\d)(?:\.?(?P<fraction>\d{3}))?"
_FRIGATE_TIME = r"^/(?P<hour>\d\d)/[^/]+/(?P<minute>\d\d)\.(?P<second>\d\d)$"
# Patterns for the text after the date, each with whether it could also be a sequence number.
_TIME_PATTERNS = (
    (_FRIGATE_TIME, False),
    (rf"^[-_T ]?{_FILE_NAME}{_COMPACT_TIME}{_TIME_SUFFIX}", False),
    (_FILE_NAME + _SEPARATED_TIME + _TIME_SUFFIX, False),
    (r"^/?(?P<hour>\d\d)H?/(?P<minute>\d\d)[-_.M](?P<second>\d\d)(?!\d)", False),
    (rf"(?<!\d){_FILE_NAME}{_COMPACT_TIME}{_TIME_SUFFIX}", True),
    (rf"^[-_T /]?{_FILE_NAME}(?P<hour>\d\d)[-_.:h]?(?P<minute>\d\d){_TIME_SUFFIX}", True),
    (r"^/(?P<hour>\d\d)/(?P<minute>\d\d)$", True),
)
_UNIX_TIME = re.compile(r"(?<![\dA-Za-z])(1[4-9]\d{8})(?:\.?(\d{3}|\d{6}|\d{9}))?(?![\dA-Za-z])")


class StartTime(NamedTuple):
    """The start of a recording. `time` is naive if its time zone is unknown.

    `is_uncertain` is true if the value could also be a sequence number or the time of an export.
    """

    time: datetime
    origin: Literal["name", "directory", "tag"]
    is_uncertain: bool = False


def parse_start_times(
    paths: Sequence[str], date_order: str | None = None
) -> list[StartTime | None]:
    """Return the start time in each of one camera's `paths`, or None where there is none.

    An ambiguous date is read in `date_order`, or else in the only order that fits all `paths`.

    >>> parse_start_times(["gate/2026-03-31_09-00-00.mp4"])[0].time
    datetime.datetime(2026, 3, 31, 9, 0)
    """
    if date_order is not None:
        require_choice("--date-order", date_order, DATE_ORDERS)
    readings = [_parse_path(PurePosixPath(path.replace("\\", "/"))) for path in paths]
    common_orders = set(DATE_ORDERS).intersection(
        *(by_order for by_order in readings if by_order.keys() - {"ymd"})
    )
    start_times = []
    for path, by_order in zip(paths, readings, strict=True):
        orders = by_order.keys() & {date_order} or by_order.keys() & common_orders or by_order
        candidates = {by_order[order]: order for order in sorted(orders)}
        if len(candidates) > 1:
            choices = " or ".join(
                f"{start.time.day} {start.time:%B %Y} (--date-order {order})"
                for start, order in candidates.items()
            )
            raise BarreleyeError(f"{path}: the date is ambiguous: it is {choices}")
        start_times.append(next(iter(candidates), None))
    return start_times


def _parse_path(path: PurePosixPath) -> dict[str, StartTime]:
    """Return the start time by date order: from the name if possible, else with directories."""
    name = path.stem
    if readings := _parse_text(name, _DATE_PATTERNS):
        return readings
    for depth in range(1, min(len(path.parts), _MAX_DEPTH + 1)):
        if readings := _parse_text("/".join([*path.parts[-depth - 1 : -1], name]), _DATE_PATTERNS):
            return readings
    if match := _UNIX_TIME.search(name):
        start = datetime.fromtimestamp(float(f"{match[1]}.{match[2] or 0}"), UTC)
        if start < datetime.now(UTC):
            return {"ymd": StartTime(start, "name", is_uncertain=True)}
    return _parse_text(name, _SHORT_YEAR_PATTERNS) or {
        order: start._replace(origin="directory")
        for order, start in _parse_text(path.parent.name, _DATE_PATTERNS).items()
    }


def _parse_text(text: str, patterns: Sequence[tuple[str, Sequence[str]]]) -> dict[str, StartTime]:
    for pattern, orders in patterns:
        for match in re.finditer(rf"(?<!\d){pattern}", text):
            dates = dict(_iter_dates(match.groups(), orders))
            if dates and (parsed := _parse_time(text[match.end() :])):
                time_of_day, is_uncertain = parsed
                return {
                    order: StartTime(datetime.combine(day, time_of_day), "name", is_uncertain)
                    for order, day in dates.items()
                }
    return {}


def _iter_dates(fields: Sequence[str], orders: Sequence[str]) -> Iterator[tuple[str, date]]:
    """Yield each valid reading of the three `fields`. A two-digit year is not in the future."""
    for order in orders:
        year, month, day = (int(fields[order.index(letter)]) for letter in "ymd")
        with suppress(ValueError):
            if year > 99 or 2000 + year <= datetime.now(UTC).year:
                yield order, date(2000 + year % 100, month, day)


def _parse_time(text: str) -> tuple[time, bool] | None:
    """Return the time of day in the `text` after a date, and whether it is uncertain."""
    for pattern, is_uncertain in _TIME_PATTERNS:
        if match := re.search(pattern, text):
            fields = match.groupdict()
            hour, minute, second = (
                int(fields.get(key) or 0) for key in ("hour", "minute", "second")
            )
            if half := fields.get("half"):
                hour = hour % 12 + (12 if half in "Pp" else 0)
            microsecond = int((fields.get("fraction") or "").ljust(6, "0"))
            with suppress(ValueError):
                zone = UTC if pattern == _FRIGATE_TIME else _parse_zone(fields)
                return time(hour, minute, second, microsecond, zone), is_uncertain
    return None


def _parse_zone(fields: dict[str, str]) -> tzinfo | None:
    if not (offset := fields.get("offset")):
        return UTC if fields.get("utc") else None
    digits = re.sub(r"\D", "", offset)
    hours, minutes = (digits, "0") if len(digits) <= 2 else (digits[:-2], digits[-2:])
    duration = timedelta(hours=int(hours), minutes=int(minutes))
    return timezone(-duration if offset[0] == "-" else duration)
