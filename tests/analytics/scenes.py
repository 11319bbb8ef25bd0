"""Synthetic scenes with ground truth: solids that move on the ground, seen through a lens."""

from dataclasses import dataclass

import cv2
import numpy as np
import shapely

from barreleye import FrameResult, Objects
from barreleye.analytics.analyzer import CameraAnalyzer
from barreleye.camera.config import CameraConfig

SIZES = {"person": (0.45, 0.45, 1.7), "car": (4.4, 1.8, 1.5), "truck": (5.5, 2.0, 2.6)}
_AROUND = np.linspace(0, 2 * np.pi, 16, endpoint=False)
_FOOTPRINT = np.c_[np.cos(_AROUND), np.sin(_AROUND)]
_FOOTPRINT /= (_FOOTPRINT**4).sum(axis=1, keepdims=True) ** 0.25  # a rounded square


@dataclass
class MovingObject:
    """An object that follows `waypoints`, rows of (time, x, y), and exists only between them."""

    label: str
    waypoints: list
    heading: float = 0.0  # degrees
    hidden: tuple = ()  # pairs of times between which the detector misses it

    def get_position(self, time):
        times, x, y = np.transpose(self.waypoints)
        return np.array([np.interp(time, times, x), np.interp(time, times, y)])

    def project_polygon(self, camera, time):
        """Return the silhouette in pixels at `time`, or None if the object is not visible."""
        is_present = self.waypoints[0][0] <= time <= self.waypoints[-1][0]
        if not is_present or any(start < time < end for start, end in self.hidden):
            return None
        length, width, height = SIZES[self.label]
        cos, sin = np.cos(np.radians(self.heading)), np.sin(np.radians(self.heading))
        ring = self.get_position(time) + _FOOTPRINT * (length / 2, width / 2) @ [
            [cos, sin],
            [-sin, cos],
        ]
        points = np.vstack([np.c_[ring, np.full(16, z)] for z in (0, height / 2, height)])
        pixels = camera.project_polygons((points - camera.pose.position)[None])[0]
        return shapely.convex_hull(shapely.multipoints(pixels))


def project_ground_points(camera, points):
    """Return the (N, 2) pixel coordinates of (N, 2) ground `points` in meters."""
    return camera.project(np.c_[points, np.zeros(len(points))] - camera.pose.position)[0]


def make_rectangle(x0, y0, x1, y1):
    return [(x0, y0), (x1, y0), (x1, y1), (x0, y1)]


def make_config(camera, name=None, **layout):
    """Return a `CameraConfig` whose `layout` (lines, zones and bays) is given in meters."""
    drawn = {
        kind: {
            key: project_ground_points(camera, _densify_polygon(points))
            for key, points in shapes.items()
        }
        for kind, shapes in layout.items()
    }
    return CameraConfig(name, lens=camera.lens, pose=camera.pose, **drawn)


def _densify_polygon(points):
    """Add vertices, since a straight edge on the ground is a curve in the image."""
    if len(points) < 3:
        return points
    return shapely.get_coordinates(shapely.linearrings(points).segmentize(3))[:-1]


def simulate_detections(
    camera, config, moving_objects, times, jitter=0.03, max_distance=np.inf, source="clip.mp4"
):
    """Yield a `FrameResult` for each time. `jitter` is noise in object widths."""
    rng = np.random.default_rng(0)
    for number, time in enumerate(times):
        near = [
            m
            for m in moving_objects
            if np.hypot(*m.get_position(time) - camera.pose.position[:2]) < max_distance
        ]
        visible = [(m.label, shape) for m in near if (shape := m.project_polygon(camera, time))]
        shapes = [
            shapely.transform(shape, lambda points, shift=shift: points + shift)
            for _, shape in visible
            for shift in [rng.normal(0, jitter * shapely.minimum_width(shape).length, 2)]
        ]
        classes = [list(SIZES).index(label) for label, _ in visible]
        boxes = np.reshape([shape.bounds for shape in shapes], (-1, 4))
        objects = Objects(boxes, classes, list(SIZES), [0.8] * len(visible), shapes)
        yield FrameResult(source, number, time, camera.size, objects, None, camera, config, time)


def run_scene(camera, moving_objects, seconds, rate=5, **layout):
    """Track a scene at `rate` frames per second; return its events and its tracked frames."""
    config = make_config(camera, **layout)
    analyzer = CameraAnalyzer(config)
    times = np.arange(0, seconds, 1 / rate)
    steps = [
        analyzer.update(frame)
        for frame in simulate_detections(camera, config, moving_objects, times)
    ]
    events = [event for _, new in steps for event in new] + analyzer.finish()
    return events, [tracked for tracked, _ in steps]


def get_track_ids(tracked):
    return {track for frame in tracked for track in frame.objects.tracks.tolist()}


def render_frame(camera, moving_objects, time, max_distance=np.inf):
    """Render the objects within `max_distance` meters in white on a dark background."""
    image = np.full((*camera.size[::-1], 3), 50, np.uint8)
    for moving_object in moving_objects:
        near = np.hypot(*moving_object.get_position(time) - camera.pose.position[:2]) < max_distance
        if near and (shape := moving_object.project_polygon(camera, time)):
            points = np.rint((shapely.get_coordinates(shape) - 0.5) * 16).astype(np.int32)
            cv2.fillPoly(image, [points], (255, 255, 255), shift=4)
    return image


def find_cars(image):
    """Detect the white objects of `render_frame` as boxes, with no polygons."""
    stats = cv2.connectedComponentsWithStats((image[..., 1] > 160).astype(np.uint8))[2]
    boxes = [(x, y, x + width, y + height) for x, y, width, height, area in stats[1:] if area > 20]
    return Objects(boxes, [0] * len(boxes), ["car"], [0.9] * len(boxes))
