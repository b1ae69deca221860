"""Keeps the engine's thread running while other threads of the process prepare requests."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

SWITCH_SECONDS = 0.0002
"""The engine releases the GIL at each kernel launch. While another thread is busy with a large request, the
engine waits this long to get it back. Python's default is 5 ms."""


@contextmanager
def switching_quickly() -> Iterator[None]:
    """Shorten the GIL's switch interval, which belongs to the whole process."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(SWITCH_SECONDS)
    try:
        yield
    finally:
        sys.setswitchinterval(usual)
