"""Embeddings and reranking, alone and in a loop with a chat model."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ovswap.bench.figures import Figure
from ovswap.bench.server import Server, serving
from ovswap.bench.suites.baselines import baseline
from ovswap.bench.suites.setting import Setting, announce, fresh_question, words
from ovswap.config.spec import ModelSpec
from ovswap.store.pulling import pull
from ovswap.store.repository import Repository

_MODELS = {
    "embeddings": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
}
_CLIENTS, _PASSAGES, _PASSAGE_WORDS = 8, 16, 195
_BATCH_SIZES = (1, 2, 4, 8, 16, 32)


def retrieval(setting: Setting) -> Iterator[Figure]:
    folders = {
        task: pull(ModelSpec(name=task, source=source), Repository.at(None))
        for task, source in _MODELS.items()
    }
    models = {
        name: {"path": folder} for name, folder in {**folders, "chat": setting.second}.items()
    }
    with (
        serving({"models": models}, setting.scratch) as roomy,
        serving({"models": models, "maxResident": 1}, setting.scratch) as cramped,
    ):
        announce("a retrieval loop")
        for server in roomy, cramped, cramped:
            _loop(server)
        time.sleep(3)  # The first spills.
        pairs = [(_loop(cramped), _loop(roomy)) for _ in range(setting.rounds * 2)]
        swapped, resident = zip(*pairs, strict=True)
        yield Figure(
            "Retrieval loop, room for one", "s", swapped, "cost", 1.15, "all resident", resident
        )
        for task, folder in folders.items():
            yield _throughput(roomy, task, folder, setting)


def _passages() -> list[str]:
    return [words(_PASSAGE_WORDS) for _ in range(_PASSAGES)]


def _ask(server: Server, task: str, query: str, passages: list[str]) -> None:
    body = {"input": passages, "encoding_format": "base64", "query": query, "documents": passages}
    server.call(f"/v1/{task}", {"model": task, **body})


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _loop(server: Server) -> float:
    query = words(6)
    return (
        _seconds(lambda: _ask(server, "embeddings", query, [query]))
        + _seconds(lambda: _ask(server, "rerank", query, _passages()))
        + _seconds(lambda: server.generate("chat", fresh_question(), tokens=64))
    )


def _throughput(server: Server, task: str, folder: Path, setting: Setting) -> Figure:
    announce(f"{task} throughput")
    count = _CLIENTS * _PASSAGES

    def client(_: int) -> None:
        _ask(server, task, words(6), _passages())

    with baseline("encoder", setting.scratch) as bare, ThreadPoolExecutor(_CLIENTS) as clients:

        def bare_rate(size: int, requests: int) -> float:
            texts = [passage for _ in range(requests) for passage in _passages()]
            seconds: float = bare.run("encode", query=words(6), texts=texts, batch_size=size)
            return len(texts) / seconds

        bare.run("load", folder=folder, task=task)
        best = max(_BATCH_SIZES, key=lambda size: max(bare_rate(size, 2) for _ in range(2)))
        ours, theirs = [], []
        for _ in range(setting.rounds * 2):
            theirs.append(bare_rate(best, _CLIENTS))
            ours.append(count / _seconds(lambda: list(clients.map(client, range(_CLIENTS)))))
    measure = f"Throughput, {task}"
    return Figure(measure, "passages/s", ours, "rate", 0.9, f"GenAI, batches of {best}", theirs)
