"""Codes of 1 to 8 bits, packed along the last dimension with the lowest bits first."""

from functools import reduce

import torch
from torch import Tensor
from torch.nn.functional import pad


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """uint8 [..., K] to uint8 [..., ceil(K * bits / 8)], keeping the low `bits` of each."""
    if 8 % bits:
        return pack_bits(unpack_bits(codes[..., None], 1, bits).flatten(-2), 1)
    per_byte = 8 // bits
    fields = pad(codes & (2**bits - 1), (0, -codes.shape[-1] % per_byte))
    return reduce(torch.bitwise_or, (fields[..., i::per_byte] << i * bits for i in range(per_byte)))


def unpack_bits(packed: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes of each row, as uint8."""
    if 8 % bits:
        return pack_bits(unpack_bits(packed, 1, count * bits).unflatten(-1, (count, bits)), 1)[..., 0]
    fields = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return torch.stack(fields, -1).flatten(-2)[..., :count]
