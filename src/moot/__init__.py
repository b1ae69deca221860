"""An inference server for quantized mixture-of-experts models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from moot.core.version import __version__

if TYPE_CHECKING:
    from moot.core.sampling import SamplingParams
    from moot.llm import LLM

__all__ = ["LLM", "SamplingParams", "__version__"]

_HOMES = {"LLM": "moot.llm", "SamplingParams": "moot.core.sampling"}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `import moot` is quick."""
    if name == "chat":
        return import_module("moot.chat")
    if name not in _HOMES:
        raise AttributeError(f"module 'moot' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
