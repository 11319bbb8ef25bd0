"""The HTTP routes of live cameras, which only `serve` has."""

from typing import Annotated, Literal

from fastapi import APIRouter, Depends, Query, Request
from fastapi.responses import JSONResponse, Response
from prometheus_client.exposition import choose_encoder
from pydantic import Field
from starlette.exceptions import HTTPException

from barreleye.errors import redact_value
from barreleye.service.dependencies import MAX_ID, ImageWidth, PathId
from barreleye.service.live_camera import LiveCamera
from barreleye.service.previews import ViewName
from barreleye.service.rig_file import Drawing
from barreleye.service.service import Service
from barreleye.structures.spec import Strict

MAX_EVENTS = 1000

# FastAPI runs these synchronous endpoints on worker threads, so one does not block another.
router = APIRouter()


class OccupancyCorrection(Strict):
    """The true occupancy of a site."""

    occupancy: int = Field(ge=0, le=1_000_000, strict=True)


def _get_service(request: Request) -> Service:
    return request.app.state.service


_Service = Annotated[Service, Depends(_get_service)]


def _get_camera(service: _Service, camera: str = "") -> LiveCamera:
    if camera not in service.cameras:
        raise HTTPException(404, f"unknown camera {redact_value(camera)!r}")
    return service.cameras[camera]


_Camera = Annotated[LiveCamera, Depends(_get_camera)]
_EventId = Annotated[int | None, Query(ge=0, le=MAX_ID)]


@router.get("/healthz")
def get_health(service: _Service) -> Response:
    """503 if the server is failing. An offline camera or broker does not count."""
    is_healthy = service.is_healthy()
    return JSONResponse({"status": "ok" if is_healthy else "failing"}, 200 if is_healthy else 503)


@router.get("/metrics")
def get_metrics(request: Request) -> Response:
    """Prometheus metrics."""
    encode, content_type = choose_encoder(request.headers.get("accept", ""))
    return Response(encode(request.app.state.metrics), headers={"content-type": content_type})


@router.get("/api/status")
def get_status(service: _Service, request: Request) -> Response:
    """Cameras, sites, active alerts and outputs."""
    return JSONResponse(service.get_status() | {"requires_token": request.app.state.requires_token})


@router.get("/api/cameras")
def list_cameras(service: _Service) -> Response:
    """Each camera's state and counts."""
    return JSONResponse(service.get_status()["cameras"])


@router.get("/api/frame")
def get_frame(
    service: _Service,
    camera: str = "",
    view: ViewName | Literal["ground"] = "fisheye",
    width: ImageWidth = 1280,
    after: str | None = None,
) -> Response:
    """The latest frame with its objects and shapes; 204 if its id is still `after`."""
    if view == "ground":
        record = service.get_ground_image(width, after)
    elif (latest := (live_camera := _get_camera(service, camera)).latest) and latest[0] != after:
        record = live_camera.views.render(*latest, view, width)
    else:
        record = None
    return JSONResponse(record) if record else Response(status_code=204)


@router.get("/api/events")
def list_events(
    service: _Service,
    limit: Annotated[int, Query(ge=0, le=MAX_EVENTS)] = 100,
    after: _EventId = None,
    before: _EventId = None,
    camera: str | None = None,
    event: str | None = None,
) -> Response:
    """The newest events first; with `after`, those that follow that id, in ascending order."""
    return JSONResponse(service.list_events(limit, after, before, camera, event))


@router.get("/api/events/{event_id}.jpg")
def get_snapshot(service: _Service, event_id: PathId) -> Response:
    """An event's snapshot."""
    if (jpeg := service.read_snapshot(event_id)) is None:
        raise HTTPException(404, f"event {event_id} has no snapshot")
    return Response(jpeg, media_type="image/jpeg")


@router.get("/api/counts")
def get_counts(
    service: _Service,
    period: Annotated[Literal["hour", "day", "week"], Query(alias="range")] = "hour",
    width: ImageWidth = 0,
) -> Response:
    """The data of the charts and, with a `width` in pixels, their markup."""
    return JSONResponse(service.get_history(period, width))


@router.get("/api/drawing")
def get_drawing(service: _Service, camera: _Camera) -> Response:
    """A camera's lines, zones, bays, mask and alerts."""
    return JSONResponse(service.get_drawing(camera))


@router.put("/api/drawing")
def save_drawing(service: _Service, camera: _Camera, drawing: Drawing) -> Response:
    """Save a drawing; 409 if its `version` is out of date."""
    service.save_drawing(camera, drawing)
    return JSONResponse(service.get_drawing(camera))


@router.post("/api/confirm", status_code=204)
def confirm_view(service: _Service, camera: _Camera) -> None:
    """Resume counting on a camera that has moved."""
    service.confirm_view(camera)


@router.put("/api/site")
def set_occupancy(service: _Service, correction: OccupancyCorrection, site: str = "") -> Response:
    """Set a site's occupancy."""
    if site not in service.site_names:
        raise HTTPException(404, f"unknown site {redact_value(site)!r}")
    service.set_site_occupancy(site, correction.occupancy)
    return JSONResponse({"name": site, "occupancy": correction.occupancy})
