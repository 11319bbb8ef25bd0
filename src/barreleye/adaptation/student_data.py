"""Build the student's dataset from pseudo-labeled frames: class list and validation split."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np

from barreleye.adaptation.label_propagation import propagate_labels
from barreleye.adaptation.motion_labels import FROM_MOTION, to_labels
from barreleye.datasets.coco import write_coco
from barreleye.datasets.reader import read_dataset
from barreleye.errors import BarreleyeError, format_list
from barreleye.evaluation.dataset_statistics import draw_contact_sheet
from barreleye.files import PathLike
from barreleye.media.images import write_image
from barreleye.structures import ClassMatcher, Dataset, Objects, Sample
from barreleye.training.run_directory import RunDirectory
from barreleye.training.splits import DataSplits

MIN_FRAMES_TO_SPLIT = 20  # With fewer frames, all are used for training.
_VALIDATION_FRACTION = 0.2
_MAX_VALIDATION_FRAMES = 30


def count_labels(samples: Iterable[Sample]) -> Counter[str]:
    """Return the number of labels per class name in `samples`, excluding ignore regions."""
    return Counter(
        name for sample in samples for name in sample.objects[~sample.objects.ignore].labels
    )


def select_motion_labels(samples: Iterable[Sample]) -> list[Sample]:
    """Return the `samples` that have labels from motion, each with only those labels."""
    filtered = (
        replace(sample, objects=sample.objects[sample.objects.data[FROM_MOTION]])
        for sample in samples
    )
    return [sample for sample in filtered if len(sample.objects)]


def merge_class_names(
    initial_names: Sequence[str], label_names: Sequence[str], matcher: ClassMatcher
) -> tuple[str, ...]:
    """Return the student's classes: the initial model's, then the new ones in `label_names`.

    A new class replaces the initial classes that it includes: `vehicle` replaces `car` and `bus`.
    """
    initial_names = matcher.rename_all(initial_names)[0]
    new_names = _find_unmatched_names(label_names, initial_names, matcher)
    return (*_find_unmatched_names(initial_names, new_names, matcher), *new_names)


def _find_unmatched_names(
    names: Sequence[str], targets: Sequence[str], matcher: ClassMatcher
) -> list[str]:
    indices = matcher.match(names, targets)
    return [name for name, index in zip(names, indices, strict=True) if index < 0]


def remap_classes(objects: Objects, names: Sequence[str], matcher: ClassMatcher) -> Objects:
    """Map the classes of `objects` to `names`.

    Objects whose class has no match are dropped, except ignore regions, which get class 0.
    """
    classes = matcher.match(objects.names, names)[objects.classes]
    classes[objects.ignore] = classes[objects.ignore].clip(0)
    keep_mask = classes >= 0
    return replace(objects[keep_mask], classes=classes[keep_mask], names=tuple(names))


def split_frames(
    samples: Sequence[Sample], names: tuple[str, ...], matcher: ClassMatcher, directory: Path
) -> DataSplits:
    """Split `samples` into training and validation sets with classes `names`, under `directory`.

    Each camera's last frames form the validation set. Frames from the middle of the footage would
    be near-duplicates of training frames.
    """
    samples = [
        replace(sample, objects=remap_classes(sample.objects, names, matcher)) for sample in samples
    ]
    fraction = min(_VALIDATION_FRACTION, _MAX_VALIDATION_FRAMES / len(samples))
    validation: list[Sample] = []
    if len(samples) >= MIN_FRAMES_TO_SPLIT:
        cameras = [list(group) for _, group in groupby(samples, lambda sample: sample.path.parent)]
        # Round the cumulative counts, or cameras with few frames would all round down to zero.
        cumulative_counts = np.round(fraction * np.cumsum([0, *map(len, cameras)]))
        for frames, count in zip(cameras, np.diff(cumulative_counts).astype(int), strict=True):
            validation += frames[max(len(frames) - count, 1) :]
    # If only validation frames contain objects, move those frames to the training set.
    if not count_labels(sample for sample in samples if sample not in validation):
        validation = [sample for sample in validation if not count_labels([sample])]
    training = tuple(sample for sample in samples if sample not in validation)
    train = Dataset(directory, training, names, tuple(range(1, len(names) + 1)))
    return DataSplits(train, train.with_samples(validation))


def read_user_labels(
    path: PathLike, teacher_names: Sequence[str], matcher: ClassMatcher
) -> Dataset:
    """Read the training split of the user's labeled dataset at `path`.

    Every labeled class must match one of `teacher_names`. Otherwise its objects would be background
    in the pseudo-labeled frames.
    """
    dataset = read_dataset(path, "train").rename_classes(matcher)
    matched_indices = matcher.match(teacher_names, dataset.names)
    label_counts = count_labels(dataset.samples)
    unknown_names = [
        name
        for index, name in enumerate(dataset.names)
        if index not in matched_indices and label_counts[name]
    ]
    if teacher_names and unknown_names:
        raise BarreleyeError(
            f"--labels {path} has classes that the teacher does not detect: "
            f"{format_list(unknown_names)}. "
            "Run barreleye train on these labels first, and pass that run as --teacher"
        )
    return dataset


def add_user_frames(frames: DataSplits, user_labels: Dataset, matcher: ClassMatcher) -> DataSplits:
    """Add `user_labels` to the training set, and use them to correct the pseudo-labels."""
    names = frames.train.names
    user_samples = [
        replace(sample, objects=to_labels(remap_classes(sample.objects, names, matcher)))
        for sample in user_labels.samples
    ]
    train = propagate_labels(user_samples, frames.train.samples)
    val = propagate_labels(user_samples, frames.val.samples)
    return DataSplits(
        frames.train.with_samples([*train, *user_samples]), frames.val.with_samples(val)
    )


def write_labels(run: RunDirectory, frames: DataSplits, teacher_name: str) -> None:
    """Write `frames` to `run` as COCO files, with the previews labels.jpg and motion.jpg."""
    description = f"model-labelled by {teacher_name} in barreleye adapt; not checked"
    for split, dataset in (("train", frames.train), ("val", frames.val)):
        if dataset:
            write_coco(dataset, run.labels / f"{split}.json", description)
    from_motion = frames.train.with_samples(select_motion_labels(frames.train.samples))
    for file_name, dataset in (("labels.jpg", frames.train), ("motion.jpg", from_motion)):
        if (image := draw_contact_sheet(dataset)) is not None:
            write_image(run.path / file_name, image)
