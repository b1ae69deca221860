"""Inputs for any device's kernels, and ways to see their results through the public operations alone.

Inputs are made on the host, once, and moved for each implementation that runs them.
"""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from moot.core.config import PAGE_TOKENS
from moot.kernels.base import Kernels
from moot.kernels.records import Activations, AttentionSpec, Batch, KVCache, Matrix, Norm, Role, Span, Update
from moot.quant import Code, Encoding, QuantTensor
from moot.quant.encoding import FP8, NVFP4, Q8_0

EPS = 1e-6

ENCODINGS = {
    "f32": Encoding.plain(torch.float32),
    "f16": Encoding.plain(torch.float16),
    "bf16": Encoding.plain(torch.bfloat16),
    "nvfp4": NVFP4,
    "fp8": FP8,
    "fp8-128x128-f32": Encoding(Code.E4M3, 8, 128, torch.float32, group_rows=128),
    "fp8-24x48-bf16": Encoding(Code.E4M3, 8, 48, torch.bfloat16, group_rows=24),
    "fp8-1x16-f16": Encoding(Code.E4M3, 8, 16, torch.float16),
    "q8_0": Q8_0,
}
PLAIN_DTYPES = {Code.F32: torch.float32, Code.F16: torch.float16, Code.BF16: torch.bfloat16}


def moved(value, device: torch.device):
    """A copy of a tensor, or of a record that holds tensors, on `device`."""
    if isinstance(value, Tensor):
        return value.to(device, copy=True)
    if dataclasses.is_dataclass(value):
        return dataclasses.replace(value, **{name: moved(part, device) for name, part in vars(value).items()})
    return value


def random_weight(name: str, *shape: int, per_row: bool = False) -> QuantTensor:
    """Weights that keep activations near 1, with every finite code and scales of both signs."""
    encoding = ENCODINGS[name]
    *experts, rows, columns = shape
    if encoding.is_plain:
        weight = QuantTensor.plain((torch.randn(shape) / columns**0.5).to(PLAIN_DTYPES[encoding.code]))
        return (
            dataclasses.replace(weight, tensor_scale=torch.rand(*experts, rows) + 0.5) if per_row else weight
        )

    codes = torch.randint(256, (*experts, rows, math.ceil(columns * encoding.bits / 8)), dtype=torch.uint8)
    if encoding.code is Code.E4M3:
        codes[codes & 0x7F == 0x7F] = 0
    size = 1 / ({Code.E2M1: 3, Code.E4M3: 100, Code.INT: 74}[encoding.code] * columns**0.5)
    group_scale = None
    if encoding.group_size:
        groups = (*experts, math.ceil(rows / encoding.group_rows), math.ceil(columns / encoding.group_size))
        group_scale = (torch.rand(groups) + 0.5) * (torch.randint(2, groups) * 2 - 1)
        if encoding not in (NVFP4, FP8):
            group_scale, size = group_scale * size, 1
        group_scale = group_scale.to(encoding.scale_dtype)
    tensor_scale = None
    if per_row or size != 1:
        tensor_scale = (torch.rand(*experts, rows if per_row else 1) + 0.5) * size
    return QuantTensor(encoding, shape, codes, group_scale, tensor_scale)


def pack(kernels: Kernels, weight: QuantTensor, bias: Tensor | None = None) -> Matrix:
    return kernels.pack(moved(weight, kernels.device), moved(bias, kernels.device))


def unit_norm(kernels: Kernels, width: int) -> Norm:
    return Norm(torch.ones(width, device=kernels.device), EPS)


def activations(kernels: Kernels, x: Tensor, role: Role) -> Activations:
    """The rows of `x`, normalised."""
    return kernels.add_norm(moved(x, kernels.device), None, unit_norm(kernels, x.shape[1]), role)


def observe(kernels: Kernels, x: Activations, width: int) -> Tensor:
    return kernels.project(
        x, [pack(kernels, QuantTensor.plain(torch.eye(width, dtype=torch.bfloat16)))]
    ).cpu()


def apply(kernels: Kernels, update: Update, tokens: int, role: Role) -> Tensor:
    """What `update` adds to the residual stream."""
    hidden = update.matrix.shape[-2]
    residual = torch.zeros(tokens, hidden, device=kernels.device)
    kernels.add_norm(residual, update, unit_norm(kernels, hidden), role)
    return residual.cpu()


def same_bits(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a.cpu().view(torch.int32), b.cpu().view(torch.int32))


