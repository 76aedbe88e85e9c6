"""One member of a consumer group, for one topic. Its calls block, and one thread at a time makes them.

Kafka only says which partitions are this member's. Where each is read from is decided here, outside the client's
callbacks and after every pause, so that nothing depends on what the client had fetched ahead.
"""

import random
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import filterfalse
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition

from pbtwist.config.consume import Consume
from pbtwist.core.batches import Batch, Reject
from pbtwist.core.errors import SetupError
from pbtwist.runtime.kafka import Cluster, is_cause
from pbtwist.sources.inlet import BATCH_DELAY, BATCH_FRAMES
from pbtwist.sources.kafka_history import History
from pbtwist.sources.kafka_records import BATCH_BYTES, Unpacker
from pbtwist.sources.kafka_watch import Positions, Topic, TopicMissing, TopicWatch

COMMIT_EVERY = 0.25
"""If this member is killed and another takes over, that one repeats what came in about so many seconds."""

TIMEOUT = 10
_LEAVING = 3

_CONSUMER = {
    # Placing partitions here needs all of them to be revoked and assigned at once, whatever the client's defaults are.
    "group.protocol": "classic",
    "partition.assignment.strategy": "range,roundrobin",
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "isolation.level": "read_committed",
    "enable.partition.eof": True,  # Only this shows that the last offsets are taken by a transaction's markers.
    "auto.offset.reset": "error",  # Otherwise it would skip in silence.
    "check.crcs": True,
    "session.timeout.ms": 10_000,  # The partitions of a member that was killed wait for this long.
    "heartbeat.interval.ms": 1000,
    "queued.max.messages.kbytes": 16_384,
    "queued.min.messages": 4 * BATCH_FRAMES,
    "fetch.max.bytes": 8 << 20,  # A larger record still comes.
    "fetch.queue.backoff.ms": 10,
    "fetch.wait.max.ms": 250,
    "reconnect.backoff.max.ms": 2000,
    "topic.metadata.refresh.interval.ms": 10_000,  # This is how soon it learns of new partitions.
}
_MARK = "pbtwist topic "
"""A committed offset's metadata has this, the topic's id, its member's name, and perhaps how far that has delivered."""
_OUT_OF_RANGE = (KafkaError._AUTO_OFFSET_RESET, KafkaError._LOG_TRUNCATION)


class Gap(NamedTuple):
    """A partition no longer has the offset that was `wanted`, and is read from its `first`."""

    partition: int
    wanted: int
    first: int


class Fetched(NamedTuple):
    batches: list[Batch]
    rejects: list[Reject]
    positions: Positions  # These have moved.
    tombstones: int
    gaps: list[Gap]
    forgotten: dict[int, tuple[int, int]]
    """For each partition, an offset that this very collector committed and its journal lacks, and where it resumes."""


class Past(NamedTuple):
    """What a member takes over from those that its collector had before."""

    positions: Positions  # They are the journal's.
    is_new: bool  # The topic is new to the group, and is read from its start.
    name: (
        str  # If a member is killed, one with its name that joins soon enough takes its place, and no partition moves.
    )
    is_embedded: bool  # What the journal has forgotten is gone from the store too, and is read again.


def connect(cluster: Cluster, settings: Consume, options: dict[str, Any]) -> Consumer:
    """The client joins no group until it subscribes."""
    own = {"bootstrap.servers": cluster.brokers, "group.id": settings.group}
    return Consumer(cluster.options | _CONSUMER | own | options)


