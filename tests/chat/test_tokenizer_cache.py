"""The tokenizer caches a prompt's pieces and spans, which must never change its tokens."""

import random

import pytest
import tokenizers

from moot.chat import tokenizer
from moot.chat.lru import SizedCache
from tests.support.vocabularies import small_vocabulary

FRAGMENTS = [
    "<|im_start|>",
    "<|im_end|>",
    "<tool_call>",
    "[END]",
    "\n",
    " ",
    "  ",
    "word",
    "é",
    "<",
    "|>",
    "7",
]


@pytest.mark.parametrize("span_chars", [1, 7, 40])
def test_a_growing_prompt_has_the_librarys_tokens(monkeypatch, tmp_path, span_chars):
    monkeypatch.setattr(tokenizer, "_SPAN_CHARS", span_chars)
    oracle = tokenizers.Tokenizer.from_file(str(small_vocabulary() / "tokenizer.json"))
    oracle.add_special_tokens([tokenizers.AddedToken("[END]", lstrip=True)])
    oracle.save(str(tmp_path / "tokenizer.json"))
    cached, rng, text = tokenizer.Tokenizer(tmp_path), random.Random(0), ""
    for _ in range(60):
        text = text[: len(text) - rng.randrange(5)] + "".join(rng.choices(FRAGMENTS, k=9))
        assert cached.encode_rendered(text).tolist() == oracle.encode(text).ids


def test_the_cache_drops_what_was_used_least_recently():
    cache = SizedCache(10)
    for key in "abc":
        cache.put(key, key, 4)
        cache.get("a")
    cache.put("d", "d", 11)
    assert [key for key in "abcd" if cache.get(key)] == ["a", "c"]
