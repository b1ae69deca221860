"""Lays a `QuantTensor` out as the records that source/weights.cuh describes and decodes."""

import math
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from moot.core.errors import CheckpointError
from moot.kernels.records import Matrix
from moot.quant import Code, QuantTensor
from moot.quant.encoding import ceil_div

TILE_ROWS, BAND_ROWS, STEP_COLUMNS = 16, 64, 64
WEIGHTS_AT_ONCE = 1 << 26
"""Bounds the temporaries of packing a large matrix."""


@dataclass(frozen=True)
class CodeLayout:
    name: str
    """The decoder in weights.cuh."""
    bits: int
    shift: tuple[int, int] = (0, 0)
    """Its SHIFT, under float16 and under bfloat16."""
    places: tuple[tuple[int, ...], ...] = ()
    """Where a 16-bit half of a word keeps each bit of its codes, lowest first. The low half has the even
    columns, and the high half the odd ones."""


PLAIN = CodeLayout("Plain", 16)
LAYOUTS = {
    (Code.E2M1, 4): CodeLayout(
        "E2M1", 4, (14, 126), ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (14, 10, 11, 13))
    ),
    (Code.E4M3, 8): CodeLayout(
        "E4M3", 8, (8, 120), ((4, 5, 6, 7, 8, 9, 10, 15), (0, 1, 2, 3, 12, 13, 14, 11))
    ),
    (Code.INT, 8): CodeLayout("Int8", 8, (0, 0), (tuple(range(8)), tuple(range(8, 16)))),
}


class Tiling(NamedTuple):
    """All that a launch depends on, of a matrix or of each in a stack."""

    encoding: str
    """The C++ type that decodes the records."""
    record_bytes: int
    rows: int
    steps: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.steps

    @property
    def bands(self) -> int:
        return ceil_div(self.rows, BAND_ROWS)

    @property
    def tiles(self) -> int:
        return self.bands * BAND_ROWS // TILE_ROWS


@dataclass(frozen=True)
class TiledMatrix(Matrix):
    tiling: Tiling
    records: Tensor
    row_scale: Tensor
    bias: Tensor | None

    @property
    def pointers(self) -> tuple[Tensor, Tensor, Tensor | None]:
        return self.records, self.row_scale, self.bias


def tiled(matrix: Matrix) -> TiledMatrix:
    assert isinstance(matrix, TiledMatrix)
    return matrix


