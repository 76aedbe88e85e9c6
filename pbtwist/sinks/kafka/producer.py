"""The producer behind one sink."""

from collections.abc import Callable, Sequence
from functools import partial

from confluent_kafka import KafkaError, KafkaException, Message, Producer

from pbtwist.runtime.kafka import Cluster, is_cause
from pbtwist.sinks.kafka.records import Records
from pbtwist.wire.framing import MAX_FRAME

_PRODUCER = {
    "enable.idempotence": True,
    "acks": "all",
    "partitioner": "murmur2_random",  # It is the same as Java's.
    "linger.ms": 5,
    "message.max.bytes": 2 * MAX_FRAME + 1024,  # The broker decides. A key can be as long as its value.
    "queue.buffering.max.messages": 0,  # The sink bounds the queue.
    "allow.auto.create.topics": True,  # Java's producer does so too, where the broker lets it.
    "topic.metadata.propagation.max.ms": 2000,  # A missing topic goes unreported for this long.
    "reconnect.backoff.max.ms": 2000,
    "delivery.report.only.error": True,
}


class KafkaProducer:
    """One idempotent producer. Only `explain` and `close` block."""

    def __init__(self, cluster: Cluster, batch_bytes: int) -> None:
        self.cluster = cluster
        self._complaint = "no answer"
        """This is the latest trouble with the brokers."""
        self._failures: dict[int, KafkaError] = {}
        self._reporters: list[Callable[..., None]] = []
        own = {"bootstrap.servers": cluster.brokers, "batch.size": batch_bytes, "error_cb": self._complain}
        own["message.timeout.ms"] = int(cluster.timeout * 1000)
        self._producer = Producer(cluster.options | _PRODUCER | own)

    def send(self, topic: str, places: Sequence[int], records: Records) -> None:
        """Queue the records at those places."""
        reporters, produce, values, keys = self._reporters, self._producer.produce, records.values, records.keys
        reporters += [partial(self._failed, place) for place in range(len(reporters), len(values))]
        for at, headers in zip(places, records.headers(places), strict=True):
            try:  # Keywords would cost a fifth more. The second place for a callback is ignored.
                produce(topic, values[at], keys[at], -1, reporters[at], None, 0, headers)
            except KafkaException as error:
                self._failures[at] = error.args[0]

    def busy(self) -> bool:
        """Take in the brokers' answers, and say whether any record still lacks one."""
        self._producer.poll(0)
        return len(self._producer) > 0

    def take_failures(self) -> dict[int, KafkaError]:
        """Return the errors by place. Once it is no longer busy, all other records are acknowledged."""
        failures, self._failures = self._failures, {}
        return failures

    def explain(self, topic: str) -> str:
        """Say why records are unanswered.

        librdkafka tries again in silence when a broker refuses records for want of replicas, so that has to be seen
        from the topic's state.
        """
        try:
            partitions = self._producer.list_topics(topic, 1).topics[topic].partitions.values()
        except KafkaException:
            return self._complaint
        worst = min(partitions, key=lambda each: (each.leader >= 0, len(each.isrs) - len(each.replicas)), default=None)
        if worst and worst.leader < 0:
            return f"partition {worst.id} of {topic} has no leader"
        if worst and len(worst.isrs) < len(worst.replicas):
            return (
                f"partition {worst.id} of {topic} has only {len(worst.isrs)} of its {len(worst.replicas)} replicas in"
                " sync, and takes nothing while that is below min.insync.replicas"
            )
        return self._complaint

    def close(self) -> None:
        self._producer.purge()
        self._producer.close()
        self._reporters.clear()

    def _failed(self, place: int, error: KafkaError, _record: Message) -> None:
        self._failures[place] = error

    def _complain(self, error: KafkaError) -> None:
        if is_cause(error):
            self._complaint = error.str()
