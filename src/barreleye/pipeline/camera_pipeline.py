"""The detection pipeline of one camera: from a frame to its `Objects`."""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import shapely

from barreleye.camera.autocalibration import AutoCalibrator, find_camera_framing
from barreleye.camera.camera import Camera
from barreleye.camera.config import CameraConfig, pin_reference_size
from barreleye.camera.ground import locate_shapes
from barreleye.camera.views import View, plan_views
from barreleye.detectors.family import SessionNetwork
from barreleye.detectors.network import Candidates
from barreleye.geometry.boxes import compute_box_centers
from barreleye.geometry.letterbox import Size, get_image_size
from barreleye.media.images import ImageLike, read_image
from barreleye.media.video import Frame
from barreleye.pipeline.bay_observer import BayObserver
from barreleye.pipeline.config import DetectorConfig
from barreleye.pipeline.dewarper import Dewarper, SplitDewarper
from barreleye.pipeline.ego_filter import EgoFilter
from barreleye.pipeline.motion_gate import MotionGate
from barreleye.pipeline.predictor import Predictor
from barreleye.pipeline.probes import build_scale_estimator, build_tilt_probe
from barreleye.pipeline.region_state import RegionState, start_region_inference
from barreleye.pipeline.regions import RawFrame, Regions, TiledFrame
from barreleye.pipeline.results import BayState, FrameResult
from barreleye.pipeline.timeline import Timeline
from barreleye.structures import Objects


class RegionDetections(NamedTuple):
    """One frame's per-region detections before fusion, with the camera estimate at that frame."""

    regions: Regions
    detections: list[Candidates]
    conf: float
    camera: Camera | None
    mask: np.ndarray | None
    image: np.ndarray


