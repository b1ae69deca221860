"""Every CUDA kernel compiles for every card, and fits it, with no GPU present."""

import re

import pytest
import torch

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
