"""Accuracy on real cameras: python benchmarks/clips.py SHARED [--shape polygon] [KEY=VALUE...]

Each KEY=VALUE is an argument of `barreleye.detect`, such as `model=yolox-nano` or `effort=best`.
Each clip's labeled frames are passed as still images in one call, with a score threshold of 0.02.
The frames of `data/real` follow, and then each image of `data/sites` by itself. The scripts in
SHARED/tools compute the scores.
"""

import argparse
import json
import logging
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

import barreleye


def run_tool(shared, name, *arguments):
    command = [sys.executable, shared / "tools" / name, *arguments]
    return subprocess.check_output(command, text=True).rstrip()


def detect_images(frames, output_directory, options):
    barreleye.detect(frames, output_directory, media=False, conf=0.02, **options)
    return output_directory / "detections.jsonl"


def main(shared, temp_directory, shape, prefixes, options):
    clips, real = shared / "data/clips", shared / "data/real"
    run_tool(shared, "score_clips.py", clips, "stills", temp_directory / "stills")
    paths_by_class = {}
    for labels in sorted(clips.glob("*.json")):
        if labels.stem.startswith(prefixes):
            stills = sorted(temp_directory.glob(f"stills/{labels.stem}_*"))
            path = detect_images(stills, temp_directory / labels.stem, options)
            paths_by_class.setdefault(json.loads(labels.read_text())["class"], []).append(path)
    for paths in paths_by_class.values():
        print(run_tool(shared, "score_clips.py", clips, shape, *paths))
    if "real".startswith(prefixes):
        path = detect_images(real / "frames", temp_directory / "real", options)
        for name, kind in (("people", "rotated"), ("vehicles", "box")):
            print(f"real {name:9}", run_tool(shared, "score.py", real / f"{name}.json", path, kind))
    if "sites".startswith(prefixes):
        sites = shared / "data/sites"
        images = sorted(sites.glob("*.jpg"))
        paths = [detect_images(image, temp_directory / image.stem, options) for image in images]
        print(run_tool(shared, "score_sites.py", sites, *paths))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("shared", type=Path)
    parser.add_argument("--shape", default="box")
    parser.add_argument(
        "--only", default="", help="comma-separated prefixes of clips, real or sites"
    )
    parser.add_argument("options", nargs="*")
    arguments = parser.parse_intermixed_args()
    pairs = (option.split("=", 1) for option in arguments.options)
    logging.getLogger("barreleye").setLevel(logging.WARNING)
    with tempfile.TemporaryDirectory() as temp_directory:
        options = {key: yaml.safe_load(value) for key, value in pairs}
        main(
            arguments.shared,
            Path(temp_directory),
            arguments.shape,
            tuple(arguments.only.split(",")),
            options,
        )
