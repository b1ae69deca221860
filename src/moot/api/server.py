"""This module runs the application until a signal has drained it or the engine has stopped."""

import asyncio
import ctypes
import logging
import socket
from types import FrameType
from typing import Any

import uvicorn

from moot.api.app import create_app
from moot.api.service import Service
from moot.core.errors import EngineError
from moot.core.gil import switching_quickly

log = logging.getLogger("moot")

FAREWELL_SECONDS = 1.0
"""Clients get this long to read that their requests failed, before their connections are closed."""
TRIM_TICKS = 50
"""An idle server returns freed memory to the system every 50 of uvicorn's ticks, which is five seconds.

glibc otherwise keeps whatever each worker thread has freed.
"""


class Server(uvicorn.Server):
    """This uvicorn server also watches the engine. Start it with `run([listener])`.

    The `tls` keywords are passed on to uvicorn.
    """

    def __init__(self, service: Service, *, drain_seconds: float, **tls: Any) -> None:
        options: dict[str, Any] = {"log_config": None, "access_log": False, "lifespan": "off", "ws": "none"}
        super().__init__(uvicorn.Config(create_app(service), timeout_keep_alive=120, **options, **tls))
        self._engine = service.frontend.engine
        self._tracker = service.tracker
        self._drain_seconds = drain_seconds

    def run(self, sockets: list[socket.socket] | None = None) -> None:
        with switching_quickly():
            super().run(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Begin to drain on the first signal, and cut the drain short on the second.

        uvicorn's own handler would raise the signal again, which ends the process before the engine is
        closed.
        """
        if self.should_exit:
            self._drain_seconds = 0
        self.should_exit = True

    async def on_tick(self, counter: int) -> bool:
        if reason := self._engine.stopped:
            await self._fail_requests(reason)  # meanwhile /health fails too
            return True
        if counter % TRIM_TICKS == 0 and not self._tracker.num_held:
            await asyncio.to_thread(ctypes.CDLL(None).malloc_trim, 0)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Let the open requests finish, and fail those that outlast the drain or the engine."""
        if self._tracker.num_held and not self._tracker.ended:
            log.info(
                "Finishing the open requests, for up to %g s; a second signal ends them", self._drain_seconds
            )
        clock = asyncio.get_running_loop().time
        draining = asyncio.create_task(super().shutdown(sockets))
        began = clock()
        while not (await asyncio.wait([draining], timeout=0.15))[0]:
            if self._tracker.ended:
                for connection in list(self.server_state.connections):  # their clients do not read
                    connection.transport.abort()
            elif self._engine.stopped or clock() - began >= self._drain_seconds:
                reason = self._engine.stopped or EngineError("the server is shutting down; try again later")
                await self._fail_requests(reason)

    async def _fail_requests(self, reason: EngineError) -> None:
        self._tracker.end(reason)
        await asyncio.sleep(FAREWELL_SECONDS)
