"""The XML of Qwen3-Coder, Qwen3.5 and Qwen3.6.

<tool_call>
<function=f>
<parameter=a>
raw text, or a literal where the schema asks for one
</parameter>
</function>
</tool_call>

Values are not escaped, so a tag inside one is markup only where its position and what follows agree.
"""

import re
from collections.abc import Mapping, Sequence

from moot.chat.conversation import Schema, ToolCall
from moot.chat.dialects.base import TaggedDialect, read_opener, to_json
from moot.chat.dialects.hermes import CLOSE, CLOSERS, OPEN, Hermes
from moot.chat.dialects.json_calls import read_json_calls
from moot.chat.dialects.xml_values import may_be_text, parameters_grammar, property_schemas, typed_value
from moot.chat.grammar.rules import Rules, literal
from moot.chat.parsing.cursor import BLANKS, SPACE, Cursor, Reading
from moot.chat.parsing.parser import NO_TAG
from moot.chat.parsing.scanner import Block

_KEY = re.compile(r"[^<>}\n]*")
_END_FUNCTION, _END_PARAMETER = "</function", "</parameter"
_END_CALL = (_END_FUNCTION, "</tool_call")
_NEXT_CALL = (OPEN, "<function=")
_MAX_REPEATS = 4
"""Closing tags looked past to learn whether a value has ended. The bound keeps time linear."""


class Qwen3Coder(TaggedDialect):
    names = ("qwen3_coder", "qwen3_xml")
    openers = _NEXT_CALL
    markers = Hermes.markers

    def recognises(self, template: str) -> bool:
        return "<function=" in template and "<parameter=" in template

    def read(self, cursor: Cursor, block: Block) -> Reading[None]:
        yield from read_opener(cursor, block, (OPEN, "<tool_call}", "<tool_call\n"))
        if not (yield from cursor.token("<function", *(["function"] if block.wrapped else []))):
            if block.wrapped:
                yield from read_json_calls(cursor, block, OPEN, CLOSERS)
            return
        if (block.wrapped or block.starts_line) and (yield from cursor.sees("=")):
            block.begin(f"{OPEN}\n<function")
        name = yield from _read_key(cursor)
        if name and (block.wrapped or name in block.tools):
            yield from _Call(cursor, block, name).read()

    def grammar(self, rules: Rules, tools: Mapping[str, Schema], free_names: bool) -> str:
        def call(name: str, schema: Schema) -> str:
            return f'{name} ">" WS? {parameters_grammar(rules, schema)}'

        calls = rules.calls(tools, free_names, call)
        return f'{literal(OPEN)} WS? "<function=" {calls} ("</function>" (WS? {literal(CLOSE)})?)'

    def write_calls(self, calls: Sequence[ToolCall]) -> str:
        def body(call: ToolCall) -> str:
            values = {
                key: value if isinstance(value, str) else to_json(value)
                for key, value in call.arguments.items()
            }
            return _head(call.name) + "".join(_parameter(key, value) for key, value in values.items())

        return "\n".join(f"{body(call)}</function>\n{CLOSE}" for call in calls)


def _head(name: str) -> str:
    return f"{OPEN}\n<function={name}>\n"


def _parameter(key: str, value: str) -> str:
    return f"<parameter={key}>\n{value}\n</parameter>\n"


