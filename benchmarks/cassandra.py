"""The Cassandra store on one real node, beside Contrail's two layouts.

A real collector takes each workload over TCP, with its own compaction held. Those very rows are then read back and
written again in Contrail's layouts, in tables that have the compressor of ours. Each layout gets a warm-up, and then a
new keyspace. Cassandra's CPU time is that of its whole process, with the flush to disk and one compaction, and its disk
space is that of the keyspace's files after both.

The collector's own rate and the scans are not compared with Contrail, and are measured on many more rows.
"""

import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import cassandra_contrail as contrail
from benchmarks.figures import Figure, show
from benchmarks.yardstick.workloads import envelopes
from pbtwist.config.cassandra import CassandraSettings
from pbtwist.core.rows import TIME, Column, TableName
from pbtwist.stores.contract import Scan
from testbed.cassandra import Cassandra, new_keyspace
from testbed.collector import Collector, len32, wait_for
from testbed.stores import Driven, cassandra_store, running_reactor

ROWS_PER_MESSAGE = {"small": 3, "wide": 133}
QUEUES = TableName("Router", "Router.ports.queues")
SYSTEM = Column("Router.system", "string", tag=True, series=True)
SENDERS, PERIOD = 200, 10
_IDLE_TIME = 5


class Cost(NamedTuple):
    rows_per_second: float  # of Cassandra's CPU
    bytes_per_row: float


