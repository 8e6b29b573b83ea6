"""What a pipeline needs on disk while it is being built."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from ovswap.protocol.loading import Load
from ovswap.system import host
from ovswap.system.private_files import UNFINISHED, make_private_folder
from ovswap.worker.cache_files.disk_budget import DISK_BUDGET
from ovswap.worker.cache_files.tokenizer_ir import folder_with_tokenizer
from ovswap.worker.failures import is_crowded_out


@contextlib.contextmanager
def pipeline_files(order: Load) -> Iterator[Load]:
    """The order with a compile cache and a tokenizer IR, both valid until the `with` ends."""
    with compile_cache(order) as cached, folder_with_tokenizer(order) as path:
        yield msgspec.structs.replace(cached, path=path)


@contextlib.contextmanager
def compile_cache(order: Load) -> Iterator[Load]:
    """The order with a CACHE_DIR until the `with` ends, if it uses one and there is disk space.

    OpenVINO writes its blobs in place, so a first load gets a temporary folder that is renamed once
    it has succeeded. The front counts what is there when the load ends.
    """
    if not (order.storage and order.uses_compile_cache):
        yield order
        return
    folder = Path(order.storage.compiled, "pipeline")
    with contextlib.ExitStack() as stack:
        cache = None
        with contextlib.suppress(OSError):  # Without a cache, loads are only slower.
            if blobs := list(folder.glob("*")):
                for blob in blobs:
                    os.utime(blob)
                cache = folder
            elif stack.enter_context(DISK_BUDGET.reserve(order.storage.blob_bytes)):
                make_private_folder(folder.parent)
                (temporary := folder.with_name(f"{os.getpid()}{UNFINISHED}")).mkdir(exist_ok=True)
                cache = temporary
        if not cache:
            yield order
            return
        properties = order.properties | {"CACHE_DIR": str(cache)}
        try:
            yield msgspec.structs.replace(order, properties=properties)
        except BaseException as error:
            if cache != folder or not is_crowded_out(order, error):  # The cache may be what failed.
                host.delete_tree(cache)
            raise
        if cache != folder:
            with contextlib.suppress(OSError):
                host.delete_tree(folder)
                cache.rename(folder)
                for blob in folder.iterdir():
                    DISK_BUDGET.note_change(blob)
