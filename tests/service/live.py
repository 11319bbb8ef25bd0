"""A street with known traffic, a cheap detector for it, and local cameras and brokers."""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from fractions import Fraction
from itertools import count
from pathlib import Path

import av
import cv2
import httpx
import numpy as np
import yaml
from paho.mqtt.client import CallbackAPIVersion, Client

from barreleye import Objects

PASSWORD = "hunter22"
SIZE = (320, 240)
OPTIONS = {"view": "raw", "size": 320}
LINE = [[160, 150], [160, 20]]  # `in` is to the right
ZONE = [[200, 40], [280, 40], [280, 140], [200, 140]]
TAKEN = [[40, 170], [100, 170], [100, 225], [40, 225]]
FREE = [[220, 170], [280, 170], [280, 225], [220, 225]]


def render_street(frames=20):
    """One car drives from left to right, and another stays parked in the bay `TAKEN`."""
    images = np.full((frames, SIZE[1], SIZE[0], 3), 50, np.uint8)
    for image, x in zip(images, np.linspace(-30, 320, frames).astype(int), strict=True):
        image[80:104, max(x, 0) : max(x + 30, 0)] = 255
        image[185:209, 55:85] = 255
    return list(images)


def find_cars(image):
    stats = cv2.connectedComponentsWithStats(cv2.inRange(image[..., 1], 200, 255))[2][1:]
    boxes = [(x, y, x + width, y + height) for x, y, width, height, area in stats if area > 200]
    return Objects(boxes, [0] * len(boxes), ["car"], [0.9] * len(boxes))


def wait_until(condition, timeout=90):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return result


def find_free_port(kind=socket.SOCK_STREAM):
    with socket.socket(type=kind) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Program:
    """A server on a port of 127.0.0.1, which can be killed and started again."""

    def __init__(self, arguments, directory, port):
        self.arguments, self.directory, self.port = arguments, directory, port
        self.log = directory / f"{port}.log"

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                self.arguments, cwd=self.directory, stdout=log, stderr=log
            )
        wait_until(lambda: is_listening(self.port) or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    __enter__ = start

    def __exit__(self, *_):
        self.kill()


def open_client(stack, server, **options):
    """Return an HTTP client that has `server` as an attribute. `stack` closes both."""
    stack.enter_context(server)
    client = httpx.Client(base_url=server.url, timeout=60, trust_env=False, **options)
    client.server = server
    return stack.enter_context(client)


def find_mosquitto():
    return shutil.which("mosquitto") or shutil.which("mosquitto", path="/usr/sbin")


def create_mosquitto(directory):
    port = find_free_port()
    (directory / "broker.conf").write_text(f"listener {port} 127.0.0.1\nallow_anonymous true\n")
    return Program([find_mosquitto(), "-c", "broker.conf"], directory, port)


def create_mediamtx(directory):
    """An RTSP server for the user `me`."""
    port, off = (
        find_free_port(),
        ("api", "metrics", "pprof", "playback", "rtmp", "hls", "webrtc", "srt"),
    )
    rights = [{"action": "publish"}, {"action": "read"}]
    settings = dict.fromkeys(off, False) | {
        "rtspAddress": f"127.0.0.1:{port}",
        "rtspTransports": ["tcp"],
        "readTimeout": "60s",
        "authInternalUsers": [{"user": "me", "pass": PASSWORD, "permissions": rights}],
        "paths": {"all_others": None},
    }
    (directory / "cameras.yml").write_text(yaml.safe_dump(settings))
    return Program(["mediamtx", "cameras.yml"], directory, port)


class Replay(threading.Thread):
    """Publishes a clip's packets at its frame rate, over and over, and again after any failure."""

    def __init__(self, clip, url):
        super().__init__(daemon=True)
        self.clip, self.url, self.closed = clip, url, threading.Event()

    def run(self):
        while not self.closed.wait(0.2):
            with suppress(av.FFmpegError, OSError):
                self._publish()

    def _publish(self):
        options = {"rtsp_transport": "tcp"}
        with av.open(str(self.clip)) as clip, av.open(self.url, "w", "rtsp", options) as out:
            source = clip.streams.video[0]
            stream, tick = out.add_stream_from_template(source), source.time_base
            packets = [
                (bytes(p), p.pts, p.dts, p.is_keyframe) for p in clip.demux(source) if p.size
            ]
            length = round(Fraction(len(packets)) / source.average_rate / tick)
            self.start_time, first = time.monotonic(), packets[0][2]
            for shift in count(-first, length):
                for data, pts, dts, is_keyframe in packets:
                    if self.closed.wait(
                        self.start_time + float((dts + shift) * tick) - time.monotonic()
                    ):
                        return
                    packet = av.Packet(data)
                    packet.pts, packet.dts, packet.time_base = pts + shift, dts + shift, tick
                    packet.stream, packet.is_keyframe = stream, is_keyframe
                    out.mux(packet)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.closed.set()
        self.join()


def launch_chromium(playwright):
    """Launch Chromium from the PATH, or else Playwright's. Root cannot use the sandbox."""
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    return playwright.chromium.launch(executable_path=path, chromium_sandbox=not is_root)


class Subscriber:
    """Keeps every message on a broker, as (topic, text)."""

    def __init__(self, port):
        self.messages, self.client = [], Client(CallbackAPIVersion.VERSION2)
        self.client.on_connect = lambda client, *_: client.subscribe("#", qos=1)
        self.client.on_message = lambda *a: self.messages.append(
            (a[2].topic, a[2].payload.decode(errors="surrogateescape"))
        )
        self.client.reconnect_delay_set(0.05, 0.05)
        self.client.connect("127.0.0.1", port)

    def __getitem__(self, topic):
        return dict(self.messages).get(topic)

    def __enter__(self):
        self.client.loop_start()
        return self

    def __exit__(self, *_):
        self.client.disconnect()
        self.client.loop_stop()


def create_server_process(directory, port, rig, **options):
    """`barreleye.serve` in a separate process, with `find_cars` unless a model is named."""
    code = (
        f"import json, logging, sys; sys.path.insert(0, {str(Path(__file__).parents[1])!r}); "
        "import barreleye; from service.live import find_cars; logging.basicConfig(level='INFO'); "
        "barreleye.serve(**{'model': find_cars} | json.loads(sys.argv[1]))"
    )
    (directory / "rig.yaml").write_text(yaml.safe_dump(rig))
    options |= {"sources": "rig.yaml", "output": "out", "port": port}
    return Program([sys.executable, "-c", code, json.dumps(options)], directory, port)
