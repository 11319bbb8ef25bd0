"""The state of each parking bay in a camera's frames, from the bay classifier and the detector."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
import shapely

from barreleye.camera.autocalibration import AutoCalibrator, find_camera_framing
from barreleye.camera.camera import Camera
from barreleye.camera.config import CameraConfig
from barreleye.camera.ground import estimate_footprint_centers
from barreleye.camera.resampling import Pyramid
from barreleye.geometry.letterbox import get_image_size
from barreleye.pipeline.bay_views import BayView, find_unobservable_bays
from barreleye.pipeline.results import BayState
from barreleye.structures import ClassMatcher, Objects

# Maps (N, H, W, 4) uint8 views, RGB and the bay's mask, to one output: (N,) logits of occupancy.
BayClassifier = Callable[[np.ndarray], Sequence[np.ndarray]]

_BATCH_SIZE = 16
_SAMPLE_INTERVAL = 0.48  # seconds; the frames in between repeat the last states
_MOTION_TIMEOUT = 10.0  # seconds after which a new state applies although the bay keeps changing
_HYSTERESIS = 1.0  # the logit that is needed to leave a state
_MIN_EVIDENCE_SCORE = 0.3  # fixed, so that lower values of `--conf` do not change the states
# Added to the logit: the weight times the score of a vehicle that stands in the bay, and the bias.
# Both were chosen on held-out training car parks.
_EVIDENCE_WEIGHT, _EVIDENCE_BIAS = 2.5, -0.3
_THUMBNAIL_SIZE = 16, 16
# A thumbnail's cell has changed if it differs by this fraction of the thumbnail's standard
# deviation, and by this many gray levels.
_CHANGE_CONTRAST, _MIN_CHANGE_LEVELS = 0.3, 4.0
_CHANGED_FRACTION = 0.05  # of the bay's cells
_BLANK_FRAME_LEVELS = 3.0  # standard deviation under which a frame shows nothing


@dataclass
class _Bay:
    """The classifier's history of one bay."""

    polygon: np.ndarray  # frame pixels
    view: BayView
    logit: float = 0.0
    classified_thumbnail: np.ndarray | None = None  # of the view that `logit` belongs to
    previous_thumbnail: np.ndarray | None = None
    is_occupied: bool = False
    is_confirmed: bool = False  # whether `is_occupied` was determined while the bay was static
    agreement_time: float = -math.inf  # when `logit` last agreed with `is_occupied`

    def has_changed(self, thumbnail: np.ndarray, reference: np.ndarray | None) -> bool:
        if reference is None:
            return True
        threshold = max(_CHANGE_CONTRAST * float(reference.std()), _MIN_CHANGE_LEVELS)
        is_changed = cv2.absdiff(thumbnail, reference).max(axis=2) > threshold
        weights = _make_thumbnail(self.view.mask)
        return bool(weights[is_changed].sum() > _CHANGED_FRACTION * weights.sum())

    def update_state(self, thumbnail: np.ndarray, timestamp: float) -> None:
        """Apply `logit`, unless the bay's pixels are changing, as when a vehicle passes."""
        is_static = not self.has_changed(thumbnail, self.previous_thumbnail)
        self.previous_thumbnail = thumbnail
        margin = _HYSTERESIS if self.is_confirmed else 0.0
        is_occupied = self.logit > (-margin if self.is_occupied else margin)
        has_timed_out = timestamp - self.agreement_time >= _MOTION_TIMEOUT
        if is_static or has_timed_out or not self.is_confirmed:
            self.is_occupied = is_occupied
        if is_occupied == self.is_occupied:
            self.agreement_time = timestamp
        self.is_confirmed |= is_static


