"""What every route needs."""

import secrets
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from moot.chat.frontend import Frontend


@dataclass(frozen=True)
class Service:
    frontend: Frontend
    model_name: str
    keep_alive_seconds: float = 5.0
    """Claude Code, the least patient client, warns after 20."""


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


Served = Annotated[Service, Depends(_service)]


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)
