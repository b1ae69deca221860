"""The step loop, and the thread that runs it."""

from moot.engine.engine import Engine

__all__ = ["Engine"]
