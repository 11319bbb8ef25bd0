"""Render shards of labeled scenes. Run it again to resume.

python -m recipes.overhead.render WORK_DIRECTORY SCENE_COUNT [--workers N] [--lobbies]
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from barreleye.detectors.overhead import CLASSES
from recipes.overhead.pools import Label, write_shard
from recipes.scenes.renderer import SUPERSAMPLING, Instance, Renderer

SHARD_SIZE, VALIDATION_SHARD_COUNT = 48, 12
_MIN_VISIBILITY = 0.15


def convert_instance(instance: Instance) -> Label:
    """Return the hull of the visible parts, without specks that show through an occluder."""
    areas = np.array([cv2.contourArea(part.astype(np.float32)) + 1 for part in instance.contours])
    parts = [instance.contours[index] for index in np.flatnonzero(areas > 0.03 * areas.max())]
    corners = np.vstack(parts)[:, None] + np.array([[-1, -1], [1, 1]]) * 0.5 / SUPERSAMPLING
    class_index, is_hidden = (
        CLASSES.index(instance.class_name),
        instance.visibility < _MIN_VISIBILITY,
    )
    return Label.from_points(corners.reshape(-1, 2), class_index, is_hidden)


def render_shard(work_directory: Path, seed: int, is_lobby: bool, index: int) -> None:
    split = "scenes-validation" if index < VALIDATION_SHARD_COUNT else "scenes"
    path = work_directory / f"pools/{split}/{index:05d}.safetensors"
    if path.exists():
        return
    cv2.setNumThreads(1)
    renderer = Renderer(work_directory / "assets")
    rng = np.random.default_rng([index, seed if split == "scenes" else 0])
    scenes = [renderer.render_random_scene(rng, is_lobby) for _ in range(SHARD_SIZE)]
    labels = [[convert_instance(instance) for instance in scene.instances] for scene in scenes]
    write_shard(path, [scene.image for scene in scenes], labels, renderer.side)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("scene_count", type=int)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--lobbies", action="store_true", help="only halls with large furniture")
    arguments = parser.parse_args()
    indices = range(VALIDATION_SHARD_COUNT + arguments.scene_count // SHARD_SIZE)
    render = partial(render_shard, arguments.work_directory, arguments.seed, arguments.lobbies)
    with ProcessPoolExecutor(arguments.workers) as executor:
        list(executor.map(render, indices))
