"""The Python API of `data check`, `data split`, `data anchors`, `data outline` and `data synth`."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from barreleye import limits
from barreleye.camera.autocalibration import AutoCalibrator
from barreleye.camera.calibration import write_lens
from barreleye.camera.camera import Camera
from barreleye.camera.circle import Circle
from barreleye.camera.config import CameraConfig
from barreleye.camera.lens import Lens
from barreleye.camera.pose import Pose
from barreleye.camera.radial_bins import RadialBins
from barreleye.camera.rig import load_camera_configs
from barreleye.datasets.box_to_polygon import REJECTED_MASK, convert_boxes_to_polygons, count_boxes
from barreleye.datasets.coco import write_coco
from barreleye.datasets.reader import resolve_dataset
from barreleye.datasets.splits import SPLITS, make_group_key, partition_dataset
from barreleye.datasets.synthesis import FisheyeRenderer
from barreleye.datasets.writer import OUTPUT_FORMATS, list_conversion_losses, write_dataset
from barreleye.errors import BarreleyeError, format_list, require_choice, require_extra
from barreleye.evaluation.dataset_statistics import compute_dataset_statistics, draw_contact_sheet
from barreleye.files import (
    PathLike,
    claim_outputs,
    create_directory_atomically,
    require_output_directory,
    write_json,
)
from barreleye.geometry.anchors import (
    COCO_ANCHORS,
    PAPER_ANCHORS,
    compute_anchor_metrics,
    fit_anchors,
)
from barreleye.geometry.letterbox import compute_fitted_size, get_image_size
from barreleye.media.images import write_image
from barreleye.progress import create_progress_bar, log
from barreleye.structures import Dataset, Sample
from barreleye.structures.classes import Renames
from barreleye.structures.spec import require_size

DEFAULT_SAM_MODEL = "facebook/sam-vit-base"

_PITCH_BY_MOUNT = {"ceiling": 90, "wall": 20, "table": -90}  # degrees below the horizon
_MAX_SOURCES_PER_IMAGE = 6


def check_data(
    data: PathLike | Dataset,
    output: PathLike | None = None,
    *,
    lens: Lens | PathLike | float | None = None,
    rig: PathLike | None = None,
    rename: Renames = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Return a dataset's statistics, with every problem in its labels under `problems`.

    Args:
        data: A dataset, or its directory or label file.
        output: A directory for `check.json` (the result) and `sheet.jpg` (a contact sheet).
        lens: A lens, a calibration file, or a field of view in degrees. With `lens` or `rig`,
            distances from the lens center are in degrees instead of percent of the radius.
        rig: A rig file that describes the cameras.
        rename: Class renaming rules, such as "car,van=vehicle".
        overwrite: Whether to replace existing output files.

    >>> barreleye.check_data("labels.json")["problems"]
    """
    configs = load_camera_configs(lens, None, None, rig)
    output_paths = []
    if output is not None:
        output_paths = [Path(output, "check.json"), Path(output, "sheet.jpg")]
        require_output_directory(Path(output))
    dataset = resolve_dataset(data, None, rename, strict=False)
    input_paths = [dataset.path, *(sample.path for sample in dataset.samples)]
    claim_outputs(output_paths, input_paths, overwrite)
    statistics = compute_dataset_statistics(dataset, RadialBins(dataset.samples, configs))
    if output_paths:
        json_path, sheet_path = output_paths
        write_json(json_path, statistics)
        if (image := draw_contact_sheet(dataset)) is not None:
            write_image(sheet_path, image)
    return statistics


