"""Run the steps of a device's report in turn. One that fails is recorded, and the rest go on."""

import contextlib
import functools
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import psutil

from ovswap.bench.device import hardware, models, self_tests
from ovswap.bench.device.report import Case, Report
from ovswap.bench.device.scrubbing import Scrubber
from ovswap.bench.device.switches import Method, Rounds, time_plain_switches, time_switches
from ovswap.bench.device.testbed import Testbed
from ovswap.bench.device.time_limits import kill_descendants, run_within, time_for_step
from ovswap.bench.setting import announce
from ovswap.config import home
from ovswap.errors import ConfigError, OvswapError
from ovswap.protocol.zero_copy import ZERO_COPY_VARIABLE
from ovswap.system import host

_BUDGET_SECONDS = 540
"""The rest of ten minutes is for ending a step that hangs, and for deleting the files."""
_PREPARING_SECONDS = 180
_MIN_STEP_SECONDS = 10
_REST_SECONDS = 90
"""Windows has been seen to page an idle card's memory out after 80."""

_PAGED_TESTS, _STATEFUL_TESTS = "paged self-tests", "stateful self-tests"
_ORDER = (
    _PAGED_TESTS,
    "unloading",
    "parking",
    "plain",
    _STATEFUL_TESTS,
    "stateful",
    "zero_copy",
    "rested",
)
"""The most telling come first, in case time runs out."""


def write_device_report(
    file: Path, named: Sequence[models.Model], device: str | None, rounds: int, *, quick: bool
) -> Report:
    rest_seconds = 5 if quick else _REST_SECONDS
    methods = {
        "plain": Method("Switch in plain OpenVINO", "load"),
        "unloading": Method("Switch by unloading", "load"),
        "parking": Method("Switch by parking", "wake"),
        "rested": Method(
            f"Switch by parking, after {rest_seconds} s", "wake", "auto", rest_seconds
        ),
        # Only the stateful engine can import without a copy, so it is timed both ways.
        "stateful": Method("Switch with a copy, stateful", "load", "stateful"),
        "zero_copy": Method("Switch without a copy, stateful", "load without a copy", "stateful"),
    }
    with _scratch_folder() as scratch:
        return _Run(file, scratch, methods, rounds).run(named, device)


