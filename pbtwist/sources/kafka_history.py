"""Finds the schemas that went by in a partition before this consumer took it over. Everything here blocks."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing

import numpy as np
from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition

from pbtwist.core.batches import Batch
from pbtwist.decoding.restating import MAX_SCHEMA_BYTES, RESTATE_RECORDS, SchemaUse, is_enveloped, statements
from pbtwist.sources.kafka_records import Unpacker, restated

REACH = 12 * RESTATE_RECORDS
"""It looks back over this many records at most, which is enough where up to twelve relays share the partition."""

_FIRST_STEP = 256
_PATIENCE = 20


class History:
    def __init__(self, start: TopicPartition, connect: Callable[[], Consumer], unpacker: Unpacker) -> None:
        """`start` has the first offset that the consumer reads. `connect` gives a client that belongs to no group."""
        self._start, self._connect, self._unpacker = start, connect, unpacker
        self._looked_from = start.offset
        self._met: set[SchemaUse] = set()
        self._earlier: dict[SchemaUse, bytes] = {}
        self._schemas: dict[bytes, bytes] = {}  # Each maps to the one copy that is kept.

    def is_needed(self, position: int) -> bool:
        """Once the consumer has read as far as it would look back, it has itself met all that it could find."""
        return self._start.offset > 0 and position < self._start.offset + REACH

    def completed(self, batch: Batch) -> Batch:
        """Give the first envelope of each use its schema. The collector's memory then serves those that follow."""
        lacking = {}
        for place, use, files in statements(batch.frames) if is_enveloped(batch) else ():
            if use not in self._met and not files:
                lacking[place] = use
            self._met.add(use)
        self._look_back(set(lacking.values()))
        found = {place: self._earlier[use] for place, use in lacking.items() if use in self._earlier}
        return restated(batch, found) if found else batch

    def _look_back(self, wanted: set[SchemaUse]) -> None:
        """Go back in growing steps, so that a schema which is near costs little."""
        floor = max(0, self._start.offset - REACH)
        if wanted <= self._earlier.keys() or self._looked_from <= floor:
            return
        with closing(self._connect()) as client:
            while wanted - self._earlier.keys() and self._looked_from > floor:
                first = max(floor, self._looked_from - max(_FIRST_STEP, self._start.offset - self._looked_from))
                latest: dict[SchemaUse, bytes] = {}
                for batch in self._read(client, first, self._looked_from):
                    latest |= {use: self._kept(files) for _, use, files in statements(batch.frames) if files}
                self._earlier = {use: files for use, files in latest.items() if files} | self._earlier
                self._looked_from = first

    def _kept(self, files: bytes) -> bytes:
        if files not in self._schemas and sum(map(len, self._schemas)) < MAX_SCHEMA_BYTES and len(self._schemas) < 4096:
            self._schemas[files] = files
        return self._schemas.get(files, b"")

    def _read(self, client: Consumer, first: int, end: int) -> Iterator[Batch]:
        """Give the envelopes from one offset up to another. Where the first has expired, the client starts later."""
        partition, deadline = self._start.partition, time.monotonic() + _PATIENCE
        client.assign([TopicPartition(self._start.topic, partition, first)])
        while time.monotonic() < deadline:
            answers, records = client.consume(512, 0.02), list[Message]()
            is_over = False
            for answer in answers:
                error = answer.error()
                if error and error.code() != KafkaError._PARTITION_EOF:
                    raise KafkaException(error)
                if is_over := bool(error) or (answer.offset() or 0) >= end:
                    break
                records.append(answer)
            if records:
                deadline = time.monotonic() + _PATIENCE
                unpacked = self._unpacker.unpack(records, np.full(len(records), partition))
                yield from (batch for _, batch in unpacked.batches if is_enveloped(batch))
            if is_over:
                return
        raise KafkaException(KafkaError(KafkaError._TIMED_OUT, "no answer while looking back for a schema"))
