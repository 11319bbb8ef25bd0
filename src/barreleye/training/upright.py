"""Training in the upright view: the camera of each image, and dewarped windows."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import shapely
from pydantic import BaseModel

from barreleye import limits
from barreleye.camera.calibration import Calibration, read_calibration
from barreleye.camera.camera import Camera
from barreleye.camera.config import CameraConfig
from barreleye.camera.models import AnyLens
from barreleye.camera.pose import Pose, convert_rays_to_angles
from barreleye.camera.resampling import Pyramid, Resampler
from barreleye.camera.views import MercatorView, StereographicView, View, plan_views
from barreleye.errors import BarreleyeError
from barreleye.files import read_json, write_file
from barreleye.geometry.boxes import compute_box_centers, compute_box_sizes
from barreleye.media.images import read_image
from barreleye.pipeline.camera_pipeline import CameraPipeline
from barreleye.pipeline.detector import Detector
from barreleye.progress import create_progress_bar
from barreleye.structures import Objects, Sample
from barreleye.training.augmentation import (
    OBJECT_CROP_PROBABILITY,
    crop_labels,
    jitter_color,
    sample_linear_transform,
)
from barreleye.training.recipe import AugmentationConfig

DATASET_CAMERA_FILE = "barreleye-cameras.json"  # `adapt` writes it beside its labels
WINDOWS_PER_IMAGE = 4  # in one epoch
WINDOW_FRACTION = 0.6  # side of a window, relative to `image_size`
_MIN_SIDE = 6.0  # pixels: a smaller object is left to the finer views, and ignored in this one
_EDGE_STEP = 8.0  # pixels between a polygon's vertices: straight edges map to curves


class UnknownCameraError(BarreleyeError):
    """`missing` maps "lens" or "mount" to the reason why it cannot be estimated."""

    def __init__(self, image_path: Path, missing: dict[str, str]) -> None:
        reasons = ", and ".join(missing.values())
        super().__init__(f"{image_path}: cannot estimate its camera: {reasons}")
        self.missing = missing


class _StoredCameras(BaseModel):
    cameras: list[list[tuple[AnyLens, Pose]]]  # each with its one or two `parts`
    frames: dict[str, int]  # from an image's fingerprint to its camera's index


class ImageCameras:
    """The camera of each labeled image, auto-calibrated as `detect` would, and then fixed.

    `detector` is in the upright view. An image's calibration file is used if no option
    or rig describes its camera.
    """

    def __init__(self, detector: Detector) -> None:
        self._assigned: dict[str, CameraConfig] = {}  # filled as samples are read
        self._detector = detector.replace(assigned=self._assigned)
        self._configs: dict[Calibration, CameraConfig] = {}
        self._pipelines: dict[CameraPipeline, Sample] = {}  # with the first sample of each
        self.by_fingerprint: dict[str, Camera] = {}

    def __getitem__(self, sample: Sample) -> Camera:
        self.calibrate([sample])
        return self.by_fingerprint[sample.fingerprint]

    def calibrate(self, samples: Sequence[Sample], deadline: float = math.inf) -> None:
        """Estimate the cameras from all `samples` together. Unreadable images get no camera."""
        pipelines: dict[Sample, CameraPipeline] = {}
        new_samples = [
            sample for sample in samples if sample.fingerprint not in self.by_fingerprint
        ]
        with create_progress_bar("Calibrating", len(new_samples)) as bar:
            for sample in new_samples:
                bar.update()
                try:
                    image = read_image(sample.path)
                except BarreleyeError:  # reported when the image is trained or validated on
                    continue
                self._assign_calibration(sample)
                pipelines[sample] = self._detector.get_pipeline(image, str(sample.path))
                pipelines[sample].calibrate(image)
                if time.monotonic() > deadline:
                    break
        for sample, pipeline in pipelines.items():
            assert pipeline.camera is not None
            self.by_fingerprint[sample.fingerprint] = _remove_mask(pipeline.camera)
            self._pipelines.setdefault(pipeline, sample)

    def _assign_calibration(self, sample: Sample) -> None:
        detector = self._detector
        if sample.calibration and not any(
            c.has_explicit_geometry or c.name for c in detector.cameras
        ):
            calibration = read_calibration(sample.calibration)
            config = CameraConfig(
                lens=calibration.lens, origin=str(sample.calibration), pose=calibration.pose
            )
            self._assigned[str(sample.path)] = self._configs.setdefault(calibration, config)

    def require_known(self) -> None:
        """Reject a lens or tilt that was not measured, since the weights would learn the error."""
        for pipeline, sample in self._pipelines.items():
            calibrator, config, missing = pipeline.calibrator, pipeline.config, {}
            assert calibrator is not None
            if config.lens is None and calibrator.circle is None:
                missing["lens"] = "it shows no image circle"
            if config.mount is None and calibrator.is_guess:
                missing["mount"] = "it has too little evidence of the up direction"
            if missing:
                raise UnknownCameraError(sample.path, missing)

    def log_estimates(self) -> None:
        for pipeline in self._pipelines:
            assert pipeline.calibrator is not None
            pipeline.calibrator.log_estimate(pipeline.name)

    def read(self, path: Path, samples: Sequence[Sample]) -> None:
        try:
            stored = _StoredCameras.model_validate(read_json(path, limits.LABEL_FILE_BYTES))
            cameras = [
                Camera(*first, second=Camera(*rest[0]) if rest else None)
                for first, *rest in stored.cameras
            ]
            for sample in samples:
                if (key := sample.get_stored_fingerprint(stored.frames)) in stored.frames:
                    self.by_fingerprint[sample.fingerprint] = cameras[stored.frames[key]]
        except ValueError, IndexError:
            raise BarreleyeError(f"{path}: invalid camera file") from None


def write_cameras(path: Path, by_fingerprint: Mapping[str, Camera]) -> None:
    """Write the file that `ImageCameras.read` reads."""
    indices = {camera: index for index, camera in enumerate(dict.fromkeys(by_fingerprint.values()))}
    stored = {
        "cameras": [[(part.lens, part.pose) for part in camera.parts] for camera in indices],
        "frames": {key: indices[camera] for key, camera in by_fingerprint.items()},
    }
    write_file(path, _StoredCameras.model_validate(stored).model_dump_json())


def render_upright_window(
    image: np.ndarray,
    objects: Objects,
    camera: Camera,
    size: int,
    side: int,
    config: AugmentationConfig,
    rng: np.random.Generator,
    weights_by_size: bool = False,
) -> tuple[np.ndarray, Objects]:
    """Return a random augmented (side, side, 3) window of an upright view, and its labels.

    `size` scales the views, as in `detect`. Dewarping and augmentation are one resampling.
    With `weights_by_size`, the few large objects near the camera are shown more often.
    """
    if camera.second:
        part = int(rng.integers(2))
        objects = objects[camera.get_part_indices(compute_box_centers(objects.boxes)) == part]
        camera = camera.parts[part]
    boxes = objects.boxes[~objects.ignore]
    weights = compute_box_sizes(boxes).sum(axis=1) if weights_by_size else None
    view, center = _sample_view(_get_views(camera, size), boxes, weights, camera, side, rng)
    linear = sample_linear_transform(config, rng)

    def rays(points: np.ndarray) -> np.ndarray:
        return view.to_rays((points - side / 2) @ np.linalg.inv(linear).T + center)

    window = Resampler(camera, (side, side), rays)(Pyramid(image))
    labels = map_labels_to_view(objects, camera, view)
    labels = labels.transform_coordinates(lambda points: (points - center) @ linear.T + side / 2)
    return jitter_color(window, config.color_jitter, rng), crop_labels(
        labels, (side, side), _MIN_SIDE
    )


def map_labels_to_view(objects: Objects, camera: Camera, view: View) -> Objects:
    """Map labels to the view's pixels, unclipped. A box-only label maps as its ellipse."""
    shapes = np.where(objects.ignore, objects.get_shapes(), objects.get_rounded_shapes())
    shapes = shapely.segmentize(shapes, _EDGE_STEP)
    pixels, shape_indices = shapely.get_coordinates(shapes, return_index=True)
    points = view.from_rays(camera.unproject(pixels))
    period = math.inf
    if isinstance(view, MercatorView):  # keep each object on one side of the seam
        period, x = math.tau * view.focal, points[:, 0]
        first = x[np.searchsorted(shape_indices, shape_indices)]
        points[:, 0] = first + (x - first + period / 2) % period - period / 2
    shapes = shapely.set_coordinates(shapes, points)
    boxes = shapely.bounds(shapes).reshape(-1, 4)
    is_at_pole = compute_box_sizes(boxes)[:, 0] > period / 3  # a panorama cannot show the pole
    shapes[~objects.has_polygon & ~objects.ignore] = None
    return replace(objects, boxes=boxes, outlines=shapes, ignore=objects.ignore | is_at_pole)


