"""Infer train, val and test splits from names, and partition a dataset deterministically."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from barreleye.errors import BarreleyeError
from barreleye.structures import Dataset, Sample
from barreleye.structures.dataset import SAMPLED_FINGERPRINT_LENGTH

SPLITS = ("train", "val", "test")

_SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_CAMERA_PATTERN = re.compile(r"cam(?:era)?[_ -]?\d+|(?<=_)(?:FV|RV|MVL|MVR)$", re.I)


def parse_split_name(name: str) -> str | None:
    """Return the split that `name` mentions, or None if it mentions none or several.

    For example, `train`, `Validation`, `instances_val2017` and `obj_train_data` each mention one.
    """
    splits = {_SPLIT_ALIASES.get(token) for token in re.findall("[a-z]+", name.lower())} - {None}
    return splits.pop() if len(splits) == 1 else None


def infer_split(path_parts: Sequence[str]) -> str | None:
    """Return the split of the last component in `path_parts` that mentions one, or None."""
    return next(filter(None, map(parse_split_name, reversed(path_parts))), None)


def _get_clip_key(sample: Sample) -> str:
    """Return the image path without its extension and last number, which is the frame number."""
    return str(sample.path.parent / re.sub(r"\d+(?=\D*$)", "", sample.path.stem))


def _get_camera_key(sample: Sample) -> str:
    """Return the last camera name in the image path, or the clip key if it has none."""
    camera_names = _CAMERA_PATTERN.findall(str(sample.path.with_suffix("")))
    return camera_names[-1].lower() if camera_names else _get_clip_key(sample)


_GROUP_KEYS: dict[str, Callable[[Sample], str]] = {
    "clip": _get_clip_key,
    "camera": _get_camera_key,
    "folder": lambda sample: str(sample.path.parent),
}


def make_group_key(rule: str) -> Callable[[Sample], str]:
    """Return a function that maps a sample to its group under the `--group` value `rule`.

    `rule` is "clip", "camera", "folder", or a regular expression whose first capture group
    extracts the key from the image path.
    """
    if rule in _GROUP_KEYS:
        return _GROUP_KEYS[rule]
    try:
        pattern = re.compile(rule)
    except re.error as error:
        raise BarreleyeError(f"--group {rule} is not a valid regular expression: {error}") from None
    if not pattern.groups:
        raise BarreleyeError(
            f"--group must be {', '.join(_GROUP_KEYS)}, or a regular expression with a capture "
            f"group such as '(cam\\d+)', got {rule}"
        )

    def extract_key(sample: Sample) -> str:
        if (match := pattern.search(sample.path.as_posix())) is None:
            raise BarreleyeError(f"--group {rule} does not match the path {sample.path}")
        return match[1]

    return extract_key


def partition_dataset(
    dataset: Dataset,
    ratios: Sequence[float],
    seed: int,
    group_key: Callable[[Sample], str] | None = None,
) -> list[Dataset]:
    """Partition `dataset` into one non-empty subset per ratio.

    Args:
        dataset: The samples to partition. Duplicate images are assigned to the same subset.
        ratios: The relative sizes of the subsets.
        seed: Selects the permutation. The same seed and images give the same partition.
        group_key: Samples for which it returns the same key are assigned to the same subset.
    """
    parents: dict[str, str] = {}  # a union-find forest over image fingerprints and group keys

    def find_root(key: str) -> str:
        while parents.setdefault(key, key) != key:
            parents[key] = key = parents[parents[key]]
        return key

    if group_key:
        for sample in dataset.samples:
            parents[find_root(sample.fingerprint)] = find_root(f"group {group_key(sample)}")
    fingerprints_by_root = defaultdict(list)
    for sample in dataset.samples:
        fingerprints_by_root[find_root(sample.fingerprint)].append(sample.fingerprint)
    if len(fingerprints_by_root) < len(ratios):
        unit = "groups" if group_key else "distinct images"
        raise BarreleyeError(
            f"{dataset.path}: too few {unit} for {len(ratios)} splits: "
            f"expected at least {len(ratios)}, got {len(fingerprints_by_root)}"
        )
    # Shuffle by content hash, so that the result is independent of sample order and file paths.
    groups = sorted(
        fingerprints_by_root.values(),
        # The sampled hash comes first, so that a seed gives the split that it gave in format 1.
        key=lambda fingerprints: [
            hashlib.sha256(f"{seed} {key}".encode()).digest()
            for key in (min(fingerprints)[:SAMPLED_FINGERPRINT_LENGTH], min(fingerprints))
        ],
    )
    target_counts = np.divide(ratios, sum(ratios)) * len(dataset)
    counts = np.zeros(len(ratios))
    subset_by_fingerprint: dict[str, int] = {}
    for group_index, fingerprints in enumerate(groups):
        empty_subsets = np.flatnonzero(counts == 0)
        if len(empty_subsets) == len(groups) - group_index:
            subset = empty_subsets[0]  # Each remaining group is needed to fill an empty subset.
        else:
            subset = ((counts + len(fingerprints) / 2) / target_counts).argmin()
        counts[subset] += len(fingerprints)
        subset_by_fingerprint |= dict.fromkeys(fingerprints, subset)
    return [
        dataset.with_samples(
            sample
            for sample in dataset.samples
            if subset_by_fingerprint[sample.fingerprint] == subset
        )
        for subset in range(len(ratios))
    ]
