"""Parking on a device, on any system, with the CPU plugin registered under a second name."""

import json
import sys

import pytest
from support import faults
from support.server import ONLY_ON_REQUEST, eventually

SECOND_DEVICE = """
import os, sys
if {"ovswap.worker", "ovswap.programs.devices"} & set(sys.orig_argv):
    import glob
    import openvino as ov
    (plugin,) = glob.glob(os.path.join(ov.__path__[0], "libs", "*intel_cpu_plugin.*"))
    class Core(ov.Core):
        def __init__(self):
            super().__init__()
            self.register_plugin(plugin, "VCPU")
    ov.Core = Core
if "serve" in sys.orig_argv:
    from ovswap.runtime.planning import planner
    from ovswap.scheduler import wake_judge
    planner._MIN_DEVICE_LOAD_SECONDS = wake_judge.MAX_SLOWDOWN = 100  # Timing is not tested here.
    from ovswap.system import host
    real = host.spare_commit_bytes
    is_full = lambda: os.path.exists(os.path.join(os.environ["OVSWAP_HOME"], "no commit"))
    host.spare_commit_bytes = lambda: 0 if is_full() else real()
"""


@pytest.fixture
def start(serve, home, tiny_chat, other_tiny_chat):
    def start(**settings):
        models = {"a": {"path": tiny_chat}, "b": {"path": other_tiny_chat}}
        models = {n: {**each, "device": "VCPU", "engine": "stateful"} for n, each in models.items()}
        config = {"maxResident": 1, "models": models, **ONLY_ON_REQUEST, **settings}
        return serve(config=config, environment=faults.injected(home, SECOND_DEVICE))

    return start


def test_workers_stay_alive_until_the_commit_limit_is_near(start, home):
    server = start(parkDevices=True)
    replies = [server.say(name) for name in "ab"]
    worker = server.models()["a"]["pid"]
    assert server.states() == {"a": "parked", "b": "resident"} and replies[0] != replies[1]
    assert server.say("a") == replies[0] and server.models()["a"]["pid"] == worker
    (home / "no commit").touch()
    eventually(lambda: server.states() == {"a": "resident", "b": "cold"})
    assert "b: unloading (the system is near its commit limit)" in server.log
    assert server.say("b") == replies[1]  # From its blob, through a read-only mapping.
    assert server.states() == {"a": "cold", "b": "resident"}
    assert "compile cache was not usable" not in server.log


def test_only_windows_parks_devices_by_default(start):
    server = start()
    for name in "ab":
        server.say(name)
    assert server.states()["a"] == ("parked" if sys.platform == "win32" else "cold")


def test_a_reload_that_turns_parking_off_ends_the_parked_workers(start):
    server = start(parkDevices=True)
    replies = [server.say(name) for name in "ab"]
    config = json.loads(server.config_file.read_bytes())
    server.write_config(config | {"parkDevices": False})
    server.http.post("/v1/config/reload").raise_for_status()
    eventually(lambda: "parked" not in server.states().values(), 10)
    assert [server.say(name) for name in "ab"] == replies
