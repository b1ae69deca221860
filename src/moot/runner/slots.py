"""What the device knows of each running request, a row per slot."""

from array import array
from collections.abc import Sequence
from hashlib import blake2b

import torch
from torch import Tensor

from moot.core.config import pages_for
from moot.core.plan import Admission, PageGrant
from moot.core.sampling import SamplingParams
from moot.kernels.records import Batch, Role, SamplerState, Setting, Span

NO_PENALTIES = (0.0, 0.0, 1.0)


def upload(
    values: "array[int] | array[float] | bytearray", dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Copy to the device without waiting for the work that is queued there."""
    host = torch.frombuffer(values, dtype=dtype)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


def _noise_key(seed: int, choice: int) -> int:
    return int.from_bytes(blake2b(f"{seed} {choice}".encode(), digest_size=8).digest(), signed=True)


def _penalties(params: SamplingParams) -> tuple[float, float, float]:
    return params.presence_penalty, params.frequency_penalty, params.repetition_penalty


def _adjusts(params: SamplingParams) -> bool:
    return bool(params.logit_bias) or _penalties(params) != NO_PENALTIES


class Slots:
    def __init__(self, num_slots: int, max_model_len: int, vocab_size: int, device: torch.device) -> None:
        self.device = device
        self._settings: list[tuple[float, ...] | None] = [None] * num_slots
        with device:
            self.token_table = torch.zeros(num_slots, max_model_len, dtype=torch.int32)
            self.page_table = torch.zeros(num_slots, pages_for(max_model_len), dtype=torch.int32)
            self.sampler = SamplerState(
                settings=torch.zeros(num_slots, len(Setting), dtype=torch.float32),
                keys=torch.zeros(num_slots, dtype=torch.int64),
                bias=torch.empty(num_slots, vocab_size, dtype=torch.float32),
                seen=torch.empty(num_slots, vocab_size, dtype=torch.int32),
            )

    def integers(self, values: Sequence[int]) -> Tensor:
        return upload(array("i", values), torch.int32, self.device)

    def rows(self, spans: Sequence[Span]) -> Tensor:
        """int32 [2, T]: each row's slot, then its position."""
        values = array("i")
        for span in spans:
            values += array("i", [span.slot]) * span.length
        for span in spans:
            values.extend(range(span.position, span.position + span.length))
        return upload(values, torch.int32, self.device).view(2, -1)

    def batch(self, role: Role, rows: Tensor, spans: Sequence[Span] = ()) -> Batch:
        return Batch(role, rows[0], rows[1], self.token_table, self.page_table, spans)

    def grant(self, grant: PageGrant) -> None:
        self.page_table[grant.slot, grant.index : grant.index + len(grant.pages)] = self.integers(grant.pages)

    def admit(self, admission: Admission) -> None:
        slot, request, params = admission.slot, admission.request, admission.request.sampling
        tokens = self.integers(admission.tokens)
        self.token_table[slot, : len(tokens)] = tokens

        self.sampler.keys[slot].fill_(_noise_key(admission.seed, request.choice))
        if not _adjusts(params):
            return
        prompt, reply = tokens[: len(request.prompt)], tokens[len(request.prompt) :]
        seen = self.sampler.seen[slot].zero_().index_fill_(0, prompt.long(), 1)
        seen.index_add_(0, reply, torch.full_like(reply, 2))
        bias = self.sampler.bias[slot].zero_()
        if params.logit_bias:
            amounts = upload(array("f", params.logit_bias.values()), torch.float32, self.device)
            bias.index_add_(0, self.integers(list(params.logit_bias)), amounts)

    def configure(self, slot: int, params: SamplingParams, *, penalised: bool) -> None:
        """Before each draw. The device hears only of changes."""
        filters = (
            params.temperature,
            min(params.top_k, self.sampler.bias.shape[1]),
            params.top_p,
            params.min_p,
        )
        settings = (*filters, *(_penalties(params) if penalised else NO_PENALTIES), _adjusts(params))
        if settings != self._settings[slot]:
            self._settings[slot] = settings
            self.sampler.settings[slot] = upload(array("f", settings), torch.float32, self.device)
