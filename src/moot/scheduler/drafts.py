"""Decides which tokens to draft, and how many. Drafts change the speed and nothing else.

A draft is worth verifying if its chance of being accepted exceeds its price. The price is the number of
tokens that the engine would otherwise generate in the time that the draft's row adds to the step.
"""

from collections import abc
from collections.abc import Iterable
from itertools import accumulate, islice, repeat, takewhile
from operator import mul
from weakref import WeakKeyDictionary

from moot.core.plan import MAX_DECODE_ROWS, MTP_DRAFT
from moot.core.speculation import SpeculativeConfig
from moot.scheduler.lookup import Evidence, NgramLookup
from moot.scheduler.sequence import Sequence
from moot.scheduler.step_cost import StepCost

COPY_PRIORS = (0.1, 0.4, 0.65, 0.8, 0.9, 0.95, 0.95)
"""Until it is measured, a copy goes on with these chances after 1, 2, 4, 8, 16, 32 and 64 matching tokens."""
SHARE_PRIORS = (0.5, 0.7, 0.9, 1.0, 1.0)
"""That chance is multiplied by one of these, according to the guess's share of the votes."""
MTP_PRIOR = 0.75
MTP_DRAFT_COST = 0.1
"""Making a draft with the MTP head takes this share of a plain step at a short context."""
MTP_FADE = 0.997
"""The head's outcomes fade by this in each step, so a head that backed off is tried every 60 steps or so."""
WAITING_COST = 0.1
"""A GPU idles for about this share of a step if the host waits for the step's tokens before it plans."""
SMOOTHING = 0.1
"""The running means of drafts in a step, and of accepted drafts, move this far toward each step's."""


class AcceptanceRate:
    """Estimates the chance that a draft is right, given that those before it are. Old outcomes fade."""

    PRIOR_WEIGHT = 4

    def __init__(self, prior: float) -> None:
        self._prior = prior
        self._right = 0.0
        self._tried = 0.0
        self.chance = prior

    def note(self, right: bool) -> None:
        self._right += right
        self._tried += 1
        self.fade(0.98)

    def fade(self, factor: float) -> None:
        self._right *= factor
        self._tried *= factor
        self.chance = (self._right + self.PRIOR_WEIGHT * self._prior) / (self._tried + self.PRIOR_WEIGHT)


