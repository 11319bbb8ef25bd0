"""Draw a camera's calibration on one of its frames."""

from collections.abc import Sequence

import numpy as np

from barreleye.camera.camera import Camera
from barreleye.camera.pose import convert_angles_to_rays
from barreleye.camera.views import StereographicView, View
from barreleye.geometry.rays import get_ray_directions
from barreleye.media.drawing import Color, draw_lines, draw_text

_RING_COLOR, _HORIZON_COLOR, _VERTICAL_COLOR = (255, 255, 255), (255, 70, 70), (255, 220, 40)
_STRIP_COLOR, _POLE_VIEW_COLOR = (60, 200, 255), (60, 255, 110)


def draw_camera(image: np.ndarray, camera: Camera, views: Sequence[View]) -> np.ndarray:
    """Return a copy of the (H, W, 3) RGB `image` with the calibration of `camera` drawn on it.

    The overlay has rings every 15 degrees from the optical axis, the horizon, world verticals, the
    borders of `views`, and the mask.
    """
    canvas = image.copy()
    if camera.mask is not None:
        canvas[camera.mask] //= 3

    def draw_curve(rays: np.ndarray, color: Color) -> np.ndarray:
        pixels, visible = camera.project(rays)
        crosses_seam = np.linalg.norm(np.diff(pixels, axis=0), axis=1) > min(camera.size) / 8
        runs = np.split(
            np.arange(len(visible)), np.flatnonzero(np.diff(visible) | crosses_seam) + 1
        )
        draw_lines(canvas, [pixels[run] for run in runs if visible[run[0]]], color)
        return pixels[visible]

    for view in views:
        if not view.mirrored:
            draw_curve(
                view.to_rays(view.sample_border(360).reshape(-1, 2)),
                _POLE_VIEW_COLOR if isinstance(view, StereographicView) else _STRIP_COLOR,
            )
    for azimuth in np.radians(np.arange(0, 360, 30)):
        draw_curve(convert_angles_to_rays(azimuth, np.radians(np.arange(-90, 91))), _VERTICAL_COLOR)
    unit_circle = np.vstack([get_ray_directions(360), get_ray_directions(360)[:1]])
    for degrees in range(15, min(int(np.degrees(camera.lens.max_angle)) + 1, 180), 15):
        angle = np.radians(degrees)
        ring = np.c_[unit_circle * np.sin(angle), np.full(len(unit_circle), np.cos(angle))]
        for label_position in draw_curve(ring @ camera.pose.world_from_camera.T, _RING_COLOR)[:1]:
            draw_text(canvas, str(degrees), label_position, _RING_COLOR)
    draw_curve(convert_angles_to_rays(np.radians(np.arange(361)), np.zeros(1)), _HORIZON_COLOR)
    legend = {
        "degrees off axis": _RING_COLOR,
        "horizon": _HORIZON_COLOR,
        "plumb lines": _VERTICAL_COLOR,
    }
    legend |= {"strips": _STRIP_COLOR, "pole views": _POLE_VIEW_COLOR}
    for row, (name, color) in enumerate(legend.items()):
        draw_text(canvas, name, (0, len(canvas) - row * max(16, max(canvas.shape) / 70)), color)
    return canvas
