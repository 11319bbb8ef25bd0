"""Read and write calibration files. The format is detected from the file's content."""

import re
import struct
import zlib
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element
from zipfile import BadZipFile, ZipFile

import numpy as np
from pydantic import TypeAdapter, ValidationError

from barreleye import limits
from barreleye.camera import calibration_formats as formats
from barreleye.camera.calibration_formats import Content
from barreleye.camera.lens import Lens
from barreleye.camera.models import AnyLens
from barreleye.camera.pose import GeoOrigin, Pose
from barreleye.errors import BarreleyeError, format_list, format_validation_error, summarize_error
from barreleye.files import (
    PathLike,
    parse_yaml,
    read_json,
    read_text,
    read_xml,
    require_file,
    write_json,
)
from barreleye.progress import log

_SUPPORTED_TOOLS = (
    "WoodScape, OpenCV, ROS, Kalibr, Basalt, COLMAP, camodocal, OCamCalib or barreleye"
)
_RIG_ONLY_KEYS = {"mask", "height", "lines", "zones", "bays"}


class Calibration(NamedTuple):
    """The content of a calibration file.

    Only `lens fit` writes `approximate`, `guessed` and `geo_origin`; see `CameraConfig`.
    """

    lens: Lens
    pose: Pose | None = None
    approximate: bool = False
    guessed: bool = False
    geo_origin: GeoOrigin | None = None


def read_lens(path: PathLike) -> Lens:
    """Read the lens from the calibration file at `path`, in any supported format.

    If the file has several cameras, append `:cam1` to `path` to select one; the default is the
    first. Raises `BarreleyeError` if the file is invalid.

    >>> lens = barreleye.read_lens("camchain.yaml:cam1")
    >>> pixels, visible = lens.project(np.array([[0.0, 0.0, 1.0]]))
    """
    return read_calibration(path).lens


def write_lens(lens: Lens, path: PathLike) -> None:
    """Write `lens` to `path` as JSON, which `read_lens` and the `lens` option accept.

    >>> barreleye.write_lens(barreleye.read_lens("cameras.txt"), "lens.json")
    """
    write_json(Path(path), lens.model_dump(mode="json"))


def read_calibration(source: PathLike) -> Calibration:
    """Read the lens and, if present, the pose from `source`: a path, or `PATH:camN`."""
    path, camera = Path(source), None
    if not path.exists() and (match := re.fullmatch(r"(.+):(cam\d+)", str(source))):
        path, camera = Path(match[1]), match[2]
    try:
        return _parse_calibration(path, _read_content(path), camera)
    except ValidationError as error:
        error_message = format_validation_error(error)
    except KeyError as error:
        error_message = f"required key {error} is missing"
    except BadZipFile, EOFError, MemoryError, struct.error, zlib.error:
        error_message = "the file is damaged or truncated"
    except (ValueError, TypeError, IndexError, AttributeError, RecursionError) as error:
        error_message = summarize_error(error)
    raise BarreleyeError(f"{path}: {error_message}")


def _read_content(path: Path) -> Any:
    """Parse the file at `path`. A format without keys is returned as `{tool_name: rows}`."""
    suffix = path.suffix.lower()
    if suffix == ".json":
        return read_json(path)
    if suffix == ".xml":
        return _convert_xml(read_xml(path))
    if suffix == ".npz":
        return _read_npz(path)
    if suffix == ".bin":
        require_file(path, limits.SETTINGS_FILE_BYTES)
        return {"colmap": formats.parse_colmap_binary(path.read_bytes())}
    text = read_text(path)
    rows = [row for line in text.splitlines() if (row := line.partition("#")[0].split())]
    if rows and re.match(r"\d+ [A-Z_]+ ", " ".join(rows[0])):
        return {"colmap": rows}
    if rows and suffix == ".txt" and not any(token.endswith(":") for row in rows for token in row):
        return {"ocamcalib": rows}
    # Remove OpenCV's `%YAML:1.0` directive and custom tags, which the YAML parser rejects.
    text = re.sub(r"%YAML[: ].*|!!opencv-\S+", "", text)
    # `rostopic echo` ends each message with `---`. Parse the first, preserving line numbers.
    documents = re.split(r"^---[ \t]*$", text, flags=re.MULTILINE)
    first = next(
        (index for index, part in enumerate(documents) if re.search(r"(?m)^\w+:", part)), 0
    )
    lines_before = "\n" * "".join(documents[:first]).count("\n")
    return parse_yaml(lines_before + documents[first], path)


