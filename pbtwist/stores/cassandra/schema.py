"""Defines the keyspace, its tables, and every statement that is run on them. Senders cause no DDL."""

import math
import re
import uuid
from collections.abc import Mapping
from typing import NamedTuple

from cassandra.cluster import Session
from cassandra.encoder import cql_quote
from cassandra.query import PreparedStatement

from pbtwist.config.cassandra import CassandraSettings

FORMAT = 2
COMMENT = f"comment = 'pbtwist format {FORMAT}'"
INDEX = "segments_by_tag"
MOST_REPLICAS = 3

_HINT_WINDOW = 3 * 3600
"""A lower `gc_grace_seconds` would stop Cassandra's hints working. Expired data holds its disk space that long.

`partitions` keeps the default of ten days, so that a node that missed a drop can't bring the rows back.
"""

TABLES = {
    "segments": """
    stat_name text, stat_attr text, hour int, stretch text,
    arrived bigint, batch_no bigint, place bigint, part int,
    parts int, rows int, data text, tags set<text>,
    PRIMARY KEY ((stat_name, stat_attr, hour, stretch), arrived, batch_no, place, part)""",
    "partitions": """
    hour int, stat_name text, stat_attr text, stretch text, writer bigint,
    extent tuple<bigint, bigint, bigint>, rows bigint, arrived bigint,
    PRIMARY KEY (hour, stat_name, stat_attr, stretch, writer)""",
    "hours": """
    stat_name text, stat_attr text, hour int, retention bigint,
    listed boolean,
    PRIMARY KEY ((stat_name, stat_attr), hour, retention)""",
    "columns": """
    shelf int, stat_name text, stat_attr text, name text, kind text, tag boolean, retention bigint,
    traits tuple<int, boolean, boolean>,
    PRIMARY KEY (shelf, stat_name, stat_attr, name, kind, tag, retention)""",
    "events": """
    name text PRIMARY KEY,
    latest bigint""",
    "changes": """
    shelf int, stat_name text, stat_attr text, day int, writer bigint,
    stamp bigint,
    PRIMARY KEY (shelf, stat_name, stat_attr, day, writer)""",
    "blocks": """
    stat_name text, stat_attr text, day int, made bigint, nonce bigint,
    size bigint, manifest blob,
    PRIMARY KEY ((stat_name, stat_attr, day), made, nonce)""",
    "chunks": """
    made bigint, nonce bigint, section int, number int,
    data blob,
    PRIMARY KEY ((made, nonce, section), number)""",
}

_TABLE = "stat_name = ? AND stat_attr = ?"
_PARTITION = f"{_TABLE} AND hour = ? AND stretch = ?"
_SEGMENT = f"{_PARTITION} AND arrived = ? AND batch_no = ? AND place = ? AND part = ?"
_CHANGES = f"shelf = ? AND {_TABLE}"
_BLOCK = f"{_TABLE} AND day = ? AND made = ? AND nonce = ?"
_SECTION = "made = ? AND nonce = ? AND section = ?"
_COLUMN = f"shelf = 0 AND {_TABLE} AND name = ? AND kind = ? AND tag = ? AND retention = ?"
_COLUMNS = (
    "SELECT stat_name, stat_attr, name, kind, tag, traits, WRITETIME(traits), retention, TTL(traits)"
    " FROM {0}.columns WHERE shelf = 0"
)
_READ = f"SELECT batch_no, place, part, parts, rows, data FROM {{0}}.segments WHERE {_PARTITION} AND arrived > ?"

MOST_TERMS = 3


