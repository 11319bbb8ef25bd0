"""Read and write a YOLO dataset's configuration: `data.yaml`, class name files and image lists."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from barreleye import limits
from barreleye.datasets.builder import require_class_limit, require_file_limit
from barreleye.datasets.image_lookup import FileTree
from barreleye.datasets.labels import parse_class_name
from barreleye.datasets.splits import SPLITS, parse_split_name
from barreleye.errors import BarreleyeError
from barreleye.files import iter_text_lines, parse_yaml, read_text, write_file
from barreleye.media.images import IMAGE_SUFFIXES

YAML_SUFFIXES = (".yaml", ".yml")


@dataclass
class YoloConfig:
    """The classes and splits of a YOLO dataset.

    Attributes:
        root: The directory that relative paths are resolved against.
        names: Class names by index, if they are defined.
        keypoint_value_count: The number of keypoint values per label, from `kpt_shape`.
        split_by_path: The split of each listed directory or image, by absolute path.
        splits: The splits that are defined, including those with an empty image list.
        directories: The directories that contain the listed images and their labels.
        missing_paths: The listed paths that do not exist, each with the file that lists it.
    """

    root: Path
    names: dict[int, str] | None = None
    keypoint_value_count: int | None = None
    split_by_path: dict[str, str] = field(default_factory=dict)
    splits: set[str] = field(default_factory=set)
    directories: list[Path] = field(default_factory=list)
    missing_paths: list[str] = field(default_factory=list)

    def get_split(self, image_path: Path) -> str | None:
        """Return the split that lists `image_path` or its nearest listed ancestor, or None."""
        path = Path(_normalize_path(image_path))
        splits = (self.split_by_path.get(str(candidate)) for candidate in (path, *path.parents))
        return next(filter(None, splits), None)


def is_names_file(path: Path) -> bool:
    """Return whether `path` has the conventional file name of a list of class names."""
    name = path.name.lower()
    return name in ("classes.txt", "labels.txt") or name.endswith((".names", ".labels"))


def read_config(tree: FileTree) -> YoloConfig:
    """Read the configuration of the YOLO dataset in `tree`.

    The source is the YAML file that the user passed, or else the one closest to the root
    (`data.yaml` first), or else Darknet's image lists and class name file.
    """
    explicit_file = tree.explicit_file
    if explicit_file and explicit_file.suffix.lower() not in YAML_SUFFIXES:
        explicit_file = None
    files = [explicit_file] if explicit_file else tree.filter_by_suffix(*YAML_SUFFIXES)
    files.sort(key=lambda path: (path.stem != "data", len(path.parts)))
    candidates = ((file, content) for file in files if (content := _read_settings(file)))
    path, settings = next(candidates, (None, {}))
    if explicit_file and not settings:
        raise BarreleyeError(
            f"{explicit_file}: not a YOLO data.yaml: expected `names`, or `nc` and `train`"
        )
    if path is None:
        config = YoloConfig(tree.root, _find_class_names(tree))
        list_files = [file for file in tree.root.glob("*.txt") if _is_image_list(file)]
        _add_splits(config, tree.root, [(file.stem, file.name) for file in sorted(list_files)])
        return config
    split_entries = [
        (key, str(name))
        for key, value in settings.items()
        if str(key).isalpha() and parse_split_name(key) and value not in ("", "null", "~")
        for name in (value if isinstance(value, list) else [value])
    ]
    config = YoloConfig(_resolve_root(path, settings, split_entries, explicit_file is None))
    if "names" in settings:
        config.names = _parse_names(path, settings["names"])
    else:
        class_count = _compute_product(path, "nc", [settings["nc"]])
        require_class_limit(class_count, path)
        file_names = None if explicit_file else _find_class_names(tree)
        config.names = file_names or {index: str(index) for index in range(class_count)}
    if settings.get("kpt_shape"):
        config.keypoint_value_count = _compute_product(path, "kpt_shape", settings["kpt_shape"])
    _add_splits(config, path, split_entries)
    return config


def _read_settings(path: Path) -> dict[str, Any]:
    """Return the content of a YOLO `data.yaml`, or {} for any other YAML file."""
    text = read_text(path)
    settings = parse_yaml(text, path, as_text=True) if "names" in text or "nc" in text else None
    if not isinstance(settings, dict):
        return {}
    return settings if "names" in settings or {"nc", "train"} <= settings.keys() else {}


def _compute_product(path: Path, key: str, values: Iterable[Any]) -> int:
    """Return the product of the integer `values` of the setting `key` in the file at `path`."""
    product = 1
    for value in values:
        if not str(value).isdecimal():
            raise BarreleyeError(
                f"{path}: `{key}` accepts only non-negative integers, got {value!r:.40}"
            )
        product *= int(value)
    return product


def _parse_names(path: Path, names: Any) -> dict[int, str]:
    """Parse the `names` setting: a list, a mapping from index to name, or a names file's path."""
    if isinstance(names, str) and (file := _locate_path(path.parent, names)) and file.is_file():
        return _read_names_file(file)
    if isinstance(names, list):
        names = dict(enumerate(names))
    pairs = list(names.items()) if isinstance(names, dict) else []
    if not pairs or not all(str(key).isdecimal() and isinstance(name, str) for key, name in pairs):
        raise BarreleyeError(
            f"{path}: `names` must be a non-empty list of class names, "
            "or a mapping from class index to name"
        )
    require_class_limit(len(pairs), path)
    return _validate_names(path, sorted((int(key), name) for key, name in pairs))


def _validate_names(path: Path, pairs: Iterable[tuple[int, str]]) -> dict[int, str]:
    try:
        return {index: parse_class_name(name) for index, name in pairs}
    except ValueError as error:
        raise BarreleyeError(f"{path}: {error}") from None


