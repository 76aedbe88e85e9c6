"""What kind of storage a folder is on, as far as Linux tells."""

import re
from pathlib import Path
from typing import NamedTuple, Self

MOUNT_TABLE = Path("/proc/self/mountinfo")

_NETWORKED = ("nfs", "nfs4", "cifs", "smb3", "ceph", "lustre", "glusterfs", "ceph-fuse", "sshfs", "s3fs", "gcsfuse")


class Mount(NamedTuple):
    point: Path
    kind: str
    root: str  # This folder of the file system is the one that appears at `point`.

    @classmethod
    def of(cls, folder: Path) -> Self:
        """The folder need not exist. Without a table of mounts, as on macOS, it is taken to be on a plain disk."""
        mounts = [cls(Path("/"), "", "/")]
        for line in MOUNT_TABLE.read_text(errors="surrogateescape").splitlines() if MOUNT_TABLE.exists() else ():
            words = [re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), word) for word in line.split(" ")]
            mounts.append(cls(Path(words[4]), words[words.index("-") + 1].removeprefix("fuse."), words[3]))
        above = [mount for mount in mounts if folder.resolve().is_relative_to(mount.point)]
        return max(reversed(above), key=lambda mount: len(mount.point.parts))  # At one point, the last hides the rest.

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
