import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
import shapely

from barreleye import Dataset, Objects, read_dataset
from barreleye.datasets.box_to_polygon import REJECTED_MASK, convert_boxes_to_polygons
from barreleye.datasets.coco import write_coco
from barreleye.geometry.polygons import compute_polygon_iou, convert_polygon_to_mask
from barreleye.media.images import write_image
from barreleye.structures import Sample

ROTATED_ELLIPSE = shapely.affinity.rotate(
    shapely.affinity.scale(shapely.Point(200, 450).buffer(40), 3), 35
)
SHAPES = [shapely.Point(40, 40).buffer(20), shapely.Point(600, 230).buffer(200), ROTATED_ELLIPSE]
TRIANGLE = shapely.Polygon([(0, 560), (30, 560), (0, 590)])


class ThresholdSegmenter:
    """A fake segmenter that selects the bright pixels in each slightly enlarged box."""

    size = 640

    def __call__(self, image, boxes):
        logits = np.full((len(boxes), 1, 320, 320), -127, np.float32)
        values = cv2.resize(image[..., 0], (320, 320), interpolation=cv2.INTER_AREA) - 127.0
        for index, (x0, y0, x1, y1) in enumerate((boxes / 2 + (-3, -3, 3, 3)).astype(int)):
            logits[index, 0, y0:y1, x0:x1] = values[y0:y1, x0:x1]
        return logits, np.ones((len(boxes), 1))


@pytest.fixture
def dataset(tmp_path):
    """One image with two boxes, a rotated box, an empty box, an ignore region and a polygon."""
    image = convert_polygon_to_mask(shapely.union_all(SHAPES), (820, 600)) * np.uint8(255)
    write_image(path := tmp_path / "a.png", image[..., None].repeat(3, 2))
    rotated = ROTATED_ELLIPSE.minimum_rotated_rectangle
    boxes = [*shapely.bounds([*SHAPES[:2], rotated]), [90, 90, 150, 150], [0, 0, 70, 70]]
    polygons = [None, None, rotated, None, None, TRIANGLE]
    objects = Objects(
        [*boxes, TRIANGLE.bounds], [0] * 6, ["a"], outlines=polygons, ignore=np.arange(6) == 4
    )
    return Dataset(tmp_path, (Sample(path, (820, 600), objects, 1),), ("a",), (1,))


def test_polygons_match_objects_and_rejected_boxes_are_unchanged(dataset):
    frames = [replace(dataset[0], id=index) for index in range(7)]  # needs two mosaics
    converted = convert_boxes_to_polygons(dataset.with_samples(frames), ThresholdSegmenter())
    for objects in (sample.objects for sample in converted.samples):
        assert np.diag(compute_polygon_iou(objects.outlines[:3], np.array(SHAPES))).min() > 0.93
        assert objects.outlines[3:].tolist() == [None, None, TRIANGLE]
        assert np.array_equal(objects.boxes[:2], dataset[0].objects.boxes[:2])
    assert converted.problems == {REJECTED_MASK: [f"{dataset[0].path}: label 4"] * 7}


def test_axis_aligned_rectangular_polygon_is_converted(dataset):
    objects = replace(dataset[0].objects[0], outlines=[SHAPES[0].envelope])
    frames = dataset.with_samples([replace(dataset[0], objects=objects)])
    polygons = convert_boxes_to_polygons(frames, ThresholdSegmenter())[0].objects.outlines
    assert compute_polygon_iou(polygons, np.array(SHAPES[:1])) > 0.93


def test_command_runs_sam_and_marks_output_as_model_labeled(dataset, tmp_path, command):
    transformers = pytest.importorskip("transformers")
    vision = {"image_size": 160, "hidden_size": 16, "num_hidden_layers": 1, "mlp_dim": 16}
    config = transformers.SamConfig(
        vision_config=vision | {"num_attention_heads": 1, "global_attn_indexes": [0]},
        prompt_encoder_config={"image_size": 160},
        mask_decoder_config={"mlp_dim": 16},
    )
    transformers.SamModel(config).save_pretrained(tmp_path / "sam")
    write_coco(dataset, labels := tmp_path / "labels.json")
    result = command("data", "outline", labels, "-o", tmp_path / "out", "--model", tmp_path / "sam")
    assert result.status == 0
    assert len(read_dataset(tmp_path / "out")[0].objects) == 6
    info = json.loads((tmp_path / "out/labels.json").read_text())["info"]
    assert "model-labelled" in info["description"]
    result = command("data", "outline", labels, "-o", tmp_path / "no", "--model", tmp_path / "out")
    assert result.status == 2
    assert not (tmp_path / "no").exists()
    assert len(result.err.splitlines()) == 1
