"""Locate the files of a WoodScape download, whose layout depends on how it was extracted."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from barreleye import limits
from barreleye.datasets.image_lookup import FileTree
from barreleye.datasets.splits import SPLITS
from barreleye.errors import BarreleyeError, format_list
from barreleye.files import read_text
from barreleye.media.images import IMAGE_SUFFIXES

# Component -> (names of its directory or archive, suffixes of its files).
_COMPONENTS = {
    "images": (("rgb_images",), tuple(IMAGE_SUFFIXES)),
    "boxes": (("box_2d_annotations",), (".txt",)),
    "instances": (("instance_annotations",), (".json",)),
    "dense_polygons": (("dense_polygon_annotations", "polygon_annotations"), (".txt",)),
    "calibrations": (("calibration_data", "calibration"), (".json",)),
}
_COMPONENT_BY_NAME = {name: key for key, (names, _) in _COMPONENTS.items() for name in names}
_RELEASE_NAME = "woodscape_iccv19"  # the directory that the annotations are downloaded in
_LABEL_NAMES = {
    name for key in ("boxes", "instances", "dense_polygons") for name in _COMPONENTS[key][0]
}
# Other datasets also use `instance_annotations` and `polygon_annotations`, but not these.
_UNIQUE_NAMES = {"box_2d_annotations", "dense_polygon_annotations", _RELEASE_NAME}
# A copy in another format may lie beside the remains of a download.
_CONVERTED_NAMES = {"images", "labels", "annotations"}
_METADATA_STEM = re.compile(r".*_info|.*readme.*|train|val|test", re.IGNORECASE)
# The unlabeled test set reuses the file names of the labeled images.
_TEST_SET_DIRECTORY = re.compile(r"\(test(_set)?\)", re.IGNORECASE)


class WoodScapeFiles(NamedTuple):
    """The files of each component by sample name, such as `00000_FV`."""

    images: dict[str, Path]
    boxes: dict[str, Path]
    instances: dict[str, Path]
    dense_polygons: dict[str, Path]
    calibrations: dict[str, Path]
    archives: list[Path]  # the archives of components that have no extracted files
    list_files: dict[str, Path]  # `train.txt`, `val.txt` and `test.txt`, by split

    @property
    def label_files(self) -> dict[str, Path]:
        """The files that define the objects: the first of boxes, dense polygons and instances."""
        return self.boxes or self.dense_polygons or self.instances

    def read_split_lists(self) -> tuple[dict[str, str], list[str]]:
        """Return the split of each listed sample name, and the listed images that do not exist."""
        split_by_stem: dict[str, str] = {}
        missing_images = []
        for split, path in self.list_files.items():
            lines = read_text(path, limits.LABEL_FILE_BYTES).splitlines()
            stems = [PureWindowsPath(name).stem for line in lines if (name := line.strip(' \t"'))]
            missing = [f"{path}: {stem}" for stem in stems if stem not in self.images]
            if split == "test" and missing:
                continue  # Valeo's `test.txt` lists the unlabeled test set.
            missing_images += missing
            # An image in several lists belongs to the first, so no training image is evaluated.
            split_by_stem = dict.fromkeys(stems, split) | split_by_stem
        return split_by_stem, missing_images


def find_woodscape_files(path: Path) -> WoodScapeFiles | None:
    """Return the WoodScape files in the directory `path`, or None if it is another dataset.

    Raises `BarreleyeError` if the images or the labels are missing or not extracted.
    """
    if not path.is_dir():
        return None
    own_name, entries = _normalize_name(path.absolute()), list(_list_entries(path))
    names = set(map(_normalize_name, entries))
    if own_name in _UNIQUE_NAMES - {_RELEASE_NAME}:
        raise BarreleyeError(
            f"{path}: pass WoodScape's root directory, which contains rgb_images and {own_name}"
        )
    if not (names & _UNIQUE_NAMES or ("rgb_images" in names and names & _LABEL_NAMES)):
        return None
    if own_name == _RELEASE_NAME and "rgb_images" not in names:
        siblings = sorted(path.absolute().parent.iterdir())
        entries += [entry for entry in siblings if _normalize_name(entry) == "rgb_images"]
    entries_by_component = defaultdict(list)
    for entry in entries:
        entries_by_component[_COMPONENT_BY_NAME.get(_normalize_name(entry))].append(entry)
    files, archives = {}, {}
    for component, (_, suffixes) in _COMPONENTS.items():
        files[component], archives[component] = _index_files(
            entries_by_component[component], suffixes
        )
    if files["instances"]:  # Valeo derives the dense polygons from the instances.
        archives["dense_polygons"] = []
    list_files = {
        split: entry for split in SPLITS for entry in entries if entry.name == f"{split}.txt"
    }
    archive_paths = [archive for paths in archives.values() for archive in paths]
    result = WoodScapeFiles(**files, archives=archive_paths, list_files=list_files)
    # Without the box files, every polygon would be an object, which is a different benchmark.
    if not (result.images and result.label_files) or archives["boxes"]:
        if names & _CONVERTED_NAMES or not (archive_paths or names & _UNIQUE_NAMES):
            return None
        if not result.label_files:
            archive_paths += [
                entry
                for entry in entries
                if _normalize_name(entry) == _RELEASE_NAME and _is_archive(entry)
            ]
        if archive_paths:
            raise BarreleyeError(
                f"{path}: extract these WoodScape archives first: {format_list(archive_paths, 10)}"
            )
        missing = "labels in box_2d_annotations" if result.images else "images in rgb_images"
        raise BarreleyeError(f"{path}: has WoodScape's layout, but no {missing}")
    return result


def _is_archive(path: Path) -> bool:
    return path.suffix.lower() == ".zip"


def _normalize_name(path: Path) -> str:
    """Return the lowercase name without `.zip` and Google Drive's suffix, such as `-006`."""
    return re.sub(r"(-\d\w*)*(\.zip)?$", "", path.name.lower(), count=1)


def _list_entries(directory: Path, depth: int = 2) -> Iterator[Path]:
    """Yield the entries of `directory`, and of the release directories up to `depth` below it."""
    for entry in sorted(directory.iterdir()):
        yield entry
        if depth and _normalize_name(entry) == _RELEASE_NAME and entry.is_dir():
            yield from _list_entries(entry, depth - 1)


def _index_files(
    entries: list[Path], suffixes: tuple[str, ...]
) -> tuple[dict[str, Path], list[Path]]:
    """Return a component's files by stem, searched recursively, and its archives if it has none."""
    files: dict[str, Path] = {}
    archives = []
    for entry in entries:
        tree = FileTree(entry)
        for path in tree.files if entry.is_dir() else [entry]:
            if _TEST_SET_DIRECTORY.search("/".join(tree.get_relative_parts(path))):
                continue
            if _is_archive(path):
                archives.append(path)
            elif (
                path.suffix.lower() in suffixes
                and not _METADATA_STEM.fullmatch(path.stem)
                and files.setdefault(path.stem, path) != path
            ):
                raise BarreleyeError(
                    f"{files[path.stem]} and {path} have the same sample name; remove one of them"
                )
    return files, [] if files else archives