class CameraPipeline:
    """A stateful detector for one camera. Call it with each frame to get the frame's `Objects`.

    `interval` is the number of frames between the first and second auto-calibration passes. It is 1
    for unrelated still images, which also disables motion gating.

    >>> pipeline = barreleye.load("yolox-nano").feed()
    >>> for frame in barreleye.read_video("clip.mp4"):
    ...     print(pipeline(frame.image).labels)
    """

    def __init__(
        self,
        predictor: Predictor,
        detector_config: DetectorConfig,
        config: CameraConfig,
        name: str,
        interval: int,
    ) -> None:
        self.predictor, self.detector_config = predictor, detector_config
        self.config, self.name, self._interval = config, name, interval
        self.size: Size | None = None
        self._first_size: Size | None = None
        self.calibrator: AutoCalibrator | None = None
        self._regions: Regions | None = None
        self._view_scale = 1.0  # of `_regions`
        self.mask: np.ndarray | None = None
        self._region_states: tuple[tuple, list[RegionState]] | None = None
        self._fusion_cache: tuple[RegionDetections, Objects] | None = None
        self._bay_observer: BayObserver | None = None
        self._ego_filter = EgoFilter()
        create_stage = detector_config.feedback
        self._feedback = create_stage(name, config, interval > 1) if create_stage else None

    @property
    def camera(self) -> Camera | None:
        """The current lens and pose; None in the raw view if neither was specified."""
        return self.calibrator.camera if self.calibrator else None

    def __call__(self, image: ImageLike, conf: float | None = None) -> Objects:
        """Detect objects in `image`, in its pixel coordinates. `conf` overrides the threshold."""
        return detect_batch([self], [read_image(image)], conf)[0]

    def calibrate(self, image: np.ndarray) -> None:
        """Run auto-calibration on an (H, W, 3) RGB frame, without detecting objects."""
        self.reset_if_resized(image)
        if self.calibrator:
            self.calibrator.calibrate(image)

    def plan_views(self, camera: Camera | None = None) -> list[View]:
        """Return the upright views of `camera`, by default of the current camera estimate."""
        assert self.calibrator is not None
        config, predictor = self.detector_config, self.predictor
        return plan_views(
            camera or self.calibrator.camera,
            config.effort,
            round(config.size * self.calibrator.view_scale),
            predictor.max_aspect,
            predictor.input_size,
        )

    def release_maps(self) -> None:
        """Free the cached resampling maps, motion gates, fusion result and bay views."""
        self._regions = self._region_states = self._fusion_cache = self._bay_observer = None
        self._ego_filter = EgoFilter()

    def set_calibration(self, size: Size, calibrator: AutoCalibrator | None) -> None:
        """Set the frame `size` (width, height) and `calibrator`, and invalidate the regions."""
        self.mask = self._pin_size(self.config, size).render_mask(size)  # raises for a bad mask
        self._regions, self._first_size = None, self._first_size or size
        self.size, self.calibrator = size, calibrator

    def update_camera(self, image: np.ndarray, in_background: bool = False) -> None:
        """Update auto-calibration with the next frame, and log any change of the estimate."""
        self.reset_if_resized(image)
        if self.calibrator:
            self.calibrator.update(image, in_background)
            self.calibrator.log_estimate(self.name)

    def update_regions(self, image: np.ndarray) -> Regions:
        """Update the camera estimate with `image`, and return the regions to run inference on."""
        # A user-supplied model function must run on the calling thread.
        uses_session = isinstance(self.predictor.network, SessionNetwork)
        self.update_camera(image, in_background=uses_session and self._interval > 1)
        is_stale = getattr(self._regions, "camera", self.camera) is not self.camera
        view_scale = self.calibrator.view_scale if self.calibrator else 1.0
        if self._regions is None or is_stale or view_scale != self._view_scale:
            self._regions = self._create_regions(get_image_size(image))
            self._view_scale = view_scale
        return self._regions

    def get_region_states(self, region_count: int, conf: float) -> list[RegionState]:
        """Return the state of each current region. Still images get no motion gates."""
        if self._region_states is None or self._region_states[0] != (self._regions, conf):
            config = self.detector_config
            is_gated = config.motion and self._interval > 1
            # Stagger the full refreshes, so that no single frame has a latency spike.
            motion = self.config.motion
            ages = (
                motion.refresh_interval * index // region_count for index in range(region_count)
            )
            region_states = [
                RegionState(MotionGate(config.context, age, motion) if is_gated else None)
                for age in ages
            ]
            self._region_states = (self._regions, conf), region_states
        return self._region_states[1]

    def fuse_regions(self, region_detections: RegionDetections) -> Objects:
        """Fuse the regions' detections, reusing the previous result if none has changed."""
        cached = self._fusion_cache
        if not (
            cached
            and cached[0].conf == region_detections.conf
            and _is_identical(cached[0].detections, region_detections.detections)
        ):
            cached = region_detections, self._compute_objects(region_detections)
            self._fusion_cache = cached
        _, _, conf, camera, mask, image = region_detections
        return self.apply_feedback(cached[1], image, camera, mask, conf)

    def apply_feedback(
        self,
        objects: Objects,
        image: np.ndarray,
        camera: Camera | None,
        mask: np.ndarray | None,
        conf: float,
    ) -> Objects:
        """Return a corrected copy of the fused `objects` of `image`. `conf` is the threshold."""
        if self._feedback:
            finalize = partial(_finalize_objects, camera, mask)
            objects = self._feedback.correct_objects(objects, image, finalize)
            return objects[objects.scores >= conf]
        return objects[np.arange(len(objects))]  # a copy, so the caller cannot modify the cache

    def build_result(
        self,
        frame: Frame,
        objects: Objects,
        camera: Camera | None,
        timeline: Timeline,
        timestamp: float,
        config: CameraConfig,
    ) -> FrameResult:
        """Filter the fused `objects` of `frame`, and classify the bays of `config`."""
        # Unlike `timestamp`, a frame's time restarts with each file.
        timed_frame = frame if frame.time is None else frame._replace(time=timestamp)
        objects = self._ego_filter(objects, frame.image, timed_frame.time, camera, config)
        return FrameResult(
            source=str(frame.source.name),  # a plain string, since a `Url` holds credentials
            frame=frame.number,
            time=frame.time,
            size=get_image_size(frame.image),
            objects=objects,
            image=frame.image,
            camera=camera,
            config=config,
            timestamp=timestamp,
            live=frame.source.kind == "stream",
            bays=self.classify_bays(timed_frame, objects, camera, config),
            timeline=timeline,
        )

    def classify_bays(
        self, frame: Frame, objects: Objects, camera: Camera | None, config: CameraConfig
    ) -> dict[str, BayState] | None:
        """Return the state of each bay of `config`; None without bays or without a classifier.

        `objects` and `camera` are those of `frame`. Feedback overrides the states that it covers.
        """
        config = self._pin_size(config, get_image_size(frame.image))
        corrected = self._feedback.correct_bays(config, frame.image) if self._feedback else {}
        load_classifier = self.predictor.load_bay_classifier
        if not (config.bays and load_classifier and (classifier := load_classifier())):
            return corrected or None
        self._bay_observer = self._bay_observer or BayObserver(classifier, self.predictor.matcher)
        return self._bay_observer(frame.image, objects, frame.time, camera, config) | corrected

    def _compute_objects(self, region_detections: RegionDetections) -> Objects:
        """Fuse the detections, rename their classes, and finalize them."""
        objects = region_detections.regions.fuse_to_objects(
            region_detections.detections, self.predictor, region_detections.conf
        )
        objects = objects.remap_classes(*self.predictor.matcher.rename_all(objects.names))
        return _finalize_objects(region_detections.camera, region_detections.mask, objects)

    def _pin_size(self, config: CameraConfig, size: Size) -> CameraConfig:
        return pin_reference_size(config, self._first_size or size, size)

    def reset_if_resized(self, image: np.ndarray) -> None:
        """Reset the calibration on the first frame, and whenever the frame size changes."""
        if (size := get_image_size(image)) == self.size:
            return
        config, predictor = self._pin_size(self.config, size), self.predictor
        if self.detector_config.view == "upright" or config.has_explicit_geometry:
            needs_probe = self.detector_config.needs_tilt_estimate(config)
            probe = build_tilt_probe(predictor) if needs_probe else None
            circle = find_camera_framing(config, image)
            is_adaptive = self.detector_config.adaptive_scale
            scale_estimator = build_scale_estimator(predictor, size) if is_adaptive else None
            self.calibrator = AutoCalibrator(
                config, size, circle, probe, self._interval, scale_estimator
            )
        self.set_calibration(size, self.calibrator)

    def _create_regions(self, frame_size: Size) -> Regions:
        config = self.detector_config
        max_size = self.predictor.input_size or (config.size, config.size)
        if config.view == "upright" and self.camera:
            voting = config.effort == "best"
            dewarpers = [
                Dewarper(
                    camera, self.plan_views(camera), voting, self.config, config.stretch_contrast
                )
                for camera in self.camera.parts
            ]
            return SplitDewarper(self.camera, dewarpers) if self.camera.second else dewarpers[0]
        if config.view == "tiled":
            return TiledFrame(frame_size, max_size, self.config.fusion)
        return RawFrame(frame_size, max_size, config.prompt)


