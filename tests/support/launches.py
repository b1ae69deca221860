"""The launches of one layer of each real model, found without weights, a compiler or a GPU."""

from dataclasses import dataclass, replace
from functools import cache

import torch

from moot.kernels.cuda import CudaKernels
from moot.kernels.cuda.target import Launcher
from moot.kernels.specs import (
    SILU,
    Activation,
    CacheSpec,
    DeltaSpec,
    JoinSpec,
    MlaSpec,
    NgramGateSpec,
    NgramHash,
    Nonlinearity,
    Norm,
    RouterSpec,
    SparseAttentionSpec,
)
from moot.kernels.types import (
    Activations,
    PendingMatmul,
    Phase,
    Residual,
    SamplerState,
    StateSegment,
    StreamMixer,
)
from moot.loading.tables import host_table
from tests.support.kernels import attention_spec, make_batch, pack, random_weight
from tests.support.mixers import delta_inputs, delta_spec, mamba_spec
from tests.support.sparse import ngram_spec, sparse_inputs, sparse_spec

PASSES = [*((Phase.DECODE, 1 << n) for n in range(7)), *((Phase.PREFILL, n) for n in (16, 64, 8192))]
DEPTH = 100_000
"""The passes start at this position, where prefill attention needs all its kernels."""


class Recorder(Launcher):
    """Keeps what it is asked to launch and to build, and does neither."""

    name, device = "a recorder", torch.device("cpu")

    def __init__(self, target):
        self.target, self.launches, self.built = target, set(), set()

    def build(self, program):
        self.built.add(program)

    def _launch(self, launch, arguments):
        self.launches.add(launch)


@dataclass(frozen=True)
class Layer:
    encoding: str
    hidden: int
    mixers: list[CacheSpec]
    experts: int
    inner: int
    router: RouterSpec
    act_order: bool = False
    activation: Activation = SILU
    gated: bool = True
    streams: int = 1


_LATENT = MlaSpec(*[torch.empty(128, 128, 512)] * 2, Norm(torch.empty(512), 1e-6), 1, torch.empty(32))
_GROUPED = RouterSpec(8, True, sigmoid=True, bias=torch.empty(256), groups=8, kept_groups=4)
_GATED = attention_spec(16, 2, 256, gated=True)
_WINDOWED = attention_spec(64, 8, 64, sinks=torch.empty(64), window=128)
_LLAMA4 = RouterSpec(1, False, sigmoid=True, weighs_input=True)
LAYERS = {
    "Qwen3-Coder": Layer("nvfp4", 2048, [attention_spec(32, 4, 128)], 128, 768, RouterSpec(8, True)),
    "Qwen3-Coder in GPTQ": Layer("uint4-128-f16", 2048, [], 128, 768, RouterSpec(8, True), act_order=True),
    "Qwen3.6": Layer(
        "q6_k", 2048, [_GATED, delta_spec(16, 32, 128, 128)], 257, 512, RouterSpec(8, True, shared=True)
    ),
    "DeepSeek-R1": Layer("fp8-128x128-f32", 7168, [_LATENT], 256, 2048, _GROUPED),
    "gpt-oss": Layer(
        "mxfp4",
        2880,
        [_WINDOWED],
        32,
        2880,
        RouterSpec(4, True),
        activation=Activation(Nonlinearity.CLAMPED_SILU, 7),
    ),
    "Nemotron 3 Super": Layer(
        "nvfp4",
        1024,
        [mamba_spec(8, 128, 128, 64), attention_spec(32, 2, 128)],
        512,
        2688,
        RouterSpec(22, True, sigmoid=True, bias=torch.empty(512)),
        activation=Activation(Nonlinearity.RELU_SQUARED),
        gated=False,
    ),
    "Qwen3.8-Flash-Next": Layer(
        "nvfp4",
        2560,
        [sparse_spec(24, 2, 256, 4, 128, 4, 512), ngram_spec(4, 2560)],
        513,
        640,
        RouterSpec(10, True, shared=True),
        streams=4,
    ),
    "Llama 4": Layer("bf16", 5120, [attention_spec(40, 8, 128)], 128, 8192, _LLAMA4),
}


@cache
def launches_of(name, target, dtype):
    launcher = Recorder(target)
    run_layer(CudaKernels(launcher, dtype), LAYERS[name])
    return launcher.launches


