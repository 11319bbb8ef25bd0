"""`FrameStream`: reads sources and yields a `FrameResult` per frame, for commands that detect."""

import heapq
import math
from collections import defaultdict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, count
from threading import Event
from typing import NamedTuple

from barreleye.camera.config import CameraConfig, select_positioned
from barreleye.errors import BarreleyeError
from barreleye.media.frame_selection import CandidateFrame, SkippedFrame, iter_candidates
from barreleye.media.images import read_image
from barreleye.media.sources import Source
from barreleye.media.video import Frame, VideoFile, count_frames
from barreleye.pipeline.camera_pipeline import CameraPipeline, RegionDetections, start_detection
from barreleye.pipeline.coverage import CoverageMonitor, FrameSignature
from barreleye.pipeline.detection_rate import DetectionRate
from barreleye.pipeline.detector import Detector
from barreleye.pipeline.live import LiveStream
from barreleye.pipeline.results import FrameResult
from barreleye.pipeline.timeline import Gap, SourceEnd, Timeline, TimelineConfig, assign_timestamps
from barreleye.pipeline.timeline_builder import build_timelines
from barreleye.progress import create_progress_bar, log
from barreleye.threads import prefetch

_PREFETCH_DEPTH = 3  # decoded frames to queue, which smooths out variations in decoding time
_MAX_GROUP_SIZE = 4  # frames that count as one there, if only the last is converted to RGB
_CALIBRATION_IMAGES = 16  # evenly spaced images used to auto-calibrate before detection


StreamItem = FrameResult | Gap | SourceEnd


@dataclass
class _Selection:
    """The adaptive rate of a video, and its skipped frames since the last processed one."""

    rate: DetectionRate = field(default_factory=DetectionRate)
    skipped: list[SkippedFrame] = field(default_factory=list)


class _Candidate(NamedTuple):
    source: Source
    frame: CandidateFrame
    selection: _Selection

    @property
    def time(self) -> float:
        return self.frame.time


_ReadItem = tuple[float, tuple[Timeline, Frame | _Candidate | Gap | SourceEnd]]


class _PendingFrame(NamedTuple):
    """A frame whose inference has started. `wait` blocks until its detections are ready."""

    frame: Frame
    timeline: Timeline
    timestamp: float
    pipeline: CameraPipeline
    wait: Callable[[], list[RegionDetections]]
    selection: _Selection | None


class _Failure(NamedTuple):
    source: Source
    error: BarreleyeError


Step = StreamItem | _Failure


