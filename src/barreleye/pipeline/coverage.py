"""Coverage: replacing the frames that show no usable video with gaps."""

import base64
import math
import statistics
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import cv2
import numpy as np

from barreleye.pipeline.results import FrameResult
from barreleye.pipeline.timeline import Gap, GapReason, Timeline
from barreleye.pipeline.view_change import MoveDetector, render_thumbnail
from barreleye.progress import log

_GRID_SIDE = 64  # pixels sampled along the frame's longer side
_MIN_TEXTURE = 0.2  # the fraction of those that differ from a neighbor in a real scene
_MAX_DARK_LEVEL = 24
_MIN_DARK_FRACTION = 0.97  # a dark frame that is less flat is a night scene
_MIN_GLYPHS = 6  # small marks on one row of a flat frame, which are then text
_MIN_OBJECT_SCORE = 0.5  # a frame with such a detection shows a scene, however flat
# A step between frames is a pause if it exceeds these seconds, and this multiple of recent steps.
_MIN_PAUSE, _MIN_PAUSE_PERIODS = 5.0, 4
_REPEAT_INTERVAL = 1.0  # seconds between the gaps that show a live camera's unusable frames
_LOG_INTERVAL = 600.0  # seconds of video between warnings for one reason
_MESSAGES: dict[GapReason, str] = {
    "frozen": "the image is frozen",
    "no_signal": "the image is blank or an error card",
    "moved": "the camera has moved, so its lines, zones and bays no longer fit",
}


class FrameSignature(NamedTuple):
    """What the coverage checks need of a frame's pixels. Workers send it in place of the frame.

    Attributes:
        flat_fraction: The fraction of the frame that has its dominant color; 0 for a night scene.
        is_textured: Whether the frame has the detail of a real scene.
        is_card: Whether it is flat, and either saturated blue or inscribed with text.
        thumbnail: From `render_thumbnail`, for the first frame of each second.
    """

    flat_fraction: float
    is_textured: bool
    is_card: bool
    thumbnail: np.ndarray | None

    def to_record(self) -> list[Any]:
        if self.thumbnail is None:
            return list(self)
        png = cv2.imencode(".png", self.thumbnail)[1].tobytes()
        return [*self[:3], base64.b64encode(png).decode()]

    @classmethod
    def from_record(cls, record: list[Any]) -> FrameSignature:
        signature = cls(*record)
        if record[3] is None:
            return signature
        png = np.frombuffer(base64.b64decode(record[3]), np.uint8)
        return signature._replace(thumbnail=cv2.imdecode(png, cv2.IMREAD_GRAYSCALE))


def compute_signature(image: np.ndarray, has_thumbnail: bool) -> FrameSignature:
    """Return the signature of an (H, W, 3) RGB frame."""
    grid = _sample_grid(image).astype(np.int16)
    red, green, blue = color = np.median(grid.reshape(-1, 3), axis=0)
    is_blue = blue > 100 and max(red, green) < blue / 3
    tolerance = 12 if is_blue else 1  # an analog input's blue screen has noise
    flat_fraction = float((np.abs(grid - color).max(axis=2) <= tolerance).mean())
    levels = grid[..., 1]
    differences = np.maximum(*(np.abs(levels - np.roll(levels, 1, axis)) for axis in (0, 1)))
    is_textured = flat_fraction < 0.7 and (differences > 1).mean() > _MIN_TEXTURE
    is_card = flat_fraction > 0.5 and not is_textured and (is_blue or _has_text(image, green))
    if color.max() <= _MAX_DARK_LEVEL and flat_fraction < _MIN_DARK_FRACTION and not is_card:
        flat_fraction = 0.0
    thumbnail = render_thumbnail(image) if has_thumbnail and is_textured else None
    return FrameSignature(flat_fraction, bool(is_textured), bool(is_card), thumbnail)


