"""Figures of a camera's scene: its shapes, trajectories and heat map, and the plan of its bays."""

import base64
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import cv2
import numpy as np
import shapely
from markupsafe import Markup

from barreleye.camera.layout import Layout
from barreleye.geometry.letterbox import Size
from barreleye.reports.charts import COLORS, GAP_COLOR, render_element, render_figure, render_svg

_HEADINGS = ("right", "down", "left", "up")  # clockwise in the image
_LINE_COLOR, _INK_COLOR, _PLAN_COLOR = "#ffd23f", "#1c2430", "#eef1f5"
_UTILIZATION_COLORS = ("#eff6fb", "#c6dcef", "#8ebfe0", "#f6b57f", "#ec7f3c")  # by fifths
_PLAN_WIDTH = 1000


class Scene(NamedTuple):
    """A camera's image of `size`. `background` is a JPEG; None gives a plain plan."""

    size: Size
    layout: Layout
    background: bytes | None


def compute_inward_arrow(line: np.ndarray, length: float) -> np.ndarray:
    """Return a (5, 2) arrow polyline, `length` pixels long, that points in the `in` direction.

    `line` is an (N, 2) polyline in pixels. The arrow starts at its longest segment's midpoint.
    """
    segments = np.diff(line, axis=0)
    index = np.hypot(*segments.T).argmax()
    along = segments[index] / np.hypot(*segments[index]) * length
    shape = np.array([[0, 0], [0, 1], [-0.3, 0.65], [0, 1], [0.3, 0.65]])
    return line[index] + segments[index] / 2 + shape @ [along, [-along[1], along[0]]]


def format_points(points: np.ndarray) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in points.tolist())


def shorten_name(name: str, max_length: int = 24) -> str:
    return name if len(name) <= max_length else f"{name[: max_length - 1]}…"


def _render_image(suffix: str, data: bytes, size: Size, **attributes: object) -> Markup:
    url = f"data:image/{suffix};base64,{base64.b64encode(data).decode()}"
    box = {"width": size[0], "height": size[1], "preserveAspectRatio": "none"}
    return render_element("image", href=url, **box | attributes)


def _render_layout(scene: Scene) -> Markup:
    """Return the shapes with their names. An edge keeps them visible on any background."""
    (lines, zones, bays), unit = scene.layout, max(scene.size) / 1000
    outlines = [("polygon", points, "#fff", 1.5) for points in bays.values()]
    outlines += [("polygon", points, "#fff", 3) for points in zones.values()]
    for points in lines.values():
        arrow = compute_inward_arrow(points, 36 * unit)
        outlines += [("polyline", points, _LINE_COLOR, 4), ("polyline", arrow, _LINE_COLOR, 4)]
    parts = [
        render_element(tag, points=format_points(points), stroke=stroke, stroke_width=width * unit)
        for tag, points, color, thickness in outlines
        for stroke, width in ((_INK_COLOR, thickness + 2.5), (color, thickness))
    ]
    anchors = [(name, points.mean(axis=0)) for name, points in zones.items()]
    anchors += [(name, points[0] - (0, 14 * unit)) for name, points in lines.items()]
    for name, point in anchors:
        text = shorten_name(name)
        margin = np.array([9 * len(text), 30]) * unit
        x, y = np.clip(point, margin, scene.size - margin)
        parts.append(render_element("text", text, x=x, y=y, fill=_INK_COLOR, stroke="#fff"))
    text_style = {"font_size": 30 * unit, "font_weight": 600, "paint_order": "stroke"}
    style = {"stroke_width": 7 * unit, "stroke_linejoin": "round"}
    return render_element("g", *parts, fill="none", **style | text_style)


