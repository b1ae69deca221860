"""What every format provides."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from torch import Tensor

from moot.checkpoint.base import Shape
from moot.checkpoint.shards import FLOATS
from moot.quant import Encoding, QuantTensor


class InvalidWeightError(Exception):
    """From a conversion. The message continues a sentence that starts with the module's name."""


@dataclass(frozen=True)
class Declared:
    """What the configuration says, and the tensors cannot."""

    blocks: Collection[Shape] = ()
    """The (rows, columns) that share an FP8 scale."""
    group_sizes: Collection[int] = ()
    """Of integers."""
    symmetric: bool = False
    """No integers have zero points of their own, though GPTQ stores some all the same."""
    asymmetric: bool = False
    """All of them have, so a module without any has lost them."""
    act_order: bool = False
    """All integers have scattered groups, so a module without an index has lost it."""
    gptq_version: int | None = None


@dataclass(frozen=True)
class Layout:
    """What one of a module's tensors may look like."""

    dtypes: tuple[str, ...]
    shapes: tuple[Shape, ...]

    def __str__(self) -> str:
        return f"{' or '.join(self.dtypes)} {' or '.join(str(list(shape)) for shape in self.shapes)}"


SCALAR = Layout(tuple(FLOATS), ((), (1,), (1, 1)))


@dataclass(frozen=True)
class Reader:
    encoding: Encoding
    layouts: Mapping[str, Layout]
    """The tensors that it takes, by suffix."""
    convert: Callable[..., QuantTensor]
    """From the weight's shape, (N, K) or (E, N, K), and those tensors in order. It never loses a bit."""


def as_tensor_scale(scale: Tensor, shape: Shape) -> Tensor:
    return scale.float().reshape(*shape[:-2], -1)
