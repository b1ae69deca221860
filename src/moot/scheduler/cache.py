"""The whole cache as the scheduler sees it: every kind of entry, in every tier, under one prefix index."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Literal

from moot.core.config import PAGE_TOKENS, pages_for
from moot.core.plan import PageTableUpdate, Pools, StepPlan
from moot.core.transfers import Table
from moot.scheduler.managers import CacheManager, PageManager, WindowManager
from moot.scheduler.pages import Entry, PagePool
from moot.scheduler.restore import Restore
from moot.scheduler.sequence import Sequence
from moot.scheduler.state_slots import StateSlotManager
from moot.scheduler.tiers import TierOptions, Tiers

RESTORE_BYTES = 512 << 20
"""One step restores this much, which takes 20 ms over PCIe 4."""
BLANK_SHARE = 1 / 16
"""With a host tier, evicting ahead of need keeps a step's worth of pages blank, but at most this share."""
SHARED_SHARE = 1 / 16
"""A prompt waits for one with the same start if that start is this share of the other's remaining work."""

Tier = Literal["device", "host", "disk"]
TIERS: tuple[Tier, ...] = ("device", "host", "disk")


@dataclass
class _Resuming:
    hits: dict[Tier, int]
    """The pages from which the sequence could resume, with each tier and the faster ones."""
    restores: list[Restore]

    @property
    def missing_bytes(self) -> int:
        return sum(restore.missing_bytes for restore in self.restores)


