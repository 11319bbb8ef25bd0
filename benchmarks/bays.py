"""Bay accuracy and flicker on rendered fisheye car parks that the classifier has not trained on.

    python -m benchmarks.bays ASSET_DIRECTORY OUTPUT_DIRECTORY

ASSET_DIRECTORY is from `recipes.scenes.assets`. Scenes that OUTPUT_DIRECTORY holds are reused.
"""

import json
import sys
from pathlib import Path

import av
import cv2
import numpy as np

import barreleye
from recipes.bays.car_parks import CarPark, FisheyeView, Placement
from recipes.scenes.renderer import Renderer

FRAME_SIDE, FRAME_RATE = 1280, 2
IMAGE_CONDITIONS = ["day"] * 12 + ["night", "infrared"] * 2
VIDEO_CONDITIONS = ["day", "day", "night"]
MOTION_START, MOTION_SECONDS, VIDEO_SECONDS = 5, 10, 22
FIRST_SEED = 100_000  # training uses the seeds from 0
DEPRESSION_BINS = ((60, 90), (40, 60), (25, 40), (18, 25), (12, 18))  # degrees below the horizon


def plan_maneuvers(park: CarPark) -> dict[str, int]:
    """Choose the bays in which a car parks, leaves and drives through, and clear their paths."""
    rng, distances = park.rng, np.hypot(*park.centers.T)
    axis = np.array([-np.sin(park.bay_yaw), np.cos(park.bay_yaw)])
    candidates, maneuvers = distances < 0.6 * park.radius, {}
    for kind in ("through", "parks", "leaves"):
        maneuvers[kind] = index = int(rng.choice(np.flatnonzero(candidates)))
        offsets = park.centers - park.centers[index]
        is_on_path = (np.abs(offsets @ (axis[1], -axis[0])) < 2.1) & (np.abs(offsets @ axis) < 14)
        park.vehicles = {key: car for key, car in park.vehicles.items() if not is_on_path[key]}
        candidates &= ~is_on_path
    return maneuvers


def write_video(park: CarPark, maneuvers: dict[str, int], condition: str, path: Path) -> None:
    """Cars pass at 5 m/s in every aisle, while the `maneuvers` happen at 2 m/s."""
    axis = np.array([-np.sin(park.bay_yaw), np.cos(park.bay_yaw)])
    cars = {kind: park.sample_parked_vehicle(index) for kind, index in maneuvers.items()}
    passing_cars, noise = park.sample_aisle_vehicles(3), np.random.default_rng(0)

    def place_moving_cars(seconds: float) -> list[Placement]:
        offsets = {
            "through": seconds - 5,
            "parks": min(seconds - 5, 0),
            "leaves": max(seconds - 5, 0),
        }
        moves = [(car, np.array([5 * seconds - 25, 0])) for car in passing_cars]
        moves += [(cars[kind], 2 * offset * axis) for kind, offset in offsets.items()]
        if not 0 < seconds < MOTION_SECONDS:
            moves = [(car, offset) for car, offset in moves[-2:] if not offset.any()]
        return [car._replace(position=car.position + offset) for car, offset in moves]

    with av.open(str(path), "w") as container:
        stream, images = container.add_stream("libx264", FRAME_RATE, {"preset": "ultrafast"}), {}
        stream.cctx.width = stream.cctx.height = FRAME_SIDE
        for timestamp in np.arange(0, VIDEO_SECONDS, 1 / FRAME_RATE):
            seconds = min(max(timestamp - MOTION_START, 0), MOTION_SECONDS)
            if seconds not in images:
                vehicles = [*park.vehicles.values(), *place_moving_cars(seconds)]
                images = {seconds: park.render_frame(vehicles, condition)}
            image = cv2.add(images[seconds], noise.integers(0, 5, images[seconds].shape, np.uint8))
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
        container.mux(stream.encode())


