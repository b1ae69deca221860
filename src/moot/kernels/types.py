"""The kernel operations take and return these types. T is the number of tokens in a forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from torch import Tensor

from moot.core.images import Grid
from moot.kernels.specs import Norm, RouterSpec


class Phase(Enum):
    """A prompt token takes the prefill kernels, and a generated token takes the decode kernels.

    The number of tokens in a pass never decides, so a token's result does not depend on the load.
    """

    PREFILL = auto()
    DECODE = auto()


LONG_RUN_ROWS = 5
LONG_RUN_DEPTH = 8192


@dataclass(frozen=True)
class Span:
    """These consecutive rows of a pass hold consecutive positions of one sequence."""

    row: int
    slot: int
    position: int
    length: int
    rope_offset: int = 0
    grids: Sequence[Grid] = ()
    """These two are as in `ScheduledRequest`."""

    @property
    def is_long_run(self) -> bool:
        """In decode, attention for so many rows at such a depth is bound by arithmetic and not by memory."""
        return self.length >= LONG_RUN_ROWS and self.position >= LONG_RUN_DEPTH


@dataclass(frozen=True)
class StateSegment:
    """These consecutive prefill rows read a recurrent state from one state slot and write it to `target`.

    How a prompt is cut into segments changes no bit, provided that each starts a page.
    """

    row: int
    length: int
    source: int | None
    """It is None at the start of a sequence, where the state is zero."""
    target: int


@dataclass(frozen=True)
class InputEmbeddings:
    """Some rows of a prefill pass start from these vectors, such as an image's, and not from their tokens."""

    rows: Tensor
    """int32 [n]."""
    values: Tensor
    """float32 [n, hidden]. The model's embedding scale does not apply to them."""


@dataclass(frozen=True)
class Batch:
    """The tokens of one forward pass, all in one phase. A sequence's rows are adjacent and in order."""

    phase: Phase
    slots: Tensor
    """int32 [T]. A token's slot is its sequence's row in each of the tables."""
    positions: Tensor
    """int32 [T]. A token's position indexes the token table and the cache."""
    token_table: Tensor
    """int32 [slots, positions] holds the token at each position. Its rows may be slices of longer ones."""
    page_table: Tensor
    """int32 [slots, pages] holds the cache page of each `PAGE_TOKENS` positions."""
    spans: Sequence[Span] = ()
    """They describe the rows again, on the host. Decode has none, because a graph replays its passes."""
    window_table: Tensor | None = None
    """Windowed layers use this page table. Its entries before the window are stale."""
    state_table: Tensor | None = None
    """int32 [slots, 1], for decode: the state slot that holds each sequence's recurrent state."""
    segments: Sequence[StateSegment] = ()
    """Prefill has these instead of `state_table`. A segment may read or overwrite an earlier one's target."""
    embeddings: InputEmbeddings | None = None
    rope_positions: Tensor | None = None
    """int32 [3, T], contiguous: time, height and width, as in M-RoPE. Without it, all are `positions`."""
    long_runs: bool = True
    """Clear this if no span of a decode pass `is_long_run`. It only helps to choose the faster kernel."""
    mixer_output: Tensor | None = None
    """A mixer may leave its result here, which spares a replayed pass a copy."""


@dataclass(frozen=True)
class Matrix:
    """A weight in one back end's own layout. Each back end subclasses this to add the data."""

    shape: tuple[int, ...]
    """It is (N, K), or (E, N, K) for a stack of experts, and leaves out any padding."""
    nbytes: int


@dataclass(frozen=True)
class CodedArray:
    """Rows of codes, each of which stands for a number that `span` consecutive columns share."""

    data: Tensor
    """uint8 [rows, bytes], with the lowest bits first."""
    bits: int
    span: int
    values: Tensor | None
    """float32 [2 ** bits], on the device. Codes of 32 bits have none, since they are float32 themselves."""


@dataclass(frozen=True)
class HostTable(Matrix):
    """A matrix that stays in host memory, row by row. A weight is `code * scale - offset`."""

    codes: CodedArray
    scales: CodedArray | None = None
    offsets: CodedArray | None = None

    def __deepcopy__(self, memo: object) -> "HostTable":
        """Copies of a block share its table, which may fill most of the host's memory."""
        return self


@dataclass(frozen=True)
class StreamMixer:
    """Says how a block reads several residual streams, and how strongly it writes to each.

    With n as the normalised streams, the block's input is the sum over the streams of
    `n * sigmoid(up(silu(down(n))))`. Its output is added to each stream times `2 * sigmoid(gates(n))`.
    """

    norm: Norm
    """It normalises each stream apart, with its own part of the weight."""
    streams: int
    down: Matrix
    up: Matrix
    gates: Tensor | None
    """[streams, streams * hidden], in the kernels' dtype. The mixer before the LM head has none."""


@dataclass(frozen=True)
class StreamUpdate:
    """A block's output, which has yet to be added to each residual stream."""

    output: Tensor
    """float32 [T, hidden]. The operation that adds it leaves it zeroed."""
    gates: Tensor | None
    """float32 [T, streams]. Without them, every stream gets the whole output."""


