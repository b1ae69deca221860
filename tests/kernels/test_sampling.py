"""The sampler picks the reference's tokens, and log-probabilities follow their definition."""

import math

import pytest
import torch

from moot.kernels.reference import ReferenceKernels
from moot.kernels.reference.sampling import gumbel_noise
from moot.kernels.types import NOT_FINITE, REJECTED, Phase, RowRules, SamplerState, Setting
from tests.support.kernels import make_batch, moved

ROWS = 12
DEFAULTS = {"temperature": 1, "top_p": 1, "repetition": 1}
PENALTIES = {"presence": 0.8, "frequency": 0.4, "repetition": 1.5, "adjusts": 1}
SETTINGS = {
    "greedy": {"temperature": 0},
    "plain": {},
    "cold": {"temperature": 1e-30},
    "hot": {"temperature": 100},
    "top-k": {"temperature": 5, "top_k": 7},
    "top-1": {"top_k": 1},
    "wide top-k": {"temperature": 20, "top_k": 300},
    "top-k past the vocabulary": {"top_k": 1e9},
    "top-k off": {"top_k": -1},
    "top-p": {"temperature": 1.5, "top_p": 0.6},
    "wide top-p": {"temperature": 20, "top_p": 0.5},
    "top-p of zero": {"top_p": 0},
    "min-p": {"temperature": 3, "min_p": 0.3},
    "min-p of one": {"min_p": 1},
    "all filters": {"temperature": 4, "top_k": 40, "top_p": 0.7, "min_p": 0.2},
    "greedy penalties": {"temperature": 0, **PENALTIES},
    "penalties": {"top_k": 20, **PENALTIES},
    "unfiltered penalties": PENALTIES,
}


def sampler_state(vocab, *choices):
    """Slots take the given settings in turn."""
    chosen = [{**DEFAULTS, **choices[slot % len(choices)]} for slot in range(ROWS)]
    settings = torch.tensor([[each.get(column.name.lower(), 0.0) for column in Setting] for each in chosen])
    bias = torch.randn(ROWS, vocab) * (torch.rand(ROWS, vocab) < 0.1) * 3
    bias[settings[:, Setting.ADJUSTS] == 0] = math.nan
    keys = torch.randint(-(2**63), 2**63 - 1, (ROWS,))
    return SamplerState(settings, keys, bias, torch.randint(-6, 8, (ROWS, vocab), dtype=torch.int32).relu())


def sampling(logits, state, masks=None):
    """An operation that returns the picks and all that the sampler writes."""
    pieces = [(slot, 5 * slot, 1) for slot in torch.randperm(ROWS)[: len(logits)].tolist()]
    tables = torch.full((ROWS, 64), 7, dtype=torch.int32), torch.zeros(ROWS, 4, dtype=torch.int32)
    batch = make_batch(Phase.DECODE, pieces, *tables)

    rules = None
    if masks is not None:
        rules = RowRules(masks, (torch.arange(len(masks)) % 3 != 1).to(torch.uint8))

    def operation(kernels):
        inputs = [moved(value, kernels.device) for value in (logits, state, batch, rules)]
        return kernels.sample(*inputs).cpu(), inputs[1].seen, inputs[2].token_table

    return operation


@pytest.fixture
def rows(target):
    """The emulator runs 33,000 threads for each."""
    return 2 if target.sparing else ROWS


def bit_masks(allowed):
    padded = torch.nn.functional.pad(allowed, (0, -allowed.shape[1] % 8))
    return (padded.unflatten(1, (-1, 8)) * 2 ** torch.arange(8)).sum(-1).to(torch.uint8)


@pytest.mark.any_card
@pytest.mark.parametrize("name", SETTINGS)
def test_settings(check, rows, name):
    allowed = torch.rand(rows, 1003) < 0.2
    allowed[::2] = True
    check(sampling(3 * torch.randn(rows, 1003), sampler_state(1003, SETTINGS[name]), bit_masks(allowed)))


@pytest.mark.parametrize("vocab", [1, 5, 20011])
def test_each_row_has_its_own_settings(check, vocab):
    check(sampling(3 * torch.randn(ROWS, vocab), sampler_state(vocab, *list(SETTINGS.values())[5:])))


@pytest.mark.any_card
@pytest.mark.parametrize("steps", [4, 1000])
@pytest.mark.parametrize("setting", [{"top_p": 0.1}, {"top_k": 1500}], ids=str)
def test_a_filter_cuts_a_long_list_at_the_right_token(check, rows, setting, steps):
    """The logits are so flat that all of them are listed. With few steps between them, many are equal."""
    logits = (torch.rand(rows, 9000) * steps).floor() / steps
    check(sampling(logits, sampler_state(9000, setting)))


@pytest.mark.any_card
@pytest.mark.parametrize(("tail", "expected"), [(0.01, 0), (0.1, 1)])
def test_a_tail_of_negligible_tokens_counts_toward_top_p(kernels, tail, expected):
    """The nucleus takes in token 1, which the noise favours, only once the tail dilutes token 0."""
    logits = torch.full((1, 2000), math.log(tail / 2000))
    logits[0, :2] = torch.tensor([0.63, 0.37]).log()
    state = sampler_state(2000, {"top_p": 0.6})
    state.keys[0] = next(key for key in range(99) if gumbel_noise(key, 0, 2).diff() > 1)
    table = torch.zeros(ROWS, 16, dtype=torch.int32)
    inputs = logits, state, make_batch(Phase.DECODE, [(0, 0, 1)], table, table.clone())
    assert kernels.sample(*(moved(each, kernels.device) for each in inputs), None).item() == expected


