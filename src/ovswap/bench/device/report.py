"""What the run has found, as figures, as sentences and as JSON. Its field names are sent to us."""

import json
import statistics
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from ovswap.bench.figures import MB, Figure

VERSION = 1
PLAIN = "plain OpenVINO"
NOT_REACHED = "the run ended or ran out of time before it"
_MAX_OWN_SHARE = 0.15

Way = Literal["load", "wake", "load without a copy"]


@dataclass(kw_only=True)
class Switch:
    """One switch to the first model."""

    way: Way
    """What really happened, whatever its case had asked for."""
    first_token_seconds: float
    phases: dict[str, float]
    """A load's, and then `first_inference`."""
    tokens_per_second: float | None = None
    same_text_share: float | None = None
    """How much of a greedy reply comes before it departs from this engine's first one."""
    parked_working_set_bytes: int | None = None
    parked_commit_bytes: int | None = None

    @property
    def own_seconds(self) -> float:
        """A warm-up, where there is one, is an inference too."""
        openvinos = (self.phases.get(name, 0) for name in ("compile", "warm_up", "first_inference"))
        return self.first_token_seconds - sum(openvinos)


@dataclass(kw_only=True)
class Case:
    title: str
    intended_way: Way
    not_run_because: str | None = NOT_REACHED
    engine: str | None = None
    parking_problem: str | None = None
    """The server's own verdict."""
    switches: list[Switch] = field(default_factory=list)

    def by_way(self, way: Way) -> list[Switch]:
        return [switch for switch in self.switches if switch.way == way]


@dataclass(kw_only=True)
class Report:
    version: int = VERSION
    is_finished: bool = False
    seconds: float = 0
    machine: dict[str, Any] = field(default_factory=dict)
    device: dict[str, Any] | None = None
    other_devices: list[dict[str, Any]] = field(default_factory=list)
    models: dict[str, dict[str, Any]] = field(default_factory=dict)
    competition: str | None = None
    """Whether the two models competed for memory."""
    self_tests: dict[str, dict[str, Any]] = field(default_factory=dict)
    cases: dict[str, Case] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    """This and `warnings`, which are from the server's log, are by step."""
    warnings: dict[str, list[str]] = field(default_factory=dict)

    @property
    def figures(self) -> list[Figure]:
        return [figure for figure in self._all_figures() if figure.ours]

    def findings(self) -> Iterator[str]:
        if self.device:
            yield f"Device: {self.device['name']}, {self.device['description']}"
        for name, model in self.models.items():
            yield f"The {name} model: {model['weight_bytes'] / MB:.0f} MB, {model['origin']}"
        for name, test in self.self_tests.items():
            cause = f" ({test['cause']})" if test["cause"] else ""
            yield f"Self-test {name}: {test['result']}{cause}"
        for case in self.cases.values():
            if case.not_run_because:
                yield f"{case.title}: not run, since {case.not_run_because}"
            if case.parking_problem:
                yield f"{case.title}: the server stopped parking, since {case.parking_problem}"
            if shares := _values(case.switches, "same_text_share"):
                yield f"{case.title}: the same text after {shares.count(1)} of {len(shares)}"
        yield from filter(None, [self.competition])
        for step, cause in self.failures.items():
            yield f"The step '{step}' did not finish: {cause}"

    def as_json(self) -> str:
        figures = [
            figure.as_json() | {"median": statistics.median(figure.ours)} for figure in self.figures
        ]
        return json.dumps(asdict(self) | {"figures": figures}, indent=2)

    def _all_figures(self) -> Iterator[Figure]:
        if not self.cases:
            return
        plain, loads = self.cases["plain"].switches, self.cases["unloading"].by_way("load")
        plain_seconds = _values(plain, "first_token_seconds")
        for case in (case for name, case in self.cases.items() if name != "plain"):
            for way in dict.fromkeys(switch.way for switch in case.switches):
                title, switches = case.title, case.by_way(way)
                if way != case.intended_way:
                    fallback = "unloading" if case.intended_way == "wake" else "copying"
                    title = f"Fell back to {fallback}, instead of: {title}"
                seconds = _values(switches, "first_token_seconds")
                yield Figure(title, "s", seconds, "faster", None, PLAIN, plain_seconds)
        own = [switch.own_seconds for switch in loads]
        yield Figure("ovswap's own share of a cached switch", "s", own, "limit", _MAX_OWN_SHARE)
        wakes = self.cases["parking"].by_way("wake")
        copies = self.cases["stateful"].by_way("load")
        zero_copies = self.cases["zero_copy"].by_way("load without a copy")
        for when, ours, baseline_name, baseline in (
            ("after a load", loads, PLAIN, plain),
            ("after a wake", wakes, "after a load", loads),
            ("without a copy", zero_copies, "with a copy", copies),
        ):
            rates, others = (_values(each, "tokens_per_second") for each in (ours, baseline))
            yield Figure(f"Decoding {when}", "tokens/s", rates, "rate", None, baseline_name, others)
        for measure in "working set", "commit":
            sizes = _values(wakes, f"parked_{measure.replace(' ', '_')}_bytes")
            yield Figure(f"Parked worker, {measure}", "MB", [s / MB for s in sizes], "limit", None)


def _values(switches: list[Switch], name: str) -> list[float]:
    return [value for switch in switches if (value := getattr(switch, name)) is not None]
