"""Decides which prompts a step prefills, and how much of each. Where a prompt is cut changes no result."""

from collections.abc import Iterator
from math import sqrt

from moot.scheduler.sequence import Sequence

ATTENTION_DEPTH = 12288
"""At this position a token's attention takes as long as all its other work: Qwen3-Coder on an H100."""
SHARED_BUDGET = 1.2
"""While other requests run, a step that finishes prompts may cost this many times a full chunk at position 0.
That takes an agent's turn of 1,280 tokens at a depth of 110,000 in one piece."""
SHARED_CHUNK_BUDGET = 0.8
"""A chunk of a long prompt may then cost this many. It must leave time for the evictions that it causes."""
LONE_BUDGET = 2.5
"""A prompt that runs alone gets larger chunks, which are more efficient. A newcomer waits for one."""
REST_STEPS = 6
"""After each chunk of a long prompt, the other requests get this many steps without one."""
OWED_SHARE = 1 / 3
"""Prompts that are passed over are owed this share of the time that the shorter ones take."""


def cost(start: int, length: int, attention_depth: float = ATTENTION_DEPTH) -> float:
    """Estimate a chunk's time, in units of one token at position 0."""
    return length * (1 + (start + length / 2) / attention_depth)


def longest_within(start: int, budget: float, attention_depth: float) -> int:
    """Return the longest chunk at `start` that costs at most `budget`."""
    offset = attention_depth + start
    return int(sqrt(offset**2 + 2 * attention_depth * budget) - offset)


def _remaining(sequence: Sequence) -> int:
    return sequence.num_prompt - sequence.num_computed


class ChunkPolicy:
    """The prompt with the least work left goes first, and the others take turns in a quarter of the time.

    A step either finishes prompts or advances one long one, so a short prompt never waits for a long chunk in
    its own step. Set `streams_weights` if experts cross PCIe in each step, which makes small chunks dear.
    `attention_share` is the share of the model's mixers that attend. A recurrent one costs no more at depth.
    A prompt is cut only at multiples of `alignment`.
    """

    def __init__(
        self, chunk_tokens: int, *, streams_weights: bool, attention_share: float, alignment: int
    ) -> None:
        assert chunk_tokens >= alignment
        self.spent = 0.0
        """The cost of the step that is being planned."""
        self._chunk_tokens = chunk_tokens
        self._alignment = alignment
        self._depth = ATTENTION_DEPTH / attention_share
        self._full_cost = cost(0, chunk_tokens, self._depth)
        self._lone_budget = float("inf") if streams_weights else LONE_BUDGET * self._full_cost
        self._budget = self._chunk_budget = 0.0
        self._tokens_left = 0
        self._rest_steps = 0
        self._is_resting = False
        self._owed = 0.0
        self._step = 0

    @property
    def is_long(self) -> bool:
        """Whether the step takes so long that the next should be planned only once it has ended."""
        return self.spent > self._full_cost / 4

    def begin_step(self, num_running: int, *, others_advance: bool) -> None:
        """Set `others_advance` if the step decodes or restores."""
        self.spent = 0.0
        if num_running > 1:
            self._budget = SHARED_BUDGET * self._full_cost
            self._chunk_budget = SHARED_CHUNK_BUDGET * self._full_cost
        else:
            self._budget = self._chunk_budget = self._lone_budget
        self._tokens_left = self._chunk_tokens
        self._is_resting = others_advance and self._rest_steps > 0
        self._rest_steps -= 1
        self._step += 1

    def choose(self, prefilling: list[Sequence]) -> Iterator[tuple[Sequence, int]]:
        """Yield sequences and their chunks' lengths. A further call in the same step spends what is left."""
        ranked = sorted(prefilling, key=self._remaining_cost)
        for sequence in ranked:
            sequence.last_prefill_step = sequence.last_prefill_step or self._step
        if self._is_due(ranked):
            self._owed = 0
            passed_over = min(ranked[1:], key=lambda sequence: sequence.last_prefill_step)
            yield self._take(passed_over)
            return
        before = self.spent
        for sequence in ranked:
            if not self._fits(sequence) and (self.spent or self._is_resting):
                break
            yield self._take(sequence)
        if self.spent == before:
            return
        if any(sequence.in_prefill for sequence in ranked[1:]):
            self._owed += OWED_SHARE * max(self.spent - before, self._full_cost / 8)
        elif not before:
            self._owed = 0

    def _is_due(self, ranked: list[Sequence]) -> bool:
        if len(ranked) < 2 or self.spent or self._is_resting:
            return False
        # A short prompt may delay the turn, but a stream of them may not delay it for ever.
        return self._owed >= self._full_cost * (2 if self._fits(ranked[0]) else 1)

    def _remaining_cost(self, sequence: Sequence) -> float:
        return cost(sequence.num_computed, _remaining(sequence), self._depth)

    def _fits(self, sequence: Sequence) -> bool:
        within_budget = self.spent + self._remaining_cost(sequence) <= self._budget
        return within_budget and _remaining(sequence) <= self._tokens_left

    def _take(self, sequence: Sequence) -> tuple[Sequence, int]:
        length = _remaining(sequence)
        if not self._fits(sequence):
            length = min(length, self._tokens_left)
            if cost(sequence.num_computed, length, self._depth) > self._chunk_budget:
                length = longest_within(sequence.num_computed, self._chunk_budget, self._depth)
            length = min(max(length - length % self._alignment, self._alignment), _remaining(sequence))
            self._rest_steps = REST_STEPS
            self._tokens_left = length  # Nothing else joins a long chunk.
        self.spent += cost(sequence.num_computed, length, self._depth)
        self._tokens_left -= length
        sequence.last_prefill_step = self._step
        return sequence, length
