"""Read CVAT XML, in its image or video variant, exported from a job, a task or a project."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath
from xml.etree.ElementTree import Element

import numpy as np

from barreleye import limits
from barreleye.datasets.builder import (
    MISSING_IMAGE,
    UNSUPPORTED_SHAPE,
    DatasetBuilder,
    require_class_limit,
)
from barreleye.datasets.image_lookup import (
    FileTree,
    locate_images,
    save_frames,
    select_unique_image,
)
from barreleye.datasets.labels import (
    Label,
    decode_rle,
    make_box_label,
    make_polygon_label,
    normalize_box,
    parse_class_name,
    parse_flag,
    parse_number,
    parse_points,
    require_point_limit,
    sample_ellipse,
    trace_mask,
)
from barreleye.datasets.splits import parse_split_name
from barreleye.errors import BarreleyeError
from barreleye.files import iter_xml_children
from barreleye.media.images import IMAGE_SUFFIXES

_FRAME_NAME_PATTERN = re.compile(r"frame_(\d+)")

_ImageEntry = tuple[dict[str, str], list[Label]]  # the attributes and labels of an <image>
_TrackLabels = dict[str, dict[int, list[Label]]]  # subset -> frame number -> labels


def read_cvat(path: Path, tree: FileTree, builder: DatasetBuilder) -> None:
    """Add the samples of the CVAT file at `path` to `builder`, with images from `tree`."""
    meta = Element("meta")
    images: list[_ImageEntry] = []
    track_labels: _TrackLabels = defaultdict(lambda: defaultdict(list))
    for element in iter_xml_children(path, limits.LABEL_FILE_BYTES):
        attributes = dict(element.attrib)
        if element.tag == "meta":
            meta = element
            for label in meta.iterfind("*/labels/label"):
                # A label with a <parent> is a keypoint of a skeleton, not a class.
                if label.find("parent") is None:
                    builder.class_ids.setdefault(parse_class_name(label.findtext("name")), None)
            require_class_limit(len(builder.class_ids), path)
        elif element.tag == "image":
            labels = _parse_shapes(element, f"{path}: {attributes['name']}", builder)
            images.append((attributes, labels))
        elif element.tag == "track":
            for shape in element:
                if parse_flag(shape.get("outside")):
                    continue
                shape.set("label", attributes["label"])
                subset, frame_number = attributes.get("subset", ""), int(shape.attrib["frame"])
                location = f"{path}: track {attributes.get('id')}, frame {frame_number}"
                track_labels[subset][frame_number] += _parse_shapes([shape], location, builder)
    builder.split = parse_split_name(meta.findtext("*/subset") or "") or builder.split
    if images:
        _add_image_samples(path, meta, images, track_labels, tree, builder)
    else:
        _add_track_samples(path, meta, track_labels, tree, builder)


def _add_image_samples(
    path: Path,
    meta: Element,
    images: list[_ImageEntry],
    track_labels: _TrackLabels,
    tree: FileTree,
    builder: DatasetBuilder,
) -> None:
    """Add a sample for each <image> element.

    A project export has a directory per subset, and the names of video frames have no extension.
    """
    relative_paths = [
        f"{image.get('subset', '')}/{image['name']}".lstrip("/") for image, _ in images
    ]
    located_paths = locate_images(path, relative_paths)
    candidates = [
        [image_path] if image_path.is_file() else tree.find_images_by_name(name, path)
        for name, image_path in zip(relative_paths, located_paths, strict=True)
    ]
    name_matches = (_FRAME_NAME_PATTERN.fullmatch(image["name"]) for image, _ in images)
    frame_numbers = [int(match[1]) if match else -1 for match in name_matches]
    if not any(candidates) and (frames := _extract_frames(path, meta, set(frame_numbers), tree)):
        candidates = [[frames[number]] if number in frames else [] for number in frame_numbers]
    default_split = builder.split
    for (image, labels), image_paths in zip(images, candidates, strict=True):
        with builder.record_errors(location := f"{path}: {image['name']}"):
            subset = image.get("subset", "")
            builder.split = parse_split_name(subset) or default_split
            if track_labels[subset]:
                labels += track_labels[subset].pop(int(image["id"]), [])
            if image_path := select_unique_image(image_paths, location, builder):
                width, height = (
                    int(parse_number(image.get(key, 0))) for key in ("width", "height")
                )
                builder.add_sample(image_path, labels, (width, height))


def _add_track_samples(
    path: Path, meta: Element, track_labels: _TrackLabels, tree: FileTree, builder: DatasetBuilder
) -> None:
    """Add a sample for every frame of the task. A frame without tracks is a background sample."""
    image_paths = [
        file
        for file in tree.files
        if file.suffix.lower() in IMAGE_SUFFIXES and file.is_relative_to(path.parent)
    ]
    frame_range, default_split = _parse_frame_range(meta), builder.split
    is_image_task = meta.findtext("*/mode") == "annotation"
    width, height = (
        int(meta.findtext(f"*/original_size/{key}") or 0) for key in ("width", "height")
    )
    for subset, labels in track_labels.items():
        builder.split = parse_split_name(subset) or default_split
        files = [file for file in image_paths if file.parent.name == subset]
        if not files and len(track_labels) == 1:
            files = image_paths
        frames = [
            (int(match[1]), file)
            for file in files
            if (match := _FRAME_NAME_PATTERN.fullmatch(file.stem))
        ]
        if not frames and is_image_task and len(files) == len(frame_range):
            # An image task keeps the original file names, and numbers them in sorted order.
            frames = list(zip(frame_range, sorted(files, key=str), strict=True))
        frames = frames or list(_extract_frames(path, meta, frame_range, tree).items())
        if not frames:
            raise BarreleyeError(
                f"{path}: the frame images are missing; export the task with images, "
                "or put the video in the same directory"
            )
        for frame_number in sorted(labels.keys() - dict(frames).keys()):
            frame_name = Path(subset, f"frame_{frame_number:06d}")
            builder.record_problem(MISSING_IMAGE, f"{path}: {frame_name}")
        for frame_number, image_path in frames:
            if frame_number in frame_range or frame_number in labels:
                builder.add_sample(image_path, labels[frame_number], (width, height), frame_number)


def _parse_frame_range(meta: Element) -> range:
    """Return the frame numbers that a task or job covers. A project covers all frames."""
    start, stop = meta.findtext("*/start_frame"), meta.findtext("*/stop_frame")
    step = re.search(r"step\s*=\s*(\d+)", meta.findtext("*/frame_filter") or "")
    return range(int(start or 0), int(stop or 2**31) + 1, int(step[1]) if step else 1)


def _extract_frames(
    path: Path, meta: Element, frame_numbers: range | set[int], tree: FileTree
) -> dict[int, Path]:
    """Save frames of the task's source video as temporary images, for an export without images.

    Returns the image paths by frame number, or {} unless `tree` has exactly one such video.
    """
    video_name = PureWindowsPath((meta.findtext("*/source") or "").strip()).name
    videos = [file for file in tree.files if file.name == video_name]
    if len(videos) != 1:
        return {}
    return save_frames(videos[0], frame_numbers, tree.get_temp_directory(path))


def _parse_shapes(
    shapes: Iterable[Element], image_location: str, builder: DatasetBuilder
) -> list[Label]:
    """Convert shape elements to labels. Polygons with equal class and `group_id` are merged."""
    labels = []
    groups: dict[tuple[str, str], list[np.ndarray]] = defaultdict(list)
    for position, shape in enumerate(shapes, 1):
        with builder.record_errors(location := f"{image_location}: {shape.tag} {position}"):
            name, group_id = parse_class_name(shape.attrib["label"]), shape.get("group_id", "0")
            degrees = parse_number(shape.get("rotation", 0))
            if shape.tag == "box":
                box = normalize_box(*_parse_attributes(shape, "xtl", "ytl", "xbr", "ybr"))
                labels.append(make_box_label(location, name, box, degrees))
            elif (parts := _parse_polygon_parts(shape, degrees)) is None:
                builder.record_problem(UNSUPPORTED_SHAPE, location)
            elif group_id == "0":
                labels.append(make_polygon_label(location, name, parts))
            else:
                groups[f"{image_location}: group {group_id}", name] += parts
    for (location, name), parts in groups.items():
        labels.append(make_polygon_label(location, name, parts))
    return labels


def _parse_attributes(shape: Element, *keys: str) -> list[float]:
    return [parse_number(shape.attrib[key]) for key in keys]


def _parse_polygon_parts(shape: Element, degrees: float) -> list[np.ndarray] | None:
    """Return the (K, 2) polygon parts of `shape`, or None if its type is unsupported."""
    if shape.tag == "ellipse":
        center, radii = _parse_attributes(shape, "cx", "cy"), _parse_attributes(shape, "rx", "ry")
        return [sample_ellipse(center, radii, degrees)]
    if shape.tag == "mask":
        left, top, width, height = map(
            int, _parse_attributes(shape, "left", "top", "width", "height")
        )
        run_lengths = [int(length) for length in shape.attrib["rle"].split(",")]
        # CVAT's runs are row-major and COCO's are column-major, so decode the transpose.
        return trace_mask(decode_rle(run_lengths, width, height).T, (left, top))
    if shape.tag in ("polygon", "polyline"):
        require_point_limit(shape.attrib["points"].count(","))
        pairs = [pair.split(",") for pair in shape.attrib["points"].strip("; ").split(";")]
        if any(len(pair) != 2 for pair in pairs):
            raise ValueError(
                "`points` must have the form x,y;x,y with decimal points, "
                f"got {shape.attrib['points'][:40]!r}"
            )
        return [parse_points(pairs)]
    return None
