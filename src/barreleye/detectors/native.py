"""barreleye's own exports, which hold their spec and their visual prompt."""

import onnx

from barreleye.detectors.decoding import Decoder
from barreleye.detectors.family import Family
from barreleye.detectors.model_file import InputFormat, ModelFile
from barreleye.detectors.onnx_files import (
    MAPS,
    freeze_prompt_mode,
    read_embedded_spec,
    require_dynamic,
    set_graph_outputs,
    strip_decoding,
)
from barreleye.detectors.ray_branch import RAY_FEATURES, RayBranchDecoder, extract_ray_branch
from barreleye.detectors.runtime import Backend, Session
from barreleye.structures import ModelSpec


def _read_spec(file: ModelFile) -> ModelSpec | None:
    return read_embedded_spec(file.graph, file.path) if file.graph else None


def _build_decoder(file: ModelFile) -> Decoder:
    spec = _read_spec(file)
    assert file.graph and spec
    require_dynamic(file.graph, file.path)
    if not spec.architecture.ray_branch:
        return Decoder(spec)
    branch, backend = extract_ray_branch(file.graph), Backend("onnxruntime", "cpu")
    return RayBranchDecoder(spec, Session(branch, file.path, backend, use_all_cores=False))


def _rewrite_graph(file: ModelFile, prompt: bool) -> onnx.ModelProto:
    """Remove the graph's decoding of every cell: decoding only those that pass is faster."""
    spec = _read_spec(file)
    assert file.graph and spec
    model = freeze_prompt_mode(file.graph, prompt)
    if not spec.architecture.ray_branch:
        return strip_decoding(model, file.path)
    set_graph_outputs(model.graph, [*MAPS, RAY_FEATURES])
    return model


FAMILY = Family(
    "barreleye",
    lambda file: _read_spec(file) is not None,
    lambda _: InputFormat(),
    _build_decoder,
    _rewrite_graph,
)
