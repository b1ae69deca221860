"""Launches Gated DeltaNet: decode is one kernel, and prefill is four. Mamba-2 ends in its own norm."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from moot.core.plan import MAX_DECODE_ROWS
from moot.kernels.cuda.packing import new_inputs
from moot.kernels.cuda.target import Argument, Launch, Launcher, Program, Target
from moot.kernels.specs import DeltaSpec
from moot.kernels.types import Batch, Cache, Phase, StateSegment
from moot.quant.encoding import ceil_div

MAX_SEGMENTS = 12
"""One launch takes this many segments, because its arguments carry them."""
DECODE_REGISTERS = 160
"""With 128 registers, a fourth block fits on an SM, but some values spill."""
PREPARE_RUN = 8
"""A warp of delta_prepare takes this many rows."""
TILE = 16
"""Prefill's recurrence takes a page of tokens at a time, and no prompt is cut inside one."""
FACTORS_BYTES = 80
"""This is the size of `Factors` in delta_segments.cuh."""
SCAN_WARPS = (1, 2, 4)
"""A block of delta_scan multiplies with the fewest of these warps that leave each block an SM."""
SCAN_STAGES = 4


class Shape(NamedTuple):
    """The compile-time constants of delta.cuh."""

    BF16: int
    KEY_HEADS: int
    VALUE_HEADS: int
    KEY_DIM: int
    VALUE_DIM: int
    TAPS: int
    TILED: int
    MAMBA: int
    SIGMOID_GATE: int
    WARPS: int
    """A block of decode has this many."""

    @classmethod
    def of(cls, spec: DeltaSpec, dtype: torch.dtype) -> "Shape":
        return cls(
            BF16=int(dtype == torch.bfloat16),
            KEY_HEADS=spec.num_key_heads,
            VALUE_HEADS=spec.num_value_heads,
            KEY_DIM=spec.key_dim,
            VALUE_DIM=spec.value_dim,
            TAPS=spec.conv.shape[1],
            TILED=int(spec.tiled_heads),
            MAMBA=int(spec.mamba is not None),
            SIGMOID_GATE=int(spec.sigmoid_gate),
            WARPS=2 if spec.value_dim % 32 else 4,
        )

    @property
    def strips(self) -> int:
        """Decode cuts a head's matrix into this many strips of columns, one for each block."""
        return self.VALUE_DIM // (8 * self.WARPS)

    def program(self, name: str, **defines: int) -> Program:
        return Program.of(name, **self._asdict(), **defines)