class Bench:
    def __init__(self, node: Cassandra, reactor: object, folder: Path, quick: bool) -> None:
        self._node = node
        self._reactor = reactor
        self._folder = folder
        self._rows = 100_000 if quick else 300_000
        self._repeats = 6 if quick else 10
        self._trickle = 10 if quick else 60

    @contextmanager
    def _collector(self) -> Iterator[tuple[Collector, str]]:
        keyspace = new_keyspace()
        with Collector(self._folder / keyspace, *self._node.flags(keyspace)) as collector:
            wait_for(lambda: collector.metric("pbtwist_store_up"), "the schema")
            collector.hold_compaction()
            yield collector, keyspace

    @contextmanager
    def _store(self, keyspace: str) -> Iterator[Driven]:
        settings = CassandraSettings(hosts=(self._node.address,), keyspace=keyspace)
        store = Driven(self._reactor, cassandra_store(self._reactor, settings, None))
        try:
            yield store.open()
        finally:
            store.close()

    def _node_seconds(self, work: Callable[[], object], keyspace: str) -> float:
        before = self._node.cpu_seconds()
        work()
        self._node.nodetool("flush", keyspace)
        self._node.nodetool("compact", keyspace)  # a flush always uses LZ4, whatever the table's compression
        return self._node.cpu_seconds() - before

    def layouts(self, workload: str) -> Iterator[Figure]:
        messages = list(envelopes(workload, self._rows // ROWS_PER_MESSAGE[workload]))
        count = len(messages) * ROWS_PER_MESSAGE[workload]
        for times in (self._repeats, 1):  # The first is a warm-up, which is long as there are few writes for each row.
            with self._collector() as (collector, keyspace):
                self._node_seconds(lambda: None, keyspace)  # Cassandra has yet to finish with the new tables.
                seconds = self._node_seconds(partial(_deliver, collector, messages, times), keyspace)
        ours = Cost(count / seconds, self._node.disk_bytes(keyspace) / count)
        with self._store(keyspace) as store:
            rows = contrail.read_rows(store)
        assert len(rows) == count
        r5, r4 = (self._contrail(layout, rows, keyspace) for layout in (contrail.R5, contrail.R4))

        faster, smaller = ours.rows_per_second / r5.rows_per_second, ours.bytes_per_row / r5.bytes_per_row
        yield Figure(
            f"Cassandra, {workload}, {count:,} rows in each layout: rows per CPU-second of Cassandra",
            f"{ours.rows_per_second:,.0f}",
            f"Contrail R5 {r5.rows_per_second:,.0f} ({faster:.1f}x); R4.1 {r4.rows_per_second:,.0f}",
            "15x R5",
            faster >= 15,
        )
        yield Figure(
            f"Cassandra, {workload}: bytes a row on disk",
            f"{ours.bytes_per_row:.1f}",
            f"Contrail R5 {r5.bytes_per_row:.1f} ({smaller:.2f}x); R4.1 {r4.bytes_per_row:.1f}",
            "0.5x R5",
            smaller <= 0.5,
        )
        with self._collector() as (collector, keyspace):
            before = collector.cpu_seconds()
            self._node_seconds(lambda: _deliver(collector, messages, self._repeats), keyspace)
            own_rate = count * self._repeats / (collector.cpu_seconds() - before)
        goal = ("400,000", own_rate >= 400_000) if workload == "wide" else ("", None)
        yield Figure(f"Cassandra, {workload}: rows per CPU-second of the collector", f"{own_rate:,.0f}", "", *goal)
        if workload == "wide":
            yield from self._scans(keyspace)

    def _contrail(self, layout: contrail.Layout, rows: Sequence[contrail.Row], our_keyspace: str) -> Cost:
        with self._node.session() as session:
            ours = "SELECT compression FROM system_schema.tables WHERE keyspace_name = %s AND table_name = 'segments'"
            compression = dict(session.execute(ours, [our_keyspace]).one().compression)
            for some in (rows[: len(rows) // 10] if layout is contrail.R4 else rows, rows):  # the first is a warm-up
                layout.create(session, keyspace := new_keyspace(), compression)
                self._node_seconds(lambda: None, keyspace)
                seconds = self._node_seconds(lambda: layout.write(session, keyspace, some), keyspace)  # noqa: B023
        return Cost(len(rows) / seconds, self._node.disk_bytes(keyspace) / len(rows))

    def _scans(self, keyspace: str) -> Iterator[Figure]:
        with self._store(keyspace) as store:

            def cost(scan: Scan, times: int) -> tuple[int, float]:
                """The rows of one scan, and the CPU time of this process and Cassandra together."""
                for _ in range(2):  # the first is a warm-up
                    before = time.process_time() + self._node.cpu_seconds()
                    rows = sum(len(batch) for _ in range(times) for batch in store.scan(scan))
                return rows // times, (time.process_time() + self._node.cpu_seconds() - before) / times

            columns = [TIME, SYSTEM, Column(f"{QUEUES.stat_attr}.bytes", "uint")]
            (every,) = (table.columns for table in store.tables() if table.name == QUEUES)
            rows, full = cost(Scan(QUEUES, columns), 1)
            _, widest = cost(Scan(QUEUES, every), 1)
            _, one = cost(Scan(QUEUES, columns, tags=[{SYSTEM: "r7"}]), 10)
        yield Figure(
            f"Cassandra, wide: rows scanned per CPU-second, client and server, three columns of {rows:,} rows",
            f"{rows / full:,.0f}",
            f"all {len(every)} columns {rows / widest:,.0f}",
            "1,000,000",
            rows / full >= 1e6,
        )
        yield Figure(
            "Cassandra, wide: CPU time of a scan for one router out of 200",
            f"{one * 1000:.0f} ms",
            f"a full scan {full * 1000:.0f} ms ({one / full:.3f}x)",
            "0.1x",
            one / full < 0.1,
        )

    def trickle(self) -> Iterator[Figure]:
        """Each message is a batch of its own, so segments are as small as they get."""
        messages = list(envelopes("wide", SENDERS * self._trickle // PERIOD))
        rows = len(messages) * ROWS_PER_MESSAGE["wide"]

        def send() -> None:
            began = time.monotonic()
            for number, message in enumerate(messages):
                time.sleep(max(0, began + number * PERIOD / SENDERS - time.monotonic()))
                collector.send_udp(message, source=f"127.0.1.{number % SENDERS + 1}")
            collector.settle(len(messages))

        with self._collector() as (collector, keyspace):
            idle = self._node.cpu_seconds()
            time.sleep(_IDLE_TIME)
            idle = self._node.cpu_seconds() - idle
            before, began = collector.cpu_seconds(), time.monotonic()
            node_seconds = self._node_seconds(send, keyspace)
            own_seconds, elapsed = collector.cpu_seconds() - before, time.monotonic() - began
        yield Figure(
            f"Cassandra, trickle: {SENDERS} senders, a wide message from each every {PERIOD} s",
            f"collector {own_seconds / elapsed:.0%} of a core, Cassandra {node_seconds / elapsed:.0%};"
            f" {rows / node_seconds:,.0f} rows per CPU-second of Cassandra;"
            f" {self._node.disk_bytes(keyspace) / rows:.1f} bytes a row",
            f"idle Cassandra {idle / _IDLE_TIME:.0%} of a core",
        )


def _deliver(collector: Collector, messages: Sequence[bytes], times: int = 1) -> None:
    before, stream = collector.metric("pbtwist_sink_delivered_total", sink="store"), len32(messages)
    with collector.connect() as sock:
        for _ in range(times):
            sock.sendall(stream)
    collector.settle(int(before) + len(messages) * times, timeout=300)


def measure(quick: bool = False) -> Iterator[Figure]:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        node = stack.enter_context(Cassandra(folder / "node", measuring=True))
        bench = Bench(node, stack.enter_context(running_reactor()), folder, quick)
        for workload in ("wide", "small"):
            yield from bench.layouts(workload)
        yield from bench.trickle()


if __name__ == "__main__":
    show(measure(quick="--quick" in sys.argv))
