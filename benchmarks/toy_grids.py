"""Smoke test: run every built-in sweep grid on four frames, with small random-weight models.

python benchmarks/toy_grids.py DATA DIR
"""

import sys

import barreleye
from barreleye.sweeps.grid import GRID_DIRECTORY
from barreleye.training.recipe import list_bundled_files

data, output = sys.argv[1:]
failure_count = 0
for name in sorted(list_bundled_files(GRID_DIRECTORY)):
    model = "timm/test_resnet" if name.startswith("vp") else "yolov5-n"
    settings = {"model": model, "image_size": 320, "batch_size": 2}
    result = barreleye.sweep(
        name, output, data=data, init="random", epochs=1, frames=4, set=settings
    )
    print(f"{name}: {len(result.rows)} rows, {len(result.failures)} failed", flush=True)
    failure_count += len(result.failures)
sys.exit(bool(failure_count))
