"""Time and memory of `data check` and `eval` on 8,000 and 80,000 frames of 12.5 polygons each.

python benchmarks/large_data.py DIR [FRAMES...]
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from barreleye.geometry.rays import get_ray_directions
from barreleye.media.images import write_image


def write_data(directory, frame_count):
    """Write images, COCO labels, and detections that are the labels shifted by 3 px."""
    rng = np.random.default_rng(0)
    write_image(directory / "blank.jpg", np.zeros((483, 640, 3), np.uint8))
    blank = (directory / "blank.jpg").read_bytes()
    (directory / "images").mkdir()
    images = [{"id": index, "file_name": f"{index}.jpg"} for index in range(frame_count)]
    categories = [{"id": index, "name": name} for index, name in enumerate("abc")]
    header = json.dumps({"images": images, "categories": categories})[:-1]
    with (
        (directory / "labels.json").open("w") as labels,
        (directory / "detections.jsonl").open("w") as lines,
    ):
        labels.write(f'{header}, "annotations": [')
        for index in range(frame_count):
            (directory / f"images/{index}.jpg").write_bytes(
                blank + bytes(index % 4000) + b"%d" % index
            )
            object_count = 12 + index % 2
            shapes = get_ray_directions(16) * rng.uniform(14, 24, (object_count, 16, 1))
            points = (shapes + rng.uniform(40, 440, (object_count, 1, 2))).round(1)
            annotations, detections = [], []
            for row, (polygon, shifted) in enumerate(
                zip(points, (points + 3).round(1), strict=True)
            ):
                ids = {"id": index * 13 + row, "image_id": index, "category_id": row % 3}
                box = [*polygon.min(axis=0), *np.ptp(polygon, axis=0).round(1)]
                annotations.append(ids | {"bbox": box, "segmentation": [polygon.ravel().tolist()]})
                shape = {
                    "box": [*shifted.min(axis=0), *shifted.max(axis=0)],
                    "polygon": shifted.tolist(),
                }
                detections.append(
                    {"label": "abc"[row % 3], "score": round(rng.random(), 3)} | shape
                )
            labels.write(("," if index else "") + json.dumps(annotations)[1:-1])
            lines.write(json.dumps({"source": f"{index}.jpg", "objects": detections}) + "\n")
        labels.write("]}")


def main(root, *frame_counts):
    for frame_count in map(int, frame_counts or (8_000, 80_000)):
        directory = Path(root, str(frame_count))
        if not directory.exists():
            write_data(directory, frame_count)
        for arguments in (
            ["data", "check"],
            ["eval", "--detections", directory / "detections.jsonl"],
        ):
            start_time = time.perf_counter()
            command = [sys.executable, "-m", "barreleye", *arguments, directory / "labels.json"]
            _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
            assert status == 0
            cpu_seconds = usage.ru_utime + usage.ru_stime
            seconds, memory = time.perf_counter() - start_time, usage.ru_maxrss / 2**20
            print(
                f"{frame_count} frames, {arguments[0]}: {seconds:.0f} s "
                f"({cpu_seconds:.0f} s of CPU), {memory:.2f} GB"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
