"""Switches without parking, as on a GPU."""

import contextlib
import time
from collections.abc import Iterator

from ovswap.bench.baselines import (
    ROUTER,
    baseline,
    has_native,
    llama_router,
    native_switch,
    router_switch,
)
from ovswap.bench.figures import Figure
from ovswap.bench.server import serving
from ovswap.bench.setting import Setting, announce
from ovswap.bench.suites.reloading import application
from ovswap.bench.workloads import fresh_prompt

_PAUSE_SECONDS = 2.5
"""For the next spare worker to start."""


def unloading(setting: Setting) -> Iterator[Figure]:
    """The differences are small beside a machine's drift, so the sides take turns."""
    announce("switches without parking")
    models = {"first": {"path": setting.first}, "second": {"path": setting.second}}
    switches, reloads, natives, routed = [], [], [], []
    with contextlib.ExitStack() as stack:
        config = {"parking": False, "maxResident": 1, "models": models}
        own_home = {"OVSWAP_HOME": str(setting.scratch / "other-home")}  # The names are the same.
        server = stack.enter_context(serving(config, setting.scratch, own_home))
        app = stack.enter_context(application(setting, "--parking", "false"))
        native = stack.enter_context(baseline("native", setting.scratch)) if has_native() else None
        router = stack.enter_context(llama_router(setting)) if setting.llama else None
        for _ in range(setting.rounds + 1):  # The first round fills the compile caches.
            time.sleep(_PAUSE_SECONDS)
            switches.append(server.first_token("first", fresh_prompt()))
            server.generate("second", fresh_prompt())
            time.sleep(_PAUSE_SECONDS)
            if native:
                times = native_switch(native, setting.first, fresh_prompt(), setting.scratch)
                natives.append(times["first_token"])
                # It alternates as ovswap does; memory that has just been freed is quicker to fill.
                native_switch(native, setting.second, fresh_prompt(), setting.scratch)
                time.sleep(_PAUSE_SECONDS)
            if router:
                routed.append(router_switch(router))
            reloads.append(app.switch("first"))
            app.switch("second")
    yield Figure("Switch without parking", "s", switches[1:], "cost", 1, "native", natives[1:])
    if routed:
        yield Figure("Switch without parking", "s", switches[1:], "faster", 4, ROUTER, routed[1:])
    yield Figure("Reload without parking", "s", reloads[1:], "cost", 1, "native", natives[1:])