@dataclass(frozen=True)
class MlpWeights:
    """The matrices of one MLP, or stacks of them with one per expert. Each may have its own encoding."""

    gate: Matrix | None
    """It is None in an ungated MLP."""
    up: Matrix
    down: Matrix

    @classmethod
    def of(cls, matrices: Sequence[Matrix]) -> "MlpWeights":
        """Takes gate, up and down, or only up and down."""
        *gate, up, down = matrices
        return cls(gate[0] if gate else None, up, down)

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return (self.gate, self.up, self.down) if self.gate else (self.up, self.down)


@dataclass(frozen=True)
class Experts:
    """A router, with those of its experts that this rank holds."""

    router: Matrix
    spec: RouterSpec
    stacks: MlpWeights
    local_experts: range | None = None
    """If set, the stacks hold only these experts, and a token's other choices add nothing."""


@dataclass(frozen=True)
class Activations:
    """A matmul's input, with a row per token. The back end chooses its dtype, padding and column order."""

    values: Tensor
    phase: Phase
    squares: Tensor | None = None
    """[T, parts] is set if the norm is deferred. A row must yet be divided by the root of its parts' sum."""

    def __getitem__(self, rows: Tensor | slice) -> "Activations":
        def take(tensor: Tensor) -> Tensor:
            # Subscripting with int32 rows would first widen them, which costs another kernel.
            return tensor[rows] if isinstance(rows, slice) else tensor.index_select(0, rows)

        squares = None if self.squares is None else take(self.squares)
        return Activations(take(self.values), self.phase, squares)


@dataclass(frozen=True)
class Residual:
    """Says where a block's output goes: `values += scale * output`, in place.

    The operation that adds to it returns `next_norm(values)`, so that a back end can fuse the two.
    """

    values: Tensor
    """float32 [T, hidden]."""
    next_norm: Norm
    scale: float = 1.0


@dataclass(frozen=True)
class Routing:
    """Each token's experts. A back end may subclass this, and may fill it as late as its experts run."""

    experts: Tensor
    """int32 [T, spec.choices], with the best first. A tie goes to the lower index."""
    weights: Tensor
    """float32 [T, spec.choices]."""
    spec: RouterSpec
    local_experts: range | None = field(default=None, kw_only=True)
    """If set, the stacks hold only these experts. The other choices add nothing, and their rows of the
    hidden activations are garbage. One routing may be copied for several ranges."""


@dataclass(frozen=True)
class PendingMatmul:
    """A matmul that `StagedKernels.add_norm` fuses with the addition and the norm after it.

    It stands for `scale * (x @ matrix.T + bias)`. With routing, that is summed over each token's experts
    by their weights.
    """

    x: Activations
    matrix: Matrix
    routing: Routing | None = None
    scale: float = 1.0


@dataclass(frozen=True)
class Cache:
    """One block's KV cache or recurrent state. It starts as garbage, in the back end's own order."""

    data: Tensor
    """The first dimension indexes pages or state slots, and `CacheSpec.entry_shape` gives the others."""
    scales: Tensor | None = None
    """The 8-bit cache has a bfloat16 scale for each row of int8, as `reference/int8_cache.py` defines."""

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + (0 if self.scales is None else self.scales.nbytes)


class Setting(IntEnum):
    """Names the columns of `SamplerState.settings`."""

    TEMPERATURE = 0
    TOP_K = 1
    TOP_P = 2
    MIN_P = 3
    PRESENCE = 4
    FREQUENCY = 5
    REPETITION = 6
    ADJUSTS = 7
    """It is non-zero if the slot has a bias or a penalty. Otherwise its `bias` and `seen` are garbage."""


NOT_FINITE = -1
"""The sampler returns this for logits that hold a NaN or an infinity, or of which no token is allowed."""
REJECTED = -2
"""The sampler gives this for a row whose own draft, or an earlier one, was wrong."""


@dataclass(frozen=True)
class RowRules:
    """A grammar sets these for each row that is sampled."""

    masks: Tensor
    """uint8 [T, ceil(vocab / 8)], with a bit set for each allowed token."""
    penalised: Tensor
    """uint8 [T]. A row with 0 ignores its slot's penalties, but not its bias."""


class Scores(NamedTuple):
    """Each row has the token that was asked about, and then the likeliest ones in order."""

    tokens: Tensor
    """int32 [T, 1 + top]."""
    logprobs: Tensor
    """float32 [T, 1 + top]."""
    ranks: Tensor
    """int32 [T]. It is one more than the number of tokens that are likelier than the first."""


@dataclass(frozen=True)
class SamplerState:
    """Holds each slot's sampling parameters and token counts on the device."""

    settings: Tensor
    """float32 [slots, len(Setting)]."""
    keys: Tensor
    """int64 [slots]. A key is a hash of the request's seed and the index of its choice."""
    bias: Tensor
    """float32 [slots, vocab]."""
    seen: Tensor
    """int32 [slots, vocab] holds twice the token's count in the reply, plus one if it is in the prompt."""
