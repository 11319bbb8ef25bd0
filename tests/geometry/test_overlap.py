import numpy as np
import pytest
import shapely
import torch
import torchvision
from hypothesis import given
from support import make_star_polygon, seeds

from barreleye.geometry.boxes import compute_box_iou
from barreleye.geometry.letterbox import compute_fitted_size, compute_padded_size, resize_image
from barreleye.geometry.nms import RayShapes, apply_box_nms, apply_ray_nms
from barreleye.geometry.polygons import (
    compute_polygon_iou,
    convert_mask_to_polygon,
    convert_polygon_to_mask,
    make_polygon_array,
)
from barreleye.geometry.rays import convert_polygons_to_rays, convert_rays_to_points


@given(seeds)
def test_boxes_agree_with_torchvision(rng):
    corners = rng.uniform(0, 100, (60, 2))
    boxes, scores = np.c_[corners, corners + rng.uniform(5, 60, (60, 2))], rng.random(60)
    groups = rng.integers(3, size=60)
    tensors = [torch.from_numpy(array) for array in (boxes, scores, groups)]
    assert np.allclose(
        compute_box_iou(boxes, boxes), torchvision.ops.box_iou(tensors[0], tensors[0])
    )
    expected = torchvision.ops.batched_nms(*tensors, 0.4)
    assert apply_box_nms(boxes, scores, groups, 0.4).tolist() == expected.tolist()


def test_polygon_iou_of_square_rotated_by_45_degrees():
    square = shapely.box(-1, -1, 1, 1)
    rotated = shapely.affinity.rotate(square, 45)
    assert compute_polygon_iou(
        make_polygon_array([square]), make_polygon_array([rotated])
    ) == pytest.approx(0.5**0.5)


@given(seeds)
def test_sampled_intersection_approximates_exact_area(rng):
    rays = convert_polygons_to_rays(
        make_polygon_array(
            [make_star_polygon(rng), make_star_polygon(rng, rng.uniform(-30, 30, 2))]
        )
    )
    first, second = shapely.polygons(convert_rays_to_points(*rays))
    intersection = RayShapes(*rays).estimate_intersections(np.array([0]), np.array([1]))[0]
    assert abs(intersection - (first & second).area) < 0.08 * second.area


def test_polygon_nms_keeps_diagonal_neighbors_and_suppresses_duplicate():
    bar = shapely.affinity.rotate(shapely.box(0, 0, 200, 24), 45)
    polygons = make_polygon_array(
        shapely.affinity.translate(bar, offset, -offset) for offset in (0, 19, 1)
    )
    scores, groups = np.array([0.9, 0.8, 0.7]), np.zeros(3)
    assert apply_box_nms(shapely.bounds(polygons), scores, groups, 0.5).tolist() == [0]
    assert apply_ray_nms(*convert_polygons_to_rays(polygons), scores, groups, 0.5).tolist() == [
        0,
        1,
    ]


@given(seeds)
def test_mask_round_trips_through_polygon(rng):
    mask = convert_polygon_to_mask(make_star_polygon(rng, (60, 60)), (120, 120))
    polygon = convert_mask_to_polygon(mask)
    assert polygon.area == pytest.approx(mask.sum(), rel=0.01)
    assert (convert_polygon_to_mask(polygon, (120, 120)) != mask).sum() <= 0.01 * mask.sum()


def test_letterbox_sizes_match_paper():
    assert compute_fitted_size((1280, 966), (640, 640)) == (640, 483)
    assert compute_padded_size((640, 483)) == (640, 512)


def test_downscaling_does_not_alias():
    stripes = np.zeros((1000, 1000, 3), np.uint8)
    stripes[:, ::2] = 255
    assert np.ptp(resize_image(stripes, (171, 171))) <= 2
