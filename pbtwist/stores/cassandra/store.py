"""The store itself. It settles which thread does what, and what happens when Cassandra fails."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress

import pyarrow as pa
from cassandra import InvalidRequest
from cassandra.query import BatchStatement
from twisted.internet import defer
from twisted.internet.defer import CancelledError, Deferred, DeferredList, DeferredSemaphore
from twisted.python.failure import Failure

from pbtwist.config.settings import Config
from pbtwist.core.batches import Batch
from pbtwist.core.errors import SetupError
from pbtwist.core.rows import Rows, TableName
from pbtwist.runtime.component import Context
from pbtwist.runtime.tasks import back_off
from pbtwist.stores.cassandra import reading
from pbtwist.stores.cassandra.connection import PATIENCE, ClusterConnection, connect, count_nodes, describe, survey
from pbtwist.stores.cassandra.driver import credentials
from pbtwist.stores.cassandra.errors import ConnectionBroken, Unreachable, explained
from pbtwist.stores.cassandra.schema import try_rights
from pbtwist.stores.cassandra.writing import Writer, check_retention
from pbtwist.stores.contract import Scan, Store, StoreAway, Table, WriteSummary

MAX_IN_FLIGHT = 16


class CassandraStore(Store):
    title = "Cassandra"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._settings, self._retention = context.config.cassandra, context.config.retention
        self._thread = context.worker(self.reactor, "cassandra")
        self._in_flight = MAX_IN_FLIGHT
        self._mending: Deferred[None] | None = None

        # Only `_thread` makes these, or closes them.
        self._connection: ClusterConnection | None = None
        self._writer: Writer | None = None
        self._trouble = StoreAway("not yet connected to Cassandra")

    def prepare(self, config: Config) -> None:
        if not self.running:  # These settings need a restart, so their files are no reason to fail a reload.
            check_retention(self._retention)
            credentials(self._settings)

    def check(self) -> str:
        settings = self._settings
        try:
            with explained(settings, connecting=True):
                session = connect(settings)
                with session.cluster:
                    found = survey(session, settings, self._retention)
                    if "events" not in found.missing:
                        try_rights(session, settings.keyspace)
        except StoreAway as away:
            raise SetupError(str(away)) from None
        state = "will be created, with" if "" in found.missing else "has"
        lacking = ", and its tables will be created" if found.missing and "" not in found.missing else ""
        return (
            f"Cassandra {found.version}, {count_nodes(found.nodes[found.local_dc])} in {found.local_dc};"
            f" the keyspace {settings.keyspace} {state} {describe(found.replication)}{lacking}"
        )

    async def open(self) -> None:
        await self._thread(self._connected)

    async def close(self) -> None:
        await self._thread(lambda: self._give_up(self._connection, StoreAway("the collector is stopping")))

    async def write(self, rows: Sequence[Rows]) -> None:
        connection, writer = await self._thread(self._connected)
        steps = writer.steps(rows)
        with self._in_use(connection):
            try:
                with explained(self._settings):
                    while (requests := await self._thread(next, steps, None)) is not None:
                        await self._send_all(connection, requests)
            except Exception as error:
                self._writer = None
                self._in_flight = 1  # Or a cluster that is only overloaded would get the same burst, and fail again.
                if isinstance(error, StoreAway | CancelledError) and not isinstance(error.__cause__, InvalidRequest):
                    raise
                await self._thread(writer.try_writing)  # If the cluster takes this, the rows are at fault.
                raise RuntimeError(str(error)) from error
        self._in_flight = min(self._in_flight + 1, MAX_IN_FLIGHT)

    async def retract(self, write: WriteSummary) -> bool:
        connection, writer = await self._thread(self._connected)
        with self._in_use(connection):
            await self._thread(writer.erase, write)
        return False

    async def adopt(self, batches: Sequence[Batch], rows: Sequence[Rows]) -> list[int]:
        """0.1.0 may have cut other segments, which these would not overwrite."""
        if rows:
            await self.retract(WriteSummary.of(rows, batches))
        return []

    def tables(self) -> list[Table]:
        with self._in_use() as connection:
            return reading.tables(connection)

    def scan(self, scan: Scan) -> Generator[pa.RecordBatch, None, None]:
        with self._in_use() as connection:
            yield from reading.scan(connection, scan)

    def span(self, table: TableName) -> tuple[int, int] | None:
        with self._in_use() as connection:
            return reading.span(connection, table)

    def drop(self, table: TableName) -> None:
        with self._in_use() as connection:
            reading.drop(connection, table)

    @contextmanager
    def _in_use(self, connection: ClusterConnection | None = None) -> Iterator[ClusterConnection]:
        if (connection := connection or self._connection) is None:
            raise StoreAway(str(self._trouble))
        try:
            with explained(self._settings):
                yield connection
        except ConnectionBroken as broken:
            self._thread(self._give_up, connection, broken)
            self.reactor.callFromThread(self._mend)
            raise

    def _connected(self) -> tuple[ClusterConnection, Writer]:
        if not self.running:
            raise StoreAway("the collector is stopping")
        if self._connection is None:
            try:
                with explained(self._settings, connecting=True):
                    self._connection = ClusterConnection(self._settings, self._retention)
            except StoreAway as away:
                if not (isinstance(away, Unreachable) and isinstance(self._trouble, Unreachable)):
                    self._trouble = away
                raise StoreAway(str(self._trouble)) from away  # One outage has one text.
        self._writer = self._writer or Writer(self._connection, self._retention)
        return self._connection, self._writer

    def _give_up(self, connection: ClusterConnection | None, trouble: StoreAway) -> None:
        if connection and connection is self._connection:
            self._trouble = trouble
            self._connection = self._writer = None
            connection.close()

    def _mend(self) -> None:
        """Connect again in the background, since a collector that only answers queries has no write that would."""

        async def reconnect() -> None:
            for delay in back_off():
                with suppress(StoreAway):
                    await self.open()
                    break
                await self.sleep(delay)

        if self._mending:
            self._mending.cancel()
        if self.running:
            self._mending = self.run(reconnect())

    async def _send_all(self, connection: ClusterConnection, requests: list[BatchStatement]) -> None:
        """After a failure nothing more is sent, and what is in flight ends before the failure is raised."""
        slots = DeferredSemaphore(self._in_flight)
        failures: list[Failure] = []
        sent = []
        for request in requests:
            await slots.acquire()
            if failures:
                break
            sent.append(self._send(connection, request).addErrback(failures.append).addBoth(lambda _: slots.release()))
        await DeferredList(sent)
        if failures:
            failures[0].raiseException()

    def _send(self, connection: ClusterConnection, request: BatchStatement) -> Deferred[None]:
        confirmed = Deferred[None]()

        def fire(outcome: Failure | None) -> None:
            with suppress(defer.AlreadyCalledError):  # A request that was sent to two nodes may be answered twice.
                confirmed.callback(None) if outcome is None else confirmed.errback(outcome)

        connection.send(request).add_callbacks(
            lambda _: self.reactor.callFromThread(fire, None),
            lambda error: self.reactor.callFromThread(fire, Failure(error)),
        )
        return confirmed.addTimeout(PATIENCE, self.reactor, lambda *_: Failure(TimeoutError()))
