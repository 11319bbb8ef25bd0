"""Visitors, sites and parking, against values computed from the known visits and stays."""

import json
import sqlite3
from contextlib import closing
from datetime import datetime, time, timedelta

import numpy as np
import pytest
from reports.sheets import read_sheets, read_summary, to_timestamp

import barreleye
from barreleye.camera.layout import Entrance, Site
from benchmarks.stored_history import NAME, make_route, write_history

MONDAY = datetime(2026, 3, 2)
START, HOUR, DAY = to_timestamp(MONDAY), 3600, 86_400
DOOR = [3 - 5j, -5j, -3 - 5j]
ENTER, LEAVE = (make_route("person", [sign * 2j - 5j, -sign * 2j - 5j], 1) for sign in (-1, 1))
WEEKDAYS = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]


def count_visitors(day, hour):
    return 1 + day % 7 + day // 7 + 3 * (hour == 17)


def write_shop(directory, spans, name="door"):
    """For two weeks, visitors arrive a minute apart from 9:00 and 17:00, and stay 10 minutes."""
    arrivals = [
        START + day * DAY + hour * HOUR + 60 * index
        for day in range(14)
        for hour in (9, 17)
        for index in range(count_visitors(day, hour))
        if any(first <= day * DAY + hour * HOUR < last for first, last in spans)
    ]
    tracks = [(t + delay, route) for t in arrivals for delay, route in ((0, ENTER), (600, LEAVE))]
    sites = {"shop": Site((Entrance(NAME, name),), time(3), capacity=20)}
    sites["store"] = sites["shop"]._replace(capacity=None)
    spans = (START + np.array(spans)).tolist()
    write_history(directory, {("line", name): DOOR}, spans, tracks, sites=sites)


def test_visitors_by_hour_and_weekday_against_the_previous_week(tmp_path):
    write_shop(tmp_path, [(0, 14 * DAY)])
    barreleye.report(tmp_path, start="2026-03-09", interval="1h")
    sheets = read_sheets(tmp_path / "study.xlsx")
    daily = [count_visitors(day, 9) + count_visitors(day, 17) for day in range(14)]
    previous, total = sum(daily[:7]), sum(daily[7:])
    assert list(sheets["Visitors"][0].values()) == pytest.approx(
        ["shop", total, 7 * DAY, previous, 7 * DAY, total / previous - 1]
    )
    for row, hour in zip(sheets["Visitors by hour"][:2], (9, 17), strict=True):
        counts = [count_visitors(day, hour) for day in range(14)]
        expected = ["shop", f"{hour:02d}:00", *counts[7:], np.mean(counts[7:]), np.mean(counts[:7])]
        assert list(row.values()) == pytest.approx(expected)
    assert [tuple(row.values())[1:4] for row in sheets["Visitors by day"][:7]] == [
        (MONDAY + timedelta(day), WEEKDAYS[day % 7], daily[day]) for day in range(7, 14)
    ]
    summary = read_summary(sheets)
    # The eleventh visitor enters as the first one leaves.
    assert (summary["peak occupancy"], summary["peak, of the capacity"]) == (10, 0.5)
    # Paths are stored to a quarter pixel, which shifts a crossing by hundredths of a second.
    assert summary["mean occupancy"] == pytest.approx(total * 600 / (7 * DAY), rel=1e-3)
    assert [row["peak"] for row in sheets["Site occupancy"][8:11]] == [0, 2, 0]
    assert {row["site"] for row in sheets["Site occupancy"]} == {"shop", "store"}


def test_an_outage_is_left_out_of_the_means_and_prevents_a_comparison(tmp_path):
    write_shop(tmp_path, [(0, 8 * DAY), (9 * DAY, 14 * DAY)], name="=1+1")
    barreleye.report(tmp_path, start="2026-03-09", interval="1d")
    sheets = read_sheets(tmp_path / "study.xlsx")
    morning = sheets["Visitors by hour"][0]
    assert sheets["Visitors"][0]["change"] is morning["Tue"] is None
    expected_mean = np.mean([count_visitors(day, 9) for day in (7, *range(9, 14))])
    assert morning["all days"] == pytest.approx(expected_mean)
    assert [row["entries"] for row in sheets["Visitors by day"]][1] is None
    assert sheets["Lines"][0]["line"] == "=1+1"


