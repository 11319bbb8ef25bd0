"""The parameters that the routes of `serve` and `review` share."""

from typing import Annotated

from fastapi import Depends, Path, Query, Request
from pydantic import Field
from starlette.exceptions import HTTPException

from barreleye.analytics.catalog import StoredCamera
from barreleye.errors import redact_value
from barreleye.service.workspace import Workspace

MAX_TIMESTAMP, MAX_ID = 2**36, 2**62

Timestamp = Annotated[float, Query(ge=0, le=MAX_TIMESTAMP)]
TimestampField = Annotated[float, Field(ge=0, le=MAX_TIMESTAMP)]
RowId = Annotated[int, Field(ge=0, le=MAX_ID)]
PathId = Annotated[int, Path(ge=0, le=MAX_ID)]
ImageWidth = Annotated[int, Query(ge=0, le=100_000)]


def _get_workspace(request: Request) -> Workspace:
    return request.app.state.workspace


WorkspaceParameter = Annotated[Workspace, Depends(_get_workspace)]


def _get_camera(workspace: WorkspaceParameter, camera: str = "") -> StoredCamera:
    for stored in workspace.list_cameras():
        if stored.name == camera:
            return stored
    raise HTTPException(404, f"unknown camera {redact_value(camera)!r}")


CameraParameter = Annotated[StoredCamera, Depends(_get_camera)]