def _convert_xml(element: Element) -> Any:
    if len(element):
        return {child.tag: _convert_xml(child) for child in element}
    tokens = (element.text or "").replace('"', "").split()
    return tokens[0] if len(tokens) == 1 else tokens


def _read_npz(path: Path) -> dict[str, Any]:
    """Read only the lens's arrays, because archives often also contain large undistortion maps."""
    require_file(path, limits.MODEL_FILE_BYTES)
    arrays = {}
    with ZipFile(path) as archive:
        for member in archive.infolist():
            if _normalize_key(name := Path(member.filename).stem) in formats.OPENCV_KEYS:
                if member.file_size > limits.SETTINGS_FILE_BYTES:
                    raise ValueError(
                        f"array {name} exceeds the limit of 1 MiB: {member.file_size} bytes"
                    )
                with archive.open(member) as file:
                    arrays[name] = np.lib.format.read_array(file, allow_pickle=False).tolist()
    return arrays


def _normalize_key(key: object) -> str:
    """Normalize `key`, so that `cameraMatrix`, `Camera Matrix` and `camera_matrix` are equal."""
    return re.sub(r"[\s_-]", "", str(key)).lower()


def _parse_calibration(path: Path, content: Any, camera: str | None) -> Calibration:
    keys = content.keys() if isinstance(content, dict) else ()
    normalized = {_normalize_key(key): content[key] for key in keys}

    def select_camera(cameras: dict[str, Any]) -> Any:
        first, *others = cameras
        if camera is None and others:
            log.info(
                "%s: using %s; to select another camera, pass %s:%s", path, first, path, others[0]
            )
        if camera not in (None, *cameras):
            raise ValueError(
                f"the file has no {camera}; its cameras are {format_list(list(cameras))}"
            )
        return cameras[camera or first]

    if "cameras" in keys:
        return _parse_fitted_rig(content)
    if "intrinsic" in keys and "k1" in content["intrinsic"]:
        return Calibration(*formats.parse_woodscape(content))
    if "model" in keys and "centre" in keys:
        lens: Lens = TypeAdapter(AnyLens).validate_python(content)
    elif "ocamcalib" in keys:
        lens = formats.parse_ocamcalib(content["ocamcalib"])
    elif "colmap" in keys:
        lens = formats.parse_colmap(
            select_camera({f"cam{row[0]}": row for row in content["colmap"]})
        )
    elif "value0" in keys:
        pairs = zip(content["value0"]["intrinsics"], content["value0"]["resolution"], strict=True)
        lens = formats.parse_basalt(
            *select_camera({f"cam{index}": pair for index, pair in enumerate(pairs)})
        )
    elif cameras := {key: content[key] for key in keys if re.fullmatch(r"cam\d+", str(key))}:
        lens = formats.parse_kalibr(select_camera(cameras))
    elif {"projection_parameters", "poly_parameters"} & set(keys) or {"xi", "fx"} <= set(keys):
        lens = formats.parse_camodocal(content)
    elif normalized.keys() & formats.MATRIX_KEYS[:-1]:
        lens = formats.parse_opencv(normalized)
    else:
        raise ValueError(f"not a calibration from {_SUPPORTED_TOOLS}")
    return Calibration(lens)


def _parse_fitted_rig(rig: Content) -> Calibration:
    """Convert a single-camera rig written by `lens fit` to a calibration."""
    camera, *others = rig["cameras"]
    if others or not isinstance(camera.get("lens"), dict) or _RIG_ONLY_KEYS & set(camera):
        raise ValueError("expected a lens calibration, got a rig file; pass it with --rig")
    return Calibration(
        TypeAdapter(AnyLens).validate_python(camera["lens"]),
        Pose.model_validate(camera["pose"]) if camera.get("pose") else None,
        bool(camera.get("approximate")),
        bool(camera.get("guessed")),
        GeoOrigin.model_validate(rig["origin"]) if rig.get("origin") else None,
    )
