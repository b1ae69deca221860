"""Divides the device's memory between a step's workspace and the cache's pools."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NoReturn

from moot.core.config import PAGE_TOKENS, EngineConfig, pages_for
from moot.core.errors import OutOfMemoryError
from moot.core.plan import MAX_DECODE_ROWS, Pools, window_claim
from moot.core.transfers import Table
from moot.kernels.base import Kernels
from moot.kernels.cuda import latent_prefill, prefill_attention
from moot.loading.tower import TowerSource
from moot.memory.layout import FILLER_BYTES, pages_per_state
from moot.models.base import Model

MAX_GRAPHS = 128
"""The recorded graphs that are kept. Plain text needs up to 124, and replies to images as many again. An MTP
head could need thousands: one for each number of rows, of requests and of drafts."""
RECORDED_PREFILL_TOKENS = 512
"""A GPU replays prefill passes of up to this many tokens from graphs. It runs longer ones slower than Python
launches them."""
DEFAULT_CHUNK_TOKENS = {"cuda": 8192, "cpu": 256}
ACTIVATION_BYTES = {"cuda": 3, "cpu": 4}
"""The mean size of an activation. A GPU keeps most of them in 16 bits."""
CPU_CACHE_SHARE = 0.5
"""The cache's share of the host memory that is left after loading. Other programs need the rest."""
WINDOWS_SHARE = 0.4
"""The largest share of the cache that windowed pages get, while other pages could use the rest."""
TOWER_SHARE = 0.1
"""A vision tower may cost a GPU's cache this share. Otherwise it crosses PCIe for each image."""
STATES_PER_SLOT = 9
"""A cache that sizes itself grows no further than to hold this many recurrent states for each slot."""
COPY_BYTES = 32 << 20
"""Entries of the cache are copied in pieces of this size. Three may be in flight beside a step."""


def gib(num_bytes: float) -> str:
    return f"{num_bytes / 2**30:.2f} GiB"


