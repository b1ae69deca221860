"""One step, as the scheduler orders it and as the runner reports it."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

from moot.core.request import Logprobs, Request

MAX_GENERATED_ROWS = 64
"""Generated tokens in one forward pass. The CUDA kernels keep a bit for each."""


@dataclass(frozen=True)
class Admission:
    """A request takes a slot, for the first time or after preemption."""

    slot: int
    request: Request
    tokens: "array[int]"
    """The prompt and whatever was generated before."""
    seed: int


@dataclass(frozen=True)
class PageGrant:
    """Entries of a slot's page table, from `index` on."""

    slot: int
    index: int
    pages: Sequence[int]


@dataclass(frozen=True)
class Work:
    """Consecutive positions of one request to compute. Their tokens are already on the device."""

    request: Request
    slot: int
    position: int
    length: int
    samples: bool
    """The last position is the newest, so its logits pick the next token."""
    scores_prompt: bool = False


@dataclass
class StepPlan:
    admissions: list[Admission] = field(default_factory=list)
    grants: list[PageGrant] = field(default_factory=list)
    generated: list[Work] = field(default_factory=list)
    prompts: list[Work] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.generated or self.prompts)


@dataclass(frozen=True)
class Outcome:
    """What came of one `Work`."""

    work: Work
    token: int | None = None
    """None if the work did not sample; negative if no token could be picked."""
    logprobs: Logprobs | None = None
    prompt_logprobs: Sequence[Logprobs] = ()
    """Of the tokens from `work.position + 1` on."""
