"""A matmul's operands, and the part of them that its program is compiled for."""

from typing import Literal, NamedTuple

import torch

from moot.kernels.cuda.packing import TiledMatrix, Tiling
from moot.kernels.cuda.routing import CudaRouting
from moot.kernels.cuda.target import Argument, Launch, Machine, Program
from moot.kernels.records import Activations, Role

Factor = Literal["BOTH", "GATE_ONLY", "UP_ONLY"]
"""As in gated.cuh."""


class Variant(NamedTuple):
    tilings: tuple[Tiling, ...]
    bf16: bool
    experts: int
    """0 for a plain matrix."""
    top_k: int
    pairs_per_input: int
    factor: Factor

    def program(self, name: str, **defines: int | str) -> Program:
        encodings = zip(("FIRST", "SECOND"), (tiling.encoding for tiling in self.tilings), strict=False)
        routing = {"EXPERTS": self.experts, "TOP_K": self.top_k, "PAIRS_PER_INPUT": self.pairs_per_input}
        return Program.of(
            name, BF16=int(self.bf16), FACTOR=self.factor, **dict(encodings), **routing, **defines
        )


class Product(NamedTuple):
    """`x` times one matrix, or times gate and up. With routing, `x` has a row per token or per pair."""

    x: Activations
    matrices: tuple[TiledMatrix, ...]
    routing: CudaRouting | None = None
    factor: Factor = "BOTH"

    @property
    def tokens(self) -> int:
        return (self.routing.experts if self.routing else self.x.values).shape[0]

    @property
    def variant(self) -> Variant:
        values, tilings = self.x.values, tuple(matrix.tiling for matrix in self.matrices)
        experts, top_k = (self.routing.num_experts, self.routing.experts.shape[1]) if self.routing else (0, 1)
        pairs_per_input = self.tokens * top_k // values.shape[0]
        return Variant(tilings, values.dtype == torch.bfloat16, experts, top_k, pairs_per_input, self.factor)

    @property
    def operands(self) -> list[Argument]:
        """The fields with which every matmul's `Args` begins."""
        return [
            *(field for matrix in self.matrices for field in matrix.pointers),
            self.x.values,
            self.x.squares,
        ]

    def reordered(self, machine: Machine) -> "Product":
        """With `x` gathered into the matrices' column order, if they have one."""
        x, order, routing = self.x, self.matrices[0].order, self.routing
        if order is None:
            return self
        variant = self.variant
        out = x.values.new_empty(self.tokens * variant.top_k, x.values.shape[1])
        # Under float16, `squares` is what keeps the values in range, so it stays with them.
        applied, kept = (x.squares, None) if variant.bf16 else (None, x.squares)
        machine.run(
            Launch(Program.of("reorder", BF16=int(variant.bf16)), (len(out), 1), warps=8),
            *(x.values, applied, order, routing.choose_now(machine) if routing else None, out),
            *(order.shape[-1], variant.pairs_per_input, x.role is Role.PROMPT),
        )
        return self._replace(x=Activations(out, x.role, kept))
