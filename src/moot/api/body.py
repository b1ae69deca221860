"""What the bodies of all requests have in common."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import BaseModel, model_validator

from moot.core.errors import RequestError


class Body(BaseModel):
    """Unknown fields are ignored, and a null field counts as absent."""

    unsupported: ClassVar[Mapping[str, str]] = {}
    """Known fields that cannot be honoured, and the remedy for each. An empty or false value is harmless."""
    neutral: ClassVar[Mapping[str, Any]] = {}
    """Another harmless value of such a field."""

    model: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            raise RequestError("the body must be a JSON object, sent with Content-Type: application/json")
        for name, remedy in cls.unsupported.items():
            if (value := body.get(name)) and value != cls.neutral.get(name):
                raise RequestError(f"{name} is not supported; {remedy}", param=name)
        return {name: value for name, value in body.items() if value is not None}


class Sampling(Body):
    """Fields that every protocol takes, under the names that they have in `SamplingParams`."""

    unsupported: ClassVar[Mapping[str, str]] = {"cache_salt": "all requests share one prefix cache"}

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    min_tokens: int | None = None
    skip_special_tokens: bool | None = None
    thinking_token_budget: int | None = None
    loop_guard: bool | None = None

    def sampling(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Sampling.model_fields.keys() - Body.model_fields.keys()}
