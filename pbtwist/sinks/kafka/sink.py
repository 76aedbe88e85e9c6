"""Messages from the journal to one Kafka topic: the events of a VES route, or frames that are published.

Each sink has a producer of its own, so nothing that befalls one touches another.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from confluent_kafka import KafkaError, KafkaException

from pbtwist.core.batches import Additions, Batch, rejects_of
from pbtwist.core.errors import IsolatedOutage, Outage, Refusal
from pbtwist.runtime.component import Context
from pbtwist.runtime.kafka import TOPIC_TROUBLE, Cluster
from pbtwist.sinks.kafka.producer import KafkaProducer
from pbtwist.sinks.kafka.records import Records
from pbtwist.sinks.sink import Round, Sink

PATIENCE = 5
"""After this many seconds without an answer, the sink counts as held up."""

_BATCH_BYTES = 1_000_000
_TOO_LARGE = (KafkaError.MSG_SIZE_TOO_LARGE, KafkaError.RECORD_LIST_TOO_LARGE)
_SLICE = 4096


MakeRecords = Callable[[Sequence[Batch]], Records]


class KafkaTopic(NamedTuple):
    cluster: Cluster
    topic: str


class KafkaSink(Sink):
    """`destination` may be set at any time. What waits in the journal then goes to the new one."""

    round_bytes = 9 << 20
    overflow_reason = "kafka"

    def __init__(
        self, context: Context, name: str, title: str, make_records: MakeRecords, destination: KafkaTopic
    ) -> None:
        super().__init__(context)
        self.title, self.sink_name = title, name
        self.destination = self._in_use = destination
        self._make_records = make_records
        self._thread = context.worker(self.reactor, self.sink_name)
        self._producer: KafkaProducer | None = None
        self._batch_bytes = _BATCH_BYTES
        self._unconfirmed: Sequence[int] = ()  # These are places among the records of the round.
        self._sent = False  # The present producer has been given them.

    def start(self) -> None:
        self.every(5, self._poll)

    async def open(self) -> None:
        await self.close()

    async def close(self) -> None:
        producer, self._producer, self._sent = self._producer, None, False
        if producer:
            await self._thread(producer.close)

    async def deliver(self, round: Round) -> Additions:
        records = self._make_records(round.batches)
        await round.compute(records.read())
        self._unconfirmed = range(len(records.values))
        hopeless: dict[int, Refusal] = {}
        await round.retry(partial(self._publish, records, hopeless))
        records.published(self._in_use.topic, list(hopeless))
        refusals = {int(records.positions[place]): refusal for place, refusal in hopeless.items()}
        return Additions(rejects=rejects_of(round.batches, refusals, self.sink_name))

    async def _publish(self, records: Records, hopeless: dict[int, Refusal]) -> None:
        """Go on until each record is acknowledged or hopeless. After an Outage, the next call takes up from there."""
        while self._unconfirmed:
            if self._in_use != self.destination:
                await self.close()
                self._in_use, self._batch_bytes = self.destination, _BATCH_BYTES
            cluster, topic = self._in_use
            producer = self._producer = self._producer or KafkaProducer(cluster, self._batch_bytes)
            failures = await self._answers(producer, records)
            for place, error in failures.items():
                # A broker refuses a whole batch for its size, which convicts only a record that must have been alone.
                size = records.size(place)
                if error.code() == KafkaError.INVALID_RECORD or (
                    error.code() in _TOO_LARGE and size >= self._batch_bytes
                ):
                    hopeless[place] = Refusal("kafka", f"{topic} won't take a record of {size:,} bytes: {error.str()}")
            self._unconfirmed = sorted(failures.keys() - hopeless.keys())
            if not self._unconfirmed:
                return
            error = failures[self._unconfirmed[0]]
            timed_out = error.code() == KafkaError._MSG_TIMED_OUT
            why = await self._thread(producer.explain, topic) if timed_out else error.str()
            await self.close()  # A new producer has no fatal error, and no stale word on the topic.
            if any(failures[place].code() in _TOO_LARGE for place in self._unconfirmed):
                self._batch_bytes = max(1, self._batch_bytes // 4)
            elif error.code() in TOPIC_TROUBLE:
                raise IsolatedOutage(f"the topic {topic} {TOPIC_TROUBLE[error.code()]} on {cluster.brokers}")
            else:
                raise Outage(f"Kafka at {cluster.brokers}: {why}")

    async def _answers(self, producer: KafkaProducer, records: Records) -> dict[int, KafkaError]:
        """Send the unconfirmed records, unless they are on their way, and return those that weren't acknowledged."""
        try:
            for start in () if self._sent else range(0, len(self._unconfirmed), _SLICE):
                places = self._unconfirmed[start : start + _SLICE]
                producer.send(self._in_use.topic, places, records)
                await self.sleep(0)
            self._sent, began = True, self.reactor.seconds()
            while producer.busy():
                if (waited := self.reactor.seconds() - began) > PATIENCE:
                    why = await self._thread(producer.explain, self._in_use.topic)
                    raise Outage(f"Kafka at {producer.cluster.brokers}: {why}")
                await self.sleep(min(0.25, max(0.004, waited / 4)))
        except KafkaException:  # The producer has met a fatal error, and may have dropped the records.
            await self.close()
            raise
        self._sent = False
        return producer.take_failures()

    def _poll(self) -> None:
        """Errors queue up while the producer is idle."""
        if self._producer and not self._unconfirmed:
            self._producer.busy()
