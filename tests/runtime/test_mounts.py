"""The data folder on storage that would lose or corrupt the journal."""

from pathlib import Path

import pytest
from twisted.internet.task import Clock

from pbtwist.config.settings import Config
from pbtwist.core.errors import SetupError
from pbtwist.runtime import mounts
from pbtwist.runtime.component import Context
from pbtwist.runtime.ownership import DataFolder
from testbed import disks
from tests.support import need

POD = r"""900 800 0:70 / / rw,relatime master:1 - overlay overlay rw,lowerdir=/l,upperdir=/u,workdir=/w
901 900 8:1 /var/lib/kubelet/pods/7/volumes/kubernetes.io~empty-dir/tmp {0}/scratch rw - ext4 /dev/sda1 rw
902 900 0:71 / {0}/my\040share rw,relatime - autofs systemd-1 rw
903 902 0:72 / {0}/my\040share rw,relatime shared:5 master:2 - nfs4 192.0.2.1:/dockerdata-nfs rw,vers=4.1
904 903 8:16 / {0}/my\040share/disk rw - xfs /dev/sdb rw
905 900 0:73 / {0}/gluster rw - fuse.glusterfs 192.0.2.1:/volume rw
"""


@pytest.fixture
def check(tmp_path, monkeypatch):
    """No NFS server can be had in a test, so the kernel's table is a made one."""
    (tmp_path / "mountinfo").write_text(POD.format(tmp_path))
    monkeypatch.setattr(mounts, "MOUNT_TABLE", tmp_path / "mountinfo")

    def check(folder):
        data_folder = DataFolder(Context(Clock(), Config(data_dir=tmp_path / folder)))
        data_folder.configure()
        return data_folder.check().partition("\n")[2]

    return check


def test_a_network_file_system_is_refused(check, tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "my share")
    for folder, kind in (("my share/data", "nfs4"), ("link/data", "nfs4"), ("gluster", "glusterfs")):
        with pytest.raises(SetupError, match=rf"network file system \({kind}\).*local disk or a block volume"):
            check(folder)


def test_only_storage_that_goes_with_the_pod_is_warned_of(check):
    assert "container's own layer" in check("my shared/data")
    assert "emptyDir" in check("scratch/data")
    assert check("my share/disk/data") == ""


def test_the_log_warns_of_a_real_file_system_in_memory(start, tmp_path):
    need(disks.available(), "root, to mount a file system")
    with disks.small_disk(tmp_path / "in memory", 200) as disk:
        start("--data-dir", Path(disk, "data")).wait_for_log("is in memory, which a restart")
