"""Find fixed strings in text that arrives in pieces."""

import time
from collections.abc import Iterable


def partial_match_start(text: str, markers: Iterable[str]) -> int:
    """The start of the longest suffix of `text` that could still become a marker."""
    earliest = len(text)
    for marker in markers:
        at = text.find(marker[0], max(0, len(text) - len(marker) + 1), earliest)
        while at >= 0 and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1, earliest)
        if at >= 0:
            earliest = at
    return earliest


class StopStrings:
    def __init__(self, stops: Iterable[str], *, keep_stop: bool = False) -> None:
        self._stops = [stop for stop in stops if stop]
        self._keep_stop = keep_stop
        self._held = ""
        self.matched: str | None = None

    def push(self, piece: str) -> str:
        """The text that is now certain to come before any stop string."""
        text = self._held + piece
        ends = [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]
        if ends:  # The one that is complete first wins, however the text is split.
            _, at, self.matched = min(ends)
            self._held = ""
            return text[:at] + (self.matched if self._keep_stop else "")
        at = partial_match_start(text, self._stops)
        self._held = text[at:]
        return text[:at]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


class LineStops(StopStrings):
    """Also ends a code completion at a line that is indented too little, or that begins late."""

    def __init__(self, stops: Iterable[str], indent: int, seconds: float) -> None:
        super().__init__(stops)
        self._indent = indent
        self._seconds = seconds
        self._deadline: float | None = None
        self._spaces: str | None = None
        """The current line's indentation so far. None after it, and on the first line."""

    def push(self, piece: str) -> str:
        self._deadline = self._deadline or time.monotonic() + self._seconds
        kept = ""
        for character in super().push(piece):
            if self._spaces is not None and character in " \t":
                self._spaces += character
                continue
            if self._spaces is not None and character not in "\r\n":
                is_late = self._seconds and time.monotonic() > self._deadline
                if is_late or len(self._spaces) < self._indent:
                    self.matched = "\n"
                    break
            kept += (self._spaces or "") + character
            self._spaces = "" if character == "\n" else None
        return kept

    def flush(self) -> str:
        return (self._spaces or "") + super().flush()
