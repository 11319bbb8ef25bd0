"""Selecting the device, precision, worker count and thread count of a run."""

import os

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, PartialState

from barreleye.errors import BarreleyeError
from barreleye.models.devices import select_device
from barreleye.threads import get_cpu_count, limit_native_threads
from barreleye.training.recipe import Recipe
from barreleye.training.tuning import STRATEGIES

_MAX_WORKERS = 12


def set_up_device(name: str | torch.device) -> torch.device:
    """Select the device of this process, join the process group if any, and limit the threads."""
    device = select_device(name)
    state = PartialState(cpu=_is_distributed() and device.type == "cpu")
    if _is_distributed() and device.type == "cuda":
        if device.index not in (None, state.device.index):
            raise BarreleyeError(f"--device {name}: accelerate launch takes GPUs as --gpu_ids")
        device = state.device
    if device.type == "cuda":
        torch.cuda.set_device(torch.cuda.current_device() if device.index is None else device)
        device = torch.device("cuda", torch.cuda.current_device())
    limit_threads()
    return device


def resolve_hardware_settings(recipe: Recipe, device: torch.device) -> Recipe:
    """Replace `precision: auto` and `num_workers: null` with the values for `device`."""
    on_gpu, precision, num_workers = device.type == "cuda", recipe.precision, recipe.num_workers
    if precision == "float16" and not on_gpu:
        raise BarreleyeError("precision=float16 requires a GPU; use bfloat16 or float32")
    if recipe.sync_batch_norm and _is_distributed() and not on_gpu:
        raise BarreleyeError("sync_batch_norm=true requires GPUs")
    # Half precision is slower than float32 where the hardware emulates it.
    if precision == "auto" and on_gpu:
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
        precision = "bfloat16" if has_bfloat16 else "float16"
    elif precision == "auto":
        precision = "bfloat16" if torch.cpu.get_capabilities().get("avx512_bf16") else "float32"
    if num_workers is None:  # on a CPU, workers would compete with the network for cores
        cores_per_process = get_cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        num_workers = min(_MAX_WORKERS, max(1, cores_per_process - 1)) if on_gpu else 0
    return recipe.with_overrides({"precision": precision, "num_workers": num_workers})


def create_accelerator(recipe: Recipe, device: torch.device) -> Accelerator:
    """Create the Accelerator for DDP, gradient accumulation and loss scaling.

    Accelerate fixes its own device and precision for the life of a process, and a sweep or a
    notebook changes both between runs. So the caller places the model and enters autocast.
    """
    if recipe.tuning == "zero-shot" and _is_distributed():
        raise BarreleyeError("--tuning zero-shot does not train; run it in a single process")
    # The backbone has no gradients in the first phase of pt-ft.
    has_unused_parameters = len(STRATEGIES[recipe.tuning]) > 1
    accelerator = Accelerator(
        cpu=_is_distributed() and device.type == "cpu",
        device_placement=False,
        mixed_precision="no",
        gradient_accumulation_steps=recipe.grad_accum_steps,
        kwargs_handlers=[
            DistributedDataParallelKwargs(find_unused_parameters=has_unused_parameters)
        ],
    )
    if recipe.precision == "float16":
        accelerator.scaler = torch.GradScaler(device.type)
    return accelerator


def autocast(precision: str, device: torch.device) -> torch.autocast:
    """The weight cache is disabled, since CUDA graphs do not support it."""
    is_mixed = precision != "float32"
    dtype = getattr(torch, precision) if is_mixed else None
    return torch.autocast(device.type, dtype, enabled=is_mixed, cache_enabled=False)


def limit_threads() -> None:
    """torch counts the host's cores, which a container's CPU quota would throttle."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), get_cpu_count()))
        limit_native_threads()


def _is_distributed() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1
