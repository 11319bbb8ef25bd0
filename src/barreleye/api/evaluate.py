"""The Python API of `eval`, which compares a model or a file of detections with labels."""

import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from barreleye.api.load import get_camera_configs, load, parse_class_names
from barreleye.api.options import DetectorOptions, expand_options
from barreleye.camera.calibration import Calibration, read_calibration
from barreleye.camera.config import CameraConfig
from barreleye.camera.radial_bins import RadialBins
from barreleye.datasets import aicity
from barreleye.datasets.coco_results import UnknownImageIdsError
from barreleye.datasets.detections import read_detections
from barreleye.datasets.reader import apply_renames, list_defined_splits, read_original_dataset
from barreleye.datasets.splits import SPLITS
from barreleye.detectors.registry import ModelLike, find_named_detector
from barreleye.errors import BarreleyeError, format_list, require_choice
from barreleye.evaluation.metrics import PAPER_CONF, Evaluator
from barreleye.files import PathLike, claim_outputs, pause_gc, require_output_directory, write_json
from barreleye.media.sources import Source
from barreleye.pipeline.detector import Detector
from barreleye.pipeline.results import FrameResult
from barreleye.pipeline.stream import FrameStream
from barreleye.progress import log
from barreleye.structures import ClassMatcher, Dataset, ModelSpec, Objects, Sample
from barreleye.structures.classes import describe_match

DEFAULT_CONF = 0.01
_TIMED_FRAME_COUNT = 15


@expand_options
def evaluate(
    model: ModelLike | None,
    data: PathLike | Dataset,
    output: PathLike | None = None,
    *,
    split: str | None = None,
    detections: PathLike | None = None,
    against: ModelLike | None = None,
    overwrite: bool = False,
    **options: Unpack[DetectorOptions],
) -> dict[str, Any]:
    """Evaluate a model or a file of detections on a labeled dataset, and return the metrics.

    Args:
        model: Any model that `load` accepts, or None if `detections` is passed.
        data: A dataset, or its directory or label file.
        output: A directory for `metrics.json` (the result) and `report.html`.
        split: "train", "val" or "test". Defaults to "val" if the dataset defines it, and else to
            "test". The model's training images are excluded unless `split` is "train".
        detections: A `detections.jsonl` or a COCO results file.
        against: A second model or file of detections, to compare with on the same images.
        overwrite: Whether to replace existing output files.
        **options: Detector options, as for `load`. `conf` defaults to 0.01, and the model's
            classes are matched to the dataset's by name. `classes` selects the classes that
            the metrics average over.

    >>> barreleye.evaluate("run", "labels.json")["box"]["ap50"]
    """
    if (model is None) == (detections is None):
        raise BarreleyeError(
            "eval requires either a model or --detections, "
            f"got {'neither' if model is None else 'both'}"
        )
    if split is not None:
        require_choice("--split", split, SPLITS)
    output_paths = []
    if output is not None:
        output_paths = [Path(output, "metrics.json"), Path(output, "report.html")]
        require_output_directory(Path(output))
        input_paths = [Path(path) for path in (data, detections) if isinstance(path, str | Path)]
        claim_outputs(output_paths, input_paths, overwrite)
    cameras, conf = get_camera_configs(options), options.get("conf")
    options["conf"] = DEFAULT_CONF if conf is None else conf
    classes = options["classes"] = parse_class_names(options.get("classes") or ())
    matcher = ClassMatcher(options.get("rename"))
    original = _read_evaluation_split(data, split)
    renamed = apply_renames(original, matcher)
    dataset = _select_classes(renamed, [matcher.rename(name) for name in classes])
    predictors: list[tuple[str, Detector | dict[Path, Objects]]] = []
    arguments: tuple[Any, Any] = detections or model, against
    for argument in filter(None, arguments):
        name = getattr(argument, "__name__", str(argument))
        is_json = not callable(argument) and Path(argument).suffix.lower() in (".json", ".jsonl")
        if is_json or argument is detections:
            objects_by_path = {
                path: objects.remap_classes(*matcher.rename_all(objects.names))
                for path, objects in _read_detection_file(Path(argument), original, data).items()
            }
            predictors.append((name, objects_by_path))
        else:
            detector = _load_detector(argument, options)
            predictors.append((name, detector))
            dataset = dataset.with_samples(_select_samples(dataset, detector.spec, split))
    predictions = [_get_predictions(predictor, dataset, conf) for _, predictor in predictors]
    samples = [
        sample
        for sample in dataset.samples
        if all(sample in objects_by_sample for objects_by_sample, _ in predictions)
    ]
    radial_bins, evaluators, results = RadialBins(samples, cameras), [], []
    for (name, _), (objects_by_sample, metadata) in zip(predictors, predictions, strict=True):
        with pause_gc():
            frames = [objects_by_sample[sample] for sample in samples]
            evaluator = Evaluator(samples, frames, metadata["least_conf"])
            model_metrics = evaluator.compute_metrics() | evaluator.compute_breakdown(radial_bins)
        if dataset.names == renamed.names and aicity.is_challenge_data(dataset):
            model_metrics["aicity"] = evaluator.compute_aicity_metrics()
        evaluators.append(evaluator)
        results.append({"model": name} | metadata | model_metrics)
    excluded_count = len(original) - len(dataset)
    metrics: dict[str, Any] = {"data": str(dataset.path), "left_out": excluded_count} | results[0]
    if against is not None:
        metrics["against"] = results[1] | {"difference": evaluators[0].compare_ap50(evaluators[1])}
    if output_paths:
        from barreleye.reports.page import write_report

        json_path, report_path = output_paths
        write_json(json_path, metrics)
        title = f"Evaluation of {Path(metrics['model']).name}"
        write_report(report_path, title, metrics, subtitle=f"Dataset: {dataset.path}")
    return metrics


