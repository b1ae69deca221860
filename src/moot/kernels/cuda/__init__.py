"""The operations on an NVIDIA GPU. source/ holds the kernels; the modules here size and launch them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from moot.kernels.base import Kernels
from moot.kernels.cuda.attention import Attention, padded_head_dim
from moot.kernels.cuda.decode import DecodeMatmuls
from moot.kernels.cuda.packing import BAND_ROWS, STEP_COLUMNS, pack, tiled
from moot.kernels.cuda.prefill import PrefillMatmuls
from moot.kernels.cuda.routing import CudaRouting, route
from moot.kernels.cuda.target import Launch, Machine, Program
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
from moot.quant.encoding import ceil_div

SAMPLER_RUNS = 1024
"""As `RUNS` in logits.cuh."""


def _own(routing: Routing | None) -> CudaRouting | None:
    assert routing is None or isinstance(routing, CudaRouting)
    return routing


class CudaKernels(Kernels):
    def __init__(self, machine: Machine, dtype: torch.dtype) -> None:
        self.name, self.device, self.dtype = machine.name, machine.device, dtype
        self._machine, self._bf16 = machine, int(dtype == torch.bfloat16)
        self._decode, self._prefill = DecodeMatmuls(machine, dtype), PrefillMatmuls(machine, dtype)
        self._attention = Attention(machine, dtype)

    def prepare(self, rehearse: Callable[[], None]) -> None:
        with self._machine.rehearsal():
            rehearse()

    def cached_head_dim(self, head_dim: int) -> int:
        return padded_head_dim(head_dim)

    def pack(self, weight: QuantTensor, bias: Tensor | None = None) -> Matrix:
        return pack(weight, bias, self.dtype)

    def embed(self, table: Matrix, batch: Batch, scale: float) -> Tensor:
        table, tokens = tiled(table), batch.token_table
        residual = table.row_scale.new_empty(len(batch.slots), table.shape[1])
        program = Program.of("embed", BF16=self._bf16, FIRST=table.tiling.encoding)
        self._machine.run(
            Launch(program, (len(residual), ceil_div(table.tiling.steps, 8)), warps=8),
            *table.pointers,
            *(tokens, batch.slots, batch.positions, residual, tokens.stride(0), table.shape[1], float(scale)),
        )
        return residual

    def add_norm(self, residual: Tensor, update: Update | None, norm: Norm, role: Role) -> Activations:
        tokens, width = residual.shape
        padded = STEP_COLUMNS * ceil_div(width, STEP_COLUMNS)
        outputs, weights, scale = None, None, 1.0  # of experts, for the norm kernel to add
        if update is not None:
            matrix, routing, scale = tiled(update.matrix), _own(update.routing), float(update.scale)
            if role is Role.GENERATED:
                if deferred := self._decode.update(residual, update.x, matrix, routing, scale, norm):
                    return deferred
            elif routing is None:
                self._prefill.run("UPDATE", update.x, matrix, matrix, residual, scale=scale)
            else:
                outputs, weights = (
                    update.x.values.new_empty(update.x.values.shape[0], padded),
                    routing.weights,
                )
                self._prefill.run("EXPERT", update.x, matrix, matrix, outputs, routing)
        out = residual.new_empty(tokens, padded, dtype=self.dtype)
        program = Program.of("rms_norm", BF16=self._bf16, TOP_K=0 if weights is None else weights.shape[1])
        self._machine.run(
            Launch(program, (tokens, 1), warps=8),
            *(
                residual,
                outputs,
                weights,
                norm.weight,
                out,
                width,
                role is Role.PROMPT,
                scale,
                float(norm.eps),
            ),
        )
        return Activations(out, role)

    def project(self, x: Activations, matrices: Sequence[Matrix], scale: float = 1.0) -> Tensor:
        out = x.values.new_empty(x.values.shape[0], sum(m.shape[0] for m in matrices), dtype=torch.float32)
        start = 0
        for matrix in map(tiled, matrices):
            columns = out[:, start:] if start else out
            if x.role is Role.GENERATED:
                self._decode.project(x, matrix, columns, float(scale))
            else:
                self._prefill.run("PROJECT", x, matrix, matrix, columns, scale=float(scale))
            start += matrix.tiling.rows
        return out

    def attend(self, qkv: Tensor, spec: AttentionSpec, cache: KVCache, batch: Batch) -> Activations:
        return Activations(self._attention(qkv, spec, cache, batch), batch.role)

    def route(self, x: Activations, router: Matrix, top_k: int, renormalize: bool) -> Routing:
        return route(self._machine, self.project(x, [router]), top_k, renormalize, x.role)

    def gate(self, x: Activations, gate: Matrix, up: Matrix, routing: Routing | None = None) -> Activations:
        gate, up = tiled(gate), tiled(up)
        out = x.values.new_empty(
            routing.experts.numel() if routing else x.values.shape[0], BAND_ROWS * gate.tiling.bands
        )
        if x.role is Role.GENERATED:
            self._decode.gate(x, gate, up, out, _own(routing))
        else:
            self._prefill.run("GATE", x, gate, up, out, _own(routing))
        if self._bf16:
            return Activations(out, x.role)
        squares = out.new_empty(len(out), gate.tiling.tiles, dtype=torch.float32)
        self._machine.run(
            Launch(Program.of("narrow", BF16=0), (len(out), 1), 1), out, squares, out.shape[1] // 2
        )
        return Activations(out, x.role, squares)

    def sample(self, logits: Tensor, state: SamplerState, batch: Batch, masks: Tensor | None) -> Tensor:
        (rows, vocab_size), tokens = logits.shape, batch.token_table
        picks, lists = tokens.new_empty(rows), tokens.new_empty(rows, vocab_size, 2)
        leaders, run_length = (
            tokens.new_empty(rows, SAMPLER_RUNS, 2),
            32 * ceil_div(vocab_size, 32 * SAMPLER_RUNS),
        )
        adjusted = (
            logits,
            state.settings,
            state.bias,
            state.seen,
            masks,
            batch.slots,
            leaders,
            vocab_size,
            run_length,
        )
        self._machine.run(Launch(Program.of("sample_scan", BF16=0), (SAMPLER_RUNS // 8, rows), 8), *adjusted)
        self._machine.run(
            Launch(Program.of("sample_pick", BF16=0), (rows, 1), SAMPLER_RUNS // 32),
            *(*adjusted, state.keys, batch.positions, tokens, picks, lists, tokens.stride(0)),
        )
        return picks
