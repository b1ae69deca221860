"""Quantizers, for loading a plain checkpoint into fewer bits."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from moot.core.config import IsqType
from moot.quant.bits import pack_bits
from moot.quant.encoding import FP8, NVFP4, Q8_0
from moot.quant.tensor import QuantTensor

_E4M3_MAX = 448.0
_TINY = 1e-30
"""Stands in for a divisor of zero, whose dividends are zero too."""
_CHUNK_WEIGHTS = {"cpu": 2**18, "cuda": 2**24}
"""Weights quantized at once: they stay in a core's cache, or are enough to fill a GPU."""
_NVFP4_PEAKS = (6.0, 4.0, 6.5)
"""Where a group's largest weight may land. At 4 the gap between E2M1's last two values is left unused."""


def quantize(values: Tensor, kind: IsqType) -> QuantTensor:
    """Quantize [N, K] or [E, N, K], on its own device. An expert's result does not depend on the others."""
    return {"nvfp4": _nvfp4, "fp8": _fp8, "q8_0": _q8_0}[kind](values)


def quantized_bytes(shape: tuple[int, ...], kind: IsqType) -> int:
    """The size of what `quantize` returns."""
    encoding, tensor_scales = {
        "nvfp4": (NVFP4, math.prod(shape[:-2])),
        "fp8": (FP8, math.prod(shape[:-1])),
        "q8_0": (Q8_0, 0),
    }[kind]
    return encoding.nbytes(shape) + 4 * tensor_scales


def _q8_0(values: Tensor) -> QuantTensor:
    def encode(rows: Tensor) -> tuple[Tensor, Tensor]:
        groups = _groups(rows, 32)
        scale = (groups.abs().amax(-1, keepdim=True) / 127).half()
        codes = (groups / scale.float().clamp_min(_TINY)).round_().clamp_(-127, 127).to(torch.int8)
        return codes.view(torch.uint8).flatten(1)[:, : rows.shape[1]], scale[..., 0]

    codes, scale = _by_rows(encode, values)
    return QuantTensor(Q8_0, tuple(values.shape), codes, scale)


def _fp8(values: Tensor) -> QuantTensor:
    def encode(rows: Tensor) -> tuple[Tensor, Tensor]:
        scale = rows.abs().amax(-1, keepdim=True) / _E4M3_MAX
        return _to_e4m3(rows / scale.clamp_min(_TINY)).view(torch.uint8), scale

    codes, scale = _by_rows(encode, values)
    return QuantTensor(FP8, tuple(values.shape), codes, tensor_scale=scale[..., 0])


def _nvfp4(values: Tensor) -> QuantTensor:
    def encode(rows: Tensor, tensor_scale: Tensor) -> tuple[Tensor, Tensor]:
        groups = _groups(rows / tensor_scale.clamp_min(_TINY), 16)
        sizes = groups.abs()
        scale = _best_scale(sizes)
        sizes /= scale.float().clamp_min(_TINY)
        # E2M1 steps by 1/2 up to 2, by 1 up to 4 and by 2 up to 6, so the code is the least of three lines.
        codes = (sizes * 2).minimum(sizes + 2).minimum(sizes / 2 + 4).round_().clamp_max_(7)
        codes = codes.to(torch.uint8) | groups.signbit().view(torch.uint8) << 3
        return pack_bits(codes.flatten(1)[:, : rows.shape[1]], 4), scale[..., 0]

    flat = values.flatten(-2)
    peak = torch.maximum(flat.amax(-1, keepdim=True), -flat.amin(-1, keepdim=True)).float()
    tensor_scale = peak / (min(_NVFP4_PEAKS) * _E4M3_MAX)
    codes, scale = _by_rows(encode, values, tensor_scale.expand(values.shape[:-1])[..., None])
    return QuantTensor(NVFP4, tuple(values.shape), codes, scale, tensor_scale)


def _best_scale(sizes: Tensor) -> Tensor:
    """For each group of magnitudes, the E4M3 scale with the least squared error among the candidates."""
    peak = sizes.amax(-1, keepdim=True)
    best, least = torch.zeros_like(peak), torch.full_like(peak, torch.inf)
    for target in _NVFP4_PEAKS:
        scale = _to_e4m3(peak / target).float()
        scaled = sizes / scale.clamp_min(_TINY)
        error = _round_e2m1(scaled).mul_(scale).sub_(sizes).square_().sum(-1, keepdim=True)
        best, least = scale.where(error < least, best), error.minimum(least)
    return _to_e4m3(best)


def _round_e2m1(sizes: Tensor) -> Tensor:
    """In place. Adding 2^22 times the leading power of two leaves float32 one bit of the fraction."""
    power = sizes.clamp_max_(6).clamp_min(1).view(torch.int32).bitwise_and_(0x7F800000).view(torch.float32)
    return sizes.add_(power, alpha=2**22).sub_(power, alpha=2**22)


def _to_e4m3(values: Tensor) -> Tensor:
    return values.clamp(-_E4M3_MAX, _E4M3_MAX).to(torch.float8_e4m3fn)


def _groups(rows: Tensor, size: int) -> Tensor:
    return pad(rows, (0, -rows.shape[1] % size)).reshape(len(rows), -1, size)


def _by_rows(encode: Callable[..., tuple[Tensor, ...]], values: Tensor, *others: Tensor) -> list[Tensor]:
    """Apply `encode` to a few rows at a time, in float32, and to the same rows of `others`."""
    step = max(1, _CHUNK_WEIGHTS[values.device.type] // values.shape[-1])
    chunks = zip(*(tensor.flatten(0, -2).split(step) for tensor in (values, *others)), strict=True)
    results = [encode(rows.float(), *rest) for rows, *rest in chunks]
    return [torch.cat(parts).unflatten(0, values.shape[:-1]) for parts in zip(*results, strict=True)]
