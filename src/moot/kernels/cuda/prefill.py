"""Launches the matmuls over prompt tokens."""

from typing import Literal

import torch
from torch import Tensor

from moot.kernels.cuda.packing import TiledMatrix
from moot.kernels.cuda.routing import CudaRouting
from moot.kernels.cuda.target import Launch, Machine, Program
from moot.kernels.records import Activations
from moot.quant.encoding import ceil_div

Output = Literal["PROJECT", "UPDATE", "GATE", "EXPERT"]
"""As in prefill_matmul.cu."""

BLOCKS_PER_SM = {64: 3, 128: 2}
"""By the tokens in a tile: as many as have registers for their sums."""
MAX_STAGES = 4


class PrefillMatmuls:
    def __init__(self, machine: Machine, dtype: torch.dtype) -> None:
        self._machine, self._bf16 = machine, int(dtype == torch.bfloat16)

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
        target, count = self._machine.target, len(out)
        row_blocks = first.bands if output == "GATE" else ceil_div(first.bands, 2)
        if routing is None:
            # The wide tile is the faster one only where there are enough of them for every SM.
            width = 128 if row_blocks * ceil_div(count, 128) >= 2 * target.num_sms else 64
            tokens, tiles, counts, lists = count, ceil_div(count, width), None, None
            defines = {"EXPERTS": 0, "TOP_K": 0}
        else:
            width = 128 if count >= 64 * routing.num_experts else 64
            tiles = count // width + min(count, routing.num_experts)  # however the pairs fall
            tokens, counts, lists, defines = (
                len(routing.experts),
                routing.counts,
                routing.lists,
                routing.defines,
            )

        stage_bytes = 128 * width + 4 * (first.record_bytes + second.record_bytes)
        stages = min(MAX_STAGES, max(2, target.shared_share(BLOCKS_PER_SM[width]) // stage_bytes))
        program = Program.of(
            "prefill_matmul",
            BF16=self._bf16,
            OUTPUT=output,
            FIRST=first.encoding,
            SECOND=second.encoding,
            TOKENS=width,
            STAGES=stages,
            BLOCKS_PER_SM=BLOCKS_PER_SM[width],
            **defines,
        )
        self._machine.run(
            Launch(program, (row_blocks, tiles), 4, stages * stage_bytes),
            *first.pointers,
            *second.pointers,
            *(x.values, x.squares, out, counts, lists, tokens, first.rows, first.steps, out.stride(0), scale),
        )
