"""What a checkpoint says about generating: its end tokens and its sampling defaults."""

from typing import Any

from moot.checkpoint.files import Config
from moot.core.errors import CheckpointError, RequestError
from moot.core.sampling import SamplingParams

_FIELDS: dict[str, tuple[str, tuple[type, ...]]] = {
    "temperature": ("temperature", (int, float)),
    "top_k": ("top_k", (int,)),
    "top_p": ("top_p", (int, float)),
    "min_p": ("min_p", (int, float)),
    "repetition_penalty": ("repetition_penalty", (int, float)),
    "max_new_tokens": ("max_tokens", (int,)),
}
"""The keys that vLLM reads, each with its `SamplingParams` field and its types."""


def eos_token_ids(*configs: Config) -> frozenset[int]:
    return frozenset(token for config in configs for token in config.items("eos_token_id", int))


def sampling_defaults(generation: Config) -> dict[str, Any]:
    defaults = {}
    for key, (field, types) in _FIELDS.items():
        if key in generation:
            if type(generation.values[key]) not in types:
                generation.reject(key, "a number" if float in types else "an integer")
            defaults[field] = generation.values[key]
    if not generation.flag("do_sample", True):
        defaults["temperature"] = 0.0
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise CheckpointError(f"{generation.origin} has an invalid default ({error}); mend it") from error
    return defaults
