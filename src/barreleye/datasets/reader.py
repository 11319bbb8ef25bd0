"""Read a dataset from a directory or a label file, detecting its format."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from barreleye.datasets.builder import ERRORS, DatasetBuilder
from barreleye.datasets.discovery import CVAT, WOODSCAPE, Layout, find_layout
from barreleye.datasets.splits import SPLITS
from barreleye.datasets.woodscape import VALIDATION_FRACTION
from barreleye.errors import BarreleyeError, require_choice
from barreleye.files import PathLike, pause_gc
from barreleye.progress import log
from barreleye.structures import ClassMatcher, Dataset
from barreleye.structures.classes import Renames

# Suggest a --rename rule if at least this many class names differ only by a numeric suffix.
_MIN_NUMBERED_CLASSES = 10


def read_dataset(
    path: PathLike, split: str | None = None, *, rename: Renames = None, strict: bool = True
) -> Dataset:
    """Read a labeled dataset in any supported format.

    Args:
        path: A directory, a label file or a YOLO `data.yaml`.
        split: "train", "val" or "test", to read only that split if the dataset defines it.
        rename: Class renaming rules, such as "car,van=vehicle".
        strict: If true, an unreadable label raises `BarreleyeError`, and other problems are logged
            as warnings. If false, both are only listed in `problems`.

    Returns:
        The dataset. Boxes are (x0, y0, x1, y1) in image pixels. `problems` lists every label that
        was modified or skipped.

    >>> dataset = barreleye.read_dataset("labels.json")
    >>> dataset.samples[0].objects.boxes, dataset.samples[0].split, dataset.problems
    """
    matcher = ClassMatcher(rename)
    return apply_renames(read_original_dataset(path, split, strict), matcher)


def read_original_dataset(path: PathLike, split: str | None, strict: bool = True) -> Dataset:
    """Read a dataset as `read_dataset` does, with the class names and ids of its label files."""
    if split is not None:
        require_choice("split", split, SPLITS)
    path = Path(path)
    with pause_gc():
        layout = find_layout(path)
        dataset = _read_layout(layout, split, DatasetBuilder(path))
    if skipped := layout.skipped_format:
        log.info("%s: read the %s labels and skipped the %s labels.", path, dataset.format, skipped)
    if strict:
        if errors := dataset.problems.get(ERRORS):
            hint = f" (`barreleye data check` lists {len(errors) - 1} more)" if errors[1:] else ""
            raise BarreleyeError(errors[0] + hint)
        if not dataset.samples:
            raise BarreleyeError(
                f"{path}: no usable images. {'; '.join(dataset.warning_messages)}".strip()
            )
        for message in dataset.warning_messages:
            log.warning("%s: %s", path, message)
    return dataset


def apply_renames(dataset: Dataset, matcher: ClassMatcher) -> Dataset:
    """Return `dataset` with the rules of `matcher` applied, and warn about unusable class names."""
    dataset = dataset.rename_classes(matcher)
    _warn_about_class_names(dataset)
    return dataset


def resolve_dataset(
    data: PathLike | Dataset, split: str | None, rename: Renames, strict: bool = True
) -> Dataset:
    """Return `data` as a `Dataset` with the `rename` rules applied.

    A path is read with `read_dataset`. For a `Dataset`, `split` and `strict` have no effect.
    """
    if isinstance(data, Dataset):
        return data.rename_classes(ClassMatcher(rename))
    return read_dataset(data, split, rename=rename, strict=strict)


def list_defined_splits(path: PathLike) -> list[str]:
    """Return which of "train", "val" and "test" the dataset at `path` defines, in that order."""
    layout = find_layout(path := Path(path))
    splits = set(layout.files_by_split)
    if layout.format is CVAT:  # One CVAT file can contain several splits, so it must be parsed.
        dataset = _read_layout(layout, None, DatasetBuilder(path))
        splits |= {sample.split for sample in dataset.samples}
    return [split for split in SPLITS if split in splits]


def _read_layout(layout: Layout, split: str | None, builder: DatasetBuilder) -> Dataset:
    """Read the label files of `split`.

    If `layout` lacks that split, read the files that belong to no split, or else all files.
    """
    tree, files_by_split = layout.tree, layout.files_by_split
    selected: dict[str | None, list[Path]] = files_by_split
    if split and split in files_by_split:
        selected = {split: files_by_split[split]}
    elif split and None in files_by_split and len(files_by_split) > 1:
        selected = {None: files_by_split[None]}
        skipped_splits = " and ".join(filter(None, files_by_split))
        log.info("%s: skipping the %s split.", tree.root, skipped_splits)
    unassigned_files = files_by_split.get(None, [])
    skipped_files = [] if None in selected else unassigned_files
    for path in (*layout.unlisted_files, *skipped_files):
        builder.record_problem("label files skipped because they are in no split", path)
    for location in layout.missing_paths:
        builder.record_problem("listed paths that do not exist", location)
    for builder.split, paths in selected.items():
        layout.reader(paths, tree, builder)
    # If only some label files were read, the remaining images may have labels in the others.
    is_single_image = layout.format.per_image and tree.explicit_file in unassigned_files
    is_complete = (
        len(selected) == len(files_by_split) and not is_single_image and not layout.unlisted_files
    )
    dataset = builder.build_dataset(report_unlabeled=is_complete or not layout.has_mixed_splits)
    if layout.format is WOODSCAPE:
        dataset = replace(dataset, holdout=VALIDATION_FRACTION)
    samples = [sample for sample in dataset.samples if split and sample.split == split]
    return replace(dataset.with_samples(samples or dataset.samples), format=layout.format.name)


def _warn_about_class_names(dataset: Dataset) -> None:
    """Warn if the class names are only indices, or look like instance ids such as `person_7`."""
    names = dataset.names
    if dataset.format == "YOLO" and names and names == tuple(map(str, range(len(names)))):
        log.warning(
            "%s: the classes have ids but no names. Add a classes.txt, or use --rename 0=person. "
            "FishEye8K's classes are bus, bike, car, pedestrian, truck.",
            dataset.path,
        )
    prefixes = Counter(match[1] for name in names if (match := re.fullmatch(r"(\D+)\d+", name)))
    for prefix, count in prefixes.items():
        if count >= _MIN_NUMBERED_CLASSES:
            rule = f"{prefix}*={prefix.strip('_- ')}"
            log.warning(
                "%s: %d class names differ only by a numeric suffix; --rename '%s' merges them.",
                dataset.path,
                count,
                rule,
            )
