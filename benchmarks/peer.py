"""The Ultralytics process of `speed.py`. It runs in its own environment and working directory.

Each line on stdin names a task, and is answered with one number on stdout.
"""

import os
import sys
import time

os.environ |= {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": "."}
sys.modules["openvino_telemetry"] = None
responses, sys.stdout = sys.stdout, sys.stderr

import cv2  # noqa: E402
import torch  # noqa: E402
from ultralytics import YOLO  # noqa: E402

SIZE, OBJECT_COUNT = (480, 640), 50
models, frame = {}, cv2.imread("frame.png")


class StopTraining(Exception):
    pass


def export_models():
    """Export a random-weight model, biased so that each detection has a simple, realistic mask."""
    model = YOLO("yolo26n-seg.yaml")
    for name, tensor in model.model.named_parameters():
        if name.endswith(("proto.cv3.bn.bias", "cv4.0.2.bias", "cv4.1.2.bias", "cv4.2.2.bias")):
            torch.nn.init.ones_(tensor)
    model.save("peer.pt")
    for runtime, export_format in (("onnxruntime", "onnx"), ("openvino", "openvino")):
        path = YOLO("peer.pt").export(format=export_format, imgsz=SIZE)
        models[runtime] = YOLO(path, task="segment")
    import openvino

    compile_model = openvino.Core.compile_model  # patched to force float32 on every CPU

    def compile_in_float32(core, graph, device_name=None, config=None):
        settings = (config or {}) | {"INFERENCE_PRECISION_HINT": "f32"}
        return compile_model(core, graph, device_name, settings)

    openvino.Core.compile_model = compile_in_float32
    return 0


def measure_detection(runtime):
    start_time = time.perf_counter()
    [result] = models[runtime](frame, imgsz=SIZE, conf=1e-9, max_det=OBJECT_COUNT, verbose=False)
    assert len(result.masks.xy) == OBJECT_COUNT
    return time.perf_counter() - start_time


def measure_training(data):
    """Return training seconds per image, including data loading, after two warmup steps."""
    model, step_end_times = YOLO("yolo26n-seg.yaml"), []

    def record_step(_):
        step_end_times.append(time.perf_counter())
        if len(step_end_times) == 8:
            raise StopTraining

    model.add_callback("on_train_batch_end", record_step)
    torch.set_num_threads(os.cpu_count())  # Ultralytics' default leaves one core idle
    model.add_callback("on_train_start", lambda _: torch.set_num_threads(os.cpu_count()))
    try:
        model.train(data=data, imgsz=640, batch=4, device="cpu", plots=False, project=os.getcwd())  # noqa: PTH109
    except StopTraining:
        return (step_end_times[-1] - step_end_times[1]) / (4 * (len(step_end_times) - 2))


TASKS = {"export": export_models, "detect": measure_detection, "train": measure_training}
for line in sys.stdin:
    task, *arguments = line.rstrip("\n").split("\t")
    print(TASKS[task](*arguments), file=responses)
    responses.flush()
