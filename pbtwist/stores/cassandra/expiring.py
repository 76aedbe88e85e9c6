"""Deletes the rows that have expired although no TTL says so. Everything here blocks.

They are of two kinds. Some were to expire later than a TTL can say. Others were stored under a longer retention than
today's, or none, and are deleted only if the operator has asked for that: collectors that share a keyspace may have
different settings, and one must not delete another's rows by accident.
"""

from pbtwist.core.rows import TableName
from pbtwist.stores.cassandra import blocks, directory
from pbtwist.stores.cassandra.connection import ClusterConnection
from pbtwist.stores.cassandra.segments import TableDay
from pbtwist.stores.cassandra.ttls import LAST_EXPIRY
from pbtwist.stores.cassandra.writing import LONGEST_RELIST
from pbtwist.stores.retention import Retention

_RELISTED = 2 * LONGEST_RELIST * 1_000_000
"""No row was written this long after its hour and its columns were last listed."""


def outliving(connection: ClusterConnection, retention: Retention) -> list[TableName]:
    """Return the tables that have rows which were stored to be kept for longer than this retention says."""
    longer = (
        table
        for table, own, _ in _retentions(connection)
        if (wanted := retention.microseconds(table)) and (not own or own > wanted)
    )
    return list(dict.fromkeys(longer))


def sweep(connection: ClusterConnection, imposed: Retention, now: int) -> None:
    """`imposed` applies to all rows, beside the retention with which each was stored."""
    found = _retentions(connection)
    imposed = imposed.doubting({table for table, _, _ in found})
    shortened = outliving(connection, imposed)
    beyond_ttls = [table for table, own, ttl in found if own and not ttl and now > LAST_EXPIRY * 1e6]
    for table, kept in (
        dict.fromkeys(beyond_ttls, 0) | {each: imposed.microseconds(each) for each in shortened}
    ).items():
        _expire(connection, table, kept, now)


def _retentions(connection: ClusterConnection) -> list[tuple[TableName, int, int | None]]:
    """Return each retention under which a table has rows, with the TTL of that record, once for each column.

    Any column may be the last to go, as each was listed at a time of its own.
    """
    return [
        (TableName(stat_name, stat_attr), retention, ttl)
        for stat_name, stat_attr, *_, retention, ttl in connection.rows(connection.cql.all_columns)
    ]


def _expire(connection: ClusterConnection, table: TableName, imposed: int, now: int) -> None:
    """The hours stay listed until all else is gone, so that whatever a kill leaves is found again."""

    def is_over(written: int, own: int) -> bool:
        return any(0 < kept < now - written for kept in (own, imposed))

    cql, stamp = connection.cql, connection.timestamp()
    changes = directory.changes(connection, table)  # A change is announced after its hour is listed.
    listed = connection.rows(cql.all_hours, *table)
    over = [(hour, own, written) for hour, own, written in listed if is_over(written + _RELISTED, own)]
    days = {TableDay(table, hour // 24) for hour, _, _ in over}
    for found in directory.partitions(connection, table, dict.fromkeys(hour for hour, _, _ in over)):
        gone = [partition for partition, state in found.items() if is_over(state.written, state.extent.retention)]
        for statement in (cql.drop_segments, cql.delete_partition):
            connection.run(statement.bind((stamp, *partition.key)) for partition in gone)
    blocks.delete(connection, [block for found in blocks.by_day(connection, days) for block in found])
    # Each record is deleted at its own write time, so that one which a writer renews meanwhile stays.
    emptied = {day.number for day in days} - {hour // 24 for hour, _, _ in set(listed).difference(over)}
    directory.forget_changes(connection, table, [change for change in changes if change[0] in emptied])
    blocks.announce(connection, days)
    connection.run(cql.delete_hour.bind((written, *table, hour, own)) for hour, own, written in over)
    connection.run(
        cql.delete_column.bind((written, *table, name, kind, tag, own))
        for _, _, name, kind, tag, _, written, own, _ in connection.rows(cql.columns, *table)
        if is_over(written + 2 * _RELISTED, own)  # A column must outlast the hours, which were listed at other times.
    )
