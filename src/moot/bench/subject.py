"""What the benchmark's rows need of the thing that they measure, be it an engine here or a server."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar

from moot.bench.recording import Recording
from moot.core.gil import switching_quickly

Item = TypeVar("Item")
Result = TypeVar("Result")

Player = Callable[[int, str], int]
"""Plays the turn with this index in a recording, under this cache salt, and returns its reply's length."""


class Subject(Protocol):
    vocab_size: int

    def complete(self, prompts: Sequence[list[int]], new_tokens: int) -> list[list[int]]:
        """Run the prompts at once, each for exactly that many tokens, and return the replies."""

    def player(self, recording: Recording, turns: Sequence[int]) -> Player:
        """Prepare to play these turns. Whatever a client would not do is done now, outside the timing."""


def at_once(run: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Run each item on a thread of its own, as the server does with separate clients."""
    items = list(items)
    with switching_quickly(), ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(run, items))
