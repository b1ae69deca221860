"""Finds where a sequence's newest tokens occurred before, since what followed then may follow again."""

from array import array
from bisect import bisect_left
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

FEW_CANDIDATES = 64
"""This many places are compared with the newest tokens in one operation. More are first thinned out."""
MOST_CANDIDATES = 4096
"""Of the places where the last two tokens occurred, only so many of the latest are tried."""
VOTERS = 8
"""This many of the best matches vote on each token."""
RECENT_TOKENS = 100
"""A match's vote is its length squared, over the root of its distance plus this."""
SHARE_BOUNDS = (0.4, 0.6, 0.8, 0.95)


class Evidence(NamedTuple):
    """Says roughly how well a guess is supported. Guesses with equal evidence are about as often right."""

    length_class: int
    """The longest match that supports it has from 2 ** length_class tokens up to twice as many."""
    share_class: int
    """Its share of the votes exceeds this many of `SHARE_BOUNDS`."""
    is_repeated: bool
    """More than one match supports it."""


class Guess(NamedTuple):
    token: int
    evidence: Evidence


class _Match(NamedTuple):
    source: int
    """The token at this index followed the match."""
    length: int
    vote: float


class NgramLookup:
    """Lets the longest and latest matches of the newest tokens vote on how the sequence goes on.

    It follows those matches for as long as any holds, and only then searches again.

    There is no index to build or to keep between turns. One vectorized pass over 200,000 tokens takes tens of
    microseconds, which is about a hundredth of what attention spends on them in the same step.
    """

    def __init__(self, shortest: int, longest: int) -> None:
        self._shortest = shortest
        self._longest = max(shortest, longest)
        self._tokens = array("i", [-1]) * self._longest
        """The sequence's tokens follow padding that matches nothing, so no comparison runs off the start."""
        self._matches: list[_Match] = []
        self.guessed: list[Guess] = []
        """`guesses` has yielded these since it was last called."""

    def follow(self, tokens: "array[int]") -> list[tuple[Evidence, bool]]:
        """Catch up with the sequence, whose tokens these are.

        For each new token that was guessed, return the evidence and whether the guess was right. These
        outcomes are known whether or not the token was ever drafted.
        """
        new = tokens[len(self._tokens) - self._longest :]
        if not new:
            return []
        self._tokens += new
        outcomes = []
        for guess, token in zip(self.guessed, new, strict=False):
            outcomes.append((guess.evidence, guess.token == token))
            if guess.token != token:
                break
        self.guessed = []
        self._matches = [
            _Match(source + len(new), length + len(new), vote)
            for source, length, vote in self._matches
            if self._tokens[source : source + len(new)] == new
        ]
        if not self._matches:
            self._matches = self._search()
        return outcomes

    def guesses(self) -> Iterator[Guess]:
        """Yield the likeliest tokens to follow, one after another, for as long as they are asked for.

        A match that reaches the newest tokens is a loop, and goes on from its start.
        """
        self.guessed = []
        for guess in self._vote():
            self.guessed.append(guess)
            yield guess

    def _vote(self) -> Iterator[Guess]:
        """Only the matches that agree with a guess vote on the next."""
        tokens, matches = self._tokens, self._matches
        end, length = len(tokens), max((match.length for match in matches), default=0)
        for ahead in count() if matches else ():
            choices = [tokens[source + ahead % (end - source)] for source, _, _ in matches]
            winner, share_class = choices[0], len(SHARE_BOUNDS)
            if choices.count(winner) < len(choices):
                votes = dict.fromkeys(choices, 0.0)
                for choice, match in zip(choices, matches, strict=True):
                    votes[choice] += match.vote
                winner = max(votes, key=votes.__getitem__)
                share_class = bisect_left(SHARE_BOUNDS, votes[winner] / sum(votes.values()))
                matches = [match for choice, match in zip(choices, matches, strict=True) if choice == winner]
                length = max(match.length for match in matches)
            length_class = min(length + ahead, self._longest).bit_length() - 1
            yield Guess(winner, Evidence(length_class, share_class, len(matches) > 1))

    def _search(self) -> list[_Match]:
        """Return the matches with the most votes."""
        tokens = np.frombuffer(self._tokens, dtype=np.intc)
        ends = self._candidates(tokens)
        if not len(ends):
            return []
        shape = len(tokens) - self._longest, self._longest + 1
        windows = np.ndarray(shape, tokens.dtype, tokens, strides=tokens.strides * 2)
        differs = windows[ends - self._longest] != windows[-1]
        differs[:, 0] = True  # This ends the matches that are longer than `longest`.
        lengths = differs[:, ::-1].argmax(1)
        votes = lengths * lengths / np.sqrt(len(tokens) + RECENT_TOKENS - ends)
        votes[lengths < self._shortest] = 0
        best = votes.argsort()[: -VOTERS - 1 : -1]
        found = map(_Match, (ends[best] + 1).tolist(), lengths[best].tolist(), votes[best].tolist())
        return [match for match in found if match.vote]

    def _candidates(self, tokens: NDArray[np.intc]) -> NDArray[np.intp]:
        """Return the indexes at which a few of the longest matches end."""
        ends: NDArray[np.intp] = (tokens[:-1] == tokens[-1]).nonzero()[0]
        for back in range(1, self._longest):
            if len(ends) <= FEW_CANDIDATES:
                break
            longer = ends[tokens.take(ends - back) == tokens[-1 - back]]
            if not len(longer):
                break
            ends = longer[-MOST_CANDIDATES:]
        return ends[-FEW_CANDIDATES:]
