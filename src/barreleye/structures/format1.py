"""The mapping from format 1's recipe keys, spec fields and tensor names to format 2's."""

from collections.abc import Mapping
from typing import Any

from barreleye.geometry.anchors import COCO_ANCHORS

_OPTIMIZER_KEYS = {
    "kind": "name",
    "rate": "learning_rate",
    "momentum": "momentum",
    "decay": "weight_decay",
    "final": "min_lr_ratio",
}
RECIPE_KEYS = {
    **{
        f"{prefix}optimiser.{old}": f"{prefix}optimizer.{new}"
        for prefix in ("", "prompt_")
        for old, new in _OPTIMIZER_KEYS.items()
    },
    "new_rate": "new_layer_lr_multiplier",
    "average": "ema_decay",
    "clip": "max_grad_norm",
    "warmup": "warmup_ratio",
    "batch": "batch_size",
    "accumulate": "grad_accum_steps",
    "size": "image_size",
    "workers": "num_workers",
    "remember": "lwf_weight",
    "imitate": "distillation_fraction",
    "norm": "freeze_batch_norm",
    "prompt_start": "prompt_init",
    "holdout": "val_fraction",
    "test": "test_fraction",
    "balance": "balanced_sampling",
    "keep": "export_checkpoint",
    "slim": "slim_neck",
    "attention": "coordinate_attention",
    "augment.colour": "augment.color_jitter",
    "augment.paste": "augment.copy_paste",
    "augment.zoom": "augment.scale",
    "augment.shift": "augment.translate",
}
_RECIPE_VALUES: dict[str, dict[str, Any]] = {
    "optimiser.kind": {"adam": "adamw"},
    "prompt_optimiser.kind": {"adam": "adamw"},
    "norm": {"batch": False, "frozen": True},
}
# A stored format 1 run continues without the features that format 2 may enable by default.
STORED_RUN_SETTINGS = {
    "ray_branch": False,
    "distillation_weight": 0,
    "augment.mosaic": 0,
    "augment.mixup": 0,
}
CHECKPOINT_PREFIXES = {
    "average/": "ema/",
    "optimiser0/": "optimizer/0/",
    "optimiser1/": "optimizer/1/",
    "anchors/network.": "loss.l2sp/",
    "memory/": "loss.lwf/teacher.",
}
SPEC_FIELDS = {
    "overlap": "nms_iou",
    "architecture.attention": "architecture.coordinate_attention",
    "architecture.slim": "architecture.slim_neck",
    "prompt.width": "prompt.padding",
    "prompt.picture": "prompt.image_size",
}
# The dot-separated segments of a tensor's name.
TENSOR_SEGMENTS = {
    # Blocks
    "enter": "input_conv",
    "bypass": "skip_conv",
    "join": "output_conv",
    "mix": "conv1",
    "spatial": "conv2",
    "steer": "offset_conv",
    "rows": "conv_h",
    "columns": "conv_w",
    "dense": "dense_conv",
    "cheap": "depthwise_conv",
    "light": "convs",
    "spread": "std",
    # Necks
    "narrow_coarse": "reduce_p5",
    "merge_down_middle": "top_down_p4",
    "narrow_middle": "reduce_p4",
    "merge_fine": "top_down_p3",
    "shrink_fine": "downsample_p3",
    "merge_middle": "bottom_up_p4",
    "shrink_middle": "downsample_p4",
    "merge_coarse": "bottom_up_p5",
    "enter_fine": "lateral_p3",
    "enter_middle": "lateral_p4",
    "enter_coarse": "lateral_p5",
    "mix_fine": "smooth_p3",
    "mix_middle": "smooth_p4",
    "mix_coarse": "smooth_p5",
    "leave_middle": "output_p4",
    "leave_coarse": "output_p5",
    # Heads
    "shape_tower": "reg_convs",
    "class_tower": "cls_convs",
    "centre": "center_pred",
    "size": "size_pred",
    "rays": "ray_pred",
    "objectness": "obj_pred",
    "classes": "cls_pred",
    "shapes": "box_pred",
}
_TIMM_MODULE = ".backbone.body."  # the names under it are timm's


def migrate_recipe_setting(key: str, value: Any) -> dict[str, Any]:
    """Return the format 2 settings for a dotted recipe `key` of either format."""
    if key == "unlabelled":
        if value is None:
            return {}
        raise ValueError("unlabelled was removed, since it gained nothing; delete the key")
    if key == "norm" and str(value) not in _RECIPE_VALUES[key]:
        raise ValueError(f"norm must be batch or frozen, got {value}")
    return {RECIPE_KEYS.get(key, key): _RECIPE_VALUES.get(key, {}).get(str(value).lower(), value)}


def migrate_checkpoint_name(name: str) -> str:
    """Replace the format 1 prefix of a checkpoint's tensor."""
    prefix = next((prefix for prefix in CHECKPOINT_PREFIXES if name.startswith(prefix)), "")
    return CHECKPOINT_PREFIXES.get(prefix, "") + name.removeprefix(prefix)


def migrate_tensor_name(name: str) -> str:
    """Return the format 2 name of a format 1 tensor. A prefix such as "average/" is kept."""
    if _TIMM_MODULE in name:
        return name
    return ".".join(TENSOR_SEGMENTS.get(segment, segment) for segment in name.split("."))


def migrate_spec(content: Mapping[str, Any]) -> dict[str, Any]:
    """Return the format 2 form of a format 1 spec's JSON object."""
    spec: dict[str, Any] = _rename_fields(content, "") | {"format": 2}
    architecture = spec["architecture"]
    if architecture["name"].startswith("yolov5") and not architecture.get("anchors"):
        architecture["anchors"] = COCO_ANCHORS  # implicit in format 1
    return spec


def _rename_fields(fields: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    return {
        SPEC_FIELDS.get(prefix + key, key).removeprefix(prefix): (
            _rename_fields(value, f"{key}.") if isinstance(value, dict) else value
        )
        for key, value in fields.items()
    }
