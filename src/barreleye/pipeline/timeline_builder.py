"""Grouping sources into timelines, and putting each timeline's recordings in time order."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime, tzinfo
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from barreleye.camera.config import CameraConfig
from barreleye.errors import BarreleyeError, format_list
from barreleye.media.dates import StartTime, parse_start_times
from barreleye.media.sources import Source, get_natural_sort_key
from barreleye.media.video import VideoFile
from barreleye.pipeline.timeline import Timeline, TimelineConfig
from barreleye.progress import log

# Uncertain times are rejected if most files start within this fraction of the previous one.
_MIN_SPACING = 0.25


class VideoInfo(NamedTuple):
    """A video's declared duration in seconds, or 0, and its creation time tag."""

    duration: float = 0.0
    creation_time: datetime | None = None


def read_video_info(source: Source) -> VideoInfo | None:
    """Return the metadata of a local video; None for any other source, or if it does not open."""
    if source.kind == "video" and _is_local_file(source):
        with suppress(BarreleyeError), VideoFile(source) as video:
            return VideoInfo(video.duration, video.creation_time)
    return None


def build_timelines(
    by_camera: Mapping[CameraConfig, Sequence[Source]], config: TimelineConfig
) -> list[Timeline]:
    """Return a timeline for each rig camera, or else for each video, stream or image directory.

    The timelines are dated if they are streams, if `config` has a start, or if each has a recording
    with a time in its name, directory or tags.
    """
    timelines = _group_sources(by_camera)
    if any(timeline.sources[0].kind == "stream" for timeline in timelines):
        if config.start:
            raise BarreleyeError("--start is for recordings; a stream has its own clock time")
        for timeline in timelines:
            timeline.is_dated = True
        return timelines
    for timeline in timelines:
        timeline.zone = config.start.tzinfo if config.start else None
        timeline.sources = _remove_duplicates(_sort_by_name(timeline.sources))
        _assign_start_times(timeline, config.date_order)
    _align_timelines(timelines, config.start)
    return timelines


def _group_sources(by_camera: Mapping[CameraConfig, Sequence[Source]]) -> list[Timeline]:
    timelines: dict[str, Timeline] = {}
    for config, sources in by_camera.items():
        is_one_camera = config.name and sum(source.kind == "stream" for source in sources) < 2
        first_track = min(source.track for source in sources)
        for source in sources:
            name = origin = str(Path(source.name).parent if source.kind == "image" else source.name)
            if is_one_camera:
                suffix = f"#{source.track + 1}" if source.track > first_track else ""
                name = f"{config.name}{suffix}"
            if name in timelines and timelines[name].config is not config:
                name = origin  # two cameras of the rig have the same name
            timelines.setdefault(name, Timeline(name, config, [], False)).sources.append(source)
    return list(timelines.values())


def _sort_by_name(sources: list[Source]) -> list[Source]:
    """Sort in natural order, unless the user has put unrelated names in an order of their own."""
    names = [source.name for source in sources]
    if names != sorted(names) and len({re.sub(r"\d+", "0", name) for name in names}) > 1:
        return sources
    return sorted(sources, key=lambda source: get_natural_sort_key(source.name))


def _is_local_file(source: Source) -> bool:
    return not source.is_url and Path(source.location).is_file()


def _remove_duplicates(sources: list[Source]) -> list[Source]:
    """Keep one of the videos that have the same bytes: the file with the shortest name."""
    by_size = defaultdict(list)
    for source in sources:
        if source.kind == "video" and _is_local_file(source):
            by_size[Path(source.location).stat().st_size].append(source)
    duplicates = set()
    for group in (group for size, group in by_size.items() if size and len(group) > 1):
        originals: dict[bytes, Source] = {}
        for source in sorted(group, key=lambda s: (Path(s.location).is_symlink(), len(s.name))):
            with suppress(OSError), Path(source.location).open("rb") as file:
                original = originals.setdefault(hashlib.file_digest(file, "sha1").digest(), source)
                if original is not source:
                    log.warning("Skipped %s: it is a copy of %s.", source.name, original.name)
                    duplicates.add(source)
    return [source for source in sources if source not in duplicates]


