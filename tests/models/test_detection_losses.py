import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import barreleye
from barreleye import Objects
from barreleye.models.network import Outputs
from barreleye.models.targets import Targets
from barreleye.models.yolov5.assignment import assign_anchors
from barreleye.models.yolov5.losses import compute_score_loss
from barreleye.models.yolox import assignment
from barreleye.structures.spec import LossConfig

NAMES = ["a", "b"]
TRIANGLE = [(8, 8), (40, 12), (20, 50)]
LABELS = [
    Objects([[8, 8, 40, 50], [44, 2, 60, 9]], [0, 1], NAMES, outlines=[TRIANGLE, None]),
    Objects([[30, 30, 62, 60], [0, 0, 20, 20]], [1, 0], NAMES, ignore=[False, True]),
]
MODELS = {
    "residual": ("yolox-nano", {}, LossConfig()),
    "polar": ("yolox-nano", {"head": "polar"}, LossConfig(by_area=False)),
    "box": ("yolox-nano", {"head": "box"}, LossConfig()),
    "yolov5": ("yolov5-n", {}, LossConfig()),
    "parking": ("parking-n", {}, LossConfig(iou="focal-eiou", focal=True)),
}


@pytest.fixture(params=MODELS, scope="module")
def example(request):
    """A model, its outputs for two images, and its loss config."""
    name, options, config = MODELS[request.param]
    torch.manual_seed(0)
    model = barreleye.build_model(name, NAMES, **options)
    return model, model(255 * torch.rand(2, 3, 64, 64)), config


def test_losses_do_not_depend_on_tensor_values_on_the_host(example):
    """Fake tensors have no data, so `.item()` and data-dependent shapes raise errors."""
    model, _, config = example
    targets = model.build_targets(LABELS)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        targets = Targets(*map(mode.from_tensor, targets))
        maps, features = ([mode.from_tensor(x.detach()) for x in xs] for xs in example[1])
        losses = model.compute_losses(Outputs(maps, features), targets, config)
    assert all(loss.shape == () for loss in losses.values())


def test_padding_rows_change_no_loss(example):
    model, outputs, config = example
    targets = model.build_targets(LABELS)
    expected = model.compute_losses(outputs, targets, config)
    torch.testing.assert_close(model.compute_losses(outputs, targets.pad(16), config), expected)


def test_without_labels_every_parameter_gets_a_finite_gradient(example):
    model, outputs, config = example
    losses = model.compute_losses(outputs, model.build_targets([Objects(names=NAMES)] * 2), config)
    gradients = torch.autograd.grad(sum(losses.values()), [*model.parameters()], retain_graph=True)
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert [name for name, loss in losses.items() if loss] == ["objectness"]


def test_nan_outputs_give_a_nan_loss_and_no_exception(example):
    model, outputs, config = example
    outputs = outputs._replace(maps=[level * torch.nan for level in outputs.maps])
    loss = sum(model.compute_losses(outputs, model.build_targets(LABELS), config).values())
    loss.backward(retain_graph=True)
    assert loss.isnan()


def test_an_ignored_region_gets_no_gradient(example):
    model, outputs, config = example
    labels = [Objects([[0, 0, 32, 64]], [0], NAMES, ignore=[True]), Objects(names=NAMES)]
    loss = sum(model.compute_losses(outputs, model.build_targets(labels), config).values())
    [gradient] = torch.autograd.grad(loss, outputs.maps[0], retain_graph=True)
    has_gradient = gradient.any(dim=1)
    assert not has_gradient[0, :, :4].any()
    assert has_gradient[0, :, 4:].all() and has_gradient[1].all()


def test_simota_gives_each_target_distinct_cells_near_it(monkeypatch):
    torch.manual_seed(0)
    model = barreleye.build_model("yolox-nano", NAMES)
    boxes = [[8, 8, 40, 40], [30, 70, 78, 120], [100, 100, 103, 103], [8, 8, 40, 40]]
    targets, head = model.build_targets([Objects(boxes, [0] * 4, NAMES)]), model.network.head
    predictions = head.flatten_maps(model(torch.zeros(1, 3, 128, 128)).maps)
    arguments = (head.shape_decoder, head.class_logits, predictions, targets)
    anchor_indices, is_positive = expected = assignment.assign_simota(*arguments)
    gt_indices, cells = is_positive.nonzero()[:, 0], anchor_indices[is_positive]
    assert set(gt_indices.tolist()) == {0, 1, 2}  # the duplicate loses every tie
    assert len(cells.unique()) == len(cells)
    offsets = predictions.points[cells] - targets.centers[gt_indices]
    assert (offsets.abs() < 2.5 * predictions.strides[cells]).all()

    monkeypatch.setattr(assignment, "_MAX_PAIRS", 1)
    torch.testing.assert_close(assignment.assign_simota(*arguments), expected)


def test_a_box_is_assigned_to_similar_anchors_in_its_cell_and_the_nearer_neighbors():
    anchors, boxes = torch.tensor([[1.0, 1], [9, 2]]), torch.tensor([[2.2, 4.8, 4.2, 6.8]])
    cells, is_positive = assign_anchors(boxes, anchors, 10, 6)
    assert cells[0, :2].tolist() == [[3, 5], [2, 5]]
    assert is_positive[0].tolist() == [[True, False], [True, False], [False, False]]  # off the grid


@pytest.mark.parametrize("probability", [0.02, 0.3, 0.5, 0.9])
def test_scores_stay_calibrated_under_focal_loss(probability):
    logits = torch.linspace(-9, 9, 1801)
    positive, negative = (
        compute_score_loss(logits, torch.full_like(logits, target), focal=True) for target in (1, 0)
    )
    best_logit = logits[(probability * positive + (1 - probability) * negative).argmin()]
    assert best_logit.sigmoid().item() == pytest.approx(probability, abs=0.06)
