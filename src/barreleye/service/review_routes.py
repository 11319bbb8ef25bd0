"""The routes of the review screen: video with tracks, events, and corrections."""

from contextlib import suppress
from typing import Annotated, Literal

import numpy as np
from fastapi import APIRouter, Path, Query, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import StringConstraints
from starlette.exceptions import HTTPException

from barreleye.analytics.catalog import StoredCamera, read_background, read_tracked_labels
from barreleye.analytics.corrections import Action, EventKey
from barreleye.analytics.counting import DIRECTIONS, ENTER, select_arms
from barreleye.analytics.events import Record
from barreleye.analytics.recount import iter_periods
from barreleye.analytics.review_queue import (
    ReviewEvent,
    Selection,
    delete_correction,
    read_review_queue,
    save_correction,
)
from barreleye.service.clips import (
    CHUNK_SECONDS,
    encode_frame,
    read_annotations,
    read_chunk,
    read_snapshot,
)
from barreleye.service.counts_csv import iter_counts_csv
from barreleye.service.dependencies import (
    MAX_ID,
    MAX_TIMESTAMP,
    CameraParameter,
    ImageWidth,
    RowId,
    Timestamp,
    TimestampField,
    WorkspaceParameter,
)
from barreleye.service.videos import MissingVideoError
from barreleye.service.workspace import Workspace
from barreleye.structures.spec import Strict

router = APIRouter()

RequestKey = Annotated[str, Path(pattern=r"^[\w-]{1,64}$")]
_Label = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=100)]


class CorrectionRequest(Strict):
    """A correction of the event with this shape, direction, track and time, or an added event."""

    action: Action
    shape_id: RowId
    direction: Literal["in", "out", "enter"]
    time: TimestampField
    track: RowId = 0
    label: _Label | None = None
    origin_id: RowId = 0


@router.get("/api/workspace")
def get_workspace(workspace: WorkspaceParameter, request: Request) -> Response:
    """The cameras with their shapes and classes, and the period that can be reviewed."""
    history, cameras = workspace.open_history(use_cache=False), []
    for camera in history.cameras:
        start, end = history.ranges.get(camera.name, (None, None))
        query = "SELECT DISTINCT label FROM event_corrections WHERE camera_id = ?"
        labels = {label for (label,) in workspace.database.query(query, camera.id)}
        labels.update(read_tracked_labels(workspace.database, camera.id))
        arms = select_arms(camera.shapes)
        shapes = [
            {"id": s.id, "kind": s.kind, "name": s.name, "points": s.points.tolist()}
            | {"is_arm": s in arms}
            for s in camera.shapes
            if s.points is not None
        ]
        start = start and max(start, camera.tracks_start_time or start)
        cameras.append(
            {"name": camera.name, "size": camera.size, "start": start, "end": end}
            | {"shapes": shapes, "labels": sorted(labels)}
        )
    return JSONResponse(
        {
            "name": workspace.directory.absolute().name,
            "live": workspace.service is not None,
            "has_rig": history.is_live,
            "media": workspace.media,
            "dated": workspace.clock.is_dated,
            "utc_offsets": _list_utc_offsets(workspace, history.start_time, history.end_time),
            "chunk_seconds": CHUNK_SECONDS,
            "requires_token": request.app.state.requires_token,
            "cameras": cameras,
        }
    )


