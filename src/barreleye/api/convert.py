"""The Python API of `data convert`, which writes labels or detections in another format."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from barreleye.datasets import aicity
from barreleye.datasets.builder import MISSING_IMAGE
from barreleye.datasets.coco import serialize_coco_shapes
from barreleye.datasets.detections import read_detections, read_lines
from barreleye.datasets.image_lookup import save_frames
from barreleye.datasets.reader import read_dataset, resolve_dataset
from barreleye.datasets.writer import OUTPUT_FORMATS, list_conversion_losses, write_dataset
from barreleye.errors import BarreleyeError, format_list, require_choice
from barreleye.files import PathLike, create_directory_atomically, write_json
from barreleye.media.images import IMAGE_SUFFIXES, read_image_size
from barreleye.progress import log
from barreleye.structures import ClassMatcher, Dataset, Objects, Sample
from barreleye.structures.classes import Renames

COCO_RESULTS, AICITY = "coco-results", "aicity"


def convert(
    data: PathLike | Dataset,
    output: PathLike,
    *,
    to: str,
    ids: PathLike | None = None,
    rename: Renames = None,
) -> Path:
    """Convert labels or detections to another format, and return `output`.

    Args:
        data: A dataset, its directory or label file, or a `detections.jsonl`.
        output: A new or empty directory.
        to: "coco", "yolo", "voc" or "labelme", to write labels and copies of the images. For
            detections, "coco-results" or "aicity" (an AI City Challenge submission) writes a
            `results.json` instead.
        ids: For "coco-results", the dataset whose image ids and class ids the results use.
        rename: Class renaming rules, such as "car,van=vehicle".

    >>> barreleye.convert("annotations.xml", "converted", to="yolo")
    """
    require_choice("--to", to, (*OUTPUT_FORMATS, COCO_RESULTS, AICITY))
    matcher = ClassMatcher(rename)
    is_jsonl = not isinstance(data, Dataset) and Path(data).suffix.lower() == ".jsonl"
    detections_path = Path(str(data)) if is_jsonl else None
    if to == AICITY and (ids or not detections_path):
        raise BarreleyeError(
            f"--to {AICITY} requires a .jsonl file of detections and no --ids: "
            f"data convert detections.jsonl --to {AICITY}"
        )
    has_results_arguments = detections_path and ids and to in (COCO_RESULTS, "coco")
    if (to == COCO_RESULTS or ids) and not has_results_arguments:
        raise BarreleyeError(
            f"--to {COCO_RESULTS} and --ids require each other and a .jsonl file of detections: "
            f"data convert detections.jsonl --to {COCO_RESULTS} --ids DATA"
        )
    with (
        create_directory_atomically(Path(output)) as directory,
        TemporaryDirectory(dir=directory) as temp_directory,
    ):
        if detections_path and (ids or to == AICITY):
            if ids:
                results = _build_coco_results(detections_path, read_dataset(ids), matcher)
            else:
                results = _build_aicity_results(detections_path, matcher)
            write_json(directory / "results.json", results, indent=None)
            return Path(output)
        if detections_path:
            data = _load_pseudo_labels(detections_path, Path(temp_directory))
        dataset = resolve_dataset(data, None, rename)
        write_dataset(dataset, to, directory, "model-labelled" if detections_path else "")
    for message in list_conversion_losses(dataset, to):
        log.warning("In the %s format, %s", to, message)
    object_count = sum(len(sample.objects) for sample in dataset.samples)
    log.info("Wrote %d images with %d objects.", len(dataset), object_count)
    return Path(output)


def _build_coco_results(
    path: Path, dataset: Dataset, matcher: ClassMatcher
) -> list[dict[str, Any]]:
    image_ids, frames = [sample.id for sample in dataset.samples], read_detections(path, dataset)
    match_classes = partial(matcher.match, targets=dataset.names)
    return _serialize_results(path, image_ids, frames, match_classes, dataset.class_ids)


def _build_aicity_results(path: Path, matcher: ClassMatcher) -> list[dict[str, Any]]:
    frames: list[Objects] = []
    source_by_id: dict[int, str] = {}
    for record, objects in read_lines(path):
        source = record["source"]
        if (image_id := aicity.parse_image_id(source)) in source_by_id:
            raise BarreleyeError(
                f"{path}: {source_by_id[image_id]} and {source} have the same image id, {image_id}"
            )
        source_by_id[image_id] = source
        frames.append(Objects(objects.boxes, objects.classes, objects.names, objects.scores))
    if not frames:
        raise BarreleyeError(f"{path}: contains no frames")
    match_classes = partial(aicity.match_class_ids, matcher=matcher)
    return _serialize_results(path, list(source_by_id), frames, match_classes, aicity.CLASS_IDS)


def _collect_class_names(frames: Iterable[Objects]) -> tuple[str, ...]:
    return tuple(sorted({name for objects in frames for name in objects.names}))


def _serialize_results(
    path: Path,
    image_ids: Sequence[int | str],
    frames: Sequence[Objects],
    match_classes: Callable[[Sequence[str]], np.ndarray],
    class_ids: tuple[int | str, ...],
) -> list[dict[str, Any]]:
    """Return the detections in `frames`, which were read from `path`, as COCO results.

    `match_classes` maps class names to indices into `class_ids`, with -1 for a class to omit.
    """
    class_names, results, unmatched_labels = _collect_class_names(frames), [], []
    index_by_name = dict(zip(class_names, match_classes(class_names), strict=True))
    for image_id, objects in zip(image_ids, frames, strict=True):
        class_indices = np.array([index_by_name[name] for name in objects.names], int)
        unmatched_labels += objects[class_indices[objects.classes] < 0].labels
        objects = objects.remap_classes(list(map(str, class_ids)), class_indices)
        shapes = serialize_coco_shapes(objects, class_ids)
        for shape, score in zip(shapes, objects.scores, strict=True):
            fields = {name: value for name, value in shape.items() if value != []}
            results.append({"image_id": image_id, **fields, "score": float(score)})
    unmatched_names = format_list(sorted(set(unmatched_labels)))
    if unmatched_labels and not results:
        raise BarreleyeError(
            f"{path}: no detected class ({unmatched_names}) matches a class of the target "
            "dataset; add --rename old=new"
        )
    if unmatched_labels:
        log.warning(
            "Detections skipped because their class is not in the target dataset: %d (%s)",
            len(unmatched_labels),
            unmatched_names,
        )
    return results


def _load_pseudo_labels(path: Path, temp_directory: Path) -> Dataset:
    """Read a `detections.jsonl` as a dataset. Video frames are saved in `temp_directory`."""
    frames_by_source: dict[str, dict[int, Objects]] = defaultdict(dict)
    for record, objects in read_lines(path):
        frames_by_source[record["source"]][record.get("frame", 0)] = objects
    names = _collect_class_names(
        objects for frames in frames_by_source.values() for objects in frames.values()
    )
    samples: list[Sample] = []
    missing = []
    for source_index, (source, frames) in enumerate(frames_by_source.items()):
        # A relative source depends on the working directory of the `detect` run, which is not
        # recorded. Try the current directory, and then each ancestor of the detections file.
        candidates = (directory / source for directory in (Path(), *path.absolute().parents))
        file = next(filter(Path.is_file, candidates), None)
        if file is None:
            missing.append(source)
            continue
        if file.suffix.lower() in IMAGE_SUFFIXES:
            image_paths = {0: file}
        else:
            image_paths = save_frames(file, frames, temp_directory / str(source_index))
        missing += [f"{source}, frame {number}" for number in frames.keys() - image_paths.keys()]
        for number in sorted(frames.keys() & image_paths.keys()):
            objects, image_path = frames[number].remap_classes(names), image_paths[number]
            size = read_image_size(image_path)
            samples.append(Sample(image_path, size, objects, len(samples) + 1))
    if not samples:
        raise BarreleyeError(f"{path}: none of its source files exists ({format_list(missing, 2)})")
    if missing:
        log.warning("%s: %s: %d (%s)", path, MISSING_IMAGE, len(missing), format_list(missing, 3))
    return Dataset(path, tuple(samples), names, tuple(range(1, len(names) + 1)))
