"""Live detection in worker processes, against detection in this process."""

from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice
from threading import Event, Timer

import psutil
import pytest
from service.live import wait_until
from support import find_bright, make_bright_box_frame, write_video

import barreleye
from barreleye.camera.config import CameraConfig
from barreleye.media.sources import list_sources
from barreleye.pipeline import live, live_workers
from barreleye.pipeline.live_workers import WorkerConfig, choose_worker_count
from barreleye.pipeline.timeline import Gap, Timeline

load_detector = partial(barreleye.load, find_bright, view="raw", size=160)


class HalveScores:
    def correct_objects(self, objects, image, finalize):
        return replace(objects, scores=objects.scores / 2)

    def correct_bays(self, config, image):
        return {}


@pytest.fixture
def video(tmp_path):
    frames = [make_bright_box_frame(left=left) for left in (20, 30, 40, 50)]
    return write_video(tmp_path / "a.mp4", frames, rate=20)


def create_timelines(video, names):
    config = CameraConfig(lens=180, mount="ceiling", height=3)
    return [Timeline(name, config, list_sources(video), True) for name in names]


def open_results(timelines, loop, workers):
    stop, detector = Event(), load_detector()
    (timer := Timer(90, stop.set)).daemon = True
    timer.start()
    config = replace(detector.config, conf=0.1, feedback=lambda *_: HalveScores())
    stream = live.LiveStream(detector.replace(config=config), timelines, 20, loop, workers=workers)
    return closing(stream.results(stop))


def list_worker_processes():
    children = psutil.Process().children()
    return [c for c in children if c.status() != "zombie" and "run_worker" in c.cmdline()[-1]]


def test_workers_give_the_results_and_calibrations_of_one_process(video, caplog):
    outputs = []
    for workers in (None, WorkerConfig(2, load_detector)):
        caplog.clear()
        timelines = create_timelines(video, "abc")
        with open_results(timelines, False, workers) as items:
            results = [item for item in islice(items, 15) if not isinstance(item, Gap)]
            assert len(list_worker_processes()) == (2 if workers else 0)
        assert not list_worker_processes()
        assert len(results) == 12 and len({id(result.camera) for result in results}) == 3
        assert all(result.objects.scores.max() <= 0.5 for result in results)
        records = {(result.timeline.name, result.frame): result.to_record() for result in results}
        calibrations = [timeline.calibration.record for timeline in timelines]
        outputs.append((records, calibrations, sorted(caplog.messages)))
    assert outputs[0] == outputs[1] and len(outputs[0][2]) == 3


def test_worker_applies_a_mask_edit_and_restarts_after_it_is_killed(video, monkeypatch):
    monkeypatch.setattr(live, "_RETRY_DELAY", 0)
    [timeline] = create_timelines(video, "a")
    with open_results([timeline], True, WorkerConfig(1, load_detector)) as items:
        results = (item for item in items if not isinstance(item, Gap))
        assert len(next(results).objects) == 1
        timeline.config = replace(timeline.config, mask=[[(0, 0), (110, 0), (110, 120), (0, 120)]])
        assert len(next(results).objects) == 0
        [process] = list_worker_processes()
        process.suspend()  # so that the next frame is pending when it is killed
        Timer(1, process.kill).start()
        gap = next(item for item in items if isinstance(item, Gap) and item.reason == "failed")
        assert "worker process exited with code" in gap.message
        assert len((result := next(results)).objects) == 0 and result.camera.mask.any()


def test_serve_loads_a_model_file_in_a_worker(video, nano, tmp_path):
    options = {"model": nano, "view": "raw", "size": 160, "port": 0, "loop": False, "fps": 20}
    options["classes"] = {"car": None}.keys()  # not picklable
    with barreleye.serve(video, tmp_path / "out", workers=4, wait=False, **options) as server:
        wait_until(lambda: server.status()["cameras"][0]["state"] in ("ended", "failed"))
        assert server.status()["cameras"][0]["frames"] == 4
        assert len(list_worker_processes()) == 1
    assert not list_worker_processes()


@pytest.mark.parametrize(("workers", "message"), [(-1, "0 or more"), (1, "model is a function")])
def test_serve_rejects_invalid_workers(video, tmp_path, workers, message):
    with pytest.raises(barreleye.BarreleyeError, match=message):
        barreleye.serve(video, tmp_path / "out", model=find_bright, workers=workers)


def test_default_worker_count_needs_a_session_several_cameras_and_cores(nano, monkeypatch):
    predictor = barreleye.load(nano, device="cpu").predictor
    for core_count, camera_count, expected in [(1, 6, 0), (8, 3, 0), (2, 6, 3), (2, 40, 4)]:
        monkeypatch.setattr(live_workers, "get_cpu_count", lambda count=core_count: count)
        assert choose_worker_count(predictor, camera_count) == expected
    assert choose_worker_count(load_detector().predictor, 6) == 0
