"""Start times in the names that recorders write."""

from datetime import datetime

import pytest

from barreleye import BarreleyeError
from barreleye.media.dates import parse_start_times


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("gate/2026-03-31_09-05-07.mp4", "2026-03-31T09:05:07"),
        ("2026-03-31T09:05:07+02:00.mkv", "2026-03-31T09:05:07+02:00"),
        ("gate_2026-03-31 09.05.07-0500.mp4", "2026-03-31T09:05:07-05:00"),
        ("2026-03-31_09-05-07-250000.mp4", "2026-03-31T09:05:07.25"),  # MediaMTX
        ("recordings/2026-03-31/09/gate/05.07.mp4", "2026-03-31T09:05:07Z"),  # Frigate
        ("2026-03-31/0/dav/09/1/0/2129/09.05.07-09.15.00[R][0@0][0].dav", "2026-03-31T09:05:07"),
        ("2026-03-31/001/dav/10/10.10.10-10.15.00[M][0@0][0].dav", "2026-03-31T10:10:10"),
        ("NVR_ch1_main_20260331090507_20260331091500.dav", "2026-03-31T09:05:07"),  # Dahua
        ("2026-03-31/RecM01_20260331_090507_090600_0_1.mp4", "2026-03-31T09:05:07"),  # Reolink
        ("RecM02_DST20260331_090507_090600_6D28808_1A468F9.mp4", "2026-03-31T09:05:07"),
        ("192.0.2.64_01_20260331090507123.mp4", "2026-03-31T09:05:07.123"),  # Hikvision
        ("Door - 3-31-2026, 9.05.07pm.mp4", "2026-03-31T21:05:07"),  # UniFi
        ("Door 3-31-2026, 12.05.07 AM GMT+2 - 3-31-2026.mp4", "2026-03-31T00:05:07+02:00"),
        ("gate.20260331_090507Z.mp4", "2026-03-31T09:05:07Z"),
        ("2026_0331_090507_001F.MP4", "2026-03-31T09:05:07"),
        ("2026Y03M31D09H/05M07S60.mp4", "2026-03-31T09:05:07"),
        ("2026/03/31/09h05m07s.mp4", "2026-03-31T09:05:07"),
        ("record/20260331/09/05.mp4", "2026-03-31T09:05"),
        ("gate-2026-03-31_09-05.mp4", "2026-03-31T09:05"),
        ("1774947907-1774947920.mp4", "2026-03-31T09:05:07Z"),
        ("2026-03-31_09-05-07/clip.mp4", "2026-03-31T09:05:07"),
        ("2026-03-31_09-05-07/gate/clip.mp4", None),
        ("2026-03-31/clip2.mp4", None),
        ("2026-13-31_09-05-07.mp4", None),
        ("00000000123000000.mp4", None),
        ("traffic_1920x1080_30fps.mp4", None),
    ],
)
def test_a_start_time_is_parsed(path, expected):
    [start] = parse_start_times([path])
    assert (start and start.time.isoformat()) == (
        expected and datetime.fromisoformat(expected).isoformat()
    )


def test_an_ambiguous_date_needs_a_date_order_or_an_unambiguous_sibling():
    path = "03-04-2026_09-00-00.mp4"
    with pytest.raises(BarreleyeError, match=r"3 April 2026 \(--date-order dmy\) or 4 March 2026"):
        parse_start_times([path])
    assert parse_start_times([path], "mdy")[0].time == datetime(2026, 3, 4, 9)
    assert parse_start_times([path, "13-04-2026_09-00-00.mp4"])[0].time == datetime(2026, 4, 3, 9)
    assert parse_start_times(["04-04-2026_09-00-00.mp4"])[0].time == datetime(2026, 4, 4, 9)
    assert parse_start_times(["260304_090000.mp4"], "ymd")[0].time == datetime(2026, 3, 4, 9)
    with pytest.raises(BarreleyeError, match="--date-order european is unknown"):
        parse_start_times([path], "european")
