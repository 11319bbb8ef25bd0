"""Time and memory of the tracker and counters: python benchmarks/tracking_speed.py [FRAMES]

Each frame of a pole-mounted camera has 50 vehicle polygons: 20 parked in bays, and 30 that drive
through 4 lines and 4 zones and are then replaced. 1 in 20 objects is missed, and 1 in 50 detections
is a false positive.
"""

import resource
import sys
import time

import numpy as np
import shapely

from barreleye import FrameResult, Objects
from barreleye.analytics.analyzer import CameraAnalyzer
from barreleye.analytics.lookahead import LookAhead
from barreleye.camera.camera import Camera
from barreleye.camera.config import CameraConfig
from barreleye.camera.models import Ideal
from barreleye.camera.pose import Pose
from barreleye.geometry.rays import get_ray_directions

FRAME_RATE, PERIOD, SIZE = 10, 200, (1280, 1280)
CAMERA = Camera(
    Ideal.from_circle((640, 640, 630, 630), 185, SIZE), Pose(pitch=90, position=(0, 0, 9))
)
PARKED = np.array([(x, y) for x in np.arange(-27, 30, 6) for y in (-15, 15)])
CORNERS = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)])


def project_ground(points):
    """Project (..., 2) ground positions, in meters, to pixels."""
    return CAMERA.project(np.concatenate([points, 0 * points[..., :1] - 9], axis=-1))[0]


def simulate_detections(frame, rng):
    lanes, slots = np.divmod(np.arange(30), 5)
    x = ((frame / PERIOD + slots / 5 + lanes / 17) % 1 - 0.5) * 80 * (-1) ** lanes
    centers = np.vstack([PARKED, np.c_[x, 3.5 * lanes - 9]]) + rng.normal(0, 0.1, (50, 2))
    centers = np.vstack([centers[rng.random(50) > 0.05], rng.uniform(-30, 30, (1, 2))])
    polygons = shapely.polygons(
        project_ground(centers[:, None] + get_ray_directions(32) * (2.2, 1))
    )
    scores = rng.uniform(0.3, 0.9, len(centers))
    return Objects(shapely.bounds(polygons), [0] * len(centers), ["car"], scores, polygons)


def main(frame_count=10_000):
    line_positions = (-18, -6, 6, 18)
    config = CameraConfig(
        lines={
            f"l{x}": project_ground(np.array([(x, -11), (x, 0), (x, 11)])) for x in line_positions
        },
        zones={f"z{x}": project_ground(np.add((x, 0), CORNERS * (3, 11))) for x in line_positions},
        bays={
            f"b{index}": project_ground(position + CORNERS * (2.8, 1.4))
            for index, position in enumerate(PARKED)
        },
    )
    rng = np.random.default_rng(0)
    cycle = [simulate_detections(frame, rng) for frame in range(PERIOD)]
    analyzer, look_ahead = CameraAnalyzer(config), LookAhead()
    cpu_seconds, report_interval = 0.0, frame_count // 5
    for frame in range(frame_count):
        timestamp = frame / FRAME_RATE
        result = FrameResult(
            "", frame, timestamp, SIZE, cycle[frame % PERIOD], None, CAMERA, config, timestamp
        )
        start_time = time.process_time()
        tracked, _ = analyzer.update(result)
        cpu_seconds += time.process_time() - start_time
        look_ahead.push(tracked, analyzer.tracker.backfill, analyzer.time)
        if (frame + 1) % report_interval == 0:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
            print(
                f"{frame + 1:9,} frames: {1000 * cpu_seconds / report_interval:.2f} ms per frame, "
                f"peak {peak:.0f} MB"
            )
            cpu_seconds = 0.0
    crossings = sum(sum(counts.values()) for counts in analyzer.counts.values())
    print(
        f"{crossings} crossings, expected about {frame_count * 30 * len(line_positions) // PERIOD}"
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
