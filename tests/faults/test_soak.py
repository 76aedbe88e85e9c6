"""A short fault run on each store, and proof that its audit can fail."""

import os
import sys

import pytest

from testbed import disks
from testbed.soak.run import Soak
from tests.support import need

BROKEN_CURSORS = {
    # It moves before the store has the rows.
    "were lost": """
from pbtwist.core.batches import Additions
from pbtwist.sinks.rows import RowSink
deliver = RowSink.deliver
async def confirming_first(self, round):
    await self._journal.confirm("store", round.batches, Additions())
    await self.sleep(0.5)
    return await deliver(self, round)
RowSink.deliver = confirming_first
""",
    # It is slow to move, and the store forgets its own.
    "were doubled": """
from pbtwist.journal.journal import Journal
from pbtwist.stores.embedded.writing import EmbeddedDatabase
confirm = Journal.confirm
async def confirming_late(self, *arguments):
    await self.sleep(2)
    await confirm(self, *arguments)
Journal.confirm = confirming_late
EmbeddedDatabase._unwritten = lambda self, rows, cursors: rows
""",
}


def assert_passed(outcome):
    """A run proves something only if messages were refused for each reason, and a stop left a backlog."""
    assert outcome.complaints == []
    assert outcome.messages > 15_000
    assert outcome.reasons >= {"malformed", "missing_required", "unknown_type", "truncated"}
    assert any(outcome.backlogs)
    assert outcome.given > 5000


def test_the_embedded_store_with_a_disk_that_fills(tmp_path):
    need(disks.available(), "root, to mount a small disk")
    with disks.small_disk(tmp_path / "disk", 128) as disk:
        soak = Soak(tmp_path, 1, disk=disk)
        # Each fault comes once, but for those that are only a part of another.
        faults = [each for each in dict.fromkeys(soak.plan(kills=3)) if each not in ("kill", "retry", "restart")]
        outcome = soak.run(faults)
    assert_passed(outcome)


@pytest.mark.thorough
def test_cassandra_and_kafka_through_outages(tmp_path, cassandra, kafka):
    faults = [
        "cut",
        "stop under a backlog",
        "kill Kafka",
        "kill Cassandra",
        "reload",
        "retry and kill",
        "kill and change",
    ]
    assert_passed(Soak(tmp_path, 2, cassandra, kafka).run(faults))


@pytest.mark.parametrize("complaint", BROKEN_CURSORS)
def test_the_audit_notices_a_broken_cursor(tmp_path, complaint):
    (tmp_path / "sitecustomize.py").write_text(BROKEN_CURSORS[complaint])
    soak = Soak(tmp_path, 3, env={"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])})
    soak._check_counters = lambda: None  # they would notice too, slowly
    assert complaint in "\n".join(soak.run(["cut", "kill", "cut", "kill", "cut"]).complaints)
