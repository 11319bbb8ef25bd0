"""Writing a run directory, in an order that keeps it consistent if the process is killed."""

import csv
import io
import shutil
import time
from collections.abc import Sequence
from typing import Any

from accelerate.utils import gather_object

from barreleye.camera.radial_bins import RadialBins
from barreleye.files import PathLike, write_file, write_json
from barreleye.media.images import write_image
from barreleye.models.serialization import read_model, save_model
from barreleye.progress import log
from barreleye.reports.page import write_report
from barreleye.training.callbacks import Checkpoint, Metrics
from barreleye.training.export import export_onnx
from barreleye.training.prompts import render_prompt
from barreleye.training.trainer import Trainer
from barreleye.training.validation import Validation, exceeds_baseline, format_metrics

_TRAINING_TIME_PER_EXPORT = 40  # as a multiple of the duration of an ONNX export


class RunWriter(Checkpoint):
    """Also writes model.onnx, best.safetensors, results.csv, report.html and summary.json."""

    def __init__(self, directory: PathLike, validation: Validation | None) -> None:
        super().__init__(directory)
        self._validation = validation
        self._exported_version: tuple[int, bool] | None = None  # step, and whether the baseline
        self._next_export_time = 0.0

    def on_validation_end(self, trainer: Trainer, metrics: Metrics) -> None:
        if not trainer.is_finished:
            self.save(trainer)

    def on_train_end(self, trainer: Trainer) -> None:
        trainer.record_read_errors(gather_object(trainer.read_errors))
        self._next_export_time = 0.0
        self.save(trainer)
        if trainer.is_finished and trainer.state.start:
            _log_comparison(trainer)

    def write_files(self, trainer: Trainer) -> None:
        """Write model.onnx before the checkpoint, and summary.json last.

        If either of those says that the run has finished, model.onnx is then the final one.
        best.safetensors follows the checkpoint, from which a resumed run can write it again.
        """
        run, state = self.run, trainer.state
        is_best = state.best_step == state.steps and not state.kept_start
        self._export_model(trainer, is_best)
        super().write_files(trainer)
        if is_best:
            save_model(trainer.ema_model, run.best_weights)
        if state.history:
            write_file(run.path / "results.csv", _format_csv(state.history))
        if trainer.is_finished:
            shutil.rmtree(run.features, ignore_errors=True)
            if self._validation and state.history:
                self._write_report(trainer, self._validation)
        write_json(run.summary, _build_summary(trainer))

    def _export_model(self, trainer: Trainer, is_best: bool) -> None:
        state, start_time = trainer.state, time.monotonic()
        best_step = state.best_step if trainer.recipe.export_checkpoint == "best" else None
        version = (state.steps if best_step is None else best_step, state.kept_start)
        if version == self._exported_version or start_time < self._next_export_time:
            return
        is_current = best_step is None or is_best
        model = trainer.ema_model if is_current else read_model(self.run.best_weights)
        write_file(self.run.onnx, export_onnx(model), durable=True)
        if model.prompt:
            write_image(self.run.path / "prompt.png", render_prompt(model.prompt))
        self._exported_version, now = version, time.monotonic()
        self._next_export_time = now + _TRAINING_TIME_PER_EXPORT * (now - start_time)

    def _write_report(self, trainer: Trainer, validation: Validation) -> None:
        recipe, state, metrics = trainer.recipe, trainer.state, None
        if result := validation.exported_result:
            evaluator = result.evaluator
            radial_bins = RadialBins(evaluator.samples, recipe.get_cameras())
            metrics = evaluator.compute_metrics() | evaluator.compute_breakdown(radial_bins)
        note = f"{recipe.model}, on validation images of {validation.validator.dataset.path.name}."
        if recipe.export_checkpoint == "best":
            note += " They also selected the weights, so the scores are slightly optimistic."
        if state.start:
            note += f" {_format_comparison(trainer)}"
        title = f"Training of {self.run.path.name}"
        write_report(self.run.path / "report.html", title, metrics, state.history, subtitle=note)


def _get_result(trainer: Trainer) -> Metrics | None:
    """Return the history entry of the exported weights; if the baseline is exported, the best."""
    state = trainer.state
    if state.kept_start:
        return max(state.history, key=lambda entry: entry["fitness"], default=None)
    step = state.best_step if trainer.recipe.export_checkpoint == "best" else state.steps
    return next((entry for entry in state.history if entry["step"] == step), None)


def _format_comparison(trainer: Trainer) -> str:
    state, result = trainer.state, _get_result(trainer)
    assert state.start and result
    text = (
        f"Pretrained baseline, {state.start['view']}: {format_metrics(state.start)}. "
        f"Fine-tuned, {trainer.recipe.view}: {format_metrics(result)}. "
        f"Validation images: {result['val_frames']}."
    )
    if state.kept_start:
        return f"{text} No checkpoint exceeded the baseline, so the baseline is exported."
    if not state.can_export_start and not exceeds_baseline(result, state.start):
        return (
            f"{text} No checkpoint exceeded the baseline, but it lacks the requested architecture "
            "or a class, so the fine-tuned model is exported."
        )
    return text


def _log_comparison(trainer: Trainer) -> None:
    state, result = trainer.state, _get_result(trainer)
    is_worse = not state.kept_start and result and not exceeds_baseline(result, state.start)
    (log.warning if is_worse else log.info)("%s", _format_comparison(trainer))


def _format_csv(history: Sequence[Metrics]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for entry in history for key in entry)))
    writer.writeheader()
    writer.writerows(history)
    return text.getvalue()


def _build_summary(trainer: Trainer) -> dict[str, Any]:
    state, parameters = trainer.state, list(trainer.model.parameters())
    prompt = trainer.ema_model.prompt
    return {
        "finished": trainer.is_finished,
        "stopped_early": state.stopped_early,
        "steps": state.steps,
        "epochs": trainer.epoch,
        "seconds": state.seconds,
        "parameters": sum(p.numel() for p in parameters),
        "tunable_parameters": sum(p.numel() for p in parameters if p.requires_grad),
        "prompt_parameters": prompt.delta.numel() if prompt else 0,
        "prompt_level": prompt.delta.abs().mean().item() if prompt else None,
        "best_step": state.best_step,
        "start": state.start,
        "result": _get_result(trainer),
        "kept_start": state.kept_start,
        "history": state.history,
        "unreadable": trainer.read_errors,
    }
