"""The routes of the feedback panel: frames, corrections, confirmations and proposals."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import shapely
from fastapi import APIRouter, Depends
from fastapi import Path as PathParameter
from fastapi.responses import Response
from pydantic import Field, ValidationError
from starlette.exceptions import HTTPException

from barreleye.analytics.catalog import StoredCamera, read_tracked_labels
from barreleye.analytics.events import Record
from barreleye.datasets.detections import serialize_objects
from barreleye.detectors import overhead
from barreleye.errors import BarreleyeError, format_validation_error
from barreleye.feedback.corrector import Corrector
from barreleye.feedback.examples import MIN_BOX_SIDE, Box, Example, Kind, Name, Polygon
from barreleye.feedback.proposals import select_frames
from barreleye.feedback.store import FeedbackFrame
from barreleye.feedback.teaching import find_errors
from barreleye.geometry.boxes import clip_boxes, compute_box_sizes
from barreleye.geometry.letterbox import Size, get_image_size
from barreleye.service.camera_feedback import CameraFeedback
from barreleye.service.dependencies import CameraParameter, PathId, Timestamp, WorkspaceParameter
from barreleye.service.detection_log import DetectionLog
from barreleye.service.workspace import Workspace
from barreleye.structures import Objects
from barreleye.structures.spec import Strict

router = APIRouter(prefix="/api/feedback")

_SAMPLE_COUNT = 200  # frames of a recording from which proposals are chosen
_NO_MEDIA = (
    "Feedback is disabled by --no-media, since it stores crops and frames. "
    "Feedback that exists still applies"
)


class ExampleRequest(Strict):
    """A correction in frame pixels; see `Example`. A bay's `polygon` is its shape in the frame."""

    kind: Kind
    box: Box
    polygon: Polygon | None = None
    label: Name | None = None
    predicted: tuple[Name, ...] = Field((), max_length=1)


def _get_feedback(workspace: WorkspaceParameter, camera: CameraParameter) -> CameraFeedback:
    return workspace.feedback.get_camera(camera.id)


_Feedback = Annotated[CameraFeedback, Depends(_get_feedback)]


def _get_frame(
    feedback: _Feedback, key: Annotated[str, PathParameter(max_length=64)]
) -> FeedbackFrame:
    if frame := feedback.find_frame(key):
        return frame
    raise HTTPException(404, "this frame is from another camera, or is no longer open")


def _require_media(workspace: WorkspaceParameter) -> None:
    if not workspace.media:
        raise BarreleyeError(_NO_MEDIA)


_Frame = Annotated[FeedbackFrame, Depends(_get_frame)]
_NEEDS_MEDIA = [Depends(_require_media)]


def _list_classes(workspace: Workspace, camera: StoredCamera) -> list[str]:
    """Return the model's classes. A recording's database has only those that were tracked."""
    if workspace.service:
        return workspace.service.get_labels()
    labels = read_tracked_labels(workspace.database, camera.id)
    is_builtin = set(labels) <= set(overhead.CLASSES)
    return list(dict.fromkeys([*labels, *(overhead.CLASSES if is_builtin else ())]))


@router.get("")
def get_feedback(
    workspace: WorkspaceParameter, camera: CameraParameter, feedback: _Feedback
) -> Record:
    """A camera's corrections, newest first, and why more cannot be given, if so."""
    stored = feedback.store.examples
    ids = {id(row.example): row.id for row in stored}
    overruling = {
        id(earlier): ids.get(id(later))
        for earlier, later in feedback.get_example_set().contradictions
    }
    fields = {"kind", "label", "predicted", "box"}
    times = {row.key: row.timestamp for row in feedback.store.list_frames()}
    return {
        "disabled": None if workspace.media else _NO_MEDIA,
        "is_file_rejected": feedback.is_base_rejected,
        "classes": _list_classes(workspace, camera),
        "examples": [
            row.example.model_dump(include=fields)
            | {"id": row.id, "key": row.frame_key, "time": times.get(row.frame_key, 0)}
            | {"overruled_by": overruling.get(id(row.example))}
            for row in reversed(stored)
        ],
    }


