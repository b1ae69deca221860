"""The first start's check of the CUDA kernels, on the emulator and on a card, with planted faults."""

import logging
import re
import threading
from functools import partial
from itertools import chain

import pytest
import torch

from moot.core.errors import ConfigError
from moot.engine import rank, self_check
from moot.engine.self_check import record, reference, subjects
from moot.kernels.cuda import CudaKernels
from moot.kernels.cuda.target import Launch, Launcher, Program
from tests.support import emulator
from tests.support.cards import TARGETS
from tests.support.checkpoints import ALL_CASES, case_folder
from tests.support.engines import REFERENCE_MODELS, engine_for
from tests.support.ranks import engine_on

PASSED = "programs agree with the reference"


@pytest.fixture(autouse=True)
def first_start(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(record, "record_folder", lambda: tmp_path)
    monkeypatch.setattr(rank, "prepare_check", self_check.prepare_check)
    monkeypatch.setattr(rank, "check_kernels", self_check.check_kernels)
    caplog.set_level(logging.DEBUG, "moot")
    yield
    assert not any("could not be checked" in each.message for each in caplog.get_records("call")), caplog.text


@pytest.fixture
def start(monkeypatch, caplog):
    """Starts an engine on an emulated card, with small passes, and returns its log."""

    def start(
        case="nvfp4", launcher=emulator.Emulator, kernels=CudaKernels, size=1, forced_dtype=None, **options
    ):
        monkeypatch.setattr(
            rank, "select_kernels", lambda config, dtype, info: kernels(launcher(), forced_dtype or dtype)
        )
        options = {"max_num_batched_tokens": 20, "max_model_len": 64, "speculative_config": "none", **options}
        caplog.clear()
        engine_on(size, case_folder(case), **options).close()
        return caplog.text

    monkeypatch.setattr(self_check, "BUDGET_SECONDS", 3600)
    monkeypatch.setattr(subjects, "CONTEXT_TOKENS", 18)
    monkeypatch.setattr(subjects, "DEEP_TOKENS", 32)
    monkeypatch.setattr(subjects, "MAX_DECODE_ROWS", 1)
    monkeypatch.setattr(
        CudaKernels, "precompile", lambda kernels, dry_run: None
    )  # each program costs a second
    return start


def faulty(name, argument):
    """Returns a card on which that kernel's result comes out negated."""

    class Faulty(emulator.Emulator):
        def _launch(self, launch, arguments):
            super()._launch(launch, arguments)
            if launch.program.name == name:
                [each for each in arguments if isinstance(each, torch.Tensor)][argument].neg_()

    return Faulty


def test_a_sound_card_is_checked_once(start, tmp_path):
    assert PASSED in start()
    assert PASSED not in start()
    assert PASSED in start(launcher=lambda: emulator.Emulator(num_sms=3))
    for file in tmp_path.iterdir():
        file.write_text('{"complete": tr')
    assert PASSED in start()


@pytest.mark.parametrize(
    ("name", "argument", "place"),
    [("decode_gate", 1, "MLP is .* off in decode"), ("embed", -1, "the embedding is 200% off")],
)
def test_a_planted_fault_stops_every_start_and_is_named(start, name, argument, place):
    for _ in range(2):
        with pytest.raises(ConfigError, match=f"the kernel [a-z_, ]*{name}[a-z_, ]* is wrong on .*{place}"):
            start(launcher=faulty(name, argument))


def test_a_fault_in_one_row_of_one_size_of_pass_is_found(start):
    class LastRowWrong(CudaKernels):
        def moe(self, x, experts, activation, residual, *rest):
            before = residual.values[-1].clone()
            result = super().moe(x, experts, activation, residual, *rest)
            if len(residual.values) == 20:
                residual.values[-1] = before
            return result

    with pytest.raises(ConfigError, match="MLP is 100% off in a prefill pass of 20"):
        start(kernels=LastRowWrong)


def test_the_check_runs_the_programs_that_the_engine_compiles_and_no_others(monkeypatch):
    class Idle(Launcher):
        name, device, target = "a card that runs nothing", torch.device("cpu"), TARGETS[90]

        def build(self, program):
            pass

        def _launch(self, launch, arguments):
            pass

    def run_every_trial(bench):
        launcher.launched = set()
        for subject in bench.subjects():
            for _, trial in subject.trials():
                trial()

    launcher = Idle()
    monkeypatch.setattr(rank, "select_kernels", lambda config, dtype, info: CudaKernels(launcher, dtype))
    monkeypatch.setattr(rank, "check_kernels", run_every_trial)
    engine_for(
        case_folder("qwen3.5-moe-mixed"), max_num_batched_tokens=512, speculative_config="none"
    ).close()
    assert len(launcher.precompiled) > 30 and launcher.launched == launcher.precompiled


def test_the_reference_is_worked_out_while_the_compiler_runs(start, monkeypatch):
    def precompile(kernels, dry_run):
        launcher = kernels.launcher
        steps = launcher.while_compiling
        compiled = threading.Event()
        launcher.while_compiling = chain(steps, iter(compiled.set, None))
        with monkeypatch.context() as slow:
            slow.setattr(launcher, "build", lambda program: compiled.wait(60))
            with launcher.precompiling():
                launcher.run(Launch(Program.of("embed"), (1, 1), 1))
        monkeypatch.delattr(reference.UnreadMatrix, "read")

    monkeypatch.setattr(CudaKernels, "precompile", precompile)
    assert PASSED in start()


@pytest.mark.slow
@pytest.mark.parametrize("kv_cache_dtype", ["16bit", "int8"])
def test_a_fault_that_only_a_long_context_shows_is_found(
    start, monkeypatch, tmp_path_factory, kv_cache_dtype
):
    monkeypatch.setattr(subjects, "CONTEXT_TOKENS", 130)
    monkeypatch.setattr(subjects, "DEEP_TOKENS", 12288)
    card = partial(emulator.Emulator, num_sms=8)
    assert PASSED in start(launcher=card, kv_cache_dtype=kv_cache_dtype)
    monkeypatch.setattr(record, "record_folder", lambda: tmp_path_factory.mktemp("records"))
    with pytest.raises(
        ConfigError, match=r"the kernel prefill_merge is wrong .* prefill after 12,288 tokens"
    ):
        start(
            launcher=partial(faulty("prefill_merge", 3 if kv_cache_dtype == "int8" else 2), num_sms=8),
            kv_cache_dtype=kv_cache_dtype,
        )


def test_a_kernel_that_crashes_is_named(start):
    class Crashing(emulator.Emulator):
        def _launch(self, launch, arguments):
            if launch.program.name == "embed":
                raise RuntimeError("the CUDA driver reports CUDA_ERROR_ILLEGAL_INSTRUCTION")
            super()._launch(launch, arguments)

    with pytest.raises(ConfigError, match=r"the kernel embed is wrong .* fails with .*ILLEGAL_INSTRUCTION"):
        start(launcher=Crashing)


def test_one_layer_that_disagrees_does_not_condemn_the_card(start, monkeypatch):
    def read(matrix, device, expert=None):
        odd = "layers.1.self_attn.o_proj" in matrix.parts[0].name
        oddities.append(odd)
        return usual(matrix, device, expert) * (2 if odd else 1)

    usual = reference.UnreadMatrix.read
    oddities = []
    monkeypatch.setattr(reference.UnreadMatrix, "read", read)
    assert PASSED in start() and any(oddities)


def test_a_check_that_runs_out_of_time_goes_on_at_the_next_start(start, monkeypatch):
    with monkeypatch.context() as hurried:
        hurried.setattr(self_check, "BUDGET_SECONDS", 0)
        assert "the next start checks the rest" in start()
    log = start()
    assert PASSED in log and "the rest" not in log


@pytest.mark.slow
@pytest.mark.parametrize("case", ALL_CASES)
def test_no_family_or_format_is_refused(start, case):
    assert PASSED in start(case)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "options"),
    [
        ("qwen3-moe-bf16", {"isq": "q2k"}),
        ("qwen3-moe-bf16", {"isq": "nvfp4", "size": 2}),
        ("minimax-fp8", {"size": 2}),  # whose norm spans the ranks
        ("nvfp4", {"kv_cache_dtype": "int8", "forced_dtype": torch.float16}),
        ("nvfp4", {"size": 3, "enable_expert_parallel": True, "load_format": "dummy"}),
        ("qwen4-exp-fp8", {"kv_cache_dtype": "int8"}),
        ("deepseek-bf16", {"kv_cache_dtype": "int8", "size": 2}),
    ],
)
def test_no_option_is_refused(start, case, options):
    class TakingTurns(emulator.Emulator):
        """The ranks are threads here, and the emulator runs one kernel at a time."""

        def _launch(self, launch, arguments):
            with lock:
                super()._launch(launch, arguments)

    lock = threading.Lock()
    assert PASSED in start(case, TakingTurns, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("case", ALL_CASES)
def test_a_real_card_passes(case, caplog):
    engine_for(case_folder(case), "cuda").close()
    assert PASSED in caplog.text


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("name", ["coder-nvfp4", "hybrid-nvfp4"])
def test_a_real_model_is_checked_whole_within_two_seconds(name, caplog):
    # By default its cache would take the memory that other tests need meanwhile.
    small = {"max_model_len": 32768, "kv_cache_memory_bytes": 4 << 30}
    engine_for(REFERENCE_MODELS / name, "cuda", load_format="dummy", **small).close()
    assert float(re.search(r"this card \((.*) s\)\n", caplog.text)[1]) <= 2


@pytest.mark.gpu
def test_a_miscompiled_kernel_stops_a_real_card(monkeypatch):
    """The gated activation is compiled with a division that has the wrong sign."""

    def text(program, arch):
        fault = "#define __fdividef(a, b) (-(a) / (b))\n" if program.name == "decode_gate" else ""
        return fault + usual(program, arch)

    usual = Program.text
    monkeypatch.setattr(Program, "text", text)
    with pytest.raises(ConfigError, match=r"the kernel .*decode_gate.* is wrong"):
        engine_for(case_folder("nvfp4"), "cuda")