def _sample_grid(image: np.ndarray) -> np.ndarray:
    stride = max(1, max(image.shape) // _GRID_SIDE)
    return (
        image[stride // 2 :: stride, stride // 2 :: stride]
        if min(image.shape[:2]) > stride
        else image
    )


def _has_text(image: np.ndarray, background_level: float) -> bool:
    """Return whether a row of small, dense marks lies in the central half of the frame's height."""
    height = len(image)
    # A camera's own timestamp overlay is at the top or the bottom.
    levels = np.ascontiguousarray(image[height // 4 : height - height // 4, :, 1])
    is_ink = (
        cv2.inRange(levels, np.array(background_level - 60), np.array(background_level + 60)) == 0
    )
    stats = cv2.connectedComponentsWithStats(is_ink.view(np.uint8))[2][1:]
    x, y, _, heights, _ = stats[(stats[:, 3] >= 4) & (stats[:, 3] < height / 5)][:500].T
    is_neighbor = np.abs((y + heights)[:, None] - (y + heights)) <= heights[:, None] / 3
    is_neighbor &= np.abs(x[:, None] - x) <= 4 * heights[:, None]
    return bool(is_neighbor.sum(axis=1).max(initial=0) >= _MIN_GLYPHS)


class CoverageMonitor:
    """Passes on one timeline's usable frames, and a `Gap` wherever the reason for none changes.

    If `is_live`, a gap that shows an unusable frame is repeated every second.
    """

    def __init__(self, timeline: Timeline, is_live: bool = False) -> None:
        self._timeline, self._is_live = timeline, is_live
        self._steps: deque[float] = deque(maxlen=5)  # seconds between the last frames
        self._timestamp: float | None = None  # of the last frame, usable or not
        self._gap: Gap | None = None
        self._repeat_time, self._log_times = -math.inf, dict[GapReason, float]()
        self._had_textured_frame = False
        self._unchanged_frame: tuple[np.ndarray, float] | None = None  # with its first timestamp
        self._move_detector = MoveDetector(timeline)
        self._sample_key: tuple[str, int] | None = None

    @property
    def period(self) -> float:
        """The typical seconds between frames; 0 before the second frame."""
        return statistics.median_low(self._steps or [0.0])

    def is_in_gap(self, reason: GapReason, message: str = "") -> bool:
        return self._gap is not None and (self._gap.reason, self._gap.message) == (reason, message)

    def start_gap(
        self,
        reason: GapReason,
        now: float | None,
        message: str = "",
        image: np.ndarray | None = None,
    ) -> Iterator[Gap]:
        """Yield a gap unless it has begun. It starts with the end of the last frame's period.

        `now` is the current timestamp, if known: no later, or exactly then if a gap is in progress.
        """
        if self._gap and self.is_in_gap(reason, message):
            if self._is_live and image is not None and now and now >= self._repeat_time:
                self._repeat_time = now + _REPEAT_INTERVAL
                yield self._gap._replace(image=image)
            return
        timestamp = now or 0.0
        if self._timestamp is not None:
            end_time = self._timestamp + self.period
            timestamp = end_time if now is None else now if self._gap else min(now, end_time)
            timestamp = max(timestamp, self._timestamp)
        if self._gap:
            timestamp = max(timestamp, self._gap.timestamp)
        gap = Gap(self._timeline, timestamp, reason, message)
        self._gap, self._repeat_time = gap, (now or timestamp) + _REPEAT_INTERVAL
        if reason == "clock_step":
            self._gap = self._timestamp = self._unchanged_frame = None
        if reason not in _MESSAGES:
            self._move_detector.mark_discontinuity()
        if timestamp or reason != "clock_step":  # a step before any item changes nothing
            yield gap._replace(image=image)

    def check_gap(self, gap: Gap) -> Iterator[Gap]:
        """Pass on a gap from `assign_timestamps`, which knows where a file ends."""
        if gap.reason == "failed":
            yield from self.start_gap("failed", gap.timestamp + self.period, gap.message)
        else:
            self._gap = gap
            self._move_detector.mark_discontinuity()
            yield gap

    def check_frame(
        self, result: FrameResult, signature: FrameSignature | None = None
    ) -> Iterator[FrameResult | Gap]:
        """Yield `result` or a gap. Without `signature` or an image, only its time is checked."""
        timestamp = result.timestamp
        if self._timestamp is not None and (step := timestamp - self._timestamp) <= 0:
            return
        if self._timestamp is not None and not self._gap:
            if self._steps and step > max(_MIN_PAUSE, _MIN_PAUSE_PERIODS * max(self._steps)):
                yield from self.start_gap("offline" if result.live else "no_recording", timestamp)
            self._steps.append(step)
        reason = self._find_fault(result, signature)
        if reason:
            yield from self.start_gap(reason, timestamp, _MESSAGES[reason], result.image)
            self._log_fault(reason, result, "nothing is counted while that lasts")
        self._timestamp = timestamp
        if not reason:
            self._gap = None
            yield result

    def _find_fault(
        self, result: FrameResult, signature: FrameSignature | None
    ) -> GapReason | None:
        config, key = result.config.coverage, (result.source, math.floor(result.time or 0))
        previous_key, self._sample_key = self._sample_key, key
        if signature is None and result.image is not None:
            signature = compute_signature(result.image, key != previous_key)
        if signature is None:
            return None
        self._had_textured_frame |= signature.is_textured
        if (
            signature.flat_fraction >= (config.min_flat_fraction or math.inf)
            and (signature.is_card or self._had_textured_frame)
            and not (result.objects.scores >= _MIN_OBJECT_SCORE).any()
        ):
            return "no_signal"
        if result.live and self._update_frozen_duration(result) >= (
            config.frozen_timeout or math.inf
        ):
            return "frozen"
        if config.max_shift and key != previous_key and signature.thumbnail is not None:
            if previous_key and previous_key[0] != result.source:
                self._move_detector.mark_discontinuity()
            boxes = result.objects.boxes * signature.thumbnail.shape[1] / result.size[0]
            self._move_detector.update(signature.thumbnail, boxes, config.max_shift)
        if not (config.max_shift and self._move_detector.is_moved):
            return None
        if result.config.lines or result.config.zones or result.config.bays:
            return "moved"
        self._timeline.confirm_view()
        self._log_fault("moved", result, "shapes that are drawn later fit only one of its views")
        return None

    def _update_frozen_duration(self, result: FrameResult) -> float:
        """Return the seconds for which the stream has repeated the image of `result`."""
        assert result.image is not None
        image, start_time = self._unchanged_frame or (result.image, result.timestamp)
        if not (
            np.array_equal(_sample_grid(image), _sample_grid(result.image))
            and np.array_equal(image, result.image)
        ):
            start_time = result.timestamp
        self._unchanged_frame = result.image, start_time
        return result.timestamp - start_time

    def _log_fault(self, reason: GapReason, result: FrameResult, consequence: str) -> None:
        if abs(result.timestamp - self._log_times.get(reason, -math.inf)) > _LOG_INTERVAL:
            position = "" if result.live else f" at {result.time or 0:.1f} s"
            description = _MESSAGES[reason] if self._gap else "the camera has moved"
            log.warning("%s%s: %s; %s.", result.source, position, description, consequence)
        self._log_times[reason] = result.timestamp
