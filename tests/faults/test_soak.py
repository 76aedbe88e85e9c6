"""A short fault run on each store, and proof that its audit can fail."""

import pytest

from testbed import disks
from testbed.soak.run import Soak
from tests.support import need

BROKEN_CURSORS = {
    # It moves before the store has the rows.
    "were lost": """
from pbtwist.sinks.rows import StoreSink
from pbtwist.runtime.tasks import sleep
round = StoreSink._round
async def confirming_first(self, batches):
    await self._journal.confirm("store", batches)
    await sleep(self._reactor, 0.5)
    await round(self, batches)
StoreSink._round = confirming_first
""",
    # It is slow to move, and the store forgets its own.
    "were doubled": """
from pbtwist.journal.journal import Journal
from pbtwist.runtime.tasks import sleep
from pbtwist.stores.embedded.writing import EmbeddedDatabase
confirm = Journal.confirm
async def confirming_late(self, *arguments):
    await sleep(self._reactor, 2)
    await confirm(self, *arguments)
Journal.confirm = confirming_late
EmbeddedDatabase._unwritten = lambda self, rows, cursors: rows
""",
}


def test_the_embedded_store_with_a_disk_that_fills(tmp_path):
    need(disks.available(), "root, to mount a small disk")
    with disks.small_disk(tmp_path / "disk", 128) as disk:
        soak = Soak(tmp_path, 1, disk=disk)
        outcome = soak.run(soak.plan(kills=5))
    assert outcome.complaints == []
    assert outcome.messages > 20_000


def test_cassandra_and_kafka_through_outages(tmp_path, cassandra, kafka):
    outcome = Soak(tmp_path, 2, cassandra, kafka).run(["cut", "kill", "kill Kafka", "kill Cassandra", "kill", "kill"])
    assert outcome.complaints == []
    assert outcome.messages > 20_000


@pytest.mark.parametrize("complaint", BROKEN_CURSORS)
def test_the_audit_notices_a_broken_cursor(tmp_path, complaint):
    (tmp_path / "sitecustomize.py").write_text(BROKEN_CURSORS[complaint])
    soak = Soak(tmp_path, 3, env={"PYTHONPATH": str(tmp_path)})
    soak._check_counters = lambda: None  # they would notice too, slowly
    assert complaint in "\n".join(soak.run(["cut", "kill", "cut", "kill", "cut"]).complaints)
