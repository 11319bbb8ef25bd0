"""Read WoodScape's boxes, instance polygons and dense polygons."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from barreleye import limits
from barreleye.datasets.builder import DatasetBuilder, require_class_limit
from barreleye.datasets.image_lookup import FileTree
from barreleye.datasets.labels import (
    Label,
    drop_degenerate_parts,
    make_polygon_label,
    normalize_box,
    parse_class_name,
    parse_number,
    parse_points,
)
from barreleye.datasets.woodscape_files import WoodScapeFiles
from barreleye.errors import BarreleyeError
from barreleye.files import read_json, read_text
from barreleye.geometry.boxes import compute_box_iou
from barreleye.geometry.letterbox import Size
from barreleye.media.images import require_pixel_limit

CLASS_NAMES = ("vehicles", "person", "bicycle", "traffic_light", "traffic_sign")
VALIDATION_FRACTION = 0.2

_DEFAULT_CLASS_IDS = {name: index for index, name in enumerate(CLASS_NAMES)}
# Some copies of the dataset swap the ids of lights and signs.
_DEFAULT_CLASSES = {*_DEFAULT_CLASS_IDS.items(), ("traffic_light", 4), ("traffic_sign", 3)}
_MIN_IOU = 0.5  # minimum IoU between a box and a polygon's bounding box to match them
_FIELD_SEPARATOR = re.compile("[,;\t]")
_TAGS_BY_CLASS = {
    "vehicles": "car van truck bus trailer caravan train/tram other_wheeled_transport "
    "grouped_vehicles",
    "person": "rider grouped_pedestrian_and_animals",
    "2wheeledvehicle": "bicycle motorcycle",
    "bicycle": "motorcycle",
    "traffic_light": "traffic_light_red traffic_light_green traffic_light_yellow "
    "unknown_traffic_light",
    "road": "road_surface",
    "lanemarks": "lane_marking other_ground_marking parking_line parking_marking zebra_crossing",
    "catseyebottsdots": "cats_eyes_and_botts_dots grouped_botts_dots",
    "void": "animal construction ego_vehicle fence free_space green_strip grouped_animals "
    "movable_object nature other_nosight pole sky structure trafficsign_indistingushable",
    "curb": "",
    "traffic_sign": "",
}
# Each tag's candidate classes, most specific first. The box files select among them.
_CLASSES_BY_TAG = {
    tag: (tag, *(name for name, tags in _TAGS_BY_CLASS.items() if tag in tags.split()))
    for tag in " ".join((*_TAGS_BY_CLASS, *_TAGS_BY_CLASS.values())).split()
}
# Without box files, these tags are ignore regions of the class that a detector would predict.
_IGNORED_TAGS = {
    "grouped_pedestrian_and_animals",
    "grouped_vehicles",
    "motorcycle",
    "other_wheeled_transport",
    "rider",
}


class _Polygon(NamedTuple):
    """A polygon label, and the classes of the boxes that it may be assigned to.

    `label.name` is empty if its tag maps to no class of the dataset.
    """

    label: Label
    class_names: Collection[str]


class WoodScapeReader:
    """Reads the samples of `files`. An instance is the `Reader` of a `Layout`."""

    def __init__(self, files: WoodScapeFiles) -> None:
        self._files = files

    @cached_property
    def _class_ids(self) -> dict[str, int]:
        """The classes of the box files in all splits, which Valeo's generator can be set to."""
        locations: dict[tuple[str, int], str] = {}  # the first row of each (name, id)
        for path in (self._files.boxes or self._files.dense_polygons).values():
            with suppress(BarreleyeError):  # `_read_rows` reports malformed files and rows.
                for location, fields in _split_rows(path, max_field_count=2):
                    with suppress(ValueError, IndexError):
                        locations.setdefault(_parse_class(fields), location)
            require_class_limit(len(locations), path)
        if locations.keys() <= _DEFAULT_CLASSES:
            return _DEFAULT_CLASS_IDS
        classes = sorted(locations, key=itemgetter(1))
        for first, second in pairwise(classes):
            if first[1] == second[1]:
                raise BarreleyeError(
                    f"{locations[second]}: class id {second[1]} is {second[0]!r}, "
                    f"but it is {first[0]!r} in {locations[first]}"
                )
        return dict(classes)

    def __call__(self, paths: Sequence[Path], _: FileTree, builder: DatasetBuilder) -> None:
        """Add the samples whose label files are `paths` to `builder`."""
        files = self._files
        builder.class_ids.update(self._class_ids)
        if files.archives:
            builder.problems["archives that are not extracted"] = list(map(str, files.archives))
        for path in paths:
            if (image_path := files.images.get(stem := path.stem)) is None:
                builder.record_problem("label files skipped because their image is missing", path)
                continue
            with builder.record_errors(files.instances.get(stem, path)):
                size, labels = self._read_labels(stem, builder)
                builder.add_sample(image_path, labels, size, stem, files.calibrations.get(stem))

    def _read_labels(self, stem: str, builder: DatasetBuilder) -> tuple[Size, list[Label]]:
        """Return the declared image size, or (0, 0), and the labels of the sample `stem`."""
        files = self._files
        size, polygons = (0, 0), list[_Polygon]()
        if stem in files.instances:
            size, polygons = _read_instances(files.instances[stem], self._class_ids, builder)
        elif stem in files.dense_polygons:
            labels = _read_rows(files.dense_polygons[stem], builder, read_points=True)
            if not files.boxes:
                return size, labels
            polygons = [
                _Polygon(label, [label.name])
                for label in labels
                if label.parts and label.name in self._class_ids
            ]
        if files.label_files is files.instances:
            return size, [polygon.label for polygon in polygons]
        boxes = _read_rows(files.label_files[stem], builder, read_points=False)
        return size, _match_polygons(boxes, polygons, builder)


