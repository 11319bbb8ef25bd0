"""Time and memory of each command: python -m benchmarks.verbs SHARED DIRECTORY [PATTERN...]

Each job is timed as a process, including startup. A job on a small input is also timed as the
second call of its Python function. A PATTERN such as "data *" selects jobs by name. The inputs are
generated in DIRECTORY, and are reused. `adapt` and `demo` have no job: `--minutes` sets their time.
"""

import json
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import av
import httpx
import numpy as np

import barreleye
from barreleye.analytics.intervals import DAY
from barreleye.datasets.demo_scene import write_garage
from barreleye.files import write_json
from barreleye.geometry.letterbox import resize_image
from barreleye.geometry.rays import get_ray_directions
from barreleye.media.images import write_image
from benchmarks.few_frames import to_coco_annotation
from benchmarks.history import build_database
from benchmarks.large_data import write_data

CAMERA = "--lens 185 --mount ceiling --line a:640,0,640,960"
PHOTOS, LARGE = "shared/data/photos/val.json", "large/labels.json"
CAR_PARK = "shared/data/parking/valid/GOPR6590.jpg"


class Job(NamedTuple):
    """`call` is the Python equivalent of `arguments`. `browse` makes requests of a server."""

    arguments: str
    call: Callable[[], object] | None = None
    browse: Callable[[httpx.Client], None] | None = None


def send_request(client, method, path, body=None, **parameters):
    """Return the JSON response of `/api/{path}`, or None if it is empty."""
    response = client.request(method, f"/api/{path}", json=body, params=parameters)
    assert response.is_success, response.text
    return response.json() if response.content else None


def list_review_events(client):
    [camera] = send_request(client, "GET", "workspace")["cameras"]
    period = {"start": max(camera["end"] - DAY, 0), "end": camera["end"]}
    assert send_request(client, "GET", "review/events", camera=camera["name"], **period)["events"]


def run_audit(client):
    """Audit the last 30 days with 20 segments, reloading the audit after each as the page does."""
    [camera] = send_request(client, "GET", "workspace")["cameras"]
    line_ids = [shape["id"] for shape in camera["shapes"] if shape["kind"] == "line"]
    body, name = {"line_ids": line_ids, "start": camera["end"] - 30 * DAY}, camera["name"]
    send_request(client, "POST", "audits", body, camera=name)
    while (audit := send_request(client, "GET", "audits", camera=name)["audits"][0])["pending"]:
        path = f"audits/{audit['id']}/segments/{audit['pending'][0]['id']}"
        send_request(client, "PUT", path, {"marks": []}, camera=name)
    assert audit["results"]
    send_request(client, "DELETE", f"audits/{audit['id']}", camera=name)


def wait_for_frame(client):
    [camera] = send_request(client, "GET", "status")["cameras"]
    deadline = time.monotonic() + 60
    while client.get("/api/frame", params={"camera": camera["name"]}).status_code != 200:
        assert time.monotonic() < deadline
        time.sleep(0.1)


