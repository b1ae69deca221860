"""Launches the kernels that write and read several residual streams."""

import torch
from torch import Tensor

from moot.kernels.cuda.packing import new_inputs
from moot.kernels.cuda.target import Launch, Launcher, Program
from moot.kernels.specs import Norm
from moot.kernels.types import Activations, Phase, StreamMixer, StreamUpdate

WARPS = 16


def plan(name: str, dtype: torch.dtype, tokens: int, width: int, streams: int, **defines: int) -> Launch:
    """Plans a kernel that includes streams.cuh. `width` is that of all the streams together."""
    shape = {"STREAMS": streams, "WIDTH": width // streams, "WARPS": WARPS}
    return Launch(Program.of(name, BF16=int(dtype == torch.bfloat16), **shape, **defines), (tokens, 1), WARPS)


def add(
    launcher: Launcher,
    dtype: torch.dtype,
    values: Tensor,
    streams: int,
    update: StreamUpdate | None,
    norm: Norm,
    phase: Phase,
) -> Activations:
    out = new_inputs(values, values.shape[1], dtype)
    added = (update.output, update.gates) if update else (None, None)
    launch = plan("streams_add", dtype, len(values), values.shape[1], streams)
    launcher.run(launch, values, *added, norm.weight, out, phase is Phase.PREFILL, float(norm.eps))
    return Activations(out, phase)


def weigh(
    launcher: Launcher, dtype: torch.dtype, normed: Activations, logits: Tensor, mixer: StreamMixer
) -> tuple[Activations, Tensor | None]:
    """The logits are float32 in decode. In prefill they are bfloat16, and padded as `normed` is."""
    tokens, width = len(logits), mixer.up.shape[0]
    out = new_inputs(logits, width // mixer.streams, dtype)
    gates = None if mixer.gates is None else logits.new_empty(tokens, mixer.streams, dtype=torch.float32)
    options = {"GATED": int(gates is not None), "PREFILL": int(normed.phase is Phase.PREFILL)}
    launch = plan("streams_weigh", dtype, tokens, width, mixer.streams, **options)
    launcher.run(launch, normed.values, logits, mixer.gates, out, gates)
    return Activations(out, normed.phase), gates
