"""Attention over the paged cache, a token at a time."""

import torch
from torch import Tensor

from moot.core.config import PAGE_TOKENS, pages_for
from moot.kernels.records import AttentionSpec, Batch, KVCache, Norm


def rms_norm(x: Tensor, norm: Norm | None) -> Tensor:
    return x if norm is None else x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight


def _rotate(x: Tensor, positions: Tensor, spec: AttentionSpec) -> Tensor:
    angles = positions[:, None, None].float() * spec.inv_freq
    cos, sin = angles.cos() * spec.rope_amplitude, angles.sin() * spec.rope_amplitude
    low, high = x.chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


def store(qkv: Tensor, spec: AttentionSpec, cache: KVCache, batch: Batch) -> None:
    k, v = qkv.unflatten(1, (-1, spec.head_dim))[:, spec.num_heads :].chunk(2, 1)
    kv = torch.stack([_rotate(rms_norm(k, spec.k_norm), batch.positions, spec), v], 2)
    pages = batch.page_table[batch.slots, batch.positions // PAGE_TOKENS]
    offsets = batch.positions % PAGE_TOKENS
    if cache.scales is not None:
        _, exponents = torch.frexp(kv.abs().amax(-1).clamp_min(2.0**-100))
        scales = torch.exp2(exponents - 8.0)
        cache.scales[pages, :, :, offsets] = scales
        kv = kv / scales[..., None]
    cache.data[pages, :, :, offsets] = kv.to(cache.data.dtype)


def _load(cache: KVCache, pages: Tensor, length: int) -> Tensor:
    """One sequence's keys and values: [2, kv_heads, length, head_dim]."""
    pages = pages[: pages_for(length)]
    kv = cache.data[pages].float()
    if cache.scales is not None:
        kv = kv * cache.scales[pages][..., None]
    return kv.permute(2, 1, 0, 3, 4).flatten(2, 3)[:, :, :length]


def attend(qkv: Tensor, spec: AttentionSpec, cache: KVCache, batch: Batch) -> Tensor:
    store(qkv, spec, cache, batch)
    q = qkv.unflatten(1, (-1, spec.head_dim))[:, : spec.num_heads]
    q = _rotate(rms_norm(q, spec.q_norm), batch.positions, spec).unflatten(1, (spec.num_kv_heads, -1))

    out = torch.empty_like(q)
    for slot in batch.slots.unique().tolist():
        rows = (batch.slots == slot).nonzero().flatten().tolist()
        positions = batch.positions[rows].tolist()
        keys, values = _load(cache, batch.page_table[slot], positions[-1] + 1)
        for row, position in zip(rows, positions, strict=True):
            scores = q[row] @ keys[:, : position + 1].mT * spec.softmax_scale
            out[row] = scores.softmax(-1) @ values[:, : position + 1]
    return out.flatten(1)
