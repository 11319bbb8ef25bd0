"""Tests that run on every family of model files."""

import shutil
from functools import partial

import cv2
import numpy as np
import onnx
import pytest
import shapely
from detectors import tiny_exports as tiny
from detectors.tiny_exports import NAMES, SCORES, SIZE, draw_red_shape

import barreleye
from barreleye.detectors.model_file import ModelFile
from barreleye.detectors.registry import (
    DETECTORS,
    FAMILIES,
    find_family,
    open_model,
    resolve_model_path,
)
from barreleye.detectors.runtime import RUNTIMES, get_openvino_core
from barreleye.geometry.boxes import compute_box_iou
from barreleye.geometry.letterbox import resize_image
from barreleye.geometry.nms import apply_ray_nms
from barreleye.structures.classes import COCO_NAMES

LAYOUTS = ("anchor-free", "objectness", "list")


def write_openvino_directory(directory):
    import openvino

    path = tiny.write_yolo(directory)
    openvino.save_model(get_openvino_core().read_model(path), directory / "tiny.xml")
    path.unlink()
    (directory / "metadata.yaml").write_text(
        "imgsz: [64, 96]\nnames:\n  0: cell phone\n  1: truck\n"
    )
    return directory


def write_external_weights(directory):
    path = tiny.write_yolo(directory)
    onnx.save(onnx.load(path), path, save_as_external_data=True, size_threshold=100)
    assert len(list(directory.iterdir())) == 2
    return path


TINY_MODELS = {
    **{
        f"yolo {layout} {task}": partial(tiny.write_yolo, layout=layout, task=task)
        for layout in LAYOUTS
        for task in ("detect", "segment", "pose")[: 2 if layout == "objectness" else 3]
    },
    **{
        f"yolo {layout} dynamic": partial(tiny.write_yolo, layout=layout, size=None)
        for layout in LAYOUTS
    },
    "yolo batch": partial(tiny.write_yolo, batch=2),
    "yolo float16": partial(tiny.write_yolo, dtype="float16"),
    "yolo openvino": write_openvino_directory,
    "yolo external weights": write_external_weights,
    "rt-detr": partial(tiny.write_rt_detr, as_list=False),
    "rt-detr listed": partial(tiny.write_rt_detr, as_list=True),
    "transformers": tiny.write_transformers,
    "transformers softmax": partial(tiny.write_transformers, softmax=True),
    "d-fine": tiny.write_d_fine,
}
REAL_MODELS = {
    "yolox": "yolox_nano.onnx",
    "yolo int8": "yolov8n_int8.onnx",
    "yolo int8 openvino": "yolo11n_int8_openvino_model",
}


@pytest.fixture(scope="module", autouse=True)
def _openvino_without_telemetry():
    get_openvino_core()


def detect_candidates(path, images, conf=0.3, runtime="auto"):
    return open_model(path, runtime).build_network(False)(images, conf)


def test_suite_covers_every_family():
    tested = {name.split()[0] for name in (*TINY_MODELS, *REAL_MODELS, "barreleye")}
    tested.add("barreleye for TensorRT")  # in tests/deployment/test_tensorrt.py
    assert tested == {family.name for family in FAMILIES}
    for record in DETECTORS.values():
        assert record.family in FAMILIES and record.weights.license.startswith("Apache-2.0")
        assert {len(checksum) for checksum in record.weights.checksums} == {64}


@pytest.mark.parametrize("case", [*TINY_MODELS, *REAL_MODELS, "barreleye"])
def test_every_family_implements_network_protocol(case, tmp_path, request):
    if case in TINY_MODELS:
        path = TINY_MODELS[case](tmp_path)
    elif case in REAL_MODELS:
        path = request.getfixturevalue("shared") / "models" / REAL_MODELS[case]
    else:
        path = request.getfixturevalue("run")
    file = ModelFile(resolve_model_path(path))
    family = find_family(file)
    assert family.name == case.split()[0]
    loaded = family.load(file)
    network, size = loaded.build_network(False), loaded.input_size or (70, 50)
    [unfiltered], [empty] = (network([draw_red_shape(size)], conf) for conf in (0, 1))
    assert network.names == loaded.spec.classes and network([], 0.3) == []
    assert unfiltered.boxes.shape == (len(unfiltered.scores), 4) and empty.boxes.shape == (0, 4)
    assert len(unfiltered.scores) and 0 <= unfiltered.scores.min() <= unfiltered.scores.max() <= 1
    assert unfiltered.classes.dtype.kind == "i" and unfiltered.classes.max() < len(network.names)


