"""The data folder on storage that would lose or corrupt the journal."""

import subprocess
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


def notes(folder):
    data_folder = DataFolder(Context(Clock(), Config(data_dir=folder)))
    data_folder.configure()
    return data_folder.check().partition("\n")[2]


@pytest.fixture
def pretend(tmp_path, monkeypatch):
    """No NFS server can be had in a test, so the kernel's table is a made one, about the mount of `tmp_path`."""
    monkeypatch.setattr(mounts, "MOUNT_TABLE", tmp_path / "mountinfo")

    def pretend(kind, root="/"):
        mounts.MOUNT_TABLE.write_bytes(
            b"0 1 0:72 / /caf\xe9\x0c\r\\040 rw - nfs 192.0.2.1:/other rw\n"
            + f"{mounts.mount_id(tmp_path)} 1 0:70 {root} /data rw shared:5 master:2 - {kind} source rw\n".encode()
        )

    return pretend


@pytest.mark.parametrize("kind", ["nfs4", "cifs", "fuse.glusterfs"])
def test_a_network_file_system_is_refused(pretend, tmp_path, kind):
    pretend(kind)
    with pytest.raises(SetupError, match=rf"system \({kind.removeprefix('fuse.')}\).*local disk or a block volume"):
        notes(tmp_path / "new" / "data")


@pytest.mark.parametrize("kind", ["xfs", "zfs", "fuseblk", "9p", "virtiofs", "fakeowner", "fuse.grpcfuse"])
def test_disks_and_the_shared_folders_of_wsl_and_docker_desktop_are_taken(pretend, tmp_path, kind):
    pretend(kind)
    assert notes(tmp_path / "data") == ""


def test_storage_that_goes_with_the_pod_is_warned_of(pretend, tmp_path):
    pretend("overlay")
    assert "container's own layer" in notes(tmp_path)
    pretend("ext4", "/var/lib/kubelet/pods/7/volumes/kubernetes.io~empty-dir/tmp")
    assert "emptyDir" in notes(tmp_path)


@pytest.mark.parametrize("target", ["nowhere", "link"])
def test_check_refuses_a_link_that_leads_to_no_folder_as_a_start_does(tmp_path, target):
    (tmp_path / "link").symlink_to(target)
    with pytest.raises(SetupError, match="link is not a folder"):
        notes(tmp_path / "link")


def test_a_link_is_followed_and_a_hidden_mount_does_not_count(tmp_path):
    need(disks.available(), "root, to mount a file system")
    (tmp_path / "disk" / "inner").mkdir(parents=True)
    (tmp_path / "link").symlink_to("outer/inner")
    with disks.small_disk(tmp_path / "outer" / "inner", 1):
        assert mounts.Mount.of(tmp_path / "link" / "data").kind == "tmpfs"
        subprocess.run(["mount", "--bind", tmp_path / "disk", tmp_path / "outer"], check=True)
        try:
            assert mounts.Mount.of(tmp_path / "link" / "data").root.endswith("/disk")
        finally:
            subprocess.run(["umount", tmp_path / "outer"], check=True)


def test_the_log_warns_of_a_real_file_system_in_memory(start, tmp_path):
    need(disks.available(), "root, to mount a file system")
    with disks.small_disk(tmp_path / "in memory", 200) as disk:
        start("--data-dir", Path(disk, "data")).wait_for_log("is in memory, which a restart")
