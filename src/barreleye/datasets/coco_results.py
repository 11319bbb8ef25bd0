"""Read COCO results, whose `image_id` is an image's id in the dataset or its file name."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection
from pathlib import Path, PureWindowsPath

from barreleye import limits
from barreleye.datasets.builder import (
    MISSING_LABELS,
    PARSE_ERRORS,
    describe_parse_error,
)
from barreleye.datasets.coco import normalize_id, parse_annotation
from barreleye.errors import BarreleyeError, format_list
from barreleye.files import read_json
from barreleye.geometry.boxes import compute_box_iou
from barreleye.media.images import IMAGE_SUFFIXES
from barreleye.progress import log
from barreleye.structures import Dataset, Objects, Sample

# One reading of ambiguous ids is accepted if it overlaps this many labels, and this many times
# more labels than the other reading.
_MIN_OVERLAP_COUNT = 3
_MIN_OVERLAP_RATIO = 3

_Detections = dict[Sample, Objects]


class UnknownImageIdsError(BarreleyeError):
    """COCO results have image ids that identify no image of the dataset, or several."""


def read_coco_results(path: Path, dataset: Dataset) -> _Detections:
    """Return the detections of each sample of `dataset` that the file at `path` has results for."""
    objects_by_id = _parse_results(path, dataset)
    samples = dataset.samples
    # Other tools treat an image without a label file as background, and write results for it.
    unlabeled_stems = map(_normalize_stem, dataset.problems.get(MISSING_LABELS, ()))
    by_id, unknown_ids = _assign_images(
        objects_by_id, [(normalize_id(sample.id), sample) for sample in samples], str
    )
    by_stem, unknown_stems = _assign_images(
        objects_by_id,
        [(_normalize_stem(sample.path.name), sample) for sample in samples],
        _normalize_stem,
        set(unlabeled_stems),
    )
    if unknown_ids and unknown_stems:
        unknown = min(unknown_ids, unknown_stems, key=len)
        examples = [f"{sample.id} ({sample.path.name})" for sample in samples]
        raise UnknownImageIdsError(
            f"{path}: {len(unknown)} of {len(objects_by_id)} image ids are neither the id nor the "
            f"file stem of exactly one image in {dataset.path}: {format_list(unknown)}. "
            f"Its ids are {format_list(examples, 3)}"
        )
    if unknown_stems or (not unknown_ids and by_id == by_stem):
        selected = by_id
    elif unknown_ids:
        selected = by_stem
    else:
        selected = _resolve_ambiguity(path, dataset, objects_by_id, by_id, by_stem)
    if selected is by_stem:
        log.info("%s: matched image_id to the images' file stems.", path)
    frames = defaultdict(list)
    for image_id, sample in selected.items():
        frames[sample].append(objects_by_id[image_id])
    return {sample: Objects.concatenate(parts) for sample, parts in frames.items()}


def _parse_results(path: Path, dataset: Dataset) -> dict[str, Objects]:
    """Return the detections by normalized `image_id`, with the classes of `dataset`."""
    class_indices = {
        normalize_id(class_id): index for index, class_id in enumerate(dataset.class_ids)
    }
    results = read_json(path, limits.LABEL_FILE_BYTES)
    rows_by_id, location = defaultdict(list), ""
    try:
        for position, result in enumerate(results, 1):
            location = f"result {position}"
            if (category_id := normalize_id(result["category_id"])) not in class_indices:
                classes = list(map("{} ({})".format, dataset.class_ids, dataset.names, strict=True))
                raise BarreleyeError(
                    f"{path}: {location}: category_id {category_id} is not defined in "
                    f"{dataset.path}, which has {format_list(classes, 10)}"
                )
            label, score = parse_annotation(result, "", location), float(result["score"])
            if not math.isfinite(score):
                raise ValueError(f"score must be finite, got {score}")
            row = (label.box, class_indices[category_id], score, label.polygon)
            rows_by_id[normalize_id(result["image_id"])].append(row)
    except (*PARSE_ERRORS, RecursionError) as error:
        raise BarreleyeError(f"{path}: {location}: {describe_parse_error(error)}") from None
    objects_by_id = {}
    for image_id, rows in rows_by_id.items():
        boxes, classes, scores, polygons = zip(*rows, strict=True)
        objects_by_id[image_id] = Objects(boxes, classes, dataset.names, scores, polygons)
    return objects_by_id


def _normalize_stem(name: str) -> str:
    """Return the stem of an image path or name. Tools convert `000012` to 12, so zeros are cut."""
    path = PureWindowsPath(name)
    stem = path.stem if path.suffix.lower() in IMAGE_SUFFIXES else name
    return (stem.lstrip("0") or "0") if stem.isdecimal() else stem


def _assign_images(
    image_ids: Collection[str],
    keyed_samples: list[tuple[str, Sample]],
    get_key: Callable[[str], str],
    skipped_keys: Collection[str] = (),
) -> tuple[dict[str, Sample], list[str]]:
    """Return the sample of each of `image_ids`, and the ids whose key has no sample or several."""
    samples_by_key = defaultdict(list)
    for key, sample in keyed_samples:
        samples_by_key[key].append(sample)
    assignment, unknown_ids = {}, []
    for image_id in image_ids:
        samples = samples_by_key[key := get_key(image_id)]
        if len(samples) == 1:
            assignment[image_id] = samples[0]
        elif samples or key not in skipped_keys:
            unknown_ids.append(image_id)
    return assignment, unknown_ids


def _resolve_ambiguity(
    path: Path,
    dataset: Dataset,
    objects_by_id: dict[str, Objects],
    by_id: dict[str, Sample],
    by_stem: dict[str, Sample],
) -> dict[str, Sample]:
    """Return `by_id` or `by_stem`, which both cover every id but assign different images.

    Detections assigned to the wrong images overlap labels only by chance, so a large difference in
    the number of overlapped labels decides. Otherwise the ids of a COCO file take precedence.
    """

    def count_overlapped_labels(assignment: dict[str, Sample]) -> int:
        ious = (
            compute_box_iou(sample.objects.boxes, objects_by_id[image_id].boxes)
            for image_id, sample in assignment.items()
        )
        return sum(int((iou >= 0.5).any(axis=1).sum()) for iou in ious)

    id_count, stem_count = count_overlapped_labels(by_id), count_overlapped_labels(by_stem)
    if stem_count >= max(_MIN_OVERLAP_COUNT, _MIN_OVERLAP_RATIO * id_count):
        return by_stem
    if id_count >= max(_MIN_OVERLAP_COUNT, _MIN_OVERLAP_RATIO * stem_count):
        return by_id
    if dataset.format in ("COCO", ""):  # A `Dataset` built in Python has no format.
        return by_id
    conflicts = [
        f"{image_id} ({sample.path.name} by id)"
        for image_id, sample in by_id.items()
        if by_stem.get(image_id) is not sample
    ]
    raise BarreleyeError(
        f"{path}: these image ids are ambiguous, because each is the id of one image and the file "
        f"stem of another: {format_list(conflicts, 3)}. Write each image_id as a file name, such "
        f'as "{dataset.samples[0].path.name}"'
    )
