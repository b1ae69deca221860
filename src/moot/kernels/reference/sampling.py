"""Samples by the Gumbel-max rule, with noise that is a function of seed, choice, position and token."""

import math

import numpy as np
import torch
from torch import Tensor

from moot.kernels.types import NOT_FINITE, REJECTED, Batch, RowRules, SamplerState, Scores


def gumbel_noise(key: int, position: int, vocab_size: int) -> Tensor:
    """Token t's noise comes from output number `position * 2^32 + t` of SplitMix64, started at `key`."""
    counter = np.uint64(position << 32) + np.arange(vocab_size, dtype=np.uint64)
    z = np.uint64(key % 2**64) + counter * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> 27)) * np.uint64(0x94D049BB133111EB)
    # Uniforms near 0 win, and float32 is finest there, so even a token of p = 1e-9 is sampled fairly.
    uniform = (((z >> 24) | 1).astype(np.float32) * np.float32(2.0**-40)).clip(max=1 - 2.0**-24)
    return torch.from_numpy(-np.log(-np.log1p(-uniform)))


def _pick(
    logits: Tensor, state: SamplerState, slot: int, position: int, mask: Tensor | None, penalised: bool
) -> int:
    temperature, top_k, top_p, min_p, presence, frequency, repetition, adjusts = state.settings[slot].tolist()
    if not logits.isfinite().all():
        return NOT_FINITE
    if adjusts:
        logits = logits + state.bias[slot]
    if adjusts and penalised:
        seen = state.seen[slot]
        counts = seen // 2
        repeated = torch.where(logits > 0, logits / repetition, logits * repetition)
        logits = torch.where(seen > 0, repeated, logits) - frequency * counts - presence * (counts > 0)
    if mask is not None:
        tokens = torch.arange(len(logits), device=logits.device)
        logits = logits.masked_fill((mask[tokens // 8] >> tokens % 8) & 1 == 0, -math.inf)
    if logits.max() == -math.inf:
        return NOT_FINITE
    if temperature == 0:
        return int(logits.argmax())

    # Each filter is a threshold on the score, so equal scores stay or go together.
    scores = (logits - logits.max()) / temperature
    if min_p > 0:
        scores[scores < math.log(min_p)] = -math.inf
    if 0 < top_k < len(scores):
        scores[scores < scores.topk(int(top_k)).values[-1]] = -math.inf
    if top_p < 1:
        ranked = scores.sort(descending=True).values
        reached = ranked.double().softmax(0).cumsum(0) >= top_p
        scores[scores < ranked[reached][0]] = -math.inf
    noise = gumbel_noise(int(state.keys[slot]), position, len(scores))
    return int((scores + noise.to(scores.device)).argmax())


def sample(logits: Tensor, state: SamplerState, batch: Batch, rules: RowRules | None) -> Tensor:
    """Samples one row after another, as if each were a step of its own."""
    picks = []
    rejected_slots = set()
    for row, (slot, position) in enumerate(zip(batch.slots.tolist(), batch.positions.tolist(), strict=True)):
        if slot in rejected_slots:
            picks.append(REJECTED)
            continue
        mask = None if rules is None else rules.masks[row]
        pick = _pick(logits[row], state, slot, position, mask, rules is None or bool(rules.penalised[row]))
        if pick != batch.token_table[slot, position + 1]:
            rejected_slots.add(slot)
        batch.token_table[slot, position + 1] = max(pick, 0)
        state.seen[slot, max(pick, 0)] += 2
        picks.append(pick)
    return torch.tensor(picks, dtype=torch.int32, device=logits.device)


def score(logits: Tensor, tokens: Tensor, num_top: int) -> Scores:
    rows = [_score_row(row, token, num_top) for row, token in zip(logits, tokens.split(1), strict=True)]
    return Scores(*(torch.stack(column) for column in zip(*rows, strict=True)))


def _score_row(logits: Tensor, token: Tensor, num_top: int) -> tuple[Tensor, Tensor, Tensor]:
    # PyTorch orders a reduction by its input's shape and alignment. A copy of the row fixes both.
    logprobs = logits.clone().log_softmax(0)
    least = logits.topk(max(num_top, 1)).values[-1]
    (likely,) = (~(logits < least)).nonzero(as_tuple=True)
    top = likely[logits[likely].argsort(descending=True, stable=True)[:num_top]]
    listed = torch.cat([token, top.int()])
    rank = 1 + (logits > logits[token.clamp_min(0)]).sum()
    return listed, logprobs[listed.clamp_min(0)], rank.int()