def _finalize_objects(camera: Camera | None, mask: np.ndarray | None, objects: Objects) -> Objects:
    """Drop masked `objects`, and add bearings and ground positions."""
    if mask is not None:
        objects = objects[~is_mostly_masked(objects, mask)]
    if camera is None:
        return objects
    bearings, positions = locate_shapes(objects.get_shapes(), camera)
    if camera.second:
        rows = camera.get_part_indices(compute_box_centers(objects.boxes)) == 1
        bearings[rows], positions[rows] = locate_shapes(objects.get_shapes()[rows], camera.second)
    approximate = camera.approximate & np.isfinite(positions[:, 0])
    geo = camera.geolocate(positions)
    return replace(
        objects,
        bearings=bearings,
        positions=positions,
        approximate=approximate,
        data={} if geo is None else {"geo": geo},
    )


def _is_identical(first: Sequence[Candidates], second: Sequence[Candidates]) -> bool:
    """Return whether both sequences contain the same objects, compared by identity."""
    return len(first) == len(second) and all(map(operator.is_, first, second, strict=False))


def start_detection(
    pipelines: Iterable[CameraPipeline], images: Sequence[np.ndarray], conf: float | None = None
) -> Callable[[], list[RegionDetections]]:
    """Start inference on one (H, W, 3) RGB frame per pipeline; all must share one detector.

    Returns a function that waits for the detections. A pipeline's next frame may be started before
    that function is called. `conf` overrides the detector's score threshold. Each pipeline is
    updated with its frame before the next is taken from `pipelines`.
    """
    frame_regions, frames = [], []
    for pipeline, image in zip(pipelines, images, strict=True):
        conf = pipeline.detector_config.conf if conf is None else conf
        regions = pipeline.update_regions(image)
        min_conf = min(conf, regions.min_conf)  # the same for all pipelines of a detector
        frame_images = regions.get_region_images(image)
        region_states = pipeline.get_region_states(len(frame_images), min_conf)
        frame_regions.append([*zip(region_states, frame_images, strict=True)])
        region_detections = RegionDetections(
            regions, [], conf, pipeline.camera, pipeline.mask, image
        )
        frames.append((region_detections, len(frame_images)))
    wait = start_region_inference(frame_regions, pipeline.predictor, min_conf)

    def wait_for_detections() -> list[RegionDetections]:
        detections = iter(wait())
        return [
            region_detections._replace(detections=[*islice(detections, region_count)])
            for region_detections, region_count in frames
        ]

    return wait_for_detections


def detect_batch(
    pipelines: Sequence[CameraPipeline], images: Sequence[np.ndarray], conf: float | None = None
) -> list[Objects]:
    """Return the objects in one (H, W, 3) RGB frame per pipeline; all must share one detector."""
    wait = start_detection(pipelines, images, conf)
    return [
        pipeline.fuse_regions(detections)
        for pipeline, detections in zip(pipelines, wait(), strict=True)
    ]


def is_mostly_masked(objects: Objects, mask: np.ndarray) -> np.ndarray:
    """Return an (N,) bool array: whether over half of each object's area is masked.

    `mask` is an (H, W) bool array in frame pixels. The area is sampled on a 7x7 grid in each box.
    """
    grid = (np.indices((7, 7)).reshape(2, -1).T + 0.5) / 7
    top_left, bottom_right = objects.boxes[:, None, :2], objects.boxes[:, None, 2:]
    x, y = np.moveaxis(top_left + grid * (bottom_right - top_left), -1, 0)
    inside = shapely.contains_xy(objects.get_shapes()[:, None], x, y)
    masked = inside & mask[y.astype(int), x.astype(int)]
    return 2 * masked.sum(axis=1) > inside.sum(axis=1)
