"""Launches the matmuls over generated tokens, and sizes what their warps stage in shared memory."""

from dataclasses import replace
from functools import cache

from torch import Tensor

from moot.core.plan import MAX_DECODE_ROWS
from moot.kernels.cuda import decode_batch
from moot.kernels.cuda.gemm import GemmArgs, PdlMode, Variant
from moot.kernels.cuda.packing import BAND_ROWS
from moot.kernels.cuda.routing import local_experts
from moot.kernels.cuda.target import Argument, Launch, Launcher, Target
from moot.kernels.specs import Norm
from moot.kernels.types import Activations, Phase
from moot.quant.encoding import ceil_div

EXPERT_COLUMNS = 4
"""Tokens that share a pass over an expert. It seldom has more, and room for eight would shorten chunks."""
MAX_UNBATCHED = 8
"""This many tokens are one operand of the tensor cores. A dense matrix takes more in decode_batch.cuh."""
WARPS_PER_SM = 16
MAX_CHUNK = 6
BYTE_WIDE_STEP = 1024
"""A step of a tile takes at least this many bytes if its weights have eight bits or more."""
OVERLAP_TOKENS = 4
"""Up to this many, a step is mostly latency, and the two expert kernels share each SM so that the second
can fetch its weights during the first. With more they stream, and each is faster with the SM to itself."""
DENSE_SHARE, GATE_SHARE, MIX_SHARE = 0.6, 0.5, 0.48
"""Of an SM's shared memory, for a kernel that overlaps with the next. With more, one token's gate would ask
for all its weights at once, and its warps would stall until most had come."""


def project(launcher: Launcher, gemm: GemmArgs, out: Tensor, scale: float, pdl_mode: PdlMode) -> None:
    pdl_mode = pdl_mode if launcher.target.arch >= 90 else "WAIT_FIRST"
    _run(launcher, "decode_project", gemm._replace(pdl_mode=pdl_mode), [out], out.stride(0), scale)


def gate(launcher: Launcher, gemm: GemmArgs, out: Tensor) -> None:
    _run(launcher, "decode_gate", gemm, [out], float(gemm.activation.limit))


def update(
    launcher: Launcher, gemm: GemmArgs, residual: Tensor, scale: float, norm: Norm
) -> Activations | None:
    """Gives the sum's deferred norm; but not under float16, which an unnormalised stream outgrows."""
    tokens, width = residual.shape
    tiling = gemm.matrices[0].tiling
    normed = squares = None
    if gemm.variant.bf16:
        normed = gemm.x.values.new_empty(tokens, BAND_ROWS * tiling.bands)
        squares = residual.new_empty(tokens, tiling.tiles)
    scalars = width, 1 / width, scale, float(norm.eps)
    if gemm.routing is None:
        _run(launcher, "decode_update", gemm, [residual, norm.weight, normed, squares, *scalars])
    elif tokens <= (at_once := _most_mixed(launcher.target, gemm.variant)):
        _run(launcher, "decode_mix", gemm, [residual, norm.weight, normed, squares, *scalars])
    else:
        for first in range(0, tokens, at_once):
            rows = slice(first, first + at_once)
            outputs = (None if each is None else each[rows] for each in (normed, squares))
            _run(
                launcher,
                "decode_mix",
                _of_tokens(gemm, rows),
                [residual[rows], norm.weight, *outputs, *scalars],
            )
    return None if normed is None else Activations(normed, Phase.DECODE, squares)


def _of_tokens(gemm: GemmArgs, rows: slice) -> GemmArgs:
    """Narrows the experts' down projection to some of the tokens."""
    routing = gemm.routing
    assert routing is not None
    pairs = slice(rows.start * routing.spec.choices, rows.stop * routing.spec.choices)
    ours = replace(
        routing, experts=routing.experts[rows], weights=routing.weights[rows], logits=routing.logits[rows]
    )
    return gemm._replace(x=gemm.x[pairs], routing=ours)


@cache
def _most_mixed(target: Target, variant: Variant) -> int:
    """decode_mix keeps each pair's result in shared memory, which limits the tokens that one launch takes."""
    most = MAX_DECODE_ROWS
    while most > 1 and _plan_mix(target, "decode_mix", variant, most).warps < 4:
        most //= 2
    return most


def _run(launcher: Launcher, name: str, gemm: GemmArgs, outputs: list[Argument], *rest: Argument) -> None:
    # Programs are specialised for the next power of two, so that a few serve every number of tokens.
    most, plan = 1 << (gemm.tokens - 1).bit_length(), _plan_mix if name == "decode_mix" else _plan_split_k
    router = (*gemm.routing.router, *local_experts(gemm.routing)) if gemm.routing else ()
    shape = gemm.matrices[0].tiling.shape
    launch = plan(launcher.target, name, gemm.variant, most)
    launcher.run(launch, *gemm.operands, *outputs, *shape, *router, gemm.tokens, *rest)


