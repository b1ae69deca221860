"""Serve a model over OpenAI's and Anthropic's HTTP protocols."""

import argparse
import logging
import socket

from moot.cli.options import add_chat_arguments, add_engine_arguments, llm_options
from moot.core.errors import ConfigError

log = logging.getLogger("moot")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_engine_arguments(parser)
    add_chat_arguments(parser)
    group = parser.add_argument_group("server")
    group.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    group.add_argument("--port", type=int, default=8000, help="0 takes a free one (default: %(default)s)")
    group.add_argument("--served-model-name", metavar="NAME", help="the name in responses (default: MODEL)")


def run(args: argparse.Namespace) -> None:
    with _listen(args.host, args.port) as listener:
        from moot.api.app import create_server
        from moot.api.service import Service
        from moot.llm import LLM

        with LLM(**llm_options(args)) as llm:
            frontend, name = llm.frontend, args.served_model_name or args.model
            server = create_server(Service(frontend, name))
            host = f"[{args.host}]" if ":" in args.host else args.host
            dialect = frontend.format.dialect.names[0]
            log.info(
                "Serving %s, in the %s dialect, at http://%s:%d",
                name,
                dialect,
                host,
                listener.getsockname()[1],
            )
            server.run(sockets=[listener])


def _listen(host: str, port: int) -> socket.socket:
    """Takes the port before the model loads. Clients that come early wait until it has."""
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, OverflowError) as error:
        raise ConfigError(
            f"cannot listen on {host}:{port} ({error}); choose another --port or --host"
        ) from error
    # Connections inherit this. Without it, the second of two small writes waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
