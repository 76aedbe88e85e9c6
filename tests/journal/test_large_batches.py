"""Batches that are large and don't compress, which the journal keeps as files."""

import os
import threading

import pytest

from pbtwist.core.batches import Additions
from pbtwist.core.errors import SetupError
from pbtwist.journal.database import DamagedBatch, JournalDatabase
from testbed import disks
from testbed.collector import free_port, wait_for
from testbed.decoder import make_batch
from testbed.hv_ves import HvVes, stream
from tests.support import need
from tests.ves.support import events, reach, send, values, wire


def noise():
    return make_batch("ves:a", [os.urandom(8000) for _ in range(100)])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "journal.sqlite"


def files(path):
    return sorted(path.with_name("journal.sqlite-batches").iterdir())


def test_a_file_lasts_until_its_last_sink_confirms_and_a_stray_one_until_the_next_start(path):
    db, batch = JournalDatabase(path, 1), noise()
    db.commit([lambda: db.add(Additions([(batch, ["a", "b"])]))])
    db.commit([lambda: db.confirm("a", 2 << 20)])
    db.close()
    (file,) = files(path)
    file.with_name("2").write_bytes(b"written just before a crash")

    db = JournalDatabase(path, 1)
    assert files(path) == [file]
    assert db.totals.size == file.stat().st_size
    assert db.read("b", 1)[0].frames.equals(batch.frames)
    db.commit([lambda: db.confirm("b", 2 << 20)])
    assert files(path) == []


@pytest.mark.parametrize("harm", ["flip", "cut", "remove"])
def test_damage_to_a_file_is_noticed(path, harm):
    db = JournalDatabase(path, 1)
    db.commit([lambda: db.add(Additions([(noise(), ["a"])]))])
    (file,) = files(path)
    data = bytearray(file.read_bytes())
    data[400_000] ^= harm == "flip"
    file.unlink() if harm == "remove" else file.write_bytes(data[: -1 if harm == "cut" else None])
    with pytest.raises(DamagedBatch):
        db.read("a", 1)


def test_files_whose_database_is_gone_are_left_alone(path):
    db = JournalDatabase(path, 1)
    db.commit([lambda: db.add(Additions([(noise(), ["a"])]))])
    db.close()
    path.unlink()
    with pytest.raises(SetupError, match="which is gone"):
        JournalDatabase(path, 1)
    assert len(files(path)) == 1


def test_a_backlog_that_fills_the_disk_drains_by_itself(kafka, tmp_path):
    need(disks.available(), "root, to mount a small disk")
    topic, sent = kafka.create_topic(), events(1000, size=100_000)
    collector = HvVes(tmp_path, {"perf3gpp": stream(f"127.0.0.1:{free_port()}", topic)})
    with disks.small_disk(tmp_path / "disk", 80) as disk:
        collector.flags += ["--data-dir", disk / "data"]
        with collector:
            sender = threading.Thread(target=send, args=(collector, wire(sent)), daemon=True)
            sender.start()
            wait_for(lambda: "has filled its share" in collector.log, lambda: collector.log)
            collector.set_streams({"perf3gpp": stream(kafka.address, topic)})
            reach(collector, 1000, "hvves_messages_sent_total", timeout=40)
            wait_for(lambda: collector.health("ready") == 200, "readiness")
    assert values(kafka, topic) == sorted(sent)
