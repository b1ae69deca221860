"""Plain float32 PyTorch defines each operation. It is slow, and serves tests and diagnosis."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from moot.kernels.reference import attention, delta, drafting, mixing, ngrams, sampling, sparse
from moot.kernels.reference.attention import rms_norm
from moot.kernels.reference.routing import route
from moot.kernels.specs import (
    SILU,
    Activation,
    AttentionSpec,
    DeltaSpec,
    JoinSpec,
    MlaSpec,
    NgramGateSpec,
    NgramHash,
    Nonlinearity,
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


@dataclass(frozen=True)
class DenseMatrix(Matrix):
    weight: Tensor
    bias: Tensor


def _activate(gate: Tensor, up: Tensor | float, activation: Activation) -> Tensor:
    match activation.function:
        case Nonlinearity.SILU:
            return silu(gate) * up
        case Nonlinearity.GELU_TANH:
            return gelu(gate, approximate="tanh") * up
        case Nonlinearity.RELU_SQUARED:
            return gate.relu().square() * up
        case Nonlinearity.CLAMPED_SILU:
            assert isinstance(up, Tensor), "this function needs a gate"
            gate = gate.clamp(max=activation.limit)
            return gate * (1.702 * gate).sigmoid() * (up.clamp(-activation.limit, activation.limit) + 1)


class ReferenceKernels(StagedKernels):
    name = "the PyTorch reference"

    def __init__(self, device: str = "cpu", dtype: torch.dtype = torch.bfloat16) -> None:
        self.device = torch.device(device)
        self.dtype = dtype

    def pack(self, weight: QuantTensor, bias: Tensor | None = None) -> Matrix:
        values = weight.dequantize()
        bias = values.new_zeros(weight.shape[:-1]) if bias is None else bias
        return DenseMatrix(weight.shape, values.nbytes, values, bias)

    def linear(self, x: Tensor, matrix: Matrix, routing: Routing | None = None) -> Tensor:
        """Every matmul goes through here. With routing, `x` has a row for each choice of each token."""
        assert isinstance(matrix, DenseMatrix)
        if routing is None:
            return x @ matrix.weight.T + matrix.bias
        experts = routing.experts.flatten() - (routing.local_experts.start if routing.local_experts else 0)
        out = x.new_zeros(len(x), matrix.shape[-2])
        for expert in set(experts.tolist()).intersection(range(len(matrix.weight))):
            rows = experts == expert
            out[rows] = x[rows] @ matrix.weight[expert].T + matrix.bias[expert]
        return out

    def embed(self, table: Matrix, batch: Batch, scale: float) -> Tensor:
        assert isinstance(table, DenseMatrix)
        return table.weight[batch.token_table[batch.slots, batch.positions]] * scale

    def add_norm(
        self, residual: Tensor, update: PendingMatmul | None, norm: Norm, phase: Phase
    ) -> Activations:
        if update is not None:
            change = self.linear(update.x.values, update.matrix, update.routing)
            if routing := update.routing:
                change = change.unflatten(0, routing.weights.shape)
                if not routing.spec.weighs_input:
                    change = change * routing.weights[..., None]
                change = change.sum(1)
            residual += update.scale * change
        return Activations(rms_norm(residual, norm), phase)

    def add_normed(
        self, output: Tensor, norm: Norm, residual: Residual, phase: Phase, carry: float = 1.0
    ) -> Activations:
        residual.values.mul_(carry).add_(rms_norm(output, norm), alpha=residual.scale)
        output.zero_()
        return self.norm(residual.values, residual.next_norm, phase)

    def add_to_streams(
        self, values: Tensor, streams: int, update: StreamUpdate | None, norm: Norm, phase: Phase
    ) -> Activations:
        return mixing.add(values, streams, update, norm, phase)

    def weigh_streams(
        self, normed: Activations, logits: Tensor, mixer: StreamMixer
    ) -> tuple[Activations, Tensor | None]:
        return mixing.weigh(normed, logits, mixer)

    def project(self, x: Activations, matrices: Sequence[Matrix], scale: float = 1.0) -> Tensor:
        return scale * torch.cat([self.linear(x.values, matrix) for matrix in matrices], -1)

    def mean_squares(self, qkv: Tensor, spec: WideNormSpec) -> Tensor:
        parts = qkv[:, : sum(spec.widths)].split(spec.widths, 1)
        return torch.stack([part.square().sum(1) for part in parts], 1) * qkv.new_tensor(spec.shares)

    def wide_norm(self, qkv: Tensor, spec: WideNormSpec, means: Tensor) -> None:
        parts = qkv[:, : sum(spec.widths)].split(spec.widths, 1)
        for part, norm, mean in zip(parts, spec.norms, means.split(1, 1), strict=True):
            part *= torch.rsqrt(mean + norm.eps) * norm.weight

    def attend(self, qkv: Tensor, spec: AttentionSpec, cache: Cache, batch: Batch) -> Activations:
        return Activations(attention.attend(qkv, spec, cache, batch), batch.phase)

    def attend_mla(self, q: Tensor, kv: Tensor, spec: MlaSpec, cache: Cache, batch: Batch) -> Activations:
        return Activations(attention.attend_mla(q, kv, spec, cache, batch), batch.phase)

    def choose_groups(self, inputs: Tensor, spec: SparseAttentionSpec, cache: Cache, batch: Batch) -> Tensor:
        return sparse.choose_groups(inputs, spec, cache, batch)

    def attend_groups(
        self, inputs: Tensor, groups: Tensor, spec: SparseAttentionSpec, cache: Cache, batch: Batch
    ) -> Activations:
        return Activations(sparse.attend(inputs, groups, spec, cache, batch), batch.phase)

    def embed_ngrams(self, table: HostTable, hashes: NgramHash, batch: Batch) -> Tensor:
        return ngrams.embed(table, hashes, batch)

    def add_ngrams(
        self, inputs: Tensor, values: Tensor, spec: NgramGateSpec, cache: Cache, batch: Batch
    ) -> None:
        ngrams.add(inputs, values, spec, cache, batch)

    def gated_delta_rule(self, inputs: Tensor, spec: DeltaSpec, cache: Cache, batch: Batch) -> Activations:
        return Activations(delta.gated_delta_rule(inputs, spec, cache, batch), batch.phase)

    def route(self, x: Activations, router: Matrix, spec: RouterSpec) -> Routing:
        return route(self.linear(x.values, router), spec)

    def gate_up_act(
        self,
        x: Activations,
        gate: Matrix | None,
        up: Matrix,
        routing: Routing | None = None,
        activation: Activation = SILU,
    ) -> Activations:
        rows = x.values if routing is None else x.values.repeat_interleave(routing.spec.choices, 0)
        if routing is not None and routing.spec.weighs_input:
            rows = rows * routing.weights.view(-1, 1)
        ups = self.linear(rows, up, routing)
        if gate is None:
            return Activations(_activate(ups, 1.0, activation), x.phase)
        return Activations(_activate(self.linear(rows, gate, routing), ups, activation), x.phase)

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        logits.copy_(torch.where(logits.isfinite(), cap * (logits / cap).tanh(), torch.nan))

    def sample(self, logits: Tensor, state: SamplerState, batch: Batch, rules: RowRules | None) -> Tensor:
        return sampling.sample(logits, state, batch, rules)

    def score(self, logits: Tensor, tokens: Tensor, num_top: int) -> Scores:
        return sampling.score(logits, tokens, num_top)

    def join(self, table: Matrix, batch: Batch, residual: Tensor, spec: JoinSpec) -> Activations:
        return Activations(drafting.join(self.embed(table, batch, 1.0), residual, spec), batch.phase)

    def accept(self, batch: Batch, tokens: Tensor, runs: Tensor, count: int) -> Tensor:
        return drafting.accept(batch, tokens, runs, count)
