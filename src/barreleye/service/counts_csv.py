"""The `counts.csv` that the web UI downloads."""

import math
import time
from collections.abc import Iterator

from barreleye.analytics.counts_csv import iter_csv
from barreleye.analytics.history import History


def iter_counts_csv(
    history: History, interval: int, since: float, until: float | None, is_running: bool
) -> Iterator[bytes]:
    """Return the intervals that start in this range. If `is_running`, they extend to now."""
    end = min(until or math.inf, max(history.end_time, time.time() if is_running else 0))
    start, next_start = history.clock.get_bounds(max(min(history.start_time, end), since), interval)
    return iter_csv(
        history, history.iter_days(start if start >= since else next_start, end, interval)
    )
