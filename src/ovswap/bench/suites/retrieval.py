"""Embed, rerank and chat in a loop, with room for one model and with room for all three."""

import time
from collections.abc import Iterator

from ovswap.bench.figures import Figure
from ovswap.bench.samples import pulled
from ovswap.bench.server import Server, serving
from ovswap.bench.setting import Setting, announce
from ovswap.bench.workloads import fresh_question, words

_PASSAGES, _PASSAGE_WORDS = 16, 195


def retrieval(setting: Setting) -> Iterator[Figure]:
    folders = {"embed": pulled("embed"), "rerank": pulled("rerank"), "chat": setting.second}
    models = {name: {"path": folder} for name, folder in folders.items()}
    with (
        serving({"models": models}, setting.scratch) as unlimited,
        serving({"models": models, "maxResident": 1}, setting.scratch) as limited,
    ):
        announce("a retrieval loop")
        for server in unlimited, limited, limited:
            _loop_seconds(server)
        time.sleep(3)  # The first spills.
        rounds = range(setting.rounds * 2)
        pairs = [(_loop_seconds(limited), _loop_seconds(unlimited)) for _ in rounds]
    swapped, resident = zip(*pairs, strict=True)
    measure = "Retrieval loop, room for one"
    yield Figure(measure, "s", swapped, "cost", 1.15, "all resident", resident)


def _loop_seconds(server: Server) -> float:
    query, passages = words(6), [words(_PASSAGE_WORDS) for _ in range(_PASSAGES)]
    embedding = {"model": "embed", "input": [query], "encoding_format": "base64"}
    began = time.perf_counter()
    server.request("/v1/embeddings", embedding)
    server.request("/v1/rerank", {"model": "rerank", "query": query, "documents": passages})
    server.generate("chat", fresh_question(), tokens=64)
    return time.perf_counter() - began
