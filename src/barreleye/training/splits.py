"""The training, validation and test splits of a run. Does not import torch."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import shapely

from barreleye.datasets.reader import list_defined_splits, resolve_dataset
from barreleye.datasets.splits import partition_dataset
from barreleye.errors import BarreleyeError, format_list
from barreleye.files import PathLike
from barreleye.progress import log
from barreleye.structures import ClassMatcher, Dataset, Sample
from barreleye.training.recipe import Recipe

SplitAssignment = Mapping[str, str]  # "train", "val" or "test", by image fingerprint


class DataSplits(NamedTuple):
    """All splits have the same classes. `test` is also held out from model selection.

    `val_fraction` is the requested fraction, if `val` was split off the training data.
    """

    train: Dataset
    val: Dataset
    test: Dataset | None = None
    val_fraction: float | None = None


def load_splits(
    data: PathLike | Dataset,
    val: PathLike | Dataset | None,
    recipe: Recipe,
    previous: SplitAssignment | None = None,
) -> DataSplits:
    """Read `data` and `val`; without a validation split, hold out part of `data`.

    `previous` is the assignment of the resumed run, or of the run that `init` names. Its images
    keep their split when images are held out.
    """
    if val is None and not isinstance(data, Dataset):
        val = data if {"train", "val"} <= set(list_defined_splits(data)) else None
    train = resolve_dataset(data, "train", recipe.rename)
    if val is not None:
        val = resolve_dataset(val, "val", recipe.rename)
        splits = DataSplits(train, _map_validation_classes(val, train, ClassMatcher(recipe.rename)))
    elif recipe.val_fraction == 0:
        splits = DataSplits(train, train.with_samples(()), None, 0)
    else:
        splits = _hold_out(train, recipe, previous or {})
    if not get_labeled_samples(splits.train):
        raise BarreleyeError(f"{train.path}: the training images have no labeled object")
    return splits


def exclude_trained_images(splits: DataSplits, previous: SplitAssignment) -> DataSplits:
    """Remove the validation images that the initial weights were trained on."""
    val = splits.val
    unseen = [sample for sample in val.samples if get_split(sample, previous) != "train"]
    if len(unseen) < len(val):
        message = "%s: excluded %d of %d validation images, which --init was trained on."
        log.warning(message, val.path, len(val) - len(unseen), len(val))
    return splits._replace(val=val.with_samples(unseen))


def get_split(sample: Sample, assignment: SplitAssignment) -> str | None:
    return assignment.get(sample.get_stored_fingerprint(assignment))


def get_labeled_samples(dataset: Dataset) -> list[Sample]:
    """Return the samples with at least one object that is not ignored."""
    return [sample for sample in dataset.samples if not sample.objects.ignore.all()]


def compute_dataset_digest(dataset: Dataset) -> str:
    """Hash the class names, images and labels, independently of the order of the samples."""
    sample_digests = []
    for sample in dataset.samples:
        objects = sample.objects
        vertices = shapely.get_coordinates(objects.outlines)
        arrays = (objects.boxes, objects.classes, objects.ignore, vertices)
        content = sample.fingerprint.encode() + b"".join(array.tobytes() for array in arrays)
        sample_digests.append(hashlib.sha256(content).digest())
    content = repr(dataset.names).encode() + b"".join(sorted(sample_digests))
    return hashlib.sha256(content).hexdigest()[:16]


def _hold_out(dataset: Dataset, recipe: Recipe, previous: SplitAssignment) -> DataSplits:
    val_fraction = recipe.val_fraction or dataset.holdout
    if val_fraction + recipe.test_fraction >= 1:
        raise BarreleyeError(
            f"val_fraction + test_fraction must be below 1, got {val_fraction} + "
            f"{recipe.test_fraction}"
        )
    fractions = {"train": 1 - val_fraction - recipe.test_fraction, "val": val_fraction}
    if recipe.test_fraction:
        fractions["test"] = recipe.test_fraction
    assignment = _assign_splits(dataset, fractions, recipe.split_seed, previous)
    if recipe.validation:
        _ensure_labeled_validation(dataset, assignment, previous)
    train, val, test = (
        dataset.with_samples(s for s in dataset.samples if assignment[s.fingerprint] == split)
        for split in ("train", "val", "test")
    )
    counts = f"{len(train)} training, {len(val)} validation"
    log.info("Split: %s%s images.", counts, f" and {len(test)} test" if test else "")
    return DataSplits(train, val, test or None, val_fraction)


def _assign_splits(
    dataset: Dataset, fractions: Mapping[str, float], seed: int, previous: SplitAssignment
) -> dict[str, str]:
    """Keep the `previous` assignment, and add each new image to the least complete split.

    The dataset is split anew if all of it is new, or all of it was held out.
    """
    assignment = {
        sample.fingerprint: split
        for sample in dataset.samples
        if (split := get_split(sample, previous))
    }
    new_fingerprints = sorted({s.fingerprint for s in dataset.samples} - assignment.keys())
    if not assignment or not (new_fingerprints or "train" in assignment.values()):
        parts = partition_dataset(dataset, list(fractions.values()), seed)
        return {
            sample.fingerprint: split
            for split, part in zip(fractions, parts, strict=True)
            for sample in part.samples
        }
    counts = {split: list(assignment.values()).count(split) for split in fractions}
    for fingerprint in np.random.default_rng(seed).permutation(new_fingerprints).tolist():
        split = min(fractions, key=lambda split: (counts[split] + 0.5) / fractions[split])
        assignment[fingerprint] = split
        counts[split] += 1
    return assignment


def _ensure_labeled_validation(
    dataset: Dataset, assignment: dict[str, str], previous: SplitAssignment
) -> None:
    """Move one labeled image to a validation split that has none, which could rank no weights."""
    labeled = get_labeled_samples(dataset)
    if any(assignment[sample.fingerprint] == "val" for sample in labeled):
        return
    training = [sample for sample in labeled if assignment[sample.fingerprint] == "train"]
    candidates = [s.fingerprint for s in training if get_split(s, previous) is None]
    if candidates and len({sample.fingerprint for sample in training}) > 1:
        assignment[min(candidates)] = "val"


def _map_validation_classes(val: Dataset, train: Dataset, matcher: ClassMatcher) -> Dataset:
    indices = matcher.match(val.names, train.names)
    if (indices < 0).all():
        raise BarreleyeError(f"{val.path}: none of its classes is among {format_list(train.names)}")
    if unknown := [name for name, index in zip(val.names, indices, strict=True) if index < 0]:
        log.warning(
            "%s: ignored classes that the training data lacks: %s", val.path, format_list(unknown)
        )
    fingerprints = {sample.fingerprint for sample in train.samples}
    if duplicate_count := sum(sample.fingerprint in fingerprints for sample in val.samples):
        message = "%s: %d images are also training images, so the scores are optimistic."
        log.warning(message, val.path, duplicate_count)
    samples = tuple(
        replace(sample, objects=sample.objects.remap_classes(train.names, indices))
        for sample in val.samples
    )
    return replace(val, samples=samples, names=train.names, class_ids=train.class_ids)
