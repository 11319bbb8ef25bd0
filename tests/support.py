"""Scenes, detectors and files that several test modules need."""

import json
import os
import signal

import av
import cv2
import numpy as np
import shapely
from hypothesis import strategies

from barreleye import ModelSpec, Objects
from barreleye.camera.camera import Camera
from barreleye.camera.models import Ideal
from barreleye.camera.pose import Pose
from barreleye.pipeline.regions import RawFrame

TINY = {
    "tuning": "scratch",
    "image_size": 64,
    "batch_size": 4,
    "epochs": 1,
    "precision": "float32",
}
seeds = strategies.integers(0, 2**32 - 1).map(np.random.default_rng)


def make_star_polygon(rng, center=(0, 0), size=50):
    """Return a random polygon that every ray from `center` crosses exactly once."""
    angles = np.sort((np.arange(12) + rng.uniform(0, 0.9, 12)) * np.pi / 6)
    radii = size * rng.uniform(0.5, 1, 12)
    return shapely.Polygon(np.c_[np.cos(angles), np.sin(angles)] * radii[:, None] + center)


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def make_camera(pitch, height=3.0, side=640, fov=190, **pose):
    lens = Ideal.from_circle((side / 2, side / 2, 0.49 * side, 0.49 * side), fov, (side, side))
    return Camera(lens, Pose(pitch=pitch, **{"position": (0, 0, height), **pose}))


def render_posts(camera, positions, post_height=1.7, radius=0.25):
    """Render vertical posts, green with a red top, at ground `positions` (x, y) in meters."""
    _, valid_mask = camera.lens.unproject(np.indices(camera.size).T + 0.5)
    image = np.where(valid_mask[..., None], np.uint8(140), np.uint8(0)).repeat(3, axis=2)
    around = np.linspace(0, 2 * np.pi, 24)
    for x, y in positions:
        for z in np.linspace(0, post_height, 80):
            ring = np.c_[x + radius * np.cos(around), y + radius * np.sin(around), np.full(24, z)]
            pixels, visible = camera.project(ring - camera.pose.position)
            if not visible.any():
                continue
            color = (220, 0, 0) if z > 0.7 * post_height else (0, 200, 0)
            cv2.fillPoly(image, [np.rint((pixels - 0.5) * 16).astype(np.int32)], color, shift=4)
    return image


def find_posts(image):
    """Detect only posts that are upright or seen from directly above, as a real model does."""
    pixels = image.astype(int)
    red, green = pixels[..., 0] - pixels[..., 1] > 60, pixels[..., 1] - pixels[..., 0] > 60
    colored = (pixels[..., :2].max(axis=2) - pixels[..., 2] > 70).astype(np.uint8)
    count, owner, stats, _ = cv2.connectedComponentsWithStats(colored)
    boxes = []
    for index in range(1, count):
        x, y, width, height, area = stats[index]
        window = np.s_[y : y + height, x : x + width]
        top, legs = (np.argwhere(part[window] & (owner[window] == index)) for part in (red, green))
        if area > 20 and len(top):
            down, aside = legs.mean(axis=0) - top.mean(axis=0) if len(legs) > 3 else (1, 0)
            boxes += [(x, y, x + width, y + height)] if down > 2 * abs(aside) else []
    return Objects(boxes, [0] * len(boxes), ["person"], [0.9] * len(boxes))


def find_bright(image):
    x, y, width, height = cv2.boundingRect((image.min(axis=2) > 200).astype(np.uint8))
    boxes = [(x, y, x + width, y + height)] if width else []
    return Objects(boxes, [0] * len(boxes), ["light"])


def make_bright_box_frame(size=(160, 120), left=20):
    image = np.full((size[1], size[0], 3), 40, np.uint8)
    image[30:50, left : left + 40] = 255
    return image


def write_video(path, frames, rate=10, rotation=None, options=None):
    with av.open(str(path), "w", options=options or {}) as container:
        stream = container.add_stream("libx264", rate, {"g": "5", "preset": "ultrafast"})
        stream.cctx.height, stream.cctx.width = frames[0].shape[:2]
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode(None))
    return path


def read_video_frames(path):
    with av.open(str(path)) as container:
        return [(f.time, f.to_ndarray(format="rgb24")) for f in container.decode(video=0)]


def make_random_model(**architecture):
    """Return a model with random weights whose outputs vary with the image, and two NHWC images."""
    import torch

    from barreleye.models.model import DetectionModel

    torch.manual_seed(0)
    model = DetectionModel(ModelSpec(architecture=architecture, classes=("a", "b"), size=160))
    images = torch.randint(0, 256, (2, 96, 160, 3), dtype=torch.uint8)
    for name, module in model.named_modules():
        if name.endswith(("ray_pred", "offset_conv", "conv_h", "conv_w", "output_layer")):
            torch.nn.init.normal_(module.weight, std=0.02)
        module.momentum = 1.0
    with torch.no_grad():
        model.train()(images.permute(0, 3, 1, 2))
    return model.eval(), images


def detect_raw(predictor, image, size, prompt=None):
    """Return every candidate of one pass over `image`, whose longer side is resized to `size`."""
    regions = RawFrame(image.shape[1::-1], (size, size), prompt)
    return regions.fuse_to_objects(predictor(regions.render_inputs(image), 0), predictor, 0)


def detect_and_signal_once(trigger_path, process_id, image):
    """On the first bright frame, send SIGTERM to `process_id`, or SIGKILL to itself if it is 0."""
    if image[0, 0, 0] > 100 and trigger_path.exists():
        trigger_path.unlink()
        os.kill(process_id or os.getpid(), signal.SIGTERM if process_id else signal.SIGKILL)
    with trigger_path.with_suffix(".calls").open("a") as calls:
        calls.write(".")
    return find_bright(image)