def _list_utc_offsets(workspace: Workspace, start: float, end: float) -> list[tuple[float, float]]:
    """Return (timestamp, seconds east of UTC) for each change of the clock's offset."""

    def get_offset(timestamp: float) -> float:
        offset = workspace.clock.to_datetime(timestamp).utcoffset()
        return offset.total_seconds() if offset else 0

    if not workspace.clock.is_dated or start > end:
        return [(0, 0)]
    offsets = [(0.0, get_offset(start))]
    for day in range(int(start) // 900 * 900, int(end) + 86_400, 86_400):
        if get_offset(day + 86_400) != offsets[-1][1]:
            times = range(day, day + 86_401, 900)
            change_time = next(t for t in times if get_offset(t) != offsets[-1][1])
            offsets.append((change_time, get_offset(change_time)))
    return offsets


@router.get("/api/review/chunk")
def get_chunk(
    workspace: WorkspaceParameter,
    camera: CameraParameter,
    start: Timestamp,
    width: ImageWidth = 1280,
) -> Response:
    """Two seconds of video as JPEG frames."""
    return JSONResponse(read_chunk(workspace, camera, start, width))


@router.get("/api/review/annotations")
def get_annotations(
    workspace: WorkspaceParameter, camera: CameraParameter, start: Timestamp
) -> Response:
    """The tracks and events of those two seconds."""
    return JSONResponse(read_annotations(workspace, camera, start))


@router.get("/api/review/background.jpg")
def get_background(workspace: WorkspaceParameter, camera: CameraParameter) -> Response:
    """The stored image of the scene."""
    return _make_jpeg_response(read_background(workspace.database, camera.id))


@router.get("/api/review/snapshot.jpg")
def get_event_snapshot(
    workspace: WorkspaceParameter,
    camera: CameraParameter,
    timestamp: Annotated[Timestamp, Query(alias="time")],
    track: Annotated[int, Query(ge=0, le=MAX_ID)],
) -> Response:
    """An image of a track at the time of its event."""
    return _make_jpeg_response(read_snapshot(workspace, camera, timestamp, track))


def _make_jpeg_response(jpeg: bytes | None) -> Response:
    return Response(jpeg, media_type="image/jpeg") if jpeg else Response(status_code=204)


@router.post("/api/review/latest")
def pin_latest_frame(
    workspace: WorkspaceParameter, camera: CameraParameter, width: ImageWidth = 1280
) -> Response:
    """A live camera's latest frame, which the server keeps for feedback on it."""
    frame = workspace.pin_latest_frame(camera)
    return JSONResponse(encode_frame(frame.timestamp, frame.image, width))


@router.get("/api/review/events")
def list_review_events(
    workspace: WorkspaceParameter,
    camera: CameraParameter,
    start: Timestamp = 0,
    end: Timestamp = MAX_TIMESTAMP,
    selection: Selection = "unreviewed",
    shape_id: int | None = None,
    order: Literal["score", "time"] = "score",
    limit: Annotated[int, Query(ge=0, le=5000)] = 100,
) -> Response:
    """Crossings and zone entries, the lowest score first, and the period's totals."""
    first, last = workspace.open_history(use_cache=False).ranges.get(camera.name, (0, 0))
    periods = iter_periods(workspace.database, camera, max(start, first), min(end, last + 1))
    queue = read_review_queue(periods, selection, shape_id, order == "time", limit)
    last_correction = workspace.database.query(
        "SELECT key, action, time FROM event_corrections WHERE camera_id = ? AND time >= ? "
        "ORDER BY id DESC LIMIT 1",
        *(camera.id, camera.archive_end or 0),
    )
    return JSONResponse(
        {
            "events": [_serialize_event(event, camera) for event in queue.events],
            "sizes": queue.selection_sizes,
            "totals": [
                {"shape_id": key[0], "direction": DIRECTIONS[key[1]], "origin_id": key[2]}
                | {"raw": queue.raw_totals[key], "corrected": queue.totals[key]}
                for key in sorted({*queue.raw_totals, *queue.totals})
            ],
            "last_correction": next(
                (dict(zip(("key", "action", "time"), row, strict=True)) for row in last_correction),
                None,
            ),
            "problem": workspace.file_error,
        }
    )


def _serialize_event(event: ReviewEvent, camera: StoredCamera) -> Record:
    names = camera.shape_names
    is_drawn = any(shape.id == event.key.shape_id for shape in camera.shapes)
    return event.key._asdict() | {
        "direction": DIRECTIONS[event.key.direction],
        "name": names[event.key.shape_id],
        "from": names.get(event.origin_id),
        "status": event.status if is_drawn else "orphaned",
        "label": event.label,
        "raw_label": event.raw_label,
        "score": round(event.score, 3),
        "foot": event.position and np.round(event.position, 1).tolist(),
        "is_contradictory": event.is_contradictory,
        "history": [{"key": c.key, "action": c.action, "label": c.label} for c in event.history],
    }


@router.put("/api/review/corrections/{key}", status_code=204)
def put_correction(
    workspace: WorkspaceParameter, camera: CameraParameter, key: RequestKey, body: CorrectionRequest
) -> None:
    """Store a correction. `key` is the client's own, so that a repeated request adds nothing."""
    if body.label and not body.label.isprintable():
        raise HTTPException(400, "label must be one line of printable text")
    event = EventKey(body.shape_id, DIRECTIONS.index(body.direction), body.track, body.time)
    frame_index, origin_id = 0, body.origin_id if event.direction == ENTER else 0
    if body.action == "add":
        event = event._replace(time=round(body.time, 3))
        with suppress(MissingVideoError):
            frame_index = workspace.read_frame(camera, event.time).frame_index
    with workspace.edit_lock:
        save_correction(
            workspace.database, camera, key, body.action, event, body.label, origin_id, frame_index
        )
        workspace.mark_edited()


@router.delete("/api/review/corrections/{key}", status_code=204)
def undo_correction(
    workspace: WorkspaceParameter, camera: CameraParameter, key: RequestKey
) -> None:
    """Undo a correction."""
    with workspace.edit_lock:
        delete_correction(workspace.database, camera, key)
        workspace.mark_edited()


@router.get("/api/counts.csv")
def get_counts_csv(
    workspace: WorkspaceParameter, since: Timestamp = 0, until: Timestamp = 0
) -> Response:
    """The counts of the intervals that start between two Unix times."""
    history, is_running = workspace.open_history(), workspace.service is not None
    lines = iter_counts_csv(history, workspace.interval, since, until, is_running)
    headers = {"content-disposition": 'attachment; filename="counts.csv"'}
    return StreamingResponse(lines, media_type="text/csv", headers=headers)
