"""The scheduler against a pretend device, whose pages remember which tokens they were computed from."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st

from moot.core.config import PAGE_TOKENS
from moot.core.request import Request
from moot.core.sampling import SamplingParams
from moot.scheduler import Scheduler, Sequence
from moot.scheduler.policy import FULL_CHUNK_DEPTH


def sequence(prompt, max_tokens=1, limit=1 << 20):
    return Sequence(Request(prompt, SamplingParams(max_tokens=max_tokens)), limit)


def scheduler(pages=64, slots=4, chunk=1000, caching=True):
    return Scheduler(num_pages=pages, num_slots=slots, chunk_tokens=chunk, prefix_caching=caching)


class Device:
    def __init__(self):
        self.tokens, self.tables, self.cells = {}, {}, {}

    def run(self, plan):
        """Checks that each token attends to its own history, in the role that its position gives it."""
        for admission in plan.admissions:
            self.tokens[admission.slot] = list(admission.tokens)
        for grant in plan.grants:
            self.tables.setdefault(grant.slot, [])[grant.index :] = grant.pages
        for works, as_prompt in ((plan.generated, False), (plan.prompts, True)):
            for work in works:
                for position in range(work.position, work.position + work.length):
                    self.cells[self._cell(work, position)] = (
                        tuple(self.tokens[work.slot][: position + 1]),
                        as_prompt,
                    )
            for work in works:
                for position in range(work.position + work.length):
                    expected = (
                        tuple(self.tokens[work.slot][: position + 1]),
                        position < len(work.request.prompt),
                    )
                    assert self.cells[self._cell(work, position)] == expected
        sampled = [work for work in plan.generated + plan.prompts if work.samples]
        for work in sampled:
            assert len(self.tokens[work.slot]) == work.position + work.length
            self.tokens[work.slot].append(0)
        return [work.request for work in sampled]

    def _cell(self, work, position):
        return self.tables[work.slot][position // PAGE_TOKENS], position % PAGE_TOKENS


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.integers(0, 1 << 30), st.integers(8, 20), st.integers(1, 6), st.integers(1, 70), st.booleans())
def test_random_arrivals_aborts_and_preemptions(seed, pages, slots, chunk, caching):
    chance, policy, device = random.Random(seed), scheduler(pages, slots, chunk, caching), Device()
    # Generated tokens are zeros too, so a prefix hit on a generated page would be on offer.
    prompts = [
        [0] * chance.randrange(1, 50) + chance.choices(range(2), k=chance.randrange(20)) for _ in range(10)
    ]
    arrivals = [sequence(prompt, chance.randint(1, 90), pages * PAGE_TOKENS) for prompt in prompts]
    live, in_flight = {}, []
    for _ in range(5000):
        if arrivals and chance.random() < 0.3:
            policy.add(arrival := arrivals.pop())
            live[arrival.request] = arrival
        if live and chance.random() < 0.01:
            policy.remove(live.pop(chance.choice(list(live))))
        plan = policy.plan()
        assert sum(work.length for work in plan.prompts) <= chunk
        finished, in_flight = in_flight, device.run(plan)
        for each in filter(None, map(live.get, finished)):
            each.tokens.append(0)
            if len(each.tokens) == each.max_length:
                policy.remove(live.pop(each.request))
        if not (arrivals or live):
            break
    assert not (arrivals or live), "a request starved"
    assert policy.pool.num_free == pages and not policy.running and not policy.waiting


def cached_tokens(policy, prompt, tainted=False):
    policy.add(each := sequence(prompt))
    policy.plan()
    policy.remove(each, tainted=tainted)
    return each.num_cached


def test_a_prefix_hits_by_whole_pages_and_leaves_a_token_to_compute():
    policy, prompt = scheduler(), list(range(64))
    assert [cached_tokens(policy, each) for each in (prompt, prompt, [*prompt, 9], prompt[:40])] == [
        0,
        48,
        64,
        32,
    ]
    assert cached_tokens(policy, [9, *prompt[1:]]) == 0


def test_the_least_recently_used_prefix_is_evicted_from_its_tail():
    policy, old, new = scheduler(pages=8), [1] * 49, [2] * 49
    for prompt in (old, new, [3] * 33):
        cached_tokens(policy, prompt)
    assert policy.pool.match(sequence(new).digests) and len(policy.pool.match(sequence(old).digests)) == 2


def test_the_pages_of_a_failed_request_are_not_offered_again():
    policy = scheduler()
    assert [cached_tokens(policy, [1] * 40, tainted) for tainted in (True, False, False)] == [0, 0, 32]


def test_choices_share_their_prompt_within_one_step():
    policy = scheduler()
    for _ in range(3):
        policy.add(sequence([1] * 100))
    assert [work.length for work in policy.plan().prompts] == [100, 4, 4]


def test_a_deep_chunk_shrinks_only_while_another_request_waits_for_tokens():
    def last_full_chunk(company):
        policy = scheduler(pages=5000, chunk=4096)
        for each in [sequence([1], max_tokens=1000)] * company + [sequence([2] * 5 * FULL_CHUNK_DEPTH)]:
            policy.add(each)
        while (work := policy.plan().prompts[-1]).position < 3 * FULL_CHUNK_DEPTH:
            pass
        return work.length

    assert (last_full_chunk(0), last_full_chunk(1)) == (4096, 1024)
