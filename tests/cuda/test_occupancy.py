"""On every card, an SM holds as many blocks of each hot kernel as its plan counts on.

The figures come from the compiler's reports. test_compile.py checks the kernels that need only one block.
"""

import pytest

from moot.kernels.cuda.decode import WARPS_PER_SM
from tests.support.cards import TARGETS
from tests.support.compilers import exhausted, stack_bytes
from tests.support.launches import by_file, launches_of, usual_dtype

T4 = 75
"""Its 64 KiB of shared memory hold one block fewer than the plans would like."""


def constants(launch):
    return dict(launch.program.defines)


def largest(arch, file, **wanted):
    """Of Qwen3-Coder's launches of a file that have these constants, return the one with the most blocks."""
    every = by_file(launches_of("Qwen3-Coder", TARGETS[arch], usual_dtype(TARGETS[arch])))[file]
    matching = [launch for launch in every if wanted.items() <= constants(launch).items()]
    return max(matching, key=lambda launch: launch.grid[0] * launch.grid[1])


@pytest.mark.parametrize("arch", TARGETS)
def test_the_head_fills_an_sm_with_warps(arch):
    head = largest(arch, "decode_project.cu", COLUMNS=1)
    assert not exhausted(TARGETS[arch], *[head] * (WARPS_PER_SM // head.warps - (arch == T4)))


@pytest.mark.parametrize("arch", TARGETS)
def test_the_experts_prefill_with_several_blocks_to_an_sm(arch):
    gate = largest(arch, "prefill_matmul.cu", OUTPUT="GATE")
    assert not exhausted(TARGETS[arch], *[gate] * (constants(gate)["BLOCKS_PER_SM"] - (arch == T4)))


@pytest.mark.parametrize(
    "arch", [pytest.param(arch, marks=[] if arch in (86, 120) else pytest.mark.slow) for arch in TARGETS]
)
def test_decode_attention_has_its_blocks(arch):
    attention = largest(arch, "decode_attention.cu", INT8=0)
    assert not exhausted(TARGETS[arch], *[attention] * constants(attention)["BLOCKS_PER_SM"])


@pytest.mark.parametrize("arch", [arch for arch in TARGETS if arch >= 90])
def test_the_down_projection_of_one_token_starts_beside_its_gate(arch):
    gate, mix = (largest(arch, file, COLUMNS=1) for file in ("decode_gate.cu", "decode_mix.cu"))
    assert not exhausted(TARGETS[arch], gate, mix)


@pytest.mark.parametrize("layer", ["Qwen3-Coder", "DeepSeek-R1"])
def test_the_gate_of_a_few_tokens_spills_no_register(layer):
    """A spilled value is reloaded behind all the weights in flight, which cost FP8 experts 5% of a step."""
    gates = by_file(launches_of(layer, TARGETS[90], usual_dtype(TARGETS[90])))["decode_gate.cu"]
    programs = {launch.program for launch in gates if constants(launch)["REGISTERS"] < 128}
    assert programs and not any(stack_bytes(program, 90) for program in programs)


def test_hoppers_prefill_attention_spills_only_what_its_loop_does_not_read():
    """Six values wait on the stack for the end of a block's walk. Any more would be the loop's own."""
    assert stack_bytes(largest(90, "prefill_attention_ws.cu").program, 90) <= 24
