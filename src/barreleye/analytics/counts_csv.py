"""Formatting `counts.csv`."""

import codecs
import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

from barreleye.analytics.catalog import StoredCamera, read_tracked_labels
from barreleye.analytics.history import Day, History
from barreleye.analytics.tables import EPSILON

COLUMNS = ("start", "end", "camera", "kind", "name", "direction", "class", "count", "coverage")


def iter_csv(history: History, days: Iterable[Day]) -> Iterator[bytes]:
    """Yield `counts.csv` in chunks. It has a byte order mark only if Excel needs one."""
    labels = {camera.name: _read_labels(history, camera) for camera in history.cameras}
    names = [*history.sites, *labels, *(label for group in labels.values() for label in group)]
    names += [name for camera in history.cameras for name in camera.shape_names.values()]
    has_corrections = bool(history.database.query("SELECT 1 FROM event_corrections LIMIT 1"))
    header = (*COLUMNS, "raw_count") if has_corrections else COLUMNS
    yield (b"" if "".join(names).isascii() else codecs.BOM_UTF8) + _format_csv([header])
    for edges, tables, sites in days:
        columns = [
            column
            for name, table in tables.items()
            for column in table.list_columns(labels[name], has_corrections)
        ]
        columns += [
            (["", "site", name, "occupancy", ""], *values) for name, values in sites.items()
        ]
        cells = [list(map(_escape_cell, names)) for names, *_ in columns]
        blanks = [None] * (len(edges) - 1)  # sites and faults have no raw count
        values = [list(zip(*(*c, blanks)[1 : len(header) - 6], strict=True)) for c in columns]
        times = list(map(history.clock.format_time, edges))
        for index, bounds in enumerate(pairwise(times)):
            cameras = {n for n in ("", *tables) if _has_rows(history, n, *edges[index : index + 2])}
            yield _format_csv(
                (*bounds, *texts, *rows[index])
                for texts, rows, (names, *_) in zip(cells, values, columns, strict=True)
                if names[0] in cameras and (names[1] != "fault" or rows[index][0])
            )


def _has_rows(history: History, camera: str, start: float, end: float) -> bool:
    """A recording has rows only for its own duration."""
    if history.is_live or not camera:
        return True
    return history.ranges[camera][0] < end and start < history.ranges[camera][1] - EPSILON


def _read_labels(history: History, camera: StoredCamera) -> list[str]:
    query = "SELECT DISTINCT label FROM totals JOIN shapes ON id = shape_id WHERE camera_id = ?"
    published = [label for (label,) in history.database.query(query, camera.id)]
    return published + read_tracked_labels(history.database, camera.id)


def _escape_cell(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{text}" if text.lstrip()[:1] in tuple("=+-@") else text


def _format_csv(rows: Iterable[Sequence]) -> bytes:
    csv.writer(file := io.StringIO()).writerows(rows)
    return file.getvalue().encode(errors="replace")
