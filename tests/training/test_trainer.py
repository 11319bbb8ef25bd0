import os

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from barreleye import BarreleyeError
from barreleye.training import hardware
from barreleye.training.batches import Batch
from barreleye.training.callbacks import Callback, Checkpoint
from barreleye.training.recipe import build_recipe
from barreleye.training.trainer import Trainer

SGD = {"optimizer.name": "sgd", "prompt_optimizer.name": "sgd", "prompt_init": "zero"}


class SynchronizingOperators(TorchDispatchMode):
    """Records the operators whose result, or its shape, the host must read from the device."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        is_indexing = operator.overloadpacket.__name__.startswith("index")
        indices = args[1] if is_indexing and isinstance(args[1], list) else ()
        has_mask = any(index is not None and index.dtype == torch.bool for index in indices)
        tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        if has_mask or (not is_indexing and tags & set(operator.tags)):
            self.names.append(str(operator))
        return operator(*args, **(kwargs or {}))


class HostCopies(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ in ("tolist", "numpy", "cpu", "tensor", "new_tensor"):
            self.names.append(function.__name__)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "yolox-nano", "lwf_weight": 1, "ignored": "keep"},
        {"model": "parking-n", "prompt": "none"},
        {"head": "polar", "tuning": "l2sp"} | SGD,
    ],
)
def test_a_step_has_no_device_synchronization(create_trainer, settings):
    trainer = create_trainer(settings)
    trainer.train_step(batch := trainer.batches[0])
    with SynchronizingOperators() as operators, HostCopies() as copies:
        losses = trainer.train_step(batch)
        assert operators.names + copies.names == []
        losses["box"].item(), losses["box"].tolist(), batch.targets.boxes[batch.targets.is_valid]
    assert len(operators.names + copies.names) == 3  # the trace detects each kind


@pytest.fixture
def use_loss_scaling(monkeypatch):
    """Return a function after which Trainers scale the loss, as with float16 on a GPU."""
    create_accelerator = hardware.create_accelerator

    def create_with_scaler(*arguments):
        accelerator = create_accelerator(*arguments)
        accelerator.scaler = torch.GradScaler("cpu", 1024)
        return accelerator

    return lambda: monkeypatch.setattr(hardware, "create_accelerator", create_with_scaler)


@pytest.mark.parametrize(("tuning", "max_grad_norm"), [("ft", 20), ("ft", None), ("prompt", 20)])
def test_loss_scaling_changes_no_step(create_trainer, use_loss_scaling, tuning, max_grad_norm):
    weights = []
    for _ in range(2):
        trainer = create_trainer({"tuning": tuning, "max_grad_norm": max_grad_norm} | SGD)
        trainer.train_step(trainer.batches[0])
        weights.append(trainer.model.state_dict())
        use_loss_scaling()
    assert weights[0]["prompt.delta"].any()
    torch.testing.assert_close(*weights, rtol=1e-4, atol=1e-12)


def test_an_overflow_skips_both_optimizers_and_lowers_the_stored_scale(
    create_trainer, use_loss_scaling, tmp_path
):
    use_loss_scaling()
    trainer = create_trainer()
    before = [parameter.clone() for parameter in trainer.model.parameters()]
    next(trainer.model.network.parameters()).register_hook(lambda gradient: gradient / 0)
    trainer.train_step(trainer.batches[0])
    assert all(map(torch.equal, before, trainer.model.parameters(), strict=True))
    trainer.save_checkpoint(tmp_path / "checkpoint.safetensors")
    (resumed := create_trainer()).load_checkpoint(tmp_path / "checkpoint.safetensors")
    assert resumed.accelerator.scaler.get_scale() == 512


class MeanColorBatches:
    def __len__(self):
        return 10

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(index)
        images = torch.randint(0, 256, (16, 1, 1, 3), generator=generator, dtype=torch.uint8)
        return Batch(images, None, {"expected": images[:, 0, 0] / 255 @ torch.tensor([1.0, -2, 3])})


class LinearModel(torch.nn.Linear):
    def forward(self, images):
        return super().forward(images.flatten(1) / 255)[:, 0]


def test_a_users_module_loader_and_loss_train_to_the_known_solution(tmp_path):
    def compute_loss(model, batch, outputs):
        return (outputs - batch.extras["expected"]).square().mean()

    recipe = build_recipe({"epochs": 30, "optimizer.learning_rate": 0.1, "ema_decay": 0.9})
    trainer = Trainer(
        LinearModel(3, 1, bias=False),
        recipe,
        MeanColorBatches(),
        loss_terms={"mse": compute_loss},
        callbacks=[Checkpoint(tmp_path)],
        device="cpu",
    )
    trainer.fit()
    assert trainer.ema_model.weight[0].tolist() == pytest.approx([1, -2, 3], abs=0.02)
    assert {path.stem for path in tmp_path.iterdir()} == {"checkpoint", "last"}


def test_callbacks_get_their_events_in_order_and_can_stop_the_run(create_trainer):
    events = []

    class Recorder(Callback):
        def on_train_start(self, trainer):
            events.append("start")

        def on_step_end(self, trainer, batch, losses):
            events.append(trainer.state.steps)

        def on_epoch_end(self, trainer):
            events.append("epoch")
            trainer.should_stop = trainer.epoch == 2

        def on_train_end(self, trainer):
            events.append(("end", trainer.is_finished))

    create_trainer({"epochs": 9}, callbacks=[Recorder()]).fit()
    assert events == ["start", 1, 2, "epoch", 3, 4, "epoch", ("end", True)]


def test_fewer_batches_than_grad_accum_steps_give_one_whole_step(create_trainer):
    (trainer := create_trainer({"grad_accum_steps": 3})).fit()
    assert (len(trainer.batches), trainer.state.batches, trainer.state.steps) == (2, 3, 1)


def test_a_loss_term_that_is_not_a_scalar_is_named(create_trainer):
    trainer = create_trainer(loss_terms={"energy": lambda model, batch, outputs: torch.ones(2, 3)})
    with pytest.raises(BarreleyeError, match=r"energy .* got shape \(2, 3\)"):
        trainer.fit()


@pytest.mark.parametrize("name", ["cuda:99", "gpu", "cuda:-1"])
def test_a_missing_device_is_named(name):
    with pytest.raises(BarreleyeError, match=f"--device .*{name}"):
        hardware.select_device(name)


@pytest.mark.parametrize(("variable", "expected"), [(None, [3]), ("64", [])])
def test_threads_and_workers_follow_the_cpu_quota(monkeypatch, variable, expected):
    thread_counts = []
    monkeypatch.setattr(os, "environ", {"OMP_NUM_THREADS": variable} if variable else {})
    monkeypatch.setattr(hardware, "get_cpu_count", lambda: 3)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", thread_counts.append)
    hardware.limit_threads()
    recipe = build_recipe({"precision": "float32"})
    assert thread_counts == expected
    assert hardware.resolve_hardware_settings(recipe, torch.device("cuda")).num_workers == 2
