"""Collectives for the processes that `accelerate launch` starts. No-ops in a single process."""

from collections.abc import Sequence

import torch
from torch import distributed, nn

from barreleye.models.losses import get_world_size


def get_rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def is_main_process() -> bool:
    """Only the main process writes files."""
    return get_rank() == 0


def reduce_max(values: Sequence[float], device: torch.device) -> list[float]:
    """Return the element-wise maximum over all processes, for decisions that depend on a clock."""
    if get_world_size() == 1:
        return list(values)
    tensor = torch.tensor(values, dtype=torch.float64).to(device, non_blocking=True)
    distributed.all_reduce(tensor, distributed.ReduceOp.MAX)
    return tensor.tolist()


def broadcast_state(model: nn.Module) -> None:
    """Copy the main process's parameters and buffers to all processes."""
    if get_world_size() > 1:
        for tensor in model.state_dict().values():
            distributed.broadcast(tensor, 0)