JOBS = {
    "detect, one image": Job(
        "detect small.jpg -o out", lambda: barreleye.detect("small.jpg", "out")
    ),
    "detect, 12 megapixels": Job("detect large.jpg -o out"),
    "detect, a car park's bays": Job(
        f"detect {CAR_PARK} --rig bays.json -o out",
        lambda: barreleye.detect(CAR_PARK, "out", rig="bays.json"),
    ),
    "detect, 2,000 stills at 64": Job("detect stills --view raw --size 64 --no-media -o out"),
    "track, 30 frames": Job("track small.mp4 -o out", lambda: barreleye.track("small.mp4", "out")),
    "track, 10 frames of 12 megapixels": Job("track large.mp4 -o out"),
    "track, 300 frames of 300 objects": Job(f"track crowd.jsonl {CAMERA} -o out"),
    "track, an hour at 1 frame a second": Job(f"track hour.jsonl {CAMERA} -o out"),
    "report, an hour": Job("report hour -o out", lambda: barreleye.report("hour", "out")),
    "report, a year": Job("report year -o out"),
    "serve, until the first frame": Job("serve small.mp4 --port 0 -o out", browse=wait_for_frame),
    "review, an hour": Job("review hour --port 0", browse=list_review_events),
    "review, a day of a year": Job("review year --port 0", browse=list_review_events),
    "review, an audit of a month": Job("review year --video year/a --port 0", browse=run_audit),
    "dewarp, one image": Job(
        "dewarp small.jpg -o out", lambda: barreleye.dewarp("small.jpg", "out")
    ),
    "dewarp, 10 frames of 12 megapixels": Job("dewarp large.mp4 -o out"),
    "lens show, 12 megapixels": Job("lens show large.jpg -o out"),
    "lens fit, one image": Job(
        "lens fit small.jpg -o out/rig.yaml",
        lambda: barreleye.fit_lens("small.jpg", "out/rig.yaml"),
    ),
    "teach, one frame": Job(
        "teach labeled -o out/feedback",
        lambda: barreleye.teach("labeled", "out/feedback"),
    ),
    "eval, 4 frames": Job(
        "eval overhead garage -o out", lambda: barreleye.evaluate("overhead", "garage", "out")
    ),
    "eval, 8,000 frames": Job(f"eval --detections large/detections.jsonl {LARGE} -o out"),
    "train, 16 frames once": Job("train garage --epochs 1 --view raw -o out"),
    "sweep, a dry run": Job("sweep vp-table1 --data garage --dry-run -o out"),
    "export": Job(
        "export overhead -o out/a.onnx", lambda: barreleye.export("overhead", "out/a.onnx")
    ),
    "export, int8": Job("export overhead --int8 garage -o out/a.onnx"),
    "data check, photos": Job(
        f"data check {PHOTOS} -o out", lambda: barreleye.check_data(PHOTOS, "out")
    ),
    "data check, 8,000 frames": Job(f"data check {LARGE} -o out"),
    "data convert, photos": Job(
        f"data convert {PHOTOS} --to yolo -o out",
        lambda: barreleye.convert(PHOTOS, "out", to="yolo"),
    ),
    "data convert, 8,000 frames": Job(f"data convert {LARGE} --to yolo -o out"),
    "data split, photos": Job(
        f"data split {PHOTOS} -o out", lambda: barreleye.split_data(PHOTOS, "out")
    ),
    "data split, 8,000 frames": Job(f"data split {LARGE} -o out"),
    "data anchors, photos": Job(f"data anchors {PHOTOS}", lambda: barreleye.data_anchors(PHOTOS)),
    "data anchors, 8,000 frames": Job(f"data anchors {LARGE}"),
    "data synth, 20 images": Job(
        f"data synth {PHOTOS} --lens 185 --mount wall --count 20 -o out",
        lambda: barreleye.synthesise(PHOTOS, "out", lens=185, mount="wall", count=20),
    ),
    "data outline, one frame": Job("data outline labeled -o out"),
}


def write_video(path, frames):
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 5, {"preset": "veryfast"})
        stream.cctx.height, stream.cctx.width = frames[0].shape[:2]
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())


def write_detections(path, frame_count, object_count, period):
    """Write `object_count` objects that orbit the frame center at random radii and speeds."""
    rng = np.random.default_rng(0)
    radii, phases = rng.uniform(60, 440, object_count), rng.uniform(0, 7, object_count)
    angular_speeds = rng.uniform(-6, 6, object_count) / radii
    with path.open("w") as file:
        for frame in range(frame_count):
            centers = 640 + 480j + radii * np.exp(1j * (phases + angular_speeds * frame))
            polygons = (centers.view(float).reshape(-1, 1, 2) + 11 * get_ray_directions(24)).round(
                1
            )
            boxes = np.hstack([polygons.min(axis=1), polygons.max(axis=1)])
            objects = [
                {"label": "person", "score": 0.8, "box": box, "polygon": polygon}
                for box, polygon in zip(boxes.tolist(), polygons.tolist(), strict=True)
            ]
            line = {"source": "a.mp4", "frame": frame, "time": frame * period, "objects": objects}
            file.write(json.dumps(line | {"width": 1280, "height": 960}) + "\n")


