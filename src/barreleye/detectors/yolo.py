"""Decoder for Ultralytics exports of YOLOv5, v8, 11 and 26, with boxes, masks or rotated boxes.

With C classes, N anchors and K detections, the first output has one of these layouts. Boxes are in
pixels of the network input.

    (4 + C + E, N)   "anchor-free": center and size, class scores
    (3N, 5 + C + E)  "objectness" (classic YOLOv5): center and size, objectness, class scores
    (K, 6 + E)       "list" (end-to-end or built-in NMS): x0, y0, x1, y1, score, class id

The E extra values depend on the task:

    segment  mask coefficients for the (E, H/4, W/4) prototypes in the second output
    obb      the rotation angle; the box is then center and size in every layout
    pose     keypoints, which are ignored
"""

import math
from collections.abc import Sequence
from typing import Literal

import cv2
import numpy as np
import shapely

from barreleye import limits
from barreleye.detectors.decoding import (
    convert_cxcywh_to_xyxy,
    filter_class_scores,
    filter_detection_list,
    is_detection_list,
    is_in_unit_range,
)
from barreleye.detectors.family import Family
from barreleye.detectors.model_file import InputFormat, ModelFile
from barreleye.detectors.network import Candidates, make_third_party_spec
from barreleye.errors import BarreleyeError
from barreleye.geometry.boxes import compute_bounding_boxes
from barreleye.geometry.letterbox import STRIDE, Size
from barreleye.geometry.nms import apply_box_nms
from barreleye.geometry.polygons import Polygonal, convert_mask_to_polygon, make_polygon_array
from barreleye.geometry.rays import get_ray_directions
from barreleye.progress import log

Layout = Literal["anchor-free", "objectness", "list"]

_TASKS = ("detect", "segment", "obb", "pose")
_FIRST_CLASS_COLUMN = {"anchor-free": 4, "objectness": 5}
_ROTATED_BOX_RAY_COUNT = 48
_UNIT_SQUARE = np.array([-1 - 1j, 1 - 1j, 1 + 1j, -1 + 1j]) / 2


class YoloDecoder:
    """Decodes the outputs of `file`, whose layout is inferred from its sample outputs."""

    def __init__(self, file: ModelFile) -> None:
        self._task, outputs = file.metadata.task, file.sample_outputs
        layout = _infer_layout(file)
        assert layout is not None
        self._layout = layout
        self._main_index = _find_output_index(outputs, 2) or 0
        self._prototypes_index = _find_output_index(outputs, 3)
        rows = self._get_rows(outputs)
        base_column_count = 6 if layout == "list" else _FIRST_CLASS_COLUMN[layout]
        if self._task == "pose":
            log.info("%s is a pose model; using its boxes and ignoring its keypoints.", file.path)
            class_count = len(file.require_class_names())
            extra_count = rows.shape[1] - base_column_count
            if layout != "list":
                extra_count -= class_count
        elif self._prototypes_index is not None:
            extra_count = len(outputs[self._prototypes_index])
        else:
            extra_count = 1 if self._task == "obb" else 0
        self._first_extra_column = rows.shape[1] - extra_count
        if layout == "list":
            if self._first_extra_column != base_column_count:
                raise file.make_layout_error()
            names = file.require_class_names()
        else:
            if not is_in_unit_range(rows[:, 4 : self._first_extra_column]):
                raise file.make_layout_error("the class scores are outside the range [0, 1]")
            names = file.get_class_names(self._first_extra_column - base_column_count)
        self.spec = make_third_party_spec(FAMILY.name, names, max(file.nominal_size))

    def _get_rows(self, outputs: Sequence[np.ndarray]) -> np.ndarray:
        """Return the main output with one row per anchor or detection."""
        output = outputs[self._main_index]
        return output.T if self._layout == "anchor-free" else output

    def __call__(self, outputs: Sequence[np.ndarray], conf: float, size: Size) -> Candidates:
        rows = self._get_rows(outputs).astype(np.float32, copy=False)
        if self._layout == "list":
            anchors, classes, scores = filter_detection_list(
                rows[:, 4], rows[:, 5], conf, self.spec.classes
            )
        elif self._layout == "objectness":
            rows = rows[rows[:, 4] >= conf]
            anchors, classes, scores = filter_class_scores(
                rows[:, 5 : self._first_extra_column] * rows[:, 4:5], conf
            )
        else:
            anchors, classes, scores = filter_class_scores(
                rows[:, 4 : self._first_extra_column], conf
            )
        boxes, extras = rows[anchors, :4], rows[anchors, self._first_extra_column :]
        if self._task == "obb":
            return _decode_rotated_boxes(boxes, extras[:, 0], classes, scores)
        boxes = boxes if self._layout == "list" else convert_cxcywh_to_xyxy(boxes)
        candidates = Candidates(boxes, classes, scores)
        if self._prototypes_index is None:
            return candidates
        selected = np.arange(len(scores))
        if self._layout != "list":  # Contour extraction is slow, so apply per-class NMS first.
            selected = apply_box_nms(boxes, scores, classes, self.spec.nms_iou)
            selected = selected[: limits.OBJECTS_PER_FRAME]
        prototypes = outputs[self._prototypes_index].astype(np.float32, copy=False)
        # An anchor has one row per class, but its mask is decoded only once.
        _, unique_indices, inverse = np.unique(
            anchors[selected], return_index=True, return_inverse=True
        )
        polygons = make_polygon_array(
            _decode_mask_polygon(prototypes, extras[index], boxes[index], size)
            for index in selected[unique_indices]
        )[inverse]
        candidates = Candidates(
            boxes[selected], classes[selected], scores[selected], None, None, polygons
        )
        return candidates.select_rows(~shapely.is_missing(polygons))


