"""Pacing and dating a live stream's frames by their own timestamps."""

import math

# Buffered frames play slightly faster than real time, so that the latency falls to a minimum.
_PLAYBACK_PERIOD = 0.9
_MAX_STEP = 5.0  # seconds; a longer step between timestamps is a discontinuity
_MAX_BACKLOG = 30.0  # seconds of uninterrupted buffered playback, after which the rest is skipped
_MAX_DRIFT = 0.005  # the fraction by which a camera's clock may run slow
_MAX_LATENCY = 30.0  # seconds; a frame that seems older has a wrong timestamp


class Pacer:
    """Schedules the frames of one connection, which may arrive in bursts as HLS segments do.

    All times are in seconds on the monotonic clock, except `pts`, which has any origin. Frames that
    arrive before `start_time` were buffered while connecting, and are not delayed.
    """

    def __init__(self, start_time: float = -math.inf) -> None:
        self._start_time = start_time
        self._previous_pts: float | None = None
        self._release_time = self._capture_time = self._backlog_start_time = -math.inf

    def schedule_frame(self, pts: float | None, now: float) -> tuple[float, float]:
        """Return when to release a frame that was decoded at `now`, and when it was captured."""
        step = 0.0 if pts is None or self._previous_pts is None else pts - self._previous_pts
        is_continuous = 0 < step <= _MAX_STEP
        due_time = self._release_time + _PLAYBACK_PERIOD * step
        if not is_continuous or due_time <= now or now < self._start_time:
            due_time = self._backlog_start_time = now
        elif now - self._backlog_start_time > _MAX_BACKLOG:
            due_time = now
        capture_time = min(self._capture_time + step * (1 + _MAX_DRIFT), due_time)
        if not is_continuous or now - capture_time > _MAX_LATENCY:
            capture_time = now
        self._previous_pts, self._release_time, self._capture_time = pts, due_time, capture_time
        return due_time, capture_time
