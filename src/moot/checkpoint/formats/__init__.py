"""One reader per format. Each module's own tensors choose its reader; the configuration's patterns do not."""

from collections.abc import Collection, Mapping

from moot.checkpoint.base import Shape
from moot.checkpoint.formats import fp8, nvfp4, plain
from moot.checkpoint.formats.reader import Reader
from moot.checkpoint.shards import Header


def recognise(parts: Mapping[str, Header], shape: Shape, blocks: Collection[Shape]) -> Reader | None:
    """The reader for one (N, K) module, given its tensors by suffix and the declared scale blocks."""
    return (
        nvfp4.recognise(parts, shape) or fp8.recognise(parts, shape, blocks) or plain.recognise(parts, shape)
    )
