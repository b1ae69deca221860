"""The parts of a model that the check runs, and how far each is from the reference."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import cached_property, partial
from typing import Protocol

import torch
from torch import Tensor

from moot.core.config import PAGE_TOKENS, pages_for
from moot.core.plan import MAX_DECODE_ROWS
from moot.engine.self_check.reference import RereadingReference, UnreadMatrix
from moot.kernels.base import Kernels
from moot.kernels.cuda import CudaKernels
from moot.kernels.specs import Norm
from moot.kernels.types import Activations, Batch, Cache, Matrix, Phase, SamplerState, Setting
from moot.layers.block import Block
from moot.layers.streams import norm_of
from moot.loading.weights import Origin
from moot.models.decoder import Decoder
from moot.parallel.group import TensorParallelGroup
from moot.runner.single import SingleSequence

CONTEXT_TOKENS = 270
"""A block with a cache decodes after this many tokens, which fill several tiles and end within a page."""
DEEP_TOKENS = 12288
"""Full attention also runs after this many, where both its phases split the keys and merge the parts."""
DISTINCT_TOKENS = 17
"""Other blocks see this many tokens over and over. It is odd, so each token meets every row of a tile."""
LIKENESS = 3.0
"""Those tokens share a part this many times their own, so that the reference needs only a few experts."""
VOCABULARY_ROWS = 2048
"""The embedding and the head are compared on at least this many of their last rows."""

Trial = tuple[str, Callable[[], float]]
"""A trial has a description, and a function that runs it and returns its relative error."""


class KernelCrash(Exception):
    """The card would not launch a kernel, or stopped one."""


class Subject(Protocol):
    name: str

    def prepare(self) -> object:
        """Return the reference's result, which needs none of our kernels and is worked out only once."""

    def glance(self) -> None:
        """Run the smallest pass. Subjects that launch the same programs for it are of one kind."""

    def trials(self) -> Iterator[Trial]: ...


