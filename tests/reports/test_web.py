"""The web UI's history, its downloads and the editor's row of bays, in headless Chromium."""

import csv
import io

import httpx
import numpy as np
import pytest
from reports.sheets import read_page_rows, read_sheets
from reports.test_visitors import DAY, START, count_visitors, write_shop
from service import live
from service.test_page import read_saved_camera, save_drawing, to_screen
from support import write_video

import barreleye
from benchmarks.stored_history import NAME

sync_api = pytest.importorskip("playwright.sync_api")


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    write_shop(directory := tmp_path_factory.mktemp("shop"), [(0, 14 * DAY)], name="<b>x")
    with (
        barreleye.review(directory, port=0, wait=False) as server,
        httpx.Client(base_url=server.url, trust_env=False, timeout=60) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def page(client, browser):
    # The dates are those of the run, whatever the browser's time zone.
    with browser.new_page(timezone_id="Pacific/Auckland") as page:
        page.set_default_timeout(90_000)
        page.goto(f"{client.base_url}#history")
        yield page


def download_file(page, name):
    with page.expect_download() as download:
        page.locator("#history-screen").get_by_role("link", name=name).click()
    return download.value.path().read_bytes()


def test_the_history_and_its_three_downloads_agree_on_a_range_of_dates(page):
    page.get_by_label("From", exact=True).fill("2026-03-04")
    page.get_by_label("To", exact=True).fill("2026-03-06")
    total = sum(count_visitors(day, hour) for day in (2, 3, 4) for hour in (9, 17))
    caption = page.locator("#history-screen figcaption")
    sync_api.expect(caption).to_have_text(f"<b>x, each 3 h{total} in{total} out")
    rows = csv.DictReader(io.StringIO(download_file(page, "CSV").decode()))
    assert sum(int(row["count"]) for row in rows if row["direction"] == "in") == total
    sheets = read_sheets(io.BytesIO(download_file(page, "Workbook")))
    assert sheets["Lines"][0]["total"] == sheets["Visitors"][0]["this period: entries"] == total
    assert sum(row["line <b>x: in"] for row in sheets["Counts"]) == total
    report = download_file(page, "Report").decode()
    assert ["<b>x", "in", str(total), str(total)] in read_page_rows(report)

    page.get_by_label("From", exact=True).fill("2027-01-01")
    sync_api.expect(page.locator("#history-screen > p")).to_contain_text("spans 2026-03-02")
    sync_api.expect(caption).to_be_hidden()


def test_the_editor_saves_a_row_of_bays_from_four_corners(page, tmp_path):
    clip = write_video(tmp_path / "clip.mp4", live.render_street()[:2])
    options = {"model": live.find_cars, "port": 0, "loop": False, "wait": False, **live.OPTIONS}
    with barreleye.serve(clip, tmp_path, **options) as server:
        page = page.context.browser.new_page(viewport={"width": 800, "height": 600})
        page.goto(server.url)
        page.get_by_role("button", name="Edit clip").click(timeout=90_000)
        page.get_by_role("button", name="+ Row").click()
        page.get_by_label("Bays", exact=True).fill("6")
        corners = np.array([(40, 150), (280, 150), (280, 200), (40, 200)])
        for point in to_screen(page, corners):
            page.mouse.click(*point)
        sync_api.expect(page.locator("#shapes .bays")).to_have_count(6)
        save_drawing(page)
        page.close()
    bays = read_saved_camera(tmp_path / "rig.yaml")["bays"]
    assert list(bays) == [f"A{number}" for number in range(1, 7)]
    outer_corners = [bays["A1"][0], *bays["A6"][1:3], bays["A1"][3]]
    np.testing.assert_allclose(outer_corners, corners, atol=1)
    widths = [points[1][0] - points[0][0] for points in bays.values()]
    assert widths[0] < 0.9 * widths[2]  # the lens compresses the ends of the row


@pytest.mark.parametrize(
    ("path", "error_message"),
    [
        ("history?from=yesterday", "from must be like"),
        ("history?from=2026-03-09&to=2026-03-08", "select no time"),
        ("study.xlsx?until=5", "select no time"),
    ],
)
def test_a_bad_range_is_an_error_that_names_it(client, path, error_message):
    response = client.get(f"/api/{path}")
    assert response.status_code == 422 and error_message in response.json()["error"]


def test_corrected_counts_appear_beside_the_raw_counts(client):
    """The first day has five entries, and a missed one is added at noon."""
    query, time = {"camera": NAME}, START + 12 * 3600
    body = {"action": "add", "shape_id": 1, "direction": "in", "time": time, "label": "person"}
    client.put("/api/review/corrections/a", params=query, json=body).raise_for_status()
    try:
        period = {"until": START + DAY}
        rows = list(csv.DictReader(io.StringIO(client.get("/api/counts.csv", params=period).text)))
        sheets = read_sheets(io.BytesIO(client.get("/api/study.xlsx", params=period).content))
    finally:
        client.delete("/api/review/corrections/a", params=query)
    entries = [row for row in rows if row["direction"] == "in"]
    assert [sum(int(row[key]) for row in entries) for key in ("raw_count", "count")] == [5, 6]
    assert [list(row.values()) for row in sheets["Corrections"]] == [
        ["line", "<b>x", "in", "person", 5, 6]
    ]
    assert sheets["Lines"][0]["total"] == 6
