"""The direction of gravity for the tracker, also for detections that have no camera."""

from dataclasses import replace

from barreleye.camera.autocalibration import AutoCalibrator
from barreleye.camera.camera import Camera
from barreleye.camera.circle import Circle
from barreleye.camera.lens import Lens
from barreleye.pipeline.results import FrameResult
from barreleye.progress import log


def resolve_oriented_camera(result: FrameResult, should_log: bool) -> Camera:
    """Return the frame's camera if its tilt is known, or else an assumed one."""
    camera, config, (width, height) = result.camera, result.config, result.size
    has_explicit_tilt = config.has_tilt or config.mount
    if camera and (
        has_explicit_tilt or camera.pose.pitch or camera.pose.roll or camera.lens.has_seam
    ):
        return camera
    if not has_explicit_tilt:
        config = replace(config, mount="ceiling")
        if should_log:
            log.info("%s: the mount is not known; tracking as for a ceiling camera.", result.source)
    circle = Circle(width / 2, height / 2, max(result.size) / 2, max(result.size) / 2)
    assumed = AutoCalibrator(config, result.size, circle, None, 1).camera
    if camera or isinstance(config.lens, Lens):
        return replace(camera or assumed, pose=assumed.pose)
    # The circle is a guess, so the lens must reach the frame's corners too.
    return replace(assumed, lens=assumed.lens.model_copy(update={"fov": 300}))