class Statements(NamedTuple):
    """Each default is CQL text, which `prepare` replaces with a prepared statement.

    Writes are UPDATEs and add to the set of tags: an INSERT would leave a tombstone for each set that it replaces.
    """

    put_segment: PreparedStatement = (
        f"UPDATE {{0}}.segments USING TTL ? SET parts = ?, rows = ?, data = ?, tags = tags + ? WHERE {_SEGMENT}"
    )
    put_partition: PreparedStatement = (
        f"UPDATE {{0}}.partitions USING TTL ? SET extent = ?, rows = ?, arrived = ? WHERE {_PARTITION} AND writer = ?"
    )
    mark_partition: PreparedStatement = (
        f"UPDATE {{0}}.partitions USING TTL ? AND TIMESTAMP ? SET rows = 0 WHERE {_PARTITION} AND writer = ?"
    )
    put_hour: PreparedStatement = (
        f"UPDATE {{0}}.hours USING TTL ? SET listed = true WHERE {_TABLE} AND hour = ? AND retention = ?"
    )
    put_column: PreparedStatement = f"UPDATE {{0}}.columns USING TTL ? AND TIMESTAMP ? SET traits = ? WHERE {_COLUMN}"
    put_last_drop: PreparedStatement = "UPDATE {0}.events USING TIMESTAMP ? SET latest = ? WHERE name = 'drop'"
    put_format: PreparedStatement = "UPDATE {0}.events SET latest = ? WHERE name = 'format'"
    put_change: PreparedStatement = (
        f"UPDATE {{0}}.changes USING TTL ? AND TIMESTAMP ? SET stamp = ? WHERE {_CHANGES} AND day = ? AND writer = ?"
    )
    put_block: PreparedStatement = f"UPDATE {{0}}.blocks USING TTL ? AND TIMESTAMP ? SET size = ? WHERE {_BLOCK}"
    put_manifest: PreparedStatement = f"UPDATE {{0}}.blocks USING TTL ? AND TIMESTAMP ? SET manifest = ? WHERE {_BLOCK}"
    put_chunk: PreparedStatement = (
        f"UPDATE {{0}}.chunks USING TTL ? AND TIMESTAMP ? SET data = ? WHERE {_SECTION} AND number = ?"
    )

    format: PreparedStatement = "SELECT latest FROM {0}.events WHERE name = 'format'"
    last_drop: PreparedStatement = "SELECT latest FROM {0}.events WHERE name = 'drop'"
    all_columns: PreparedStatement = _COLUMNS
    columns: PreparedStatement = f"{_COLUMNS} AND {_TABLE}"
    hours: PreparedStatement = f"SELECT hour, TTL(listed) FROM {{0}}.hours WHERE {_TABLE} AND hour >= ? AND hour <= ?"
    all_hours: PreparedStatement = f"SELECT hour, retention, WRITETIME(listed) FROM {{0}}.hours WHERE {_TABLE}"
    partitions: PreparedStatement = (
        "SELECT hour, stretch, writer, extent, rows, arrived, WRITETIME(extent), TTL(extent)"
        f" FROM {{0}}.partitions WHERE {_TABLE} AND hour IN ?"
    )
    changes: PreparedStatement = (
        f"SELECT day, writer, stamp FROM {{0}}.changes WHERE {_CHANGES} AND day >= ? AND day <= ?"
    )
    blocks: PreparedStatement = f"SELECT made, nonce, size, manifest FROM {{0}}.blocks WHERE {_TABLE} AND day = ?"
    chunks: PreparedStatement = (
        f"SELECT number, data FROM {{0}}.chunks WHERE {_SECTION} AND number >= ? AND number <= ?"
    )
    first_arrival: PreparedStatement = f"SELECT arrived FROM {{0}}.segments WHERE {_PARTITION} AND arrived > ? LIMIT 1"
    keys: PreparedStatement = (
        f"SELECT arrived, batch_no, place, part FROM {{0}}.segments WHERE {_PARTITION} AND arrived >= ?"
    )
    segments: PreparedStatement = _READ
    segments_by_one: PreparedStatement = _READ + " AND tags CONTAINS ?"
    segments_by_two: PreparedStatement = _READ + " AND tags CONTAINS ?" * 2
    segments_by_three: PreparedStatement = _READ + " AND tags CONTAINS ?" * 3

    delete_segment: PreparedStatement = f"DELETE FROM {{0}}.segments WHERE {_SEGMENT}"
    delete_partition: PreparedStatement = f"DELETE FROM {{0}}.partitions USING TIMESTAMP ? WHERE {_PARTITION}"
    delete_hour: PreparedStatement = (
        f"DELETE FROM {{0}}.hours USING TIMESTAMP ? WHERE {_TABLE} AND hour = ? AND retention = ?"
    )
    delete_column: PreparedStatement = f"DELETE FROM {{0}}.columns USING TIMESTAMP ? WHERE {_COLUMN}"
    delete_change: PreparedStatement = (
        f"DELETE FROM {{0}}.changes USING TIMESTAMP ? WHERE {_CHANGES} AND day = ? AND writer = ?"
    )
    delete_manifest: PreparedStatement = f"DELETE manifest FROM {{0}}.blocks USING TIMESTAMP ? WHERE {_BLOCK}"
    delete_section: PreparedStatement = f"DELETE FROM {{0}}.chunks USING TIMESTAMP ? WHERE {_SECTION}"
    delete_block: PreparedStatement = f"DELETE FROM {{0}}.blocks USING TIMESTAMP ? WHERE {_BLOCK}"
    drop_segments: PreparedStatement = f"DELETE FROM {{0}}.segments USING TIMESTAMP ? WHERE {_PARTITION}"
    drop_partitions: PreparedStatement = f"DELETE FROM {{0}}.partitions USING TIMESTAMP ? WHERE {_TABLE} AND hour = ?"
    drop_hours: PreparedStatement = f"DELETE FROM {{0}}.hours USING TIMESTAMP ? WHERE {_TABLE}"
    drop_columns: PreparedStatement = f"DELETE FROM {{0}}.columns USING TIMESTAMP ? WHERE shelf = 0 AND {_TABLE}"

    def segments_by(self, terms: int) -> PreparedStatement:
        return (self.segments, self.segments_by_one, self.segments_by_two, self.segments_by_three)[terms]