def write_scenes(asset_directory: Path, directory: Path) -> None:
    """Write the images and videos, rig.yaml, and labels.json with each bay's expected events."""
    renderer = Renderer(asset_directory, FRAME_SIDE)
    view, cameras, labels = FisheyeView.from_side(FRAME_SIDE, is_equidistant=True), [], {}
    for number, condition in enumerate(IMAGE_CONDITIONS + VIDEO_CONDITIONS):
        park, name = (
            CarPark(np.random.default_rng(FIRST_SEED + number), renderer, view),
            f"p{number}",
        )
        if number < len(IMAGE_CONDITIONS):
            vehicles, events = [*park.vehicles.values(), *park.sample_aisle_vehicles(1.5)], {}
            cv2.imwrite(
                directory / f"{name}.png", park.render_frame(vehicles, condition)[..., ::-1]
            )
        else:
            write_video(
                park, maneuvers := plan_maneuvers(park), condition, directory / f"{name}.mp4"
            )
            events = {maneuvers["parks"]: ["taken"], maneuvers["leaves"]: ["taken", "freed"]}
        events |= {index: ["taken"] for index in park.vehicles}
        depressions = np.degrees(np.arctan2(park.camera_height, np.hypot(*park.centers.T)))
        indices = park.labeled_indices
        labels[name] = {str(i): (depressions[i], events.get(i, [])) for i in indices}
        bays = dict(zip(labels[name], park.project_bays().tolist(), strict=True))
        cameras.append({"name": name, "source": f"*{name}.*", "mount": "ceiling", "bays": bays})
    (directory / "rig.yaml").write_text(json.dumps({"cameras": cameras}))
    (directory / "labels.json").write_text(json.dumps(labels))


def read_records(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def print_accuracy(title: str, rows: list[tuple[float, list[str], str]]) -> None:
    """`rows` have each bay's depression angle, expected events and final state."""
    known_rows = [row for row in rows if row[2] != "unknown"]
    depressions = np.array([row[0] for row in known_rows])
    is_correct = np.array([(row[1] == ["taken"]) == (row[2] == "taken") for row in known_rows])
    unknown_count = len(rows) - len(known_rows)
    print(
        f"{title}: accuracy {is_correct.mean():.4f} on {len(known_rows)}; {unknown_count} unknown"
    )
    for low, high in DEPRESSION_BINS:
        selected = is_correct[(depressions >= low) & (depressions < high)]
        print(f"  {low} to {high} degrees: {selected.mean():.4f} on {len(selected)}")


def score_scenes(directory: Path) -> None:
    labels = json.loads((directory / "labels.json").read_text())
    options = {"rig": directory / "rig.yaml", "media": False, "overwrite": True}
    for title, pattern, run in (
        ("detect", "*.png", barreleye.detect),
        ("track", "*.mp4", barreleye.track),
    ):
        run(sorted(directory.glob(pattern)), directory / title, **options)
    image_rows = [
        (*labels[Path(record["source"]).stem][bay], state)
        for record in read_records(directory / "detect/detections.jsonl")
        for bay, state in record["bays"].items()
    ]
    print_accuracy("detect", image_rows)

    events, video_rows, flicker_count = read_records(directory / "track/events.jsonl"), [], 0
    frames = {
        record["source"]: record for record in read_records(directory / "track/detections.jsonl")
    }
    for source, last_frame in frames.items():
        for bay, (depression, expected) in labels[Path(source).stem].items():
            actual = [event for event in events if (event["source"], event["bay"]) == (source, bay)]
            kinds = [event["event"] for event in actual]
            state = "taken" if kinds[-1:] == ["taken"] else "free"
            is_unknown = last_frame["bays"][bay] == "unknown"
            video_rows.append((depression, expected, "unknown" if is_unknown else state))
            flicker_count += kinds != expected and any(event["time"] > 1 for event in actual)
    print_accuracy("track", video_rows)
    print(f"bays with a change of state that did not happen: {flicker_count}")


if __name__ == "__main__":
    assets, output_directory = map(Path, sys.argv[1:])
    if not (output_directory / "labels.json").exists():
        output_directory.mkdir(parents=True, exist_ok=True)
        write_scenes(assets, output_directory)
    score_scenes(output_directory)
