"""Recordings are bounded in number."""

import torch

from moot.kernels.cpu import CpuKernels
from moot.runner.graphs import MAX_GRAPHS, Graphs


def test_the_least_recently_used_graph_is_dropped():
    recorded = []
    graphs = Graphs(CpuKernels(torch.bfloat16, 1), lambda _, size: recorded.append(size))
    for size in *range(MAX_GRAPHS), 0, MAX_GRAPHS, 0, 2, 1:
        graphs([torch.zeros(1)], size)
    assert recorded == [*range(MAX_GRAPHS + 1), 1]
