"""Selecting the torch device that `--device` names."""

import re

import torch

from barreleye.errors import BarreleyeError


def select_device(name: str | torch.device) -> torch.device:
    """Parse `--device`: auto, cpu, cuda or cuda:N. "auto" is a GPU if there is one."""
    if not re.fullmatch(r"auto|cpu|cuda(:\d{1,2})?", name := str(name)):
        raise BarreleyeError(f"--device must be auto, cpu, cuda or cuda:N, got {name}")
    gpu_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "auto":
        name = "cuda" if gpu_count else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= gpu_count:
        available = ", ".join(["cpu", *(f"cuda:{index}" for index in range(gpu_count))])
        raise BarreleyeError(f"--device {name} does not exist; torch finds only {available}")
    return device