class Bench:
    """Holds a loaded model, with what the check needs to run its parts one at a time."""

    def __init__(
        self, model: Decoder, kernels: CudaKernels, origins: Sequence[Origin], chunk_tokens: int, int8: bool
    ) -> None:
        self.model = model
        self.kernels = kernels
        self.chunk_tokens = chunk_tokens
        self.int8 = int8
        self.device = kernels.device
        self.reference = RereadingReference(str(self.device), kernels.dtype)
        self.packed = {id(matrix): matrix for matrix, _, _ in origins}
        self.unread = {
            id(matrix): UnreadMatrix(matrix.shape, matrix.nbytes, parts, bias)
            for matrix, parts, bias in origins
        }
        self.length = max(chunk_tokens, DEEP_TOKENS + DISTINCT_TOKENS)
        self.truths: dict[int, Tensor] = {}
        """The reference's results so far are kept here, by the `id` of their block."""
        # The first and last layers are the odd ones, so the blocks are taken from the middle outwards.
        middle = len(model.blocks) // 2
        ranked = sorted(enumerate(model.blocks), key=lambda each: abs(each[0] - middle))
        self._blocks = [named for _, named in ranked]

    @cached_property
    def sequence(self) -> SingleSequence:
        """Its tokens are the last of the vocabulary."""
        last = self.model.vocab_size - 1
        return SingleSequence(
            [last - at % min(last, DISTINCT_TOKENS) for at in range(self.length)], self.device
        )

    def subjects(self) -> Iterator[Subject]:
        head, *others = self._ends
        yield head
        yield from (_Block(self, name, block) for name, block in self._blocks)
        yield from others

    def likely_subjects(self) -> Iterator[Subject]:
        """Guess which subjects have programs of their own, before any program can run."""
        seen = set()
        for name, block in self._blocks:
            spec = block.sublayer.cache_spec
            kind = (type(block.sublayer), block.floats_per_token, spec and spec.kind)
            if kind not in seen:
                seen.add(kind)
                yield _Block(self, name, block)
        yield from self._ends

    @cached_property
    def _ends(self) -> list[Subject]:
        """Only rank 0 embeds and samples."""
        table = self.model.embedding
        return [_Head(self), _Embedding(self, table), _Sampler(self)] if table else [_Head(self)]

    def noise(self, rows: int, columns: int) -> Tensor:
        generator = torch.Generator(self.device).manual_seed(rows)
        return torch.randn(rows, columns, generator=generator, device=self.device)

    @contextmanager
    def on_the_card(self) -> Iterator[None]:
        """Blame the kernels that are launched inside for any error of the card."""
        try:
            yield
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or "CUDA" not in str(error):
                raise
            raise KernelCrash(str(error).partition("\n")[0]) from error

    def last_rows(self, matrix: Matrix) -> Tensor:
        """Read the end of a matrix, from a row at which every format can be cut."""
        start = max(0, matrix.shape[0] // VOCABULARY_ROWS - 1) * VOCABULARY_ROWS
        return self.unread[id(matrix)].cut(range(start, matrix.shape[0])).read(self.device)


class _Block:
    """A phase's first trial is held to the reference by its median token.

    A few tokens may rightly choose other experts. The other sizes of pass are held to that first trial in
    every token, since a token's result never depends on the pass.
    """

    def __init__(self, bench: Bench, name: str, block: Block) -> None:
        self.name = name
        self._bench = bench
        self._original = block
        self._block = self._copy(bench.kernels, bench.packed)
        self._spec = block.sublayer.cache_spec
        self._context = CONTEXT_TOKENS if self._spec else 0
        self._compared = CONTEXT_TOKENS + MAX_DECODE_ROWS if self._spec else DISTINCT_TOKENS
        """The reference computes this many rows, and the inputs repeat after them."""
        self._goes_deep = self._spec is not None and self._spec.kind == "attention"
        self._first_results: dict[Phase, Tensor] = {}

    def glance(self) -> None:
        kernels = self._bench.kernels
        inputs = torch.ones(1, self._bench.model.residual_size, device=kernels.device)
        cache = kernels.new_cache(self._spec, 1, self._bench.int8) if self._spec else None
        batch = SingleSequence([0], kernels.device).batch(Phase.DECODE, 0, 1)
        with self._bench.on_the_card():
            self._forward(self._block, kernels, inputs, cache, batch)

    def trials(self) -> Iterator[Trial]:
        for phase in Phase:
            yield phase.name.lower(), partial(self._against_reference, phase)
        for phase in Phase if self._goes_deep else ():
            yield f"{phase.name.lower()} after {DEEP_TOKENS:,} tokens", partial(self._deep_error, phase)
        for phase, most in (Phase.DECODE, MAX_DECODE_ROWS), (Phase.PREFILL, self._bench.chunk_tokens):
            for size in _pass_sizes(most):
                yield f"a {phase.name.lower()} pass of {size}", partial(self._against_first, phase, size)

    def _against_reference(self, phase: Phase) -> float:
        start = self._context if phase is Phase.DECODE else 0
        size = MAX_DECODE_ROWS if phase is Phase.DECODE else self._bench.chunk_tokens
        result, _ = self._run(phase, start, self._compared, size)
        self._first_results[phase] = result
        return _typical(self._errors(result, self.prepare()[start : self._compared], start))

    def _deep_error(self, phase: Phase) -> float:
        kernels = self._bench.kernels
        cache = self._new_cache(kernels)
        with self._bench.on_the_card():
            self._prefill(cache, CONTEXT_TOKENS)
            result = self._deep_pass(self._block, kernels, cache, phase)
        return _typical(self._errors(result, self.prepare()[self._compared :], DEEP_TOKENS))

    def _deep_pass(self, block: Block, kernels: Kernels, cache: Cache | None, phase: Phase) -> Tensor:
        """Stretch the context to `DEEP_TOKENS` by repeating each of its pages, and go on from there."""
        assert cache is not None
        num_pages = pages_for(DEEP_TOKENS)
        sources = (
            torch.arange(num_pages, device=kernels.device) * (CONTEXT_TOKENS // PAGE_TOKENS) // num_pages
        )
        for pages in cache.data, cache.scales:
            if pages is not None:
                pages[:num_pages] = pages[sources]
        return self._pass(block, kernels, cache, phase, DEEP_TOKENS, DEEP_TOKENS + DISTINCT_TOKENS)[0]

    def _against_first(self, phase: Phase, size: int) -> float:
        start = self._context if phase is Phase.DECODE else 0
        result, normed = self._run(phase, start, start + size, size)
        first = self._first_results[phase]
        # Decode leaves a part of the next norm to the kernel that follows, for which the head stands in.
        error = self._error_of_norm(normed, result) if phase is Phase.DECODE else 0.0
        if self._spec:
            result = result[: len(first)]
        return max(error, _worst(self._errors(result, _repeated(first, len(result)), start)))

    def _error_of_norm(self, normed: Activations, result: Tensor) -> float:
        kernels = self._bench.kernels
        model = self._bench.model
        if not isinstance(model.norm, Norm):  # Several streams defer no norm.
            return 0.0
        with self._bench.on_the_card():
            fused = kernels.project(normed, [model.head])
            apart = kernels.project(kernels.norm(result.clone(), model.norm, Phase.DECODE), [model.head])
        return _worst(_relative_errors(fused, apart, apart.norm(dim=1)))

    def _errors(self, result: Tensor, expected: Tensor, start: int) -> Tensor:
        """Measure against what the block adds, leaving room for float32's rounding of the stream."""
        added = expected - self._rows(start, start + len(result))
        return _relative_errors(result, expected, added.norm(dim=1) + 1e-5 * expected.norm(dim=1))

    def _run(self, phase: Phase, start: int, stop: int, size: int) -> tuple[Tensor, Activations]:
        """Prefill up to `start`, then go on in passes of `size`. Return their rows, and the last norm."""
        kernels = self._bench.kernels
        cache = self._new_cache(kernels)
        with self._bench.on_the_card():
            self._prefill(cache, start)
            passes = [
                self._pass(self._block, kernels, cache, phase, at, min(at + size, stop))
                for at in range(start, stop, size)
            ]
        return torch.cat([stream for stream, _ in passes]), passes[-1][1]

    def _prefill(self, cache: Cache | None, length: int) -> None:
        chunk = self._bench.chunk_tokens
        for at in range(0, length, chunk):
            self._pass(self._block, self._bench.kernels, cache, Phase.PREFILL, at, min(at + chunk, length))

    def _pass(
        self, block: Block, kernels: Kernels, cache: Cache | None, phase: Phase, start: int, stop: int
    ) -> tuple[Tensor, Activations]:
        batch = self._bench.sequence.batch(phase, start, stop)
        return self._forward(block, kernels, self._rows(start, stop), cache, batch)

    def _forward(
        self, block: Block, kernels: Kernels, inputs: Tensor, cache: Cache | None, batch: Batch
    ) -> tuple[Tensor, Activations]:
        model = self._bench.model
        # The scale must be the model's own, since offloading keeps what it records here for later passes.
        stream = model.new_stream(kernels, TensorParallelGroup(), inputs, batch.phase)
        normed, _ = block.forward(stream.norm(block.pre_norm), stream, cache, batch, norm_of(model.norm))
        return stream.values, normed

    def prepare(self) -> Tensor:
        truths = self._bench.truths
        if (key := id(self._original)) not in truths:
            reference = self._bench.reference
            block = self._copy(reference, self._bench.unread)
            cache = self._new_cache(reference)
            rows, _ = self._pass(block, reference, cache, Phase.PREFILL, 0, self._compared)
            if self._goes_deep:
                rows = torch.cat([rows, self._deep_pass(block, reference, cache, Phase.PREFILL)])
            truths[key] = rows
        return truths[key]

    @cached_property
    def _inputs(self) -> Tensor:
        width = self._bench.model.residual_size
        own = self._bench.noise(self._compared, width)
        return own if self._spec else own / LIKENESS + self._bench.noise(1, width)

    def _rows(self, start: int, stop: int) -> Tensor:
        return _repeated(self._inputs.roll(-start, 0), stop - start)

    def _new_cache(self, kernels: Kernels) -> Cache | None:
        if self._spec is None:
            return None
        count = 1 if self._spec.is_recurrent else pages_for(self._bench.length)
        return kernels.new_cache(self._spec, count, self._bench.int8)

    def _copy(self, kernels: Kernels, matrices: dict[int, Matrix] | dict[int, UnreadMatrix]) -> Block:
        """Return the block with these kernels and matrices in place of its own, and with no other ranks."""
        model = self._bench.model
        return deepcopy(
            self._original, {id(model.kernels): kernels, id(model.group): TensorParallelGroup(), **matrices}
        )


class _Head:
    name = "the head"

    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        model = bench.model
        self._inputs = bench.noise(MAX_DECODE_ROWS, model.hidden_size)
        self._norm = (
            model.norm if isinstance(model.norm, Norm) else Norm.identity(model.hidden_size, bench.device)
        )
        self._truth: Tensor | None = None

    def prepare(self) -> Tensor:
        bench = self._bench
        if self._truth is None:
            normed = bench.reference.norm(self._inputs, self._norm, Phase.PREFILL)
            self._truth = normed.values @ bench.last_rows(bench.model.head).T
        return self._truth

    def glance(self) -> None:
        self._logits(Phase.DECODE, 1)

    def trials(self) -> Iterator[Trial]:
        bench = self._bench
        truth = self.prepare()

        def error(phase: Phase, size: int) -> float:
            expected = truth[:size]
            return _worst(
                _relative_errors(
                    self._logits(phase, size)[:, -truth.shape[1] :], expected, expected.norm(dim=1)
                )
            )

        for phase, most in (Phase.DECODE, MAX_DECODE_ROWS), (Phase.PREFILL, bench.chunk_tokens):
            for size in _pass_sizes(min(most, MAX_DECODE_ROWS)):
                yield f"a {phase.name.lower()} pass of {size}", partial(error, phase, size)

    def _logits(self, phase: Phase, size: int) -> Tensor:
        kernels = self._bench.kernels
        model = self._bench.model
        with self._bench.on_the_card():
            return kernels.project(kernels.norm(self._inputs[:size].clone(), self._norm, phase), [model.head])


class _Embedding:
    name = "the embedding"

    def __init__(self, bench: Bench, table: Matrix) -> None:
        self._bench = bench
        self._table = table
        self._batch = bench.sequence.batch(Phase.PREFILL, 0, DISTINCT_TOKENS)
        self._truth: Tensor | None = None

    def prepare(self) -> Tensor:
        if self._truth is None:
            from_the_end = self._batch.token_table[0, :DISTINCT_TOKENS] - self._table.shape[0]
            self._truth = self._bench.last_rows(self._table)[from_the_end]
        return self._truth

    def glance(self) -> None:
        self._rows()

    def trials(self) -> Iterator[Trial]:
        truth = self.prepare()
        # Rows that only pad the vocabulary may be too small for float16.
        yield "prefill", lambda: _worst(_relative_errors(self._rows(), truth, truth.norm(dim=1) + 1e-4))

    def _rows(self) -> Tensor:
        with self._bench.on_the_card():
            return self._bench.kernels.embed(self._table, self._batch, 1.0)


class _Sampler:
    """The error is the share of draws that give another token than the reference's."""

    name = "sampling"
    _SETTINGS = ((0.0, 0, 1.0), (1.0, 0, 1.0), (0.7, 20, 0.8)) * 2
    """Each draw has a temperature, a top-k and a top-p."""

    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._logits = 4 * bench.noise(len(self._SETTINGS), bench.model.vocab_size)
        self._truth: list[int] = []

    def prepare(self) -> list[int]:
        if not self._truth:
            self._truth = [self._draw(self._bench.reference, index) for index in range(len(self._SETTINGS))]
        return self._truth

    def glance(self) -> None:
        with self._bench.on_the_card():
            self._draw(self._bench.kernels, 0)

    def trials(self) -> Iterator[Trial]:
        yield "decode", self._error
        yield "log-probabilities", self._error_of_scores

    def _error_of_scores(self) -> float:
        logits = self._logits[:1]
        tokens = torch.zeros(1, dtype=torch.int32, device=logits.device)
        expected = self._bench.reference.score(logits, tokens, 2)
        with self._bench.on_the_card():
            scores = self._bench.kernels.score(logits, tokens, 2)
        differences = (ours.float() - theirs for ours, theirs in zip(scores, expected, strict=True))
        return max(each.abs().nan_to_num(torch.inf).max().item() for each in differences)

    def _error(self) -> float:
        draws = range(len(self._SETTINGS))
        expected = self.prepare()
        with self._bench.on_the_card():
            return sum(self._draw(self._bench.kernels, index) != expected[index] for index in draws) / len(
                draws
            )

    def _draw(self, kernels: Kernels, index: int) -> int:
        logits = self._logits[index : index + 1].clone()
        settings = logits.new_zeros(1, len(Setting))
        settings[0, [Setting.TEMPERATURE, Setting.TOP_K, Setting.TOP_P]] = logits.new_tensor(
            self._SETTINGS[index]
        )
        keys = torch.full((1,), index, dtype=torch.int64, device=logits.device)
        state = SamplerState(
            settings, keys, torch.zeros_like(logits), torch.zeros_like(logits, dtype=torch.int32)
        )
        batch = SingleSequence([0, 0], logits.device).batch(Phase.DECODE, 0, 1)
        return int(kernels.sample(logits, state, batch, None))


def _pass_sizes(most: int) -> list[int]:
    """Programs are specialised for powers of two."""
    return [*(1 << power for power in range((most - 1).bit_length())), most]


def _repeated(rows: Tensor, count: int) -> Tensor:
    return rows[torch.arange(count, device=rows.device) % len(rows)]


def _relative_errors(result: Tensor, expected: Tensor, sizes: Tensor) -> Tensor:
    """A row that is not finite in `expected` says nothing about the kernels, so its error is 0."""
    errors: Tensor = (result - expected).norm(dim=1) / (sizes + 1e-30)
    return errors.nan_to_num(torch.inf, torch.inf).masked_fill(~sizes.isfinite(), 0)


def _typical(errors: Tensor) -> float:
    return _worst(errors) if errors.isinf().any() else errors.median().item()


def _worst(errors: Tensor) -> float:
    return errors.max().item()
