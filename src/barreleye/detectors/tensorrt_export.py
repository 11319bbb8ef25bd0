"""barreleye's exports for TensorRT: static shapes, a float input, and decoding in the graph."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper

from barreleye.detectors.decoding import filter_class_scores, filter_detection_list
from barreleye.detectors.family import Family
from barreleye.detectors.model_file import InputFormat, ModelFile, Normalization
from barreleye.detectors.network import Candidates
from barreleye.detectors.onnx_files import read_embedded_spec
from barreleye.geometry.letterbox import Size
from barreleye.structures import ModelSpec


@dataclass
class _Decoder:
    """Selects the rows of the decoded outputs that reach the score threshold."""

    spec: ModelSpec

    def __call__(self, outputs: Sequence[np.ndarray], conf: float, size: Size) -> Candidates:
        boxes, scores, *rays = outputs
        if scores.ndim == 1:  # The graph includes NMS.
            class_ids, *rays = rays
            selection = filter_detection_list(scores, class_ids, conf, self.spec.classes)
        else:
            selection = filter_class_scores(scores, conf)
        rows, classes, selected_scores = selection
        return Candidates(boxes[rows], classes, selected_scores, *(column[rows] for column in rays))


def _is_tensorrt_export(file: ModelFile) -> bool:
    if not (file.graph and file.has_image_input):
        return False
    is_decoded = [tensor.name for tensor in file.outputs[:2]] == ["boxes", "scores"]
    return is_decoded and read_embedded_spec(file.graph, file.path) is not None


def _get_input_format(file: ModelFile) -> InputFormat:
    return InputFormat(file.inputs, Normalization(scale=1), file.nominal_size, is_centered=False)


def _build_decoder(file: ModelFile) -> _Decoder:
    spec = read_embedded_spec(file.graph, file.path) if file.graph else None
    assert spec
    return _Decoder(spec)


def _set_prompt_mode(file: ModelFile, enabled: bool) -> onnx.ModelProto:
    """Return the file's graph. It always adds its prompt, which is set to zero to disable it."""
    assert file.graph
    model = copy.deepcopy(file.graph)
    for tensor in model.graph.initializer:
        if tensor.name in ("prompt", "prompt.float16") and not enabled:
            zeros = np.zeros_like(numpy_helper.to_array(tensor))
            tensor.CopyFrom(numpy_helper.from_array(zeros, tensor.name))
    return model


FAMILY = Family(
    "barreleye for TensorRT",
    _is_tensorrt_export,
    _get_input_format,
    _build_decoder,
    _set_prompt_mode,
)