def _assign_start_times(timeline: Timeline, date_order: str | None) -> None:
    """Set the Unix `start_times` of `timeline`, and sort its sources by them."""
    sources = timeline.sources
    paths = ["" if s.is_url else str(Path(s.location).absolute()) for s in sources]
    starts = dict(zip(sources, parse_start_times(paths, date_order), strict=True))
    infos = {source: read_video_info(source) for source in sources}
    for source, info in infos.items():
        if info and info.creation_time and starts[source] is None:
            starts[source] = StartTime(info.creation_time, "tag", is_uncertain=True)
    dated = {source: start for source, start in starts.items() if start}
    times = {s: _to_timestamp(start.time, timeline.zone, s) for s, start in dated.items()}
    for source in _find_implausible_times(dated, times, infos):
        del times[source]
    if tagged := [source.name for source in times if dated[source].origin == "tag"]:
        log.warning(
            "%s: dated by the creation time tag, which may be an export's; --start overrides it.",
            format_list(tagged, 3),
        )
    undated = [source for source in sources if source not in times]
    timeline.sources = [*sorted(times, key=times.__getitem__), *undated]
    # Files that share their directory's time, and images that share a second, follow one another.
    repeats = [
        source
        for previous, source in pairwise(timeline.sources[: len(times)])
        if times[source] == times[previous]
        and (source.kind == "image" or dated[source].origin == "directory")
    ]
    if any(source.kind == "image" for source in repeats):
        repeats += [source for source in timeline.sources[1:] if source.kind == "image"]
    timeline.start_times = {source: times[source] for source in times.keys() - set(repeats)}
    _log_assumed_times(timeline, undated, infos)


def _to_timestamp(time: datetime, zone: tzinfo | None, source: Source) -> float:
    """Convert a `time` that may be naive, in `zone` or else in the computer's time zone."""
    time = time if time.tzinfo else time.replace(tzinfo=zone)
    first, second = time.timestamp(), time.replace(fold=1).timestamp()
    if second <= first or not _is_local_file(source):
        return first
    # When daylight saving time ends, an hour repeats. A file is last modified at its end.
    is_second = second <= Path(source.location).stat().st_mtime < 2 * second - first
    return second if is_second else first


def _find_implausible_times(
    starts: Mapping[Source, StartTime],
    times: Mapping[Source, float],
    infos: Mapping[Source, VideoInfo | None],
) -> list[Source]:
    """Return the sources whose uncertain times must be sequence numbers, or those of an export."""
    uncertain = sorted((s for s in starts if starts[s].is_uncertain), key=times.__getitem__)
    early_count = sum(
        times[source] - times[previous] < _MIN_SPACING * (infos[previous] or VideoInfo()).duration
        for previous, source in pairwise(uncertain)
    )
    if early_count and 2 * early_count >= len(uncertain):
        log.warning(
            "%s: ignored the times in their names or tags, by which they would overlap.",
            format_list([source.name for source in uncertain], 3),
        )
        return uncertain
    # Images numbered in a dated directory, such as 2026-03-31/0001.jpg, look like times of day.
    return [s for s in uncertain if s.kind == "image" and starts[s].time.tzinfo is None]


def _log_assumed_times(
    timeline: Timeline, undated: Sequence[Source], infos: Mapping[Source, VideoInfo | None]
) -> None:
    names = [source.name for source in undated if source.kind == "video"]
    if names and timeline.start_times:
        log.warning(
            "%s: no time in the name or tags; placed after the dated files.", format_list(names, 3)
        )
    elif len(names) > 1:
        log.info("%s: the files have no times, so each follows the previous one.", timeline.name)
    for source, following in pairwise(timeline.sources):
        is_unreadable = source.kind == "video" and _is_local_file(source) and not infos[source]
        if is_unreadable and following not in timeline.start_times:
            log.warning(
                "%s does not open, so the times of %s and later files are early by its duration.",
                source.name,
                following.name,
            )


def _align_timelines(timelines: Sequence[Timeline], start: datetime | None) -> None:
    """Shift the start times, so that all timelines are either dated or begin at 0."""
    first_times = {t: min(t.start_times.values()) for t in timelines if t.start_times}
    undated_names = [timeline.name for timeline in timelines if timeline not in first_times]
    is_dated = bool(start) or not undated_names
    if first_times and not is_dated:
        log.warning(
            "%s: no time in the name or tags, so every camera's times count from its first frame.",
            format_list(undated_names, 3),
        )
    earliest_time = min(first_times.values(), default=0.0)
    for timeline in timelines:
        timeline.is_dated = is_dated
        if timeline not in first_times:
            timeline.start_times = {timeline.sources[0]: start.timestamp()} if start else {}
        elif start or not is_dated:
            offset = start.timestamp() - earliest_time if start else -first_times[timeline]
            timeline.start_times = {s: time + offset for s, time in timeline.start_times.items()}
