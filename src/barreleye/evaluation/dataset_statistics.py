"""The statistics and contact sheet of `data check`. Only a few images are decoded."""

from collections import defaultdict
from contextlib import suppress
from typing import Any

import numpy as np
import shapely

from barreleye.camera.radial_bins import RadialBins
from barreleye.errors import BarreleyeError
from barreleye.geometry.boxes import compute_box_centers
from barreleye.geometry.letterbox import (
    compute_fitted_size,
    get_image_size,
    pad_image,
    resize_image,
)
from barreleye.geometry.polygons import make_valid_polygons
from barreleye.geometry.rays import convert_polygons_to_rays, convert_rays_to_points
from barreleye.media.drawing import draw_objects, draw_text
from barreleye.media.images import read_image
from barreleye.structures import Dataset, Objects

_MAX_SAMPLED_POLYGONS = 1000
_RAY_COUNTS = (12, 24, 36)
_SHEET_COLUMNS, _SHEET_ROWS = 3, 4
_TILE_SIZE = 640  # pixels


def find_duplicate_images(dataset: Dataset) -> dict[str, list[str]]:
    """Return the duplicate images within and across splits, in the form of `Dataset.problems`.

    Only files that have the same size as another file are read.
    """
    samples_by_file_size, problems = defaultdict(list), defaultdict(list)
    for sample in dataset.samples:
        samples_by_file_size[sample.path.stat().st_size].append(sample)
    samples_by_fingerprint = defaultdict(list)
    for samples in samples_by_file_size.values():
        if len(samples) > 1:
            for sample in samples:
                samples_by_fingerprint[sample.fingerprint].append(sample)
    for original, *duplicates in samples_by_fingerprint.values():
        for duplicate in duplicates:
            scope = "within a split" if duplicate.split == original.split else "across splits"
            location = f"{duplicate.path} duplicates {original.path}"
            problems[f"duplicate images {scope}"].append(location)
    return problems


def measure_shape_fit(objects: Objects) -> dict[str, float]:
    """Return the mean IoU of the polygons in `objects` with simpler approximations of them.

    The approximations are the bounding box and polygons of 12, 24 and 36 rays. At most 1,000
    polygons are sampled. The result is empty if there are none.
    """
    polygons = objects.outlines[objects.has_polygon & ~objects.ignore]
    sampled_indices = np.random.default_rng(0).permutation(len(polygons))[:_MAX_SAMPLED_POLYGONS]
    polygons = make_valid_polygons(polygons[sampled_indices])
    if not len(polygons):
        return {}
    approximations = {"box": shapely.envelope(polygons)}
    for ray_count in _RAY_COUNTS:
        vertices = convert_rays_to_points(*convert_polygons_to_rays(polygons, ray_count))
        approximations[f"{ray_count} rays"] = shapely.polygons(vertices)
    mean_ious = {}
    for name, shapes in approximations.items():
        intersections = shapely.area(shapely.intersection(shapes, polygons))
        unions = shapely.area(shapes) + shapely.area(polygons) - intersections
        mean_ious[name] = float(np.mean(intersections / unions))
    return mean_ious


def compute_dataset_statistics(dataset: Dataset, radial_bins: RadialBins) -> dict[str, Any]:
    """Return the content of `check.json`: counts, shape fit and problems.

    Objects are counted by class and by `radial_bins`, excluding ignore regions.
    """
    samples = dataset.samples
    sample_objects = [sample.objects for sample in samples]
    objects = Objects.concatenate([Objects(names=dataset.names), *sample_objects])
    sample_indices = np.repeat(np.arange(len(samples)), list(map(len, sample_objects)))
    keep_mask = ~objects.ignore
    distances = (
        radial_bins.compute_distances(
            sample_indices[keep_mask], compute_box_centers(objects.boxes[keep_mask])
        )
        if samples
        else np.zeros(0)
    )
    splits = [sample.split for sample in samples]
    class_counts = np.bincount(objects.classes[keep_mask], minlength=len(dataset.names)).tolist()
    return {
        "data": str(dataset.path),
        "format": dataset.format,
        "frames": len(samples),
        "background_frames": len(samples) - len(np.unique(sample_indices[keep_mask])),
        "splits": {split: splits.count(split) for split in dict.fromkeys(splits) if split},
        "objects": int(keep_mask.sum()),
        "outlined": int((objects.has_polygon & keep_mask).sum()),
        "ignored": int(objects.ignore.sum()),
        "by_class": dict(zip(dataset.names, class_counts, strict=True)),
        "by_distance": {
            name: int(((low <= distances) & (distances < high)).sum())
            for name, low, high in radial_bins.bins
        },
        "fit": measure_shape_fit(objects),
        "problems": {**dataset.problems, **find_duplicate_images(dataset)},
    }


def draw_contact_sheet(dataset: Dataset) -> np.ndarray | None:
    """Draw up to 12 evenly spaced samples of `dataset` with their labels, in a grid.

    Returns an (H, W, 3) uint8 RGB image, or None if none of the images is readable.
    """
    max_tile_count, tiles = _SHEET_COLUMNS * _SHEET_ROWS, []
    step = max(1, len(dataset) // max_tile_count)
    for sample in dataset.samples[::step][:max_tile_count]:
        with suppress(BarreleyeError):
            size = compute_fitted_size(sample.size, (_TILE_SIZE, _TILE_SIZE))
            image = resize_image(read_image(sample.path), size)
            objects = sample.objects.scale_coordinates(
                *np.divide(get_image_size(image), sample.size)
            )
            ignore_regions = objects[objects.ignore].remap_classes(
                ["(ignored)"], np.zeros(len(objects.names), int)
            )
            objects = Objects.concatenate([objects[~objects.ignore], ignore_regions])
            tiles.append(draw_objects(image, objects, scores=False))
            draw_text(tiles[-1], sample.path.name, (0, len(image)), (255, 255, 255))
    if not tiles:
        return None
    column_count, height = min(_SHEET_COLUMNS, len(tiles)), max(map(len, tiles))
    rows = [
        np.hstack(
            [pad_image(tile, (_TILE_SIZE, height)) for tile in tiles[start : start + column_count]]
        )
        for start in range(0, len(tiles), column_count)
    ]
    return np.vstack([pad_image(row, (column_count * _TILE_SIZE, height)) for row in rows])
