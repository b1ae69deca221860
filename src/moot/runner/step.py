"""Queues a planned step's forward passes, without waiting for the device."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from moot.core.config import EngineConfig
from moot.core.plan import MAX_DECODE_ROWS, MTP_DRAFT, ScheduledRequest, StepPlan
from moot.kernels.base import Kernels
from moot.kernels.types import Activations, Phase, Span, StateSegment
from moot.memory.planner import MemoryPlan, most_drafting
from moot.models.base import HiddenStates, Model
from moot.runner.graphs import Graphs
from moot.runner.images import ImageEncoder
from moot.runner.logprobs import PendingLogprobs
from moot.runner.mtp_drafter import MtpDrafter
from moot.runner.passes import decode_passes, segments_of, spans_of
from moot.runner.pending import Logits, PendingStep
from moot.runner.prefill_graphs import PrefillGraphs
from moot.runner.sampler import Sampler
from moot.runner.slots import Slots, row_numbers
from moot.runner.usage import ExpertUse
from moot.tiers.copier import Copier


class Runner:
    """Owns one rank's model, caches and graphs."""

    def __init__(
        self,
        config: EngineConfig,
        model: Model,
        kernels: Kernels,
        memory: MemoryPlan,
        copier: Copier,
        images: ImageEncoder | None = None,
    ) -> None:
        self.copier = copier
        self.images = images
        self._model = model
        self._caches = copier.cache.caches[: len(model.cache_specs)]
        widths = memory.pools.table_widths(memory.max_model_len)
        self._slots = Slots(config.max_num_seqs, memory.max_model_len, widths, kernels.device)
        self._sampler = Sampler(kernels, self._slots, model.vocab_size, drafts=model.mtp_head is not None)
        # Gathering the ranks' logits holds several copies of them.
        self._scored_rows = MAX_DECODE_ROWS // (1 if config.tensor_parallel_size == 1 else 4)
        self._drafter = None
        if head := model.mtp_head:
            self._drafter = MtpDrafter(head, copier.cache.caches[-1], kernels, self._slots, self._sampler)
        kernels.precompile(lambda: self._dry_run(memory))
        self._graphs = Graphs(kernels, self._decode_pass)
        self._graphs.reserve([self._slots.rows([Span(0, 0, 0, MAX_DECODE_ROWS)])], True)
        self._prefill_graphs = None
        replayable = all(spec.replays_in_prefill for spec in model.cache_specs)
        if replayable and config.tensor_parallel_size == 1 and (record := kernels.new_prefill_recorder()):
            forward = partial(model.forward, caches=self._caches)
            self._prefill_graphs = PrefillGraphs(record, self._slots, forward)
        if self._drafter:
            residual = torch.empty(MAX_DECODE_ROWS, model.residual_size, device=kernels.device)
            self._drafter.reserve(residual, most_drafting(config))
        self.expert_use = ExpertUse()
        self.on_routes: Callable[[Sequence[Tensor]], None] = self.expert_use.note
        """Called with each layer's choice of experts after each decode pass."""
        self.on_plan: Callable[[StepPlan], None] | None = None
        """Called with each plan before it runs."""

    @property
    def runs_ahead(self) -> bool:
        """Whether `forward` returns before its passes have run."""
        return self._slots.device.type == "cuda"

    def forward(self, plan: StepPlan) -> PendingStep:
        if self.on_plan and plan:
            self.on_plan(plan)
        self.copier.run(plan.transfers, is_idle=not (plan.decodes or plan.prefills))
        self._update_tables(plan)
        if self._drafter and plan:
            self._drafter.begin_step(plan.decodes)
        step = PendingStep(self._sampler, self._slots, plan.requests)
        passes = decode_passes(plan.decodes)
        for decodes in passes:
            self._decode(step, decodes, is_last_pass=decodes is passes[-1])
        if plan.prefills:
            self._prefill(step, plan)
        return step

    def close(self) -> None:
        """Free the weights, caches and graphs now, even if something still refers to the runner."""
        self._graphs.close()
        self._prefill_graphs = None
        if self._drafter:
            self._drafter.close()
        if self.images:
            self.images.close()
        self.copier.close()
        del self._model, self._caches, self._slots, self._sampler, self._drafter

    def _update_tables(self, plan: StepPlan) -> None:
        for admission in plan.admissions:
            self._sampler.admit(admission, self._slots.write(admission.slot, 0, admission.tokens))
        for update in plan.table_updates:
            self._slots.update(update)
        for scheduled in plan.decodes:
            if scheduled.drafts and MTP_DRAFT not in scheduled.drafts:
                self._slots.write(scheduled.slot, scheduled.position + scheduled.length, scheduled.drafts)

    def _decode(self, step: PendingStep, decodes: list[ScheduledRequest], *, is_last_pass: bool) -> None:
        spans = spans_of(decodes)
        input_tokens = None
        if any(MTP_DRAFT in scheduled.drafts for scheduled in decodes):
            input_tokens = self._slots.tokens(spans)
            step.watch_mtp_drafts(decodes, spans, input_tokens)
        # The device is often idle by now, so whatever can wait comes after the launch.
        staged = self._slots.staged(row_numbers(spans)).view(-1, spans[-1].row + spans[-1].length)
        hidden = self._graphs([staged], any(span.is_long_run for span in spans))
        rows = staged.to(self._slots.device, non_blocking=True)
        self.on_routes(hidden.routes)
        self._apply_head(step, decodes, spans, rows, hidden.normed)
        if self._drafter:
            if input_tokens is None:  # The sampler will overwrite the drafts in the token table.
                input_tokens = self._slots.tokens(spans)
            # The next pass's graph would overwrite this one's result.
            residual = hidden.residual if is_last_pass else hidden.residual.clone()
            step.after_sampling.append(partial(self._drafter.follow, decodes, spans, residual, input_tokens))

    def _decode_pass(self, rows: Tensor, long_runs: bool) -> HiddenStates:
        batch = replace(self._slots.batch(Phase.DECODE, rows), long_runs=long_runs)
        return self._model.forward(batch, self._caches)

    def _prefill(self, step: PendingStep, plan: StepPlan) -> None:
        prefills = plan.prefills
        spans = spans_of(prefills)
        rows = self._slots.rows(spans)
        embeddings = self.images.embeddings(plan.requests, spans) if self.images else None
        segments = segments_of(prefills, spans)
        batch = self._slots.batch(Phase.PREFILL, rows, spans, segments, embeddings=embeddings)
        if self._prefill_graphs and self._prefill_graphs.takes(batch):
            hidden = self._prefill_graphs(batch, rows)
        else:
            hidden = self._model.forward(batch, self._caches)
        self._apply_head(step, prefills, spans, rows, hidden.normed)
        if self._drafter:
            step.after_sampling.append(partial(self._drafter.follow_prefill, hidden.residual, batch))

    def _apply_head(
        self,
        step: PendingStep,
        requests: list[ScheduledRequest],
        spans: list[Span],
        rows: Tensor,
        hidden: Activations,
    ) -> None:
        """Compute logits for the rows of a pass that are to be sampled or scored."""
        first_rows = []
        wanted: list[int] = []
        for scheduled, span in zip(requests, spans, strict=True):
            if scheduled.prompt_logprobs is not None:
                step.scored.append((scheduled, self._score_prompt(scheduled, span, hidden)))
            if scheduled.samples:
                first_rows.append((scheduled, len(wanted)))
                wanted += range(span.row + scheduled.length - 1, span.row + span.length)
        if not wanted:
            return
        if len(wanted) < rows.shape[1]:
            index = self._slots.integers(wanted)
            hidden = hidden[index]
            rows = rows.index_select(1, index)
        step.logits.append(Logits(first_rows, self._model.logits(hidden), rows))

    def _score_prompt(
        self, scheduled: ScheduledRequest, span: Span, hidden: Activations
    ) -> list[PendingLogprobs]:
        """Score the token after each row of a chunk. The prompt's last row has none: it is sampled."""
        count = span.length - 1 if scheduled.samples else span.length
        tokens = self._slots.token_table[span.slot, span.position + 1 :][:count]
        rows = hidden[span.row : span.row + count]

        def score(block: slice) -> PendingLogprobs:
            logits = self._model.logits(rows[block])
            return self._sampler.score(logits, tokens[block], scheduled.prompt_logprobs or 0)

        return [score(slice(at, at + self._scored_rows)) for at in range(0, count, self._scored_rows)]

    def _dry_run(self, memory: MemoryPlan) -> None:
        """Run a pass of every size class, in both phases. Small ones reuse the memory of large ones."""
        for phase, most in ((Phase.PREFILL, memory.chunk_tokens), (Phase.DECODE, MAX_DECODE_ROWS)):
            for count in (most, *(1 << power for power in reversed(range((most - 1).bit_length())))):
                spans = [Span(0, 0, 0, count)]
                rows = self._slots.rows(spans)
                if phase is Phase.PREFILL:
                    batch = self._slots.batch(phase, rows, spans, [StateSegment(0, count, None, 0)])
                else:
                    batch = self._slots.batch(phase, rows)
                hidden = self._model.forward(batch, self._caches)
                if self._drafter:
                    self._drafter.dry_run(hidden.residual, batch)
                if count <= MAX_DECODE_ROWS:
                    logits = self._model.logits(hidden.normed)
                    self._sampler.score(logits, self._sampler.sample(logits, rows, []), 0)