@pytest.mark.any_card
@pytest.mark.parametrize("name", ["greedy", "cold", "top-k", "top-1", "top-p", "min-p of one"])
def test_equal_scores_stay_or_go_together(check, rows, name):
    check(sampling(torch.randint(4, (rows, 300)).float(), sampler_state(300, SETTINGS[name])))


@pytest.mark.any_card
@pytest.mark.parametrize("name", ["greedy", "plain", "top-k", "top-p"])
def test_masks_that_allow_one_token_or_none(check, kernels, name):
    allowed = torch.zeros(2, 77, dtype=torch.bool)
    allowed[0, 76] = True
    operation = sampling(torch.randn(2, 77), sampler_state(77, SETTINGS[name]), bit_masks(allowed))
    assert operation(kernels)[0].tolist() == [76, NOT_FINITE]
    check(operation)


@pytest.mark.any_card
@pytest.mark.parametrize("name", ["greedy", "plain", "all filters"])
def test_logits_that_are_not_finite(check, kernels, name):
    logits = torch.randn(4, 77)
    logits[0, 76], logits[1, 0], logits[2, 30] = math.nan, math.inf, -math.inf
    operation = sampling(logits, sampler_state(77, SETTINGS[name]))
    assert (operation(kernels)[0] == NOT_FINITE).tolist() == [True, True, True, False]
    check(operation)


@pytest.mark.any_card
def test_logits_are_left_as_they_were(kernels):
    logits, state = torch.randn(1, 77), moved(sampler_state(77, SETTINGS["penalties"]), kernels.device)
    table = torch.zeros(ROWS, 16, dtype=torch.int32, device=kernels.device)
    given = moved(logits, kernels.device)
    kernels.sample(given, state, make_batch(Phase.PREFILL, [(0, 3, 1)], table, table.clone()), None)
    assert torch.equal(given.cpu(), logits)


@pytest.mark.any_card
@pytest.mark.parametrize("name", ["greedy penalties", "penalties"])
def test_rows_of_drafts_give_what_steps_of_one_row_would(kernels, target, name):
    """A few tokens stand far above the rest, so each draft changes the penalties that decide the next."""
    length = 4 if target.sparing else 16
    logits = torch.randn(2 * length, 77)
    logits[:, [3, 40, 76]] += 8
    state = sampler_state(77, SETTINGS[name])
    state.seen.zero_()
    penalised = (torch.arange(len(logits)) % 5 != 2).to(torch.uint8)
    masks = bit_masks(torch.ones(len(logits), 77, dtype=torch.bool))
    pages = torch.zeros(ROWS, 4, dtype=torch.int32)

    def sample(kernels, state, table, pieces, rows):
        batch = make_batch(Phase.DECODE, pieces, table, pages)
        given = (logits[rows], state, batch, RowRules(masks[rows], penalised[rows]))
        inputs = [moved(value, kernels.device) for value in given]
        return kernels.sample(*inputs).tolist(), moved(inputs[1], "cpu"), inputs[2].token_table.cpu()

    # Slot 2 gets all its drafts right. The second draft of slot 5 is wrong.
    expected, expected_state, table = [], state, torch.zeros(ROWS, 64, dtype=torch.int32)
    for slot, first, count in (2, 0, length), (5, length, 2):
        for index in range(count):
            pieces, rows = [(slot, 9 + index, 1)], slice(first + index, first + index + 1)
            token, expected_state, table = sample(ReferenceKernels(), expected_state, table, pieces, rows)
            expected += token
    drafted = table.clone()
    drafted[5, 11] += 1
    drafted[2, 9 + length] = 0

    tokens, state, drafted = sample(kernels, state, drafted, [(2, 9, length), (5, 9, length)], slice(None))
    assert tokens == expected + [REJECTED] * (length - 2)
    assert torch.equal(state.seen, expected_state.seen) and torch.equal(drafted, table)


@pytest.mark.parametrize(("vocab", "num_top"), [(1, 1), (7, 7), (7, 0), (5000, 20)])
def test_scores_list_the_likeliest_tokens_in_order(kernels, vocab, num_top):
    logits = (4 * torch.randn(3, vocab)).round()
    logits[1, ::1024] += 30  # On a GPU, one thread has all of these.
    logits[2, 1::2] = -math.inf
    tokens = torch.tensor([vocab - 1, vocab // 2, REJECTED], dtype=torch.int32)
    scores = kernels.score(logits.to(kernels.device), tokens.to(kernels.device), num_top)
    for row, token, listed, logprobs, rank in zip(logits, tokens.tolist(), *scores, strict=True):
        values = row.tolist()
        top = sorted(range(vocab), key=lambda each, values=values: -values[each])[:num_top]
        assert listed.tolist() == [token, *top]
        expected = row.double().log_softmax(0)[[max(token, 0), *top]]
        torch.testing.assert_close(logprobs.cpu().double(), expected, rtol=1e-6, atol=1e-5)
        assert rank == 1 + sum(value > values[max(token, 0)] for value in values)
    alone = kernels.score(logits[1:2].to(kernels.device), tokens[1:2].to(kernels.device), num_top)
    assert torch.equal(alone.logprobs, scores.logprobs[1:2])
