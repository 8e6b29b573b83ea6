"""Clean up after a pull that did not finish, and say what is kept."""

import contextlib
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ovswap.config import home
from ovswap.config.quantities import format_size
from ovswap.errors import OvswapError, StoreError
from ovswap.store.files import folder_bytes, write_atomically
from ovswap.store.hub import HubError
from ovswap.store.progress import print_status
from ovswap.store.replacing import recover
from ovswap.store.repository import Repository

_WORTH_KEEPING_BYTES = 1 << 20


@dataclass
class Attempt:
    """One try at a pull, under the model's lock."""

    repository: Repository
    model_id: str
    work_folder: Path
    downloads: Path | None = None
    """The folder in the work folder that the hub's files go to."""
    has_begun: bool = False
    """The checks are over. Until then, a failure spares an earlier attempt's download."""

    @contextlib.contextmanager
    def cleaning_up(self) -> Iterator[None]:
        """A failure deletes everything. An interruption keeps the download, to carry on from."""
        is_resumed = folder_bytes(self.work_folder) >= _WORTH_KEEPING_BYTES
        try:
            yield
        except KeyboardInterrupt:
            if kept := self._clear(keeps_download=True):
                print_status(f"Interrupted; {kept}")
            raise
        except (OvswapError, OSError) as error:
            can_resume = isinstance(error, HubError) or (is_resumed and not self.has_begun)
            kept = self._clear(keeps_download=can_resume)
            cause = str(error)
            if isinstance(error, OSError):
                cause = f"cannot pull into {self.repository.root}: {error}"
            self._note_failure(cause)
            raise StoreError(f"{cause}; {kept}" if kept else cause) from error
        except Exception:
            self._clear(keeps_download=False)
            raise

    def _clear(self, *, keeps_download: bool) -> str | None:
        """Gives what to tell the user, if anything is kept."""
        # A failed replacement may have left the stored copy in the work folder.
        recover(self.repository.folder(self.model_id), self.work_folder)
        # Until it has begun, all that is there is an earlier attempt's.
        kept = self.downloads or (None if self.has_begun else self.work_folder)
        size = folder_bytes(kept) if kept and keeps_download else 0
        if size < _WORTH_KEEPING_BYTES:
            shutil.rmtree(self.work_folder, ignore_errors=True)
            return None
        for folder in self.work_folder.iterdir() if self.downloads else ():
            if folder != self.downloads and folder.is_dir():
                shutil.rmtree(folder, ignore_errors=True)
        # `rm` would take a stored copy too.
        is_plain = self.repository.root == home.models_folder() and not self._is_update
        remedy = f"run 'ovswap rm {self.model_id}'" if is_plain else f"delete {self.work_folder}"
        return f"{format_size(size)} is kept for the next pull to carry on from, or else {remedy}"

    def _note_failure(self, cause: str) -> None:
        """A server tells this to clients that ask for the model."""
        if not self._is_update:
            with contextlib.suppress(OSError):
                write_atomically(self.repository.failure_note(self.model_id), cause)

    @property
    def _is_update(self) -> bool:
        return self.repository.contains(self.model_id)
