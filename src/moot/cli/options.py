"""Command-line flags, generated from the fields of the configuration classes."""

import argparse
import json
from collections.abc import Callable
from dataclasses import MISSING, fields
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from moot.core.config import ChatConfig, EngineConfig, choices


def add_engine_arguments(parser: argparse.ArgumentParser) -> None:
    _add_fields(parser.add_argument_group("model and engine"), EngineConfig)


def engine_config(args: argparse.Namespace) -> EngineConfig:
    return EngineConfig(**_values(args, EngineConfig))


def add_chat_arguments(parser: argparse.ArgumentParser) -> None:
    _add_fields(parser.add_argument_group("chat template and dialect"), ChatConfig)


def llm_options(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `moot.LLM`."""
    return _values(args, EngineConfig) | _values(args, ChatConfig)


def json_object(text: str) -> dict[str, Any]:
    value = json.loads(text)
    if not isinstance(value, dict):
        raise ValueError(text)
    return value


def _add_fields(group: argparse._ArgumentGroup, config: type[Any]) -> None:
    for spec in fields(config):
        text = spec.metadata["help"]
        if spec.default is MISSING:
            group.add_argument(spec.name, metavar=spec.name.upper(), help=text)
            continue
        if spec.default is not None:
            text += f" (default: {spec.default})"
        flag = "--" + spec.name.replace("_", "-")
        group.add_argument(
            flag, default=spec.default, help=text, **_parsing(spec.type, spec.metadata["respell"])
        )


def _parsing(annotation: Any, respell: Callable[[str], str]) -> dict[str, Any]:
    if allowed := choices(annotation):
        return {"choices": allowed, "type": respell}
    if isinstance(annotation, UnionType):
        (annotation,) = set(get_args(annotation)) - {NoneType}
    if annotation is bool:
        return {"action": argparse.BooleanOptionalAction}
    if get_origin(annotation) is dict:
        return {"type": json_object, "metavar": "JSON"}
    return {"type": annotation, "metavar": {int: "N", float: "X", str: "TEXT"}[annotation]}


def _values(args: argparse.Namespace, config: type[Any]) -> dict[str, Any]:
    return {spec.name: getattr(args, spec.name) for spec in fields(config)}
