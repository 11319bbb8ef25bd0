import re
import subprocess
import sys

import numpy as np
import pytest
import torch

import barreleye
from barreleye import BarreleyeError, nn


def test_a_mask_and_its_vertices_give_the_same_rays():
    mask = np.zeros((30, 40), np.uint8)
    mask[4:12, 10:30] = 255
    angles = np.arange(24) * np.pi / 12
    expected = 1 / np.maximum(np.abs(np.cos(angles)) / 10, np.abs(np.sin(angles)) / 4)
    for shape in (mask, [(10, 4), (30, 4), (30, 12), (10, 12)]):
        center, radii = barreleye.encode_rays(shape)
        assert center.tolist() == [20, 8] and radii == pytest.approx(expected)
    vertices = barreleye.decode_rays(center, radii)
    assert vertices[[0, 6]] == pytest.approx(np.array([(30, 8), (20, 12)]))


def test_rays_and_anchors_do_not_import_torch():
    script = (
        "import sys; from barreleye import *; decode_rays(*encode_rays([[0, 0], [4, 0], [0, 4]])); "
        "print(len(fit_anchors([[3, 4]])), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "9 False\n"


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        ("encode_rays", [np.ones((4, 4, 3))], r"got \(4, 4, 3\)"),
        ("encode_rays", [np.zeros((4, 4))], "no nonzero pixel"),
        ("encode_rays", [[(0, 0), (1, 1)]], "at least 3 vertices"),
        ("encode_rays", [[(0, 0), (1, 1), (0, np.nan)]], "finite, got nan"),
        ("encode_rays", [np.ones((4, 4)), 2], "ray_count .* got 2"),
        ("decode_rays", [np.ones((3, 2)), np.ones((2, 24))], r"\(3, 2\) and \(2, 24\)"),
        ("fit_anchors", [np.ones((5, 4))], r"got \(5, 4\)"),
        ("fit_anchors", [[(0, 3)]], "positive, got 0"),
        ("build_model", ["yolox-nanoo", ["a"]], "yolox-nanoo"),
        ("build_model", ["yolox-nano", "person"], "got 'person'"),
        ("load_torch_model", ["missing.safetensors"], "missing.safetensors"),
    ],
)
def test_invalid_arguments_are_rejected(function, arguments, message):
    with pytest.raises(BarreleyeError, match=message):
        getattr(barreleye, function)(*arguments)


def test_a_parking_model_is_built_from_the_public_layers():
    model = barreleye.build_model("parking-n", ["a"])
    layers = {nn.DCBS, nn.DCNC3, nn.CoordinateAttention, nn.GSConv, nn.GSBottleneck, nn.GSCSP}
    assert layers <= {type(module) for module in model.modules()}
    with pytest.raises(BarreleyeError, match="ray_branch"):
        barreleye.build_model("parking-n", ["a"], ray_branch=True)
    for shape in ((1, 64, 64, 3), (1, 3, 60, 64)):
        with pytest.raises(ValueError, match=re.escape(str(shape))):
            model(torch.zeros(shape))


def test_a_model_built_from_a_run_has_its_weights(run):
    trained = barreleye.load_torch_model(run)
    model = barreleye.build_model("yolox-nano", trained.spec.classes, weights=run)
    assert model.training and not trained.training
    torch.testing.assert_close(model.network.state_dict(), trained.network.state_dict())
    with pytest.raises(BarreleyeError, match="contains yolox-nano, but name is yolox-s"):
        barreleye.build_model("yolox-s", ["a"], weights=run)
