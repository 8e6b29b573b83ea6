"""The front's background work, counted while there is nothing to do."""

import asyncio
from collections import Counter

from ovswap.config.spec import Policy
from ovswap.runtime import maintenance
from ovswap.runtime.dispatcher import Dispatcher
from ovswap.runtime.planning.machine import Device, Machine


def test_an_idle_front_sleeps_until_something_happens(tmp_path, monkeypatch):
    monkeypatch.setenv("OVSWAP_HOME", str(tmp_path))
    monkeypatch.setattr(maintenance, "_TICK_SECONDS", 0.001)
    monkeypatch.setattr(maintenance, "_IDLE_SECONDS", 600)
    monkeypatch.setattr("ovswap.runtime.dispatcher.is_short_of_memory", lambda: False)

    async def scenario():
        dispatcher, calls = Dispatcher(Policy()), Counter()
        dispatcher.supervisor.spares.replenish = lambda: None
        dispatcher.supervisor.watch = lambda: calls.update(["watch"])
        task = asyncio.create_task(maintenance.run_maintenance(dispatcher, None))
        for watches in 1, 2:
            async with asyncio.timeout(30):
                while calls["watch"] < watches:  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
            await asyncio.sleep(0.2)
            assert calls["watch"] == watches
            dispatcher.configure(Policy(), Machine((Device("CPU", "CPU"),)), {})
        task.cancel()
        await dispatcher.close()

    asyncio.run(scenario())