def split_data(
    data: PathLike | Dataset,
    output: PathLike,
    *,
    ratios: str | Sequence[float] = "8:1:1",
    seed: int = 0,
    group: str | None = None,
    to: str = "coco",
    rename: Renames = None,
) -> dict[str, int]:
    """Split a dataset into train, val and test, and return the image count of each split.

    Args:
        data: A dataset, or its directory or label file.
        output: A new or empty directory for the labels and copies of the images.
        ratios: The relative sizes, as train:val or train:val:test.
        seed: The random seed. The same seed and images give the same splits.
        group: Keeps each "clip", "camera" or "folder" in one split. It can also be a regular
            expression, whose first capture group extracts the group from the image path.
        to: The output format: "coco", "yolo", "voc" or "labelme".
        rename: Class renaming rules, such as "car,van=vehicle".

    >>> barreleye.split_data("labels.json", "splits", ratios="8:2", group="clip")
    {'train': 800, 'val': 200}
    """
    require_choice("--to", to, OUTPUT_FORMATS)
    ratio_by_split = _parse_ratios(ratios)
    group_key = make_group_key(group) if group else None
    with create_directory_atomically(Path(output)) as directory:
        dataset = resolve_dataset(data, None, rename)
        subsets = partition_dataset(dataset, list(ratio_by_split.values()), seed, group_key)
        subset_by_split = dict(zip(ratio_by_split, subsets, strict=True))
        dataset = dataset.with_samples(
            replace(sample, split=split)
            for split, subset in subset_by_split.items()
            for sample in subset.samples
        )
        write_dataset(dataset, to, directory)
    for message in list_conversion_losses(dataset, to):
        log.warning("In the %s format, %s", to, message)
    return {split: len(subset) for split, subset in subset_by_split.items()}


def _parse_ratios(ratios: str | Sequence[float]) -> dict[str, float]:
    """Return the nonzero `ratios` by split name."""
    try:
        values = list(map(float, re.split("[:,/]", ratios) if isinstance(ratios, str) else ratios))
    except ValueError:
        values = []
    is_in_range = all(0 <= value < math.inf for value in values)
    if len(values) not in (2, 3) or not is_in_range or not any(values):
        raise BarreleyeError(
            f"--ratios must be train:val or train:val:test, such as 8:1:1, got {ratios}"
        )
    return {split: value for split, value in zip(SPLITS, values, strict=False) if value}


def data_anchors(data: PathLike | Dataset, *, size: int = 640) -> dict[str, dict[str, Any]]:
    """Fit nine YOLOv5 anchors to the training boxes, and compare them with two published sets.

    Args:
        data: A dataset, or its directory or label file.
        size: The model's input size in pixels, to which each image's longer side is scaled.

    Returns:
        For "fitted", "COCO" and "paper" (the parking paper's anchors): `anchors` as (width,
        height) pairs in pixels, `mean_iou` with the boxes, and `best_recall`.

    >>> barreleye.data_anchors("labels.json", size=640)["fitted"]["anchors"]
    """
    require_size(size)
    dataset = resolve_dataset(data, "train", None)
    if not len(sizes := dataset.compute_scaled_box_sizes(size)):
        raise BarreleyeError(f"{dataset.path}: has no boxes to fit anchors to")
    if (distinct_count := len(np.unique(sizes.round(1), axis=0))) < len(COCO_ANCHORS):
        log.warning(
            "The dataset has only %d distinct box sizes; scaled copies complete the nine anchors.",
            distinct_count,
        )
    anchor_sets = {
        "fitted": fit_anchors(sizes),
        "COCO": np.array(COCO_ANCHORS),
        "paper": np.multiply(PAPER_ANCHORS, size / 416),
    }
    results = {}
    for name, anchors in anchor_sets.items():
        mean_iou, best_recall = compute_anchor_metrics(sizes, anchors)
        results[name] = {
            "anchors": anchors.round(1).tolist(),
            "mean_iou": mean_iou,
            "best_recall": best_recall,
        }
    return results


def outline_data(
    data: PathLike | Dataset,
    output: PathLike,
    *,
    model: PathLike = DEFAULT_SAM_MODEL,
    device: str = "auto",
    rename: Renames = None,
) -> dict[str, int]:
    """Convert a dataset's boxes to polygons with SAM, and write them as model-labelled COCO.

    Args:
        data: A dataset, or its directory or label file.
        output: A new or empty directory for the labels and copies of the images.
        model: A SAM checkpoint, as a Hugging Face id or a directory.
        device: "auto", "cpu" or "cuda".
        rename: Class renaming rules, such as "car,van=vehicle".

    Returns:
        `outlined`, the number of boxes converted, and `kept`, the number that remain boxes because
        their mask failed the quality checks.

    >>> barreleye.outline_data("boxes.json", "polygons")
    {'outlined': 494, 'kept': 36}
    """
    require_extra("hub", "data outline")
    with create_directory_atomically(Path(output)) as directory:
        dataset = resolve_dataset(data, None, rename)
        if not (box_count := count_boxes(dataset)):
            raise BarreleyeError(f"{dataset.path}: has no boxes without a polygon to convert")
        from barreleye.models.sam import Sam

        dataset = convert_boxes_to_polygons(dataset, Sam(str(model), device))
        description = f"outlines model-labelled by {Path(model).name}, from the given boxes"
        write_dataset(dataset, "coco", directory, description)
    if rejected := dataset.problems.get(REJECTED_MASK, []):
        log.warning("%s: %d (%s)", REJECTED_MASK.capitalize(), len(rejected), format_list(rejected))
    return {"outlined": box_count - len(rejected), "kept": len(rejected)}


