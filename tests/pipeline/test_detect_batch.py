import numpy as np
import pytest
from support import find_posts, make_bright_box_frame, make_camera, render_posts

import barreleye
from barreleye import BarreleyeError


def assert_equals_single_calls(model, images, **options):
    detector = barreleye.load(model, **options)
    expected_results = [detector(image) for image in images]
    actual_results = barreleye.load(model, **options).detect_batch(images)
    assert sum(map(len, expected_results)) >= len(images)
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert actual.labels == expected.labels
        assert actual.boxes == pytest.approx(expected.boxes, abs=1e-2)
        assert actual.scores == pytest.approx(expected.scores, abs=1e-4)


@pytest.mark.parametrize("name", ["yolox_nano.onnx", "yolov8n_int8.onnx"])
def test_images_of_several_sizes(name, shared):
    path = shared / "data/lenses/woodscape/00164_FV.jpg"
    image = barreleye.read_image(path)
    images = [image[200:600], path, image[250:650]]
    assert_equals_single_calls(shared / "models" / name, images, view="raw", conf=0.1)


def test_images_that_update_the_camera_estimate():
    camera = make_camera(90, side=320)
    images = np.stack([render_posts(camera, [(2, y), (-2.5, 1)]) for y in (-1, 0, 1)])
    assert_equals_single_calls(find_posts, images, size=256)


def test_an_empty_list_and_a_single_image():
    detector = barreleye.load(find_posts)
    assert detector.detect_batch([]) == []
    with pytest.raises(BarreleyeError, match=r"\(N, H, W, 3\), got \(120, 160, 3\)"):
        detector.detect_batch(make_bright_box_frame())
    with pytest.raises(BarreleyeError, match="list of images, got str"):
        detector.detect_batch("frame.jpg")
