"""Samples tokens from a step's logits, and brings the results to the host."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import takewhile

import torch
from torch import Tensor

from moot.core.plan import MTP_DRAFT, SampledToken, ScheduledRequest, StepResult
from moot.core.request import Logprobs, Request, TokenRule
from moot.kernels.types import REJECTED, Span
from moot.runner.logprobs import PendingLogprobs
from moot.runner.sampler import Sampler
from moot.runner.slots import Slots

RulesOf = Callable[[Request, Sequence[int]], list[TokenRule]]
"""Gives the rule for a request's next token, and for the token after each of some or all of its drafts."""


class _HostCopy:
    """Integers on their way from the device. Reading them waits only for the work that was queued before."""

    def __init__(self, values: Tensor) -> None:
        self._values = values.to("cpu", non_blocking=True)
        self._arrived = mark(values.device)

    def read(self) -> list[int]:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._values.tolist()


@dataclass(frozen=True)
class Logits:
    """The logits of one pass. Each request that samples has one row, and one more for each draft."""

    first_rows: list[tuple[ScheduledRequest, int]]
    values: Tensor
    rows: Tensor
    """Each row's slot and position, as `Slots.rows` gives them."""


@dataclass(frozen=True)
class _Run:
    """One request's consecutive rows in a call of the sampler."""

    scheduled: ScheduledRequest
    rows: slice
    logprobs: Callable[[], list[Logprobs]] | None
    """If the request wants them, this reads them."""


class PendingStep:
    """A step whose forward passes are queued on the device. `requests` is that of its plan."""

    def __init__(self, sampler: Sampler, slots: Slots, requests: Mapping[int, Request]) -> None:
        self.logits: list[Logits] = []
        self.scored: list[tuple[ScheduledRequest, list[PendingLogprobs]]] = []
        self.after_sampling: list[Callable[[], None]] = []
        """Device work that needs the sampled tokens, and that the host does not wait for."""
        self._sampler = sampler
        self._slots = slots
        self._requests = requests
        self._mtp_drafts: dict[int, tuple[_HostCopy, slice]] = {}
        """For each slot that verifies the MTP head's drafts, this says where the host will find them."""
        self._sampled: list[tuple[Tensor, list[_Run]]] = []
        self._done: torch.cuda.Event | None = None

    @property
    def ready(self) -> bool:
        """Whether `results` would return without waiting."""
        return self._done is None or self._done.query()

    def watch_mtp_drafts(
        self, decodes: Sequence[ScheduledRequest], spans: Sequence[Span], input_tokens: Tensor
    ) -> None:
        """Fetch the drafts that only the device knows, so that grammars can see them during the pass."""
        tokens = _HostCopy(input_tokens)
        for scheduled, span in zip(decodes, spans, strict=True):
            if MTP_DRAFT in scheduled.drafts:
                place = slice(span.row + scheduled.length, span.row + span.length)
                self._mtp_drafts[span.slot] = tokens, place

    def sample(self, rules_of: RulesOf) -> None:
        """Queue the sampling of every row. The rules are computed while the device runs the passes."""
        for logits in self.logits:
            self._sample(logits, rules_of)
        self._done = mark(self._slots.device)
        self.conclude()

    def conclude(self) -> None:
        """Queue the work in `after_sampling`. A rank that does not sample calls this itself."""
        while self.after_sampling:
            self.after_sampling.pop(0)()

    def results(self) -> list[StepResult]:
        """Wait for the step, and return each request's tokens as far as its drafts were right."""
        if self._done is not None:
            self._done.synchronize()
        results = []
        for scheduled, blocks in self.scored:
            scores = [entry for block in blocks for entry in block.read(scheduled.prompt_logprobs or 0)]
            results.append(StepResult(self._requests[scheduled.slot], scheduled, prompt_logprobs=scores))
        for tokens, runs in self._sampled:
            every_token = tokens.tolist()
            for run in runs:
                own = list(takewhile(REJECTED.__ne__, every_token[run.rows]))
                logprobs = run.logprobs() if run.logprobs else [None] * len(own)
                sampled = list(map(SampledToken, own, logprobs))
                results.append(StepResult(self._requests[run.scheduled.slot], run.scheduled, sampled))
        return results

    def _sample(self, logits: Logits, rules_of: RulesOf) -> None:
        wanted: list[int] = []
        rules: list[TokenRule] = []
        places = []
        for scheduled, first_row in logits.first_rows:
            own = rules_of(self._requests[scheduled.slot], self._drafts(scheduled))
            places.append((scheduled, slice(len(rules), len(rules) + len(own))))
            wanted += range(first_row, first_row + len(own))
            rules += own
        values = logits.values
        rows = logits.rows
        if len(wanted) < len(values):  # A grammar has ruled out some drafts.
            index = self._slots.integers(wanted)
            values = values.index_select(0, index)
            rows = rows.index_select(1, index)
        sampled = self._sampler.sample(values, rows, rules)
        readers = self._score(values, sampled, places)
        runs = [_Run(scheduled, place, readers.get(scheduled.slot)) for scheduled, place in places]
        self._sampled.append((sampled.to("cpu", non_blocking=True), runs))

    def _score(
        self, logits: Tensor, sampled: Tensor, places: Sequence[tuple[ScheduledRequest, slice]]
    ) -> dict[int, Callable[[], list[Logprobs]]]:
        """Score in one call the rows of the requests that want it. Return a reader for each slot."""
        wanted: list[int] = []
        parts = {}
        for scheduled, place in places:
            if (num_top := self._requests[scheduled.slot].sampling.logprobs) is not None:
                first = len(wanted)
                wanted += range(place.start, place.stop)
                parts[scheduled.slot] = num_top, slice(first, len(wanted))
        if not wanted:
            return {}
        if len(wanted) < len(logits):
            index = self._slots.integers(wanted)
            logits = logits.index_select(0, index)
            sampled = sampled.index_select(0, index)
        pending = self._sampler.score(logits, sampled, max(num_top for num_top, _ in parts.values()))
        return {slot: partial(pending.read, *part) for slot, part in parts.items()}

    def _drafts(self, scheduled: ScheduledRequest) -> Sequence[int]:
        if scheduled.slot not in self._mtp_drafts:
            return scheduled.drafts
        tokens, own = self._mtp_drafts[scheduled.slot]
        return tokens.read()[own]


def mark(device: torch.device) -> torch.cuda.Event | None:
    """Return an event that follows all the work queued so far. The CPU has none to wait for."""
    if device.type != "cuda":
        return None
    event = torch.cuda.Event()
    event.record()
    return event
