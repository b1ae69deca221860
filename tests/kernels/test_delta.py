"""Gated DeltaNet and Mamba-2: against the reference, and the same bits however a sequence is divided."""

import math
from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from moot.core.errors import CheckpointError
from moot.kernels.cpu import CpuKernels
from moot.kernels.cpu.library import instruction_sets
from tests.support.kernels import same_bits
from tests.support.mixers import Recurrence, delta_inputs, delta_spec, mamba_spec


@pytest.mark.parametrize(
    ("make", "shape", "dtype"),
    [
        (delta_spec, (1, 2, 32, 16), torch.bfloat16),
        (delta_spec, (1, 2, 128, 128), torch.bfloat16),
        (delta_spec, (2, 70, 16, 64), torch.bfloat16),
        (delta_spec, (2, 4, 48, 80, 2, True), torch.float16),
        (delta_spec, (3, 6, 16, 32, 5), torch.bfloat16),
        (mamba_spec, (1, 5, 128, 64), torch.bfloat16),
        (mamba_spec, (3, 6, 16, 48, 2), torch.float16),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_a_conversation(check, make, shape):
    """Prompts in chunks, one shorter than the convolution; then single tokens; then several at once."""
    spec = make(*shape)
    inputs = [delta_inputs(spec, 44), delta_inputs(spec, 7)]

    def operation(kernels):
        layer = Recurrence(kernels, spec, inputs)
        return [
            layer.prompt((0, 0, 2, None, 1)),
            layer.prompt((1, 0, 1, None, 7), (0, 2, 35, 1, 3)),
            layer.generate([3, 7], (0, 37, 1), (1, 1, 1)),
            layer.generate([3, 7], (1, 2, 3), (0, 38, 5)),
            layer.generate([3, 7], (0, 43, 1), (1, 4, 3)),
        ]

    check(operation)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_rounding_does_not_build_up_over_a_run_of_like_tokens(check):
    """With nearly equal keys, strong updates and no decay, the corrections within a page nearly cancel."""
    spec = replace(delta_spec(1, 2, 64, 64), decay_rate=torch.full((2,), 1e-4))
    inputs = delta_inputs(spec, 1) + 0.1 * delta_inputs(spec, 400)
    inputs[:, -4:-2] = 4

    def operation(kernels):
        layer = Recurrence(kernels, spec, [inputs])
        return layer.prompt((0, 0, 399, None, 0)), layer.generate([0], (0, 399, 1))

    check(operation)


def assert_cuts_change_no_bit(kernels, spec, *ends):
    """The prompt goes in five segments with these ends. The middle three share a pass with another prompt."""
    inputs = [delta_inputs(spec, ends[-1]), delta_inputs(spec, 5)]
    whole, cut = Recurrence(kernels, spec, inputs), Recurrence(kernels, spec, inputs)
    expected = whole.prompt((0, 0, ends[-1], None, 0))
    slots = (None, 4), (4, 4), (4, 5), (5, 4), (4, 0)
    first, *middle, last = (
        (0, start, end - start, *pair) for (start, end), pair in zip(pairwise((0, *ends)), slots, strict=True)
    )
    parts = [cut.prompt(first), cut.prompt((1, 0, 5, None, 6), *middle)[5:], cut.prompt(last)]
    assert same_bits(torch.cat(parts), expected)
    assert same_bits(cut.cache.data[0], whole.cache.data[0])


@pytest.mark.parametrize("make", [delta_spec, mamba_spec])
def test_cutting_a_prompt_between_pages_changes_no_bit(kernels, make):
    assert_cuts_change_no_bit(kernels, make(), 16, 32, 80, 96, 170)


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize("make", [delta_spec, mamba_spec])
def test_on_the_cpu_a_cut_anywhere_changes_no_bit(instruction_set, make):
    kernels = CpuKernels(torch.bfloat16, threads=2, instruction_set=instruction_set, activation_terms=3)
    assert_cuts_change_no_bit(kernels, make(), 1, 3, 21, 22, 90)


@pytest.mark.any_card
def test_segments_branch_from_a_slot_and_overwrite_it_in_order(kernels):
    spec = delta_spec()
    inputs = [delta_inputs(spec, 20), delta_inputs(spec, 20)]
    segments = [
        (0, 0, 7, None, 0),
        (0, 7, 4, 0, 1),
        (1, 7, 9, 0, 2),
        (1, 0, 2, None, 0),
        (0, 11, 9, 1, 0),
    ] * 7
    together, singly = Recurrence(kernels, spec, inputs), Recurrence(kernels, spec, inputs)
    expected = torch.cat([singly.prompt(segment) for segment in segments[:5]])
    assert same_bits(together.prompt(*segments), expected.repeat(7, 1))
    assert same_bits(together.cache.data, singly.cache.data)
    assert together.cache.data[3:].isnan().all()


@pytest.mark.parametrize(("max_drafts", "count"), [(0, 3), (3, 3), (3, 4), (15, 16), (2, 62)])
def test_generated_tokens_give_the_same_bits_singly_or_together(kernels, max_drafts, count):
    spec = delta_spec(max_drafts=max_drafts)
    inputs = [delta_inputs(spec, 7 + count), delta_inputs(spec, 5)]
    together, singly = Recurrence(kernels, spec, inputs), Recurrence(kernels, spec, inputs)
    for layer in (together, singly):
        layer.prompt((0, 0, 6, None, 7), (1, 0, 2, None, 0))
    steps = [(1, 2, 1), (1, 3, 1), *[(0, 6 + i, 1) for i in range(count)]]
    expected = torch.cat([singly.generate([7, 0], step) for step in steps])
    assert expected.isfinite().all()
    assert same_bits(together.generate([7, 0], (1, 2, 2), (0, 6, count)), expected)
    following = (0, 6 + count, 1), (1, 4, 1)
    assert same_bits(together.generate([7, 0], *following), singly.generate([7, 0], *following))


@pytest.mark.parametrize("shape", [(1, 2, 32, 16), (2, 4, 16, 64, 2, True)], ids=str)
def test_rejected_drafts_leave_no_trace_even_if_they_are_not_finite(kernels, shape):
    spec = delta_spec(*shape, max_drafts=6)
    true = delta_inputs(spec, 40)
    drafted, plain = Recurrence(kernels, spec, [true]), Recurrence(kernels, spec, [true])
    for layer in (drafted, plain):
        layer.prompt((0, 0, 4, None, 3))
    expected, position = plain.generate([3], (0, 4, 36)), 4
    for num_drafts, num_accepted in (6, 6), (6, 0), (3, 1), (0, 0), (6, 5), (2, 2), (4, 3), (0, 0):
        end = position + 1 + num_accepted
        drafted.inputs = [torch.cat([true[:end], true[end:] * math.nan])]
        outputs = drafted.generate([3], (0, position, 1 + num_drafts))
        assert same_bits(outputs[: 1 + num_accepted], expected[position - 4 : end - 4])
        position = end
    assert expected.isfinite().all()


def test_prefill_empties_the_log_that_another_request_left(kernels):
    spec = delta_spec()
    inputs = [delta_inputs(spec, 8), delta_inputs(spec, 8)]
    reused, fresh = Recurrence(kernels, spec, inputs), Recurrence(kernels, spec, inputs)
    reused.prompt((0, 0, 4, None, 0))
    reused.generate([0, 0], (0, 4, 4))
    for layer in (reused, fresh):
        layer.prompt((1, 0, 2, None, 1), (1, 2, 5, 1, 0))
    assert same_bits(reused.generate([0, 0], (1, 7, 1)), fresh.generate([0, 0], (1, 7, 1)))


@pytest.mark.any_card
def test_a_sequence_that_is_not_finite_shows_it_and_disturbs_no_other(kernels):
    spec = delta_spec()
    inputs = [delta_inputs(spec, 10), delta_inputs(spec, 10)]
    inputs[0][4, 40] = math.nan
    layer = Recurrence(kernels, spec, inputs)
    prompts = layer.prompt((0, 0, 9, None, 0), (1, 0, 9, None, 1))
    replies = layer.generate([0, 1], (0, 9, 1), (1, 9, 1))
    spoiled = torch.cat([prompts, replies]).isnan().any(-1)
    assert spoiled[[4, 5, 6, 7, 8, 18]].all()  # A GPU also spoils the earlier tokens of the same page.
    assert not spoiled[[*range(9, 18), 19]].any()
    if isinstance(kernels, CpuKernels):
        assert not spoiled[:4].any()


@pytest.mark.any_card
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key_dim": 24}, "key dimension is 24"),
        ({"value_dim": 256}, "value dimension is 256"),
        ({"key_heads": 2, "value_heads": 3}, "3 value heads cannot share 2"),
        ({"taps": 9}, "convolution is 9"),
    ],
)
def test_other_shapes_are_refused(kernels, options, message):
    spec = delta_spec(**options)
    with pytest.raises(CheckpointError, match=message):
        Recurrence(kernels, spec, [delta_inputs(spec, 1)]).prompt((0, 0, 1, None, 0))
