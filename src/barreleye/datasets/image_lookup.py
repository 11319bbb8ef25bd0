"""Find the image files that label files refer to."""

import os
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory, mkdtemp
from unicodedata import normalize

from barreleye import limits
from barreleye.datasets.builder import MISSING_IMAGE, DatasetBuilder, require_file_limit
from barreleye.errors import BarreleyeError
from barreleye.media.images import IMAGE_SUFFIXES, write_image
from barreleye.media.sources import list_sources
from barreleye.media.video import read_frames

LABEL_DIRECTORY_NAMES = frozenset(
    ("labels", "label", "annotations", "annotation", "ann", "xml", "xmls", "json")
)
_IMAGE_DIRECTORY_NAMES = frozenset(("images", "image", "img", "imgs", "jpegimages"))
_PARALLEL_DIRECTORY_NAMES = LABEL_DIRECTORY_NAMES | _IMAGE_DIRECTORY_NAMES
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")  # Label Studio prepends it to uploaded files.


class FileTree:
    """A cached, recursive listing of a dataset's files, with an index of its images.

    Args:
        root: The dataset's root directory.
        explicit_file: The label file or `data.yaml` that the user passed, if any.
        directories: The directories to list. Defaults to `root`.
    """

    def __init__(
        self, root: Path, explicit_file: Path | None = None, directories: Sequence[Path] = ()
    ) -> None:
        self.root, self.explicit_file = root, explicit_file
        self._directories = directories or [root]
        self._temp_directories: dict[Path, Path] = {}

    @cached_property
    def files(self) -> list[Path]:
        """All files except hidden ones, sorted within each directory."""
        listings, file_count = [], 0
        for directory, names in self._walk_directories():
            listings.append((directory, names))
            file_count += len(names)
            require_file_limit(file_count, self.root)
        return [
            directory / name
            for directory, names in listings
            for name in sorted(names)
            if not name.startswith(".")
        ]

    def _walk_directories(self) -> Iterator[tuple[Path, list[str]]]:
        visited = set()
        for top in self._directories:
            for directory_name, subdirectories, file_names in os.walk(top, followlinks=True):
                directory = Path(directory_name)
                if (real_path := directory.resolve()) in visited:  # Symlinks can form a cycle.
                    subdirectories.clear()
                    continue
                visited.add(real_path)
                if len(directory.parts) - len(top.parts) > limits.DIRECTORY_DEPTH:
                    raise BarreleyeError(
                        f"{top}: exceeds the limit of {limits.DIRECTORY_DEPTH} nested directories"
                    )
                subdirectories[:] = sorted(
                    name for name in subdirectories if not name.startswith((".", "__MACOSX"))
                )
                yield directory, file_names

    def filter_by_suffix(self, *suffixes: str) -> list[Path]:
        """Return the files whose lowercase name ends with one of `suffixes`."""
        return [path for path in self.files if path.name.lower().endswith(suffixes)]

    def get_relative_parts(self, path: Path) -> tuple[str, ...]:
        """Return the components of `path` below `root`, or its last three if it is outside."""
        depth = len(self.root.parts)
        return path.parts[depth:] if path.parts[:depth] == self.root.parts else path.parts[-3:]

    def get_temp_directory(self, source: Path) -> Path:
        """Return the directory for images extracted from `source`. It is deleted at exit."""
        if source not in self._temp_directories:
            self._temp_directories[source] = Path(mkdtemp(dir=_get_temp_root().name))
        return self._temp_directories[source]

    @cached_property
    def _image_index(self) -> dict[tuple[str, ...], list[Path]]:
        """Image paths by (*directory key, normalized stem), for each of their directory keys."""
        index = defaultdict(list)
        for path in self.files:
            if path.suffix.lower() in IMAGE_SUFFIXES:
                for key in _make_directory_keys(path):
                    index[*key, _normalize_stem(path.stem)].append(path)
        return index

    @cached_property
    def _image_directory_keys(self) -> set[tuple[str, ...]]:
        return {key[:-1] for key in self._image_index}

    def find_images_for_label(self, label_file: Path) -> list[Path]:
        """Return the closest images with the same stem as `label_file`.

        The file name stored inside a label file is not used, because it is often stale.
        """
        keys = _make_directory_keys(label_file)
        # If a parallel image directory exists, do not fall back to the whole dataset: an image
        # with the same stem in another directory belongs to another label file.
        if keys[1] in self._image_directory_keys:
            keys = keys[:2]
        index_keys = ((*key, stem) for stem in _get_stem_variants(label_file.stem) for key in keys)
        paths = next(filter(None, map(self._image_index.get, index_keys)), [])
        preferred = [path for path in paths if path.parent.name.lower() in _IMAGE_DIRECTORY_NAMES]
        return preferred or paths

    def find_images_by_name(self, name: str, label_file: Path) -> list[Path]:
        """Return the images that best match `name`, a path in `label_file` with optional extension.

        Images under the directory of `label_file` rank highest. Ties are broken by the number of
        matching parent directories, and then by the extension.
        """
        path = PurePosixPath(name.replace("\\", "/"))
        suffix = path.suffix.lower() if path.suffix.lower() in IMAGE_SUFFIXES else ""
        stems = _get_stem_variants(path.stem if suffix else path.name)
        candidates = next(filter(None, (self._image_index.get((stem,)) for stem in stems)), [])

        def rank_candidate(candidate: Path) -> tuple[bool, int, bool]:
            pairs = zip(candidate.parent.parts[::-1], path.parent.parts[::-1], strict=False)
            is_equal = [actual == expected for actual, expected in pairs]
            common_parent_count = [*is_equal, False].index(False)
            is_local = candidate.is_relative_to(label_file.parent)
            return is_local, common_parent_count, candidate.suffix.lower() == suffix

        best_rank = max(map(rank_candidate, candidates), default=None)
        return [candidate for candidate in candidates if rank_candidate(candidate) == best_rank]

    def find_unique_image(self, label_file: Path, builder: DatasetBuilder) -> Path | None:
        """Return the image of `label_file`. See `select_unique_image` for zero or many matches."""
        return select_unique_image(self.find_images_for_label(label_file), label_file, builder)