def _split_rows(path: Path, max_field_count: int) -> Iterator[tuple[str, list[str]]]:
    """Yield the location and the first `max_field_count` fields of each non-empty line."""
    for line_number, line in enumerate(read_text(path, limits.FRAME_FILE_BYTES).splitlines(), 1):
        fields = _FIELD_SEPARATOR.split(line, maxsplit=max_field_count)[:max_field_count]
        if fields := list(filter(None, (field.strip(' "') for field in fields))):
            yield f"{path}: line {line_number}", fields


def _parse_class(fields: Sequence[str]) -> tuple[str, int]:
    return parse_class_name(fields[0]).lower(), int(parse_number(fields[1]))


def _read_rows(path: Path, builder: DatasetBuilder, read_points: bool) -> list[Label]:
    """Read a box file, or a dense polygon file, whose rows continue with `x,y` pairs."""
    labels = []
    max_field_count = 8 + 2 * limits.POLYGON_POINTS if read_points else 12
    for location, fields in _split_rows(path, max_field_count):
        with builder.record_errors(location):
            if len(fields) != 6 and (len(fields) < 12 or len(fields) % 2):
                raise ValueError(
                    "expected 6 fields (name,id,xmin,ymin,xmax,ymax) and optionally 3 or more "
                    f"x,y pairs, got {len(fields)} fields"
                )
            name, _ = _parse_class(fields)
            box = normalize_box(*map(parse_number, fields[2:6]))
            parts = _order_points(parse_points(fields[6:])) if read_points and fields[6:] else []
            labels.append(Label(location, name, box, parts))
    return labels


def _order_points(points: np.ndarray) -> list[np.ndarray]:
    """Return the polygon parts for the (K, 2) `points` of a dense polygon row.

    Valeo's generator lists the boundary pixels row by row, so their contour must be traced. Points
    in any other order are vertices.
    """
    x_steps, y_steps = np.diff(points, axis=0).T
    if not ((y_steps == 1) | ((y_steps == 0) & (x_steps > 0))).all():
        return [points]
    origin = points.min(axis=0)
    x, y = (points - origin).astype(int).T
    require_pixel_limit((int(x.max()) + 1, int(y.max()) + 1), "a dense polygon")
    mask = np.zeros((y.max() + 1, x.max() + 1), np.uint8)
    mask[y, x] = 1
    contours, _ = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    return drop_degenerate_parts([contour[:, 0] + origin for contour in contours])


