"""Reads and saves one camera's drawing in the rig file, with optimistic version checks."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import yaml
from pydantic import AfterValidator, Field
from yaml import MappingNode, SequenceNode

from barreleye import limits
from barreleye.camera.config import CameraConfig
from barreleye.camera.layout import Alert
from barreleye.camera.lens import Side
from barreleye.camera.rig import Rig, parse_rig, read_rig
from barreleye.errors import BarreleyeError
from barreleye.files import replace_atomically, require_file
from barreleye.geometry.letterbox import Size
from barreleye.service.yaml_edits import Document, get_child
from barreleye.structures.spec import Strict

ShapeKey = Literal["lines", "zones", "bays"]
SHAPE_KEYS: tuple[ShapeKey, ...] = ("lines", "zones", "bays")
MAX_NAME, MAX_POINTS, MAX_SHAPES = 100, 1000, 2000


_ANCHOR_ERROR = "the rig shares this through a YAML anchor; change it in the rig"


class EditConflictError(BarreleyeError):
    """The drawing was changed by someone else since it was read."""


def _validate_name(name: str) -> str:
    if not name.isprintable() or name == "<<":
        raise ValueError("must be one line of printable text")
    return name


_Name = Annotated[str, Field(max_length=MAX_NAME), AfterValidator(_validate_name)]
_Coordinate = Annotated[float, Field(allow_inf_nan=False, strict=True)]
_Points = Annotated[list[tuple[_Coordinate, _Coordinate]], Field(max_length=MAX_POINTS)]
_Shapes = Annotated[dict[_Name, _Points], Field(max_length=MAX_SHAPES)]


class Drawing(Strict):
    """The values that the web UI may change: numbers and names, never a URL or a path.

    Points are pixels of a frame of `size`. `mask` is None where the rig's mask is an image.
    `ids` (by name) or `renamed` (old name to new) identify shapes, so that their totals and sites
    follow a rename. A name that `ids` lacks is a new shape.
    """

    version: str
    size: tuple[Side, Side]
    lines: _Shapes
    zones: _Shapes
    bays: _Shapes
    mask: Annotated[list[_Points], Field(max_length=MAX_SHAPES)] | None
    alerts: list[Alert] = Field(max_length=MAX_SHAPES)
    ids: dict[ShapeKey, dict[str, int]] | None = None
    renamed: dict[ShapeKey, dict[str, str]] = Field(default_factory=dict)

    def get_previous_names(self, key: ShapeKey, ids_before: Mapping[str, int]) -> dict[str, str]:
        """Map the name of each shape that existed before to its previous name.

        `ids_before` has the ids by previous name. `renamed` takes precedence over `ids`; without
        `ids`, a shape that is not renamed is identified by its name.
        """
        names_by_id = {shape_id: name for name, shape_id in ids_before.items()}
        ids = ids_before if self.ids is None else self.ids.get(key, {})
        shapes = getattr(self, key)
        new_names = {names_by_id.get(ids[name]): name for name in shapes if name in ids}
        renamed = {old: new for old, new in self.renamed.get(key, {}).items() if new in shapes}
        pairs = (*((o, n) for o, n in new_names.items() if o not in renamed), *renamed.items())
        return {new: old for old, new in pairs if old is not None and old in ids_before}


def _round_points(points: Any) -> list[list[float]]:
    rows = np.round(np.asarray(points, float), 2).tolist()
    return [[int(value) if value.is_integer() else value for value in row] for row in rows]


def _get_editable_values(config: CameraConfig | Drawing) -> dict[str, Any]:
    """Return the editable keys, in the form that the rig stores."""
    has_image_mask = isinstance(config.mask, np.ndarray) or (
        isinstance(config, Drawing) and config.mask is None
    )
    masks: Any = None if has_image_mask else config.mask
    content: dict[str, Any] = {
        key: {name: _round_points(points) for name, points in getattr(config, key).items()}
        for key in SHAPE_KEYS
    }
    content["mask"] = None if has_image_mask else [_round_points(points) for points in masks or ()]
    content["alerts"] = [alert.model_dump(exclude_none=True) for alert in config.alerts]
    return content


def serialize_drawing(config: CameraConfig, frame: Size) -> dict[str, Any]:
    """Return the fields of a `Drawing`. Its `version` is a hash of the others."""
    content = {"size": list(config.reference_size or frame), **_get_editable_values(config)}
    version = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]
    return {"version": version, **content}


class RigFile:
    """A rig file. It is reloaded for each edit, so that concurrent manual edits are kept."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.rig = read_rig(path)
        self._names = [camera.name for camera in self.rig.cameras]

    def reload(self) -> str:
        """Parse the file again. Return its text, with its line endings and byte order mark."""
        require_file(self.path, limits.SETTINGS_FILE_BYTES)
        text = self.path.read_bytes().decode(errors="surrogateescape")
        rig = parse_rig(text, self.path)
        if [camera.name for camera in rig.cameras][: len(self._names)] != self._names:
            raise BarreleyeError(f"{self.path}: its cameras have changed; restart to edit them")
        self.rig = rig
        return text

    def save(
        self,
        index: int,
        drawing: Drawing,
        frame: Size,
        add_extra_shapes: Callable[[CameraConfig], CameraConfig],
        ids_before: Mapping[str, Mapping[str, int]],
    ) -> None:
        """Write `drawing` to the camera at `index`, or raise and leave the file unchanged.

        `frame` is the size of its frames. `add_extra_shapes` adds the shapes that the editor showed
        but the file lacks. `ids_before` has the shapes' ids by kind and previous name.
        """
        text = self.reload()
        current = serialize_drawing(add_extra_shapes(self.rig.cameras[index]), frame)
        if drawing.version != current["version"]:
            raise EditConflictError("someone else has changed this camera's drawing")
        if list(drawing.size) != current["size"]:
            raise BarreleyeError("size must be that of the {}x{} frame".format(*current["size"]))
        if (drawing.mask is None) != (current["mask"] is None):
            raise BarreleyeError("the mask is an image file, so it can only be changed in the rig")
        edited = self._apply_drawing(text, index, drawing, ids_before)
        if len(edited.encode()) > limits.SETTINGS_FILE_BYTES:
            raise BarreleyeError("the rig would exceed the limit of 1 MiB")
        try:
            yaml.compose(edited.replace("\t", " "), yaml.BaseLoader)
        except yaml.composer.ComposerError:  # an alias has lost its anchor
            raise BarreleyeError(_ANCHOR_ERROR) from None
        rig = parse_rig(edited, self.path)
        expected = [_get_editable_values(camera) for camera in self.rig.cameras]
        expected[index] = _get_editable_values(drawing)
        if [_get_editable_values(camera) for camera in rig.cameras] != expected:
            raise BarreleyeError(_ANCHOR_ERROR)
        self.write(edited)

    def _apply_drawing(
        self, text: str, index: int, drawing: Drawing, ids_before: Mapping[str, Mapping[str, int]]
    ) -> str:
        document, config = Document(text), self.rig.cameras[index]
        entry = get_child(document.root, "cameras").value[index]
        if not isinstance(entry, MappingNode) or not entry.value:
            raise BarreleyeError("this camera has no entry of its own in the rig")
        old, new = _get_editable_values(config), _get_editable_values(drawing)
        changed = [key for key in new if new[key] != old[key]]
        previous = {key: drawing.get_previous_names(key, ids_before[key]) for key in SHAPE_KEYS}
        # Existing keys are edited first: their new entries must precede the appended keys.
        for key in sorted(["size", *changed], key=lambda key: get_child(entry, key) is None):
            if key in SHAPE_KEYS:
                document.update_mapping(entry, key, old[key], new[key], previous[key])
            elif key != "size":
                document.set_value(entry, key, new[key])
            elif config.size is None:
                document.set_value(entry, key, list(drawing.size))
        _rename_entrances(document, self.rig, config, previous["lines"])
        return document.render_text()

    def write(self, text: str) -> None:
        """Replace the file atomically. It may hold passwords, so its owner and mode are kept."""
        rig, target = parse_rig(text, self.path), self.path.resolve()
        if not os.access(target, os.W_OK):
            raise BarreleyeError(f"{self.path} is read-only")
        with replace_atomically(target) as temp_path:
            temp_path.touch(0o600)
            with suppress(OSError, AttributeError):
                os.chown(temp_path, target.stat().st_uid, target.stat().st_gid)
            shutil.copymode(target, temp_path)
            with temp_path.open("wb") as file:
                file.write(text.encode())
                file.flush()
                os.fsync(file.fileno())
        self.rig = rig


def _rename_entrances(
    document: Document, rig: Rig, config: CameraConfig, previous_names: Mapping[str, str]
) -> None:
    """Update the sites' references to the renamed lines of the camera `config`."""
    for site_name, site in rig.sites.items():
        entrances = get_child(get_child(get_child(document.root, "sites"), site_name), "entrances")
        for node in entrances.value if isinstance(entrances, SequenceNode) else []:
            for new, old in previous_names.items():
                is_reference = node.value in (old, f"{config.name}/{old}")
                if new != old and is_reference and (config.name, old) in site.entrances:
                    document.replace_node(node, f"{config.name}/{new}")