@router.get("/proposals", dependencies=_NEEDS_MEDIA)
def list_proposals(
    workspace: WorkspaceParameter, camera: CameraParameter, feedback: _Feedback
) -> list[Record]:
    """The frames with the most uncertain detections. A live one has a `key`."""
    if workspace.service:
        frames = [(f.timestamp, f.key, f.detections, size) for f, size in feedback.list_proposals()]
    else:
        sample = DetectionLog(workspace.database, workspace.directory).sample_frames(
            camera.id, _SAMPLE_COUNT
        )
        frames = [(frame.timestamp, "", frame.parse_objects(), frame.size) for frame in sample]
    confirmed = {row.timestamp for row in feedback.store.list_frames() if row.confirmation_time}
    frames = [frame for frame in frames if frame[0] not in confirmed]
    cells = [feedback.find_uncertain_cells(objects, size) for _, _, objects, size in frames]
    return [
        {"time": frames[index][0], "key": frames[index][1] or None, "uncertain": len(cells[index])}
        for index in select_frames(cells)
    ]


@router.post("/frames", dependencies=_NEEDS_MEDIA)
def open_frame(
    workspace: WorkspaceParameter, camera: CameraParameter, feedback: _Feedback, time: Timestamp
) -> Record:
    """Open the processed frame nearest to `time`. In `serve`, it must be a pinned latest frame."""
    if workspace.service:
        image = workspace.read_frame(camera, time).image
        if (objects := feedback.get_detections(image)) is None:
            raise BarreleyeError("feedback on a live camera needs its latest frame, or a proposal")
    else:
        logged = DetectionLog(workspace.database, workspace.directory).find_frame(camera.id, time)
        time, objects = logged.timestamp, logged.parse_objects()
        image = workspace.read_frame(camera, time).image
    name = f"the frame of {workspace.clock.format_time(time)} (+{time % 1:.2f} s)"
    frame = FeedbackFrame.from_image(image, name, time, objects)
    feedback.open_frames.append(frame)
    return get_frame(workspace, camera, feedback, _get_frame(feedback, frame.key))


@router.get("/frames/{key}.jpg")
def get_frame_image(frame: _Frame) -> Response:
    """An open or stored frame."""
    return Response(frame.jpeg, media_type="image/jpeg")


def _correct_frame(feedback: CameraFeedback, frame: FeedbackFrame, image: np.ndarray) -> Objects:
    corrector = Corrector(feedback.get_example_set(), feedback.rules)
    objects = corrector.correct_objects(frame.detections, image)
    return objects[objects.scores >= feedback.conf]


def _scale_bays(camera: StoredCamera, size: Size) -> dict[str, np.ndarray]:
    scale = np.divide(size, camera.size or size)
    bays = (shape for shape in camera.shapes if shape.kind == "bay" and shape.points is not None)
    return {bay.name: bay.points * scale for bay in bays}


@router.get("/frames/{key}")
def get_frame(
    workspace: WorkspaceParameter, camera: CameraParameter, feedback: _Feedback, frame: _Frame
) -> Record:
    """A frame's objects and bays, each with what feedback did to it as `status`."""
    if all(other.key != frame.key for other in list(feedback.open_frames)):
        feedback.open_frames.append(replace(frame, labels=None))  # it outlasts a revert
    size = get_image_size(image := frame.read_image())
    originals = {tuple(row["box"]): row for row in serialize_objects(frame.detections)[::-1]}
    objects = []
    for row in serialize_objects(_correct_frame(feedback, frame, image)):
        original = originals.pop(tuple(row["box"]), None)
        if original is None or original["score"] < feedback.conf:
            objects.append(row | {"status": "added", "predicted": row["label"]})
        else:
            status = "detected" if original["label"] == row["label"] else "relabeled"
            objects.append(row | {"status": status, "predicted": original["label"]})
    objects += [
        row | {"status": "removed" if row["score"] >= feedback.conf else "weak"}
        for row in originals.values()
    ]
    polygons, corrector = (
        _scale_bays(camera, size),
        Corrector(feedback.get_example_set(), feedback.rules),
    )
    corrected_states = corrector.correct_bays(polygons, image)
    query = (
        "SELECT state FROM bay_states WHERE shape_id = ? AND time <= ? ORDER BY time DESC LIMIT 1"
    )
    bays = [
        {
            "name": shape.name,
            "polygon": polygons[shape.name].tolist(),
            "state": corrected_states.get(shape.name)
            or workspace.database.query_value(query, shape.id, frame.timestamp)
            or "unknown",
            "is_corrected": shape.name in corrected_states,
        }
        for shape in camera.shapes
        if shape.kind == "bay" and shape.name in polygons
    ]
    record = {"key": frame.key, "time": frame.timestamp, "size": size, "objects": objects}
    return record | {"bays": bays, "is_confirmed": frame.labels is not None}


