"""This back end runs on NVIDIA GPUs. `source/` holds the kernels, and the modules here launch them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from moot.kernels.base import PrefillRecorder, Recorder
from moot.kernels.cuda import (
    attention,
    decode,
    delta,
    elementwise,
    heads,
    latent_decode,
    latent_prefill,
    lookup,
    mixing,
    ngrams,
    prefill,
    sampling,
    sparse,
)
from moot.kernels.cuda.gemm import Factor, GemmArgs, PdlMode
from moot.kernels.cuda.graphs import GraphRecorder
from moot.kernels.cuda.packing import BAND_ROWS, STEP_COLUMNS, pack, tiled
from moot.kernels.cuda.piecewise import PiecewiseRecorder, mixer
from moot.kernels.cuda.routing import CudaRouting, is_partial, local_experts, route
from moot.kernels.cuda.target import Launch, Launcher, Program
from moot.kernels.specs import (
    SILU,
    Activation,
    AttentionSpec,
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


class CudaKernels(StagedKernels):
    """In decode, each down projection is fused with its addition and with the start of the next norm."""

    def __init__(self, launcher: Launcher, dtype: torch.dtype) -> None:
        self.name = launcher.name
        self.device = launcher.device
        self.dtype = dtype
        self._launcher = launcher
        self._bf16 = int(dtype == torch.bfloat16)
        self._attention = attention.Attention(launcher, dtype)
        self.recordable = self.device.type == "cuda"

    @property
    def launcher(self) -> Launcher:
        return self._launcher

    def precompile(self, dry_run: Callable[[], None]) -> None:
        with self._launcher.precompiling():
            dry_run()

    def new_recorder(self, uses_torch: bool) -> Recorder | None:
        return GraphRecorder()

    def new_prefill_recorder(self) -> PrefillRecorder | None:
        return PiecewiseRecorder(self._launcher) if self.recordable else None

    def close(self) -> None:
        self._launcher.close()

    def host_memory(self, nbytes: int) -> Tensor:
        return self._launcher.host_memory(nbytes)

    def cached_head_dim(self, head_dim: int) -> int:
        return heads.padded_head_dim(head_dim)

    def pack(self, weight: QuantTensor, bias: Tensor | None = None) -> Matrix:
        return pack(weight, bias, self.dtype)

    def embed(self, table: Matrix, batch: Batch, scale: float) -> Tensor:
        return lookup.embed(self._launcher, self.dtype, tiled(table), batch, scale)

    def add_norm(
        self, residual: Tensor, update: PendingMatmul | None, norm: Norm, phase: Phase
    ) -> Activations:
        if update is None:
            return self._rms_norm(residual, norm, phase)
        gemm = self._gemm(update.x, [update.matrix], update.routing)
        scale = float(update.scale)
        if phase is Phase.DECODE:
            deferred = decode.update(self._launcher, gemm, residual, scale, norm)
            return deferred or self._rms_norm(residual, norm, phase, undeferred=True)
        if update.routing is None:
            prefill.multiply(self._launcher, "UPDATE", gemm, residual, scale)
            return self._rms_norm(residual, norm, phase)
        shape = (update.routing.weights.numel(), _padded(residual.shape[1]))
        expert_outputs = residual.new_empty(shape, dtype=torch.bfloat16)
        prefill.multiply(self._launcher, "BFLOAT16", gemm, expert_outputs)
        return self._rms_norm(residual, norm, phase, expert_outputs, update.routing, scale)

    def add_normed(
        self, output: Tensor, norm: Norm, residual: Residual, phase: Phase, carry: float = 1.0
    ) -> Activations:
        out = elementwise.add_normed(self._launcher, self.dtype, output, norm, residual, phase, carry)
        return Activations(out, phase)

    def add_to_streams(
        self, values: Tensor, streams: int, update: StreamUpdate | None, norm: Norm, phase: Phase
    ) -> Activations:
        return mixing.add(self._launcher, self.dtype, values, streams, update, norm, phase)

    def mix_streams(self, normed: Activations, mixer: StreamMixer) -> tuple[Activations, Tensor | None]:
        """A prompt's logits are as wide as all its streams, so they cross memory in 16 bits."""
        if normed.phase is Phase.DECODE:
            return super().mix_streams(normed, mixer)
        gemm = self._gemm(self.gate_up_act(normed, None, mixer.down), [mixer.up])
        logits = torch.empty_like(normed.values, dtype=torch.bfloat16)
        prefill.multiply(self._launcher, "BFLOAT16", gemm, logits)
        return self.weigh_streams(normed, logits, mixer)

    def weigh_streams(
        self, normed: Activations, logits: Tensor, mixer: StreamMixer
    ) -> tuple[Activations, Tensor | None]:
        return mixing.weigh(self._launcher, self.dtype, normed, logits, mixer)

    def project(self, x: Activations, matrices: Sequence[Matrix], scale: float = 1.0) -> Tensor:
        pdl_mode: PdlMode = "TRIGGER_FIRST" if len(matrices) == 1 else "WAIT_FIRST"
        return self._project(x, matrices, float(scale), pdl_mode)

    def mean_squares(self, qkv: Tensor, spec: WideNormSpec) -> Tensor:
        return elementwise.mean_squares(self._launcher, qkv, spec)

    def wide_norm(self, qkv: Tensor, spec: WideNormSpec, means: Tensor) -> None:
        elementwise.wide_norm(self._launcher, qkv, spec, means)

    @mixer
    def attend(self, qkv: Tensor, spec: AttentionSpec, cache: Cache, batch: Batch) -> Activations:
        return Activations(self._attention(qkv, spec, cache, batch), batch.phase)

    @mixer
    def attend_mla(self, q: Tensor, kv: Tensor, spec: MlaSpec, cache: Cache, batch: Batch) -> Activations:
        assert spec.key_up.dtype == spec.value_up.dtype == self.dtype
        attend = latent_prefill.attend if batch.phase is Phase.PREFILL else latent_decode.attend
        return Activations(attend(self._launcher, q, kv, spec, cache, batch), batch.phase)

    def choose_groups(self, inputs: Tensor, spec: SparseAttentionSpec, cache: Cache, batch: Batch) -> Tensor:
        return sparse.choose_groups(self._launcher, self.dtype, inputs, spec, cache, batch)

    def attend_groups(
        self, inputs: Tensor, groups: Tensor, spec: SparseAttentionSpec, cache: Cache, batch: Batch
    ) -> Activations:
        return Activations(
            sparse.attend(self._launcher, self.dtype, inputs, groups, spec, cache, batch), batch.phase
        )

    def embed_ngrams(self, table: HostTable, hashes: NgramHash, batch: Batch) -> Tensor:
        return ngrams.embed(self._launcher, table, hashes, batch)

    def add_ngrams(
        self, inputs: Tensor, values: Tensor, spec: NgramGateSpec, cache: Cache, batch: Batch
    ) -> None:
        ngrams.add(self._launcher, self.dtype, inputs, values, spec, cache, batch)

    @mixer
    def gated_delta_rule(self, inputs: Tensor, spec: DeltaSpec, cache: Cache, batch: Batch) -> Activations:
        return Activations(
            delta.gated_delta_rule(self._launcher, self.dtype, inputs, spec, cache, batch), batch.phase
        )

    def route(self, x: Activations, router: Matrix, spec: RouterSpec) -> Routing:
        return route(self._launcher, self._project(x, [router], 1.0, "WAIT_FIRST"), spec, x.phase)

    def route_as_leader(
        self, x: Activations, router: Matrix, spec: RouterSpec, broadcast: Callable[[Tensor], Tensor]
    ) -> Routing:
        """Shares the logits, since later kernels may make the choice from them by themselves."""
        return route(self._launcher, broadcast(self._project(x, [router], 1.0, "WAIT_FIRST")), spec, x.phase)

    def gate_up_act(
        self,
        x: Activations,
        gate: Matrix | None,
        up: Matrix,
        routing: Routing | None = None,
        activation: Activation = SILU,
    ) -> Activations:
        if gate is None:
            out = self._gated(self._gemm(x, [up], routing, "GATE_ONLY", activation))
        elif tiled(gate).order_digest == tiled(up).order_digest:
            out = self._gated(self._gemm(x, [gate, up], routing, activation=activation))
        else:
            out = self._gated(self._gemm(x, [gate, gate], routing, "GATE_ONLY", activation))
            out *= self._gated(self._gemm(x, [up, up], routing, "UP_ONLY", activation))
        return Activations(out, x.phase) if self._bf16 else elementwise.narrow(self._launcher, out, x.phase)

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        elementwise.soft_cap(self._launcher, logits, cap)

    def sample(self, logits: Tensor, state: SamplerState, batch: Batch, rules: RowRules | None) -> Tensor:
        return sampling.sample(self._launcher, logits, state, batch, rules)

    def score(self, logits: Tensor, tokens: Tensor, num_top: int) -> Scores:
        return sampling.score(self._launcher, logits, tokens, num_top)

    def join(self, table: Matrix, batch: Batch, residual: Tensor, spec: JoinSpec) -> Activations:
        joined = lookup.join(self._launcher, self.dtype, tiled(table), batch, residual, spec)
        return Activations(joined, batch.phase)

    def accept(self, batch: Batch, tokens: Tensor, runs: Tensor, count: int) -> Tensor:
        return lookup.accept(self._launcher, batch, tokens, runs, count)

    def _rms_norm(
        self,
        residual: Tensor,
        norm: Norm,
        phase: Phase,
        expert_outputs: Tensor | None = None,
        routing: Routing | None = None,
        scale: float = 1.0,
        undeferred: bool = False,
    ) -> Activations:
        """Normalises the residual, after adding any `expert_outputs` to it by their routing weights."""
        tokens, width = residual.shape
        out = residual.new_empty(tokens, _padded(width), dtype=self.dtype)
        choices = (routing.experts, routing.weights) if routing else (None, None)
        self._launcher.run(
            _plan_norm(
                self._bf16, routing.spec if routing else None, is_partial(routing), undeferred, tokens
            ),
            *(residual, expert_outputs, *choices, norm.weight, out, *local_experts(routing)),
            *(width, phase is Phase.PREFILL, scale, float(norm.eps)),
        )
        return Activations(out, phase)

    def _project(self, x: Activations, matrices: Sequence[Matrix], scale: float, pdl_mode: PdlMode) -> Tensor:
        out = x.values.new_empty(x.values.shape[0], sum([m.shape[0] for m in matrices]), dtype=torch.float32)
        start = 0
        for matrix in matrices:
            gemm = self._gemm(x, [matrix])
            columns = out[:, start:] if start else out
            if x.phase is Phase.DECODE:
                follows = start > 0 and gemm.x is x
                decode.project(self._launcher, gemm, columns, scale, "WAIT_LAST" if follows else pdl_mode)
            else:
                prefill.multiply(self._launcher, "PROJECT", gemm, columns, scale)
            start += matrix.shape[0]
        return out

    def _gemm(
        self,
        x: Activations,
        matrices: Sequence[Matrix],
        routing: Routing | None = None,
        factor: Factor = "BOTH",
        activation: Activation = SILU,
    ) -> GemmArgs:
        assert routing is None or isinstance(routing, CudaRouting)
        gemm = GemmArgs(x, tuple(map(tiled, matrices)), routing, factor, activation)
        return gemm if gemm.matrices[0].order is None else gemm.reordered(self._launcher)

    def _gated(self, gemm: GemmArgs) -> Tensor:
        rows = gemm.routing.experts.numel() if gemm.routing else gemm.tokens
        out = gemm.x.values.new_empty(rows, BAND_ROWS * gemm.matrices[0].tiling.bands, dtype=torch.bfloat16)
        if gemm.x.phase is Phase.DECODE:
            decode.gate(self._launcher, gemm, out)
        else:
            prefill.multiply(self._launcher, "GATE" if len(gemm.matrices) == 2 else "UNGATED", gemm, out)
        return out


def _padded(width: int) -> int:
    return width + -width % STEP_COLUMNS


def _plan_norm(bf16: int, router: RouterSpec | None, partial: int, undeferred: bool, tokens: int) -> Launch:
    top_k, weighed = (router.choices, int(router.weighs_input)) if router else (0, 0)
    routing = {"TOP_K": top_k, "WEIGHS_INPUT": weighed, "PARTIAL": partial}
    program = Program.of("rms_norm", BF16=bf16, **routing, UNDEFERRED=int(undeferred))
    return Launch(program, (tokens, 1), warps=8)
