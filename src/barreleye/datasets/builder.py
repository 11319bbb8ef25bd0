"""Assemble a `Dataset` from parsed labels, and record every label that is modified or skipped."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely

from barreleye import limits
from barreleye.datasets.labels import Label
from barreleye.errors import BarreleyeError, summarize_error
from barreleye.geometry.boxes import compute_box_sizes
from barreleye.geometry.letterbox import Size
from barreleye.geometry.polygon_batch_ops import build_polygons
from barreleye.geometry.polygons import clip_polygons, make_valid_polygons
from barreleye.media.images import IMAGE_SUFFIXES, read_image_size
from barreleye.structures import ClassMatcher, Dataset, Objects, Sample

# The exceptions that parsing a malformed annotation can raise.
PARSE_ERRORS = (KeyError, IndexError, TypeError, ValueError, AttributeError, OverflowError)

# Keys of `Dataset.problems`. An entry under ERRORS fails every command except `data check`.
ERRORS = "errors"
MISSING_IMAGE = "samples skipped because their image is missing or unreadable"
MISSING_LABELS = "images skipped because they have no labels"
UNSUPPORTED_SHAPE = "labels skipped because they are neither a box nor a polygon"

# In pixels. Coordinates rounded to two decimals can exceed the image bounds by this much.
_ROUNDING_TOLERANCE = 0.011


def describe_parse_error(error: Exception) -> str:
    """Return a one-line message for an exception raised while parsing an annotation."""
    return f"missing field {error}" if isinstance(error, KeyError) else summarize_error(error)


def require_class_limit(class_count: int, location: object) -> None:
    """Raise a `BarreleyeError` that names `location` if `class_count` exceeds the limit."""
    if class_count > limits.CLASSES:
        raise BarreleyeError(
            f"{location}: the class count exceeds the limit of {limits.CLASSES:,} classes, "
            f"got {class_count:,}"
        )


def require_file_limit(file_count: int, location: object) -> None:
    """Raise a `BarreleyeError` that names `location` if `file_count` exceeds the limit."""
    if file_count > limits.DATA_FILES:
        raise BarreleyeError(
            f"{location}: the file count exceeds the limit of {limits.DATA_FILES:,} files, "
            f"got at least {file_count:,}"
        )


class _PendingSample(NamedTuple):
    image_path: Path
    size: Size
    id: int | str
    calibration: Path | None
    split: str | None
    label_count: int


class DatasetBuilder:
    """Collect samples one at a time, and build a `Dataset` from them.

    Every label that is skipped or modified is recorded in `problems`, which maps a problem
    description to the locations that have it.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.class_ids: dict[str, int | str | None] = {}  # class name -> id in the label files
        self.problems: dict[str, list[str]] = defaultdict(list)
        self.split: str | None = None  # the split that `add_sample` assigns
        self._pending_samples: list[_PendingSample] = []
        self._labels: list[Label] = []
        self._visited_images: set[Path] = set()

    def record_problem(self, description: str, location: object) -> None:
        """Append `location` to the list of problems under `description`."""
        self.problems[description].append(str(location))

    def skip_image(self, description: str, image_path: Path, location: object = None) -> None:
        """Record a problem for `image_path`, and exclude it from the check for unlabeled images."""
        self._visited_images.add(image_path)
        self.record_problem(description, location or image_path)

    @contextmanager
    def record_errors(self, location: object) -> Iterator[None]:
        """Suppress an input error in the `with` block, and record it with `location`."""
        try:
            yield
        except BarreleyeError as error:
            self.record_problem(ERRORS, error)
        except PARSE_ERRORS as error:
            self.record_problem(ERRORS, f"{location}: {describe_parse_error(error)}")

    def read_files(self, paths: Iterable[Path], read_file: Callable[[Path], None]) -> None:
        """Call `read_file` on each path and record its errors. `split` is reset for each file."""
        split = self.split
        for path in paths:
            with self.record_errors(path):
                self.split = split
                read_file(path)

    def add_sample(
        self,
        image_path: Path,
        labels: Sequence[Label],
        declared_size: Size = (0, 0),
        sample_id: int | str | None = None,
        calibration: Path | None = None,
        image_size: Size | None = None,
    ) -> None:
        """Add one image with its labels.

        Args:
            image_path: The image file. If it is unreadable, the sample is skipped and recorded.
            labels: Its labels, in image pixels.
            declared_size: The (width, height) that the label file declares; (0, 0) if unknown.
            sample_id: The id in the label file. Defaults to a counter that starts at 1.
            calibration: The image's calibration file, if it has one.
            image_size: The actual (width, height), if the caller has already read it.
        """
        if image_path in self._visited_images:
            raise BarreleyeError(
                f"{self.path}: {image_path} is labeled twice; pass a single label file"
            )
        self._visited_images.add(image_path)
        if (size := image_size or self.try_read_size(image_path)) is None:
            return
        if all(declared_size) and declared_size != size:
            message = (
                f"{self.path}: the labels of {image_path} are for "
                f"{declared_size[0]}x{declared_size[1]}, but the image is {size[0]}x{size[1]}"
            )
            if declared_size == size[::-1]:
                message += " after EXIF rotation; check whether the labeling tool applied it"
            raise BarreleyeError(message)
        if sample_id is None:
            sample_id = len(self._pending_samples) + 1
        self._pending_samples.append(
            _PendingSample(image_path, size, sample_id, calibration, self.split, len(labels))
        )
        self._labels += labels

    def try_read_size(self, image_path: Path) -> Size | None:
        """Return an image's (width, height). If it is unreadable, record that and return None."""
        try:
            return read_image_size(image_path)
        except BarreleyeError as error:
            self.skip_image(MISSING_IMAGE, image_path, error)
            return None

    def build_dataset(self, report_unlabeled: bool = True) -> Dataset:
        """Return the dataset, with its labels clipped to their images.

        If `report_unlabeled` is true, images without labels in the samples' directories are
        recorded as problems.
        """
        for name in sorted({label.name for label in self._labels} - self.class_ids.keys()):
            self.class_ids[name] = None
        require_class_limit(len(self.class_ids), self.path)
        names = tuple(self.class_ids)
        class_ids = tuple(value for value in self.class_ids.values() if value is not None)
        if len(set(class_ids)) < len(names):
            class_ids = tuple(range(1, len(names) + 1))
        samples = tuple(self._build_samples(names))
        if report_unlabeled:
            self._record_unlabeled_images({sample.path.parent for sample in samples})
        dataset = Dataset(self.path, samples, names, class_ids, dict(self.problems))
        dataset = dataset.rename_classes(ClassMatcher())
        if merged_names := sorted(set(names) - set(dataset.names)):
            dataset.problems["class names merged because they differ only in case"] = merged_names
        return dataset

    def _build_samples(self, names: tuple[str, ...]) -> Iterator[Sample]:
        labels, pending_samples = self._labels, self._pending_samples
        label_counts = [pending.label_count for pending in pending_samples]
        sample_indices = np.repeat(np.arange(len(label_counts)), label_counts)
        image_sizes = np.reshape([pending.size for pending in pending_samples], (-1, 2))
        boxes, polygons, keep_mask = self._clip_labels(image_sizes[sample_indices])
        class_indices = {name: index for index, name in enumerate(names)}
        classes = [class_indices[label.name] for label in labels]
        ignore = [label.ignore for label in labels]
        objects = Objects(boxes, classes, names, outlines=polygons, ignore=ignore)[keep_mask]
        label_indices = np.flatnonzero(keep_mask)
        for row, first_row in _find_duplicates(objects, sample_indices[keep_mask]):
            duplicate, original = labels[label_indices[row]], labels[label_indices[first_row]]
            self.record_problem(
                "duplicate labels", f"{duplicate.location} duplicates {original.location}"
            )
        row_offsets = np.r_[0, np.cumsum(keep_mask)].tolist()
        self._labels = labels = []  # Free the labels before allocating the samples.
        for pending, end in zip(pending_samples, accumulate(label_counts), strict=True):
            rows = slice(row_offsets[end - pending.label_count], row_offsets[end])
            yield Sample(
                pending.image_path,
                pending.size,
                objects[rows],
                pending.id,
                pending.calibration,
                pending.split,
            )

    def _clip_labels(self, image_sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Clip the N labels to `image_sizes`, the (N, 2) width and height of each one's image.

        Returns (N, 4) boxes, (N,) polygons and an (N,) bool mask of the labels with nonzero area.
        """
        labels = self._labels
        raw_boxes = np.array([label.box for label in labels], dtype=float).reshape(-1, 4)
        polygons = build_polygons([label.parts for label in labels])
        extents = np.hstack([raw_boxes, shapely.bounds(polygons).reshape(-1, 4)])
        max_extents = np.tile(image_sizes, 4) + _ROUNDING_TOLERANCE
        is_outside = ((extents < -_ROUNDING_TOLERANCE) | (extents > max_extents)).any(axis=1)
        boxes = np.clip(raw_boxes, 0, np.tile(image_sizes, 2))
        polygons = clip_polygons(polygons, image_sizes)
        # The signed areas of a self-intersecting polygon can cancel, so recheck after repair.
        is_degenerate = shapely.area(polygons) < 1e-9
        is_degenerate[is_degenerate] = (
            shapely.area(make_valid_polygons(polygons[is_degenerate])) < 1e-9
        )
        polygons[is_degenerate] = None
        box_is_polygon_bounds = (extents[:, :4] == extents[:, 4:]).all(axis=1)
        needs_new_bounds = box_is_polygon_bounds & is_outside & ~is_degenerate
        boxes[needs_new_bounds] = shapely.bounds(polygons[needs_new_bounds])
        keep_mask = (compute_box_sizes(boxes) > 0).all(axis=1) & ~(
            is_degenerate & box_is_polygon_bounds
        )
        is_degenerate |= np.array([label.has_degenerate_polygon for label in labels], dtype=bool)
        for description, mask in (
            ("labels skipped because they have no area in the image", ~keep_mask),
            ("labels reduced to a box because the polygon has no area", keep_mask & is_degenerate),
            ("labels clipped to the image", keep_mask & is_outside),
        ):
            for index in np.flatnonzero(mask).tolist():
                self.record_problem(description, labels[index].location)
        return boxes, polygons, keep_mask

    def _record_unlabeled_images(self, directories: set[Path]) -> None:
        for directory in sorted(directories):
            for path in sorted(set(directory.iterdir()) - self._visited_images):
                if path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith("."):
                    self.record_problem(MISSING_LABELS, path)


def _find_duplicates(objects: Objects, sample_indices: np.ndarray) -> Iterator[tuple[int, int]]:
    """Yield (row, earlier row) for each object with an earlier one's sample, class and shape."""
    keys = np.c_[sample_indices, objects.classes, objects.boxes.round(2)]
    # Hash the keys, so that only rows with equal hashes need the slow geometry comparison.
    hashes = (keys * np.sqrt([2, 3, 5, 7, 11, 13])).sum(axis=1)
    _, group_indices, group_sizes = np.unique(hashes, return_inverse=True, return_counts=True)
    rows = np.flatnonzero(group_sizes[group_indices] > 1)
    rounded_shapes = shapely.transform(objects[rows].get_shapes(), lambda points: points.round(2))
    encoded_shapes = shapely.to_wkb(shapely.normalize(rounded_shapes))
    first_rows: dict[tuple[bytes, bytes], int] = {}
    for row, encoded_shape in zip(rows.tolist(), encoded_shapes, strict=True):
        first_row = first_rows.setdefault((keys[row].tobytes(), encoded_shape), row)
        if first_row != row:
            yield row, first_row