class FrameStream:
    """Decodes `sources` on a background thread, and runs detection on each frame.

    `fps` is the maximum frame rate to process. If `frame_rate` is set, still images are treated as
    a sequence at that rate, and so are the frames of a bare stream such as `.h264`. A failed source
    is skipped and reported in `failures`; if it is the only source, its error is raised.

    With `timeline_config`, the results are for counting: recordings are dated, no moment occurs
    twice, and gaps replace unusable frames. Without it, every frame gives a result.
    Counting without `fps` uses the adaptive rate, and a result lists the frames skipped before it.
    Their images are available only if `keep_images` is true.
    """

    def __init__(
        self,
        detector: Detector,
        sources: Sequence[Source],
        fps: float | None = None,
        frame_rate: float | None = None,
        timeline_config: TimelineConfig | None = None,
        keep_images: bool = False,
    ) -> None:
        self.detector, self.sources, self._keep_images = detector, sources, keep_images
        self._fps, self._frame_rate = fps, frame_rate
        self.live = any(source.kind == "stream" for source in sources)
        if self.live and not all(source.kind == "stream" for source in sources):
            raise BarreleyeError(
                "sources mix live streams and files; pass them in separate commands"
            )
        self.failures: list[str] = []
        self._failed: set[Source] = set()
        self._pipelines: dict[Source | Timeline, CameraPipeline] = {}
        self.by_camera: dict[CameraConfig, list[Source]] = defaultdict(list)
        unmatched = []
        for source in sources:
            try:
                self.by_camera[detector.get_camera_config(source.name)].append(source)
            except BarreleyeError as error:
                unmatched.append((source, error))
        if not self.by_camera:
            raise unmatched[0][1]
        for failure in unmatched:
            self._record_failure(*failure)
        self._is_counting = timeline_config is not None
        self._is_adaptive = self._is_counting and fps is None
        if timeline_config is not None or self.live:
            self.timelines = build_timelines(self.by_camera, timeline_config or TimelineConfig())
        else:
            self.timelines = self._build_undated_timelines()
        self._monitors = {timeline: CoverageMonitor(timeline) for timeline in self.timelines}

    @property
    def positioned_cameras(self) -> list[CameraConfig]:
        """The cameras with a world position, or [] unless at least two positions differ."""
        return select_positioned(self.by_camera)

    def claim(self) -> AbstractContextManager[bool]:
        """Return a context manager that locks the job's state and yields whether it is resuming."""
        return nullcontext(False)

    def results(
        self, stop: Event | None = None, description: str = "Detecting"
    ) -> Generator[StreamItem]:
        """Yield frame results, gaps and end-of-file markers until `stop` is set.

        `description` labels the progress bar.
        """
        stop, total = stop or Event(), None
        if not self.live:
            sources = [source for timeline in self.timelines for source in timeline.sources]
            total = sum(count_frames(source, self._fps) for source in sources)
            _log_guessed_rate(sources if self._frame_rate is None else ())
        with (
            closing(self._iter_live_steps(stop) if self.live else self._iter_steps(stop)) as steps,
            create_progress_bar(description, total) as bar,
        ):
            for step in steps:
                if isinstance(step, _Failure):
                    self._record_failure(*step)
                elif self._is_counting or not isinstance(step, Gap):
                    bar.update(1 + len(step.skipped) if isinstance(step, FrameResult) else 0)
                    yield step
                if isinstance(step, SourceEnd) and step.failure:
                    self._record_failure(step.source, step.failure)
                if stop.is_set() or (self.live and len(self._failed) == len(self.sources)):
                    break

    def _build_undated_timelines(self) -> list[Timeline]:
        """Return a timeline for each camera if they share a world, or else one for all sources."""
        groups = dict(self.by_camera)
        if not self.positioned_cameras:
            groups = {CameraConfig(): [s for s in self.sources if s not in self._failed]}
        return [Timeline(str(c.name), c, sources, False) for c, sources in groups.items()]

    def _merge_timelines[T](
        self, iter_timeline: Callable[[Timeline], Iterable[tuple[float, T]]]
    ) -> Iterator[tuple[float, T]]:
        """Merge by timestamp if the cameras share a world. Otherwise one file is open at a time."""
        iterables = map(iter_timeline, self.timelines)
        if self.positioned_cameras:
            return heapq.merge(*iterables, key=lambda pair: pair[0])
        return chain.from_iterable(iterables)

    def _check_coverage(
        self, item: StreamItem, signature: FrameSignature | None = None
    ) -> Iterable[StreamItem]:
        if not self._is_counting or isinstance(item, SourceEnd) or item.timeline is None:
            return [item]
        monitor = self._monitors[item.timeline]
        return (
            monitor.check_gap(item)
            if isinstance(item, Gap)
            else monitor.check_frame(item, signature)
        )

    def _iter_live_steps(self, stop: Event) -> Generator[Step]:
        stream = LiveStream(
            self.detector,
            self.timelines,
            self._fps,
            is_strict=True,
            is_counting=self._is_counting,
        )
        with closing(stream.results(stop)) as items:
            for item in items:
                yield item
                assert item.timeline is not None
                [source] = item.timeline.sources
                if isinstance(item, FrameResult):
                    # A failed stream may reconnect with a frame size that matches its lens.
                    self._failed.discard(source)
                elif item.reason == "failed":
                    yield _Failure(source, BarreleyeError(item.message))

    def _iter_steps(self, stop: Event) -> Generator[Step]:
        # Inference on the next frame overlaps fusion of this one.
        # All Python code runs on this thread, since more threads would only contend for the GIL.
        pending: deque[_PendingFrame | Step] = deque()
        with closing(self._iter_pending()) as items:
            for item in items:
                pending.append(item)
                if len(pending) > 1:
                    yield from self._finish_frame(pending.popleft())
        for item in pending:
            yield from self._finish_frame(item)

    def _iter_pending(self) -> Generator[_PendingFrame | Step]:
        calibrate_on_images(self.detector, chain(*self.by_camera.values()))
        read_items = _group_by_required_frame(self._merge_timelines(self._read_timeline))
        with closing(prefetch(read_items, _PREFETCH_DEPTH)) as groups:
            for timestamp, (timeline, item) in chain.from_iterable(groups):
                if isinstance(item, Frame | _Candidate):
                    try:
                        if pending := self._select_frame(item, timeline, timestamp):
                            yield pending
                    except BarreleyeError as error:
                        yield Gap(timeline, timestamp, "failed", str(error))
                        yield _Failure(item.source, error)
                    continue
                if isinstance(item, SourceEnd):
                    self._pipelines.pop(item.source, None)
                elif item.reason == "ended":
                    self._pipelines.pop(timeline, None)
                yield item

    def _read_timeline(self, timeline: Timeline) -> Iterator[_ReadItem]:
        read_source = partial(self._read_source, image_numbers=count())
        for timestamp, item in assign_timestamps(timeline, read_source):
            yield timestamp, (timeline, item)

    def _read_source(
        self, source: Source, image_numbers: Iterator[int]
    ) -> Iterator[Frame | _Candidate | SourceEnd]:
        """Yield the frames of `source` until it fails, then its `SourceEnd`."""
        duration, failure = 0.0, None
        try:
            if source.kind == "image":
                number, duration = next(image_numbers), 1 / (self._frame_rate or 1)
                frame = Frame(source, read_image(source.location))
                yield (
                    frame._replace(number=number, time=number * duration)
                    if self._frame_rate
                    else frame
                )
            else:
                with VideoFile(source, self._frame_rate) as video:
                    duration = video.duration  # if it is truncated, the next file still follows it
                    for item in self._read_video(video):
                        duration = max(duration, video.end)
                        yield item
                        if source in self._failed:
                            break
                    else:
                        duration = video.end
        except BarreleyeError as error:
            failure = error
        yield SourceEnd(source, failure, duration)

    def _read_video(self, video: VideoFile) -> Iterator[Frame | _Candidate]:
        if not self._is_adaptive:
            return video.iter_frames(self._fps)
        selection, frames = _Selection(), iter_candidates(video, not self._keep_images)
        return (_Candidate(video.source, frame, selection) for frame in frames)

    def _select_frame(
        self, item: Frame | _Candidate, timeline: Timeline, timestamp: float
    ) -> _PendingFrame | None:
        """Start inference on `item`, unless the adaptive rate skips it."""
        if isinstance(item, Frame):
            return self._start_frame(item, timeline, timestamp)
        source, (number, time, _, _, read_skipped), selection = item
        if (image := selection.rate.select_image(item.frame)) is None:
            reader = read_skipped if self._keep_images else None
            selection.skipped.append(SkippedFrame(number, time, reader))
            return None
        finished, selection.skipped = replace(selection), []
        return self._start_frame(Frame(source, image, number, time), timeline, timestamp, finished)

    def _start_frame(
        self,
        frame: Frame,
        timeline: Timeline,
        timestamp: float,
        selection: _Selection | None = None,
    ) -> _PendingFrame:
        source, image = frame.source, frame.image
        if source.kind == "image":
            pipeline = self.detector.get_pipeline(image, source.name)
        else:
            # A counted camera keeps its calibration across files, so ground positions do not jump.
            key = timeline if self._is_counting else source
            pipeline = self._pipelines.get(key) or self.detector.feed(source.name)
            self._pipelines[key] = pipeline
        wait = start_detection([pipeline], [image])
        return _PendingFrame(frame, timeline, timestamp, pipeline, wait, selection)

    def _finish_frame(self, item: _PendingFrame | Step) -> Iterable[Step]:
        if not isinstance(item, _PendingFrame):
            return [item] if isinstance(item, _Failure) else self._check_coverage(item)
        frame, timeline, timestamp, pipeline, wait, selection = item
        try:
            [detections] = wait()
            objects, camera = pipeline.fuse_regions(detections), detections.camera
            result = pipeline.build_result(
                frame, objects, camera, timeline, timestamp, pipeline.config
            )
        except BarreleyeError as error:
            gaps = self._check_coverage(Gap(timeline, timestamp, "failed", str(error)))
            return [*gaps, _Failure(frame.source, error)]
        if selection:
            selection.rate.add_detections(frame.time or 0, result.objects)
            result = replace(result, skipped=selection.skipped)
        return self._check_coverage(result)

    def _record_failure(self, source: Source, error: BarreleyeError) -> None:
        """Record and log a source's first error, or raise it if there is only one source."""
        message = str(error) if source.name in str(error) else f"{source.name}: {error}"
        if len(self.sources) == 1:
            raise BarreleyeError(message) from None
        if source not in self._failed:
            self._failed.add(source)
            self.failures.append(message)
            log.error("Skipped %s", message)


