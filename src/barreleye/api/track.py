"""`track`: tracks, events, counts and a report from videos, streams or saved detections."""

import sqlite3
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import chain
from pathlib import Path
from typing import Unpack

from barreleye.analytics.intervals import parse_datetime, parse_interval
from barreleye.analytics.overwrite import open_live_database, read_earlier_outputs, replace_run
from barreleye.analytics.session import SessionConfig, TrackingSink, read_until_video
from barreleye.analytics.tracker import DEFAULT_CONF, LOW_SCORE_FRACTION
from barreleye.api.load import get_camera_configs, load
from barreleye.api.options import DetectorOptions, ShapePoints, expand_options, require_positive
from barreleye.api.stored_names import add_stored_names
from barreleye.api.streams import list_command_sources, open_stream
from barreleye.camera.config import CameraConfig
from barreleye.camera.rig import get_camera_config, read_rig
from barreleye.detectors.registry import ModelLike
from barreleye.errors import BarreleyeError, format_list
from barreleye.files import PathLike, lock_directory
from barreleye.geometry.letterbox import Size, get_image_size
from barreleye.media.sources import Source, SourceLike
from barreleye.media.url_keys import store_key
from barreleye.media.video import read_frames
from barreleye.pipeline.detector import Detector
from barreleye.pipeline.outputs import Outputs
from barreleye.pipeline.replay import SavedStream
from barreleye.pipeline.sinks import JsonlSink, Sink, write_all
from barreleye.pipeline.stream import FrameStream
from barreleye.pipeline.timeline import TimelineConfig
from barreleye.progress import log
from barreleye.signals import handle_stop_signals
from barreleye.storage.database import DATABASE_NAME, Database, convert_database_errors
from barreleye.structures import ClassMatcher

_REPLAY_OPTIONS = {"lens", "mount", "height", "rig", "conf", "classes", "rename"}


@dataclass(frozen=True)
class TrackOutcome:
    """The summary of a `track` run.

    Attributes:
        tracks: The number of tracks of each class.
        counts: The line crossings by camera, line and direction.
        failures: A message for each source that failed.
        movements: The movements by camera, first arm and last arm.
        unassigned: The tracks that entered an arm and made no movement, by camera and arm.
    """

    frames: int
    tracks: dict[str, int]
    events: int
    counts: dict[str, dict[str, dict[str, int]]]
    failures: list[str]
    movements: dict[str, dict[str, dict[str, int]]]
    unassigned: dict[str, dict[str, int]]