def _load_detector(model: ModelLike, options: DetectorOptions) -> Detector:
    """Load `model` with the classes that `options` selects, or else with all of its own."""
    record = None if callable(model) else find_named_detector(model)
    # For a model that was fine-tuned from a base model, "all" would load the base model instead.
    default_classes = None if record and record.base else "all"
    return load(model, **options | {"classes": options["classes"] or default_classes})


def _select_classes(dataset: Dataset, requested: Sequence[str]) -> Dataset:
    """Return `dataset` with only the classes that match `requested`, the names in `--classes`.

    A name selects the class of that name, the members of its group (`car` for `vehicle`), or else
    the group that contains it.
    """
    if not requested or "all" in map(str.casefold, requested):
        return dataset
    matcher, selected_indices = ClassMatcher(), set()
    for name, index in zip(requested, matcher.match(requested, dataset.names), strict=True):
        members = np.flatnonzero(matcher.match(dataset.names, [name]) >= 0).tolist()
        if not members and index < 0:
            raise BarreleyeError(
                f"--classes {name}: {dataset.path} has no such class, "
                f"only {format_list(dataset.names, 12)}"
            )
        selected_indices.update(members or [index])
    names = tuple(dataset.names[index] for index in sorted(selected_indices))
    class_ids = tuple(dataset.class_ids[index] for index in sorted(selected_indices))
    samples = tuple(
        replace(sample, objects=sample.objects.remap_classes(names)) for sample in dataset.samples
    )
    return replace(dataset, samples=samples, names=names, class_ids=class_ids)


