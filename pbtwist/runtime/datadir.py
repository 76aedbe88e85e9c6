"""The data folder, and the room on its disk."""

import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

DEFAULT_DATA_DIR = Path("pbtwist-data")
CONTROL_SOCKET = "control.sock"
EMBEDDED_STORE = "rows.duckdb"

RESERVE = 2 << 20
"""Freeing space begins with a small write. So the journal and the store each keep a file of this size to delete."""


class Disk(NamedTuple):
    free: int
    total: int

    @classmethod
    def of(cls, folder: Path) -> Self:
        usage = shutil.disk_usage(folder)
        return cls(usage.free, usage.total)

    @property
    def floor(self) -> int:
        """With less than this free, the disk counts as full: nothing new is taken in, and no rows are stored."""
        return min(64 << 20, self.total // 20)

    @property
    def headroom(self) -> int:
        """Above the floor, the journal leaves up to this much free, in which its backlog can be turned into rows."""
        return min(1 << 30, self.total // 10)


def keep_reserve(path: Path) -> None:
    """Make the reserve file, unless it is there or room is short. Random bytes take room on any file system."""
    with suppress(OSError):
        if not (path.exists() and path.stat().st_size == RESERVE) and Disk.of(path.parent).free > 4 * RESERVE:
            path.write_bytes(os.urandom(RESERVE))


def sync(path: Path) -> None:
    """Make a file's bytes, or a folder's names, survive a loss of power."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
