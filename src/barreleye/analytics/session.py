"""A run of `track`: each camera's recorder, and the files that its results go to."""

import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import chain, count
from pathlib import Path

from barreleye.analytics.birdseye import BirdsEyeSink
from barreleye.analytics.catalog import read_camera, register_cameras, resolve_sites, save_sites
from barreleye.analytics.coverage import FAULTS
from barreleye.analytics.event_lines import serialize_event
from barreleye.analytics.events import Event
from barreleye.analytics.history import History
from barreleye.analytics.interpolation import FrameInterpolator
from barreleye.analytics.intervals import Clock
from barreleye.analytics.lookahead import LIVE_DELAY, RECORDING_DELAY, LookAhead
from barreleye.analytics.overlay import Overlay
from barreleye.analytics.recorder import FLUSH_SECONDS, CameraRecorder, open_handover
from barreleye.analytics.recount import read_segments
from barreleye.analytics.reporting import (
    COUNTS,
    EVENTS,
    REPORT,
    WORKBOOK,
    ReportOutcome,
    write_reports,
)
from barreleye.camera.config import select_positioned
from barreleye.camera.layout import Site
from barreleye.datasets.detections import format_mot_lines
from barreleye.files import write_file
from barreleye.media.sources import Source
from barreleye.pipeline.outputs import Outputs
from barreleye.pipeline.results import FrameResult
from barreleye.pipeline.sinks import Sink
from barreleye.pipeline.stream import StreamItem
from barreleye.pipeline.timeline import Gap, Timeline
from barreleye.storage.database import DATABASE_NAME, Database
from barreleye.structures import ClassMatcher

TRACKS = Path("tracks.jsonl")
_MIN_REFRESH_SECONDS = 60.0  # between rewrites of a live run's CSV and report
_MAX_REFRESH_LOAD = 0.05  # the fraction of the time that those may take


@dataclass(frozen=True)
class SessionConfig:
    """The arguments of `track`. `conf` is the minimum score that starts a track."""

    conf: float
    matcher: ClassMatcher
    interval: int
    sites: Mapping[str, Site]
    live: bool
    media: bool
    mot: bool


@dataclass
class _Camera:
    recorder: CameraRecorder
    overlay: Overlay
    lookahead: LookAhead
    mot_path: Path | None = None  # of the open file
    track_frames: FrameInterpolator = field(default_factory=FrameInterpolator)
    video_frames: FrameInterpolator = field(default_factory=FrameInterpolator)


