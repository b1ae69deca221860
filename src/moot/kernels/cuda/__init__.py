"""The operations on an NVIDIA GPU. source/ holds the kernels; the modules here size and launch them."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from moot.kernels.base import Kernels
from moot.kernels.cuda import attention, decode, delta, latent, lookup, prefill, sampling
from moot.kernels.cuda.packing import BAND_ROWS, STEP_COLUMNS, pack, tiled
from moot.kernels.cuda.product import Factor, Product, Turn
from moot.kernels.cuda.routing import CudaRouting, held, is_partial, route
from moot.kernels.cuda.target import Launch, Machine, Program
from moot.kernels.records import Activations, Batch, Cache, Matrix, Role, Routing, SamplerState, Update
from moot.kernels.specs import AttentionSpec, DeltaSpec, JoinSpec, LatentSpec, Norm, RouterSpec
from moot.quant import QuantTensor


class CudaKernels(Kernels):
    def __init__(self, machine: Machine, dtype: torch.dtype) -> None:
        self.name, self.device, self.dtype = machine.name, machine.device, dtype
        self._machine, self._bf16 = machine, int(dtype == torch.bfloat16)
        self._attention = attention.Attention(machine, dtype)
        self.recordable = self.device.type == "cuda"

    def prepare(self, rehearse: Callable[[], None]) -> None:
        with self._machine.rehearsal():
            rehearse()

    def cached_head_dim(self, head_dim: int) -> int:
        return attention.padded_head_dim(head_dim)

    def pack(self, weight: QuantTensor, bias: Tensor | None = None) -> Matrix:
        return pack(weight, bias, self.dtype)

    def embed(self, table: Matrix, batch: Batch, scale: float) -> Tensor:
        return lookup.embed(self._machine, self.dtype, tiled(table), batch, scale)

    def add_norm(self, residual: Tensor, update: Update | None, norm: Norm, role: Role) -> Activations:
        tokens, width = residual.shape
        padded = width + -width % STEP_COLUMNS
        outputs, routing, scale = None, None, 1.0  # of experts, for the norm kernel to add
        if update is not None:
            product, scale = self._product(update.x, [update.matrix], update.routing), float(update.scale)
            if role is Role.GENERATED:
                if deferred := decode.update(self._machine, product, residual, scale, norm):
                    return deferred
            elif update.routing is None:
                prefill.multiply(self._machine, "UPDATE", product, residual, scale)
            else:
                routing = update.routing
                outputs = residual.new_empty(routing.weights.numel(), padded, dtype=torch.bfloat16)
                prefill.multiply(self._machine, "EXPERT", product, outputs)
        out = residual.new_empty(tokens, padded, dtype=self.dtype)
        choices = (routing.experts, routing.weights) if routing else (None, None)
        self._machine.run(
            _plan_norm(self._bf16, routing.spec if routing else None, is_partial(routing), tokens),
            *(residual, outputs, *choices, norm.weight, out, *held(routing)),
            *(width, role is Role.PROMPT, scale, float(norm.eps)),
        )
        return Activations(out, role)

    def project(self, x: Activations, matrices: Sequence[Matrix], scale: float = 1.0) -> Tensor:
        return self._project(x, matrices, float(scale), "HURRIES" if len(matrices) == 1 else "WAITS")

    def attend(self, qkv: Tensor, spec: AttentionSpec, cache: Cache, batch: Batch) -> Activations:
        return Activations(self._attention(qkv, spec, cache, batch), batch.role)

    def attend_latent(
        self, q: Tensor, kv: Tensor, spec: LatentSpec, cache: Cache, batch: Batch
    ) -> Activations:
        return Activations(latent.attend(self._machine, self.dtype, q, kv, spec, cache, batch), batch.role)

    def recur(self, inputs: Tensor, spec: DeltaSpec, cache: Cache, batch: Batch) -> Activations:
        return Activations(delta.recur(self._machine, self.dtype, inputs, spec, cache, batch), batch.role)

    def route(self, x: Activations, router: Matrix, spec: RouterSpec) -> Routing:
        return route(self._machine, self._project(x, [router], 1.0, "WAITS"), spec, x.role)

    def gate(
        self,
        x: Activations,
        gate: Matrix,
        up: Matrix,
        routing: Routing | None = None,
        limit: float | None = None,
    ) -> Activations:
        if tiled(gate).order_digest == tiled(up).order_digest:
            out = self._gated(self._product(x, [gate, up], routing, limit=limit))
        else:
            out = self._gated(self._product(x, [gate, gate], routing, "GATE_ONLY", limit))
            out *= self._gated(self._product(x, [up, up], routing, "UP_ONLY", limit))
        if self._bf16:
            return Activations(out, x.role)
        rows, width = out.shape
        squares = out.new_empty(rows, width // 16, dtype=torch.float32)
        self._machine.run(Launch(Program.of("narrow", BF16=0), (rows, 1), warps=1), out, squares, width // 8)
        return Activations(out.view(torch.float16), x.role, squares)

    def sample(self, logits: Tensor, state: SamplerState, batch: Batch, masks: Tensor | None) -> Tensor:
        return sampling.sample(self._machine, logits, state, batch, masks)

    def join(self, table: Matrix, batch: Batch, residual: Tensor, spec: JoinSpec) -> Activations:
        joined = lookup.join(self._machine, self.dtype, tiled(table), batch, residual, spec)
        return Activations(joined, batch.role)

    def accept(self, batch: Batch, tokens: Tensor, runs: Tensor, count: int) -> Tensor:
        return lookup.accept(self._machine, batch, tokens, runs, count)

    def _project(self, x: Activations, matrices: Sequence[Matrix], scale: float, turn: Turn) -> Tensor:
        out = x.values.new_empty(x.values.shape[0], sum([m.shape[0] for m in matrices]), dtype=torch.float32)
        start = 0
        for matrix in matrices:
            product, columns = self._product(x, [matrix]), out[:, start:] if start else out
            if x.role is Role.GENERATED:
                follows = start > 0 and product.x is x
                decode.project(self._machine, product, columns, scale, "FOLLOWS" if follows else turn)
            else:
                prefill.multiply(self._machine, "PROJECT", product, columns, scale)
            start += matrix.shape[0]
        return out

    def _product(
        self,
        x: Activations,
        matrices: Sequence[Matrix],
        routing: Routing | None = None,
        factor: Factor = "BOTH",
        limit: float | None = None,
    ) -> Product:
        assert routing is None or isinstance(routing, CudaRouting)
        product = Product(x, tuple(map(tiled, matrices)), routing, factor, limit)
        return product if product.matrices[0].order is None else product.reordered(self._machine)

    def _gated(self, product: Product) -> Tensor:
        rows = product.routing.experts.numel() if product.routing else product.tokens
        out = product.x.values.new_empty(
            rows, BAND_ROWS * product.matrices[0].tiling.bands, dtype=torch.bfloat16
        )
        if product.x.role is Role.GENERATED:
            decode.gate(self._machine, product, out)
        else:
            prefill.multiply(self._machine, "GATE", product, out)
        return out


@lru_cache(1024)
def _plan_norm(bf16: int, router: RouterSpec | None, partial: int, tokens: int) -> Launch:
    top_k, weighed = (router.choices, int(router.weighs_input)) if router else (0, 0)
    program = Program.of("rms_norm", BF16=bf16, TOP_K=top_k, WEIGHS_INPUT=weighed, PARTIAL=partial)
    return Launch(program, (tokens, 1), warps=8)
