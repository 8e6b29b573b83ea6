"""An application that switches models by rewriting an OVMS config and asking for a reload."""

import contextlib
import json
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from ovswap.bench.baselines import native_switches
from ovswap.bench.figures import MB, Figure
from ovswap.bench.ports import free_port
from ovswap.bench.server import Server, started
from ovswap.bench.setting import Setting, announce
from ovswap.bench.workloads import fresh_prompt
from ovswap.config.ovms.graph_files import GRAPH_FILE, graph_from_options, graph_text
from ovswap.config.ovms.graph_schema import CALCULATORS
from ovswap.errors import OvswapError
from ovswap.system import host

NAMES = ("first", "second")


class Application:
    """Owns a server's config.json, which lists one model at a time."""

    def __init__(self, server: Server, config: Path) -> None:
        self.server = server
        self._config = config

    def switch(self, name: str) -> float:
        """Seconds until the reload is answered."""
        began = time.perf_counter()
        entries = [{"name": name, "base_path": name}]
        self._config.write_text(
            json.dumps({"model_config_list": [], "mediapipe_config_list": entries})
        )
        self.server.request("/v1/config/reload", {})
        return time.perf_counter() - began

    def failed_switches(self, count: int) -> int:
        """Alternate `count` times, generating a token in every fifth pair of switches."""
        failures = 0
        for number in range(count):
            name = NAMES[number % 2]
            try:
                self.switch(name)
                failures += self.server.models()[name]["state"] != "resident"
                if number // 2 % 5 == 0:
                    self.server.generate(name, "The same prompt")
            except (OvswapError, OSError):
                failures += 1
        return failures


@contextlib.contextmanager
def application(setting: Setting, *flags: str) -> Iterator[Application]:
    """Start a server by OVMS's command line. Its graphs ask for a GPU, as a laptop's would."""
    for name, folder in zip(NAMES, (setting.first, setting.second), strict=True):
        options = {
            "models_path": str(folder),
            "device": "GPU",
            "cache_size": 2,
            "enable_prefix_caching": False,
        }
        (setting.scratch / name).mkdir(exist_ok=True)
        graph = graph_text(graph_from_options(CALCULATORS[0], options, folder))
        (setting.scratch / name / GRAPH_FILE).write_text(graph, encoding="utf-8")
    config, port = setting.scratch / "config.json", free_port()
    config.write_text('{"model_config_list": []}')
    arguments = ["--rest_port", str(port), "--rest_bind_address", "127.0.0.1", "--device", "CPU"]
    arguments += ["--config_path", str(config), "--file_system_poll_wait_seconds", "0", *flags]
    with started(arguments, port, setting.scratch) as server:
        yield Application(server, config)


def reloading(setting: Setting) -> Iterator[Figure]:
    cases = {"first": (setting.first, fresh_prompt), "second": (setting.second, fresh_prompt)}
    native = native_switches(setting, cases)
    announce("switches by reload")
    with application(setting) as app:
        reloads: dict[str, list[float]] = {name: [] for name in NAMES}
        totals: dict[str, list[float]] = {name: [] for name in NAMES}
        for name in (setting.rounds * 2 + 1) * NAMES:
            reloads[name].append(app.switch(name))
            totals[name].append(reloads[name][-1] + app.server.first_token(name, fresh_prompt()))
            time.sleep(0.3)
        for name in NAMES:
            loads = [each["loaded"] for each in native[name]]
            measure = f"Reload to the {name} model"
            yield Figure(measure, "s", reloads[name][1:], "cost", 1, "native load", loads)
            first_tokens = [each["first_token"] for each in native[name]]
            measure = f"Reload and first token, {name} model"
            yield Figure(measure, "s", totals[name][1:], "faster", 10, "native", first_tokens)
        count = setting.count(1000)
        announce(f"{count} switches by reload")
        failures = app.failed_switches(count // 10 // 2 * 2)
        before = _usage(app.server)
        failures += app.failed_switches(count // 2 * 2)
        memory, descriptors, disk = (b - a for a, b in zip(before, _usage(app.server), strict=True))
    yield Figure(f"Failures in {count} reloads", "", [failures], "limit", 0)
    yield Figure("Their growth in memory", "MB", [memory / MB], "limit", 5)
    yield Figure("Their growth in descriptors", "", [descriptors], "limit", 0)
    yield Figure("Their growth on disk", "MB", [disk / MB], "limit", 5)


def _usage(server: Server) -> tuple[int, int, int]:
    """The private bytes, descriptors and disk bytes of the front and its children."""
    time.sleep(3)  # Lets idle work finish, so that both readings find the same state.
    front = psutil.Process(server.process.pid)
    family = [front, *front.children(recursive=True)]
    return (
        sum(host.private_bytes(each.pid) for each in family),
        sum(host.open_handles(each.pid) for each in family),
        server.request("/api/models")["disk_bytes"],
    )