class DraftPolicy:
    """Offers each request copies of its own earlier text or the MTP head's drafts, whichever promise more."""

    def __init__(self, speculation: SpeculativeConfig, cost: StepCost | None, *, has_head: bool) -> None:
        """Without a `cost`, drafts count as free, and each request takes as many as it may."""
        self.cost = cost
        self.num_drafted = 0
        self.num_accepted = 0
        self._speculation = speculation
        self._most_from_head = speculation.num_mtp_tokens if has_head else 0
        self._copy_rates: dict[Evidence, AcceptanceRate] = {}
        self._head_rate = AcceptanceRate(MTP_PRIOR)
        self._lookups: WeakKeyDictionary[Sequence, NgramLookup] = WeakKeyDictionary()

        self._mean_drafted = 0.0
        self._mean_accepted = 0.0
        """Both are running means, for one request in one step."""
        self._before = (0, 0)
        self._num_requests = 1
        self._context = 0
        """The requests that have been offered drafts in this step have this many tokens in all."""
        self._price = 0.0
        self._head_price = 0.0
        self._most = 0
        self._spare_rows = 0
        self._from_head: set[Sequence] = set()
        self._copying_on: set[Sequence] = set()

    @property
    def needs_newest_tokens(self) -> bool:
        """Whether drafts pay so well that each step should wait for the last, to draft from its tokens."""
        return self._mean_accepted > WAITING_COST

    def begin_step(self, requests: int) -> None:
        """Price a draft for a step of so many requests, supposing that it is like the steps before."""
        if not requests:
            return
        self._update_means()
        self._head_rate.fade(MTP_FADE)
        self._from_head.clear()
        self._copying_on.clear()
        self._num_requests = requests
        context, self._context = self._context, 0
        # A second pass would read all the weights again. A request may borrow the rows that others leave.
        self._spare_rows = -requests % MAX_DECODE_ROWS
        self._most = min(self._speculation.num_speculative_tokens, -(-2 * self._spare_rows // requests))
        self._price = self._head_price = 0.0
        if self.cost:
            rows = requests * (1 + self._mean_drafted)
            time = self.cost.step(rows, requests, context)
            tokens_per_time = requests * (1 + self._mean_accepted) / time
            self._price = tokens_per_time * (self.cost.step(rows + 1, requests, context) - time)
            making = MTP_DRAFT_COST * self.cost.step(1, 1, 0) / requests
            self._head_price = self._price + tokens_per_time * making

    def propose(self, sequence: Sequence) -> list[int]:
        """Return the drafts that this step verifies."""
        self._context += sequence.num_known
        most = min(self._most, self._spare_rows, sequence.max_length - 1 - sequence.num_known)
        if most <= 0:
            return []
        lookup = self._follow(sequence)
        # The device may have sampled a token that the host has not seen. The copy must predict that too.
        unseen = sequence.num_known - len(sequence.tokens)
        copied = _paying(self._copy_chances(lookup, unseen + most), self._price)[unseen:]
        predicted = _paying(repeat(self._head_rate.chance, min(most, sequence.num_mtp_drafts)), self._price)
        if _gain(predicted, self._price) > _gain(copied, self._price):
            self._from_head.add(sequence)
            drafts = [MTP_DRAFT] * len(predicted)
        else:
            if copied and copied[-1] > 0.5:
                self._copying_on.add(sequence)
            drafts = [guess.token for guess in lookup.guessed[unseen : unseen + len(copied)]]
        self._spare_rows -= len(drafts)
        return drafts

    def predict(self, sequence: Sequence, num_drafts: int) -> int:
        """Return how many drafts the MTP head is to make after a step that verifies `num_drafts`.

        It makes none for a request that will probably still be copying.
        """
        if not self._most_from_head or sequence in self._copying_on:
            return 0
        most = min(self._most_from_head, MAX_DECODE_ROWS // self._num_requests - 1)
        count = len(_paying(repeat(self._head_rate.chance, most), self._head_price))
        return count if sequence.num_known + num_drafts + count < sequence.max_length else 0

    def note(self, sequence: Sequence, *, accepted: bool) -> None:
        """Record the outcome of one draft. Those after a rejected draft have no outcome."""
        self.num_accepted += accepted
        if sequence in self._from_head:
            self._head_rate.note(accepted)

    def _update_means(self) -> None:
        drafted, accepted = self._before
        self._before = (self.num_drafted, self.num_accepted)
        drafted_each = (self.num_drafted - drafted) / self._num_requests
        accepted_each = (self.num_accepted - accepted) / self._num_requests
        self._mean_drafted += SMOOTHING * (drafted_each - self._mean_drafted)
        self._mean_accepted += SMOOTHING * (accepted_each - self._mean_accepted)

    def _follow(self, sequence: Sequence) -> NgramLookup:
        if (lookup := self._lookups.get(sequence)) is None:
            lengths = (self._speculation.prompt_lookup_min, self._speculation.prompt_lookup_max)
            lookup = self._lookups[sequence] = NgramLookup(*lengths)
        for evidence, right in lookup.follow(sequence.tokens):
            self._copy_rate(evidence).note(right)
        return lookup

    def _copy_chances(self, lookup: NgramLookup, count: int) -> Iterable[float]:
        """Yield each draft's chance, given those before it."""
        return (self._copy_rate(guess.evidence).chance for guess in islice(lookup.guesses(), count))

    def _copy_rate(self, evidence: Evidence) -> AcceptanceRate:
        if evidence not in self._copy_rates:
            prior = COPY_PRIORS[evidence.length_class] * SHARE_PRIORS[evidence.share_class]
            self._copy_rates[evidence] = AcceptanceRate(prior)
        return self._copy_rates[evidence]


def _paying(chances: Iterable[float], price: float) -> list[float]:
    """Return the chance that each draft is reached and accepted, for as long as that exceeds the price."""
    return list(takewhile(price.__lt__, accumulate(chances, mul)))


def _gain(chances: abc.Sequence[float], price: float) -> float:
    return sum(chances) - price * len(chances)
