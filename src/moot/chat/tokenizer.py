"""Converts text to token ids and back, and keeps control tokens out of users' text."""

import re
from array import array
from collections.abc import Callable, Iterable, Sequence
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import tokenizers

from moot.chat.lru import SizedCache
from moot.checkpoint.files import Config, check_present
from moot.checkpoint.gguf.tokenizer import read_tokenizer
from moot.core.errors import CheckpointError, ContextOverflowError, RequestError

MARK = "\ua66e"
"""Escaping puts this after each character that could begin a control token, which breaks that token.

It is printable, so it survives a template's `tojson` and `string`. If a user's text holds it, it is doubled.
"""

CACHED_CHARS = 24_000_000
_ENTRY_CHARS = 256
"""Each cached piece is charged this much overhead, beside its text."""
MAX_CHARS = 8_000_000
"""This is twice what a million tokens hold. Tokenizing needs about a hundred bytes for each character."""
_SLICE_CHARS = 2**16
_SPAN_CHARS = 2**14
"""A long prompt is cached in spans of about this length, as well as piece by piece."""

_VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF_CHAR = {chr(byte): byte for byte in _VISIBLE} | {
    chr(256 + n): byte for n, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))
}
"""Byte-level BPE vocabularies spell each byte as one of these printable characters."""


