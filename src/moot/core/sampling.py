"""How a request picks its tokens and when it stops."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from moot.core.errors import RequestError

MAX_CHOICES = 128
MAX_LOGPROBS = 20

_RANGES = {
    "n": (1, MAX_CHOICES),
    "max_tokens": (1, math.inf),
    "temperature": (0, 100),
    "top_k": (-1, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
    "seed": (-(2**63), 2**64 - 1),
    "logprobs": (0, MAX_LOGPROBS),
    "prompt_logprobs": (0, MAX_LOGPROBS),
}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Applied in vLLM's order: bias, penalties, temperature, min-p, top-k, top-p.

    Log-probabilities are the model's own, before any of these.
    """

    n: int = 1
    max_tokens: int | None = None
    """Clamped to the room left in the context, which is also the default."""
    temperature: float = 1.0
    """0 is greedy."""
    top_k: int = 0
    """0 and -1 keep every token."""
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    """Counts the prompt's tokens too; the other two penalties count only the reply's."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    """Report each generated token's log-probability, and this many of the likeliest beside it."""
    prompt_logprobs: int | None = None

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                allowed = f"at least {low}" if high == math.inf else f"from {low} to {high}"
                raise RequestError(f"{name} is {value}; it must be {allowed}", param=name)
        if not all(-100 <= bias <= 100 for bias in self.logit_bias.values()):
            raise RequestError("each logit_bias must be from -100 to 100", param="logit_bias")
        if isinstance(self.stop, str):
            object.__setattr__(self, "stop", (self.stop,))
