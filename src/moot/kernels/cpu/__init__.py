"""This back end runs C kernels on the CPU. Each operation allocates its result and makes one native call.

`join` and `accept` are too small to gain from C, so they use the reference's PyTorch.
"""

import weakref
from collections.abc import Callable, Sequence
from ctypes import c_void_p, pointer
from typing import TypeVar

import torch
from torch import Tensor, float32, int32
from torch.nn.functional import pad

from moot.core.errors import CheckpointError, ConfigError
from moot.kernels.base import Recorder
from moot.kernels.cpu import attention, delta, interface, library, mixing, ngrams, recording, sparse
from moot.kernels.cpu.arenas import Arenas
from moot.kernels.cpu.cores import available_cores
from moot.kernels.cpu.interface import MAX_HEAD_DIM, address, native_batch, native_norm
from moot.kernels.cpu.library import InstructionSet, instruction_sets
from moot.kernels.cpu.packing import Packer, PanelMatrix, padded
from moot.kernels.reference import drafting, sampling
from moot.kernels.specs import (
    SILU,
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
from moot.kernels.staged import StagedKernels
from moot.kernels.types import (
    Activations,
    Batch,
    Cache,
    HostTable,
    Matrix,
    PendingMatmul,
    Phase,
    Residual,
    Routing,
    RowRules,
    SamplerState,
    Scores,
    StreamMixer,
    StreamUpdate,
)
from moot.quant import QuantTensor
from moot.quant.encoding import ceil_div

__all__ = ["CpuKernels", "InstructionSet", "available_cores", "instruction_sets"]

Result = TypeVar("Result")


def _header(matrix: Matrix, input_width: int | None = None) -> int:
    """Returns the address of a matrix's C header, after checking that it takes inputs of this width."""
    assert isinstance(matrix, PanelMatrix)
    assert input_width is None or 0 <= input_width - matrix.shape[-1] < interface.COLUMN_STEP
    return matrix.address


def _rows_per_token(routing: Routing | None) -> int:
    return 1 if routing is None else routing.experts.shape[1]


def _choices(routing: Routing | None, stack: Matrix) -> object:
    if routing is None:
        return None
    local_experts = range(stack.shape[0]) if routing.local_experts is None else routing.local_experts
    assert len(local_experts) == stack.shape[0]
    experts = address(routing.experts, int32)
    weights = address(routing.weights)
    return pointer(
        interface.Choices(
            experts, weights, _rows_per_token(routing), local_experts.start, routing.spec.weighs_input
        )
    )


def _wide_norm(spec: WideNormSpec) -> interface.WideNormSpec:
    return interface.WideNormSpec(tuple(map(native_norm, spec.norms)), spec.widths, spec.shares)


class CpuKernels(StagedKernels):
    """An instance has its own threads and workspace, and serves one caller at a time."""

    device = torch.device("cpu")
    recordable = True

    def __init__(
        self,
        dtype: torch.dtype,
        threads: int | None = None,
        instruction_set: InstructionSet | None = None,
        allocate: Callable[[int], Tensor] | None = None,
        activation_terms: int = 1,
    ) -> None:
        """`allocate` gives each matrix its memory: that many uint8, at a multiple of 64.

        `activation_terms` is how many int8 numbers represent an activation that multiplies integer or FP4
        weights. Three are as exact as float32, and routers always use three.
        """
        instruction_set = instruction_set or instruction_sets()[-1]
        self.dtype = dtype
        self.threads = threads or available_cores()
        noun = "thread" if self.threads == 1 else "threads"
        self.instruction_set = instruction_set
        self.name = f"the {instruction_set} CPU kernels on {self.threads} {noun}"
        self._native = library.load(instruction_set)
        self._pool = self._native.moot_open_pool(self.threads)
        if self._pool is None:
            raise ConfigError(f"the system will not start {self.threads} threads; lower --threads")
        allocate = allocate or Arenas(self._native).allocate
        self._packer = Packer(self._native, self._pool, allocate, activation_terms)
        self._blocks = recording.Blocks()
        # The pool stays open at exit, because a daemon thread may still be in an operation.
        weakref.finalize(self, self._native.moot_close_pool, self._pool).atexit = False

    def pack(self, weight: QuantTensor, bias: Tensor | None = None) -> PanelMatrix:
        return self._packer.pack(weight, bias)

    def embed(self, table: Matrix, batch: Batch, scale: float) -> Tensor:
        out = torch.empty(batch.slots.numel(), table.shape[1], dtype=float32)
        self._native.moot_embed(self._pool, _header(table), native_batch(batch), scale, out.data_ptr())
        return out

    def add_norm(
        self, residual: Tensor, update: PendingMatmul | None, norm: Norm, phase: Phase
    ) -> Activations:
        tokens, hidden = residual.shape
        out = torch.empty(tokens, padded(hidden), dtype=float32)
        change = None
        if update is not None:
            rows, width = update.x.values.shape
            assert rows == tokens * _rows_per_token(update.routing) and update.matrix.shape[-2] == hidden
            choices = _choices(update.routing, update.matrix)
            change = interface.PendingMatmul(
                address(update.x.values), _header(update.matrix, width), choices, update.scale
            )
        self._native.moot_add_norm(
            self._pool, address(residual), tokens, hidden, change, native_norm(norm), out.data_ptr()
        )
        return Activations(out, phase)

    def add_normed(
        self, output: Tensor, norm: Norm, residual: Residual, phase: Phase, carry: float = 1.0
    ) -> Activations:
        assert output.shape == residual.values.shape
        tokens, hidden = output.shape
        out = torch.empty(tokens, padded(hidden), dtype=float32)
        target = interface.Residual(address(residual.values), native_norm(residual.next_norm), residual.scale)
        self._native.moot_add_normed(
            self._pool, address(output), tokens, hidden, native_norm(norm), target, carry, out.data_ptr()
        )
        return Activations(out, phase)

    def zeros(self, tokens: int, width: int) -> Tensor:
        out = torch.empty(tokens, width, dtype=float32)
        self._native.moot_zero(self._pool, out.data_ptr(), tokens, width)
        return out

    def add_to_streams(
        self, values: Tensor, streams: int, update: StreamUpdate | None, norm: Norm, phase: Phase
    ) -> Activations:
        return mixing.add(self._native, self._pool, values, streams, update, norm, phase)

    def weigh_streams(
        self, normed: Activations, logits: Tensor, mixer: StreamMixer
    ) -> tuple[Activations, Tensor | None]:
        return mixing.weigh(self._native, self._pool, normed, logits, mixer)

    def project(self, x: Activations, matrices: Sequence[Matrix], scale: float = 1.0) -> Tensor:
        tokens, width = x.values.shape
        out = torch.empty(tokens, sum([matrix.shape[0] for matrix in matrices]), dtype=float32)
        headers = (c_void_p * len(matrices))(*[_header(matrix, width) for matrix in matrices])
        self._native.moot_project(
            self._pool, address(x.values), tokens, headers, len(matrices), scale, out.data_ptr()
        )
        return out

    def mean_squares(self, qkv: Tensor, spec: WideNormSpec) -> Tensor:
        means = torch.empty(qkv.shape[0], 2, dtype=float32)
        self._native.moot_mean_squares(self._pool, address(qkv), *qkv.shape, _wide_norm(spec), address(means))
        return means

    def wide_norm(self, qkv: Tensor, spec: WideNormSpec, means: Tensor) -> None:
        self._native.moot_wide_norm(self._pool, address(qkv), *qkv.shape, _wide_norm(spec), address(means))

    def attend(self, qkv: Tensor, spec: AttentionSpec, cache: Cache, batch: Batch) -> Activations:
        return Activations(attention.attend(self._native, self._pool, qkv, spec, cache, batch), batch.phase)

    def attend_mla(self, q: Tensor, kv: Tensor, spec: MlaSpec, cache: Cache, batch: Batch) -> Activations:
        return Activations(
            attention.attend_mla(self._native, self._pool, q, kv, spec, cache, batch), batch.phase
        )

    def choose_groups(self, inputs: Tensor, spec: SparseAttentionSpec, cache: Cache, batch: Batch) -> Tensor:
        return sparse.choose_groups(self._native, self._pool, inputs, spec, cache, batch)

    def attend_groups(
        self, inputs: Tensor, groups: Tensor, spec: SparseAttentionSpec, cache: Cache, batch: Batch
    ) -> Activations:
        return Activations(
            sparse.attend(self._native, self._pool, inputs, groups, spec, cache, batch), batch.phase
        )

    def embed_ngrams(self, table: HostTable, hashes: NgramHash, batch: Batch) -> Tensor:
        return ngrams.embed(self._native, self._pool, table, hashes, batch)

    def add_ngrams(
        self, inputs: Tensor, values: Tensor, spec: NgramGateSpec, cache: Cache, batch: Batch
    ) -> None:
        ngrams.add(self._native, self._pool, inputs, values, spec, cache, batch)

    def gated_delta_rule(self, inputs: Tensor, spec: DeltaSpec, cache: Cache, batch: Batch) -> Activations:
        return Activations(
            delta.gated_delta_rule(self._native, self._pool, inputs, spec, cache, batch), batch.phase
        )

    def route(self, x: Activations, router: Matrix, spec: RouterSpec) -> Routing:
        routed = router.shape[0] - spec.shared
        assert 0 < spec.top_k <= routed and (spec.bias is None or len(spec.bias) == routed)
        assert spec.groups == 1 or (routed % spec.groups == 0 and routed > spec.groups)
        tokens, width = x.values.shape
        experts = torch.empty(tokens, spec.choices, dtype=int32)
        weights = torch.empty(tokens, spec.choices, dtype=float32)
        settings = interface.Router(
            address(spec.bias), spec.top_k, spec.groups, spec.kept_groups,
            spec.scale, spec.renormalize, spec.sigmoid, spec.shared,
        )  # fmt: skip
        self._native.moot_route(
            self._pool, address(x.values), tokens, _header(router, width), settings,
            experts.data_ptr(), weights.data_ptr(),
        )  # fmt: skip
        return Routing(experts, weights, spec)

    def gate_up_act(
        self,
        x: Activations,
        gate: Matrix | None,
        up: Matrix,
        routing: Routing | None = None,
        activation: Activation = SILU,
    ) -> Activations:
        assert gate is None or gate.shape == up.shape
        tokens, width = x.values.shape
        out = torch.empty(tokens * _rows_per_token(routing), padded(up.shape[-2]), dtype=float32)
        self._native.moot_gate_up_act(
            self._pool,
            address(x.values),
            tokens,
            None if gate is None else _header(gate),
            _header(up, width),
            _choices(routing, up),
            interface.Activation(activation.function, activation.limit),
            out.data_ptr(),
        )
        return Activations(out, x.phase)

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        self._native.moot_soft_cap(self._pool, address(logits), *logits.shape, cap)

    def sample(self, logits: Tensor, state: SamplerState, batch: Batch, rules: RowRules | None) -> Tensor:
        rows, vocab = logits.shape
        assert rows == batch.slots.numel() and state.seen.shape[1] == state.bias.shape[1] == vocab
        assert rules is None or rules.masks.shape == (rows, ceil_div(vocab, 8))
        sampled = torch.empty(rows, dtype=int32)
        slots = interface.SamplerState(
            address(state.settings),
            address(state.keys, torch.int64),
            address(state.bias),
            address(state.seen, int32),
        )
        masks = address(rules.masks if rules else None, torch.uint8)
        penalised = address(rules.penalised if rules else None, torch.uint8)
        self._native.moot_sample(
            self._pool,
            native_batch(batch),
            address(logits),
            vocab,
            slots,
            masks,
            penalised,
            sampled.data_ptr(),
        )
        return sampled

    def score(self, logits: Tensor, tokens: Tensor, num_top: int) -> Scores:
        return sampling.score(logits, tokens, num_top)

    def join(self, table: Matrix, batch: Batch, residual: Tensor, spec: JoinSpec) -> Activations:
        joined = drafting.join(self.embed(table, batch, 1.0), residual, spec)
        return Activations(pad(joined, (0, -joined.shape[1] % interface.COLUMN_STEP)), batch.phase)

    def accept(self, batch: Batch, tokens: Tensor, runs: Tensor, count: int) -> Tensor:
        return drafting.accept(batch, tokens, runs, count)

    def new_recorder(self, uses_torch: bool) -> Recorder | None:
        return None if uses_torch else self.record

    def record(self, run: Callable[[], Result]) -> tuple[Result, recording.Replay]:
        """Records the operations that `run` calls, without running them. It may otherwise only take views."""
        return recording.record(self._native, self._blocks, run, owner=(self, run))

    def new_cache(self, spec: CacheSpec, count: int, int8: bool) -> Cache:
        if isinstance(spec, AttentionSpec) and spec.head_dim > MAX_HEAD_DIM:
            raise CheckpointError(
                f"attention heads of {spec.head_dim} are too wide; use a model with at most {MAX_HEAD_DIM}"
            )
        spec.check_kernel_limits()
        cache = super().new_cache(spec, count, int8)
        self._native.moot_prefer_huge_pages(cache.data.data_ptr(), cache.data.nbytes)
        return cache
