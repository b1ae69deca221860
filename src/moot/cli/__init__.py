"""The `moot` program. A command is a module with `add_arguments(parser)` and `run(args)`.

Each imports what is heavy inside `run`, so that `moot --help` is quick.
"""

import argparse
import logging
import sys
from collections.abc import Sequence

from moot.cli import bench, chat, serve
from moot.core.errors import MootError

COMMANDS = {"serve": serve, "chat": chat, "bench": bench}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="moot", description="An inference server for quantized mixture-of-experts models."
    )
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, command in COMMANDS.items():
        summary = (command.__doc__ or "").partition("\n")[0]
        command.add_arguments(subparsers.add_parser(name, help=summary, description=summary))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("moot").setLevel(logging.INFO)
    try:
        COMMANDS[args.command].run(args)
    except MootError as error:
        print(f"moot: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
