"""bfloat16, float16 and float32."""

from collections.abc import Mapping

from moot.checkpoint.base import Shape
from moot.checkpoint.formats.reader import Layout, Reader
from moot.checkpoint.shards import FLOATS, Header
from moot.quant import Encoding, QuantTensor


def recognise(parts: Mapping[str, Header], shape: Shape) -> Reader | None:
    if "weight" not in parts or (dtype := parts["weight"].dtype) not in FLOATS:
        return None
    layouts = {"weight": Layout((dtype,), (shape,))}
    return Reader(Encoding.plain(FLOATS[dtype]), layouts, lambda _, weight: QuantTensor.plain(weight))
