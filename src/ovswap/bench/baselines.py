"""The processes that run the baselines; see programs/baselines.py."""

import contextlib
import importlib.util
import json
import subprocess
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil

from ovswap.bench.ports import free_port
from ovswap.bench.server import Server, started
from ovswap.bench.setting import Setting, announce
from ovswap.bench.workloads import Prompt, fresh_prompt
from ovswap.errors import OvswapError
from ovswap.system import children, host

ROUTER = "llama.cpp's router"
QUICK_START = ("--ctx-size", "8192", "--no-warmup")


def has_native() -> bool:
    return importlib.util.find_spec("optimum") is not None


class Baseline:
    """A running baseline program, whose methods are called over its pipes."""

    def __init__(self, process: subprocess.Popen[str], log: Path) -> None:
        self.process = process
        self._log = log

    def run(self, method: str, **arguments: object) -> Any:
        assert self.process.stdin and self.process.stdout
        print(json.dumps([method, arguments], default=str), file=self.process.stdin, flush=True)
        if not (answer := self.process.stdout.readline()):
            ending = host.describe_exit(self.process.wait())
            last_lines = self._log.read_text("utf-8", errors="replace").splitlines()[-20:]
            raise OvswapError("\n".join([f"the baseline {ending}:", *last_lines]))
        return json.loads(answer)


@contextlib.contextmanager
def baseline(kind: str, scratch: Path) -> Iterator[Baseline]:
    """Start one, and wait for its imports, since no figure includes those."""
    log = scratch / f"baseline-{kind}.log"
    with (
        log.open("w") as errors,
        subprocess.Popen(
            children.command("ovswap.bench.programs.baselines", kind),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            env=children.environment(),
            text=True,
        ) as process,
    ):
        try:
            host.adopt(process.pid)
            running = Baseline(process, log)
            running.run("ready")
            yield running
        finally:
            process.kill()


def native_switch(
    native: Baseline, folder: Path, prompt: Prompt, scratch: Path
) -> dict[str, float]:
    """Seconds to `loaded` and to `first_token`."""
    cache = scratch / "native-cache" / str(abs(hash(folder)))
    seconds: dict[str, float] = native.run("switch", folder=folder, cache=cache, prompt=prompt)
    return seconds


def native_switches(
    setting: Setting, cases: Mapping[str, tuple[Path, Callable[[], Prompt]]]
) -> dict[str, list[dict[str, float]]]:
    """Time each case in turn, with a warm compile cache. Empty without the convert extra."""
    samples: dict[str, list[dict[str, float]]] = {name: [] for name in cases}
    if has_native():
        announce("native switches")
        with baseline("native", setting.scratch) as native:
            for folder in {folder for folder, _ in cases.values()}:
                native_switch(native, folder, fresh_prompt(), setting.scratch)
            for name in setting.rounds * list(cases):
                folder, make_prompt = cases[name]
                samples[name].append(native_switch(native, folder, make_prompt(), setting.scratch))
    return samples


def llama_server(setting: Setting, *flags: str) -> contextlib.AbstractContextManager[Server]:
    assert setting.llama
    return _llama(setting, "--model", str(setting.llama.model), *flags)


def llama_router(setting: Setting) -> contextlib.AbstractContextManager[Server]:
    """It serves `first` and `second`, with room for one."""
    assert setting.llama
    files = {"first": setting.llama.model, "second": setting.llama.second_model}
    presets = setting.scratch / "llama-models.ini"
    sections = (f"[{name}]\nmodel = {file.resolve()}\n" for name, file in files.items())
    presets.write_text("".join(sections), encoding="utf-8")
    return _llama(setting, "--models-preset", str(presets), "--models-max", "1", *QUICK_START)


def router_switch(router: Server) -> float:
    """Seconds from the second model to the first one's first token."""
    router.generate("second", fresh_prompt())
    return router.first_token("first", fresh_prompt())


def _llama(setting: Setting, *flags: str) -> contextlib.AbstractContextManager[Server]:
    """With a thread for each core, as OpenVINO has."""
    assert setting.llama
    port, threads = free_port(), psutil.cpu_count(logical=False)
    arguments = ["--port", str(port), "--threads", str(threads), *flags]
    arguments += ["--cache-ram", "0"]  # It would copy each finished conversation aside.
    return started(arguments, port, setting.scratch, program=[str(setting.llama.program)])
