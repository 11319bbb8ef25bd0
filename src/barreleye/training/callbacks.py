"""The `Callback` interface, and the callbacks that need no dataset."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from barreleye.files import PathLike
from barreleye.models.model import DetectionModel
from barreleye.models.serialization import save_model, write_tensors
from barreleye.progress import create_progress_bar, log
from barreleye.training import distributed
from barreleye.training.batches import Batch
from barreleye.training.run_directory import RunDirectory

if TYPE_CHECKING:
    from barreleye.training.trainer import Trainer

Metrics = dict[str, Any]  # `val_frames`, `fitness`, `box_ap50` and so on

_MIN_SAVE_INTERVAL = 20.0  # seconds
_TRAINING_TIME_PER_SAVE = 40  # as a multiple of the duration of a save


class Callback:
    """Override any of these methods. Under `accelerate launch`, every process calls them.

    `reserved_seconds` is the time that `on_train_end` needs within a `minutes` budget.

    >>> class StopAtTarget(barreleye.Callback):
    ...     def on_validation_end(self, trainer, metrics):
    ...         trainer.should_stop = metrics["box_ap50"] > 0.9
    """

    reserved_seconds: float = 0.0

    def on_train_start(self, trainer: Trainer) -> None:
        """Called before the first step, also of a resumed run."""

    def on_step_end(self, trainer: Trainer, batch: Batch, losses: Mapping[str, Tensor]) -> None:
        """Called after each optimizer step, with its last batch and that batch's losses."""

    def on_epoch_end(self, trainer: Trainer) -> None:
        """Called after the step that completes an epoch."""

    def on_validation_end(self, trainer: Trainer, metrics: Metrics) -> None:
        """`metrics` is the new entry of `trainer.state.history`."""

    def on_train_end(self, trainer: Trainer) -> None:
        """Called when the run has finished or is interrupted: see `trainer.is_finished`."""


class ProgressBar(Callback):
    def on_train_start(self, trainer: Trainer) -> None:
        layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left{postfix}"
        initial = trainer.state.progress
        bar = create_progress_bar("Training", 1.0, bar_format=layout, smoothing=0, initial=initial)
        self._bar = trainer.exit_stack.enter_context(bar)

    def on_step_end(self, trainer: Trainer, batch: Batch, losses: Mapping[str, Tensor]) -> None:
        self._bar.set_postfix_str(f"epoch {trainer.epoch:.1f}", refresh=False)
        self._bar.update(trainer.state.progress - self._bar.n)

    def on_train_end(self, trainer: Trainer) -> None:
        self._bar.close()


class EarlyStopping(Callback):
    """Finishes the run after `rounds` consecutive validations without a higher fitness."""

    def __init__(self, rounds: int) -> None:
        self._rounds = rounds

    def on_validation_end(self, trainer: Trainer, metrics: Metrics) -> None:
        fitness = [entry["fitness"] for entry in trainer.state.history]
        rounds_since_best = len(fitness) - 1 - fitness.index(max(fitness))
        # A model that trains from scratch scores 0 for its first epochs.
        if rounds_since_best >= self._rounds and max(fitness) > 0 and not trainer.is_finished:
            log.info("Stopping early: no improvement in %d validations.", rounds_since_best)
            trainer.should_stop = True


class Checkpoint(Callback):
    """Writes checkpoint.safetensors and last.safetensors into `directory`.

    It saves at the start, at the end, and periodically, using at most 1/40 of the time.
    """

    def __init__(self, directory: PathLike) -> None:
        self.run = RunDirectory(Path(directory))
        self._next_save_time = 0.0

    def on_train_start(self, trainer: Trainer) -> None:
        if not trainer.is_finished:
            self.save(trainer)

    def on_step_end(self, trainer: Trainer, batch: Batch, losses: Mapping[str, Tensor]) -> None:
        if time.monotonic() > self._next_save_time:
            self.save(trainer)

    def on_train_end(self, trainer: Trainer) -> None:
        self.save(trainer)

    def save(self, trainer: Trainer) -> None:
        if not distributed.is_main_process():
            return
        start_time = time.monotonic()
        trainer.require_finite_weights()
        self.write_files(trainer)
        seconds = time.monotonic() - start_time
        self.reserved_seconds = max(self.reserved_seconds, 1.5 * seconds)
        interval = max(_MIN_SAVE_INTERVAL, _TRAINING_TIME_PER_SAVE * seconds)
        self._next_save_time = time.monotonic() + interval

    def write_files(self, trainer: Trainer) -> None:
        if isinstance(model := trainer.ema_model, DetectionModel):
            save_model(model, self.run.last_weights)
        else:
            write_tensors(self.run.last_weights, model.state_dict(), {})
        trainer.save_checkpoint(self.run.checkpoint)