@router.post("/frames/{key}/examples", dependencies=_NEEDS_MEDIA, status_code=204)
def add_example(feedback: _Feedback, frame: _Frame, request: ExampleRequest) -> None:
    """Store a correction, which applies from the next frame on."""
    width, height = size = get_image_size(image := frame.read_image())
    box = clip_boxes(np.array(request.box), size)
    if compute_box_sizes(box).min() < MIN_BOX_SIDE:
        raise BarreleyeError(
            f"box must span at least {MIN_BOX_SIDE:g} pixels each way in the {width}x{height} frame"
        )
    polygon = None if request.polygon is None else np.clip(request.polygon, 0, size)
    if polygon is not None and not shapely.intersects(
        shapely.MultiPoint(polygon).envelope, shapely.box(*box)
    ):
        raise BarreleyeError("polygon must overlap box")
    try:
        example = Example.from_image(
            image, frame.name, request.kind, box, polygon, request.label, request.predicted
        )
    except ValidationError as error:
        raise BarreleyeError(format_validation_error(error)) from None
    if (example.kind == "object" or example.label == "taken") and example.is_featureless:
        raise BarreleyeError("the box shows too little detail to be told from empty ground")
    feedback.store.add_example(frame, example)


@router.get("/examples/{example_id}.jpg")
def get_crop(feedback: _Feedback, example_id: PathId) -> Response:
    """A correction's crop."""
    for row in feedback.store.examples:
        if row.id == example_id:
            return Response(row.example.crop, media_type="image/jpeg")
    raise HTTPException(404, f"this camera has no correction {example_id}")


@router.delete("/examples/{example_id}", status_code=204)
def revert_example(feedback: _Feedback, example_id: PathId) -> None:
    """Delete a correction."""
    feedback.store.delete_example(example_id)


@router.put("/frames/{key}/confirmation", dependencies=_NEEDS_MEDIA, status_code=204)
def confirm_frame(
    workspace: WorkspaceParameter, camera: CameraParameter, feedback: _Feedback, frame: _Frame
) -> None:
    """Store the frame's corrected objects as its complete labels."""
    objects = _correct_frame(feedback, frame, frame.read_image())
    names = list(dict.fromkeys([*_list_classes(workspace, camera), *objects.labels]))
    labels = Objects(objects.boxes, objects.classes, objects.names, outlines=objects.outlines)
    feedback.store.save_labels(frame, labels.remap_classes(names))


@router.delete("/frames/{key}/confirmation", status_code=204)
def withdraw_confirmation(feedback: _Feedback, frame: _Frame) -> None:
    """Delete the frame's labels."""
    feedback.store.save_labels(frame, None)


@router.get("/confirmed")
def list_confirmed_frames(feedback: _Feedback) -> list[Record]:
    """Each confirmed frame's number of errors without feedback, and its errors with it."""
    records = []
    for frame in feedback.store.iter_confirmed_frames():
        before, after = (
            find_errors(frame.to_labeled_frame(), feedback.conf, feedback.rules, examples)
            for examples in (None, feedback.get_example_set())
        )
        errors = [
            {"kind": kind, "label": row["label"], "box": row["box"]}
            for kind, objects in after._asdict().items()
            for row in serialize_objects(objects)
        ]
        record = {"key": frame.key, "time": frame.timestamp, "errors_before": before.error_count}
        records.append(record | {"errors": errors})
    return records


@router.get("/coco.zip")
def export_coco(feedback: _Feedback) -> Response:
    """The confirmed frames and their labels."""
    with tempfile.TemporaryDirectory() as temp_directory:
        feedback.store.export_coco(directory := Path(temp_directory, "frames"))
        content = Path(shutil.make_archive(str(directory), "zip", directory)).read_bytes()
    headers = {"content-disposition": 'attachment; filename="confirmed-frames.zip"'}
    return Response(content, media_type="application/zip", headers=headers)
