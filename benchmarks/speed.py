"""Speed relative to Ultralytics' YOLO26n-seg, as ratios of medians from interleaved runs.

python benchmarks/speed.py PEER_PYTHON NANO WARPED CROWDED_IMAGE

PEER_PYTHON is the interpreter of an environment that has ultralytics, onnxruntime and openvino.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

import barreleye
from barreleye.datasets.writer import write_dataset
from barreleye.detectors.runtime import RUNTIMES, open_session
from barreleye.files import read_json
from barreleye.geometry.letterbox import make_padded_batch, resize_image
from barreleye.media.images import write_image

OBJECT_COUNT, ROUNDS, CONSECUTIVE_CALLS = 50, 12, 4


def make_timer(function, *arguments):
    def measure_call():
        start_time = time.perf_counter()
        function(*arguments)
        return time.perf_counter() - start_time

    return measure_call


def measure_interleaved(tasks):
    """Return each task's median time in milliseconds.

    The first of each series of calls is discarded, because the previous task's threads still spin.
    """
    seconds = {name: [] for name in tasks}
    for name in [*tasks] * ROUNDS:
        time.sleep(0.1)
        seconds[name] += [tasks[name]() for _ in range(CONSECUTIVE_CALLS)][1:]
    return {name: 1000 * statistics.median(value) for name, value in seconds.items()}


def query_peer(*fields):
    """Send a task to `peer.py`, and return its result."""
    print(*fields, sep="\t", file=peer.stdin, flush=True)
    return float(peer.stdout.readline())


def compare_detection():
    query_peer("export")
    model = barreleye.train(data, directory / "run", init=nano, epochs=0, set=settings)
    network = open_session(onnx.load(directory / "peer.onnx"), "the peer")
    tasks = {"peer network": make_timer(network, np.zeros((1, 3, 480, 640), np.float32))}
    for runtime in RUNTIMES:
        scores = barreleye.load(model, conf=0.001)(frame).scores
        conf = scores[OBJECT_COUNT - 1 :][:2].mean()
        detector = barreleye.load(model, runtime=runtime, precision="float32", conf=conf)
        assert len(detector(frame).polygons) == OBJECT_COUNT
        session, batch = detector.predictor.network.session, make_padded_batch([frame[::2, ::2]])
        tasks[f"barreleye {runtime}"] = make_timer(lambda value: value(frame).polygons, detector)
        tasks[f"barreleye network {runtime}"] = make_timer(session, batch)
        tasks[f"peer {runtime}"] = lambda runtime=runtime: query_peer("detect", runtime)
    ms = measure_interleaved(tasks)
    print(*(f"{name}: {value:.1f} ms" for name, value in ms.items()), sep="\n")
    barreleye_ms, peer_ms = (
        min(ms[f"{library} {runtime}"] for runtime in RUNTIMES) for library in ("barreleye", "peer")
    )
    total_ms = ms["barreleye onnxruntime"]
    print(f"end-to-end speedup over the peer's network alone: {ms['peer network'] / total_ms:.2f}")
    print(f"end-to-end speedup, each on its fastest runtime: {peer_ms / barreleye_ms:.2f}")
    print(f"time outside the network: {1 - ms['barreleye network onnxruntime'] / total_ms:.0%}")


def compare_training():
    samples = [
        replace(s, split=("train", "val")[index % 2]) for index, s in enumerate(data.samples)
    ]
    write_dataset(data.with_samples(samples), "yolo", directory / "yolo")
    seconds = {"barreleye": [], "peer": []}
    for round_index in range(2):
        seconds["peer"].append(query_peer("train", directory / "yolo/data.yaml"))
        run = barreleye.train(
            data, directory / f"round{round_index}", init=nano, epochs=1, set=settings
        )
        seconds["barreleye"].append(read_json(run / "summary.json")["seconds"] / len(data))
    speed, peer_speed = (1 / statistics.mean(value) for value in seconds.values())
    print(
        f"training: {speed:.1f} images/s, peer {peer_speed:.1f}, speedup {speed / peer_speed:.2f}"
    )


python, nano, warped, image_path = sys.argv[1:]
frame = resize_image(barreleye.read_image(image_path), (1280, 966))
data = barreleye.read_dataset(warped, "train")
data = data.with_samples(data.samples[:96])
settings = {
    "val_fraction": 0,
    "validation": False,
    "export_checkpoint": "last",
    "view": "raw",
    "image_size": 640,
}
with tempfile.TemporaryDirectory() as temp_directory:
    write_image((directory := Path(temp_directory)) / "frame.png", frame)
    command = [python, Path(__file__).resolve().with_name("peer.py")]
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=directory, text=True, **pipes) as peer:
        compare_detection()
        compare_training()
