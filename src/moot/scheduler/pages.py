"""A pool of pages: who holds them, and which prompt prefixes they still contain."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from moot.core.transfers import Table

SPARE_SHARE = 1 / 8
"""Spare entries are evicted first while they take this share of all that is idle."""


@dataclass(eq=False, slots=True)
class Entry:
    """A page, or a state slot, which takes the place of `size` consecutive pages."""

    table: Table
    page: int
    size: int
    holders: int = 1
    digest: str | None = None
    """The prompt prefix that it is indexed under, if any."""
    idle_in: "_Idle | None" = None

    @property
    def number(self) -> int:
        """The device's tables name the entry by this. A page's can change in any plan."""
        return self.page // self.size


class _Idle(OrderedDict[Entry, None]):
    """Entries that nobody holds, least recently used first."""

    __slots__ = ("num_pages",)

    def __init__(self) -> None:
        self.num_pages = 0


class PagePool:
    """An entry is held by sequences, or idle: unheld, but kept for its prefix. Other pages are blank.

    An idle entry is spare if its conversation's next turn is unlikely to read it. `on_evict` is called with
    the evicted entries that were not spare, before their pages are reused. `on_move` is called with the old
    numbers of pages that made way for a state slot, and with their entries.
    """

    def __init__(
        self,
        num_pages: int,
        sizes: Mapping[Table, int],
        on_evict: Callable[[list[Entry]], None],
        on_move: Callable[[list[int], list[Entry]], None],
    ) -> None:
        self.num_pages = self.num_blank = num_pages
        self.num_reserved = 0
        """Pages that are promised to running sequences. They are taken, and evicted, only when needed."""
        self.sizes = sizes
        self.index: dict[Table, dict[str, Entry]] = {table: {} for table in sizes}
        self._on_evict = on_evict
        self._on_move = on_move
        self._used = bytearray(num_pages)
        self._first_blank = 0
        """No page before this one is blank. Taking the lowest touches little memory, and few state slots."""
        self._entry_at: dict[int, Entry] = {}
        self._idle = _Idle()
        self._spare = _Idle()

    @property
    def num_free(self) -> int:
        return self.num_blank + self._idle.num_pages + self._spare.num_pages - self.num_reserved

    @property
    def room_for_spares(self) -> int:
        """The pages that new spare entries may take, without pushing out more than their share."""
        unwanted = self.num_blank + self._spare.num_pages - self.num_reserved
        return min(self.num_free, max(unwanted, int(SPARE_SHARE * self.num_free)))

    def hold(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            entry.holders += 1
            if (idle := entry.idle_in) is not None:
                del idle[entry]
                idle.num_pages -= entry.size
                entry.idle_in = None

    def release(self, entries: Sequence[Entry], *, spare: bool = False) -> None:
        idle = self._spare if spare else self._idle
        for entry in reversed(entries):  # A prefix's tail is evicted before its head.
            entry.holders -= 1
            if entry.holders:
                continue
            if entry.digest is None:
                self._blank(entry)
            else:
                idle[entry] = None
                idle.num_pages += entry.size
                entry.idle_in = idle

    def allocate(self, table: Table, count: int) -> list[Entry]:
        """Return new entries, held once. The caller has checked that there is room."""
        size = self.sizes[table]
        if evicted := self.evict(count * size):
            self._on_evict(evicted)
        entries = []
        for _ in range(count):
            entry = Entry(table, self._take_page() if size == 1 else self._take_run(size), size)
            self._entry_at[entry.page] = entry
            entries.append(entry)
        self.num_blank -= count * size
        return entries

    def evict(self, num_blank: int, stop_at: Callable[[Entry], bool] = lambda _: False) -> list[Entry]:
        """Evict until so many pages are blank, or nothing is idle. Return the entries that were not spare."""
        evicted = []
        while self.num_blank < num_blank and (num_idle := self._idle.num_pages + self._spare.num_pages):
            is_spare = self._spare.num_pages >= SPARE_SHARE * num_idle
            entry = next(iter(self._spare if is_spare else self._idle))
            if stop_at(entry):
                break
            assert entry.digest is not None
            if not is_spare:
                evicted.append(Entry(entry.table, entry.page, entry.size, 0, entry.digest))
            self.forget(entry.table, entry.digest)
        return evicted

    def publish(self, entry: Entry, digest: str) -> None:
        """Index an entry. If it was computed again, it replaces its twin, which might be evicted sooner."""
        self.forget(entry.table, digest)
        self.index[entry.table][digest] = entry
        entry.digest = digest

    def forget(self, table: Table, digest: str) -> None:
        if (entry := self.index[table].pop(digest, None)) is None:
            return
        entry.digest = None
        if not entry.holders:  # Now that it has no digest, releasing it makes it blank.
            self.hold([entry])
            self.release([entry])

    def _blank(self, entry: Entry) -> None:
        del self._entry_at[entry.page]
        self._used[entry.page : entry.page + entry.size] = bytes(entry.size)
        self._first_blank = min(self._first_blank, entry.page)
        self.num_blank += entry.size

    def _take_page(self) -> int:
        page = self._used.index(0, self._first_blank)
        self._used[page] = 1
        self._first_blank = page + 1
        return page

    def _take_run(self, size: int) -> int:
        """Take the emptiest aligned run of pages, and move those that are in use to blank ones elsewhere."""
        start = 0
        most_blank = -1
        for candidate in reversed(range(0, self.num_pages - size + 1, size)):
            occupant = self._entry_at.get(candidate)
            if occupant and occupant.size > 1:
                continue
            if (num_blank := self._used.count(0, candidate, candidate + size)) > most_blank:
                start, most_blank = candidate, num_blank
            if num_blank == size:
                break
        sources = [page for page in range(start, start + size) if self._used[page]]
        self._used[start : start + size] = b"\1" * size
        moved = [self._entry_at.pop(page) for page in sources]
        for entry in moved:
            entry.page = self._take_page()
            self._entry_at[entry.page] = entry
        if moved:
            self._on_move(sources, moved)
        return start
