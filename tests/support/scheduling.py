"""A scheduler on a simulated device and disk, whose pages remember which tokens they were computed from."""

from collections import defaultdict
from itertools import takewhile
from operator import not_

from moot.core.config import PAGE_TOKENS
from moot.core.plan import Pools
from moot.core.request import Request
from moot.core.sampling import SamplingParams
from moot.scheduler import Scheduler, Sequence


def sequence(prompt, max_tokens=1, limit=1 << 20, client=None):
    return Sequence(Request(prompt, SamplingParams(max_tokens=max_tokens), client=client), limit)


def scheduler(
    pages=64, slots=4, chunk=1000, caching=True, drafting=None, tiers=None, attention_share=1, **others
):
    pools = Pools(pages, **others)
    return Scheduler(
        pools,
        num_slots=slots,
        chunk_tokens=chunk,
        prefix_caching=caching,
        drafting=drafting,
        tiers=tiers,
        attention_share=attention_share,
    )


def step(policy):
    """Plan a step, and end the requests that it finishes."""
    plan = policy.plan()
    for each in [each for each in policy.running if each.num_known == each.max_length]:
        policy.remove(each)
    return plan


def cached_tokens(policy, prompt, tainted=False):
    policy.add(each := sequence(prompt))
    while each.in_prefill:
        policy.plan()
    policy.remove(each, tainted=tainted)
    return each.num_cached


def is_empty(policy):
    """Return whether no request is open and nothing is held."""
    pools = [manager.pool for manager in policy.cache.managers]
    return not (policy.running or policy.waiting) and all(p.num_free == p.num_pages for p in pools)


class FlakyDisk:
    """Implements `DiskStatus`. Its reads take a random number of polls, and some fail."""

    def __init__(self, chance, failure_rate):
        self.chance, self.failure_rate = chance, failure_rate
        self.files, self.reads, self.ended, self.num_writes = {}, [], {}, 0

    @property
    def writing_bytes(self):
        return self.num_writes

    def holds(self, key):
        return key in self.files

    def take_reads(self):
        ended, self.ended = self.ended, {}
        return ended

    def poll(self, host):
        self.num_writes -= self.num_writes and self.chance.random() < 0.5
        while self.reads and self.chance.random() < 0.5:
            for key in self.reads.pop(0):
                if self.chance.random() < self.failure_rate:
                    self.files.pop(key, None)
                self.ended[key] = key in self.files
                host[key] = self.files.get(key)


