"""Ranges of addresses or offsets."""

from typing import NamedTuple


class Span(NamedTuple):
    start: int
    end: int


def size_of(spans: list[Span]) -> int:
    return sum(span.end - span.start for span in spans)


def pieces(spans: list[Span], size: int) -> list[Span]:
    return [Span(at, min(at + size, end)) for start, end in spans for at in range(start, end, size)]


def joined(spans: list[Span], gap: int = 0) -> list[Span]:
    """Merge ascending spans that overlap or are at most `gap` apart."""
    merged: list[Span] = []
    for span in spans:
        if merged and span.start - merged[-1].end <= gap:
            merged[-1] = Span(merged[-1].start, max(merged[-1].end, span.end))
        else:
            merged.append(span)
    return merged


def overlap(first: list[Span], second: list[Span]) -> list[Span]:
    """What two ascending lists of separate spans have in common."""
    common, reach = [], 0
    for span in sorted(first + second):
        if span.start < reach:
            common.append(Span(span.start, min(span.end, reach)))
        reach = max(reach, span.end)
    return common
