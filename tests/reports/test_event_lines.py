import json
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from barreleye.analytics.counting import DIRECTIONS, EVENT
from barreleye.analytics.coverage import Segment
from barreleye.analytics.event_lines import format_events, serialize_event
from barreleye.analytics.events import iter_events
from barreleye.analytics.intervals import Clock

START = 1_774_744_000  # 33 minutes before summer time begins in Berlin


@pytest.mark.parametrize("clock", [Clock(False), Clock(), Clock(True, ZoneInfo("Europe/Berlin"))])
def test_events_in_bulk_equal_those_serialized_one_by_one(clock):
    rng, rows = np.random.default_rng(0), np.zeros(300, EVENT)
    rows["time"] = np.sort(START + rng.uniform(0, 6000, len(rows))).round(3)
    for name in ("frame", "x", "y", "value", "track"):
        rows[name] = rng.uniform(0, 500, len(rows))
    rows["value"][::3], rows["is_counted"] = np.nan, True
    rows["shape_id"], rows["origin_id"] = rng.integers([1, 0], 3, (len(rows), 2)).T
    rows["direction"] = rng.integers(len(DIRECTIONS), size=len(rows))
    rows["label"] = rng.choice(["car", 'a "b"\\', "%s"], len(rows)).tolist()
    segments = [
        Segment(START, START + 3000, "ok", "Süd%20.mp4", START, 40, (640, 480)),
        Segment(START + 3000, START + 6000, "ok", "rtsp://camera", 0, 0, (320, 240)),
    ]
    arguments = rows, {1: "<b>\n", 2: "Süd"}, segments, (640, 480)
    expected = [list(serialize_event(event, clock).items()) for event in iter_events(*arguments)]
    actual = [list(json.loads(line).items()) for _, line in format_events(*arguments, clock)]
    assert actual == expected
