"""Read and write Pascal VOC XML, including polygons and roLabelImg's and CVAT's rotated boxes."""

import re
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from barreleye import limits
from barreleye.datasets.builder import DatasetBuilder
from barreleye.datasets.image_lookup import FileTree
from barreleye.datasets.labels import (
    Label,
    make_box_label,
    make_polygon_label,
    normalize_box,
    parse_class_name,
    parse_flag,
    parse_number,
    parse_points,
)
from barreleye.files import read_xml, write_file
from barreleye.geometry.boxes import compute_rotated_box_corners
from barreleye.geometry.polygons import get_polygon_parts
from barreleye.structures import Sample

_BOX_TAGS = ("xmin", "ymin", "xmax", "ymax")
_ROTATED_BOX_TAGS = ("cx", "cy", "w", "h", "angle")


def read_voc(path: Path, tree: FileTree, builder: DatasetBuilder) -> None:
    """Add the sample of the VOC file at `path` to `builder`, with its image from `tree`."""
    root, labels = read_xml(path, limits.FRAME_FILE_BYTES), []
    for position, element in enumerate(root.findall("object"), 1):
        with builder.record_errors(location := f"{path}: object {position}"):
            if not parse_flag(element.findtext("deleted")):  # LabelMe XML retains deleted objects.
                labels.append(_parse_object(element, location))
    width, height = (
        int(parse_number(root.findtext(f"size/{tag}") or 0)) for tag in ("width", "height")
    )
    if image_path := tree.find_unique_image(path, builder):
        builder.add_sample(image_path, labels, (width, height))


def _require_text(element: Element, tag: str) -> str:
    if not (text := (element.findtext(tag) or "").strip()):
        raise KeyError(tag)
    return text


def _parse_object(element: Element, location: str) -> Label:
    name = parse_class_name(_require_text(element, "name"))
    ignore = parse_flag(element.findtext("difficult"))
    if element.find("robndbox") is not None:
        x, y, width, height, radians = (
            parse_number(_require_text(element, f"robndbox/{tag}")) for tag in _ROTATED_BOX_TAGS
        )
        corners = compute_rotated_box_corners((x, y), (width, height), radians)
        return make_polygon_label(location, name, [corners], ignore)
    parts = [
        parse_points([parse_number(child.text) for child in polygon.iter() if child.tag[0] in "xy"])
        for polygon in element.findall("polygon")
    ]
    label = make_polygon_label(location, name, parts, ignore)
    if label.parts and element.find("bndbox") is None:
        if element.findtext("type") == "bounding_box":
            return make_box_label(location, name, label.box, _parse_rotation(element), ignore)
        return label
    coordinates = (parse_number(_require_text(element, f"bndbox/{tag}")) for tag in _BOX_TAGS)
    box = normalize_box(*coordinates)
    if not parts:
        return make_box_label(location, name, box, _parse_rotation(element), ignore)
    return label._replace(box=box, has_degenerate_polygon=not label.parts)


def _parse_rotation(element: Element) -> float:
    """Return CVAT's box rotation in degrees, or 0 if there is none.

    Its VOC export has an <attribute> element; its LabelMe export has text such as `rotation=30`.
    """
    text_match = re.search(r"\brotation=([^,]+)", element.findtext("attributes") or "")
    attribute = element.findtext("attributes/attribute[name='rotation']/value")
    return parse_number(text_match[1] if text_match else attribute or 0)


def _append_fields(parent: Element, tag: str | None, **values: object) -> Element:
    """Append `values` as text elements to a new `tag` child, or to `parent` if `tag` is None."""
    element = SubElement(parent, tag) if tag else parent
    for key, value in values.items():
        SubElement(element, key).text = str(value)
    return element


def write_voc(sample: Sample, path: Path) -> None:
    """Write the labels of `sample` to `path`. Ignore regions are marked `difficult`."""
    root, objects = Element("annotation"), sample.objects
    _append_fields(root, None, folder=sample.path.parent.name, filename=sample.path.name)
    _append_fields(root, "size", width=sample.size[0], height=sample.size[1], depth=3)
    for row, name in enumerate(objects.labels):
        difficult = int(objects.ignore[row])
        element = _append_fields(root, "object", name=name, truncated=0, difficult=difficult)
        # Many VOC readers accept only integer coordinates.
        x0, y0, x1, y1 = map(round, objects.boxes[row].tolist())
        x1, y1 = max(x1, x0 + 1), max(y1, y0 + 1)
        _append_fields(element, "bndbox", xmin=x0, ymin=y0, xmax=x1, ymax=y1)
        polygon = objects.outlines[row]
        for part in get_polygon_parts(polygon) if polygon else ():
            coordinates: dict[str, float] = {}
            for index, (x, y) in enumerate(part.round(2).tolist(), 1):
                coordinates |= {f"x{index}": x, f"y{index}": y}
            _append_fields(element, "polygon", **coordinates)
    indent(root)
    write_file(path, tostring(root, "utf-8") + b"\n")