def most_drafting(config: EngineConfig) -> int:
    """Return the most requests that an MTP head drafts for in a pass. Each needs two rows in the next."""
    return min(config.max_num_seqs, MAX_DECODE_ROWS // 2)


@dataclass(frozen=True)
class MemoryPlan:
    pools: Pools
    unit_bytes: Mapping[Table, int]
    """The size of one page or state slot of each pool, over all the layers that use the pool."""
    workspace_bytes: int
    max_model_len: int
    chunk_tokens: int
    tower_bytes: int = 0
    """The vision tower's weights and workspace. They are not counted if it waits in host memory."""

    @property
    def cache_bytes(self) -> int:
        return (
            self.pools.pages * self.unit_bytes["pages"] + self.pools.window_pages * self.unit_bytes["windows"]
        )


def _remedy(device_type: str) -> str:
    return "raise --gpu-memory-utilization" if device_type == "cuda" else "free some memory"


def check_weights_fit(weight_bytes: int, spare_bytes: int, device_type: str) -> None:
    if weight_bytes > spare_bytes:
        raise OutOfMemoryError(
            f"the weights need {gib(weight_bytes)} but only {gib(max(spare_bytes, 0))} is available; "
            f"take a smaller checkpoint, use --isq on a plain one or -tp, or {_remedy(device_type)}"
        )


def check_table_fits(table_bytes: int, host_bytes: int) -> None:
    if table_bytes > max(host_bytes, 0):
        raise OutOfMemoryError(
            f"the model's table needs {gib(table_bytes)} of host memory but only {gib(max(host_bytes, 0))} "
            "is available; take a smaller checkpoint, use --isq on a plain one, or free some memory"
        )


class Planner:
    """Plans from shapes alone, so `model` may be a meta model, and `kernels` need not be able to run."""

    def __init__(self, config: EngineConfig, model: Model, kernels: Kernels, device_type: str) -> None:
        self._config = config
        self._device_type = device_type
        self.context = config.max_model_len or model.max_positions
        """The context that is asked for. Without --max-model-len, the plan's may be shorter."""
        chunk_tokens = config.max_num_batched_tokens or DEFAULT_CHUNK_TOKENS[device_type]
        self._chunk_tokens = min(chunk_tokens, self.context * config.max_num_seqs)
        if any(spec.is_recurrent for spec in model.cache_specs):  # Its prompts are cut only between pages.
            self._chunk_tokens = max(self._chunk_tokens, PAGE_TOKENS)

        self.specs = specs = [*model.cache_specs, *([model.mtp_head.cache_spec] if model.mtp_head else [])]
        int8 = config.kv_cache_dtype == "int8"
        self._unit_bytes: Counter[Table] = Counter()
        samples = [(spec.pool, kernels.new_cache(spec, 1, int8)) for spec in specs]
        for pool, sample in samples:
            self._unit_bytes[pool] += sample.nbytes
        self._unit_bytes["pages"] = self._unit_bytes["pages"] or FILLER_BYTES
        self.state_pages = pages_per_state(
            [sample.data.nbytes for pool, sample in samples if pool == "pages"] or [FILLER_BYTES],
            [sample.nbytes for pool, sample in samples if pool == "states"],
        )
        """The pages whose place a state slot takes. Ranks must agree on the largest before they plan."""
        self._window = max((spec.window or 0 for spec in specs), default=0)

        self._step_bytes = self._measure_step(model, 1 + config.speculation.max_drafts)
        self._bytes_per_position = 5 * config.max_num_seqs  # The token table, and the page tables.

    def workspace_bytes(self, context: int) -> int:
        """Return what a step needs beside the weights and the cache, if no request exceeds `context`."""
        scratch_bytes = 0
        if self._device_type == "cuda":
            scratch_bytes = latent_prefill.workspace_bytes(self.specs, context)
            if context > prefill_attention.SEGMENT_KEYS:
                scratch_bytes += prefill_attention.SCRATCH_BYTES
        return self._step_bytes + scratch_bytes + context * self._bytes_per_position

    def least_bytes(self, context: int) -> int:
        """Return the smallest cache that holds one request of that length, its state and one snapshot."""
        pages = pages_for(context) + 2 * self.state_pages
        return pages * self._unit_bytes["pages"] + self._window_pages(1) * self._unit_bytes["windows"]

    def plan(self, spare_bytes: int) -> MemoryPlan:
        """Divide `spare_bytes`, which is what is left once the weights are loaded."""

        # A longer context needs more workspace, which leaves less cache to hold it.
        def outgrows_cache(context: int) -> bool:
            return self._capacity(spare_bytes, context) < context

        needed = self._config.max_model_len or min(PAGE_TOKENS, self.context)
        if outgrows_cache(needed):
            self._refuse(needed, spare_bytes)
        context = bisect_left(range(self.context + 1), True, lo=needed, key=outgrows_cache) - 1
        workspace = self.workspace_bytes(context)
        pools = self._divide(self._budget(spare_bytes - workspace), context)
        return MemoryPlan(pools, self._unit_bytes, workspace, context, self._chunk_tokens)

    def plan_with_tower(self, spare_bytes: int, tower: TowerSource) -> MemoryPlan:
        """Set room aside for any vision tower too, unless the context or the GPU's cache would suffer."""
        plain = self.plan(spare_bytes)
        if tower.found is None:
            return plain
        tower_bytes = tower.nbytes + tower.workspace_bytes(plain.max_model_len, self._device_type)
        with suppress(OutOfMemoryError):
            shared = self.plan(spare_bytes - tower_bytes)
            is_cheap = (
                self._device_type == "cpu" or shared.cache_bytes >= (1 - TOWER_SHARE) * plain.cache_bytes
            )
            if is_cheap and shared.max_model_len == plain.max_model_len:
                return replace(shared, tower_bytes=tower_bytes)
        return plain

    def _capacity(self, spare_bytes: int, context: int) -> int:
        """Return the longest request that the cache would hold, if the workspace were sized for `context`."""
        room = spare_bytes - self.workspace_bytes(context)
        budget = self._budget(room)
        if budget > room or budget < self.least_bytes(0):
            return 0
        return (self._divide(budget, context).pages - 2 * self.state_pages) * PAGE_TOKENS

    def _divide(self, budget: int, context: int) -> Pools:
        slots = self._config.max_num_seqs
        page_bytes = self._unit_bytes["pages"]
        window_bytes = self._unit_bytes["windows"]
        # Beyond every slot's full context, and as much again for idle prefixes, more is of no use.
        most_pages = slots * (2 * pages_for(context) + STATES_PER_SLOT * self.state_pages)

        window_pages = self._window_pages(1)
        if self._window:
            share = int(max(WINDOWS_SHARE * budget, budget - most_pages * page_bytes)) // window_bytes
            unneeded = budget - self.least_bytes(self._config.max_model_len or PAGE_TOKENS)
            limits = share, window_pages + unneeded // window_bytes, self._window_pages(2 * slots)
            window_pages = max(window_pages, min(limits))

        pages = (budget - window_pages * window_bytes) // page_bytes
        if self._config.kv_cache_memory_bytes is None:
            pages = min(pages, most_pages)
        return Pools(pages, window_pages, self._window, self.state_pages)

    def _measure_step(self, model: Model, rows_per_slot: int) -> int:
        """Return the part of the workspace that does not depend on the context."""
        slots = self._config.max_num_seqs
        rows = min(slots * rows_per_slot, max(slots, MAX_DECODE_ROWS))
        # These are float32 vectors as long as the vocabulary. A slot has its biases and token counts, and
        # others for an MTP head. A row has the logits of two steps, and the sampler's scratch space.
        per_slot = 3 if model.mtp_head else 2
        vocabularies = per_slot * slots + 4 * rows + MAX_DECODE_ROWS
        graph_inputs = 0
        if model.mtp_head and self._device_type == "cuda":  # Its graphs have their own logits and inputs.
            vocabularies += 3 * most_drafting(self._config)
            graph_inputs = MAX_GRAPHS * 4 * MAX_DECODE_ROWS * model.residual_size
        activations = model.floats_per_token * (self._chunk_tokens + MAX_DECODE_ROWS)
        if self._device_type == "cuda":
            activations += model.floats_per_token * RECORDED_PREFILL_TOKENS
        return (
            4 * model.vocab_size * vocabularies
            + graph_inputs
            + (3 * COPY_BYTES if self._device_type == "cuda" else 0)
            + ACTIVATION_BYTES[self._device_type] * activations
        )

    def _window_pages(self, num_requests: int) -> int:
        """Return the windowed pages that so many requests and one prefill chunk take."""
        if not self._window:
            return 0
        return pages_for(self._chunk_tokens) + num_requests * window_claim(self._window, self.context)

    def _budget(self, room: int) -> int:
        """Return the cache's size, given the room that the weights and the workspace leave."""
        if self._config.kv_cache_memory_bytes is not None:
            return self._config.kv_cache_memory_bytes
        return int(room * CPU_CACHE_SHARE) if self._device_type == "cpu" else room

    def _refuse(self, needed: int, spare_bytes: int) -> NoReturn:
        config = self._config
        room = spare_bytes - self.workspace_bytes(needed)
        if config.kv_cache_memory_bytes is not None and config.kv_cache_memory_bytes > room:
            raise OutOfMemoryError(
                f"--kv-cache-memory-bytes asks for {gib(config.kv_cache_memory_bytes)} but only "
                f"{gib(max(room, 0))} is left; lower it, or {_remedy(self._device_type)}"
            )
        capacity = self._capacity(spare_bytes, needed)
        remedies = ["lower --max-model-len" if capacity else "lower --max-num-batched-tokens"]
        remedies += [] if config.kv_cache_dtype == "int8" else ["pass --kv-cache-dtype int8"]
        more = "raise --kv-cache-memory-bytes" if config.kv_cache_memory_bytes else _remedy(self._device_type)
        raise OutOfMemoryError(
            f"a context of {needed} tokens needs {gib(self.least_bytes(needed))} of KV cache but "
            f"there is room for {capacity} tokens; {', '.join(remedies)}, or {more}"
        )
