"""Extract the frames and cameras of the MSight clips. Their labels are never read.

python -m recipes.overhead.extract DATA_DIRECTORY WORK_DIRECTORY
"""

import json
import sys
from pathlib import Path

import cv2

import barreleye

# The stride in frames. The two test tracks have almost no traffic.
CLIP_STRIDES = {
    "junction-1": 2,
    "roundabout-ne": 4,
    "roundabout-nw": 4,
    "track-ne": 40,
    "track-sw": 40,
}


def extract_clip(clip_path: Path, stride: int, output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    capture = cv2.VideoCapture(clip_path)
    for index in range(int(capture.get(cv2.CAP_PROP_FRAME_COUNT))):
        frame = capture.read()[1]
        if index % stride == 0:
            cv2.imwrite(output_directory / f"{index:04d}.jpg", frame)
    pipeline = barreleye.load("yolox-nano", mount="ceiling").feed(str(clip_path))
    pipeline.calibrate(barreleye.read_image(output_directory / "0000.jpg"))
    lens, pose = pipeline.camera.lens, pipeline.camera.pose
    camera = {"lens": lens.model_dump(mode="json"), "pose": pose.model_dump(mode="json")}
    (output_directory / "camera.json").write_text(json.dumps(camera))


if __name__ == "__main__":
    data_directory, work_directory = map(Path, sys.argv[1:])
    for name, stride in CLIP_STRIDES.items():
        extract_clip(data_directory / f"clips/{name}.mp4", stride, work_directory / "frames" / name)
