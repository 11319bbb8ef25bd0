"""Live input, tested against a real RTSP server on the loopback interface."""

import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

import av
import numpy as np
import pytest
import yaml
from service.live import find_free_port, wait_until
from support import make_bright_box_frame, read_jsonl, read_video_frames

import barreleye
from barreleye import BarreleyeError
from barreleye.camera.views import LAYOUTS
from barreleye.media import containers
from barreleye.media.sources import list_sources
from barreleye.media.streams import iter_live_frames
from barreleye.pipeline.outputs import DETECTIONS, Outputs

PASSWORD = "hunter2"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with run_rtsp_server(tmp_path_factory.mktemp("rtsp"), "tcp") as url:
        yield url


@contextmanager
def run_rtsp_server(directory, transport):
    if not shutil.which("mediamtx"):
        pytest.skip("mediamtx is not installed; conda-forge has it")
    port, rtp_port = find_free_port(), find_free_port(socket.SOCK_DGRAM) // 2 * 2
    off = ("api", "metrics", "pprof", "playback", "rtmp", "hls", "webrtc", "srt")
    user = {
        "user": "me",
        "pass": PASSWORD,
        "permissions": [{"action": "publish"}, {"action": "read"}],
    }
    settings = dict.fromkeys(off, False) | {
        "rtspAddress": f"127.0.0.1:{port}",
        "rtspTransports": [transport],
        "rtpAddress": f"127.0.0.1:{rtp_port}",
        "rtcpAddress": f"127.0.0.1:{rtp_port + 1}",
        "readTimeout": "60s",
        "authInternalUsers": [user],
        "paths": {"all_others": None},
    }
    (directory / "server.yml").write_text(yaml.safe_dump(settings))
    with (
        (directory / "log").open("w") as log,
        subprocess.Popen(["mediamtx", "server.yml"], cwd=directory, stdout=log) as process,
    ):
        try:
            wait_until(lambda: "[RTSP]" in (directory / "log").read_text(), 20)
            assert (directory / "log").read_text().count("listener opened") <= 1
            yield f"rtsp://me:{PASSWORD}@127.0.0.1:{port}"
        finally:
            process.kill()


class Publisher(threading.Thread):
    def __init__(self, url, size=(160, 120), transport="tcp"):
        super().__init__(daemon=True)
        self.url, self.size, self.sent, self.stalled, self.ended = url, size, 0, False, False
        self.transport = transport
        self.start()
        wait_until(lambda: self.sent > 2)

    def run(self):
        with (
            suppress(av.FFmpegError),
            av.open(self.url, "w", "rtsp", options={"rtsp_transport": self.transport}) as out,
        ):
            stream = out.add_stream("libx264", 20, {"tune": "zerolatency", "g": "5"})
            stream.codec_context.width, stream.codec_context.height = self.size
            while not self.ended:
                time.sleep(0.05)
                if not self.stalled:
                    frame = av.VideoFrame.from_ndarray(
                        make_bright_box_frame(self.size), format="rgb24"
                    )
                    frame.pts = self.sent
                    out.mux(stream.encode(frame))
                    self.sent += 1

    def close(self):
        self.ended = True
        self.join()


def open_frames(url, fps=None):
    stop = threading.Event()
    (timer := threading.Timer(60, stop.set)).daemon = True
    timer.start()
    return closing(iter_live_frames(list_sources(url), fps, stop))


def test_it_reconnects_after_a_stall_a_drop_and_a_change_of_size(server, monkeypatch, caplog):
    monkeypatch.setattr(containers, "TIMEOUT", 2.0)
    url = f"{server}/gate"
    with closing(Publisher(url)) as first, open_frames(url) as frames:
        assert next(frames).image.shape == (120, 160, 3)
        first.stalled = True
        wait_until(lambda: ": timed out after 2 seconds" in caplog.text)
        first.stalled = False
        wait_until(lambda: "connected again" in caplog.text)
        first.close()
        with closing(Publisher(url, (320, 240))):
            assert any(frame.image.shape == (240, 320, 3) for frame in frames)
    assert PASSWORD not in caplog.text