def well_formed(text: str) -> str:
    """Replace halves of surrogate pairs, which JavaScript clients send when they truncate a string."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _read_folder(folder: Path) -> tuple[tokenizers.Tokenizer | None, dict[str, Any]]:
    path = folder / "tokenizer.json"
    named, own = (
        Config.read(folder / name, optional=True).values
        for name in ("special_tokens_map.json", "tokenizer_config.json")
    )
    config = {**named, **{key: value for key, value in own.items() if value}}
    if not path.is_file():
        return None, config
    check_present(path)
    try:
        return tokenizers.Tokenizer.from_file(str(path)), config
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(f"{path} cannot be read ({error}); download it again") from error


class Tokenizer:
    """Wraps the tokenizer of a folder or a GGUF file. Without one, tokens are empty and text is refused."""

    def __init__(self, path: Path) -> None:
        found, self.config = read_tokenizer(path) if path.is_file() else _read_folder(path)
        self.present = found is not None
        self._full = found or tokenizers.Tokenizer(tokenizers.models.BPE())
        self._full.no_truncation()
        self._full.no_padding()
        self._plain = tokenizers.Tokenizer(self._full.model)  # knows no added token
        self._plain.normalizer, self._plain.pre_tokenizer = self._full.normalizer, self._full.pre_tokenizer
        self._byte_level = "ByteLevel" in repr(self._full.decoder)

        added = self._full.get_added_tokens_decoder()
        self.special_ids = frozenset(token for token, entry in added.items() if entry.special)
        self._bytes: dict[int, bytes] = {token: entry.content.encode() for token, entry in added.items()}
        # Markup such as <think> and DeepSeek's role tokens is added, but not flagged as special.
        self._controls = {
            token: entry
            for token, entry in added.items()
            if entry.special or re.fullmatch(r"<.+>|\[.+\]", entry.content)
        }
        # A template can supply the "<" itself, before a name that begins with "|".
        self._leaders = {entry.content[0] for entry in self._controls.values()} | {"<", "|"}
        self._control = re.compile(
            "|".join(
                r"\s*" * entry.lstrip + re.escape(entry.content)
                for entry in sorted(self._controls.values(), key=lambda entry: -len(entry.content))
            )
            or "(?!)"
        )
        self._cache: SizedCache[str, array[int]] = SizedCache(CACHED_CHARS)

    @property
    def named_tokens(self) -> dict[str, str]:
        """Maps `bos_token`, `eos_token` and the like to their spellings."""
        named = {key: value for key, value in self.config.items() if key.endswith("_token")}
        spelled = {
            key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()
        }
        return {key: value for key, value in spelled.items() if isinstance(value, str)}

    def require(self) -> None:
        """Refuse the request if the model has no tokenizer."""
        if not self.present:
            raise RequestError(
                "this model has no tokenizer.json, so it cannot take text; "
                "send token ids, or lend it another model's tokenizer with --tokenizer"
            )

    def ids_of(self, spellings: Iterable[str]) -> frozenset[int]:
        """Return the ids of those spellings that are single tokens."""
        return frozenset(token for token in map(self._full.token_to_id, spellings) if token is not None)

    def spelling(self, token: int) -> str:
        return self._full.id_to_token(token) or ""

    def token_bytes(self, token: int) -> bytes:
        """Return a token's bytes. Models pad their vocabularies, and an id in the padding has none."""
        if (known := self._bytes.get(token)) is None:
            spelling = self.spelling(token)
            if self._byte_level and _BYTE_OF_CHAR.keys() >= set(spelling):
                known = bytes(map(_BYTE_OF_CHAR.__getitem__, spelling))
            elif re.fullmatch("<0x[0-9A-F]{2}>", spelling):
                known = bytes.fromhex(spelling[3:5])
            else:
                known = spelling.replace("▁", " ").encode()
            self._bytes[token] = known
        return known

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="replace")

    def decode(self, tokens: Iterable[int]) -> str:
        return str(self._full.decode_batch([list(tokens)], skip_special_tokens=False)[0])

    def check_fits(self, text: str, max_model_len: int, *, rendered: bool = False) -> None:
        """Refuse a text that is plainly too long for the context, after tokenizing only its start."""
        if len(text) <= max(8 * max_model_len, 2 * _SLICE_CHARS):
            return
        count = 0
        for end in range(_SLICE_CHARS, len(text), _SLICE_CHARS):
            piece = text[end - _SLICE_CHARS : end]
            count += len(self.encode(unescape(piece) if rendered else piece))
            if count > 1.25 * max_model_len + 64:  # a cut adds a token or two
                raise ContextOverflowError(count * len(text) // end, max_model_len)

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """Tokenize a raw prompt, in which a control token's spelling means that token."""
        self._check(text)
        return _encode(self._full, text, add_special_tokens)

    def escape(self, text: str) -> str:
        """Make `encode_rendered` take all of this as text."""
        if MARK in text:
            text = text.replace(MARK, MARK + MARK)
        for leader in self._leaders:
            if leader in text:
                text = text.replace(leader, leader + MARK)
        return text

    def encode_text(self, text: str) -> list[int]:
        """Tokenize a user's text, in which a control token's spelling is only text."""
        self._check(text)
        return self._encode_piece(self.escape(text))

    def encode_rendered(self, text: str) -> "array[int]":
        """Tokenize a template's output, into an array that the engine can take without converting each token.

        No token crosses a control token, so the piece from one to the next is cached. So is each span of many
        pieces, which saves an agent's next turn from searching its whole history for control tokens.
        """
        self._check(text)
        tokens = array("I")
        start = 0
        while (end := self._span_end(text, start)) is not None:
            tokens += self._cached(text[start:end], self._encode_span)
            start = end
        tokens += self._encode_span(text[start:])
        return tokens

    def _span_end(self, text: str, start: int) -> int | None:
        """Find a control token that lies far enough past `start`, or return None if the text ends first.

        The search may begin inside a control token or its leading space, so its first match is passed over.
        """
        matches = self._control.finditer(text, start + _SPAN_CHARS)
        second = next(islice(matches, 1, None), None)
        return second.start() if second else None

    def _encode_span(self, span: str) -> "array[int]":
        starts = [0, *(match.start() for match in self._control.finditer(span)), len(span)]
        tokens = array("I")
        for start, end in pairwise(starts):
            tokens += self._cached(span[start:end], self._encode_piece)
        return tokens

    def _check(self, text: str) -> None:
        self.require()
        if len(text) > MAX_CHARS:
            raise RequestError(
                f"the prompt has more than {MAX_CHARS:,} characters; shorten it", param="prompt"
            )

    def _cached(self, text: str, encode: Callable[[str], Sequence[int]]) -> "array[int]":
        tokens = self._cache.get(text)
        if tokens is None:
            tokens = array("I", encode(text))
            self._cache.put(text, tokens, len(text) + _ENTRY_CHARS)
        return tokens

    def _encode_piece(self, piece: str) -> list[int]:
        """Tokenize a piece of a rendered prompt, which holds at most one control token and then text."""
        control = match[0] if (match := self._control.match(piece)) else ""
        text = unescape(piece[len(control) :])
        tokens = _encode(self._full, control + text)
        if self._controls.keys().isdisjoint(tokens[bool(control) :]):
            return tokens
        return tokens[: bool(control)] + _encode(self._plain, text)


def unescape(text: str) -> str:
    return MARK.join(part.replace(MARK, "") for part in text.split(MARK + MARK))


def _encode(tokenizer: Any, text: str, add_special_tokens: bool = False) -> list[int]:
    """Encode a batch of one, because only the library's batch encoders release the GIL."""
    (encoding,) = tokenizer.encode_batch_fast([well_formed(text)], add_special_tokens=add_special_tokens)
    return list(encoding.ids)