def render_scene(scene: Scene, id: str, paths: Sequence[np.ndarray], heat: np.ndarray) -> list:
    """Return the figures of the trajectories `paths`, each (N, 2) pixels, and of the heat map.

    `heat` has the seconds spent in each cell of a grid over the image. `id` is unique in the page.
    """
    (width, height), unit = scene.size, max(scene.size) / 1000
    layers = [render_element("rect", width=width, height=height, fill=_PLAN_COLOR)]
    if scene.background:
        layers.append(_render_image("jpeg", scene.background, scene.size, opacity=0.6))
    trajectories = []
    for path in paths:
        x, y = path[-1] - path[0]
        color = COLORS[round(np.arctan2(y, x) / (np.pi / 2)) % 4]
        trajectories += [
            render_element("polyline", points=format_points(path), fill="none", stroke=color),
            render_element("circle", cx=path[-1, 0], cy=path[-1, 1], r=4 * unit, fill=color),
        ]
    box, layout = (0, 0, width, height), _render_layout(scene)
    group = render_element("g", *trajectories, stroke_width=2.5 * unit, opacity=0.85)
    paths_image = render_svg(
        "Trajectories", box, render_element("g", *layers, id=id), group, layout
    )
    heat_layer = _render_image("png", _encode_heat_map(heat), scene.size)
    background = render_element("use", href=f"#{id}")
    heat_image = render_svg("Heat map", box, background, heat_layer, layout)
    heat_colors = [f"#{bytes(bgr[::-1]).hex()}" for bgr in _colorize(np.array([[0.1, 0.5, 1]]))[0]]
    return [
        render_figure("Trajectories, heading", paths_image, zip(_HEADINGS, COLORS, strict=False)),
        render_figure(
            "Heat map of time spent",
            heat_image,
            zip(("little", "more", "most"), heat_colors, strict=True),
        ),
    ]


def _colorize(levels: np.ndarray) -> np.ndarray:
    """Return the (H, W, 3) BGR colors of (H, W) `levels` from 0 to 1."""
    return cv2.applyColorMap((30 + 210 * levels).astype(np.uint8), cv2.COLORMAP_TURBO)


def _encode_heat_map(heat: np.ndarray) -> bytes:
    """Return a PNG. The scale is logarithmic, so parked cars do not dominate it."""
    heat = cv2.GaussianBlur(cv2.resize(heat, None, fx=2, fy=2), (0, 0), 2)
    floor = np.median(heat[heat > 1e-4]) if heat.max() > 1e-4 else 1.0
    levels = np.log1p(heat / floor) / np.log1p(max(heat.max() / floor, 1))
    pixels = np.dstack([_colorize(levels), (210 * (5 * levels).clip(0, 1)).astype(np.uint8)])
    return cv2.imencode(".png", pixels)[1].tobytes()


def render_bay_plan(bays: Mapping[str, np.ndarray], utilization: Sequence[float | None]) -> Markup:
    """Return a plan of `bays`, each (K, 2) points with y down, colored by their `utilization`.

    The plan is rotated to lie along the page, and each name is fitted along its bay.
    """
    points = np.vstack(list(bays.values()))
    rotation = np.conj(_measure_rectangle(points)[0])
    polygons = [(polygon @ [1, 1j]) * rotation / abs(rotation) for polygon in bays.values()]
    corners = np.concatenate(polygons)
    origin = complex(corners.real.min(), corners.imag.min())
    scale, parts = _PLAN_WIDTH / np.ptp(corners.real), []
    for name, polygon, fraction in zip(bays, polygons, utilization, strict=True):
        points = ((polygon - origin) * scale).view(float).reshape(-1, 2)
        color = GAP_COLOR if fraction is None else _UTILIZATION_COLORS[min(int(fraction * 5), 4)]
        attributes = {"points": format_points(points), "fill": color, "stroke": _INK_COLOR}
        parts.append(render_element("polygon", render_element("title", name), **attributes))
        (side, breadth), text = _measure_rectangle(points), shorten_name(name, 12)
        x, y = points.mean(axis=0)
        font_size = min(0.7 * breadth, 1.35 * abs(side) / len(text), 15.0)
        angle = 0 if 0.7 * font_size * len(text) < breadth else np.angle(side, deg=True)
        transform = f"translate({x:.1f},{y:.1f}) rotate({angle:.0f})"
        parts.append(
            render_element("text", text, transform=transform, font_size=font_size, dy="0.35em")
        )
    box = (-4, -4, _PLAN_WIDTH + 8, np.ptp(corners.imag) * scale + 8)
    legend = [(f"{20 * i} to {20 * i + 20}%", color) for i, color in enumerate(_UTILIZATION_COLORS)]
    legend += [("unknown", GAP_COLOR)] if None in utilization else []
    image = render_svg("Plan of the bays", box, *parts, class_="plan")
    return render_figure("Utilization of each bay", image, legend)


def _measure_rectangle(points: np.ndarray) -> tuple[complex, float]:
    """Return the long side, pointing right, and the breadth of the smallest enclosing rectangle."""
    corners = shapely.get_coordinates(shapely.oriented_envelope(shapely.multipoints(points)))
    short, long = sorted(np.diff(corners[:3] @ [1, 1j]).tolist(), key=abs)
    return (long if (long * (1 + 0.1j)).real > 0 else -long), abs(short)
