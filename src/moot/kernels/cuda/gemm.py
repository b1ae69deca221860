"""A matmul's operands, and the part of them that its program is compiled for."""

from operator import attrgetter
from typing import Literal, NamedTuple

import torch

from moot.kernels.cuda.packing import TiledMatrix, Tiling
from moot.kernels.cuda.routing import CudaRouting, Rule, is_partial, local_experts
from moot.kernels.cuda.target import Argument, Launch, Launcher, Program, Target
from moot.kernels.specs import SILU, Activation, Nonlinearity
from moot.kernels.types import Activations, Phase

Factor = Literal["BOTH", "GATE_ONLY", "UP_ONLY"]
"""As in gated.cuh."""
PdlMode = Literal["TRIGGER_FIRST", "WAIT_FIRST", "WAIT_LAST"]
"""As in decode_operands.cuh."""

PREFETCH_BYTES = 8 << 20
"""Memory idles while a pass is routed. Fetching more of the experts' weights in that time gains nothing."""

_PLAIN, _TILING = Rule(), attrgetter("tiling")


class Variant(NamedTuple):
    tilings: tuple[Tiling, ...]
    bf16: bool
    rule: Rule
    partial: int
    pairs_per_input: int
    factor: Factor
    nonlinearity: Nonlinearity
    pdl_mode: PdlMode

    @property
    def experts(self) -> int:
        """0 for a plain matrix."""
        return self.rule.EXPERTS

    @property
    def top_k(self) -> int:
        return self.rule.TOP_K

    def early_experts(self, target: Target, tokens: int) -> int:
        """Return how many of the first experts L2 is to fetch before it is known that any token wants them.

        That pays only in a pass that makes at least as many choices as there are experts.
        """
        if target.arch != 90 or self.partial or tokens * self.top_k < self.experts:
            return 0
        expert_bytes = sum(each.tiles * each.steps * each.staged_bytes for each in self.tilings)
        return min(self.experts, PREFETCH_BYTES // expert_bytes)

    def program(self, name: str, **defines: int | str) -> Program:
        encodings = zip(("FIRST", "SECOND"), (tiling.encoding for tiling in self.tilings), strict=False)
        routing = self.rule._asdict() | {"PARTIAL": self.partial, "PAIRS_PER_INPUT": self.pairs_per_input}
        modes = {"FACTOR": self.factor, "NONLINEARITY": int(self.nonlinearity), "PDL_MODE": self.pdl_mode}
        return Program.of(name, BF16=int(self.bf16), **dict(encodings), **routing, **modes, **defines)


class GemmArgs(NamedTuple):
    """`x` times one matrix, or times gate and up. With routing, `x` has a row per token or per pair."""

    x: Activations
    matrices: tuple[TiledMatrix, ...]
    routing: CudaRouting | None = None
    factor: Factor = "BOTH"
    activation: Activation = SILU
    pdl_mode: PdlMode = "TRIGGER_FIRST"

    @property
    def tokens(self) -> int:
        return (self.routing.experts if self.routing else self.x.values).shape[0]

    @property
    def variant(self) -> Variant:
        x, matrices, routing, factor, activation, pdl_mode = self
        tilings, bf16 = tuple(map(_TILING, matrices)), x.values.dtype is torch.bfloat16
        rule, pairs_per_input = _PLAIN, 1
        if routing:
            rule, pairs_per_input = routing.rule, routing.experts.numel() // x.values.shape[0]
        partial = is_partial(routing)
        return Variant(tilings, bf16, rule, partial, pairs_per_input, factor, activation.function, pdl_mode)

    @property
    def operands(self) -> list[Argument]:
        """The fields with which every matmul's `Args` begins."""
        return [*(matrix.pointers for matrix in self.matrices), self.x.values, self.x.squares]

    def reordered(self, launcher: Launcher) -> "GemmArgs":
        """With `x` gathered into the matrices' column order."""
        x, order, routing, variant = self.x, self.matrices[0].order, self.routing, self.variant
        assert order is not None
        out = x.values.new_empty(self.tokens * variant.top_k, x.values.shape[1])
        # Under float16, `squares` is what keeps the values in range, so it stays with them.
        applied, kept = (x.squares, None) if variant.bf16 else (None, x.squares)
        program = Program.of("reorder", BF16=int(variant.bf16), PARTIAL=variant.partial)
        launcher.run(
            Launch(program, (len(out), 1), warps=8),
            *(x.values, applied, order, routing.choose_now(launcher) if routing else None, out),
            *(*local_experts(routing), order.shape[-1], variant.pairs_per_input, x.phase is Phase.PREFILL),
        )
        return self._replace(x=Activations(out, x.phase, kept))
