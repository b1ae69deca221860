"""What a checkpoint says about generating: its end tokens and its sampling defaults."""

from typing import Any

from moot.checkpoint.files import Config
from moot.core.errors import CheckpointError, RequestError
from moot.core.sampling import SamplingParams

_FIELDS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}


def eos_token_ids(*configs: Config) -> frozenset[int]:
    return frozenset(token for config in configs for token in config.items("eos_token_id", int))


def sampling_defaults(generation: Config) -> dict[str, Any]:
    defaults = {field: generation.values[key] for key, field in _FIELDS.items() if key in generation}
    if not generation.flag("do_sample", True):
        defaults["temperature"] = 0.0
    try:
        SamplingParams(**defaults)
    except (RequestError, TypeError) as error:
        raise CheckpointError(f"{generation.origin} has an invalid default ({error}); mend it") from error
    return defaults
