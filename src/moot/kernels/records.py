"""What the fused operations take and return. T is the number of tokens in a pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto

from torch import Tensor


class Role(Enum):
    """Which kernels a token takes. Chosen by what the token is, never by how many there are."""

    PROMPT = auto()
    GENERATED = auto()


@dataclass(frozen=True)
class Span:
    """Consecutive rows of a pass that hold consecutive positions of one sequence."""

    row: int
    slot: int
    position: int
    length: int


@dataclass(frozen=True)
class Batch:
    """The tokens of one forward pass, all in one role. A sequence's rows are adjacent and in order."""

    role: Role
    slots: Tensor
    """int32 [T]: each token's sequence, as a row of the two tables."""
    positions: Tensor
    """int32 [T]."""
    token_table: Tensor
    """int32 [slots, max_model_len]: the token at each position."""
    page_table: Tensor
    """int32 [slots, pages]: the cache page that holds each `PAGE_TOKENS` positions."""
    spans: Sequence[Span] = ()
    """The rows again, on the host. Only for prompts: a graph replays generated tokens' passes."""
    routes: list[Tensor] = field(default_factory=list)
    """Each MoE layer appends its `Routing.experts`."""


@dataclass(frozen=True)
class Matrix:
    """A weight as one device's kernels laid it out. They subclass this to add the data."""

    shape: tuple[int, ...]
    """(N, K) or (E, N, K), without padding."""
    nbytes: int


@dataclass(frozen=True)
class Activations:
    """A matmul's input, a row per token. Its dtype, padding and column order are the kernels' business."""

    values: Tensor
    role: Role
    squares: Tensor | None = None
    """Set if the norm is deferred: [T, parts] sums to what `values` must yet be divided by, squared."""

    def __getitem__(self, rows: Tensor | slice) -> "Activations":
        return Activations(self.values[rows], self.role, None if self.squares is None else self.squares[rows])


@dataclass(frozen=True)
class Norm:
    """RMSNorm."""

    weight: Tensor
    """float32."""
    eps: float


@dataclass(frozen=True)
class Routing:
    """Each token's experts. Kernels may subclass this, and fill it as late as `gate` runs."""

    experts: Tensor
    """int32 [T, top_k], likeliest first; ties go to the lower index."""
    weights: Tensor
    """float32 [T, top_k]."""


@dataclass(frozen=True)
class Update:
    """A block's last matmul, not yet run, so that `add_norm` can fuse it with what follows.

    It stands for `scale * (x @ matrix.T + bias)`; with routing, for that summed over each token's experts
    by their weights.
    """

    x: Activations
    matrix: Matrix
    routing: Routing | None = None
    scale: float = 1.0


@dataclass(frozen=True)
class AttentionSpec:
    """Causal grouped-query attention with rotary positions over the two halves of each head."""

    num_heads: int
    num_kv_heads: int
    head_dim: int
    softmax_scale: float
    inv_freq: Tensor
    """float32 [head_dim / 2]: radians per position. The angle is their float32 product."""
    rope_amplitude: float = 1.0
    """Multiplies cos and sin, as YaRN asks."""
    q_norm: Norm | None = None
    """Over each head, before the rotation. Set together with `k_norm`."""
    k_norm: Norm | None = None


@dataclass(frozen=True)
class KVCache:
    """One layer's pages. They start out as garbage; the order within a page is the kernels' business."""

    data: Tensor
    """[pages, kv_heads, 2, PAGE_TOKENS, head_dim]: keys, then values. 16-bit, or E4M3."""
    scales: Tensor | None
    """With E4M3, float32 [pages, kv_heads, 2, PAGE_TOKENS]: the power of two that brings the largest
    magnitude of each key or value into [128, 256), so nothing saturates and nothing needs calibrating."""


class Setting(IntEnum):
    """The columns of `SamplerState.settings`."""

    TEMPERATURE = 0
    TOP_K = 1
    TOP_P = 2
    MIN_P = 3
    PRESENCE = 4
    FREQUENCY = 5
    REPETITION = 6
    ADJUSTS = 7
    """Non-zero if the slot has a bias or a penalty. If not, its `bias` and `seen` rows are garbage."""


NOT_FINITE = -1
"""Sampled in place of a token from logits that hold a NaN or an infinity, or from which none is allowed."""


@dataclass(frozen=True)
class SamplerState:
    """A row per slot."""

    settings: Tensor
    """float32 [slots, len(Setting)]."""
    keys: Tensor
    """int64 [slots]: seed and choice, mixed."""
    bias: Tensor
    """float32 [slots, vocab]."""
    seen: Tensor
    """int32 [slots, vocab]: twice the token's count in the reply, plus one if it is in the prompt."""
