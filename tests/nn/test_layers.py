import doctest
import pkgutil
from functools import partial
from importlib import import_module

import pytest
import torch
import torchvision

from barreleye import nn

# Each takes 3 channels.
LAYERS = {
    "DCBS": partial(nn.DCBS, 3, 8),
    "DCNC3": partial(nn.DCNC3, 3, 8),
    "CoordinateAttention": partial(nn.CoordinateAttention, 3),
    "GSConv": partial(nn.GSConv, 3, 8, 3, 2),
    "GSBottleneck": partial(nn.GSBottleneck, 3, 8),
    "GSCSP": partial(nn.GSCSP, 3, 8),
    "VisualPrompt": partial(nn.VisualPrompt, 10, 12, 2),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("name", LAYERS)
def test_layers_keep_the_dtype_and_the_input_and_pass_gradients(name, dtype):
    torch.manual_seed(0)
    layer, x = LAYERS[name]().to(dtype), (3 + torch.rand(2, 3, 10, 12)).to(dtype).requires_grad_()
    original = x.detach().clone()
    for is_training in (True, False):
        y = layer.train(is_training)(x)
        [gradient] = torch.autograd.grad(y, x, torch.rand_like(y))
        assert y.dtype == dtype and torch.equal(x, original)
        assert gradient.isfinite().all() and gradient.any()


@pytest.mark.parametrize("shape", [(2, 10, 12, 3), (3, 10, 12)])
@pytest.mark.parametrize("name", LAYERS)
def test_layers_reject_input_that_is_not_nchw(name, shape):
    with pytest.raises(ValueError, match=rf"\(N, 3, H, W\), got \({shape[0]}, 10, 12"):
        LAYERS[name]()(torch.zeros(shape))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (partial(nn.GSConv, 4, 7), "out_channels .* got 7"),
        (partial(nn.GSCSP, 4, 6), "out_channels .* got 6"),
        (partial(nn.DCNC3, 4, 8, depth=0), "depth .* got 0"),
        (partial(nn.VisualPrompt, design="border"), "design .* got 'border'"),
        (partial(nn.VisualPrompt, init="ones"), "init .* got 'ones'"),
        (partial(nn.VisualPrompt, padding=242), "padding .* got 242"),
        (partial(nn.VisualPrompt, 64, 64, 9, "fill"), "0 unused rows"),
        (partial(nn.EIoULoss, reduction="average"), "reduction .* got 'average'"),
    ],
)
def test_invalid_arguments_are_rejected(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("weight_shape", [(5, 6, 3, 3), (6, 1, 3, 3)])
def test_deformable_convolution_matches_torchvision(weight_shape):
    torch.manual_seed(0)
    inputs = [
        torch.randn(2, 6, 7, 9),
        2 * torch.randn(2, 18, 7, 9),
        torch.rand(2, 9, 7, 9),
        torch.randn(weight_shape) / 7,
    ]
    x, offsets, masks, weight = (tensor.requires_grad_() for tensor in inputs)
    outputs = (
        nn.apply_deformable_conv(x, offsets, masks, weight),
        torchvision.ops.deform_conv2d(x, offsets, weight, padding=1, mask=masks),
    )
    output_gradient = torch.randn_like(outputs[0])
    actual, reference = ([y, *torch.autograd.grad(y, inputs, output_gradient)] for y in outputs)
    torch.testing.assert_close(actual, reference, atol=1e-4, rtol=0)


@pytest.mark.parametrize("out_channels", [6, 8])
def test_gsconv_puts_even_channels_before_odd(out_channels):
    layer, x = nn.GSConv(4, out_channels).eval(), torch.randn(1, 4, 5, 5)
    joined = torch.cat([layer.dense_conv(x), layer.depthwise_conv(layer.dense_conv(x))], dim=1)
    assert torch.equal(layer(x), torch.cat([joined[:, 0::2], joined[:, 1::2]], dim=1))


@pytest.mark.parametrize(
    ("design", "padding", "count"),
    [
        ("frame", 30, 191_340),
        ("frame", 50, 306_900),
        ("frame", 70, 412_860),
        ("canvas", 30, 219_600),
        ("fill", 30, 57_600),
    ],
)
def test_prompt_has_the_papers_parameter_count(design, padding, count):
    assert nn.VisualPrompt(483, 640, padding, design).delta.numel() == count


def test_fill_is_under_the_image_and_a_ring_is_inside_the_circle():
    fill = nn.VisualPrompt(design="fill").render()[0, 0]
    assert fill.any(dim=1).nonzero().flatten().tolist() == list(range(483, 513))
    ring = nn.VisualPrompt(design="ring", ellipse=(320, 240, 200, 200))
    assert ring.delta.numel() == pytest.approx(3 * torch.pi * (200**2 - 170**2), rel=0.01)


@pytest.mark.parametrize("height", [48, 64])
def test_prompt_changes_only_its_band_and_clips(height):
    prompt = nn.VisualPrompt(48, 64, padding=4)
    torch.nn.init.normal_(prompt.delta, std=200)
    prompted = prompt(torch.full((2, 3, height, 64), 100, dtype=torch.uint8))
    expected = torch.zeros(height, 64, dtype=torch.bool)
    expected[:48], expected[4:44, 4:60] = True, False
    assert torch.equal((prompted[0] != 100).any(dim=0), expected)
    assert (prompted.min(), prompted.max()) == (0, 255)


@pytest.mark.parametrize("size", [(32, 64), (96, 128)])
def test_prompt_rejects_an_image_of_another_size(size):
    with pytest.raises(ValueError, match=rf"got \(1, 3, {size[0]}, {size[1]}\)"):
        nn.VisualPrompt(48, 64, padding=4)(torch.zeros(1, 3, *size))


@pytest.mark.parametrize(("init", "std"), [("normal", 1), ("uniform", 3**-0.5), ("zero", 0)])
def test_prompt_initialization(init, std):
    assert nn.VisualPrompt(init=init).delta.std().item() == pytest.approx(std, abs=0.01)


def test_docstring_examples():
    modules = [import_module(f"{nn.__name__}.{m.name}") for m in pkgutil.iter_modules(nn.__path__)]
    results = [doctest.testmod(module, extraglobs={"torch": torch}) for module in modules]
    assert sum(result.attempted for result in results) >= len(nn.__all__)
    assert not any(result.failed for result in results)
