"""The configuration of a training run. Does not import torch."""

import re
from collections.abc import Iterable, Mapping, Set
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

import yaml
from pydantic import Field, ValidationError, field_validator, model_validator

from barreleye.camera.config import CameraConfig
from barreleye.camera.gravity import Mount
from barreleye.camera.rig import load_camera_configs
from barreleye.errors import BarreleyeError, format_validation_error
from barreleye.files import PathLike, parse_yaml, read_text
from barreleye.geometry.rays import Crossing
from barreleye.structures.spec import (
    Fraction,
    HeadType,
    LossConfig,
    NetworkSize,
    PromptDesign,
    RayCount,
    Strict,
)
from barreleye.training.settings import Settings, flatten_settings, merge_settings, nest_settings

Tuning = Literal["ft", "scratch", "pt", "bias", "l2sp", "pt-ft", "prompt", "zero-shot"]
TrainingView = Literal["raw", "upright"]
RANDOM_INIT = "random"  # value of `init`: random weights that are treated as pretrained
DEFAULT_EPOCHS = 30
_RECIPE_DIRECTORY = Path(__file__).parent / "recipes"
_Positive = Annotated[float, Field(gt=0)]
_Seed = Annotated[int, Field(ge=0, lt=2**32)]


class OptimizerConfig(Strict):
    name: Literal["sgd", "adam", "adamw", "rmsprop"] = "adamw"
    learning_rate: _Positive = 7e-5
    momentum: float = Field(0.9, ge=0, lt=1)
    weight_decay: float = Field(0.0, ge=0)
    min_lr_ratio: Fraction = 0.02  # final learning rate of the cosine schedule, over the peak

    @field_validator("name", mode="before")
    @classmethod
    def _lowercase_name(cls, name: object) -> str:
        return str(name).lower()


class PromptOptimizerConfig(OptimizerConfig):
    learning_rate: _Positive = 0.3  # in gray levels; 0.03 is as accurate, and 3 is less so


class AugmentationConfig(Strict):
    """Affine transforms are about the image center, which preserves the fisheye geometry."""

    flip: Fraction = 0.5
    rotate: float = Field(20.0, ge=0, le=180)
    scale: float = Field(1.5, ge=1, le=4)
    translate: float = Field(0.05, ge=0, le=0.5)
    color_jitter: Fraction = 0.3
    copy_paste: Fraction = 0.0  # probabilities, as are the next two
    mosaic: Fraction = 0.0
    mixup: Fraction = 0.0
    crop: NetworkSize | None = None  # side of a window to train on, instead of the whole image
    overhead: tuple[str, ...] = ()  # path patterns of images that are rotated by any angle


_NO_AUGMENTATION = AugmentationConfig(flip=0, rotate=0, scale=1, translate=0, color_jitter=0)


class Recipe(Strict):
    """docs/training.md explains each key. `defaults.py` resolves those that are not set."""

    format: Literal[2] = 2
    model: str | None = None
    init: str | None = None
    head: HeadType = "residual"
    rays: RayCount = 24
    crossing: Crossing = "farthest"
    ray_branch: bool = False
    deformable: bool = False
    coordinate_attention: bool = False
    slim_neck: bool = False
    anchors: Literal["fit", "keep"] = "fit"
    distillation_fraction: float = Field(0.3, ge=0, lt=1)
    distillation_weight: float = Field(0.5, ge=0)
    image_size: NetworkSize = 640
    rename: tuple[str, ...] = ()

    tuning: Tuning = "ft"
    freeze: int = Field(0, ge=0, le=3)
    freeze_batch_norm: bool = False
    sync_batch_norm: bool = False
    l2sp: tuple[_Positive, _Positive] = (0.1, 0.01)
    lwf_weight: float = Field(0.0, ge=0)
    prompt: str = "none"
    prompt_init: Literal["normal", "uniform", "zero"] = "normal"

    view: Literal["raw", "upright", "auto"] = "raw"  # `train` defaults to "auto"
    lens: str | None = Field(None, coerce_numbers_to_str=True)
    mount: Mount | None = None
    height: _Positive | None = None
    rig: str | None = None

    epochs: int | None = Field(None, ge=0)
    minutes: _Positive | None = None
    early_stopping_rounds: int | None = Field(None, ge=1)
    balanced_sampling: bool = False
    batch_size: int = Field(4, ge=1, le=4096)
    grad_accum_steps: int = Field(1, ge=1)
    optimizer: OptimizerConfig = OptimizerConfig()
    prompt_optimizer: PromptOptimizerConfig = PromptOptimizerConfig()
    new_layer_lr_multiplier: _Positive = 20.0
    warmup_ratio: float = Field(0.03, ge=0, lt=1)
    max_grad_norm: _Positive | None = 20.0
    ema_decay: float = Field(0.999, ge=0, lt=1)
    loss: LossConfig = LossConfig()
    augment: AugmentationConfig = AugmentationConfig()
    ignored: Literal["ignore", "background", "keep"] = "ignore"

    seed: _Seed = 0
    val_fraction: float | None = Field(None, ge=0, lt=1)
    test_fraction: float = Field(0.0, ge=0, lt=1)
    split_seed: _Seed = 0
    validation: bool = True
    val_interval: int = Field(1, ge=1)
    export_checkpoint: Literal["best", "last"] = "best"

    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    num_workers: int | None = Field(None, ge=0)
    cuda_graphs: bool = True
    logger: Literal["tensorboard", "wandb", "mlflow"] = "tensorboard"

    @field_validator("prompt", mode="before")
    @classmethod
    def _parse_prompt(cls, prompt: object) -> str:
        text = "none" if prompt is None else str(prompt).lower()
        designs = "|".join(get_args(PromptDesign))
        if not re.fullmatch(rf"none|({designs}):[1-9]\d{{0,3}}", text):
            raise ValueError(f"expected none or {designs} with a padding (frame:30), got {prompt}")
        return text

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.epochs is not None and self.minutes is not None:
            raise ValueError("--epochs and --minutes are mutually exclusive")
        if self.tuning == "scratch" and self.init:
            raise ValueError("--tuning scratch uses random weights; remove --init")
        if self.export_checkpoint == "best" and not self.validation:
            raise ValueError("validation=false requires export_checkpoint=last")
        if self.early_stopping_rounds and not self.validation:
            raise ValueError("early_stopping_rounds requires validation=true")
        if self.val_fraction == 0 and (self.validation or self.test_fraction):
            raise ValueError("val_fraction=0 requires validation=false and test_fraction=0")
        if self.augment.crop and self.has_prompt:
            raise ValueError("a prompt applies to the whole image; remove augment.crop")
        if self.view == "upright" and self.has_prompt:
            raise ValueError("a prompt applies to the raw image, not to the upright view")
        return self

    @property
    def has_prompt(self) -> bool:
        return self.prompt != "none"

    @property
    def has_augmentation(self) -> bool:
        return self.augment != _NO_AUGMENTATION

    def get_cameras(self) -> list[CameraConfig]:
        return load_camera_configs(self.lens, self.mount, self.height, self.rig)

    def get_settings(self, *, explicit_only: bool = False) -> Settings:
        """Return the values by dotted key; with `explicit_only`, only those that were set."""
        return flatten_settings(self.model_dump(mode="json", exclude_unset=explicit_only))

    def with_defaults(self, defaults: Mapping[str, Any]) -> Recipe:
        """Return a copy in which `defaults` set the keys that are not set yet."""
        return build_recipe(defaults, self.get_settings(explicit_only=True))

    def with_overrides(self, overrides: Mapping[str, Any]) -> Recipe:
        return build_recipe(self.get_settings(explicit_only=True), overrides)

    def to_yaml(self, excluded_keys: Set[str] = frozenset()) -> str:
        settings = {k: v for k, v in self.get_settings().items() if k not in excluded_keys}
        return yaml.safe_dump(nest_settings(settings), sort_keys=False, allow_unicode=True)


