import cv2
import numpy as np
import pytest
from hypothesis import given
from support import seeds

from barreleye import BarreleyeError
from barreleye.camera.models import (
    DoubleSphere,
    DualFisheye,
    Equirectangular,
    ExtendedUnified,
    FieldOfView,
    Ideal,
    KannalaBrandt,
    Mei,
    Pinhole,
    Scaramuzza,
    ThinPrismFisheye,
    WoodScape,
)
from barreleye.camera.pose import Pose

COMMON_FIELDS = {"size": (1280, 966), "centre": (643.0, 480.5), "fov": 200}
LENSES = [
    *(
        Ideal(model=model, focal=(330, 331), **COMMON_FIELDS)
        for model in ("equidistant", "equisolid", "stereographic")
    ),
    WoodScape(k=(339.749, -31.988, 48.275, -7.201), focal=(1, 1), **COMMON_FIELDS),
    KannalaBrandt(
        k=(0.02, -0.01, 0.002, -0.0003), focal=(330, 332), skew=(0.4, 0), **COMMON_FIELDS
    ),
    Mei(xi=1.6, k=(0.02, 0.3), p=(0.002, -0.001), focal=(900, 901), **COMMON_FIELDS),
    DoubleSphere(xi=-0.2, alpha=0.58, focal=(260, 261), **COMMON_FIELDS),
    Scaramuzza(
        depth=(-330, 0, 1e-3, -2e-7, 1e-9), focal=(1, 1.001), skew=(2e-4, 1e-4), **COMMON_FIELDS
    ),
    ExtendedUnified(alpha=0.6, beta=1.05, focal=(330, 331), **COMMON_FIELDS),
    FieldOfView(omega=0.93, focal=(330, 331), **COMMON_FIELDS),
    ThinPrismFisheye(
        k=(0.02, -0.01, 0, 0), p=(1e-3, 2e-3), s=(1e-3, 0), focal=(330, 331), **COMMON_FIELDS
    ),
]
parametrize_lenses = pytest.mark.parametrize("lens", LENSES, ids=lambda lens: lens.model)


def sample_rays(rng, max_degrees):
    polar_angles, azimuths = (
        np.radians(rng.uniform(0, max_degrees, 200)),
        rng.uniform(0, 2 * np.pi, 200),
    )
    return np.c_[
        np.sin(polar_angles) * np.cos(azimuths),
        np.sin(polar_angles) * np.sin(azimuths),
        np.cos(polar_angles),
    ]


@parametrize_lenses
@given(rng=seeds)
def test_project_unproject_round_trip_up_to_max_angle(lens, rng):
    rays = sample_rays(rng, 99.99)
    pixels, visible = lens.project(rays)
    unprojected, valid = lens.unproject(pixels)
    assert visible.all() and valid.all()
    assert np.abs(unprojected - rays).max() < 1e-4
    assert np.abs(lens.project(unprojected)[0] - pixels).max() < 0.01


@parametrize_lenses
def test_rays_past_90_degrees_are_visible_up_to_max_angle(lens):
    pixels, visible = lens.project(np.array([[1, 0, 0.1], [1, 0, -0.1], [1, 0, -0.3], [0, 0, -1]]))
    assert pixels[1, 0] > pixels[0, 0] + 10
    assert visible.tolist() == [True, True, False, False]
    assert not lens.unproject(np.add(pixels[2], (5, 0)))[1]


@given(seeds)
def test_kannala_brandt_agrees_with_opencv(rng):
    lens, rays = LENSES[4], sample_rays(rng, 89)
    matrix = np.array([[330, 0, 642.5], [0, 332, 480], [0, 0, 1]])
    zero = np.zeros(3)
    expected, _ = cv2.fisheye.projectPoints(
        rays[None], zero, zero, matrix, np.array(lens.k), alpha=0.4 / 330
    )
    assert np.abs(lens.project(rays)[0] - 0.5 - expected[0]).max() < 1e-6


@given(seeds)
def test_mei_matches_opencv_pinhole_offset_by_xi(rng):
    lens, rays = LENSES[5], sample_rays(rng, 99)
    matrix, zero = np.array([[900, 0, 642.5], [0, 901, 480], [0, 0, 1]]), np.zeros(3)
    expected, _ = cv2.projectPoints(
        np.add(rays, (0, 0, lens.xi)), zero, zero, matrix, np.r_[lens.k, lens.p]
    )
    assert np.abs(lens.project(rays)[0] - 0.5 - expected[:, 0]).max() < 1e-3


@given(seeds)
def test_wide_pinhole_project_and_unproject_match_opencv(rng):
    k1, k2, p1, p2, *k, s1, s2, s3, s4 = coefficients = rng.uniform(0.5, 1, 12) * (
        *(-0.1, 0.03, 1e-3, -1e-3, 1e-3, 0.1, 0.01, 1e-3, 1e-3, 1e-4, -1e-3, 1e-4),
    )
    lens = Pinhole(k=(k1, k2, *k), p=(p1, p2), s=(s1, s2, s3, s4), centre=(0, 0), focal=(400, 400))
    rays, zero = sample_rays(rng, 62), np.zeros(3)
    expected = cv2.projectPoints(rays, zero, zero, np.diag([400.0, 400, 1]), coefficients)[0][:, 0]
    assert np.abs(lens.project(rays)[0] - expected).max() < 0.01
    assert np.abs(lens.unproject(expected)[0] - rays).max() < 1e-4
    assert not lens.project(np.array([1, 0, -0.1]))[1]


@pytest.mark.parametrize(
    "lens",
    [
        Equirectangular.from_size((1000, 500)),
        DualFisheye.from_circles(
            [(250, 250, 245, 245), (752, 248, 240, 240)], (1000, 500), 200, 30
        ),
    ],
    ids=lambda lens: lens.model,
)
@given(rng=seeds)
def test_full_sphere_lens_round_trips_and_does_not_split_polygons(lens, rng):
    rays, lens = sample_rays(rng, 180), lens.scale_to_frame((2000, 1000))
    pixels, visible = lens.project(rays)
    assert visible.all() and np.abs(lens.unproject(pixels)[0] - rays).max() < 1e-4
    vertex_rays = np.array([[1, 0, 0], [0, 0, -1]])[:, None] + rng.uniform(-0.1, 0.1, (2, 16, 3))
    assert np.ptp(lens.project_polygons(vertex_rays), axis=1).max() < 200


def test_a_double_sphere_with_alpha_one_half_is_stereographic():
    rays = sample_rays(np.random.default_rng(0), 99)
    sphere = DoubleSphere(xi=0, alpha=0.5, focal=(330, 331), **COMMON_FIELDS)
    assert np.allclose(sphere.project(rays)[0], LENSES[2].project(rays)[0])


def test_calibration_scales_but_rejects_different_aspect_ratio():
    ray = np.array([0.5, 0.3, 0.4])
    assert np.allclose(
        2 * LENSES[3].scale_to_frame((640, 483)).project(ray)[0], LENSES[3].project(ray)[0]
    )
    with pytest.raises(BarreleyeError, match=r"1280x966.*1280x720"):
        LENSES[3].scale_to_frame((1280, 720))


@given(seeds)
def test_pose_from_down_round_trips(rng):
    down = sample_rays(rng, 130)[0]
    assert np.allclose(Pose.from_down(down).down, down, atol=1e-6)
