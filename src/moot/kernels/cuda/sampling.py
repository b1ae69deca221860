"""Launches the sampler, and the kernel that computes log-probabilities."""

from torch import Tensor

from moot.kernels.cuda.target import Launch, Launcher, Program, packed
from moot.kernels.types import Batch, RowRules, SamplerState, Scores
from moot.quant.encoding import ceil_div

RUNS = 1024
"""The vocabulary is cut into this many runs, as in logits.cuh."""


def sample(
    launcher: Launcher, logits: Tensor, state: SamplerState, batch: Batch, rules: RowRules | None
) -> Tensor:
    """Scan the vocabulary on every SM, pick with a block for each row, and then commit the picks."""
    rows, vocab_size = logits.shape
    tokens = batch.token_table
    picks = tokens.new_empty(rows)
    leaders = tokens.new_empty(rows, RUNS, 2)
    masses = logits.new_empty(rows, RUNS)
    lists = tokens.new_empty(rows, vocab_size, 2)
    adjusted = packed(
        *(logits, state.settings, state.bias, state.seen),
        *((rules.masks, rules.penalised) if rules else (None, None)),
        *(batch.slots, batch.positions, tokens, state.keys, leaders, masses),
        *(vocab_size, 32 * ceil_div(vocab_size, 32 * RUNS), tokens.stride(0)),
    )
    scan = Launch(Program.of("sample_scan", BF16=0), (RUNS // 8, rows), warps=8)
    pick = Launch(Program.of("sample_pick", BF16=0), (rows, 1), warps=RUNS // 32)
    commit = Launch(Program.of("sample_commit", BF16=0), (rows, 1), warps=1)
    launcher.run(scan, adjusted)
    launcher.run(pick, adjusted, picks, lists)
    launcher.run(commit, adjusted, picks)
    return picks


def score(launcher: Launcher, logits: Tensor, tokens: Tensor, num_top: int) -> Scores:
    assert logits.is_contiguous() and tokens.is_contiguous()
    rows, vocab_size = logits.shape
    shape = rows, 1 + num_top
    scores = Scores(tokens.new_empty(shape), logits.new_empty(shape), tokens.new_empty(rows))
    launch = Launch(Program.of("score", BF16=0), (rows, 1), warps=RUNS // 32)
    launcher.run(launch, logits, tokens, *scores, vocab_size, num_top)
    return scores
