import numpy as np
import pytest

from barreleye.geometry.rays import get_ray_directions
from barreleye.pipeline.size_prior import SizePrior

HEIGHT = 7.0


def make_sphere_rays(distances, radii):
    """Return the (N, 16, 3) silhouette rays of spheres on the ground around the camera."""
    azimuths = np.arange(len(distances)) * 2.4
    centers = np.c_[distances * np.cos(azimuths), distances * np.sin(azimuths), radii - HEIGHT]
    tangents = np.cross(centers, [0, 0, 1])
    axes = np.stack([tangents, np.cross(centers, tangents)], axis=1)
    axes /= np.linalg.norm(axes, axis=2, keepdims=True)
    points = centers[:, None] + radii[:, None, None] * (get_ray_directions(16) @ axes)
    return points / np.linalg.norm(points, axis=2, keepdims=True)


@pytest.fixture
def prior():
    prior, rng = SizePrior(), np.random.default_rng(0)
    scores = np.full(40, 0.8)
    cars = make_sphere_rays(rng.uniform(2, 50, 40), rng.uniform(0.85, 1.2, 40))
    assert prior.rescore_detections(cars, scores) == pytest.approx(scores, abs=0.02)
    return prior


def test_implausible_size_for_the_distance_lowers_the_score(prior):
    radii = np.array([0.25, 0.75, 1.0, 2.0, 6.0])
    scores = prior.rescore_detections(make_sphere_rays(np.full(5, 25.0), radii), np.full(5, 0.29))
    assert scores[[0, 4]].max() < 0.1 and scores[1:4] == pytest.approx(0.29)


def test_high_score_outweighs_an_implausible_size(prior):
    assert (
        prior.rescore_detections(
            make_sphere_rays(np.array([15.0]), np.array([0.25])), np.array([0.95])
        )
        > 0.5
    )


def test_scores_are_unchanged_with_too_few_or_inconsistent_samples():
    rng, scores = np.random.default_rng(0), np.full(40, 0.5)
    random_sizes = make_sphere_rays(rng.uniform(5, 40, 40), np.exp(rng.uniform(-2.5, 1, 40)))
    assert np.array_equal(SizePrior().rescore_detections(random_sizes, scores), scores)
    assert np.array_equal(SizePrior().rescore_detections(random_sizes[:3], scores[:3]), scores[:3])
