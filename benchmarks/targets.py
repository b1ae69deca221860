"""Times every row that has a target on one H100, and the other things that users call, each beside its limit.

    python benchmarks/targets.py [SETUP]... [--row ROW]... [--gguf FILE] [--replay FILE --tokenizer NAME]

A setup is a model with its options, and is loaded once. Without names, all of SETUPS run, except those that
lack their file. `--row` keeps the rows that begin so. The exit status is 1 if a row misses its target or
fails. families.py and offload.py time the other families, and experts in host memory.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from families import MODELS, decode_limit

from moot.bench.local import LocalEngine
from moot.bench.recording import Recording
from moot.bench.rows import READY, Decode, parse_row
from moot.bench.subject import Subject
from moot.cli.bench import GREEDY, SAMPLED
from moot.core.config import EngineConfig
from moot.core.errors import ConfigError, MootError
from moot.engine import Engine
from moot.llm import LLM
from moot.quant.policy import ENCODINGS

SAMPLINGS: dict[str, dict[str, Any]] = {
    "": GREEDY,
    "sampled": SAMPLED,
    "unfiltered": {"temperature": 1},
    "top-p": {"temperature": 1, "top_p": 0.95},
    "logprobs": GREEDY | {"logprobs": 5},
    "prompt logprobs": GREEDY | {"prompt_logprobs": 5},
    "n": SAMPLED,
}
"""A row's name may end with a comma and one of these."""
IN_SECONDS = ("wait", READY)
"""These rows must stay under their targets, and the others must reach theirs."""


@dataclass(frozen=True)
class Setup:
    model: str | None
    """It is a folder of benchmarks/models, or None for the file of `--gguf`."""
    targets: Mapping[str, float | None]
    """A row without a target is only timed."""
    options: Mapping[str, Any] = field(default_factory=dict)


AT_DEPTH = {"kv_cache_dtype": "int8", "max_num_seqs": 64}
USUAL_ROWS = dict.fromkeys(["decode 1x1024", "decode 13x1024", "prefill 300", "prefill 5000"])
SETUPS = {
    "coder": Setup(
        "coder-nvfp4",
        {
            READY: 15,
            "decode 1x1024": 640,
            "decode 4x1024": 1470,
            "decode 8x1024": 2000,
            "decode 32x1024": 4000,
            "decode 1x32768": 385,
            "prefill 128": 16_000,
            "prefill 512": 40_000,
            "prefill 8192": 55_000,
            **dict.fromkeys(
                f"decode 1x1024, {name}" for name in ("sampled", "unfiltered", "top-p", "logprobs")
            ),
            **dict.fromkeys(["decode 8x1024, sampled", "decode 8x1024, n"]),
            **dict.fromkeys(["decode 32x1024, logprobs", "prefill 5000, prompt logprobs"]),
        },
    ),
    "coder-depth": Setup(
        "coder-nvfp4",
        {
            "decode 64x1024": 6500,
            "decode 1x100000": 340,
            "prefill 100000": 16_000,
            "wait 100000": 0.3,
            "agent 1x100000": 270,
            "agent 4x100000": 325,
        },
        AT_DEPTH,
    ),
    "coder-replay": Setup("coder-nvfp4", {"replay 1": 450, "replay 4": 560}, AT_DEPTH),
    "hybrid": Setup("hybrid-nvfp4", {"decode 1x1024": 620, "decode 8x1024": 2200, "prefill 8192": 56_000}),
    "hybrid-depth": Setup(
        "hybrid-nvfp4",
        {"prefill 100000": 37_000, "wait 100000": 0.3, "agent 1x100000": 460, "agent 4x100000": 850},
        AT_DEPTH,
    ),
    "hybrid-replay": Setup("hybrid-nvfp4", {"replay 1": 650, "replay 4": 1000}, AT_DEPTH),
    "reap": Setup("reap-nvfp4", {"decode 1x1024": 640}),
    "coder-fp8": Setup("coder-fp8", {"decode 1x1024": 495, "prefill 8192": 53_000}),
    "dense": Setup("dense-8b", {"decode 1x1024": 375, "decode 32x1024": 5500}, {"isq": "q4k"}),
    "deepseek": Setup(
        "deepseek-r1-nvfp4",
        {"decode 1x1024": 335, "prefill 8192": 28_000, "prefill 32768": 14_000},
        {"hf_overrides": {"num_hidden_layers": 9}},
    ),
    "awq": Setup("coder-awq", USUAL_ROWS),
    "awq-bfloat16": Setup("coder-awq", USUAL_ROWS, {"dtype": "bfloat16"}),
    **{f"isq-{name}": Setup("coder-bf16", USUAL_ROWS, {"isq": name}) for name in ENCODINGS},
    "gguf": Setup(None, {READY: None, **USUAL_ROWS}),
}


