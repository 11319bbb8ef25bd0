"""Setting up a new or resumed training run, and starting its Trainer."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from barreleye.camera.radial_bins import RadialBins
from barreleye.detectors.network import FunctionNetwork, make_third_party_spec
from barreleye.errors import BarreleyeError
from barreleye.files import write_file
from barreleye.models.losses import get_world_size
from barreleye.models.model import DetectionModel, TorchNetwork
from barreleye.models.serialization import read_model, save_model
from barreleye.pipeline.config import DetectorConfig
from barreleye.pipeline.detector import Detector
from barreleye.pipeline.predictor import Predictor
from barreleye.progress import log
from barreleye.structures import ModelSpec, Objects
from barreleye.training import defaults, distributed, hardware
from barreleye.training.augmentation import MIN_LABEL_SIDE
from barreleye.training.batches import DatasetBatches, Transform
from barreleye.training.callbacks import Callback, EarlyStopping, ProgressBar
from barreleye.training.checkpoint import TrainerState, read_checkpoint
from barreleye.training.distillation import distill_neck
from barreleye.training.export import require_exportable
from barreleye.training.feature_cache import FeatureCache, can_cache_features
from barreleye.training.initial_model import (
    InitialModel,
    PretrainedWeights,
    build_baseline_model,
    build_initial_model,
    has_requested_architecture,
    match_class_outputs,
    read_pretrained_weights,
)
from barreleye.training.loss_terms import LossTerm, NeckDistillationLoss
from barreleye.training.previews import PreviewImages
from barreleye.training.recipe import Recipe, TrainingView
from barreleye.training.run_directory import RunDirectory
from barreleye.training.run_writer import RunWriter
from barreleye.training.splits import DataSplits, compute_dataset_digest
from barreleye.training.trackers import ExperimentLogger, require_logger
from barreleye.training.trainer import Trainer
from barreleye.training.tuning import find_trainable_batch_norms, recalibrate_batch_norms
from barreleye.training.upright import DATASET_CAMERA_FILE, ImageCameras, write_cameras
from barreleye.training.validation import (
    Validation,
    Validator,
    format_metrics,
    get_validation_budget,
)
from barreleye.training.view_selection import select_view

_BATCH_NORM_IMAGES = 8
_MAX_AUTO_UPRIGHT_IMAGES = 200  # with more labels, the faster raw model is worth training
_GPU_VALIDATION_BATCH = 16
_FITNESS_TOLERANCE = 0.005


@dataclass
class TrainingJob:
    """The caller holds the lock of `run`. `recipe.minutes` counts from `start_time`."""

    run: RunDirectory
    recipe: Recipe
    splits: DataSplits
    device_name: str = "auto"
    start_time: float = field(default_factory=time.monotonic)
    callbacks: Sequence[Callback] = ()
    loss_terms: Mapping[str, LossTerm] = field(default_factory=dict)
    transform: Transform | None = None

    def __post_init__(self) -> None:
        self._requested_recipe = self.recipe
        self._device = hardware.set_up_device(self.device_name)
        self.recipe = hardware.resolve_hardware_settings(self.recipe, self._device)
        require_logger(self.recipe.logger)

    def start(self, weights: PretrainedWeights | None = None) -> None:
        """Train from `weights`, by default those that the recipe names."""
        with self._report_out_of_memory():
            self._start(weights or read_pretrained_weights(self.recipe))

    def resume(self, stored: Recipe, has_explicit_length: bool) -> None:
        """Continue from the checkpoint. `stored` is the recipe that the run was saved with."""
        with self._report_out_of_memory():
            self._resume(stored, has_explicit_length)

    def _start(self, weights: PretrainedWeights) -> None:
        source, (dataset, val, test, val_fraction) = weights.detector, self.splits
        self.recipe = defaults.apply_model_defaults(self.recipe, source.spec if source else None)
        if self.recipe.val_fraction != 0:  # 0 is a setting of its own: hold out nothing
            self.recipe = self.recipe.with_overrides({"val_fraction": val_fraction})
        if self.recipe.validation and not val:
            log.warning("No validation: --init was trained on all of the images. Give --val.")
            disabled = {"validation": False, "export_checkpoint": "last"}
            self.recipe = self.recipe.with_overrides(disabled | {"early_stopping_rounds": None})
        if self.recipe.lens or self.recipe.rig:  # reject a lens now that would fail the report
            RadialBins(val.samples, self.recipe.get_cameras())
        self._cameras = self._create_cameras(source.to(self._device) if source else None)
        baseline = self._resolve_view(source)
        initial = build_initial_model(self.recipe, dataset, weights)
        require_exportable(model := initial.model)
        test_part = tuple(sample.fingerprint for sample in test.samples) if test else ()
        model.spec = model.spec.model_copy(update={"test_part": test_part})
        model.to(self._device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        batches = self._create_batches(model.spec)
        example_count = len(batches) * self.recipe.batch_size
        self.recipe = defaults.apply_batch_defaults(
            self.recipe, model, batches.canvas, example_count
        )
        defaults.log_derived_settings(self._requested_recipe, self.recipe)
        self._warn_about_tiny_labels()

        state = TrainerState(pretrained=sorted(initial.pretrained), data_digest=self._hash_data())
        validation = self._create_validation()
        if baseline and validation and source:
            fingerprints = {"trained_on": model.spec.trained_on, "test_part": test_part}
            baseline.spec = baseline.spec.model_copy(update=fingerprints)  # `eval` selects by them
            has_all_classes = all(match_class_outputs(self.recipe, dataset, source))
            has_architecture = has_requested_architecture(baseline.spec, model.spec)
            state.can_export_start = has_all_classes and has_architecture
            self._score_baseline(baseline, validation, state)
        batches = self._create_batches(model.spec)
        self._warm_start(initial, batches)
        teacher = initial.teacher if self.recipe.distillation_weight else None
        state.teacher_spec = teacher.spec.model_dump_json() if teacher else None
        trainer = self._create_trainer(initial._replace(teacher=teacher), batches, validation)
        trainer.state = state
        self._write_definition()
        if baseline and state.kept_start and distributed.is_main_process():
            save_model(baseline, self.run.best_weights)
        self._fit(trainer)

    def _resume(self, stored: Recipe, has_explicit_length: bool) -> None:
        run, dataset = self.run, self.splits.train
        spec, state, _ = read_checkpoint(run.checkpoint)
        if spec is None or spec.classes != dataset.names:
            raise BarreleyeError(f"{dataset.path}: its classes differ from those of {run.path}")
        if state.data_digest not in (None, self._hash_data()):
            raise BarreleyeError(
                f"The labels have changed since {run.path} was saved, so its scores are stale. "
                f"Restore them, or start a new run with --init {run.path}"
            )
        teacher = None
        if state.teacher_spec:
            teacher = DetectionModel(ModelSpec.from_json(state.teacher_spec, run.checkpoint))
        self._cameras = self._create_cameras(None)
        if self.recipe.view == "upright":
            self._cameras.read(run.cameras, [*dataset.samples, *self.splits.val.samples])
            self._cameras.calibrate(dataset.samples)  # those that were unreadable before
        initial = InitialModel(DetectionModel(spec), frozenset(state.pretrained), teacher)
        validation = self._create_validation()
        trainer = self._create_trainer(initial, self._create_batches(spec), validation)
        trainer.load_checkpoint(run.checkpoint)
        state = trainer.state
        state.batches = state.batches * stored.batch_size // self.recipe.batch_size
        if trainer.is_finished and self._is_extension(trainer, stored, has_explicit_length):
            state.progress = 0.0  # the Trainer recomputes it for the longer schedule
        elif trainer.is_finished and self._is_final_save_complete(state):
            hint = "To extend it, give more --epochs, or --minutes"
            log.warning("%s is finished, after %.1f epochs. %s.", run.path, trainer.epoch, hint)
            return
        if stored.minutes != self.recipe.minutes:
            trainer.reset_time_budget()
        if state.data_digest is None and validation:
            self._rescore_best_checkpoint(trainer, validation)
        state.data_digest = self._hash_data()
        log.info("Resuming %s at epoch %.1f.", run.path, trainer.epoch)
        self._write_definition()
        self._fit(trainer)

    def _is_extension(self, trainer: Trainer, stored: Recipe, has_explicit_length: bool) -> bool:
        """Repeating `--minutes` extends a run, unless it was killed during its final save."""
        epochs, state = self.recipe.epochs, trainer.state
        if epochs is not None:
            return epochs > trainer.epoch and not (state.stopped_early and epochs == stored.epochs)
        has_new_budget = stored.minutes != self.recipe.minutes
        return has_explicit_length and (has_new_budget or self._is_final_save_complete(state))

    def _is_final_save_complete(self, state: TrainerState) -> bool:
        summary = self.run.read_summary()
        return bool(summary.get("finished")) and summary["steps"] == state.steps

    def _rescore_best_checkpoint(self, trainer: Trainer, validation: Validation) -> None:
        """A format 1 run has no digest of its labels, and kept a baseline of any architecture."""
        state = trainer.state
        if state.best is None or not self.run.best_weights.exists():
            return
        best = read_model(self.run.best_weights).to(self._device)
        if state.kept_start and not has_requested_architecture(best.spec, trainer.model.spec):
            state.best = state.best_step = None
            state.kept_start = state.can_export_start = False
            return
        metrics = validation.validator(best, state.val_frames).metrics
        if abs(metrics["fitness"] - state.best) > _FITNESS_TOLERANCE:
            log.warning("The best checkpoint now has %s.", format_metrics(metrics))
            state.best, state.val_frames = metrics["fitness"], metrics["val_frames"]
            state.start = state.start | metrics if state.start and state.kept_start else None
            state.history = [e | metrics for e in state.history if e["step"] == state.best_step]

    def _resolve_view(self, source: DetectionModel | None) -> DetectionModel | None:
        """Set the recipe's view, and return the baseline in the view in which it scores higher."""
        recipe, (dataset, val, *_) = self.recipe, self.splits
        is_automatic = recipe.view == "auto"
        views: list[TrainingView] = ["upright" if recipe.view == "upright" else "raw"]
        if is_automatic and not recipe.has_prompt:
            views.append("upright")
        source_spec = source.spec if source else None
        recipes = {v: defaults.apply_view_defaults(recipe, v, dataset, source_spec) for v in views}
        view, baselines = views[0], {}
        camera_path = dataset.path / DATASET_CAMERA_FILE
        has_options = recipe.lens or recipe.mount or recipe.rig
        if has_stored_cameras := camera_path.is_file() and not has_options:
            self._cameras.read(camera_path, [*dataset.samples, *val.samples])
        knows_a_class = any(match_class_outputs(recipe, dataset, source))
        if source and knows_a_class and recipe.validation and recipe.epochs != 0:
            baselines = {
                view: build_baseline_model(recipes[view], dataset, source, view).to(self._device)
                for view in views
            }
        if len(baselines) > 1:
            budget = get_validation_budget(recipe)
            view = select_view(baselines, self.splits, self._cameras, budget, self._device)
        is_large = is_automatic and len(dataset) > _MAX_AUTO_UPRIGHT_IMAGES
        self.recipe = recipes["raw" if is_large else view]
        if self.recipe.view == "upright":
            self._cameras.calibrate([*dataset.samples, *val.samples])
            if not (is_automatic or has_stored_cameras):  # otherwise the estimates have been tried
                self._cameras.require_known()
            self._cameras.log_estimates()
        return baselines.get(view)

    def _score_baseline(
        self, baseline: DetectionModel, validation: Validation, state: TrainerState
    ) -> None:
        result = validation.validator(baseline, max_seconds=get_validation_budget(self.recipe))
        if "box_ap50" not in (metrics := result.metrics):
            log.warning("The validation images have no labels, so the baseline cannot be scored.")
            return
        state.start, state.val_frames = (
            {"view": baseline.spec.view} | metrics,
            metrics["val_frames"],
        )
        log.info("Pretrained baseline, %s: %s", baseline.spec.view, format_metrics(metrics))
        if (
            self.recipe.export_checkpoint == "best"
            and state.can_export_start
            and metrics["fitness"]
        ):
            state.best, state.best_step, state.kept_start = metrics["fitness"], 0, True
            validation.exported_result = result

    def _warm_start(self, initial: InitialModel, batches: DatasetBatches) -> None:
        """Recalibrate the pretrained batch norms, and distill the old neck into a slim one."""
        model, recipe = initial.model, self.recipe
        norms = find_trainable_batch_norms(model, recipe.tuning, initial.pretrained)
        if norms and not recipe.freeze_batch_norm:
            images = batches.get_first_images(_BATCH_NORM_IMAGES).to(self._device)
            recalibrate_batch_norms(model, images, norms)
        if initial.teacher and recipe.distillation_fraction:
            distill_neck(model, initial.teacher, batches, recipe, self._device)

    def _warn_about_tiny_labels(self) -> None:
        sides = self.splits.train.compute_scaled_box_sizes(self.recipe.image_size).min(axis=1)
        if self.recipe.view == "raw" and (count := int((sides < MIN_LABEL_SIDE).sum())):
            message = (
                "%d of %d labels are under %g pixels at --size %d, and are ignored in training."
            )
            log.warning(message, count, len(sides), MIN_LABEL_SIDE, self.recipe.image_size)

    def _hash_data(self) -> str:
        return "".join(map(compute_dataset_digest, (self.splits.train, self.splits.val)))

    def _create_cameras(self, model: DetectionModel | None) -> ImageCameras:
        """Without a model to probe with, the tilt is estimated from edges alone."""
        network = TorchNetwork(model) if model else FunctionNetwork(lambda image: Objects())
        config = DetectorConfig("upright", size=self.recipe.image_size)
        spec = model.spec if model else make_third_party_spec("none", ["none"])
        return ImageCameras(Detector(Predictor(network), config, self.recipe.get_cameras(), spec))

    def _create_batches(self, spec: ModelSpec) -> DatasetBatches:
        cameras = self._cameras.by_fingerprint
        batches = DatasetBatches(self.splits.train, self.recipe, spec, cameras, self.transform)
        batches.get_first_images(1)  # an error is clearer here than in a worker process
        return batches

    def _create_validation(self) -> Validation | None:
        batch_size = _GPU_VALIDATION_BATCH if self._device.type == "cuda" else 1
        validator = Validator(
            self.splits.val, self._cameras, min(batch_size, self.recipe.batch_size)
        )
        return Validation(validator) if self.recipe.validation else None

    def _create_trainer(
        self, initial: InitialModel, batches: DatasetBatches, validation: Validation | None
    ) -> Trainer:
        recipe, directory = self.recipe, self.run.path
        loss_terms = dict(self.loss_terms)
        if initial.teacher:
            loss_terms["distillation"] = NeckDistillationLoss(
                initial.teacher, recipe.distillation_weight, recipe.precision
            )
        callbacks = [
            ProgressBar(),
            ExperimentLogger(directory),
            validation,
            EarlyStopping(recipe.early_stopping_rounds) if recipe.early_stopping_rounds else None,
            PreviewImages(directory, validation),
            RunWriter(directory, validation),
            *self.callbacks,
        ]
        trainer = Trainer(
            initial.model,
            recipe,
            batches,
            loss_terms=loss_terms,
            callbacks=filter(None, callbacks),
            pretrained=initial.pretrained,
            device=self._device,
            start_time=self.start_time,
        )
        if can_cache_features(recipe) and self._device.type == "cpu" and not self.transform:
            trainer.feature_cache = FeatureCache(trainer.model, self.run.features)
        return trainer

    def _write_definition(self) -> None:
        if not distributed.is_main_process():
            return
        # The recipe is first, since it marks the directory as a run that can be resumed.
        unused_keys = defaults.get_unused_keys(self.recipe.model or "")
        write_file(self.run.recipe, self.recipe.to_yaml(unused_keys))
        for split in ("train", "val", "test"):
            if dataset := getattr(self.splits, split):
                self.run.write_split(split, dataset)
        if self.recipe.view == "upright":
            write_cameras(self.run.cameras, self._cameras.by_fingerprint)

    def _fit(self, trainer: Trainer) -> None:
        recipe = self.recipe
        log.info(
            "Training %s on %d images%s, on %s in %s%s.",
            recipe.model,
            len(self.splits.train),
            " in the upright view" if recipe.view == "upright" else "",
            self._device,
            recipe.precision,
            f", in {get_world_size()} processes" if get_world_size() > 1 else "",
        )
        trainer.fit()
        trainer.accelerator.wait_for_everyone()  # no process returns before the run is saved

    @contextmanager
    def _report_out_of_memory(self) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError:
            batch_size, accumulation = self.recipe.batch_size, self.recipe.grad_accum_steps
            divisor = 2 if batch_size % 2 == 0 else batch_size
            options = (
                f"--batch {batch_size // divisor} --set grad_accum_steps={accumulation * divisor}"
            )
            if self.run.checkpoint.exists():
                options = f"--resume {options}, which continues from the last checkpoint"
            advice = f"use {options}" if batch_size > 1 else "start a run with a smaller --size"
            raise BarreleyeError(f"Out of GPU memory with --batch {batch_size}; {advice}") from None
