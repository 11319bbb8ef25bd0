"""Discover a dataset's label files, detect their format, and assign each file to a split."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from barreleye import limits
from barreleye.datasets.builder import DatasetBuilder
from barreleye.datasets.coco import read_coco
from barreleye.datasets.cvat import read_cvat
from barreleye.datasets.image_lookup import LABEL_DIRECTORY_NAMES, FileTree
from barreleye.datasets.label_studio import read_label_studio
from barreleye.datasets.labelme import read_labelme
from barreleye.datasets.splits import infer_split, parse_split_name
from barreleye.datasets.voc import read_voc
from barreleye.datasets.woodscape import WoodScapeReader
from barreleye.datasets.woodscape_files import WoodScapeFiles, find_woodscape_files
from barreleye.datasets.yolo import read_yolo
from barreleye.datasets.yolo_config import YAML_SUFFIXES, YoloConfig, is_names_file, read_config
from barreleye.errors import BarreleyeError
from barreleye.files import read_text

Reader = Callable[[Sequence[Path], FileTree, DatasetBuilder], None]


class NoLabelsError(BarreleyeError):
    """A path contains no label files. Malformed labels raise a plain `BarreleyeError`."""


class Format(NamedTuple):
    """An annotation format."""

    name: str
    suffix: str
    signature: bytes = b""  # a regular expression that matches near the start of a label file
    per_image: bool = True  # whether each image has a separate label file


# Label Studio tasks also have an "annotations" list, but its entries have a "result".
_NOT_LABEL_STUDIO = rb'(?!\s*\{[^\[]*"result")'
_COCO_SIGNATURE = rb'(?s)\A[^\[{]*\{.*?"(annotations|images)"\s*:\s*\[' + _NOT_LABEL_STUDIO
COCO = Format("COCO", ".json", _COCO_SIGNATURE, False)
CVAT = Format("CVAT", ".xml", rb"<annotations[\s>]", False)
LABEL_STUDIO = Format("Label Studio", ".json", rb'"(original_width|was_cancelled)"\s*:', False)
LABELME = Format("LabelMe", ".json", rb'"(shapes|imagePath|imageData)"\s*:')
VOC = Format("VOC", ".xml", rb"<annotation[\s>/]")
YOLO = Format("YOLO", ".txt")
WOODSCAPE = Format("WoodScape", ".txt")  # detected by its directory names
_FILE_READERS = {
    COCO: read_coco,
    CVAT: read_cvat,
    LABEL_STUDIO: read_label_studio,
    LABELME: read_labelme,
    VOC: read_voc,
}
FORMATS = (*_FILE_READERS, YOLO)  # in order of precedence, for a directory with several formats
# Bytes to search for a signature. The second size covers long leading license or category lists.
_PROBE_SIZES = (2**12, 2**22)


class Layout(NamedTuple):
    """The label files of a dataset, and the function that reads them."""

    tree: FileTree
    format: Format
    reader: Reader
    files_by_split: dict[str | None, list[Path]]
    has_mixed_splits: bool  # whether one directory may contain images of several splits
    skipped_format: str | None = None  # the name of a second format that is present but not read
    unlisted_files: Sequence[Path] = ()  # label files that no split definition includes
    missing_paths: Sequence[str] = ()  # paths in a split definition that do not exist


def find_layout(path: Path) -> Layout:
    """Return the layout of `path`, which is a directory, a label file or a YOLO `data.yaml`."""
    if not path.exists():
        raise NoLabelsError(f"{path}: no such file or directory")
    if path.is_file() and path.suffix.lower() in YAML_SUFFIXES:
        config = read_config(FileTree(path.parent, path))
        tree = FileTree(config.root, path, config.directories)
        if config.missing_paths or not tree.filter_by_suffix(".txt"):
            tree = FileTree(config.root, path, [config.root, *config.directories])
        return _find_yolo_layout(path, tree, config)
    if path.is_file():
        return _find_single_file_layout(path)
    if woodscape_files := find_woodscape_files(path):
        return _find_woodscape_layout(path, woodscape_files)
    tree, files_by_format = FileTree(path), defaultdict(list)
    for file in tree.files:
        files_by_format[_detect_format(file, tree)].append(file)
    format, *other_formats = [format for format in FORMATS if format in files_by_format] or [YOLO]
    if format is YOLO:
        config = read_config(tree)
        external_directories = [
            directory
            for directory in config.directories
            if not directory.resolve().is_relative_to(path.resolve())
        ]
        if external_directories:
            tree = FileTree(path, None, [path, *external_directories])
        return _find_yolo_layout(path, tree, config)
    paths = files_by_format[format]
    # Include label files that are too corrupt to match the signature, so the reader reports them.
    unrecognized = [file for file in files_by_format[None] if file.suffix.lower() == format.suffix]
    if format.per_image:
        label_directories = {file.parent for file in paths}
        paths += [
            file
            for file in unrecognized
            if file.parent in label_directories and tree.find_images_for_label(file)
        ]
    else:
        paths += [file for file in unrecognized if not file.stat().st_size]
    if format is COCO and any(file.name.startswith("instances_") for file in paths):
        other_tasks = ("captions_", "person_keypoints_")
        paths = [file for file in paths if not file.name.startswith(other_tasks)]
    split_by_stem, files_by_split = _read_image_sets(tree), defaultdict(list)
    for file in sorted(paths):
        parts = tree.get_relative_parts(file.parent if format.per_image else file)
        files_by_split[split_by_stem.get(file.stem) or infer_split(parts)].append(file)
    has_mixed_splits = len({file.parent for file in paths}) < len(files_by_split)
    skipped_format = other_formats[0].name if other_formats else None
    reader = _make_reader(format, tree)
    return Layout(tree, format, reader, dict(files_by_split), has_mixed_splits, skipped_format)


def _find_yolo_layout(path: Path, tree: FileTree, config: YoloConfig) -> Layout:
    """Return the layout of a YOLO dataset.

    A split that `config` defines contains only the images that it lists. Any other split is
    inferred from directory names.
    """
    paths = [file for file in tree.filter_by_suffix(".txt") if _detect_format(file, tree)]
    if not paths and path.absolute().name.lower() in LABEL_DIRECTORY_NAMES | {"images"}:
        raise NoLabelsError(
            f"{path}: pass the parent directory, which contains both the images and the labels"
        )
    if not paths and config.missing_paths:
        raise BarreleyeError(f"{config.missing_paths[0]}: no such file or directory")
    if not paths:
        names = ", ".join(format.name for format in (*FORMATS, WOODSCAPE))
        raise NoLabelsError(f"{path}: found no labels in a supported format ({names})")
    files_by_split, unlisted_files = defaultdict(list), []
    requires_listing = path.is_file() and not config.missing_paths
    for file in sorted(paths):
        image_paths = tree.find_images_for_label(file) if config.splits else []
        listed_split = config.get_split(image_paths[0]) if image_paths else None
        inferred_split = infer_split(tree.get_relative_parts(file.parent))
        needs_listing = (
            requires_listing or inferred_split is None or inferred_split in config.splits
        )
        if image_paths and listed_split is None and needs_listing:
            unlisted_files.append(file)
        else:
            files_by_split[listed_split or inferred_split].append(file)
    directory_count = len({file.parent for file in paths})
    return Layout(
        tree,
        YOLO,
        partial(read_yolo, config=config),
        dict(files_by_split),
        has_mixed_splits=bool(unlisted_files) or directory_count < len(files_by_split),
        unlisted_files=unlisted_files,
        missing_paths=config.missing_paths,
    )


def _find_woodscape_layout(path: Path, files: WoodScapeFiles) -> Layout:
    split_by_stem, missing_images = files.read_split_lists()
    files_by_split = defaultdict(list)
    for stem, file in sorted(files.label_files.items()):
        files_by_split[split_by_stem.get(stem)].append(file)
    return Layout(
        FileTree(path),
        WOODSCAPE,
        WoodScapeReader(files),
        dict(files_by_split),
        has_mixed_splits=True,
        missing_paths=missing_images,
    )


def _find_single_file_layout(path: Path) -> Layout:
    # For labels/a.txt or labels/train/a.txt, search for images from the parent of `labels`.
    root_depths = (
        depth
        for depth, parent in enumerate(path.absolute().parents[:2], 1)
        if parent.name.lower() in LABEL_DIRECTORY_NAMES
    )
    depth = next(root_depths, 0)
    path = path if depth < len(path.parents) else path.absolute()
    tree = FileTree(path.parents[depth], path)
    # Pass an unrecognized file to its suffix's most common reader, which gives a specific error.
    default_format = {".xml": VOC, ".json": COCO}.get(path.suffix.lower())
    if (format := _detect_format(path, tree) or default_format) is None:
        raise NoLabelsError(
            f"{path}: not a label file: expected the suffix .json, .xml, .txt or .yaml"
        )
    return Layout(tree, format, _make_reader(format, tree), {None: [path]}, has_mixed_splits=True)


def _make_reader(format: Format, tree: FileTree) -> Reader:
    if format is YOLO:
        return partial(read_yolo, config=read_config(tree))
    read_file = _FILE_READERS[format]

    def read_files(paths: Sequence[Path], tree: FileTree, builder: DatasetBuilder) -> None:
        builder.read_files(paths, lambda path: read_file(path, tree, builder))

    return read_files


def _detect_format(path: Path, tree: FileTree) -> Format | None:
    """Return the format of a label file, or None. The signature that matches earliest decides."""
    suffix = path.suffix.lower()
    if suffix == ".txt":
        directory_names = tree.get_relative_parts(path)[:-1]
        in_label_directory = any(name.lower() in LABEL_DIRECTORY_NAMES for name in directory_names)
        is_label_file = not is_names_file(path) and (
            in_label_directory or tree.find_images_for_label(path)
        )
        return YOLO if is_label_file or path == tree.explicit_file else None
    formats = [format for format in FORMATS if format.suffix == suffix]
    if not formats:
        return None
    for probe_size in _PROBE_SIZES:
        with path.open("rb") as file:
            header = file.read(probe_size).replace(b"\0", b"")  # UTF-16 pads ASCII with NULs.
        matches = ((re.search(format.signature, header), format) for format in formats)
        if formats_by_offset := {match.end(): format for match, format in matches if match}:
            return formats_by_offset[min(formats_by_offset)]
    return None


def _read_image_sets(tree: FileTree) -> dict[str, str]:
    """Return the split of each image stem that VOC's `ImageSets/Main` lists."""
    list_files = [
        file
        for file in tree.files
        if file.parent.name == "Main" and file.stem.isalpha() and parse_split_name(file.stem)
    ]
    return {
        Path(line.strip()).name: parse_split_name(path.stem) or ""
        for path in sorted(list_files, key=lambda path: parse_split_name(path.stem) == "train")
        for line in read_text(path, limits.LABEL_FILE_BYTES).splitlines()
    }
