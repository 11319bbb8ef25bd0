"""Both papers' tables on real fisheye: python benchmarks/papers.py SHARED STUDENT OUT [TABLE...]

STUDENT is a run of `adapt` on the three traffic clips. Each row trains on its pseudo-labels for two
cameras, and SHARED/tools/score_clips.py scores it on the labeled frames of two other cameras. Run
the command again to resume. The tables are `prompt`, `camera` and `parking`.
"""

import json
import logging
import shutil
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from clips import detect_images, run_tool

import barreleye
from barreleye.adaptation.student_data import remap_classes
from barreleye.geometry.letterbox import pad_image
from barreleye.media.images import write_image
from barreleye.structures import ClassMatcher
from barreleye.training.run_directory import RunDirectory

SEEDS = (0, 1, 2)
TRAIN_CAMERAS, TEST_CAMERAS = ("junction-1", "roundabout-ne"), ("roundabout-nw", "plaza")
COMMON = {
    "view": "raw",
    "val_fraction": 0,
    "validation": False,
    "export_checkpoint": "last",
    "freeze_batch_norm": True,
}
COMMON |= {"augment.rotate": 180, "balanced_sampling": True}
FULL_FRAME = {
    "image_size": 640,
    "batch_size": 2,
    "epochs": 4,
    "optimizer.learning_rate": 0.0002,
    "new_layer_lr_multiplier": 10,
}
CROPPED = {
    "model": "yolov5-n",
    "image_size": 960,
    "augment.crop": 288,
    "batch_size": 6,
    "epochs": 15,
}
CROPPED |= {"optimizer.learning_rate": 0.0002, "new_layer_lr_multiplier": 5, "anchors": "keep"}
PROMPT = {"prompt": "frame:30"}
BACKBONE = {"deformable": True, "coordinate_attention": True}
# Each row is (training cameras, settings). `start` names the row that supplies its initial weights.
TABLES = {
    "prompt": {
        "ft": (TRAIN_CAMERAS, FULL_FRAME),
        "ft with the prompt": (TRAIN_CAMERAS, FULL_FRAME | PROMPT),
        "pt": (TRAIN_CAMERAS, FULL_FRAME | {"tuning": "pt"}),
        "pt with the prompt": (TRAIN_CAMERAS, FULL_FRAME | PROMPT | {"tuning": "pt"}),
        "ft with boxes": (TRAIN_CAMERAS, FULL_FRAME | {"head": "box"}),
    },
    "camera": {
        "ft": (TRAIN_CAMERAS, FULL_FRAME),
        "its own prompt": (
            TEST_CAMERAS[:1],
            FULL_FRAME
            | {"start": "ft", "tuning": "prompt", "prompt": "frame:120", "augment": "none"},
        ),
        "its own weights": (TEST_CAMERAS[:1], FULL_FRAME | {"start": "ft"}),
    },
    "parking": {
        "YOLOv5n": (TRAIN_CAMERAS, CROPPED),
        "+ DCNC3": (TRAIN_CAMERAS, CROPPED | {"deformable": True}),
        "+ attention": (TRAIN_CAMERAS, CROPPED | BACKBONE),
        "+ slim neck": (TRAIN_CAMERAS, CROPPED | BACKBONE | {"slim_neck": True}),
        "+ EIoU": (TRAIN_CAMERAS, CROPPED | {"model": "parking-n", "loss.focal": False}),
        "+ focal loss": (TRAIN_CAMERAS, CROPPED | {"model": "parking-n"}),
    },
}


@cache
def load_vehicle_dataset(student, cameras):
    """Return the student's pseudo-labels for `cameras`, mapped to the single class `vehicle`."""
    sources = json.loads((student / "adapt.json").read_text())["cameras"]
    data = barreleye.read_dataset(student / "labels/train.json")
    samples = [
        replace(sample, objects=remap_classes(sample.objects, ["vehicle"], ClassMatcher()))
        for sample in data.samples
        if Path(sources[sample.path.parent.name]).stem in cameras
    ]
    return replace(data.with_samples(samples), names=("vehicle",), class_ids=(1,))


def evaluate_row(shared, student, output_directory, name, cameras, settings, seed):
    """Train one row if needed, and return its box and polygon AP50 on each test camera."""
    directory, settings = output_directory / f"{name} {seed}", COMMON | settings | {"seed": seed}
    if not RunDirectory(run := directory / "run").read_summary().get("finished"):
        shutil.rmtree(directory, ignore_errors=True)
        init = shared / "models" / ("yolov5n.pt" if "model" in settings else "yolox_nano.onnx")
        if start := settings.pop("start", None):
            init = output_directory / f"{start} {seed}/run"
        barreleye.train(load_vehicle_dataset(student, cameras), run, init=init, set=settings)
    if not (metrics_path := directory / "scores.json").exists():
        stills = [
            path
            for clip in TEST_CAMERAS
            for path in sorted(output_directory.glob(f"stills/{clip}_*"))
        ]
        detections = detect_images(stills, directory, {"model": run, "overwrite": True})
        metrics = {}
        for shape in ("box", "polygon"):
            lines = run_tool(shared, "score_clips.py", shared / "data/clips", shape, detections)
            rows = map(str.split, lines.splitlines())
            metrics |= {f"{fields[0]} {shape}": float(fields[2]) for fields in rows}
        metrics_path.write_text(json.dumps(metrics))
    return json.loads(metrics_path.read_text())


def main(shared, student, output_directory, tables):
    run_tool(shared, "score_clips.py", shared / "data/clips", "stills", output_directory / "stills")
    # Pad to 4:3, since a prompt would downscale a frame with another aspect ratio.
    for path in output_directory.glob("stills/plaza_*"):
        image = barreleye.read_image(path)
        write_image(path, pad_image(image, (max(image.shape[1], len(image) * 4 // 3), len(image))))
    for table in tables:
        for name, row in TABLES[table].items():
            runs = [
                evaluate_row(shared, student, output_directory, name, *row, seed) for seed in SEEDS
            ]
            columns = {key: [run[key] for run in runs] for key in runs[0]}
            cells = (f"{k} {np.mean(v):.3f} ± {np.std(v, ddof=1):.3f}" for k, v in columns.items())
            print(f"{table}, {name}:", *cells, sep=" | ", flush=True)


if __name__ == "__main__":
    logging.getLogger("barreleye").setLevel(logging.ERROR)
    main(*map(Path, sys.argv[1:4]), sys.argv[4:] or TABLES)
