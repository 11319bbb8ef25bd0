"""Read Label Studio's JSON and JSON-MIN exports: rectangles, polygons, ellipses and brush masks."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

import numpy as np

from barreleye import limits
from barreleye.datasets.builder import MISSING_LABELS, UNSUPPORTED_SHAPE, DatasetBuilder
from barreleye.datasets.image_lookup import FileTree, select_unique_image
from barreleye.datasets.labels import (
    Label,
    make_polygon_label,
    normalize_box,
    parse_class_name,
    parse_number,
    parse_points,
    rotate_points,
    sample_ellipse,
    trace_mask,
)
from barreleye.files import read_json
from barreleye.geometry.letterbox import Size
from barreleye.media.images import IMAGE_SUFFIXES, require_pixel_limit

_GEOMETRY_KEYS = ("x", "y", "width", "height", "radiusX", "radiusY", "rotation", "points", "rle")
_ASPECT_RATIO_TOLERANCE = 0.02

Json = dict[str, Any]


def read_label_studio(path: Path, tree: FileTree, builder: DatasetBuilder) -> None:
    """Add the samples of the export at `path` to `builder`, with images from `tree`."""
    content = read_json(path, limits.LABEL_FILE_BYTES)
    annotations_by_image: dict[str, list[Json]] = defaultdict(list)
    for position, task in enumerate(content if isinstance(content, list) else [content], 1):
        with builder.record_errors(f"{path}: task {position}"):
            annotations_by_image[_get_image_name(task)] += _get_submitted_annotations(task)
    for name, annotations in annotations_by_image.items():
        with builder.record_errors(location := f"{path}: {PurePosixPath(name).name}"):
            candidates = tree.find_images_by_name(name, path)
            image_path = select_unique_image(candidates, location, builder)
            if image_path and not annotations:
                builder.skip_image(MISSING_LABELS, image_path)
            elif image_path and (size := builder.try_read_size(image_path)):
                if len(annotations) > 1:
                    builder.record_problem(
                        "images with several annotations, of which only one is read", location
                    )
                regions = list(_iter_regions(max(reversed(annotations), key=_get_priority)))
                declared_size = _get_declared_size(regions, size)
                labels = _parse_regions(regions, size, location, builder)
                builder.add_sample(image_path, labels, declared_size, image_size=size)


def _get_image_name(task: Json) -> str:
    """Return the path in the task's image URL. The rest is discarded: it may hold credentials."""
    paths = {}
    for key, value in task.get("data", task).items():
        if isinstance(value, str):
            url = urlsplit(value.replace("\\", "/"))
            paths[key] = parse_qs(url.query).get("d", [unquote(url.path)])[0]
    if "image" in paths:
        return paths["image"]
    image_paths = [
        path for path in paths.values() if PurePosixPath(path).suffix.lower() in IMAGE_SUFFIXES
    ]
    if len(image_paths) != 1:
        raise ValueError(
            f"a task must have exactly one image, got {len(image_paths)}; "
            "video and multi-image tasks are not supported"
        )
    return image_paths[0]


def _get_submitted_annotations(task: Json) -> list[Json]:
    """Return the annotations of `task`, excluding skipped ones, drafts and model predictions."""
    if "data" in task:
        return [
            annotation
            for annotation in task.get("annotations") or task.get("completions") or []
            if not (annotation.get("was_cancelled") or annotation.get("skipped"))
        ]
    # JSON-MIN has one record per annotation, with a list of regions under each tool's name.
    result = [
        {"from_name": tool_name, "value": region}
        for tool_name, regions in task.items()
        for region in (regions if isinstance(regions, list) else ())
        if isinstance(region, dict)
    ]
    return [task | {"result": result}] if result or task.get("annotation_id") else []


def _get_priority(annotation: Json) -> tuple[bool, str]:
    """Return a sort key that ranks ground truth highest, and then the latest annotation."""
    timestamp = annotation.get("updated_at") or annotation.get("created_at") or ""
    return bool(annotation.get("ground_truth")), str(timestamp)


def _iter_regions(annotation: Json) -> Iterator[Json]:
    """Yield each region once, although its shape, class and choices can be separate results."""
    regions = [result | result["value"] for result in annotation["result"] if "value" in result]
    regions = [
        region for region in regions if region.keys() & _GEOMETRY_KEYS or _get_class_names(region)
    ]
    visited_geometries = set()
    for region in sorted(regions, key=lambda region: not _get_class_names(region)):
        geometry = repr([region.get(key) for key in _GEOMETRY_KEYS])
        if _get_class_names(region) or geometry not in visited_geometries:
            visited_geometries.add(geometry)
            yield region


