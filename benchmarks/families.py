"""Times the large families at their real widths, beside what the memory allows.

    python benchmarks/families.py [NAME...]    # of benchmarks/models; all of LAYERS by default

Decode's limit counts the weights, cache and recurrent state that a step must read, and the state that it must
write. Prefill's TFLOP/s count the layers' matmuls and their mixers' own products. The figure in brackets
leaves the mixers out.
"""

import random
import sys
import time
from pathlib import Path
from statistics import fmean

from moot.bench.local import LocalEngine
from moot.bench.rows import NEW_TOKENS, parse_row
from moot.core.config import EngineConfig
from moot.diagnose.description import cache_bytes, token_bytes, token_weights
from moot.engine import Engine

MODELS = Path(__file__).with_name("models")
LAYERS = {
    "deepseek-r1-nvfp4": 9,
    "qwen3-235b-fp8": 8,
    "gpt-oss-20b": 24,
    "qwen3-next-nvfp4": 24,
    "glm-air-fp8": 12,
    "glm-flash-nvfp4": 16,
    "minimax-m2-fp8": 8,
    "gemma-4-nvfp4": 30,
    "nemotron-nvfp4": 52,
    "qwen3.8-flash-next-nvfp4": 16,
}
SMALL_TABLE = {"ngram_vocab_size_base": 500_000}
"""A token reads as many rows of an n-gram table whatever its size, and the real one takes 49 GiB."""
BYTES_PER_SECOND = 3.0e12  # an H100's, as measured
CONTEXTS = (1024, 100_000)
PREFILL = parse_row("prefill 8192")


def decode_speed(subject: LocalEngine, context: int) -> float:
    """The prompt is prefilled once, and both timed runs find it in the prefix cache."""
    prompt = random.choices(range(subject.vocab_size), k=context)

    def seconds(new_tokens: int) -> float:
        start = time.perf_counter()
        subject.complete([prompt], new_tokens)
        return time.perf_counter() - start

    seconds(2)
    return NEW_TOKENS / (seconds(1 + NEW_TOKENS) - seconds(1))


def decode_limit(engine: Engine, context: int, requests: int = 1) -> float:
    """Each request is taken to choose its experts at random, and a step reads an expert once."""
    cache = cache_bytes(engine.source, engine.memory, context + NEW_TOKENS // 2)
    routed, rest = token_bytes(engine.source, engine.source)
    if routed:
        model = engine.source.meta_model
        unchosen = 1 - model.experts_per_token / model.num_experts
        routed *= sum(unchosen**earlier for earlier in range(requests))
    return requests * BYTES_PER_SECOND / (routed + rest + requests * cache)


def matmul_flops(engine: Engine) -> float:
    return 2 * sum(token_weights(engine.source, engine.source))


def mixer_flops(engine: Engine, tokens: int) -> float:
    """Return the mean over a prompt's tokens. An endless chunk leaves out MLA's expansion, a matmul."""
    specs = engine.source.meta_model.cache_specs
    return fmean(sum(spec.prefill_operations(seen, sys.maxsize) for spec in specs) for seen in range(tokens))


def measure(name: str) -> str:
    longest = max(CONTEXTS) + 2 * NEW_TOKENS
    config = EngineConfig(
        str(MODELS / name),
        hf_overrides={"num_hidden_layers": LAYERS[name], "max_position_embeddings": longest} | SMALL_TABLE,
        load_format="dummy",
        speculative_config="none",
        max_model_len=longest,
        max_num_seqs=1,
    )
    figures = []
    with Engine(config) as engine:
        subject = LocalEngine(engine, {"temperature": 0})
        for context in CONTEXTS:
            speed = decode_speed(subject, context)
            limit = decode_limit(engine, context)
            figures.append(f"at {context:,}, {speed:.0f} tokens/s of {limit:.0f}, {speed / limit:.0%}")
        speed = PREFILL.measure(subject)
        matmuls, mixers = matmul_flops(engine), mixer_flops(engine, PREFILL.prompt_tokens)
        rates = f"{speed * (matmuls + mixers) / 1e12:.0f} TFLOP/s ({speed * matmuls / 1e12:.0f})"
        figures.append(f"prefill {speed:.0f} tokens/s, {rates}")
    return f"{name}, {LAYERS[name]} layers: " + "; ".join(figures)


if __name__ == "__main__":
    for name in sys.argv[1:] or LAYERS:
        print(measure(name), flush=True)
