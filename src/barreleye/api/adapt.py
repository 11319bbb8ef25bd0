"""`adapt`: train a small model for a set of cameras on their unlabeled footage."""

import shutil
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from timeit import repeat
from typing import Any, NamedTuple, Unpack, get_args

from barreleye.adaptation.keyframes import Collector, KeyframeBuffer, parse_duration
from barreleye.adaptation.motion_labels import MIN_LABEL_SCORE
from barreleye.adaptation.pseudo_labels import PseudoLabels, generate_pseudo_labels
from barreleye.adaptation.report import ValidationSet, write_adapt_report
from barreleye.adaptation.student_data import (
    add_user_frames,
    count_labels,
    merge_class_names,
    read_user_labels,
    select_motion_labels,
    split_frames,
    write_labels,
)
from barreleye.api.load import load
from barreleye.api.options import CameraOptions, expand_options
from barreleye.api.streams import list_command_sources
from barreleye.camera.gravity import classify_mount
from barreleye.detectors import overhead_large, road, stock_yolox
from barreleye.detectors.downloads import DownloadError
from barreleye.detectors.model_file import ModelFile
from barreleye.detectors.registry import (
    DEFAULT_MODEL,
    DETECTORS,
    ModelLike,
    find_named_detector,
    get_default_detector,
)
from barreleye.errors import BarreleyeError, require_choice, require_extra
from barreleye.files import PathLike
from barreleye.media.images import read_image
from barreleye.media.sources import SourceLike
from barreleye.pipeline.config import DetectorConfig
from barreleye.pipeline.detector import Detector
from barreleye.progress import log
from barreleye.structures import ClassMatcher, Dataset, ModelSpec, Sample
from barreleye.structures.classes import Renames
from barreleye.training.recipe import (
    Recipe,
    TrainingView,
    build_recipe,
    parse_assignments,
    read_settings,
)
from barreleye.training.run_directory import RunDirectory

_MAX_LABELING_FRACTION = 0.2  # of `minutes`
_REPORT_SECONDS = 3.0  # reserved after training, besides the time of an evaluation
_AP_TOLERANCE = 0.03  # The initial model is favored where it helped to make the labels.
_UPRIGHT_SETTINGS = {
    "augment.rotate": 8,
    "augment.scale": 1.25,
    "augment.copy_paste": 0.25,
    "optimizer.learning_rate": 3e-4,
}


class _InitialModel(NamedTuple):
    """The student's initial weights. `name` is the value of `--init`, or its default."""

    name: str
    path: Path
    spec: ModelSpec


