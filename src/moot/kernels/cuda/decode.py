"""Launches the matmuls over generated tokens, and sizes what their warps stage in shared memory."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from moot.kernels.cuda.packing import BAND_ROWS, TiledMatrix, Tiling
from moot.kernels.cuda.routing import CudaRouting
from moot.kernels.cuda.target import Argument, Launch, Machine, Program, Target
from moot.kernels.records import Activations, Norm, Role
from moot.quant.encoding import ceil_div

EXPERT_COLUMNS = 4
"""Tokens that share a pass over an expert. It seldom has more, and room for eight would shorten the chunks."""
WARPS_PER_SM = 16
MAX_CHUNK = 6
OVERLAP_TOKENS = 2
"""Up to this many, a step is mostly latency, and the two expert kernels share each SM so that the second
can fetch its weights during the first. With more they stream, and each is faster with the SM to itself."""
MAJOR_SHARE, MINOR_SHARE = 0.6, 0.38
"""Of an SM's shared memory, for two kernels that overlap."""


class Experts(NamedTuple):
    count: int = 0
    top_k: int = 1

    @property
    def static_bytes(self) -> int:
        """A bound on the shared memory that holds a pass's routing."""
        return 8 * self.count + 512 * self.top_k + 1024 if self.count else 1024


def _size_class(tokens: int) -> int:
    """Programs are specialised for the next power of two, so that a few serve every number of tokens."""
    return 1 << (tokens - 1).bit_length()


