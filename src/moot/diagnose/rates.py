"""Says how fast moot's kernels would run on a chip, from the H100's measurements and the chip's peaks.

Time on the tensor cores and time in other instructions are taken to add up. The first follows from a chip's
peak. The second belongs to the code, and takes as many cycles on any SM as it did on the H100.
"""

from typing import NamedTuple

from moot.diagnose.cards import H100, Chip


class Rates(NamedTuple):
    """Holds a chip's operations in a second, for each kind of work, and a decode step's fixed costs."""

    matmul: float
    attention: float
    int8_attention: float
    decode_attention: float
    recurrence: float
    layer_seconds: float
    """A layer's chain of kernels takes this long, beyond reading its bytes."""


class _Code(NamedTuple):
    """Holds the operations that a generation's code would do in an SM's cycle, if products took no time."""

    matmul: float
    attention: float
    int8_attention: float
    decode_attention: float
    """This one includes its tensor cores, which decode leaves mostly idle."""
    layer_cycles: float


def _per_cycle(tera_operations: float) -> float:
    return 1e12 * tera_operations / (H100.sms * H100.hertz)


def _on_h100(matmul: float, attention: float, int8: float, decode: float, layer_us: float) -> _Code:
    """Take TOP/s and microseconds for an H100 that runs this code."""

    def others(rate: float, is_int8: bool = False) -> float:
        return 1 / (1 / _per_cycle(rate) - 1 / H100.tensor_operations(is_int8))

    prefill = others(matmul), others(attention), others(int8, is_int8=True)
    return _Code(*prefill, _per_cycle(decode), layer_us * H100.boost_mhz)


def _counted(instructions: int) -> float:
    """Take the instructions beside 1,024 HMMAs of a V100's loop. Each is given three cycles, with stalls."""
    return 4 * 1024 * 512 / (3 * instructions)


# Hopper's prefill attention was timed alone. Each `matmul` and `layer_us` is what is left of `coder-nvfp4`'s
# `prefill 8192` and `decode 1x1024`, on an H100 held to that code. The older codes' prefill attention is
# assumed to be as fast as their matmuls, and every `decode` is an assumption.
_HOPPER = _on_h100(matmul=557, attention=589, int8=775, decode=150, layer_us=15.5)
_AMPERE = _on_h100(matmul=354, attention=354, int8=354, decode=150, layer_us=27)
_TURING = _on_h100(matmul=218, attention=218, int8=218, decode=100, layer_us=47)
_VOLTA = _Code(_counted(402), _counted(565), _counted(670), _per_cycle(50), 43 * H100.boost_mhz)
_BLACKWELL = _AMPERE._replace(layer_cycles=_HOPPER.layer_cycles)
"""It has Ampere's code, with dependent launch."""
_CODES = {70: _VOLTA, 75: _TURING, 80: _AMPERE, 90: _HOPPER, 100: _BLACKWELL}

_FLOAT16_LAYER_US = 4
"""Float16 adds three small kernels to a layer, which took this long on the H100."""
_RECURRENCE_SHARE = 0.65
"""DeltaNet's prefill, with its convolution and its norm, reaches this share of the H100's float32 peak."""
_VOLTA_RECURRENCE_SHARE = 0.25
"""This is assumed for a V100, whose stand-in for `mma` spends its time on shuffles."""


def rates_of(chip: Chip, float16: bool) -> Rates:
    code = _CODES[max(arch for arch in _CODES if arch <= chip.arch)]
    cycles = chip.sms * chip.hertz

    def rate(peak: int, others: float) -> float:
        return cycles / (1 / peak + 1 / others)

    extra_cycles = _FLOAT16_LAYER_US * H100.boost_mhz if float16 or chip.arch < 80 else 0
    recurrence_share = _RECURRENCE_SHARE if chip.arch >= 75 else _VOLTA_RECURRENCE_SHARE
    return Rates(
        rate(chip.tensor_operations(), code.matmul),
        rate(chip.tensor_operations(), code.attention),
        rate(chip.tensor_operations(int8=True), code.int8_attention),
        cycles * code.decode_attention,
        cycles * chip.float32_operations * recurrence_share,
        (code.layer_cycles + extra_cycles) / chip.hertz,
    )
