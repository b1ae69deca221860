"""This module runs Jinja chat templates in a sandbox, with the settings that transformers uses."""

import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment

from moot.chat.tokenizer import MARK, Tokenizer
from moot.checkpoint.files import Config
from moot.core.errors import ConfigError, RequestError

_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_ATTRIBUTES = frozenset(("first", "last", "index", "index0", "previtem", "nextitem"))


class _Sandbox(ImmutableSandboxedEnvironment):
    """This is Jinja's sandbox with the same rules, and shortcuts for what templates do for every message.

    A long conversation takes about ten thousand attribute lookups, which were most of its rendering time.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._verdicts: dict[tuple[type, str], bool] = {}

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Look up `message.role` as a key at once. Jinja would first raise and catch an `AttributeError`."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is LoopContext and attribute in _LOOP_ATTRIBUTES:  # These are all plain data.
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call the template's own macros at once. They need no check, and no variables of the caller's."""
        if type(function) is Macro and kwargs.keys() <= {"_loop_vars"}:
            return function(context.eval_ctx, *args)
        return super().call(context, function, *args, **kwargs)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """Remember Jinja's verdict, which depends only on the object's type and the attribute's name."""
        key = (type(obj), attr)
        if key not in self._verdicts:
            self._verdicts[key] = super().is_safe_attribute(obj, attr, value)
        return self._verdicts[key]


class ChatTemplate:
    """A compiled template is rendered with `variables` as defaults, such as the special tokens' spellings."""

    def __init__(self, source: str, variables: dict[str, Any]) -> None:
        self.source = source
        self._variables = variables
        environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        environment.filters["tojson"] = _to_json
        environment.globals |= {
            "raise_exception": _refuse,
            "strftime_now": lambda form: datetime.now().strftime(form),
        }
        # A generation block only marks the assistant's text for training.
        plain = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", source)
        try:
            self._template = environment.from_string(plain)
        except jinja2.TemplateSyntaxError as error:
            raise ConfigError(
                f"the chat template is wrong at line {error.lineno} ({error.message}); "
                "give a sound one with --chat-template"
            ) from error

    def render(self, **variables: Any) -> str:
        try:
            return self._template.render({"tools": None, "documents": None} | self._variables | variables)
        except Exception as error:  # a template is a program, and can fail in any way
            reason = str(error).replace(MARK, "")
            raise RequestError(
                f"the chat template refuses these messages: {reason}", param="messages"
            ) from error


def template_sources(folder: Path, tokenizer: Tokenizer, override: str | None) -> dict[str, str]:
    """Return the source of a model's "default" template, and of its "tool_use" template if it has one."""
    if override is not None:
        return {"default": override if "{{" in override or "{%" in override else _read(Path(override))}
    files = {
        "default": folder / "chat_template.jinja",
        "tool_use": folder / "additional_chat_templates/tool_use.jinja",
    }
    if files["default"].is_file():
        return {name: _read(path) for name, path in files.items() if path.is_file()}
    if not (stored := tokenizer.config.get("chat_template")):
        stored = Config.read(folder / "chat_template.json", optional=True).values.get("chat_template")
    if isinstance(stored, str):
        return {"default": stored}
    return {entry["name"]: entry["template"] for entry in stored or () if entry["name"] in files}


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"the chat template cannot be read ({error}); name a Jinja file in UTF-8"
        ) from error


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Serialize as transformers' `tojson` does. Jinja's own filter escapes HTML and sorts keys."""
    text = json.dumps(value, ensure_ascii=ensure_ascii, **options)
    return text.replace(json.dumps(MARK)[1:-1], MARK) if ensure_ascii else text


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
