"""`LiveStream`: the frame loop for cameras that run in real time."""

import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import batched, cycle
from threading import Event
from typing import NamedTuple

from barreleye.camera.camera import Camera
from barreleye.errors import BarreleyeError, summarize_error
from barreleye.media.player import FilePlayer
from barreleye.media.streams import StreamReader, StreamState, report_unopened
from barreleye.media.video import Frame
from barreleye.pipeline.camera_pipeline import CameraPipeline, RegionDetections, start_detection
from barreleye.pipeline.coverage import CoverageMonitor
from barreleye.pipeline.detection_rate import DetectionRate
from barreleye.pipeline.detector import Detector
from barreleye.pipeline.live_workers import FrameDetections, LiveWorker, WorkerConfig
from barreleye.pipeline.results import FrameResult
from barreleye.pipeline.timeline import Gap, GapReason, Timeline
from barreleye.pipeline.timeline_pipeline import TimelinePipeline
from barreleye.progress import log
from barreleye.structures import Objects
from barreleye.threads import get_cpu_count
from barreleye.urls import redact_urls

_BATCH_SIZE = 4  # cameras per call of a fixed-shape network; more would delay the first's result
_POLL_INTERVAL = 0.2  # seconds
_MIN_SILENCE = 5.0  # seconds without a frame after which a stream is offline
_RETRY_DELAY = 2.0  # seconds between the frames of a camera that fails


class _Feed:
    """The reader, detection rate, pipeline and coverage monitor of one timeline."""

    def __init__(
        self,
        timeline: Timeline,
        reader: StreamReader | FilePlayer,
        detector: Detector,
        rate: DetectionRate | None,
    ) -> None:
        self.timeline, self.reader, self.rate = timeline, reader, rate
        self.pipelines = TimelinePipeline(timeline, detector)
        self.monitor = CoverageMonitor(timeline, is_live=True)
        self.retry_time, self.frame_number, self.step_count = 0.0, -1, 0


class _SubmittedFrame(NamedTuple):
    """A frame that a worker has had since `start_time`, on the monotonic clock."""

    frame: Frame
    pipeline: CameraPipeline
    future: Future[FrameDetections]
    start_time: float


