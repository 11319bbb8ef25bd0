"""Loading batches in worker processes, with pinned memory and prefetching."""

import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cv2
import torch
from torch.utils.data import DataLoader

from barreleye.training.batches import Batch, BatchSource


@contextmanager
def open_loader(
    batches: BatchSource, start_index: int, num_workers: int | None, device: torch.device
) -> Iterator[Iterator[Batch]]:
    """Yield an endless iterator over `batches[start_index]`, `batches[start_index + 1]`, ...

    On Linux the workers are forked. They then need no `__main__` guard and no picklable transform,
    and they exit when the training process is killed, which a fork server's children do not.
    """
    loader: DataLoader[Any] = DataLoader(
        batches,  # type: ignore[arg-type]
        batch_size=None,
        sampler=range(start_index, sys.maxsize),
        num_workers=num_workers or 0,
        pin_memory=bool(num_workers) and device.type == "cuda",
        worker_init_fn=_initialize_worker,
        multiprocessing_context="fork" if num_workers and sys.platform == "linux" else None,
    )
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(0 if num_workers else thread_count)  # its thread pool does not survive a fork
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*multi-threaded, use of fork", DeprecationWarning)
        iterators = [iter(loader)]
    cv2.setNumThreads(thread_count)
    try:
        yield iter(lambda: next(iterators[0]), None)
    finally:
        iterators.clear()  # dropping the only reference stops the workers


def _initialize_worker(_worker_index: int) -> None:
    """Signals reach the whole process group; the trainer needs its workers until it has saved."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
