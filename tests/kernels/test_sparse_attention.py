"""The indexer and sparse attention, against the reference."""

from dataclasses import replace

import pytest
import torch

from moot.core.config import pages_for
from moot.kernels.reference import ReferenceKernels
from moot.kernels.types import Phase
from tests.support.kernels import make_batch, moved, observe, same_bits
from tests.support.mixers import each_cache
from tests.support.sparse import sparse_inputs, sparse_spec
from tests.support.targets import ROUNDS_TO_8_BITS, ROUNDS_TO_16_BITS, emulated

PREFILL, DECODE = Phase.PREFILL, Phase.DECODE


class Layer:
    """Runs sequences through one layer, whose cache starts as NaN and has its pages shuffled."""

    def __init__(self, kernels, spec, inputs, rope_positions=None, int8=False):
        self.kernels, self.spec = kernels, moved(spec, kernels.device)
        self.inputs, self.rope_positions = inputs, rope_positions
        pages = pages_for(max(map(len, inputs)))
        order = torch.randperm(len(inputs) * pages, generator=torch.Generator().manual_seed(0))
        self.table = order.int().view(-1, pages).to(kernels.device)
        self.cache = kernels.new_cache(spec, len(order), int8)
        for array in (self.cache.data, self.cache.scales):
            if array is not None:
                array.fill_(torch.nan)

    def choose(self, phase, *pieces):
        """Each piece is (slot, first position, length). Returns each row's groups, and then -1."""
        device = self.kernels.device
        self.batch = make_batch(phase, pieces, self.table, self.table)
        if self.rope_positions is not None:
            own = self.rope_positions.to(device)[:, self.batch.positions].contiguous()
            self.batch = replace(self.batch, rope_positions=own)
        self.rows = torch.cat([self.inputs[slot][at : at + count] for slot, at, count in pieces]).to(device)
        groups = self.kernels.choose_groups(self.rows, self.spec, self.cache, self.batch).cpu()
        complete = (self.batch.positions.cpu() + 1) // self.spec.indexer.group_tokens
        return groups.masked_fill(torch.arange(groups.shape[1]) > complete[:, None], -1)

    def attend(self, groups):
        heads = self.spec.attention
        chosen = groups.to(self.kernels.device)
        out = self.kernels.attend_groups(self.rows, chosen, self.spec, self.cache, self.batch)
        return observe(self.kernels, out, heads.num_heads * heads.head_dim)


def agreement(groups, expected):
    """Returns the share of the expected groups that were chosen. Rounding may tip a near tie."""
    assert (groups >= 0).equal(expected >= 0)
    assert ((groups.diff() > 0) | (groups[:, 1:] < 0)).all()
    return (groups[:, :, None] == expected[:, None]).any(1)[expected >= 0].float().mean()


