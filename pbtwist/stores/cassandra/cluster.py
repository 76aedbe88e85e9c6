"""Connects to a cluster, and makes sure that it has our schema. Everything here blocks."""

from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

from cassandra import ConsistencyLevel, RequestValidationException
from cassandra.cluster import NoHostAvailable, Session
from cassandra.encoder import cql_quote
from cassandra.query import SimpleStatement
from twisted.logger import Logger

from pbtwist.config.cassandra import CassandraSettings
from pbtwist.core.text import counted
from pbtwist.stores.cassandra import migration, schema
from pbtwist.stores.cassandra.connection import ClusterConnection, CqlRow
from pbtwist.stores.cassandra.driver import is_contact_point, new_cluster
from pbtwist.stores.contract import StoreAway

log = Logger()


@dataclass(frozen=True)
class Survey:
    """A Survey says what a cluster is, and which parts of our schema it lacks."""

    version: str
    local_dc: str
    nodes: Counter[str]
    replication: dict[str, int]  # The keyspace has this replication, or would be made with it.
    missing: dict[str, str]  # This has the DDL for each missing part, under the names of `schema.definitions`.
    alterations: list[str]  # This is the DDL for the tables that have an earlier format.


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

    look_up = partial(_look_up, session, settings.keyspace)
    present = {name for (name,) in look_up("index_name", "indexes")}
    alterations = []
    for name, comment in look_up("table_name, comment", "tables"):
        if name in schema.TABLES:
            if _checked_format(f"{settings.keyspace}.{name}", comment) < schema.FORMAT:
                alterations += migration.alterations(settings.keyspace, name)
            present.add(name)
    replication = schema.replicas(settings, local_dc, nodes[local_dc])
    for (actual,) in look_up("replication", "keyspaces"):
        replication = {key: int(count.partition("/")[0]) for key, count in actual.items() if count[:1].isdigit()}
        present.add("")
    if "" not in present:
        _check_replication(replication, nodes)
    if (needed := {"TWO": 2, "THREE": 3}.get(settings.consistency, 0)) > sum(replication.values()):
        has = f"the keyspace {settings.keyspace} {'has' if '' in present else 'would have'} {describe(replication)}"
        raise StoreAway(f"`consistency` is {settings.consistency}, which needs {needed} replicas, but {has}")
    definitions = schema.definitions(settings.keyspace, replication, retention)
    missing = {name: statement for name, statement in definitions.items() if name not in present}
    return Survey(version, local_dc, nodes, replication, missing, alterations)


def _look_up(session: Session, keyspace: str, columns: str, table: str) -> list[CqlRow]:
    """Each node has a schema of its own, which therefore has one replica, whatever `consistency` is."""
    query = f"SELECT {columns} FROM system_schema.{table} WHERE keyspace_name = %s"
    return list(session.execute(SimpleStatement(query, consistency_level=ConsistencyLevel.ONE), [keyspace]))


def _major(version: str) -> int:
    return int(version.partition(".")[0])


def _no_such_centre(setting: str, name: str | None, centres: Iterable[str]) -> str:
    return f"`{setting}` names the data centre {name!r}, but Cassandra has only {', '.join(sorted(centres))}"


def _checked_format(table: str, comment: str) -> int:
    version = schema.format_of(comment)
    if version is None:
        raise StoreAway(f"Cassandra's table {table} is not pbtwist's: choose another keyspace")
    if version > schema.FORMAT:
        raise StoreAway(f"Cassandra's table {table} has format {version}, from a newer pbtwist: upgrade this one")
    return version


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


def set_up(settings: CassandraSettings, retention: float | None) -> ClusterConnection:
    """Connect, migrate an older schema, and create what it lacks."""
    with ExitStack() as on_error:
        session = connect(settings)
        on_error.callback(session.cluster.shutdown)
        found = survey(session, settings, retention)
        for statement in found.alterations:
            session.execute(statement)
        for name, statement in found.missing.items():
            session.execute(statement)
            if not name:
                how = describe(found.replication)
                log.info("Created Cassandra's keyspace {name}, with {how}", name=settings.keyspace, how=how)
        connection = ClusterConnection(session, settings.keyspace)
        migration.finish(connection)
        if found.alterations:
            log.info("Upgraded Cassandra's keyspace {name} to format {to}", name=settings.keyspace, to=schema.FORMAT)
        on_error.pop_all()
    return connection


def tune(session: Session, keyspace: str, retention: float | None) -> None:
    """Add what the compaction of `segments` lacks, and keep whatever else an administrator has chosen.

    The window only ever grows, since a collector with a short retention would otherwise make countless files of others.
    """
    found = _look_up(session, keyspace, "table_name, compaction", "tables")
    actual = {name: value for table, options in found if table == "segments" for name, value in options.items()}
    ours, size, unit = schema.compaction(retention), "compaction_window_size", "compaction_window_unit"
    if not actual.get("class", "").endswith(ours["class"]) or not {size, unit} <= actual.keys():
        return
    wanted = ours | actual
    if actual[unit] == ours[unit]:
        wanted[size] = max(actual[size], ours[size], key=int)
    if wanted != actual:
        try:
            session.execute(statement := schema.set_compaction(keyspace, wanted))
        except RequestValidationException:  # The collector lacks the right, or a guardrail forbids it.
            log.warn("Expired rows may keep their disk space until an administrator runs: {cql}", cql=statement)


def schema_cql(settings: CassandraSettings, retention: float | None) -> str:
    """Return the CQL that an administrator runs if the collector may create nothing. The cluster is not asked."""
    replication = schema.replicas(settings, settings.local_dc or "replication_factor", schema.MOST_REPLICAS)
    statements = list(schema.definitions(settings.keyspace, replication, retention).values())
    statements += [each for table in migration.FIRST_TABLES for each in migration.alterations(settings.keyspace, table)]
    statements.append(schema.set_compaction(settings.keyspace, schema.compaction(retention)))
    if settings.user:
        statements += [
            f'GRANT {right} ON KEYSPACE "{settings.keyspace}" TO {cql_quote(settings.user)}'
            for right in ("SELECT", "MODIFY")
        ]
    advice = "-- With fewer than three nodes in a data centre, set `replication` under [cassandra] first.\n"
    return advice * (settings.replication is None) + "\n".join(f"{statement};\n" for statement in statements)
