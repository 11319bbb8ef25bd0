import copy
import os

import pytest
import torch
from support import TINY, make_random_model

from barreleye import read_dataset
from barreleye.models.model import save_model
from barreleye.training.batches import Batches
from barreleye.training.checkpoint import RunState
from barreleye.training.hardware import choose_workers, limit_threads, start_accelerator
from barreleye.training.learner import Learner
from barreleye.training.optimisers import build_optimisers
from barreleye.training.recipe import compose
from barreleye.training.regularisers import L2SPLoss
from barreleye.training.start import starting_model
from barreleye.training.tuning import recalibrate_norms, trainable_norms

BACKBONE = "network.backbone."


@pytest.fixture
def prepared(garage, tmp_path):
    def prepare(tuning="ft", scaler=None, **settings):
        init = None if tuning == "scratch" else "random"
        base = {"model": "timm/test_resnet", "init": init, "tuning": tuning, "prompt": "frame:8"}
        recipe = compose(TINY, base, {"optimiser.rate": 0.01, "warmup": 0}, settings)
        dataset = read_dataset(garage, "train")
        start = starting_model(recipe, dataset)
        for name, parameter in start.model.named_parameters():
            if parameter.ndim == 1 and name.endswith("weight"):  # timm starts some at zero
                torch.nn.init.ones_(parameter)
        accelerator = start_accelerator(recipe, "cpu")
        accelerator.scaler = scaler  # as under float16 on a GPU
        learner = Learner(start, recipe, accelerator, tmp_path / "features")
        return learner, Batches(dataset, recipe, start.model.spec, (64, 64)), start

    return prepare


def changed_by(learner, batch, progress=0.0):
    before = copy.deepcopy(learner.model.state_dict())
    learner.learn(batch, RunState(progress=progress))
    return {
        key
        for key, tensor in learner.model.state_dict().items()
        if not torch.equal(tensor, before[key])
    }


def everything(key):
    return key not in (f"{BACKBONE}mean", f"{BACKBONE}spread")


def after_the_backbone(key):
    return not key.startswith(BACKBONE)


@pytest.mark.parametrize(
    ("tuning", "progress", "learns"),
    [
        ("scratch", 0, everything),
        ("ft", 0, everything),
        ("l2sp", 0, everything),
        ("pt", 0, after_the_backbone),
        ("bias", 0, lambda key: after_the_backbone(key) or key.endswith(".bias")),
        ("pt-ft", 0.49, after_the_backbone),
        ("pt-ft", 0.5, everything),
        ("prompt", 0, lambda key: key == "prompt.delta"),
    ],
)
def test_exactly_the_intended_tensors_change(prepared, tuning, progress, learns):
    learner, batches, start = prepared(tuning)
    wanted = set(filter(learns, learner.model.state_dict()))
    # A stride that no label was given to has nothing to teach its outputs.
    maybe = {key for key in wanted if ".head.levels." in key and "running" not in key}
    changed = changed_by(learner, batches[0], progress)
    assert wanted - maybe <= changed <= wanted
    assert not maybe or any(".rays." in key for key in changed)
    restated = trainable_norms(start.model, tuning, start.pretrained)
    assert bool(restated) == (tuning in ("ft", "l2sp", "pt-ft"))


def test_frozen_norms_keep_their_statistics(prepared):
    learner, batches, _ = prepared(norm="frozen")
    changed = {key for key in changed_by(learner, batches[0]) if key.startswith(BACKBONE)}
    assert changed and not any("running" in key for key in changed)


@pytest.mark.parametrize("kind", ["sgd", "adam", "rmsprop"])
def test_the_prompt_has_a_separate_optimiser(prepared, kind):
    learner, batches, _ = prepared(**{"optimiser.kind": "sgd", "prompt_optimiser.kind": kind})
    assert "prompt.delta" in changed_by(learner, batches[0])
    names = [type(optimiser).__name__.lower() for optimiser in learner.optimisers]
    assert names[0] == "sgd" and names[1].startswith(kind)


def test_with_accumulation_the_weights_move_every_other_batch(prepared):
    learner, batches, _ = prepared(accumulate=2)
    assert ["prompt.delta" in changed_by(learner, batches[at]) for at in range(4)] == [
        False,
        True,
    ] * 2


SGD = {"optimiser.kind": "sgd", "prompt_optimiser.kind": "sgd", "prompt_start": "zero"}


