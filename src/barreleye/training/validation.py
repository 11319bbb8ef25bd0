"""Scoring a model during a run, in its view and within a time budget."""

import math
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from typing import NamedTuple

import numpy as np
from accelerate.utils import gather_object

from barreleye.camera.views import plan_views
from barreleye.detectors.network import Candidates
from barreleye.errors import BarreleyeError
from barreleye.evaluation.metrics import Evaluator
from barreleye.geometry.letterbox import get_image_size
from barreleye.media.images import read_image
from barreleye.models.losses import get_world_size
from barreleye.models.model import DetectionModel, TorchNetwork
from barreleye.pipeline.dewarper import Dewarper, SplitDewarper
from barreleye.pipeline.predictor import Predictor
from barreleye.pipeline.regions import RawFrame
from barreleye.progress import log
from barreleye.structures import Dataset, ModelSpec, Objects, Sample
from barreleye.threads import get_cpu_count
from barreleye.training import distributed
from barreleye.training.callbacks import Callback, Metrics
from barreleye.training.recipe import Recipe
from barreleye.training.trainer import Trainer
from barreleye.training.upright import ImageCameras

_BOX_AP50_TOLERANCE = 0.03  # the sampling noise on a small validation split
_CONF = 0.01
_TIME_FRACTION = 0.03  # of a run's minutes, at most, for one validation
_INFERENCE_TIME_FRACTION = 0.7  # of a validation's time; the rest is for computing the metrics
_TRAINING_TIME_PER_VALIDATION = 15  # as a multiple of the time to validate and save


class ValidationResult(NamedTuple):
    evaluator: Evaluator
    detections: list[Objects]  # for each of `evaluator.samples`
    metrics: Metrics
    read_errors: list[str]


def get_validation_budget(recipe: Recipe) -> float:
    """Return the maximum duration of one validation, in seconds."""
    return _TIME_FRACTION * 60 * (recipe.minutes or math.inf)


class Validator:
    """Scores a model on `dataset`. The processes divide the images, and each gets all results."""

    def __init__(self, dataset: Dataset, cameras: ImageCameras, batch_size: int = 1) -> None:
        self.dataset, self._cameras, self._batch_size = dataset, cameras, batch_size
        order = np.random.default_rng(0).permutation(len(dataset))
        self._samples = [dataset[index] for index in order]
        # Kept across calls: a later call with `max_images` may stop before an unreadable image.
        self._read_errors: set[str] = set()

    def __call__(
        self, model: DetectionModel, max_images: int | None = None, max_seconds: float = math.inf
    ) -> ValidationResult:
        """Score images, always in the same shuffled order, until either limit is reached."""
        deadline = time.monotonic() + _INFERENCE_TIME_FRACTION * max_seconds
        distributed.broadcast_state(model)  # the batch norm statistics differ between processes
        predictor = Predictor(TorchNetwork(model), model.spec.nms_iou)
        detect = self._detect_raw if model.spec.view == "raw" else self._detect_upright
        batch_size = self._batch_size if model.spec.view == "raw" else 1
        indices = range(distributed.get_rank(), len(self._samples), get_world_size())
        results: list[tuple[int, Objects]] = []
        with ThreadPoolExecutor(min(batch_size, get_cpu_count())) as pool:
            loaded = pool.map(self._read_image, indices, buffersize=2 * batch_size)
            for batch in batched(zip(indices, loaded, strict=True), batch_size, strict=False):
                self._read_errors.update(image for _, image in batch if isinstance(image, str))
                images = {index: image for index, image in batch if not isinstance(image, str)}
                samples = [self._samples[index] for index in images]
                detections = detect(predictor, model.spec, samples, list(images.values()))
                results += zip(images, detections, strict=True)
                is_complete = len(results) * get_world_size() >= (max_images or math.inf)
                if results and (is_complete or time.monotonic() > deadline):
                    break
        results = sorted(gather_object(results), key=lambda result: result[0])[:max_images]
        if not results:
            raise BarreleyeError(f"{self.dataset.path}: none of the validation images can be read")
        detections = [objects for _, objects in results]
        evaluator = Evaluator([self._samples[index] for index, _ in results], detections)
        metrics = summarize_metrics(evaluator)
        read_errors = gather_object(sorted(self._read_errors))
        return ValidationResult(evaluator, detections, metrics, read_errors)

    def _read_image(self, index: int) -> np.ndarray | str:
        """Return the image, or the error message."""
        try:
            return read_image(self._samples[index].path)
        except BarreleyeError as error:
            return str(error)

    def _detect_raw(
        self, predictor: Predictor, spec: ModelSpec, _: object, images: Sequence[np.ndarray]
    ) -> list[Objects]:
        regions = [
            RawFrame(get_image_size(image), (spec.size,) * 2, spec.prompt) for image in images
        ]
        inputs = [
            region.render_inputs(image)[0] for region, image in zip(regions, images, strict=True)
        ]
        candidates: dict[int, Candidates] = {}
        for size in set(map(get_image_size, inputs)):
            indices = [index for index, image in enumerate(inputs) if get_image_size(image) == size]
            batch = predictor.network([inputs[index] for index in indices], _CONF)
            candidates.update(zip(indices, batch, strict=True))
        return [
            region.fuse_to_objects([predictor.apply_nms(candidates[index])], predictor, _CONF)
            for index, region in enumerate(regions)
        ]

    def _detect_upright(
        self,
        predictor: Predictor,
        spec: ModelSpec,
        samples: Sequence[Sample],
        images: Sequence[np.ndarray],
    ) -> list[Objects]:
        detections = []
        for sample, image in zip(samples, images, strict=True):
            # A new dewarper for each image, so that its size prior does not carry over.
            camera = self._cameras[sample]
            parts = [Dewarper(part, plan_views(part, "fast", spec.size)) for part in camera.parts]
            dewarper = SplitDewarper(camera, parts) if camera.second else parts[0]
            views = [
                view.render_window((0, 0, *view.size)) for view in dewarper.get_region_images(image)
            ]
            detections.append(dewarper.fuse_to_objects(predictor(views, _CONF), predictor, _CONF))
        return detections