def test_a_previous_period_without_a_whole_hour_has_unknown_weekdays(tmp_path, monkeypatch):
    charts = {}

    def record_chart(caption, labels, series, coverage):
        charts[caption] = series
        return ""

    monkeypatch.setattr("barreleye.analytics.study.visitors.render_bar_chart", record_chart)
    write_shop(tmp_path, [(9 * HOUR, 9.5 * HOUR), (7 * DAY, 14 * DAY)])
    barreleye.report(tmp_path, start="2026-03-09", interval="1d")
    assert charts["shop: mean entries by weekday"]["previous period"] == [None] * 7


def make_bays(row_count, column_count):
    """Return rows of bays of 2.5 by 5 meters, in pairs with an aisle between them."""
    corners = np.array([0, 2.5, 2.5 + 5j, 5j]) - 1.25 * column_count - 4j * row_count
    return {
        ("bay", f"{chr(65 + row)}{column + 1}"): corners
        + 2.5 * column
        + 1j * (5 * row + 6 * (row // 2))
        for row in range(row_count)
        for column in range(column_count)
    }


def test_parking_utilization_turnover_and_duration_leave_out_unknown_time(tmp_path):
    # The camera is down from minute 90 to 120, and B2 is hidden from minute 60 on.
    changes = [(bay, 0, "free", None) for bay in ("A1", "A2", "B1", "B2")]
    changes += [("A1", 10, "taken", None), ("A1", 40, "free", 1800), ("A1", 70, "taken", None)]
    changes += [("A2", 30, "taken", None), ("A2", 80, "free", 3000), ("B2", 60, "unknown", None)]
    states = [(bay, START + 60 * minute, *rest) for bay, minute, *rest in changes]
    spans = [(START, START + 5400), (START + 7200, START + 3 * HOUR)]
    write_history(tmp_path, make_bays(2, 2), spans, bay_states=states)
    barreleye.report(tmp_path)
    sheets = read_sheets(tmp_path / "study.xlsx")
    assert [list(row.values())[:6] for row in sheets["Bays"]] == [
        ["A1", "taken", pytest.approx(110 / 150), 2, 1, 1800],
        ["A2", "free", pytest.approx(50 / 150), 1, 1, 3000],
        ["B1", "free", 0, 0, 0, None],
        ["B2", "unknown", 0, 0, 0, None],
    ]
    assert [list(row.values())[2:] for row in sheets["Parking by hour"]] == [
        [pytest.approx(60 / 240), 2, 2, 1],
        [pytest.approx(40 / 90), 2, 1, 0.5],
        [pytest.approx(60 / 180), 1, 0, 1],
    ]
    summary = read_summary(sheets)
    assert summary["utilization"] == pytest.approx(160 / 510)
    assert (summary["turnover: arrivals per bay"], summary["mean duration, seconds"]) == (
        0.75,
        2400,
    )


def test_an_audit_appears_with_its_error_and_interval(tmp_path):
    write_shop(tmp_path, [(0, DAY)], name="<r>x</r>")
    results = [START, START + DAY, 20, 600, DAY, 0.9, 0.8, 10, 100, 104, (110, 103, 121)]
    with closing(sqlite3.connect(tmp_path / "barreleye.db")) as db, db:
        [points] = db.execute("SELECT points FROM shapes").fetchone()
        db.execute(
            "INSERT INTO audits (camera_id, start_time, end_time, segment_seconds, is_scheduled, "
            "last_correction_id, lines, final_results) VALUES (1, ?, ?, 30, 0, 0, ?, ?)",
            (START, START + DAY, f'{{"1": {points}}}', json.dumps({"1": [results] * 3})),
        )
    barreleye.report(tmp_path, interval="1d")
    name, *values = read_sheets(tmp_path / "study.xlsx")["Audit"][0].values()
    assert name.strip() == "<r>x</r>"
    assert values == ["both", 600, DAY, 0.9, 0.8, 100, -10, -21, -3, 104, -6, -17, 1]
    assert '<td class="percent">80.0%' in (tmp_path / "report.html").read_text()
