"""Keeps blocks in the CQL tables `blocks` and `chunks`. Everything here blocks.

A block's row is written before its chunks and deleted after them, so no chunk is ever out of reach. The row has a
manifest only while all the chunks are there. Every statement about a block has the same write time, and Cassandra
lets a deletion win such a tie. So whatever the clocks say, an upload under way can't bring back a deleted block.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

import msgspec
from cassandra.query import BoundStatement

from pbtwist.stores.cassandra import directory
from pbtwist.stores.cassandra.connection import ClusterConnection
from pbtwist.stores.cassandra.segments import TableDay
from pbtwist.stores.cassandra.ttls import ttl_for

CHUNK_BYTES = 64 << 10
_SECTION = 256
"""This many chunks share a partition."""
_PAGE = 16

_ANNOUNCED_FOR = 86_400
"""The news of a block lasts this many seconds. Missing it only costs time, so it need not last as that of rows does."""


class Manifest(msgspec.Struct, frozen=True):
    variant: str
    header: bytes
    rows: int
    times: tuple[int, int]
    inputs: bytes  # These are the versions of the partitions whose rows it has, end to end.
    expires: int  # This is when the first of those rows does.
    ready_until: int
    seal: list[tuple[int, int]] | None
    """A block that has all of its day's rows keeps the day's `directory.seal`, as it was before that was checked."""

    @property
    def versions(self) -> set[bytes]:
        size = directory.VERSION_BYTES
        return {self.inputs[at : at + size] for at in range(0, len(self.inputs), size)}


class StoredBlock(NamedTuple):
    day: TableDay
    made: int  # This is the write time of all that concerns it.
    nonce: int
    size: int

    @property
    def id(self) -> str:
        return f"{self.made}-{self.nonce:x}"

    @property
    def key(self) -> tuple[str, str, int, int, int]:
        return *self.day.key, self.made, self.nonce

    @property
    def chunks(self) -> range:
        return range(-(-self.size // CHUNK_BYTES))


def by_day(connection: ClusterConnection, days: Iterable[TableDay]) -> Iterator[dict[StoredBlock, Manifest | None]]:
    """Yield the blocks of each of these days, even if it has none."""
    decode = msgspec.msgpack.Decoder(Manifest).decode
    for day, rows in connection.answers((day, connection.cql.blocks.bind(day.key)) for day in days):
        yield {StoredBlock(day, made, nonce, size): text and decode(text) for made, nonce, size, text in rows if size}


def announce(connection: ClusterConnection, days: Iterable[TableDay]) -> None:
    connection.run(directory.announcement(connection, day, connection.id, ttl_for(_ANNOUNCED_FOR)) for day in days)


def begin(connection: ClusterConnection, block: StoredBlock, ttl: int) -> None:
    """Make the block known, so that any collector deletes it if it is never finished."""
    connection.run([connection.cql.put_block.bind((ttl, block.made, block.size, *block.key))])
    announce(connection, [block.day])


def finish(connection: ClusterConnection, block: StoredBlock, ttl: int, file: BinaryIO, manifest: Manifest) -> None:
    cql, made = connection.cql, block.made
    connection.run(
        cql.put_chunk.bind((ttl, made, file.read(CHUNK_BYTES), made, block.nonce, number // _SECTION, number))
        for number in block.chunks
    )
    connection.run([cql.put_manifest.bind((ttl, made, msgspec.msgpack.encode(manifest), *block.key))])
    announce(connection, [block.day])


def delete(connection: ClusterConnection, blocks: Sequence[StoredBlock]) -> None:
    cql = connection.cql
    connection.run(cql.delete_manifest.bind((block.made, *block.key)) for block in blocks)
    announce(connection, {block.day for block in blocks})
    connection.run(
        cql.delete_section.bind((block.made, block.made, block.nonce, number // _SECTION))
        for block in blocks
        for number in block.chunks[::_SECTION]
    )
    connection.run(cql.delete_block.bind((block.made, *block.key)) for block in blocks)


def read(connection: ClusterConnection, block: StoredBlock, first: int, last: int) -> dict[int, bytes]:
    """Return those of the chunks from `first` to `last` that exist, by their numbers."""

    def query(section: int) -> tuple[None, BoundStatement]:
        statement = connection.cql.chunks.bind((block.made, block.nonce, section, first, last))
        statement.fetch_size = _PAGE
        return None, statement

    queries = map(query, range(first // _SECTION, last // _SECTION + 1))
    return {number: data for _, page in connection.pages(queries) for number, data in page}