class Validation(Callback):
    """Validates the EMA model periodically and at the end, and tracks the best checkpoint.

    `exported_result` is the validation of the weights that are exported, if it is available.
    """

    def __init__(
        self, validator: Validator, exported_result: ValidationResult | None = None
    ) -> None:
        self.validator, self.exported_result = validator, exported_result
        self.last_result: ValidationResult | None = None
        self._validated_step: int | None = None

    def on_train_start(self, trainer: Trainer) -> None:
        self._validated_time = time.monotonic()
        if trainer.recipe.minutes:
            self.reserved_seconds = 1.3 * get_validation_budget(trainer.recipe)

    def on_epoch_end(self, trainer: Trainer) -> None:
        state, recipe = trainer.state, trainer.recipe
        if int(trainer.epoch) % recipe.val_interval:
            return
        is_due = True
        if recipe.minutes:
            cost = sum(callback.reserved_seconds for callback in trainer.callbacks)
            has_waited = (
                time.monotonic() - self._validated_time > _TRAINING_TIME_PER_VALIDATION * cost
            )
            is_first = not state.history and state.progress > 0.2
            is_due = (is_first or has_waited) and state.progress < 0.9
        if distributed.reduce_max([is_due], trainer.device)[0]:
            self._validate(trainer)

    def on_train_end(self, trainer: Trainer) -> None:
        if trainer.is_finished and self._validated_step != trainer.state.steps:
            self._validate(trainer)

    def _validate(self, trainer: Trainer) -> None:
        state, start_time = trainer.state, time.monotonic()
        losses = trainer.compute_mean_losses(reset=True)
        trainer.require_finite_weights()
        max_seconds = trainer.get_remaining_seconds() + self.reserved_seconds
        if state.val_frames is None:
            max_seconds = min(max_seconds, get_validation_budget(trainer.recipe))
        elif state.start:  # it must cover the images that the baseline was scored on
            max_seconds = math.inf
        result = self.validator(trainer.ema_model, state.val_frames, max_seconds)
        trainer.record_read_errors(result.read_errors)
        self.last_result, metrics = result, result.metrics
        if not state.history or state.history[-1]["step"] != state.steps:
            entry = {"step": state.steps, "epoch": trainer.epoch}
            entry |= {f"loss_{name}": loss for name, loss in losses.items()}
            state.history.append(entry | metrics)
        if _is_new_best(trainer, metrics):
            state.best, state.best_step, state.kept_start = metrics["fitness"], state.steps, False
            state.val_frames, self.exported_result = metrics["val_frames"], result
        elif trainer.recipe.export_checkpoint == "last":
            self.exported_result = result
        log.info(
            "Epoch %.1f: loss %.2f, %s on %d of %d validation images",
            trainer.epoch,
            sum(value for key, value in state.history[-1].items() if key.startswith("loss_")),
            format_metrics(metrics),
            metrics["val_frames"],
            len(self.validator.dataset),
        )
        self._validated_step, self._validated_time = state.steps, time.monotonic()
        self.reserved_seconds = 1.3 * (self._validated_time - start_time)
        trainer.notify("on_validation_end", state.history[-1])


def _is_new_best(trainer: Trainer, metrics: Metrics) -> bool:
    state = trainer.state
    # Scores on different images are not comparable; the later weights are then the safer choice.
    if state.best is None or metrics["val_frames"] != state.val_frames:
        return True
    competes = trainer.recipe.export_checkpoint == "best" and state.can_export_start
    baseline = state.start if competes else None
    return metrics["fitness"] >= state.best and exceeds_baseline(metrics, baseline)


def summarize_metrics(evaluator: Evaluator) -> Metrics:
    """`fitness` is the mean of AP50 and AP, over boxes and, where labeled, polygons."""
    metrics = {
        f"{shape}_{key}": precision[key]
        for shape, precision in evaluator.precision_metrics.items()
        for key in ("ap50", "ap")
        if precision[key] is not None
    }
    fitness = float(np.mean([*metrics.values()] or 0))
    return {"val_frames": len(evaluator.samples), "fitness": fitness, **metrics}


def format_metrics(metrics: Metrics) -> str:
    shapes = [shape for shape in ("box", "polygon") if f"{shape}_ap50" in metrics]
    return (
        ", ".join(f"{shape} AP50 {metrics[f'{shape}_ap50']:.3f}" for shape in shapes) or "no labels"
    )


def exceeds_baseline(metrics: Metrics, baseline: Metrics | None) -> bool:
    """Require a higher fitness, and a box AP50 that is not lower by more than its noise.

    A baseline with fitness 0 always loses.
    """
    if baseline is None or not baseline["fitness"]:
        return True
    has_higher_fitness = metrics["fitness"] > baseline["fitness"]
    min_box_ap50 = baseline["box_ap50"] - _BOX_AP50_TOLERANCE
    return bool(has_higher_fitness and metrics["box_ap50"] >= min_box_ap50)
