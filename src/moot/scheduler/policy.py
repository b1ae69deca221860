"""First come, first served, with chunked prefill. When pages run out, the newest request gives way."""

from collections import deque

from moot.core.config import PAGE_TOKENS, pages_for
from moot.core.plan import MAX_GENERATED_ROWS, Admission, PageGrant, StepPlan, Work
from moot.scheduler.pages import PagePool
from moot.scheduler.sequence import Sequence

FULL_CHUNK_DEPTH = 12288
"""Past this position a chunk's time is mostly attention, so it shrinks while others wait for tokens."""


class Scheduler:
    def __init__(self, *, num_pages: int, num_slots: int, chunk_tokens: int, prefix_caching: bool) -> None:
        self.pool = PagePool(num_pages)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first
        self.num_preemptions = 0
        self._slots = list(reversed(range(num_slots)))
        self._chunk_tokens = chunk_tokens
        self._prefix_caching = prefix_caching

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence, *, tainted: bool = False) -> None:
        """However a request ends, it leaves by this path. Tainted pages leave the prefix index too."""
        if sequence.slot is None:
            self.waiting.remove(sequence)
            return
        if tainted:
            for page in sequence.pages:
                self.pool.forget(page)
        self._vacate(sequence)

    def plan(self) -> StepPlan:
        """Order the next step. The outcomes of all steps but the last must have been recorded."""
        plan, preemptions = StepPlan(), self.num_preemptions
        self._plan_generated(plan)
        budget = self._chunk_tokens
        for sequence in self.running:
            if sequence.in_prompt and budget > 0:
                budget -= self._plan_prompt(plan, sequence, budget)
        # A sequence that was just preempted may have a token in flight, which its admission must carry.
        while budget > 0 and self.num_preemptions == preemptions and self._admit(plan):
            budget -= self._plan_prompt(plan, self.running[-1], budget)
        return plan

    def _plan_generated(self, plan: StepPlan) -> None:
        """One position each; after a preemption, many, since its tokens replay through the same kernels."""
        for sequence in self.running:  # preemption shortens this list from the far end
            if sequence.in_prompt or sequence.num_known == sequence.max_length:
                continue
            length = min(sequence.num_known - sequence.num_computed, MAX_GENERATED_ROWS)
            if self._reserve(plan, sequence, sequence.num_computed + length):
                plan.generated.append(self._advance(sequence, length))

    def _plan_prompt(self, plan: StepPlan, sequence: Sequence, budget: int) -> int:
        """Returns how much of the budget the chunk used."""
        start = sequence.num_computed
        cost = 1 + start // FULL_CHUNK_DEPTH if plan.generated else 1
        length = min(sequence.num_prompt - start, max(1, budget // cost))
        plan.prompts.append(self._advance(sequence, length))
        # Steps run in order, and a pass stores all its keys before it attends: these can be shared at once.
        if self._prefix_caching:
            for index in range(start // PAGE_TOKENS, (start + length) // PAGE_TOKENS):
                self.pool.publish(sequence.pages[index], sequence.digests[index])
        return length * cost if not sequence.in_prompt else budget

    def _advance(self, sequence: Sequence, length: int) -> Work:
        assert sequence.slot is not None
        samples = sequence.num_computed + length == sequence.num_known
        work = Work(
            sequence.request, sequence.slot, sequence.num_computed, length, samples, sequence.scores_prompt
        )
        sequence.num_computed += length
        sequence.num_known += samples
        return work

    def _admit(self, plan: StepPlan) -> bool:
        """Start the longest-waiting sequence, if there is room for all the tokens that it has."""
        if not (self.waiting and self._slots):
            return False
        sequence = self.waiting[0]
        # The prompt's last position is always computed, for its logits.
        reusable = 0 if sequence.scores_prompt else (sequence.num_prompt - 1) // PAGE_TOKENS
        shared = self.pool.match(sequence.digests[:reusable])
        pages = self.pool.acquire(shared, pages_for(sequence.num_known) - len(shared))
        if pages is None:
            return False
        sequence.slot, sequence.pages = self._slots.pop(), pages
        sequence.num_computed = len(shared) * PAGE_TOKENS
        if sequence.num_cached is None:
            sequence.num_cached = sequence.num_computed
        self.running.append(self.waiting.popleft())
        plan.admissions.append(Admission(sequence.slot, sequence.request, sequence.tokens[:], sequence.seed))
        plan.grants.append(PageGrant(sequence.slot, 0, pages[:]))
        return True

    def _reserve(self, plan: StepPlan, sequence: Sequence, num_tokens: int) -> bool:
        """Grow a sequence's pages, preempting newer ones for them. False if it had to give way itself."""
        assert sequence.slot is not None
        missing = pages_for(num_tokens) - len(sequence.pages)
        if missing <= 0:
            return True
        while (pages := self.pool.acquire([], missing)) is None:
            newest = self.running[-1]
            self._vacate(newest)
            self.waiting.appendleft(newest)
            self.num_preemptions += 1
            if newest is sequence:
                return False
        plan.grants.append(PageGrant(sequence.slot, len(sequence.pages), pages))
        sequence.pages += pages
        return True

    def _vacate(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self.running.remove(sequence)
        self.pool.release(sequence.pages)
        self._slots.append(sequence.slot)
        sequence.slot, sequence.pages, sequence.num_computed = None, [], 0
