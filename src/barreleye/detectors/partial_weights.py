"""Models of which only our own training ships, joined with their makers' weights on first use."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import safetensors.numpy
from onnx import numpy_helper

from barreleye.detectors.downloads import get_assembled_model_path
from barreleye.files import write_file
from barreleye.structures.spec import SPEC_KEY

Tensors = dict[str, np.ndarray]

_SHIPPED = Path(__file__).parent / "weights"


class JoinedModel(NamedTuple):
    """`join` makes all of the model's tensors from the shipped ones and their metadata."""

    name: str
    join: Callable[[Tensors, Mapping[str, str]], Tensors]

    @property
    def graph(self) -> Path:
        """The shipped ONNX graph, which has no weights."""
        return _SHIPPED / f"{self.name}.onnx"

    @property
    def tensors(self) -> Path:
        return _SHIPPED / f"{self.name}.safetensors"

    def onnx(self) -> Path:
        """The whole model, as `export` would write it."""
        if not (
            path := get_assembled_model_path(self.name, ".onnx", self.graph, self.tensors)
        ).exists():
            model, tensors = onnx.load_model_from_string(self.graph.read_bytes()), self._whole()
            for empty in model.graph.initializer:
                empty.CopyFrom(numpy_helper.from_array(tensors[empty.name], empty.name))
            write_file(path, model.SerializeToString(), durable=True)
        return path

    def weights(self) -> Path:
        """The whole model, as a run would save it."""
        if not (
            path := get_assembled_model_path(self.name, ".safetensors", self.graph, self.tensors)
        ).exists():
            metadata = {SPEC_KEY: self._metadata()[SPEC_KEY]}
            write_file(path, safetensors.numpy.save(self._whole(), metadata), durable=True)
        return path

    def _metadata(self) -> dict[str, str]:
        with safetensors.safe_open(self.tensors, "numpy") as file:
            return file.metadata()

    def _whole(self) -> Tensors:
        joined = self.join(safetensors.numpy.load_file(self.tensors), self._metadata())
        return {name: np.ascontiguousarray(tensor, np.float32) for name, tensor in joined.items()}
