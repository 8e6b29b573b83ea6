"""Find fixed strings in text that arrives in pieces."""

import time
from collections.abc import Iterable


def first_marker(text: str, markers: Iterable[str]) -> tuple[int, str] | None:
    """The marker that is complete first, so that the answer is the same however text is split."""
    found = [(at + len(marker), at, marker) for marker in markers if (at := text.find(marker)) >= 0]
    return min(found)[1:] if found else None


def undecided_from(text: str, markers: Iterable[str]) -> int:
    """Where the longest ending of `text` that could still become a marker begins."""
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
        if found := first_marker(text, self._stops):
            at, self.matched = found
            self._held = ""
            return text[:at] + (self.matched if self._keep_stop else "")
        at = undecided_from(text, self._stops)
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
        """What the current line has so far, while that is only white space. Never the first."""

    def push(self, piece: str) -> str:
        self._deadline = self._deadline or time.monotonic() + self._seconds
        kept = ""
        for letter in super().push(piece):
            if self._spaces is not None and letter in " \t":
                self._spaces += letter
                continue
            if self._spaces is not None and letter not in "\r\n":
                is_late = self._seconds and time.monotonic() > self._deadline
                if is_late or len(self._spaces) < self._indent:
                    self.matched = "\n"
                    break
            kept += (self._spaces or "") + letter
            self._spaces = "" if letter == "\n" else None
        return kept

    def flush(self) -> str:
        return (self._spaces or "") + super().flush()
