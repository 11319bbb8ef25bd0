"""The lines of `events.jsonl`: one at a time for a stream, and in bulk for a recount."""

import json
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from operator import mod

import numpy as np

from barreleye.analytics.catalog import BLOCK_SECONDS
from barreleye.analytics.counting import OUT
from barreleye.analytics.coverage import Segment
from barreleye.analytics.events import Event, Record, iter_events
from barreleye.analytics.intervals import Clock
from barreleye.geometry.letterbox import Size

_LEADING_KEYS = ("source", "frame", "time", "track")
_TRAILING_KEYS = ("dwell", "speed", "foot")
_KEY_COLUMNS = ["shape_id", "direction", "origin_id", "label"]


def serialize_event(event: Event, clock: Clock) -> Record:
    """Return the record in `events.jsonl`. That of a dated file also has `clock`."""
    is_stream = clock.is_dated and abs(event.time - event.timestamp) < 1
    record = event.to_record(is_stream)
    if clock.is_dated and not is_stream:
        record["clock"] = clock.to_datetime(event.timestamp).isoformat("T", "milliseconds")
    return record


def format_events(
    rows: np.ndarray,
    names: Mapping[int, str],
    segments: Iterable[Segment],
    size: Size,
    clock: Clock,
) -> Iterator[tuple[float, str]]:
    """Yield the timestamp and the JSON line of each of the counted `EVENT`s in `rows`.

    The records equal those of `iter_events` and `serialize_event`, which take five times as long.
    """
    if not len(rows):
        return
    segments = sorted((s for s in segments if s.has_frames), key=lambda segment: segment.start_time)
    starts = [segment.start_time - 1e-3 for segment in segments]
    indices = (np.searchsorted(starts, rows["time"], "right") - 1).clip(0)
    properties = np.array([(s.time_offset, s.frame_offset, *s.size) for s in segments])[indices].T
    sources = np.array([json.dumps(segment.source) for segment in segments], object)[indices]
    timestamps, is_stream = rows["time"], clock.is_dated & (np.abs(properties[0]) < 1)
    times, clocks = np.empty(len(rows), object), np.full(len(rows), "", object)
    times[~is_stream] = [round(t, 3) for t in (timestamps - properties[0])[~is_stream].tolist()]
    times[is_stream] = [f'"{text}+00:00"' for text in _format_times(timestamps[is_stream])]
    blocks = timestamps // BLOCK_SECONDS  # a time zone's offset does not change within one
    for block in np.unique(blocks[~is_stream]).tolist() if clock.is_dated else ():
        start, mask = clock.to_datetime(block * BLOCK_SECONDS), (blocks == block) & ~is_stream
        offset, suffix = start.utcoffset().total_seconds(), f"{start:%:z}"  # type: ignore[union-attr]
        clocks[mask] = [f',"clock":"{t}{suffix}"' for t in _format_times(timestamps[mask] + offset)]

    @cache
    def build_template(has_value: bool, *key: object) -> str:
        """Return the %-format of the events whose `_KEY_COLUMNS` are `key`."""
        row = rows[:1].copy()
        row[_KEY_COLUMNS] = key
        record = next(iter_events(row, names, segments, size)).to_record()
        fields = {k: v for k, v in record.items() if k not in _LEADING_KEYS + _TRAILING_KEYS}
        kind = json.dumps(fields.pop("event"))
        shared = json.dumps(fields, separators=(",", ":"))[1:-1].replace("%", "%%")
        value_name = "speed" if row["direction"][0] <= OUT else "dwell"
        value = f',"{value_name}":%.2f' if has_value else "%.0s"  # the latter prints nothing
        head = f'"source":%s,"frame":%d,"time":%s,"event":{kind},"track":%d'
        return f'{{{head},{shared}{value},"foot":[%.1f,%.1f]%s}}\n'

    has_values = rows["value"] >= 0
    keys = (rows[name].tolist() for name in _KEY_COLUMNS)
    templates = map(build_template, has_values.tolist(), *keys, strict=True)
    frames = (rows["frame"].round() - properties[1]).clip(0).astype(int)
    x, y = rows["x"] * properties[2] / size[0], rows["y"] * properties[3] / size[1]
    columns = sources, frames, times, rows["track"], rows["value"]
    values = zip(*(column.tolist() for column in (*columns, x, y, clocks)), strict=True)
    yield from zip(timestamps.tolist(), map(mod, templates, values, strict=True), strict=True)


def _format_times(timestamps: np.ndarray) -> list[str]:
    """Return ISO 8601 in UTC with no offset, truncated to milliseconds as `isoformat` does."""
    milliseconds = (timestamps * 1e6).round().astype(np.int64) // 1000
    return list(map(bytes.decode, milliseconds.astype("datetime64[ms]").astype("S23").tolist()))
