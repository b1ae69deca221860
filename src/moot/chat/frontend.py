"""The front end turns texts and conversations into the engine's requests, and its tokens into events."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from moot.chat.choice import Choice
from moot.chat.conversation import AnswerFormat, Conversation, Schema
from moot.chat.enforcer import Enforcer
from moot.chat.generation import Generation
from moot.chat.images.reader import ImageReader
from moot.chat.loops import LoopGuard
from moot.chat.parsing.parser import Parser, PlainParser, Thinking
from moot.chat.prompt.attachments import Sight
from moot.chat.prompt.format import ChatFormat
from moot.chat.steering import Steering
from moot.chat.stops import StopStrings
from moot.core.errors import ContextOverflowError, RequestError
from moot.core.images import PlacedImage
from moot.core.request import EngineClient, Request
from moot.core.sampling import SamplingParams

if TYPE_CHECKING:
    from moot.chat.grammar.compiler import GrammarCompiler
    from moot.chat.grammar.plan import RequestGrammars


@dataclass(frozen=True)
class Prompt:
    """A prompt holds its tokens, and says how the reply is to be parsed and constrained."""

    tokens: Sequence[int]
    raw: bool = True
    """The reply is plain text, as in a completion, and is not parsed for reasoning or calls."""
    thinking: Thinking = "off"
    tools: dict[str, Schema] = field(default_factory=dict)
    max_calls: int | None = None
    """The reply may make this many calls, which is 0 or 1. None sets no limit."""
    plan: "RequestGrammars | None" = None
    images: Sequence[PlacedImage] = ()


class Frontend:
    """A front end joins an engine to its model's chat format. Any thread may call its methods, which can be
    slow.
    """

    def __init__(
        self,
        engine: EngineClient,
        chat_format: ChatFormat,
        sampling_defaults: Mapping[str, Any] | None = None,
    ) -> None:
        self.engine = engine
        self.format = chat_format
        self.sampling_defaults = (
            engine.info.sampling_defaults if sampling_defaults is None else sampling_defaults
        )
        self.tokenizer = chat_format.tokenizer
        self._dialect = chat_format.dialect
        self._markers = self.tokenizer.ids_of(self._dialect.markers)
        turn_ends = self.tokenizer.ids_of(
            [self.tokenizer.named_tokens.get("eos_token", ""), *self._dialect.turn_ends]
        )
        self.eos_tokens = engine.info.eos_token_ids | {
            token for token in turn_ends if token < engine.info.vocab_size
        }
        self._images = None
        if engine.info.images and chat_format.image_limit:
            self._images = ImageReader(
                engine.info.images, chat_format.processor_kwargs, engine.info.max_model_len
            )
        self._compiler: GrammarCompiler | None = None
        self._lock = threading.Lock()

    @property
    def takes_images(self) -> bool:
        return self._images is not None

    def sampling(self, **given: Any) -> SamplingParams:
        """Return the model's sampling defaults, overridden by the given values that are not None."""
        chosen = {name: value for name, value in given.items() if value is not None}
        return SamplingParams(**{**self.sampling_defaults, **chosen})

    def completion_prompt(
        self,
        prompt: str | Sequence[int],
        *,
        add_special_tokens: bool = True,
        answer_format: AnswerFormat | None = None,
    ) -> Prompt:

        if isinstance(prompt, str):
            self.tokenizer.check_fits(prompt, self.engine.info.max_model_len)
            prompt = self.tokenizer.encode(prompt, add_special_tokens=add_special_tokens)
        self._check_length(prompt)
        if not answer_format:
            return Prompt(prompt)
        from moot.chat.grammar.plan import plan_completion

        self.tokenizer.require()
        return Prompt(prompt, plan=plan_completion(self.compiler(), answer_format))

    def chat_tokens(self, conversation: Conversation, cache_salt: str = "") -> list[int]:
        """Return a conversation's tokens, its images' included, even if they overflow the context."""
        return list(self.format.encode(conversation, sight=self._sight(conversation, cache_salt)).tokens)

    def chat_prompt(self, conversation: Conversation, cache_salt: str = "") -> Prompt:
        sight = self._sight(conversation, cache_salt)
        tokens, thinking, images = self.format.encode(conversation, self.engine.info.max_model_len, sight)
        self._check_length(tokens)
        plan = None
        if conversation.tools or conversation.answer_format:
            from moot.chat.grammar.plan import plan_grammars

            plan = plan_grammars(self.compiler(), self._dialect, conversation, thinking)
        tools = {tool.name: tool.schema for tool in conversation.tools}
        if conversation.answer_format and not conversation.callable_tools:
            tools = {}  # nothing in the answer can be a call
        max_calls = 0 if not conversation.callable_tools else None if conversation.parallel_calls else 1
        return Prompt(tokens, False, thinking, tools, max_calls, plan, images)

    def chat(self, conversation: Conversation, *, cache_salt: str = "", **given: Any) -> Generation:
        sampling = self.sampling(**given)
        return self.generation([(self.chat_prompt(conversation, cache_salt), sampling)], cache_salt)

    def compiler(self) -> "GrammarCompiler":
        """Return the grammar compiler. It is built on first use, since it reads the whole vocabulary."""
        from moot.chat.grammar.compiler import GrammarCompiler

        stops = {token for token in self.eos_tokens if token < self.engine.info.vocab_size}
        if not stops:
            raise RequestError("a grammar needs an end-of-sequence token; set eos_token_id in config.json")
        with self._lock:
            if self._compiler is None:
                self._compiler = GrammarCompiler(
                    self.tokenizer, self.engine.info.vocab_size, self._markers, stops
                )
            return self._compiler

    def warm_up(self) -> None:
        """Build the grammar compiler now. Later, it would stall open streams for most of a second."""
        with suppress(RequestError):
            self.tokenizer.require()
            self.compiler()

    def generation(
        self,
        jobs: Sequence[tuple[Prompt, SamplingParams]],
        cache_salt: str = "",
        *,
        prefill_only: bool = False,
    ) -> Generation:
        """Prepare one engine request for each choice of each prompt, without submitting any yet."""
        work: list[tuple[Request, Choice]] = []
        client = object()
        for prompt, sampling in jobs:
            if sampling.stop:
                self.tokenizer.require()
            eos_tokens = frozenset() if sampling.ignore_eos else self.eos_tokens
            unknown_to_engine = eos_tokens - self.engine.info.eos_token_ids
            submitted = replace(sampling, stop_token_ids=(*sampling.stop_token_ids, *unknown_to_engine))
            for number in range(sampling.n):
                choice = self._choice(len(work), prompt, sampling, eos_tokens)
                request = Request(prompt.tokens, submitted, number, choice, cache_salt, client, prompt.images)
                work.append((request, choice))
        return Generation(self.engine, work, prefill_only=prefill_only)

    def _sight(self, conversation: Conversation, cache_salt: str) -> Sight:
        if self._images:
            read = partial(self._images.read, conversation.processor_kwargs, cache_salt)
            return Sight(self.format.image_limit, read=read)
        if self.format.image_limit:
            return Sight(why_none=self.engine.info.why_no_images)
        return Sight(why_none="--limit-mm-per-prompt allows no images")

    def _check_length(self, tokens: Sequence[int]) -> None:
        if len(tokens) >= self.engine.info.max_model_len:
            raise ContextOverflowError(len(tokens), self.engine.info.max_model_len)

    def _choice(
        self, index: int, prompt: Prompt, sampling: SamplingParams, eos_tokens: frozenset[int]
    ) -> Choice:
        tokenizer = self.tokenizer
        dialect = self._dialect
        hidden = tokenizer.special_ids if sampling.skip_special_tokens else frozenset()
        enforcer = Enforcer(prompt.plan) if prompt.plan else None
        parser: Parser
        if prompt.raw:
            parser = PlainParser()
        else:
            constrained = enforcer is not None and enforcer.demands_answer
            parser = dialect.parser(prompt.tools, prompt.thinking, constrained=constrained)
            hidden = hidden - self._markers
        # A special token that is part of a stop string stays in the text until that has been searched.
        in_stops = hidden & {token for stop in sampling.stop for token in tokenizer.encode(stop)}
        hidden = hidden - in_stops
        stop_strings = StopStrings(
            sampling.stop,
            include=sampling.include_stop_str_in_output,
            hidden=[tokenizer.token_text(token) for token in in_stops],
        )
        closers = [tokenizer.encode(text) for text in dialect.thought_closers if prompt.thinking != "off"]
        stops = self.eos_tokens | set(sampling.stop_token_ids)
        guarded = sampling.loop_guard and not sampling.ignore_eos
        steering = Steering(
            sampling,
            token_bytes=lambda token: b"" if token in hidden else tokenizer.token_bytes(token),
            parser=parser,
            enforcer=enforcer,
            guard=LoopGuard(prompt.tokens, tokenizer.decode) if guarded else None,
            thought_closers=closers,
            stops=stops,
            vocab_size=self.engine.info.vocab_size,
        )

        return Choice(
            index,
            sampling,
            steering=steering,
            stop_strings=stop_strings,
            eos_tokens=eos_tokens,
            max_calls=prompt.max_calls,
        )
