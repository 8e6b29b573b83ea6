"""What a handler that changes nothing adds to a request."""

import statistics
import time
from collections.abc import Iterator

from ovswap.bench.figures import Figure
from ovswap.bench.server import serving
from ovswap.bench.suites.setting import Setting, announce
from ovswap.bench.suites.tensors import build_samples

_HANDLER = """
def preprocess(body, model):
    return {"features": body["instances"]}

def postprocess(outputs, body, model):
    return {"predictions": outputs["scores"]}
"""


def handlers(setting: Setting) -> Iterator[Figure]:
    announce("a handler")
    build_samples("small", folder := setting.scratch / "handled", 1)
    (file := folder / "handler.py").write_text(_HANDLER)
    model = {"path": folder / "small-0"}
    models = {"handled": {**model, "handler": file}, "plain": model}
    times: dict[str, list[float]] = {name: [] for name in models}
    with serving({"models": models}, setting.scratch) as server:
        for name in list(models) * setting.count(500):
            began = time.perf_counter()
            server.call(f"/v1/models/{name}:predict", {"instances": [[0.5] * 128]})
            times[name].append(1000 * (time.perf_counter() - began))
    handled, plain = map(statistics.median, times.values())
    note = f"A request without one takes {plain:.2f} ms."
    yield Figure("A handler's added time", "ms", [handled - plain], "limit", 1, note=note)
