"""Nothing is sent or stored beyond what the user asked for."""

import os
import subprocess
import sys

import pytest
from support import find_bright, make_bright_box_frame, write_video

import barreleye

# Fails on any name lookup or outgoing connection that Python code attempts.
OFFLINE_MAIN = """
import os, sys
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and os._exit(9))
from barreleye.cli import main
main()
"""


@pytest.mark.parametrize("media", [True, False])
def test_the_report_embeds_a_frame_only_with_media(tmp_path, media):
    clip = write_video(
        tmp_path / "clip.mp4", [make_bright_box_frame(left=left) for left in range(20, 60, 5)]
    )
    barreleye.track(clip, output := tmp_path / "out", model=find_bright, view="raw", media=media)
    assert ("data:image/jpeg" in (output / "report.html").read_text()) == media
    assert (output / "clip.mp4").exists() == media


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_tracking_opens_no_connection_and_leaves_the_home_directory_empty(tmp_path, nano, runtime):
    clip = write_video(tmp_path / "clip.mp4", [make_bright_box_frame()] * 2)
    (home := tmp_path / "home").mkdir()
    environment = {key: os.environ[key] for key in ("PATH", "PYTHONPATH") if key in os.environ}
    options = ["--model", nano, "--runtime", runtime, "--view", "raw", "-o", tmp_path / "out"]
    command = [sys.executable, "-c", OFFLINE_MAIN, "track", clip, *options]
    subprocess.run(command, env=environment | {"HOME": str(home)}, check=True)
    assert [path for path in home.rglob("*") if path.is_file()] == []
