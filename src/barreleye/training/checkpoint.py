"""The whole state of a run in one safetensors file, so that a save is atomic."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError
from torch import Tensor

from barreleye.errors import BarreleyeError
from barreleye.models.serialization import read_tensors, write_tensors
from barreleye.structures import ModelSpec
from barreleye.structures.format1 import migrate_checkpoint_name, migrate_tensor_name
from barreleye.structures.spec import SPEC_KEY

_STATE_KEY = "barreleye.state"
_FORMAT_KEY = "barreleye.checkpoint_format"


class TrainerState(BaseModel):
    """Stored as JSON in the checkpoint's metadata."""

    batches: int = 0
    steps: int = 0  # optimizer steps
    progress: float = 0.0  # position in the schedule, from 0 to 1
    seconds: float = 0.0  # spent in the training loop
    stopped_early: bool = False
    pretrained: list[str] = []  # names of the tensors that use the base learning rate
    teacher_spec: str | None = None  # JSON spec of the teacher for neck distillation
    data_digest: str | None = None  # of the images and labels

    val_frames: int | None = None  # fixed by the first validation, so that scores are comparable
    best: float | None = None  # highest fitness
    best_step: int | None = None
    history: list[dict[str, Any]] = []  # mean losses and metrics at each validation
    start: dict[str, Any] | None = None  # view and metrics of the pretrained baseline
    can_export_start: bool = True  # whether the baseline has the requested architecture and classes
    kept_start: bool = False  # whether the baseline is the best checkpoint so far


class CheckpointContent(NamedTuple):
    """`state_dicts` has "model", "ema", "optimizer", "scaler", and "loss.NAME" for loss terms."""

    spec: ModelSpec | None  # None for a module that is not a DetectionModel
    state: TrainerState
    state_dicts: Mapping[str, Mapping[str, Tensor]]


def write_checkpoint(path: Path, content: CheckpointContent) -> None:
    tensors = {
        f"{component}/{name}": tensor
        for component, state_dict in content.state_dicts.items()
        for name, tensor in state_dict.items()
    }
    metadata = {_STATE_KEY: content.state.model_dump_json(), _FORMAT_KEY: "2"}
    if content.spec:
        metadata[SPEC_KEY] = content.spec.model_dump_json()
    write_tensors(path, tensors, metadata)


def read_checkpoint(path: Path) -> CheckpointContent:
    tensors, metadata = read_tensors(path)
    try:
        spec = ModelSpec.from_json(metadata[SPEC_KEY], path) if SPEC_KEY in metadata else None
        state = TrainerState.model_validate_json(metadata[_STATE_KEY])
    except KeyError, ValidationError:
        raise BarreleyeError(f"Cannot load checkpoint {path}: invalid metadata") from None
    if _FORMAT_KEY not in metadata:
        state.pretrained = sorted(map(migrate_tensor_name, state.pretrained))
        tensors = {migrate_checkpoint_name(name): tensor for name, tensor in tensors.items()}
    state_dicts: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        component, _, name = key.partition("/")
        state_dicts.setdefault(component, {})[name] = tensor
    return CheckpointContent(spec, state, state_dicts)
