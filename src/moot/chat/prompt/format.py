"""This module joins a model's tokenizer, chat template and tool-call dialect."""

import logging
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from moot.chat.conversation import Conversation, Message, Tool, ToolCall
from moot.chat.dialects import detect_dialect, dialect_named
from moot.chat.images.options import image_limit
from moot.chat.parsing.parser import Thinking
from moot.chat.prompt.attachments import TEXT_ONLY, Sight, with_notices
from moot.chat.prompt.history import open_thought, with_reasoning_apart
from moot.chat.prompt.renderer import Renderer
from moot.chat.prompt.slots import fill_slots, place_images, with_slots
from moot.chat.prompt.template import ChatTemplate, template_sources
from moot.chat.prompt.thinking import with_every_spelling
from moot.chat.tokenizer import Tokenizer
from moot.core.config import ChatConfig
from moot.core.errors import ConfigError, RequestError
from moot.core.images import PlacedImage

log = logging.getLogger("moot")

REASONING_PARSERS = (
    *("none", "qwen3", "deepseek_r1", "deepseek_v3", "granite", "openai_gptoss"),
    *("glm45", "glm47", "minimax_m2", "gemma4", "nemotron_v3"),
)
"""These are vLLM's names. All but the first mean that the model may reason, in its dialect's way."""

_RESERVED = {"messages", "tools", "add_generation_prompt", "self"}


class EncodedChat(NamedTuple):
    """This holds a prompt's tokens, what it implies about reasoning in the reply, and its images."""

    tokens: Sequence[int]
    thinking: Thinking
    images: Sequence[PlacedImage] = ()


class ChatFormat:
    """A chat format knows how one model's conversations are written as tokens."""

    def __init__(self, folder: Path, config: ChatConfig) -> None:
        if config.reasoning_parser not in (None, *REASONING_PARSERS):
            raise ConfigError(
                f"--reasoning-parser cannot be {config.reasoning_parser!r}; "
                f"choose from {', '.join(REASONING_PARSERS)}"
            )
        self.image_limit = image_limit(config.limit_mm_per_prompt)
        self.processor_kwargs = config.mm_processor_kwargs or {}
        self.tokenizer = Tokenizer(folder)
        sources = template_sources(folder, self.tokenizer, config.chat_template)
        source = "".join(sources.values())
        known = dialect_named(config.tool_call_parser) if config.tool_call_parser else detect_dialect(source)
        self.dialect = known or dialect_named("hermes")
        self._must_report_guess = known is None
        if config.reasoning_parser:
            self._reasons = config.reasoning_parser != "none"
        else:
            self._reasons = self.dialect.mentions_reasoning(source)
        self._marker = object()  # cached messages hold this, and not the format with its tokenizer
        self._defaults = with_every_spelling(config.default_chat_template_kwargs or {})
        variables = self.tokenizer.named_tokens | self._defaults
        self._renderers = {
            name: Renderer(ChatTemplate(text, variables), self.dialect) for name, text in sources.items()
        }

    def encode(
        self, conversation: Conversation, max_model_len: int | None = None, sight: Sight = TEXT_ONLY
    ) -> EncodedChat:
        self.tokenizer.require()
        renderer = (conversation.tools and self._renderers.get("tool_use")) or self._renderers.get("default")
        if not renderer:
            raise RequestError(
                "this model has no chat template; use completions, or give one with --chat-template"
            )
        if conversation.tools and self._must_report_guess:
            self._must_report_guess = False
            log.warning(
                "A request has tools, but the chat template's tool-call dialect is not recognised. Calls are "
                "read as hermes, and any others will arrive as text; choose a dialect with --tool-call-parser"
            )
        if reserved := _RESERVED.intersection(conversation.template_kwargs):
            raise RequestError(
                f"chat_template_kwargs cannot set {min(reserved)}; remove it", param="chat_template_kwargs"
            )
        if max_model_len:  # Escaping and rendering a huge text would stall other streams.
            texts = (message.content for message in conversation.messages)
            self.tokenizer.check_fits(max(texts, key=len), max_model_len)
        messages, images = with_notices(conversation.messages, sight)
        messages = [with_reasoning_apart(message) for message in messages]
        prefill = messages.pop() if conversation.ending == "continue" else Message("assistant")
        variables = self._defaults | with_every_spelling(self._escape(dict(conversation.template_kwargs)))
        if prefill.reasoning or open_thought(prefill) is not None:
            variables |= with_every_spelling({"enable_thinking": True})
        slot_numbers = count()
        text = renderer.render(
            [self._escape_message(message, slot_numbers) for message in messages],
            [self._escape_tool(tool) for tool in conversation.tools],
            renderer.thinking_controls.variables(variables),
            reply=conversation.ending != "closed",
        )
        thinking = self.dialect.thinking(text, reasons=self._reasons)
        if prefill.content or prefill.reasoning:
            ending, thinking = self._write_prefill(prefill, thinking)
            text += ending
        elif thinking == "open" and renderer.thinking_controls.must_skip_thought(variables):
            text += self.dialect.answer_opener(thinking)
            thinking = "off"
        if images:
            text, images = fill_slots(text, images, self.tokenizer)
        if max_model_len:
            self.tokenizer.check_fits(text, max_model_len, rendered=True)
        tokens = self.tokenizer.encode_rendered(text)
        tokens, placed = place_images(tokens, images) if images else (tokens, [])
        return EncodedChat(tokens, thinking, placed)

    def _write_prefill(self, prefill: Message, thinking: Thinking) -> tuple[str, Thinking]:
        """Write the start of a reply that the model is to continue, and tell whether it ends in reasoning."""
        dialect = self.dialect
        escape = self.tokenizer.escape
        opener = "" if thinking == "open" else dialect.thought_opener + "\n"
        thought = open_thought(prefill)
        if thought is not None and dialect.thinking(dialect.thought_opener, reasons=self._reasons) == "open":
            return opener + escape(thought), "open"
        if prefill.reasoning:
            head = opener + escape(prefill.reasoning) + dialect.answer_opener("open")
        else:
            head = dialect.answer_opener(thinking)
        return head + escape(prefill.content), "off"

    def _escape_tool(self, tool: Tool) -> Tool:
        return Tool(tool.name, self._escape(tool.description), self._escape(tool.parameters))

    def _escape_message(self, message: Message, slot_numbers: Iterator[int]) -> Message:
        memo = message.escaped
        if memo and memo[0] is self._marker:
            return memo[1]
        escape = self.tokenizer.escape
        escaped = Message(
            message.role,
            with_slots(message, slot_numbers, escape) if message.attachments else escape(message.content),
            message.reasoning and escape(message.reasoning),
            message.calls and [self._escape_call(call) for call in message.calls],
            message.call_id and escape(message.call_id),
            message.name and escape(message.name),
        )
        message.escaped = (self._marker, escaped)
        return escaped

    def _escape_call(self, call: ToolCall) -> ToolCall:
        escape = self.tokenizer.escape
        return ToolCall(escape(call.name), self._escape(call.arguments), escape(call.id))

    def _escape(self, value: Any) -> Any:
        """Escape every string in a JSON value, so that none can be tokenized as a control token."""
        if isinstance(value, str):
            return self.tokenizer.escape(value)
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escape(item) for item in value]
        return value
