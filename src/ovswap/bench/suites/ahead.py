"""Two copies of the first model take turns, with pauses that the server can use."""

import shutil
import time
from collections.abc import Iterator

from ovswap.bench.baselines import native_switches
from ovswap.bench.figures import Figure
from ovswap.bench.server import Server, serving
from ovswap.bench.setting import Setting, announce
from ovswap.bench.workloads import fresh_prompt

_LEARNING_ROUNDS = 5
_PAUSE_SECONDS = 15
COPIES = "copy0", "copy1"


def ahead(setting: Setting) -> Iterator[Figure]:
    copy = shutil.copytree(setting.first, setting.scratch / "copy")
    try:
        paths = dict(zip(COPIES, (setting.first, copy), strict=True))
        models = {name: {"path": path} for name, path in paths.items()}
        config = {"parking": False, "maxResident": 1, "loadAhead": True, "models": models}
        native = native_switches(setting, {n: (path, fresh_prompt) for n, path in paths.items()})
        natives = [each["first_token"] for samples in native.values() for each in samples]

        announce("turns without parking")
        with serving(config, setting.scratch) as server:
            waits = waits_after_learning(server, setting.rounds, _PAUSE_SECONDS)
        yield Figure("Taking turns without parking", "s", waits, "faster", 10, "native", natives)
    finally:
        shutil.rmtree(copy)


def waits_after_learning(server: Server, rounds: int, pause: float) -> list[float]:
    """Times to the first token as the two take turns, once the server can predict that."""
    waits = []
    for name in COPIES * (_LEARNING_ROUNDS + rounds):
        time.sleep(pause)
        waits.append(server.first_token(name, fresh_prompt()))
    return waits[2 * _LEARNING_ROUNDS :]
