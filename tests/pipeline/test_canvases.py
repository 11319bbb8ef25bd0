"""Packing the changed windows of a video into canvases."""

import numpy as np
import pytest
import shapely
from hypothesis import given
from support import seeds

import barreleye
from barreleye.detectors.network import Candidates
from barreleye.detectors.runtime import Session
from barreleye.pipeline.batching import (
    CPU_CANVAS_SIZES,
    pack_fixed_canvases,
    pack_smallest_canvas,
)
from barreleye.pipeline.camera_pipeline import detect_batch


@given(seeds)
def test_each_window_has_its_own_unscaled_cell_and_gets_its_detection_back(rng):
    sizes = [*map(tuple, (8 * rng.integers(8, (70, 50), (rng.integers(1, 12), 2))).tolist())]
    fixed = pack_fixed_canvases(sizes, CPU_CANVAS_SIZES)
    assert {mosaic.size for mosaic in fixed} <= set(CPU_CANVAS_SIZES)
    for mosaics in (fixed, [pack_smallest_canvas(sizes)]):
        detections = []
        for mosaic in mosaics:
            boxes = np.array([cell.box for cell in mosaic.cells], float)
            cells = shapely.box(*boxes.T)
            assert shapely.covers(shapely.box(0, 0, *mosaic.size), cells).all()
            assert shapely.union_all(cells).area == shapely.area(cells).sum()
            ones = np.ones(len(boxes))
            detections += mosaic.split_detections(Candidates(boxes, ones, ones))
        actual = sorted((index, candidates.boxes.tolist()) for index, candidates in detections)
        assert actual == [(index, [[0, 0, *size]]) for index, size in enumerate(sizes)]


def test_windows_that_tile_a_canvas_need_no_padding():
    sizes = [(128, 256), (128, 128), (128, 128)]
    assert [mosaic.size for mosaic in pack_fixed_canvases(sizes, CPU_CANVAS_SIZES)] == [(256, 256)]
    assert np.prod(pack_smallest_canvas(sizes).size) == 256 * 256


def test_openvino_gets_fixed_canvases_that_no_other_camera_shares(nano, monkeypatch):
    pytest.importorskip("openvino")
    shapes, run = [], Session.__call__
    monkeypatch.setattr(
        Session,
        "__call__",
        lambda self, *inputs: shapes.append(inputs[0].shape) or run(self, *inputs),
    )
    detector = barreleye.load(nano, view="raw", runtime="openvino")
    pipelines, frame = [detector.feed(), detector.feed()], np.full((480, 640, 3), 90, np.uint8)
    detect_batch(pipelines, [frame] * 2)
    shapes.clear()
    for width in (40, 240, 270):
        frame = frame.copy()
        frame[100:140, 80 : 80 + width] = width - 40
        detect_batch(pipelines, [frame] * 2)
    assert shapes == [(1, 256, 256, 3)] * 2 + [(1, 256, 384, 3)] * 4


def test_fixed_canvases_are_chosen_by_how_well_they_are_filled():
    mosaics = pack_fixed_canvases([(256, 256), (128, 128)], ((128, 128), (256, 256), (512, 512)))
    assert [mosaic.size for mosaic in mosaics] == [(256, 256), (128, 128)]
