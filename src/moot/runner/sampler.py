"""Keeps each slot's sampling state on the device, and calls the sampling kernel."""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from hashlib import blake2b

import torch
from torch import Tensor

from moot.core.plan import Admission
from moot.core.request import TokenRule
from moot.core.sampling import SamplingParams
from moot.kernels.base import Kernels
from moot.kernels.types import Batch, Phase, RowRules, SamplerState, Setting
from moot.quant.encoding import ceil_div
from moot.runner.logprobs import PendingLogprobs
from moot.runner.slots import Slots, upload

NO_PENALTIES = (0.0, 0.0, 1.0)


def _noise_key(seed: int, choice: int) -> int:
    return int.from_bytes(blake2b(f"{seed} {choice}".encode(), digest_size=8).digest(), signed=True)


def _penalties(params: SamplingParams) -> tuple[float, float, float]:
    return params.presence_penalty, params.frequency_penalty, params.repetition_penalty


def _adjusts(params: SamplingParams) -> bool:
    """Whether the request has a logit bias or a penalty."""
    return bool(params.logit_bias) or _penalties(params) != NO_PENALTIES


class Sampler:
    def __init__(self, kernels: Kernels, slots: Slots, vocab_size: int, *, drafts: bool) -> None:
        """Set `drafts` if an MTP head will sample drafts too."""
        self._kernels = kernels
        self._slots = slots
        self._vocab_size = vocab_size
        num_slots = len(slots.token_table)
        with kernels.device:
            self._settings = torch.zeros(2, num_slots, len(Setting), dtype=torch.float32)
            self._state = SamplerState(
                settings=self._settings[0],
                keys=torch.zeros(num_slots, dtype=torch.int64),
                bias=torch.empty(num_slots, vocab_size, dtype=torch.float32),
                seen=torch.empty(num_slots, vocab_size, dtype=torch.int32),
            )
        uncounted = torch.empty_like(self._state.seen) if drafts else self._state.seen
        self._draft_state = replace(self._state, settings=self._settings[1], seen=uncounted)

    def admit(self, admission: Admission, tokens: Tensor) -> None:
        """Reset a slot for its new request. `tokens` is `admission.tokens` on the device."""
        slot = admission.slot
        request = admission.request
        params = request.sampling
        self._state.keys[slot].fill_(_noise_key(admission.seed, request.choice))
        self._configure(slot, params)
        if not _adjusts(params):
            return
        prompt, reply = tokens.tensor_split([len(request.prompt)])
        seen = self._state.seen[slot].zero_().index_fill_(0, prompt.long(), 1)
        seen.index_add_(0, reply, torch.full_like(reply, 2))
        bias = self._state.bias[slot].zero_()
        if params.logit_bias:
            amounts = upload(array("f", params.logit_bias.values()), torch.float32, bias.device)
            bias.index_add_(0, self._slots.integers(list(params.logit_bias)), amounts)

    def sample(self, logits: Tensor, rows: Tensor, rules: Sequence[TokenRule]) -> Tensor:
        """Sample each row under its rule. The result is that of `Kernels.sample`."""
        batch = self._slots.batch(Phase.DECODE, rows)
        return self._kernels.sample(logits, self._state, batch, self._upload_rules(rules))

    def score(self, logits: Tensor, tokens: Tensor, num_top: int) -> PendingLogprobs:
        return PendingLogprobs(self._kernels, logits, tokens, num_top)

    def draft(self, logits: Tensor, batch: Batch) -> None:
        """Sample drafts with the filters and noise of the tokens they guess, but no bias or penalty."""
        self._kernels.sample(logits, self._draft_state, batch, None)

    def _configure(self, slot: int, params: SamplingParams) -> None:
        filters = params.temperature, min(params.top_k, self._vocab_size), params.top_p, params.min_p
        for_tokens = (*filters, *_penalties(params), _adjusts(params))
        for_drafts = (*filters, *NO_PENALTIES, False)
        both = array("f", for_tokens + for_drafts)
        self._settings[:, slot] = upload(both, torch.float32, self._slots.device).view(2, -1)

    def _upload_rules(self, rules: Sequence[TokenRule]) -> RowRules | None:
        if all(rule.mask is None and rule.penalised for rule in rules):
            return None
        width = ceil_div(self._vocab_size, 8)
        parts = [b"\xff" * width if mask is None else mask[:width].ljust(width, b"\0") for mask, _ in rules]
        parts.append(bytes(rule.penalised for rule in rules))
        uploaded = upload(bytearray().join(parts), torch.uint8, self._slots.device)
        masks, penalised = uploaded.tensor_split([len(rules) * width])
        return RowRules(masks.view(len(rules), width), penalised)