def test_a_camera_that_offers_only_udp_is_read(tmp_path, caplog):
    with (
        run_rtsp_server(tmp_path, "udp") as server,
        closing(Publisher(url := f"{server}/live", transport="udp")),
        open_frames(url) as frames,
    ):
        assert next(frames).image.shape == (120, 160, 3) and not caplog.text


def test_a_slow_reader_skips_frames_and_does_not_lag(server):
    with closing(Publisher(url := f"{server}/quick")) as publisher, open_frames(url) as frames:
        first, sent = next(frames), publisher.sent
        wait_until(lambda: publisher.sent > sent + 40)
        assert next(frames).number > first.number + 20


@pytest.mark.parametrize("stop_signal", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_job_leaves_valid_files_and_continues_in_new_ones(
    server, run, tmp_path, stop_signal
):
    url, out = f"{server}/service{stop_signal}", tmp_path / "out"
    command = [
        sys.executable,
        "-m",
        "barreleye",
        "detect",
        url,
        "--model",
        run,
        "-o",
        out,
        "--fps",
        "8",
    ]

    def run_job(name, *options):
        with subprocess.Popen([*command, *options], stderr=subprocess.PIPE, text=True) as process:
            try:
                wait_until(
                    lambda: (out / name).exists() and (out / name).read_text().count("\n") > 15
                )
            finally:
                process.send_signal(stop_signal)
            assert PASSWORD not in process.communicate()[1]
        assert process.returncode == (0 if stop_signal == signal.SIGTERM else -signal.SIGKILL)

    with closing(Publisher(url)):
        run_job("detections.jsonl")
        before = (out / "detections.jsonl").read_bytes()
        run_job("detections_000002.jsonl")
    assert (out / "detections.jsonl").read_bytes() == before
    times = [datetime.fromisoformat(line["time"]) for line in read_jsonl(out / "detections.jsonl")]
    assert times[0].tzinfo == UTC and (times[-1] - times[0]).total_seconds() > (len(times) - 3) / 8
    videos = list(out.glob("*.mp4"))
    assert len(videos) == 2 and all(len(read_video_frames(path)) > 3 for path in videos)
    assert not any(
        PASSWORD in path.name or PASSWORD.encode() in path.read_bytes() for path in out.iterdir()
    )


def test_a_wrong_password_is_an_error_that_does_not_repeat_it(server, run, tmp_path, command):
    result = command(
        "detect", f"{server.replace(PASSWORD, 'mistaken')}/a", "--model", run, "-o", tmp_path
    )
    assert result.status == 2 and "Unauthorized" in result.err and "mistaken" not in result.err


def test_a_services_files_rotate_by_time_and_by_size(tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    with closing(Outputs(tmp_path, rotate=1)) as outputs:
        for clock[0], size in ((0, (160, 120)), (30, (161, 121)), (61, (161, 121))):
            outputs.write_record(DETECTIONS, {"at": clock[0]})
            outputs.write_video_frame(Path("a.mp4"), make_bright_box_frame(size), clock[0])
    assert [len(read_jsonl(path)) for path in sorted(tmp_path.glob("*.jsonl"))] == [2, 1]
    shapes = [np.shape(read_video_frames(path)[0][1]) for path in sorted(tmp_path.glob("*.mp4"))]
    assert shapes == [(120, 160, 3), (122, 162, 3), (122, 162, 3)]


def test_adapt_keeps_a_streams_frames_when_nothing_is_in_them(server, run, tmp_path, monkeypatch):
    monkeypatch.setitem(LAYOUTS, "best", LAYOUTS["fast"])
    options = {"teacher": lambda _: barreleye.Objects(), "init": run, "collect": "4s"}
    with closing(Publisher(url := f"{server}/empty")), pytest.raises(BarreleyeError) as error_info:
        barreleye.adapt(url, tmp_path / "student", **options)
    assert "frames are kept" in str(error_info.value) and PASSWORD not in str(error_info.value)
    assert len(list((tmp_path / "student/labels/images/camera-1").glob("*.jpg"))) > 1
    assert not (tmp_path / "student/model.onnx").exists()
