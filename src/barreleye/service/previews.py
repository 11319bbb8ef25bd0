"""Live previews of a camera, with their polygons as data."""

import base64
import threading
from collections.abc import Callable, Iterator
from typing import Literal

import cv2
import numpy as np
import shapely

from barreleye.analytics.events import Record
from barreleye.camera.camera import Camera
from barreleye.camera.projections import Projection, plan_projection
from barreleye.geometry.letterbox import Size, resize_image
from barreleye.geometry.polygons import get_polygon_parts
from barreleye.media.drawing import get_class_color
from barreleye.pipeline.results import FrameResult

ViewName = Literal["fisheye", "panorama", "double", "birdseye"]

_JPEG_QUALITY = 75
_WIDTHS = (480, 640, 960, 1280, 1920, 2560)  # few widths, so that clients share cached images
_CACHE_SIZE = 8  # projections and rendered frames for each camera
_MIN_ASPECT_TO_FOLD = 2.5


def encode_jpeg(image: np.ndarray) -> bytes:
    bgr = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    return cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, _JPEG_QUALITY])[1].tobytes()


def _quantize_size(size: Size, width: int) -> Size:
    width = min(size[0], next((step for step in _WIDTHS if step >= width), _WIDTHS[-1]))
    return width, max(2, round(size[1] * width / size[0]))


def encode_preview(id: str, image: np.ndarray, width: int) -> Record:
    """Return the JSON record of an RGB `image`, as a JPEG about `width` pixels wide."""
    size = image.shape[1], image.shape[0]
    jpeg = encode_jpeg(resize_image(image, _quantize_size(size, width)))
    data_url = f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
    return {"id": id, "size": size, "image": data_url, "objects": [], "shapes": []}


class LiveViews:
    """Renders one camera's previews on demand, and caches them.

    `upright` returns the lens and pose with which a frame is dewarped.
    """

    def __init__(self, upright: Callable[[FrameResult], Camera]) -> None:
        self._upright, self._lock = upright, threading.Lock()
        self._projections: dict[tuple, Projection] = {}
        self._rendered: dict[tuple, Record] = {}
        self._shape_records: dict[tuple, list[Record]] = {}

    def get_upright_camera(self, result: FrameResult) -> Camera:
        with self._lock:
            return self._upright(result)

    def render(
        self, id: str, result: FrameResult, view: ViewName, width: int, overlay: bool = True
    ) -> Record:
        """Return the record of `encode_preview`; with `overlay`, its objects and shapes too."""
        key = (id, view, _quantize_size((_WIDTHS[-1], 1), width)[0], overlay)
        with self._lock:
            return _get_cached(self._rendered, key, lambda: self._render(result, *key))

    def _render(
        self, result: FrameResult, id: str, view: ViewName, width: int, overlay: bool
    ) -> Record:
        assert result.image is not None
        image, projection = result.image, None
        if view != "fisheye":
            key = (self._upright(result), view, width)
            projection = _get_cached(self._projections, key, lambda: _plan_preview_projection(*key))
            image = projection(image)
        record = encode_preview(id, image, width)
        if overlay:
            record["objects"] = list(_iter_object_records(result, projection))
            record["shapes"] = _get_cached(
                self._shape_records,
                (result.config, result.size, projection),
                lambda: list(_iter_shape_records(result, projection)),
            )
        return record


def _get_cached[T](cache: dict[tuple, T], key: tuple, make: Callable[[], T]) -> T:
    cache[key] = cache.pop(key) if key in cache else make()
    if len(cache) > _CACHE_SIZE:
        del cache[next(iter(cache))]
    return cache[key]


def _plan_preview_projection(camera: Camera, view: ViewName, width: int) -> Projection:
    full = plan_projection(camera, "top" if view == "birdseye" else "panorama")
    if view == "double" and full.size[0] > _MIN_ASPECT_TO_FOLD * full.size[1]:
        size = _quantize_size(plan_projection(camera, "double").size, width)
        return plan_projection(camera, "double", size=size)
    size = _quantize_size(full.size, min(width, 960) if view == "birdseye" else width)
    return plan_projection(camera, "top" if view == "birdseye" else "panorama", size=size)


def _project_polyline(points: np.ndarray, projection: Projection | None) -> tuple[list[list], bool]:
    """Project (N, 2) frame pixels. Return the pieces, longest first, and whether it is uncut."""
    if projection is None:
        return [points.round(1).tolist()], True
    step = max(projection.camera.size) / 100
    dense = shapely.get_coordinates(shapely.segmentize(shapely.linestrings(points), step))
    projected = projection.from_fisheye(dense)
    is_continuous = np.linalg.norm(np.diff(projected, axis=0), axis=1) < projection.size[0] / 4
    pieces = [
        piece for piece in np.split(projected, np.flatnonzero(~is_continuous) + 1) if len(piece) > 1
    ]
    pieces.sort(key=len, reverse=True)
    return [piece.round(1).tolist() for piece in pieces], bool(is_continuous.all())


def _close_ring(points: np.ndarray) -> np.ndarray:
    return np.vstack([points, points[:1]])


def _iter_object_records(result: FrameResult, projection: Projection | None) -> Iterator[Record]:
    objects = result.objects
    if not len(objects):
        return
    feet = objects.data["foot"]
    feet = projection.from_fisheye(feet) if projection else feet
    shapes = shapely.simplify(objects.get_shapes(), 0.5)
    for shape, label, track, foot in zip(shapes, objects.labels, objects.tracks, feet, strict=True):
        parts = [
            _project_polyline(_close_ring(part), projection)[0] for part in get_polygon_parts(shape)
        ]
        if paths := [path for part in parts for path in part]:
            yield {
                "track": int(track),
                "label": label,
                "colour": "#{:02x}{:02x}{:02x}".format(*get_class_color(label)),
                "paths": paths,
                "foot": foot.round(1).tolist() if np.isfinite(foot).all() else None,
            }


def _iter_shape_records(result: FrameResult, projection: Projection | None) -> Iterator[Record]:
    masks = [("mask", "", points) for points in result.config.scale_mask_polygons(result.size)]
    layout = result.config.scale_layout(result.size)._asdict()
    named = [(kind, name, xy) for kind in reversed(layout) for name, xy in layout[kind].items()]
    for kind, name, points in masks + named:
        paths, whole = _project_polyline(
            points if kind == "lines" else _close_ring(points), projection
        )
        if paths:
            paths = [paths[0][:-1]] if whole and kind != "lines" else paths
            yield {"kind": kind, "name": name, "paths": paths, "whole": whole}