class _Call:
    """Reads one call, from after its name."""

    def __init__(self, cursor: Cursor, block: Block, name: str) -> None:
        self._cursor, self._block, self._name = cursor, block, name
        self._schema = block.tools.get(name, {})
        self._declared = property_schemas(self._schema)
        self._values: dict[str, str] = {}

    def read(self) -> Reading[None]:
        cursor, block = self._cursor, self._block
        regular = False  # whether the grammar has read the text so far as we have
        while True:
            yield from cursor.span(SPACE)
            if (yield from _closer(cursor, _END_PARAMETER)):
                continue
            start = cursor.offset
            tag = yield from cursor.sees("<parameter", *_END_CALL, *_NEXT_CALL)
            if tag and not regular:
                block.begin(_head(self._name) + "".join(_parameter(*item) for item in self._values.items()))
            if tag != "<parameter":
                break
            indent = _indent(cursor, start) or 0
            yield from cursor.accept(tag)
            key = yield from _read_key(cursor)
            value = (yield from self._read_value(key, indent)) if key else None
            if value is None:
                return
            self._values[key] = value
            regular = cursor.since(start) == _parameter(key, value)
        closed = yield from _closer(cursor, *_END_CALL)
        if not closed and not (tag in _NEXT_CALL or (yield from self._stops_here())):
            return
        typed = {key: typed_value(text, key, self._schema) for key, text in self._values.items()}
        block.add(self._name, typed)
        yield from _skip_closers(cursor)

    def _stops_here(self) -> Reading[bool]:
        """The model ended its reply with nothing but closing markup left to write."""
        plausible = self._block.wrapped or self._block.starts_line or bool(self._values)
        return (
            plausible
            and (yield from self._cursor.ends_within(*_END_CALL, _END_PARAMETER))
            and not self._cursor.cut
        )

    def _read_value(self, key: str, indent: int) -> Reading[str | None]:
        """Ends before the next tag. `indent` is that of the value's own opening tag."""
        cursor, start, multiline = self._cursor, self._cursor.offset, False
        is_text = may_be_text(key, self._schema)
        while True:
            multiline |= "\n" in (yield from cursor.span(NO_TAG))
            if not (yield from cursor.peek()):
                return None
            end = cursor.offset
            margin = _indent(cursor, end)
            placed = not (multiline and is_text) or (margin is not None and margin <= indent)
            if (yield from self._ends_value(key, placed, indent)):
                text = cursor.text(start, end - (margin or 0) * (placed and multiline))
                return text.removeprefix("\n").removesuffix("\n")
            cursor.seek(end + 1)

    def _ends_value(self, key: str, placed: bool, indent: int) -> Reading[bool]:
        """`placed` says that the tag ahead stands where markup would."""
        cursor, start = self._cursor, self._cursor.offset
        if (yield from _closer(cursor, _END_PARAMETER)):
            yield from cursor.span(SPACE)
            for _ in range(_MAX_REPEATS * placed):
                yield from _closer(cursor, _END_PARAMETER)
                yield from cursor.span(SPACE)
            resume, margin = cursor.offset, _indent(cursor, cursor.offset)
            if placed or (margin is not None and margin <= indent):
                ends = yield from self._sees_markup(placed)
            else:
                ends = yield from _call_ends(cursor)
        elif not placed:
            return False
        elif (yield from cursor.accept("<parameter")):
            resume = start
            other = (yield from _read_key(cursor)) if (yield from cursor.sees("=")) else ""
            is_known = other in self._declared or self._name not in self._block.tools
            ends = bool(other) and is_known and other != key and other not in self._values
        elif (yield from cursor.sees(*_END_CALL)):
            resume = start
            closes_both = (yield from _closer(cursor, _END_FUNCTION)) and (yield from cursor.token(CLOSE))
            ends = bool(closes_both and _indent(cursor, start) is not None) or (yield from _call_ends(cursor))
        else:  # the reply may end inside the closing tag
            resume = start
            ends = (yield from cursor.accept("</")) != "" and (yield from cursor.ends_within("parameter"))
        cursor.seek(resume)
        return ends

    def _sees_markup(self, placed: bool) -> Reading[bool]:
        """Whether what follows a closing tag shows that it was one."""
        cursor = self._cursor
        if (yield from cursor.accept("<parameter")):
            regular = yield from cursor.sees("=")
            return bool(regular) or (placed and (yield from _read_key(cursor)) in self._declared)
        if placed and (yield from cursor.sees(*_NEXT_CALL)):
            return True
        if placed and (yield from _closer(cursor, *_END_CALL)):
            return True
        closes_both = (yield from _closer(cursor, _END_FUNCTION)) and (yield from cursor.token(CLOSE))
        return bool(closes_both) or (yield from _call_ends(cursor))


def _indent(cursor: Cursor, offset: int) -> int | None:
    """The blanks between the start of the line and `offset`; None if there is anything else."""
    before = cursor.text(offset - 32, offset)
    stripped = before.rstrip(" \t")
    return len(before) - len(stripped) if stripped.endswith("\n") else None


def _read_key(cursor: Cursor) -> Reading[str]:
    """The rest of an opening tag: `=key>`, or a slip such as `=key}`, `="key"` or ` name="key">`."""
    yield from cursor.span(BLANKS)
    yield from cursor.accept("name")
    if not (yield from cursor.token("=", ":")):
        return ""
    key = (yield from cursor.span(_KEY)).strip()
    if not (yield from cursor.accept(">", "}")):
        key = key.rstrip("])/") if (yield from cursor.peek()) else ""
    return key.strip("\"'")


def _closer(cursor: Cursor, *stems: str) -> Reading[bool]:
    """Accept a closing tag, whose last bracket may be mistyped or missing."""
    start = cursor.offset
    if (yield from cursor.accept(*stems)):
        yield from cursor.accept("s")
        if (yield from cursor.accept(">", "}", "]", ")")) or (yield from cursor.peek()) in ("", "\n", "<"):
            return True
    cursor.seek(start)
    return False


def _skip_closers(cursor: Cursor) -> Reading[None]:
    while True:
        start = cursor.offset
        yield from cursor.span(SPACE)
        if not (yield from _closer(cursor, *_END_CALL, _END_PARAMETER)):
            cursor.seek(start)
            yield from cursor.ends_within(*_END_CALL)
            return


def _call_ends(cursor: Cursor) -> Reading[bool]:
    """Whether only the call's closing markup stands before the next call, or the model's own end."""
    for _ in range(_MAX_REPEATS):
        yield from cursor.span(SPACE)
        if not (yield from _closer(cursor, *_END_CALL)):
            break
    if (yield from cursor.ends_within(*_END_CALL)):
        return not cursor.cut
    yield from cursor.token(OPEN)
    return (yield from cursor.token("<function=")) != ""
