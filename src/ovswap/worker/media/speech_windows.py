"""Choose the windows of a recording that Whisper hears, and fit its times to the speech.

No window holds a long pause. So Whisper has no silence to invent words for, and a time in a window
is a time in the recording less the window's start.
"""

import bisect
from collections.abc import Iterator

import numpy as np

from ovswap.protocol.transcription import MAX_PADDING_SECONDS
from ovswap.worker.media.voice_activity import FRAME_SECONDS, RATE, Span, VoiceActivity

WINDOW_SECONDS = 30

_LONG_PAUSE_SECONDS = 2 * MAX_PADDING_SECONDS
"""Padded windows therefore never overlap."""
_EARLIEST_CUT_SECONDS = 22
_SHORTEST_REST_SECONDS = 5
_SMOOTHING = np.hanning(21)
"""Two thirds of a second, so that a pause between sentences wins over one inside a word."""
_SLIP_SECONDS = 0.7
"""How far Whisper's times can reach into the neighbouring speech."""


def windows(activity: VoiceActivity, padding_seconds: float) -> Iterator[Span]:
    for passage in _passages(activity.speech):
        start = max(passage.start - padding_seconds, 0)
        end = min(passage.end + padding_seconds, len(activity.samples) / RATE)
        while end - start > WINDOW_SECONDS:
            latest = min(start + WINDOW_SECONDS, end - _SHORTEST_REST_SECONDS)
            cut = _quietest_moment(activity, Span(start + _EARLIEST_CUT_SECONDS, latest))
            if speech_within(activity.speech, Span(start, cut)):
                yield Span(start, cut)
            start = cut
        yield Span(start, end)


def speech_within(speech: list[Span], span: Span) -> list[Span]:
    return [_overlap(each, span) for each in _overlapping(speech, span)]


def fit_to_speech(speech: list[Span], span: Span) -> Span:
    """Take the pauses off the ends of a phrase or a word, since Whisper counts them in."""
    if not (touched := _overlapping(speech, span)):
        return span
    longest = max(_overlap(each, span).seconds for each in touched)
    own = [
        part
        for each in touched
        if (part := _overlap(each, span)).seconds >= min(longest, _SLIP_SECONDS, each.seconds / 2)
    ]
    return Span(own[0].start, own[-1].end)


def _passages(speech: list[Span]) -> list[Span]:
    passages: list[Span] = []
    for start, end in speech:
        is_joined = passages and start - passages[-1].end < _LONG_PAUSE_SECONDS
        passages.append(Span(passages.pop().start if is_joined else start, end))
    return passages


def _quietest_moment(activity: VoiceActivity, span: Span) -> float:
    first, last = (round(each / FRAME_SECONDS) for each in span)
    scores = np.convolve(activity.scores[first:last], _SMOOTHING, "valid")
    return (first + int(scores.argmin()) + len(_SMOOTHING) / 2) * FRAME_SECONDS


def _overlapping(speech: list[Span], span: Span) -> list[Span]:
    first = bisect.bisect_right(speech, span.start, key=lambda each: each.end)
    return speech[first : bisect.bisect_left(speech, span.end, key=lambda each: each.start)]


def _overlap(one: Span, other: Span) -> Span:
    return Span(max(one.start, other.start), min(one.end, other.end))
