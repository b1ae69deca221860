"""How requests end, fail and sample, and how the engine sizes its memory."""

import math
import shutil
from collections import Counter
from dataclasses import replace
from queue import SimpleQueue

import pytest
import torch
from safetensors.torch import load_file, save_file

from moot.core.errors import ConfigError, ContextOverflowError, EngineError, OutOfMemoryError, RequestError
from moot.core.request import TokenRule
from moot.runner.pending import PendingStep
from tests.support.checkpoints import case_folder
from tests.support.engines import (
    DEVICES,
    Positional,
    Reply,
    alone,
    engine_for,
    request,
    results,
    together,
    tokens_of,
)

PROMPT, EOS = [5, 6, 7, 8], 2


@pytest.fixture(scope="module", params=DEVICES)
def engine(request):
    with engine_for(case_folder("nvfp4"), request.param, max_model_len=300) as engine:
        yield engine


def greedy(**sampling):
    return request(PROMPT, **{"temperature": 0, "max_tokens": 12, **sampling})


def test_max_tokens_is_clamped_to_the_context(engine):
    for max_tokens in (None, 10**9):
        outputs = alone(engine, request([3] * 290, max_tokens=max_tokens))
        assert (len(outputs), outputs[-1].finish_reason) == (10, "length")


def test_stop_tokens_and_end_of_sequence(engine):
    free = tokens_of(alone(engine, greedy()))
    stopped = alone(engine, greedy(stop_token_ids=[free[5]]))
    assert (tokens_of(stopped), stopped[-1].finish_reason) == (free[: free.index(free[5]) + 1], "stop")
    assert tokens_of(alone(engine, greedy(logit_bias={EOS: 100}, ignore_eos=False))) == [EOS]
    assert tokens_of(alone(engine, greedy(logit_bias={EOS: 100}))) == [EOS] * 12


def test_seeds_and_choices(engine):
    def reply(choice=0, **sampling):
        return tuple(tokens_of(alone(engine, request(PROMPT, choice, max_tokens=20, **sampling))))

    assert reply(seed=1) == reply(seed=1)
    assert len({reply(seed=1), reply(seed=2), reply(1, seed=1), reply(), reply()}) == 5


def test_each_request_of_a_step_gets_its_own_number_of_log_probabilities(engine):
    counts = [None, 0, 7, None, 2]
    requests = [request([9 + n], temperature=0, max_tokens=20, logprobs=top) for n, top in enumerate(counts)]
    for top, each, outputs in zip(counts, requests, together(engine, requests), strict=True):
        assert {output.logprobs and len(output.logprobs.top) for output in outputs} == {top}
        assert results(outputs) == results(alone(engine, each))


def test_samples_follow_the_reported_probabilities(engine):
    draws = [
        request(PROMPT, choice, max_tokens=1, seed=0, top_k=4, temperature=2, logprobs=4)
        for choice in range(800)
    ]
    outputs = [output for (output,) in together(engine, draws)]
    weights = {token: math.exp(logprob / 2) for token, logprob in outputs[0].logprobs.top}
    counts = Counter(tokens_of(outputs))
    assert counts.keys() == weights.keys()
    expected = {token: 800 * weight / sum(weights.values()) for token, weight in weights.items()}
    assert sum((counts[token] - mean) ** 2 / mean for token, mean in expected.items()) < 16.3  # p = 0.001
    assert all(output.logprobs.top[output.logprobs.rank - 1][0] == output.token for output in outputs)


def test_only_the_repetition_penalty_counts_the_prompt(engine):
    def first_two(**penalty):
        return tokens_of(alone(engine, greedy(max_tokens=2, logit_bias={5: 100, 9: 50}, **penalty)))

    assert first_two() == first_two(presence_penalty=2, frequency_penalty=2) == [5, 5]
    assert first_two(repetition_penalty=100)[0] == 9


