"""Asks Kafka about one topic, without joining a group. Its calls block, and raise SetupError."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from confluent_kafka import IsolationLevel, KafkaError, KafkaException, TopicCollection, TopicPartition
from confluent_kafka.admin import AdminClient, OffsetSpec  # type: ignore[attr-defined]

from pbtwist.core.errors import SetupError
from pbtwist.runtime.kafka import TOPIC_TROUBLE, Cluster, unreachable

_TIMEOUT = 5


Positions = dict[int, int]
"""It has the next offset of each partition."""


class Topic(NamedTuple):
    id: str  # A topic that is deleted and made again has another, and its offsets start afresh.
    partitions: list[int]


class TopicMissing(SetupError):
    """Kafka works, and has no such topic."""


class TopicWatch:
    def __init__(self, cluster: Cluster, topic: str) -> None:
        self.cluster, self._topic = cluster, topic
        self._errors: list[KafkaError] = []
        own = {"bootstrap.servers": cluster.brokers, "reconnect.backoff.max.ms": 2000, "error_cb": self._errors.append}
        self._admin = AdminClient(cluster.options | own | {"allow.auto.create.topics": False})

    def describe(self) -> Topic:
        with self._asking():
            answers = self._admin.describe_topics(TopicCollection([self._topic]), request_timeout=_TIMEOUT)
            found = answers[self._topic].result()
        return Topic(str(found.topic_id), [each.id for each in found.partitions])

    def ends(self, partitions: Sequence[int]) -> Positions:
        """A partition ends, for a consumer, where the first transaction that is still open begins."""
        if not partitions:
            return {}
        with self._asking():
            wanted = {TopicPartition(self._topic, each): OffsetSpec.latest() for each in partitions}
            level = IsolationLevel.READ_COMMITTED
            answers = self._admin.list_offsets(wanted, isolation_level=level, request_timeout=_TIMEOUT)
            return {each.partition: answer.result().offset for each, answer in answers.items()}

    @contextmanager
    def _asking(self) -> Iterator[None]:
        self._admin.poll(0)
        del self._errors[:-8]
        try:
            yield
        except KafkaException as failure:
            error, brokers = failure.args[0], self.cluster.brokers
            if trouble := TOPIC_TROUBLE.get(error.code()):
                kind = TopicMissing if error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART else SetupError
                raise kind(f"the topic {self._topic} {trouble} on {brokers}") from None
            self._admin.poll(0)
            raise unreachable(self.cluster, reversed(self._errors), failure) from None
        self._errors.clear()
