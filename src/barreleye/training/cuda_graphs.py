"""Replaying a model's forward and backward passes as CUDA graphs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_MAX_GRAPHS = 4  # each one holds the memory of its activations


class GraphedModel:
    """Calls `model`, with one pair of CUDA graphs for each input shape.

    A small model launches thousands of short kernels in a step, and the GPU waits for Python.
    The outputs are overwritten by the next call. Forward hooks run only during capture.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._graphs: dict[torch.Size, Callable[[Tensor], Any]] = {}

    def __call__(self, images: Tensor) -> Any:
        if images.shape not in self._graphs and len(self._graphs) < _MAX_GRAPHS:
            self._graphs[images.shape] = self._capture(images)
        return self._graphs.get(images.shape, self._model)(images)

    def _capture(self, images: Tensor) -> Any:
        # The warm-up passes update the batch norm statistics.
        buffers = [(buffer, buffer.clone()) for buffer in self._model.buffers()]
        # The graphs keep gradient accumulators that were created on the capture's own stream.
        torch.autograd.graph.set_warn_on_accumulate_grad_stream_mismatch(False)
        # make_graphed_callables replaces the `forward` of its argument, hence the container.
        graphed = torch.cuda.make_graphed_callables(
            nn.Sequential(self._model),
            (images.clone(),),
            allow_unused_input=True,
            capture_error_mode="thread_local",  # the loader's thread pins memory meanwhile
        )
        for buffer, original in buffers:
            buffer.copy_(original)
        return graphed
