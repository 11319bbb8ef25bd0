"""The training loop. Validation, checkpoints, export and logging are callbacks."""

import math
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device
from timm.layers import convert_sync_batchnorm
from torch import Tensor, nn

from barreleye.errors import BarreleyeError, summarize_error
from barreleye.files import PathLike
from barreleye.models.model import DetectionModel, Outputs
from barreleye.progress import log
from barreleye.signals import handle_stop_signals
from barreleye.training import distributed, hardware
from barreleye.training.batches import Batch, BatchSource
from barreleye.training.callbacks import Callback
from barreleye.training.checkpoint import (
    CheckpointContent,
    TrainerState,
    read_checkpoint,
    write_checkpoint,
)
from barreleye.training.cuda_graphs import GraphedModel
from barreleye.training.feature_cache import FeatureCache
from barreleye.training.loader import open_loader
from barreleye.training.loss_terms import LossTerm, build_loss_terms
from barreleye.training.optimizers import JointOptimizer, ModelEma, build_parameter_groups
from barreleye.training.recipe import DEFAULT_EPOCHS, Recipe
from barreleye.training.tuning import Phase, apply_phase, find_batch_norms, get_phase

_LOSS_CHECK_INTERVAL = 20  # steps; reading the loss synchronizes with the device
_MIN_RESUMED_MINUTES = 0.5  # enough to validate and save
_EXIT_SECONDS = 6.0  # for the report, and for Python and torch to shut down


