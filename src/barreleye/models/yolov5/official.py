"""Loading a YOLOv5 checkpoint. Its pickle only fills stub objects, and none of its code runs."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from barreleye.detectors.decoding import STRIDES
from barreleye.errors import BarreleyeError
from barreleye.models.layers import SPPF
from barreleye.models.network import DetectionNetwork
from barreleye.models.yolov5.head import ANCHORS_PER_LEVEL
from barreleye.models.yolov5.network import STEM_CHANNELS, build_yolov5
from barreleye.nn import C3, ConvBlock
from barreleye.structures import Architecture, ModelSpec

_NECK_LAYER_INDICES = (10, 13, 14, 17, 18, 20, 21, 23)
_HEAD = "model.24"
_STUBBED_MODULES = ("models.", "ultralytics.nn.", "torch.nn.modules.", "numpy.", "pathlib.")


class _Stub:
    """Replaces a pickled class, and stores the object's state as plain data."""

    state: Any = None

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state


def get_stub_classes(path: Path) -> list[Any]:
    """Return `safe_globals` entries for the classes that a pickled YOLOv5 model refers to."""
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    return [
        (type("Stub", (_Stub,), {}), name) for name in names if name.startswith(_STUBBED_MODULES)
    ]


def _iterate_tensors(module: _Stub, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for name, tensor in (module.state["_parameters"] | module.state["_buffers"]).items():
        if isinstance(tensor, Tensor):
            yield prefix + name, tensor.detach().float()
    for name, child in module.state["_modules"].items():
        yield from _iterate_tensors(child, f"{prefix}{name}.")


def _iterate_blocks(network: Any) -> Iterator[tuple[str, Any]]:
    """Yield the official name of each convolution block, and the corresponding block."""
    stages = network.backbone.stages
    backbone: list[nn.Module] = [network.backbone.stem, *(layer for s in stages for layer in s)]
    neck = zip(_NECK_LAYER_INDICES, network.neck.children(), strict=True)
    for index, layer in (*enumerate(backbone), *neck):
        name = f"model.{index}"
        if isinstance(layer, ConvBlock):
            yield name, layer
        elif isinstance(layer, SPPF):
            yield f"{name}.cv1", layer.input_conv
            yield f"{name}.cv2", layer.output_conv
        elif isinstance(layer, C3):
            yield f"{name}.cv1", layer.input_conv
            yield f"{name}.cv2", layer.skip_conv
            yield f"{name}.cv3", layer.output_conv
            for position, bottleneck in enumerate(layer.blocks):
                yield f"{name}.m.{position}.cv1", bottleneck.conv1
                yield f"{name}.m.{position}.cv2", bottleneck.conv2


def load_checkpoint(content: Any, origin: Path) -> tuple[ModelSpec, DetectionNetwork] | None:
    """Return the detector of an unpickled `.pt` file, or None if it holds no pickled model."""
    if not (isinstance(content, dict) and isinstance(content.get("model"), _Stub)):
        return None
    try:
        return _load_model(content.get("ema") or content["model"])
    except KeyError, TypeError, ValueError, AttributeError, RuntimeError:
        raise BarreleyeError(
            f"{origin}: not a YOLOv5n or YOLOv5s detector of release 6 or 7, but another "
            "architecture or size"
        ) from None


def _load_model(pickled: _Stub) -> tuple[ModelSpec, DetectionNetwork]:
    state, names = dict(_iterate_tensors(pickled)), pickled.state["names"]
    model_names = {channels: name for name, channels in STEM_CHANNELS.items()}
    anchors = state[f"{_HEAD}.anchors"] * torch.tensor(STRIDES)[:, None, None]
    architecture = Architecture(
        name=model_names[len(state["model.0.conv.weight"])],
        head="box",
        anchors=anchors.view(-1, 2).tolist(),
    )
    classes = tuple(str(names[index]) for index in range(len(names)))
    spec = ModelSpec(architecture=architecture, classes=classes, view="upright")
    network: Any = build_yolov5(architecture, len(classes))
    for name, block in _iterate_blocks(network):
        block.conv.load_state_dict({"weight": state.pop(f"{name}.conv.weight")})
        keys = ("weight", "bias", "running_mean", "running_var")
        block.norm.load_state_dict({key: state[f"{name}.bn.{key}"] for key in keys})
    for index, level in enumerate(network.head.levels):
        for key in ("weight", "bias"):  # the official channels are ordered by anchor first
            rows = state[f"{_HEAD}.m.{index}.{key}"].unflatten(0, (ANCHORS_PER_LEVEL, -1))
            getattr(level.box_pred, key).data.copy_(rows[:, :5].transpose(0, 1).flatten(0, 1))
            getattr(level.cls_pred, key).data.copy_(rows[:, 5:].transpose(0, 1).flatten(0, 1))
    if any(key.endswith(".conv.weight") for key in state):
        raise ValueError("the checkpoint has additional layers")
    return spec, network
