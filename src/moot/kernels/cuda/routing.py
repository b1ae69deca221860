"""Launches the choice of experts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from moot.core.errors import CheckpointError
from moot.kernels.cuda.target import Launch, Machine, Program
from moot.kernels.records import Role, Routing
from moot.quant.encoding import ceil_div

COUNT_STRIDE = 8
"""As in routing.cuh."""
MAX_SELF_ROUTED = 8
"""Up to this many generated tokens, one for each warp, decode_gate chooses the experts itself."""


@dataclass(frozen=True)
class CudaRouting(Routing):
    num_experts: int
    renormalize: bool
    logits: Tensor | None
    """Set if decode_gate is yet to make the choices."""
    counts: Tensor | None
    lists: Tensor | None
    """For prompts, each expert's pairs."""

    @property
    def defines(self) -> dict[str, int]:
        return {"EXPERTS": self.num_experts, "TOP_K": self.experts.shape[1]}

    @property
    def pointers(self) -> tuple[Tensor | None, Tensor, Tensor]:
        return self.logits, self.experts, self.weights


def route(machine: Machine, logits: Tensor, top_k: int, renormalize: bool, role: Role) -> CudaRouting:
    if top_k > 32:
        raise CheckpointError(f"the GPU kernels route to at most 32 experts, not {top_k}; pass --device cpu")
    tokens, num_experts = logits.shape
    experts, weights = logits.new_empty(tokens, top_k, dtype=torch.int32), logits.new_empty(tokens, top_k)
    counts = lists = None
    if role is Role.PROMPT:
        counts, lists = experts.new_zeros(num_experts, COUNT_STRIDE), experts.new_empty(num_experts, tokens)
    elif tokens <= MAX_SELF_ROUTED:
        return CudaRouting(experts, weights, num_experts, renormalize, logits, None, None)
    program = Program.of("route", BF16=0, EXPERTS=num_experts, TOP_K=top_k)
    launch = Launch(program, (ceil_div(tokens, 4), 1), warps=4)
    machine.run(launch, logits, experts, weights, counts, lists, tokens, renormalize)
    return CudaRouting(experts, weights, num_experts, renormalize, None, counts, lists)
