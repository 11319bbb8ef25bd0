import json

import pytest
from support import TINY

import barreleye
from barreleye.models.backbones import TimmBackbone


@pytest.mark.usefixtures("fast_saves")
def test_a_frozen_backbone_runs_once_for_each_image(garage, tmp_path, monkeypatch):
    settings = TINY | {"model": "timm/test_resnet", "init": "random", "tuning": "pt", "epochs": 3}
    settings |= {"augment": "none", "optimizer.name": "sgd", "val_interval": 3}
    inputs, forward = [], TimmBackbone.forward

    def record_inputs(self, pixels):
        inputs.extend(pixels if pixels.shape[2:] == (64, 64) else ())
        return forward(self, pixels)

    def train_box_loss(name):
        run = barreleye.train(garage, tmp_path / name, set=settings, device="cpu")
        assert not (run / "features").exists()
        return json.loads((run / "summary.json").read_text())["result"]["loss_box"]

    monkeypatch.setattr(TimmBackbone, "forward", record_inputs)
    cached_loss = train_box_loss("cached")
    assert len(inputs) == 8 + 3  # the training images, and one validation
    monkeypatch.setattr("barreleye.training.job.can_cache_features", lambda recipe: False)
    assert cached_loss == pytest.approx(train_box_loss("uncached"), 0.03)