def _get_class_names(region: Json) -> list[str]:
    return [name for key, names in region.items() if key.endswith("labels") for name in names]


def _get_declared_size(regions: list[Json], image_size: Size) -> Size:
    """Return the regions' original size if its aspect ratio differs, and else `image_size`.

    Coordinates are percentages, so they remain valid for a resized image of the same aspect ratio.
    """
    for region in regions:
        width = int(parse_number(region.get("original_width") or 1))
        height = int(parse_number(region.get("original_height") or 1))
        if min(width, height) > 1:
            relative_aspect_ratio = width * image_size[1] / (height * image_size[0])
            if abs(relative_aspect_ratio - 1) > _ASPECT_RATIO_TOLERANCE:
                return width, height
    return image_size


def _parse_regions(
    regions: list[Json], size: Size, image_location: str, builder: DatasetBuilder
) -> list[Label]:
    labels = []
    for position, region in enumerate(regions, 1):
        with builder.record_errors(location := f"{image_location}: region {position}"):
            # If the tool has no list of labels, its name is the class name.
            has_label_list = any(key.endswith("labels") for key in region)
            names = _get_class_names(region) if has_label_list else [region["from_name"]]
            if not names:
                builder.record_problem("labels skipped because they have no class", location)
            elif label := _parse_region(location, parse_class_name(names[0]), region, size):
                labels.append(label)
                if len(names) > 1:
                    builder.record_problem(
                        "labels with several classes, of which only the first is used", location
                    )
            else:
                builder.record_problem(UNSUPPORTED_SHAPE, location)
    return labels


def _parse_region(location: str, name: str, region: Json, size: Size) -> Label | None:
    """Convert `region` from percentages of `size` to pixels. An unsupported shape gives None."""

    def to_pixels(*keys: str) -> np.ndarray:
        return np.array([parse_number(region[key]) for key in keys]) * size / 100

    degrees = parse_number(region.get("rotation") or 0)
    if "rle" in region:
        width, height = int(region["original_width"]), int(region["original_height"])
        parts = trace_mask(_decode_brush_mask(region["rle"], width, height))
        parts = [part * size / (width, height) for part in parts]
    elif "points" in region:
        parts = [parse_points(region["points"]) * size / 100]
    elif "radiusX" in region:
        parts = [sample_ellipse(to_pixels("x", "y"), to_pixels("radiusX", "radiusY"), degrees)]
    elif "height" in region:
        top_left, box_size = to_pixels("x", "y"), to_pixels("width", "height")
        if not degrees % 360:
            return Label(location, name, normalize_box(*top_left, *(top_left + box_size)))
        # Label Studio rotates a rectangle about its top-left corner, not its center.
        corner_offsets = np.array([[0, 0], [1, 0], [1, 1], [0, 1]]) * box_size
        parts = [top_left + rotate_points(corner_offsets, degrees)]
    else:
        return None
    return make_polygon_label(location, name, parts)


def _decode_brush_mask(rle: list[int], width: int, height: int) -> np.ndarray:
    """Decode bit-packed, run-length encoded RGBA pixels to an (H, W) bool mask of their alpha."""
    require_pixel_limit((width, height), "a brush mask")
    bits, bit_offset = f"{int.from_bytes(bytes(rle)):0{8 * len(rle)}b}", 0

    def read_bits(count: int) -> int:
        nonlocal bit_offset
        bit_offset += count
        if bit_offset > len(bits):
            raise ValueError("the brush mask's `rle` data is truncated")
        return int(bits[bit_offset - count : bit_offset], 2)

    value_count, value_bits = read_bits(32), read_bits(5) + 1
    length_bits = [read_bits(4) + 1 for _ in range(4)]
    if value_count != 4 * width * height:
        raise ValueError(
            f"a {width}x{height} brush mask must have {4 * width * height} RGBA values, "
            f"got {value_count}"
        )
    alpha, offset = np.zeros(width * height, bool), 0
    while offset < value_count:
        is_repeated = read_bits(1)
        length = read_bits(length_bits[read_bits(2)]) + 1
        for run_length in [length] if is_repeated else [1] * length:
            is_opaque = read_bits(value_bits) >= 2 ** (value_bits - 1)
            alpha[offset // 4 : (offset + run_length) // 4] = is_opaque
            offset += run_length
    return alpha.reshape(height, width)
