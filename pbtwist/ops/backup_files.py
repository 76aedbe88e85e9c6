"""Which of a data folder's files a backup has, and the folder that it is written to. Everything here blocks."""

import fcntl
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pbtwist.core.errors import SetupError
from pbtwist.runtime.datadir import EMBEDDED_STORE, sync

JOURNAL = ("journal.sqlite", "journal.sqlite-wal", "journal.sqlite-batches/*")
DUCKDB_FILES = (EMBEDDED_STORE, f"{EMBEDDED_STORE}.wal")
ROWS = "rows"
MOVE = "move"
"""This folder has the write that `pbtwist move` had under way when it was interrupted."""
STORE = (*DUCKDB_FILES, f"{ROWS}/*/*")
OTHERS = ("ssh_host_key", "damaged-batch-*", f"{MOVE}/*.arrow")
"""All else in a data folder is scratch work, or is made afresh by a start."""

UNFINISHED = "unfinished-backup"
"""A backup is written in a folder of this name, inside its destination. No collector starts while that is there."""

_PIECE = 8 << 20


def matching(folder: Path, patterns: Sequence[str]) -> dict[str, str]:
    names = sorted(str(path.relative_to(folder)) for pattern in patterns for path in folder.glob(pattern))
    return {name: name for name in names}


@contextmanager
def locked(folder: Path, how: int) -> Iterator[None]:
    """Lock a folder as a collector does its own. BlockingIOError means that another process has it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


class BackupFolder:
    """The files are at first in UNFINISHED, and move up once they are all synced.

    The destination itself is never renamed, as it may be where a disk is mounted.
    """

    def __init__(self, folder: Path, data_dir: Path) -> None:
        self.folder, self._data_dir = folder, data_dir
        self._unfinished = folder / UNFINISHED

    @contextmanager
    def writing(self) -> Iterator[None]:
        """If the body fails or is interrupted, all that it has written is removed."""
        if self.folder.resolve().is_relative_to(self._data_dir.resolve()):
            raise SetupError(f"{self.folder} is inside the data folder; choose a place that would outlive it")
        with ExitStack() as always, ExitStack() as on_failure:
            is_new = not self.folder.exists()
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            try:
                always.enter_context(locked(self.folder, fcntl.LOCK_EX))
            except BlockingIOError:
                raise SetupError(f"a collector or another backup is using {self.folder}") from None
            if {path.name for path in self.folder.iterdir()} - {"lost+found", *(path.name for path in self._own())}:
                raise SetupError(f"{self.folder} is not empty; a backup goes to a new or empty folder")
            on_failure.callback(self._discard, is_new)
            self._discard(False)
            self._unfinished.mkdir(0o700)
            sync(self.folder)
            yield
            self._finish()
            on_failure.pop_all()

    def copy(self, source: Path, name: str, progress: Callable[[int], None]) -> None:
        """The copy is private, since the journal has senders' messages, and the manhole's key is among the files."""
        for folder in reversed(Path(name).parents):
            (self._unfinished / folder).mkdir(0o700, exist_ok=True)
        (target := self._unfinished / name).touch(0o600, exist_ok=False)
        with source.open("rb", 0) as original, target.open("wb") as file:
            while piece := original.read(_PIECE):
                progress(file.write(piece))
            file.flush()
            _own_as(target, os.fstat(original.fileno()))
            os.fsync(file.fileno())

    def _finish(self) -> None:
        owner = self._data_dir.stat()
        for folder, _, _ in os.walk(self._unfinished):
            _own_as(Path(folder), owner)
            sync(Path(folder))
        for path in list(self._unfinished.iterdir()):
            path.rename(self.folder / path.name)
        _own_as(self.folder, owner)
        sync(self.folder)
        self._unfinished.rmdir()
        sync(self.folder)
        with suppress(PermissionError):  # One may be allowed to make a folder in a place that one may not read.
            sync(self.folder.absolute().parent)

    def _own(self) -> list[Path]:
        """Return what an unfinished backup has here. UNFINISHED comes last, as it marks the rest as incomplete."""
        if not self._unfinished.exists():
            return []
        patterns = {pattern.partition("/")[0] for pattern in (*JOURNAL, *STORE, *OTHERS)}
        return [*(path for pattern in patterns for path in self.folder.glob(pattern)), self._unfinished]

    def _discard(self, with_folder: bool) -> None:
        with suppress(OSError):  # What is left stays marked.
            for path in self._own():
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            if with_folder:
                self.folder.rmdir()


def _own_as(path: Path, original: os.stat_result) -> None:
    """A backup that root has taken must start under the collector's user. Only root may give files away."""
    with suppress(PermissionError):
        os.chown(path, original.st_uid, original.st_gid)
