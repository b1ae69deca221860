"""Runs a generation for as long as its client listens, and sends it as events or as one body."""

import asyncio
import json
from collections.abc import Iterable
from typing import Any, Protocol

from fastapi import Response
from starlette.types import Receive, Scope, Send

from moot.api.errors import Failure, failure_of, json_response
from moot.api.service import Service
from moot.chat.events import Step
from moot.chat.generation import Generation, News
from moot.core.errors import EngineError

_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Writer(Protocol):
    """A protocol's view of a generation. Each method but `body` yields server-sent events."""

    def opening(self) -> Iterable[str]: ...
    def step(self, step: Step) -> Iterable[str]: ...
    def keep_alive(self) -> Iterable[str]: ...
    def closing(self) -> Iterable[str]: ...
    def failure(self, failure: Failure) -> Iterable[str]: ...
    def body(self) -> dict[str, Any]:
        """The complete response, once the generation is done."""


def data_event(data: Any) -> str:
    return f"data: {json.dumps(data)}\n\n"


def named_event(name: str, /, **fields: Any) -> str:
    return f"event: {name}\n" + data_event({"type": name, **fields})


class GenerationResponse(Response):
    """Nothing is sent until the engine has accepted the request, so a refusal is still an HTTP error."""

    def __init__(self, service: Service, generation: Generation, writer: Writer, *, stream: bool) -> None:
        super().__init__()
        self._generation, self._writer, self._stream = generation, writer, stream
        self._keep_alive_seconds = service.keep_alive_seconds
        self._inbox: asyncio.Queue[News] = asyncio.Queue()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop = asyncio.get_running_loop()

        def deliver(news: News) -> None:
            loop.call_soon_threadsafe(self._inbox.put_nowait, news)

        with self._generation.running(deliver):
            work = asyncio.create_task(
                self._send_events(send) if self._stream else self._send_body(scope, receive, send)
            )
            gone = asyncio.create_task(_disconnect(receive))
            try:
                await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
                if work.done():
                    work.result()
            finally:
                work.cancel()
                gone.cancel()

    async def _send_body(self, scope: Scope, receive: Receive, send: Send) -> None:
        while not self._generation.done:
            self._generation.record(await self._inbox.get())
        response = await asyncio.to_thread(lambda: json_response(self._writer.body()))
        await response(scope, receive, send)

    async def _send_events(self, send: Send) -> None:
        generation, writer, clock = self._generation, self._writer, asyncio.get_running_loop().time
        await send({"type": "http.response.start", "status": 200, "headers": _HEADERS})
        events = list(writer.opening())
        deadline = clock() + self._keep_alive_seconds
        try:
            while not generation.done:
                if events and self._inbox.empty():
                    await send(
                        {"type": "http.response.body", "body": "".join(events).encode(), "more_body": True}
                    )
                    events, deadline = [], clock() + self._keep_alive_seconds
                try:
                    async with asyncio.timeout_at(deadline):
                        news = await self._inbox.get()
                except TimeoutError:
                    events += writer.keep_alive()
                else:
                    events += writer.step(generation.record(news))
            events += writer.closing()
        except EngineError as error:
            events += writer.failure(failure_of(error))
        await send({"type": "http.response.body", "body": "".join(events).encode()})


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
