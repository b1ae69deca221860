"""Launches the matmuls over prompt tokens."""

from functools import lru_cache
from typing import Literal

import torch
from torch import Tensor

from moot.kernels.cuda.packing import TiledMatrix, Tiling
from moot.kernels.cuda.routing import CudaRouting
from moot.kernels.cuda.target import Launch, Machine, Program, Target
from moot.kernels.records import Activations
from moot.quant.encoding import ceil_div

Output = Literal["PROJECT", "UPDATE", "GATE", "EXPERT"]
"""As in prefill_matmul.cu."""

BLOCKS_PER_SM = {64: 3, 128: 2}
"""By the tokens in a tile: as many as have registers for their sums."""
MAX_STAGES = 4


@lru_cache(256)
def _plan(
    target: Target,
    output: Output,
    first: Tiling,
    second: Tiling,
    bf16: bool,
    count: int,
    experts: int,
    top_k: int,
) -> Launch:
    """`count` is of tokens or, with experts, of pairs."""
    row_blocks = first.bands if output == "GATE" else ceil_div(first.bands, 2)
    if experts:
        width = 128 if count >= 64 * experts else 64
        tiles = count // width + min(count, experts)  # however the pairs fall
    else:
        # The wide tile is the faster one only where there are enough of them for every SM.
        width = 128 if row_blocks * ceil_div(count, 128) >= 2 * target.num_sms else 64
        tiles = ceil_div(count, width)
    stage_bytes = 128 * width + 4 * (first.record_bytes + second.record_bytes)
    stages = min(MAX_STAGES, max(2, target.shared_share(BLOCKS_PER_SM[width]) // stage_bytes))
    program = Program.of(
        "prefill_matmul",
        BF16=int(bf16),
        OUTPUT=output,
        FIRST=first.encoding,
        SECOND=second.encoding,
        TOKENS=width,
        STAGES=stages,
        BLOCKS_PER_SM=BLOCKS_PER_SM[width],
        EXPERTS=experts,
        TOP_K=top_k,
    )
    return Launch(program, (row_blocks, tiles), 4, stages * stage_bytes)


class PrefillMatmuls:
    def __init__(self, machine: Machine, dtype: torch.dtype) -> None:
        self._machine, self._bf16 = machine, dtype == torch.bfloat16

    def run(
        self,
        output: Output,
        x: Activations,
        first: TiledMatrix,
        second: TiledMatrix,
        out: Tensor,
        routing: CudaRouting | None = None,
        scale: float = 1.0,
    ) -> None:
        """`second` is the up projection for GATE, and otherwise `first` again."""
        count, tiling = out.shape[0], first.tiling
        experts, top_k = routing.sizes if routing else (0, 0)
        self._machine.run(
            _plan(self._machine.target, output, tiling, second.tiling, self._bf16, count, experts, top_k),
            *(*first.pointers, *second.pointers, x.values, x.squares, out),
            *((routing.counts, routing.lists, count // top_k) if routing else (None, None, count)),
            *(tiling.rows, tiling.steps, out.stride(0), scale),
        )
