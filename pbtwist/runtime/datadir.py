"""The data folder: private, and one collector's at a time."""

import fcntl
import os
from pathlib import Path

from pbtwist.core.errors import SetupError

DEFAULT_DATA_DIR = Path("pbtwist-data")
CONTROL_SOCKET = "control.sock"


def claim(folder: Path) -> int:
    """Create and lock it. The lock lasts, across a fork, as long as the descriptor that this returns."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise SetupError(f"another collector is using {folder}; give each its own --data-dir") from None
    except OSError as error:
        raise SetupError(f"can't use {folder} as the data folder: {error.strerror}") from None
    os.umask(os.umask(0) | 0o077)  # a folder that was there already may be open to others, and its files must not be
    return descriptor


def sync(path: Path) -> None:
    """Make a file's bytes, or a folder's names, survive a loss of power."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def hand_over(folder: Path, uid: int, gid: int | None) -> None:
    """Give what was made as root to the user that twistd is about to become."""
    for path in (folder, *folder.rglob("*")):
        if path.lstat().st_uid == os.geteuid():
            os.chown(path, uid, -1 if gid is None else gid, follow_symlinks=False)