class KvCache:
    """Pages and recurrent state share one pool, and windowed pages have another."""

    def __init__(self, pools: Pools, tiers: TierOptions, chunk_tokens: int, *, prefix_caching: bool) -> None:
        self.tiers = Tiers(tiers)
        sizes: dict[Table, int] = {"pages": 1, "states": pools.state_pages}
        self.pool = PagePool(pools.pages, sizes, self.tiers.spill, self._note_move)
        self.pages = PageManager(self.pool, self.tiers)
        self._windows = None
        if pools.window:
            window_pool = PagePool(pools.window_pages, {"windows": 1}, self.tiers.spill, self._note_move)
            self._windows = WindowManager(window_pool, self.tiers, pools.window, chunk_tokens)
        self._states = None
        if pools.state_pages:
            self._states = StateSlotManager(self.pool, self.tiers, snapshots=prefix_caching)
        self._paged = [manager for manager in (self.pages, self._windows) if manager]
        self.managers: list[CacheManager] = [manager for manager in (*self._paged, self._states) if manager]
        self._indexes = {manager.table: manager.index for manager in self.managers}
        self.hit_tokens: Counter[Tier] = Counter()
        """The prompt tokens that each tier has supplied, beyond what the faster ones could."""
        self._prefix_caching = prefix_caching
        step_pages = max(
            pages_for(chunk_tokens) + pools.state_pages, RESTORE_BYTES // tiers.entry_bytes["pages"]
        )
        self._num_kept_blank = min(step_pages, int(BLANK_SHARE * pools.pages)) if tiers.host_bytes else 0
        self._resuming: dict[Sequence, _Resuming] = {}
        self._restore_bytes = 0
        """What the step that is being planned may yet restore."""
        self._moved: set[Entry] = set()
        self._restored: set[Entry] = set()
        """These two hold the entries that this step moves and restores."""

    @property
    def busy(self) -> bool:
        return self.tiers.busy or bool(self._states and not self._states.is_settled)

    def begin_step(self) -> None:
        self._restore_bytes = RESTORE_BYTES
        self.tiers.begin_step(self._indexes)
        if self._windows:
            self._windows.slide()
        if self._states:
            self._states.settle()

    def end_step(self, plan: StepPlan) -> None:
        if self._moved:
            held = self.pages.held.items()
            stale = (sequence for sequence, entries in held if not self._moved.isdisjoint(entries))
            plan.table_updates += map(self.pages.whole_table, stale)
        if self.pool.num_blank < 0.75 * self._num_kept_blank:
            # These copies run beside this step's others, so they must not read what those write.
            evicted = self.pool.evict(self._num_kept_blank, (self._moved | self._restored).__contains__)
            self.tiers.spill(evicted, "spill ahead")
        self._moved.clear()
        self._restored.clear()
        plan.transfers = self.tiers.end_step()

    def longest_hit(self, sequence: Sequence) -> int:
        """Return the most pages of the prompt after which every kind of entry is cached, in any tier."""
        sequence.num_matched = self._match(sequence, TIERS)
        return self._resumable(sequence, sequence.num_matched, TIERS)

    def is_coming(self, sequence: Sequence, hit: int, running: list[Sequence]) -> bool:
        """Return whether a running sequence is about to compute or restore the start of this prompt."""
        if not self._prefix_caching:
            return False
        if self._states and any(map(self._states.is_pending, self._found(self._states, sequence, hit))):
            return True
        return any(self._shares_start(sequence, hit, other) for other in running if other.in_prefill)

    def demand(self, sequence: Sequence, hit: int) -> int | None:
        """Return how many of `pool`'s free pages admission would take, or None if windows have no room."""
        if self._windows and not self._windows.has_room(sequence):
            return None
        return sum(each.demand(sequence, hit, self._found(each, sequence, hit)) for each in self.managers)

    def admit(self, sequence: Sequence, hit: int) -> None:
        """Hold and reserve what the sequence needs. It may run once `resume` has started it."""
        resuming = _Resuming(dict.fromkeys(TIERS, hit), [])
        resuming.restores = [Restore(manager, self.tiers, sequence, hit) for manager in self.managers]
        if resuming.missing_bytes:
            for tiers in TIERS[:1], TIERS[:2]:
                resuming.hits[tiers[-1]] = self._resumable(sequence, self._match(sequence, tiers), tiers)
        self._resuming[sequence] = resuming
        sequence.num_computed = hit * PAGE_TOKENS

    def resume(self, plan: StepPlan) -> list[Sequence]:
        """Advance the restores, and start the sequences that lack nothing. Return those that never will."""
        failed = []
        for sequence, resuming in sorted(self._resuming.items(), key=lambda item: item[1].missing_bytes):
            for restore in resuming.restores:
                if restore.missing_bytes and self._restore_bytes > 0:
                    entries = restore.advance(self._restore_bytes)
                    self._restore_bytes -= len(entries) * self.tiers.entry_bytes[restore.manager.table]
                    self._restored.update(entries)
            if any(restore.has_failed for restore in resuming.restores):
                failed.append(sequence)
            elif not resuming.missing_bytes:
                plan.table_updates += self._start(sequence)
        return failed

    def is_resuming(self, sequence: Sequence) -> bool:
        return sequence in self._resuming

    def grow(self, sequence: Sequence, end: int) -> list[PageTableUpdate]:
        """Give the sequence pages up to position `end`."""
        return [update for manager in self._paged for update in manager.grow(sequence, end)]

    def prefill(self, sequence: Sequence, start: int, end: int) -> tuple[int | None, list[tuple[int, int]]]:
        """Index what a chunk computes, and return its `ScheduledRequest.source` and `saves`."""
        # Steps run in order, and a pass stores all its keys before it attends, so pages are shared at once.
        for manager in self._paged if self._prefix_caching else ():
            manager.publish(sequence, start, end)
        return self._states.cross(sequence, start, end) if self._states else (None, [])

    def release(self, sequence: Sequence) -> None:
        if resuming := self._resuming.pop(sequence, None):
            for restore in reversed(resuming.restores):
                restore.abandon()
        for manager in reversed(self.managers):
            manager.release(sequence)

    def forget(self, sequence: Sequence) -> None:
        """Remove a prompt whose entries may not be finite."""
        for manager in self.managers:
            for digest in sequence.digests:
                manager.pool.forget(manager.table, digest)
            self.tiers.forget(manager.table, sequence)

    def _start(self, sequence: Sequence) -> list[PageTableUpdate]:
        resuming = self._resuming.pop(sequence)
        hit = resuming.hits["disk"]
        if sequence.num_cached is None:
            sequence.num_cached = hit * PAGE_TOKENS
            faster = 0
            for tier, pages in resuming.hits.items():
                self.hit_tokens[tier] += (pages - faster) * PAGE_TOKENS
                faster = pages
        for manager in self.managers:
            self.tiers.refresh(manager.table, sequence, manager.needed(hit))
        return [restore.manager.start(sequence, hit, restore.entries) for restore in resuming.restores]

    def _match(self, sequence: Sequence, tiers: Container[Tier]) -> int:
        """Return how many of the prompt's first pages these tiers hold."""
        digests = sequence.digests[: sequence.num_reusable]
        count = len(list(takewhile(self.pages.index.__contains__, digests)))
        return count + len(list(takewhile(partial(self._has, self.pages, tiers), digests[count:])))

    def _resumable(self, sequence: Sequence, num_pages: int, tiers: Container[Tier]) -> int:
        """Go back from `num_pages` to where the other kinds of entry are cached too."""
        while not all(
            self._has(manager, tiers, sequence.digests[page])
            for manager in self.managers[1:]
            for page in reversed(manager.needed(num_pages))
        ):
            num_pages -= 1
        return num_pages

    def _has(self, manager: CacheManager, tiers: Container[Tier], digest: str) -> bool:
        return digest in manager.index or self.tiers.find(manager.table, digest) in tiers

    def _shares_start(self, sequence: Sequence, hit: int, other: Sequence) -> bool:
        shared = _common_pages(sequence, other)
        reached = other.num_computed // PAGE_TOKENS
        resuming = self._resuming.get(other)
        if shared and resuming and resuming.missing_bytes:
            last = min(shared, reached)
            if hit == reached == last or sequence.digests[last - 1] not in self.pages.index:
                return True
        start = max(hit, reached)
        if (shared - start) * PAGE_TOKENS < SHARED_SHARE * (other.num_prompt - other.num_computed):
            return False
        return not self._states or self._states.branch(other, start, shared) > start

    def _found(self, manager: CacheManager, sequence: Sequence, hit: int) -> list[Entry]:
        needed = manager.needed(hit)
        return list(filter(None, map(manager.index.get, sequence.digests[needed.start : needed.stop])))

    def _note_move(self, sources: list[int], entries: list[Entry]) -> None:
        self.tiers.copy("pages", sources, [entry.number for entry in entries])
        self._moved.update(entries)


def _common_pages(sequence: Sequence, other: Sequence) -> int:
    """Return how many of the pages that `sequence` could take from the cache are `other`'s too."""
    pages = range(min(sequence.num_reusable, len(other.digests)))
    return bisect_left(pages, True, key=lambda page: sequence.digests[page] != other.digests[page])
