"""Train `overhead` or `overhead-large`. Run it again to resume.

    python -m recipes.overhead.train MODEL WORK_DIRECTORY RUN_DIRECTORY --minutes M [--init FILE]
        [--teacher FILE]

RUN_DIRECTORY/last.safetensors gets the moving average of the weights, for `calibrate`.
"""

import argparse
import json
import logging
import time
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from barreleye.detectors import overhead, overhead_large
from barreleye.training.batches import Batch
from barreleye.training.callbacks import Callback, Checkpoint
from barreleye.training.hardware import select_device
from barreleye.training.recipe import build_recipe
from barreleye.training.trainer import Trainer
from recipes.overhead import networks
from recipes.overhead.distillation import DistillationLoss
from recipes.overhead.tokens import StoredBatches, get_tile_width, read_tensor
from recipes.overhead.windows import WindowBatches, load_pools

COMMON_SETTINGS = {
    "num_workers": 0,
    "cuda_graphs": False,
    "loss.rays": 10,
    "optimizer.min_lr_ratio": 0.03,
}
SETTINGS = {
    overhead.NAME: {
        "batch_size": 16,
        "freeze": 1,
        "freeze_batch_norm": True,
        "optimizer.learning_rate": 4e-4,
        "new_layer_lr_multiplier": 4,
    },
    overhead_large.NAME: {
        "tuning": "pt",
        "optimizer.learning_rate": 1.2e-3,
        "optimizer.weight_decay": 0.05,
    },
}
_LOG_INTERVAL = 60  # seconds

log = logging.getLogger(__name__)


class LossLogger(Callback):
    def __init__(self) -> None:
        self._next_log_time = 0.0

    def on_step_end(self, trainer: Trainer, batch: Batch, losses: Mapping[str, Tensor]) -> None:
        if time.monotonic() > self._next_log_time:
            self._next_log_time = time.monotonic() + _LOG_INTERVAL
            means = trainer.compute_mean_losses(reset=True)
            text = " ".join(f"{name} {mean:.2f}" for name, mean in means.items())
            log.info("Step %d: %s", trainer.state.steps, text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model", choices=SETTINGS)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("run_directory", type=Path)
    parser.add_argument("--minutes", type=float, required=True)
    parser.add_argument("--init", type=Path, help="weights of the same model to start from")
    parser.add_argument("--teacher", type=Path, help="weights of overhead-large to distill")
    parser.add_argument("--set", type=json.loads, default={}, help="recipe keys, as a JSON object")
    return parser.parse_args()


def main() -> None:
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", datefmt="%X")
    arguments, device = parse_arguments(), select_device("auto")
    work_directory, run_directory = arguments.work_directory, arguments.run_directory
    settings = COMMON_SETTINGS | SETTINGS[arguments.model] | {"minutes": arguments.minutes}
    recipe, model = build_recipe(settings | arguments.set), networks.BUILDERS[arguments.model]()
    if arguments.init:
        networks.load_trained_tensors(model, arguments.init)
    callbacks = [LossLogger(), Checkpoint(run_directory)]
    if arguments.model == overhead.NAME:
        batches = WindowBatches(load_pools(work_directory, device), recipe.batch_size)
        new_names = model.get_tensor_names(model.network.head.ray_branch)
        pretrained = model.state_dict().keys() - new_names
        trainer = Trainer(model, recipe, batches, callbacks=callbacks, pretrained=pretrained)
    elif device.type == "cuda":  # computing the tokens of new windows is affordable
        batches = WindowBatches(load_pools(work_directory, device), recipe.batch_size)
        trainer = Trainer(model, recipe, batches, callbacks=callbacks)
        backbone = model.network.backbone
        trainer.feature_cache = lambda _, images: backbone(
            images.float(), backbone.dinov2(images.float(), get_tile_width(trainer.state.batches))
        )
    else:
        trainer = Trainer(model, recipe, StoredBatches(work_directory), callbacks=callbacks)
        trainer.feature_cache = lambda paths, images: model.network.backbone(
            images.float(), read_tensor(paths[0], "tokens").to(device).float()
        )
    if arguments.teacher:
        networks.load_trained_tensors(teacher := networks.build_large_model(), arguments.teacher)
        teacher.to(device, memory_format=torch.channels_last)
        trainer.loss_terms["teacher"] = DistillationLoss(teacher, trainer.recipe.precision)
    if (checkpoint := run_directory / "checkpoint.safetensors").exists():
        trainer.load_checkpoint(checkpoint)
    trainer.fit()


if __name__ == "__main__":
    main()