def prepare(session: Session, keyspace: str) -> Statements:
    prepared = Statements(*(session.prepare(text.format(f'"{keyspace}"')) for text in Statements()))
    for statement in prepared:
        statement.is_idempotent = True
    return prepared


def try_rights(session: Session, keyspace: str) -> None:
    """Read at the session's consistency, and delete from an empty list of keys, which needs the right and no more."""
    session.execute(f"SELECT latest FROM \"{keyspace}\".events WHERE name = 'drop'")
    session.execute(f'DELETE FROM "{keyspace}".events WHERE name IN ()')


def replicas(settings: CassandraSettings, local_dc: str, nodes: int) -> dict[str, int]:
    """Return how many replicas a new keyspace gets in each data centre."""
    if isinstance(settings.replication, dict):
        return settings.replication
    return {local_dc: settings.replication or min(MOST_REPLICAS, nodes)}


def compaction(retention: float | None) -> dict[str, str]:
    """Return how Cassandra should compact `segments`, where the longest retention is this.

    The window gives about two dozen files however long rows stay. A file goes whole only when all its rows have expired
    and no older file has any that live. So Cassandra is also told to rewrite, alone, each file of which a fifth has
    expired, and to leave out the rows that have been dropped whenever it rewrites one.
    """
    return {
        "class": "TimeWindowCompactionStrategy",
        "unchecked_tombstone_compaction": "true",
        "tombstone_threshold": "0.2",
        "provide_overlapping_tombstones": "ROW",
        "compaction_window_unit": "HOURS",
        "compaction_window_size": str(math.ceil(retention / 3600 / 24) if retention else 7 * 24),
    }


def set_compaction(keyspace: str, options: Mapping[str, str]) -> str:
    return f'ALTER TABLE "{keyspace}".segments WITH compaction = {_cql_map(options)}'


def _cql_map(options: Mapping[str, str]) -> str:
    return "{" + ", ".join(f"{cql_quote(name)}: {cql_quote(value)}" for name, value in options.items()) + "}"


def definitions(keyspace: str, replication: Mapping[str, int], retention: float | None) -> dict[str, str]:
    """Return the DDL for the keyspace (under the name ""), each table and the index, in the order to run it."""
    counts = ", ".join(f"{cql_quote(centre)}: {count}" for centre, count in replication.items())
    options = {
        "segments": [
            "compression = {'class': 'ZstdCompressor', 'compression_level': 1, 'chunk_length_in_kb': 64}",
            f"compaction = {_cql_map(compaction(retention))}",
            f"gc_grace_seconds = {_HINT_WINDOW}",
        ],
        # Blocks are compressed already. Many are soon deleted, and levelling gives their space back early.
        "chunks": [
            "compression = {'enabled': false}",
            "compaction = {'class': 'UnifiedCompactionStrategy', 'scaling_parameters': 'L4'}",
        ],
    } | {name: [f"gc_grace_seconds = {_HINT_WINDOW}"] for name in ("hours", "columns", "changes", "blocks")}
    statements = {
        "": f'CREATE KEYSPACE IF NOT EXISTS "{keyspace}"\n'
        f"  WITH replication = {{'class': 'NetworkTopologyStrategy', {counts}}}"
    }
    for name, columns in TABLES.items():
        # Two nodes that are asked for the same table at once would each draw an id for it, and lose writes to one.
        table_id = uuid.uuid5(uuid.NAMESPACE_OID, f"pbtwist 1 {keyspace}.{name}")
        clauses = "\n  AND ".join([f"ID = {table_id}", COMMENT, *options.get(name, ())])
        statements[name] = f'CREATE TABLE IF NOT EXISTS "{keyspace}".{name} ({columns}\n) WITH {clauses}'
    statements[INDEX] = f"CREATE INDEX IF NOT EXISTS {INDEX} ON \"{keyspace}\".segments (tags) USING 'sai'"
    return statements


def format_of(comment: str) -> int | None:
    """Return the format version in a table's comment, or None for a table that is not ours."""
    match = re.match(r"pbtwist format (\d+)", comment)
    return int(match[1]) if match else None
