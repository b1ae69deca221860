"""Plans each step: who is admitted, who decodes, and who gives way when the cache is full."""

from collections import Counter, abc
from dataclasses import replace

from moot.core.config import PAGE_TOKENS
from moot.core.plan import MAX_DECODE_ROWS, Admission, Pools, ScheduledRequest, StepPlan
from moot.scheduler.cache import KvCache
from moot.scheduler.chunks import ChunkPolicy
from moot.scheduler.drafts import DraftPolicy
from moot.scheduler.queue import WaitingQueue
from moot.scheduler.sequence import Sequence
from moot.scheduler.tiers import TierOptions

MOST_REFUSALS = 8
"""Once this many have found no room, admission tries only short prompts, and stops at as many again."""
DECODE_STEP_SHARE = 1 / 64
"""The queue counts a decode step as this share of a full prefill chunk."""


class Scheduler:
    def __init__(
        self,
        pools: Pools,
        *,
        num_slots: int,
        chunk_tokens: int,
        prefix_caching: bool,
        drafting: DraftPolicy | None = None,
        tiers: TierOptions | None = None,
        streams_weights: bool = False,
        attention_share: float = 1.0,
        may_prefill: abc.Callable[[Sequence], bool] | None = None,
    ) -> None:
        """`may_prefill` says whether a sequence has all that its next `chunk_tokens` need, such as images."""
        self.cache = KvCache(pools, tiers or TierOptions(), chunk_tokens, prefix_caching=prefix_caching)
        self.pool = self.cache.pool
        self.drafting = drafting
        self.waiting = WaitingQueue()
        self.running: list[Sequence] = []
        """In order of admission."""
        self.num_preemptions = 0
        self._chunks = ChunkPolicy(
            chunk_tokens,
            streams_weights=streams_weights,
            attention_share=attention_share,
            alignment=PAGE_TOKENS if pools.state_pages else 1,  # A GPU's recurrence takes a page at a time.
        )
        self._may_prefill = may_prefill
        self._decode_step_tokens = max(1, int(DECODE_STEP_SHARE * chunk_tokens))
        self._headroom = pools.headroom
        self._slots = list(reversed(range(num_slots)))
        self._has_changed = False
        """Matching a long prompt takes longer than a step, so the queue is read only after a change."""
        self._preempted: set[Sequence] = set()
        """Those of this step. Each may have a token in flight, which its next admission must carry."""

    @property
    def busy(self) -> bool:
        """Whether steps must go on without any request, to finish copies or let go of snapshots."""
        return self.cache.busy

    def add(self, sequence: Sequence) -> None:
        # The lengths only order the queue, so a request that will be alone in it need not be matched twice.
        hit = self.cache.longest_hit(sequence) if self.running or self.waiting else 0
        self.waiting.add(sequence, sequence.num_prompt - hit * PAGE_TOKENS)
        self._has_changed = True

    def remove(self, sequence: Sequence, *, tainted: bool = False) -> None:
        """However a request ends, it leaves by this path. Tainted state leaves the prefix cache too."""
        if tainted:
            self.cache.forget(sequence)
        if sequence.slot is None:
            self.waiting.remove(sequence)
        else:
            self._vacate(sequence)
        self._has_changed = True

    def settle_draft(self, sequence: Sequence, *, accepted: bool) -> None:
        """A step is planned as if its drafts were wrong. What they left is then simply overwritten."""
        assert self.drafting is not None
        self.drafting.note(sequence, accepted=accepted)
        sequence.num_computed += accepted
        sequence.num_known += accepted

    def plan(self) -> StepPlan:
        """Plan the next step. All earlier ones must have been recorded, but the last if it had no drafts."""
        plan = StepPlan()
        self.cache.begin_step()
        self._has_changed |= bool(self._preempted)
        self._preempted.clear()
        if self._has_changed and self.waiting:
            self._share_slots()
        self._plan_decodes(plan)
        if self.waiting or len(plan.decodes) < len(self.running):
            self._admit_and_prefill(plan)
        self.cache.end_step(plan)
        self.waiting.clock += self._decode_step_tokens
        return plan

    def plan_transfers(self) -> StepPlan:
        """Plan a step that only goes on with the copies to disk, as the engine does when it shuts down."""
        plan = StepPlan()
        self.cache.begin_step()
        self.cache.end_step(plan)
        return plan

    def _plan_decodes(self, plan: StepPlan) -> None:
        """Schedule one position of each request, or many if it replays its tokens after a preemption."""
        if self.drafting:
            self.drafting.begin_step(len(self.running))
        for sequence in self.running:  # Preemption shortens this list from the far end.
            if sequence.in_prefill or sequence.num_known == sequence.max_length:
                continue
            length = min(sequence.num_known - sequence.num_computed, MAX_DECODE_ROWS)
            if self._make_room(sequence, sequence.num_computed + length):
                plan.decodes.append(self._advance(plan, sequence, length, *self._drafts(sequence)))

    def _drafts(self, sequence: Sequence) -> tuple[list[int], int]:
        """Return the drafts to verify now, and how many the MTP head is to make for the next step."""
        if not self.drafting or sequence.num_computed + 1 < sequence.num_known:
            return [], 0
        drafts = self.drafting.propose(sequence)
        ahead = self.drafting.predict(sequence, len(drafts))
        if not self._has_room(sequence, sequence.num_known + len(drafts) + ahead):
            return [], 0  # Nobody gives way to a guess.
        self.drafting.num_drafted += len(drafts)
        return drafts, ahead

    def _admit_and_prefill(self, plan: StepPlan) -> None:
        self._admit(plan)
        others_advance = bool(plan.decodes) or any(map(self.cache.is_resuming, self.running))
        self._chunks.begin_step(len(self.running), others_advance=others_advance)
        self._plan_prefills(plan)
        if plan.prefills and self.waiting and self._admit(plan):  # They may share what this step computes.
            self._plan_prefills(plan)
        plan.is_long = self._chunks.is_long
        self.waiting.clock += sum(each.length for each in plan.prefills)

    def _plan_prefills(self, plan: StepPlan) -> None:
        ready = [
            sequence
            for sequence in self.running
            if sequence.in_prefill
            and not self.cache.is_resuming(sequence)
            and sequence.slot not in plan.requests
            and (self._may_prefill is None or self._may_prefill(sequence))
        ]
        for sequence, length in self._chunks.choose(ready):
            scheduled = self._advance(plan, sequence, length)
            source, saves = self.cache.prefill(sequence, scheduled.position, scheduled.position + length)
            plan.prefills.append(replace(scheduled, source=source, saves=saves))
            self._has_changed = True

    def _advance(
        self, plan: StepPlan, sequence: Sequence, length: int, drafts: abc.Sequence[int] = (), ahead: int = 0
    ) -> ScheduledRequest:
        assert sequence.slot is not None
        start = sequence.num_computed
        end = start + length
        plan.table_updates += self.cache.grow(sequence, end + len(drafts) + ahead)
        plan.requests[sequence.slot] = sequence.request
        samples = end == sequence.num_known
        prompt_logprobs = sequence.request.sampling.prompt_logprobs if sequence.scores_prompt else None
        sequence.num_computed = end
        sequence.num_mtp_drafts = ahead
        if samples:
            sequence.num_known += 1
        rope = sequence.rope.between(start, end)
        return ScheduledRequest(sequence.slot, start, length, samples, prompt_logprobs, drafts, ahead, *rope)

    def _admit(self, plan: StepPlan) -> bool:
        """Admit whoever has room, and restore their prefixes. Return whether anybody was admitted."""
        num_admitted = len(plan.admissions)
        if self._has_changed and self._slots:
            self._has_changed = False
            for sequence, hit in self._admissible():
                sequence.slot = self._slots.pop()
                self.waiting.remove(sequence)
                self.waiting.note_admission(sequence)
                self.running.append(sequence)
                self.cache.admit(sequence, hit)
                plan.admissions.append(
                    Admission(sequence.slot, sequence.request, sequence.tokens[:], sequence.seed)
                )
        if any(map(self.cache.is_resuming, self.running)):
            for failed in self.cache.resume(plan):
                self._vacate(failed)
                self.waiting.put_back(failed)
            self._has_changed = True
        return len(plan.admissions) > num_admitted

    def _admissible(self) -> abc.Iterator[tuple[Sequence, int]]:
        """Yield each sequence that may start now, and its cached pages. The caller admits it at once."""
        refused: list[Sequence] = []
        skipped_prompts = set()
        for sequence in self.waiting.in_order(self.running):
            if not self._slots or len(refused) == 2 * MOST_REFUSALS:
                return
            is_short = len(sequence.digests) <= self._headroom // 2
            if sequence.prompt_id in skipped_prompts or (len(refused) >= MOST_REFUSALS and not is_short):
                continue
            hit = self.cache.longest_hit(sequence)
            if self.cache.is_coming(sequence, hit, self.running):
                skipped_prompts.add(sequence.prompt_id)
            elif sequence not in self._preempted and self._may_start(sequence, hit, refused):
                yield sequence, hit
            else:
                skipped_prompts.add(sequence.prompt_id)
                refused.append(sequence)

    def _may_start(self, sequence: Sequence, hit: int, refused: abc.Sequence[Sequence] = ()) -> bool:
        """Return whether the sequence has room, and may take it ahead of those that were refused."""
        demand = self.cache.demand(sequence, hit)
        if demand is None:
            return False
        headroom = self._headroom if self.running else 0
        client_is_running = any(each.client == sequence.client for each in self.running)
        is_small = demand <= headroom and not client_is_running
        if demand + (0 if is_small else headroom) > self.pool.num_free:
            return False
        if refused and client_is_running:
            return False
        # An overdue request lets only small ones pass, and only while it must wait for an older one anyway.
        return all(
            is_small and any(each.arrival < other.arrival for each in self.running)
            for other in refused
            if self.waiting.is_overdue(other)
        )

    def _share_slots(self) -> None:
        """Preempt one request of a client that has many running, if another cannot otherwise start."""
        counts = Counter(sequence.client for sequence in self.running)
        if max(counts.values(), default=0) < 2:
            return
        first = self.waiting.in_order(self.running)[0]
        client, count = counts.most_common(1)[0]
        if count < counts[first.client] + 2:
            return
        if not self._slots or not self._may_start(first, self.cache.longest_hit(first)):
            self._preempt(next(each for each in reversed(self.running) if each.client == client))

    def _has_room(self, sequence: Sequence, num_tokens: int) -> bool:
        return self.cache.pages.missing(sequence, num_tokens) <= self.pool.num_free

    def _make_room(self, sequence: Sequence, num_tokens: int) -> bool:
        """Preempt newer sequences until this one's pages can grow. Return False if it gave way itself."""
        while not self._has_room(sequence, num_tokens):
            newest = self.running[-1]
            self._preempt(newest)
            if newest is sequence:
                return False
        return True

    def _preempt(self, sequence: Sequence) -> None:
        self._vacate(sequence)
        self.waiting.put_back(sequence)
        self._preempted.add(sequence)
        self.num_preemptions += 1

    def _vacate(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self.running.remove(sequence)
        self.cache.release(sequence)
        self._slots.append(sequence.slot)
        sequence.slot = None
        sequence.num_computed = 0
