"""Crashes, full disks and damage."""

import shutil
import sqlite3
import threading
from contextlib import closing

import pytest

from testbed import disks
from testbed.collector import Collector, len32, wait_for
from tests.examples import EXAMPLE, counters, example
from tests.support import need, proto

# No message is known to break the decoder, so one is made to: the collector's Python loads this at start.
SABOTAGE = """
import os
from pbtwist.decoding.reader import Reader

read = Reader.read

def sabotaged(self, messages):
    if any(b"poison" in each for each in messages.to_pylist()):
        {}
    return read(self, messages)

Reader.read = sabotaged
"""


def pending(collector):
    return collector.metric("pbtwist_journal_pending_messages", sink="store")


def test_a_replay_after_the_store_committed_adds_nothing(start, tmp_path):
    collector = start()
    for first in (0, 100):  # two runs, so that one write spans both
        collector.hold()
        collector.send_tcp(*(example(first + i, schema=i == 0) for i in range(100)), b"garbage")
        wait_for(lambda: pending(collector) >= 101, "the journal")
        collector.kill()
        shutil.copytree(
            collector.data_dir,
            tmp_path / "before",
            ignore=shutil.ignore_patterns("rows*", "*.sock"),
            dirs_exist_ok=True,
        )
        collector.start().settle(101)
        ids = collector.query("TestMessage.TestMessage.tm_inner", "UUID")
        collector.stop()
        shutil.copytree(tmp_path / "before", collector.data_dir, dirs_exist_ok=True)
        collector.start().settle(101)
        assert sorted(map(str, collector.query("TestMessage.TestMessage.tm_inner", "UUID"))) == sorted(map(str, ids))
        assert sorted(counters(collector)) == list(range(first + 100))
    assert collector.cli("rejects").stdout.count("malformed") == 2


def test_a_full_journal_pauses_tcp_drops_udp_and_evicts_nothing(start):
    collector = start(config='journal.max_size = "200KB"')
    collector.hold()
    total = 100_000
    sender = threading.Thread(target=collector.send_tcp, args=[example(i) for i in range(total)])
    sender.start()
    collector.wait_for_log("Pausing TCP senders")
    collector.send_udp(example(-1))
    wait_for(lambda: collector.metric("pbtwist_udp_dropped_total", reason="journal_full") == 1, "the drop")
    assert 0 < pending(collector) < total
    collector.release()
    sender.join()
    collector.settle(total)
    assert counters(collector) == list(range(total))


def test_a_full_disk_loses_nothing_and_mends_itself(tmp_path):
    need(disks.available(), "root, to mount a small disk")
    with disks.small_disk(tmp_path / "disk", 64) as disk, Collector(tmp_path, "--data-dir", disk / "data") as collector:
        collector.send_tcp(example(0))
        collector.settle(1)
        ballast = disks.fill(disk)
        total = 60_000
        sender = threading.Thread(target=collector.send_tcp, args=[example(i) for i in range(1, total)])
        sender.start()
        collector.wait_for_log("Pausing TCP senders")
        assert (collector.health("ready"), collector.health("alive")) == (503, 200)
        ballast.unlink()
        sender.join()
        collector.settle(total)
        (row,) = collector.query("TestMessage.TestMessage", "COUNT(TestMessage)", "COUNT_DISTINCT(tm_counter)")
        assert list(row.values()) == [total, total]
        assert collector.health("ready") == 200


def test_a_damaged_batch_is_set_aside_and_the_others_are_stored(start):
    collector = start()
    collector.hold()
    for number in range(3):
        collector.send_udp(example(number))
        wait_for(lambda: pending(collector) > number, "the journal")  # noqa: B023
    collector.stop()
    with (
        closing(sqlite3.connect(collector.data_dir / "journal.sqlite")) as db,
        db.blobopen("batches", "frames", 2) as blob,
    ):
        blob[len(blob) // 2] ^= 1
    collector.start().settle(3)
    assert counters(collector) == [0, 2]
    assert collector.metric("pbtwist_messages_rejected_total", reason="damaged") == 1
    assert (collector.data_dir / "damaged-batch-2").stat().st_size > 100


@pytest.mark.parametrize(("harm", "deaths"), [("raise BaseException('a panic')", 0), ("os.kill(os.getpid(), 9)", 5)])
def test_a_message_that_breaks_the_decoder_is_set_aside(tmp_path, start, harm, deaths):
    (tmp_path / "sitecustomize.py").write_text(SABOTAGE.format(harm))
    collector = start(env={"PYTHONPATH": str(tmp_path)})
    with collector.connect() as sock:
        sock.sendall(len32([example(1), proto(EXAMPLE).envelope("TestMessage", {"tm_name": "poison"}), example(2)]))
    for _ in range(deaths):
        assert collector.process.wait(60) == -9
        collector.spawn()
    collector.wait_for_log("(crash)")
    wait_for(lambda: not pending(collector), "the backlog")
    assert counters(collector) == [1, 2]
    assert collector.metric("pbtwist_messages_rejected_total", reason="crash") == 1
