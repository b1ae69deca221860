"""Random weights in the encodings that the configuration declares, made on the device already packed."""

import math
import zlib
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from moot.checkpoint.base import Checkpoint, Shape, Stored
from moot.checkpoint.scheme import Format, Scheme
from moot.quant import Code, Encoding, QuantTensor
from moot.quant.encoding import ceil_div
from moot.quant.policy import Use

_DEVIATIONS = {Use.EMBEDDING: 1.0, Use.HEAD: 0.02, Use.ROUTER: 0.02, Use.ATTENTION: 0.003, Use.MLP: 0.003}
"""Embeddings outweigh what the layers add, so each token picks its own experts, nearly uniformly."""


class DummyCheckpoint(Checkpoint):
    """A weight depends only on its name and the kind of device. Norms are one and biases zero."""

    def __init__(self, scheme: Scheme, dtype: torch.dtype) -> None:
        self._scheme, self._plain = scheme, Format(Encoding.plain(dtype))
        self._dtype = dtype

    def __contains__(self, module: str) -> bool:
        return False

    def matrix(self, module: str, shape: Shape, use: Use) -> Stored:
        format = self._scheme.format_of(module) or self._plain
        encoding, deviation = format.encoding, _DEVIATIONS[use]

        def read(device: torch.device) -> QuantTensor:
            generator = torch.Generator(device).manual_seed(zlib.crc32(module.encode()))
            if not encoding.is_plain:
                return _random_packed(format, shape, deviation, generator)
            values = torch.empty(shape, dtype=self._dtype, device=device)
            return QuantTensor.plain(values.normal_(0, deviation, generator=generator))

        scales = _tensor_scale_shape(format, shape)
        nbytes = encoding.nbytes(shape) + (4 * math.prod(scales) if scales else 0)
        return Stored(module, encoding, shape, nbytes, read)

    def stack(self, modules: Sequence[str], shape: Shape, use: Use) -> Stored:
        return self.matrix(modules[0], (len(modules), *shape), use)

    def vector(self, name: str, size: int) -> Stored:
        def read(device: torch.device) -> QuantTensor:
            value = 0.0 if name.endswith(".bias") else 1.0
            return QuantTensor.plain(torch.full((size,), value, dtype=self._dtype, device=device))

        return Stored(name, self._plain.encoding, (size,), size * self._dtype.itemsize, read)

    def check_explained(self) -> None:
        """Only what is asked for is made."""


def _tensor_scale_shape(format: Format, shape: Shape) -> Shape | None:
    """Group scales stand alone unless they are a byte wide, and too narrow to hold the magnitude."""
    scale_dtype = format.encoding.scale_dtype
    if scale_dtype is not None and scale_dtype.itemsize > 1:
        return None
    return shape[:-1] if format.per_channel else (*shape[:-2], 1)


def _random_packed(format: Format, shape: Shape, deviation: float, generator: torch.Generator) -> QuantTensor:
    encoding, device = format.encoding, generator.device
    *experts, rows, columns = shape
    codes = _valid(
        _random_bytes((*shape[:-1], ceil_div(columns * encoding.bits, 8)), generator), encoding.code
    )
    scale = deviation / _root_mean_square(encoding.code, encoding.bits)

    scales = _tensor_scale_shape(format, shape)
    tensor_scale = torch.full(scales, scale, device=device) if scales else None
    group_scale = None
    if encoding.group_size and encoding.scale_dtype:
        grid = (*experts, ceil_div(rows, encoding.group_rows), ceil_div(columns, encoding.group_size))
        middle = 1.0 if scales else scale
        spread = torch.empty(grid, device=device).uniform_(0.75 * middle, 1.25 * middle, generator=generator)
        group_scale = spread.to(encoding.scale_dtype)
    return QuantTensor(encoding, shape, codes, group_scale, tensor_scale)


def _random_bytes(shape: Shape, generator: torch.Generator) -> Tensor:
    """Drawn eight at a time."""
    count = math.prod(shape)
    words = torch.empty(ceil_div(count, 8), dtype=torch.int64, device=generator.device)
    return words.random_(-(2**63), None, generator=generator).view(torch.uint8)[:count].view(shape)


def _valid(codes: Tensor, code: Code) -> Tensor:
    """In place. E4M3 keeps to four exponents: no NaN, and no few weights that outweigh the rest."""
    return codes.bitwise_and_(0b1001_1111).bitwise_or_(0b0100_0000) if code is Code.E4M3 else codes


@cache
def _root_mean_square(code: Code, bits: int) -> float:
    every_byte = _valid(torch.arange(256, dtype=torch.uint8)[None], code)
    values = QuantTensor(Encoding(code, bits), (1, 256 * 8 // bits), every_byte).dequantize()
    return float(values.square().mean().sqrt())
