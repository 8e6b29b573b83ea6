"""One engine for each way of running a model."""

from collections.abc import Callable

from ovswap.protocol import EngineName, Load
from ovswap.worker.engines.base import Engine
from ovswap.worker.engines.batched import BatchedEngine
from ovswap.worker.engines.stateful import StatefulEngine

_ENGINES: dict[EngineName, Callable[[Load], Engine]] = {
    "batched": BatchedEngine,
    "stateful": StatefulEngine,
}


def build_engine(order: Load) -> Engine:
    return _ENGINES[order.engine](order)
