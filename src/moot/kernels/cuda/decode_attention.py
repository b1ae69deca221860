"""Sizes decode attention. Nothing that decides a bit depends on the pass."""

from functools import cache
from itertools import product
from typing import NamedTuple

from moot.core.config import PAGE_TOKENS
from moot.core.errors import ConfigError
from moot.core.plan import MAX_DECODE_ROWS
from moot.kernels.cuda.heads import Heads
from moot.kernels.cuda.prefill_attention import size_pipeline
from moot.kernels.cuda.target import Launch, Target
from moot.kernels.types import LONG_RUN_ROWS
from moot.quant.encoding import ceil_div

WARPS = 8
MAX_SLOTS = 8
MAX_SLOT_BYTES = 32 << 10
"""A slot of the ring holds a stripe's keys or its values."""
MAX_ITEMS = MAX_DECODE_ROWS + 2
"""No row has more items than there are blocks. Long and short items may each round a block's share up."""
ITEMS_BYTES = 16 * (MAX_ITEMS + 1)
STORE_WARPS = 16
"""The few rows of a decode pass are encoded by many warps each."""
MANY_ROWS = 16
"""A pass with more rows merges its splits in smaller blocks."""
NEIGHBOUR_BYTES = 1152
"""The projection before attention takes this much more than half of an SM, and a block must fit beside it."""


class DecodePlan(NamedTuple):
    store: Launch | None
    """If set, this encodes the pass's heads first, and `attend` is the warp-specialized kernel."""
    attend: Launch
    merge: Launch
    max_splits: int


class Layout(NamedTuple):
    """Says how a block divides its shared memory. The sizes are those of the kernel's `Memory`."""

    heads: Heads
    key_tiles: int
    """A stripe has this many tiles of keys, each of which gives a query 64 bytes of weights."""
    query_tiles: int
    slots: int

    @property
    def stripe(self) -> int:
        return self.key_tiles * (64 if self.heads.INT8 else 32)

    @property
    def slot_bytes(self) -> int:
        return self.stripe * self.heads.row_bytes

    @property
    def nbytes(self) -> int:
        queries = 16 * self.heads.row_bytes
        weights = 1024 * self.key_tiles
        operands = max(queries, weights) if self.heads.WIDTH <= 128 else queries + weights
        query_tile = operands + 128 * self.key_tiles + 64
        raw_scales = self.slots // 2 * 4 * self.stripe if self.heads.INT8 else 0
        ring = self.slots * self.slot_bytes + raw_scales
        return ring + ITEMS_BYTES + self.query_tiles * query_tile + 12 * self.stripe


@cache
def plan(target: Target, heads: Heads, rows: int, long_runs: bool) -> DecodePlan:
    blocks_per_sm, layout = _choose_layout(target, heads)
    parts = ceil_div(heads.group, 16 * layout.query_tiles)
    units = heads.KV_HEADS * parts

    # One long request has an item for every SM. With short stripes, one block cannot keep an SM busy.
    busy_blocks = target.num_sms if layout.slot_bytes == MAX_SLOT_BYTES else blocks_per_sm * target.num_sms
    busy_blocks = max(busy_blocks, units)
    max_splits = busy_blocks // units
    if heads.WINDOW:
        max_splits = min(max_splits, ceil_div(heads.WINDOW + PAGE_TOKENS, layout.stripe) + 1)
    splits = {"STRIPE": layout.stripe, "MAX_SPLITS": max_splits}
    dealing = {**splits, "PARTS": parts, "MAX_ITEMS": MAX_ITEMS, "SMS": target.num_sms}
    merge_grid = heads.HEADS * ceil_div(heads.WIDTH, 128), rows
    merge_warps = 2 if rows > MANY_ROWS else 8
    merge = Launch(heads.program("decode_merge", **splits, WARPS=merge_warps), merge_grid, merge_warps)

    has_wgmma_form = target.arch == 90 and heads.INT8 and parts == 1 and layout.key_tiles > 1
    if has_wgmma_form and long_runs and rows >= LONG_RUN_ROWS:
        stages, pipeline_bytes = size_pipeline(heads, query_warps=8)
        sizes = {"RUN_ROWS": 128 // heads.group, "QUERY_WARPS": 8, "STAGES": stages}
        program = heads.program("decode_attention_ws", **dealing, **sizes)
        store = Launch(heads.program("prefill_store", WARPS=STORE_WARPS), (rows, 1), STORE_WARPS)
        attend = Launch(program, (busy_blocks, 1), 12, pipeline_bytes + ITEMS_BYTES)
        return DecodePlan(store, attend, merge, max_splits)

    unit_heads = ceil_div(heads.group, parts)
    run_rows = 1 if rows == 1 else 16 * layout.query_tiles // unit_heads
    layout = layout._replace(query_tiles=ceil_div(run_rows * unit_heads, 16))
    sizes = {"RUN_ROWS": run_rows, "SLOTS": layout.slots, "BLOCKS_PER_SM": blocks_per_sm}
    program = heads.program("decode_attention", **dealing, **sizes)
    blocks = busy_blocks if rows == 1 else max(busy_blocks, blocks_per_sm * target.num_sms)
    return DecodePlan(None, Launch(program, (blocks, 1), WARPS, layout.nbytes), merge, max_splits)


def _choose_layout(target: Target, heads: Heads) -> tuple[int, Layout]:
    """Return the blocks on an SM, and their layout.

    In order, this wants two blocks, a third slot, long stripes, many queries, and then further slots.
    """
    least_slots = 3 if target.has_async_copies else 2
    most_slots = MAX_SLOTS if target.has_async_copies else 2
    most_query_tiles = min(4, 512 // heads.WIDTH)  # a thread has registers for no more sums
    for blocks_per_sm, slots in ((2, least_slots), (1, least_slots), (1, 2)):
        room = target.shared_share(blocks_per_sm) - NEIGHBOUR_BYTES
        for key_tiles, query_tiles in product((4, 2, 1), range(most_query_tiles, 0, -1)):
            layouts = [Layout(heads, key_tiles, query_tiles, n) for n in range(slots, most_slots + 1)]
            fitting = [layout for layout in layouts if layout.nbytes <= room]
            if fitting and key_tiles * query_tiles <= WARPS and fitting[0].slot_bytes <= MAX_SLOT_BYTES:
                return blocks_per_sm, fitting[-1]
    raise ConfigError(
        f"this GPU has too little shared memory for heads {heads.HEAD_DIM} wide; pass --device cpu"
    )
