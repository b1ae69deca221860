"""This module assembles the routes and the middleware into the ASGI application."""

from typing import Any

from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware

from moot.api import chat_completions, completions, infill, messages, page, responses, status, tokenize
from moot.api.admission import AdmissionMiddleware
from moot.api.errors import handle_errors
from moot.api.service import Service
from moot.api.wrong_routes import explain_wrong_routes
from moot.core.version import __version__

_JSON: dict[str, Any] = {"application/json": {}}
_FAILURES: dict[int | str, dict[str, Any]] = {
    "4XX": {"description": "The request is refused", "content": _JSON},
    "5XX": {"description": "The engine failed, or has stopped", "content": _JSON},
}
_STREAM: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}


def create_app(service: Service) -> FastAPI:
    # The interactive documentation pages would load scripts from a CDN.
    app = FastAPI(title="moot", version=__version__, docs_url=None, redoc_url=None, responses=_FAILURES)
    app.state.service = service
    handle_errors(app)
    generating = [module.router for module in (chat_completions, completions, responses, messages, infill)]
    others = [module.router for module in (tokenize, status, page)]
    for router in generating:
        app.include_router(router, responses=_STREAM)
    for router in others:
        app.include_router(router)
    explain_wrong_routes(app, generating + others)
    app.add_middleware(AdmissionMiddleware, service)
    if service.access.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origin_regex=service.access.origin_pattern,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["request-id", "x-request-id", "retry-after"],
        )
    return app