def _get_predictions(
    predictor: Detector | dict[Path, Objects], dataset: Dataset, conf: float | None
) -> tuple[dict[Sample, Objects], dict[str, Any]]:
    """Run a detector or look up stored detections, and map the classes to those of `dataset`.

    The `--rename` rules are already applied to both. Returns the detections by sample, and
    metadata for `metrics.json`.
    """
    matcher = ClassMatcher()
    if isinstance(predictor, dict):
        samples = list(dataset.samples)
        frames = [predictor[sample.path] for sample in samples]
        names = tuple(dict.fromkeys(name for objects in frames for name in objects.names))
        _check_class_match(names, dataset)
        metadata: dict[str, Any] = {"least_conf": conf or 0.0}
    else:
        if predictor.names:
            _check_class_match(predictor.names, dataset)
        config = predictor.config
        samples, frames, metadata = _run_detector(predictor, dataset.samples)
        effort = config.effort if config.view == "upright" else None
        metadata |= {"least_conf": config.conf, "view": config.view, "effort": effort}
    distinct_names = {objects.names for objects in frames}
    class_indices = {names: matcher.match(names, dataset.names) for names in distinct_names}
    with pause_gc():
        for index, objects in enumerate(frames):
            frames[index] = objects.remap_classes(dataset.names, class_indices[objects.names])
    return dict(zip(samples, frames, strict=True)), metadata


def _read_detection_file(
    path: Path, dataset: Dataset, data: PathLike | Dataset
) -> dict[Path, Objects]:
    """Return the detections by image path for `dataset`, which is one split of `data` or all of it.

    COCO results may also cover the other splits, or use ids that count through all splits.
    """
    try:
        return _read_detections_by_path(path, dataset)
    except UnknownImageIdsError:
        if not isinstance(data, Dataset) and list_defined_splits(data):
            with suppress(BarreleyeError):
                all_splits = read_original_dataset(data, None, strict=False)
                detections = _read_detections_by_path(path, all_splits)
                if any(len(detections.get(sample.path, ())) for sample in dataset.samples):
                    return {s.path: detections.get(s.path, Objects()) for s in dataset.samples}
        raise


def _read_detections_by_path(path: Path, dataset: Dataset) -> dict[Path, Objects]:
    """Return the detections of each image in `dataset`, from a `detections.jsonl` or COCO results.

    COCO results for FishEye8K may use the label file's ids or the AI City Challenge's. Both are
    tried, and the interpretation that matches more detections is returned.
    """
    candidates = []
    with pause_gc():
        if path.suffix.lower() == ".json" and aicity.has_challenge_file_names(dataset):
            with suppress(BarreleyeError):
                candidates.append(read_detections(path, aicity.assign_challenge_ids(dataset)))
        with suppress(BarreleyeError) if candidates else nullcontext():
            candidates.append(read_detections(path, dataset))
    frames = max(candidates, key=lambda frames: sum(map(len, frames)))
    return {sample.path: objects for sample, objects in zip(dataset.samples, frames, strict=True)}


def _read_evaluation_split(data: PathLike | Dataset, split: str | None) -> Dataset:
    if isinstance(data, Dataset):
        return data
    splits = list_defined_splits(data)
    if splits and split not in (None, *splits) and (len(splits) > 1 or split == "test"):
        raise BarreleyeError(f"{data} has no {split} split, only {format_list(list(splits))}")
    return read_original_dataset(data, split or ("val" if "val" in splits else "test"))


def _check_class_match(names: Sequence[str], dataset: Dataset) -> None:
    """Log how the predicted class `names` map to the dataset's, and raise if none of them does."""
    class_indices = ClassMatcher().match(names, dataset.names)
    if names and (class_indices < 0).all():
        raise BarreleyeError(
            f"{dataset.path}: none of its classes ({format_list(dataset.names)}) matches a "
            f"predicted class ({format_list(names)}); map them with --rename old=new"
        )
    source_indices = [
        np.flatnonzero(class_indices == index).tolist() for index in range(len(dataset.names))
    ]
    log.info("Classes: %s", describe_match(names, dataset.names, source_indices))


