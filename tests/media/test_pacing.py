"""Pacing and dating of live frames, on a simulated clock."""

import numpy as np
import pytest

from barreleye.media.pacing import Pacer


def simulate(arrival_times, timestamps):
    """Return the (N,) release times and capture times."""
    pacer, now, rows = Pacer(), 0.0, []
    for arrival_time, timestamp in zip(arrival_times, timestamps, strict=True):
        rows.append(pacer.schedule_frame(timestamp, max(now, arrival_time)))
        now = rows[-1][0]
    return np.transpose(rows)


def test_segments_are_played_evenly_and_dated_by_their_timestamps():
    timestamps = np.arange(300) / 5
    arrival_times = 100 + timestamps // 2 * 2 + 0.3 * (timestamps // 2 % 3)
    release_times, capture_times = simulate(arrival_times, timestamps + 7000)
    assert np.diff(release_times).min() > 0.17
    assert (release_times - arrival_times).max() < 2.5
    assert np.median(np.diff(capture_times)) == pytest.approx(0.2, rel=0.01)
    assert np.abs(np.diff(capture_times) - 0.2).max() < 0.021
    assert (capture_times <= release_times).all()


def test_a_steady_stream_is_not_delayed():
    times = np.arange(100) / 10
    assert simulate(times, times)[0] == pytest.approx(times)


@pytest.mark.parametrize("rate", [0, 0.5, 2, -1])
def test_wrong_timestamps_bound_the_latency_and_the_dating_error(rate):
    times = np.arange(3000) / 10
    release_times, capture_times = simulate(times, times * rate)
    assert (release_times - times).max() < 15 and release_times[-1] == times[-1]
    assert np.abs(capture_times - times).max() <= 30.1
