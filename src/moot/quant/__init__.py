"""The one weight type that stands between checkpoint formats and device kernels."""

from moot.quant.encoding import Code, Encoding
from moot.quant.tensor import QuantTensor

__all__ = ["Code", "Encoding", "QuantTensor"]
