"""Loading the official YOLOX weights, from ONNX or from a `.pth` file."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from barreleye.detectors.stock_yolox import StockGraph, convert_focus_kernel, make_stock_spec
from barreleye.errors import BarreleyeError
from barreleye.models.layers import SPPF, ConvBlock, CSPLayer, SeparableBlock
from barreleye.models.model import Model

_Named = Iterator[tuple[str, Sequence[nn.Module]]]
_STEM = "backbone.backbone.stem.conv"
_NECK = (
    {
        "lateral_conv0": "narrow_coarse",
        "C3_p4": "merge_down_middle",
        "reduce_conv1": "narrow_middle",
        "C3_p3": "merge_fine",
    },
    {"bu_conv2": "shrink_fine", "C3_n3": "merge_middle"},
    {"bu_conv1": "shrink_middle", "C3_n4": "merge_coarse"},
)


def _blocks(name: str, module: nn.Module) -> _Named:
    if isinstance(module, ConvBlock):
        yield name, [module]
    elif isinstance(module, SeparableBlock):
        yield from ((f"{name}.dconv", [module[0]]), (f"{name}.pconv", [module[1]]))
    elif isinstance(module, SPPF):
        yield from ((f"{name}.conv1", [module.enter]), (f"{name}.conv2", [module.join]))
    elif isinstance(module, CSPLayer):
        yield f"{name}.conv1", [module.enter]
        for at, block in enumerate(module.blocks):
            yield f"{name}.m.{at}.conv1", [block.get_submodule("mix")]
            yield from _blocks(f"{name}.m.{at}.conv2", block.get_submodule("spatial"))
        yield from ((f"{name}.conv2", [module.bypass]), (f"{name}.conv3", [module.join]))
    else:
        for at, child in enumerate(module.children()):
            yield from _blocks(f"{name}.{at}", child)


def official_layers(network: nn.Module) -> _Named:
    """Each official convolution's name and our layers for it, depth first from the outputs."""
    part = network.get_submodule
    yield _STEM, [part("backbone.stem")]
    for stage in range(4):
        yield from _blocks(f"backbone.backbone.dark{stage + 2}", part(f"backbone.stages.{stage}"))
    for at, neck in enumerate(_NECK):
        for official, name in neck.items():
            yield from _blocks(f"backbone.{official}", part(f"neck.{name}"))
        level = part(f"head.levels.{at}").get_submodule
        yield f"head.stems.{at}", [level("stem")]
        yield from _blocks(f"head.reg_convs.{at}", level("shape_tower"))
        yield f"head.reg_preds.{at}", [level("centre"), level("size")]
        yield f"head.obj_preds.{at}", [level("objectness")]
        yield from _blocks(f"head.cls_convs.{at}", level("class_tower"))
        yield f"head.cls_preds.{at}", [level("classes")]


def _kernel(name: str, weight: Tensor) -> Tensor:
    return (
        torch.from_numpy(convert_focus_kernel(weight.float().numpy())) if name == _STEM else weight
    )


def _load_outputs(layers: Sequence[nn.Module], kernel: Tensor, bias: Tensor) -> None:
    parts = zip(layers, kernel.chunk(len(layers)), bias.chunk(len(layers)), strict=True)
    for layer, weight, offset in parts:
        layer.load_state_dict({"weight": weight, "bias": offset})


def from_graph(graph: StockGraph, origin: Path) -> Model:
    model = Model(graph.spec)
    try:
        for (name, layers), arrays in zip(
            official_layers(model.network), graph.get_weights(), strict=True
        ):
            kernel, bias = (torch.tensor(array, dtype=torch.float32) for array in arrays)
            if isinstance(layers[0], ConvBlock):
                layers[0].load_folded(_kernel(name, kernel), bias)
            else:
                _load_outputs(layers, kernel, bias)
    except ValueError, RuntimeError:
        raise _mismatch(origin, model) from None
    return model.eval()


def from_state(state: Mapping[str, Tensor], origin: Path) -> Model:
    stem, classes = state.get(f"{_STEM}.conv.weight"), state.get("head.cls_preds.0.weight")
    if stem is None or classes is None:
        raise BarreleyeError(f"{origin}: not a YOLOX checkpoint")
    model = Model(make_stock_spec(len(stem), len(classes), origin))
    try:
        for name, layers in official_layers(model.network):
            if isinstance(block := layers[0], ConvBlock):
                block.conv.load_state_dict({"weight": _kernel(name, state[f"{name}.conv.weight"])})
                keys = ("weight", "bias", "running_mean", "running_var")
                block.norm.load_state_dict({key: state[f"{name}.bn.{key}"] for key in keys})
            else:
                _load_outputs(layers, state[f"{name}.weight"], state[f"{name}.bias"])
    except KeyError, ValueError, RuntimeError:
        raise _mismatch(origin, model) from None
    return model.eval()


def _mismatch(origin: Path, model: Model) -> BarreleyeError:
    return BarreleyeError(f"{origin}: its layers are not those of {model.spec.architecture.name}")