def gated_delta_rule(
    launcher: Launcher, dtype: torch.dtype, inputs: Tensor, spec: DeltaSpec, cache: Cache, batch: Batch
) -> Tensor:
    spec.check_kernel_limits()
    assert inputs.is_contiguous() and spec.conv.is_contiguous()
    shape = Shape.of(spec, dtype)
    rows = inputs.shape[0]
    heads = spec.num_value_heads
    columns = heads * spec.value_dim
    out = new_inputs(inputs, columns, dtype, batch.mixer_output)
    values = inputs.new_empty(rows, columns)
    mamba = (spec.mamba.conv_bias, spec.mamba.skip) if spec.mamba else (None, None)
    # These are the fields of `Layer`.
    layer = (inputs, spec.conv, spec.decay_rate, spec.dt_bias, *mamba, cache.data, cache.data.stride(0))
    eps = float(spec.norm.eps)

    def finish_mamba() -> None:
        launch = Launch(shape.program("mamba_finish"), (rows, spec.num_key_heads), warps=4)
        launcher.run(launch, inputs, values, spec.norm.weight, out, eps, batch.phase is Phase.PREFILL)

    if batch.phase is Phase.DECODE:
        table = batch.state_table
        assert table is not None
        arrivals = _arrivals(launcher, heads + spec.num_key_heads)
        program = shape.program("delta_decode", REGISTERS=DECODE_REGISTERS)
        launcher.run(
            Launch(program, (heads * shape.strips, rows), shape.WARPS),
            *(*layer, batch.slots, batch.positions, table, spec.norm.weight),
            *(values, arrivals, out, table.stride(0), spec.max_drafts, rows, eps),
        )
        if spec.mamba:
            finish_mamba()
        return out

    assert sum(segment.length for segment in batch.segments) == rows
    keys = inputs.new_empty(rows, spec.num_key_heads, 2 * spec.key_dim, dtype=torch.int16)
    factors = inputs.new_empty(rows, heads, FACTORS_BYTES, dtype=torch.uint8)
    prepare, solve, scan, finish = _plan_prefill(launcher.target, shape)
    warps_per_row = spec.num_key_heads + ceil_div(columns, 256)
    for first in range(0, len(batch.segments), MAX_SEGMENTS):
        segments = batch.segments[first : first + MAX_SEGMENTS]
        arguments: tuple[Argument, ...] = (*layer, keys, values, factors, *_segment_fields(segments))
        runs = 1 + sum((segment.length - 1) // PREPARE_RUN for segment in segments)
        launcher.run(Launch(prepare, (ceil_div(warps_per_row, 4), runs), warps=4), *arguments)
        tiles = sum(ceil_div(segment.length, TILE) for segment in segments)
        launcher.run(Launch(solve, (spec.num_key_heads, tiles), warps=1), *arguments)
        launcher.run(scan, *arguments)
    if spec.mamba:
        finish_mamba()
    else:
        launcher.run(Launch(finish, (rows, 1), warps=8), inputs, values, spec.norm.weight, out, eps)
    return out


def _segment_fields(segments: Sequence[StateSegment]) -> list[int]:
    """List the fields of the `StateSegments` struct."""
    fields = [len(segments)]
    for segment in segments:
        fields += (
            segment.row,
            segment.length,
            -1 if segment.source is None else segment.source,
            segment.target,
        )
    return fields + [0] * 4 * (MAX_SEGMENTS - len(segments))


def _arrivals(launcher: Launcher, heads: int) -> Tensor:
    """Each launch leaves these counters at zero, so all layers share them and a graph need not clear them."""
    key = "delta arrivals", heads
    if key not in launcher.scratch:
        launcher.scratch[key] = torch.zeros(MAX_DECODE_ROWS, heads, dtype=torch.int32, device=launcher.device)
    counters: Tensor = launcher.scratch[key]
    return counters


@cache
def _plan_prefill(target: Target, shape: Shape) -> tuple[Program, Program, Launch, Program]:
    sizes = [warps for warps in SCAN_WARPS if shape.VALUE_DIM % (16 * warps) == 0]
    all_warps = shape.VALUE_HEADS * shape.VALUE_DIM // 16
    warps = next((warps for warps in sizes if all_warps <= warps * target.num_sms), sizes[-1])
    grid = shape.VALUE_DIM // (16 * warps), shape.VALUE_HEADS
    stages = SCAN_STAGES if target.has_async_copies else 2
    token_bytes = 4 * shape.KEY_DIM + 64 * warps + FACTORS_BYTES
    shared_bytes = stages * TILE * token_bytes
    if grid[0] * grid[1] <= target.num_sms:
        # A block claims over half of an SM's shared memory, so that no SM takes two of them.
        shared_bytes = max(shared_bytes, target.shared_share(2) + 16)
    scan = shape.program("delta_scan", MAX_SEGMENTS=MAX_SEGMENTS, SCAN_WARPS=warps, STAGES=stages)
    return (
        shape.program("delta_prepare", MAX_SEGMENTS=MAX_SEGMENTS, RUN=PREPARE_RUN),
        shape.program("delta_solve", MAX_SEGMENTS=MAX_SEGMENTS),
        Launch(scan, grid, 2 * warps, shared_bytes),
        shape.program("delta_finish"),
    )