class Device:
    """Checks that each token finds its own history, computed in the phase that each position calls for."""

    def __init__(self, pools, disk=None):
        self.pools, self.disk = pools, disk
        self.tokens, self.prompt_lengths, self.tables = {}, {}, defaultdict(dict)
        self.memory, self.host = {}, {}

    def run(self, plan):
        """Return the requests that sample. The model always says 0."""
        before = dict(self.memory)
        for transfer in plan.transfers:
            self._transfer(transfer, before)
        for admission in plan.admissions:
            self.tokens[admission.slot] = list(admission.tokens)
            self.prompt_lengths[admission.slot] = len(admission.request.prompt)
        for update in plan.table_updates:
            self.tables[update.table, update.slot].update(enumerate(update.pages, update.index))
        for scheduled in plan.decodes:
            self.tokens[scheduled.slot] += scheduled.drafts
        for requests, is_prefill in ((plan.decodes, False), (plan.prefills, True)):
            self._attend(requests, is_prefill, "pages", 1 << 30)
            if self.pools.window:
                self._attend(requests, is_prefill, "windows", self.pools.window)
            for scheduled in requests if self.pools.state_pages else ():
                self._recur(scheduled, is_prefill)
        sampled = [scheduled for scheduled in plan.decodes + plan.prefills if scheduled.samples]
        for scheduled in sampled:
            assert len(self.tokens[scheduled.slot]) == scheduled.position + scheduled.num_rows
            self.tokens[scheduled.slot][self._accepted_end(scheduled) :] = [0]
        return [(plan.requests[scheduled.slot], scheduled) for scheduled in sampled]

    def _pages(self, table, entry):
        """State slots lie in the pages' own memory."""
        size = self.pools.state_pages if table == "states" else 1
        return [(table == "windows", page) for page in range(entry * size, (entry + 1) * size)]

    def _transfer(self, transfer, before):
        def load(entry, memory=self.memory):
            return [memory.get(page) for page in self._pages(transfer.table, entry)]

        def store(entry, contents):
            self.memory.update(zip(self._pages(transfer.table, entry), contents, strict=True))

        pairs = zip(transfer.keys, transfer.entries, strict=False)
        match transfer.kind:
            case "copy":
                for source, target in zip(transfer.entries, transfer.targets, strict=True):
                    store(target, load(source))
            case "spill" | "spill ahead":
                assert self.host.keys().isdisjoint(transfer.keys)
                memory = self.memory if transfer.kind == "spill" else before
                self.host.update((key, load(entry, memory)) for key, entry in pairs)
            case "restore":
                for key, entry in pairs:
                    store(entry, self.host[key])
            case "drop":
                for key in transfer.keys:
                    del self.host[key]
            case "write":
                self.disk.num_writes += 1
                contents = list(map(load, transfer.entries)) or [self.host[key] for key in transfer.keys]
                for key, parent, content in zip(transfer.keys, transfer.parents, contents, strict=True):
                    if parent is None or self.disk.holds(parent):
                        self.disk.files[key] = content
            case "read":
                assert self.host.keys().isdisjoint(transfer.keys)
                self.host.update(dict.fromkeys(transfer.keys))
                self.disk.reads.append(transfer.keys)
            case "delete":
                for key in transfer.keys:
                    self.disk.files.pop(key, None)
            case "poll":
                self.disk.poll(self.host)

    def _accepted_end(self, scheduled):
        return scheduled.position + scheduled.length + len(list(takewhile(not_, scheduled.drafts)))

    def _history(self, scheduled, position, is_prefill=None):
        phase = position < self.prompt_lengths[scheduled.slot] if is_prefill is None else is_prefill
        return bytes(self.tokens[scheduled.slot][: position + 1]), phase

    def _attend(self, requests, is_prefill, table, window):
        def page_of(scheduled, position):
            return table == "windows", self.tables[table, scheduled.slot][position // PAGE_TOKENS]

        for scheduled in requests:
            for position in range(scheduled.position, scheduled.position + scheduled.num_rows):
                page = page_of(scheduled, position)
                written = {position % PAGE_TOKENS: self._history(scheduled, position, is_prefill)}
                self.memory[page] = self.memory.get(page) or {}
                self.memory[page] = self.memory[page] | written
        for scheduled in requests:
            end = scheduled.position + scheduled.num_rows
            for position in range(max(0, scheduled.position + 1 - window), end):
                held = self.memory[page_of(scheduled, position)][position % PAGE_TOKENS]
                assert held == self._history(scheduled, position)

    def _recur(self, scheduled, is_prefill):
        source, saves = scheduled.source, scheduled.saves
        if not is_prefill:
            source = self.tables["states", scheduled.slot][0]
            saves = [(self._accepted_end(scheduled), source)]
        assert (source is None) == (scheduled.position == 0) and saves[-1][0] == self._accepted_end(scheduled)
        if is_prefill:  # A GPU's bits would otherwise depend on where the prompt was cut.
            assert all(start % PAGE_TOKENS == 0 for start in (scheduled.position, *dict(saves[:-1])))
        for page in () if source is None else self._pages("states", source):
            assert self.memory[page] == {"state": self._history(scheduled, scheduled.position - 1)}
        for end, target in saves:
            state = {"state": self._history(scheduled, end - 1, is_prefill)}
            self.memory.update(dict.fromkeys(self._pages("states", target), state))
