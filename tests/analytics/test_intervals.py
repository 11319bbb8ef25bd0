from datetime import datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import numpy as np
import pytest

from barreleye import BarreleyeError
from barreleye.analytics.intervals import Clock, parse_datetime, parse_interval

BERLIN = Clock(True, ZoneInfo("Europe/Berlin"))


@pytest.mark.parametrize("interval", ["15m", "7m", "90m", "6h", "1d"])
@pytest.mark.parametrize(("day", "hours"), [("2026-03-29", 23), ("2026-10-25", 25)])
def test_no_interval_is_lost_or_doubled_when_the_clocks_change(interval, day, hours):
    midnight = parse_datetime(f"{day}[Europe/Berlin]").timestamp()
    edges = BERLIN.list_edges(midnight, midnight + hours * 3600 - 1, parse_interval(interval))
    assert edges[-1] - edges[0] == hours * 3600 and (np.diff(edges) > 0).all()
    assert [datetime.fromisoformat(BERLIN.format_time(e)).timestamp() for e in edges] == edges
    assert interval != "15m" or len(edges) == 4 * hours + 1


@pytest.mark.parametrize(
    "clock", [BERLIN, Clock(False), Clock(True, timezone(timedelta(hours=5.5)))]
)
def test_a_stored_clock_reads_the_times_that_it_writes(clock):
    restored = Clock.from_json(*clock.to_json())
    timestamp = 1_800_000_000 if clock.is_dated else 90_061
    assert restored == clock and restored.parse_time(clock.format_time(timestamp), "") == timestamp


@pytest.mark.parametrize("text", ["15", "0s", "-5m", "0.5s", "2d", "soon", "nanm"])
def test_a_bad_interval_is_rejected(text):
    with pytest.raises(BarreleyeError, match="30s, 15m"):
        parse_interval(text)


@pytest.mark.parametrize(
    "text", ["noon", "2026-13-01", "2026-01-01[Mars/Base]", "2026-01-01[../x]"]
)
def test_a_bad_start_is_rejected(text):
    with pytest.raises(BarreleyeError, match="start "):
        parse_datetime(text)
