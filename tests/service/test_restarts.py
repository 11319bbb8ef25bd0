"""A real camera, broker and server, each killed and started again."""

import json
import sqlite3
from collections import Counter
from contextlib import closing

import httpx
from service import live
from service.live import wait_until

import barreleye


def test_camera_broker_and_server_each_come_back(rtsp, broker, street, stack, tmp_path):
    def get_counts():
        return client.get("/api/cameras").json()[0]["counts"]

    def wait_until_counting():
        before = get_counts()["lines"]["road"]["in"]
        wait_until(lambda: get_counts()["lines"]["road"]["in"] > before)
        wait_until(lambda: get_counts()["bays"] == {"P1": "taken", "P2": "free"})

    address, port = f"rtsp://me:{live.PASSWORD}@127.0.0.1:{rtsp.port}/live", live.find_free_port()
    stack.enter_context(live.Replay(street, address))
    camera = {"name": "street", "source": address, "lines": {"road": live.LINE}}
    camera |= {"zones": {"curb": live.TAKEN}, "bays": {"P1": live.TAKEN, "P2": live.FREE}}
    refused = {"name": "refused", "source": address.replace(live.PASSWORD, "wrong-password")}
    rig = {"cameras": [camera, refused], "sites": {"town": {"entrances": ["road"]}}}
    mqtt = f"mqtt://127.0.0.1:{broker.port}/shop"
    server = live.create_server_process(tmp_path, port, rig, mqtt=mqtt, **live.OPTIONS)
    subscriber = stack.enter_context(live.Subscriber(broker.port))
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=90, trust_env=False)
    stack.enter_context(server), stack.enter_context(client)
    wait_until_counting()
    wait_until(lambda: client.get("/api/cameras").json()[1]["state"] == "refused")

    rtsp.kill()
    wait_until(lambda: subscriber["shop/camera/street/status"] == "offline")
    down = get_counts()
    assert (down["zones"]["curb"]["occupancy"], down["bays_free"]) == (None, None)
    assert set(down["bays"].values()) == {"unknown"} and client.get("/healthz").is_success
    assert subscriber["shop/camera/street/bay/P1"] == "None"
    broker.kill()
    rtsp.start()
    wait_until_counting()
    subscriber.messages.clear()
    broker.start()
    wait_until(lambda: subscriber["shop/camera/street/bay/P1"] == "ON")

    before = client.get("/api/events?after=0").json()
    server.kill()
    wait_until(lambda: subscriber["shop/status"] == "offline")  # the last will
    server.start()
    wait_until_counting()
    assert client.get("/api/events?after=0").json()[: len(before)] == before
    texts = [client.get(path).text for path in ("/api/status", "/metrics", "/api/events")]
    server.process.terminate()
    assert server.process.wait(60) == 0

    with closing(sqlite3.connect(tmp_path / "out/barreleye.db")) as db:
        events = [json.loads(text) for (text,) in db.execute("SELECT record FROM events")]
        [total] = db.execute("SELECT value FROM totals WHERE direction = 'in'")
    report = barreleye.report(tmp_path / "out")
    kinds = Counter(event["event"] for event in events)
    assert kinds == {"crossing": total[0], "enter": 1, "taken": 1}  # the parked car counts once
    assert report.counts["street"]["road"]["in"] == total[0] and report.events == len(events)
    [*_, last_row] = (tmp_path / "out/counts.csv").read_text().splitlines()
    assert f",site,town,occupancy,,{total[0]}," in last_row
    assert len({event["track"] for event in events}) == total[0] + 1
    texts += [str(subscriber.messages), server.log.read_text(), str(events)]
    assert not any(live.PASSWORD in text or "wrong-password" in text for text in texts)
