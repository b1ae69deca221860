"""A packed weight matrix, or a stack of them with one per expert."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moot.quant.encoding import E2M1_VALUES, Code, Encoding


@dataclass(frozen=True)
class QuantTensor:
    """N rows (outputs) of K columns (inputs). In a stack, every tensor below gains a leading dimension E."""

    encoding: Encoding
    shape: tuple[int, ...]
    """(N, K) or (E, N, K)."""
    codes: Tensor
    """Plain: [N, K] in its own dtype. Else uint8 [N, ceil(K * bits / 8)], each row lowest bits first."""
    group_scale: Tensor | None = None
    """[ceil(N / group_rows), ceil(K / group_size)], in `encoding.scale_dtype`."""
    tensor_scale: Tensor | None = None
    """float32 [1], or [N] where rows differ: per channel, or after joining projections."""

    @classmethod
    def plain(cls, values: Tensor) -> "QuantTensor":
        return cls(Encoding.plain(values.dtype), tuple(values.shape), values)

    def dequantize(self) -> Tensor:
        """The weights in float32: the definition that every kernel is checked against."""
        rows, columns = self.shape[-2:]
        if self.encoding.code is Code.E2M1:
            nibbles = torch.stack([self.codes & 15, self.codes >> 4], -1).flatten(-2)[..., :columns]
            values = torch.tensor(E2M1_VALUES, device=self.codes.device)[nibbles.int()]
        elif self.encoding.code is Code.E4M3:
            values = self.codes.view(torch.float8_e4m3fn).float()
        elif self.encoding.code is Code.INT:
            values = self.codes.view(torch.int8).float()
        else:
            values = self.codes.float()
        if self.group_scale is not None and self.encoding.group_size:
            scale = self.group_scale.float().repeat_interleave(self.encoding.group_rows, -2)[..., :rows, :]
            values = values * scale.repeat_interleave(self.encoding.group_size, -1)[..., :columns]
        return values if self.tensor_scale is None else values * self.tensor_scale[..., None]