DEFAULT_SETTINGS = Recipe().get_settings()


def build_recipe(*layers: Mapping[str, Any], origin: object = "recipe") -> Recipe:
    """Merge layers of settings into a recipe. A later layer overrides an earlier one.

    Keys may be nested or dotted, and of format 1 or 2. `origin` prefixes error messages.

    >>> build_recipe({"epochs": 10, "optimizer.learning_rate": 1e-4}).optimizer.learning_rate
    0.0001
    """
    disabled = _NO_AUGMENTATION.model_dump()
    expanded = (
        {**layer, "augment": disabled} if layer.get("augment", {}) in ("none", None) else layer
        for layer in layers
    )
    settings = merge_settings(expanded, DEFAULT_SETTINGS.keys(), origin)
    if settings.get("tuning") == "zero-shot":
        settings |= {"epochs": 0, "minutes": None}
    try:
        return Recipe.model_validate(nest_settings(settings))
    except ValidationError as error:
        message = f"{origin}: {format_validation_error(error)}{_suggest_choice(error)}"
        raise BarreleyeError(message) from None


def _suggest_choice(error: ValidationError) -> str:
    details = error.errors()[0]
    if details["type"] != "literal_error":
        return ""
    choices = re.findall(r"'([^']+)'", details["ctx"]["expected"])
    matches = get_close_matches(str(details["input"]), choices, n=1)
    return f"; did you mean {matches[0]}?" if matches else ""


def list_bundled_files(directory: Path = _RECIPE_DIRECTORY) -> dict[str, Path]:
    """Return the YAML files of a package directory, by stem."""
    return {path.stem: path for path in directory.glob("*.yaml")}


def read_settings(source: PathLike, directory: Path = _RECIPE_DIRECTORY) -> Settings:
    """Read a YAML mapping from the file `source`, or from the bundled file of that name."""
    bundled = list_bundled_files(directory)
    path = Path(source) if Path(source).is_file() else bundled.get(str(source))
    if path is None:
        names = ", ".join(sorted(bundled))
        raise BarreleyeError(f"{source}: no such file, and not one of {names}")
    settings = parse_yaml(read_text(path), path)
    if not isinstance(settings, dict):
        raise BarreleyeError(f"{path}: expected a mapping of keys to values")
    return settings


def parse_assignments(assignments: Iterable[str] | Mapping[str, Any] | None) -> Settings:
    """Parse `--set key=value` arguments. Each value is YAML."""
    if isinstance(assignments, Mapping):
        return dict(assignments)
    settings = {}
    for assignment in [assignments] if isinstance(assignments, str) else assignments or ():
        key, separator, value = assignment.partition("=")
        if not separator:
            raise BarreleyeError(f"--set {assignment}: expected key=value")
        settings[key.strip()] = parse_yaml(value, f"--set {assignment}")
    return settings
