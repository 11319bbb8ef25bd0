"""Write a dataset in any supported output format, with copies of its images."""

import shutil
from collections import Counter
from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import shapely

from barreleye.datasets.coco import normalize_id, write_coco
from barreleye.datasets.labelme import write_labelme
from barreleye.datasets.voc import write_voc
from barreleye.datasets.yolo import write_yolo
from barreleye.datasets.yolo_config import is_names_file, write_config
from barreleye.files import write_file
from barreleye.progress import create_progress_bar
from barreleye.structures import Dataset, Objects, Sample

# Format -> (image directory, per-image label output). The second is (directory, suffix, writer),
# or None if the format has one label file per split. "{}" is replaced by the split name.
_OUTPUT_LAYOUTS = {
    "coco": ("images/{}", None),
    "yolo": ("images/{}", ("labels/{}", ".txt", write_yolo)),
    "voc": ("JPEGImages", ("Annotations", ".xml", write_voc)),
    "labelme": ("{}", ("{}", ".json", write_labelme)),
}
OUTPUT_FORMATS = tuple(_OUTPUT_LAYOUTS)


def write_dataset(
    dataset: Dataset, output_format: str, directory: Path, description: str = ""
) -> None:
    """Write `dataset` and copies of its images into `directory`, in one of `OUTPUT_FORMATS`.

    Output paths use only each image's file name, so a path in a label file cannot escape
    `directory`. `description` is stored in the `info` of COCO files.
    """
    image_template, label_output = _OUTPUT_LAYOUTS[output_format]
    splits = list(dict.fromkeys(sample.split for sample in dataset.samples))
    copies, used_stems = [], set()
    with create_progress_bar("Writing", len(dataset)) as bar:
        for sample in dataset.samples:
            split_name = sample.split or ("other" if len(splits) > 1 else "")
            image_directory, source = directory / image_template.format(split_name), sample.path
            candidates = (source.stem if n == 1 else f"{source.stem}-{n}" for n in count(1))
            stem = next(
                candidate
                for candidate in candidates
                if (image_directory, candidate.casefold()) not in used_stems
                and not is_names_file(Path(f"{candidate}.txt"))
            )
            used_stems.add((image_directory, stem.casefold()))
            image_directory.mkdir(parents=True, exist_ok=True)
            image_path = image_directory / f"{stem}{source.suffix}"
            shutil.copyfile(source, image_path)
            copies.append(replace(sample, path=image_path))
            if label_output:
                label_template, suffix, write_labels = label_output
                label_directory = directory / label_template.format(split_name)
                write_labels(copies[-1], label_directory / f"{stem}{suffix}")
            bar.update()
    for split in splits:
        samples = [sample for sample in copies if sample.split == split]
        if output_format == "coco":
            label_path = directory / f"{split or 'labels'}.json"
            write_coco(dataset.with_samples(samples), label_path, description)
        if output_format == "voc" and split:
            stems = "".join(f"{sample.path.stem}\n" for sample in samples)
            write_file(directory / "ImageSets" / "Main" / f"{split}.txt", stems)
    if output_format == "yolo":
        named_splits = [split for split in splits if split]
        write_config(directory / "data.yaml", dataset.names, named_splits or [None])


def _count_renumbered_images(samples: tuple[Sample, ...]) -> int:
    """Return the number of samples if any image id repeats within a split, and else 0."""
    id_counts = Counter((sample.split, normalize_id(sample.id)) for sample in samples)
    return len(samples) if len(id_counts) < len(samples) else 0


def list_conversion_losses(dataset: Dataset, output_format: str) -> list[str]:
    """Return a message with a count for each kind of data that `output_format` cannot preserve.

    This includes data that is stored in an extension which other tools may ignore.
    """
    objects = Objects.concatenate([sample.objects for sample in dataset.samples])
    box_errors = np.abs(shapely.bounds(objects.outlines).reshape(-1, 4) - objects.boxes)
    changed_boxes = {
        "boxes are replaced by their polygon's bounds": (box_errors > 0.5).any(axis=1).sum()
    }
    ignore_count, polygon_count = objects.ignore.sum(), objects.has_polygon.sum()
    multipart_count = (shapely.get_num_geometries(objects.outlines) > 1).sum()
    counts = {
        "coco": {
            "images are renumbered because ids repeat": _count_renumbered_images(dataset.samples)
        },
        "yolo": {
            "ignore regions are omitted": ignore_count,
            "multipart polygons are connected by zero-width edges": multipart_count,
            **changed_boxes,
        },
        "voc": {
            "polygons use <polygon>, which LabelImg and standard VOC tools ignore": polygon_count,
            "ignore regions are marked difficult": ignore_count,
            "boxes are rounded to integer pixels": (objects.boxes % 1 != 0).any(axis=1).sum(),
        },
        "labelme": {
            "ignore regions use a flag that other tools do not read": ignore_count,
            **changed_boxes,
        },
    }[output_format]
    counts["scores are omitted"] = (objects.scores != 1).sum()
    counts["calibrations are omitted"] = sum(bool(sample.calibration) for sample in dataset.samples)
    if output_format in ("voc", "labelme"):
        unused_class_count = len(dataset.names) - len(np.unique(objects.classes))
        counts["classes without objects are omitted"] = unused_class_count
    if output_format != "coco" and dataset.format == "COCO":
        counts["image ids (and class ids) are omitted"] = len(dataset)
    return [f"{description}: {total}" for description, total in counts.items() if total]
