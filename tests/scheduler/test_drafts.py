"""Which drafts are proposed, and how many."""

import random
import time
from array import array
from dataclasses import replace
from itertools import cycle, islice

import pytest

from moot.core.plan import MAX_DECODE_ROWS, MTP_DRAFT
from moot.core.request import Request
from moot.core.sampling import SamplingParams
from moot.core.speculation import SpeculativeConfig
from moot.scheduler import DraftPolicy, Sequence
from moot.scheduler.lookup import NgramLookup
from moot.scheduler.step_cost import GPU, StepCost

CODER = StepCost(GPU, 1_900_000_000, 16_300_000_000, chosen_share=8 / 128, cache_bytes_per_token=50_000)
"""Qwen3-Coder-30B has these sizes in NVFP4, with the 8-bit cache."""


def policy_for(*, has_head=False, cost=CODER):
    return DraftPolicy(SpeculativeConfig("auto"), cost, has_head=has_head)


def sequence_of(tokens):
    return Sequence(Request(tokens, SamplingParams()), 1 << 20)


def play(policy, prompt, reply, head_is_right=False):
    """Generates `reply` as the engine would, and returns each step's drafts."""
    sequence, whole, steps = sequence_of(prompt), [*prompt, *reply], []
    while sequence.num_known < len(whole):
        policy.begin_step(1)
        steps.append(drafts := policy.propose(sequence))
        policy.num_drafted += len(drafts)
        sequence.num_mtp_drafts = policy.predict(sequence, len(drafts))
        for draft, token in zip([*drafts, None], whole[sequence.num_known :], strict=False):
            sequence.tokens.append(token)
            sequence.num_known += 1
            accepted = draft == token or (draft == MTP_DRAFT and head_is_right)
            if draft is not None:
                policy.note(sequence, accepted=accepted)
            if not accepted:
                break
    return steps


def noise(count, seed=0, vocab_size=150_000):
    return random.Random(seed).choices(range(vocab_size), k=count)


def match_length(tokens, end, longest):
    """Counts how many of the newest tokens also stand just before `end`."""
    length = 0
    while length < min(end, longest) and tokens[end - 1 - length] == tokens[-1 - length]:
        length += 1
    return length


def guessed(lookup, count):
    return [guess.token for guess in islice(lookup.guesses(), count)]


def guessed_after(tokens, count=1):
    lookup = NgramLookup(1, 32)
    lookup.follow(array("i", tokens))
    return guessed(lookup, count)


@pytest.mark.parametrize("seed", range(30))
def test_there_is_a_guess_wherever_there_is_a_match_and_it_copies_one(seed):
    chance = random.Random(seed)
    tokens = array("i", noise(chance.choice([1, 2, 9, 3000]), seed, vocab_size=chance.choice([1, 2, 5, 300])))
    shortest, longest = chance.choice([(1, 32), (2, 3), (4, 8)])
    lookup = NgramLookup(shortest, longest)
    lookup.follow(tokens)
    ends = [end for end in range(1, len(tokens)) if match_length(tokens, end, longest) >= shortest]
    copies = [list(islice(cycle(tokens[end:]), 5)) for end in ends]
    assert guessed(lookup, 5) in (copies or [[]])
    for token, evidence in islice(lookup.guesses(), 1):
        supporting = max(match_length(tokens, end, longest) for end in ends if tokens[end] == token)
        assert evidence.length_class == supporting.bit_length() - 1


def test_matches_outvote_each_other_by_number_length_and_nearness():
    apart = list(range(1000, 3000))
    assert guessed_after([1, 2, 7, 10, 1, 2, 7, 11, 1, 2, 8, 12, 1, 2]) == [7]
    assert guessed_after([3, 4, 1, 2, 8, 10, 1, 2, 7, 11, 1, 2, 7, 3, 4, 1, 2]) == [8]
    assert guessed_after([1, 2, 7, 10, 1, 2, 7, *apart, 1, 2, 8, 12, 1, 2]) == [8]


def test_only_the_matches_that_agree_with_a_guess_vote_on_the_next():
    texts = [[1, 5, 6], [1, 5, 7], [1, 5, 7], [1, 8, 6], [1, 9, 6]]
    tokens = [token for index, text in enumerate(texts) for token in [100 + index, *text]]
    assert guessed_after([*tokens, 200, 1], 2) == [5, 7]