@expand_options
def adapt(
    sources: SourceLike | Iterable[SourceLike],
    output: PathLike,
    *,
    teacher: ModelLike | None = None,
    init: PathLike | None = None,
    labels: PathLike | None = None,
    view: str | None = None,
    size: int | None = None,
    minutes: float = 20.0,
    collect: str = "30m",
    classes: str | Iterable[str] | None = None,
    rename: Renames = None,
    seed: int = 0,
    set: Iterable[str] | Mapping[str, Any] | None = None,
    runtime: str = "auto",
    device: str = "auto",
    ca_file: PathLike | None = None,
    insecure: bool = False,
    started: float | None = None,
    **options: Unpack[CameraOptions],
) -> dict[str, Any]:
    """Pseudo-label footage, train a student on it, and return the contents of `adapt.json`.

    Args:
        sources: Images, directories, videos or stream URLs.
        output: The run directory to write.
        teacher: Any model that `load` accepts; by default `overhead-large`. For fixed cameras,
            motion adds to its labels.
        init: The student's initial weights.
        labels: A dataset of your own labeled frames to train on as well. It sets the classes.
        view: The student's view: "upright", which is more accurate, or "raw". By default, the view
            of `init`.
        size: The student's input size in pixels. By default it is chosen from the sizes of the
            labeled objects.
        minutes: The time budget of the whole call, excluding `collect`.
        collect: How long to collect frames from streams, such as "24h".
        classes: The student's only classes, such as "person,vehicle".
        rename: Class rename rules, such as "car,van=vehicle".
        seed: The random seed of the sample order and the augmentation.
        set: Recipe overrides, as "key=value" strings or a mapping.
        runtime: "auto", "onnxruntime" or "openvino".
        device: "auto", "cpu" or "cuda".
        ca_file: A TLS certificate or certificate authority to trust, besides the system's.
        insecure: Skip TLS certificate verification.
        started: The `time.monotonic` value at which `minutes` starts. By default, now.
        **options: The camera options listed below.

    >>> summary = barreleye.adapt("junction.mp4", "student", minutes=10)
    >>> summary["from_motion"]
    {'car': 212, 'truck': 31}
    """
    started = time.monotonic() if started is None else started
    run, collect_seconds = RunDirectory(Path(output)), parse_duration(collect)
    rename_rules = [rename] if isinstance(rename, str) else list(rename or ())
    explicit_settings = {"minutes": minutes, "seed": seed, "rename": rename_rules}
    if size is not None:
        explicit_settings["image_size"] = size
    if view is not None:
        require_choice("--view", view, get_args(TrainingView))
        explicit_settings["view"] = view
    layers = [explicit_settings, parse_assignments(set)]
    build_recipe(read_settings("adapt"), *layers, origin="adapt")  # before reading any footage
    source_list = list_command_sources(sources, run.path, options.get("rig"), ca_file, insecure)
    require_extra("train", "adapt")
    load_options: dict[str, Any] = {"rename": rename_rules, "runtime": runtime, "device": device}
    with run.lock():
        teacher = _select_default_teacher() if teacher is None else teacher
        # On a CPU, overhead-large has time for few frames, so the default model labels them all.
        is_slow = teacher == overhead_large.NAME
        teacher_detector = load(
            DEFAULT_MODEL if is_slow else teacher,
            effort=None if is_slow else "best",
            classes=classes,
            motion=False,
            **load_options,
            **options,
        )
        initial_model = _resolve_initial_model(init, teacher)
        predictor = teacher_detector.predictor
        matcher = predictor.matcher
        user_labels = read_user_labels(labels, predictor.names, matcher) if labels else None
        if user_labels and not classes:
            predictor = replace(predictor, classes=user_labels.names)
            teacher_detector = teacher_detector.replace(predictor=predictor)
        slow_teacher = None
        if is_slow:
            slow_network = load(teacher, **load_options).predictor.network
            slow_teacher = teacher_detector.replace(
                predictor=replace(predictor, network=slow_network)
            )
        collector = Collector(source_list, teacher_detector, run.labels / "images")
        has_streams = any(source.kind == "stream" for source in source_list)
        try:
            collector.read_files()
            collect_start_time = time.monotonic()
            collector.read_streams(collect_seconds)
            started += time.monotonic() - collect_start_time
            time_budget = 60 * minutes * _MAX_LABELING_FRACTION
            frames_directory = run.labels if has_streams else None
            samples, label_sources = _label_frames(
                collector, predictor.matcher, slow_teacher, time_budget, frames_directory
            )
        except BaseException:
            if not has_streams:  # Keep frames from streams, which cannot be read again.
                shutil.rmtree(run.labels, ignore_errors=True)
            raise
        buffers, label_names = collector.buffers, sorted(count_labels(samples))
        selected_classes = teacher_detector.predictor.classes if classes or user_labels else None
        names = tuple(
            selected_classes or merge_class_names(initial_model.spec.classes, label_names, matcher)
        )
        frames = split_frames(samples, names, matcher, run.labels)
        all_frames = add_user_frames(frames, user_labels, matcher) if user_labels else frames
        teacher_name = getattr(teacher, "__name__", Path(str(teacher)).name)
        write_labels(run, all_frames, teacher_name)

        validation = ValidationSet(all_frames.val.samples, buffers, matcher)
        evaluation_start_time = time.monotonic()
        baselines = (
            _evaluate_baselines(initial_model, validation, load_options) if validation else {}
        )
        reserved_seconds = _REPORT_SECONDS + time.monotonic() - evaluation_start_time
        teacher_seconds = _measure_frame_seconds(
            slow_teacher or teacher_detector, buffers[0], samples, 1
        )
        from barreleye.training.job import TrainingJob
        from barreleye.training.upright import DATASET_CAMERA_FILE, write_cameras

        cameras = {buffer.directory: buffer.pipeline.camera for buffer in buffers}
        write_cameras(
            run.labels / DATASET_CAMERA_FILE,
            {x.fingerprint: camera for x in samples if (camera := cameras[x.path.parent])},
        )
        recipe = _build_recipe(initial_model, buffers, all_frames.train, layers)
        TrainingJob(run, recipe, all_frames, device, started - reserved_seconds).start()
        student = load(run.path, runtime=runtime, device=device)
        student_seconds = _measure_frame_seconds(student, buffers[0], samples, 4)
        summary = {
            "cameras": {buffer.directory.name: buffer.pipeline.name for buffer in buffers},
            "teacher": teacher_name,
            "teachers": label_sources,
            "frames": len(frames.train),
            "user_frames": len(user_labels or ()),
            "labels": count_labels(frames.train.samples),
            "from_motion": count_labels(select_motion_labels(frames.train.samples)),
            "ignored": sum(int(sample.objects.ignore.sum()) for sample in frames.train.samples),
            "seconds": {"teacher": teacher_seconds, "student": student_seconds},
            **_compare_with_baselines(student, validation, baselines),
            "skipped": collector.failures,
        }
        write_adapt_report(run.path, summary)
    if summary["worse_than_start"]:
        log.warning(
            "On the validation split, the student is worse than the initial model, %s.",
            initial_model.name,
        )
    return summary


