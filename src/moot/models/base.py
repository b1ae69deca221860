"""A model as the runner sees it."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from moot.kernels.records import Activations, AttentionSpec, Batch, KVCache


class Model(Protocol):
    vocab_size: int
    max_positions: int
    """The longest context that the checkpoint declares, rope scaling included."""
    attention_specs: Sequence[AttentionSpec]
    """One for each cache that `forward` takes."""
    floats_per_token: int
    """A bound on the values that one token keeps alive at once in a pass, for the memory plan."""

    def forward(self, batch: Batch, caches: Sequence[KVCache]) -> Activations:
        """The hidden states after the final norm. It never reads the device, so a graph can record it."""

    def logits(self, hidden: Activations) -> Tensor:
        """float32 [rows, vocab_size]."""