def _decode_rotated_boxes(
    boxes: np.ndarray, angles: np.ndarray, classes: np.ndarray, scores: np.ndarray
) -> Candidates:
    """Return candidates with rays and polygons for rotated boxes.

    `boxes` are (N, 4) centers and sizes. `angles` are (N,) radians, clockwise in the image.
    """
    centers, width, height = boxes[:, :2], boxes[:, 2:3], boxes[:, 3:]
    rotations = np.exp(1j * angles)[:, None]
    offsets = (_UNIT_SQUARE.real * width + 1j * _UNIT_SQUARE.imag * height) * rotations
    corners = centers[:, None] + np.stack([offsets.real, offsets.imag], axis=-1)
    rays = (get_ray_directions(_ROTATED_BOX_RAY_COUNT) @ [1, 1j]) / rotations
    radii = np.minimum(width / (abs(rays.real) + 1e-9), height / (abs(rays.imag) + 1e-9)) / 2
    polygons = shapely.polygons(corners)
    return Candidates(compute_bounding_boxes(corners), classes, scores, centers, radii, polygons)


def _decode_mask_polygon(
    prototypes: np.ndarray, coefficients: np.ndarray, box: np.ndarray, size: Size
) -> Polygonal | None:
    """Return the polygon of one instance mask in input pixels, or None if the mask is empty.

    The mask is the part of `box` where the sum of the (E, h, w) `prototypes`, weighted by the (E,)
    `coefficients` and upsampled to the input `size`, is positive.
    """
    x0, y0, x1, y1 = np.clip(np.ceil(np.nan_to_num(box)), 0, size * 2).astype(int).tolist()
    if x1 <= x0 or y1 <= y0:
        return None
    upscale_factor = max(1, round(size[0] / prototypes.shape[2]))
    # Crop with a margin of one prototype cell, which the interpolation needs.
    left, top = max(0, x0 // upscale_factor - 1), max(0, y0 // upscale_factor - 1)
    window = prototypes[:, top : y1 // upscale_factor + 2, left : x1 // upscale_factor + 2]
    logits = cv2.resize(
        np.tensordot(coefficients, window, 1), None, fx=upscale_factor, fy=upscale_factor
    )
    offset_x, offset_y = left * upscale_factor, top * upscale_factor
    mask = logits[y0 - offset_y : y1 - offset_y, x0 - offset_x : x1 - offset_x] > 0
    return shapely.transform(convert_mask_to_polygon(mask), lambda points: np.add(points, (x0, y0)))


def _find_output_index(outputs: Sequence[np.ndarray], ndim: int) -> int | None:
    """Return the index of the first output that has `ndim` dimensions, or None."""
    return next((index for index, output in enumerate(outputs) if output.ndim == ndim), None)


def _infer_layout(file: ModelFile) -> Layout | None:
    """Return the output layout of `file`, or None if it is not a YOLO layout.

    The layout is inferred from the anchor count, which is independent of the class count.
    """
    outputs = file.sample_outputs
    # Early YOLOv5 exports also output three raw maps of shape (anchors, rows, columns, channels).
    if sorted(output.ndim for output in outputs if output.ndim != 4) not in ([2], [2, 3]):
        return None
    main_output = outputs[_find_output_index(outputs, 2) or 0]
    row_count, column_count = main_output.shape
    anchor_counts = _compute_anchor_counts(file.nominal_size)
    is_list = is_detection_list(main_output)
    # Single-class YOLOv5 has six columns like a detection list, but is not sorted by score.
    is_sorted_list = is_list and (np.diff(main_output[:, 4]) <= 0).all()
    has_objectness_shape = row_count / 3 in anchor_counts and column_count > 5
    if has_objectness_shape and is_in_unit_range(main_output[:, 4]) and not is_sorted_list:
        return "objectness"
    has_row_per_class = column_count > row_count and row_count == 4 + len(file.metadata.classes)
    if row_count > 4 and (column_count in anchor_counts or has_row_per_class):
        return "anchor-free"
    return "list" if is_list else None


def _compute_anchor_counts(size: Size) -> set[int]:
    """Return the cell counts at input `size` of the pyramids from P2, P3 or P4 to P5 or P6."""
    cells = [math.ceil(size[0] / 2**level) * math.ceil(size[1] / 2**level) for level in range(7)]
    return {sum(cells[first : last + 1]) for first in (2, 3, 4) for last in (5, 6)}


def _is_yolo_file(file: ModelFile) -> bool:
    if len(file.inputs) != 1 or not file.has_image_input:
        return False
    if (task := file.metadata.task) not in _TASKS:
        raise BarreleyeError(
            f"{file.path}: the model's task must be one that outputs boxes "
            f"({', '.join(_TASKS)}), got {task[:40]!r}"
        )
    return _infer_layout(file) is not None


def _get_input_format(file: ModelFile) -> InputFormat:
    min_side = 1
    if _infer_layout(file) == "list":
        # The top-K selection needs at least K anchors. A 32x32 pixel cell has 16 + 4 + 1 = 21.
        top_k = len(file.sample_outputs[_find_output_index(file.sample_outputs, 2) or 0])
        min_side = STRIDE * math.ceil(math.sqrt(top_k / 21))
    stride = max(STRIDE, file.metadata.stride)
    return InputFormat(file.inputs, size=file.fixed_size, stride=stride, min_side=min_side)


FAMILY = Family("yolo", _is_yolo_file, _get_input_format, YoloDecoder)
