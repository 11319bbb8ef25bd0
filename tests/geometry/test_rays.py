import numpy as np
import pytest
import shapely
from hypothesis import given
from support import make_star_polygon, seeds

from barreleye.geometry.polygons import make_polygon_array
from barreleye.geometry.rays import (
    compute_ellipse_radii,
    convert_polygons_to_rays,
    convert_rays_to_points,
    get_ray_directions,
)

C_SHAPE = shapely.box(0, 0, 100, 100) - shapely.box(20, 20, 101, 80)
EDGE_CASE_POLYGONS = {
    "center outside": C_SHAPE,
    "two parts": shapely.box(0, 0, 30, 100) | shapely.box(70, 0, 100, 100),
    "self-intersecting": shapely.Polygon([(0, 0), (100, 100), (100, 0), (0, 100)]),
}


def test_rays_start_along_x_and_proceed_clockwise():
    assert np.allclose(get_ray_directions(24)[[0, 6, 12]], [(1, 0), (0, 1), (-1, 0)])


def test_square_radii_match_closed_form():
    centers, radii = convert_polygons_to_rays(make_polygon_array([shapely.box(10, 20, 50, 60)]))
    assert np.allclose(centers, [(30, 40)])
    assert np.allclose(radii[0], 20 / np.abs(get_ray_directions(24)).max(axis=1))


@given(seeds)
def test_radii_match_shapely_intersections(rng):
    polygon = make_star_polygon(rng) | make_star_polygon(rng, (70, 10), 30)
    (center,), (radii,) = convert_polygons_to_rays(make_polygon_array([polygon]), 36)
    for direction, radius in zip(get_ray_directions(36), radii, strict=True):
        intersections = shapely.get_coordinates(
            polygon & shapely.LineString([center, center + 500 * direction])
        )
        assert radius == pytest.approx(
            np.linalg.norm(intersections - center, axis=1).max(initial=0.25)
        )


def test_first_and_farthest_crossing_differ_for_disjoint_parts():
    polygon = make_polygon_array([shapely.box(0, 0, 60, 20) | shapely.box(80, 0, 100, 20)])
    assert convert_polygons_to_rays(polygon, crossing="first")[1][0, 0] == pytest.approx(10)
    assert convert_polygons_to_rays(polygon, crossing="farthest")[1][0, 0] == pytest.approx(50)


@pytest.mark.parametrize("crossing", ["first", "farthest"])
@pytest.mark.parametrize("name", EDGE_CASE_POLYGONS)
def test_edge_case_polygons_are_covered_by_finite_rays(name, crossing):
    centers, radii = convert_polygons_to_rays(
        make_polygon_array([EDGE_CASE_POLYGONS[name]]), crossing=crossing
    )
    assert np.isfinite(radii).all() and (radii > 0).all()
    region = shapely.make_valid(EDGE_CASE_POLYGONS[name])
    assert (
        shapely.Polygon(convert_rays_to_points(centers, radii)[0]) & region
    ).area > 0.8 * region.area


def test_ellipse_radii_lie_on_the_ellipse():
    points = convert_rays_to_points(
        np.zeros((1, 2)), compute_ellipse_radii(np.array([[0.0, 0, 60, 20]]), 24)
    )
    assert np.allclose(((points / (30, 10)) ** 2).sum(axis=2), 1)