def _select_samples(dataset: Dataset, spec: ModelSpec, split: str | None) -> list[Sample]:
    """Return the samples to evaluate, so that training images do not inflate the metrics.

    If `dataset` contains no training image of the model, return all. If it is a val or test split
    with copies of training images, return the others. Otherwise it is the data that the training
    run split, so return the run's `split`: by default its test split, or else the remaining images.
    """
    run_splits = dict.fromkeys(spec.test_part, "test") | dict.fromkeys(spec.trained_on, "train")
    if not run_splits:
        return list(dataset.samples)
    fingerprints = [sample.get_stored_fingerprint(run_splits) for sample in dataset.samples]
    sample_splits = [run_splits.get(fingerprint, "val") for fingerprint in fingerprints]
    if "train" not in sample_splits:
        return list(dataset.samples)
    has_run_test_split = bool(spec.test_part) and set(spec.test_part) <= set(fingerprints)
    is_held_out_split = all(sample.split in ("val", "test") for sample in dataset.samples)
    if is_held_out_split and split != "train" and not has_run_test_split:
        requested_split = "val"
        sample_splits = ["train" if name == "train" else "val" for name in sample_splits]
    else:
        requested_split = split or ("test" if "test" in sample_splits else "val")
    selected = [
        sample
        for sample, sample_split in zip(dataset.samples, sample_splits, strict=True)
        if sample_split == requested_split
    ]
    if not selected and requested_split == "test":
        raise BarreleyeError(f"{dataset.path}: the training run has no test split; omit --split")
    if not selected:
        raise BarreleyeError(
            f"{dataset.path}: the model was trained on all of these images. Pass held-out data, "
            "or add --split train to evaluate on the training images"
        )
    descriptions = {
        "train": "that the model was trained on",
        "val": "that were held out from training",
        "test": "in the training run's test split",
    }
    log.warning(
        "Evaluating only the %d of %d images %s.",
        len(selected),
        len(dataset),
        descriptions[requested_split],
    )
    return selected


def _run_detector(
    detector: Detector, samples: Sequence[Sample]
) -> tuple[list[Sample], list[Objects], dict[str, Any]]:
    """Return the readable samples, their detections, and the read failures and median latency."""
    config = detector.config
    if config.view == "raw":
        # `paper_miou` needs low-score detections. In the raw view they cannot change the
        # higher-scoring ones, so lowering the threshold does not affect the other metrics.
        detector = detector.replace(conf=min(config.conf, PAPER_CONF))
    has_explicit_camera = any(
        camera.has_explicit_geometry or camera.name for camera in detector.cameras
    )
    if config.view == "upright" and not has_explicit_camera:
        detector = detector.replace(assigned=_read_calibrations(samples))
    sources = [Source("image", str(sample.path), Path(sample.path.name)) for sample in samples]
    stream, objects_by_path = FrameStream(detector, list(dict.fromkeys(sources))), {}
    durations: list[float] = []
    for result in stream.results(description="Evaluating"):
        if isinstance(result, FrameResult) and result.image is not None:
            objects_by_path[result.source] = result.objects
            if len(durations) < _TIMED_FRAME_COUNT:
                # Time a second pass at the model's default threshold, which `detect` uses.
                start_time = time.perf_counter()
                detector(result.image, source=result.source, conf=detector.spec.conf)
                durations.append(time.perf_counter() - start_time)
    processed = [sample for sample in samples if str(sample.path) in objects_by_path]
    if not processed:
        raise BarreleyeError(stream.failures[0])
    metadata = {"unreadable": stream.failures, "milliseconds": 1000 * float(np.median(durations))}
    return processed, [objects_by_path[str(sample.path)] for sample in processed], metadata


def _read_calibrations(samples: Sequence[Sample]) -> dict[str, CameraConfig]:
    """Return each sample's camera by path. Equal calibrations share a `CameraConfig`."""
    assigned = {}
    configs: dict[Calibration, CameraConfig] = {}
    for sample in samples:
        if sample.calibration is not None:
            calibration, origin = read_calibration(sample.calibration), str(sample.calibration)
            config = CameraConfig(lens=calibration.lens, origin=origin, pose=calibration.pose)
            assigned[str(sample.path)] = configs.setdefault(calibration, config)
    return assigned
