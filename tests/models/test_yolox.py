import os

import numpy as np
import onnxruntime
import pytest
import torch

from barreleye import BarreleyeError, ModelSpec, read_dataset, read_image
from barreleye.geometry.letterbox import resize_image
from barreleye.models.grid import flatten_maps
from barreleye.models.model import DetectionModel
from barreleye.models.pretrained import read_weights
from barreleye.models.yolox.official import iterate_official_layers
from barreleye.nn import ConvBlock
from barreleye.structures import Architecture
from barreleye.structures.classes import COCO_NAMES
from barreleye.training.initial_model import build_initial_model
from barreleye.training.recipe import Recipe


def make_model(name="yolox-nano", head="box", classes=COCO_NAMES):
    return DetectionModel(
        ModelSpec(architecture=Architecture(name=name, head=head), classes=classes)
    )


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize(
    ("size", "millions"),
    [("nano", 0.91), ("tiny", 5.06), ("s", 8.97), ("m", 25.33), ("l", 54.21), ("x", 99.07)],
)
def test_sizes_have_yoloxs_parameter_counts(size, millions):
    with torch.device("meta"):
        assert round(count_parameters(make_model(f"yolox-{size}")) / 1e6, 2) == millions


@pytest.mark.parametrize(
    ("name", "neck_and_head", "total"),
    [
        ("darknet53", 27_149_889, 54_225_857),
        ("vgg19", 27_149_889, 47_706_113),
        ("swin-t", 18_498_753, 46_019_259),
        ("swin-s", 18_498_753, 67_337_163),
    ],
)
def test_the_papers_backbones_have_its_parameter_counts(name, neck_and_head, total):
    with torch.device("meta"):
        network = make_model(name, "polar").network
    neck = network.neck if name == "darknet53" else network.neck[1]
    assert (count_parameters(neck) + count_parameters(network.head), count_parameters(network)) == (
        neck_and_head,
        total,
    )


def test_loaded_weights_give_the_onnx_files_outputs(shared, nano):
    image = resize_image(read_image(shared / "data/lenses/woodscape/front.jpg"), (416, 416))
    session = onnxruntime.InferenceSession(nano)
    bgr = image[None, ..., ::-1].transpose(0, 3, 1, 2).astype(np.float32)
    [reference] = session.run(None, {session.get_inputs()[0].name: bgr})
    with torch.no_grad():
        rows = flatten_maps(read_weights(nano)(torch.tensor(image).permute(2, 0, 1)[None]).maps)[0]
    actual = torch.cat([rows[..., :4], rows[..., 4:].sigmoid()], dim=2)
    assert np.abs(actual.numpy() - reference).max() < 1e-3


def test_vehicle_starts_from_car_bus_and_truck_and_rays_on_the_ellipse(shared, nano, garage):
    image = torch.from_numpy(
        resize_image(read_image(shared / "data/lenses/woodscape/front.jpg"), (320, 256)).copy()
    )
    initial = build_initial_model(
        Recipe(init=str(nano)), read_dataset(garage, "train")
    ).model.eval()
    with torch.no_grad():
        before, after = (
            model.decode(model(image.permute(2, 0, 1)[None]))
            for model in (read_weights(nano), initial)
        )
    assert torch.allclose(
        after["scores"][..., 0], before["scores"][..., [2, 5, 7]].amax(dim=2), atol=1e-5
    )
    assert torch.allclose(after["scores"][..., 1], before["scores"][..., 0], atol=1e-5)
    assert torch.allclose(
        after["radii"][..., 0], (before["boxes"][..., 2] - before["boxes"][..., 0]) / 2, 1e-3
    )


def test_a_pth_file_in_yoloxs_layout(tmp_path):
    original, state = make_model("yolox-tiny").eval(), {}
    for name, layers in iterate_official_layers(original.network):
        if isinstance(layers[0], ConvBlock):
            layers[0].norm.running_var.uniform_(0.2, 0.4)
            state |= layers[0].conv.state_dict(prefix=f"{name}.conv.")
            state |= layers[0].norm.state_dict(prefix=f"{name}.bn.")
        else:
            state |= {
                f"{name}.{k}": torch.cat([getattr(layer, k) for layer in layers])
                for k in ("weight", "bias")
            }
    state["backbone.backbone.stem.conv.conv.weight"] = focus = torch.randn(24, 12, 3, 3)
    torch.save({"model": state, "start_epoch": 300}, tmp_path / "yolox_tiny.pth")
    loaded = read_weights(tmp_path / "yolox_tiny.pth")

    pixels = torch.rand(1, 3, 32, 32)
    bgr = pixels.flip(1)
    stacked = torch.cat(
        [bgr[..., ::2, ::2], bgr[..., 1::2, ::2], bgr[..., ::2, 1::2], bgr[..., 1::2, 1::2]], 1
    )
    expected = torch.nn.functional.conv2d(stacked, focus, padding=1)
    assert torch.allclose(loaded.network.backbone.stem.conv(pixels), expected, atol=1e-4)
    actual, reference = loaded.state_dict(), original.state_dict()
    assert [key for key in actual if not torch.equal(actual[key], reference[key])] == [
        "network.backbone.stem.conv.weight"
    ]


def test_a_pickle_with_code_is_rejected_and_nothing_runs(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"model": Payload()}, tmp_path / "weights.pth")
    with pytest.raises(BarreleyeError, match="rejected"):
        read_weights(tmp_path / "weights.pth")
    assert not (tmp_path / "ran").exists()


def test_another_familys_export_is_rejected_for_training(shared):
    with pytest.raises(BarreleyeError, match="can detect, but cannot be trained"):
        read_weights(shared / "models/yolov8n_int8.onnx")
