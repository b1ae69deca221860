"""Launches the kernels that look up a token's n-grams, and add what they find to the residual streams."""

import torch
from torch import Tensor

from moot.kernels.cuda import mixing
from moot.kernels.cuda.sparse import packed_pages
from moot.kernels.cuda.target import Launch, Launcher, Program, packed
from moot.kernels.specs import NgramGateSpec, NgramHash
from moot.kernels.types import Batch, Cache, CodedArray, HostTable


def embed(launcher: Launcher, table: HostTable, hashes: NgramHash, batch: Batch) -> Tensor:
    tokens, heads, width = len(batch.slots), len(hashes.sizes), table.shape[1]
    out = batch.slots.new_empty(tokens, heads * width, dtype=torch.float32)
    launcher.run(
        Launch(Program.of("ngram_embed", BF16=0), (tokens, heads), warps=8),
        *map(_packed_array, (table.codes, table.scales, table.offsets)),
        *(
            hashes.multipliers,
            hashes.sizes,
            hashes.starts,
            batch.token_table,
            batch.slots,
            batch.positions,
            out,
        ),
        *(batch.token_table.stride(0), heads // (len(hashes.multipliers) - 1), hashes.end_of_text, width),
    )
    return out


def add(
    launcher: Launcher,
    dtype: torch.dtype,
    inputs: Tensor,
    values: Tensor,
    spec: NgramGateSpec,
    cache: Cache,
    batch: Batch,
) -> None:
    records = packed_pages(cache, batch)
    gate = mixing.plan("ngram_gate", dtype, len(values), values.shape[1], spec.streams)
    launcher.run(gate, records, inputs, spec.match_weight, values, float(spec.eps))
    convolve = mixing.plan("ngram_convolve", dtype, len(values), values.shape[1], spec.streams)._replace(
        grid=(len(values), spec.streams)
    )
    launcher.run(convolve, records, spec.conv, values, len(spec.conv), spec.dilation)


def _packed_array(array: CodedArray | None) -> bytes:
    if array is None:
        return packed(None, None, 0, 0, 0)
    return packed(array.data, array.values, array.data.shape[1], array.bits, array.span)
