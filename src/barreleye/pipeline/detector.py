"""`Detector`: a loaded model with a cached pipeline for each camera."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import batched, tee
from os import PathLike
from typing import Any, Self

import numpy as np

from barreleye.camera.autocalibration import (
    compute_scene_descriptor,
    find_camera_framing,
    is_same_framing,
)
from barreleye.camera.config import CameraConfig
from barreleye.camera.rig import get_camera_config
from barreleye.errors import BarreleyeError
from barreleye.geometry.letterbox import get_image_size
from barreleye.media.images import ImageLike, read_image
from barreleye.pipeline.camera_pipeline import CameraPipeline, start_detection
from barreleye.pipeline.config import DetectorConfig
from barreleye.pipeline.predictor import Predictor
from barreleye.structures import ModelSpec, Objects
from barreleye.urls import redact_urls

_MAX_CACHED_MAPS = 8  # still-image cameras whose resampling maps stay in memory
_MAX_CACHED_CAMERAS = 256
_BATCH_CHUNK_SIZE = 8  # images of `detect_batch` that are in memory at once
# Above this scene similarity, the camera is reused without fitting the image circle again.
_SAME_VIEW_SIMILARITY = 0.97
_SAME_SCENE_SIMILARITY = 0.7  # above it, a camera with the same image circle is reused
# Maximum number of scenes with the same frame size and image circle that get a tilt estimate.
_MAX_SCENES = 8
# Frames between a video's first two calibration passes; adjacent frames add no information.
_VIDEO_CALIBRATION_INTERVAL = 8


@dataclass(frozen=True, eq=False, repr=False)
class Detector:
    """An object detector. Call it with a path, a Pillow image or an RGB array to get `Objects`.

    Images with the same size and image circle are treated as one camera, unless their estimated
    tilts differ. `cameras` lists the rig's cameras; `assigned` overrides the rig per source name.

    >>> detector = barreleye.load("yolox-nano", mount="ceiling")
    >>> detector("frame.jpg").labels
    ['person', 'person']
    """

    predictor: Predictor
    config: DetectorConfig
    cameras: Sequence[CameraConfig]
    spec: ModelSpec
    assigned: Mapping[str, CameraConfig] = field(default_factory=dict)
    _recent_pipelines: list[CameraPipeline] = field(default_factory=list, init=False)

    def replace(self, conf: float | None = None, **fields: Any) -> Self:
        """Return a detector with the same network, and another score threshold or `fields`."""
        if conf is not None:
            fields["config"] = replace(self.config, conf=conf)
        return replace(self, **fields)

    @property
    def names(self) -> tuple[str, ...]:
        """The model's class names, after renaming."""
        return self.predictor.matcher.rename_all(self.predictor.names)[0]

    def __call__(
        self, image: ImageLike, *, source: str | None = None, conf: float | None = None
    ) -> Objects:
        """Detect objects in `image`, and return them in its pixel coordinates.

        `image` is a path, a Pillow image or an (H, W, 3) uint8 RGB array. `source` selects the
        rig's camera by name or source pattern, and defaults to the image's path. `conf` overrides
        the score threshold, from 0 to 1.
        """
        return self._detect_chunk([image], source, conf)[0]

    def detect_batch(
        self, images: Iterable[ImageLike], *, source: str | None = None, conf: float | None = None
    ) -> list[Objects]:
        """Detect objects in each of `images`, with the same results as one call per image.

        The images may have different sizes, and share batches on a GPU and run in parallel on a
        CPU. An (N, H, W, 3) array is N images. `source` and `conf` are as for a single call.

        >>> detector.detect_batch(["first.jpg", "second.jpg"])[1].labels
        ['person']
        """
        if isinstance(images, str | PathLike) or not isinstance(images, Iterable):
            raise BarreleyeError(f"images must be a list of images, got {type(images).__name__}")
        if isinstance(images, np.ndarray) and images.ndim != 4:
            raise BarreleyeError(f"images must have shape (N, H, W, 3), got {images.shape}")
        # A fixed-size network would get several images in one mosaic, which changes their scores.
        chunk_size = 1 if self.predictor.input_size else _BATCH_CHUNK_SIZE
        chunks = batched(images, chunk_size, strict=False)
        return [objects for chunk in chunks for objects in self._detect_chunk(chunk, source, conf)]

    def _detect_chunk(
        self, images: Sequence[ImageLike], source: str | None, conf: float | None
    ) -> list[Objects]:
        sources = [
            str(image) if source is None and isinstance(image, str | PathLike) else source
            for image in images
        ]
        arrays = [read_image(image) for image in images]
        # Lazy, because the choice of an image's pipeline depends on the earlier images' cameras.
        pipelines, started_pipelines = tee(map(self.get_pipeline, arrays, sources, strict=True))
        detections = start_detection(pipelines, arrays, conf)()
        return list(map(CameraPipeline.fuse_regions, started_pipelines, detections, strict=True))

    def feed(self, source: str | None = None) -> CameraPipeline:
        """Create a pipeline for one video or stream, to be called with each frame in order.

        `source` selects the rig's camera by name or source pattern.

        >>> pipeline = barreleye.load("yolox-nano").feed()
        >>> for frame in barreleye.read_video("clip.mp4"):
        ...     print(pipeline(frame.image).labels)
        """
        return self._create_pipeline(source, _VIDEO_CALIBRATION_INTERVAL)

    def get_camera_config(self, source: str | None) -> CameraConfig:
        """Return the camera configuration of `source`, from `assigned` or else from the rig."""
        return self.assigned.get(source or "") or get_camera_config(self.cameras, source)

    def get_pipeline(self, image: np.ndarray, source: str | None = None) -> CameraPipeline:
        """Return the cached or new pipeline of the camera that took an (H, W, 3) still image."""
        pipeline, size = self._create_pipeline(source, 1), get_image_size(image)
        candidates = [
            p for p in self._recent_pipelines if p.config is pipeline.config and p.size == size
        ]
        # A named rig camera already determines which images belong to it.
        if pipeline.config.name is None and any(other.calibrator for other in candidates):
            pipeline = _match_pipeline(candidates, pipeline, image)
        elif candidates:
            pipeline = candidates[0]
        others = (other for other in self._recent_pipelines if other is not pipeline)
        self._recent_pipelines[:] = [pipeline, *others][:_MAX_CACHED_CAMERAS]
        for idle_pipeline in self._recent_pipelines[max(_MAX_CACHED_MAPS, len(self.cameras)) :]:
            idle_pipeline.release_maps()
        return pipeline

    def _create_pipeline(self, source: str | None, interval: int) -> CameraPipeline:
        name = redact_urls(source or "The camera")
        return CameraPipeline(
            self.predictor, self.config, self.get_camera_config(source), name, interval
        )