class Counting:
    """Allows only the successor of the last token, so a mask that came a step late would show."""

    def __init__(self, limit=math.inf):
        self.last, self.limit = 10, limit

    def lookahead(self, drafts):
        if self.last >= self.limit:
            raise ValueError("out of numbers")
        return [TokenRule((1 << self.last + 1).to_bytes(self.last // 8 + 2, "little"), True)]

    def advance(self, token):
        self.last = token


def test_a_constraint_steers_its_request_and_fails_only_it(engine):
    expected = tokens_of(alone(engine, greedy()))
    constraints = (Counting(), None, Counting(limit=13))
    steered, free, broken = (Reply(engine, greedy(constraint=each)) for each in constraints)
    assert tokens_of(steered.all()) == list(range(11, 23))
    assert tokens_of(free.all()) == expected
    with pytest.raises(EngineError, match="out of numbers"):
        broken.all()


class Quoting(Positional):
    """Lifts the penalties for the second and third tokens."""

    def rule(self, count):
        return TokenRule(None, penalised=count not in (1, 2))


def test_a_constraint_can_lift_the_penalties_for_a_while(engine):
    biased = greedy(max_tokens=4, logit_bias={9: 100, 10: 50}, repetition_penalty=100, constraint=Quoting())
    assert tokens_of(alone(engine, biased)) == [9, 9, 9, 10]


def test_an_abort_or_a_broken_listener_frees_the_pages(engine):
    heard, aborted = [], request(PROMPT)
    engine.submit(aborted, lambda output: (heard.append(output), engine.abort(aborted)))
    engine.submit(request(PROMPT), lambda output: 1 / 0)
    alone(engine, greedy())
    assert 1 <= len(heard) <= 2
    assert engine.scheduler.pool.num_free == engine.memory.pools.pages


def test_a_request_that_returns_gets_no_token_of_the_step_in_flight(engine, monkeypatch):
    monkeypatch.setattr(PendingStep, "ready", False)
    again, heard = greedy(), SimpleQueue()
    expected = tokens_of(alone(engine, again))
    engine.submit(again, lambda _: (engine.abort(again), engine.submit(again, heard.put)))
    assert tokens_of(heard.get(timeout=300) for _ in expected) == expected


def test_closing_twice_is_harmless():
    with engine_for(case_folder("nvfp4")) as engine:
        engine.close()
    assert "shut down" in str(engine.stopped)


@pytest.mark.parametrize(
    ("bad", "error", "words"),
    [
        (request([]), RequestError, "empty"),
        (request([1, 259]), RequestError, "259"),
        (request([-1]), RequestError, "-1"),
        (request([1], logit_bias={300: 1}), RequestError, "logit_bias"),
        (request([1], stop_token_ids=[1 << 70]), RequestError, "stop_token_ids"),
        (request([1] * 300), ContextOverflowError, "maximum context length is 300"),
    ],
)
def test_a_bad_request_is_refused_at_once(engine, bad, error, words):
    with pytest.raises(error, match=words):
        engine.submit(bad, print)


@pytest.mark.parametrize("device", DEVICES)
def test_logits_that_are_not_finite_fail_their_request_alone(tmp_path, device):
    shutil.copytree(case_folder("qwen3-moe-stacked"), tmp_path, dirs_exist_ok=True)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors["model.embed_tokens.weight"][100] = math.nan
    save_file(tensors, tmp_path / "model.safetensors")
    with engine_for(tmp_path, device) as engine:
        healthy = greedy(logit_bias={100: -100})
        expected = tokens_of(alone(engine, healthy))
        poisoned, other = Reply(engine, request([100] + [1] * 40)), Reply(engine, replace(healthy))
        with pytest.raises(EngineError, match="not finite"):
            poisoned.all()
        assert tokens_of(other.all()) == tokens_of(alone(engine, replace(healthy))) == expected


def test_a_dead_engine_fails_open_and_later_requests(monkeypatch):
    with engine_for(case_folder("nvfp4")) as engine:
        monkeypatch.setattr(engine.kernels, "sample", lambda *_: 1 / 0)
        with pytest.raises(EngineError, match="division by zero"):
            alone(engine, greedy())
        assert engine.stopped
        with pytest.raises(EngineError, match="restarted"):
            engine.submit(greedy(), print)


PAGE_BYTES = 2 * 16 * 2 * 128 * 2  # two layers of one key and one value head


def test_the_context_defaults_to_the_longest_that_fits():
    def context(**options):
        with engine_for(case_folder("nvfp4"), **options) as engine:
            return engine.info.max_model_len

    assert context() == 1024
    assert context(kv_cache_memory_bytes=20 * PAGE_BYTES, kv_cache_dtype="16bit") == 320
    assert context(kv_cache_memory_bytes=20 * PAGE_BYTES, kv_cache_dtype="int8") == 624


@pytest.mark.parametrize(
    ("spare", "options", "error", "words"),
    [
        (1000, {}, OutOfMemoryError, "the weights need .* --isq"),
        (1 << 20, {}, OutOfMemoryError, "lower --max-num-batched-tokens"),
        (1 << 30, {"kv_cache_memory_bytes": 1 << 40}, OutOfMemoryError, "asks for 1024.00 GiB"),
        (
            1 << 30,
            {"kv_cache_memory_bytes": PAGE_BYTES, "max_model_len": 99},
            OutOfMemoryError,
            "room for 16 ",
        ),
        (1 << 30, {"max_model_len": 1025}, ConfigError, "beyond the 1024 positions"),
        (1 << 30, {"max_num_seqs": 0}, ConfigError, "--max-num-seqs is 0"),
        (1 << 30, {"kv_cache_dtype": "int3"}, ConfigError, "choose from auto, int8, 16bit"),
    ],
)
def test_what_cannot_fit_is_refused_in_one_line(monkeypatch, spare, options, error, words):
    monkeypatch.setattr("moot.engine.rank.spare_bytes", lambda *_: spare)
    with pytest.raises(error, match=words) as refusal:
        engine_for(case_folder("nvfp4"), **options)
    assert "\n" not in str(refusal.value)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_asking_for_a_gpu_where_there_is_none():
    with pytest.raises(ConfigError, match="--device cpu"):
        engine_for(case_folder("nvfp4"), "cuda")