def synthesise(
    data: PathLike | Dataset,
    output: PathLike,
    *,
    lens: Lens | PathLike | float | None = None,
    mount: str | None = None,
    rig: PathLike | None = None,
    count: int | None = None,
    size: int = 640,
    seed: int = 0,
    rename: Renames = None,
) -> Path:
    """Render labeled perspective images through a fisheye lens as COCO data, and return `output`.

    Each output image combines source images from a single split.

    Args:
        data: The source dataset, or its directory or label file.
        output: A new or empty directory for the images and labels.
        lens: A lens, a calibration file, or a field of view in degrees.
        mount: "ceiling", "wall" or "table". It is required if the calibration has no pose.
        rig: A rig file, instead of `lens` and `mount`. Its cameras are used in rotation.
        count: The number of images to render. Defaults to the number of source images.
        size: The longer side of each output image, in pixels.
        seed: The random seed, at least 0.
        rename: Class renaming rules, such as "car,van=vehicle".

    >>> barreleye.synthesise("perspective.json", "synthetic", lens=190, mount="ceiling")
    """
    require_size(size)
    if count is not None and not 0 < count <= limits.DATA_FILES:
        raise BarreleyeError(f"--count must be between 1 and {limits.DATA_FILES:,}, got {count}")
    if seed < 0:
        raise BarreleyeError(f"--seed must be at least 0, got {seed}")
    cameras = [
        _build_camera(config, size) for config in load_camera_configs(lens, mount, None, rig)
    ]
    renderers, rng = [FisheyeRenderer(camera) for camera in cameras], np.random.default_rng(seed)
    with create_directory_atomically(Path(output)) as directory:
        dataset = resolve_dataset(data, None, rename)
        total_count = count or len(dataset)
        description = f"synthesised from the photos of {dataset.path.name}"
        with create_progress_bar("Rendering", total_count) as bar:
            for split in dict.fromkeys(sample.split for sample in dataset.samples):
                sources = [sample for sample in dataset.samples if sample.split == split]
                samples = []
                for index in range(max(1, round(len(sources) * total_count / len(dataset)))):
                    selected = rng.integers(len(sources), size=_MAX_SOURCES_PER_IMAGE - 1).tolist()
                    if not count:  # Use every source image at least once.
                        selected.insert(0, index % len(sources))
                    renderer = renderers[index % len(renderers)]
                    image, objects = renderer.render_image([sources[i] for i in selected], rng)
                    path = directory / "images" / (split or "") / f"{index + 1:06d}.jpg"
                    write_image(path, image)
                    samples.append(Sample(path, get_image_size(image), objects, index + 1))
                    bar.update()
                label_path = directory / f"{split or 'labels'}.json"
                write_coco(dataset.with_samples(samples), label_path, description)
        if len(cameras) == 1:
            write_lens(cameras[0].lens, directory / "lens.json")
    return Path(output)


def _build_camera(config: CameraConfig, size: int) -> Camera:
    """Return the camera of `config`, scaled so that the longer image side is `size` pixels."""
    if config.pose is None and config.mount is None:
        raise BarreleyeError(
            "the camera orientation is unknown: pass --mount, or a calibration with a pose"
        )
    pose = config.pose or Pose(pitch=_PITCH_BY_MOUNT[config.mount or ""])
    lens = config.lens
    if isinstance(lens, Lens):
        native_size = lens.size or (round(2 * lens.centre[0]), round(2 * lens.centre[1]))
        output_size = compute_fitted_size(native_size, (size, size))
        scaled_lens = lens.scale_to_frame(native_size).scale_to_frame(output_size)
        return Camera(scaled_lens, pose, mask=config.render_mask(output_size))
    circle = Circle(size / 2, size / 2, 0.49 * size, 0.49 * size)
    return AutoCalibrator(replace(config, pose=pose), (size, size), circle, None, 1).camera
