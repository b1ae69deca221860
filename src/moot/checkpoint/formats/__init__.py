"""One reader per format. Each module's own tensors choose its reader; the configuration's patterns do not."""

from collections.abc import Mapping

from moot.checkpoint.base import Shape
from moot.checkpoint.formats import awq, compressed_int, fp8, gptq, mx, nvfp4, plain
from moot.checkpoint.formats.reader import Declared, Reader
from moot.checkpoint.shards import Header


def recognise(parts: Mapping[str, Header], shape: Shape, declared: Declared) -> Reader | None:
    """The reader for one (N, K) module, given its tensors by suffix."""
    return (
        nvfp4.recognise(parts, shape)
        or mx.recognise(parts, shape)
        or fp8.recognise(parts, shape, declared.blocks)
        or compressed_int.recognise(parts, shape, declared)
        or awq.recognise(parts, shape, declared)
        or gptq.recognise(parts, shape, declared)
        or plain.recognise(parts, shape)
    )