def _match_pipeline(
    candidates: Sequence[CameraPipeline], new_pipeline: CameraPipeline, image: np.ndarray
) -> CameraPipeline:
    """Return the cached pipeline that matches the image's circle and tilt, or else the new one.

    The cameras of one vehicle can share a frame size and an image circle, so the tilt is estimated
    for each scene that resembles no earlier one.
    """
    descriptor = compute_scene_descriptor(image)
    pipelines = {pipeline.calibrator: pipeline for pipeline in candidates if pipeline.calibrator}
    matches = [(scene @ descriptor, c) for c in pipelines for scene in c.scene_descriptors]
    same_view = [
        calibrator for similarity, calibrator in matches if similarity > _SAME_VIEW_SIMILARITY
    ]
    if same_view:
        return pipelines[same_view[0]]
    circle = find_camera_framing(new_pipeline.config, image)
    pipelines = {
        c: pipeline for c, pipeline in pipelines.items() if is_same_framing(c.circle, circle)
    }
    matches = [match for match in matches if match[1] in pipelines]
    if not matches:
        return next(iter(pipelines.values()), new_pipeline)
    similarity, most_similar = max(matches, key=lambda match: match[0])
    if similarity > _SAME_SCENE_SIMILARITY or len(matches) >= _MAX_SCENES:
        return pipelines[most_similar]
    new_pipeline.calibrate(image)
    assert new_pipeline.calibrator is not None
    nearest = min(pipelines, key=new_pipeline.calibrator.compute_disagreement)
    if new_pipeline.calibrator.compute_disagreement(nearest) > 1:
        return new_pipeline
    nearest.merge_evidence(new_pipeline.calibrator)
    return pipelines[nearest]