def _read_names_file(path: Path) -> dict[int, str]:
    names = [line.strip() for line in read_text(path).rstrip().splitlines()]
    require_class_limit(len(names), path)
    if not all(names):
        raise BarreleyeError(
            f"{path}: line {names.index('') + 1} is blank, which makes the class indices ambiguous"
        )
    return _validate_names(path, enumerate(names))


def _find_class_names(tree: FileTree) -> dict[int, str] | None:
    """Return the class names from the names files in `tree`, which must all agree, or None."""
    files = sorted(filter(is_names_file, tree.files))
    file_by_names = {tuple(_read_names_file(file).values()): file for file in files}
    if len(file_by_names) > 1:
        conflicting_files = " and ".join(map(str, file_by_names.values()))
        raise BarreleyeError(f"{conflicting_files} list different class names; make them identical")
    return dict(enumerate(next(iter(file_by_names), ()))) or None


def _resolve_root(
    path: Path, settings: dict[str, Any], split_entries: list[tuple[str, str]], is_discovered: bool
) -> Path:
    """Return the `path` setting if that directory exists, and else the YAML file's directory.

    In a copied dataset, the setting may still point to the original. So if the YAML file was
    discovered in the user's directory and its first split exists next to it, an external `path`
    setting is ignored.
    """
    declared_root = _locate_path(path.parent, settings.get("path") or ".")
    if declared_root is None or not declared_root.is_dir():
        return path.parent
    is_copy = is_discovered and split_entries and (path.parent / split_entries[0][1]).exists()
    if is_copy and not declared_root.is_relative_to(path.parent):
        return path.parent
    return declared_root


def _is_image_list(path: Path) -> bool:
    if not (path.stem.isalpha() and parse_split_name(path.stem)):
        return False
    first_line = next(_iter_nonblank_lines(path), "")
    return PurePosixPath(first_line).suffix.lower() in IMAGE_SUFFIXES


def _iter_nonblank_lines(path: Path) -> Iterator[str]:
    return filter(None, map(str.strip, iter_text_lines(path, limits.SETTINGS_FILE_BYTES)))


def _add_splits(config: YoloConfig, source: Path, split_entries: list[tuple[str, str]]) -> None:
    """Resolve the (split key, path) `split_entries` from `source`, and store them in `config`."""
    directories: dict[Path, None] = {}
    # Process train last, so that a path listed under both train and val is assigned to train.
    for split in reversed(SPLITS):
        for name in (name for key, name in split_entries if parse_split_name(key) == split):
            entry_path = _locate_path(config.root, name) or _locate_path(
                source.parent, name, try_suffixes=False
            )
            # A missing test split is not reported: Roboflow lists one even if it does not exist.
            if entry_path is None and split != "test":
                config.missing_paths.append(f"{source}: {name}")
            paths = list(_expand_entry(entry_path, config)) if entry_path else []
            if entry_path and not paths:
                config.splits.add(split)
            for path in paths:
                config.split_by_path[_normalize_path(path)] = split
                is_directory = path is entry_path and path.is_dir()
                directories[path if is_directory else path.parent] = None
    config.splits |= set(config.split_by_path.values())
    config.directories = [
        path for directory in directories for path in (directory, _find_label_directory(directory))
    ]


def _expand_entry(path: Path, config: YoloConfig) -> Iterator[Path]:
    """Yield `path` if it is a directory or an image, and else the images that it lists."""
    if path.is_dir() or path.suffix.lower() in IMAGE_SUFFIXES:
        yield path
        return
    require_file_limit(sum(1 for _ in _iter_nonblank_lines(path)), path)
    for line in _iter_nonblank_lines(path):
        if image_path := _locate_path(path.parent, line) or _locate_path(config.root, line):
            yield image_path
        else:
            config.missing_paths.append(f"{path}: {line}")


def _find_label_directory(image_directory: Path) -> Path:
    """Replace the last `images` component with `labels`, following Ultralytics' convention.

    Returns `image_directory` itself if no such directory exists.
    """
    parts = image_directory.parts
    candidates = (
        Path(*parts[:index], "labels", *parts[index + 1 :])
        for index in reversed(range(len(parts)))
        if parts[index].lower() in ("images", "jpegimages")
    )
    return next(filter(Path.is_dir, candidates), image_directory)


def _locate_path(directory: Path, name: object, try_suffixes: bool = True) -> Path | None:
    """Resolve `name` against `directory`, and return None if it does not exist.

    With `try_suffixes`, the longest suffix of `name` that exists under `directory` also matches.
    This handles paths from another machine and Roboflow's incorrect leading "..".
    """
    path = PurePosixPath(str(name).strip().replace("\\", "/"))
    parts = [part for part in path.parts if part not in ("/", "..")]
    starts = range(len(parts)) if try_suffixes else ()
    suffix_paths = [directory.joinpath(*parts[start:]) for start in starts]
    candidates = [*suffix_paths[:1], Path(os.path.normpath(directory / path)), *suffix_paths[1:]]
    return next((candidate for candidate in candidates if candidate.exists()), None)


def _normalize_path(path: Path) -> str:
    return os.path.normpath(path.absolute())


def write_config(path: Path, names: Sequence[str], splits: Sequence[str | None]) -> None:
    """Write a `data.yaml` with the class `names` and an `images/<split>` entry for each split.

    A split of None is written as `train: images`. `val` defaults to the first split's directory.
    """
    directories = {split or "train": f"images/{split}" if split else "images" for split in splits}
    content = {
        "val": next(iter(directories.values())),
        **directories,
        "nc": len(names),
        "names": list(names),
    }
    write_file(path, yaml.safe_dump(content, sort_keys=False, allow_unicode=True))
