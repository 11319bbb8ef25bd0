import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from support import (
    detect_and_signal_once,
    find_bright,
    make_bright_box_frame,
    read_jsonl,
    read_video_frames,
    write_video,
)

import barreleye
from barreleye import BarreleyeError
from barreleye.media.images import write_image
from barreleye.media.sources import list_sources
from barreleye.media.video import VideoFile, read_frames
from barreleye.pipeline.chunks import split_video

LINE = {"gate": [(160, 0), (160, 120)]}
RAW_OPTIONS = {"model": find_bright, "view": "raw", "size": 320}


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    """A bright square that oscillates across the center line 7 times, once per chunk boundary."""
    lefts = np.abs((np.arange(420) * 4 + 260) % 480 - 240) + 20
    frames = [make_bright_box_frame((320, 120), left) for left in lefts]
    return write_video(tmp_path_factory.mktemp("clip") / "clip.mp4", frames)


def read_outputs(directory):
    return [
        (directory / name).read_text() for name in ("tracks.jsonl", "events.jsonl", "counts.csv")
    ]


@pytest.fixture(scope="module")
def expected_outputs(clip, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("single_process")
    counts = barreleye.track(clip, output_directory, lines=LINE, media=False, **RAW_OPTIONS).counts[
        str(clip)
    ]["gate"]
    assert counts["in"] + counts["out"] == 7
    return read_outputs(output_directory)


@pytest.mark.parametrize("fps", [None, 3])
@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_video_chunks_concatenate_to_the_full_video(tmp_path, suffix, fps):
    frames = [make_bright_box_frame(left=index % 100) for index in range(420)]
    [source] = list_sources(write_video(tmp_path / f"a.{suffix}", frames))
    chunk_frames, chunks = [], split_video(source)
    for chunk in chunks:
        with VideoFile(source) as video:
            chunk_frames += video.iter_frames(fps, chunk.span)
    assert len(chunks) == 4
    for actual, expected in zip(chunk_frames, read_frames(source, fps), strict=True):
        assert (actual.number, actual.time) == (expected.number, expected.time)
        assert (actual.image == expected.image).all()


def test_workers_match_a_single_process(clip, expected_outputs, tmp_path):
    barreleye.track(clip, tmp_path, lines=LINE, workers=2, **RAW_OPTIONS)
    assert read_outputs(tmp_path) == expected_outputs
    assert len(read_video_frames(tmp_path / "clip.mp4")) == 420
    assert not (tmp_path / ".parts").exists()


@pytest.fixture
def interrupted_job(tmp_path):
    """A clip whose frame 330 makes the test model send a signal, if the trigger file exists."""
    frames = [make_bright_box_frame(left=index % 100) for index in range(420)]
    frames[330][:16, :16] = 150
    (tmp_path / "trigger").touch()
    return write_video(tmp_path / "a.mp4", frames), tmp_path / "trigger", tmp_path / "out"


def test_chunk_of_a_killed_worker_is_retried(interrupted_job, caplog):
    clip, trigger, output_directory = interrupted_job
    barreleye.detect(
        clip,
        output_directory,
        model=partial(detect_and_signal_once, trigger, 0),
        view="raw",
        workers=1,
        media=False,
    )
    assert [line["frame"] for line in read_jsonl(output_directory / "detections.jsonl")] == list(
        range(420)
    )
    assert "A worker died" in caplog.text


def test_interrupted_job_resumes_from_completed_chunks(interrupted_job):
    clip, trigger, output_directory = interrupted_job
    options = {
        "model": partial(detect_and_signal_once, trigger, os.getpid()),
        "view": "raw",
        "media": False,
    }
    with pytest.raises(KeyboardInterrupt):
        barreleye.detect(clip, output_directory, workers=1, **options)
    with pytest.raises(BarreleyeError, match="exists already"):
        barreleye.detect(clip, output_directory, workers=1, conf=0.5, **options)
    trigger.with_suffix(".calls").write_text("")
    barreleye.detect(clip, output_directory, workers=1, **options)
    assert [line["frame"] for line in read_jsonl(output_directory / "detections.jsonl")] == list(
        range(420)
    )
    assert len(trigger.with_suffix(".calls").read_text()) <= 210


def test_workers_process_images_and_report_a_corrupt_one(tmp_path):
    for index in range(40):
        write_image(tmp_path / f"in/{index:02d}.png", make_bright_box_frame(left=index))
    (tmp_path / "in/20.png").write_bytes(b"\x89PNG")
    outcome = barreleye.detect(tmp_path / "in", tmp_path / "out", workers=1, **RAW_OPTIONS)
    assert len(outcome.failures) == 1 and "20.png" in outcome.failures[0]
    lefts = [
        round(line["objects"][0]["box"][0])
        for line in read_jsonl(tmp_path / "out/detections.jsonl")
    ]
    assert lefts == [index for index in range(40) if index != 20]
    assert len(list((tmp_path / "out").glob("*.png"))) == 39


def start_cluster(worker_count):
    distributed = pytest.importorskip("distributed")
    addresses = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_port": 0}
    return distributed.LocalCluster(n_workers=worker_count, threads_per_worker=2, **addresses)


def test_dask_cluster_matches_a_single_process_and_reports_import_errors(
    clip, expected_outputs, tmp_path
):
    with start_cluster(worker_count=1) as cluster:
        options = {"scheduler": cluster.scheduler_address, "media": False, **RAW_OPTIONS}
        barreleye.track(clip, tmp_path, lines=LINE, **options)
        assert read_outputs(tmp_path) == expected_outputs

        with cluster.get_client() as client:  # make every barreleye module unimportable
            client.run(
                lambda: sys.modules.update(
                    {name: None for name in sys.modules if name.startswith("barreleye")}
                )
            )
        expected = f"worker of Dask scheduler {cluster.scheduler_address} cannot import barreleye"
        with pytest.raises(BarreleyeError, match=expected):
            barreleye.detect(clip, tmp_path / "failed", **options)


def test_lost_dask_scheduler_is_reported(clip, tmp_path):
    with start_cluster(worker_count=0) as cluster, ThreadPoolExecutor(1) as executor:
        address = cluster.scheduler_address
        job = executor.submit(barreleye.detect, clip, tmp_path, scheduler=address, **RAW_OPTIONS)
        while not (cluster.scheduler.tasks or job.done()):
            time.sleep(0.05)
        cluster.close()
        with pytest.raises(BarreleyeError, match=f"Lost the connection to .*scheduler {address}"):
            job.result(timeout=30)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [({"workers": 0}, "give a number"), ({"workers": 1, "scheduler": "x"}, "its own workers")],
)
def test_invalid_worker_options_are_rejected(clip, tmp_path, options, expected_message):
    with pytest.raises(BarreleyeError, match=expected_message):
        barreleye.detect(clip, tmp_path / "out", **options, **RAW_OPTIONS)
    assert not (tmp_path / "out").exists()