class _LossModule(nn.Module):
    """What DDP wraps. Its forward pass must include the losses, which may use parameters too."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute_losses: Callable[[], dict[str, Tensor]]) -> dict[str, Tensor]:
        return compute_losses()


class Trainer:
    """Trains `model` on `batches` with the optimizer, schedule and tuning strategy of `recipe`.

    model       a `DetectionModel`; or any module that takes (B, 3, H, W) uint8 images, for which
                the caller provides the loss, and sets `requires_grad` and the training mode
    batches     a `BatchSource`: `len` is the batches per epoch, and any index gives a `Batch`
    loss_terms  functions `(model, batch, outputs) -> loss` by name, which are added to the loss;
                the name "detection" replaces the model's own loss
    callbacks   called in this order at each event
    pretrained  names of the tensors that use the base learning rate; by default all
    parameter_groups  as for a torch optimizer, instead of the groups that `pretrained` implies
    start_time  the `time.monotonic()` from which `recipe.minutes` counts; by default now

    >>> recipe = build_recipe({"epochs": 3})
    >>> trainer = Trainer(model, recipe, batches, callbacks=[Checkpoint("run")])
    >>> trainer.fit()
    >>> trainer.ema_model(images)
    """

    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe,
        batches: BatchSource,
        *,
        loss_terms: Mapping[str, LossTerm] | None = None,
        callbacks: Iterable[Callback] = (),
        pretrained: Set[str] | None = None,
        parameter_groups: Sequence[dict[str, Any]] | None = None,
        device: str | torch.device = "auto",
        start_time: float | None = None,
    ) -> None:
        self.device = hardware.set_up_device(device)
        recipe = recipe.with_defaults({"epochs": DEFAULT_EPOCHS})
        self.recipe = recipe = hardware.resolve_hardware_settings(recipe, self.device)
        self.accelerator = accelerator = hardware.create_accelerator(recipe, self.device)
        self.batches, self.callbacks = batches, list(callbacks)
        self.should_stop = False  # a callback sets this to finish the run early
        self.exit_stack = ExitStack()  # closed when `fit` ends, also after an error
        self.feature_cache: FeatureCache | None = None
        self.read_errors: list[str] = []  # one message for each unreadable image
        self._start_time = time.monotonic() if start_time is None else start_time
        self._budget_minutes = recipe.minutes or math.inf
        self._loss_sums: dict[str, Tensor] = {}
        self._loss_count = 0

        pretrained = model.state_dict().keys() if pretrained is None else pretrained
        self.state = TrainerState(pretrained=sorted(pretrained))
        if recipe.sync_batch_norm and accelerator.use_distributed:
            model = convert_sync_batchnorm(model)
        self.model: Any = model.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        distributed.broadcast_state(model)
        self._ema = ModelEma(model, recipe)
        detector = model if isinstance(model, DetectionModel) else None
        self.loss_terms = build_loss_terms(detector, recipe, pretrained) if detector else {}
        self.loss_terms |= loss_terms or {}
        if not self.loss_terms:
            raise BarreleyeError(f"loss_terms is required for a {type(model).__name__}")
        for module in self._get_loss_modules().values():
            module.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

        self._frozen_norms = find_batch_norms(model, pretrained) if recipe.freeze_batch_norm else []
        # DDP registers the parameters that require gradients now, so use the last phase's.
        if detector:
            apply_phase(detector, get_phase(recipe.tuning, 1), self._frozen_norms, recipe.freeze)
        groups = parameter_groups or build_parameter_groups(model, recipe, pretrained)
        self.optimizer = JointOptimizer(groups, detector and detector.prompt, recipe)
        self._prepared_model = accelerator.prepare_model(_LossModule(model))
        self._prepared_optimizer = accelerator.prepare_optimizer(self.optimizer)
        self._forward: Callable[..., Outputs] = model
        self._phase: Phase | None = None

    @property
    def ema_model(self) -> Any:
        """The moving average of the weights, which is validated and exported."""
        return self._ema.model

    @property
    def epoch(self) -> float:
        return self.state.batches / len(self.batches)

    @property
    def is_finished(self) -> bool:
        return self.state.progress >= 1

    def fit(self) -> None:
        """Train to the end of the schedule.

        After Ctrl-C or SIGTERM, `on_train_end` is called, and KeyboardInterrupt is raised.
        """
        with self.exit_stack, handle_stop_signals() as interrupt:
            self.notify("on_train_start")
            if not self.is_finished:
                self._run_loop(interrupt)
            self.notify("on_train_end")
        if not self.is_finished:
            log.warning("Interrupted at step %d; continue with --resume.", self.state.steps)
            raise KeyboardInterrupt

    def train_step(self, batch: Batch) -> dict[str, Tensor]:
        """Run forward and backward on `batch`, and return the detached losses by name.

        The optimizer steps every `grad_accum_steps` batches. Nothing here waits for the device.
        """
        state, accelerator = self.state, self.accelerator
        state.batches += 1
        self.record_read_errors(batch.read_errors)
        self._update_phase()
        torch.manual_seed(self.recipe.seed + state.batches)  # dropout, for an exact resume
        batch = send_to_device(batch, self.device, non_blocking=True)
        with accelerator.accumulate(self._prepared_model):
            losses = self._prepared_model(lambda: self._compute_losses(batch))
            accelerator.backward(torch.stack(list(losses.values())).sum())
            if accelerator.sync_gradients:
                state.steps += 1
                self.optimizer.set_learning_rates(state.steps, state.progress)
                self._prepared_optimizer.step()
                self._prepared_optimizer.zero_grad()
                self._ema.update(state.steps)
        return self._record_losses(losses)

    def autocast(self) -> torch.autocast:
        return hardware.autocast(self.recipe.precision, self.device)

    def notify(self, event: str, *arguments: Any) -> None:
        """Call the method named `event` on every callback."""
        for callback in self.callbacks:
            getattr(callback, event)(self, *arguments)

    def record_read_errors(self, messages: Iterable[str]) -> None:
        for message in messages:
            if message not in self.read_errors:
                self.read_errors.append(message)
                log.warning("Skipped: %s", message)

    def get_remaining_seconds(self) -> float:
        """Return the time budget that is left after what the callbacks reserve for the end."""
        reserved = _EXIT_SECONDS + sum(callback.reserved_seconds for callback in self.callbacks)
        return self._start_time + 60 * self._budget_minutes - reserved - time.monotonic()

    def compute_mean_losses(self, *, reset: bool = False) -> dict[str, float]:
        """Return each loss's mean since the last reset. All processes must call this."""
        if not self._loss_count:
            return {}
        sums = self.accelerator.reduce(torch.stack(list(self._loss_sums.values())), "mean")
        means = dict(zip(self._loss_sums, (sums / self._loss_count).tolist(), strict=True))
        if names := [name for name, mean in means.items() if not math.isfinite(mean)]:
            raise self._build_divergence_error(f"the {names[0]} loss is")
        if reset:
            self._loss_sums, self._loss_count = {}, 0
        return means

    def require_finite_weights(self) -> None:
        flags = [tensor.isfinite().all() for tensor in self.ema_model.state_dict().values()]
        if not torch.stack(flags).all():
            raise self._build_divergence_error("the weights are")

    def save_checkpoint(self, path: PathLike) -> None:
        state_dicts = {name: part.state_dict() for name, part in self._get_components().items()}
        if scaler := self.accelerator.scaler:
            state_dicts["scaler"] = {k: torch.tensor(v) for k, v in scaler.state_dict().items()}
        spec = self.model.spec if isinstance(self.model, DetectionModel) else None
        write_checkpoint(Path(path), CheckpointContent(spec, self.state, state_dicts))

    def load_checkpoint(self, path: PathLike) -> None:
        """Restore the weights, optimizer and position in the schedule."""
        _, self.state, state_dicts = read_checkpoint(Path(path))
        try:
            for name, component in self._get_components().items():
                component.load_state_dict(state_dicts.get(name, {}))
        except (KeyError, RuntimeError, ValueError, IndexError) as error:
            raise BarreleyeError(
                f"Cannot load checkpoint {path}: {summarize_error(error)}"
            ) from None
        if self.accelerator.scaler and "scaler" in state_dicts:
            values = {key: tensor.item() for key, tensor in state_dicts["scaler"].items()}
            self.accelerator.scaler.load_state_dict(values)
        if self.recipe.minutes and not self.is_finished:
            remaining = max(self.recipe.minutes * (1 - self.state.progress), _MIN_RESUMED_MINUTES)
            self._budget_minutes = min(self.recipe.minutes, remaining)

    def reset_time_budget(self) -> None:
        """Give a resumed run all of `recipe.minutes`, instead of the part that it had left."""
        self._budget_minutes = self.recipe.minutes or math.inf

    def _run_loop(self, interrupt: threading.Event) -> None:
        state, recipe = self.state, self.recipe
        with open_loader(self.batches, state.batches, recipe.num_workers, self.device) as loader:
            step_seconds, previous_time = 0.0, time.monotonic()
            while self._update_progress(step_seconds, interrupt):
                completed_epochs, step_start = int(self.epoch), time.monotonic()
                # Accumulated gradients are not checkpointed, so only whole steps are run.
                for _ in range(recipe.grad_accum_steps):
                    losses = self.train_step(batch := next(loader))
                now = time.monotonic()
                state.seconds += now - previous_time
                step_seconds, previous_time = now - step_start, now
                if state.steps % _LOSS_CHECK_INTERVAL == 0:
                    self.compute_mean_losses()
                self.notify("on_step_end", batch, losses)
                if int(self.epoch) > completed_epochs:
                    self.notify("on_epoch_end")

    def _update_progress(self, step_seconds: float, interrupt: threading.Event) -> bool:
        """Advance the schedule, by batches or by time. Return whether to run another step."""
        state, recipe = self.state, self.recipe
        if recipe.epochs is not None:
            progress = self.epoch / recipe.epochs if recipe.epochs else 1.0
        else:
            remaining = self.get_remaining_seconds() - 1.5 * step_seconds
            progress = state.seconds / (state.seconds + remaining) if remaining > 0 else 1.0
        progress, should_stop, is_interrupted = distributed.reduce_max(
            [progress, self.should_stop, interrupt.is_set()], self.device
        )
        if recipe.minutes and progress >= 1 and not state.batches:
            raise BarreleyeError(f"--minutes {recipe.minutes:g} leaves no time to train")
        state.stopped_early = bool(should_stop) and progress < 1
        state.progress = 1.0 if should_stop else min(progress, 1.0)
        return not (self.is_finished or is_interrupted)

    def _update_phase(self) -> None:
        recipe = self.recipe
        if (phase := get_phase(recipe.tuning, self.state.progress)) == self._phase:
            return
        if isinstance(self.model, DetectionModel):
            apply_phase(self.model, phase, self._frozen_norms, recipe.freeze)
        self._phase = phase
        # A graph reuses its gradient buffers, which rules out accumulation.
        is_single_pass = recipe.grad_accum_steps == 1 and not self.accelerator.use_distributed
        if recipe.cuda_graphs and self.device.type == "cuda" and is_single_pass:
            self._forward = GraphedModel(self.model)

    def _compute_losses(self, batch: Batch) -> dict[str, Tensor]:
        images = batch.images.permute(0, 3, 1, 2)
        with self.autocast():
            if self.feature_cache:
                outputs = self._forward(images, self.feature_cache(batch.fingerprints, images))
            else:
                outputs = self._forward(images)
        losses: dict[str, Tensor] = {}
        for name, term in self.loss_terms.items():
            loss = term(self.model, batch, outputs)
            losses |= loss if isinstance(loss, Mapping) else {name: loss}
        for name, loss in losses.items():
            if not isinstance(loss, Tensor) or loss.ndim:
                actual = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(loss)
                raise BarreleyeError(f"The loss term {name} must be a 0-d tensor, got {actual}")
        return losses

    def _record_losses(self, losses: Mapping[str, Tensor]) -> dict[str, Tensor]:
        detached = {name: loss.detach() for name, loss in losses.items()}
        for name, loss in detached.items():
            self._loss_sums[name] = loss.float() + self._loss_sums.get(name, 0)
        self._loss_count += 1
        return detached

    def _get_loss_modules(self) -> dict[str, nn.Module]:
        terms = self.loss_terms.items()
        return {f"loss.{name}": term for name, term in terms if isinstance(term, nn.Module)}

    def _get_components(self) -> dict[str, Any]:
        components = {"model": self.model, "ema": self.ema_model, "optimizer": self.optimizer}
        return components | self._get_loss_modules()

    def _build_divergence_error(self, subject: str) -> BarreleyeError:
        learning_rate = self.recipe.optimizer.learning_rate
        return BarreleyeError(
            f"Training diverged by step {self.state.steps}: {subject} not finite (NaN). The last "
            f"good weights are kept. Start again with --lr below {learning_rate:g}"
        )