class BayObserver:
    """Call it with each frame of one camera to get the state of each of the camera's bays."""

    def __init__(self, classifier: BayClassifier, matcher: ClassMatcher) -> None:
        self._classifier, self._matcher = classifier, matcher
        self._bays: dict[str, _Bay] = {}  # the observable ones
        self._geometry: tuple | None = None
        self._camera: Camera | None = None
        self._states: dict[str, BayState] = {}
        self._sample_time = -math.inf

    def __call__(
        self,
        image: np.ndarray,
        objects: Objects,
        timestamp: float | None,
        camera: Camera | None,
        config: CameraConfig,
    ) -> dict[str, BayState]:
        """Return the state of each bay of `config` in the RGB `image`, in which `objects` are.

        `timestamp` is in seconds. If it is None, or earlier than the previous one, the result does
        not depend on previous frames.
        """
        if timestamp is None or timestamp < self._sample_time:
            self._bays = {name: _Bay(bay.polygon, bay.view) for name, bay in self._bays.items()}
            self._sample_time = -math.inf
        if (geometry := (config, camera, image.shape)) != self._geometry:
            self._build_views(image, camera, config)
            self._geometry, self._sample_time = geometry, -math.inf
        if timestamp is None or timestamp - self._sample_time >= _SAMPLE_INTERVAL:
            self._sample_time = math.inf if timestamp is None else timestamp
            self._states = dict.fromkeys(config.bays, "unknown")
            if image[::16, ::16].std() >= _BLANK_FRAME_LEVELS:
                self._update_bays(image, objects, timestamp or 0.0)
                for name, bay in self._bays.items():
                    self._states[name] = "taken" if bay.is_occupied else "free"
        return dict(self._states)

    def _build_views(self, image: np.ndarray, camera: Camera | None, config: CameraConfig) -> None:
        """A bay whose polygon is unchanged keeps its state, and is classified again."""
        size = get_image_size(image)
        self._camera = camera = camera or _assume_camera(image, config)
        polygons, previous_bays = config.scale_layout(size).bays, self._bays
        unobservable = find_unobservable_bays(polygons, size, config.render_mask(size), camera)
        self._bays = {}
        for name, polygon in polygons.items():
            if name not in unobservable:
                bay = _Bay(polygon, BayView.from_polygon(camera, polygon))
                previous = previous_bays.get(name)
                if previous and np.array_equal(previous.polygon, polygon):
                    bay = replace(previous, view=bay.view, classified_thumbnail=None)
                self._bays[name] = bay

    def _update_bays(self, image: np.ndarray, objects: Objects, timestamp: float) -> None:
        pyramid, thumbnails, changed = Pyramid(image), [], []
        for bay in self._bays.values():
            pixels = bay.view.resampler(pyramid)
            thumbnails.append(thumbnail := _make_thumbnail(pixels))
            if bay.has_changed(thumbnail, bay.classified_thumbnail):
                bay.classified_thumbnail = thumbnail
                changed.append((bay, np.dstack([pixels, bay.view.mask])))
        if changed:
            bays, inputs = zip(*changed, strict=True)
            batches = np.array_split(np.stack(inputs), math.ceil(len(inputs) / _BATCH_SIZE))
            logits = np.concatenate([self._classifier(batch)[0] for batch in batches])
            logits += _EVIDENCE_WEIGHT * self._compute_evidence(bays, objects) + _EVIDENCE_BIAS
            for bay, logit in zip(bays, logits.tolist(), strict=True):
                bay.logit = logit
        for bay, thumbnail in zip(self._bays.values(), thumbnails, strict=True):
            bay.update_state(thumbnail, timestamp)

    def _compute_evidence(self, bays: Sequence[_Bay], objects: Objects) -> np.ndarray:
        """Return, for each of `bays`, the highest score of a vehicle that stands in it, or 0."""
        assert self._camera is not None
        is_vehicle = self._matcher.match(objects.names, ["vehicle", "motorcycle"]) >= 0
        vehicles = objects[is_vehicle[objects.classes] & (objects.scores >= _MIN_EVIDENCE_SCORE)]
        if not len(vehicles):
            return np.zeros(len(bays))
        centers = estimate_footprint_centers(vehicles.get_shapes(), self._camera)
        polygons = np.array([shapely.Polygon(bay.polygon) for bay in bays])
        return (shapely.contains_xy(polygons[:, None], *centers.T) * vehicles.scores).max(axis=1)


def _make_thumbnail(image: np.ndarray) -> np.ndarray:
    return cv2.resize(image, _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)


def _assume_camera(image: np.ndarray, config: CameraConfig) -> Camera:
    """Return a camera for the raw view, which has none. An image circle suggests a ceiling."""
    framing = find_camera_framing(config, image)
    config = replace(config, mount="ceiling") if framing else config
    return AutoCalibrator(config, get_image_size(image), framing, None, 1).camera