class Choices(Decode):
    """Its requests share one prompt, as the `n` choices of a call do."""

    def prompts(self, subject: Subject) -> list[list[int]]:
        return super().prompts(subject)[:1] * self.requests


class Result(NamedTuple):
    row: str
    figure: float
    limit: float | None = None


def ready_seconds(model: str, load_format: str) -> float:
    """Start another process, with empty caches."""
    command = [sys.executable, "-m", "moot", "bench", model, "--load-format", load_format, "--json"]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"XDG_CACHE_HOME": cache}
        done = subprocess.run([*command, "--row", READY], env=environment, capture_output=True, text=True)
    if done.returncode:
        raise ConfigError(done.stderr.strip().splitlines()[-1])
    return float(json.loads(done.stdout)[READY])


def measure(setup: Setup, names: list[str], args: argparse.Namespace) -> Iterator[Result]:
    model = str(MODELS / setup.model if setup.model else args.gguf)
    options = {"load_format": "dummy" if setup.model else "auto", **setup.options}
    if READY in names:
        yield Result(READY, ready_seconds(model, options["load_format"]))
    if not (names := [name for name in names if name != READY]):
        return
    with ExitStack() as stack:
        if replays(setup):  # Only these rows have drafts, and go through the chat front end.
            llm = stack.enter_context(LLM(model, tokenizer=args.tokenizer, **options))
            engine, frontend, recording = llm.engine, llm.frontend, Recording.read(args.replay)
        else:
            engine = stack.enter_context(Engine(EngineConfig(model, speculative_config="none", **options)))
            frontend = recording = None
        for name in names:
            shape, _, sampling = name.partition(", ")
            row = parse_row(shape, recording)
            row = Choices(row.requests, row.prompt_tokens) if sampling == "n" else row
            subject = LocalEngine(engine, SAMPLED if recording else SAMPLINGS[sampling], frontend)
            if obstacle := subject.obstacle(row):
                raise ConfigError(f"cannot measure {name}: {obstacle}")
            limit = decode_limit(engine, row.prompt_tokens, row.requests) if isinstance(row, Decode) else None
            yield Result(name, row.measure(subject), limit)


def replays(setup: Setup) -> bool:
    return any(name.startswith("replay") for name in setup.targets)


def report(name: str, result: Result, target: float | None) -> bool:
    """Print a row, and tell whether it is as fast as it should be."""
    in_seconds = result.row.startswith(IN_SECONDS)
    line = f"{name:<15}{result.row:<31}{result.figure:>10,.{2 if in_seconds else 0}f}"
    met = target is None or (result.figure <= target if in_seconds else result.figure >= target)
    if target is not None:
        line += f"   {'meets' if met else 'MISSES'} {target:,}"
    if result.limit:
        line += f"   {result.figure / result.limit:.0%} of the memory's {result.limit:,.0f}"
    print(line, flush=True)
    return met


def run(name: str, args: argparse.Namespace) -> bool:
    setup = SETUPS[name]
    rows = [row for row in setup.targets if row.startswith(tuple(args.row or [""]))]
    lacks_files = not (args.replay and args.tokenizer) if replays(setup) else not (setup.model or args.gguf)
    if rows and lacks_files:
        print(f"{name:<15}needs {'--replay and --tokenizer' if setup.model else '--gguf'}", flush=True)
        return name not in args.setups
    try:
        misses = sum(not report(name, each, setup.targets[each.row]) for each in measure(setup, rows, args))
    except MootError as error:
        print(f"{name:<15}FAILS: {error}", flush=True)
        return False
    return not misses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("setups", nargs="*", metavar="SETUP", help=", ".join(SETUPS))
    parser.add_argument("--row", action="append", help='such as "decode 32x1024", or "prefill"')
    parser.add_argument("--gguf", type=Path, help="a real GGUF file")
    parser.add_argument("--replay", type=Path, help="the Chat Completions body that the replay rows play")
    parser.add_argument("--tokenizer", help="lends the replay rows a tokenizer and a template")
    args = parser.parse_args()
    if unknown := set(args.setups) - set(SETUPS):
        parser.error(f"there is no setup {min(unknown)}; choose from {', '.join(SETUPS)}")
    failures = sum(not run(name, args) for name in args.setups or SETUPS)
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
