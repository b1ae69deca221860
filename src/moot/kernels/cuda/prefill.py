"""Launches the matmuls of prefill."""

from functools import lru_cache
from typing import Literal, NamedTuple

from torch import Tensor

from moot.kernels.cuda import volta
from moot.kernels.cuda.gemm import GemmArgs, Variant
from moot.kernels.cuda.routing import Rule, local_experts
from moot.kernels.cuda.target import Launch, Launcher, Program, Target
from moot.quant.encoding import ceil_div

Output = Literal["PROJECT", "UPDATE", "GATE", "BFLOAT16", "UNGATED"]
"""Says what becomes of the product, as in prefill_tile.cuh."""

BLOCKS_PER_SM = {32: 4, 64: 3, 128: 2}
"""For each width of tile, this many blocks have the registers for their sums."""
MAX_STAGES = 4
MAX_HOPPER_STAGES = 8
MAX_CHUNKS = 5
CHUNKS = (4, 2, 1)
"""A block with an SM of Hopper to itself takes the most steps to a stage that leave room for three stages."""
STAGED_TOKEN_BYTES = {"GATE": 4 * 36, "BFLOAT16": 4 * 68, "UNGATED": 4 * 68}
"""A 16-bit output passes through this much shared memory for each token, as in prefill_sums.cuh."""
SHORT_SHAPES = ((1, 32), (1, 64), (1, 128), (2, 128))
"""A short prompt's dense matmul takes the first of these bands and widths that leaves each block an SM.

No sum is split, so a block's time is that of its chain of steps, and the smaller shapes have quicker steps.
"""
STAGED_SHORT_SHAPES = ((2, 64), (2, 128))
"""These take their place for a 16-bit output, which needs two bands."""
FEW_TOKENS_PER_EXPERT = 16
"""Up to this many, a matmul of experts only streams weights, and the narrowest tile does that best."""
SCARCE_TOKENS_PER_EXPERT = 2
"""Up to this many, there are too few tiles for Hopper's warp-specialized kernel."""


def multiply(launcher: Launcher, output: Output, gemm: GemmArgs, out: Tensor, scale: float = 1.0) -> None:
    x, matrices, routing, _, activation, _ = gemm
    first = matrices[0]
    tokens, variant = gemm.tokens, gemm.variant
    experts = local_experts(routing)
    pairs = (routing.counts, routing.lists, routing.weights) if routing else (None, None, None)
    launcher.run(
        _plan(launcher.target, output, variant, tokens, experts[1]),
        *(first.pointers, matrices[-1].pointers, x.values, x.squares, out, *pairs, *experts, tokens),
        *(first.tiling.rows, first.tiling.steps, out.stride(0), scale, float(activation.limit)),
        variant.early_experts(launcher.target, tokens) if routing else 0,
    )


class _Matmul(NamedTuple):
    """Describes one launch's work, in the terms of prefill_tile.cuh."""

    output: Output
    variant: Variant
    tokens: int
    experts: int
    """The stack holds this many. A dense matrix has 0."""

    def strips(self, bands: int) -> int:
        in_all = self.variant.tilings[0].bands
        return in_all if self.output == "GATE" else ceil_div(in_all, bands)

    @property
    def tokens_per_expert(self) -> float:
        return self.tokens * self.variant.top_k / self.variant.experts

    def tiles(self, width: int) -> int:
        """Return the number of tiles of tokens or, with experts, the most that any routing could make."""
        if not self.experts:
            return ceil_div(self.tokens, width)
        pairs = self.tokens * min(self.variant.top_k, self.experts)
        return pairs // width + min(pairs, self.experts)

    def stage_bytes(self, width: int, bands: int, warpgroups: int) -> int:
        return 128 * width + 4 * warpgroups * sum(each.staged_bytes for each in self.variant.tilings[:bands])

    def program(self, name: str, **defines: int) -> Program:
        # The experts are chosen by now, so one program serves every way of choosing them.
        rule = Rule(self.variant.experts, WEIGHS_INPUT=self.variant.rule.WEIGHS_INPUT)
        return self.variant._replace(rule=rule).program(name, OUTPUT=self.output, **defines)


