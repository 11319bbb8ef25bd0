"""The live views as JPEG and MJPEG, for other programs. Nothing is rendered without a client."""

import asyncio
import base64
from collections.abc import AsyncIterator
from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Request
from fastapi.responses import Response, StreamingResponse
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from barreleye.errors import redact_value
from barreleye.service.dependencies import ImageWidth
from barreleye.service.previews import ViewName

_POLL_SECONDS = 0.02
_OFFLINE_STATES = ("connecting", "down", "refused", "ended")
_BOUNDARY = "frame"

router = APIRouter()


class _View:
    """One client's view, from the query parameters."""

    def __init__(
        self,
        request: Request,
        camera: str = "",
        view: ViewName | Literal["ground"] = "fisheye",
        width: ImageWidth = 1280,
    ) -> None:
        self._service, self._view, self._width = request.app.state.service, view, width
        self._camera = self._service.cameras.get(camera)
        self._frame_id: str | None = None
        if self._camera is None and view != "ground":
            raise HTTPException(404, f"unknown camera {redact_value(camera)!r}")

    def render_next_frame(self) -> bytes | None:
        """Return the latest frame as a JPEG; None if it is not new, or the camera is offline."""
        record = None
        if self._view == "ground":
            record = self._service.get_ground_image(self._width, self._frame_id)
        elif self._camera.state not in _OFFLINE_STATES:
            latest = self._camera.latest
            if latest and latest[0] != self._frame_id:
                record = self._camera.views.render(*latest, self._view, self._width, overlay=False)
        if record is None:
            return None
        self._frame_id = record["id"]
        return base64.b64decode(record["image"].partition(",")[2])


@router.get("/api/view.jpg")
def get_view_image(view: Annotated[_View, Depends()]) -> Response:
    """A view's latest frame; 503 while the camera is offline."""
    if (jpeg := view.render_next_frame()) is None:
        raise HTTPException(503, "the view has no live frame")
    return Response(jpeg, media_type="image/jpeg")


@router.get("/api/view.mjpg")
def stream_view(request: Request, view: Annotated[_View, Depends()]) -> Response:
    """A view as an MJPEG stream. A slow client skips frames."""

    # A stalled client suspends this coroutine at `yield`, where it holds no thread and no lock.
    async def iter_parts() -> AsyncIterator[bytes]:
        yield f"--{_BOUNDARY}\r\n".encode()
        while not await request.is_disconnected():
            if jpeg := await run_in_threadpool(view.render_next_frame):
                headers = f"Content-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
                # A browser shows a part only once it has received the boundary after it.
                yield headers.encode() + jpeg + f"\r\n--{_BOUNDARY}\r\n".encode()
            await asyncio.sleep(_POLL_SECONDS)

    media_type = f"multipart/x-mixed-replace; boundary={_BOUNDARY}"
    return StreamingResponse(iter_parts(), media_type=media_type)
