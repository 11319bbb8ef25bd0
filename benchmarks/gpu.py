"""Check and time training and inference on a GPU, beside Ultralytics, on generated data.

python benchmarks/gpu.py [--peer PEER_PYTHON] [--batch 16 64] [--device cuda:0]

PEER_PYTHON is the interpreter of an environment that has ultralytics. Both sides train from random
weights on the same 640x640 JPEG files with polygon labels, with mixed precision and the same number
of workers. Throughput includes data loading. The exit status is 1 if a check fails.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import joblib
import numpy as np
import onnxruntime
import torch

import barreleye
from barreleye.datasets.demo_scene import write_garage
from barreleye.datasets.writer import write_dataset
from barreleye.geometry.letterbox import resize_image
from barreleye.media.images import write_image
from barreleye.training import hardware
from barreleye.training.recipe import Recipe

IMAGE_SIZE = 640
PEER_MODELS = ("yolo26n-seg", "yolo26n")
THROUGHPUT_SETTINGS = {"tuning": "scratch", "image_size": IMAGE_SIZE, "epochs": 1}
THROUGHPUT_SETTINGS |= {"val_fraction": 0, "validation": False, "export_checkpoint": "last"}
VARIANTS = {
    "barreleye": {},
    "barreleye with mosaic": {"augment.mosaic": 1},
    "barreleye without CUDA graphs": {"cuda_graphs": False},
}


def render_images(directory, seed, count):
    dataset = barreleye.read_dataset(write_garage(directory, f"part{seed}", count, seed))
    samples, size, scale = [], (IMAGE_SIZE, IMAGE_SIZE), IMAGE_SIZE / dataset[0].size[0]
    for sample in dataset.samples:
        path = directory / f"{seed}-{sample.id}.jpg"
        write_image(path, resize_image(barreleye.read_image(sample.path), size))
        objects = sample.objects[~sample.objects.ignore].scale_coordinates(scale, scale)
        samples.append(replace(sample, path=path, size=size, objects=objects, id=path.stem))
    return dataset.with_samples(samples)


def generate_data(directory, count):
    """Render about `count` images as a YOLO dataset, of which an eighth are for validation."""
    parts = joblib.Parallel(-1, backend="threading")(
        joblib.delayed(render_images)(directory / "rendered", seed, count // 8) for seed in range(8)
    )
    samples = [
        replace(sample, split="train" if index else "val")
        for index, part in enumerate(parts)
        for sample in part.samples
    ]
    write_dataset(parts[0].with_samples(samples), "yolo", directory / "data")
    return directory / "data"


def repeat_training_files(data, directory, count):
    """Copy `data` with `count` training files, so that a timed run stays within one epoch."""
    shutil.copytree(data, directory)
    paths = [sample.path for sample in barreleye.read_dataset(directory, "train").samples]
    for index in range(count - len(paths)):
        image_path = paths[index % len(paths)]
        label_path = Path(str(image_path).replace("/images/", "/labels/")).with_suffix(".txt")
        for path in (image_path, label_path):
            path.with_stem(f"copy{index}").hardlink_to(path)
    return directory


def synchronize_device():
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class StepTimer(barreleye.Callback):
    def __init__(self):
        self.times = []

    def on_step_end(self, trainer, batch, losses):
        if trainer.state.steps in (options.warmup, options.warmup + options.steps):
            synchronize_device()
            self.times.append(time.perf_counter())
            trainer.should_stop = len(self.times) == 2


def time_training(dataset, batch_size, settings):
    timer = StepTimer()
    with tempfile.TemporaryDirectory() as run:
        settings = THROUGHPUT_SETTINGS | {"batch_size": batch_size} | settings
        barreleye.train(dataset, run, set=settings, callbacks=[timer], device=str(device))
    return options.steps * batch_size / (timer.times[1] - timer.times[0])


def measure_milliseconds(function):
    durations = []
    for _ in range(options.steps):
        start_time = time.perf_counter()
        function()
        synchronize_device()
        durations.append(time.perf_counter() - start_time)
    return 1000 * statistics.median(durations)


def call_peer(directory, task, **arguments):
    arguments |= {"device": str(device), "size": IMAGE_SIZE, "steps": options.steps}
    script = Path(__file__).resolve().with_name("gpu_peer.py")
    process = subprocess.run(
        [options.peer, script, task, json.dumps(arguments)],
        cwd=directory,
        capture_output=True,
        text=True,
    )
    if process.returncode:
        sys.exit(f"The peer failed:\n{process.stderr[-3000:]}")
    return json.loads(process.stdout.splitlines()[-1])


def report_check(description, is_passed):
    print(f"{'PASS' if is_passed else 'FAIL'}: {description}", flush=True)
    return is_passed


def check_training(data, run):
    """Train on the device, and score the exported file on the CPU."""
    settings = {"prompt": "none", "epochs": options.epochs, "val_interval": 20}
    barreleye.train(data, run, recipe="demo", set=settings, device=str(device))
    trained_ap = json.loads((run / "summary.json").read_text())["result"]["box_ap50"]
    exported_ap = barreleye.evaluate(run, data, device="cpu")["box"]["ap50"]
    description = f"box AP50 is {trained_ap:.3f} in training, and {exported_ap:.3f} for model.onnx"
    return report_check(description, trained_ap > 0.5 and abs(trained_ap - exported_ap) < 0.02)


def compare_training(data, directory):
    count = max(options.batch) * (options.warmup + options.steps + 1)
    data = repeat_training_files(data, directory / "repeated", count)
    dataset = barreleye.read_dataset(data, "train")
    workers = hardware.resolve_hardware_settings(Recipe(), device).num_workers
    for batch_size in options.batch:
        rates = {}
        for name, settings in VARIANTS.items():
            rate = rates[name] = time_training(dataset, batch_size, settings)
            print(f"Training, batch {batch_size}, {name}: {rate:.0f} images/s", flush=True)
        if not options.peer:
            continue
        arguments = {"data": str(data / "data.yaml"), "batch": batch_size, "workers": workers}
        peer_rates = call_peer(
            directory, "train", models=PEER_MODELS, warmup=options.warmup, **arguments
        )
        for name, rate in peer_rates.items():
            ratios = ", ".join(f"{variant} {rates[variant] / rate:.2f}x" for variant in VARIANTS)
            print(
                f"Training, batch {batch_size}, {name}: {rate:.0f} images/s; {ratios}", flush=True
            )


def compare_inference(data, run, directory):
    image_path = barreleye.read_dataset(data, "val")[0].path
    image, is_passed = barreleye.read_image(image_path), True
    model = barreleye.load_torch_model(run).to(device, memory_format=torch.channels_last).eval()
    pixels = torch.from_numpy(image)[None].to(device).permute(0, 3, 1, 2)
    precision = "float16" if device.type == "cuda" else "float32"
    with torch.inference_mode(), hardware.autocast(precision, device):
        times = {"barreleye, PyTorch network": measure_milliseconds(lambda: model(pixels))}
    if device.type == "cuda" and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        expected, actual = (barreleye.load(run, device=name)(image) for name in ("cpu", "cuda"))
        is_close = len(actual) == len(expected) and np.allclose(
            actual.boxes, expected.boxes, atol=1
        )
        is_passed = report_check(
            "ONNX Runtime's CUDA provider detects the same boxes as its CPU's", is_close
        )
        detector = barreleye.load(run, size=IMAGE_SIZE, device="cuda")
        times["barreleye, ONNX Runtime, image to polygons"] = measure_milliseconds(
            lambda: detector(image)
        )
    else:
        print("SKIP: ONNX Runtime's CUDA provider; it needs a GPU and the onnxruntime-gpu package")
    if options.peer:
        times |= call_peer(directory, "predict", model=PEER_MODELS[0], image=str(image_path))
    for name, milliseconds in times.items():
        print(f"Inference, batch 1, {name}: {milliseconds:.1f} ms", flush=True)
    return is_passed


def main():
    print(torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU", torch.__version__)
    with tempfile.TemporaryDirectory() as temp_directory:
        directory = Path(temp_directory)
        data = generate_data(directory, options.images)
        compare_training(data, directory)
        is_passed = check_training(data, directory / "run")
        is_passed &= compare_inference(data, directory / "run", directory)
    print(f"Total: {time.monotonic() - start_time:.0f} s")
    return int(not is_passed)


if __name__ == "__main__":
    start_time = time.monotonic()
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--peer", metavar="PEER_PYTHON")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--batch", type=int, nargs="+", default=[16])
    parser.add_argument("--images", type=int, default=192, help="distinct images to render")
    parser.add_argument(
        "--warmup", type=int, default=50, help="steps, which drain the prefetch queue"
    )
    parser.add_argument("--steps", type=int, default=80, help="timed steps")
    parser.add_argument("--epochs", type=int, default=60, help="of the run that must learn")
    options = parser.parse_args()
    device = hardware.select_device(options.device)
    sys.exit(main())
