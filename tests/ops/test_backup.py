"""`pbtwist backup`, against real collectors. A backup is judged by starting a collector from it."""

import os
import random
import shutil
import signal
import sqlite3
import stat
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from pbtwist.cli.control import Control
from pbtwist.client import Sender
from pbtwist.core.errors import SetupError
from pbtwist.ops.backup_files import UNFINISHED, BackupFolder
from pbtwist.wire.envelope import Envelope
from testbed import disks
from testbed.collector import BIN, Collector, http, len32, wait_for
from tests.stores.support import NOON
from tests.support import need, proto

SCHEMA = """syntax = "proto3"; message Q {uint64 id = 1;}
message N {string name = 1; uint64 n = 2; repeated Q q = 3; bytes noise = 4;}"""
ROWS = 50


def numbered(numbers, schema=True):
    """Each gives one row in `N.N`, and ROWS in `N.N.q`. Noise makes batches that are too large for SQLite's file."""
    kind, files = proto(SCHEMA)["N"], proto(SCHEMA).files.SerializeToString() if schema else None
    queues = kind(q=[{"id": q} for q in range(ROWS)]).SerializeToString()
    return [
        Envelope(
            timestamp=NOON + n,
            proto_files=files,
            type_name=b"N",
            message_data=kind(name=f"r{n % 50}", n=n, noise=random.randbytes(1000)).SerializeToString() + queues,
        ).SerializeToString()
        for n in numbers
    ]


def accepted(collector):
    return int(collector.metric("pbtwist_sink_accepted_total", sink="store"))


def stored(collector):
    """Return the numbers of the messages in the store, once it has all. Each must be there once, and whole."""
    wait_for(lambda: not collector.metric("pbtwist_journal_pending_messages", sink="store"), "the backlog", 60)
    counts = {row["n"]: row["COUNT(*)"] for row in collector.query("N.N", "n", "COUNT(*)")}
    assert set(counts.values()) == {1}
    numbers = sorted(counts)
    rows = collector.query("N.N.q", "T=0.000001", "COUNT(N.q)", "SUM(id)")
    found = sorted((row["T="] - NOON, row["COUNT(N.q)"], row["SUM(id)"]) for row in rows)
    assert found == [(n, ROWS, sum(range(ROWS))) for n in numbers]
    return numbers


def back_up(collector, to):
    result = collector.cli("backup", to)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith("Copied ")


def refusal(collector, *arguments):
    result = collector.cli("backup", *arguments)
    assert result.returncode and not result.stdout and "Traceback" not in result.stderr
    return result.stderr


