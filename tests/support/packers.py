"""AWQ and GPTQ, written a field at a time.

Their makers' libraries are too heavy to be test dependencies. `tests/checkpoint/test_makers.py` holds the
readers to what those libraries wrote and decoded, and these writers supply whole models.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


def activation_order(weight: Tensor, group_size: int, shared: bool) -> Tensor:
    """Each column's group. If `shared`, it is the same for every matrix of this width."""
    columns = weight.shape[1]
    generator = torch.Generator().manual_seed(columns)
    importance = torch.rand(columns, generator=generator) if shared else weight[0].abs()
    return (importance.argsort(stable=True).argsort() // group_size).int()


def round_to_nearest(weight: Tensor, bits: int, group_index: Tensor, symmetric: bool) -> tuple[Tensor, ...]:
    """Codes [N, K], float16 scales and zero points [N, groups], and the weights that they stand for."""
    top, groups = 2**bits - 1, [weight[:, group_index == group] for group in group_index.unique()]
    low = torch.stack([group.amin(1).clamp_max(0) for group in groups], 1)
    high = torch.stack([group.amax(1).clamp_min(0) for group in groups], 1)
    scales = ((2 * high.maximum(-low) if symmetric else high - low) / top).half()
    zeros = torch.full_like(low, (top + 1) / 2) if symmetric else (-low / scales).round().clamp(0, top)
    step, zero = scales[:, group_index].float(), zeros[:, group_index]
    codes = (weight / step + zero).round().clamp(0, top)
    return codes.long(), scales, zeros.long(), (codes - zero) * step


def _words(fields: Tensor, order: list[int] | range) -> Tensor:
    """Along each row. `order` lists the members of a word from its lowest bits."""
    bits = 32 // len(order)
    return sum(fields[:, member :: len(order)] << place * bits for place, member in enumerate(order)).int()


@dataclass(frozen=True)
class Awq:
    group_size: int

    def settings(self) -> dict[str, Any]:
        return {"quant_method": "awq", "version": "gemm", "bits": 4, "group_size": self.group_size}

    def __call__(self, weight):
        group_index, order = torch.arange(weight.shape[1]) // self.group_size, [0, 2, 4, 6, 1, 3, 5, 7]
        codes, scales, zeros, values = round_to_nearest(weight, 4, group_index, symmetric=False)
        return {
            "qweight": _words(codes.T, order),
            "qzeros": _words(zeros.T, order),
            "scales": scales.T,
        }, values


@dataclass(frozen=True)
class Gptq:
    bits: int
    group_size: int
    sym: bool
    desc_act: bool = False
    checkpoint_format: str = "gptq"
    shared_order: bool = False

    def settings(self) -> dict[str, Any]:
        keys = ("bits", "group_size", "sym", "desc_act", "checkpoint_format")
        return {"quant_method": "gptq"} | {key: getattr(self, key) for key in keys}

    def __call__(self, weight):
        size = weight.shape[1] if self.group_size == -1 else self.group_size
        group_index, order = (torch.arange(weight.shape[1]) // size).int(), range(32 // self.bits)
        if self.desc_act:
            group_index = activation_order(weight, size, self.shared_order)
        codes, scales, zeros, values = round_to_nearest(weight, self.bits, group_index, self.sym)
        qweight, qzeros = (
            _words(codes, order).T,
            _words(zeros.T - int(self.checkpoint_format == "gptq"), order),
        )
        return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T, "g_idx": group_index}, values
