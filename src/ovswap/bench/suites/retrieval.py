"""Embeddings and reranking, alone and in a loop with a chat model."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ovswap.bench.baselines import baseline
from ovswap.bench.figures import Figure
from ovswap.bench.samples import pulled
from ovswap.bench.server import Server, serving
from ovswap.bench.setting import Setting, announce
from ovswap.bench.workloads import fresh_question, words

_CLIENTS, _PASSAGES, _PASSAGE_WORDS = 8, 16, 195
_BATCH_SIZES = (1, 2, 4, 8, 16, 32)


def retrieval(setting: Setting) -> Iterator[Figure]:
    encoders = {"embeddings": pulled("embed"), "rerank": pulled("rerank")}
    models = {name: {"path": path} for name, path in {**encoders, "chat": setting.second}.items()}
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
        for task, folder in encoders.items():
            yield _throughput(unlimited, task, folder, setting)


def _passages() -> list[str]:
    return [words(_PASSAGE_WORDS) for _ in range(_PASSAGES)]


def _encode(server: Server, task: str, query: str, passages: list[str]) -> None:
    body = {"input": passages, "encoding_format": "base64", "query": query, "documents": passages}
    server.request(f"/v1/{task}", {"model": task, **body})


def _loop_seconds(server: Server) -> float:
    query, began = words(6), time.perf_counter()
    _encode(server, "embeddings", query, [query])
    _encode(server, "rerank", query, _passages())
    server.generate("chat", fresh_question(), tokens=64)
    return time.perf_counter() - began


def _throughput(server: Server, task: str, folder: Path, setting: Setting) -> Figure:
    announce(f"{task} throughput")
    with baseline("encoder", setting.scratch) as genai, ThreadPoolExecutor(_CLIENTS) as clients:

        def genai_rate(batch_size: int, requests: int) -> float:
            texts = [passage for _ in range(requests) for passage in _passages()]
            seconds: float = genai.run("encode", query=words(6), texts=texts, batch_size=batch_size)
            return len(texts) / seconds

        genai.run("load", folder=folder, task=task)
        best = max(_BATCH_SIZES, key=lambda size: max(genai_rate(size, 2) for _ in range(2)))
        ours, theirs = [], []
        for _ in range(setting.rounds * 2):
            theirs.append(genai_rate(best, _CLIENTS))
            began = time.perf_counter()
            list(
                clients.map(lambda _: _encode(server, task, words(6), _passages()), range(_CLIENTS))
            )
            ours.append(_CLIENTS * _PASSAGES / (time.perf_counter() - began))
    measure = f"Throughput, {task}"
    return Figure(measure, "passages/s", ours, "rate", 0.9, f"GenAI, batches of {best}", theirs)
