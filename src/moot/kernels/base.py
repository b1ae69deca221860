"""The operations that a device implements.

One rule binds them all: a token's result depends on that token, its role and its sequence's earlier
tokens, and never on what else is in the pass or on the number of threads.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from moot.core.config import PAGE_TOKENS
from moot.kernels.records import (
    Activations,
    AttentionSpec,
    Batch,
    KVCache,
    Matrix,
    Norm,
    Role,
    Routing,
    SamplerState,
    Update,
)
from moot.quant import QuantTensor


class Kernels(ABC):
    name: str
    """For the start-up log."""
    device: torch.device
    dtype: torch.dtype
    """bfloat16 or float16: the KV cache's type and, on a GPU, that of matmul inputs."""
    recordable = False
    """Whether a CUDA graph can record a pass over generated tokens."""

    @abstractmethod
    def pack(self, weight: QuantTensor, bias: Tensor | None = None) -> Matrix:
        """Lay out a weight, still quantized, and its float32 bias [N] or [E, N]. Both are on `device`.

        Raises `CheckpointError` for an encoding that has no decoder.
        """

    @abstractmethod
    def embed(self, table: Matrix, batch: Batch, scale: float) -> Tensor:
        """Start the residual stream, float32 [T, hidden], from the tokens' rows of `table`."""

    @abstractmethod
    def add_norm(self, residual: Tensor, update: Update | None, norm: Norm, role: Role) -> Activations:
        """Add `update` to `residual` in place, and return the normalised sum."""

    @abstractmethod
    def project(self, x: Activations, matrices: Sequence[Matrix], scale: float = 1.0) -> Tensor:
        """`scale * (x @ matrix.T + bias)` for each matrix, side by side: contiguous float32 [T, sum of N]."""

    @abstractmethod
    def attend(self, qkv: Tensor, spec: AttentionSpec, cache: KVCache, batch: Batch) -> Activations:
        """Norm and rotate q and k, store k and v, then attend to the cache as it stores them."""

    @abstractmethod
    def route(self, x: Activations, router: Matrix, top_k: int, renormalize: bool) -> Routing:
        """Softmax over the experts, then the likeliest `top_k`, scaled to sum to one if asked."""

    @abstractmethod
    def gate(self, x: Activations, gate: Matrix, up: Matrix, routing: Routing | None = None) -> Activations:
        """`silu(gate(x)) * up(x)`. With routing the matrices are stacks, and each token gets `top_k` rows."""

    @abstractmethod
    def sample(self, logits: Tensor, state: SamplerState, batch: Batch, masks: Tensor | None) -> Tensor:
        """Pick the token that follows each row of `batch`: int32 [T], or `NOT_FINITE`.

        Each pick also goes to the next position of `batch.token_table` (token 0 for `NOT_FINITE`) and is
        counted in `state.seen`. No slot has two rows. `masks` is uint8 [T, ceil(vocab / 8)], a set bit
        for each allowed token.
        """

    def prepare(self, rehearse: Callable[[], None]) -> None:  # noqa: B027
        """Get ready to run, without delay, the operations that `rehearse` calls. It must not read results."""

    def cached_head_dim(self, head_dim: int) -> int:
        """The length of a key or value in the cache, with any padding."""
        return head_dim

    def new_cache(self, spec: AttentionSpec, num_pages: int, fp8: bool) -> KVCache:
        shape = (num_pages, spec.num_kv_heads, 2, PAGE_TOKENS, self.cached_head_dim(spec.head_dim))
        data = torch.empty(shape, dtype=torch.float8_e4m3fn if fp8 else self.dtype, device=self.device)
        return KVCache(
            data, torch.empty(shape[:-1], dtype=torch.float32, device=self.device) if fp8 else None
        )
