"""Argument checks, dtype promotion and loss reduction, shared by the layers and losses."""

from collections.abc import Sequence
from functools import reduce
from typing import Literal

import torch
from torch import Tensor

Reduction = Literal["mean", "sum", "none"]


def check_shape(name: str, tensor: Tensor, *expected: int | str) -> None:
    """Raise `ValueError` unless `tensor` has the `expected` shape. A string matches any size."""
    if torch.jit.is_tracing():  # sizes are tensors during tracing
        return
    if tensor.ndim != len(expected) or any(
        not isinstance(size, str) and size != actual
        for size, actual in zip(expected, tensor.shape, strict=True)
    ):
        shape = ", ".join(map(str, expected))
        raise ValueError(f"{name} must have shape ({shape}), got {tuple(tensor.shape)}")


def check_choice(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, got {value!r}")


def check_minimum(minimum: float, **values: float) -> None:
    for name, value in values.items():
        if not value >= minimum:
            raise ValueError(f"{name} must be at least {minimum}, got {value}")


def upcast(*tensors: Tensor) -> list[Tensor]:
    """Cast to a common dtype of at least 32 bits: areas in pixels overflow float16."""
    dtype = reduce(torch.promote_types, (tensor.dtype for tensor in tensors), torch.float32)
    return [tensor.to(dtype) for tensor in tensors]


def restore_dtype(result: Tensor, *inputs: Tensor) -> Tensor:
    """Cast `result` to the common dtype of `inputs`, unless that is an integer type."""
    dtype = reduce(torch.promote_types, (tensor.dtype for tensor in inputs))
    return result.to(dtype) if dtype.is_floating_point else result


def reduce_losses(losses: Tensor, reduction: Reduction) -> Tensor:
    """Reduce (N,) losses. The mean of no losses is 0."""
    if reduction == "none":
        return losses
    return losses.sum() / max(len(losses), 1) if reduction == "mean" else losses.sum()
