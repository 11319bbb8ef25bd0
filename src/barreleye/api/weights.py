"""Open a training run's `.safetensors` file for inference."""

from pathlib import Path
from tempfile import TemporaryDirectory

from barreleye.detectors.network import LoadedModel
from barreleye.detectors.registry import ModelLike, open_model
from barreleye.detectors.runtime import Backend
from barreleye.errors import require_extra


def is_weights_file(model: ModelLike) -> bool:
    """Return whether `model` is the path of an existing `.safetensors` file."""
    if callable(model):
        return False
    return Path(model).suffix.lower() == ".safetensors" and Path(model).is_file()


def open_weights_file(path: Path, backend: Backend) -> LoadedModel:
    """Export the weights at `path` to ONNX and open that, so results equal those of an export.

    Of a checkpoint, the EMA weights are used.
    """
    require_extra("train", f"loading {path}")
    from barreleye.models.model import DetectionModel
    from barreleye.models.serialization import read_model
    from barreleye.training.checkpoint import read_checkpoint
    from barreleye.training.export import export_onnx
    from barreleye.training.run_directory import RunDirectory

    checkpoint = read_checkpoint(path) if path == RunDirectory(path.parent).checkpoint else None
    if checkpoint and checkpoint.spec:
        model = DetectionModel(checkpoint.spec)
        model.load_state_dict(checkpoint.state_dicts["ema"])
    else:
        model = read_model(path)
    with TemporaryDirectory() as directory:
        onnx_path = Path(directory, f"{path.stem}.onnx")
        onnx_path.write_bytes(export_onnx(model))
        return open_model(onnx_path, *backend)
