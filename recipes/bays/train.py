"""Train the bay classifier.

python -m recipes.bays.train YOLOX_NANO.onnx TILE_DIRECTORY RUN_DIRECTORY [--hold-out] [--epochs N]
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from barreleye.training.batches import Batch
from barreleye.training.callbacks import Callback, Checkpoint
from barreleye.training.recipe import build_recipe
from barreleye.training.trainer import Trainer
from barreleye.training.tuning import recalibrate_batch_norms
from recipes.bays.batches import BayBatches, Tiles, crop_input
from recipes.bays.network import BayNetwork, BayOutputs
from recipes.bays.tiles import OCCUPIED, UNLABELED

# ACPDS's frames are numbered in the order of capture, so these ranges are whole car parks.
HELD_OUT_ACPDS_FRAMES = [
    *range(89, 114),
    *range(6564, 6590),
    *range(6745, 6763),
    *range(6795, 6811),
]
HELD_OUT_RENDERED_FRAMES = list(range(15))
_LABEL_SMOOTHING = 0.01
SETTINGS = {
    "optimizer.learning_rate": 2e-3,
    "optimizer.weight_decay": 0.05,
    "new_layer_lr_multiplier": 1.5,
    "num_workers": 1,
    "precision": "float32",
}


def compute_losses(
    batches: BayBatches, model: nn.Module, batch: Batch, outputs: BayOutputs
) -> dict[str, Tensor]:
    """The loss of the map teaches the network with every labeled bay in a view, not only one."""
    batches.record_errors(batch, outputs.logits)
    states, targets = batch.extras["states"], batch.extras["is_occupied"]
    targets = targets + _LABEL_SMOOTHING * (1 - 2 * targets)
    weights = (states != UNLABELED).float()
    map_targets = (states == OCCUPIED).float()
    map_loss = binary_cross_entropy_with_logits(outputs.logit_maps, map_targets, weights)
    return {
        "bay": binary_cross_entropy_with_logits(outputs.logits, targets),
        "map": map_loss / weights.mean(),
    }


class Validation(Callback):
    """Prints the accuracy and log loss on held-out tiles every `interval` epochs."""

    def __init__(self, splits: dict[str, tuple[Tiles, np.ndarray]], interval: int) -> None:
        self._interval, self._splits = interval, {}
        for name, (tiles, indices) in splits.items():
            crops = (crop_input(tiles.images[i], tiles.polygons[i], np.eye(2)) for i in indices)
            images = torch.from_numpy(np.array([np.dstack(crop[:2]) for crop in crops]))
            self._splits[name] = (
                images.permute(0, 3, 1, 2),
                torch.tensor(tiles.is_occupied[indices]),
            )

    @torch.no_grad()
    def on_epoch_end(self, trainer: Trainer) -> None:
        if int(trainer.epoch) % self._interval:
            return
        metrics = trainer.compute_mean_losses(reset=True)
        for name, (images, targets) in self._splits.items():
            batches = images.to(trainer.device).split(128)
            logits = torch.cat([trainer.ema_model(batch).logits for batch in batches]).cpu()
            metrics[f"{name} accuracy"] = ((logits > 0) == targets).float().mean()
            metrics[f"{name} loss"] = binary_cross_entropy_with_logits(logits, targets.float())
        summary = ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())
        print(f"epoch {trainer.epoch:.0f}: {summary}", flush=True)


def train_classifier(arguments: argparse.Namespace) -> None:
    real, rendered = (Tiles.read(arguments.tiles / name) for name in ("acpds", "rendered"))
    is_real_held_out = np.isin(real.frame_numbers, HELD_OUT_ACPDS_FRAMES) & arguments.hold_out
    is_rendered_held_out = np.isin(rendered.frame_numbers, HELD_OUT_RENDERED_FRAMES)
    batches = BayBatches(
        real, np.flatnonzero(~is_real_held_out), rendered, np.flatnonzero(~is_rendered_held_out)
    )
    splits = {"rendered": (rendered, np.flatnonzero(is_rendered_held_out))}
    if arguments.hold_out:
        splits["real"] = real, np.flatnonzero(is_real_held_out)

    torch.manual_seed(0)
    model = BayNetwork(arguments.stock)
    pretrained = {name for name in model.state_dict() if name.startswith(("stem.", "stages."))}
    norms = [
        module
        for module in (*model.stem.modules(), *model.stages.modules())
        if isinstance(module, nn.BatchNorm2d)
    ]
    images = torch.cat([batches[index].images for index in range(4)]).permute(0, 3, 1, 2)
    recalibrate_batch_norms(model, images, norms)
    trainer = Trainer(
        model.train(),
        build_recipe(SETTINGS | {"epochs": arguments.epochs}),
        batches,
        loss_terms={"bay": partial(compute_losses, batches)},
        callbacks=[Validation(splits, max(arguments.epochs // 5, 1)), Checkpoint(arguments.run)],
        pretrained=pretrained,
    )
    if (checkpoint_path := arguments.run / "checkpoint.safetensors").exists():
        trainer.load_checkpoint(checkpoint_path)
    trainer.fit()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for argument_name in ("stock", "tiles", "run"):
        parser.add_argument(argument_name, type=Path)
    parser.add_argument("--epochs", type=int, default=45, help="of 100 batches each")
    parser.add_argument("--hold-out", action="store_true", help="validate on real car parks too")
    train_classifier(parser.parse_args())
