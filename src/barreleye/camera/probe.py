"""Run a detector on views of a frame, to collect evidence for auto-calibration."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from barreleye.camera.camera import Camera
from barreleye.camera.edges import normalize_vectors
from barreleye.camera.resampling import Pyramid, Resampler
from barreleye.camera.views import View
from barreleye.geometry.boxes import compute_box_centers, compute_box_sizes
from barreleye.geometry.letterbox import Size
from barreleye.structures import Objects

_MIN_SCORE = 0.2


class ProbeDetections(NamedTuple):
    """The N detections of one view, with their class `groups`.

    `rays` point to the box centers, and `ups` are the view's up directions there. Both are (N, 3)
    unit vectors in camera axes. `box_sizes` are (width, height) in view pixels, and `angular_sizes`
    the square roots of the boxes' areas, in radians.
    """

    rays: np.ndarray
    ups: np.ndarray
    box_sizes: np.ndarray
    angular_sizes: np.ndarray
    scores: np.ndarray
    groups: np.ndarray


class Probe(NamedTuple):
    """A detector for auto-calibration.

    `detect` takes RGB images and a minimum score, and returns objects labeled with their class
    groups. `max_aspect` and `input_size` are its input constraints, as in `plan_views`.
    """

    detect: Callable[[Sequence[np.ndarray], float], list[Objects]]
    max_aspect: float | None = None
    input_size: Size | None = None

    def detect_in_view(self, pyramid: Pyramid, view: View, camera: Camera) -> ProbeDetections:
        """Render `view` from a frame of `camera`, and return its visible detections."""
        view_image = Resampler(camera, view.size, view.to_rays)(pyramid)
        return self.detect_in_image(view_image, view, camera)

    def detect_in_image(
        self, view_image: np.ndarray, view: View, camera: Camera
    ) -> ProbeDetections:
        """Return the detections in `view_image`, a rendered `view`, that are not masked."""
        [objects] = self.detect([view_image], _MIN_SCORE)
        centers, to_camera = compute_box_centers(objects.boxes), camera.pose.world_from_camera
        rays, box_sizes = view.to_rays(centers), compute_box_sizes(objects.boxes)
        pixel_steps = view.to_rays(centers - (0, 1)) - rays
        columns = (
            rays @ to_camera,
            normalize_vectors(pixel_steps) @ to_camera,
            box_sizes,
            np.sqrt(box_sizes.prod(axis=1)) * np.linalg.norm(pixel_steps, axis=1),
            objects.scores,
            np.array(objects.labels, str),
        )
        keep_mask = camera.is_visible(rays) & (box_sizes > 0).all(axis=1)
        return ProbeDetections(*(column[keep_mask] for column in columns))