@pytest.mark.parametrize("case", TINY_MODELS)
def test_each_image_gets_one_candidate_per_class_above_threshold(case, tmp_path):
    path, lefts = TINY_MODELS[case](tmp_path), (16, 40, 4)
    loaded = open_model(path)
    assert loaded.spec.classes == NAMES and loaded.spec.view == "upright"
    assert loaded.input_size == (None if "dynamic" in case else SIZE)
    images = [draw_red_shape(loaded.input_size or (75, 130), left) for left in lefts]
    for runtime in ["auto"] if "openvino" in case else RUNTIMES:
        for left, candidates in zip(
            lefts, detect_candidates(path, images, runtime=runtime), strict=True
        ):
            assert candidates.classes.tolist() == [0, 1]
            assert candidates.scores == pytest.approx(SCORES, abs=1e-3)
            assert candidates.boxes == pytest.approx(
                np.array([[left, 8, left + 32, 48]] * 2), abs=0.01
            )
    assert detect_candidates(path, images, 0.7)[0].classes.tolist() == [0]
    objects = barreleye.load(path, view="raw", size=96, classes="truck")(draw_red_shape())
    assert objects.labels == ["truck"]
    assert objects.boxes[0] == pytest.approx([16, 8, 48, 48], abs=0.5)


@pytest.mark.parametrize("case", REAL_MODELS)
def test_real_exports_detect_nearest_car(case, shared):
    frame = barreleye.read_image(shared / "data/lenses/woodscape/00164_FV.jpg")
    detector = barreleye.load(shared / "models" / REAL_MODELS[case], view="raw")
    objects = detector(resize_image(frame, (640, 483)))
    assert detector.names == COCO_NAMES and objects.labels[0] == "car"
    assert compute_box_iou(objects.boxes, np.array([[410, 137, 610, 274]])).max() > 0.8


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("count", [1, 2, 79, 80])
def test_layout_inference_is_independent_of_class_count(layout, count, tmp_path):
    """Cover the ambiguous shapes.

    A 64x64 input has 84 anchors, which equals 4 + 80 classes. With one class, YOLOv5 has six
    columns, like a detection list.
    """
    names = [
        f"class {class_id}" for class_id in range(min(count, 2) if layout == "list" else count)
    ]
    [candidates] = detect_candidates(
        tiny.write_yolo(tmp_path, layout, names=names, size=(64, 64)), [draw_red_shape((64, 64))]
    )
    assert sorted(candidates.classes) == list(range(len(names)))
    assert np.allclose(
        candidates.boxes, (16, 8, 48, 48)
    ) and candidates.scores.max() == pytest.approx(0.9)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_mask_is_converted_to_polygon(layout, tmp_path):
    objects = barreleye.load(tiny.write_yolo(tmp_path, layout, "segment"), view="raw")(
        draw_red_shape()
    )
    expected_polygon = shapely.box(16, 8, 28, 48) | shapely.box(16, 36, 48, 48)
    assert (objects.outlines[0] ^ expected_polygon).area < 0.03 * expected_polygon.area


