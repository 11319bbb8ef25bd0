"""`TimelinePipeline`: a live camera's pipeline, which follows the changes of its timeline."""

import numpy as np

from barreleye.camera.autocalibration import AutoCalibrator
from barreleye.camera.config import CameraConfig
from barreleye.pipeline.camera_pipeline import CameraPipeline
from barreleye.pipeline.detector import Detector
from barreleye.pipeline.timeline import StoredCalibration, Timeline
from barreleye.pipeline.view_change import is_same_view, render_thumbnail


class TimelinePipeline:
    """Creates the pipelines of `timeline`, and keeps their calibration in it."""

    def __init__(self, timeline: Timeline, detector: Detector) -> None:
        self.timeline, self._detector = timeline, detector
        self._pipeline: CameraPipeline | None = None
        self._config, self._view_number = timeline.config, timeline.view_number
        self._stored_revision: tuple[AutoCalibrator, int] | None = None

    def get_pipeline(self, image: np.ndarray) -> CameraPipeline:
        """Return the pipeline for the frame `image`: a new one after a mask edit or a move.

        It continues from the timeline's calibration, unless the camera has moved.
        """
        timeline = self.timeline
        config, view_number = timeline.config, timeline.view_number
        has_moved = view_number != self._view_number
        if (
            self._pipeline is None
            or has_moved
            or not (config is self._config or _is_same_mask(config, self._config))
        ):
            pipeline = self._detector.replace(assigned={timeline.name: config}).feed(timeline.name)
            pipeline.reset_if_resized(image)
            if pipeline.calibrator and (stored := timeline.calibration) and not has_moved:
                is_unmoved = self._pipeline is not None or (
                    stored.thumbnail is not None
                    and is_same_view(stored.thumbnail, render_thumbnail(image))
                )
                pipeline.calibrator.restore_record(stored.record, image, is_unmoved)
            self._pipeline = pipeline
        self._config, self._view_number = config, view_number
        return self._pipeline

    def store_calibration(self, image: np.ndarray) -> None:
        """Update the timeline's calibration, if the frame `image` has changed it."""
        calibrator, stored = self._pipeline and self._pipeline.calibrator, self.timeline.calibration
        if not calibrator or self._stored_revision == (calibrator, calibrator.revision):
            return
        self._stored_revision, record = (calibrator, calibrator.revision), calibrator.to_record()
        if not stored or stored.record != record:
            self.timeline.calibration = StoredCalibration(record, render_thumbnail(image))


def _is_same_mask(first: CameraConfig, second: CameraConfig) -> bool:
    polygons = [config.scale_mask_polygons((1000, 1000)) for config in (first, second)]
    return len(polygons[0]) == len(polygons[1]) and all(map(np.array_equal, *polygons, strict=True))
