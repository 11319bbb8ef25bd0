"""Running a model's ray branch on only the detections that pass the confidence threshold."""

import copy
from collections.abc import Callable, Sequence

import cv2
import numpy as np
import onnx
from onnx import TensorProto, helper

from barreleye.detectors.decoding import Decoder
from barreleye.detectors.network import Candidates
from barreleye.detectors.onnx_files import drop_unused
from barreleye.geometry.letterbox import Size
from barreleye.structures import ModelSpec

# The names of the ray branch's tensors in an exported graph.
RAY_FEATURES = "ray_features"
RAY_BRANCH_INPUTS = (RAY_FEATURES, "ray_batch_indices", "ray_boxes", "ray_radii")
RAY_BRANCH_OUTPUT = "refined_radii"

_DUPLICATE_IOU = 0.75  # of boxes; far above the threshold of the NMS that follows
_ROWS_PER_CALL = 1024


class RayBranchDecoder(Decoder):
    """Decodes three maps and the ray features. `run_branch` takes the `RAY_BRANCH_INPUTS`."""

    def __init__(self, spec: ModelSpec, run_branch: Callable[..., Sequence[np.ndarray]]) -> None:
        super().__init__(spec)
        self._run_branch = run_branch

    def __call__(
        self, outputs: Sequence[np.ndarray], conf: float, size: Size | None = None
    ) -> Candidates:
        *maps, features = outputs
        candidates = super().__call__(maps, conf, size)
        if not len(candidates.scores):
            return candidates
        # Several cells detect each object, and the branch needs to run for only the best one.
        candidates = candidates.select_rows(self._find_distinct_rows(candidates))
        assert candidates.radii is not None
        boxes, radii = candidates.boxes.astype(np.float32), candidates.radii.astype(np.float32)
        for start in range(0, len(boxes), _ROWS_PER_CALL):
            rows = slice(start, start + _ROWS_PER_CALL)
            batch_indices = np.zeros(len(boxes[rows]), np.int64)
            [radii[rows]] = self._run_branch(
                features[None], batch_indices, boxes[rows], radii[rows]
            )
        return candidates._replace(radii=radii.astype(float))

    def _find_distinct_rows(self, candidates: Candidates) -> np.ndarray:
        corners = candidates.boxes[:, :2]
        boxes = np.hstack([corners, candidates.boxes[:, 2:] - corners])
        threshold = max(_DUPLICATE_IOU, self.spec.nms_iou)
        # OpenCV drops a score of 0, and separates classes only at non-negative coordinates.
        boxes[:, :2] -= corners.min()
        scores = candidates.scores + np.finfo(np.float32).tiny
        indices = cv2.dnn.NMSBoxesBatched(boxes, scores, candidates.classes, 0, threshold)
        return np.asarray(indices, int)


def extract_ray_branch(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return the subgraph from the `RAY_BRANCH_INPUTS` to the `RAY_BRANCH_OUTPUT`."""
    branch = copy.deepcopy(model)
    graph = branch.graph
    del graph.node[:], graph.input[:], graph.output[:]
    graph.node.extend(
        node for node in model.graph.node if set(node.output).isdisjoint(RAY_BRANCH_INPUTS)
    )
    dtypes = (TensorProto.FLOAT, TensorProto.INT64, TensorProto.FLOAT, TensorProto.FLOAT)
    graph.input.extend(
        helper.make_tensor_value_info(name, dtype, None)
        for name, dtype in zip(RAY_BRANCH_INPUTS, dtypes, strict=True)
    )
    graph.output.append(helper.make_tensor_value_info(RAY_BRANCH_OUTPUT, TensorProto.FLOAT, None))
    drop_unused(graph)
    return branch
