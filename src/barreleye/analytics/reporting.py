"""Writing `counts.csv`, `events.jsonl`, `report.html` and `study.xlsx` from the database alone."""

import heapq
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from operator import itemgetter
from pathlib import Path
from typing import IO

from barreleye.analytics.counts_csv import iter_csv
from barreleye.analytics.history import Day, History
from barreleye.analytics.study.data import CameraData, StudyPeriod
from barreleye.analytics.study.document import build_document
from barreleye.analytics.tables import Series
from barreleye.files import pause_gc, replace_atomically
from barreleye.reports.document import write_document

EVENTS, COUNTS = Path("events.jsonl"), Path("counts.csv")
REPORT, WORKBOOK = Path("report.html"), Path("study.xlsx")


@dataclass
class ReportOutcome:
    """The summary of a report.

    Attributes:
        tracks: The number of tracks of each class.
        events: The number of events.
        counts: The line crossings by camera, line and direction.
        movements: The movements by camera, first arm and last arm.
        unassigned: The tracks that entered an arm and made no movement, by camera and arm.
    """

    tracks: dict[str, int] = field(default_factory=dict)
    events: int = 0
    counts: dict[str, dict[str, dict[str, int]]] = field(default_factory=dict)
    movements: dict[str, dict[str, dict[str, int]]] = field(default_factory=dict)
    unassigned: dict[str, dict[str, int]] = field(default_factory=dict)


def write_reports(
    history: History,
    interval: int,
    start: float,
    end: float,
    paths: Sequence[Path],
    clip: bool = False,
    media: bool = True,
) -> ReportOutcome:
    """Write each of `paths` like the one of this module's files with its suffix.

    Without `media`, the report has no camera image. The other arguments are those of
    `History.iter_days`.
    """
    period = StudyPeriod(history, start, end, interval)
    cameras = {camera.name: CameraData(period, camera) for camera in history.cameras}

    def iter_days(events_file: IO[str] | None) -> Iterator[Day]:
        for day in history.iter_days(
            start, end, interval, lambda c, edges: cameras[c.name].derive_counts(edges), clip
        ):
            period.add_range(day.edges[0], day.edges[-1])
            for name, table in day.tables.items():
                cameras[name].counts.update(table.counts)
            if events_file:
                lines = (cameras[name].format_events() for name in day.tables)
                events_file.writelines(map(itemgetter(1), heapq.merge(*lines, key=itemgetter(0))))
            yield day

    with ExitStack() as stack, pause_gc():
        names = {name.suffix: name for name in (COUNTS, EVENTS, REPORT, WORKBOOK)}
        files = {names[p.suffix]: stack.enter_context(replace_atomically(p)) for p in paths}
        days = iter_days(stack.enter_context(files[EVENTS].open("w")) if EVENTS in files else None)
        if COUNTS in files:
            with files[COUNTS].open("wb") as file:
                file.writelines(iter_csv(history, days))
        deque(days, maxlen=0)
        document = build_document(period, list(cameras.values()), media)
        if REPORT in files:
            write_document(files[REPORT], document)
        if WORKBOOK in files:
            from barreleye.reports.workbook import write_workbook  # only here: it loads slowly

            write_workbook(files[WORKBOOK], document)
    return _build_outcome(list(cameras.values()))


def _build_outcome(cameras: Sequence[CameraData]) -> ReportOutcome:
    tracks = sum((data.track_counts for data in cameras), Counter[str]())
    outcome = ReportOutcome(dict(tracks), sum(data.event_count for data in cameras))
    for data in cameras:
        camera = data.camera.name
        outcome.counts[camera] = {
            line.name: {d: data.get_total(Series("line", line.name, d)) or 0 for d in ("in", "out")}
            for line in data.list_shapes("line")
        }
        for kind, name, direction in data.totals.labels:
            if not (total := data.get_total(Series(kind, name, direction))):
                continue
            if kind == "movement":
                outcome.movements.setdefault(camera, {}).setdefault(name, {})[direction] = total
            elif direction == "unassigned":
                outcome.unassigned.setdefault(camera, {})[name] = total
    return outcome
