"""Errors of the estimated tilt: python benchmarks/calibration.py SHARED [MODEL]

WoodScape's frames are compared with their calibrations. Other real frames are rendered again
through a rotated virtual camera, and compared with the rotated estimate of the original frame.
"""

import logging
import sys
import time
from pathlib import Path

import cv2
import numpy as np
from scipy.spatial.transform import Rotation

import barreleye
from barreleye.camera.calibration import read_calibration

SIDE = 900
SINGLE_LENS_FRAMES = (
    "real/frames/Lunch3_000001.jpg",
    "real/frames/ytb_000001.jpg",
    "real/frames/ytb_000698.jpg",
    "real/frames/camera1_A_0.jpg",
    "clips/plaza_000.jpg",
    "cameras/track-ne.jpg",
    "cameras/shop-ceiling.jpg",
    "cameras/empty-room.jpg",
    "cameras/table-looking-up.jpg",
    "cameras/wall-five-people.jpg",
)


def estimate_camera(detector, image):
    pipeline = detector.feed()
    pipeline.calibrate(image)
    return pipeline.camera


def render_rotated(image, lens, rotation, fov):
    """Return the frame of an equidistant lens of `fov` degrees, turned by `rotation`."""
    offsets = (np.indices((SIDE, SIDE)).T + 0.5 - SIDE / 2) / (0.49 * SIDE)
    radii = np.linalg.norm(offsets, axis=2, keepdims=True)
    angles = radii * np.radians(fov / 2)
    rays = np.dstack([offsets / radii * np.sin(angles), np.cos(angles)])
    pixels = lens.project(rays @ rotation.as_matrix().T)[0].astype(np.float32) - 0.5
    return cv2.remap(image, pixels, None, cv2.INTER_LINEAR) * (radii < 1)


def print_error(name, detector, image, expected_down):
    start_time = time.process_time()
    down = estimate_camera(detector, image).pose.down
    error = np.degrees(np.arccos(np.clip(down @ expected_down, -1, 1)))
    print(f"{name:40} {error:5.1f} degrees, {time.process_time() - start_time:.2f} s of CPU")


def main(data, model):
    for path in sorted(data.glob("lenses/woodscape/*.json")):
        image = barreleye.read_image(path.with_suffix(".jpg"))
        print_error(path.stem, barreleye.load(model), image, read_calibration(path).pose.down)
    # A hemisphere leaves room for a 140-degree lens that is turned by 20 degrees; a sphere for any.
    turned = [(20, 0)]
    cases = [(name, 140, turned) for name in SINGLE_LENS_FRAMES]
    pitches = [(pitch, yaw) for pitch in (-90, -60, -30, 0) for yaw in (0, 125)]
    for name, fov, rotations in [*cases, ("cameras/dual-back-to-back.jpg", 185, pitches)]:
        image = barreleye.read_image(data / name)
        camera = estimate_camera(barreleye.load(model), image)
        detector = barreleye.load(model, lens=fov)
        for pitch, yaw in rotations:
            rotation = Rotation.from_euler("xy", (pitch, yaw), degrees=True)
            frame = render_rotated(image, camera.lens, rotation, fov)
            expected_down = rotation.inv().apply(camera.pose.down)
            print_error(f"{Path(name).stem} {pitch} {yaw}", detector, frame, expected_down)


if __name__ == "__main__":
    logging.getLogger("barreleye").setLevel(logging.WARNING)
    main(Path(sys.argv[1]) / "data", sys.argv[2] if len(sys.argv) > 2 else None)
