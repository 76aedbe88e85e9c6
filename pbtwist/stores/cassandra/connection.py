"""Connects to a cluster, and makes sure that it has our schema. Everything here blocks."""

import threading
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

from cassandra.cluster import NoHostAvailable, ResponseFuture, Session
from cassandra.query import PreparedStatement, Statement
from twisted.logger import Logger

from pbtwist.config.cassandra import CassandraSettings
from pbtwist.core.text import counted
from pbtwist.stores.cassandra import schema
from pbtwist.stores.cassandra.driver import REQUEST_TIMEOUT, is_contact_point, new_cluster
from pbtwist.stores.contract import StoreAway

PATIENCE = REQUEST_TIMEOUT + 3
"""No wait lasts longer than this many seconds. The driver's own timers stop when its last connection closes."""

_READ_AHEAD = 4

Label = TypeVar("Label")
CqlRow = tuple[Any, ...]

log = Logger()


@dataclass(frozen=True)
class Survey:
    """A Survey says what a cluster is, and which parts of our schema it lacks."""

    version: str
    local_dc: str
    nodes: Counter[str]
    replication: dict[str, int]  # The keyspace has this replication, or would be made with it.
    missing: dict[str, str]  # This has the DDL for each missing part, under the names of `schema.definitions`.


def connect(settings: CassandraSettings) -> Session:
    """Return a session. The caller must shut its `cluster` down when done."""
    cluster = new_cluster(settings)
    try:
        return cluster.connect()
    except BaseException as error:
        centres = {host.datacenter for host in cluster.metadata.all_hosts() if host.datacenter}
        cluster.shutdown()
        if isinstance(error, NoHostAvailable) and centres and settings.local_dc not in {None, *centres}:
            raise StoreAway(_no_such_centre("local_dc", settings.local_dc, centres)) from error
        raise


def survey(session: Session, settings: CassandraSettings, retention: float | None) -> Survey:
    """Inspect the cluster without changing it, and raise StoreAway if it won't do."""
    hosts = [host for host in session.cluster.metadata.all_hosts() if host.datacenter]
    version = min((host.release_version for host in hosts if host.release_version), key=_major)
    if _major(version) < 5:
        raise StoreAway(f"Cassandra is version {version}; pbtwist needs 5.0 or later, for its storage-attached index")
    nodes = Counter(host.datacenter for host in hosts)
    given = {host.datacenter for host in hosts if is_contact_point(session.cluster, host)}
    if not settings.local_dc and len(given) > 1:
        raise StoreAway(f"Cassandra's `hosts` are in several data centres ({', '.join(sorted(given))}): set `local_dc`")
    local_dc = settings.local_dc or session.cluster.get_control_connection_host().datacenter

    def look_up(columns: str, table: str) -> list[CqlRow]:
        query = f"SELECT {columns} FROM system_schema.{table} WHERE keyspace_name = %s"
        return list(session.execute(query, [settings.keyspace]))

    present = {name for (name,) in look_up("index_name", "indexes")}
    for name, comment in look_up("table_name, comment", "tables"):
        if name in schema.TABLES:
            _check_format(f"{settings.keyspace}.{name}", comment)
            present.add(name)
    replication = schema.replicas(settings, local_dc, nodes[local_dc])
    for (actual,) in look_up("replication", "keyspaces"):
        replication = {key: int(count.partition("/")[0]) for key, count in actual.items() if count[:1].isdigit()}
        present.add("")
    if "" not in present:
        _check_replication(replication, nodes)
    definitions = schema.definitions(settings.keyspace, replication, retention)
    return Survey(version, local_dc, nodes, replication, {k: v for k, v in definitions.items() if k not in present})


def _major(version: str) -> int:
    return int(version.partition(".")[0])


def _no_such_centre(setting: str, name: str | None, centres: Iterable[str]) -> str:
    return f"`{setting}` names the data centre {name!r}, but Cassandra has only {', '.join(sorted(centres))}"


def _check_format(table: str, comment: str) -> None:
    version = schema.format_of(comment)
    if version is None:
        raise StoreAway(f"Cassandra's table {table} is not pbtwist's: choose another keyspace")
    if version > schema.FORMAT:
        raise StoreAway(f"Cassandra's table {table} has format {version}, from a newer pbtwist: upgrade this one")


def _check_replication(replication: dict[str, int], nodes: Counter[str]) -> None:
    for centre, count in replication.items():
        if centre not in nodes:
            raise StoreAway(_no_such_centre("replication", centre, nodes))
        if count > nodes[centre]:
            has = counted(nodes[centre], "node")
            raise StoreAway(f"`replication` asks for {count} replicas in {centre}, which has only {has}")


def describe(replication: dict[str, int]) -> str:
    return "replication " + ", ".join(
        str(count) if centre == "replication_factor" else f"{count} in {centre}"
        for centre, count in replication.items()
    )


class ClusterConnection:
    """Making a ClusterConnection connects, creates what the schema lacks, and prepares the statements."""

    def __init__(self, settings: CassandraSettings, retention: float | None) -> None:
        with ExitStack() as on_error:
            self._session = connect(settings)
            on_error.callback(self.close)
            found = survey(self._session, settings, retention)
            for name, statement in found.missing.items():
                self._session.execute(statement)
                if not name:
                    how = describe(found.replication)
                    log.info("Created Cassandra's keyspace {name}, with {how}", name=settings.keyspace, how=how)
            self.cql = schema.prepare(self._session, settings.keyspace)
            on_error.pop_all()

    def close(self) -> None:
        self._session.cluster.shutdown()

    def timestamp(self, after: int = 0) -> int:
        """Return a write time. It and all that follow are later than `after`, even if another clock gave that."""
        return self._session.cluster.timestamp_generator.after(after)

    def rows(self, prepared: PreparedStatement, *values: object) -> list[CqlRow]:
        return [row for _, page in self.pages([(None, prepared.bind(values))]) for row in page]

    def run(self, statements: Iterable[Statement], at_once: int = _READ_AHEAD) -> None:
        deque(self.pages(((None, statement) for statement in statements), at_once), maxlen=0)

    def pages(
        self, queries: Iterable[tuple[Label, Statement]], at_once: int = _READ_AHEAD
    ) -> Iterator[tuple[Label, list[CqlRow]]]:
        """Yield each page of each statement in order, with the statement's label, while the next few are fetched.

        After a failure nothing more is sent, and what is in flight ends before the failure is raised.
        """
        send = self._session.execute_async
        started = ((label, statement, send(statement)) for label, statement in queries)
        ahead = deque(islice(started, at_once))
        while ahead:
            label, statement, future = ahead.popleft()
            try:
                result = _ended(future).result()
            except Exception:
                for *_, other in ahead:
                    _ended(other)
                raise
            if result.paging_state:
                ahead.appendleft((label, statement, send(statement, paging_state=result.paging_state)))
            else:
                ahead.extend(islice(started, 1))
            yield label, result.current_rows


def _ended(future: ResponseFuture) -> ResponseFuture:
    done = threading.Event()
    future.add_callbacks(lambda _: done.set(), lambda _: done.set())
    if not done.wait(PATIENCE):
        raise TimeoutError
    return future
