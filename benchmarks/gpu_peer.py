"""Ultralytics' side of `gpu.py`. It runs in its own environment, inside a temporary directory.

python gpu_peer.py TASK JSON_ARGUMENTS prints its measurements as JSON on the last line.
"""

import json
import os
import statistics
import sys
import time
from contextlib import suppress
from pathlib import Path

os.environ |= {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": "."}

import cv2
import torch
from ultralytics import YOLO


class TimingComplete(Exception):
    pass


def read_clock():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def time_training(name, data, batch, workers, device, size, warmup, steps):
    model, times = YOLO(f"{name}.yaml"), []

    def record_step(_):
        times.append(read_clock() if len(times) + 1 in (warmup, warmup + steps) else None)
        if len(times) == warmup + steps:
            raise TimingComplete

    model.add_callback("on_train_batch_end", record_step)
    with suppress(TimingComplete):
        options = {"batch": batch, "workers": workers, "device": device, "project": str(Path.cwd())}
        model.train(data=data, imgsz=size, plots=False, deterministic=False, **options)
    return steps * batch / (times[-1] - times[warmup - 1])


def train(models, **options):
    """Return images per second, by model."""
    return {name: time_training(name, **options) for name in models}


def predict(model, image, device, size, steps):
    """Return median milliseconds. The weights are random, so there is no mask to decode."""
    detector, pixels = YOLO(f"{model}.yaml"), cv2.imread(image)
    options = {
        "imgsz": size,
        "device": device,
        "quantize": 32 if device == "cpu" else 16,
        "verbose": False,
    }
    network_times, total_times = [], []
    for _ in range(steps):
        start_time = read_clock()
        [result] = detector(pixels, **options)
        total_times.append(1000 * (read_clock() - start_time))
        network_times.append(result.speed["inference"])
    return {
        f"{model}, PyTorch network": statistics.median(network_times),
        f"{model}, PyTorch, image to results": statistics.median(total_times),
    }


if __name__ == "__main__":
    measurements = {"train": train, "predict": predict}[sys.argv[1]](**json.loads(sys.argv[2]))
    print(f"\n{json.dumps(measurements)}")
