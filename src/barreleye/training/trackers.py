"""Logging losses and metrics to TensorBoard, Weights & Biases or MLflow, through Accelerate."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

import torch
from accelerate.tracking import GeneralTracker, MLflowTracker, TensorBoardTracker, WandBTracker
from torch import Tensor

from barreleye.errors import BarreleyeError, summarize_error
from barreleye.training import distributed
from barreleye.training.batches import Batch
from barreleye.training.callbacks import Callback, Metrics
from barreleye.training.trainer import Trainer

_LOG_INTERVAL = 10  # steps
_PROJECT = "barreleye"


def require_logger(name: str) -> None:
    if find_spec(name) is None:
        raise BarreleyeError(f"--logger {name} requires the {name} package: pip install {name}")


class ExperimentLogger(Callback):
    """Logs to the recipe's `logger`. W&B and MLflow read their own environment variables."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._tracker: GeneralTracker | None = None

    def on_train_start(self, trainer: Trainer) -> None:
        if not distributed.is_main_process():
            return
        name = trainer.recipe.logger
        self._tracker = tracker = self._create_tracker(name)
        try:
            tracker.start()
        except Exception as error:  # each library has its own errors, such as a missing API key
            raise BarreleyeError(f"--logger {name}: {summarize_error(error)}") from None
        trainer.exit_stack.callback(tracker.finish)
        if name != "tensorboard":  # which would list the configuration as a second run
            tracker.store_init_configuration(trainer.recipe.get_settings())

    def on_step_end(self, trainer: Trainer, batch: Batch, losses: Mapping[str, Tensor]) -> None:
        if self._tracker and trainer.state.steps % _LOG_INTERVAL == 1:
            scalars = torch.stack(list(losses.values())).tolist()
            values = {f"train/{name}": value for name, value in zip(losses, scalars, strict=True)}
            network_groups = trainer.optimizer.optimizers[0].param_groups
            values["train/learning_rate"] = network_groups[-1]["lr"]
            self._tracker.log(values, step=trainer.state.steps)

    def on_validation_end(self, trainer: Trainer, metrics: Metrics) -> None:
        if self._tracker:
            names = [name for name in metrics if "_ap" in name or name == "fitness"]
            self._tracker.log({f"val/{n}": metrics[n] for n in names}, step=trainer.state.steps)

    def _create_tracker(self, name: str) -> GeneralTracker:
        run_name = self._directory.resolve().name
        if name == "wandb":
            return WandBTracker(_PROJECT, name=run_name, dir=str(self._directory))
        if name == "mlflow":
            return MLflowTracker(_PROJECT, run_name=run_name)
        return TensorBoardTracker("tensorboard", self._directory)
