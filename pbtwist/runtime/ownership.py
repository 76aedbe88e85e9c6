"""The data folder is private, lies on a disk that suits it, and belongs to one collector at a time."""

import fcntl
import os
from pathlib import Path

from pbtwist.config.settings import Config
from pbtwist.core.errors import SetupError
from pbtwist.runtime.component import Component
from pbtwist.runtime.mounts import Mount, nearest_existing


class DataFolder(Component):
    title = "the data folder"

    def prepare(self, config: Config) -> None:
        """SQLite's write-ahead log needs a local file system, and the folder's lock would not hold across machines."""
        if (mount := Mount.of(config.data_dir)).is_networked:
            raise SetupError(
                f"{config.data_dir} is on a network file system ({mount.kind}), where the journal could be corrupted;"
                " put the data folder on a local disk or a block volume"
            )

    def start(self) -> None:
        for warning in self._warnings():
            self.log.warn("{warning}", warning=warning)

    def _warnings(self) -> list[str]:
        folder = self.context.config.data_dir
        where = Mount.of(folder).fleeting
        return [f"The journal, in {folder}, is {where}: mount a persistent volume there"] if where else []

    def check(self) -> str:
        folder = self.context.config.data_dir
        nearest = nearest_existing(folder)
        if not (os.access(nearest, os.W_OK | os.X_OK) and nearest.is_dir()):
            raise SetupError(f"{nearest} is not a folder that this user can write to")
        return "\n".join([str(folder) if nearest == folder else f"{folder} will be made", *self._warnings()])

    def claim(self) -> None:
        """Create and lock it. The lock lasts across a fork, until the process ends."""
        folder = self.context.config.data_dir
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise SetupError(
                f"another collector is using {folder}, or a backup is; give each collector its own --data-dir"
            ) from None
        except OSError as error:
            raise SetupError(f"can't use {folder} as the data folder: {error.strerror}") from None
        if folder.stat().st_mode & 0o077:
            make_files_private()  # The folder was there already, and is open to others.


def make_files_private() -> None:
    os.umask(os.umask(0) | 0o077)


def hand_over(folder: Path, uid: int, gid: int | None) -> None:
    """Give what was made as root to the user that twistd is about to become."""
    for path in (folder, *folder.rglob("*")):
        if path.lstat().st_uid == os.geteuid():
            os.chown(path, uid, -1 if gid is None else gid, follow_symlinks=False)
