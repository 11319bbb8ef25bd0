"""Reading and writing safetensors files that hold a model's spec in their metadata."""

import json
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from barreleye import limits
from barreleye.errors import BarreleyeError, summarize_error
from barreleye.files import require_file, write_file
from barreleye.models.model import DetectionModel
from barreleye.structures import ModelSpec
from barreleye.structures.format1 import migrate_tensor_name
from barreleye.structures.spec import SPEC_KEY


def write_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    contiguous = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_file(path, safetensors.torch.save(contiguous, metadata), durable=True)


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Return the tensors and the metadata. The tensors of a format 1 file get format 2's names."""
    require_file(path, 4 * limits.MODEL_FILE_BYTES)
    try:
        with safe_open(path, "pt") as file:
            names, metadata = file.keys(), file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in names}
    except SafetensorError as error:
        raise BarreleyeError(f"{path}: damaged: {summarize_error(error)}") from None
    if SPEC_KEY in metadata:
        ModelSpec.from_json(metadata[SPEC_KEY], path)  # reports a damaged spec
        if json.loads(metadata[SPEC_KEY])["format"] == 1:
            tensors = {migrate_tensor_name(name): tensor for name, tensor in tensors.items()}
    return tensors, metadata


def save_model(model: DetectionModel, path: Path) -> None:
    write_tensors(path, model.state_dict(), {SPEC_KEY: model.spec.model_dump_json()})


def read_model(path: Path) -> DetectionModel:
    """Return the model of a file that `save_model` wrote, in evaluation mode."""
    tensors, metadata = read_tensors(path)
    if SPEC_KEY not in metadata:
        raise BarreleyeError(f"{path}: not a barreleye weights file: it has no model spec")
    model = DetectionModel(ModelSpec.from_json(metadata[SPEC_KEY], path))
    try:
        model.load_state_dict(tensors)
    except RuntimeError:
        raise BarreleyeError(f"{path}: its tensors do not match its model spec") from None
    return model.eval()
