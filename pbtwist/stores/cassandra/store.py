"""The store itself. It settles which thread does what, and what happens when Cassandra fails."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from cassandra import InvalidRequest

from pbtwist.config.settings import Config
from pbtwist.core.batches import Batch
from pbtwist.core.errors import SetupError
from pbtwist.core.rows import LATEST_TIME, Rows, TableName
from pbtwist.core.text import counted, printable
from pbtwist.runtime.component import Context
from pbtwist.stores.cassandra import compacting, directory, expiring
from pbtwist.stores.cassandra.cluster import connect, describe, set_up, survey, tune
from pbtwist.stores.cassandra.connection import ClusterConnection
from pbtwist.stores.cassandra.driver import credentials
from pbtwist.stores.cassandra.errors import ConnectionBroken, Unreachable, explained
from pbtwist.stores.cassandra.listing import Listings
from pbtwist.stores.cassandra.schema import FORMAT, try_rights
from pbtwist.stores.cassandra.snapshot import CassandraSnapshot
from pbtwist.stores.cassandra.writing import SegmentWriter
from pbtwist.stores.contract import Bundle, NewBlock, Snapshot, Store, StoreAway, Table, WriteSummary
from pbtwist.stores.expiry_clock import TICK, ExpiryClock
from pbtwist.stores.retention import FOR_EVER, Retention

MAX_IN_FLIGHT = 16
_EXPIRE_EVERY = 6 * 3600
"""Rows that no TTL removes are deleted this often. Each time, the rest of their day is compacted again."""
_DOUBT_FOR = 600
"""While a name under `[types]` covers no table, this is how often to look whether another collector has stored one."""
_STOPPING = "the collector is stopping"


class CassandraStore(Store):
    title = "Cassandra"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._settings = context.config.cassandra
        self._thread = context.worker(self.reactor, "cassandra")
        self._sweeping_thread = context.worker(self.reactor, "sweeping")
        self._listings = Listings()
        self._clock = ExpiryClock(context)
        self._in_flight = MAX_IN_FLIGHT
        self._connection: ClusterConnection | None = None
        self._writer: SegmentWriter | None = None
        self._tuned_for: Retention | None = None
        self._for_new_rows = FOR_EVER
        self._next_look = 0.0
        self._expired_for: Retention | None = None
        self._next_expiry = 0.0
        self._trouble = StoreAway("not yet connected to Cassandra")

    def prepare(self, config: Config) -> None:
        if not self.running:  # These settings need a restart, so their files are no reason to fail a reload.
            credentials(self._settings)

    def check(self) -> str:
        settings = self._settings
        try:
            with explained(settings, connecting=True):
                session = connect(settings)
                with session.cluster:
                    found = survey(session, settings, self.retention.longest)
                    if "events" not in found.missing:
                        try_rights(session, settings.keyspace)
        except StoreAway as away:
            raise SetupError(str(away)) from None
        state = "will be created, with" if "" in found.missing else "has"
        lacking = ", and its tables will be created" if found.missing and "" not in found.missing else ""
        if found.alterations:
            lacking = f", and will be upgraded to format {FORMAT}"
        return (
            f"Cassandra {found.version}, {counted(found.nodes[found.local_dc], 'node')} in {found.local_dc};"
            f" the keyspace {settings.keyspace} {state} {describe(found.replication)}{lacking}"
        )

    def start(self) -> None:
        self.every(1, self._mend)
        self.every(TICK, lambda: self._sweeping_thread(self._clock.tick))
        self.every(60, lambda: self._sweeping_thread(self._sweep))

    async def open(self) -> None:
        await self._thread(self._connect)

    async def close(self) -> None:
        """This takes a thread of its own, as a write may be waiting for a cluster that hangs."""
        await self.context.worker(self.reactor, "closing")(self._give_up, self._connection, StoreAway(_STOPPING))

    async def write(self, rows: Sequence[Rows]) -> None:
        await self._thread(self._write, rows)

    async def retract(self, write: WriteSummary) -> bool:
        await self._thread(self._erase, write)
        return False

    async def adopt(self, batches: Sequence[Batch], rows: Sequence[Rows]) -> list[int]:
        """0.1.0 may have cut other segments, which these would not overwrite."""
        if rows:
            await self.retract(WriteSummary.of(rows, batches))
        return []

    def tables(self) -> list[Table]:
        with self._in_use() as connection:
            return directory.tables(connection)

    @contextmanager
    def snapshot(self, table: TableName, variant: str, start: int = 0, end: int = LATEST_TIME) -> Iterator[Snapshot]:
        with self._in_use() as connection:
            bundles = self._listings.bundles(connection, table, variant, max(start, 0), min(end, LATEST_TIME))
        yield CassandraSnapshot(bundles, self._in_use, self._imposed.expired_until(table, self.context.now()))

    def flush(self, table: TableName) -> None:
        with self._in_use() as connection:
            self._listings.flush(connection, table)

    def replace(self, table: TableName, old: Sequence[Bundle], new: Sequence[NewBlock]) -> bool:
        (block,) = new
        with block.path.open("rb") as file, self._in_use() as connection:
            return compacting.replace(connection, self._listings, table, old, block, file)

    def leave(self, table: TableName, raw: Sequence[Bundle]) -> None:
        with self._in_use() as connection:
            compacting.leave(connection, table, raw)

    def span(self, table: TableName) -> tuple[int, int] | None:
        with self._in_use() as connection:
            strays = self._listings.strays(connection, table)
            ends = [*directory.span(connection, table), *(end for each in strays for end in (each.first, each.last))]
        return (min(ends), max(ends)) if ends else None

    def drop(self, table: TableName) -> str:
        with self._in_use() as connection:
            compacting.drop(connection, table)
        keyspace = self._settings.keyspace
        return (
            "Cassandra frees the space of dropped rows when it next rewrites their files, which it never does with old"
            f" files in which nothing expires. To free it now, run on each node: nodetool flush {keyspace}"
            f" && nodetool garbagecollect {keyspace}"
        )

    def reveal(self, table: TableName) -> None:
        """Have snapshots list the days whose only write was cut short, which no change has announced."""
        with self._in_use() as connection:
            days = {hour // 24 for hour in directory.hours(connection, table)}
            if hidden := days - {day for day, writer, _ in directory.changes(connection, table) if writer >= 0}:
                directory.announce_all(connection, table, hidden)

    @property
    def _imposed(self) -> Retention:
        """This applies to all rows, beside the retention with which each was stored."""
        return self.retention if self._settings.expire_stored_rows else FOR_EVER

    @contextmanager
    def _in_use(self) -> Iterator[ClusterConnection]:
        if (connection := self._connection) is None:
            raise StoreAway(str(self._trouble))
        try:
            with explained(self._settings):
                yield connection
        except ConnectionBroken as broken:
            self._thread(self._give_up, connection, broken)
            raise

    def _sweep(self) -> None:
        with suppress(StoreAway), self._in_use() as connection:
            compacting.sweep(connection, self._listings)
            retention, now = self.retention, self.reactor.seconds()
            if retention != self._expired_for or now >= self._next_expiry:
                expiring.sweep(connection, self._imposed, int(self._clock.now() * 1e6))
                if retention != self._expired_for and not self._settings.expire_stored_rows:
                    self._tell_outliving(expiring.outliving(connection, retention))
                self._expired_for, self._next_expiry = retention, now + _EXPIRE_EVERY

    def _tell_outliving(self, tables: Sequence[TableName]) -> None:
        if tables:
            self.log.warn(
                "Rows of {count}, such as {table}, were stored under a longer `retention` or none, which they keep."
                " To apply today's to them, set `expire_stored_rows = true` under [cassandra]",
                count=counted(len(tables), "table"),
                table=printable(str(tables[0])),
            )

    async def _mend(self) -> None:
        """Connect again if need be, since a collector that only answers queries has no write that would."""
        if self._connection is None:
            with suppress(StoreAway):
                await self.open()

    # The rest is called in the store's thread.

    def _connect(self, rows: Sequence[Rows] = ()) -> SegmentWriter:
        if not self.running:
            raise StoreAway(_STOPPING)
        if self._connection is None:
            try:
                with explained(self._settings, connecting=True):
                    self._connection = set_up(self._settings, self.retention.longest)
            except StoreAway as away:
                if not (isinstance(away, Unreachable) and isinstance(self._trouble, Unreachable)):
                    self._trouble = away
                raise StoreAway(str(self._trouble)) from away  # One outage has one text.
        retention, kept, now = self.retention, self._for_new_rows, self.reactor.seconds()
        if retention != self._tuned_for or (kept.doubted and now >= self._next_look):
            with self._in_use() as connection:
                if retention != self._tuned_for:
                    tune(connection.session, self._settings.keyspace, retention.longest)
                # A TTL can't be taken back, so a name that may be misspelt must count when the rows are written.
                stored = directory.tables(connection) if retention.by_name else []
            kept = retention.doubting(table.name for table in stored)
            self._tuned_for, self._next_look = retention, now + _DOUBT_FOR
        kept = kept.confirmed_by(each.table for each in rows)
        if not self._writer or kept != self._for_new_rows:
            self._writer, self._for_new_rows = SegmentWriter(self._connection, kept), kept
        return self._writer

    def _write(self, rows: Sequence[Rows]) -> None:
        writer = self._connect(rows)
        with self._in_use() as connection:
            try:
                with explained(self._settings):
                    for requests in writer.steps(rows):
                        connection.run(requests, self._in_flight)
            except Exception as error:
                self._writer = None
                self._in_flight = 1  # Or a cluster that is only overloaded would get the same burst, and fail again.
                if isinstance(error, StoreAway) and not isinstance(error.__cause__, InvalidRequest):
                    raise
                writer.try_writing()  # If the cluster takes this, the rows are at fault.
                raise RuntimeError(str(error)) from error
        self._in_flight = min(self._in_flight + 1, MAX_IN_FLIGHT)

    def _erase(self, write: WriteSummary) -> None:
        writer = self._connect()
        with self._in_use():
            writer.erase(write)

    def _give_up(self, connection: ClusterConnection | None, trouble: StoreAway) -> None:
        if connection and connection is self._connection:
            self._trouble = trouble
            self._connection = self._writer = None
            connection.close()