@lru_cache(256)
def _plan(target: Target, output: Output, variant: Variant, tokens: int, num_local: int) -> Launch:
    """Each shape of tile is chosen at some power of two of tokens, so the dry run at start-up meets all."""
    if output != "GATE":  # A strip's two bands are then of one matrix.
        variant = variant._replace(tilings=variant.tilings * 2)
    matmul = _Matmul(output, variant, tokens, num_local or variant.experts)
    if shape := _short_shape(target, matmul):
        return _plan_blocks(target, matmul, *shape)
    if target.arch == 90:
        return _plan_warp_specialized(target, matmul)
    # The wide tile is the faster one only where it is mostly full, or there are enough for every SM.
    if matmul.experts:
        wide = matmul.tokens_per_expert >= 64
    else:
        wide = matmul.strips(2) * matmul.tiles(128) >= 2 * target.num_sms
    return _plan_blocks(target, matmul, 2, 128 if wide else 64)


def _short_shape(target: Target, matmul: _Matmul) -> tuple[int, int] | None:
    """Return the bands and the width for a short prompt's tiles, or None if the prompt is not short."""
    if matmul.experts:
        most = SCARCE_TOKENS_PER_EXPERT if target.arch == 90 else FEW_TOKENS_PER_EXPERT
        return (2, 32) if matmul.tokens_per_expert <= most else None
    shapes = STAGED_SHORT_SHAPES if matmul.output in STAGED_TOKEN_BYTES else SHORT_SHAPES
    for bands, width in shapes:
        blocks = 2 // bands * matmul.strips(2) * matmul.tiles(width)
        if blocks <= target.num_sms and (target.arch == 90 or (bands == 1 and width <= 64)):
            return bands, width
    return (2, 64) if matmul.tokens <= 64 else None


def _plan_blocks(target: Target, matmul: _Matmul, bands: int, width: int) -> Launch:
    stage_bytes = matmul.stage_bytes(width, bands, warpgroups=1)
    resident, chunk = BLOCKS_PER_SM[width], 1
    grid = (matmul.strips(bands), matmul.tiles(width))
    if not target.has_mma:  # The output passes through the one stage when the products are done.
        staging = width * STAGED_TOKEN_BYTES.get(matmul.output, 0)
        stages, stage_bytes = 1, max(volta.matmul_bytes(bands, width), staging)
    elif target.arch == 90:  # Its ring needs a stage more, and a dense matmul has few blocks.
        room = target.shared_share(resident if matmul.experts else 2)
        if not matmul.experts and grid[0] * grid[1] <= target.num_sms:
            room = target.shared_bytes
            chunk = next(n for n in CHUNKS if n == 1 or 3 * n * stage_bytes <= room)
        stages = min(MAX_HOPPER_STAGES if chunk == 1 else MAX_CHUNKS, max(3, room // (chunk * stage_bytes)))
    else:
        stages = min(MAX_STAGES, max(2, target.shared_share(resident) // stage_bytes))
    defines = {"BANDS": bands, "TOKENS": width, "STAGES": stages, "CHUNK": chunk, "BLOCKS_PER_SM": resident}
    return Launch(matmul.program("prefill_matmul", **defines), grid, 4, stages * chunk * stage_bytes)


def _plan_warp_specialized(target: Target, matmul: _Matmul) -> Launch:
    width = 128
    if matmul.experts and matmul.tokens_per_expert < 48:
        width = 32 if matmul.tokens_per_expert <= FEW_TOKENS_PER_EXPERT else 64
    stage_bytes = matmul.stage_bytes(width, bands=2, warpgroups=2)
    staging = 2 * width * STAGED_TOKEN_BYTES.get(matmul.output, 0)
    static = 1024 * (1 + ceil_div(matmul.variant.experts, 128))  # This holds `Tiles` and the ring's barriers.
    stages = min(MAX_HOPPER_STAGES, (target.shared_bytes - static - staging) // stage_bytes)
    program = matmul.program("prefill_matmul_ws", BANDS=2, TOKENS=width, STAGES=stages)
    blocks = min(ceil_div(matmul.strips(2), 2) * matmul.tiles(width), target.num_sms)
    return Launch(program, (blocks, 1), 12, stages * stage_bytes + staging)
