"""Launches the matmuls over generated tokens, and sizes what their warps stage in shared memory."""

from typing import NamedTuple

import torch
from torch import Tensor

from moot.kernels.cuda.packing import BAND_ROWS, TiledMatrix
from moot.kernels.cuda.routing import CudaRouting
from moot.kernels.cuda.target import Argument, Launch, Machine, Program
from moot.kernels.records import Activations, Norm, Role
from moot.quant.encoding import ceil_div

WARPS = 8
"""That split a tile's steps. It fixes the order of a sum, so it cannot depend on the number of tokens."""
EXPERT_GROUP_TOKENS = 4
"""An expert seldom has more; room for eight would cost each SM a block."""
BLOCKS_PER_SM = 2
"""At least. One's loads cover another's arithmetic."""
MAX_GATE_BLOCKS_PER_SM = 4
MAX_MIX_WARPS = 16


class Shape(NamedTuple):
    """As in decode_dot.cuh."""

    rows: int
    steps: int
    chunk_steps: int
    group_tokens: int


def _staging(matrices: list[TiledMatrix], steps: int, group_tokens: int, budget: int) -> tuple[Shape, int]:
    """Cut a warp's `steps` into the fewest equal chunks that fit `budget`. Also gives the bytes needed."""
    step_bytes = sum(matrix.record_bytes for matrix in matrices) + 128 * group_tokens
    chunk_steps = ceil_div(steps, ceil_div(steps, max(1, (budget - 16 * group_tokens) // step_bytes)))
    shape = Shape(matrices[0].rows, matrices[0].steps, chunk_steps, group_tokens)
    return shape, chunk_steps * step_bytes + 16 * group_tokens


def _routing_bytes(routing: CudaRouting) -> int:
    """A bound on the static shared memory that holds a pass's routing."""
    return 8 * routing.num_experts + 512 * routing.experts.shape[1] + 1024


class DecodeMatmuls:
    def __init__(self, machine: Machine, dtype: torch.dtype) -> None:
        self._machine, self._bf16 = machine, int(dtype == torch.bfloat16)

    def project(self, x: Activations, matrix: TiledMatrix, out: Tensor, scale: float) -> None:
        launch, shape = self._dense("decode_project", [matrix], len(out))
        self._machine.run(
            launch, *matrix.pointers, x.values, x.squares, out, *shape, len(out), out.stride(0), scale
        )

    def gate(
        self, x: Activations, gate: TiledMatrix, up: TiledMatrix, out: Tensor, routing: CudaRouting | None
    ) -> None:
        tokens, pointers = len(x.values), (*gate.pointers, *up.pointers, x.values, x.squares, out)
        if routing is None:
            launch, shape = self._dense("decode_gate", [gate, up], tokens, SECOND=up.encoding, EXPERTS=0)
            self._machine.run(launch, *pointers, *shape, tokens)
            return
        target, static = self._machine.target, _routing_bytes(routing)
        budget = (target.shared_share(BLOCKS_PER_SM) - static) // WARPS
        shape, warp_bytes = _staging(
            [gate, up], ceil_div(gate.steps, WARPS), min(tokens, EXPERT_GROUP_TOKENS), budget
        )
        resident = min(MAX_GATE_BLOCKS_PER_SM, max(1, target.shared_bytes // (WARPS * warp_bytes + static)))
        blocks = min(len(out) * 4 * gate.bands, resident * target.num_sms)
        program = self._program("decode_gate", gate, SECOND=up.encoding, **routing.defines)
        launch = Launch(program, (blocks, 1), WARPS, WARPS * warp_bytes)
        self._machine.run(launch, *pointers, *shape, *routing.pointers, routing.renormalize, tokens)

    def update(
        self,
        residual: Tensor,
        x: Activations,
        matrix: TiledMatrix,
        routing: CudaRouting | None,
        scale: float,
        norm: Norm,
    ) -> Activations | None:
        """Gives the deferred norm of the sum; but not under float16, which an unnormalised stream outgrows."""
        tokens, normed, squares = len(residual), None, None
        if self._bf16:
            normed = x.values.new_empty(tokens, BAND_ROWS * matrix.bands)
            squares = residual.new_empty(tokens, 4 * matrix.bands)
        stream = (residual, norm.weight, normed, squares, scale, float(norm.eps))
        common: tuple[Argument, ...] = (*matrix.pointers, x.values, x.squares, *stream)
        if routing is None:
            launch, shape = self._dense("decode_update", [matrix], tokens)
            self._machine.run(launch, *common, *shape, tokens)
        else:
            launch, shape = self._mix(matrix, routing)
            self._machine.run(launch, *common, *routing.pointers, *shape, tokens)
        return None if normed is None else Activations(normed, Role.GENERATED, squares)

    def _program(self, name: str, matrix: TiledMatrix, **defines: int | str) -> Program:
        return Program.of(name, BF16=self._bf16, FIRST=matrix.encoding, **{"WARPS": WARPS, **defines})

    def _dense(
        self, name: str, matrices: list[TiledMatrix], tokens: int, **defines: int | str
    ) -> tuple[Launch, Shape]:
        first, group_tokens = matrices[0], min(tokens, 8)
        blocks, target = 4 * first.bands * ceil_div(tokens, group_tokens), self._machine.target
        budget = (target.shared_share(min(BLOCKS_PER_SM, ceil_div(blocks, target.num_sms))) - 1024) // WARPS
        shape, warp_bytes = _staging(matrices, ceil_div(first.steps, WARPS), group_tokens, budget)
        return Launch(self._program(name, first, **defines), (blocks, 1), WARPS, WARPS * warp_bytes), shape

    def _mix(self, down: TiledMatrix, routing: CudaRouting) -> tuple[Launch, Shape]:
        tokens, pairs = len(routing.experts), routing.experts.numel()
        room = self._machine.target.shared_bytes - _routing_bytes(routing) - 64 * pairs
        group_tokens = min(tokens, EXPERT_GROUP_TOKENS)
        warps = min(pairs, MAX_MIX_WARPS, room // (down.record_bytes + 144 * group_tokens))
        shape, warp_bytes = _staging([down], down.steps, group_tokens, room // warps)
        program = self._program("decode_mix", down, WARPS=MAX_MIX_WARPS, **routing.defines)
        return Launch(program, (4 * down.bands, 1), warps, warps * warp_bytes + 64 * pairs), shape
