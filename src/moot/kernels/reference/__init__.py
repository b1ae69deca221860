"""Plain float32 PyTorch that defines each operation. For tests and diagnosis: slow, and not invariant."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from moot.kernels.base import Kernels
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
from moot.kernels.reference import attention, sampling
from moot.kernels.reference.attention import rms_norm
from moot.quant import QuantTensor


@dataclass(frozen=True)
class DenseMatrix(Matrix):
    weight: Tensor
    bias: Tensor


def _linear(x: Tensor, matrix: Matrix, routing: Routing | None = None) -> Tensor:
    """With routing, `x` has a row for each choice of each token."""
    assert isinstance(matrix, DenseMatrix)
    if routing is None:
        return x @ matrix.weight.T + matrix.bias
    experts = routing.experts.flatten()
    out = x.new_empty(len(x), matrix.shape[-2])
    for expert in experts.unique().tolist():
        out[experts == expert] = x[experts == expert] @ matrix.weight[expert].T + matrix.bias[expert]
    return out


class ReferenceKernels(Kernels):
    name = "the PyTorch reference"

    def __init__(self, device: str = "cpu", dtype: torch.dtype = torch.bfloat16) -> None:
        self.device, self.dtype = torch.device(device), dtype

    def pack(self, weight: QuantTensor, bias: Tensor | None = None) -> Matrix:
        values = weight.dequantize()
        bias = values.new_zeros(weight.shape[:-1]) if bias is None else bias
        return DenseMatrix(weight.shape, values.nbytes, values, bias)

    def embed(self, table: Matrix, batch: Batch, scale: float) -> Tensor:
        assert isinstance(table, DenseMatrix)
        return table.weight[batch.token_table[batch.slots, batch.positions]] * scale

    def add_norm(self, residual: Tensor, update: Update | None, norm: Norm, role: Role) -> Activations:
        if update is not None:
            change = _linear(update.x.values, update.matrix, update.routing)
            if update.routing is not None:
                weights = update.routing.weights
                change = (change.unflatten(0, weights.shape) * weights[..., None]).sum(1)
            residual += update.scale * change
        return Activations(rms_norm(residual, norm), role)

    def project(self, x: Activations, matrices: Sequence[Matrix], scale: float = 1.0) -> Tensor:
        return scale * torch.cat([_linear(x.values, matrix) for matrix in matrices], -1)

    def attend(self, qkv: Tensor, spec: AttentionSpec, cache: KVCache, batch: Batch) -> Activations:
        return Activations(attention.attend(qkv, spec, cache, batch), batch.role)

    def route(self, x: Activations, router: Matrix, top_k: int, renormalize: bool) -> Routing:
        logits = _linear(x.values, router)
        experts = logits.argsort(dim=-1, descending=True, stable=True)[:, :top_k]
        weights = logits.softmax(-1).gather(-1, experts)
        return Routing(experts.int(), weights / weights.sum(-1, keepdim=True) if renormalize else weights)

    def gate(self, x: Activations, gate: Matrix, up: Matrix, routing: Routing | None = None) -> Activations:
        rows = x.values if routing is None else x.values.repeat_interleave(routing.experts.shape[1], 0)
        hidden = torch.nn.functional.silu(_linear(rows, gate, routing)) * _linear(rows, up, routing)
        return Activations(hidden, x.role)

    def sample(self, logits: Tensor, state: SamplerState, batch: Batch, masks: Tensor | None) -> Tensor:
        return sampling.sample(logits, state, batch, masks)