def _staging(tilings: tuple[Tiling, ...], steps: int, columns: int, budget: float) -> tuple[int, int]:
    """The chunk that cuts a warp's steps into the fewest pairs that fit its budget, and the bytes needed."""
    step_bytes = sum(tiling.record_bytes for tiling in tilings) + 128 * columns
    longest = min(MAX_CHUNK, max(1, int(budget / 2 - 16 * columns) // step_bytes))
    chunk = ceil_div(steps, 2 * ceil_div(steps, 2 * longest))
    return chunk, 2 * (chunk * step_bytes + 16 * columns)


def _program(name: str, tilings: tuple[Tiling, ...], bf16: bool, experts: Experts, **defines: int) -> Program:
    encodings = dict(zip(("FIRST", "SECOND"), (tiling.encoding for tiling in tilings), strict=False))
    return Program.of(
        name, BF16=int(bf16), EXPERTS=experts.count, TOP_K=experts.top_k, **encodings, **defines
    )


def _team_warps(target: Target, jobs: int, steps: int) -> int:
    """A team's size fixes the order of a sum, so `jobs` is for one token, however many there are."""
    warps, most = 4, min(WARPS_PER_SM, steps // 2, target.shared_bytes // 12288)
    while 2 * warps <= most and jobs * warps < 8 * target.num_sms:
        warps *= 2
    return warps


@cache
def _plan_teams(
    target: Target, name: str, tilings: tuple[Tiling, ...], bf16: bool, most: int, experts: Experts
) -> Launch:
    first, columns = tilings[0], min(most, EXPERT_COLUMNS if experts.count else 8)
    warps = _team_warps(target, experts.top_k * first.tiles, first.steps)
    jobs = first.tiles * (most * experts.top_k if experts.count else most // columns)
    room, parts_bytes = target.shared_bytes - experts.static_bytes, 128 * columns * len(tilings)
    overlaps = target.arch >= 90 and (most <= OVERLAP_TOKENS or not experts.count)
    least = warps * (_staging(tilings, 1, columns, 0)[1] + parts_bytes)
    most_warps = WARPS_PER_SM * 3 // 4 if overlaps else WARPS_PER_SM
    teams = max(1, min(ceil_div(jobs, target.num_sms), most_warps // warps, room // least))
    blocks, budget = min(jobs, target.num_sms), room * (MAJOR_SHARE if overlaps else 1) / (teams * warps)
    if not experts.count and first.tiles > 16 * target.num_sms:
        # A head is long enough for some SMs to get well ahead, so it leaves the dealing to the hardware.
        teams, blocks, budget = 1, jobs, room / WARPS_PER_SM
    chunk, warp_bytes = _staging(tilings, ceil_div(first.steps, warps), columns, budget - parts_bytes)
    shared_bytes = teams * warps * (warp_bytes + parts_bytes)
    if target.num_sms // 2 < blocks <= target.num_sms:  # over half, so that no SM takes two blocks
        shared_bytes = max(shared_bytes, target.shared_share(2) + 16)
    registers = 64 if len(tilings) == 1 else 72 if overlaps and experts.count else 128
    program = _program(
        name, tilings, bf16, experts, WARPS=warps, CHUNK=chunk, COLUMNS=columns, REGISTERS=registers
    )
    return Launch(program, (blocks, 1), teams * warps, shared_bytes)


@cache
def _plan_mix(target: Target, down: Tiling, bf16: bool, most: int, experts: Experts) -> Launch:
    pairs, columns = most * experts.top_k, min(most, EXPERT_COLUMNS)
    fixed = experts.static_bytes + 64 * pairs
    warps = min(pairs, WARPS_PER_SM, (target.shared_bytes - fixed) // _staging((down,), 1, columns, 0)[1])
    share = MINOR_SHARE if target.arch >= 90 and most <= OVERLAP_TOKENS else 1
    chunk, warp_bytes = _staging((down,), down.steps, columns, (share * target.shared_bytes - fixed) / warps)
    program = _program("decode_mix", (down,), bf16, experts, CHUNK=chunk, COLUMNS=columns)
    return Launch(program, (down.tiles, 1), warps, warps * warp_bytes + 64 * pairs)


class DecodeMatmuls:
    def __init__(self, machine: Machine, dtype: torch.dtype) -> None:
        self._run, self._target, self._bf16 = machine.run, machine.target, dtype == torch.bfloat16

    def project(self, x: Activations, matrix: TiledMatrix, out: Tensor, scale: float) -> None:
        tokens, tiling = out.shape[0], matrix.tiling
        launch = self._teams("decode_project", (tiling,), tokens)
        self._run(
            launch, *matrix.pointers, x.values, x.squares, out, *tiling.shape, tokens, out.stride(0), scale
        )

    def gate(
        self, x: Activations, gate: TiledMatrix, up: TiledMatrix, out: Tensor, routing: CudaRouting | None
    ) -> None:
        tokens = x.values.shape[0]
        self._run(
            self._teams("decode_gate", (gate.tiling, up.tiling), tokens, routing),
            *(*gate.pointers, *up.pointers, x.values, x.squares, out, *gate.tiling.shape),
            *(*(routing.router if routing else ()), tokens),
        )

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
        (tokens, width), tiling, normed, squares = residual.shape, matrix.tiling, None, None
        if self._bf16:
            normed = x.values.new_empty(tokens, BAND_ROWS * tiling.bands)
            squares = residual.new_empty(tokens, tiling.tiles)
        stream = (residual, norm.weight, normed, squares, width, 1 / width, scale, float(norm.eps))
        common: tuple[Argument, ...] = (*matrix.pointers, x.values, x.squares, *stream, *tiling.shape)
        if routing is None:
            self._run(self._teams("decode_update", (tiling,), tokens), *common, tokens)
        else:
            launch = _plan_mix(self._target, tiling, self._bf16, _size_class(tokens), Experts(*routing.sizes))
            self._run(launch, *common, *routing.router, tokens)
        return None if normed is None else Activations(normed, Role.GENERATED, squares)

    def _teams(
        self, name: str, tilings: tuple[Tiling, ...], tokens: int, routing: CudaRouting | None = None
    ) -> Launch:
        experts = Experts(*routing.sizes) if routing else Experts()
        return _plan_teams(self._target, name, tilings, self._bf16, _size_class(tokens), experts)
