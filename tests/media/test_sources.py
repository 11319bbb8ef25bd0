import os
import sqlite3
from contextlib import closing

import numpy as np
import pytest
from PIL import Image
from support import find_bright, make_bright_box_frame, read_jsonl, write_video

import barreleye
from barreleye import BarreleyeError
from barreleye.media.sources import list_sources


@pytest.fixture
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [
        "a/10.jpg",
        "a/2.JPG",
        "a/2.bmp",
        "a/._2.JPG",
        "a/notes.txt",
        "b/10.jpg",
        "b/c [1].avi",
    ]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    return tmp_path


def list_outputs(*arguments, **options):
    return [source.output.as_posix() for source in list_sources(arguments, **options)]


def test_every_file_gets_a_distinct_output(tree):
    assert list_outputs("a") == ["2.JPG", "2-2.jpg", "10.jpg"]
    assert list_outputs("a/10.jpg", "b/10.jpg", "./a/10.jpg") == ["a/10.jpg", "b/10.jpg"]
    assert list_outputs("*/10.jpg") == ["a/10.jpg", "b/10.jpg"]
    assert (
        list_outputs("b/c [1].avi")
        == list_outputs((tree / "b/c [1].avi").as_uri())
        == ["c [1].mp4"]
    )


def test_the_output_directory_is_not_searched(tree):
    assert list_outputs(".", output_directory=tree / "a") == ["b/10.jpg", "b/c [1].mp4"]


def test_linked_directories_are_searched_once(tree):
    (tree / "b/linked").symlink_to("../a")
    (tree / "a/loop").symlink_to("../b")
    assert list_outputs("b") == [
        "10.jpg",
        "c [1].mp4",
        *(f"linked/{name}" for name in list_outputs("a")[:3]),
    ]


def test_webcams_and_urls_are_streams(tree):
    sources = list_sources([0, "/dev/v4l/by-id/usb-1", "rtsp://me:secret@cam.test:554/live.mp4"])
    assert [source.kind for source in sources] == ["stream"] * 3
    assert "secret" not in repr(sources)


@pytest.mark.parametrize("arguments", ["missing.jpg", "*.png", "a/*.txt"])
def test_a_source_without_matches_is_an_error(tree, arguments):
    with pytest.raises(BarreleyeError, match="no "):
        list_sources(arguments)


def test_each_file_in_a_recorders_directory_is_processed_or_reported(tmp_path, caplog):
    (directory := tmp_path / "nvr").mkdir()
    raw = write_video(tmp_path / "a.h264", [make_bright_box_frame()]).read_bytes()
    readable = {"a.dav": raw, "b.264": raw, "c.vendor": raw}
    readable["hiv00001"] = write_video(
        tmp_path / "a.ts", [make_bright_box_frame()] * 5
    ).read_bytes()
    Image.fromarray(make_bright_box_frame()).save(tmp_path / "a.jpg")
    readable["snap.cgi"] = (tmp_path / "a.jpg").read_bytes()
    unreadable = {"locked.sec": np.random.default_rng(0).bytes(5000), "empty.m2ts": b""}
    sidecars = {"a.txt": b"0 .5 .5 .1 .1", "LICENSE": b"Free", "Thumbs.db": bytes(9), "done": b""}
    for name, content in (readable | unreadable | sidecars).items():
        (directory / name).write_bytes(content)
    with closing(sqlite3.connect(directory / "events")) as database:
        database.execute("create table events (time)")
    (directory / "unmounted").symlink_to("nowhere")
    os.mkfifo(directory / "pipe")

    outcome = barreleye.detect(directory, tmp_path / "out", model=find_bright, view="raw")
    processed = {line["source"] for line in read_jsonl(tmp_path / "out/detections.jsonl")}
    assert processed == {str(directory / name) for name in readable}
    assert (tmp_path / "out/snap.jpg").exists()
    failed = {failure.partition(": ")[0] for failure in outcome.failures}
    assert failed == {str(directory / name) for name in (*unreadable, "unmounted")}
    assert all(f"nvr/{name}" in caplog.text for name in ("a.txt", "Thumbs.db", "LICENSE"))
