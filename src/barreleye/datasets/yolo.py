"""Read and write YOLO text labels: boxes, polygons and rotated boxes in normalized coordinates.

A line may have extra columns, in this order: keypoints (after a box), a score, and a track id.
In this module, a "row" is the list of numbers that follow the class index on one line.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely

from barreleye import limits
from barreleye.datasets.builder import DatasetBuilder
from barreleye.datasets.image_lookup import FileTree
from barreleye.datasets.labels import Label, make_polygon_label, parse_number, require_point_limit
from barreleye.datasets.yolo_config import YoloConfig
from barreleye.errors import BarreleyeError
from barreleye.files import read_text, write_file
from barreleye.geometry.letterbox import Size
from barreleye.geometry.polygons import get_polygon_parts
from barreleye.structures import Sample

# A label may extend past the image, but a coordinate above this is assumed to be in pixels.
_MAX_NORMALIZED_COORDINATE = 2.0
_MAX_FIELD_COUNT = 2 * limits.POLYGON_POINTS + 3
# The number of files and rows that are sampled to infer the extra columns.
_SAMPLED_FILE_COUNT, _SAMPLED_ROW_COUNT = 100, 500
_MIN_RELIABLE_ROW_COUNT = 10  # With fewer rows, keypoint detection uses a stricter test.
_KEYPOINT_MARGIN = 0.25  # how far outside its box a keypoint may be, as a fraction of the box size


class _ExtraColumns(NamedTuple):
    """The columns that follow the box or polygon in every row of a dataset."""

    keypoint_value_count: int | None
    has_track_id: bool


def read_yolo(
    paths: Sequence[Path], tree: FileTree, builder: DatasetBuilder, config: YoloConfig
) -> None:
    """Add a sample to `builder` for each label file in `paths`, with its image from `tree`.

    `config` supplies the class names and the keypoint shape.
    """
    builder.class_ids.update({name: index for index, name in (config.names or {}).items()})
    rows = list(islice(_sample_long_rows(paths), _SAMPLED_ROW_COUNT))
    columns = _infer_extra_columns(rows, config)
    builder.read_files(paths, lambda path: _read_file(path, config.names, columns, tree, builder))


def _iter_lines(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yield (line number, fields) for each line that is neither blank nor a comment."""
    for line_number, line in enumerate(read_text(path, limits.FRAME_FILE_BYTES).splitlines(), 1):
        if (fields := line.split(maxsplit=_MAX_FIELD_COUNT)) and not fields[0].startswith("#"):
            yield line_number, fields


def _parse_fields(fields: list[str]) -> list[float]:
    require_point_limit((len(fields) - 3) / 2)
    return list(map(parse_number, fields))