@dataclasses.dataclass(frozen=True)
class Experts:
    """A mixture-of-experts block."""

    router: QuantTensor
    gate: QuantTensor
    up: QuantTensor
    down: QuantTensor
    top_k: int
    renormalize: bool = True
    biases: Sequence[Tensor | None] = (None, None, None, None)

    @classmethod
    def random(
        cls, name: str, count: int, top_k: int, hidden: int, inner: int, router: str = "bf16"
    ) -> "Experts":
        gate, up = (random_weight(name, count, inner, hidden) for _ in range(2))
        return cls(
            random_weight(router, count, hidden), gate, up, random_weight(name, count, hidden, inner), top_k
        )

    def decisive_tokens(self, count: int) -> Tensor:
        """Inputs whose choices, and their order, survive rounding to 16 bits."""
        x = torch.randn(100 * count, self.router.shape[1])
        logits = x * x.square().mean(-1, keepdim=True).rsqrt() @ self.router.dequantize().T
        logits += 0 if self.biases[0] is None else self.biases[0]
        leaders = logits.sort(descending=True).values[:, : self.top_k + 1]
        return x[(-leaders.diff()).amin(-1).topk(count).indices]

    def on(self, kernels: Kernels):
        """A function from inputs and a role to the block's output and the chosen experts."""
        weights = (self.router, self.gate, self.up, self.down)
        router, gate, up, down = (pack(kernels, *pair) for pair in zip(weights, self.biases, strict=True))

        def run(tokens: Tensor, role: Role) -> tuple[Tensor, Tensor]:
            x = activations(kernels, tokens, role)
            routing = kernels.route(x, router, self.top_k, self.renormalize)
            update = Update(kernels.gate(x, gate, up, routing), down, routing, scale=0.5)
            return apply(kernels, update, len(tokens), role), routing.experts.cpu()

        return run


def make_batch(role: Role, pieces: Sequence[tuple[int, int, int]], tokens: Tensor, pages: Tensor) -> Batch:
    """Each piece is (slot, first position, length). The batch is on the tables' device."""
    spans, slots, positions = [], [], []
    for slot, position, length in pieces:
        spans.append(Span(len(slots), slot, position, length))
        slots += [slot] * length
        positions += range(position, position + length)
    assert role is Role.PROMPT or len(slots) <= 64
    rows = (torch.tensor(values, dtype=torch.int32, device=tokens.device) for values in (slots, positions))
    return Batch(role, *rows, tokens, pages, spans if role is Role.PROMPT else ())


def attention_spec(heads: int, kv_heads: int, head_dim: int, **options) -> AttentionSpec:
    inv_freq = 10000 ** -(torch.arange(0, head_dim, 2) / head_dim)
    return AttentionSpec(heads, kv_heads, head_dim, head_dim**-0.5, inv_freq, **options)


def random_qkv(spec: AttentionSpec, length: int) -> Tensor:
    """One sequence. Its keys land on values that every cache holds exactly once they are normed and rotated:
    near a rounding boundary, two correct kernels could store them a whole step apart."""
    shape = (length, spec.num_kv_heads, spec.head_dim)
    if spec.k_norm is None:
        keys = torch.randn(shape).to(torch.float8_e4m3fn).float() / spec.rope_amplitude
    else:
        keys = (torch.randint(2, shape) * 2 - 1) * (torch.rand(*shape[:2], 1) + 1)
    angles = (torch.arange(length)[:, None, None] * spec.inv_freq).double()
    keys = torch.complex(*keys.double().chunk(2, -1)) * torch.exp(-1j * angles)
    keys = torch.cat([keys.real, keys.imag], -1).float()
    values = torch.randn(shape) * 2 ** torch.randn(*shape[:2], 1)
    return torch.cat([torch.randn(length, spec.num_heads, spec.head_dim), keys, values], 1).flatten(1)


def exact_key_norm(head_dim: int) -> Norm:
    """Weights that commute with the rotation and have few bits, as `random_qkv` needs."""
    return Norm(torch.randint(4, 12, (head_dim // 2,)).repeat(2) / 8, EPS)


class Sequences:
    """Sequences of q, k and v rows, attended to piece by piece in a cache of scattered pages of NaN."""

    def __init__(self, kernels: Kernels, spec: AttentionSpec, qkv: Sequence[Tensor], fp8: bool) -> None:
        self.kernels, self.spec, self.qkv = kernels, moved(spec, kernels.device), qkv
        pages = math.ceil(max(map(len, qkv)) / PAGE_TOKENS)
        self.pages = torch.randperm(len(qkv) * pages, dtype=torch.int32).view(-1, pages).to(kernels.device)
        self.tokens = self.pages.new_zeros(len(qkv), pages * PAGE_TOKENS)
        self.cache: KVCache = kernels.new_cache(self.spec, self.pages.numel(), fp8)
        for array in (self.cache.data, self.cache.scales):
            if array is not None:
                array.view(torch.uint8).fill_(0xFF)
        identity = torch.eye(spec.num_heads * spec.head_dim, dtype=torch.bfloat16)
        self.identity = pack(kernels, QuantTensor.plain(identity))

    def attend(self, role: Role, *pieces: tuple[int, int, int]) -> Tensor:
        qkv = torch.cat([self.qkv[slot][first : first + length] for slot, first, length in pieces])
        batch = make_batch(role, pieces, self.tokens, self.pages)
        attended = self.kernels.attend(qkv.to(self.kernels.device), self.spec, self.cache, batch)
        return apply(self.kernels, Update(attended, self.identity), len(qkv), role)
