"""Select each camera's most diverse clips from footage of any length, with bounded disk usage."""

import math
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np

from barreleye.errors import BarreleyeError
from barreleye.geometry.letterbox import Size, get_image_size, resize_image
from barreleye.media.images import write_image
from barreleye.media.sources import Source
from barreleye.media.streams import iter_live_frames
from barreleye.media.video import Frame, sample_runs
from barreleye.pipeline.camera_pipeline import CameraPipeline
from barreleye.pipeline.detector import Detector
from barreleye.progress import create_progress_bar, log
from barreleye.signals import handle_stop_signals

MAX_KEYFRAMES = 500  # frames to label, summed over all cameras
FPS = 5.0
CLIP_LENGTH = 150  # frames; in 30 s, traffic moves enough to be absent from the median background

_MAX_STORED_FRAMES = 2400  # frames on disk before labeling, summed over all cameras
_MIN_STORED_FRAMES = 10  # per video or stream
_MAX_CLIP_GAP = 10.0  # maximum seconds between consecutive frames of a clip
_OVERSAMPLING = 3  # still images read per image that is selected
_THUMBNAIL_SIZE = (64, 64)
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_MAX_DURATION = 31 * 86400  # seconds


class Keyframe(NamedTuple):
    """A frame stored on disk.

    `number` counts the frames read from its camera, from 1. `time` is in seconds, or None for a
    still image.
    """

    path: Path
    size: Size
    number: int
    time: float | None


Clip = list[Keyframe]  # consecutive frames of one camera


class KeyframeBuffer:
    """Stores one camera's most diverse clips in `directory`.

    The buffer holds at most `capacity` frames, in clips of at most `clip_length` frames. Clips are
    compared by the thumbnail of their first frame. When the buffer is full, a frame starts a new
    clip only if it is farther from every stored clip than the two closest clips are from each
    other. One of those two is then evicted.
    """

    def __init__(
        self, pipeline: CameraPipeline, directory: Path, capacity: int, clip_length: int = 1
    ) -> None:
        self.pipeline, self.directory = pipeline, directory
        self._capacity, self._clip_length = capacity, clip_length
        self.clips: list[Clip] = []
        self._thumbnails: list[np.ndarray] = []
        self._distances = np.zeros((0, 0))
        self._frame_numbers = count(1)
        self._stored_count = 0

    def create_pipeline(self, detector: Detector) -> CameraPipeline:
        """Return a pipeline that runs `detector` on still images with this camera's calibration."""
        source = self.pipeline
        assert source.size is not None
        pipeline = CameraPipeline(
            detector.predictor, detector.config, source.config, source.name, 1
        )
        pipeline.set_calibration(source.size, source.calibrator)
        return pipeline

    def submit_frame(self, frame: Frame) -> None:
        """Store `frame` if it continues the last clip or is novel enough to start a new one."""
        number = next(self._frame_numbers)
        if self._can_extend_clip(frame, number) or self._try_start_clip(frame.image):
            path = self.directory / f"{number:06d}.jpg"
            write_image(path, frame.image)
            self.clips[-1].append(Keyframe(path, get_image_size(frame.image), number, frame.time))
            self._stored_count += 1

    def _can_extend_clip(self, frame: Frame, number: int) -> bool:
        if not self.clips or len(self.clips[-1]) >= self._clip_length:
            return False
        previous = self.clips[-1][-1]
        gap = (frame.time or 0) - (previous.time or 0)
        return previous.number == number - 1 and 0 < gap < _MAX_CLIP_GAP

    def _is_full(self) -> bool:
        exceeds_capacity = self._stored_count + self._clip_length > self._capacity
        return exceeds_capacity or len(self.clips) >= MAX_KEYFRAMES

    def _try_start_clip(self, image: np.ndarray) -> bool:
        gray = resize_image(image, _THUMBNAIL_SIZE).mean(axis=2, dtype=np.float32)
        thumbnail = gray / (gray.mean() + 10)  # Normalize, to discount global brightness changes.
        distances = np.array([np.abs(other - thumbnail).mean() for other in self._thumbnails])
        if self.clips and self._is_full() and distances.min() <= self._distances.min():
            return False
        while self.clips and self._is_full():
            distances = np.delete(distances, self._remove_redundant_clip())
        self._distances = np.pad(self._distances, (0, 1), constant_values=np.inf)
        self._distances[-1, :-1] = self._distances[:-1, -1] = distances
        self._thumbnails.append(thumbnail)
        self.clips.append([])
        return True

    def _remove_redundant_clip(self) -> int:
        """Delete one of the two most similar clips, and return its index."""
        index = int(self._distances.min(axis=1).argmin())
        self._stored_count -= len(self.clips[index])
        delete_keyframes(self.clips.pop(index))
        del self._thumbnails[index]
        self._distances = np.delete(np.delete(self._distances, index, 0), index, 1)
        return index

    def rank_clips(self) -> list[Clip]:
        """Return the non-empty clips in farthest-first order, so that any prefix is diverse."""
        order = iter_farthest_first(self._distances)
        return [self.clips[index] for index in order if self.clips[index]]


