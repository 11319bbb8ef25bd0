import numpy as np
import onnxruntime
import pytest
import shapely
import torch
from hypothesis import given
from support import make_random_model, seeds

import barreleye
from barreleye.geometry.rays import get_ray_directions
from barreleye.models.model import TorchNetwork
from barreleye.models.ray_branch import RayBranch, compute_polar_iou, recast_rays
from barreleye.training.export import export_onnx

DIRECTIONS = torch.tensor(get_ray_directions(24))


@given(seeds)
def test_recast_rays_end_on_the_polygon(rng):
    center, radii, offset = rng.uniform(0, 99, 2), rng.uniform(5, 20, 24), rng.uniform(-3, 3, 2)
    inputs = (torch.tensor(array[None]) for array in (center, radii, center + offset))
    [new_radii] = recast_rays(*inputs, DIRECTIONS)
    boundary = shapely.LinearRing(barreleye.decode_rays(center, radii))
    points = shapely.points(barreleye.decode_rays(center + offset, new_radii))
    assert shapely.distance(boundary, points).max() < 0.01


def test_the_branch_learns_a_shape_from_the_features_of_the_right_image():
    """The same box holds the left half of a disk in one image, and the right half in the other."""
    torch.manual_seed(0)
    branch = RayBranch(1, DIRECTIONS.float())
    p3 = torch.zeros(2, 1, 8, 8)
    p3[0, ..., :4] = p3[1, ..., 4:] = 1
    boxes, radii = torch.tensor([[8.0, 8, 56, 56]] * 2), torch.full((2, 24), 24.0)
    targets = torch.where(torch.stack([DIRECTIONS[:, 0] < -0.1, DIRECTIONS[:, 0] > 0.1]), 24, 4)
    optimizer, ious = torch.optim.Adam(branch.parameters(), 0.01), []
    for _ in range(80):
        refined = branch(branch.compute_features(p3), torch.arange(2), boxes, radii)
        ious.append(compute_polar_iou(refined, targets).min())
        optimizer.zero_grad()
        (refined / targets).log().square().mean().backward()
        optimizer.step()
    assert ious[0] < 0.5 and ious[-1] > 0.8


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    model, images = make_random_model(name="yolox-nano", ray_branch=True)
    path = tmp_path_factory.mktemp("ray_branch") / "model.onnx"
    path.write_bytes(export_onnx(model))
    return model, images, path


@pytest.mark.parametrize("height", [32, 96])  # fewer and more cells than the top-k selects
def test_the_graph_refines_the_same_cells_as_torch(exported, height):
    model, images, path = exported
    images = images[:, :height].contiguous()
    with torch.no_grad():
        outputs = model(images.permute(0, 3, 1, 2))
        expected = model.decode(outputs)["radii"].numpy()
        unrefined = model.network.head.decode(outputs.maps)["radii"].numpy()
    [actual] = onnxruntime.InferenceSession(path).run(["radii"], {"images": images.numpy()})
    assert actual == pytest.approx(expected, rel=0.01)
    refined_counts = (expected != unrefined).any(axis=2).sum(axis=1)
    assert refined_counts.tolist() == [min(300, actual.shape[1])] * 2


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_detections_have_the_refined_radii(exported, runtime):
    model, images, path = exported
    with torch.no_grad():
        decoded = model.decode(model(images.permute(0, 3, 1, 2)))
    expected = decoded["radii"][1, decoded["scores"][1].amax(dim=1).argmax()].numpy()
    detector = barreleye.load(path, runtime=runtime, precision="float32")
    for network in (detector.predictor.network, TorchNetwork(model)):
        candidates = network(list(images.numpy()), 0)[1]
        assert candidates.radii[np.argmax(candidates.scores)] == pytest.approx(expected, rel=0.01)
        assert not len(network(list(images.numpy()), 0.999)[0].scores)