@lru_cache(maxsize=256)
def _remove_mask(camera: Camera) -> Camera:
    """In training, the labels alone define the ignored regions, as in the raw view."""
    return replace(camera, mask=None, second=camera.second and _remove_mask(camera.second))


@lru_cache(maxsize=256)
def _get_views(camera: Camera, size: int) -> list[View]:
    return plan_views(camera, "fast", size)


def _sample_view(
    views: Sequence[View],
    boxes: np.ndarray,
    weights: np.ndarray | None,
    camera: Camera,
    side: int,
    rng: np.random.Generator,
) -> tuple[View, np.ndarray]:
    """Sample a view and a window center in it, usually near one of `boxes` that it shows."""
    centers = compute_box_centers(boxes)
    candidates: list[View] = []
    if len(centers) and rng.random() < OBJECT_CROP_PROBABILITY:
        probabilities = None if weights is None else weights / weights.sum()
        ray = camera.unproject(rng.choice(centers, p=probabilities))
        candidates = [view for view in views if _contains_ray(view, ray)]
    if candidates:
        view = candidates[rng.integers(len(candidates))]
    else:
        areas = np.prod([view.size for view in views], axis=1)
        view = views[rng.choice(len(views), p=areas / areas.sum())]
        ray = view.to_rays(rng.uniform(0, 1, 2) * view.size)
    if isinstance(view, MercatorView):  # its seam goes behind the window
        view = replace(view, azimuth=float(convert_rays_to_angles(ray)[0]))
    elif isinstance(view, StereographicView):
        view = replace(view, rotation=rng.uniform(0, math.tau))
    center = view.from_rays(ray) + rng.uniform(-0.35, 0.35, 2) * side
    margin = np.minimum(side, view.size) / 2
    return view, np.clip(center, margin, view.size - margin)


def _contains_ray(view: View, ray: np.ndarray) -> bool:
    point = view.from_rays(ray)
    return bool(((point >= 0) & (point <= view.size)).all())
