"""Envelopes that rely on a schema which went by earlier, on their way through Kafka.

A consumer may take over a partition at any point, and then looks back for the schemas that it lacks. So that it need
not look far, a relay states a schema again, in a header, if its sender has not done so of late.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
from cachetools import LRUCache

from pbtwist.core.batches import Batch
from pbtwist.decoding.reader import reader_of_fields
from pbtwist.decoding.values import is_set, or_zero
from pbtwist.wire.envelope import Envelope

RESTATE_RECORDS = 20_000
RESTATE_MICROSECONDS = 600 * 10**6
"""A schema is stated again once its relay has published so many envelopes, or so much time has passed."""

MAX_SCHEMA_BYTES = 64 << 20
_MAX_USES = 250_000
_MAX_RECORD = 900_000  # Kafka takes a megabyte by default, and a header must not cost a record its place.

_FIELDS = [Envelope.DESCRIPTOR.fields_by_name[name] for name in ("proto_files", "type_name", "schema_id")]


class SchemaUse(NamedTuple):
    """Envelopes that are equal in these share a schema."""

    sender: str
    type_name: bytes
    schema_id: int


def is_enveloped(batch: Batch) -> bool:
    return batch.kind.partition(":")[0] == "envelope"


def statements(frames: pa.RecordBatch) -> Iterator[tuple[int, SchemaUse, bytes]]:
    """Give the place, use and `proto_files` of each use's first envelope, and of each at which those files change.

    Those of one use come in order. If A sends the schemas [x, none, none, x] and B sends [y] in between, as A A B A A,
    they are at the places 0, 1 and 4 for A, and 2 for B.
    """
    sets, names, ids = reader_of_fields(*_FIELDS).read(frames["data"]).columns
    if not len(named := np.flatnonzero(is_set(names))):
        return
    encoded = frames["sender"], or_zero(names).dictionary_encode(), or_zero(sets).dictionary_encode()
    senders, types, files = (each.dictionary.to_pylist() for each in encoded)
    codes = [*(each.indices.to_numpy()[named] for each in encoded), or_zero(ids).to_numpy()[named]]
    order = np.lexsort([codes[0], codes[1], codes[3]])
    changes = order[np.r_[True, np.any([np.diff(each[order]) != 0 for each in codes], axis=0)]]
    for place, sender, name, sent, id in zip(*(each[changes].tolist() for each in (named, *codes)), strict=True):
        yield place, SchemaUse(senders[sender], types[name][:1024], id), files[sent]


def with_schemas(data: pa.Array, schemas: dict[int, bytes]) -> pa.Array:
    """Put `proto_files` in the envelopes at some places. Protobuf merges messages that are joined."""
    joined = data.to_pylist()
    for place, files in schemas.items():
        joined[place] = Envelope(proto_files=files).SerializeToString() + joined[place]
    return pa.array(joined, pa.binary())


class Restater:
    """It follows the envelopes that go to one topic."""

    def __init__(self) -> None:
        self._count = 0
        self._schemas: LRUCache[int, bytes] = LRUCache(MAX_SCHEMA_BYTES, len)  # They go by their hashes.
        self._stated: LRUCache[SchemaUse, tuple[int, int, int]] = LRUCache(_MAX_USES)
        """Each use has its schema's hash, and the count and the time of arrival at which that last went by."""

    def due(self, batch: Batch) -> dict[int, bytes]:
        """Return the schemas that are to go with the envelopes at some places."""
        due: dict[int, bytes] = {}
        hashes: dict[bytes, int] = {}
        arrived = batch.frames["arrived"].to_numpy()
        for place, use, files in statements(batch.frames) if is_enveloped(batch) else ():
            count, now = self._count + place, int(arrived[place])
            if files:
                if files not in hashes:
                    self._schemas[hashes.setdefault(files, xxhash.xxh3_128_intdigest(files))] = files
                self._stated[use] = hashes[files], count, now
            elif last := self._stated.get(use):
                is_due = count - last[1] >= RESTATE_RECORDS or now - last[2] >= RESTATE_MICROSECONDS
                known = self._schemas.get(last[0]) if is_due else None
                if known and len(known) + len(batch.frames["data"][place].as_buffer()) <= _MAX_RECORD:
                    due[place], self._stated[use] = known, (last[0], count, now)
        self._count += len(batch)
        return due
