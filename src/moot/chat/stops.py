"""Stop strings."""

from collections.abc import Sequence


class StopStrings:
    """Passes text on, but for an ending that may yet become a stop string."""

    def __init__(self, stops: Sequence[str], *, include: bool) -> None:
        self._stops, self._include = stops, include
        self._held = ""
        self.found: str | None = None

    def feed(self, text: str) -> str:
        text, self._held = self._held + text, ""
        hits = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if hits:
            end, start, self.found = min(hits)
            return text[: end if self._include else start]
        safe = min((_partial_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text


def _partial_start(text: str, stop: str) -> int:
    at = text.find(stop[0])
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
