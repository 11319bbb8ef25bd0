"""The optimizers of the network and the prompt, their schedule, and the weights' EMA."""

import copy
import math
from collections.abc import Mapping, Sequence, Set
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_
from torch.optim import SGD, Adam, AdamW, Optimizer, RMSprop
from torch.optim.swa_utils import get_ema_multi_avg_fn

from barreleye.models.model import DetectionModel
from barreleye.training.recipe import OptimizerConfig, Recipe
from barreleye.training.tuning import is_backbone_frozen

_MIN_WARMUP_STEPS = 10
_EPSILON = 1e-10  # the gradient of a prompt's gray level is below the usual 1e-8


class JointOptimizer(Optimizer):
    """The network's optimizer and the prompt's, presented to Accelerate as one.

    They share one gradient norm, so a float16 overflow must skip the step of both.
    """

    def __init__(
        self, groups: Sequence[dict[str, Any]], prompt: nn.Module | None, recipe: Recipe
    ) -> None:
        self._recipe = recipe
        self.optimizers = [_build_optimizer(groups, recipe.optimizer)]
        if prompt:
            prompt_group = {"params": list(prompt.parameters())}
            self.optimizers.append(_build_optimizer([prompt_group], recipe.prompt_optimizer))

    @property
    def param_groups(self) -> list[dict[str, Any]]:  # type: ignore[override]
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        if self._recipe.max_grad_norm:
            parameters = [p for group in self.param_groups for p in group["params"]]
            clip_grad_norm_(parameters, self._recipe.max_grad_norm)
        for optimizer in self.optimizers:
            optimizer.step()

    def zero_grad(self, set_to_none: bool = True) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad(set_to_none)

    def set_learning_rates(self, step: int, progress: float) -> None:
        """Apply a linear warm-up, and a cosine decay over `progress` from 0 to 1."""
        warmup = 1.0
        if ratio := self._recipe.warmup_ratio:
            warmup = min(1.0, step / _MIN_WARMUP_STEPS, max(0.02, progress / ratio))
        cosine = (1 + math.cos(math.pi * min(progress, 1))) / 2
        for group in self.param_groups:
            floor = group["min_lr_ratio"]
            group["lr"] = group["peak_lr"] * warmup * (floor + (1 - floor) * cosine)

    def state_dict(self) -> dict[str, Tensor]:
        """Return each state tensor as "optimizer index/parameter index/name"."""
        return {
            f"{optimizer_index}/{parameter_index}/{name}": tensor
            for optimizer_index, optimizer in enumerate(self.optimizers)
            for parameter_index, state in optimizer.state_dict()["state"].items()
            for name, tensor in state.items()
            if tensor is not None
        }

    def load_state_dict(self, state_dict: Mapping[str, Tensor]) -> None:
        for optimizer_index, optimizer in enumerate(self.optimizers):
            parameters = [p for group in optimizer.param_groups for p in group["params"]]
            state: dict[int, dict[str, Tensor]] = {}
            for key, tensor in state_dict.items():
                owner, index, name = key.split("/")
                if int(owner) == optimizer_index:
                    # Fused optimizers require each moment to have its parameter's memory layout.
                    target = torch.empty_like(parameters[int(index)]) if tensor.ndim else tensor
                    state.setdefault(int(index), {})[name] = target.copy_(tensor)
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def build_parameter_groups(
    model: nn.Module, recipe: Recipe, pretrained: Set[str]
) -> list[dict[str, Any]]:
    """Group the parameters, except a prompt's. Checkpoints store optimizer state in this order.

    Tensors that are not in `pretrained` use `new_layer_lr_multiplier` times the learning rate.
    Biases and normalization weights have no weight decay.
    """
    config, named = recipe.optimizer, model.named_parameters()
    if isinstance(model, DetectionModel):
        named = model.network.named_parameters("network")
    groups: dict[tuple[bool, bool], list[nn.Parameter]] = {}
    for name, parameter in named:
        groups.setdefault((name in pretrained, parameter.ndim > 1), []).append(parameter)
    return [
        {
            "params": parameters,
            "lr": config.learning_rate * (1 if is_pretrained else recipe.new_layer_lr_multiplier),
            "weight_decay": config.weight_decay if has_decay else 0.0,
        }
        for (is_pretrained, has_decay), parameters in sorted(groups.items())
    ]


def _build_optimizer(groups: Sequence[dict[str, Any]], config: OptimizerConfig) -> Optimizer:
    defaults = {"weight_decay": config.weight_decay, "min_lr_ratio": config.min_lr_ratio}
    groups = [defaults | g | {"peak_lr": g.get("lr", config.learning_rate)} for g in groups]
    if config.name == "sgd":  # the fused SGD fails when parameters are unfrozen during a run
        return SGD(groups, config.learning_rate, momentum=config.momentum, foreach=True)
    if config.name == "rmsprop":
        return RMSprop(groups, config.learning_rate, eps=_EPSILON, momentum=config.momentum)
    adam = AdamW if config.name == "adamw" else Adam
    return adam(groups, config.learning_rate, (config.momentum, 0.99), eps=_EPSILON, fused=True)


class ModelEma:
    """Exponential moving average of the weights, over about the last tenth of the steps."""

    def __init__(self, model: nn.Module, recipe: Recipe) -> None:
        self.model, self._decay = (
            copy.deepcopy(model).eval().requires_grad_(False),
            recipe.ema_decay,
        )
        frozen_names = set()
        if isinstance(model, DetectionModel) and is_backbone_frozen(recipe.tuning):
            frozen_names = model.get_tensor_names(model.network.backbone)
        current, averages = model.state_dict(), self.model.state_dict()
        names = [n for n in current if current[n].is_floating_point() and n not in frozen_names]
        self._current = [current[name] for name in names]
        self._averages = [averages[name] for name in names]

    def update(self, step: int) -> None:
        update_averages = get_ema_multi_avg_fn(min(self._decay, step / (step + 9)))
        update_averages(self._averages, self._current, step)