class TrackingSink(Sink):
    """Tracks each of `timelines` into a database, and writes `track`'s files. Call `open` first."""

    def __init__(
        self, outputs: Outputs, timelines: Sequence[Timeline], config: SessionConfig
    ) -> None:
        self._outputs, self._timelines, self._config = outputs, timelines, config
        self._clock = Clock(timelines[0].is_dated, timelines[0].zone)
        self._video_paths = dict(_iter_video_paths([s for t in timelines for s in t.sources]))
        configs = [timeline.config for timeline in timelines]
        positioned = select_positioned(configs)
        if len(configs) == 1 and (
            configs[0].height or (configs[0].pose and configs[0].pose.position)
        ):
            positioned = configs
        self._birdseye = positioned and BirdsEyeSink(
            outputs, positioned, config.matcher, config.media
        )
        video_paths = list(dict.fromkeys(self._video_paths.values()))
        self.names = [TRACKS, EVENTS, COUNTS, REPORT, WORKBOOK, Path(DATABASE_NAME)]
        self.names += self._birdseye.names if self._birdseye else []
        self.names += video_paths if config.media else []
        self.names += map(_get_mot_path, video_paths) if config.mot else []
        self.frame_count, self.draws, self.outcome = 0, config.media, ReportOutcome()
        self._cameras: dict[Timeline, _Camera] = {}
        self._changed: set[CameraRecorder] = set()
        self._report_paths: list[Path] = []
        self._executor, self._refresh = ThreadPoolExecutor(1), Future[None]()
        self._refresh.set_result(None)
        self._start_time, self._flush_time = time.time(), time.monotonic()
        self._refresh_time = self._flush_time + _MIN_REFRESH_SECONDS

    def open(self, database: Database) -> None:
        config, timelines = self._config, self._timelines
        self._database, self._handover = database, open_handover(database)
        self._ids = register_cameras(database, {t.name: str(t.sources[0].name) for t in timelines})
        self._sites = resolve_sites(config.sites, {t.name: t.config.name for t in timelines})
        save_sites(database, self._sites)
        states = {"is_live": config.live, "conf": config.conf, "interval": config.interval}
        database.save_states(states | {"time zone": self._clock.to_json()})

    def write(self, result: FrameResult) -> None:
        assert result.timeline
        camera = self._get_camera(result.timeline)
        recorder = camera.recorder
        tracked, events = recorder.update(result)
        delayed = replace(tracked, skipped=[s._replace(read_image=None) for s in result.skipped])
        self._write_tracks(
            camera, camera.lookahead.push(delayed, recorder.tracker.backfill, recorder.time)
        )
        for frame in camera.video_frames.fill_frames(tracked) if self._config.media else ():
            self._outputs.write_video_frame(
                self._video_paths[result.source], camera.overlay.draw(frame), frame.time or 0
            )
        if self._birdseye:
            self._birdseye.write(replace(tracked, camera=recorder.tracker.plane.camera))
        self.frame_count += 1 + len(result.skipped)
        self._record_events(recorder, events)

    def finish_source(self, source: Source) -> None:
        if source.kind != "image" and source.name in self._video_paths:
            self._outputs.close_file(self._video_paths[source.name])

    def handle_gap(self, gap: Gap) -> None:
        camera = self._get_camera(gap.timeline)
        now = time.time() if self._config.live else gap.timestamp
        self._record_events(camera.recorder, camera.recorder.handle_gap(gap, now))
        self._write_tracks(camera, camera.lookahead.flush())
        if gap.reason == "ended" and camera.mot_path:
            self._outputs.close_file(camera.mot_path)

    def close(self) -> None:
        cameras = list(map(self._get_camera, self._timelines))
        for camera in cameras:
            self._record_events(camera.recorder, camera.recorder.finish())
        self.flush()
        for camera in cameras:
            self._write_tracks(camera, camera.lookahead.flush())
        if self._birdseye:
            self._birdseye.close()
        self._executor.shutdown()
        self._write_reports()
        if self._config.live and not self.outcome.events:
            write_file(self._outputs.resolve_path(EVENTS), "")

    def flush(self) -> None:
        """Store what the recorders have collected."""
        with self._database.begin_transaction() as db:
            for recorder in self._changed:
                recorder.write_changes(db)
        while self._changed:
            self._changed.pop().clear_changes()
        self._flush_time = time.monotonic()

    def _get_camera(self, timeline: Timeline) -> _Camera:
        if timeline not in self._cameras:
            config, id = self._config, self._ids[timeline.name]
            recorder = CameraRecorder(
                self._database,
                id,
                timeline.config,
                config.conf,
                config.matcher,
                self._handover,
                config.media,
            )
            recorder.is_counting = config.live or config.media
            lookahead = LookAhead(LIVE_DELAY if config.live else RECORDING_DELAY, config.conf)
            self._cameras[timeline] = _Camera(recorder, Overlay(recorder), lookahead)
        return self._cameras[timeline]

    def _record_events(self, recorder: CameraRecorder, events: Sequence[Event]) -> None:
        """A stream's events are written at once, and a recording's from the database at the end."""
        self._changed.add(recorder)
        if time.monotonic() - self._flush_time > FLUSH_SECONDS:
            self.flush()
        if not self._config.live:
            return
        for event in events:
            self._outputs.write_record(EVENTS, serialize_event(event, self._clock))
        if self._refresh.done() and time.monotonic() > self._refresh_time:
            self._refresh.result()
            self._refresh = self._executor.submit(self._write_reports)

    def _write_tracks(self, camera: _Camera, results: Sequence[FrameResult]) -> None:
        for result in chain.from_iterable(map(camera.track_frames.fill_frames, results)):
            self._outputs.write_line(TRACKS, result.to_json())
            if self._config.mot:
                path = _get_mot_path(self._video_paths[result.source])
                if camera.mot_path and camera.mot_path != path:
                    self._outputs.close_file(camera.mot_path)
                camera.mot_path = path
                self._outputs.write_line(path, format_mot_lines(result.frame, result.objects))

    def _write_reports(self) -> None:
        config, begin = self._config, time.monotonic()
        names = [COUNTS, REPORT, WORKBOOK] + ([] if config.live else [EVENTS])
        self._report_paths = self._report_paths or list(map(self._outputs.resolve_path, names))
        cameras = [read_camera(self._database, self._ids[t.name]) for t in self._timelines]
        history = History(self._database, cameras, self._sites, self._clock)
        first_time, end = history.start_time, history.end_time
        if config.live:  # this run only; a stream's first frames can be dated before its start
            first_times = (c.recorder.start_time for c in list(self._cameras.values()))
            first_time, end = min(self._start_time, *first_times), max(end, time.time())
        start = self._clock.get_bounds(first_time, config.interval)[0]
        if history.start_time < first_time and any(
            segment.has_frames
            for camera in cameras
            for segment in read_segments(self._database, camera.id, start, first_time)
        ):
            start = first_time  # the previous run's files have the rest of this interval
        self.outcome = write_reports(
            history, config.interval, start, end, self._report_paths, media=config.media
        )
        period = min(max(config.interval, _MIN_REFRESH_SECONDS), 5 * _MIN_REFRESH_SECONDS)
        self._refresh_time = begin + max(period, (time.monotonic() - begin) / _MAX_REFRESH_LOAD)


def read_until_video(items: Iterator[StreamItem]) -> list[StreamItem]:
    """Return `items` up to the first frame, usable or not; [] if there is none."""
    first_items = []
    for item in items:
        first_items.append(item)
        if isinstance(item, FrameResult) or (isinstance(item, Gap) and item.reason in FAULTS):
            return first_items
    return []


def _iter_video_paths(sources: Sequence[Source]) -> Iterator[tuple[str, Path]]:
    """Yield each source's name and its annotated video. A directory's images share one."""
    paths: dict[str, Path] = {}
    used_paths: set[Path] = set()
    for source in sources:
        name, is_image = str(source.name), source.kind == "image"
        if (key := str(Path(name).parent) if is_image else name) not in paths:
            base = Path(Path(key).absolute().name or "pictures") if is_image else source.output
            stem = base.name if is_image else base.stem or "stream"
            candidates = (base.parent / f"{stem}{f'-{n}' if n > 1 else ''}.mp4" for n in count(1))
            paths[key] = next(path for path in candidates if path not in used_paths)
            used_paths.add(paths[key])
        yield name, paths[key]


def _get_mot_path(video_path: Path) -> Path:
    return Path("mot", video_path.with_suffix(".txt"))