def _group_by_required_frame(items: Iterable[_ReadItem]) -> Iterator[list[_ReadItem]]:
    """Group the frames that may be skipped with the next item, to be prefetched together."""
    group = []
    for read_item in items:
        group.append(read_item)
        is_optional = isinstance(item := read_item[1][1], _Candidate) and item.frame.image is None
        if not is_optional or len(group) == _MAX_GROUP_SIZE:
            yield group
            group = []


def _log_guessed_rate(sources: Iterable[Source]) -> None:
    """Warn for the first video without timestamps, whose frame rate is a header's or a default."""
    for source in sources:
        if source.kind == "video" and not source.is_url:
            with suppress(BarreleyeError), VideoFile(source) as video:
                if video.is_bare:
                    log.warning(
                        "%s has no timestamps; assuming %g fps. --frame-rate sets the rate.",
                        source.name,
                        video.rate,
                    )
                    return


def calibrate_on_images(
    detector: Detector,
    sources: Iterable[Source],
    resolve_source: Callable[[Source], Source] = lambda source: source,
) -> None:
    """Calibrate on a sample of the still images, so that the first benefits from later ones.

    `resolve_source` maps a source to one whose path can be opened in this process.
    """
    image_sources = [
        source
        for source in sources
        if source.kind == "image"
        and detector.config.needs_tilt_estimate(detector.get_camera_config(source.name))
    ]
    if len(image_sources) < 2:
        return
    stride = math.ceil(len(image_sources) / _CALIBRATION_IMAGES)
    for source in image_sources[::stride]:
        with suppress(BarreleyeError):  # the detection pass reports the error
            image = read_image(resolve_source(source).location)
            detector.get_pipeline(image, source.name).calibrate(image)
