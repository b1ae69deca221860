"""Seeded loads against the simulated device, with every kind of cache entry and every tier."""

import random
from collections import Counter

import pytest

from moot.core.config import PAGE_TOKENS, pages_for
from moot.core.plan import Pools, window_claim
from moot.core.speculation import SpeculativeConfig
from moot.scheduler import DraftPolicy, TierOptions, cache, tiers
from tests.support.scheduling import Device, FlakyDisk, is_empty, scheduler, sequence


def run_load(seed, patch):
    """Return counts of what happened."""
    chance, seen = random.Random(seed), Counter()
    windows, states, drafts, has_host, has_disk = (chance.random() < 0.5 for _ in range(5))
    context, chunk, others = chance.randint(8, 20), chance.choice([1, 16, 32, chance.randint(2, 70)]), {}
    chunk = max(chunk, PAGE_TOKENS) if states else chunk  # The memory plan does the same.
    if windows:
        window = others["window"] = chance.randint(1, 40)
        others["window_pages"] = pages_for(chunk) + window_claim(window, 1000) + chance.randrange(20)
    state_pages = others["state_pages"] = chance.randint(1, 5) if states else 0
    pages = context + 2 * state_pages + chance.choice([0, 1, 10, 20])
    for module, name in (cache, "RESTORE_BYTES"), (tiers, "READ_BYTES"), (tiers, "WRITE_BYTES"):
        patch.setattr(module, name, chance.choice([1, 4, 100]))
    patch.setattr(cache, "BLANK_SHARE", chance.choice([0, 0.2]))
    disk = FlakyDisk(chance, chance.choice([0, 0.1])) if has_disk else None
    sizes = {"pages": 1, "windows": 2, "states": state_pages}
    options = TierOptions(sizes, chance.choice([3, 20, 200]) if has_host else 0, disk)
    drafting = DraftPolicy(SpeculativeConfig("ngram", 3), None, has_head=False) if drafts else None
    caching = has_host or has_disk or chance.random() < 0.5
    policy = scheduler(pages, chance.randint(1, 6), chunk, caching, drafting, options, **others)
    device = Device(Pools(pages, **others), disk)

    # Generated tokens are zeros too, so a prefix hit on a generated page would be on offer.
    starts = [[chance.randrange(4)] + [0] * chance.randrange(88) for _ in range(6)]
    prompts = [chance.choice(starts) + chance.choices(range(2), k=chance.randrange(20)) for _ in range(8)]
    lengths = [1, 1, 5, chance.randint(1, 90)]
    arrivals = [
        sequence(chance.choice(prompts), chance.choice(lengths), context * PAGE_TOKENS) for _ in range(20)
    ]
    live, in_flight, rate = {}, [], chance.choice([0.05, 0.3, 1])

    def record(results):
        for request, scheduled in results:
            for draft in [*scheduled.drafts, None] if (each := live.get(request)) else ():
                each.tokens.append(0)
                if len(each.tokens) == each.max_length:
                    policy.remove(live.pop(request))
                    break
                if draft is not None:
                    policy.settle_draft(each, accepted=draft == 0)
                if draft != 0:
                    break
        results.clear()

    for _ in range(10000):
        if arrivals and chance.random() < rate:
            policy.add(arrival := arrivals.pop())
            live[arrival.request] = arrival
        if live and chance.random() < 0.02:
            policy.remove(live.pop(chance.choice(list(live))), tainted=chance.random() < 0.3)
        plan = policy.plan()
        assert sum(scheduled.length for scheduled in plan.prefills) <= chunk
        assert policy.pool.num_free >= 0 and policy.cache.tiers.used_host_bytes <= options.host_bytes
        seen.update(f"{transfer.kind} {transfer.table}" for transfer in plan.transfers)
        finished, in_flight = in_flight, device.run(plan)
        record(finished)
        if any(scheduled.drafts for scheduled in plan.decodes):
            record(in_flight)
        if not (arrivals or live or policy.busy):
            break
    assert not (arrivals or live or policy.busy), "a request starved"
    assert sum(sizes[key.split()[0]] for key in device.host) == policy.cache.tiers.used_host_bytes
    assert is_empty(policy)
    return seen + policy.cache.hit_tokens + Counter(preemptions=policy.num_preemptions)


@pytest.mark.parametrize("seeds", [range(50), pytest.param(range(50, 5000), marks=pytest.mark.slow)], ids=str)
def test_arrivals_aborts_drafts_preemptions_and_failed_reads(seeds, monkeypatch):
    seen = Counter()
    for seed in seeds:
        print("seed", seed)
        seen += run_load(seed, monkeypatch)
    moves = {
        f"{kind} {table}" for kind in ("spill", "restore", "read") for table in ("pages", "windows", "states")
    }
    assert set(seen) >= {"device", "host", "disk", "preemptions", "copy pages", "spill ahead pages", *moves}
