"""Fine-tuning on a few frames: python benchmarks/few_frames.py SHARED N [adapt] [OPTION...]

Fine-tunes YOLOX-nano on the first N model-labelled frames of each roundabout clip.
SHARED/tools/score_clips.py then scores the pretrained and fine-tuned models on each clip's last
four labeled frames. With `adapt`, training uses `adapt --labels`, which also trains on the clips'
unlabeled frames.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

CLIPS, TEST_FRAME_COUNT = ("roundabout-ne", "roundabout-nw"), 4


def run_python(*arguments: object) -> None:
    subprocess.run([sys.executable, *map(str, arguments)], check=True)


def to_coco_annotation(label: dict, image: str) -> dict:
    x0, y0, x1, y1 = label["box"]
    return {
        "image_id": image,
        "category_id": 1,
        "bbox": [x0, y0, x1 - x0, y1 - y0],
        "segmentation": [np.ravel(label["polygon"]).tolist()] if label.get("polygon") else [],
        "iscrowd": int(label["label"] == "ignore"),
    }


def main(shared: Path, frame_count: int, options: list[str], temp_directory: Path) -> None:
    scorer, nano = shared / "tools/score_clips.py", shared / "models/yolox_nano.onnx"
    clips, stills, held_out = temp_directory / "clips", temp_directory / "images", {}
    clips.mkdir()
    images, labels = [], []
    for name in CLIPS:
        clip = json.loads((shared / f"data/clips/{name}.json").read_text())
        (clips / f"{name}.mp4").symlink_to((shared / f"data/clips/{name}.mp4").resolve())
        (clips / f"{name}.json").write_text(json.dumps(clip))
        frames = sorted(clip["frames"], key=int)
        held_out[name] = clip | {
            "frames": {index: clip["frames"][index] for index in frames[-TEST_FRAME_COUNT:]}
        }
        for index in frames[:frame_count]:
            file, (width, height) = f"{name}_{int(index):03d}.png", clip["size"]
            images.append({"id": file, "file_name": file, "width": width, "height": height})
            labels += [to_coco_annotation(label, file) for label in clip["frames"][index]]
    run_python(scorer, clips, "stills", stills)
    labels = [label | {"id": index} for index, label in enumerate(labels, 1)]
    coco = {"images": images, "annotations": labels, "categories": [{"id": 1, "name": "vehicle"}]}
    (data := temp_directory / "labels.json").write_text(json.dumps(coco))
    command = ["train", data, "--init", nano]
    if options[:1] == ["adapt"]:
        command = [options.pop(0), *sorted(clips.glob("*.mp4")), "--labels", data]
    run_python("-m", "barreleye", *command, "-o", temp_directory / "run", *options)

    test_images = []
    for name, clip in held_out.items():
        (clips / f"{name}.json").write_text(json.dumps(clip))
        test_images += [stills / f"{name}_{int(index):03d}.png" for index in clip["frames"]]
    for title, model in (("pretrained", nano), ("fine-tuned", temp_directory / "run")):
        flags = ["--model", model, "--conf", 0.02, "--no-media", "-o", temp_directory / title]
        run_python("-m", "barreleye", "detect", *test_images, *flags)
        print(title, flush=True)
        run_python(scorer, clips, "box", temp_directory / title / "detections.jsonl")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:], Path(directory))
