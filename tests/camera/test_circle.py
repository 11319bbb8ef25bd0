import cv2
import numpy as np
import pytest

from barreleye.camera.circle import find_circle


def make_texture(size=(960, 720)):
    noise = np.random.default_rng(0).uniform(50, 230, (18, 24, 3))
    return cv2.resize(noise, size).astype(np.uint8)


def make_fisheye_image(x=490, y=350, radius=400):
    inside = np.linalg.norm(np.indices((960, 720)).T + 0.5 - (x, y), axis=2) < radius
    return make_texture() * inside[..., None]


@pytest.mark.parametrize("overlay", ["none", "timestamp", "border"])
@pytest.mark.parametrize("radius", [330, 400, 470])
def test_finds_full_or_cropped_circle_despite_overlays(overlay, radius):
    image = make_fisheye_image(radius=radius)
    if overlay == "timestamp":
        cv2.putText(image, "2026-01-31 12:00:59", (8, 30), 0, 0.9, (255, 255, 255), 2)
    if overlay == "border":
        cv2.rectangle(image, (0, 0), (959, 719), (0, 160, 0), 16)
    assert find_circle(image) == pytest.approx((490, 350, radius, radius), abs=4)


@pytest.mark.parametrize("image", [make_texture(), make_texture() * 0, make_texture((8, 8))])
def test_full_frame_or_dark_image_has_no_circle(image):
    assert find_circle(image) is None


def test_a_dim_reflection_in_the_lens_barrel_is_outside_the_circle():
    image = make_fisheye_image(radius=300)
    image[make_fisheye_image(radius=355).any(axis=2) & ~image.any(axis=2)] = 34, 24, 16
    assert find_circle(image) == pytest.approx((490, 350, 300, 300), abs=4)