def _read_instances(
    path: Path, class_names: Collection[str], builder: DatasetBuilder
) -> tuple[Size, list[_Polygon]]:
    """Return the declared image size of an instance file, and its polygons for `class_names`."""
    content = read_json(path, limits.FRAME_FILE_BYTES)
    entries = [item for item in content.values() if isinstance(item, dict) and "annotation" in item]
    if len(entries) != 1:
        raise ValueError(f"expected 1 entry with an `annotation` list, got {len(entries)}")
    [entry] = entries
    # A class that the user named in the generator's mapping can have any tag.
    custom_names = [name for name in class_names if name not in _CLASSES_BY_TAG]
    groups: dict[tuple[str, str, bool], list[np.ndarray]] = defaultdict(list)
    candidates_by_group: dict[tuple[str, str, bool], set[str]] = defaultdict(set)
    cyclists = defaultdict(list)
    for position, part in enumerate(entry["annotation"], 1):
        tag = str(part["tags"][0]).strip().lower() if part["tags"] else ""
        is_grouped = (group_id := part.get("group_id")) not in (None, "")
        location = f"{path}: group {group_id}" if is_grouped else f"{path}: polygon {position}"
        candidates = [name for name in _CLASSES_BY_TAG.get(tag, [tag]) if name in class_names]
        if candidates or custom_names:
            key = (location, candidates[0] if candidates else "", tag in _IGNORED_TAGS)
            groups[key].append(parse_points(part["segmentation"]))
            candidates_by_group[key].update(candidates, custom_names)
        elif tag not in _CLASSES_BY_TAG:
            builder.record_problem(
                "polygons skipped because their tag is unknown", f"{location} ({tag})"
            )
        if "rider" in class_names and tag in ("rider", "person", "bicycle", "motorcycle"):
            cyclists[location].append((tag, parse_points(part["segmentation"])))
    polygons = [
        _Polygon(make_polygon_label(key[0], key[1], parts, key[2]), candidates_by_group[key])
        for key, parts in groups.items()
    ]
    # The generator's `rider` box encloses both a rider and the two-wheeler of the same group.
    for location, members in cyclists.items():
        tags, parts = zip(*members, strict=True)
        if {"rider", "person"} & set(tags) and {"bicycle", "motorcycle"} & set(tags):
            polygons.append(_Polygon(make_polygon_label(location, "rider", parts), ["rider"]))
    size = int(entry.get("image_width") or 0), int(entry.get("image_height") or 0)
    return size, polygons


def _match_polygons(
    box_labels: list[Label], polygons: list[_Polygon], builder: DatasetBuilder
) -> list[Label]:
    """Attach to each box the polygon of its class that the Hungarian algorithm assigns by IoU.

    The boxes define the objects to evaluate. A polygon without a box is too small or occluded, and
    becomes an ignore region.
    """
    from scipy.optimize import linear_sum_assignment  # slow to import

    label_lists = (box_labels, [polygon.label for polygon in polygons])
    boxes = (np.reshape([label.box for label in labels], (-1, 4)) for labels in label_lists)
    iou = compute_box_iou(*boxes)
    iou[iou < _MIN_IOU] = 0
    for row, column in np.argwhere(iou).tolist():
        if box_labels[row].name not in polygons[column].class_names:
            iou[row, column] = 0
    assignments = zip(*linear_sum_assignment(iou, maximize=True), strict=True)
    polygon_by_box = {row: column for row, column in assignments if iou[row, column]}
    labels = []
    for index, label in enumerate(box_labels):
        if index in polygon_by_box:
            label = label._replace(parts=polygons[polygon_by_box[index]].label.parts)
        elif polygons:
            builder.record_problem("boxes with no matching polygon", label.location)
        labels.append(label)
    matched = set(polygon_by_box.values())
    return labels + [
        label._replace(ignore=True)
        for index, (label, _) in enumerate(polygons)
        if index not in matched and label.name
    ]