@pytest.mark.parametrize("layout", ["anchor-free", "list"])
def test_rotated_box_keeps_corners_and_uses_rotated_nms(layout, tmp_path):
    path = tiny.write_yolo(tmp_path, layout, "obb")
    rectangle = shapely.Polygon(cv2.boxPoints(((48, 28), (32, 40), np.degrees(tiny.ANGLE))))
    objects = barreleye.load(path, view="raw")(draw_red_shape(left=32))
    assert shapely.hausdorff_distance(objects.outlines[0], rectangle) < 0.01
    [candidates] = detect_candidates(path, [draw_red_shape()], 0.7)
    # The rectangles' IoU is 0.6 and 0.45 at these shifts; their bounding boxes' IoU is higher.
    for shift, expected_count in ((8, 1), (12, 2)):
        offset = shift * np.array([np.cos(tiny.ANGLE), np.sin(tiny.ANGLE)])
        pair = (
            np.vstack([candidates.centers, candidates.centers + offset]),
            candidates.radii[[0, 0]],
        )
        assert len(apply_ray_nms(*pair, np.ones(2), np.zeros(2), 0.5)) == expected_count


def test_dynamic_model_uses_size_from_metadata(tmp_path):
    path = tiny.write_yolo(tmp_path, size=None, metadata={"imgsz": [256, 320]})
    assert open_model(path).spec.size == 320


def test_model_with_traced_size_is_treated_as_fixed(tmp_path):
    model = onnx.load(path := tiny.write_yolo(tmp_path, size=None))
    [red_value] = (tensor for tensor in model.graph.initializer if tensor.name == "red_value")
    red_value.CopyFrom(onnx.numpy_helper.from_array(np.ones(SIZE[::-1], np.float32), "red_value"))
    onnx.save(model, path)
    assert open_model(path).input_size == SIZE


def test_unrelated_sidecar_files_are_not_read(tmp_path):
    for name in ("config.json", "metadata.yaml"):
        (tmp_path / name).write_text("[")
    assert open_model(tiny.write_yolo(tmp_path, metadata={"names": None})).spec.classes == (
        "0",
        "1",
    )


def test_openvino_model_opens_by_directory_or_file_without_yaml(shared, tmp_path):
    for file in (shared / "models" / REAL_MODELS["yolo int8 openvino"]).glob("yolo11n.*"):
        shutil.copyfile(file, tmp_path / file.name)
    assert (
        resolve_model_path(tmp_path)
        == resolve_model_path(tmp_path / "yolo11n.bin")
        == tmp_path / "yolo11n.xml"
    )
    assert ModelFile(tmp_path / "yolo11n.xml").metadata.classes[:3] == COCO_NAMES[:3]


@pytest.mark.parametrize("name", ["DFine", "RTDetr"])
def test_hub_model_matches_transformers_postprocessing(name, tmp_path):
    import torch
    import transformers

    torch.manual_seed(0)
    backbone = transformers.RTDetrResNetConfig(
        embedding_size=8, hidden_sizes=[16] * 4, depths=[1] * 4, out_indices=[2, 3, 4]
    )
    widths = ("encoder_hidden_dim", "encoder_ffn_dim", "d_model", "decoder_ffn_dim")
    config = getattr(transformers, f"{name}Config")(
        backbone_config=backbone,
        id2label=dict(enumerate(NAMES)),
        num_queries=20,
        decoder_layers=2,
        encoder_in_channels=[16] * 3,
        decoder_in_channels=[32] * 3,
        **dict.fromkeys(widths, 32),
    )
    model = transformers.AutoModelForObjectDetection.from_config(config).eval()
    processor = transformers.RTDetrImageProcessor(size={"width": SIZE[0], "height": SIZE[1]})
    for part in (model, processor):
        part.save_pretrained(tmp_path)
    with torch.no_grad():
        outputs = model(**processor(draw_red_shape(), return_tensors="pt"))
    [expected] = processor.post_process_object_detection(outputs, 0, [SIZE[::-1]])
    loaded = open_model(tmp_path)
    [actual] = loaded.build_network(False)([draw_red_shape()], 0)
    assert (loaded.input_size, loaded.spec.classes, len(expected["scores"])) == (SIZE, NAMES, 20)
    for box, label, score in zip(
        *(expected[key].numpy() for key in ("boxes", "labels", "scores")), strict=True
    ):
        matches = (actual.classes == label) & (abs(actual.scores - score) < 1e-4)
        assert abs(actual.boxes[matches] - box).max(axis=1).min() < 0.01
