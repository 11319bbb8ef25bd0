"""The routes that let the editor of `serve` draw on stored tracks, which only `review` has."""

import hashlib
import time
from itertools import islice

import cv2
import numpy as np
from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response

from barreleye.analytics.catalog import (
    StoredCamera,
    has_same_points,
    list_shapes,
    read_background,
    read_camera,
    read_sites,
    save_shapes,
    save_sites,
)
from barreleye.analytics.events import Record
from barreleye.camera.config import CameraConfig
from barreleye.camera.layout import Entrance, Site
from barreleye.errors import BarreleyeError
from barreleye.geometry.letterbox import Size
from barreleye.service.clips import iter_track_records
from barreleye.service.dependencies import (
    CameraParameter,
    ImageWidth,
    Timestamp,
    WorkspaceParameter,
)
from barreleye.service.previews import encode_preview
from barreleye.service.rig_file import SHAPE_KEYS, Drawing, EditConflictError, serialize_drawing
from barreleye.service.workspace import Workspace

router = APIRouter()

_PATH_SECONDS, _MAX_PATHS = 300, 200  # the tracks on each side of the frame that the editor shows


@router.get("/healthz")
def get_health() -> Response:
    return JSONResponse({"status": "ok"})


@router.get("/api/frame")
def get_frame(
    workspace: WorkspaceParameter,
    camera: CameraParameter,
    time: Timestamp = 0,
    width: ImageWidth = 1280,
    after: str | None = None,
) -> Response:
    """The frame at `time`, with the paths of the tracks around it; 204 if its id is `after`."""
    if (id := hashlib.sha256(repr((camera.name, time)).encode()).hexdigest()[:12]) == after:
        return Response(status_code=204)
    size = _get_size(camera)
    tracks = iter_track_records(workspace, camera, time - _PATH_SECONDS, time + _PATH_SECONDS)
    objects = [
        {"colour": track["color"], "paths": [[point[1:3] for point in track["points"]]]}
        for track in islice(tracks, _MAX_PATHS)
    ]
    preview = encode_preview(id, _read_image(workspace, camera, time), width)
    return JSONResponse(preview | {"size": size, "objects": objects})


def _read_image(workspace: Workspace, camera: StoredCamera, timestamp: float) -> np.ndarray:
    """Return the video's frame, or else the stored background, or else a blank image."""
    try:
        return workspace.read_frame(camera, timestamp).image
    except BarreleyeError:
        jpeg = read_background(workspace.database, camera.id)
    image = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB) if jpeg else None
    return np.full((*_get_size(camera)[::-1], 3), 40, np.uint8) if image is None else image


def _get_size(camera: StoredCamera) -> Size:
    if camera.size is None:
        raise BarreleyeError(f"{camera.name} has no frames to draw on")
    return camera.size


@router.get("/api/drawing")
def get_drawing(camera: CameraParameter) -> Record:
    """A camera's stored lines, zones and bays."""
    groups = {
        key: [s for s in camera.shapes if f"{s.kind}s" == key and s.points is not None]
        for key in SHAPE_KEYS
    }
    lines, zones, bays = ({s.name: s.points for s in groups[key]} for key in SHAPE_KEYS)
    config = CameraConfig().add_shapes(lines, zones, bays)  # type: ignore[arg-type]
    ids = {key: {shape.name: shape.id for shape in shapes} for key, shapes in groups.items()}
    return serialize_drawing(config, _get_size(camera)) | {"ids": ids}


@router.put("/api/drawing")
def save_drawing(
    workspace: WorkspaceParameter, camera: CameraParameter, drawing: Drawing
) -> Record:
    """Store new lines and zones, by which all counts are then derived; 409 if `version` is old."""
    database, size = workspace.database, _get_size(camera)
    with workspace.edit_lock:
        current = get_drawing(camera := read_camera(database, camera.id))
        if drawing.version != current["version"]:
            raise EditConflictError("someone else has changed this camera's drawing")
        if drawing.size != size:
            raise BarreleyeError("size must be that of the {}x{} frame".format(*size))
        if drawing.mask or drawing.alerts:
            raise BarreleyeError("masks and alerts do not apply to stored tracks")
        previous = {key: drawing.get_previous_names(key, current["ids"][key]) for key in SHAPE_KEYS}
        for name, points in drawing.bays.items():
            stored_points = current["bays"].get(previous["bays"].get(name), ())
            if not has_same_points(np.array(stored_points), np.array(points)):
                raise BarreleyeError(
                    f"bay {name!r} cannot be drawn or moved here: its state depends on the "
                    "video, so run track again"
                )
        config = CameraConfig().add_shapes(drawing.lines, drawing.zones, drawing.bays, size)
        ids = {
            (key.removesuffix("s"), name): current["ids"][key][old_name]
            for key, names in previous.items()
            for name, old_name in names.items()
        }
        new_names = {old: new for new, old in previous["lines"].items()}
        sites = {
            name: _rename_entrances(name, site, camera, new_names)
            for name, site in read_sites(database).items()
        }
        save_shapes(database, camera, list_shapes(config, size, size), ids, time.time())  # type: ignore[arg-type]
        save_sites(database, sites)
        workspace.mark_edited()
        return get_drawing(read_camera(database, camera.id))


def _rename_entrances(
    name: str, site: Site, camera: StoredCamera, new_names: dict[str, str]
) -> Site:
    entrances = []
    for camera_name, line in site.entrances:
        if camera_name == camera.name and line not in new_names:
            raise BarreleyeError(f"line {line!r} is an entrance of the site {name!r}")
        entrances.append(
            Entrance(camera_name, new_names[line] if camera_name == camera.name else line)
        )
    return site._replace(entrances=tuple(entrances))
