"""Brings a weight's group scales and offsets into one of the forms of `Scales` in source/weights.cuh."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from moot.kernels.cuda.codes import Unpacker
from moot.quant import Code, QuantTensor
from moot.quant.encoding import ceil_div


class Scales(NamedTuple):
    form: str
    groups: int
    """In a step of 64 columns."""
    parts: tuple[Tensor, ...] = ()
    """The scales and any offsets, each [..., row, group]."""
    supers: tuple[Tensor, ...] = ()
    """Their upper level, each [..., row, 256 columns]."""
    exponents: Tensor | None = None
    """The power of two that each row's scales gave up, to fit 16 bits."""


def convert_scales(weight: QuantTensor, code: Unpacker, dtype: torch.dtype) -> Scales:
    encoding, (rows, columns) = weight.encoding, weight.shape[-2:]
    if not (size := encoding.group_size):
        return Scales("NO_SCALES", 0)
    width = math.gcd(size, 64)

    def spread(grid: Tensor) -> Tensor:
        """A value for each row and each `width` columns."""
        if size > width:
            grid = grid.repeat_interleave(size // width, -1)
        if encoding.group_rows > 1:
            grid = grid.repeat_interleave(encoding.group_rows, -2)
        return grid[..., :rows, : ceil_div(columns, width)]

    groups = [grid for grid in (weight.group_scale, weight.group_offset) if grid is not None]
    if encoding.code is Code.E2M1 and encoding.scale_dtype == torch.float8_e4m3fn:
        return Scales("E4M3_SCALES", 64 // width, (spread(groups[0]),))

    if weight.super_scale is not None:
        form = "OFFSET_LEVELS" if encoding.has_offset else "LEVELS"
        if encoding.small_levels and encoding.has_offset:
            form, groups = "OFFSET_NIBBLES", [groups[0] | groups[1] << 4]
        offset = weight.super_scale if weight.super_offset is None else weight.super_offset
        supers, exponents = _normalise(weight.super_scale.float(), offset.float())
        narrowed = tuple((grid * 256).half() for grid in supers)  # so that a level times one is below 2^15
        return Scales(form, 64 // width, tuple(map(spread, groups)), narrowed, exponents + 7)

    scale, *offsets = (spread(grid.float()) for grid in groups)
    middles = (
        scale / 2 - offset / 2**code.bits for offset in offsets
    )  # the middle code's value, over 2^bits
    (scale, *offsets), exponents = _normalise(scale, *middles)
    parts = (scale * 2.0**code.shift, *(middle * (2**code.bits / code.gain) for middle in offsets))
    form = "OFFSET_HALVES" if offsets else "HALVES"
    return Scales(form, 64 // width, tuple(part.to(dtype) for part in parts), (), exponents)


def _normalise(*grids: Tensor) -> tuple[list[Tensor], Tensor]:
    """Each row of the grids, divided by the one power of two that brings all below 1; and its exponent."""
    largest = torch.stack([grid.abs().amax(-1) for grid in grids]).amax(0)
    _, exponents = torch.frexp(largest.clamp_min(2.0**-100))
    return [torch.ldexp(grid, -exponents[..., None]) for grid in grids], exponents
