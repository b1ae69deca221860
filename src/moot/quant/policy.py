"""Which matrices `--isq` quantizes, and to what."""

from enum import Enum, auto

from moot.core.config import IsqType


class Use(Enum):
    """What a matrix does in its model."""

    EMBEDDING = auto()
    """Also the head, where the two are tied."""
    HEAD = auto()
    ATTENTION = auto()
    ROUTER = auto()
    MLP = auto()
    """Dense, or an expert."""


def choose_type(isq: IsqType | None, use: Use) -> IsqType | None:
    """MLPs hold most of a model's bytes and take the type asked for. The rest is more sensitive."""
    if isq is None or use is Use.ROUTER:
        return None
    return isq if use is Use.MLP else "q8_0"
