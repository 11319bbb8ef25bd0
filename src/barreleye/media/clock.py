"""Converting monotonic times to Unix time, with detection of steps of the system clock."""

import time

_MIN_STEP = 2.0  # seconds; a smaller correction is ignored until it accumulates


class WallClock:
    """`offset` converts `time.monotonic()` to Unix time. `step_count` counts its changes."""

    def __init__(self) -> None:
        self.offset, self.step_count = time.time() - time.monotonic(), 0

    def to_unix_time(self, monotonic_time: float) -> float:
        """Convert `monotonic_time`, after following any step of the system clock."""
        before, unix_time, after = time.monotonic(), time.time(), time.monotonic()
        # The bounds exclude a suspension of this thread between the calls.
        if not unix_time - after - _MIN_STEP < self.offset < unix_time - before + _MIN_STEP:
            self.offset, self.step_count = unix_time - after, self.step_count + 1
        return monotonic_time + self.offset
