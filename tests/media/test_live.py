"""Live input, tested against mock cameras on the loopback interface."""

import base64
import io
import threading
import time
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from types import SimpleNamespace

import av
import pytest
from PIL import Image
from support import find_bright, make_bright_box_frame, write_video

import barreleye
from barreleye import BarreleyeError
from barreleye.media import streams
from barreleye.media.sources import list_sources
from barreleye.media.streams import StreamReader, StreamState, iter_live_events
from barreleye.media.video import Frame


@pytest.fixture
def camera():
    """Serves `camera.body` at any path, and records each request's path and credentials."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            login = base64.b64decode(self.headers.get("Authorization", "Basic ")[6:]).decode()
            camera.requests.append((self.path, login))
            refused = "private" in self.path and login != f"me:{camera.password}"
            self.send_response(401 if refused else camera.status)
            self.send_header("WWW-Authenticate", 'Basic realm="camera"')
            body = b"" if refused else camera.body
            if camera.sends_content_length:
                self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            with suppress(OSError):
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    Image.fromarray(make_bright_box_frame()).save(jpeg := io.BytesIO(), "JPEG")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        camera = SimpleNamespace(
            body=jpeg.getvalue(), status=200, sends_content_length=True, requests=[]
        )
        camera.password, camera.address = "p@s/s#w&?d 1", f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield camera
        server.shutdown()


@pytest.fixture(autouse=True)
def _shorten_retry_delays(monkeypatch):
    monkeypatch.setattr(streams, "_RETRY_DELAY_RANGE", (0.02, 0.05))


def open_events(*urls):
    stop = threading.Event()
    (timer := threading.Timer(60, stop.set)).daemon = True
    timer.start()
    return closing(iter_live_events(list_sources(urls), 50, stop))


def read_frames(events, count):
    frames = list(islice((event for event in events if isinstance(event, Frame)), count))
    assert len(frames) == count
    return frames


@pytest.mark.parametrize("path", ["snap.jpg", "cgi-bin/snapshot.cgi?pwd=a#b%20d", "1.jpeg?t=%2d"])
def test_a_snapshot_url_is_polled_without_warnings(camera, caplog, path):
    with open_events(f"http://{camera.address}/{path}") as events:
        assert all(frame.image.shape == (120, 160, 3) for frame in read_frames(events, 4))
    assert not caplog.text and camera.requests[0][0] == f"/{path.replace('#', '%23')}"


@pytest.mark.parametrize("suffix", ["flv", "ts", "mp4"])
def test_a_url_is_a_file_or_a_stream_depending_on_its_response(camera, tmp_path, suffix):
    layout = {"movflags": "frag_keyframe+empty_moov"} if suffix == "mp4" else {}
    path = write_video(tmp_path / f"a.{suffix}", [make_bright_box_frame()] * 10, options=layout)
    camera.body, url = path.read_bytes(), f"http://{camera.address}/live.{suffix}"
    camera.sends_content_length = False
    with open_events(url) as events:
        assert any(isinstance(event, Frame) and event.number > 25 for event in events)


def test_a_file_on_a_web_server_is_read_once(camera, tmp_path):
    camera.body = write_video(tmp_path / "a.mkv", [make_bright_box_frame()] * 10).read_bytes()
    url, out = f"http://{camera.address}/hunter2/clip.mkv?token=hunter2", tmp_path / "out"
    assert list_sources(url)[0].kind == "video"
    assert barreleye.detect(url, out, model=find_bright, view="raw").frames == 10
    assert not any(b"hunter2" in bytes(path) + path.read_bytes() for path in out.iterdir())


def test_an_unescaped_password_logs_in(camera):
    with open_events(f"http://me:{camera.password}@{camera.address}/private") as events:
        assert read_frames(events, 1)[0].source.name.startswith(f"http://{camera.address}/")


def test_two_channels_of_a_recorder_are_two_cameras_of_a_rig(camera, tmp_path, monkeypatch):
    monkeypatch.setenv("PASSWORD", "hunter2")
    url = f"http://{camera.address}/video.cgi?pwd=${{PASSWORD}}&which="
    entries = "".join(f"- {{name: {name}, source: '{url}{name}'}}\n" for name in ("hall", "yard"))
    (rig := tmp_path / "rig.yaml").write_text(f"cameras:\n{entries}")
    urls = [url.replace("${PASSWORD}", "hunter2") + name for name in ("yard", "hall")]
    names = {}
    with closing(barreleye.stream(urls, model=find_bright, view="raw", rig=rig)) as results:
        while len(names) < 2:
            result = next(results)
            names[result.source] = result.config.name
            assert "hunter2" not in f"{result} {result.config} {result.to_record()}"
    assert [names[source.name] for source in list_sources(urls)] == ["yard", "hall"]


def test_a_refused_password_is_tried_once_while_other_cameras_continue(camera, caplog):
    urls = f"http://{camera.address}/live", f"http://me:hunter2@{camera.address}/private"
    with open_events(*urls) as events:
        assert any(getattr(event, "state", None) == "password refused" for event in events)
        read_frames(events, 15)
    assert [login for _, login in camera.requests].count("me:hunter2") == 1
    assert caplog.text.count("password is refused") == 1 and "hunter2" not in caplog.text


def test_a_password_that_is_refused_later_ends_the_only_stream(camera):
    with open_events(f"http://me:{camera.password}@{camera.address}/private") as events:
        read_frames(events, 1)
        camera.password = "changed"
        with pytest.raises(BarreleyeError, match="password is refused"):
            list(events)


def test_a_lost_stream_reports_the_time_of_its_last_frame(camera):
    with open_events(f"http://{camera.address}/live") as events:
        [first] = read_frames(events, 1)
        camera.status = 503
        lost = next(event for event in events if not isinstance(event, Frame))
        camera.status, repaired = 200, time.time()
        restored, frame = next(events), next(events)
    assert (lost.state, restored.state) == ("lost", "live") and "5XX" in lost.error_message
    assert first.time <= lost.since < repaired <= restored.since <= frame.time


def test_a_reader_waits_for_a_camera_that_is_still_starting(camera):
    camera.status = 503
    with StreamReader(list_sources(f"http://{camera.address}/live")[0]) as reader:
        assert reader.update_event.wait(60) and reader.status.state == StreamState.CONNECTING
        assert reader.status.error_message and reader.get_latest_frame() is None
        camera.status, deadline = 200, time.monotonic() + 60
        while reader.get_latest_frame() is None and time.monotonic() < deadline:
            time.sleep(0.02)
        assert reader.status.state == StreamState.LIVE


def test_ffmpegs_log_has_no_secret_when_enabled(camera, caplog):
    caplog.set_level(1, "libav")
    av.logging.set_level(av.logging.DEBUG)
    try:
        with open_events(f"http://{camera.address}/live?pwd=hunter2") as events:
            read_frames(events, 2)
    finally:
        av.logging.set_level(None)
    assert "libav" in caplog.text and "hunter2" not in caplog.text


class Webcam:
    """A file behind a driver that, as macOS's does, raises EAGAIN between frames."""

    def __init__(self, path):
        self._file = av.open(str(path))
        self._packets = self._file.demux(video=0)
        self.format, self.streams = self._file.format, self._file.streams

    def demux(self):
        if (packet := next(self._packets, None)) is None:
            time.sleep(0.05)
        else:
            yield packet
        raise av.error.BlockingIOError(35, "Resource temporarily unavailable")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()


@pytest.mark.parametrize(
    ("system", "device", "driver"),
    [
        ("darwin", "1:none", "avfoundation"),
        ("win32", "video=@second", "dshow"),
        ("linux", "/dev/video1", "v4l2"),
    ],
)
def test_a_webcam_opens_once_with_the_systems_driver(tmp_path, monkeypatch, system, device, driver):
    path, opened = write_video(tmp_path / "a.mkv", [make_bright_box_frame()] * 5), []
    kinds = {"@first": "video", "@microphone": "audio", "@second": "video"}
    devices = [SimpleNamespace(name=name, media_types=[kind]) for name, kind in kinds.items()]
    monkeypatch.setattr(av, "enumerate_input_devices", lambda _: devices)
    monkeypatch.setattr(streams, "sys", SimpleNamespace(platform=system))
    monkeypatch.setattr(
        streams, "open_container", lambda *arguments: opened.append(arguments) or Webcam(path)
    )
    with open_events(1) as events:
        assert any(isinstance(event, Frame) and event.number == 4 for event in events)
    assert [(arguments[0], arguments[2]) for arguments in opened] == [(device, driver)]