def run_layer(kernels, layer):
    """Call every operation that the layer needs, in passes of every size class."""
    samples = {each: pack(kernels, random_weight(each, 64, 256)) for each in (layer.encoding, "bf16")}

    def matrix(*shape, encoding=layer.encoding):
        sample, order = samples[encoding], torch.empty(shape[-1]) if layer.act_order else None
        tiling = sample.tiling._replace(rows=shape[-2], steps=shape[-1] // 64)
        return replace(sample, shape=shape, tiling=tiling, order=order)

    hidden, table = layer.hidden, torch.zeros(1, 512, dtype=torch.int32)
    stack, norm = matrix(layer.experts, layer.inner, hidden), Norm(torch.empty(hidden), 1e-6)
    for phase, tokens in PASSES:
        batch = make_batch(phase, [(0, DEPTH, tokens)], table, table)
        batch = replace(batch, state_table=table, segments=[StateSegment(0, tokens, None, 0)])
        embedding = replace(matrix(64, hidden), order=None)
        stream = kernels.embed(embedding, batch, 1)
        kernels.join(embedding, batch, stream, JoinSpec(norm, norm, norm))
        x = kernels.add_norm(stream, None, norm, phase)
        kernels.project(x, [matrix(12288, hidden), matrix(64, hidden, encoding="bf16")])
        for spec in layer.mixers:
            for int8 in (False, True):
                _mix(kernels, spec, kernels.new_cache(spec, 1, int8), batch)
        mixed = Activations(torch.empty(tokens, 4096, dtype=kernels.dtype), phase)
        kernels.add_norm(stream, PendingMatmul(mixed, matrix(hidden, 4096)), norm, phase)
        kernels.add_normed(stream, norm, Residual(stream, norm), phase)
        if layer.streams > 1:
            wide = layer.streams * hidden
            ends = matrix(320, wide, encoding="bf16"), matrix(wide, 320, encoding="bf16")
            normed = kernels.add_to_streams(torch.empty(tokens, wide), layer.streams, None, norm, phase)
            kernels.mix_streams(normed, StreamMixer(norm, layer.streams, *ends, gates=stream))
        routing = kernels.route(x, matrix(layer.experts, hidden, encoding="bf16"), layer.router)
        gated = kernels.gate_up_act(x, stack if layer.gated else None, stack, routing, layer.activation)
        kernels.add_norm(
            stream, PendingMatmul(gated, matrix(layer.experts, hidden, layer.inner), routing), norm, phase
        )
        if phase is Phase.DECODE:
            logits = kernels.project(x, [matrix(151936, hidden, encoding="bf16")])
            kernels.sample(logits, SamplerState(table, table, table, table), batch, None)
            kernels.score(logits, table, 5)


def _mix(kernels, spec, cache, batch):
    def rows(width):
        return torch.empty(len(batch.slots), width)

    if isinstance(spec, DeltaSpec):
        kernels.gated_delta_rule(rows(delta_inputs(spec, 0).shape[1]), spec, cache, batch)
    elif isinstance(spec, SparseAttentionSpec):
        kernels.attend_sparse(rows(sparse_inputs(spec, 0).shape[1]), spec, cache, batch)
    elif isinstance(spec, NgramGateSpec):
        table = host_table([random_weight("fp8", 1, 160)], 1, kernels)
        found = kernels.embed_ngrams(
            table, NgramHash(torch.ones(3), torch.ones(16), torch.ones(16), 0), batch
        )
        kernels.add_ngrams(found, rows(spec.match_weight.numel()), spec, cache, batch)
    elif isinstance(spec, MlaSpec):
        heads, plain, latent = spec.key_up.shape
        ups = torch.empty(spec.key_up.shape, dtype=kernels.dtype)
        spec = replace(spec, key_up=ups, value_up=ups)
        kernels.attend_mla(rows(heads * (plain + spec.width - latent)), rows(spec.width), spec, cache, batch)
    else:
        heads = (1 + spec.gated) * spec.num_heads + 2 * spec.num_kv_heads
        kernels.attend(rows(heads * spec.head_dim), spec, cache, batch)


def usual_dtype(target):
    return torch.bfloat16 if target.has_bfloat16 else torch.float16


def by_file(launches):
    """Each file's launches, from the least shared memory to the most."""
    files = {}
    for launch in sorted(launches, key=lambda launch: (launch.shared_bytes, launch.warps, str(launch))):
        files.setdefault(launch.program.file, []).append(launch)
    return files
