"""Class ids and image ids of the AI City Challenge's fisheye track, which uses FishEye8K."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PureWindowsPath

import numpy as np

from barreleye.errors import BarreleyeError
from barreleye.structures import ClassMatcher, Dataset

CLASS_NAMES = ("bus", "bike", "car", "pedestrian", "truck")  # indexed by class id
CLASS_IDS = tuple(range(len(CLASS_NAMES)))

_SCENE_CODES = "MAEN"  # morning, afternoon, evening, night
_IMAGE_NAME_PATTERN = re.compile(rf"camera(\d+)_([{_SCENE_CODES}])_(\d+)\.\w+", re.ASCII)


def parse_image_id(image_path: str) -> int:
    """Return the challenge's image id for the file name in `image_path`.

    The id concatenates the camera number, the scene index and the frame number:
    camera29_N_97.png is 29397.
    """
    if not (match := _IMAGE_NAME_PATTERN.fullmatch(PureWindowsPath(image_path).name)):
        raise BarreleyeError(
            f"{image_path}: the AI City Challenge requires a file name of the form "
            "camera<number>_<M|A|E|N>_<frame>.png, such as camera29_N_97.png"
        )
    return int(f"{int(match[1])}{_SCENE_CODES.index(match[2])}{int(match[3])}")


def match_class_ids(names: Sequence[str], matcher: ClassMatcher) -> np.ndarray:
    """Return the challenge's class id for each of `names`, or -1 if it has no match.

    `matcher` holds the `--rename` rules. Numeric names are treated as class ids, because
    FishEye8K's YOLO labels have no class names.
    """
    numeric_names = [str(class_id) for class_id in CLASS_IDS]
    if set(map(matcher.rename, names)) <= set(numeric_names):
        return matcher.match(names, numeric_names)
    return ClassMatcher().match([matcher.rename(name) for name in names], CLASS_NAMES)


def has_challenge_file_names(dataset: Dataset) -> bool:
    """Return whether every image in `dataset` follows FishEye8K's file naming scheme."""
    return all(_IMAGE_NAME_PATTERN.fullmatch(sample.path.name) for sample in dataset.samples)


def is_challenge_data(dataset: Dataset) -> bool:
    """Return whether `dataset` has FishEye8K's class names or its image file names."""
    has_challenge_classes = set(map(str.lower, dataset.names)) == set(CLASS_NAMES)
    return has_challenge_classes or has_challenge_file_names(dataset)


def assign_challenge_ids(dataset: Dataset) -> Dataset:
    """Return a copy of `dataset` with the image ids and class ids that a submission uses."""
    matched_ids = match_class_ids(dataset.names, ClassMatcher()).tolist()
    missing_ids = [class_id for class_id in CLASS_IDS if class_id not in matched_ids]
    names = (*dataset.names, *(CLASS_NAMES[class_id] for class_id in missing_ids))
    samples = tuple(
        replace(sample, id=parse_image_id(sample.path.name)) for sample in dataset.samples
    )
    return replace(dataset, samples=samples, names=names, class_ids=(*matched_ids, *missing_ids))
