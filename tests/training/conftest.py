import pytest
import torch
from support import TINY

from barreleye import read_dataset
from barreleye.training.batches import DatasetBatches
from barreleye.training.defaults import apply_model_defaults
from barreleye.training.initial_model import build_initial_model
from barreleye.training.recipe import build_recipe
from barreleye.training.trainer import Trainer


@pytest.fixture
def create_trainer(garage):
    """Return a factory of small Trainers. It takes recipe settings, and Trainer's options."""

    def create(settings=None, device="cpu", **options):
        settings = {"tuning": "ft"} | (settings or {})
        defaults = {
            "model": "timm/test_resnet",
            "init": None if settings["tuning"] == "scratch" else "random",
            "prompt": "frame:8",
            "optimizer.learning_rate": 0.01,
            "warmup_ratio": 0,
            "num_workers": 0,
        }
        recipe = apply_model_defaults(build_recipe(TINY, defaults, settings), None)
        dataset = read_dataset(garage, "train")
        model, pretrained, _ = build_initial_model(recipe, dataset)
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 and name.endswith("weight") and not parameter.any():
                torch.nn.init.ones_(parameter)  # timm initializes some norms to zero
        batches = DatasetBatches(dataset, recipe, model.spec)
        return Trainer(model, recipe, batches, pretrained=pretrained, device=device, **options)

    return create
