"""Queues a planned step's forward passes, without waiting for the device."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from moot.core.config import EngineConfig
from moot.core.plan import MAX_GENERATED_ROWS, PREDICTED, StepPlan, Work
from moot.kernels.base import Kernels
from moot.kernels.records import Activations, Batch, Leg, Role, Span
from moot.models.base import Hidden, Model
from moot.runner.draws import Readout, Step
from moot.runner.graphs import Graphs
from moot.runner.logprobs import PendingLogprobs
from moot.runner.memory import MemoryPlan, most_drafting
from moot.runner.passes import in_passes, legs_of, spans_of
from moot.runner.predictor import Drafter
from moot.runner.sampler import Sampler
from moot.runner.slots import Slots
from moot.runner.usage import ExpertUse


class Runner:
    def __init__(self, config: EngineConfig, model: Model, kernels: Kernels, memory: MemoryPlan) -> None:
        self._model, fp8 = model, config.kv_cache_dtype == "fp8"
        self._caches = [kernels.new_cache(spec, memory.count(spec), fp8) for spec in model.cache_specs]
        self._slots = Slots(config.max_num_seqs, memory.max_model_len, memory.pools, kernels.device)
        self._sampler = Sampler(kernels, self._slots, model.vocab_size, drafts=model.predictor is not None)
        self._drafter = None
        if head := model.predictor:
            cache = kernels.new_cache(head.cache_spec, memory.count(head.cache_spec), fp8)
            self._drafter = Drafter(head, cache, kernels, self._slots, self._sampler)
        kernels.prepare(lambda: self._rehearse(memory))
        self._graphs = Graphs(kernels, self._generated_pass)
        self._graphs.reserve([self._slots.rows([Span(0, 0, 0, MAX_GENERATED_ROWS)])])
        if self._drafter:
            stream = torch.empty(MAX_GENERATED_ROWS, model.hidden_size, device=kernels.device)
            self._drafter.reserve(stream, most_drafting(config))
        self.expert_use = ExpertUse()
        self.on_routes: Callable[[Sequence[Tensor]], None] = self.expert_use.note
        """Shown each layer's choice of experts after a pass over generated tokens."""
        self.on_plan: Callable[[StepPlan], None] | None = None
        """Shown each plan before it is run."""

    def forward(self, plan: StepPlan) -> Step:
        if self.on_plan and plan:
            self.on_plan(plan)
        for admission in plan.admissions:
            self._sampler.admit(admission, self._slots.write(admission.slot, 0, admission.tokens))
        for grant in plan.grants:
            self._slots.grant(grant)
        for work in plan.generated:
            if work.drafts and PREDICTED not in work.drafts:
                self._slots.write(work.slot, work.position + work.length, work.drafts)

        step = Step(self._sampler, self._slots)
        passes = in_passes(plan.generated, lambda work: work.num_rows)
        for works in passes:
            spans = spans_of(works)
            rows = self._slots.rows(spans)
            hidden, batch = self._graphs([rows])
            self.on_routes(batch.routes)
            drafted = self._drafter or any(work.drafts for work in works)
            tokens = self._slots.tokens(spans) if drafted else None
            self._read_out(step, works, spans, rows, hidden.normed, tokens)
            if self._drafter and tokens is not None:
                stream = hidden.stream if works is passes[-1] else hidden.stream.clone()
                step.sequels.append(partial(self._drafter.follow, works, spans, stream, tokens))
        if plan.prompts:
            spans = spans_of(plan.prompts)
            rows = self._slots.rows(spans)
            hidden, batch = self._prompt_pass(rows, spans, legs_of(plan.prompts, spans))
            self._read_out(step, plan.prompts, spans, rows, hidden.normed, None)
            if self._drafter:
                step.sequels.append(partial(self._drafter.follow_prompts, hidden.stream, batch))
        return step

    def close(self) -> None:
        """Drop the weights, caches and graphs now, whoever still refers to the runner."""
        if drafter := vars(self).get("_drafter"):
            vars(drafter).clear()
        vars(self).clear()

    def _generated_pass(self, rows: Tensor) -> tuple[Hidden, Batch]:
        batch = self._slots.batch(Role.GENERATED, rows)
        return self._model.forward(batch, self._caches), batch

    def _prompt_pass(self, rows: Tensor, spans: Sequence[Span], legs: Sequence[Leg]) -> tuple[Hidden, Batch]:
        batch = self._slots.batch(Role.PROMPT, rows, spans, legs)
        return self._model.forward(batch, self._caches), batch

    def _read_out(
        self,
        step: Step,
        works: list[Work],
        spans: list[Span],
        rows: Tensor,
        hidden: Activations,
        tokens: Tensor | None,
    ) -> None:
        """Apply the head to the rows that need it."""
        first_rows, wanted = [], list[int]()
        for work, span in zip(works, spans, strict=True):
            if work.scores_prompt:
                step.scored.append((work, self._score_prompt(work, span, hidden)))
            if work.samples:
                first_rows.append((work, len(wanted)))
                wanted += range(span.row + work.length - 1, span.row + span.length)
        if not wanted:
            return
        if len(wanted) < rows.shape[1]:
            index = self._slots.integers(wanted)
            hidden, rows = hidden[index], rows.index_select(1, index)
            tokens = None if tokens is None else tokens[index]
        step.readouts.append(Readout(first_rows, self._model.logits(hidden), rows, tokens))

    def _score_prompt(self, work: Work, span: Span, hidden: Activations) -> list[PendingLogprobs]:
        num_top = work.request.sampling.prompt_logprobs or 0
        end = min(span.position + span.length + 1, len(work.request.prompt))
        tokens = self._slots.token_table[span.slot, span.position + 1 : end]
        blocks, block_rows = [], MAX_GENERATED_ROWS // 4  # scoring holds four copies of a block's logits
        for start in range(0, len(tokens), block_rows):
            targets, row = tokens[start : start + block_rows], span.row + start
            blocks.append(
                PendingLogprobs(self._model.logits(hidden[row : row + len(targets)]), targets, num_top)
            )
        return blocks

    def _rehearse(self, memory: MemoryPlan) -> None:
        """Go through a pass of every size class, in both roles. Small ones reuse the memory of large ones."""
        for role, most in ((Role.PROMPT, memory.chunk_tokens), (Role.GENERATED, MAX_GENERATED_ROWS)):
            for count in (most, *(1 << power for power in reversed(range((most - 1).bit_length())))):
                spans = [Span(0, 0, 0, count)]
                rows = self._slots.rows(spans)
                if role is Role.PROMPT:
                    hidden, batch = self._prompt_pass(rows, spans, [Leg(0, count, None, 0)])
                else:
                    hidden, batch = self._generated_pass(rows)
                if self._drafter:
                    self._drafter.rehearse(hidden.stream, batch)
                if count <= MAX_GENERATED_ROWS:
                    self._sampler.draw(self._model.logits(hidden.normed), rows, [])