def write_labeled_frame(clip, directory):
    """Write the first labeled frame of `clip` with its boxes, as COCO."""
    index, labels = next(iter(json.loads(clip.with_suffix(".json").read_text())["frames"].items()))
    with av.open(clip) as video:
        frame = next(islice(video.decode(video=0), int(index), None))
    write_image(directory / "a.jpg", frame.to_ndarray(format="rgb24"))
    content = {
        "images": [{"id": 1, "file_name": "a.jpg"}],
        "annotations": [to_coco_annotation(label | {"polygon": None}, 1) for label in labels],
        "categories": [{"id": 1, "name": "vehicle"}],
    }
    write_json(directory / "labels.json", content)


def write_inputs(shared):
    Path("shared").symlink_to(shared)
    with av.open(shared / "data/clips/roundabout-ne.mp4") as video:
        frames = [frame.to_ndarray(format="rgb24") for frame in islice(video.decode(video=0), 30)]
    for name, size, frame_count in (("small", (1280, 960), 30), ("large", (4000, 3000), 10)):
        write_image(Path(f"{name}.jpg"), resize_image(frames[0], size))
        write_video(f"{name}.mp4", [resize_image(frame, size) for frame in frames[:frame_count]])
    thumbnails = [resize_image(frame, (160, 120)) for frame in frames]
    for index in range(2000):
        write_image(Path(f"stills/{index}.jpg"), thumbnails[index % 30])
    write_detections(Path("crowd.jsonl"), 300, 300, 0.1)
    write_detections(Path("hour.jsonl"), 3600, 3, 1.0)
    barreleye.track("hour.jsonl", "hour", lens=185, lines={"a": [(640, 0), (640, 960)]})
    labels = json.loads(Path(CAR_PARK).with_name("labels.json").read_text())[Path(CAR_PARK).stem]
    bays = dict(enumerate(np.clip(labels["bays"], 0, (1280, 960)).tolist()))
    camera = {"name": "car park", "source": "*.jpg", "size": [1280, 960], "bays": bays}
    write_json(Path("bays.json"), {"cameras": [camera]})
    write_labeled_frame(shared / "data/clips/junction-1.mp4", Path("labeled"))
    write_data(Path("large"), 8000)
    build_database(Path("year"), 1000)
    shutil.copy("small.mp4", "year/a")  # An audit requires that the stored source exists.
    write_garage(Path("garage"), "train", 16, 0)
    write_garage(Path("garage"), "val", 4, 1)


def measure_command(job):
    """Run `job` as a process, and return a description of its time and peak memory."""
    shutil.rmtree("out", ignore_errors=True)
    command = [sys.executable, "-m", "barreleye", *job.arguments.split()]
    start_time, output = time.perf_counter(), ""
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        for line in process.stdout:
            output += line
            if job.browse and (match := re.match(r"Serving at (\S+)", line)):
                try:
                    with httpx.Client(base_url=match[1], trust_env=False, timeout=600) as client:
                        job.browse(client)
                finally:
                    process.send_signal(signal.SIGTERM)
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, output
    seconds, cpu_seconds = time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime
    return f"{seconds:.1f} s, {cpu_seconds:.1f} s of CPU, {usage.ru_maxrss / 2**20:.2f} GB"


def measure_call(function):
    shutil.rmtree("out", ignore_errors=True)
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    function()
    seconds, cpu_seconds = time.perf_counter() - start_time, time.process_time() - start_cpu_time
    return f"{seconds:.2f} s, {cpu_seconds:.2f} s of CPU"


def main(shared, directory, *patterns):
    shared = Path(shared).resolve()
    Path(directory).mkdir(parents=True, exist_ok=True)
    os.chdir(directory)
    if not Path("garage").exists():
        # In a subprocess, since each job would otherwise inherit this process's peak memory.
        with ProcessPoolExecutor(1) as pool:
            pool.submit(write_inputs, shared).result()
    jobs = {
        name: job
        for name, job in JOBS.items()
        if any(fnmatch(name, pattern) for pattern in patterns or ["*"])
    }
    for name, job in jobs.items():
        print(f"{name}: {measure_command(job)}", flush=True)
    logging.getLogger("barreleye").setLevel(logging.ERROR)
    for name, job in jobs.items():
        if job.call:
            measure_call(job.call)
            print(f"{name}, in Python: {measure_call(job.call)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 2 else sys.exit(__doc__)
