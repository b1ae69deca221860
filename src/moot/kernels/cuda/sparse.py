"""Launches the indexer, which takes four kernels, and sparse attention, which takes three."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from moot.core.config import PAGE_TOKENS
from moot.core.plan import MAX_DECODE_ROWS
from moot.kernels.cuda.packing import new_inputs
from moot.kernels.cuda.target import Launch, Launcher, Program, packed
from moot.kernels.specs import SCORES_PER_TOKEN, AttentionSpec, Norm, SparseAttentionSpec
from moot.kernels.types import Batch, Cache, Phase
from moot.quant.encoding import ceil_div

DECODE_SPLIT_TOKENS = 64
"""A warp attends to this many tokens in decode. Prefill has rows enough to fill the GPU without splits."""
SCORED_ROWS = {Phase.DECODE: 4, Phase.PREFILL: 32}
"""A warp scores its groups for this many rows, and reads their keys once if the rows share a sequence."""
SCORED_GROUPS = 128
"""A block of index_score.cu takes this many groups at a time."""
SELECT_WARPS = {Phase.DECODE: 32, Phase.PREFILL: 8}


class Shape(NamedTuple):
    """The compile-time constants of sparse.cuh."""

    BF16: int
    INT8: int
    HEADS: int
    KV_HEADS: int
    HEAD_DIM: int
    INDEX_HEADS: int
    INDEX_DIM: int
    GROUP_TOKENS: int
    BUDGET: int

    @classmethod
    def of(cls, spec: SparseAttentionSpec, cache: Cache, dtype: torch.dtype) -> "Shape":
        spec.check_kernel_limits()
        heads, indexer = spec.attention, spec.indexer
        return cls(
            int(dtype == torch.bfloat16),
            int(cache.scales is not None),
            *(heads.num_heads, heads.num_kv_heads, heads.head_dim),
            *(indexer.num_heads, indexer.head_dim, indexer.group_tokens, indexer.budget),
        )

    def plan(self, name: str, grid: tuple[int, int], warps: int, **defines: int) -> Launch:
        return Launch(Program.of(name, **self._asdict(), **defines), grid, warps)


def choose_groups(
    launcher: Launcher,
    dtype: torch.dtype,
    inputs: Tensor,
    spec: SparseAttentionSpec,
    cache: Cache,
    batch: Batch,
) -> Tensor:
    shape, indexer, rows = Shape.of(spec, cache, dtype), spec.indexer, len(inputs)
    pages, rope = packed_pages(cache, batch), _packed_rope(spec.attention)
    queries = inputs.new_empty(rows, indexer.num_heads, indexer.head_dim, dtype=dtype)
    store = shape.plan("index_store", (rows, 1), 8)
    launcher.run(store, pages, rope, _rope_positions(batch), _packed_norm(indexer.q_norm), inputs, queries)
    launcher.run(shape.plan("index_pool", (rows, 1), 1), pages, rope, _packed_norm(indexer.k_norm))

    # A graph replays a decode pass at any position, so there the page table's length is the only bound.
    ends = [span.position + span.length for span in batch.spans] or [batch.page_table.shape[1] * PAGE_TOKENS]
    stride = SCORED_GROUPS * ceil_div(max(ends), indexer.group_tokens * SCORED_GROUPS)
    at_once = min(rows, max(MAX_DECODE_ROWS, rows * SCORES_PER_TOKEN // stride))
    scores = inputs.new_empty(at_once, stride)
    groups = batch.slots.new_empty(rows, indexer.budget + 1)
    rows_each, warps = SCORED_ROWS[batch.phase], SELECT_WARPS[batch.phase]
    for first in range(0, rows, at_once):
        count = min(at_once, rows - first)
        runs = ceil_div(count, rows_each)
        blocks = min(stride // SCORED_GROUPS, ceil_div(8 * launcher.target.num_sms, runs))
        score = shape.plan("index_score", (blocks, runs), 4)
        launcher.run(score, pages, queries, scores, first, count, rows_each, stride)
        select = shape.plan("index_select", (count, 1), warps, WARPS=warps)
        launcher.run(select, pages, scores, groups, first, stride)
    return groups


def attend(
    launcher: Launcher,
    dtype: torch.dtype,
    inputs: Tensor,
    groups: Tensor,
    spec: SparseAttentionSpec,
    cache: Cache,
    batch: Batch,
) -> Tensor:
    shape, heads, rows = Shape.of(spec, cache, dtype), spec.attention, len(inputs)
    assert heads.q_norm and heads.k_norm
    pages = packed_pages(cache, batch)
    queries = inputs.new_empty(
        rows, heads.num_heads, heads.head_dim, dtype=torch.int8 if shape.INT8 else dtype
    )
    query_scales = inputs.new_empty(rows, heads.num_heads, dtype=torch.bfloat16) if shape.INT8 else None
    encoded = queries, query_scales, cache.scales
    launcher.run(
        shape.plan("sparse_store", (rows, ceil_div(heads.num_heads + 2 * heads.num_kv_heads, 4)), 4),
        *(pages, _packed_rope(heads), _rope_positions(batch)),
        *(_packed_norm(heads.q_norm), _packed_norm(heads.k_norm), heads.key_balance, inputs, *encoded),
    )

    is_prefill = batch.phase is Phase.PREFILL
    most_seen = (spec.indexer.budget + 1) * spec.indexer.group_tokens
    split_tokens = most_seen if is_prefill else DECODE_SPLIT_TOKENS
    splits = ceil_div(most_seen, split_tokens)
    sums = inputs.new_empty(rows, heads.num_heads, splits, heads.head_dim)
    softmaxes = inputs.new_empty(rows, heads.num_heads, splits, 2)
    launcher.run(
        shape.plan("sparse_attention", (rows, heads.num_kv_heads * splits), 1),
        *(
            pages,
            groups,
            *encoded,
            sums,
            softmaxes,
            splits,
            split_tokens,
            heads.softmax_scale * math.log2(math.e),
        ),
    )

    width = heads.num_heads * heads.head_dim
    out = new_inputs(inputs, width, dtype)
    block_columns = 512 if shape.INT8 or splits == 1 else 256
    merge = shape.plan("sparse_merge", (rows, ceil_div(width, block_columns)), 4, SPLITS=splits)
    launcher.run(merge, pages, inputs, sums, softmaxes, out, split_tokens, is_prefill)
    return out


def packed_pages(cache: Cache, batch: Batch) -> bytes:
    """Packs `Rows` of cached.cuh, and then the cache's address."""
    table = batch.page_table
    return packed(batch.slots, batch.positions, table, table.stride(0), len(batch.slots), cache.data)


def _packed_rope(spec: AttentionSpec) -> bytes:
    return packed(spec.inv_freq, spec.rope_axes, len(spec.inv_freq), float(spec.rope_amplitude))


def _rope_positions(batch: Batch) -> bytes:
    if batch.rope_positions is None:
        return packed(batch.positions, 0)
    return packed(batch.rope_positions, len(batch.slots))


def _packed_norm(norm: Norm) -> bytes:
    return packed(norm.weight, float(norm.eps))
