"""Recall on dual fisheye frames, and the error of a camera fitted to ground points.

python benchmarks/cameras.py SHARED
"""

import sys
from pathlib import Path

import numpy as np
import shapely

import barreleye
from barreleye.camera.autocalibration import AutoCalibrator, find_camera_framing
from barreleye.camera.config import CameraConfig
from barreleye.camera.ground_points import read_ground_points
from barreleye.camera.resection import fit_camera
from barreleye.geometry.letterbox import get_image_size, resize_image


def print_dual_recall(detector: barreleye.Detector, name: str, image: np.ndarray) -> None:
    """Print the full frame's recall of the objects detected in its two halves separately."""
    actual = detector.feed()(image)
    halves = [detector.feed()(half) for half in np.hsplit(image, 2)]
    shift = (image.shape[1] / 2, 0)
    expected = barreleye.Objects.concatenate(
        [halves[0], halves[1].transform_coordinates(lambda p: p + shift)]
    )
    shapes = expected.get_shapes()[:, None]
    overlaps = shapely.area(shapes & actual.get_shapes()) / shapely.area(shapes)
    is_recalled = overlaps.max(axis=1, initial=0) > 0.5
    is_person = np.equal(expected.labels, "person")
    print(
        f"{name}: {is_recalled[is_person].sum()} of {is_person.sum()} people and "
        f"{is_recalled[~is_person].sum()} of {(~is_person).sum()} other objects; "
        f"{len(actual)} objects in total"
    )


def print_ground_point_errors(directory: Path) -> None:
    image, config = barreleye.read_image(directory / "track-ne.jpg"), CameraConfig()
    camera = AutoCalibrator(
        config, get_image_size(image), find_camera_framing(config, image), None, 1
    ).camera
    errors = fit_camera(camera, read_ground_points(directory / "track-ne-points.csv"), True).errors
    print(
        f"track-ne, leave-one-out: median error {np.median(errors):.2f} m, "
        f"{(errors <= 1).sum()} of {len(errors)} within 1 m"
    )


def main(shared: Path) -> None:
    detector = barreleye.load(shared / "models/yolox_nano.onnx")
    cameras, frames = shared / "data/cameras", shared / "data/real/frames"
    print_dual_recall(
        detector, "back to back", barreleye.read_image(cameras / "dual-back-to-back.jpg")
    )
    ceilings = [
        resize_image(barreleye.read_image(p), (640, 640)) for p in sorted(frames.glob("ytb_*"))
    ]
    print_dual_recall(detector, "two ceilings", np.hstack(ceilings))
    print_ground_point_errors(cameras)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
