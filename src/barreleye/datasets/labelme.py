"""Read and write LabelMe and X-AnyLabeling JSON: one file per image, which may embed the image."""

import base64
from collections import defaultdict
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from barreleye import limits
from barreleye.datasets.builder import UNSUPPORTED_SHAPE, DatasetBuilder
from barreleye.datasets.image_lookup import FileTree, select_unique_image
from barreleye.datasets.labels import (
    Label,
    compute_bounds,
    make_polygon_label,
    parse_class_name,
    parse_flag,
    parse_number,
    parse_points,
    sample_ellipse,
    trace_mask,
)
from barreleye.files import read_json, write_file, write_json
from barreleye.geometry.polygons import get_polygon_parts
from barreleye.media.images import decode_image
from barreleye.structures import Sample

_POLYGON_TYPES = ("polygon", "linestrip", "rotation", "oriented_rectangle", "quadrilateral")


def read_labelme(path: Path, tree: FileTree, builder: DatasetBuilder) -> None:
    """Add the sample of the LabelMe file at `path` to `builder`, with its image from `tree`.

    Polygons with the same class and `group_id` are merged into one object.
    """
    content, labels = read_json(path, limits.FRAME_FILE_BYTES), []
    groups: dict[tuple[str, str, bool], list[np.ndarray]] = defaultdict(list)
    for position, shape in enumerate(content["shapes"], 1):
        with builder.record_errors(location := f"{path}: shape {position}"):
            name = parse_class_name(shape["label"])
            shape_type = (shape.get("shape_type") or "polygon").strip().lower()
            points, group_id = parse_points(shape["points"]), shape.get("group_id")
            flags = shape | (shape.get("flags") or {})
            ignore = any(parse_flag(flags.get(key)) for key in ("ignore", "iscrowd", "difficult"))
            if shape_type == "rectangle":
                labels.append(Label(location, name, compute_bounds([points]), (), ignore))
            elif (parts := _parse_polygon_parts(shape_type, points, shape)) is None:
                builder.record_problem(UNSUPPORTED_SHAPE, f"{location} ({shape_type})")
            elif group_id in (None, "") or any(len(part) < 3 for part in parts):
                labels.append(make_polygon_label(location, name, parts, ignore))
            else:
                groups[f"{path}: group {group_id}", name, ignore] += parts
    for (location, name, ignore), parts in groups.items():
        labels.append(make_polygon_label(location, name, parts, ignore))
    if image_path := select_unique_image(_find_images(path, content, tree), path, builder):
        width = int(parse_number(content.get("imageWidth") or 0))
        height = int(parse_number(content.get("imageHeight") or 0))
        builder.add_sample(image_path, labels, (width, height))


def _find_images(path: Path, content: dict[str, Any], tree: FileTree) -> list[Path]:
    """Return candidate images. Prefer the same file stem, then `imageData`, then `imagePath`."""
    candidates = tree.find_images_for_label(path)
    if len(candidates) == 1:
        return candidates
    if encoded_image := content.get("imageData"):
        data = base64.b64decode(encoded_image)
        suffix = ".png" if data.startswith(b"\x89PNG") else ".jpg"
        image_path = tree.get_temp_directory(path.parent) / (path.stem + suffix)
        write_file(image_path, data)
        return [image_path]
    declared_path = path.parent / PureWindowsPath(content.get("imagePath") or "").as_posix()
    return [declared_path] if declared_path.is_file() else candidates


def _parse_polygon_parts(
    shape_type: str, points: np.ndarray, shape: dict[str, Any]
) -> list[np.ndarray] | None:
    """Return the (K, 2) polygon parts of `shape`, or None if `shape_type` is unsupported."""
    if shape_type == "circle":
        return [sample_ellipse(points[0], np.linalg.norm(points[1] - points[0]))]
    if shape_type == "mask":
        mask = decode_image(shape["mask"], "the shape's mask").max(axis=2)
        return trace_mask(mask, points.min(axis=0).astype(int))
    return [points] if shape_type in _POLYGON_TYPES else None


def write_labelme(sample: Sample, path: Path) -> None:
    """Write the labels of `sample` to `path`, which must be in the same directory as its image."""
    shapes, objects = [], sample.objects
    for row, (name, polygon) in enumerate(zip(objects.labels, objects.outlines, strict=True)):
        parts = get_polygon_parts(polygon) if polygon else [objects.boxes[row].reshape(2, 2)]
        shapes += [
            {
                "label": name,
                "points": part.round(2).tolist(),
                "group_id": row if len(parts) > 1 else None,
                "shape_type": "polygon" if polygon else "rectangle",
                "flags": {"ignore": True} if objects.ignore[row] else {},
            }
            for part in parts
        ]
    content: dict[str, Any] = {
        "version": "5.0.1",
        "flags": {},
        "shapes": shapes,
        "imagePath": sample.path.name,
        "imageData": None,
        "imageHeight": sample.size[1],
        "imageWidth": sample.size[0],
    }
    write_json(path, content)
