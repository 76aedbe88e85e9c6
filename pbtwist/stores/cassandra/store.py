"""The Store itself: which thread does what, and what happens when Cassandra fails."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import pyarrow as pa
from twisted.internet import defer
from twisted.internet.defer import Deferred, DeferredList, DeferredSemaphore
from twisted.python.failure import Failure

from pbtwist.config.cassandra import CassandraSettings
from pbtwist.core.errors import SetupError
from pbtwist.core.rows import Rows, TableName
from pbtwist.runtime.tasks import Reactor, Worker, background, sleep
from pbtwist.stores.cassandra import reading
from pbtwist.stores.cassandra.connection import PATIENCE, ClusterConnection, connect, count_nodes, describe, survey
from pbtwist.stores.cassandra.driver import credentials
from pbtwist.stores.cassandra.errors import ConnectionBroken, Unreachable, explained
from pbtwist.stores.cassandra.schema import try_rights
from pbtwist.stores.cassandra.writing import Writer, check_retention
from pbtwist.stores.contract import Scan, StoreAway, Table

MAX_IN_FLIGHT = 16
_RECONNECT_DELAY = 1


class CassandraStore:
    def __init__(self, reactor: Reactor, settings: CassandraSettings, retention: float | None) -> None:
        check_retention(retention)
        credentials(settings)
        self._reactor = reactor
        self._settings = settings
        self._retention = retention
        self._thread = Worker(reactor, "cassandra")
        self._in_flight = MAX_IN_FLIGHT
        self._mending: Deferred[None] | None = None
        self._closed = False

        # Only `_thread` changes these.
        self._connection: ClusterConnection | None = None
        self._writer: Writer | None = None
        self._trouble = StoreAway("not yet connected to Cassandra")

    def open(self) -> Deferred[None]:
        return self._thread(self._connected).addCallback(lambda _: None)

    def write(self, rows: Sequence[Rows]) -> Deferred[None]:
        return Deferred.fromCoroutine(self._write(rows))

    def close(self) -> Deferred[None]:
        self._closed = True
        if self._mending:
            self._mending.cancel()
        return self._thread(lambda: self._give_up(self._connection, StoreAway("the collector is stopping")))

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
    def _in_use(self) -> Iterator[ClusterConnection]:
        if (connection := self._connection) is None:
            raise StoreAway(str(self._trouble))
        try:
            with explained(self._settings):
                yield connection
        except ConnectionBroken as broken:
            self._reactor.callFromThread(self._replace, connection, broken)
            raise

    def _connected(self) -> tuple[ClusterConnection, Writer]:
        if self._closed:
            raise StoreAway("the collector is stopping")
        if self._connection is None:
            try:
                with explained(self._settings, connecting=True):
                    self._connection = ClusterConnection(self._settings, self._retention)
            except StoreAway as away:
                if not (isinstance(away, Unreachable) and isinstance(self._trouble, Unreachable)):
                    self._trouble = away
                raise StoreAway(str(self._trouble)) from away  # one outage has one text, and so one line in the log
        self._writer = self._writer or Writer(self._connection, self._retention)
        return self._connection, self._writer

    def _give_up(self, connection: ClusterConnection | None, trouble: StoreAway) -> None:
        if connection and connection is self._connection:
            self._trouble = trouble
            self._connection = self._writer = None
            connection.close()

    def _replace(self, connection: ClusterConnection, broken: ConnectionBroken) -> None:
        """In the background, since a collector that only answers queries has no write that would reconnect."""
        if self._closed:
            return
        self._thread(self._give_up, connection, broken)
        if self._mending:
            self._mending.cancel()
        self._mending = background(self._mend(), "Reconnecting to Cassandra")

    async def _mend(self) -> None:
        while True:
            with suppress(StoreAway):
                await self._thread(self._connected)
                return
            await sleep(self._reactor, _RECONNECT_DELAY)

    def _forget_writer(self) -> None:
        self._writer = None

    async def _write(self, rows: Sequence[Rows]) -> None:
        connection, writer = await self._thread(self._connected)
        steps = writer.steps(rows)
        try:
            with explained(self._settings):
                while (requests := await self._thread(next, steps, None)) is not None:
                    await self._send_all(connection, requests)
        except BaseException as error:
            self._thread(self._forget_writer)
            self._in_flight = 1  # or a cluster that is only overloaded would get the same burst, and fail again
            if isinstance(error, ConnectionBroken):
                self._replace(connection, error)
            raise
        self._in_flight = min(self._in_flight + 1, MAX_IN_FLIGHT)

    async def _send_all(self, connection: ClusterConnection, requests: list[Any]) -> None:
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

    def _send(self, connection: ClusterConnection, request: Any) -> Deferred[None]:
        confirmed = Deferred[None]()

        def fire(outcome: Failure | None) -> None:
            with suppress(defer.AlreadyCalledError):  # a request that was sent to two nodes may be answered twice
                confirmed.callback(None) if outcome is None else confirmed.errback(outcome)

        connection.send(request).add_callbacks(
            lambda _: self._reactor.callFromThread(fire, None),
            lambda error: self._reactor.callFromThread(fire, Failure(error)),
        )
        return confirmed.addTimeout(PATIENCE, self._reactor, lambda *_: Failure(TimeoutError()))


def check(settings: CassandraSettings, retention: float | None) -> str:
    """Say what is there, or raise SetupError with what to fix. It blocks, and creates nothing."""
    check_retention(retention)
    try:
        with explained(settings, connecting=True):
            session = connect(settings)
            with session.cluster:
                found = survey(session, settings, retention)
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