def iter_farthest_first(distances: np.ndarray) -> Iterator[int]:
    """Yield the indices of an (N, N) distance matrix in farthest-point sampling order."""
    nearest_distances = np.full(len(distances), np.inf)
    for _ in distances:
        index = int(nearest_distances.argmax())
        yield index
        nearest_distances = np.minimum(nearest_distances, distances[index])
        nearest_distances[index] = -1


def delete_keyframes(keyframes: Sequence[Keyframe]) -> None:
    """Delete the image files of `keyframes`."""
    for keyframe in keyframes:
        keyframe.path.unlink(missing_ok=True)


def parse_duration(duration: str) -> float:
    """Convert a `--collect` value such as "90s", "30m" or "24h" to seconds."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(s|m|min|h|d)", str(duration).strip().lower())
    seconds = float(match[1]) * _SECONDS_PER_UNIT[match[2][0]] if match else 0
    if not 0 < seconds <= _MAX_DURATION:
        raise BarreleyeError(
            "--collect must be a positive duration of at most 31d, such as 90s, 30m or 24h, "
            f"got {duration}"
        )
    return seconds


class Collector:
    """Reads `sources` into one `KeyframeBuffer` per camera, each in a subdirectory of `directory`.

    `teacher` provides the cameras' pipelines. `failures` has one error message per skipped source.
    """

    def __init__(self, sources: Sequence[Source], teacher: Detector, directory: Path) -> None:
        self._sources, self._teacher, self._directory = sources, teacher, directory
        # Capacity is divided equally between the sources. All still images count as one source.
        kinds = [source.kind for source in sources]
        source_count = len(kinds) - kinds.count("image") + ("image" in kinds)
        self._image_capacity = max(1, MAX_KEYFRAMES // source_count)
        self._video_capacity = max(_MIN_STORED_FRAMES, _MAX_STORED_FRAMES // source_count)
        self._clip_length = min(CLIP_LENGTH, self._video_capacity)
        self._buffers: dict[object, KeyframeBuffer] = {}
        self.failures: list[str] = []

    @property
    def buffers(self) -> list[KeyframeBuffer]:
        """The buffers that contain at least one frame."""
        return [buffer for buffer in self._buffers.values() if any(buffer.clips)]

    def read_files(self) -> None:
        """Sample frames from the image and video files. Unreadable files are skipped."""
        images = [source for source in self._sources if source.kind == "image"]
        videos = [source for source in self._sources if source.kind == "video"]
        step = math.ceil(len(images) / (_OVERSAMPLING * self._image_capacity)) or 1
        files = images[::step] + videos
        clip_count = self._video_capacity // self._clip_length
        with create_progress_bar("Selecting frames", len(files), unit=" files") as bar:
            for source in files:
                try:
                    self._store_frames(sample_runs(source, clip_count, self._clip_length, FPS))
                except BarreleyeError as error:
                    self.failures.append(str(error))
                    if len(self._sources) > 1 or self.buffers:
                        log.error("Skipped %s", error)
                bar.update()

    def read_streams(self, seconds: float) -> None:
        """Collect frames from the streams for `seconds`. Ctrl-C stops early and keeps them."""
        streams = [source for source in self._sources if source.kind == "stream"]
        if not streams:
            return
        log.info(
            "Collecting frames for %g minutes. Press Ctrl-C to continue with the frames so far.",
            round(seconds / 60, 1),
        )
        with handle_stop_signals() as stop:
            timer = threading.Timer(seconds, stop.set)
            timer.start()
            try:
                with closing(iter_live_frames(streams, FPS, stop)) as frames:
                    self._store_frames(frames)
            finally:
                timer.cancel()

    def _store_frames(self, frames: Iterator[Frame]) -> None:
        for frame in frames:
            self._get_buffer(frame).submit_frame(frame)

    def _get_buffer(self, frame: Frame) -> KeyframeBuffer:
        source = frame.source
        if source.kind == "image":
            pipeline = self._teacher.get_pipeline(frame.image, source.name)
            capacity, clip_length = self._image_capacity, 1
        else:
            pipeline = None
            capacity, clip_length = self._video_capacity, self._clip_length
        # A stream that reconnects at another resolution has another image circle, so the key
        # includes the frame's shape.
        key = pipeline or (source, frame.image.shape)
        if key not in self._buffers:
            pipeline = pipeline or self._teacher.feed(source.name)
            # Calibrate now, so that a mismatched lens fails before hours of collection.
            pipeline.calibrate(frame.image)
            directory = self._directory / f"camera-{len(self._buffers) + 1}"
            self._buffers[key] = KeyframeBuffer(pipeline, directory, capacity, clip_length)
        return self._buffers[key]