def _sample_long_rows(paths: Sequence[Path]) -> Iterator[list[float]]:
    """Yield the rows with more than 4 numbers from evenly spaced files in `paths`."""
    for path in paths[:: max(1, len(paths) // _SAMPLED_FILE_COUNT)]:
        with suppress(BarreleyeError, ValueError):  # `_read_file` reports these errors later.
            for _, fields in _iter_lines(path):
                if len(fields) > 5:
                    yield _parse_fields(fields)[1:]


def _infer_extra_columns(rows: list[list[float]], config: YoloConfig) -> _ExtraColumns:
    """Infer whether `rows` contain keypoints or track ids.

    Without `kpt_shape`, rows are assumed to contain keypoints if they have equal length, their
    points are inside their box, and they would be implausible as polygons.
    """
    if config.keypoint_value_count or not rows:
        return _ExtraColumns(config.keypoint_value_count, False)
    extra_count = len(rows[0]) - 4
    has_equal_lengths = len(set(map(len, rows))) == 1
    has_many_rows = len(rows) >= _MIN_RELIABLE_ROW_COUNT
    for keypoint_dims in (3, 2) if has_equal_lengths else ():
        if (value_count := extra_count - extra_count % keypoint_dims) < 4:
            continue
        keypoints = [_extract_keypoints(row, value_count, keypoint_dims) for row in rows]
        is_in_box = [points is not None for points in keypoints]
        is_implausible = [
            points is not None and _is_implausible_polygon(row, points, has_many_rows)
            for row, points in zip(rows, keypoints, strict=True)
        ]
        if np.mean(is_in_box) >= 0.9 and np.mean(is_implausible) >= 0.5:
            return _ExtraColumns(value_count, False)
    last_column = np.array([row[-1] for row in rows])
    return _ExtraColumns(None, bool((last_column % 1 == 0).all() and last_column.max() >= 2))


def _extract_keypoints(row: list[float], value_count: int, keypoint_dims: int) -> np.ndarray | None:
    """Interpret `row` as a box and keypoints, and return the (K, 2) labeled keypoints.

    Returns None if the box is outside the image or a keypoint is outside the box.
    """
    center, size = np.array(row[:2]), np.array(row[2:4])
    keypoints = np.reshape(row[4 : 4 + value_count], (-1, keypoint_dims))
    points = keypoints[keypoints.all(axis=1), :2]
    is_in_image = (size > 0).all() and (np.abs(center - 0.5) + size / 2 <= 0.52).all()
    is_in_box = (np.abs(points - center) <= size * (0.5 + _KEYPOINT_MARGIN)).all()
    return points if is_in_image and is_in_box else None


def _is_implausible_polygon(row: list[float], keypoints: np.ndarray, has_many_rows: bool) -> bool:
    """Return whether `row`, read as a polygon, self-intersects or starts inside its other vertices.

    Both are typical of a box with keypoints. With few rows either can occur by chance, so the
    second vertex, which would be the box size, must then also be outside the box.
    """
    center, size = np.array(row[:2]), np.array(row[2:4])
    self_intersects = not shapely.Polygon([center, size, *keypoints, center, center]).is_valid
    starts_inside = shapely.multipoints(keypoints).convex_hull.contains(shapely.Point(center))
    is_reliable = has_many_rows or any(abs(size - center) > size / 2)
    return (self_intersects or starts_inside) and is_reliable


def _has_visibility_flags(row: list[float]) -> bool:
    """Return whether `row` has keypoints as (x, y, visibility), with visibility 0, 1 or 2.

    A value of 2 is conclusive, because it does not occur as a normalized polygon coordinate.
    """
    flags = row[6::3]
    if len(row) < 7 or len(row) % 3 == 0 or not set(flags) <= {0, 1, 2}:
        return False
    if 2 in flags:
        return True
    return len(flags) >= 3 and _extract_keypoints(row, 3 * len(flags), 3) is not None


def _count_shape_values(row: list[float], columns: _ExtraColumns) -> int:
    """Return how many leading numbers of `row` belong to its box or polygon."""
    if len(row) < 4:
        raise ValueError(f"expected at least 4 numbers after the class index, got {len(row)}")
    if columns.keypoint_value_count and len(row) > 5:
        expected_count = 4 + columns.keypoint_value_count
        if not 0 <= len(row) - expected_count <= 2:
            raise ValueError(
                f"expected {expected_count} numbers for a box with keypoints, got {len(row)}"
            )
        return 4
    if len(row) == 4 or _has_visibility_flags(row):
        return 4
    has_track_id = row[-1] % 1 == 0 and (columns.has_track_id or row[-1] >= 2)
    length = len(row) - has_track_id
    is_normalized = max(row[:4]) <= _MAX_NORMALIZED_COORDINATE
    if length % 2 and not 0 <= row[length - 1] <= 1 and is_normalized:
        raise ValueError(
            f"the extra column must be a score between 0 and 1, got {row[length - 1]:g}; "
            "write a rotated box as four corners"
        )
    return length - length % 2


def _read_file(
    path: Path,
    names: dict[int, str] | None,
    columns: _ExtraColumns,
    tree: FileTree,
    builder: DatasetBuilder,
) -> None:
    labels = []
    image_path = tree.find_unique_image(path, builder)
    if image_path is None or (size := builder.try_read_size(image_path)) is None:
        return
    for line_number, fields in _iter_lines(path):
        with builder.record_errors(location := f"{path}: line {line_number}"):
            index, *row = _parse_fields(fields)
            if index % 1 or not 0 <= index < limits.CLASSES or (names and index not in names):
                if names:
                    raise ValueError(f"class {fields[0]} is not among the {len(names)} names")
                raise ValueError(
                    f"the class index must be an integer from 0 to {limits.CLASSES - 1} "
                    f"(the limit is {limits.CLASSES:,} classes), got {fields[0]}"
                )
            length = _count_shape_values(row, columns)
            name = names[int(index)] if names else str(int(index))
            labels.append(_parse_shape(location, name, row[:length], size))
            if length < len(row):
                builder.record_problem(
                    "labels whose keypoints, score or track id are discarded", location
                )
            if not names and index >= len(builder.class_ids):
                class_ids = range(int(index) + 1)
                builder.class_ids.update({str(class_id): class_id for class_id in class_ids})
    builder.add_sample(image_path, labels, image_size=size)


def _parse_shape(location: str, name: str, values: list[float], size: Size) -> Label:
    """Convert a normalized box (cx, cy, w, h) or polygon to pixels of an image of `size`."""
    if (max_value := max(map(abs, values))) > _MAX_NORMALIZED_COORDINATE:
        raise ValueError(
            f"YOLO coordinates must be fractions of the image size, not pixels, got {max_value:g}"
        )
    if len(values) > 4:
        return make_polygon_label(location, name, [np.reshape(values, (-1, 2)) * size])
    x, y, width, height = (value * scale for value, scale in zip(values, size * 2, strict=True))
    return Label(location, name, (x - width / 2, y - height / 2, x + width / 2, y + height / 2))


def write_yolo(sample: Sample, path: Path) -> None:
    """Write the labels of `sample` to `path` in normalized coordinates, without ignore regions."""
    lines, objects = [], sample.objects[~sample.objects.ignore]
    polygons = shapely.orient_polygons(objects.outlines)
    for index, box, polygon in zip(objects.classes, objects.boxes, polygons, strict=True):
        if polygon:
            # YOLO has one ring per object, so connect each other part by a zero-width bridge.
            first_part, *other_parts = get_polygon_parts(polygon)
            bridged_parts = [np.vstack([first_part[:1], part, part[:1]]) for part in other_parts]
            points = np.concatenate([first_part, *bridged_parts])
        else:
            points = np.array([(box[:2] + box[2:]) / 2, box[2:] - box[:2]])
        values = (" %.6f" * points.size) % tuple((points / sample.size).ravel().tolist())
        lines.append(f"{index}{values}\n")
    write_file(path, "".join(lines))