@expand_options
def track(
    sources: SourceLike | Iterable[SourceLike],
    output: PathLike,
    *,
    lines: ShapePoints = None,
    zones: ShapePoints = None,
    bays: ShapePoints = None,
    drawn_at: Size | None = None,
    interval: str | float | timedelta = "15m",
    start: str | datetime | None = None,
    date_order: str | None = None,
    frame_rate: float | None = None,
    mot: bool = False,
    model: ModelLike | None = None,
    fps: float | None = None,
    media: bool = True,
    rotate: float = 60.0,
    overwrite: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    ca_file: PathLike | None = None,
    insecure: bool = False,
    **options: Unpack[DetectorOptions],
) -> TrackOutcome:
    """Track and count objects; write the database, tracks, events, counts and a report.

    `conf` is the minimum score that starts a track. Arguments not listed are as for `detect`.

    Args:
        sources: As for `detect`, or the `.jsonl` files that it wrote.
        lines, zones, bays: Lists of (x, y) pixels by name, in addition to the rig's.
        drawn_at: The (width, height) of the frame that those pixels refer to.
        interval: The duration of a row of `counts.csv`: text such as "15m", or seconds.
        start: The wall-clock time of a recording's first frame.
        date_order: "dmy", "mdy" or "ymd", for file names whose date is ambiguous.
        frame_rate: Treat images as a sequence with this many frames per second.
        mot: Also write the tracks in MOTChallenge format.

    >>> barreleye.track("clip.mp4", "out", lines={"door": [(400, 300), (400, 600)]}).counts
    {'clip.mp4': {'door': {'in': 12, 'out': 9}}}
    """
    require_positive(fps=fps, rotate=rotate, frame_rate=frame_rate)
    if str(output) == "-":
        raise BarreleyeError("-o must be a directory, not -, because track writes several files")
    output_directory, interval_seconds = Path(output), parse_interval(interval)
    start_time = parse_datetime(start) if start else None
    cameras = [
        camera.add_shapes(lines, zones, bays, drawn_at) for camera in get_camera_configs(options)
    ]
    sites = read_rig(Path(rig)).sites if (rig := options.get("rig")) else {}
    source_arguments = (
        list(sources)
        if isinstance(sources, Iterable) and not isinstance(sources, str)
        else [sources]
    )
    timeline_config = TimelineConfig(start_time, date_order)
    frames: FrameStream | SavedStream
    if detection_files := _list_detection_files(source_arguments):
        unused = {"model": model, "workers": workers, "scheduler": scheduler}
        frames, conf = _open_replay(
            detection_files, cameras, unused, fps, frame_rate, timeline_config, options
        )
        inputs = [Source("video", str(path), path) for path in detection_files]
        live, failures = False, []
    else:
        inputs = list_command_sources(source_arguments, output_directory, rig, ca_file, insecure)
        if not frame_rate and (
            image_names := [source.name for source in inputs if source.kind == "image"]
        ):
            raise BarreleyeError(
                f"{format_list(image_names, 2)}: images have no timestamps; "
                "add --frame-rate to track them"
            )
        _require_shapes_in_frame(inputs, cameras)
        detector, conf = load_for_tracking(model, options)
        loader = load_worker_detector, model, options
        frames = open_stream(
            detector.replace(cameras=cameras),
            inputs,
            fps,
            frame_rate,
            output_directory,
            media,
            workers,
            scheduler,
            loader,
            timeline_config,
        )
        live, failures = frames.live, frames.failures
    if start_time and any(source.kind == "stream" for source in frames.sources):
        raise BarreleyeError("--start is for recordings; a stream has its own clock time")
    matcher, media = ClassMatcher(options.get("rename")), media and not detection_files
    config = SessionConfig(conf, matcher, interval_seconds, sites, live, media, mot)

    with ExitStack() as stack:
        is_resumed = isinstance(frames, FrameStream) and stack.enter_context(frames.claim())
        outputs = stack.enter_context(closing(Outputs(output_directory, rotate if live else None)))
        session = TrackingSink(outputs, frames.timelines, config)
        sinks: list[Sink] = [session] if detection_files else [session, JsonlSink(outputs)]
        names = [name for sink in sinks for name in sink.names]
        stack.enter_context(lock_directory(output_directory))
        earlier_outputs = [] if live else read_earlier_outputs(output_directory)
        outputs.claim_paths(names, inputs, overwrite or is_resumed)
        stack.enter_context(convert_database_errors(output_directory / DATABASE_NAME))
        stack.enter_context(store_key(output_directory, inputs))
        stop = stack.enter_context(handle_stop_signals())
        items = stack.enter_context(closing(frames.results(stop, "Tracking")))
        # An earlier run is replaced only once this one has video.
        if first_items := read_until_video(items):
            if live:
                database = open_live_database(output_directory)
            else:
                stale = earlier_outputs if overwrite or is_resumed else []
                database = replace_run(output_directory, names, stale, inputs)
            session.open(stack.enter_context(closing(database)))
            try:
                write_all(chain(first_items, items), sinks)
            except BarreleyeError, OSError:
                with suppress(sqlite3.Error, OSError):  # keep the counts so far, if possible
                    session.close()
                raise
    if stop.is_set() and not live:
        log.warning(
            "Stopped after %d frames; the files written so far are valid.", session.frame_count
        )
        raise KeyboardInterrupt
    outcome = session.outcome
    return TrackOutcome(
        session.frame_count,
        outcome.tracks,
        outcome.events,
        outcome.counts,
        failures,
        outcome.movements,
        outcome.unassigned,
    )