def select_unique_image(
    candidates: Sequence[Path], location: object, builder: DatasetBuilder
) -> Path | None:
    """Return the only path in `candidates`, or raise `BarreleyeError` if there are several.

    If there are none, record a missing image at `location` in `builder`, and return None.
    """
    if len(candidates) > 1:
        raise BarreleyeError(
            f"{location}: the image is ambiguous; it could be {candidates[0]} or {candidates[1]}"
        )
    if not candidates:
        builder.record_problem(MISSING_IMAGE, f"{location}: no image has a matching name")
        return None
    return candidates[0]


@cache
def _get_temp_root() -> TemporaryDirectory[str]:
    return TemporaryDirectory(prefix="barreleye-")


def _normalize_stem(stem: str) -> str:
    return normalize("NFC", stem).casefold()  # macOS stores file names in decomposed form (NFD).


def _get_stem_variants(stem: str) -> tuple[str, str]:
    """Return the normalized `stem`, with and without Label Studio's upload prefix."""
    normalized = _normalize_stem(stem)
    return normalized, _UPLOAD_PREFIX.sub("", normalized)


def _make_directory_keys(path: Path) -> tuple[tuple[str, ...], ...]:
    """Return three index keys for the directory of `path`, from most to least specific.

    They match the same directory, a parallel directory (`images/train` for `labels/train`), and
    any directory.
    """
    names = path.parts[:-1]
    common_names = (name for name in names if name.lower() not in _PARALLEL_DIRECTORY_NAMES)
    return ("same", *names), ("parallel", *common_names), ()


def save_frames(video: Path, frame_numbers: Container[int], directory: Path) -> dict[int, Path]:
    """Save the zero-based `frame_numbers` of `video` as JPEG files in `directory`.

    Returns the image paths by frame number.
    """
    [source], image_paths = list_sources(video.absolute()), {}
    for frame in read_frames(source):
        if frame.number in frame_numbers:
            image_paths[frame.number] = directory / f"{video.stem}_{frame.number:06d}.jpg"
            write_image(image_paths[frame.number], frame.image)
    return image_paths


def locate_images(label_file: Path, file_names: Sequence[str]) -> list[Path]:
    """Resolve the `file_names` listed in `label_file` against one image directory.

    The search order is the directory named like `label_file`, `images`, the directory of
    `label_file`, and the subdirectory that contains the most files. If `label_file` is in
    `annotations` or `labels`, the parent directory is searched too. A returned path may not exist.
    """
    # An existing absolute path resolves from any directory, so it must not influence the search.
    absolute_names = {
        name for name in file_names if Path(name).is_absolute() and Path(name).is_file()
    }
    if absolute_names:
        other_names = [name for name in file_names if name not in absolute_names]
        other_paths = iter(locate_images(label_file, other_names))
        return [Path(name) if name in absolute_names else next(other_paths) for name in file_names]
    name_parts = [name.replace("\\", "/").split("/") for name in file_names]
    label_directory = label_file.parent
    roots = [label_directory]
    if label_directory.absolute().name.lower() in ("annotations", "labels"):
        roots.append(label_directory.absolute().parent)
    stems = dict.fromkeys((label_file.stem, label_file.stem.rpartition("_")[2]))
    conventional_directories = [
        *(root / prefix / stem for root in roots for prefix in ("", "images") for stem in stems),
        *(root / "images" for root in roots),
        *roots,
    ]
    subdirectories = [path for root in roots for path in sorted(root.iterdir()) if path.is_dir()]
    # The paths may come from another machine, so strip leading directories until they resolve.
    max_depth = max(map(len, name_parts), default=0)
    for strip_count in range(min(limits.DIRECTORY_DEPTH, max_depth)):
        names = ["/".join(parts[min(strip_count, len(parts) - 1) :]) for parts in name_parts]
        directory = _select_directory(label_file, conventional_directories, subdirectories, names)
        if directory is not None:
            return [directory / name for name in names]
    return [label_directory / "/".join(parts) for parts in name_parts]


def _select_directory(
    label_file: Path,
    conventional_directories: Sequence[Path],
    other_directories: Sequence[Path],
    names: Sequence[str],
) -> Path | None:
    """Return the directory that the relative paths `names` refer to, or None if none has any."""

    def count_files(directory: Path) -> int:
        return sum((directory / name).is_file() for name in names) if directory.is_dir() else 0

    # Prefer a conventional directory even if some files are missing from it, because another
    # directory may contain different images with the same names.
    counts = {}
    for directory in conventional_directories:
        count = counts[directory] = count_files(directory)
        if 2 * count >= len(names) or (count and directory.name == label_file.stem):
            return directory
    counts |= {directory: count_files(directory) for directory in other_directories}
    max_count = max(counts.values())
    best = [directory for directory, count in counts.items() if count == max_count]
    if max_count and len(best) > 1:
        raise BarreleyeError(
            f"{label_file}: the image directory is ambiguous; it could be {best[0]} or {best[1]}. "
            "Name the label file after its image directory, or add the directory to each file_name"
        )
    return best[0] if max_count else None
