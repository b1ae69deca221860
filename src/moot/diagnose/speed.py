"""Works out a planned model's speed: a ceiling from bandwidth, and an estimate from the kernels' rates."""

from dataclasses import dataclass
from statistics import fmean

import torch

from moot.core.config import EngineConfig
from moot.diagnose.description import cache_bytes, token_bytes, token_weights
from moot.diagnose.hardware import Hardware, host_bandwidth
from moot.diagnose.rates import Rates, rates_of
from moot.kernels.specs import AttentionSpec, CacheSpec, MlaSpec, SparseAttentionSpec
from moot.loading.source import ModelSource
from moot.memory.offload import Offload
from moot.memory.planner import MemoryPlan

AGENT_CONTEXT = 100_000
"""A coding agent needs about this many tokens, or else it spends its time compacting."""
_GPU_SHARE, _HOST_SHARE, _PCIE_SHARE = 0.9, 0.66, 0.87
"""moot reached these shares of the H100's bandwidth, of its host's, and of the link between them."""
_STREAM_BYTES = 46
"""Between its matmuls, a layer of prefill moves this many bytes for each value of a token's hidden state."""
_QUERY_TILE = 16
"""Decode attention multiplies this many queries at once, however few share a key."""
_WIDE_HEAD_GAIN = 993 / 775
"""Heads over 128 wide have less softmax for their products. These are an H100's TOP/s in 8 bits."""
_LATENT_CHAIN = 12 / 7
"""A layer of latent attention decodes in a chain of twelve kernels, where others have seven."""
_SAMPLES = 64
"""A prompt's attention is averaged over this many of its positions."""


@dataclass(frozen=True)
class Estimate:
    """Holds the likely speeds of one request without drafts. They leave out the collectives between ranks."""

    context: int
    decode_tokens_per_second: float
    prefill_tokens_per_second: float
    """This is for a whole prompt of `context` tokens, none of them cached."""


@dataclass(frozen=True)
class Speed:
    """Times one rank's work under a plan."""

    config: EngineConfig
    whole: ModelSource
    rank: ModelSource
    hardware: Hardware
    offload: Offload
    plan: MemoryPlan

    def ceilings(self, contexts: list[int]) -> dict[int, float]:
        """Return decode's tokens a second at each context, if only reading memory took time."""
        weights = self._weight_seconds(gpu_share=1, host_share=1)
        return {each: 1 / (weights + self._cache_seconds(each, share=1)) for each in contexts}

    def estimate(self) -> Estimate | None:
        """Estimate the speeds on a known GPU, at an agent's depth or else at the longest context."""
        if (chip := self.hardware.chip) is None:
            return None
        dtype = self.whole.dtype if self.config.dtype == "auto" else getattr(torch, self.config.dtype)
        rates, context = rates_of(chip, dtype == torch.float16), min(AGENT_CONTEXT, self.plan.max_model_len)
        prefill = self._prefill_seconds(rates, context, chip.pcie_gb_s)
        return Estimate(context, 1 / self._decode_seconds(rates, context), 1 / prefill)

    def _decode_seconds(self, rates: Rates, context: int) -> float:
        model = self.rank.meta_model
        operations = sum(spec.decode_operations(context, _QUERY_TILE) for spec in model.cache_specs)
        attention = max(self._cache_seconds(context, _GPU_SHARE), operations / rates.decode_attention)
        is_latent = any(isinstance(spec, MlaSpec) for spec in model.cache_specs)
        chains = model.num_layers * rates.layer_seconds * (_LATENT_CHAIN if is_latent else 1)
        return self._weight_seconds(_GPU_SHARE, _HOST_SHARE) + attention + chains

    def _prefill_seconds(self, rates: Rates, context: int, pcie_gb_s: float) -> float:
        """Return the GPU's mean time for a token of the prompt."""
        model, chunk, bandwidth = self.rank.meta_model, self._chunk(context), self._bandwidth(_GPU_SHARE)
        routed, others = (2 * weights / rates.matmul for weights in token_weights(self.whole, self.rank))
        hosted = routed * self._hosted_share()
        streaming = self.offload.host_bytes / (1e9 * pcie_gb_s * _PCIE_SHARE) / chunk
        # The host's experts are multiplied while the next of them cross the link.
        products = others + routed - hosted + max(hosted, streaming)
        matmuls = products + self.rank.weight_bytes / bandwidth / chunk
        streams = _STREAM_BYTES * model.hidden_size * model.num_layers / bandwidth
        positions = [round(context * (n + 0.5) / _SAMPLES) for n in range(_SAMPLES)]
        mixers = sum(
            fmean(spec.prefill_operations(position, chunk) for position in positions)
            / self._rate(spec, rates)
            for spec in model.cache_specs
        )
        return matmuls + streams + mixers

    def _rate(self, spec: CacheSpec, rates: Rates) -> float:
        if spec.is_recurrent:
            return rates.recurrence
        if isinstance(spec, SparseAttentionSpec):  # Each token has keys of its own, as in decode.
            return rates.decode_attention
        if isinstance(spec, AttentionSpec) and self.config.kv_cache_dtype == "int8":
            return rates.int8_attention * (_WIDE_HEAD_GAIN if spec.head_dim > 128 else 1)
        return rates.attention

    def _hosted_share(self) -> float:
        """Return the share of the routed experts that are in host memory."""
        return self.offload.host_bytes and self.offload.host_bytes / self.rank.stack_bytes.total()

    def _chunk(self, context: int) -> int:
        return min(context, self.plan.chunk_tokens)

    def _bandwidth(self, share: float) -> float:
        return 1e9 * self.hardware.bandwidth_gb_s * share

    def _cache_seconds(self, context: int, share: float) -> float:
        return cache_bytes(self.rank, self.plan, context) / self._bandwidth(share)

    def _weight_seconds(self, gpu_share: float, host_share: float) -> float:
        """Return how long a token takes to read its weights. The host reads its experts alongside the GPU."""
        routed, others = token_bytes(self.whole, self.rank)
        rate = self._bandwidth(gpu_share)
        if not self.offload.host_bytes:
            return (routed + others) / rate
        hosted = routed * self._hosted_share()
        host_rate = 1e9 * host_bandwidth(self.config) * host_share / self.config.tensor_parallel_size
        return others / rate + max((routed - hosted) / rate, hosted / host_rate)
