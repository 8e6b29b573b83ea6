"""Two copies of the first model take turns, with pauses that the server can use."""

import random
import shutil
import statistics
import time
from collections.abc import Iterator, Sequence

from ovswap.bench.figures import Figure
from ovswap.bench.server import Server, serving
from ovswap.bench.suites.setting import Setting, announce, fresh_prompt
from ovswap.bench.suites.switching import native_switches

_LEARNING_ROUNDS = 5
_PAUSE_SECONDS = 15
TWINS = "twin0", "twin1"


def ahead(setting: Setting) -> Iterator[Figure]:
    twin = shutil.copytree(setting.first, setting.scratch / "twin")
    try:
        paths = dict(zip(TWINS, (setting.first, twin), strict=True))
        models = {name: {"path": path} for name, path in paths.items()}
        config = {"parking": False, "maxResident": 1, "models": models}
        native = native_switches(setting, {n: (path, fresh_prompt) for n, path in paths.items()})
        natives = [each["first_token"] for samples in native.values() for each in samples]

        announce("turns without parking")
        with serving({**config, "loadAhead": True}, setting.scratch) as server:
            waits = waits_after_learning(server, setting.rounds, _PAUSE_SECONDS)
        yield Figure("Taking turns without parking", "s", waits, "faster", 10, "native", natives)

        announce("a random order without parking")
        order, means = random.choices(TWINS, k=setting.count(30)), []
        for is_on in True, False:
            with serving({**config, "loadAhead": is_on}, setting.scratch) as server:
                means.append([statistics.fmean(_waits(server, order, _PAUSE_SECONDS))])
        measure = "A random order, mean wait"
        yield Figure(measure, "s", means[0], "cost", 1.05, "loadAhead: false", means[1])
    finally:
        shutil.rmtree(twin)


def waits_after_learning(server: Server, rounds: int, pause: float) -> list[float]:
    return _waits(server, TWINS * (_LEARNING_ROUNDS + rounds), pause)[2 * _LEARNING_ROUNDS :]


def _waits(server: Server, order: Sequence[str], pause: float) -> list[float]:
    waits = []
    for name in order:
        time.sleep(pause)
        waits.append(server.first_token(name, fresh_prompt()))
    return waits
