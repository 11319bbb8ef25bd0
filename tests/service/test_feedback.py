"""Feedback in the web UI of `review` and `serve`: its API, and its panel in headless Chromium."""

import io
import zipfile

import numpy as np
import pytest
from feedback import yard
from feedback.yard import BAY, BRIGHT_CAR, DARK_CAR, MARKING
from pycocotools.coco import COCO
from service import live
from support import write_video

import barreleye
from barreleye import BarreleyeError

OPTIONS = {"model": yard.find_bright_cars, **yard.OPTIONS}


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    """Two cameras that show the same yard."""
    directory = tmp_path_factory.mktemp("yard")
    images = [yard.render_yard(noise_seed=seed) for seed in range(25)]
    return [write_video(directory / f"{name}.mp4", images, rate=5) for name in ("east", "west")]


@pytest.fixture
def review(stack, tmp_path):
    def start(**options):
        server = barreleye.review(tmp_path / "out", port=0, wait=False, **options)
        return live.open_client(stack, server)

    return start


@pytest.fixture
def rig(videos, tmp_path):
    cameras = [f"{{name: {v.stem}, source: '{v}', bays: {{A1: {BAY}}}}}" for v in videos]
    (path := tmp_path / "rig.yaml").write_text(f"cameras: [{', '.join(cameras)}]")
    return path


def call_api(client, method, path, body=None, camera="east", **query):
    url, query = f"api/feedback{path}", query | {"camera": camera}
    response = client.request(method, url, params=query, json=body).raise_for_status()
    return response.json() if response.content else None


def list_statuses(frame):
    """Return each object's class and status by its rounded left edge."""
    return {round(row["box"][0], -1): (row["label"], row["status"]) for row in frame["objects"]}


def test_feedback_in_review_persists_reverts_and_exports(videos, rig, review, tmp_path):
    barreleye.track(videos, out := tmp_path / "out", rig=rig, **OPTIONS)
    with pytest.raises(BarreleyeError, match="has no feedback"):
        barreleye.teach(out, tmp_path / "file")
    client = review()
    assert call_api(client, "GET", "/proposals")[0]["uncertain"] == 2
    frame = call_api(client, "POST", "/frames", time=1.05)
    path = f"/frames/{frame['key']}"
    assert frame["time"] == 1.0
    for body in (
        {"kind": "background", "box": MARKING},
        {"kind": "object", "box": DARK_CAR, "label": "car"},
        {"kind": "object", "box": BRIGHT_CAR, "label": "bus", "predicted": ["car"]},
    ):
        call_api(client, "POST", f"{path}/examples", body)
    call_api(client, "PUT", f"{path}/confirmation", {})
    client.server.close()

    client = review()
    corrected = {40: ("car", "removed"), 130: ("bus", "relabeled"), 220: ("car", "added")}
    assert list_statuses(call_api(client, "POST", "/frames", time=2.4)) == corrected
    other_frame = call_api(client, "POST", "/frames", camera="west", time=2.4)
    assert list_statuses(other_frame) == {40: ("car", "detected"), 130: ("car", "detected")}
    [confirmed] = call_api(client, "GET", "/confirmed")
    assert (confirmed["errors_before"], confirmed["errors"]) == (3, [])
    assert call_api(client, "GET", "/proposals") == []

    outcome = barreleye.teach(out, file := tmp_path / "file", coco=tmp_path / "coco", **OPTIONS)
    assert (outcome.frames, outcome.errors_before, outcome.errors_after) == (1, 3, 0)
    objects = barreleye.load(feedback=file, **OPTIONS)(yard.render_yard())
    assert yard.list_objects(objects) == {("bus", BRIGHT_CAR), ("car", DARK_CAR)}
    coco = COCO(tmp_path / "coco/labels.json")
    labels = {coco.cats[row["category_id"]]["name"]: row["bbox"] for row in coco.anns.values()}
    assert labels == {"bus": [130, 100, 44, 24], "car": [220, 170, 44, 24]}
    archive = client.get("api/feedback/coco.zip", params={"camera": "east"}).content
    zipfile.ZipFile(io.BytesIO(archive)).extractall(tmp_path / "download")
    assert len(barreleye.read_dataset(tmp_path / "download")[0].objects) == 2

    rejection = call_api(client, "GET", "")["examples"][-1]
    call_api(client, "DELETE", f"/examples/{rejection['id']}")
    [confirmed] = call_api(client, "GET", "/confirmed")
    assert [error["kind"] for error in confirmed["errors"]] == ["false"]
    client.server.close()
    with pytest.raises(BarreleyeError, match="--overwrite does not erase"):
        barreleye.track(videos, out, rig=rig, overwrite=True, **OPTIONS)


