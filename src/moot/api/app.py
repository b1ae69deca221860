"""The routes, and the server that runs them."""

import time
from importlib.metadata import version
from typing import Any

import uvicorn
from fastapi import FastAPI, HTTPException, Response

from moot.api import chat_completions, completions, messages, responses, tokenize
from moot.api.errors import handle_errors, json_response
from moot.api.service import Service


def create_app(service: Service) -> FastAPI:
    # The interactive documentation pages would load scripts from a CDN.
    app = FastAPI(title="moot", version=version("moot"), docs_url=None, redoc_url=None)
    app.state.service = service
    handle_errors(app)
    for protocol in (chat_completions, completions, responses, messages, tokenize):
        app.include_router(protocol.router)

    engine = service.frontend.engine
    model = {
        "id": service.model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "moot",
        "max_model_len": engine.info.max_model_len,
    }

    @app.get("/health")
    async def health() -> Response:
        return (
            json_response({"status": "ok"}) if engine.healthy else json_response({"status": "stopped"}, 503)
        )

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [model]}

    @app.get("/v1/models/{name:path}")
    async def retrieve_model(name: str) -> dict[str, Any]:
        if name != service.model_name:
            raise HTTPException(404, f"there is no model {name!r}; this server has {service.model_name!r}")
        return model

    return app


def create_server(service: Service) -> uvicorn.Server:
    """Run it with `run(sockets=[listener])`."""
    config = uvicorn.Config(create_app(service), log_config=None, access_log=False, timeout_keep_alive=120)
    return uvicorn.Server(config)
