"""MXFP4 and MXFP8: E2M1 or E4M3 codes, with a power of two for each 32 columns."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from moot.checkpoint.base import Shape
from moot.checkpoint.formats.reader import Layout, Reader
from moot.checkpoint.shards import Header
from moot.quant import Encoding, QuantTensor
from moot.quant.blocks import MXFP4
from moot.quant.encoding import MXFP8, ceil_div

_EXPONENTS = ("U8", "F8_E8M0")


def recognise(parts: Mapping[str, Header], shape: Shape) -> Reader | None:
    rows, columns = shape
    groups = ceil_div(columns, 32)
    scales = Layout(_EXPONENTS, ((rows, groups),))
    if "weight_blocks" in parts and columns % 32 == 0:  # As gpt-oss stores its experts.
        layouts = {"weight_blocks": Layout(("U8",), ((rows, groups, 16),)), "weight_scales": scales}
        return Reader(MXFP4, layouts, partial(_convert, MXFP4))
    suffix = "weight_packed" if "weight_packed" in parts else "weight"
    match parts.get(suffix), parts.get("weight_scale"):
        case Header("U8", _), Header(dtype, _) if dtype in _EXPONENTS:
            encoding, codes = MXFP4, Layout(("U8",), ((rows, ceil_div(columns, 2)),))
        case Header("F8_E4M3", _), Header(dtype, _) if dtype in _EXPONENTS:
            encoding, codes = MXFP8, Layout(("F8_E4M3",), (shape,))
        case _:
            return None
    return Reader(encoding, {suffix: codes, "weight_scale": scales}, partial(_convert, encoding))


def _convert(encoding: Encoding, shape: Shape, codes: Tensor, exponents: Tensor) -> QuantTensor:
    codes = codes.view(torch.uint8).view(*shape[:-1], -1)
    return QuantTensor(encoding, shape, codes, exponents.view(torch.float8_e8m0fnu))
