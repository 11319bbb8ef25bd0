"""Reading pretrained weights, and transferring them to a model with other classes or parts."""

import pickle
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from torch import Tensor

from barreleye import limits
from barreleye.detectors import stock_yolox
from barreleye.detectors.model_file import ModelFile
from barreleye.detectors.onnx_files import read_embedded_spec, read_onnx
from barreleye.detectors.registry import find_family
from barreleye.detectors.stock_yolox import StockGraph
from barreleye.errors import BarreleyeError
from barreleye.files import require_file
from barreleye.models.model import Model, read_model, read_tensors
from barreleye.models.yolov5 import official as yolov5
from barreleye.models.yolox import official
from barreleye.structures import ModelSpec
from barreleye.structures.spec import SPEC_KEY


def read_weights(path: Path) -> Model:
    """Open one of our `.safetensors` files, YOLOX's ONNX or `.pth`, or YOLOv5's `.pt`."""
    if path.suffix.lower() == ".safetensors":
        return read_model(path)
    if path.suffix.lower() != ".onnx":
        content = _unpickle(path)
        state = content.get("model", content) if isinstance(content, dict) else None
        if isinstance(state, yolov5.StandIn):
            return yolov5.from_checkpoint(content.get("ema") or state, path)
        return official.from_state(state if isinstance(state, dict) else {}, path)
    graph = read_onnx(path)
    if read_embedded_spec(graph, path):
        raise BarreleyeError(f"{path}: an export cannot be trained on; give --init its run folder")
    if (family := find_family(ModelFile(path))) is not stock_yolox.FAMILY:
        raise BarreleyeError(f"{path}: a {family.name} export can detect, but cannot be trained")
    return official.from_graph(StockGraph(graph, path), path)


def read_backbone_state(path: Path) -> dict[str, Tensor] | None:
    """A timm state dict, or None if the file is a barreleye detector."""
    if path.suffix.lower() == ".onnx":
        return None
    if path.suffix.lower() == ".safetensors":
        tensors, metadata = read_tensors(path)
        return None if SPEC_KEY in metadata else tensors
    content = _unpickle(path)
    state = content.get("state_dict", content) if isinstance(content, dict) else {}
    return {key: tensor for key, tensor in state.items() if isinstance(tensor, Tensor)}


def _unpickle(path: Path) -> Any:
    require_file(path, limits.MODEL_FILE_BYTES)
    try:
        with torch.serialization.safe_globals(yolov5.stand_ins(path) if is_zipfile(path) else []):
            return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise BarreleyeError(
            f"{path}: refused, and nothing in it was run: it holds more than plain tensors, "
            "or is not a checkpoint"
        ) from None
    except RuntimeError, EOFError, ValueError, KeyError, IndexError, OSError:
        raise BarreleyeError(f"{path}: not a checkpoint, or cut short") from None


def inherited_outputs(source: ModelSpec, matches: Sequence[Sequence[int]]) -> list[list[int]]:
    """For each new class, the source's class outputs that it takes over."""
    counts = source.architecture.kinds or (1,) * len(source.classes)
    ends = list(accumulate(counts))
    return [
        [row for at in sources for row in range(ends[at] - counts[at], ends[at])]
        for sources in matches
    ]


@torch.no_grad()
def transfer(source: Model, target: Model, outputs: Sequence[Sequence[int]]) -> set[str]:
    """Copy every tensor that means the same in both, and name those copied."""
    state = source.state_dict()
    old, new = source.spec, target.spec
    same_rays = (old.architecture.head, old.architecture.rays) == (
        new.architecture.head,
        new.architecture.rays,
    )
    copied = set()
    for name, tensor in target.state_dict().items():
        if ".classes." in name and name in state:
            anchors = yolov5.ANCHORS if new.architecture.name in yolov5.SIZES else 1
            old_rows, new_rows = (
                rows.unflatten(0, (-1, anchors)) for rows in (state[name], tensor)
            )
            _copy_classes(old_rows, new_rows, outputs)
        elif ".rays." in name and not same_rays:
            if new.architecture.head == "polar":
                _init_polar(state, name, tensor, target.get_buffer("network.head.directions"))
            continue
        elif name.startswith("prompt.") and old.prompt != new.prompt:
            continue
        elif name in state and state[name].shape == tensor.shape:
            tensor.copy_(state[name])
        else:
            continue
        copied.add(name)
    return copied


def _copy_classes(source: Tensor, target: Tensor, outputs: Sequence[Sequence[int]]) -> None:
    at = 0
    for rows in outputs:
        if rows:
            target[at : at + len(rows)] = source[list(rows)]
        elif target.ndim > 2:  # with random weights, a new class would be detected everywhere
            target[at] = 0
        at += max(len(rows), 1)


def _init_polar(state: dict[str, Tensor], name: str, target: Tensor, directions: Tensor) -> None:
    """Initialise each log radius between the box's log half width and log half height."""
    size = state.get(name.replace(".rays.", ".size."))
    if size is not None:
        target.copy_(torch.tensordot(directions**2, size, dims=1))
        if name.endswith("bias"):
            target -= torch.tensor(2.0).log()