class LiveStream:
    """Runs detection on the latest frame of each of `timelines` in turn, up to `fps` for each.

    Each timeline has one source. A video plays at its own speed: repeatedly if `loop` is true, or
    else once, however slow the detector is. An error on one camera becomes a "failed" gap. If
    `is_strict`, only a `BarreleyeError` does, and it is an error if no stream opens. If
    `is_counting`, gaps replace unusable frames, and without `fps` the rate is adaptive.

    With `workers`, calibration, motion gating, inference and fusion run in worker processes.
    Feedback, bays and coverage stay in this process, where they can be edited.

    Attributes:
        poll_time: The monotonic time at which the loop last polled all cameras, or at which it
            submitted the oldest frame that a worker has not finished.
    """

    def __init__(
        self,
        detector: Detector,
        timelines: Sequence[Timeline],
        fps: float | None = None,
        loop: bool = True,
        *,
        is_strict: bool = False,
        is_counting: bool = True,
        workers: WorkerConfig | None = None,
    ) -> None:
        self.detector, self.timelines, self._fps, self._loop = detector, timelines, fps, loop
        self._is_strict, self._is_counting = is_strict, is_counting
        self._handled_errors = BarreleyeError if is_strict else Exception
        self._workers, self._submitted = workers, dict[_Feed, _SubmittedFrame]()
        self.poll_time = time.monotonic()

    def results(self, stop: Event) -> Generator[FrameResult | Gap]:
        """Yield each timeline's frame results and gaps, until `stop` is set."""
        update_event, warned = Event(), set[StreamReader]()
        with ExitStack() as stack:
            feeds, workers = [], []
            if config := self._workers:
                workers = [
                    stack.enter_context(closing(LiveWorker(config)))
                    for _ in range(config.worker_count)
                ]
            for timeline in self.timelines:
                [source] = timeline.sources
                rate = DetectionRate() if self._is_counting and self._fps is None else None
                is_due = rate.is_due if rate else None
                reader = (
                    StreamReader(source, update_event, self._fps, is_due)
                    if source.kind == "stream"
                    else FilePlayer(source, update_event, self._fps, self._loop, is_due)
                )
                stack.enter_context(reader)
                feeds.append(_Feed(timeline, reader, self.detector, rate))
            streams = [feed.reader for feed in feeds if isinstance(feed.reader, StreamReader)]
            while not stop.is_set():
                update_event.wait(_POLL_INTERVAL)
                update_event.clear()
                if self._is_strict:
                    report_unopened(streams, warned)
                for feed, worker in zip(feeds, cycle(workers), strict=False):
                    yield from self._exchange_frame(feed, worker, update_event)
                if not workers:
                    yield from self._process_feeds(feeds)
                start_times = (submitted.start_time for submitted in self._submitted.values())
                self.poll_time = min(start_times, default=time.monotonic())

    def _process_feeds(self, feeds: Sequence[_Feed]) -> Iterator[FrameResult | Gap]:
        """Process each feed's latest frame.

        The network runs on later cameras, on the other cores, while earlier ones are fused and
        tracked on this thread.
        """
        batch_size = 1 if self.detector.predictor.supports_concurrent_regions else _BATCH_SIZE
        started: deque[Iterator[FrameResult | Gap]] = deque()
        for batch in batched(feeds, batch_size, strict=False):
            frames: dict[_Feed, Frame] = {}
            for feed in batch:
                try:
                    if frame := (yield from self._poll_reader(feed)):
                        frames[feed] = frame
                except self._handled_errors as error:
                    yield from self._fail_feed(feed, error, None)
            if frames:
                started.append(self._start_frames(frames))
            if len(started) > max(1, get_cpu_count() // (2 * batch_size)):
                yield from started.popleft()
        for results in started:
            yield from results

    def _poll_reader(self, feed: _Feed) -> Generator[Gap, None, Frame | None]:
        """Yield the gaps in the feed's video, and return its next frame, if one is due."""
        reader, monitor, status = feed.reader, feed.monitor, feed.reader.status
        has_ended = isinstance(reader, FilePlayer) and reader.has_ended
        frame = reader.take_frame() if time.monotonic() >= feed.retry_time else None
        feed.timeline.skipped_count = reader.skipped_count
        if frame:
            if reader.clock.step_count != feed.step_count:
                feed.step_count = reader.clock.step_count
                log.warning("%s: the computer's clock was changed.", feed.timeline.name)
                yield from monitor.start_gap("clock_step", None)
            elif frame.number <= feed.frame_number:
                yield from monitor.start_gap("loop", reader.timestamp)
            feed.frame_number = frame.number
            return frame
        now = reader.clock.offset + time.monotonic()
        if has_ended:
            yield from monitor.start_gap("ended", None)
        elif status.error_message:
            if isinstance(reader, StreamReader):
                reader.discard_frame()
            reason: GapReason = "refused" if status.state == StreamState.REFUSED else "offline"
            yield from monitor.start_gap(reason, now, redact_urls(status.error_message))
        elif isinstance(reader, StreamReader):
            timeout = max(_MIN_SILENCE, 2 / (self._fps or math.inf), 2 * monitor.period)
            if time.monotonic() - reader.arrival_time > timeout:
                yield from monitor.start_gap("offline", now)
        return None

    def _start_frames(self, frames: dict[_Feed, Frame]) -> Iterator[FrameResult | Gap]:
        """Start inference on `frames` as one batch, and return an iterator that waits for it."""
        try:
            pipelines = [feed.pipelines.get_pipeline(frame.image) for feed, frame in frames.items()]
            wait = start_detection(pipelines, [frame.image for frame in frames.values()])
        except self._handled_errors as error:
            return self._retry_frames(frames, error)
        return self._finish_frames(frames, pipelines, wait)

    def _retry_frames(
        self, frames: dict[_Feed, Frame], error: Exception
    ) -> Iterator[FrameResult | Gap]:
        """Process the `frames` of a failed batch one by one, to find the camera that fails."""
        for feed, frame in frames.items():
            if len(frames) > 1:
                yield from self._start_frames({feed: frame})
            else:
                yield from self._fail_feed(feed, error, frame)

    def _finish_frames(
        self,
        frames: dict[_Feed, Frame],
        pipelines: Sequence[CameraPipeline],
        wait: Callable[[], list[RegionDetections]],
    ) -> Iterator[FrameResult | Gap]:
        try:
            detections = wait()
        except self._handled_errors as error:
            yield from self._retry_frames(frames, error)
            return
        for (feed, frame), pipeline, pending in zip(
            frames.items(), pipelines, detections, strict=True
        ):
            try:
                objects = pipeline.fuse_regions(pending)
                feed.pipelines.store_calibration(frame.image)
                yield from self._build_items(feed, frame, pipeline, objects, pending.camera)
            except self._handled_errors as error:
                yield from self._fail_feed(feed, error, frame)

    def _exchange_frame(
        self, feed: _Feed, worker: LiveWorker, update_event: Event
    ) -> Iterator[FrameResult | Gap]:
        """Finish the frame of `feed` if `worker` is done with it, and then submit the next one."""
        frame = None
        try:
            if submitted := self._submitted.get(feed):
                if not submitted.future.done():
                    return
                frame, pipeline, future, _ = self._submitted.pop(feed)
                objects, camera = future.result()
                conf = pipeline.detector_config.conf
                objects = pipeline.apply_feedback(objects, frame.image, camera, pipeline.mask, conf)
                yield from self._build_items(feed, frame, pipeline, objects, camera)
            if frame := (yield from self._poll_reader(feed)):
                pipeline = feed.pipelines.get_pipeline(frame.image)
                pipeline.reset_if_resized(frame.image)
                future = worker.submit_frame(feed.timeline, frame.image)
                future.add_done_callback(lambda _: update_event.set())
                self._submitted[feed] = _SubmittedFrame(frame, pipeline, future, time.monotonic())
        except self._handled_errors as error:
            yield from self._fail_feed(feed, error, frame)

    def _build_items(
        self,
        feed: _Feed,
        frame: Frame,
        pipeline: CameraPipeline,
        objects: Objects,
        camera: Camera | None,
    ) -> Iterable[FrameResult | Gap]:
        """Return the result of `frame`, or the gap that replaces it."""
        timeline, reader = feed.timeline, feed.reader
        result = pipeline.build_result(
            frame, objects, camera, timeline, reader.timestamp, timeline.config
        )
        if feed.rate:
            feed.rate.add_detections(frame.time or 0, result.objects)
        if isinstance(reader, StreamReader) and reader.skipped_frames:
            result = replace(result, skipped=reader.skipped_frames)
        return feed.monitor.check_frame(result) if self._is_counting else [result]

    def _fail_feed(self, feed: _Feed, error: Exception, frame: Frame | None) -> Iterator[Gap]:
        message = str(error)
        if not isinstance(error, BarreleyeError):
            log.debug("A frame could not be processed.", exc_info=error)
            message = summarize_error(error)
        feed.retry_time = time.monotonic() + _RETRY_DELAY
        now = feed.reader.timestamp if frame else feed.reader.clock.offset + time.monotonic()
        if not self._is_strict and not feed.monitor.is_in_gap("failed", message):
            log.warning("%s: %s.", feed.timeline.name, redact_urls(message))
        return feed.monitor.start_gap("failed", now, redact_urls(message), frame and frame.image)
