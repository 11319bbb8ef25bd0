import numpy as np
import pytest
import torch
from support import detect_raw

import barreleye
from barreleye import BarreleyeError, ModelSpec, read_dataset
from barreleye.models.model import DetectionModel, TorchNetwork
from barreleye.models.serialization import save_model
from barreleye.pipeline.predictor import Predictor
from barreleye.structures import Architecture, PromptSpec
from barreleye.training.prompts import build_prompt_spec
from barreleye.training.recipe import Recipe


def test_a_prompt_that_does_not_fit_is_rejected():
    prompt = PromptSpec(design="frame", padding=242, image_size=(640, 483))
    with pytest.raises(BarreleyeError, match=r"--prompt frame:242: .* half of 640x483"):
        DetectionModel(
            ModelSpec(architecture={"name": "yolox-nano"}, classes=("a",), prompt=prompt)
        )


def test_a_ring_finds_its_circle_in_the_frames(garage):
    spec = build_prompt_spec(Recipe(prompt="ring:9", image_size=192), read_dataset(garage, "train"))
    assert spec.ellipse == pytest.approx((96,) * 4, abs=1.5)


@pytest.mark.parametrize(
    ("head", "design"), [("residual", "frame"), ("polar", "canvas"), ("box", "fill")]
)
def test_torch_and_the_export_give_the_same_shapes(tmp_path, head, design, caplog):
    torch.manual_seed(0)
    prompt = PromptSpec(design=design, padding=15, image_size=(160, 121))
    spec = ModelSpec(
        architecture=Architecture(name="yolox-nano", head=head),
        classes=("a",),
        size=160,
        prompt=prompt,
    )
    model, image = (
        DetectionModel(spec),
        np.random.default_rng(0).integers(0, 256, (966, 1280, 3), np.uint8),
    )
    torch.nn.init.normal_(model.prompt.delta, std=40)
    for module in model.modules():
        module.momentum = 1.0
    model.train()(torch.randint(0, 256, (4, 3, *prompt.canvas[::-1]), dtype=torch.uint8))
    save_model(model.eval(), tmp_path / "weights.safetensors")
    exported = barreleye.export(tmp_path / "weights.safetensors", tmp_path / "model.onnx")
    expected = detect_raw(Predictor(TorchNetwork(model)), image, 160, prompt)[:5]
    actual = barreleye.load(exported)(image, conf=0)[:5]
    assert len(expected) == 5 and np.abs(expected.boxes - actual.boxes).max() < 0.5
    assert head == "box" or np.abs(np.subtract(expected.polygons, actual.polygons)).max() < 0.5

    barreleye.load(exported, size=320)
    assert "prompt is left out" in caplog.text