def test_a_lookup_stays_with_a_copy_and_reports_how_it_went():
    tokens = array("i", [1, 2, 3, 4, 5, 9, 2, 3, 4, 8, 2, 3, 7, 1])
    lookup = NgramLookup(1, 3)

    def follow(*new):
        tokens.extend(new)
        return [(evidence.length_class, right) for evidence, right in lookup.follow(tokens)]

    assert (follow(), guessed(lookup, 4)) == ([], [2, 3, 4, 5])
    assert (follow(2, 3, 4), guessed(lookup, 1)) == ([(0, True), (1, True), (1, True)], [5])
    assert (follow(8), guessed(lookup, 2)) == ([(1, False)], [2, 3])


def test_drafts_stop_where_the_matches_disagree():
    """Every line opens alike, and goes on with a word that has not followed that opening before."""
    opening, words = noise(6), noise(400, 1)
    text = [token for word in words for token in [*opening, word]]
    steps = play(policy_for(), text[:700], text[700:])[-100:]
    assert all(drafts == opening[len(opening) - len(drafts) :] for drafts in steps)
    assert max(map(len, steps)) >= 5


@pytest.mark.parametrize("vocab_size", [1, 2, 50, 150_000])
def test_a_search_of_200000_tokens_is_quick_whatever_they_are(vocab_size):
    tokens = array("i", noise(200_000, vocab_size=vocab_size))

    def seconds():
        start = time.thread_time()
        NgramLookup(1, 32).follow(tokens)
        return time.thread_time() - start

    assert min(seconds() for _ in range(20)) < (5e-4 if vocab_size >= 50 else 5e-3)


def test_a_long_copy_gets_fifteen_drafts_and_random_text_next_to_none():
    prompt = noise(5000)
    copying = play(policy_for(), prompt, prompt[100:900])
    assert len(copying) < 65 and max(map(len, copying)) == 15
    policy = policy_for()
    assert sum(map(len, play(policy, noise(5000, vocab_size=1000), noise(1000, 1, vocab_size=1000)))) < 20
    assert not policy.needs_newest_tokens


def test_drafts_are_cheaper_deep_in_a_conversation():
    """After a match, this text goes on as before two times in three."""
    chance, prompt, reply = random.Random(0), noise(2000), []
    while len(reply) < 3000:
        start = chance.randrange(1900)
        reply += prompt[start : start + 1 + int(chance.expovariate(0.4))]
    shallow = play(policy_for(), prompt, reply)
    deep = play(policy_for(), [150_001] * 200_000 + prompt, reply)
    assert sum(map(len, deep)) > 1.2 * sum(map(len, shallow))
    weightless = play(policy_for(cost=replace(CODER, cache_bytes_per_token=0)), prompt, reply)
    assert sum(map(len, weightless)) <= sum(map(len, shallow))


def test_each_step_takes_the_head_or_the_copy_whichever_promises_more():
    prompt = noise(3000)
    steps = play(policy_for(has_head=True), prompt, noise(200, 1) + prompt[:600] + noise(200, 2), True)
    kinds = ["head" if MTP_DRAFT in drafts else "copy" for drafts in steps if drafts]
    assert set(kinds[:45]) == set(kinds[-45:]) == {"head"}
    assert 30 < kinds.count("copy") < 45


def test_the_head_backs_off_while_it_fails_and_returns():
    policy = policy_for(has_head=True)

    def mean_drafts(seed, head_is_right):
        steps = play(policy, [1], noise(2500, seed), head_is_right)[-300:]
        return sum(drafts.count(MTP_DRAFT) for drafts in steps) / len(steps)

    assert mean_drafts(1, True) > 2.9
    assert 0 < mean_drafts(2, False) < 0.03
    assert mean_drafts(3, True) > 2.9


@pytest.mark.parametrize("requests", [3, 8, 33, 64, 70])
def test_drafts_never_add_a_pass(requests):
    policy = policy_for(cost=None)
    sequences = [sequence_of([1, 2, 3] * 30) for _ in range(requests)]
    policy.begin_step(requests)
    rows = sum(1 + len(policy.propose(each)) for each in sequences)
    assert rows == min(16 * requests, requests + -requests % MAX_DECODE_ROWS)
