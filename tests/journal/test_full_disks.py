"""A disk that fills, whether the collector or something else fills it, holds nothing up for good."""

import os
import random
import re
import shutil
import threading
import time

import psutil
import pytest

from testbed import disks
from testbed.collector import Collector, http, wait_for
from tests.examples import counters, example
from tests.support import need, proto

BULK = 'syntax = "proto3"; message Bulk { uint32 n = 1; bytes noise = 2; }'


def bulk(numbers, size=4000):
    noise = random.Random(1).randbytes
    return [proto(BULK).envelope("Bulk", {"n": n, "noise": noise(size)}) for n in numbers]


def stored(collector):
    (row,) = collector.query("Bulk.Bulk", "COUNT(Bulk)", "COUNT_DISTINCT(n)")
    return list(row.values())


@pytest.fixture
def disk(tmp_path):
    need(disks.available(), "root, to mount a small disk")
    with disks.small_disk(tmp_path / "disk", 200) as disk:
        yield disk


@pytest.fixture
def collector(tmp_path, disk):
    collector = Collector(tmp_path, "--data-dir", disk / "data", config='journal.drain = "3s"')
    collector.data_dir = disk / "data"
    with collector:
        yield collector
        assert "Traceback" not in collector.log


def in_background(collector, messages, per_write):
    def send():
        with collector.connect() as sock:
            for at in range(0, len(messages), per_write):
                sock.sendall(b"".join(len(each).to_bytes(4) + each for each in messages[at : at + per_write]))
                time.sleep(0.05 * (per_write < 1000))

    (thread := threading.Thread(target=send, daemon=True)).start()
    return thread


@pytest.mark.parametrize("per_write", [10_000, 100], ids=["in files", "inside SQLite"])
def test_a_backlog_leaves_room_to_be_stored(collector, disk, per_write):
    """The journal stops in time, although the senders have more than would leave the store any room."""
    (ballast := disk / "ballast").write_bytes(bytes(110 << 20))
    collector.hold()
    sender = in_background(collector, bulk(range(16_000)), per_write)
    collector.wait_for_log("the disk is nearly full")
    assert collector.health("ready") == 503
    assert shutil.disk_usage(disk).free > 15 << 20
    backlog = collector.metric("pbtwist_journal_pending_messages")
    assert backlog > 7000
    collector.release()
    collector.settle(backlog, timeout=30)
    ballast.unlink()
    sender.join(60)
    collector.settle(16_000)
    assert stored(collector) == [16_000, 16_000]


def test_once_rows_have_filled_the_disk_a_drop_lets_the_backlog_in(collector, disk):
    sender = in_background(collector, bulk(range(60_000)), 10_000)
    collector.wait_for_log("rows.duckdb is nearly full", 90)
    # A megabyte or so is often freed just now, which could let more rows in between the count and the drop.
    (disk / "ballast").write_bytes(bytes(min(3 << 20, shutil.disk_usage(disk).free // 2)))
    before, _ = stored(collector)
    assert collector.cli("drop", "Bulk.Bulk", "--yes").returncode == 0
    sender.join(60)
    collector.settle(60_000)
    assert stored(collector) == [60_000 - before] * 2


def test_a_stop_ends_and_says_what_was_not_saved(collector, disk):
    collector.send_tcp(example(0))
    collector.settle(1)
    process = psutil.Process(collector.process.pid)
    process.suspend()  # This way it reads the datagrams before it notices the disk.
    for reserve in collector.data_dir.glob("*.reserve"):
        reserve.unlink()
    ballast = disks.fill(disk)
    collector.send_udp(*bulk(range(30), 50_000))
    process.resume()
    collector.wait_for_log("Pausing TCP senders")
    collector.stop()
    unsaved = re.search(r"Stopping with (\d+) messages unsaved, as .*the disk is full", collector.log)[1]
    assert "Gave up" not in collector.log
    ballast.unlink()
    collector.start().send_tcp(*bulk([30]))
    wait_for(lambda: collector.metric("pbtwist_sink_delivered_total") == 31 - int(unsaved), "the rest")
    assert stored(collector) == [31 - int(unsaved)] * 2


@pytest.mark.parametrize("restart", [False, True])
def test_a_drop_frees_space_when_another_file_has_taken_the_last_byte(collector, disk, restart):
    collector.send_tcp(example(1), *bulk(range(8000)))
    collector.settle(8001)
    if restart:
        collector.stop()
        disks.fill(disk)
        collector.start()
    disks.fill(disk)
    collector.wait_for_log("Pausing TCP senders")
    disks.fill(disk)
    assert counters(collector) == [1]
    dropped = collector.cli("drop", "Bulk.Bulk", "--yes")
    assert dropped.returncode == 0, dropped.stderr
    assert shutil.disk_usage(disk).free > 10 << 20
    wait_for(lambda: collector.health("ready") == 200, "readiness")
    collector.send_tcp(example(2))
    wait_for(lambda: sorted(counters(collector)) == [1, 2], "the new row")


@pytest.mark.parametrize("room", [0, 8192, 100_000])
def test_a_store_that_is_first_opened_on_a_full_disk_works_later(collector, disk, room):
    ballast = disks.fill(disk)
    os.truncate(ballast, ballast.stat().st_size - room)
    http(f"{collector.api}/analytics/tables")
    ballast.unlink()
    wait_for(lambda: collector.health("ready") == 200, "readiness")
    collector.send_tcp(example(1))
    collector.settle(1, timeout=20)
    assert counters(collector) == [1]


def test_rejects_take_only_a_part_of_a_small_disk(collector, disk):
    unknown = [proto(BULK).envelope("Bulk", {"n": n, "noise": bytes(33_000)}, schema=False) for n in range(100)]
    collector.send_tcp(*unknown * 60, example(1))
    collector.settle(6001)
    assert (counters(collector), collector.health("ready")) == ([1], 200)
    assert shutil.disk_usage(disk).free > 80 << 20