def pack(weight: QuantTensor, bias: Tensor | None, dtype: torch.dtype) -> TiledMatrix:
    encoding, (rows, columns) = weight.encoding, weight.shape[-2:]
    layout = PLAIN if encoding.is_plain else LAYOUTS.get((encoding.code, encoding.bits))
    if layout is None or encoding.has_offset or encoding.super_size or (encoding.group_size or 16) % 16:
        raise CheckpointError(f"the GPU kernels cannot decode {encoding}; use a checkpoint in another format")
    bands, steps = ceil_div(rows, BAND_ROWS), ceil_div(columns, STEP_COLUMNS)
    padded_rows = BAND_ROWS * bands

    def flat(grid: Tensor, width: int) -> Tensor:
        """Rows of bytes, padded with zeros, expert after expert."""
        grid = grid.contiguous().view(torch.uint8)
        margins = (0, width - grid.shape[-1], 0, padded_rows - rows)
        return (pad(grid, margins) if any(margins) else grid).view(-1, width)

    row_scale = torch.ones(weight.shape[:-1], device=weight.codes.device)
    if weight.tensor_scale is not None:
        row_scale *= weight.tensor_scale
    codes = flat(weight.codes.to(dtype) if encoding.is_plain else weight.codes, 8 * layout.bits * steps)
    groups = STEP_COLUMNS // math.gcd(encoding.group_size, STEP_COLUMNS) if encoding.group_size else 0
    byte_scales = encoding.code is Code.E2M1 and encoding.scale_dtype == torch.float8_e4m3fn
    scale_bytes = 1 if byte_scales else 2
    record_bytes = 128 * layout.bits + TILE_ROWS * groups * scale_bytes

    records = codes.new_empty(len(codes) // TILE_ROWS, steps, record_bytes)
    tiles_at_once = ceil_div(WEIGHTS_AT_ONCE, TILE_ROWS * STEP_COLUMNS * steps)
    for part, out in zip(codes.split(TILE_ROWS * tiles_at_once), records.split(tiles_at_once), strict=True):
        out.view(torch.int32)[..., : 32 * layout.bits] = _tile_codes(part, layout)
    if groups:
        scales = _scale_per_group(weight, STEP_COLUMNS // groups)
        if not byte_scales:
            scales, exponents = _narrow_scales(scales, layout.shift[dtype == torch.bfloat16], dtype)
            row_scale = torch.ldexp(row_scale, exponents)
        grid = flat(scales, steps * groups * scale_bytes).view(-1, 8, 2, steps, groups, scale_bytes)
        records[..., 128 * layout.bits :] = grid.permute(0, 3, 1, 4, 2, 5).flatten(2)

    row_scale = pad(row_scale, (0, padded_rows - rows))
    bias = None if bias is None else pad(bias, (0, padded_rows - rows))
    nbytes = sum(part.nbytes for part in (records, row_scale, bias) if part is not None)
    decoder = f"Encoding<{layout.name}, {groups}, {str(byte_scales).lower()}>"
    return TiledMatrix(
        weight.shape, nbytes, Tiling(decoder, record_bytes, rows, steps), records, row_scale, bias
    )


def _tile_codes(codes: Tensor, layout: CodeLayout) -> Tensor:
    """From rows of bytes to int32 [tile, step, word of the record]."""
    words = codes.view(torch.int32)
    if layout.places:
        low, high = _bit_moves(layout, codes.device)
        words = low[words & 0xFFFF] | high[(words >> 16) & 0xFFFF]
    tiles, steps = len(words) // TILE_ROWS, words.shape[1] // (2 * layout.bits)
    # [tile, g, row of two, step, t, word] -> [tile, step, lane, vector, word] -> vectors before lanes
    lanes = words.view(tiles, 8, 2, steps, 4, layout.bits // 2).permute(0, 3, 1, 4, 2, 5)
    return lanes.reshape(tiles, steps, 32, layout.bits // 4, 4).transpose(2, 3).flatten(2)


@cache
def _bit_moves(layout: CodeLayout, device: torch.device) -> Tensor:
    """What each value of a source word's low and high 16 bits contributes to the packed word."""
    places = [16 * odd + place for pair in layout.places for odd in (0, 1) for place in pair]
    bits = (torch.arange(1 << 16, device=device)[:, None] >> torch.arange(16, device=device)) & 1
    return (bits << torch.tensor(places, device=device).view(2, 1, 16)).sum(-1).to(torch.int32)


def _scale_per_group(weight: QuantTensor, group_columns: int) -> Tensor:
    """A scale for each row and each `group_columns`, which divides the stored group."""
    scales, encoding, (rows, columns) = weight.group_scale, weight.encoding, weight.shape[-2:]
    assert scales is not None and encoding.group_size
    if encoding.group_size > group_columns:
        scales = scales.repeat_interleave(encoding.group_size // group_columns, -1)
    if encoding.group_rows > 1:
        scales = scales.repeat_interleave(encoding.group_rows, -2)
    return scales[..., :rows, : ceil_div(columns, group_columns)]


def _narrow_scales(scales: Tensor, shift: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """16-bit scales below 2^shift, and the power of two that each row's gave up to get there."""
    scales = scales.float()
    _, exponents = torch.frexp(scales.abs().amax(-1).clamp_min(2.0**-100))
    return (torch.ldexp(scales, -exponents[..., None]) * 2.0**shift).to(dtype), exponents
