"""Say, before a download, whether a model will fit the disk and the memory."""

import shutil
from pathlib import Path

from ovswap.config.quantities import format_size
from ovswap.config.spec import WeightFormat
from ovswap.errors import StoreError
from ovswap.store.files import folder_bytes
from ovswap.store.hub import HubModel
from ovswap.store.progress import print_status
from ovswap.system.memory import default_budget

BYTES_PER_PARAMETER = {"int4": 0.6, "int4-cw": 0.6, "int8": 1.0, "fp16": 2.0, "fp32": 4.0}
_OVERHEAD_BYTES = 400 << 20
"""A worker's process, and the smallest useful KV cache."""


def check_fit(
    model: HubModel, weights: WeightFormat | None, at: Path, use: str, *, is_cached: bool = False
) -> None:
    """`weights` is None for a model that keeps its own. `at` holds what is downloaded so far.
    `use` is a sentence on what it will serve."""
    if not (whole := model.download_bytes):
        print_status(f"{model.id}: the hub does not give its size, so it may not fit. {use}")
        return
    download = 0 if is_cached else whole
    parameters = sum(model.parameters.values()) or whole / 2
    stored = int(parameters * BYTES_PER_PARAMETER[weights]) if weights else whole
    peak = download + stored if weights or model.is_gguf else download
    if peak - folder_bytes(at) > (free := shutil.disk_usage(at).free):
        raise StoreError(
            f"{model.id} needs {format_size(peak)} of disk while it is pulled, and {at} has "
            f"{format_size(free)} free"
        )
    memory, budget = stored * 11 // 10 + _OVERHEAD_BYTES, default_budget()
    outcome = "fits" if memory <= budget else "will NOT fit"
    print_status(
        f"{model.id}: {format_size(download)} to download. It needs about {format_size(memory)} of "
        f"memory, which {outcome} this machine's default budget of {format_size(budget)}. {use}"
    )
    if memory > budget:
        print_status(
            "Choose a smaller model or int4 weights, or serve it with a larger --memory-budget"
        )
