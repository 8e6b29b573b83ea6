"""A request is retried only until its client has seen output, and a stream opens only once."""

import asyncio

import pytest

from ovswap.api.http import replies
from ovswap.api.http.context import STATE
from ovswap.api.http.replies import EventStream, ModelReply, json_reply
from ovswap.errors import BadRequest, ModelChanged, WorkerFailed
from ovswap.runtime.request_state import RequestState

SILENCE = object()
"""A step that lasts until a keep-alive has been sent."""
CHANGE = ModelChanged("change")
CRASH = WorkerFailed("crash")
CRASH.is_crash = True


def sent_after(*attempts):
    """Each attempt is a whole reply, or a stream's steps: output, a silence or an error."""
    state, left, sent = RequestState(), list(attempts), []
    kept_alive = asyncio.Event()

    def opening():
        return b"open " if state.opening.send_once("start") else b""

    def keep_alive():
        kept_alive.set()
        return opening()

    async def events(steps):
        for step in steps:
            if step is SILENCE:
                kept_alive.clear()
                await kept_alive.wait()
            elif isinstance(step, Exception):
                raise step
            else:
                state.has_sent_output = True
                yield opening() + step

    async def prepare():
        if isinstance(steps := left.pop(0), list):
            return EventStream(events(steps), lambda error: f"<{error.code}>".encode(), keep_alive)
        return steps

    async def send(message):
        sent.append(message)

    async def run():
        await ModelReply(prepare)({"type": "http", STATE: state}, asyncio.Event().wait, send)
        await asyncio.sleep(0.03)  # No keep-alive may follow.

    asyncio.run(run())
    start, *bodies = sent
    assert start["status"] == 200 and not left
    assert [each.get("more_body", False) for each in bodies].index(False) == len(bodies) - 1
    return b"".join(each["body"] for each in bodies)


@pytest.fixture(autouse=True)
def quick_keep_alives(monkeypatch):
    monkeypatch.setattr(replies, "KEEP_ALIVE_SECONDS", 0.005)


@pytest.mark.parametrize("before", [[], [SILENCE]])
def test_three_changes_and_one_crash_are_hidden(before):
    failures = [[*before, error] for error in (CHANGE, CRASH, CHANGE, CHANGE)]
    assert sent_after(*failures, [b"a", b"b"]) == b"open ab"


@pytest.mark.parametrize("errors", [[CRASH] * 2, [CHANGE] * 4, [BadRequest("no")]])
def test_the_last_error_is_an_event_once_the_stream_has_begun(errors):
    sent = sent_after(*([SILENCE, error] for error in errors))
    assert sent == f"open <{errors[-1].code}>".encode()


@pytest.mark.parametrize("error", [CRASH, CHANGE])
def test_nothing_is_retried_after_output(error):
    assert sent_after([b"a", error]) == f"open a<{error.code}>".encode()


def test_a_whole_reply_replaces_a_stream_only_until_that_has_begun(monkeypatch):
    assert sent_after([SILENCE, CHANGE], *[json_reply(1)] * 3) == b"open <model_changed>"
    monkeypatch.setattr(replies, "KEEP_ALIVE_SECONDS", 60)
    assert sent_after([CHANGE], json_reply(1)) == b"1"


def test_an_early_failure_is_left_to_become_an_http_error(monkeypatch):
    monkeypatch.setattr(replies, "KEEP_ALIVE_SECONDS", 60)
    with pytest.raises(WorkerFailed):
        sent_after([CRASH], [CRASH])
