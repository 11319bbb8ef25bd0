"""The data side of `export --int8`: calibration images, and the comparison with float32."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from barreleye.camera.rig import load_camera_configs
from barreleye.datasets.discovery import NoLabelsError
from barreleye.datasets.reader import read_dataset
from barreleye.datasets.unlabeled import load_unlabeled_samples, select_evenly_spaced
from barreleye.detectors.model_file import InputFormat, ModelFile
from barreleye.detectors.network import FunctionNetwork
from barreleye.detectors.registry import find_family
from barreleye.detectors.runtime import RUNTIMES
from barreleye.evaluation.metrics import Evaluator, compute_agreement
from barreleye.files import PathLike
from barreleye.geometry.letterbox import Size, get_image_size
from barreleye.media.images import read_image
from barreleye.pipeline.config import DetectorConfig
from barreleye.pipeline.detector import Detector
from barreleye.pipeline.predictor import Predictor
from barreleye.pipeline.regions import RawFrame, Regions
from barreleye.progress import create_progress_bar, log
from barreleye.structures import ClassMatcher, Dataset, ModelSpec, Objects

_DetectFunction = Callable[[np.ndarray, float], Objects]  # takes an image and a score threshold

_MAX_CALIBRATION_IMAGES = 64
_MAX_VALIDATION_IMAGES = 500
_MAX_UNLABELED_IMAGES = 128
_AP_CONF = 0.01
_TIMED_RUN_COUNT = 20


def split_calibration_data(data: PathLike, temp_directory: Path) -> tuple[list[Path], Dataset]:
    """Return the paths of the calibration images, and a dataset of other images for validation.

    `data` is a labeled dataset, images or a video. A video's frames are written to
    `temp_directory`. Without labels, the validation dataset has no classes.
    """
    try:
        dataset = read_dataset(data)
    except NoLabelsError:
        samples = load_unlabeled_samples(data, temp_directory, _MAX_UNLABELED_IMAGES)
        dataset = Dataset(Path(data), tuple(samples), (), ())
    held_out = [sample for sample in dataset.samples if sample.split in ("val", "test")]
    training = [sample for sample in dataset.samples if sample.split not in ("val", "test")]
    if not held_out or not training:
        training = select_evenly_spaced(dataset.samples[::2], _MAX_CALIBRATION_IMAGES)
        held_out = [sample for sample in dataset.samples if sample not in training]
    if not held_out:
        log.warning("%s has one image for both calibration and validation; add more.", data)
    calibration = select_evenly_spaced(training, _MAX_CALIBRATION_IMAGES)
    validation = select_evenly_spaced(held_out or training, _MAX_VALIDATION_IMAGES)
    return [sample.path for sample in calibration], dataset.with_samples(validation)


class InputRenderer:
    """Renders images in the view of `spec`, or in the raw view if the `input_size` is fixed.

    Cameras are estimated from edges alone, so that two models get the same inputs.
    """

    def __init__(self, spec: ModelSpec, input_size: Size | None) -> None:
        self.spec, self._input_size = spec, input_size
        predictor = Predictor(FunctionNetwork(lambda image: Objects()))
        config = DetectorConfig("upright", size=spec.size)
        self._detector = Detector(predictor, config, load_camera_configs(), spec)

    def render_inputs(self, image: np.ndarray) -> tuple[Regions, list[np.ndarray]]:
        spec = self.spec
        regions: Regions
        if spec.view == "upright" and not self._input_size:
            regions = self._detector.get_pipeline(image).update_regions(image)
        else:
            max_size = self._input_size or (spec.size, spec.size)
            regions = RawFrame(get_image_size(image), max_size, spec.prompt)
        parts = regions.get_region_images(image)
        return regions, [part.render_window((0, 0, *part.size)) for part in parts]


def iter_calibration_batches(
    paths: Sequence[Path], renderer: InputRenderer, input_format: InputFormat
) -> Iterator[np.ndarray]:
    """Yield a network input for each image in `paths`, from each of its views in turn."""
    for index, image in enumerate(map(read_image, paths)):
        _, inputs = renderer.render_inputs(image)
        yield input_format.prepare_inputs([inputs[index % len(inputs)]])[0]


def _load_detectors(
    paths: Mapping[str, Path], runtime: str, renderer: InputRenderer
) -> dict[str, _DetectFunction]:
    """Return a function for each model file in `paths`, which detects objects on a CPU."""

    def load_detector(path: Path) -> _DetectFunction:
        file = ModelFile(path, runtime)
        spec, build_network, _, input_size = find_family(file).load(file, quiet=True)
        predictor = Predictor(build_network(bool(spec.prompt)), spec.nms_iou, input_size=input_size)

        def detect_objects(image: np.ndarray, conf: float) -> Objects:
            regions, inputs = renderer.render_inputs(image)
            detections = predictor(inputs, min(conf, regions.min_conf))
            return regions.fuse_to_objects(detections, predictor, conf)

        return detect_objects

    return {dtype: load_detector(path) for dtype, path in paths.items()}


def measure_latency(
    paths: Mapping[str, Path], image: np.ndarray, renderer: InputRenderer
) -> dict[str, Any]:
    """Time the model files `paths["float32"]` and `paths["int8"]` in each installed runtime.

    Returns:
        "milliseconds", the median time from `image` to objects by runtime and dtype, and
        "runtime", the fastest for int8.
    """
    milliseconds = {}
    for runtime in filter(find_spec, RUNTIMES):
        detectors = _load_detectors(paths, runtime, renderer)
        durations: dict[str, list[float]] = {dtype: [] for dtype in detectors}
        for dtype in [*detectors] * _TIMED_RUN_COUNT:  # Interleaved, so other load affects both.
            start_time = time.perf_counter()
            detectors[dtype](image, renderer.spec.conf)
            durations[dtype].append(time.perf_counter() - start_time)
        medians = {dtype: 1000 * statistics.median(values) for dtype, values in durations.items()}
        message = "%s: %.1f ms per image in int8, %.1f in float32."
        log.info(message, runtime, medians["int8"], medians["float32"])
        milliseconds[runtime] = medians
    fastest = min(milliseconds, key=lambda runtime: milliseconds[runtime]["int8"])
    if milliseconds[fastest]["int8"] > min(times["float32"] for times in milliseconds.values()):
        log.warning("On this machine int8 is slower than float32 in its best runtime.")
    return {"milliseconds": milliseconds, "runtime": fastest}


def measure_accuracy(
    paths: Mapping[str, Path], runtime: str, dataset: Dataset, renderer: InputRenderer
) -> dict[str, Any]:
    """Compare the model files `paths["float32"]` and `paths["int8"]` on `dataset`.

    Returns:
        Their "agreement" and, if `dataset` has labels, "box_ap50" and "polygon_ap50" by dtype.
    """
    detectors = _load_detectors(paths, runtime, renderer)
    spec = renderer.spec
    trained_on = set(spec.trained_on)
    samples = [
        sample
        for sample in dataset.samples
        if sample.get_stored_fingerprint(trained_on) not in trained_on
    ]
    samples = samples or list(dataset.samples)
    detections: dict[str, list[Objects]] = {dtype: [] for dtype in detectors}
    with create_progress_bar("Comparing", len(samples)) as progress_bar:
        for sample in samples:
            image = read_image(sample.path)
            for dtype, detect_objects in detectors.items():
                detections[dtype].append(detect_objects(image, _AP_CONF))
            progress_bar.update()
    confident = (
        [objects[objects.scores >= spec.conf] for objects in detections[dtype]]
        for dtype in ("float32", "int8")
    )
    agreement = compute_agreement(*confident)
    metrics: dict[str, Any] = {"agreement": agreement}
    fraction = "none" if agreement["repeated"] is None else f"{agreement['repeated']:.0%}"
    message = "On %d images, int8 reproduces %s of float32's %d detections."
    log.info(message, len(samples), fraction, agreement["objects"])
    class_indices = ClassMatcher().match(spec.classes, dataset.names)
    if (class_indices < 0).all():
        log.info("AP50 is not measured, because the data has no labels of the model's classes.")
        return metrics
    for dtype, results in detections.items():
        remapped = [objects.remap_classes(dataset.names, class_indices) for objects in results]
        for shape, shape_metrics in Evaluator(samples, remapped).precision_metrics.items():
            if shape_metrics["ap50"] is not None:
                metrics.setdefault(f"{shape}_ap50", {})[dtype] = shape_metrics["ap50"]
    for shape in ("box", "polygon"):
        if ap50 := metrics.get(f"{shape}_ap50"):
            message = "%s AP50: %.3f in int8, %.3f in float32."
            log.info(message, shape, ap50["int8"], ap50["float32"])
    return metrics
