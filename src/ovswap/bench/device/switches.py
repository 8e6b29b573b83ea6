"""Time switches to the first model: through a server, and in plain OpenVINO GenAI."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass

import psutil

from ovswap.bench.baselines import baseline
from ovswap.bench.device.report import Case, Switch, Way
from ovswap.bench.device.testbed import Testbed
from ovswap.bench.samples import build_with
from ovswap.bench.server import Reply, Server
from ovswap.system import host

_PROMPT = "Once upon a time, in a small village by the sea, there lived"
_TOKENS = 24
_MIN_PAUSE_SECONDS, _MAX_PAUSE_SECONDS, _QUIET_SECONDS = 1.5, 10, 0.5
_ZERO_COPY_IN_LOG = "the weights stay in the compile cache, without a copy"


@dataclass(frozen=True)
class Method:
    """How a case has the server switch."""

    title: str
    way: Way
    engine: str = "auto"
    rest_seconds: float = 0
    """How long the first model is left parked. A case that rests has one round."""


@dataclass(frozen=True)
class Rounds:
    most: int
    deadline: float

    def __iter__(self) -> Iterator[int]:
        """At least one, and then as many as will probably end by the deadline."""
        for number in range(self.most):
            began = time.monotonic()
            yield number
            if 2 * time.monotonic() - began > self.deadline:
                return


def time_switches(bed: Testbed, name: str, method: Method, rounds: Rounds) -> None:
    case = bed.report.cases[name]
    parks, zero_copy = method.way == "wake", method.way == "load without a copy"
    with bed.serving(name, bed.models, method.engine, parks=parks, zero_copy=zero_copy) as server:
        text = _decode(bed, server).text  # Also compiles it, if no earlier step has.
        if not zero_copy:
            bed.first_texts.setdefault(server.models()["first"]["engine"], text)
        for _ in rounds:
            server.generate("second", bed.fresh_prompt())
            _pause(method.rest_seconds)
            case.switches.append(switch := _switch(bed, server))
            reply = _decode(bed, server)
            if reply.decode_seconds:
                switch.tokens_per_second = (reply.tokens - 1) / reply.decode_seconds
            if expected := bed.first_texts.get(server.models()["first"]["engine"]):
                switch.same_text_share = same_share(expected, reply.text)
            _note_verdict(bed, server, case)
        if parks:  # A step after a wake is judged at the next park.
            server.change("park", "first")
            _note_verdict(bed, server, case)


def time_plain_switches(bed: Testbed, rounds: Rounds) -> None:
    arguments: dict[str, dict[str, object]] = {}
    for name, model in bed.models.items():
        folder, tokenizer = model.facts.folder, None
        if not (folder / "openvino_detokenizer.xml").exists():
            tokenizer = bed.scratch / f"tokenizer-{name}"
            build_with("ovswap.programs.tokenizer_ir", folder, tokenizer)
        cache = bed.scratch / f"plain-{name}"
        arguments[name] = {"folder": folder, "tokenizer": tokenizer, "cache": cache}

    def switch_to(name: str) -> dict[str, float]:
        request = {"device": bed.device.name, "prompt": bed.fresh_prompt()}
        return dict(plain.run("switch", **arguments[name], **request))

    with baseline("pipelines", bed.scratch) as plain:
        switch_to("first")  # Fills its compile cache.
        for _ in rounds:
            switch_to("second")
            _pause()
            phases = switch_to("first")
            switch = Switch(way="load", first_token_seconds=sum(phases.values()), phases=phases)
            bed.report.cases["plain"].switches.append(switch)
            request = {"prompt": bed.fresh_prompt(), "tokens": _TOKENS}
            switch.tokens_per_second = plain.run("tokens_per_second", **request)


def _switch(bed: Testbed, server: Server) -> Switch:
    """It counts as a wake only if the worker that answers was alive before."""
    parked_pid, log_length = server.models()["first"]["pid"], len(server.read_log())
    working_set, commit = _memory_of(parked_pid) if parked_pid else (None, None)
    reply = server.generate("first", bed.fresh_prompt())
    status = server.models()["first"]
    way: Way = "load"
    if parked_pid and status["pid"] == parked_pid:
        way = "wake"
    elif _ZERO_COPY_IN_LOG in server.read_log()[log_length:]:
        way = "load without a copy"
    phases = {} if way == "wake" else status["load_phases"]
    return Switch(
        way=way,
        first_token_seconds=reply.first_token_seconds,
        phases=phases | {"first_inference": reply.prefill_seconds},
        parked_working_set_bytes=working_set,
        parked_commit_bytes=commit,
    )


def _decode(bed: Testbed, server: Server) -> Reply:
    return server.generate("first", bed.scrubber.hide_prompt(_PROMPT), _TOKENS, cache_prompt=False)


def same_share(expected: str, text: str) -> float:
    longest = max(len(expected), len(text))
    differences = (at for at in range(longest) if expected[at : at + 1] != text[at : at + 1])
    return next(differences, longest) / longest


def _note_verdict(bed: Testbed, server: Server, case: Case) -> None:
    statuses = server.models()
    case.engine = case.engine or statuses["first"]["engine"]
    for status in statuses.values():
        if problem := status["parking_problem"]:
            case.parking_problem = bed.scrubber.scrub(problem)


def _memory_of(pid: int) -> tuple[int | None, int | None]:
    """On Windows a virtual environment's Python is a launcher, and the worker is its child."""
    with contextlib.suppress(psutil.Error):
        family = [worker := psutil.Process(pid), *worker.children(recursive=True)]
        commit = sum(host.committed_bytes(each.pid) or 0 for each in family)
        return sum(each.memory_info().rss for each in family), commit or None
    return None, None


def _pause(rest_seconds: float = 0) -> None:
    """Until our processes are quiet: the spare worker is ready, and the last model has left."""
    time.sleep(max(rest_seconds, _MIN_PAUSE_SECONDS))
    deadline = time.monotonic() + _MAX_PAUSE_SECONDS
    while time.monotonic() < deadline:
        before = _cpu_seconds()
        time.sleep(_QUIET_SECONDS)
        if abs(_cpu_seconds() - before) < _QUIET_SECONDS / 10:
            return


def _cpu_seconds() -> float:
    total = 0.0
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:2])
    return total
