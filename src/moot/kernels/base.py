"""Models are written in these operations, and each back end implements them.

One rule binds them all. A token's result depends on that token, its phase and its sequence's earlier
tokens. It never depends on what else is in the pass, or on the number of threads.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from moot.kernels.specs import (
    Activation,
    AttentionSpec,
    CacheSpec,
    DeltaSpec,
    JoinSpec,
    MlaSpec,
    NgramGateSpec,
    NgramHash,
    Norm,
    RouterSpec,
    SparseAttentionSpec,
    WideNormSpec,
)
from moot.kernels.types import (
    Activations,
    Batch,
    Cache,
    Experts,
    HostTable,
    Matrix,
    MlpWeights,
    Phase,
    Residual,
    RowRules,
    SamplerState,
    Scores,
    StreamMixer,
    StreamUpdate,
)
from moot.quant import QuantTensor

Recorder = Callable[[Callable[[], Any]], tuple[Any, Callable[[], None]]]
"""Records the operations that a function calls. It returns the function's result, and what replays them."""
PrefillRecorder = Callable[[Callable[[Batch], Any], Batch], tuple[Any, Callable[[Batch], None]]]
"""Records a prefill pass over one batch, so that it can be replayed for any batch that is no longer."""


class Kernels(ABC):
    """A back end: the operations for one kind of device."""

    name: str
    """The start-up log shows this."""
    device: torch.device
    dtype: torch.dtype
    """The KV cache has this type, bfloat16 or float16. On a GPU, so do the matmuls' inputs."""
    recordable = False
    """If set, a graph can record a decode pass."""
    broadcast_routing: Callable[[Tensor], Tensor] | None = None
    """Unlike devices round differently, so at a near tie their ranks would add up parts of different experts.
    They are given this collective, which returns rank 0's tensor, and all take rank 0's choice."""

    @abstractmethod
    def pack(self, weight: QuantTensor, bias: Tensor | None = None) -> Matrix:
        """Lays out a weight, still quantized, with its float32 bias [N] or [E, N]. Both are on `device`.

        Raises `CheckpointError` for an encoding that the back end cannot decode.
        """

    @abstractmethod
    def embed(self, table: Matrix, batch: Batch, scale: float) -> Tensor:
        """Returns the tokens' rows of `table`, times `scale`: float32 [T, hidden]."""

    @abstractmethod
    def norm(self, values: Tensor, norm: Norm, phase: Phase) -> Activations:
        """Normalises float32 [T, width] into a matmul's input."""

    @abstractmethod
    def project(self, x: Activations, matrices: Sequence[Matrix], scale: float = 1.0) -> Tensor:
        """Concatenates each matrix's `scale * (x @ matrix.T + bias)`: contiguous float32 [T, sum of N]."""

    @abstractmethod
    def project_into(self, x: Activations, matrix: Matrix, residual: Residual) -> Activations:
        """Adds `x @ matrix.T + bias` to the residual, and returns the normalised sum."""

    @abstractmethod
    def mlp(
        self, x: Activations, weights: MlpWeights, activation: Activation, residual: Residual
    ) -> Activations:
        """Adds an MLP's output to the residual, and returns the normalised sum."""

    @abstractmethod
    def moe(
        self,
        x: Activations,
        experts: Experts,
        activation: Activation,
        residual: Residual,
        shared: MlpWeights | Experts | None = None,
        router_input: Activations | None = None,
    ) -> tuple[Activations, Tensor]:
        """Routes each token, and adds its experts' weighted outputs to the residual, then those of `shared`.

        A shared expert with a gate of its own is a mixture of one. The router reads `router_input` if
        that is given, and otherwise `x`. The result is the normalised sum, and each token's choice
        among `experts`: int32 [T, choices].
        """

    @abstractmethod
    def skip_experts(self, x: Activations, router: Matrix, spec: RouterSpec) -> None:
        """Stands in for `moe` on a rank that holds none of the experts, but must join `broadcast_routing`."""

    @abstractmethod
    def add_normed(
        self, output: Tensor, norm: Norm, residual: Residual, phase: Phase, carry: float = 1.0
    ) -> Activations:
        """Multiplies the residual by `carry`, adds `norm(output)` to it, and returns the normalised sum.

        It leaves `output`, which is float32 [T, hidden], zeroed for the next block that needs such a buffer.
        """

    @abstractmethod
    def add_to_streams(
        self, values: Tensor, streams: int, update: StreamUpdate | None, norm: Norm, phase: Phase
    ) -> Activations:
        """Adds any `update` to float32 [T, streams * hidden], and returns each stream normalised apart."""

    @abstractmethod
    def mix_streams(self, normed: Activations, mixer: StreamMixer) -> tuple[Activations, Tensor | None]:
        """Takes the streams under `mixer.norm`. Returns a block's input, and the gates for its output."""

    def zeros(self, tokens: int, width: int) -> Tensor:
        """Returns float32 zeros, in a way that a graph can record."""
        return torch.zeros(tokens, width, dtype=torch.float32, device=self.device)

    @abstractmethod
    def mean_squares(self, qkv: Tensor, spec: WideNormSpec) -> Tensor:
        """Returns this rank's parts of the mean squares of q and of k: float32 [T, 2]."""

    @abstractmethod
    def wide_norm(self, qkv: Tensor, spec: WideNormSpec, means: Tensor) -> None:
        """Normalises q and k in place, given the sum of every rank's `mean_squares`."""

    @abstractmethod
    def attend(self, qkv: Tensor, spec: AttentionSpec, cache: Cache, batch: Batch) -> Activations:
        """Normalises and rotates q and k, stores k and v, and attends to the cache as it stores them."""

    @abstractmethod
    def attend_mla(self, q: Tensor, kv: Tensor, spec: MlaSpec, cache: Cache, batch: Batch) -> Activations:
        """Does the same for MLA. Each head of `q` ends in its rotary part, and so does the latent `kv`."""

    @abstractmethod
    def attend_sparse(
        self, inputs: Tensor, spec: SparseAttentionSpec, cache: Cache, batch: Batch
    ) -> Activations:
        """Does the same, but a token attends only to those that the indexer chooses for it."""

    @abstractmethod
    def embed_ngrams(self, table: HostTable, hashes: NgramHash, batch: Batch) -> Tensor:
        """Returns the rows that each token's n-grams hash to, side by side: float32 [T, heads * width]."""

    @abstractmethod
    def add_ngrams(
        self, inputs: Tensor, values: Tensor, spec: NgramGateSpec, cache: Cache, batch: Batch
    ) -> None:
        """Adds the gated n-gram values and their convolution to the residual streams `values`."""

    @abstractmethod
    def gated_delta_rule(self, inputs: Tensor, spec: DeltaSpec, cache: Cache, batch: Batch) -> Activations:
        """Runs DeltaNet from its convolution to its gated norm. Where a sequence is cut changes no bit."""

    @abstractmethod
    def soft_cap(self, logits: Tensor, cap: float) -> None:
        """Replaces each logit x by `cap * tanh(x / cap)`, or by NaN if it is not finite."""

    @abstractmethod
    def sample(self, logits: Tensor, state: SamplerState, batch: Batch, rules: RowRules | None) -> Tensor:
        """Samples the token that follows each row of `batch`: int32 [T], which may hold `NOT_FINITE`.

        A slot's rows after its first hold drafts, at most 31 of them. Each row is sampled as if the drafts up
        to its own had been generated, and gives `REJECTED` unless they are the tokens sampled before it.
        Every other token is counted in `state.seen` and written to the next position of `batch.token_table`,
        where `NOT_FINITE` becomes token 0.
        """

    @abstractmethod
    def score(self, logits: Tensor, tokens: Tensor, num_top: int) -> Scores:
        """Returns the log-probabilities of each row's token, and of its `num_top` likeliest ones.

        Of equal logits the lower token comes first. A negative token is scored as token 0.
        """

    @abstractmethod
    def join(self, table: Matrix, batch: Batch, residual: Tensor, spec: JoinSpec) -> Activations:
        """Returns an MTP head's input, which is the tokens' embeddings beside `residual`, all normalised.

        It also zeroes `residual`, so that the head's own stream can start there.
        """

    @abstractmethod
    def accept(self, batch: Batch, tokens: Tensor, runs: Tensor, count: int) -> Tensor:
        """Finds where each of S sequences continues, once `sample` has overwritten their drafts.

        `tokens` holds each row's token from before sampling. `runs` is int32 [2, S]: the row before each
        sequence's drafts, and the row of its last draft. The result is int32 [2 + count, S]: the last row
        that was accepted, its slot, and the `count` positions after it.
        """

    def precompile(self, dry_run: Callable[[], None]) -> None:  # noqa: B027
        """Compiles the operations that `dry_run` calls. They may not run, so it must not read results."""

    def new_recorder(self, uses_torch: bool) -> Recorder | None:
        """Returns a recorder of graphs, or None if this back end cannot record such a function."""
        return None

    def new_prefill_recorder(self) -> PrefillRecorder | None:
        """Returns a recorder of short prefill passes, or None if this back end has no use for one."""
        return None

    def close(self) -> None:  # noqa: B027
        """Stops whatever still uses the weights. The engine calls this before it frees them."""

    def host_memory(self, nbytes: int) -> Tensor:
        """Allocates uint8 in the host's memory, where this back end's operations can read it."""
        return torch.empty(nbytes, dtype=torch.uint8)

    def cached_head_dim(self, head_dim: int) -> int:
        """Returns the length of a key or value in the cache, with any padding."""
        return head_dim

    def new_cache(self, spec: CacheSpec, count: int, int8: bool) -> Cache:
        """Allocates `count` pages or state slots. A recurrent state is float32, whatever `int8` says."""
        shape = (count, *spec.entry_shape(self.cached_head_dim))
        if spec.is_recurrent:
            return Cache(torch.empty(shape, dtype=torch.float32, device=self.device))
        if not int8 or not spec.has_8_bit_form:
            return Cache(torch.empty(shape, dtype=self.dtype, device=self.device))
        entry, dtype = spec.int8_entry(self.cached_head_dim, self.dtype)
        data = torch.empty(count, *entry, dtype=dtype, device=self.device)
        return Cache(data, torch.empty(count, *spec.scales_shape, dtype=torch.bfloat16, device=self.device))
