"""Adds and removes blocks, and drops tables, in orders that survive a kill or a race. Everything here blocks."""

import os
import secrets
from collections.abc import Sequence
from typing import BinaryIO, cast

from pbtwist.core.rows import TableName
from pbtwist.stores.cassandra import blocks, directory
from pbtwist.stores.cassandra.blocks import Manifest, StoredBlock
from pbtwist.stores.cassandra.bundles import BlockBundle, DayView, RawBundle
from pbtwist.stores.cassandra.connection import ClusterConnection
from pbtwist.stores.cassandra.listing import Listings
from pbtwist.stores.cassandra.segments import DAY, TableDay
from pbtwist.stores.cassandra.ttls import ttl_for
from pbtwist.stores.contract import Bundle, NewBlock

GRACE = 900
"""A block stays for this many seconds after it was last listed, for running queries. An upload may take as long."""


def replace(
    connection: ClusterConnection,
    listings: Listings,
    table: TableName,
    old: Sequence[Bundle],
    new: NewBlock,
    file: BinaryIO,
) -> bool:
    day = TableDay(table, old[0].pile or old[0].first // DAY)

    def unchanged() -> DayView | None:
        view = listings.read(connection, day, new.variant)
        if all(bundle.id in view.inputs for bundle in old):
            return view
        listings.forget(day, new.variant)  # Whoever changed it may have been killed before announcing that.
        return None

    changes = directory.changes_of(connection, day)
    if not (view := unchanged()):
        return False
    versions, expiries, readiness = zip(*(view.inputs[bundle.id] for bundle in old), strict=True)
    seal = directory.seal(changes) if len(old) == len(view.bundles) else None
    manifest = Manifest(
        new.variant, new.header, new.rows, new.times, b"".join(versions), min(expiries), min(readiness), seal
    )
    ttl = ttl_for(max(0, manifest.expires - directory.now()) / 1e6 + GRACE)
    made = max([directory.now(), *(each.stored.made + 1 for each in old if isinstance(each, BlockBundle))])
    block = StoredBlock(day, made, secrets.randbits(63), os.fstat(file.fileno()).st_size)
    blocks.begin(connection, block, ttl)
    # A drop deletes partitions and then looks for blocks. So either it finds this one, or this finds the inputs gone.
    if not unchanged():
        blocks.delete(connection, [block])
        return False
    blocks.finish(connection, block, ttl, file, manifest)
    return True


def leave(connection: ClusterConnection, table: TableName, raw: Sequence[Bundle]) -> None:
    ids, hours = {bundle.id for bundle in raw}, {cast(RawBundle, bundle).hour for bundle in raw}
    connection.run(
        directory.mark(connection, partition, state, directory.SCATTERED)
        for found in directory.partitions(connection, table, hours)
        for partition, state in found.items()
        if state.version.hex() in ids
    )
    blocks.announce(connection, {TableDay(table, hour // 24) for hour in hours})


def sweep(connection: ClusterConnection, listings: Listings, grace: float = GRACE) -> None:
    """Delete the blocks that have long been unused. Their days are read again first, in case one is back in use."""
    due = set(listings.unused(grace))
    for day in {block.day for block in due}:
        listings.read(connection, day, variant="")
    blocks.delete(connection, [block for block in listings.unused(grace) if block in due])


def drop(connection: ClusterConnection, table: TableName) -> None:
    """Delete a table. It stays listed until the end, so that a drop that fails can be repeated."""
    cql, now = connection.cql, connection.timestamp()
    connection.run([cql.put_last_drop.bind((now, now))])
    hours = directory.hours(connection, table)
    connection.run(
        cql.drop_segments.bind((now, *partition.key))
        for found in directory.partitions(connection, table, hours)
        for partition in found
    )
    connection.run(cql.drop_partitions.bind((now, *table, hour)) for hour in hours)
    days = {TableDay(table, hour // 24) for hour in hours}
    blocks.delete(connection, [block for found in blocks.by_day(connection, days) for block in found])
    connection.run([cql.drop_hours.bind((now, *table))])
    changes = directory.changes(connection, table)
    directory.announce_all(connection, table)  # Rows may have been written meanwhile.
    directory.forget_changes(connection, table, changes)
    connection.run([cql.drop_columns.bind((now, *table))])