def load_for_tracking(model: ModelLike | None, options: DetectorOptions) -> tuple[Detector, float]:
    """Return a detector for tracking, and the minimum score that starts a track.

    The detector also keeps low scores, which continue tracks, unless the model is calibrated. Its
    low scores are mostly clutter, on which tracks would linger and inflate a zone's occupancy.
    """
    detector = load(model, **options)
    conf = detector.config.conf
    fraction = 1 if detector.spec.is_calibrated else LOW_SCORE_FRACTION
    return detector.replace(conf=fraction * conf), conf


def load_worker_detector(model: ModelLike | None, options: DetectorOptions) -> Detector:
    """Return the detector of `load_for_tracking`."""
    return load_for_tracking(model, options)[0]


def _require_shapes_in_frame(sources: Sequence[Source], cameras: Sequence[CameraConfig]) -> None:
    """Validate shapes that have no reference size against each camera's first frame."""
    unchecked = {
        camera
        for camera in cameras
        if not camera.reference_size and (camera.lines or camera.zones or camera.bays)
    }
    for source in sources:
        frame = None
        with suppress(BarreleyeError):  # the error is reported when the source is processed
            if (
                source.kind != "stream"
                and (config := get_camera_config(cameras, source.name)) in unchecked
            ):
                with closing(read_frames(source)) as frames:
                    frame = next(frames, None)
        if frame:
            config.scale_layout(get_image_size(frame.image))
            unchecked.remove(config)


def _list_detection_files(sources: Sequence[object]) -> list[Path]:
    texts = [str(source) for source in sources]
    detection_files = [
        text for text in texts if text.lower().endswith(".jsonl") and "://" not in text
    ]
    if detection_files and len(detection_files) < len(texts):
        raise BarreleyeError("saved detections and other sources need separate commands")
    return list(dict.fromkeys(map(Path, detection_files)))


def _open_replay(
    paths: Sequence[Path],
    cameras: Sequence[CameraConfig],
    other_arguments: Mapping[str, object],
    fps: float | None,
    frame_rate: float | None,
    timeline_config: TimelineConfig,
    options: DetectorOptions,
) -> tuple[SavedStream, float]:
    explicit_names = {
        key for key, value in {**other_arguments, **options}.items() if value is not None
    }
    if unused := [f"--{key}" for key in sorted(explicit_names - _REPLAY_OPTIONS)]:
        log.warning(
            "Saved detections are not detected again, so %s has no effect.", format_list(unused)
        )
    conf = _read_run_conf(paths[0]) if (conf := options.get("conf")) is None else conf
    if not 0 <= conf <= 1:
        raise BarreleyeError(f"--conf must be from 0 to 1, got {conf}")
    classes = options.get("classes") or "all"
    requested_classes = [
        name.strip() for name in (classes.split(",") if isinstance(classes, str) else classes)
    ]
    selected_classes = None if "all" in map(str.casefold, requested_classes) else requested_classes
    matcher = ClassMatcher(options.get("rename"))
    cameras = add_stored_names(cameras, paths)
    return SavedStream(
        paths, cameras, matcher, selected_classes, fps, frame_rate, timeline_config
    ), conf


def _read_run_conf(detections_path: Path) -> float:
    """Return the `conf` of the run of `track` that wrote this file, or else the default."""
    path = detections_path.with_name(DATABASE_NAME)
    with (
        suppress(BarreleyeError, sqlite3.Error),
        closing(Database(path, read_only=True)) as database,
    ):
        if database.read_state("is_live") or detections_path.name in database.read_state(
            "outputs", ()
        ):
            return database.read_state("conf", DEFAULT_CONF)
    return DEFAULT_CONF