def _measure_frame_seconds(
    detector: Detector, buffer: KeyframeBuffer, samples: Sequence[Sample], repeat_count: int
) -> float:
    """Return the seconds that `detector` needs for one of the `samples` of `buffer`'s camera."""
    image = read_image(next(x.path for x in samples if x.path.parent == buffer.directory))
    pipeline = buffer.create_pipeline(detector)
    return min(repeat(lambda: pipeline(image), number=1, repeat=repeat_count))


def _select_default_teacher() -> str:
    """Return the name of the most accurate built-in model that is cached or can be downloaded."""
    try:
        DETECTORS[overhead_large.NAME].fetch_onnx_model()
    except DownloadError as error:
        name = get_default_detector().name
        log.warning("%s. The teacher is %s instead of %s.", error, name, overhead_large.NAME)
        return name
    return overhead_large.NAME


def _label_frames(
    collector: Collector,
    matcher: ClassMatcher,
    slow_teacher: Detector | None,
    time_budget: float,
    frames_directory: Path | None,
) -> PseudoLabels:
    """Pseudo-label the collected frames within `time_budget` seconds, or raise if none has objects.

    `frames_directory` is reported in that error if the frames remain on disk.
    """
    if not collector.buffers:
        message = collector.failures[0] if collector.failures else "the sources produced no frames"
        raise BarreleyeError(message)
    labels = generate_pseudo_labels(collector.buffers, matcher, time_budget, slow_teacher)
    if not count_labels(labels.samples):
        message = (
            f"the teacher detected no objects with a score of at least {MIN_LABEL_SCORE} in "
            f"{len(labels.samples)} frames, so no model was trained. Use footage that contains "
            "objects or another --teacher, and check the calibration with `barreleye lens show`"
        )
        if frames_directory:
            message += f". The frames are kept in {frames_directory}"
        raise BarreleyeError(message)
    return labels


def _resolve_initial_model(init: PathLike | None, teacher: ModelLike) -> _InitialModel:
    """Locate and validate the student's initial weights. Called before any footage is read."""
    from barreleye.models.pretrained import read_weights
    from barreleye.training.initial_model import find_weights_file

    if init is None:
        init = DEFAULT_MODEL
        try:
            DETECTORS[DEFAULT_MODEL].fetch_onnx_model()
        except DownloadError as error:
            init = str(teacher) if _can_be_trained(teacher) else road.NAME
            log.warning("%s. Initializing the student from %s instead.", error, init)
    if (path := find_weights_file(Recipe(init=str(init)), DEFAULT_MODEL)) is None:
        raise BarreleyeError(f"--init must be pretrained weights, got {init}")
    return _InitialModel(str(init), path, read_weights(path).spec)


