"""Brings a keyspace of an earlier format up to date. Every step can be repeated, and by several collectors at once.

Format 2 added the tables `changes`, `blocks` and `chunks`, which are created as any missing table is, two columns of
`partitions`, and a slot at the end of each new `stretch`. No segment is rewritten.
"""

from pbtwist.stores.cassandra import directory
from pbtwist.stores.cassandra.connection import ClusterConnection
from pbtwist.stores.cassandra.schema import COMMENT, FORMAT

FIRST_TABLES = ("events", "segments", "partitions", "hours", "columns")
"""Format 1 had these. Once any of them has a newer comment, 0.1.0 refuses the keyspace."""


def alterations(keyspace: str, table: str) -> list[str]:
    """Return the DDL for one table of format 1. The comment comes last, as it says that the rest is done."""
    additions = ["ADD IF NOT EXISTS (rows bigint, arrived bigint)"] if table == "partitions" else []
    return [f'ALTER TABLE "{keyspace}".{table} {change}' for change in (*additions, f"WITH {COMMENT}")]


def finish(connection: ClusterConnection) -> None:
    """List the days of format 1 in `changes`. This is recorded apart from the DDL, which an administrator may run."""
    if connection.rows(connection.cql.format) != [(FORMAT,)]:
        for table in directory.tables(connection):
            directory.announce_all(connection, table.name)
        connection.run([connection.cql.put_format.bind((FORMAT,))])
