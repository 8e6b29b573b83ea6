"""What is reported of one request. Nothing that steers a request reads it."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ovswap.errors import Cancelled, OvswapError


@dataclass(eq=False)
class RequestRecord:
    """One request's times, token counts and outcome. Fields that end in `_at` are monotonic."""

    route: str = ""
    interface: str = "REST"
    request_id: str = ""
    id: int = 0
    model: str = ""
    client: str = ""
    owner: str = ""
    """Of its client's scope. It is never shown."""
    version: int = 1
    task: str | None = None
    started: float = field(default_factory=time.time)
    status: int | None = None
    error: str | None = None
    queue_seconds: float = 0
    switch_seconds: float = 0
    shared_seconds: float = 0
    """The part of its model's time that went to other requests meanwhile, by equal shares."""
    inference_seconds: float | None = None
    """What the device took, for a tensor model."""
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    prompt: str | None = None
    retried: bool = False
    streamed: bool = False
    began_at: float = field(default_factory=time.monotonic)
    granted_at: float | None = None
    first_output_at: float | None = None
    last_output_at: float | None = None
    ended_at: float | None = None

    @property
    def total_seconds(self) -> float:
        return (self.ended_at or time.monotonic()) - self.began_at

    @property
    def prompt_seconds(self) -> float | None:
        """To the first output, which for most tasks is the whole answer."""
        if self.granted_at is None or self.first_output_at is None:
            return None
        return self.first_output_at - self.granted_at

    @property
    def generation_seconds(self) -> float | None:
        if not (self.completion_tokens and self.first_output_at and self.last_output_at):
            return None
        return self.last_output_at - self.first_output_at

    @property
    def tokens_per_second(self) -> float | None:
        seconds = self.generation_seconds
        return ((self.completion_tokens or 0) - 1) / seconds if seconds else None

    def granted(self, arrival: float, switch_began: float | None) -> None:
        """Times add up, since a request can hold its model more than once."""
        self.granted_at = now = time.monotonic()
        queue_ended = now if switch_began is None else switch_began
        self.queue_seconds += queue_ended - arrival
        self.switch_seconds += now - queue_ended

    def waited_for_wake(self, seconds: float) -> None:
        """A parked model takes a request at once, and says later what reading it back took."""
        if self.granted_at and not self.first_output_at:
            seconds = min(seconds, time.monotonic() - self.granted_at)
            self.granted_at += seconds
            self.switch_seconds += seconds

    def note_output(self) -> None:
        self.last_output_at = time.monotonic()
        self.first_output_at = self.first_output_at or self.last_output_at

    def failed(self, error: OvswapError) -> None:
        # Any refusal's message can quote the prompt, so only its code is kept.
        is_private = error.status < 499 or error.may_quote_request
        self.status, self.error = error.status, error.code if is_private else str(error)

    def stalled(self) -> None:
        self.failed(Cancelled("the client stopped reading"))

    def as_json(self, *, with_prompt: bool) -> dict[str, Any]:
        stage = "done" if self.ended_at else "running" if self.granted_at else "waiting"
        derived = ("prompt_seconds", "generation_seconds", "total_seconds", "tokens_per_second")
        stored = [name for name in vars(self) if not name.endswith("_at") and name != "owner"]
        shown = {"stage": stage} | {name: getattr(self, name) for name in (*stored, *derived)}
        return shown if with_prompt else shown | {"prompt": None}

    def summary(self) -> str:
        seconds = {
            "queue": self.queue_seconds,
            "switch": self.switch_seconds,
            "prompt" if self.completion_tokens else "work": self.prompt_seconds,
            "generation": self.generation_seconds,
            "shared": self.shared_seconds,
        }
        parts = [f"{name} {each:.2f}" for name, each in seconds.items() if each and each >= 0.005]
        text = f"{self.route} {self.status} in {self.total_seconds:.2f} s"
        text += f" ({', '.join(parts)})" if parts else ""
        if self.completion_tokens:
            text += f", {self.prompt_tokens} + {self.completion_tokens} tokens"
            text += f" at {rate:.1f}/s" if (rate := self.tokens_per_second) else ""
        text += ", retried" if self.retried else ""
        text += f": {self.error}" if self.error else ""
        return f"{text} [{self.request_id}]"


class Contention:
    """Measures `shared_seconds` for the requests of one model."""

    def __init__(self) -> None:
        self._requests = 0
        self._counted_at = 0.0
        self._lost_seconds = 0.0
        """By a request that had held the model all along."""

    @contextlib.contextmanager
    def measuring(self, record: RequestRecord) -> Iterator[None]:
        before = self._count(+1)
        try:
            yield
        finally:
            record.shared_seconds += self._count(-1) - before

    def _count(self, change: int) -> float:
        now = time.monotonic()
        self._lost_seconds += (now - self._counted_at) * (1 - 1 / max(1, self._requests))
        self._counted_at, self._requests = now, self._requests + change
        return self._lost_seconds
