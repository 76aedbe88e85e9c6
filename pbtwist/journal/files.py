"""Large batches, each in a file of its own.

SQLite copies a blob several times and writes it twice, which for bytes that don't compress is most of what a
message costs. A file is synced before the transaction that names it, and removed after the one that forgets it.
"""

import fcntl
import io
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from pbtwist.runtime.datadir import sync

LARGE = 512 << 10
"""Below this, a second sync costs more than it saves. Size says where a batch is, so this is part of the format."""

_BLOCK = 4096


class BatchFiles:
    def __init__(self, database: Path) -> None:
        self.folder = database.with_name(f"{database.name}-batches")
        self._held: dict[int, bool] = {}  # A backup has yet to copy these. It says which are to be removed after that.

    def exist(self) -> bool:
        return self.folder.is_dir() and any(self.folder.iterdir())

    def keep_only(self, numbers: Collection[int]) -> None:
        """Remove what a crash left on either side of a transaction."""
        self.folder.mkdir(exist_ok=True)
        self.remove(number for number in self._numbers() if number not in numbers)

    def hold(self) -> list[Path]:
        """Return the files that there are now, and keep them until `release`."""
        self._held = dict.fromkeys(self._numbers(), False)
        return [self.folder / str(number) for number in self._held]

    def release(self) -> None:
        held, self._held = self._held, {}
        self.remove(number for number, is_unwanted in held.items() if is_unwanted)

    def write(self, batches: Mapping[int, Sequence[bytes]]) -> None:
        for number, packed in batches.items():
            blocks, size = _blocks(sum(map(len, packed))), 0
            for piece in packed:
                blocks[size : (size := size + len(piece))] = memoryview(piece).cast("B")
            with _uncached(self.folder / str(number), "wb") as file:
                while blocks:
                    blocks = blocks[file.write(blocks) :]
                file.truncate(size)
                os.fsync(file.fileno())
        if batches:
            sync(self.folder)

    def read(self, number: int) -> memoryview:
        """A missing file reads as empty, which is to say damaged."""
        try:
            with _uncached(self.folder / str(number), "rb") as file:
                blocks = _blocks(os.fstat(file.fileno()).st_size)
                return blocks[: file.readinto(blocks)]
        except FileNotFoundError:
            return memoryview(b"")

    def remove(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if number in self._held:
                self._held[number] = True
                continue
            with suppress(OSError):  # The next start tries again.
                (self.folder / str(number)).unlink()

    def _numbers(self) -> list[int]:
        return [int(file.name) for file in self.folder.iterdir() if file.name.isdecimal()]


def _uncached(path: Path, mode: str) -> io.FileIO:
    """The page cache would clear a page and copy into it for bytes that are read once: a fifth of an event's cost."""
    file = io.FileIO(path, mode)
    with suppress(OSError):  # Where a file system lacks this, the same calls work through the cache.
        fcntl.fcntl(file, fcntl.F_SETFL, getattr(os, "O_DIRECT", 0))
    return file


def _blocks(size: int) -> memoryview:
    """Allocate that many bytes, aligned at both ends as an uncached file needs."""
    size += -size % _BLOCK
    memory = np.empty(size + _BLOCK, np.uint8)
    return memory[-memory.ctypes.data % _BLOCK :][:size].data
