"""Stored weights cut and combined before they are read, from how a file holds them to how a layer does."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from moot.checkpoint.base import Shape, Stored, from_whole
from moot.core.config import IsqType
from moot.quant import Box, Encoding, QuantTensor, whole
from moot.quant.policy import ENCODINGS
from moot.quant.quantize import quantize


def mapped(
    stored: Stored, change: Callable[[QuantTensor], QuantTensor], shape: Shape | None = None
) -> Stored:
    fetch = from_whole(lambda device: change(stored.read(device)))
    return replace(stored, shape=shape or stored.shape, fetch=fetch)


def widened(stored: Stored) -> Stored:
    """In float32, which holds every encoding, and can be cut and joined anywhere."""
    plain = mapped(stored, lambda weight: QuantTensor.plain(weight.dequantize()))
    return replace(plain, encoding=Encoding.plain(torch.float32), grouping=b"", scattered=False)


def quantized(stored: Stored, kind: IsqType) -> Stored:
    """A matrix is quantized whole and then cut, so a weight is the same whichever box it is in."""

    def fetch(device: torch.device, box: Box) -> QuantTensor:
        values = stored.fetch(device, (*box[:-2], *whole(stored.shape[-2:]))).codes
        return quantize(values, kind).cut((*whole(values.shape[:-2]), *box[-2:]))

    return replace(stored, encoding=ENCODINGS[kind], fetch=fetch)


def cut(stored: Stored, box: Box) -> Stored:
    """A bias goes with the first columns, so that the pieces' products sum to the whole's."""
    if box == whole(stored.shape):
        return stored

    def fetch(device: torch.device, inner: Box) -> QuantTensor:
        return stored.fetch(device, tuple(a[b.start : b.stop] for a, b in zip(box, inner, strict=True)))

    shape, bias = tuple(map(len, box)), None
    if stored.bias and not box[-1].start:
        slices = tuple(slice(side.start, side.stop) for side in box[:-1])
        bias = mapped(stored.bias, lambda all_: QuantTensor.plain(all_.codes[slices]), shape[:-1])
    return replace(
        stored,
        encoding=stored.encoding.from_corner(box[-2].start, box[-1].start),
        shape=shape,
        nbytes=stored.nbytes * math.prod(shape) // math.prod(stored.shape),
        fetch=fetch,
        bias=bias,
    )


def row_halves(stored: Stored) -> list[Stored]:
    """Two projections, the first's rows above the second's."""
    *experts, rows, columns = whole(stored.shape)
    return [cut(stored, (*experts, half, columns)) for half in _halves(rows)]


def alternate_rows(stored: Stored) -> list[Stored]:
    """Two projections whose rows take turns, with their biases. Reading one leaves its box for the other."""
    *experts, rows, columns = stored.shape
    left: dict[tuple[int, Box], QuantTensor] = {}

    def fetch(index: int, device: torch.device, box: Box) -> QuantTensor:
        if (both := left.pop((index, box), None)) is None:
            doubled = (*box[:-2], range(2 * box[-2].start, 2 * box[-2].stop), box[-1])
            both = left[1 - index, box] = stored.fetch(device, doubled)
        return both.alternate_rows(index)

    def half(index: int) -> Stored:
        shape, bias = (*experts, rows // 2, columns), None
        if stored.bias:
            bias = mapped(stored.bias, lambda both: QuantTensor.plain(both.codes[..., index::2]), shape[:-1])
            bias = replace(bias, nbytes=bias.nbytes // 2)
        return replace(stored, shape=shape, nbytes=stored.nbytes // 2, fetch=partial(fetch, index), bias=bias)

    return [half(0), half(1)]


def beside(pieces: list[Stored]) -> Stored:
    """Their columns in turn. They are whole blocks of one matrix."""
    if len(pieces) == 1:
        return pieces[0]
    shape = (*pieces[0].shape[:-1], sum(piece.shape[-1] for piece in pieces))
    fetch = from_whole(lambda device: QuantTensor.beside([piece.read(device) for piece in pieces]))
    return replace(pieces[0], shape=shape, nbytes=sum(piece.nbytes for piece in pieces), fetch=fetch)


def as_stack(stored: Stored) -> Stored:
    """Of one expert."""

    def fetch(device: torch.device, box: Box) -> QuantTensor:
        return QuantTensor.stack([stored.fetch(device, box[1:])])

    return replace(stored, shape=(1, *stored.shape), fetch=fetch)


def appended(stack: Stored, expert: Stored) -> Stored:
    """A stack with one more expert, of the same shape and encoding."""
    count = stack.shape[0]

    def fetch(device: torch.device, box: Box) -> QuantTensor:
        if box[0].stop <= count:
            return stack.fetch(device, box)
        last = expert.fetch(device, box[1:])
        others = box[0][:-1]
        return stack.fetch(device, (others, *box[1:])).append(last) if others else QuantTensor.stack([last])

    nbytes, scattered = stack.nbytes + expert.nbytes, stack.scattered or expert.scattered
    return replace(stack, shape=(count + 1, *expert.shape), nbytes=nbytes, fetch=fetch, scattered=scattered)


def _halves(side: range) -> tuple[range, range]:
    return side[: len(side) // 2], side[len(side) // 2 :]
