"""Replays a pass over generated tokens as one CUDA graph."""

from collections.abc import Callable

import torch
from torch import Tensor

from moot.kernels.records import Activations, Batch

Pass = Callable[[Tensor], tuple[Activations, Batch]]
"""From `Slots.rows` to the final hidden states."""


class GraphedPass:
    """A graph for each exact number of rows, recorded at first use: padding rows would read experts too.

    The graphs share their memory, so a result is good only until the next call.
    """

    def __init__(self, run: Pass) -> None:
        self._run = run
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor, tuple[Activations, Batch]]] = {}

    def __call__(self, rows: Tensor) -> tuple[Activations, Batch]:
        count = rows.shape[1]
        if count not in self._graphs:
            graph, inputs = torch.cuda.CUDAGraph(), torch.empty_like(rows)
            # Not `torch.cuda.graph`, which would first wait for the step in flight and empty the allocator.
            with torch.cuda.stream(self._stream):
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                result = self._run(inputs)
                graph.capture_end()
            self._graphs[count] = graph, inputs, result
        graph, inputs, result = self._graphs[count]
        inputs.copy_(rows)
        graph.replay()
        return result
