"""Computes log-probabilities on the device, for the host to read later."""

from functools import cached_property

from torch import Tensor

from moot.core.request import Logprobs
from moot.kernels.base import Kernels


class PendingLogprobs:
    """The scores of `tokens` under the rows of `logits`. Call `read` only once the device has caught up."""

    def __init__(self, kernels: Kernels, logits: Tensor, tokens: Tensor, num_top: int) -> None:
        scores = kernels.score(logits, tokens, min(num_top, logits.shape[1]))
        self._columns = [column.to("cpu", non_blocking=True) for column in scores]

    def read(self, num_top: int, rows: slice = slice(None)) -> list[Logprobs]:
        """Return these rows' scores, each with up to `num_top` of its likeliest tokens."""
        top = slice(1, 1 + num_top)
        return [
            Logprobs(tokens[0], logprobs[0], rank, list(zip(tokens[top], logprobs[top], strict=True)))
            for tokens, logprobs, rank in self._rows[rows]
        ]

    @cached_property
    def _rows(self) -> list[tuple[list[int], list[float], int]]:
        return list(zip(*(column.tolist() for column in self._columns), strict=True))
