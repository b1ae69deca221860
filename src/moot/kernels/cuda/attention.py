"""Launches attention: split over the context for generated tokens, tiled for prompts."""

import math

import torch
from torch import Tensor

from moot.core.config import PAGE_TOKENS
from moot.core.errors import CheckpointError
from moot.kernels.cuda.target import Argument, Launch, Machine, Program
from moot.kernels.records import AttentionSpec, Batch, KVCache, Role
from moot.quant.encoding import ceil_div

DECODE_WARPS = 8
DECODE_BLOCKS_PER_SM = 2
DECODE_RING_BYTES = 160 << 10
"""Of an SM, at most. The rest lets the kernels before and after overlap with this one."""
MIN_SPLIT_PAGES = 16


def padded_head_dim(head_dim: int) -> int:
    return max(64, 1 << (head_dim - 1).bit_length())


class Attention:
    def __init__(self, machine: Machine, dtype: torch.dtype) -> None:
        self._machine, self._dtype = machine, dtype

    def __call__(self, qkv: Tensor, spec: AttentionSpec, cache: KVCache, batch: Batch) -> Tensor:
        width, columns = cache.data.shape[-1], spec.num_heads * spec.head_dim
        if width > 256:
            raise CheckpointError(
                f"the GPU kernels take heads up to 256 wide, not {spec.head_dim}; pass --device cpu"
            )
        defines = {
            "BF16": int(self._dtype == torch.bfloat16),
            "FP8": int(cache.scales is not None),
            "HEADS": spec.num_heads,
            "KV_HEADS": spec.num_kv_heads,
            "HEAD_DIM": spec.head_dim,
            "WIDTH": width,
        }
        make = qkv.new_zeros if columns % 64 else qkv.new_empty
        out = make(qkv.shape[0], 64 * ceil_div(columns, 64), dtype=self._dtype)
        q_norm, k_norm = spec.q_norm, spec.k_norm
        norms = (
            (q_norm.weight, k_norm.weight, q_norm.eps, k_norm.eps)
            if q_norm and k_norm
            else (None, None, 0.0, 0.0)
        )
        inputs: tuple[Argument, ...] = (
            qkv,
            *(spec.inv_freq, *norms, float(spec.rope_amplitude)),
            *(cache.data, cache.scales),
            *(batch.slots, batch.positions, batch.page_table, batch.page_table.stride(0), qkv.shape[0]),
        )
        run = self._prefill if batch.role is Role.PROMPT else self._decode
        run(inputs, defines, spec, cache, batch, out)
        return out

    def _decode(
        self,
        inputs: tuple[Argument, ...],
        defines: dict[str, int],
        spec: AttentionSpec,
        cache: KVCache,
        batch: Batch,
        out: Tensor,
    ) -> None:
        target, width, size = self._machine.target, defines["WIDTH"], cache.data.element_size()
        buffer_bytes = PAGE_TOKENS * (2 * width * size + 32 * size + 16) + 128
        room = min(
            DECODE_RING_BYTES // DECODE_BLOCKS_PER_SM, target.shared_share(DECODE_BLOCKS_PER_SM) - 6144
        )
        warps = min(DECODE_WARPS, room // buffer_bytes)
        stages = min(4, room // (warps * buffer_bytes))
        # One long sequence has an item for every block.
        blocks = DECODE_BLOCKS_PER_SM * target.num_sms
        units = spec.num_kv_heads * ceil_div(spec.num_heads // spec.num_kv_heads, 8)
        splits = {"MAX_SPLITS": min(96, max(1, blocks // units)), "MIN_SPLIT_PAGES": MIN_SPLIT_PAGES}

        log_sums = out.new_empty(out.shape[0], spec.num_heads, splits["MAX_SPLITS"], dtype=torch.float32)
        means = log_sums.new_empty(*log_sums.shape, width)
        program = Program.of("decode_attention", **defines, **splits, WARPS=warps, STAGES=stages)
        launch = Launch(program, (blocks, 1), warps, warps * stages * buffer_bytes)
        self._machine.run(launch, *inputs, means, log_sums, spec.softmax_scale / math.log(2))
        launch = Launch(Program.of("decode_merge", **defines, **splits), (spec.num_heads, out.shape[0]), 8)
        self._machine.run(launch, means, log_sums, batch.positions, out)

    def _prefill(
        self,
        inputs: tuple[Argument, ...],
        defines: dict[str, int],
        spec: AttentionSpec,
        cache: KVCache,
        batch: Batch,
        out: Tensor,
    ) -> None:
        machine, width = self._machine, defines["WIDTH"]
        queries = out.new_empty(out.shape[0], spec.num_heads, width)
        machine.run(Launch(Program.of("prefill_store", **defines), (out.shape[0], 1), 4), *inputs, queries)

        keys = 128 if machine.target.arch == 90 and width <= 128 else 64
        while 12 * keys * width > machine.target.shared_bytes:
            keys //= 2
        program = Program.of("prefill_attention", **defines | {"FP8": 0}, KEYS=keys)
        for span in batch.spans:
            data, pages = cache.data, batch.page_table[span.slot]
            if cache.scales is not None:
                count = ceil_div(span.position + span.length, PAGE_TOKENS)
                # Sized in steps, so that a growing prompt reuses the allocator's blocks.
                data = out.new_empty(min(1 << count.bit_length(), max(count, len(pages))), *data.shape[1:])
                launch = Launch(Program.of("prefill_widen", **defines), (count, 1), 8)
                machine.run(launch, cache.data, cache.scales, pages, data)
            tiles = ceil_div(span.length * spec.num_heads // spec.num_kv_heads, 128)
            machine.run(
                Launch(program, (spec.num_kv_heads, tiles), 8, 12 * keys * width),
                *(queries[span.row], data, pages if cache.scales is None else None, out[span.row]),
                *(span.position, span.length, spec.softmax_scale / math.log(2)),
            )
