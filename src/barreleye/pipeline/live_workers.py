"""Worker processes that detect in live cameras' frames, so that one GIL does not bound them all.

A worker is a subprocess that exchanges pickles over its standard input and output. Unlike a process
pool's worker, it keeps its cameras' state while it is idle, exits when its parent is killed, and
receives a frame without further copies.
"""

import logging
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cache
from logging.handlers import BufferingHandler
from typing import IO, NamedTuple

import numpy as np

from barreleye.camera.camera import Camera
from barreleye.camera.config import CameraConfig
from barreleye.detectors.family import SessionNetwork
from barreleye.errors import BarreleyeError, summarize_error
from barreleye.pipeline.detector import Detector
from barreleye.pipeline.predictor import Predictor
from barreleye.pipeline.timeline import StoredCalibration, Timeline
from barreleye.pipeline.timeline_pipeline import TimelinePipeline
from barreleye.progress import log
from barreleye.structures import Objects
from barreleye.threads import get_cpu_count

_CAMERAS_PER_WORKER = 2  # a busy camera needs about a third of a core
# More workers than cores let the operating system balance busy and quiet cameras.
_MAX_WORKERS_PER_CORE = 2
_PIPE_BYTES = 2**18  # the default, 64 KiB, needs four times the context switches for a frame

FrameDetections = tuple[Objects, Camera | None]


class WorkerConfig(NamedTuple):
    """The number of workers, and a picklable function that loads the detector in each."""

    worker_count: int
    load: Callable[[], Detector]


class _Request(NamedTuple):
    """A frame of the timeline `name`. `timeline` is None if it is as in the previous request."""

    name: str
    timeline: Timeline | None
    image: np.ndarray


class _Response(NamedTuple):
    """`camera` and `calibration` are None if they are as in the previous response."""

    objects: Objects
    camera: Camera | None
    calibration: StoredCalibration | None


def choose_worker_count(predictor: Predictor, camera_count: int) -> int:
    """Return the default number of workers; 0 where they would only add memory and copies."""
    worker_count = min(camera_count // _CAMERAS_PER_WORKER, _MAX_WORKERS_PER_CORE * get_cpu_count())
    is_cpu_session = isinstance(predictor.network, SessionNetwork) and not predictor.on_gpu
    return worker_count if is_cpu_session and min(worker_count, get_cpu_count()) > 1 else 0


class LiveWorker:
    """The parent's handle of one worker. If the process exits, the next frame starts another."""

    def __init__(self, config: WorkerConfig) -> None:
        self._config, self._executor = config, ThreadPoolExecutor(1)
        self._cameras: dict[Timeline, Camera | None] = {}
        self._start_process()

    def submit_frame(self, timeline: Timeline, image: np.ndarray) -> Future[FrameDetections]:
        """Detect in the next frame of `timeline`, without feedback, and update its calibration."""
        if self.process.poll() is not None:
            self._executor.submit(_stop_process, self.process)
            self._start_process()
        version = timeline.config, timeline.view_number
        is_current = self._sent_versions.get(timeline) == version
        self._sent_versions[timeline] = version
        snapshot = None if is_current else replace(timeline, sources=[], start_times={})
        request = _Request(timeline.name, snapshot, image)
        return self._executor.submit(self._call_process, self.process, timeline, request)

    def close(self) -> None:
        self.process.kill()
        self._executor.shutdown()
        _stop_process(self.process)

    def _start_process(self) -> None:
        thread_count = max(1, get_cpu_count() // self._config.worker_count)
        variables = {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "LOKY_MAX_CPU_COUNT": str(thread_count),
        }
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import run_worker; run_worker()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | variables,
            pipesize=_PIPE_BYTES,
            process_group=0,  # Ctrl-C must not interrupt its imports
        )
        self._sent_versions: dict[Timeline, tuple[CameraConfig, int]] = {}
        _send_message(self.process.stdin, self._config.load)

    def _call_process(
        self, process: subprocess.Popen[bytes], timeline: Timeline, request: _Request
    ) -> FrameDetections:
        assert process.stdout
        view_number = timeline.view_number
        try:
            _send_message(process.stdin, request)
            response, messages = pickle.load(process.stdout)
        except EOFError, OSError, pickle.UnpicklingError:
            process.kill()
            raise BarreleyeError(f"its worker process exited with code {process.wait()}") from None
        for level, message in messages:
            log.log(level, "%s", message)
        if isinstance(response, BarreleyeError):
            raise response
        if response.calibration and timeline.view_number == view_number:
            timeline.calibration = response.calibration
        # Later steps compare cameras by identity, so an unchanged one must not be unpickled again.
        self._cameras[timeline] = camera = response.camera or self._cameras.get(timeline)
        return response.objects, camera


def _stop_process(process: subprocess.Popen[bytes]) -> None:
    """Close the pipes of a killed `process`, and wait for it."""
    with suppress(OSError), process:
        pass


def _send_message(pipe: IO[bytes] | None, message: object) -> None:
    assert pipe
    pickle.dump(message, pipe)
    pipe.flush()


class _WorkerState:
    """The pipelines of the cameras that one worker has been sent."""

    def __init__(self, load: Callable[[], Detector]) -> None:
        self._load_detector = cache(load)
        self._timelines: dict[str, Timeline] = {}
        self._pipelines: dict[str, TimelinePipeline] = {}
        self._sent_cameras: dict[str, Camera | None] = {}

    def detect_frame(self, request: _Request) -> _Response:
        name, snapshot, image = request
        if snapshot:
            vars(self._timelines.setdefault(name, snapshot)).update(vars(snapshot))
        timeline = self._timelines[name]
        if name not in self._pipelines:
            log.disabled = True  # the parent has logged the same messages
            detector = self._load_detector()
            log.disabled = False
            self._pipelines[name] = TimelinePipeline(timeline, detector)
        pipelines, previous_calibration = self._pipelines[name], timeline.calibration
        objects = (pipeline := pipelines.get_pipeline(image))(image)
        pipelines.store_calibration(image)
        previous_camera, self._sent_cameras[name] = self._sent_cameras.get(name), pipeline.camera
        return _Response(
            objects,
            None if pipeline.camera is previous_camera else pipeline.camera,
            None if timeline.calibration is previous_calibration else timeline.calibration,
        )


def run_worker() -> None:
    """Answer each request on standard input with a response and its log messages, until EOF."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):  # the parent handles them
        signal.signal(signal_number, signal.SIG_IGN)
    requests, responses = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a library's output must not corrupt the responses
    log.addHandler(handler := BufferingHandler(sys.maxsize))
    log.setLevel(logging.INFO)
    with suppress(EOFError, OSError, pickle.UnpicklingError), responses:
        state = _WorkerState(pickle.load(requests))
        while True:
            request: _Request = pickle.load(requests)
            try:
                response: _Response | BarreleyeError = state.detect_frame(request)
            except BarreleyeError as error:
                response = error
            except Exception as error:  # it may not be picklable
                response = BarreleyeError(summarize_error(error))
            messages = [(record.levelno, record.getMessage()) for record in handler.buffer]
            handler.flush()
            _send_message(responses, (response, messages))