def _static_bytes(variant: Variant) -> int:
    """A bound on the shared memory that holds a pass's norm factors and routing."""
    return 1024 + (8 * variant.experts + 512 * variant.top_k if variant.experts else 0)


def _staging(variant: Variant, steps: int, columns: int, budget: float = 0) -> tuple[int, int]:
    """The chunk that cuts a warp's steps into the fewest pairs that fit its budget, and the bytes needed."""
    step_bytes = sum(tiling.staged_bytes for tiling in variant.tilings) + 128 * columns
    longest = min(MAX_CHUNK, max(1, int(budget / 2 - 16 * columns) // step_bytes))
    chunk = ceil_div(steps, 2 * ceil_div(steps, 2 * longest))
    return chunk, 2 * (chunk * step_bytes + 16 * columns)


def _crowded(target: Target, most: int) -> bool:
    """With this many tokens an expert often has over four, and the card has the room to stage eight."""
    return most > 16 and target.shared_bytes > 200 << 10


def _split_k_warps(target: Target, jobs: int, steps: int) -> int:
    """A split-K group's size fixes the order of a sum, so `jobs` is for one token, however many there are."""
    warps, most = 4, min(WARPS_PER_SM, steps // 2, target.shared_bytes // 12288)
    while 2 * warps <= most and jobs * warps < 8 * target.num_sms:
        warps *= 2
    return warps


@cache
def _plan_split_k(target: Target, name: str, variant: Variant, most: int) -> Launch:
    tiling, routed, matrices = variant.tilings[0], variant.experts > 0, len(variant.tilings)
    warps = _split_k_warps(target, variant.top_k * tiling.tiles, tiling.steps)
    if variant.pdl_mode == "WAIT_LAST":  # it has the time, and must fit beside the kernel before
        warps = min(warps, 8)
    if not routed and most > MAX_UNBATCHED and target.has_mma:
        return decode_batch.plan(target, name, variant, warps, most)
    columns = min(most, EXPERT_COLUMNS if routed and not _crowded(target, most) else 8)
    jobs = tiling.tiles * (most * variant.top_k if routed else most // columns)
    room, parts_bytes = target.shared_bytes - _static_bytes(variant), 128 * columns * matrices
    overlaps = target.arch >= 90 and (most <= OVERLAP_TOKENS or not routed)

    if not routed and tiling.tiles > 16 * target.num_sms:
        # A head is long enough for some SMs to get well ahead, so it leaves the dealing to the hardware.
        split_k_groups, blocks, budget = 1, jobs, room / WARPS_PER_SM
    else:
        fitting = room // (_staging(variant, 1, columns)[1] + parts_bytes)
        most_warps = min(fitting, WARPS_PER_SM * 3 // 4 if overlaps else WARPS_PER_SM)
        split_k_groups = max(1, min(ceil_div(jobs, target.num_sms), most_warps // warps))
        share = 1 if not overlaps else GATE_SHARE if routed else DENSE_SHARE
        blocks, budget = min(jobs, target.num_sms), room * share / (split_k_groups * warps)
    chunk, warp_bytes = _staging(variant, ceil_div(tiling.steps, warps), columns, budget - parts_bytes)
    shared_bytes = target.spread(blocks, split_k_groups * warps * (warp_bytes + parts_bytes))
    # Few enough to leave the next kernel its share of the registers, where it is to overlap.
    registers = 64 if matrices == 1 and target.has_mma else 72 if overlaps and routed else 128
    shape = {"WARPS": warps, "SPLIT_K_GROUPS": split_k_groups, "CHUNK": chunk, "COLUMNS": columns}
    if routed:
        shape["EARLY_EXPERTS"] = variant.early_experts(target, most)
    if registers == 72 and tiling.staged_bytes >= BYTE_WIDE_STEP:
        # Such weights spill there, and a reload queues behind all of them. Each has the faster remedy.
        if tiling.encoding.startswith("Encoding<E4M3,"):
            shape["UNROLLED"] = 0
        elif most == 1:
            registers = 80
    program = variant.program(name, **shape, REGISTERS=registers)
    return Launch(program, (blocks, 1), split_k_groups * warps, shared_bytes)


@cache
def _plan_mix(target: Target, name: str, variant: Variant, most: int) -> Launch:
    (tiling,), pairs = variant.tilings, most * variant.top_k
    columns = 8 if _crowded(target, most) else min(most, EXPERT_COLUMNS)
    fixed = _static_bytes(variant) + 64 * pairs
    warps = max(
        1, min(pairs, WARPS_PER_SM, (target.shared_bytes - fixed) // _staging(variant, 1, columns)[1])
    )
    share = MIX_SHARE if target.arch >= 90 and most <= OVERLAP_TOKENS else 1
    chunk, warp_bytes = _staging(
        variant, tiling.steps, columns, (share * target.shared_bytes - fixed) / warps
    )
    program = variant.program(name, CHUNK=chunk, COLUMNS=columns, REGISTERS=72 if target.has_mma else 128)
    return Launch(program, (tiling.tiles, 1), warps, warps * warp_bytes + 64 * pairs)
