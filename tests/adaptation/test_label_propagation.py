import numpy as np
import pytest

from barreleye.adaptation.label_propagation import propagate_labels
from barreleye.adaptation.motion_labels import to_labels
from barreleye.geometry.letterbox import resize_image
from barreleye.media.images import read_image, write_image
from barreleye.structures import Objects, Sample

PARKED, MARKING = [40, 40, 100, 80], [300, 60, 360, 100]
DEPARTED, ARRIVED = [200, 200, 250, 240], [380, 260, 430, 300]


@pytest.fixture
def make_sample(tmp_path):
    def write_sample(name, visible_boxes, labels, mirrored=False):
        image = np.tile(np.linspace(0, 150, 480).astype(np.uint8)[:, None], (360, 1, 3))
        image = image[:, ::-1].copy() if mirrored else image
        for x0, y0, x1, y1 in visible_boxes:
            image[y0:y1, x0:x1] = 230
        write_image(path := tmp_path / f"{name}.png", image)
        return Sample(path, (480, 360), to_labels(Objects(labels, [0] * len(labels), ["car"])), 0)

    return write_sample


def get_propagated_boxes(labeled, unlabeled):
    [result] = propagate_labels([labeled], [unlabeled])
    return sorted(result.objects.boxes.tolist())


def test_unchanged_regions_get_ground_truth_labels(make_sample):
    labeled = make_sample("a", [PARKED, MARKING, DEPARTED], [PARKED, DEPARTED])
    unlabeled = make_sample("b", [PARKED, MARKING, ARRIVED], [MARKING, ARRIVED])
    assert get_propagated_boxes(labeled, unlabeled) == [PARKED, ARRIVED]


def test_propagated_label_is_not_duplicated(make_sample):
    labeled, unlabeled = (
        make_sample("a", [PARKED], [PARKED]),
        make_sample("b", [PARKED], [[38, 41, 103, 80]]),
    )
    assert get_propagated_boxes(labeled, unlabeled) == [PARKED]


def test_labels_of_another_camera_are_not_propagated(make_sample):
    labeled = make_sample("a", [PARKED, MARKING], [PARKED], mirrored=True)
    assert get_propagated_boxes(labeled, make_sample("b", [PARKED, MARKING], [MARKING])) == [
        MARKING
    ]


def test_labels_saved_at_half_size_are_scaled(make_sample):
    full_size = make_sample("a", [PARKED, MARKING], [PARKED])
    write_image(full_size.path, resize_image(read_image(full_size.path), (240, 180)))
    labeled = Sample(full_size.path, (240, 180), full_size.objects.scale_coordinates(0.5, 0.5), 0)
    assert get_propagated_boxes(labeled, make_sample("b", [PARKED, MARKING], [MARKING])) == [PARKED]
