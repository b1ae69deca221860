"""Launches the choice of experts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moot.core.errors import CheckpointError
from moot.kernels.cuda.target import Argument, Launch, Machine, Program
from moot.kernels.records import Role, Routing
from moot.quant.encoding import ceil_div

COUNT_STRIDE = 8
"""As in routing.cuh."""
MAX_SELF_ROUTED = 12
"""Up to this many generated tokens, the kernels that need the choices make them."""


@dataclass(frozen=True)
class CudaRouting(Routing):
    num_experts: int
    router: tuple[Argument, ...]
    """As `Router` in routing.cuh."""
    counts: Tensor | None
    lists: Tensor | None
    """For prompts, each expert's pairs."""

    @property
    def sizes(self) -> tuple[int, int]:
        return self.num_experts, self.experts.shape[1]


def route(machine: Machine, logits: Tensor, top_k: int, renormalize: bool, role: Role) -> CudaRouting:
    if top_k > 32:
        raise CheckpointError(f"the GPU kernels route to at most 32 experts, not {top_k}; pass --device cpu")
    tokens, num_experts = logits.shape
    experts, weights = logits.new_empty(tokens, top_k, dtype=torch.int32), logits.new_empty(tokens, top_k)
    counts = lists = None
    if role is Role.PROMPT:
        counts, lists = experts.new_zeros(num_experts, COUNT_STRIDE), experts.new_empty(num_experts, tokens)
    elif tokens <= MAX_SELF_ROUTED:
        return CudaRouting(
            experts, weights, num_experts, (logits, experts, weights, False, renormalize), None, None
        )
    router = (logits, experts, weights, True, renormalize)
    program = Program.of("route", BF16=0, EXPERTS=num_experts, TOP_K=top_k)
    machine.run(Launch(program, (ceil_div(tokens, 4), 1), warps=4), *router, counts, lists, tokens)
    return CudaRouting(experts, weights, num_experts, router, counts, lists)