def test_invalid_feedback_is_rejected(videos, rig, review, tmp_path):
    barreleye.track(videos, tmp_path / "out", rig=rig, **OPTIONS)
    client = review()
    path = f"api/feedback/frames/{call_api(client, 'POST', '/frames', time=0)['key']}/examples"
    for camera, body, status, message in [
        ("west", {"kind": "background", "box": MARKING}, 404, "another camera"),
        ("east", {"kind": "background", "box": [400, 0, 450, 50]}, 422, "320x240 frame"),
        ("east", {"kind": "object", "box": MARKING}, 422, "label must be null"),
        (
            "east",
            {"kind": "object", "box": [105, 5, 115, 15], "label": "car"},
            422,
            "little detail",
        ),
        ("east", {"kind": "ghost", "box": MARKING}, 400, "kind"),
    ]:
        response = client.post(path, params={"camera": camera}, json=body)
        assert response.status_code == status and message in response.json()["error"]
    assert call_api(client, "GET", "")["examples"] == []
    client.server.close()

    client = review(media=False)
    assert "--no-media" in call_api(client, "GET", "")["disabled"]
    response = client.post("api/feedback/frames", params={"camera": "east", "time": 0})
    assert response.status_code == 422 and "--no-media" in response.text


def open_latest_frame(client):
    def pin_frame():
        response = client.post("api/review/latest", params={"camera": "east"})
        return response.is_success and response.json()

    return call_api(client, "POST", "/frames", time=live.wait_until(pin_frame)["time"])


def read_counts(client):
    """Return each camera's number of objects and the state of its bay."""
    counts = [camera["counts"] for camera in client.get("api/cameras").json()]
    return [(row["objects"], row["bays"].get("A1")) for row in counts]


def test_feedback_in_serve_applies_to_one_camera_without_a_restart(rig, serve):
    client = serve(rig, **OPTIONS)
    path = f"/frames/{open_latest_frame(client)['key']}/examples"
    call_api(client, "POST", path, {"kind": "background", "box": MARKING})
    bay = {"kind": "bay", "box": [*BAY[0], *BAY[2]], "polygon": BAY, "label": "taken"}
    call_api(client, "POST", path, bay)
    live.wait_until(lambda: read_counts(client)[0] == (1, "taken"))
    live.wait_until(lambda: read_counts(client)[1][0] == 2)
    assert read_counts(client)[1][1] != "taken"
    [proposal] = call_api(client, "GET", "/proposals")
    assert list_statuses(call_api(client, "GET", f"/frames/{proposal['key']}"))[40][1] == "removed"
    client.server.close()

    client = serve(rig, **OPTIONS, media=False)
    live.wait_until(lambda: [count for count, _ in read_counts(client)] == [1, 2])


def test_the_panel_corrects_a_frame_by_mouse_and_by_touch(videos, rig, review, tmp_path, stack):
    sync_api = pytest.importorskip("playwright.sync_api")
    (expect := sync_api.expect).set_options(timeout=60_000)
    barreleye.track(videos[0], tmp_path / "out", rig=rig, **OPTIONS)
    url, errors = review().server.url, []
    try:
        browser = live.launch_chromium(stack.enter_context(sync_api.sync_playwright()))
    except sync_api.Error as error:
        pytest.skip(f"Chromium cannot be started: {error.message.splitlines()[0]}")

    def open_panel(**options):
        page = browser.new_page(**options)
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.goto(f"{url}#review")
        page.get_by_role("button", name="Feedback").click()
        expect(page.locator(".feedback-shapes .bays")).to_have_count(1)
        return page

    def to_screen(page, point):
        box = page.locator("#review .frame-layer").bounding_box()
        return (
            np.divide(point, yard.SIZE) * [box["width"], box["height"]] + [box["x"], box["y"]]
        ).tolist()

    page = open_panel()
    page.mouse.click(*to_screen(page, (60, 50)))
    page.get_by_role("button", name="Not an object").click()
    expect(page.locator(".feedback-shapes .removed")).to_have_count(1)
    page.mouse.move(*to_screen(page, DARK_CAR[:2]))
    page.mouse.down()
    page.mouse.move(*to_screen(page, DARK_CAR[2:]), steps=2)
    page.mouse.up()
    page.get_by_role("button", name="Missed here").click()
    expect(page.locator(".feedback-shapes .added")).to_have_count(1)
    page.get_by_role("button", name="this frame is all correct").click()
    expect(page.locator(".feedback-confirmed li")).to_contain_text("2 → 0 errors")

    page = open_panel(viewport={"width": 360, "height": 740}, has_touch=True)
    page.touchscreen.tap(*to_screen(page, (150, 110)))
    page.get_by_role("combobox", name="This is a").select_option("bus")
    expect(page.locator(".feedback-shapes .relabeled")).to_have_text("bus")
    page.touchscreen.tap(*to_screen(page, (240, 180)))
    page.get_by_role("button", name="This bay is occupied").tap()
    expect(page.locator(".feedback-shapes .bays")).to_have_text("A1: occupied")
    page.touchscreen.tap(*to_screen(page, (60, 50)))
    page.get_by_role("button", name="It is a car").tap()
    expect(page.locator(".overruled")).to_contain_text("Contradicted")
    expect(page.locator(".feedback-shapes .removed")).to_have_count(0)
    page.get_by_role("button", name="Revert").first.tap()
    expect(page.locator(".feedback-shapes .removed")).to_have_count(1)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360 and not errors