class Member:
    def __init__(self, watch: TopicWatch, settings: Consume, topic: Topic, past: Past, unpacker: Unpacker) -> None:
        self._watch, self.settings, self.topic = watch, settings, topic
        self.complaint: str | None = None
        """This is the last error, if one has come since anything was read."""
        self.owned: Positions = {}
        """It has the synced position of each partition that is being read. Another thread may look at it."""
        self._read, self._synced = dict(past.positions), dict(past.positions)
        self._committed: Positions = {}
        self._delivered: Positions = {}
        self._from_latest = settings.start == "latest" and not (past.positions or past.is_new)
        self._past, self._unpacker = past, unpacker
        self._assigned: list[int] = []
        self._histories: dict[int, History] = {}
        self._turn = random.getrandbits(62)
        self._out_of_range: set[int] = set()
        self._placed = self._flowing = False
        self._at_once, self._next_commit = 16, 0.0
        own = {"group.instance.id": past.name, "error_cb": self._complain, "on_commit": self._commit_ended}
        self._client = connect(watch.cluster, settings, own)
        self._client.subscribe([settings.topic], on_assign=self._assign, on_revoke=self._revoke, on_lost=self._lose)

    def fetch(self, synced: Positions, delivered: Positions, has_room: bool) -> Fetched:
        """Take note of the journal's progress, and wait briefly for records. Without room, it only stays in the group.

        After a KafkaException or a SetupError, the member must be closed.
        """
        self._note(synced)
        self._delivered |= delivered
        self._committed = {each: offset for each, offset in self._committed.items() if each not in delivered}
        if time.monotonic() >= self._next_commit:
            self._commit()
        fetched = Fetched([], [], {}, 0, [], {})
        if self._assigned and not self._placed:
            self._place(fetched)
            return fetched  # What that has decided is synced before anything is read.
        self._regulate(has_room)
        answers = self._client.consume(self._at_once, BATCH_DELAY if self._flowing else 0.2)
        failed = list(filter(Message.error, answers))
        ends = dict(filter(None, map(self._heed, failed)))
        if not self._flowing:  # Then it has just lost its partitions, and whoever gets them reads these again.
            return fetched
        if records := list(filterfalse(Message.error, answers)) if failed else answers:
            self._require_same_topic()
            fetched = self._unpack(records)
        for partition, end in ends.items():
            if end > fetched.positions.get(partition, self._read[partition]):
                fetched.positions[partition] = end
        self._read |= fetched.positions
        self._placed &= not self._out_of_range
        return fetched

    def close(self, synced: Positions) -> None:
        """Leaving the group revokes the partitions, which commits their offsets.

        A member with a name stays in its group when it is just closed, so this first unsubscribes.
        """
        self._note(synced)
        with suppress(KafkaException):
            self._client.unsubscribe()
            deadline = time.monotonic() + _LEAVING
            while self._client.memberid() and time.monotonic() < deadline:
                self._client.poll(0.02)
        with suppress(KafkaException):
            self._client.close()

    def _note(self, synced: Positions) -> None:
        self._synced |= synced
        self.owned = {each: self._synced[each] for each in self._assigned if self._placed and each in self._synced}

    def _described(self) -> Topic:
        if (topic := self._watch.describe()).id != self.topic.id:
            raise TopicMissing(f"the topic {self.settings.topic} has been made anew")
        return topic

    def _require_same_topic(self) -> None:
        """The client goes on at its old offsets in a topic that is made anew, and a record doesn't say whose it is.

        So Kafka is asked after records have come. If it gives no answer they are kept, as that can only repeat them.
        """
        try:
            self._described()
        except TopicMissing:
            raise
        except SetupError:
            pass

    def _unpack(self, records: list[Message]) -> Fetched:
        partitions = np.fromiter(map(Message.partition, records), np.int64, len(records))
        unpacked = self._unpacker.unpack(records, partitions)
        histories = {number: each for number, each in self._histories.items() if each.is_needed(self._read[number])}
        batches = []
        for at, batch in unpacked.batches:
            frames = (histories[at].completed(batch) if at in histories else batch).frames
            batches.append(replace(batch, frames=frames.append_column("turn", pa.repeat(self._turn, len(batch)))))
        lasts = np.flatnonzero(np.diff(partitions, append=-1)).tolist()
        positions = {int(partitions[last]): (records[last].offset() or 0) + 1 for last in lasts}
        size = sum(map(len, records))
        self._at_once = min(BATCH_FRAMES, 4 * self._at_once, 2 * BATCH_BYTES * len(records) // (size + 1) + 1)
        self._histories, self.complaint = histories, None
        return Fetched(batches, unpacked.rejects, positions, unpacked.tombstones, [], {})

    def _heed(self, answer: Message) -> tuple[int, int] | None:
        """Take in an answer that is no record. If it says that a partition has been read to its end, return where."""
        error, partition = answer.error(), answer.partition()
        assert error
        if error.code() == KafkaError._PARTITION_EOF and partition is not None:
            self.complaint = None
            return partition, answer.offset() or 0
        if error.code() in _OUT_OF_RANGE and partition is not None:
            self._out_of_range.add(partition)
        elif error.fatal():
            raise KafkaException(error)
        else:
            self._complain(error)
        return None

    def _place(self, fetched: Fetched) -> None:
        """Decide where each partition is read from: the later of the journal's position and the group's."""
        self._regulate(False)
        topic = self._described()
        every = self._partitions(dict.fromkeys({*topic.partitions, *self._assigned}, 0))
        found = [each for each in _checked(self._client.committed(every, TIMEOUT)) if each.offset >= 0]
        # Another program, or Kafka's own tool, commits without the id.
        self._committed = {each.partition: each.offset for each in found if _mark(each)[:1] in ([], [self.topic.id])}
        own = {each.partition: _mark(each)[2:] for each in found if _mark(each)[:2] == [self.topic.id, self._past.name]}
        self._delivered |= {partition: int(said[0]) for partition, said in own.items() if said}
        if self._from_latest and not found:  # The whole group starts here, so that no later member skips more.
            self._committed = {each.partition: self._bounds(each.partition)[1] for each in every}
            _checked(self._client.commit(offsets=self._partitions(self._committed), asynchronous=False))
        self._from_latest = False
        for partition in self._assigned:
            position = max(self._read.get(partition, -1), self._committed.get(partition, -1))
            if partition in own and position > self._read.get(partition, -1):  # The data folder is an older copy.
                # What the newer journal had delivered is safe, unless it went to a store in that same folder.
                safe = -1 if self._past.is_embedded else self._delivered.get(partition, -1)
                if (resumed := min(position, max(self._read.get(partition, -1), safe))) >= 0:
                    fetched.forgotten[partition], position = (position, resumed), resumed
            if position < 0 or partition in self._out_of_range:
                first, end = self._bounds(partition)
                if not first <= position <= end:
                    fetched.gaps.extend([Gap(partition, position, first)] * (position >= 0))
                    position = first
            if position != self._read.get(partition):
                self._turn += 1
                self._histories.pop(partition, None)
                self._synced.pop(partition, None)
                fetched.positions[partition] = self._read[partition] = position
            if self.settings.rows and partition not in self._histories:
                start = TopicPartition(self.settings.topic, partition, position)
                apart = partial(connect, self._watch.cluster, self.settings, {"auto.offset.reset": "earliest"})
                self._histories[partition] = History(start, apart, self._unpacker)
        # Until the group has such a position, its older one could be taken for the later.
        if rewound := {gap.partition: gap.first for gap in fetched.gaps if gap.first < gap.wanted}:
            _checked(self._client.commit(offsets=self._partitions(rewound), asynchronous=False))
        self._histories = {each: self._histories[each] for each in self._assigned if each in self._histories}
        self._out_of_range, self._placed = set(), True

    def _bounds(self, partition: int) -> tuple[int, int]:
        return self._client.get_watermark_offsets(TopicPartition(self.settings.topic, partition), TIMEOUT)

    def _regulate(self, has_room: bool) -> None:
        if self._flowing and not has_room:
            self._client.pause(self._client.assignment())
            self._flowing = False
        elif has_room and self._placed and not self._flowing:
            partitions = self._partitions({each: self._read[each] for each in self._assigned})
            self._client.assign(partitions)
            self._client.resume(partitions)
            self._flowing = True

    def _commit(self) -> None:
        if moved := {each: offset for each, offset in self.owned.items() if offset != self._committed.get(each)}:
            self._next_commit = time.monotonic() + COMMIT_EVERY
            self._committed |= moved
            self._client.commit(offsets=self._partitions(moved))

    def _partitions(self, positions: Positions) -> list[TopicPartition]:
        topic, mark = self.settings.topic, f"{_MARK}{self.topic.id} {self._past.name}"
        marks = {partition: f"{mark} {offset}" for partition, offset in self._delivered.items()}
        return [TopicPartition(topic, each, offset, marks.get(each, mark)) for each, offset in positions.items()]

    # The client calls these, from within `consume` or `close`.

    def _assign(self, client: Consumer, partitions: list[TopicPartition]) -> None:
        self._assigned, self.complaint = [each.partition for each in partitions], None
        client.assign([])

    def _revoke(self, client: Consumer, partitions: list[TopicPartition]) -> None:
        if self.owned:
            with suppress(KafkaException):  # Then the next owner repeats a little.
                client.commit(offsets=self._partitions(self.owned), asynchronous=False)
        self._lose(client, partitions)

    def _lose(self, client: Consumer, _: list[TopicPartition]) -> None:
        self._assigned, self.owned, self._placed, self._flowing = [], {}, False, False
        client.unassign()

    def _commit_ended(self, error: KafkaError | None, partitions: list[TopicPartition]) -> None:
        if error := error or next((each.error for each in partitions if each.error), None):
            self._committed = {}  # So all are sent again.
            if error.code() != KafkaError.REBALANCE_IN_PROGRESS:
                self._complain(error)

    def _complain(self, error: KafkaError) -> None:
        if is_cause(error):
            self.complaint = error.str()


def _mark(committed: TopicPartition) -> list[str]:
    """Return the words that follow _MARK, if pbtwist committed this offset."""
    return mark.removeprefix(_MARK).split() if (mark := committed.metadata or "").startswith(_MARK) else []


def _checked(partitions: list[TopicPartition]) -> list[TopicPartition]:
    for each in partitions:
        if each.error:
            raise KafkaException(each.error)
    return partitions
