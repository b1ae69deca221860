"""A checkpoint as the layers see it: they name a weight and its shape, and get a `QuantTensor`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from moot.quant import Encoding, QuantTensor
from moot.quant.policy import Use

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Stored:
    """A weight that has been found and checked, but not yet read."""

    name: str
    encoding: Encoding
    shape: Shape
    nbytes: int
    read: Callable[[torch.device], QuantTensor]
    grouping: bytes = b""
    """Which group each column is in, where act-order can scatter them. Only equals can be joined."""


class Checkpoint(ABC):
    """Modules are named as transformers names them, without `.weight`."""

    @abstractmethod
    def __contains__(self, module: str) -> bool:
        """Whether a module is stored, for those that are optional or have several spellings."""

    @abstractmethod
    def matrix(self, module: str, shape: Shape, use: Use) -> Stored:
        """(N, K), or (E, N, K) for experts that are stored as one tensor."""

    @abstractmethod
    def stack(self, modules: Sequence[str], shape: Shape, use: Use) -> Stored:
        """One (N, K) matrix from each module."""

    @abstractmethod
    def vector(self, name: str, size: int) -> Stored:
        """A norm's weight or a bias, by its full name."""

    @abstractmethod
    def check_explained(self) -> None:
        """Refuse tensors that nothing has asked for."""
