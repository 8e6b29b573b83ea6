"""The compile properties and the warm-up job of every text engine, with or without GenAI."""

from typing import Any

from ovswap.protocol.loading import Load
from ovswap.protocol.text import Generate, Sampling


def device_properties(order: Load) -> dict[str, Any]:
    # Unbounded, the CPU plugin's cache keeps a kernel for every prompt length it has seen.
    defaults = {"CPU_RUNTIME_CACHE_CAPACITY": 100} if order.device == "CPU" else {}
    return defaults | order.properties


def warm_up_generation(*, thorough: bool, vision: bool) -> Generate:
    # A longer prompt also builds the kernels that the first real one would wait for.
    length, tokens = (40, 2) if thorough else (1, 1)
    return Generate(
        prompt=list(range(1, length + 1)),
        text="a " * length if vision else None,
        sampling=Sampling(max_tokens=tokens, ignore_eos=True),
    )
