"""What kind of storage a folder is on, as far as Linux tells."""

import os
import re
from pathlib import Path
from typing import NamedTuple, Self

MOUNT_TABLE = Path("/proc/self/mountinfo")

_NETWORKED = ("nfs", "nfs4", "cifs", "smb3", "ceph", "lustre", "glusterfs", "ceph-fuse", "sshfs", "s3fs", "gcsfuse")


class Mount(NamedTuple):
    kind: str
    root: str  # This folder of the file system is the one that is mounted.

    @classmethod
    def of(cls, folder: Path) -> Self:
        """The folder need not exist. One that is in no table of mounts, as on macOS, is taken to be on a plain disk."""
        if MOUNT_TABLE.exists():
            wanted = mount_id(folder)  # This may add to the table.
            for line in os.fsdecode(MOUNT_TABLE.read_bytes()).split("\n"):
                if (words := line.split(" "))[0] == wanted:
                    return cls(words[words.index("-") + 1].removeprefix("fuse."), words[3])
        return cls("", "/")

    @property
    def is_networked(self) -> bool:
        return self.kind in _NETWORKED

    @property
    def fleeting(self) -> str | None:
        """If files here last only as long as a container or a boot, this says so."""
        if "kubernetes.io~empty-dir" in self.root:
            return "in an emptyDir, which goes when the pod does"
        if self.kind in ("overlay", "fuse-overlayfs"):
            return "in the container's own layer, which goes when the container does"
        return (
            "in memory, which a restart of the machine or the pod empties" if self.kind in ("tmpfs", "ramfs") else None
        )


def nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder, *folder.parents) if os.path.lexists(path))


def mount_id(folder: Path) -> str | None:
    """Paths can't tell which mount a folder is on, since one mount may hide another. So the kernel is asked.

    Opening the folder also makes an automounter mount it. If it can't be opened, that is for its user to report.
    """
    try:
        descriptor = os.open(nearest_existing(folder), os.O_PATH | os.O_DIRECTORY)
    except OSError:
        return None
    try:
        found = re.search(r"mnt_id:\s*(\d+)", Path(f"/proc/self/fdinfo/{descriptor}").read_text())
        return found[1] if found else None
    finally:
        os.close(descriptor)