@pytest.mark.parametrize(
    ("shape", "dtype", "has_images", "int8"),
    [
        ((12, 1, 128, 4, 128, 4, 17), torch.bfloat16, False, False),
        ((6, 2, 48, 11, 48, 2, 5), torch.float16, True, False),
        ((6, 2, 48, 11, 48, 2, 5), torch.bfloat16, True, True),
        pytest.param((12, 1, 256, 4, 128, 4, 17), torch.float16, False, True, marks=pytest.mark.slow),
    ],
)
def test_a_conversation(kernels, shape, dtype, has_images, int8):
    axes, balance = torch.arange(shape[2] // 8).int() % 3, 2.0 ** torch.randint(2, shape[1:3])
    spec = sparse_spec(*shape, rope_axes=axes, rope_amplitude=1.1, key_balance=balance)
    inputs = [sparse_inputs(spec, 90), sparse_inputs(spec, 30)]
    rope_positions = torch.randint(500, (3, 90), dtype=torch.int32) if has_images else None
    ours = Layer(kernels, spec, inputs, rope_positions, int8)
    # An old card has only float16, whatever was asked for.
    reference = Layer(ReferenceKernels(dtype=kernels.dtype), spec, inputs, rope_positions, int8)
    for phase, *pieces in [
        (PREFILL, (0, 0, 2)),
        (PREFILL, (1, 0, 25), (0, 2, 79)),
        (DECODE, (0, 81, 1), (1, 25, 1)),
        (DECODE, (1, 26, 4), (0, 82, 7)),
    ]:
        groups = reference.choose(phase, *pieces)
        assert agreement(ours.choose(phase, *pieces), groups) > 0.99
        expected = reference.attend(groups)
        allowed = (ROUNDS_TO_8_BITS if int8 else ROUNDS_TO_16_BITS) * expected.abs().max().item()
        torch.testing.assert_close(ours.attend(groups), expected, rtol=0, atol=allowed)


@pytest.mark.slow
def test_the_8_bit_cache_on_a_v100():
    """It has no integer tensor cores, so it scores in another way."""
    test_a_conversation(emulated(70).make(torch.float16), (3, 1, 96, 4, 32, 4, 5), torch.float16, False, True)


def test_the_8_bit_cache_is_smaller_and_chooses_alike_and_stays_near_the_wide_one():
    """The keys have channels fifty times the rest, and the queries make up for them."""
    spec = sparse_spec(4, 2, 256, 4, 128, 4, 6, key_balance=torch.ones(2, 256))
    heads = spec.attention
    heads.k_norm.weight[-6:] *= 50
    heads.q_norm.weight[-6:] /= 50
    heads.key_balance[:, -6:] = 64
    inputs = [sparse_inputs(spec, 60)]
    wide, narrow = (Layer(ReferenceKernels(), spec, inputs, int8=int8) for int8 in (False, True))
    groups = wide.choose(PREFILL, (0, 0, 60))
    assert narrow.choose(PREFILL, (0, 0, 60)).equal(groups)
    expected = wide.attend(groups)
    assert 0 < (narrow.attend(groups) - expected).norm() < ROUNDS_TO_8_BITS * expected.norm()
    assert narrow.cache.nbytes < 0.58 * wide.cache.nbytes


def with_history(kernels, spec, inputs, keys):
    """Returns a layer whose cache already holds these keys of groups."""
    layer = Layer(kernels, spec, [inputs])
    group_keys = layer.cache.data.split(spec.page_parts, 1)[2]
    pages = keys.view(-1, group_keys.shape[1]).to(group_keys)
    group_keys[layer.table[0, : len(pages)]] = pages
    return layer


@pytest.mark.any_card
@pytest.mark.parametrize("distinct", [1, 7, 4400])
def test_thousands_of_groups_and_ties_among_them(kernels, phase, distinct):
    """Groups with equal keys tie exactly, and then the earlier ones win."""
    spec = sparse_spec(1, 1, 16, 4, 16, 4, 512)
    inputs, keys = sparse_inputs(spec, 17603), torch.randn(distinct, 16)[torch.arange(4400) % distinct]
    groups, expected = (
        with_history(each, spec, inputs, keys).choose(phase, (0, 17600, 3))
        for each in (kernels, ReferenceKernels())
    )
    assert agreement(groups, expected) > 0.995
    assert distinct == 4400 or groups.equal(expected)
    assert distinct > 1 or groups[0].tolist() == [*range(512), 4400]


@pytest.mark.any_card
@each_cache
def test_neither_company_nor_a_rejected_draft_changes_a_bit(kernels, int8):
    spec = sparse_spec(6, 2, 48, 11, 48, 2, 5) if int8 else sparse_spec(2, 1, 32, 4, 32, 4, 3)
    inputs = [sparse_inputs(spec, 40), sparse_inputs(spec, 40)]
    alone, crowded = (Layer(kernels, spec, list(inputs), int8=int8) for _ in range(2))

    def run(layer, phase, *pieces):
        return layer.attend(layer.choose(phase, *pieces))

    prompt = [run(crowded, PREFILL, (1, 0, 30), (0, 0, 18))[30:], run(crowded, PREFILL, (0, 18, 15))]
    assert same_bits(torch.cat(prompt), run(alone, PREFILL, (0, 0, 33)))
    crowded.inputs[0] = torch.cat([inputs[0][:34], inputs[1][34:]])
    first = run(crowded, DECODE, (1, 30, 2), (0, 33, 4))[2:3]
    crowded.inputs[0] = inputs[0]
    rest = run(crowded, DECODE, (0, 34, 4), (1, 32, 1))[:4]
    singly = [run(alone, DECODE, (0, position, 1)) for position in range(33, 38)]
    assert same_bits(torch.cat([first, rest]), torch.cat(singly))