@contextmanager
def flood(collector):
    """Send as fast as the store takes them, and compact without a break."""
    ended = threading.Event()

    def send():
        with collector.connect() as sock:
            for first in range(0, 200_000, 2000):
                if ended.is_set():
                    return
                sock.sendall(len32(numbered(range(first, first + 2000))))
                while collector.metric("pbtwist_sink_delivered_total", sink="store") < first - 2000:
                    time.sleep(0.05)

    def compact():
        while not ended.is_set():
            http(f"{collector.api}/analytics/compact", {})

    threads = [threading.Thread(target=work, daemon=True) for work in (send, compact)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        ended.set()
        for thread in threads:
            thread.join(60)


def test_backups_under_load_and_compaction_have_all_that_was_accepted_and_whole_messages_only(start, tmp_path):
    collector, bounds = start(), {}

    def compacted():
        return collector.metric("pbtwist_compaction_rows_total")

    with flood(collector):
        wait_for(compacted, "compaction to begin")
        # This one is copied only once the collector has done with all of its files.
        before, destination = accepted(collector), BackupFolder(tmp_path / "slow", collector.data_dir)
        with destination.writing(), Control(collector.data_dir, "backup") as control:
            moment, after, rewritten = control.receive(), accepted(collector), compacted()
            collector.settle(after + 4000)
            wait_for(lambda: compacted() > rewritten + 4000 * ROWS, "more compaction")
            with closing(sqlite3.connect(collector.data_dir / "journal.sqlite")) as db:
                db.execute("PRAGMA wal_checkpoint(PASSIVE)")  # The collector would do this only after 16 MB more.
            for files in moment.values():
                for name, path in files.items():
                    destination.copy(collector.data_dir / path, name, lambda _: None)
                control.send()
                control.receive()
        bounds["slow"] = before, after
        for name in ("first", "second"):
            before = accepted(collector)
            back_up(collector, tmp_path / name)
            bounds[name] = before, accepted(collector)
    assert collector.log.count("Pausing") == 0
    wait_for(lambda: not any((collector.data_dir / "journal.sqlite-batches").iterdir()), "the kept files to go")
    assert not (collector.data_dir / "backup-scratch").exists()
    collector.kill()

    for name, (before, after) in bounds.items():
        restored = start("--data-dir", tmp_path / name)
        numbers = stored(restored)
        assert numbers == list(range(len(numbers)))
        assert 0 < before <= len(numbers) <= after
        assert "damaged" not in restored.log
        restored.kill()


@pytest.mark.parametrize("store", ["embedded", "cassandra"])
def test_a_restored_folder_goes_on_with_its_backlog_rejects_schemas_and_tallies(store, start, tmp_path, request):
    flags = request.getfixturevalue("cassandra").flags() if store == "cassandra" else []
    collector = start(*flags)
    collector.send_tcp(*numbered(range(100)), b"\xff no envelope")
    collector.settle(101)
    collector.hold()
    collector.send_tcp(*numbered(range(100, 2100), schema=False))
    with Sender(f"127.0.0.1:{collector.port}") as sender:
        sender.send(proto(SCHEMA)["Q"](id=1))
        sender.flush()
        wait_for(lambda: accepted(collector) == 2102, "the backlog")
        back_up(collector, tmp_path / "copy")
        rejects = collector.cli("rejects", "--json").stdout

        collector.release()
        collector.send_tcp(*numbered(range(2100, 2200)))
        sender.send(proto(SCHEMA)["Q"](id=2))
        sender.flush()
        collector.settle(2203)
        ids = {row["UUID"]: row["n"] for row in collector.query("N.N", "UUID", "n")}
        collector.kill()

        shutil.rmtree(collector.data_dir)
        (tmp_path / "copy").rename(collector.data_dir)
        collector.start()
        wait_for(lambda: collector.metric("pbtwist_acknowledged_senders") == 1, "the tally")
        sender.send(proto(SCHEMA)["Q"](id=3))
    collector.send_tcp(*numbered(range(3000, 3200), schema=False))
    collector.settle(2202)

    # Cassandra still has what the original stored after the backup, and the backlog is written over its own rows.
    later = store == "cassandra"
    assert stored(collector) == [*range(2200 if later else 2100), *range(3000, 3200)]
    assert collector.query("Q.Q", "COUNT(*)", "SUM(id)") == [{"COUNT(*)": 2 + later, "SUM(id)": 1 + 2 * later + 3}]
    for row in collector.query("N.N", "UUID", "n"):
        assert ids.get(row["UUID"]) == (row["n"] if row["n"] < 3000 else None)
    assert collector.cli("rejects", "--json").stdout == rejects != ""


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    with Collector(tmp_path_factory.mktemp("backup")) as collector:
        collector.send_tcp(*numbered(range(3000)))
        collector.settle(3000)
        yield collector


@contextmanager
def stuck_backup(collector, to):
    """It has copied nearly everything, and waits to open a pipe that stands in for the last file."""
    os.mkfifo(pipe := collector.data_dir / "damaged-batch-1")
    command = [BIN / "pbtwist", "backup", to]
    with subprocess.Popen(command, cwd=collector.folder, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_for(lambda: any((to / UNFINISHED).glob("rows/*/*")), "the backup to be under way")
            yield process, pipe
        finally:
            process.kill()
            pipe.unlink()


def test_a_destination_must_be_new_or_empty_and_outside_the_data_folder(collector, tmp_path):
    (tmp_path / "rows").write_text("mine")
    (tmp_path / "link").symlink_to(collector.data_dir)
    assert "is not empty" in refusal(collector, tmp_path)
    assert "is a file" in refusal(collector, tmp_path / "rows")
    assert "inside the data folder" in refusal(collector, tmp_path / "link" / "copy")
    assert "no collector's data folder" in refusal(collector, tmp_path / "copy", "--data-dir", tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link", "rows"]
    assert (tmp_path / "rows").read_text() == "mine"


def test_an_interrupted_backup_never_looks_whole(collector, tmp_path):
    with stuck_backup(collector, tmp_path / "copy") as (process, _):
        assert "another backup of this collector is under way" in refusal(collector, tmp_path / "other")
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 1
    assert not any(tmp_path.iterdir())

    with stuck_backup(collector, tmp_path / "copy"):
        pass
    with pytest.raises(RuntimeError, match="a backup that was never finished"):
        Collector(tmp_path / "restored", "--data-dir", tmp_path / "copy").start()
    back_up(collector, tmp_path / "copy")
    assert not (tmp_path / "copy" / UNFINISHED).exists()


def test_a_collector_waits_for_a_slow_backup_and_gives_up_one_that_hangs(collector, tmp_path):
    def wait(seconds):
        line = f"import pbtwist.ops.backup; pbtwist.ops.backup.PATIENCE = {seconds}"
        collector.cli("shell", input=line).check_returncode()

    with stuck_backup(collector, tmp_path / "copy") as (process, pipe), pipe.open("wb", 0) as slow:
        with ThreadPoolExecutor() as pool:
            shortened = pool.submit(wait, 2)
            rounds = 25
            while rounds := rounds - shortened.done():
                slow.write(b"x")
                time.sleep(0.1)
        assert "Gave up" not in collector.log
        collector.wait_for_log("Gave up a backup, as nothing was copied for 2 seconds")
        wait_for(lambda: not (collector.data_dir / "backup-scratch").exists(), "the kept files to go")
        slow.close()
        assert "no backup was made: the collector gave up the backup" in process.stderr.read()
    wait(600)
    assert not any(tmp_path.iterdir())


def test_a_backup_is_private_keeps_its_owner_and_needs_room(collector, tmp_path):
    need(disks.available(), "root, to mount a small disk")
    os.chown(collector.data_dir / "journal.sqlite", 4321, 4321)
    with disks.small_disk(tmp_path / "small", 1) as disk:
        assert "the backup takes" in refusal(collector, disk)
        assert not any(disk.iterdir())
    with disks.small_disk(tmp_path / "large", 100) as disk:
        (disk / "lost+found").mkdir(0o700)
        back_up(collector, disk)
        assert {stat.S_IMODE(path.stat().st_mode) for path in disk.rglob("*")} == {0o600, 0o700}
        assert (disk / "journal.sqlite").stat().st_uid == 4321
    with disks.small_disk(tmp_path / "filling", 100) as disk, stuck_backup(collector, disk) as (process, pipe):
        ballast = disks.fill(disk)
        pipe.write_bytes(bytes(4096))
        assert "No space left on device" in process.stderr.read()
        assert list(disk.iterdir()) == [ballast]


def test_a_collector_gives_up_a_backup_before_its_own_disk_is_full(start, tmp_path):
    need(disks.available(), "root, to mount a small disk")
    with disks.small_disk(tmp_path / "disk", 100) as disk:
        collector = start("--data-dir", disk / "data")
        with Control(disk / "data", "backup") as control:
            control.receive()
            (disk / "ballast").write_bytes(bytes(75 << 20))
            with pytest.raises(SetupError, match="gave up the backup"):
                control.receive()
        collector.send_tcp(*numbered(range(10)))
        collector.settle(10)
        collector.kill()


def test_a_backup_fails_if_its_collector_dies_and_a_dead_one_can_be_backed_up(collector, start, tmp_path):
    with stuck_backup(collector, tmp_path / "copy") as (process, pipe):
        collector.kill()
        pipe.write_bytes(b"")
        assert "no backup was made: the collector closed the connection" in process.stderr.read()
    assert not (tmp_path / "copy").exists()
    back_up(collector, tmp_path / "copy")
    collector.start()
    assert not (collector.data_dir / "backup-scratch").exists()
    assert stored(start("--data-dir", tmp_path / "copy")) == list(range(3000))
