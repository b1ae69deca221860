"""Bit fields of GGUF's blocks. The first dimension of every tensor here counts blocks."""

import torch
from torch import Tensor

Parts = dict[str, Tensor]
"""Tensors of a `QuantTensor`, under their names there."""


def fields(data: Tensor, bits: int, run: int = 1) -> Tensor:
    """A byte for each field of `bits`. Each run of bytes yields its lowest fields, then its next, and so on."""
    runs = data.unflatten(1, (-1, run))
    return torch.stack([(runs >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], 2).flatten(1)


def viewed(data: Tensor, dtype: torch.dtype) -> Tensor:
    """Bytes as a wider type. They are copied, since a block's fields are not aligned."""
    return data.flatten().clone().view(dtype).view(len(data), -1)


def halves(data: Tensor) -> Tensor:
    return viewed(data, torch.float16)


def centred(levels: Tensor, bits: int) -> Tensor:
    """Unsigned levels less the middle one, as int8."""
    return levels.view(torch.int8) - 2 ** (bits - 1)
