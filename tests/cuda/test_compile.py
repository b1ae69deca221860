"""Every CUDA kernel compiles for every card, and fits it, with no GPU present."""

import json
import re
from dataclasses import replace

import pytest
import torch

from moot.core.config import EngineConfig
from moot.core.plan import StepPlan, Work
from moot.core.request import Request
from moot.core.sampling import SamplingParams
from moot.engine import Engine
from moot.kernels.cuda import CudaKernels
from moot.kernels.cuda.compiler import SOURCE, compile_program
from moot.kernels.cuda.target import Machine
from moot.kernels.records import Role, SamplerState, Update
from tests.kernels.harness import (
    Experts,
    Sequences,
    activations,
    apply,
    attention_spec,
    make_batch,
    pack,
    random_weight,
)
from tests.support.cards import TARGETS
from tests.support.engines import REFERENCE_MODELS


class Compiler(Machine):
    """Runs nothing. It keeps the launches, and builds what it is asked to."""

    name, device = "NVRTC", torch.device("cpu")

    def __init__(self, target):
        self.target, self.launches, self.reports = target, set(), {}

    def run(self, launch, *arguments):
        self.launches.add(launch)
        super().run(launch, *arguments)

    def build(self, program):
        self.reports[program] = compile_program(program, self.target.arch, self.target.arch)[1]

    def _launch(self, launch, arguments):
        raise AssertionError("only rehearsals are expected")


def rehearse(kernels):
    """Qwen3-Coder's heads and hidden size, and both roles of each operation."""
    experts = Experts.random("nvfp4", 8, 8, hidden=2048, inner=128).on(kernels)
    spec = attention_spec(8, 1, 128)
    for role, tokens in ((Role.GENERATED, 8), (Role.PROMPT, 64)):
        experts(torch.zeros(tokens, 2048), role)
        Sequences(kernels, spec, [torch.zeros(tokens, 1280)], fp8=True).attend(role, (0, 0, tokens))
    table = torch.zeros(1, 1, dtype=torch.int32)
    batch = make_batch(Role.GENERATED, [(0, 0, 1)], table, table)
    kernels.sample(torch.zeros(1, 9), SamplerState(table, table, table, table), batch, None)
    for encoding in ("bf16", "fp8-1x16-f16", "q4_1", "q2_k", "q5_k", "q6_k", "iq4_xs"):  # each code and scale
        kernels.embed(pack(kernels, random_weight(encoding, 16, 256)), batch, 1)


def rehearse_float16(kernels):
    matrix = pack(kernels, random_weight("fp8", 64, 64, act_order=True))
    hidden = kernels.gate(activations(kernels, torch.zeros(1, 64), Role.GENERATED), matrix, matrix)
    apply(kernels, Update(hidden, matrix), 1, Role.GENERATED)


@pytest.mark.parametrize("arch", TARGETS)
def test_every_kernel_compiles_and_fits(arch):
    machine = Compiler(TARGETS[arch])
    with machine.rehearsal():
        rehearse(CudaKernels(machine, torch.bfloat16 if machine.target.has_bfloat16 else torch.float16))
        rehearse_float16(CudaKernels(machine, torch.float16))

    assert {program.name for program in machine.reports} == {file.stem for file in SOURCE.glob("*.cu")}
    for launch in machine.launches:
        report = machine.reports[launch.program]
        static = sum(map(int, re.findall(r"(\d+) bytes smem", report)))
        registers = -(-int(re.search(r"Used (\d+) registers", report)[1]) // 8) * 8
        assert launch.shared_bytes + static <= machine.target.shared_bytes, launch
        assert 32 * launch.warps * registers <= 65536, launch
        assert "serialized" not in report, report


@pytest.mark.parametrize("chunk", [1, 100, 2048])
def test_no_pass_needs_a_program_that_start_up_did_not_build(tmp_path, monkeypatch, chunk):
    config = json.loads((REFERENCE_MODELS / "reap-nvfp4" / "config.json").read_text())
    small = {"num_hidden_layers": 1, "moe_intermediate_size": 64, "vocab_size": 40000, "hidden_size": 256}
    (tmp_path / "config.json").write_text(json.dumps(config | small))
    machine, built = Compiler(TARGETS[90]), set()
    monkeypatch.setattr(machine, "build", built.add)
    options = {"kv_cache_dtype": "fp8", "max_model_len": 2048, "max_num_batched_tokens": chunk}
    with Engine(
        EngineConfig(str(tmp_path), load_format="dummy", **options), CudaKernels(machine, torch.bfloat16)
    ) as engine:
        monkeypatch.setattr(machine, "_launch", lambda *_: None)
        for count in range(1, 65):
            works = [Work(Request([0], SamplingParams()), 0, 0, 1, samples=True)] * count
            length = max(1, chunk * count // 64)
            plan = StepPlan(generated=works, prompts=[replace(works[0], length=length)])
            engine.runner.sample(engine.runner.forward(plan), lambda _: None)
    assert {launch.program for launch in machine.launches} == built
