"""Keep a model from answering with weights that were changed after it loaded them."""

import contextlib
import glob
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from ovswap.model_files.tokenizer_files import tokenizer_folder
from ovswap.protocol.base import TENSOR_TASKS
from ovswap.protocol.loading import Load
from ovswap.system.writers import refuse_unfinished
from ovswap.worker.parking.base import REMAPPING

if sys.platform == "linux":
    from ovswap.worker.weights.leases import lease_mapped

WEIGHTS_CHANGED = "its weights were written to while it was using them"


class WeightGuard:
    """Watches one model's weight files, from the start of its load until it is unloaded.

    OpenVINO maps these files and reads them for as long as the model is loaded. On Linux, copying
    over one therefore changes the running model. Windows refuses to write to a mapped file.
    """

    def __init__(self, order: Load) -> None:
        """Raises StillBeingWritten."""
        refuse_unfinished(_files_to_check(order))
        self._order = order
        self._stamps = _stamps(order)
        self._checks: list[Callable[[], bool]] = []
        self._leases = contextlib.ExitStack()

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Wraps each reading of the model's files. Raises if they have changed."""
        with self.unloading():
            yield
            if sys.platform == "linux":
                self._checks = lease_mapped(self._stamps, self._leases)
            if _stamps(self._order) != self._stamps:
                self._leases.close()
                raise RuntimeError(WEIGHTS_CHANGED)

    @contextlib.contextmanager
    def unloading(self) -> Iterator[None]:
        """Wraps the freeing of the model, so that no copy is mapped where its weights were."""
        with REMAPPING:
            self._checks = []
            self._leases.close()
            yield

    def is_intact(self) -> bool:
        """Whether all that has been computed so far came from the weights that were loaded."""
        return all(check() for check in self._checks)


def _stamps(order: Load) -> dict[Path, tuple[int, int, int]]:
    stamps = {}
    for file in _weight_files(order):
        with contextlib.suppress(OSError):  # The load will report a file that it needs.
            status = file.stat()
            stamps[file] = status.st_ino, status.st_size, status.st_mtime_ns
    return stamps


def _files_to_check(order: Load) -> set[Path]:
    """Files that could load while half written. Unwritten JSON or XML is a syntax error."""
    files, path = set(_weight_files(order)), Path(order.path)
    if order.task not in TENSOR_TASKS:
        for pattern in "*/openvino*tokenizer.bin", "voices/*.bin":
            files.update(path.glob(pattern))
        for folder in path, tokenizer_folder(path):
            for pattern in "*.jinja", "additional_chat_templates/*", "*.model":
                files.update(folder.glob(pattern))
    return files


def _weight_files(order: Load) -> Iterator[Path]:
    path = Path(order.path)
    if order.task not in TENSOR_TASKS:
        for folder in filter(None, {path, tokenizer_folder(path), order.tuning.draft_path}):
            yield from Path(folder).glob("openvino*.bin")
        yield from path.glob("*/openvino_model.bin")  # The parts of an image pipeline.
    elif order.path:  # The shared worker has no model of its own.
        yield from path.parent.glob(f"{glob.escape(path.stem)}.*")
        yield from path.parent.glob("variables/*")  # TensorFlow's.
