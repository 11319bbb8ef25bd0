"""One model's AP50 and CPU time, with and without its ray branch: ray_branch.py RUN DATA"""

import sys
import tempfile
import time
from pathlib import Path

import barreleye
from barreleye.training.export import export_onnx

run, data = sys.argv[1:]
model, detectors = barreleye.load_torch_model(run), {}
with tempfile.TemporaryDirectory() as directory:
    for name in ("with", "without"):
        (path := Path(directory, f"{name}.onnx")).write_bytes(export_onnx(model))
        metrics, detectors[name] = barreleye.evaluate(path, data), barreleye.load(path)
        print(name, *(f"{key} AP50 {metrics[key]['ap50']:.3f}" for key in ("box", "polygon")))
        architecture = model.spec.architecture.model_copy(update={"ray_branch": False})
        model.spec = model.spec.model_copy(update={"architecture": architecture})
        model.network.head.ray_branch = None

seconds, samples = dict.fromkeys(detectors, 0.0), barreleye.read_dataset(data, "val").samples[:50]
for sample in samples:
    image = barreleye.read_image(sample.path)
    for name in ("with", "without", "without", "with"):
        start_time = time.process_time()
        detectors[name](image)
        seconds[name] += time.process_time() - start_time
for name, total in seconds.items():
    print(f"{name}: {1000 * total / (2 * len(samples)):.1f} ms of CPU per image")
