"""Compare `track` with other trackers: python benchmarks/tracking.py SHARED BENCHMARK [OPTIONS]

people   HOTA and IDF1 on the ceiling sequences, from their published detections
counts   F1 of the line counts on the traffic clips, at full and half frame rate.
         OPTIONS are passed to `track`, such as `--model yolox_nano.onnx`.
video    F1 of one run of `track` on each traffic clip; OPTIONS such as `--no-motion`

The baseline trackers get the same detections as axis-aligned boxes, use their defaults and the true
frame rate, and count with supervision's LineZone. They require `pip install --no-deps trackers
pydeprecate`, and scoring requires `pip install --no-deps trackeval`.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import supervision as sv
import trackers

BASELINES = {"ByteTrack": trackers.ByteTrackTracker, "OC-SORT": trackers.OCSORTTracker}
CLIPS = ("junction-1", "roundabout-ne", "roundabout-nw")


def run_python(*arguments):
    subprocess.run([sys.executable, *map(str, arguments)], check=True)


def run_track(*arguments):
    run_python("-m", "barreleye", "track", "--no-media", *arguments)


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def iter_baseline_tracks(tracker, frames):
    """Yield each frame with its confirmed tracks; `data["row"]` indexes the frame's objects."""
    for frame in frames:
        objects = frame["objects"]
        detections = sv.Detections(
            np.reshape([o["box"] for o in objects], (-1, 4)),
            confidence=np.array([o["score"] for o in objects]),
            class_id=np.zeros(len(objects), int),
            data={"row": np.arange(len(objects))},
        )
        tracked = tracker.update(detections)
        yield frame, tracked[tracked.tracker_id >= 0] if len(tracked) else tracked


def evaluate_people(shared, temp_directory):
    files = sorted((shared / "data/tracks/detections").glob("*.jsonl"))
    for path in files:
        run_track(path, "--mount", "ceiling", "-o", temp_directory / path.stem)
    results = {"barreleye": [temp_directory / path.stem / "tracks.jsonl" for path in files]}
    for name, tracker_class in BASELINES.items():
        records = []
        for path in files:
            for frame, tracked in iter_baseline_tracks(
                tracker_class(frame_rate=10), read_jsonl(path)
            ):
                rows = zip(tracked.data["row"], tracked.tracker_id, strict=True) if tracked else ()
                objects = [frame["objects"][row] | {"track": int(id_)} for row, id_ in rows]
                records.append(frame | {"objects": objects})
        results[name] = [write_jsonl(temp_directory / f"{name}.jsonl", records)]
    for name, paths in results.items():
        print(f"\n{name}", flush=True)
        run_python(shared / "tools/score_tracks.py", shared / "data/tracks/truth", *paths)


def iter_baseline_crossings(tracker, frames, lines):
    zones = {
        line["name"]: sv.LineZone(
            *(sv.Point(*point) for point in line["points"]), triggering_anchors=[sv.Position.CENTER]
        )
        for line in lines
    }
    for frame, tracked in iter_baseline_tracks(tracker, frames):
        for name, zone in zones.items() if tracked else ():
            # supervision's "in" direction is barreleye's "out".
            for direction, crossed in zip(("out", "in"), zone.trigger(tracked), strict=True):
                event = {"event": "crossing", "line": name, "direction": direction}
                record = {key: frame[key] for key in ("source", "frame")} | event
                yield from [record] * crossed.sum()


def evaluate_counts(shared, temp_directory, *options):
    clips, scorer = shared / "data/clips", shared / "tools/score_clips.py"
    run_python(scorer, clips, "rig", rig := temp_directory / "rig.yaml")
    for frame_fraction in (1, 0.5):
        results = {name: [] for name in ("barreleye", *BASELINES)}
        for clip in CLIPS:
            labels = json.loads((clips / f"{clip}.json").read_text())
            output_directory = temp_directory / f"{clip}{frame_fraction}"
            frame_rate = labels["fps"] * frame_fraction
            common = (
                "--rig",
                rig,
                "--classes",
                "vehicle",
                "--fps",
                frame_rate,
                "-o",
                output_directory,
            )
            run_track(clips / f"{clip}.mp4", *common, *options)
            results["barreleye"] += read_jsonl(output_directory / "events.jsonl")
            for name, tracker_class in BASELINES.items():
                # The pretrained model's vehicle scores rarely reach the baselines' default
                # thresholds.
                overrides = {"track_activation_threshold": 0.3} if name == "ByteTrack" else {}
                tracker = tracker_class(
                    frame_rate=frame_rate, high_conf_det_threshold=0.3, **overrides
                )
                frames = read_jsonl(output_directory / "detections.jsonl")
                results[name] += iter_baseline_crossings(tracker, frames, labels["lines"])
        for name, events in results.items():
            print(f"\n{name}, at {frame_fraction:g} of the frame rate", flush=True)
            run_python(
                scorer, clips, "counts", write_jsonl(temp_directory / "events.jsonl", events)
            )


def evaluate_video(shared, temp_directory, *options):
    clips, scorer = shared / "data/clips", shared / "tools/score_clips.py"
    run_python(scorer, clips, "rig", rig := temp_directory / "rig.yaml")
    for clip in CLIPS:
        common = "--rig", rig, "--classes", "vehicle", "-o", temp_directory / clip
        run_track(clips / f"{clip}.mp4", *common, *options)
    run_python(scorer, clips, "counts", *(temp_directory / clip / "events.jsonl" for clip in CLIPS))


if __name__ == "__main__":
    shared, benchmark_name, *options = sys.argv[1:]
    benchmarks = {"people": evaluate_people, "counts": evaluate_counts, "video": evaluate_video}
    with tempfile.TemporaryDirectory() as temp_directory:
        benchmarks[benchmark_name](Path(shared), Path(temp_directory), *options)
