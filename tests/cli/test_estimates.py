"""`moot inspect`'s estimates, against speeds that were measured and peaks that are published."""

import json
from pathlib import Path

import pytest

from moot.cli import main
from moot.diagnose import hardware
from moot.diagnose.cards import CARDS

MODELS = Path(__file__).parents[2] / "benchmarks" / "models"
DECODE, PREFILL = "decode_tokens_per_second", "prefill_tokens_per_second"


def estimate(capsys, model, card, *words):
    main(["inspect", str(MODELS / model), "--gpu", card, *map(str, words), "--json"])
    return json.loads(capsys.readouterr().out)["estimate"]


@pytest.mark.parametrize(
    ("model", "layers", "cache", "context", "row", "measured", "error"),
    [
        ("coder-nvfp4", None, "int8", 100_000, DECODE, 329, 0.05),
        ("coder-nvfp4", None, "int8", 100_000, PREFILL, 15_210, 0.05),
        ("hybrid-nvfp4", None, "int8", 100_000, PREFILL, 45_332, 0.05),
        ("coder-nvfp4", None, "16bit", 32_768, DECODE, 411, 0.05),
        ("coder-nvfp4", None, "16bit", 32_768, PREFILL, 28_532, 0.05),
        ("coder-fp8", None, "16bit", 1024, DECODE, 519, 0.05),
        ("coder-fp8", None, "16bit", 8192, PREFILL, 53_819, 0.05),
        ("hybrid-nvfp4", None, "16bit", 32_768, DECODE, 575, 0.15),
        ("coder-nvfp4", None, "16bit", 512, PREFILL, 37_765, 0.2),
        ("gpt-oss-20b", None, "16bit", 1024, DECODE, 556, 0.15),
        ("qwen3-235b-fp8", 8, "16bit", 1024, DECODE, 800, 0.15),
        ("deepseek-r1-nvfp4", 9, "16bit", 1024, DECODE, 330, 0.15),
    ],
)
def test_it_gives_h100_rows_that_set_none_of_its_rates(
    capsys, model, layers, cache, context, row, measured, error
):
    overrides = ["--hf-overrides", json.dumps({"num_hidden_layers": layers})] if layers else []
    figures = estimate(
        capsys, model, "h100", "--kv-cache-dtype", cache, "--max-model-len", context, *overrides
    )
    assert figures["context"] == context
    assert figures[row] == pytest.approx(measured, rel=error)


def test_offloaded_experts_take_the_hosts_time_and_the_links(capsys, monkeypatch):
    """These were measured with 12.1 GiB of experts on a host whose memory gave 118 GB/s."""
    monkeypatch.setattr(hardware, "_measured_bandwidth", lambda threads: 118)
    held = "--host-memory-gb", 128, "--cpu-offload-gb", 12.1, "--kv-cache-dtype", "16bit", "--max-model-len"
    assert estimate(capsys, "coder-nvfp4", "h100", *held, 1024)[DECODE] == pytest.approx(85.7, rel=0.1)
    assert estimate(capsys, "coder-nvfp4", "h100", *held, 8192)[PREFILL] == pytest.approx(25_039, rel=0.1)


@pytest.mark.parametrize(
    ("card", "int8", "tera_operations"),
    [
        ("v100-32g", False, 125),
        ("a100-80g", False, 312),
        ("rtx3090", False, 71.2),
        ("rtx4090", False, 165.2),
        ("rtx4090", True, 660.6),
        ("rtx5090", True, 838),
    ],
)
def test_a_chips_peak_is_the_published_one(card, int8, tera_operations):
    chip = CARDS[card].chip
    assert chip.sms * chip.hertz * chip.tensor_operations(int8) == pytest.approx(
        1e12 * tera_operations, rel=0.005
    )


def test_ranks_share_the_work(capsys):
    one, two = (
        estimate(capsys, "coder-nvfp4", cards, "--kv-cache-dtype", "int8")
        for cards in ("v100-32g", "2xv100-32g")
    )
    assert one["context"] == two["context"] == 100_000
    assert 1.9 < two[PREFILL] / one[PREFILL] < 2 and 1 < two[DECODE] / one[DECODE] < 2


def test_the_report_calls_them_estimates_and_a_size_has_none(capsys):
    main(["inspect", str(MODELS / "coder-nvfp4"), "--gpu", "h100", "--kv-cache-dtype", "int8"])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "Estimated decode about 320 tokens/s at a depth of 100,000" in lines
    assert "Estimated prefill about 16,000 tokens/s, or 6.3 s for 100,000 tokens" in lines
    assert estimate(capsys, "coder-nvfp4", "80gb") is None
