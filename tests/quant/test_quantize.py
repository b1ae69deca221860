import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from moot.quant.quantize import quantize, quantized_bytes
from tests.support.writers import CompressedTensors

# The relative error of each type on Gaussian weights is 0.084, 0.026 and 0.0053.
ERRORS = {"nvfp4": 0.09, "fp8": 0.028, "q8_0": 0.006}
each_kind = pytest.mark.parametrize("kind", ERRORS)


def gaussian(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@each_kind
@pytest.mark.parametrize("size", [1e-3, 1.0, 1e3])
def test_error_is_small_at_any_magnitude(kind, size):
    values = (size * gaussian(700, 400)).bfloat16()
    assert (quantize(values, kind).dequantize() - values).norm() < ERRORS[kind] * values.float().norm()


@each_kind
@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(1, 3), st.integers(1, 9), st.integers(1, 70))
def test_any_shape_and_each_expert_on_its_own(kind, experts, rows, columns):
    values = gaussian(experts, rows, columns) * 10.0 ** torch.arange(experts)[:, None, None]
    original, stack = values.clone(), quantize(values, kind)
    assert values.equal(original)
    assert stack.shape == values.shape and stack.nbytes == quantized_bytes(stack.shape, kind)
    assert stack.dequantize().equal(torch.stack([quantize(each, kind).dequantize() for each in values]))
    assert ((stack.dequantize() - values).abs() <= 0.25 * values.abs().amax(-1, keepdim=True)).all()


@each_kind
def test_zeros_stay_zero(kind):
    values = gaussian(2, 4, 64)
    values[0], values[1, 0], values[1, 1, :32] = 0, 0, 0
    restored = quantize(values, kind).dequantize()
    assert restored.isfinite().all() and not restored[values == 0].any()


@each_kind
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_shows_in_the_scales(kind, bad):
    values = gaussian(4, 64)
    values[2, 5] = bad
    assert quantize(values, kind).hides_nan()


def test_nvfp4_picks_the_nearest_code():
    values = gaussian(64, 128)
    weight = quantize(values, "nvfp4")
    scale = weight.group_scale.float().repeat_interleave(16, 1) * weight.tensor_scale
    options = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]) * scale[..., None]
    nearest = (options - values.abs()[..., None]).abs().amin(-1)
    torch.testing.assert_close((weight.dequantize() - values).abs(), nearest, rtol=0, atol=1e-6)


def test_searched_nvfp4_scales_beat_those_from_the_maximum():
    pytest.importorskip("compressed_tensors")
    values = gaussian(64, 256)
    _, theirs = CompressedTensors("NVFP4A16")(values)
    assert (quantize(values, "nvfp4").dequantize() - values).square().sum() < 0.82 * (
        theirs - values
    ).square().sum()