def _can_be_trained(model: ModelLike) -> bool:
    if callable(model):
        return False
    if (path := Path(model)).is_file():
        return stock_yolox.FAMILY.matches(ModelFile(path))
    return RunDirectory(path).recipe.exists()


def _build_recipe(
    initial_model: _InitialModel,
    buffers: Sequence[KeyframeBuffer],
    dataset: Dataset,
    layers: Sequence[Mapping[str, Any]],
) -> Recipe:
    from barreleye.models.registry import get_family
    from barreleye.training.defaults import compute_image_size, get_unused_keys

    architecture = initial_model.spec.architecture
    defaults: dict[str, Any] = {
        "init": initial_model.name,
        "tuning": "pt" if get_family(architecture.name).load_backbone else "ft",
        "ray_branch": architecture.ray_branch,
        "augment.overhead": [
            f"{buffer.directory.name}/*" for buffer in buffers if _is_ceiling_camera(buffer)
        ],
    }
    defaults |= read_settings("adapt")
    view = build_recipe({"view": initial_model.spec.view}, *layers).view
    if view == "upright":
        view_scale = max(x.pipeline.calibrator.view_scale for x in buffers if x.pipeline.calibrator)
        size = round(DetectorConfig.size * view_scale)
        defaults |= _UPRIGHT_SETTINGS
    else:
        size = compute_image_size(dataset)
    defaults |= {"view": view, "image_size": size}
    unused_keys = get_unused_keys(architecture.name)
    recipe = build_recipe({k: v for k, v in defaults.items() if k not in unused_keys}, *layers)
    if crop := recipe.augment.crop:
        recipe = recipe.with_overrides({"augment.crop": min(crop, recipe.image_size)})
    return recipe


def _is_ceiling_camera(buffer: KeyframeBuffer) -> bool:
    camera, config = buffer.pipeline.camera, buffer.pipeline.config
    return bool(camera and (config.mount or classify_mount(camera.pose.down)) == "ceiling")


def _evaluate_baselines(
    initial_model: _InitialModel, validation: ValidationSet, options: Mapping[str, Any]
) -> dict[str, float]:
    """Return the validation AP50 of the initial model ("start") and the default model ("default").

    Each model runs with the settings that `detect` would use for it.
    """
    from barreleye.models.pretrained import read_weights
    from barreleye.training.export import export_onnx

    def evaluate_model(model: PathLike) -> float:
        return validation.compute_ap50(validation.run_detector(load(model, **options)))

    if find_named_detector(initial_model.name) or initial_model.path.suffix == ".onnx":
        scores = {"start": evaluate_model(initial_model.name)}
    else:
        with TemporaryDirectory() as directory:
            path = Path(directory, "start.onnx")
            path.write_bytes(export_onnx(read_weights(initial_model.path)))
            scores = {"start": evaluate_model(path)}
    if initial_model.name == DEFAULT_MODEL:
        scores["default"] = scores["start"]
    else:
        with suppress(DownloadError):
            scores["default"] = evaluate_model(DEFAULT_MODEL)
    return scores


def _compare_with_baselines(
    student: Detector, validation: ValidationSet, baselines: Mapping[str, float]
) -> dict[str, Any]:
    if not validation:
        return {"agreement": None, "ap50": None, "worse_than_start": None}
    detections = validation.run_detector(student)
    ap50 = {"student": validation.compute_ap50(detections), **baselines}
    is_worse = ap50["student"] < ap50["start"] - _AP_TOLERANCE
    return {
        "agreement": validation.measure_agreement(detections),
        "ap50": ap50,
        "worse_than_start": is_worse,
    }
