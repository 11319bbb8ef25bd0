import numpy as np
import pytest
import shapely
import torch
import torchvision
from hypothesis import given
from support import seeds

import barreleye
from barreleye import nn
from barreleye.nn.box_iou import compute_ciou_loss

FLOAT_DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def make_tensors(*values, dtype=torch.float64):
    return [torch.tensor(value, dtype=dtype, requires_grad=True) for value in values]


def test_circle_intersection_matches_the_closed_form():
    area = nn.compute_circle_intersection(*make_tensors(1, 10, 10))
    assert area.item() == pytest.approx(1.54, abs=0.005)


@given(seeds)
def test_circle_giou_matches_shapely(rng):
    a, b, distance = *rng.uniform(1, 10, 2), rng.uniform(0, 22)
    first, second = shapely.Point(0, 0).buffer(a, 256), shapely.Point(distance, 0).buffer(b, 256)
    union = first | second
    enclosing_area = torch.pi * shapely.minimum_bounding_radius(union) ** 2
    expected = (first & second).area / union.area - 1 + union.area / enclosing_area
    actual = nn.compute_circle_giou(*make_tensors(a, b, distance))
    assert actual.item() == pytest.approx(expected, abs=1e-4)


@given(seeds)
def test_circle_giou_passes_gradcheck(rng):
    inputs = make_tensors(*rng.uniform(1, 10, 2), rng.uniform(0.1, 22))
    assert torch.autograd.gradcheck(nn.compute_circle_giou, inputs)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize(
    ("a", "b", "distance"),
    [
        (2, 3, 0),
        (3, 3, 0),
        (3, 3, 1),
        (2, 3, 5),
        (2, 3, 1),
        (3, 3, 1e-20),
        (0, 0, 0),
        (400, 300, 9),
    ],
)
def test_circle_loss_is_finite_at_the_edge_cases(a, b, distance, dtype):
    inputs = make_tensors([[distance, 0]], [[a]], [[0, 0]], [[b]], dtype=dtype)
    loss = nn.CircleGIoULoss()(*inputs)
    assert loss.dtype == dtype
    assert all(tensor.isfinite().all() for tensor in (loss, *torch.autograd.grad(loss, inputs)))


@given(seeds)
def test_area_weighted_loss_and_gradient_match_the_polygon_iou(rng):
    angles = np.arange(360) * np.pi / 180
    target, predicted = (9 + 6 * np.cos(lobes * angles + rng.uniform(0, 6)) for lobes in (2, 3))

    def compute_reference(scale):
        vertices = barreleye.decode_rays(np.zeros((2, 2)), [target, scale * predicted])
        a, b = shapely.polygons(vertices)
        return 1 - (a & b).area / (a | b).area

    [scale], centers = make_tensors(1.2), torch.zeros(1, 2)
    radii, target_radii = torch.from_numpy(np.stack([predicted, target]))[:, None]
    loss = nn.CircleGIoULoss(area_weighted=True)(centers, scale * radii, centers, target_radii)
    loss.backward()
    assert loss.item() == pytest.approx(compute_reference(1.2), abs=0.003)
    expected_gradient = (compute_reference(1.22) - compute_reference(1.18)) / 0.04
    assert scale.grad.item() == pytest.approx(expected_gradient, abs=0.02)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES)
@pytest.mark.parametrize("focal_gamma", [0, 0.5])
def test_eiou_matches_the_closed_form(focal_gamma, dtype):
    boxes = make_tensors([[0, 0, 512, 256]], [[128, 0, 384, 512]], dtype=dtype)
    loss = nn.EIoULoss(focal_gamma)(*boxes)
    expected = (1 - 1 / 3 + 1 / 32 + 4 / 16 + 4 / 16) / 3**focal_gamma
    assert loss.dtype == dtype and loss.item() == pytest.approx(expected, rel=0.01)
    assert all(gradient.any() for gradient in torch.autograd.grad(loss, boxes))


@given(seeds)
def test_ciou_and_iou_match_torchvision(rng):
    corners = torch.from_numpy(rng.uniform(1, 20, (2, 8, 2, 2)).cumsum(axis=2))
    predicted, target = corners.flatten(2)
    reference = torchvision.ops.complete_box_iou_loss(predicted, target)
    assert torch.allclose(compute_ciou_loss(predicted, target), reference, atol=1e-5)
    reference = torchvision.ops.box_iou(predicted, target)
    assert torch.allclose(nn.compute_box_iou(predicted[:, None], target), reference)


def test_reductions():
    predicted, target = torch.rand(2, 3, 2, 2).cumsum(dim=2).flatten(2)
    losses = nn.EIoULoss(reduction="none")(predicted, target)
    assert torch.allclose(nn.EIoULoss(reduction="sum")(predicted, target), losses.sum())
    assert torch.allclose(nn.EIoULoss()(predicted, target), losses.mean())
    assert nn.EIoULoss()(predicted[:0], target[:0]) == 0


@pytest.mark.parametrize(
    ("loss", "shapes", "message"),
    [
        (nn.EIoULoss(), [(3, 5), (3, 5)], r"predicted_boxes .* got \(3, 5\)"),
        (nn.EIoULoss(), [(3, 4), (1, 4)], r"target_boxes .* got \(1, 4\)"),
        (nn.CircleGIoULoss(), [(3, 2), (24, 3), (3, 2), (24, 3)], r"predicted_radii .* \(24, 3\)"),
        (nn.CircleGIoULoss(), [(3, 2), (3, 24), (2,), (3, 24)], r"target_centers .* got \(2,\)"),
        (nn.CircleGIoULoss(), [(3, 2), (3, 24), (3, 2), (3, 1)], r"target_radii .* got \(3, 1\)"),
        (nn.compute_box_iou, [(3, 4), (2, 4)], r"\(3, 4\) and \(2, 4\)"),
        (nn.compute_circle_iou, [(3,), (2,), ()], r"\(3,\), \(2,\)"),
    ],
)
def test_wrong_shapes_are_rejected(loss, shapes, message):
    with pytest.raises(ValueError, match=message):
        loss(*map(torch.ones, shapes))


def test_l2sp_penalizes_the_change_of_pretrained_weights_and_the_norm_of_new_ones():
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Linear(2, 2, bias=False))
    regularizer = nn.L2SPRegularizer(model, alpha=0.1, beta=0.01)
    assert regularizer() == 0
    model[0].weight.data += 2
    model[1] = torch.nn.Linear(2, 5, bias=False)
    torch.nn.init.constant_(model[1].weight, 3)
    model.double()
    (penalty := regularizer()).backward()
    assert penalty.item() == pytest.approx(0.1 / 2 * 6 * 2**2 + 0.01 / 2 * 10 * 3**2)
    assert model[0].weight.grad.numpy() == pytest.approx(0.1 * 2)
    with pytest.raises(ValueError, match=r"fc\.weight"):
        nn.L2SPRegularizer(model, pretrained_names=["fc.weight"])
