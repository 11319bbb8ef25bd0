import json
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from support import TINY
from timm.models.resnet import BasicBlock

import barreleye
from barreleye import BarreleyeError, ModelSpec, read_dataset
from barreleye.models.backbones import PAPER_BACKBONES, TimmBackbone, TimmConfig
from barreleye.models.losses import LOSS_TERMS
from barreleye.models.model import DetectionModel
from barreleye.models.registry import FAMILIES
from barreleye.structures import Architecture
from barreleye.training.export import require_exportable
from barreleye.training.initial_model import build_initial_model
from barreleye.training.recipe import Recipe

SMALL = "timm/test_resnet"


@pytest.mark.usefixtures("final_export_only")
def test_a_timm_backbone_trains_exports_and_detects(garage, tmp_path):
    original = timm.create_model("test_resnet").eval()
    save_file(original.state_dict(), tmp_path / "timm.safetensors")
    options = {"model": SMALL, "init": tmp_path / "timm.safetensors", "tuning": "pt"}
    run = barreleye.train(garage, tmp_path / "run", set=TINY, **options)
    assert len(barreleye.load(run)(garage / "val/0001.jpg", conf=0))

    reloaded = build_initial_model(
        Recipe(init=str(run)), read_dataset(garage, "train")
    ).model.eval()
    pixels = 255 * torch.rand(1, 3, 64, 64)
    mean, std = (
        torch.tensor(original.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std")
    )
    expected = original.forward_features((pixels / 255 - mean) / std)
    assert torch.allclose(reloaded.network.backbone(pixels)[2], expected, atol=1e-4)


def test_vgg_is_tapped_after_its_pools_and_keeps_its_function_without_biases(monkeypatch):
    # timm builds the classifier, with 120 million weights by default, before it discards it.
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, mlp_ratio=1 / 512))
    original = timm.create_model("vgg19_bn", num_classes=0).eval()
    for layer in original.features:
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.normal_(layer.bias, std=0.1)
    backbone = TimmBackbone(PAPER_BACKBONES["vgg19"])
    backbone.load_pretrained(original.state_dict(), "a file")
    pixels = 255 * torch.rand(1, 3, 64, 64)
    for level, end in zip(backbone.eval()(pixels), (27, 40, 53), strict=True):
        expected = original.features[:end]((pixels - backbone.mean) / backbone.std)
        assert torch.allclose(level, expected, atol=1e-4)


def test_swin_exports_for_every_image_size(monkeypatch):
    # Two blocks for each stage: one with regular windows, and one with shifted windows.
    monkeypatch.setattr(timm, "create_model", partial(timm.create_model, depths=(2, 2, 2, 2)))
    spec = ModelSpec(
        architecture=Architecture(name="timm/swin_tiny_patch4_window7_224"), classes=("a",)
    )
    assert require_exportable(DetectionModel(spec)) is None


def test_another_models_weights_are_rejected():
    with pytest.raises(BarreleyeError, match="a file: not timm's weights"):
        TimmBackbone(TimmConfig("test_resnet")).load_pretrained(
            timm.create_model("test_convnext").state_dict(), "a file"
        )


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("timm/test_vit", "strides 8, 16 and 32"),
        ("timm/hf-hub:a/b", "no model"),
        ("timm/nonesuch", "no model"),
    ],
)
def test_unsupported_backbones_are_rejected(name, message):
    with pytest.raises(BarreleyeError, match=message):
        barreleye.build_model(name, ["a"])


def test_resnet50_starts_from_detrs_coco_weights(detr):
    backbone = TimmBackbone(PAPER_BACKBONES["resnet50"])
    backbone.load_pretrained(None, "the hub")
    from transformers import AutoModelForObjectDetection

    reference = AutoModelForObjectDetection.from_pretrained(detr).state_dict()
    [expected] = [
        tensor for key, tensor in reference.items() if key.endswith("layer4.2.conv3.weight")
    ]
    assert np.array_equal(backbone.body.layer4[2].conv3.weight.detach(), expected)


class TinyBackbone(torch.nn.Module):
    def __init__(self, first_stride=8):
        super().__init__()
        self.convs = torch.nn.ModuleList(
            torch.nn.Conv2d(3, 8, stride, stride) for stride in (first_stride, 16, 32)
        )

    def forward(self, pixels):
        return [conv(pixels / 255) for conv in self.convs]


@pytest.fixture
def isolated_registries():
    with patch.dict(FAMILIES), patch.dict(LOSS_TERMS):
        yield


@pytest.mark.usefixtures("isolated_registries", "final_export_only")
def test_a_registered_backbone_and_loss_term_train(garage, tmp_path):
    def compute_constant(model, outputs, targets):
        return 0 * outputs.features[0].sum() + 3

    barreleye.register_backbone("tiny-net", TinyBackbone)
    barreleye.register_loss("constant", compute_constant)
    state = TinyBackbone().state_dict()
    save_file(state, weights := tmp_path / "backbone.safetensors")
    settings = TINY | {"tuning": "pt", "loss.terms": {"constant": 0.5}}
    run = barreleye.train(garage, tmp_path / "run", model="tiny-net", init=weights, set=settings)
    assert json.loads((run / "summary.json").read_text())["history"][-1]["loss_constant"] == 1.5
    torch.testing.assert_close(barreleye.load_torch_model(run).network.backbone.state_dict(), state)
    with pytest.raises(BarreleyeError, match=r"konstant.*did you mean constant"):
        barreleye.train(garage, tmp_path / "other", set=TINY | {"loss.terms": {"konstant": 1}})

    del FAMILIES["tiny-net"]  # the ONNX file needs no registration
    assert len(barreleye.load(run)(garage / "val/0001.jpg", conf=0))


@pytest.mark.usefixtures("isolated_registries")
def test_invalid_registrations_are_rejected():
    with pytest.raises(BarreleyeError, match="'yolox-s'"):
        barreleye.register_backbone("yolox-s", TinyBackbone)
    with pytest.raises(BarreleyeError, match="'box'"):
        barreleye.register_loss("box", print)
    barreleye.register_backbone("stride-4", lambda: TinyBackbone(first_stride=4))
    with pytest.raises(BarreleyeError, match=r"strides 8, 16 and 32.*\(1, 8, 16, 24\)"):
        barreleye.build_model("stride-4", ["a"])


@pytest.mark.usefixtures("final_export_only")
def test_a_timm_model_without_a_pretrained_config_trains_from_random_weights(
    garage, tmp_path, caplog
):
    @timm.models.register_model
    def barreleye_test_resnet(pretrained=False, **options):
        options |= {"block": BasicBlock, "layers": (1, 1, 1, 1), "channels": (8, 8, 8, 8)}
        return timm.models.build_model_with_cfg(
            timm.models.ResNet, "barreleye_test_resnet", pretrained, **options
        )

    settings = TINY | {"tuning": "ft"}
    run = barreleye.train(
        garage, tmp_path / "run", model="timm/barreleye_test_resnet", set=settings
    )
    assert (run / "model.onnx").exists() and "trains from scratch" in caplog.text
