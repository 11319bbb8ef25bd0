"""One entry for each model family. No other module tests a model's name."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from barreleye.detectors.downloads import get_yolox_url
from barreleye.errors import BarreleyeError, require_choice
from barreleye.geometry.anchors import COCO_ANCHORS
from barreleye.models.backbones import (
    PAPER_BACKBONES,
    TIMM_PREFIX,
    TimmBackbone,
    require_timm_model,
)
from barreleye.models.network import DetectionNetwork
from barreleye.models.yolov5 import network as yolov5
from barreleye.models.yolov5 import official as yolov5_official
from barreleye.models.yolox import network as yolox
from barreleye.models.yolox import official as yolox_official
from barreleye.structures import Architecture, ModelSpec

type BackboneLoader = Callable[[Any, Mapping[str, Tensor] | None, object], bool]
type CheckpointLoader = Callable[[Any, Path], tuple[ModelSpec, DetectionNetwork] | None]

_YOLOX_HEAD_KEYS = frozenset(
    {"head", "rays", "crossing", "ray_branch", "loss.rays", "loss.box", "loss.by_area"}
)
_DARKNET_KEYS = frozenset({"deformable", "coordinate_attention", "freeze"})
_YOLOV5_KEYS = frozenset(
    {"slim_neck", "anchors", "distillation_fraction", "distillation_weight"}
    | {"loss.iou", "loss.focal"}
)
FAMILY_KEYS = _YOLOX_HEAD_KEYS | _DARKNET_KEYS | _YOLOV5_KEYS  # all other recipe keys are common


@dataclass(frozen=True)
class ModelFamily:
    """Models that share a builder, a source of pretrained weights and a set of recipe keys.

    model_names       each `--model` name, and the name that a spec stores for it
    build_network     takes an architecture and a class count
    supported_keys    the keys of `FAMILY_KEYS` that the family uses
    default_config    recipe values, by dotted key, that replace the common defaults
    load_checkpoint   takes an unpickled file of the model's authors; returns None for other files
    load_backbone     for a family with no pretrained detector: takes the backbone, a state dict or
                      None for the default weights, and their origin; returns whether it loaded any
    describe_weights  takes a model name, and tells the user which file to pass with `--init`
    default_anchors   None for an anchor-free head
    verify_export     whether tracing may fix the input size, which must be checked before training
    """

    name: str
    model_names: Mapping[str, str]
    build_network: Callable[[Architecture, int], DetectionNetwork]
    supported_keys: frozenset[str]
    default_config: Mapping[str, Any] = field(default_factory=dict)
    load_checkpoint: CheckpointLoader | None = None
    load_backbone: BackboneLoader | None = None
    describe_weights: Callable[[str], str] = "weights for {}".format
    default_anchors: tuple[tuple[float, float], ...] | None = None
    verify_export: bool = False


_TIMM = ModelFamily(
    "timm",
    {name: name for name in PAPER_BACKBONES},
    yolox.build_timm_yolox,
    _YOLOX_HEAD_KEYS,
    load_backbone=TimmBackbone.load_pretrained,
    verify_export=True,
)
_YOLOV5 = ModelFamily(
    "yolov5",
    {name: name for name in yolov5.STEM_CHANNELS},
    yolov5.build_yolov5,
    _DARKNET_KEYS | _YOLOV5_KEYS,
    default_config={"head": "box", "distillation_fraction": 0.6},
    load_checkpoint=yolov5_official.load_checkpoint,
    describe_weights=lambda name: f"YOLOv5's yolov5{name[-1]}.pt",
    default_anchors=COCO_ANCHORS,
)
FAMILIES = {
    family.name: family
    for family in (
        ModelFamily(
            "yolox",
            {name: name for name in yolox.SIZES} | {"darknet53": "yolox-l"},
            yolox.build_yolox,
            _YOLOX_HEAD_KEYS | _DARKNET_KEYS,
            load_checkpoint=yolox_official.load_checkpoint,
            describe_weights=lambda name: get_yolox_url(name, "pth"),
        ),
        _TIMM,
        replace(_TIMM, name="road", model_names={"road": "road"}, build_network=yolox.build_road),
        _YOLOV5,
        replace(
            _YOLOV5,
            name="parking",
            model_names={"parking-n": "yolov5-n", "parking-s": "yolov5-s"},
            default_config={
                **_YOLOV5.default_config,
                "deformable": True,
                "coordinate_attention": True,
                "slim_neck": True,
                "loss.iou": "eiou",
                "loss.focal": True,
            },
        ),
    )
}
_BUILT_IN_NAMES = frozenset(FAMILIES).union(*(family.model_names for family in FAMILIES.values()))


def get_family(name: str) -> ModelFamily:
    """Return the family of a `--model` name, or of the name in a spec."""
    if name.startswith(TIMM_PREFIX):
        require_timm_model(name.removeprefix(TIMM_PREFIX))
        return _TIMM
    families = {model: family for family in FAMILIES.values() for model in family.model_names}
    require_choice("--model", name, [*families, f"{TIMM_PREFIX}NAME"])
    return families[name]


def resolve_model_name(name: str) -> str:
    """Return the name that a spec stores for a `--model` name."""
    return get_family(name).model_names.get(name, name)


def register_backbone(name: str, factory: Callable[[], nn.Module]) -> None:
    """Add a family with YOLOX's neck and head on the backbone that `factory` returns."""
    if name in _BUILT_IN_NAMES or not re.fullmatch(r"[\w-]+", name):
        raise BarreleyeError(
            f"Cannot register backbone {name!r}: the name must have only letters, digits, - and _, "
            "and must not be that of a built-in model"
        )
    FAMILIES[name] = ModelFamily(
        name,
        {name: name},
        partial(yolox.build_custom_yolox, factory),
        _YOLOX_HEAD_KEYS,
        load_backbone=_load_state_dict,
        verify_export=True,
    )


def _load_state_dict(
    backbone: nn.Module, state: Mapping[str, Tensor] | None, origin: object
) -> bool:
    if state is None:
        return False
    try:
        backbone.load_state_dict(state)
    except RuntimeError as error:
        details = " ".join(str(error).split())[:300]
        raise BarreleyeError(f"Cannot load the backbone from {origin}: {details}") from None
    return True
