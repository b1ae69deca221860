"""This module serves OpenAI's Chat Completions API."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from fastapi import Response

from moot.api.body import Objects, known_as
from moot.api.fields.chat import PromptFields, ReplyFields
from moot.api.inline_data import json_router
from moot.api.openai import OpenAIRequest, OpenAIWriter, finish_fields
from moot.api.service import Served, Service, new_id
from moot.api.streaming import GenerationResponse
from moot.chat.conversation import Conversation, ToolCall
from moot.chat.dialects.base import to_json
from moot.chat.events import Event, ReplyChunk, calls_of, reasoning_of, text_of
from moot.chat.generation import Generation
from moot.chat.openai_format import custom_input, read_conversation
from moot.core.errors import RequestError

router = json_router()


class ChatFields(PromptFields):
    """These fields shape the prompt, so `/tokenize` takes them too."""

    unsupported: ClassVar[Mapping[str, str]] = {
        "chat_template": "start the server with --chat-template",
        "documents": "pass them in chat_template_kwargs",
        **dict.fromkeys(("functions", "function_call"), "use tools and tool_choice"),
    }

    messages: Objects
    tools: Objects | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool = True
    response_format: dict[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def conversation(self) -> Conversation:
        return read_conversation(
            self.messages,
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=self.response_format,
            answer_format=self.answer_format(),
            chat_template_kwargs=self.template_kwargs(),
            mm_processor_kwargs=self.mm_processor_kwargs,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
        )


class ChatRequest(OpenAIRequest, ReplyFields, ChatFields):
    unsupported: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("audio", "modalities"), "moot writes only text"),
        **dict.fromkeys(("echo", "add_special_tokens"), "use /v1/completions"),
        "web_search_options": "declare a search tool of your own",
        "return_prompt_text": "use /tokenize and /detokenize",
    }
    neutral: ClassVar[Mapping[str, Sequence[Any]]] = {"modalities": (["text"],)}

    max_tokens: int | None = known_as("max_completion_tokens", "max_tokens")
    logprobs: bool = False
    top_logprobs: int = 0

    def sampling(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs; set that to true", param="top_logprobs")
        return super().sampling() | {"logprobs": self.top_logprobs if self.logprobs else None}


@router.post("/v1/chat/completions")
def create_chat_completion(request: ChatRequest, service: Served) -> Response:
    conversation = request.conversation()
    generation = request.generation(service.frontend, conversation)
    writer = _Writer(service, request, conversation, generation)
    return GenerationResponse(service, generation, writer, stream=request.stream)


class _Writer(OpenAIWriter):
    id_prefix = "chatcmpl-"
    chunk_object = "chat.completion.chunk"
    body_object = "chat.completion"

    def __init__(
        self, service: Service, request: ChatRequest, conversation: Conversation, generation: Generation
    ) -> None:
        super().__init__(service, request, generation)
        self.writes_every_token = request.return_token_ids or request.logprobs
        self._request = request
        self._num_calls = [0] * len(generation.replies)
        declared = zip(conversation.tools, request.tools or (), strict=True)
        self._custom_tools = {tool.name for tool, entry in declared if entry.get("type") == "custom"}

    def events(self, chunk: ReplyChunk) -> Iterator[str]:
        request = self._request
        reply = self._generation.replies[chunk.index]
        if self._begins(chunk):
            opening = {"index": chunk.index, "delta": {"role": "assistant", "content": ""}}
            prompt = {"prompt_token_ids": list(reply.prompt)} if request.return_token_ids else {}
            yield self._chunk([opening | {"finish_reason": None}], **prompt)
        delta = self._fields(chunk.events) if chunk.events else {}
        for call in delta.get("tool_calls", ()):
            call["index"] = self._num_calls[chunk.index]
            self._num_calls[chunk.index] += 1
        extra: dict[str, Any] = {"token_ids": reply.token_ids[-1:]} if request.return_token_ids else {}
        if reply.logprobs:
            extra["logprobs"] = self._logprobs.chat(reply.logprobs[-1:])
        if delta or extra or chunk.finish:
            yield self._chunk(
                [{"index": chunk.index, "delta": delta, **finish_fields(chunk.finish), **extra}]
            )

    def body(self) -> dict[str, Any]:
        request = self._request
        replies = self._generation.replies
        choices = []
        for index, reply in enumerate(replies):
            fields = self._fields(reply.events)
            choices.append(
                {
                    "index": index,
                    "message": {
                        "role": "assistant",
                        "content": None if "tool_calls" in fields else "",
                        **fields,
                    },
                    "logprobs": self._logprobs.chat(reply.logprobs) if request.logprobs else None,
                    **finish_fields(reply.finish),
                    "token_ids": reply.token_ids if request.return_token_ids else None,
                }
            )
        return self._body(
            choices,
            prompt_logprobs=self._logprobs.prompt(replies[0].prompt_logprobs),
            prompt_token_ids=list(replies[0].prompt) if request.return_token_ids else None,
        )

    def _fields(self, events: Sequence[Event]) -> dict[str, Any]:
        """Return the fields of a message or a delta. Reasoning gets both names that clients use."""
        reasoning = reasoning_of(events) if self._request.shows_reasoning else ""
        fields = {
            "content": text_of(events),
            "reasoning": reasoning,
            "reasoning_content": reasoning,
            "tool_calls": [self._call(call) for call in calls_of(events)],
        }
        return {name: value for name, value in fields.items() if value}

    def _call(self, call: ToolCall) -> dict[str, Any]:
        if call.name in self._custom_tools:
            kind, payload = "custom", {"input": custom_input(call)}
        else:
            kind, payload = "function", {"arguments": to_json(call.arguments)}
        return {"id": new_id("call_"), "type": kind, kind: {"name": call.name, **payload}}
