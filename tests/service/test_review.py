"""`review`'s API on two recordings of `live`'s street, and the same screens in `serve`."""

import base64
import csv
import json
import shutil

import cv2
import numpy as np
import pytest
from service import live
from support import write_video

import barreleye
from barreleye import BarreleyeError

CAMERA = {"camera": "street"}


@pytest.fixture
def review(stack, tracked_street):
    """Starts `review` in place of the previous one, and gives an HTTP client."""

    def start(**options):
        stack.close()
        server = barreleye.review(tracked_street, port=0, wait=False, **options)
        return live.open_client(stack, server, params=CAMERA)

    return start


def get_json(client, path, **parameters):
    return client.get(f"/api/{path}", params=CAMERA | parameters).raise_for_status().json()


def correct_event(client, event, action, key="1", **fields):
    body = {name: event[name] for name in ("shape_id", "direction", "time", "track")}
    return client.put(
        f"/api/review/corrections/{key}", params=CAMERA, json=body | {"action": action} | fields
    )


def sum_csv(text, name, direction):
    rows = csv.DictReader(text.splitlines())
    return sum(
        int(r["count"] or 0) for r in rows if (r["name"], r["direction"]) == (name, direction)
    )


def find_car(data_url):
    """Return the left edge of the moving car."""
    image = cv2.imdecode(np.frombuffer(base64.b64decode(data_url.partition(",")[2]), np.uint8), 0)
    return int(np.argmax(image[90] > 150))


def test_frames_and_tracks_agree_across_files(review):
    client = review()
    for start in (6, 2, 4):  # the second file starts at 4
        frames = get_json(client, "review/chunk", start=start)["frames"][:20]
        np.testing.assert_allclose([frame["time"] for frame in frames], start + np.arange(20) / 10)
        left = find_car(frames[10]["image"])
        assert abs(left - np.linspace(-30, 320, 20)[10]) < 2
        [track] = [
            track["points"]
            for track in get_json(client, "review/annotations", start=start)["tracks"]
            if track["points"][0][0] < start + 1 < track["points"][-1][0]
            and track["points"][0][2] < 150
        ]
        assert left < np.interp(start + 1, *np.transpose(track)[:2]) < left + 30


def test_corrections_reach_the_files_and_persist_after_a_restart(review, tracked_street):
    client = review()
    event = get_json(client, "review/events")["events"][0]
    for _ in range(2):  # as after a lost response
        correct_event(
            client, event, "add", time=0.3, direction="out", label="=van"
        ).raise_for_status()
    correct_event(client, event, "reject", "2").raise_for_status()
    drawing = get_json(client, "drawing")
    moved = drawing | {
        "lines": {"gate": np.add(live.LINE, 20).tolist()},
        "renamed": {"lines": {"road": "gate"}},
    }
    assert [client.put("/api/drawing", json=moved).status_code for _ in range(2)] == [200, 409]
    client = review()
    for text in (client.get("/api/counts.csv").text, (tracked_street / "counts.csv").read_text()):
        assert (sum_csv(text, "gate", "in"), sum_csv(text, "gate", "out")) == (3, 1)
        assert "'=van" in text
    added = json.loads((tracked_street / "events.jsonl").read_text().splitlines()[0])
    assert (added["track"], added["frame"], added["time"]) == (0, 3, 0.3)
    client.delete("/api/review/corrections/2").raise_for_status()
    assert sum_csv(client.get("/api/counts.csv").text, "gate", "in") == 4
    with pytest.raises(BarreleyeError, match="in use"):
        barreleye.review(tracked_street, port=0)
    client.server.close()
    with pytest.raises(BarreleyeError, match="corrections"):
        barreleye.track(
            tracked_street.parent / "videos", tracked_street, model=live.find_cars, overwrite=True
        )


def test_invalid_requests_are_rejected_with_their_cause(review):
    client = review()
    event, drawing = get_json(client, "review/events")["events"][0], get_json(client, "drawing")
    responses = {
        "needs a label": correct_event(client, event, "relabel"),
        "printable": correct_event(client, event, "relabel", label="a\nb"),
        "no longer exists": correct_event(client, event, "reject", track=99),
        "unknown camera": client.get("/api/review/chunk", params={"camera": "x", "start": 0}),
        "run track again": client.put("/api/drawing", json=drawing | {"bays": {"P": live.FREE}}),
        "line 'a'": client.put("/api/drawing", json=drawing | {"lines": {"a": [[5, 5], [5, 5]]}}),
        "no line with the id 9": client.post("/api/audits", json={"line_ids": [9]}),
    }
    for message, response in responses.items():
        assert response.is_client_error and message in response.json()["error"]