class _Run:
    """Writes the report after each step, so that even a crash of the machine leaves one."""

    _bed: Testbed

    def __init__(self, file: Path, scratch: Path, methods: dict[str, Method], rounds: int) -> None:
        self._file, self._scratch, self._methods, self._rounds = file, scratch, methods, rounds
        self._began = time.monotonic()
        self._report = Report(machine=hardware.describe_machine())
        self._scrubber = Scrubber()
        self._scrubber.hide_folder(scratch)

    def run(self, named: Sequence[models.Model], device: str | None) -> Report:
        self._save()
        prepare = functools.partial(self._prepare, named, device)
        if self._attempt("device and models", _PREPARING_SECONDS, prepare):
            steps = [step for step in _ORDER if not _why_not_applicable(step, self._bed.device)]
            for done, step in enumerate(steps):
                self._take_step(step, steps_left=len(steps) - done)
        self._report.is_finished = True
        self._save()
        return self._report

    def _prepare(self, named: Sequence[models.Model], wanted: str | None) -> None:
        report, scrubber, devices = self._report, self._scrubber, hardware.probe_devices()
        report.other_devices = [each.describe() for each in devices]
        device = hardware.choose_device(devices, wanted)
        report.device = report.other_devices.pop(devices.index(device))
        report.self_tests = self_tests.not_yet_run(device)
        for name, method in self._methods.items():
            case = report.cases[name] = Case(title=method.title, intended_way=method.way)
            case.not_run_because = _why_not_applicable(name, device) or case.not_run_because
        chosen = named or [models.default_model(device, self._scratch)]
        for folder in (model.facts.folder for model in chosen):
            if not folder.is_relative_to(self._scratch):
                scrubber.hide_folder(folder)
                scrubber.hide_name(folder.name)
        pair = models.pair_of(chosen, device, self._scratch)
        report.models = {name: model.describe() for name, model in pair.items()}
        free = device.own_memory or psutil.virtual_memory().available
        report.competition = _competition(sum(m.facts.weight_bytes for m in pair.values()), free)
        self._bed = Testbed(device, pair, self._scratch, report, scrubber)

    def _take_step(self, step: str, steps_left: int) -> None:
        seconds_left = self._began + _BUDGET_SECONDS - time.monotonic()
        share, limit = time_for_step(seconds_left, steps_left)
        method = self._methods.get(step)
        rest_seconds = method.rest_seconds if method else 0
        if limit < _MIN_STEP_SECONDS + 1.5 * rest_seconds:
            return
        rounds = Rounds(1 if rest_seconds else self._rounds, time.monotonic() + share)
        if method is None:
            engine = "paged" if step == _PAGED_TESTS else "stateful"
            self._attempt(step, limit, lambda: self_tests.run_self_tests(self._bed, step, engine))
            return
        self._report.cases[step].not_run_because = None
        if step == "plain":
            self._attempt(step, limit, lambda: time_plain_switches(self._bed, rounds))
        else:
            self._attempt(step, limit, lambda: time_switches(self._bed, step, method, rounds))

    def _attempt(self, step: str, seconds: float, work: Callable[[], None]) -> bool:
        announce(f"{step} ({time.monotonic() - self._began:.0f} s into the run)")
        # It stays in the file if the step takes the whole machine down.
        self._report.failures[step] = "the run ended during it"
        self._save()
        try:
            run_within(seconds, work)
            del self._report.failures[step]
        except Exception as error:
            cause = (
                str(error) if isinstance(error, OvswapError) else f"{type(error).__name__}: {error}"
            )
            self._report.failures[step] = self._scrubber.scrub(cause)
        return step not in self._report.failures

    def _save(self) -> None:
        self._report.seconds = round(time.monotonic() - self._began)
        try:
            with self._file.open("w", encoding="utf-8") as file:
                print(self._report.as_json(), file=file, flush=True)
                os.fsync(file.fileno())
        except OSError as error:
            remedy = "name another file with --output"
            raise ConfigError(f"cannot write {self._file}: {error.strerror}; {remedy}") from None


def _why_not_applicable(step: str, device: hardware.ProbedDevice) -> str | None:
    if step in ("stateful", "zero_copy"):
        return device.why_no_zero_copy
    if step == "rested" and device.kind == "CPU":
        return "no driver pages a CPU's model out"
    if step in (_PAGED_TESTS, _STATEFUL_TESTS):
        return self_tests.why_not_applicable(step, device)
    return None


def _competition(weight_bytes: int, free_bytes: int) -> str:
    """Making a shortage on purpose would push the owner's own programs into the page file."""
    if weight_bytes > free_bytes:
        return "The models competed for memory, since their weights exceed what was free."
    return "The models were not made to compete for memory: their weights fit in what was free."


@contextlib.contextmanager
def _scratch_folder() -> Iterator[Path]:
    """For all that the run's processes write. It is in the cache, which is on a real disk."""
    names = "SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK"
    signals = [getattr(signal, name) for name in names if hasattr(signal, name)]
    handlers = {number: signal.getsignal(number) for number in signals}

    def protect_cleaning_up() -> None:
        for number in signals:
            signal.signal(number, signal.SIG_IGN)

    def interrupt(*_: object) -> None:
        protect_cleaning_up()
        raise KeyboardInterrupt

    home.cache_folder().mkdir(parents=True, exist_ok=True)
    scratch = tempfile.mkdtemp(prefix="bench-", dir=home.cache_folder())
    try:
        for number, handler in handlers.items():
            if handler is not signal.SIG_IGN:  # As under nohup.
                signal.signal(number, interrupt)
        os.environ.update(TMPDIR=scratch, TEMP=scratch, TMP=scratch, PYTHONUTF8="1")
        for variable in ZERO_COPY_VARIABLE, "OVSWAP_GRPC_LISTEN":  # They are for the real server.
            os.environ.pop(variable, None)
        yield Path(scratch)
    finally:
        protect_cleaning_up()
        kill_descendants()
        host.delete_tree(Path(scratch))
        for number, handler in handlers.items():
            signal.signal(number, handler)
