import json
from dataclasses import replace

import numpy as np
import pytest
import shapely
import supervision

from barreleye import BarreleyeError, ModelSpec, Objects
from barreleye.structures import Architecture, ClassMatcher

TRIANGLE = [(10, 10), (50, 10), (10, 40)]
OBJECTS = Objects(
    [[10, 10, 50, 40], [60, 5, 90, 25]], [1, 0], ["car", "person"], [0.75, 0.5], [TRIANGLE, None]
)


def test_classes_match_by_name_then_by_group():
    sources = ["Bus", "PERSON", "motorcycle", "car", "dog"]
    targets = ["pedestrian", "vehicles", "bike"]
    assert ClassMatcher().match(sources, targets).tolist() == [1, 0, 2, 1, -1]
    assert ClassMatcher().match(sources, ["vehicle", "car"]).tolist() == [0, -1, -1, 1, -1]
    assert ClassMatcher().match(["vehicle", "bus"], ["car"]).tolist() == [-1, -1]


def test_rename_rules_override_class_groups():
    matcher = ClassMatcher(["bus,tram=transit", "person_*=person"])
    assert matcher.match(
        ["bus", "car", "person_17"], ["vehicle", "transit", "person"]
    ).tolist() == [1, 0, 2]
    with pytest.raises(BarreleyeError, match="old=new"):
        ClassMatcher("car")


def test_objects_round_trip_through_supervision():
    detections = OBJECTS.to_supervision((100, 50))
    assert detections.mask.sum(axis=(1, 2)) == pytest.approx([600, 600], abs=10)
    restored = Objects.from_supervision(detections[detections.confidence > 0.6])
    assert (restored.labels, restored.scores.tolist()) == (["person"], [0.75])
    assert np.array_equal(restored.polygons[0], TRIANGLE)
    assert len(Objects.from_supervision(Objects().to_supervision())) == 0


def test_supervision_masks_convert_to_polygons():
    mask = np.zeros((1, 20, 20), bool)
    mask[0, 5:10, 2:12] = True
    detections = supervision.Detections(np.array([[2.0, 5, 12, 10]]), mask, class_id=np.array([1]))
    objects = Objects.from_supervision(detections, ["a", "b"])
    assert objects.labels == ["b"] and objects.outlines[0].equals(shapely.box(2, 5, 12, 10))


def test_column_length_mismatch_raises():
    with pytest.raises(ValueError, match="scores"):
        Objects([[0, 0, 1, 1]], [0], ["a"], [1, 1])


def test_spec_with_newer_format_is_rejected():
    spec = ModelSpec(architecture=Architecture(name="yolox-nano"), classes=("a",))
    assert ModelSpec.from_json(spec.model_dump_json(), "m") == spec
    with pytest.raises(BarreleyeError, match="newer"):
        ModelSpec.from_json(json.dumps(spec.model_dump() | {"format": 99}), "m")


def test_tracks_and_data_are_preserved_by_indexing_and_supervision_conversion():
    tracked = replace(OBJECTS, tracks=[7, 9], data={"speed": [1.5, 0.0], "foot": [[1, 2], [3, 4]]})
    concatenated = Objects.concatenate([tracked[1], Objects(), tracked[0]])
    assert (concatenated.tracks.tolist(), concatenated.data["foot"].tolist()) == (
        [9, 7],
        [[3, 4], [1, 2]],
    )
    detections = concatenated.to_supervision()
    assert detections.tracker_id.tolist() == [9, 7] and OBJECTS.to_supervision().tracker_id is None
    restored = Objects.from_supervision(detections[detections.data["speed"] > 1])
    assert restored.tracks.tolist() == [7] and sorted(restored.data) == ["foot", "speed"]
    with pytest.raises(ValueError, match="speed"):
        replace(OBJECTS, data={"speed": [1]})


def test_the_nms_threshold_of_a_format_1_spec_is_migrated():
    stored = {"format": 1, "architecture": {"name": "a"}, "classes": ["a"], "overlap": 0.7}
    spec = ModelSpec.from_json(json.dumps(stored), "m")
    assert spec.nms_iou == json.loads(spec.model_dump_json())["nms_iou"] == 0.7