def test_a_moved_video_is_found_only_through_the_option(review, tracked_street, monkeypatch):
    archive = (tracked_street.parent / "videos").rename(tracked_street.parent / "archive")
    monkeypatch.chdir(tracked_street)
    client = review()
    assert "--video" in get_json(client, "review/chunk", start=0)["problem"]
    assert "--video" in get_json(client, "audits")["problem"]
    assert (
        get_json(client, "review/annotations", start=0)["tracks"]
        and get_json(client, "frame")["objects"]
    )
    correct_event(
        client, get_json(client, "review/events")["events"][0], "reject"
    ).raise_for_status()
    # The output directory has annotated videos with the same names.
    assert get_json(review(videos=tracked_street.parent), "review/chunk", start=4)["frames"]
    renamed = (archive / "street-2.mp4").rename(tracked_street.parent / "other.mp4")
    assert get_json(review(videos=[archive, renamed]), "review/chunk", start=4)["frames"]
    write_video(renamed, [np.zeros((64, 64, 3), np.uint8)])
    assert (
        "is 64x64"
        in get_json(review(videos=[archive, renamed]), "review/chunk", start=4)["problem"]
    )
    with pytest.raises(BarreleyeError, match="--video absent"):
        review(videos="absent")


def test_every_route_needs_the_token_and_an_accepted_host(review):
    client = review(token="secret")
    headers = {"authorization": "Bearer secret"}
    for path, methods in client.get("/openapi.json", headers=headers).json()["paths"].items():
        for method in methods if path != "/healthz" else ():
            assert client.request(method, path).status_code == 401
    assert (
        client.get("/api/workspace", headers=headers | {"host": "example.org"}).status_code == 403
    )


def test_an_audit_withholds_its_results_until_it_is_finished(review):
    client = review()
    request = {"line_ids": [1], "segment_count": 2, "segment_seconds": 2}
    assert [client.post("/api/audits", json=request).status_code for _ in range(2)] == [204, 422]
    client.post("/api/audits/1/segments", json={"segment_count": 10}).raise_for_status()
    segments = get_json(client, "audits")["audits"][0]["pending"]
    assert sorted(round(segment["start_time"]) for segment in segments) == [0, 2, 4, 6]
    for segment in segments:
        assert get_json(client, "audits")["audits"][0]["results"] == []
        marks = [
            [1, "in", t] for t in (1, 3, 5, 7) if segment["clip_start"] < t < segment["clip_end"]
        ]
        client.put(
            f"/api/audits/1/segments/{segment['id']}", json={"marks": marks}
        ).raise_for_status()
    result = get_json(client, "audits")["audits"][0]["results"][0]
    assert (result["precision"], result["recall"], result["true_count"]) == (1, 1, [4, 4, 4])
    assert client.put("/api/audits/1/segments/1", json={"marks": []}).status_code == 422


def test_serve_corrects_its_totals_and_records_an_audit(serve, street, tmp_path, monkeypatch):
    monkeypatch.setattr("barreleye.service.audit_routes.MARGIN_SECONDS", 1)
    monkeypatch.setattr("barreleye.service.audit_clips.MARGIN_SECONDS", 0.3)
    video = shutil.copy(street, tmp_path / "street.mp4")
    client = serve(video, lines={"road": live.LINE})
    event = live.wait_until(lambda: get_json(client, "review/events")["events"])[0]
    correct_event(client, event, "relabel", label="bus").raise_for_status()
    line = client.get("/api/cameras").json()[0]["counts"]["lines"]["road"]
    assert line["classes"]["bus"] == {"in": 1, "out": 0} and "bus" not in line["published"]

    # As for a stream, whose video is not stored.
    monkeypatch.setattr(
        "barreleye.service.videos.VideoLibrary._is_original", lambda _, path: path != video
    )
    parameters = CAMERA | {"time": event["time"], "track": event["track"]}
    assert client.get("/api/review/snapshot.jpg", params=parameters).content[:2] == b"\xff\xd8"

    def record_segment():
        """A segment leaves the sample if a loaded machine misses its start."""
        if not (pending := [s for a in get_json(client, "audits")["audits"] for s in a["pending"]]):
            request = {"line_ids": [event["shape_id"]], "hours": 2 / 3600}
            client.post("/api/audits", params=CAMERA, json=request).raise_for_status()
        return next((segment for segment in pending if segment["clip_start"]), None)

    segment = live.wait_until(record_segment)
    chunk = get_json(client, "review/chunk", start=segment["start_time"])
    assert len({find_car(frame["image"]) for frame in chunk["frames"]}) > 1
    path = f"/api/audits/{get_json(client, 'audits')['audits'][0]['id']}/segments/{segment['id']}"
    client.put(path, params=CAMERA, json={"marks": []}).raise_for_status()
    assert get_json(client, "audits")["audits"][0]["results"][0]["manual_count"] == 0
    assert list((tmp_path / "out/audit-clips").iterdir()) == []
