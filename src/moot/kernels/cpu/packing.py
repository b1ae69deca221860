"""Hands a weight to native/pack.c, which lays it out as native/matrix.h describes."""

import ctypes
import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from moot.core.errors import CheckpointError
from moot.kernels.cpu import library
from moot.kernels.cpu.library import CODES, COLUMN_STEP, DTYPE_CODES, MAX_GROUP_SIZE, NO_CODE
from moot.kernels.records import Matrix
from moot.quant import Encoding, QuantTensor

ARENA_BYTES = 256 << 20
"""Of address space: only the part that is written takes memory."""


@dataclass(frozen=True)
class PanelMatrix(Matrix):
    arena: Tensor
    """Owns the memory."""
    header: library.Matrix
    address: int
    """Of `header`."""


def padded(columns: int) -> int:
    return columns + -columns % COLUMN_STEP


def _has_decoder(encoding: Encoding) -> bool:
    if (encoding.code, encoding.bits) not in CODES or encoding.super_size or encoding.has_offset:
        return False
    return encoding.group_size is None or (
        not encoding.is_plain
        and encoding.group_size % COLUMN_STEP == 0
        and encoding.scale_dtype in DTYPE_CODES
    )


def _source(array: Tensor | None, group_rows: int = 1) -> library.Source | None:
    """`array` is [rows, items] or [experts, rows, items]. An axis of length 1 is shared by all."""
    if array is None:
        return None
    if array.stride(-1) != 1:
        array = array.contiguous()
    stack = array if array.ndim == 3 else array[None]
    strides = [stack.stride(axis) * stack.itemsize * (stack.shape[axis] > 1) for axis in (0, 1)]
    source = library.Source(stack.data_ptr(), *strides, stack.shape[2] * stack.itemsize, group_rows)
    source.keep_alive = stack
    return source


class Packer:
    """Puts matrices end to end in arenas of huge pages, which one matrix alone is often too small to fill."""

    def __init__(self, native: ctypes.CDLL, pool: int) -> None:
        self._native, self._pool = native, pool
        self._arena: Callable[[], Tensor | None] = lambda: None  # weak: it goes with its last matrix
        self._used = 0

    def pack(self, weight: QuantTensor, bias: Tensor | None) -> PanelMatrix:
        encoding = weight.encoding
        if not _has_decoder(encoding):
            raise CheckpointError(
                f"the CPU kernels cannot decode weights in {encoding}; use a plain, NVFP4 or FP8 checkpoint"
            )
        *experts, rows, columns = weight.shape
        group_size, group_scale = encoding.group_size or MAX_GROUP_SIZE, weight.group_scale
        if group_scale is not None and group_size > MAX_GROUP_SIZE:
            part = math.gcd(group_size, MAX_GROUP_SIZE)
            group_size, group_scale = part, group_scale.repeat_interleave(group_size // part, -1)
        header = library.Matrix(
            experts=math.prod(experts),
            rows=rows,
            columns=columns,
            group_size=group_size,
            code=CODES[encoding.code, encoding.bits],
            scale_code=NO_CODE if group_scale is None else DTYPE_CODES[group_scale.dtype],
            has_row_scale=weight.tensor_scale is not None,
            has_bias=bias is not None,
        )
        nbytes = self._native.moot_packed_bytes(header)
        arena, header.data = self._allocate(nbytes)
        per_row = [None if each is None else _source(each[..., None]) for each in (weight.tensor_scale, bias)]
        self._native.moot_pack(
            self._pool, header, _source(weight.codes), _source(group_scale, encoding.group_rows), *per_row
        )
        return PanelMatrix(weight.shape, nbytes, arena, header, ctypes.addressof(header))

    def _allocate(self, nbytes: int) -> tuple[Tensor, int]:
        arena = self._arena()
        if arena is None or self._used + nbytes > arena.nbytes:
            arena = torch.empty(max(nbytes, ARENA_BYTES), dtype=torch.uint8)
            self._native.moot_prefer_huge_pages(arena.data_ptr(), arena.nbytes)
            self._arena, self._used = weakref.ref(arena), 0
        self._used += nbytes
        return arena, arena.data_ptr() + self._used - nbytes
