"""Three classifiers under eight clients, beside transformers' pipeline in a KServe wrapper."""

import http.client
import json
import random
import time
from collections.abc import Callable, Iterator

from ovswap.bench.figures import Figure
from ovswap.bench.samples import CLASSIFIERS, pulled
from ovswap.bench.server import serving
from ovswap.bench.setting import Setting, announce
from ovswap.bench.throughput import Client, kserve_wrapper, throughput
from ovswap.bench.workloads import picture, words
from ovswap.errors import OvswapError

_CLIENTS = 8
_PICTURES = 32


def classifiers(setting: Setting) -> Iterator[Figure]:
    pictures = [{"b64": picture("JPEG")} for _ in range(_PICTURES)]  # Nothing caches an answer.
    for name, source in CLASSIFIERS.items():
        announce(source)
        instance = (lambda: random.choice(pictures)) if name == "pictures" else _sentence
        with (
            serving({"models": {"classifier": {"path": pulled(name)}}}, setting.scratch) as server,
            kserve_wrapper("kserve_pipeline", source, setting.scratch, needs=("torch",)) as wrapper,
        ):
            server.change("load", "classifier")
            time.sleep(3)  # The spare worker starts.
            ours, wrapped = [], []
            for _ in range(setting.rounds):
                ours.append(_rate(server.port, instance))
                wrapped += [_rate(wrapper[0], instance)] if wrapper else []
        yield Figure(f"Classifying, {name}", "a second", ours, "rate", 1.5, "kserve.Model", wrapped)


def _sentence() -> object:
    return f"{words(random.randint(5, 40))}."


def _rate(port: int, instance: Callable[[], object]) -> float:
    return throughput([_client(port, instance) for _ in range(_CLIENTS)])[0]


def _client(port: int, instance: Callable[[], object]) -> Client:
    connection = http.client.HTTPConnection("127.0.0.1", port)
    headers = {"Content-Type": "application/json"}

    def predict() -> None:
        body = json.dumps({"instances": [instance()]}).encode()
        connection.request("POST", "/v1/models/classifier:predict", body, headers)
        reply = connection.getresponse()
        if b"predictions" not in (content := reply.read()) or reply.status != 200:
            raise OvswapError(f"a prediction failed: {content[:300]!r}")

    return predict
