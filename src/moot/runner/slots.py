"""Holds the device's tables, which have a row for each running request, and builds every `Batch` on them."""

from array import array
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moot.core.plan import PageTableUpdate
from moot.core.transfers import Table
from moot.kernels.types import Batch, InputEmbeddings, Phase, Span, StateSegment

Values: TypeAlias = "array[int] | array[float] | bytearray"


def _staged(values: Values, dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != "cuda":
        return torch.frombuffer(values, dtype=dtype)
    # PyTorch's own copy would wake all its threads for a few masks, and then often wait 4 ms for the last.
    host = torch.empty(len(values), dtype=dtype, pin_memory=True)
    host.numpy()[:] = memoryview(values)
    return host


def upload(values: Values, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Copy values to the device without waiting for the work that is queued there."""
    return _staged(values, dtype, device).to(device, non_blocking=True)


def row_numbers(spans: Sequence[Span]) -> "array[int]":
    """Return each row's slot, followed by each row's position.

    If images make the rope's positions differ from those, its three axes follow. So a pass of plain text
    carries nothing more, and has graphs of its own.
    """
    values = array("i")
    for span in spans:
        values += array("i", [span.slot]) * span.length
    for span in spans:
        values.frombytes(_positions(span).tobytes())
    if any(span.rope_offset or span.grids for span in spans):
        values.frombytes(np.concatenate([_rope_positions(span) for span in spans], 1).tobytes())
    return values


def _positions(span: Span) -> NDArray[np.int32]:
    return np.arange(span.position, span.position + span.length, dtype=np.int32)


def _rope_positions(span: Span) -> NDArray[np.int32]:
    """Return the time, row and column of each of a span's positions."""
    positions = _positions(span)
    axes = np.tile(positions + span.rope_offset, (3, 1))
    offset = span.rope_offset
    for grid in span.grids:
        first, last = max(0, grid.start - span.position), grid.stop - span.position
        row, column = np.divmod(positions[first:last] - grid.start, grid.columns)
        axes[:, first:last] = grid.start + offset + np.stack([np.zeros_like(row), row, column])
        axes[:, last:] += grid.shift
        offset += grid.shift
    return axes


class Slots:
    """The token table, and one table into each pool of the cache. A request's slot is its row in them all."""

    def __init__(
        self, num_slots: int, max_model_len: int, widths: Mapping[Table, int], device: torch.device
    ) -> None:
        self.device = device
        with device:
            self.token_table = torch.zeros(num_slots, max_model_len, dtype=torch.int32)
            self._tables = {
                name: torch.zeros(num_slots, width, dtype=torch.int32) for name, width in widths.items()
            }

    def batch(
        self,
        phase: Phase,
        rows: Tensor,
        spans: Sequence[Span] = (),
        segments: Sequence[StateSegment] = (),
        *,
        embeddings: InputEmbeddings | None = None,
    ) -> Batch:
        """Build the input of a forward pass. `rows` is the result of the method of that name."""
        return Batch(
            phase,
            slots=rows[0],
            positions=rows[1],
            token_table=self.token_table,
            page_table=self._tables["pages"],
            window_table=self._tables.get("windows"),
            state_table=self._tables.get("states"),
            spans=spans,
            segments=segments,
            embeddings=embeddings,
            rope_positions=rows[2:] if len(rows) > 2 else None,
        )

    def rows(self, spans: Sequence[Span]) -> Tensor:
        """Return `row_numbers` on the device, as int32 [2 or 5, rows]."""
        return self.integers(row_numbers(spans)).view(-1, sum(span.length for span in spans))

    def tokens(self, spans: Sequence[Span]) -> Tensor:
        """Return a copy of each row's token."""
        table = self.token_table
        return torch.cat([table[span.slot, span.position : span.position + span.length] for span in spans])

    def write(self, slot: int, position: int, tokens: Sequence[int]) -> Tensor:
        """Put tokens into the token table, and return that part of it."""
        part = self.token_table[slot, position : position + len(tokens)]
        return part.copy_(self.staged(tokens), non_blocking=True)

    def update(self, update: PageTableUpdate) -> None:
        if update.pages:
            columns = slice(update.index, update.index + len(update.pages))
            self._tables[update.table][update.slot, columns].copy_(
                self.staged(update.pages), non_blocking=True
            )

    def integers(self, values: Sequence[int]) -> Tensor:
        """Upload values as int32."""
        return upload(array("i", values), torch.int32, self.device)

    def staged(self, values: Sequence[int]) -> Tensor:
        """Return values as int32 on the host, ready for a non-blocking copy into a graph's input."""
        return _staged(array("i", values), torch.int32, self.device)
