"""`load`: create a detector from a run, a model file, a name, a Hugging Face id or a function."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, Unpack, get_args

import numpy as np

from barreleye.api.options import CameraOptions, DetectorOptions, expand_options
from barreleye.api.weights import is_weights_file, open_weights_file
from barreleye.camera.config import CameraConfig
from barreleye.camera.rig import load_camera_configs
from barreleye.detectors import road
from barreleye.detectors.bay_classifier import load_bay_classifier
from barreleye.detectors.family import DetectorRecord, SessionNetwork
from barreleye.detectors.network import LoadedModel, Network
from barreleye.detectors.registry import (
    DETECTORS,
    ModelLike,
    find_named_detector,
    get_default_detector,
    open_model,
)
from barreleye.detectors.runtime import PRECISIONS, RUNTIMES, Backend, require_device_name
from barreleye.errors import BarreleyeError, format_list, require_choice
from barreleye.feedback.corrector import ClassRules
from barreleye.feedback.stage import FeedbackFiles
from barreleye.pipeline.batching import MAX_WINDOW_SIZE
from barreleye.pipeline.config import DetectorConfig, Effort, ViewName
from barreleye.pipeline.detector import Detector
from barreleye.pipeline.predictor import Predictor
from barreleye.pipeline.windows import WindowContext
from barreleye.progress import log
from barreleye.structures import ClassMatcher, ModelSpec
from barreleye.structures.classes import ROAD_GROUPS, describe_match, has_coco_classes
from barreleye.structures.spec import require_size
from barreleye.threads import limit_native_threads, start_task

_CHOICES = {
    "view": get_args(ViewName),
    "effort": get_args(Effort),
    "runtime": ("auto", *RUNTIMES),
    "precision": PRECISIONS,
}


@expand_options
def load(model: ModelLike | None = None, **options: Unpack[DetectorOptions]) -> Detector:
    """Load a model and return a `Detector`, which is called with an image or its path.

    Args:
        model: A name such as "yolox-nano", a run directory or one of its `.safetensors` files, an
            ONNX file, an OpenVINO directory, a Hugging Face id, or a function from an (H, W, 3)
            uint8 RGB array to `Objects`. None selects the default model.
        **options: The camera and detector options listed below.

    >>> detector = barreleye.load("yolo11n.onnx", mount="ceiling", height=3.2)
    >>> detector("frame.jpg").positions
    """
    explicit: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
    _validate_options(explicit)
    if "classes" in explicit:
        explicit["classes"] = parse_class_names(explicit["classes"])
    limit_native_threads()
    cameras, matcher = get_camera_configs(options), ClassMatcher(explicit.get("rename"))
    feedback = read_feedback_files(options, cameras)
    if model is None:
        default = get_default_detector()
        record: DetectorRecord | None = default
        model = default.fetch_onnx_model()
        explicit.setdefault("view", "upright")
    else:
        record = None if callable(model) else find_named_detector(model)
    loaded, load_calibration_network = _open_with_base_model(model, record, explicit, matcher)
    config = _build_config(explicit, loaded.spec)
    if feedback.files:
        config = replace(config, feedback=feedback)
    # Without a mount, the first frame needs both networks, so they are compiled concurrently.
    if load_calibration_network and any(
        config.needs_tilt_estimate(camera) and not camera.mount for camera in cameras
    ):
        load_calibration_network = start_task(load_calibration_network)
    network = loaded.build_network(config.prompt is not None)
    if config.prompt:  # The prompt applies to the raw frame, not to auto-calibration's views.
        load_calibration_network = cache(lambda: loaded.build_network(False))
    # A model that a user trained has learned the contrast of that user's images.
    config = replace(config, stretch_contrast=not (callable(model) or loaded.spec.trained_on))
    if explicit.get("motion", not callable(model)):
        context = None if config.prompt else _get_window_context(loaded, network)
        config = replace(config, motion=True, context=context)
    classes = _select_classes(explicit.get("classes"), network.names, matcher)
    predictor = Predictor(
        network,
        loaded.spec.nms_iou,
        classes,
        matcher,
        loaded.input_size,
        loaded.max_aspect,
        load_calibration_network,
        # `road` is the fallback for when YOLOX-nano, which the classifier needs, is unavailable.
        cache(load_bay_classifier) if record and record.name != road.NAME else None,
    )
    return Detector(predictor, config, cameras, loaded.spec)


def _open_with_base_model(
    model: ModelLike, record: DetectorRecord | None, explicit: dict[str, Any], matcher: ClassMatcher
) -> tuple[LoadedModel, Callable[[], Network] | None]:
    """Open `model`, or its base model if `model` lacks a requested class.

    Returns:
        The model, and a function that loads the network for auto-calibration. The function is
        None if the model itself is used for that.
    """
    backend = Backend(*(explicit.get(name, "auto") for name in Backend._fields))
    if is_weights_file(model):
        return open_weights_file(Path(str(model)), backend), None
    loaded = open_model(model, *backend)
    if record is None or record.base is None:
        return loaded, None
    base, requested = DETECTORS[record.base], explicit.get("classes", ())
    if not all((matcher.match(loaded.spec.classes, [name]) >= 0).any() for name in requested):
        log.info("%s detects only people, vehicles and bikes; using %s.", record.name, base.name)
        return open_model(base.fetch_onnx_model(), *backend), None
    return loaded, cache(lambda: base.load_quiet_network(backend))


def get_camera_configs(options: CameraOptions) -> list[CameraConfig]:
    """Return the cameras in `options["rig"]`, or the one defined by lens, mount and height."""
    return load_camera_configs(
        options.get("lens"), options.get("mount"), options.get("height"), options.get("rig")
    )


def read_feedback_files(options: DetectorOptions, cameras: Sequence[CameraConfig]) -> FeedbackFiles:
    """Read the file of `options["feedback"]`, or else those that `cameras` name."""
    path, classes = options.get("feedback"), parse_class_names(options.get("classes") or "all")
    selected = None if "all" in map(str.casefold, classes) else classes
    rules = ClassRules(ClassMatcher(options.get("rename")), selected)
    return FeedbackFiles.read(Path(path) if path else None, () if path is False else cameras, rules)


def _validate_options(explicit: dict[str, Any]) -> None:
    for name, choices in _CHOICES.items():
        if name in explicit:
            require_choice(f"--{name}", explicit[name], choices)
    require_device_name(explicit.get("device", "auto"))
    if "effort" in explicit and (view := explicit.get("view", "upright")) != "upright":
        raise BarreleyeError(f"--effort requires --view upright, got --view {view}")
    if not 0 <= explicit.get("conf", 0) <= 1:
        raise BarreleyeError(f"--conf must be from 0 to 1, got {explicit['conf']}")
    if "size" in explicit:
        require_size(explicit["size"])


def _build_config(explicit: dict[str, Any], spec: ModelSpec) -> DetectorConfig:
    view = explicit.get("view", "upright" if "effort" in explicit else spec.view)
    # Models trained on perspective images detect objects of similar pixel sizes regardless of
    # their input size, so they all get the same default size.
    is_perspective_model = view == spec.view == "upright" and not spec.trained_on
    size = explicit.get("size", DetectorConfig.size if is_perspective_model else spec.size)
    prompt = spec.prompt if view == "raw" and size == spec.size else None
    if spec.prompt and not prompt:
        log.warning(
            "The visual prompt is left out: it requires --view raw and --size %d.", spec.size
        )
    effort, conf = explicit.get("effort", "fast"), explicit.get("conf", spec.conf)
    adaptive_scale = is_perspective_model and explicit.keys().isdisjoint({"size", "effort"})
    return DetectorConfig(view, effort, size, conf, prompt, adaptive_scale=adaptive_scale)


def _get_window_context(loaded: LoadedModel, network: Network) -> WindowContext | None:
    """Return the context of the windows around changes, or None if `network` needs whole regions.

    A transformer needs the whole image.
    """
    if loaded.max_aspect or not isinstance(network, SessionNetwork):
        return None
    max_size = MAX_WINDOW_SIZE if network.session.recompiles and not loaded.input_size else None
    # Models trained with barreleye need less context: they saw small crops, or this camera.
    if loaded.spec.is_calibrated and loaded.spec.view == "upright":  # `overhead` and its students
        return WindowContext(16, 96, max_size)
    return (
        WindowContext(24, 128, max_size)
        if loaded.spec.trained_on
        else WindowContext(max_size=max_size)
    )


def parse_class_names(classes: str | Iterable[str]) -> list[str]:
    """Return the names in `classes`, which is the value of `--classes`."""
    names = classes.split(",") if isinstance(classes, str) else classes
    return [name.strip() for name in names if name.strip()]


def _select_classes(
    requested: list[str] | None, names: tuple[str, ...], matcher: ClassMatcher
) -> list[str] | None:
    """Return the class names to keep, or None to keep all.

    `requested` is the value of `--classes`. `names` are the model's classes; for a Python function
    they are empty until it has run, so `requested` is not validated.
    """
    if requested is None:
        if not has_coco_classes(names):
            return None
        log.info("Keeping people, vehicles and bikes; --classes all keeps all of COCO's classes.")
        # Also match without the rename rules, so that a renamed car is still kept.
        default_matcher = ClassMatcher()
        return [
            name
            for name in names
            if matcher.get_group(name) in ROAD_GROUPS
            or default_matcher.get_group(name) in ROAD_GROUPS
        ]
    if not requested:
        raise BarreleyeError("--classes is empty; expected class names such as person,vehicle")
    if "all" in map(str.casefold, requested):
        return None
    if names:
        matches = [np.flatnonzero(matcher.match(names, [name]) >= 0).tolist() for name in requested]
        if unknown := [
            name for name, indices in zip(requested, matches, strict=True) if not indices
        ]:
            raise BarreleyeError(
                f"--classes has unknown classes: {format_list(unknown)}. "
                f"The model has only {format_list(names, 12)}"
            )
        log.info("Classes: %s", describe_match(names, requested, matches))
    return requested
