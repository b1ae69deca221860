"""How a weight's bits become numbers: `w = tensor_scale * group_scale * code(q) - group_offset`."""

from dataclasses import dataclass
from enum import Enum

import torch


class Code(Enum):
    """What the stored bits of one weight mean."""

    F32 = "f32"
    F16 = "f16"
    BF16 = "bf16"
    E4M3 = "e4m3"
    E2M1 = "e2m1"
    INT = "int"
    """Two's complement, of 2 to 8 bits."""


PLAIN_CODES = {torch.float32: Code.F32, torch.float16: Code.F16, torch.bfloat16: Code.BF16}
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0)


@dataclass(frozen=True)
class Encoding:
    code: Code
    bits: int
    group_size: int | None = None
    """Columns that share a group scale; None if there are no group scales."""
    scale_dtype: torch.dtype | None = None
    group_rows: int = 1
    """Rows that share a group scale, as in FP8's 128 x 128 blocks."""
    super_size: int | None = None
    """Two-level scales: columns over which one float16 multiplies the group scales, and one the offsets."""
    has_offset: bool = False

    @classmethod
    def plain(cls, dtype: torch.dtype) -> "Encoding":
        return cls(PLAIN_CODES[dtype], 8 * dtype.itemsize)

    @property
    def is_plain(self) -> bool:
        return self.code in PLAIN_CODES.values()

    def __str__(self) -> str:
        name = f"int{self.bits}" if self.code is Code.INT else self.code.value
        if self.group_size is None:
            return name
        scale = str(self.scale_dtype).removeprefix("torch.")
        return f"{name} with a {scale} scale per {self.group_rows}x{self.group_size}"


NVFP4 = Encoding(Code.E2M1, 4, group_size=16, scale_dtype=torch.float8_e4m3fn)
FP8 = Encoding(Code.E4M3, 8)
"""Scaled per tensor or per channel, which are both a `tensor_scale`."""
Q8_0 = Encoding(Code.INT, 8, group_size=32, scale_dtype=torch.float16)