@pytest.mark.parametrize(("tuning", "clip"), [("ft", 20), ("ft", None), ("prompt", 20)])
def test_loss_scaling_changes_no_step_of_either_optimiser(prepared, tuning, clip):
    weights = []
    for scaler in (None, torch.GradScaler("cpu")):
        learner, batches, _ = prepared(tuning, scaler, clip=clip, **SGD)
        learner.learn(batches[0], RunState())
        weights.append(learner.model.state_dict())
    assert weights[0]["prompt.delta"].any()
    torch.testing.assert_close(*weights, rtol=1e-4, atol=1e-12)


def test_an_overflow_skips_both_optimisers_and_the_scale_is_in_the_checkpoint(prepared):
    learner, batches, _ = prepared(scaler=torch.GradScaler("cpu", 1024))
    next(learner.model.network.parameters()).register_hook(lambda gradient: gradient / 0)
    assert not changed_by(learner, batches[0]) & dict(learner.model.named_parameters()).keys()
    resumed = prepared(scaler=(scaler := torch.GradScaler("cpu")))[0]
    resumed.restore(learner.tensors())
    assert scaler.get_scale() == 512


@pytest.mark.parametrize(("variable", "threads"), [(None, [3]), ("64", [])])
def test_threads_and_loaders_follow_the_quota(monkeypatch, variable, threads):
    asked = []
    monkeypatch.setattr(os, "environ", {"OMP_NUM_THREADS": variable} if variable else {})
    monkeypatch.setattr("barreleye.training.hardware.get_cpu_count", lambda: 3)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", asked.append)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    limit_threads()
    assert asked == threads and choose_workers(compose(), "cuda") == 3


def test_the_l2sp_penalty_is_equation_10(prepared):
    model, pretrained, _ = prepared("l2sp")[2]
    penalty = L2SPLoss(model, pretrained, 0.1, 0.01)
    with torch.no_grad():
        for parameter in model.network.backbone.parameters():
            parameter += 0.5
        for parameter in (*model.network.neck.parameters(), *model.network.head.parameters()):
            parameter.fill_(2)
    old = sum(parameter.numel() for parameter in model.network.backbone.parameters())
    new = sum(parameter.numel() for parameter in model.network.parameters()) - old
    assert penalty(model).item() == pytest.approx(
        0.1 / 2 * old * 0.25 + 0.01 / 2 * new * 4, rel=1e-4
    )


def test_measured_norms_keep_the_function_of_folded_weights(prepared, nano):
    _, batches, (model, pretrained, _) = prepared(model="yolox-nano", init=str(nano), prompt="none")
    images = batches[0].images
    with torch.no_grad():
        before = model.eval()(images)[0]
        recalibrate_norms(model, images, trainable_norms(model, "ft", pretrained))
        assert torch.allclose(model.train()(images)[0], before, atol=0.02)


def test_what_steers_pretrained_features_learns_as_gently_as_they_do(garage, tmp_path):
    save_model(
        make_random_model(name="yolov5-n", head="box")[0], path := tmp_path / "a.safetensors"
    )
    recipe = compose({"model": "parking-n", "init": str(path), "optimiser.rate": 1})
    model, pretrained, _ = starting_model(recipe, read_dataset(garage, "train"))
    [optimiser] = build_optimisers(model, recipe, pretrained)
    rates = {
        id(weight): group["peak"] for group in optimiser.param_groups for weight in group["params"]
    }
    named = {name: rates[id(weight)] for name, weight in model.named_parameters()}
    assert {rate for name, rate in named.items() if "steer" in name or "rows" in name} == {1}
    assert 20 in {rate for name, rate in named.items() if ".neck." in name}


@pytest.mark.parametrize(
    ("start", "settings", "is_fast"),
    [
        ("box", {}, True),
        ("residual", {}, False),
        ("box", {"head": "box"}, False),
        ("box", {"tuning": "l2sp"}, False),
        ("box", {"remember": 4}, False),
    ],
)
def test_the_shape_tower_is_fast_only_for_a_first_outline(
    garage, tmp_path, start, settings, is_fast
):
    save_model(
        make_random_model(name="yolox-nano", head=start)[0], path := tmp_path / "a.safetensors"
    )
    recipe = compose({"init": str(path)}, settings)
    model, pretrained, _ = starting_model(recipe, read_dataset(garage, "train"))
    towers = [name for name, _ in model.named_parameters() if "_tower." in name]
    assert all((name not in pretrained) == (is_fast and "shape" in name) for name in towers)
    assert all(name in pretrained for name in model.state_dict() if "running_var" in name)


def test_frozen_stages_stay_as_they_are(prepared):
    learner, batches, _ = prepared("scratch", model="yolox-nano", prompt="none", freeze=2)
    parts = {
        ".".join(key.split(".")[2:4]) for key in changed_by(learner, batches[0]) if BACKBONE in key
    }
    assert parts == {"stages.2", "stages.3"}
