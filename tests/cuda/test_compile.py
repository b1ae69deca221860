"""Every CUDA kernel compiles for every generation, and fits every card, with no GPU present.

These take a sample of each file's programs. A slow test takes them all.
"""

import json
from functools import partial

import pytest
import torch

from moot.core.config import EngineConfig
from moot.engine import Engine
from moot.kernels.cuda import CudaKernels, prefill
from moot.kernels.cuda.compiler import SOURCE
from moot.kernels.cuda.gemm import Variant
from moot.kernels.cuda.packing import Tiling
from moot.kernels.cuda.routing import Rule
from moot.kernels.cuda.target import Launch, Program
from moot.kernels.specs import SILU
from tests.support.cards import TARGETS
from tests.support.compilers import assert_fits, barriers_in, report, static_shared_bytes
from tests.support.engines import REFERENCE_MODELS, request, together
from tests.support.launches import LAYERS, Recorder, by_file, launches_of, usual_dtype

GENERATIONS = {
    70: "gpt-oss",
    75: "Qwen3-Coder in GPTQ",
    89: "Llama 4",
    90: "Qwen3.6",  # whose wide heads come nearest to running out of registers
    120: "DeepSeek-R1",
}
"""A card of each, with the model that it takes its programs from first."""
MOST_STATIC_BYTES = 48 << 10
DECODE_MATMULS = {"decode_project", "decode_update", "decode_gate", "decode_mix"}
WITH_WGMMA = (
    "prefill_matmul",
    "prefill_attention",
    "prefill_expanded",
    "prefill_int8",
    "decode_attention_ws",
    "latent_expand",
)
ONLY_FOR_HOPPER = {
    "prefill_matmul_ws.cu",
    "prefill_attention_ws.cu",
    "prefill_expanded_ws.cu",
    "prefill_int8_ws.cu",
    "decode_attention_ws.cu",
}
NOT_FOR_HOPPER = {"prefill_int8.cu"}
ONLY_FOR_VOLTA = {"volta_attention.cu"}
NOT_FOR_VOLTA = {"prefill_attention.cu", "prefill_int8.cu"}


@pytest.mark.parametrize("arch", [70, 75, pytest.param(89, marks=pytest.mark.slow), 90, 120])
def test_every_kernel_compiles(arch):
    target, files = TARGETS[arch], {}
    for dtype in (torch.float16, usual_dtype(target)):
        for name in (*LAYERS, GENERATIONS[arch]):
            files |= by_file(launches_of(name, target, dtype))
    unused = NOT_FOR_HOPPER if arch == 90 else ONLY_FOR_HOPPER
    unused = unused | (NOT_FOR_VOLTA if arch == 70 else ONLY_FOR_VOLTA)
    for file in SOURCE.glob("*.cu"):  # those outside a layer have no constants of their own
        if file.name in unused:
            continue
        program = Program.of(file.stem, BF16=int(target.has_bfloat16))
        files.setdefault(file.name, [Launch(program, (1, 1), warps=8)])
    for *_, largest in files.values():
        # Launch bounds keep the registers within the card's, but wgmma is only checked when optimized.
        if arch == 90 and largest.program.name.startswith(WITH_WGMMA):
            assert_fits(largest, target)
        else:
            assert "Used" in report(largest.program, arch, quickly=True)
        # An SM of sm_12x has 24 barriers, and a barrier whose number is a variable reserves 16. Only an
        # optimized build can tell that a variable is constant.
        if arch == 120 and barriers_in(report(largest.program, arch, quickly=True)) > 12:
            assert barriers_in(report(largest.program, arch)) <= 12, largest.program


@pytest.fixture(scope="module")
def static_bytes():
    """A decode matmul's arrays depend only on its routing, so one program stands for many."""
    alike = {}

    def of(program):
        if program.name in DECODE_MATMULS:
            constants = dict(program.defines)
            program = alike.setdefault((program.name, constants["EXPERTS"], constants["TOP_K"]), program)
        return static_shared_bytes(program)

    return of


@pytest.mark.parametrize("arch", TARGETS)
def test_real_shapes_fit_the_shared_memory(arch, static_bytes):
    target = TARGETS[arch]
    for name in LAYERS:
        for *_, largest in by_file(launches_of(name, target, usual_dtype(target))).values():
            room = target.shared_bytes - largest.shared_bytes
            assert room >= MOST_STATIC_BYTES or room >= static_bytes(largest.program), largest


class Idle(CudaKernels):
    def sample(self, *arguments):
        return super().sample(*arguments).zero_()


@pytest.mark.parametrize("chunk", [1, 100, 2048])
def test_no_request_needs_a_program_that_start_up_did_not_build(tmp_path, chunk):
    config = json.loads((REFERENCE_MODELS / "reap-nvfp4" / "config.json").read_text())
    small = {"num_hidden_layers": 1, "moe_intermediate_size": 64, "vocab_size": 40000, "hidden_size": 64}
    (tmp_path / "config.json").write_text(json.dumps(config | small))
    options = {"kv_cache_dtype": "int8", "max_model_len": 2100, "max_num_batched_tokens": chunk}
    options["speculative_config"] = "none"  # drafts would skip the small sizes of pass
    launcher = Recorder(TARGETS[90])
    config = EngineConfig(str(tmp_path), load_format="dummy", device="cpu", max_num_seqs=64, **options)
    with Engine(config, Idle(launcher, torch.bfloat16)) as engine:
        ready = set(launcher.built)
        for length in {max(1, chunk * eighths // 8) for eighths in range(9)}:
            together(engine, [request([length] * length, max_tokens=1)])
        together(engine, [request([1], max_tokens=70 + n) for n in range(64)])
    launched = {launch.program for launch in launcher.launches}
    assert launched <= ready
    assert {dict(program.defines).get("COLUMNS") for program in launched} >= {1, 2, 4, 8, 16, 32}


@pytest.mark.parametrize("arch", [86, 90])
@pytest.mark.parametrize(
    ("output", "experts"), [("PROJECT", 0), ("UPDATE", 0), ("GATE", 0), ("GATE", 103), ("BFLOAT16", 512)]
)
def test_the_powers_of_two_meet_every_program_of_a_prefill_matmul(arch, output, experts):
    """The dry run at start-up tries only those numbers of tokens."""
    for rows in 128, 768, 2048, 2816, 5120, 12288, 24576:
        tilings = (Tiling("NVFP4", 576, rows, 32),) * (2 if output == "GATE" else 1)
        rule = Rule(experts, TOP_K=10 if experts else 1)
        variant = Variant(tilings, True, rule, 0, 1, "BOTH", SILU.function, "TRIGGER_FIRST")
        plan = partial(prefill._plan, TARGETS[arch], output, variant, num_local=0)
        met = {plan(1 << power).program for power in range(14)}
        assert {plan(tokens).program for tokens in range(1, 8193, 7)} <= met, rows


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("arch", TARGETS)
def test_every_program_fits(arch, name):
    for launch in launches_of(name, TARGETS[arch], usual_dtype(TARGETS[arch])):
        assert_fits(launch, TARGETS[arch])
