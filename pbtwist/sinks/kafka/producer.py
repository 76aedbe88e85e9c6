"""All that speaks to librdkafka."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Message, Producer

from pbtwist.config.values import read_text
from pbtwist.config.ves import KafkaSettings
from pbtwist.core.errors import SetupError
from pbtwist.sinks.kafka.records import Records
from pbtwist.wire.framing import MAX_FRAME

TOPIC_TROUBLE = {
    KafkaError.UNKNOWN_TOPIC_OR_PART: "does not exist",
    KafkaError._UNKNOWN_TOPIC: "does not exist",
    KafkaError.TOPIC_AUTHORIZATION_FAILED: "is forbidden to this user",
    KafkaError.TOPIC_EXCEPTION: "can't be written to",
}
"""These errors come from a cluster that works, and will still take other topics."""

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


@dataclass(frozen=True)
class Cluster:
    """Brokers and the means to reach them. Files are read at once, while the process has its first privileges."""

    brokers: str
    options: dict[str, Any] = field(repr=False)

    @classmethod
    def of(cls, settings: KafkaSettings) -> "Cluster":
        protocols = ("sasl_plaintext", "sasl_ssl") if settings.user else ("plaintext", "ssl")
        options: dict[str, Any] = {
            "client.id": "pbtwist",
            "log_level": 0,  # It repeats itself 20 times a second, and errors reach us by callback.
            "enable.metrics.push": False,
            "socket.keepalive.enable": True,
            "socket.nagle.disable": True,
            "message.timeout.ms": int(settings.timeout * 1000),
            "security.protocol": protocols[settings.tls is not None],
        }
        if settings.user:
            options |= {
                "sasl.mechanism": settings.mechanism,
                "sasl.username": settings.user,
                "sasl.password": settings.password(),
            }
        if tls := settings.tls:
            files = {"ssl.ca.pem": tls.ca, "ssl.certificate.pem": tls.cert, "ssl.key.pem": tls.key or tls.cert}
            options |= {name: read_text(file) for name, file in files.items() if file}
            options["ssl.endpoint.identification.algorithm"] = "https"
            try:
                Producer(options).close()  # With no brokers, it only loads the certificates.
            except KafkaException as error:
                raise SetupError(f"can't use the TLS files for Kafka: {error.args[0].str()}") from None
        return cls(",".join(settings.brokers), options)


class KafkaProducer:
    """One idempotent producer. Only `close` blocks."""

    def __init__(self, cluster: Cluster, batch_bytes: int) -> None:
        self.cluster = cluster
        self.complaint = "no answer"
        """This is the latest trouble with the brokers."""
        self._failures: dict[int, KafkaError] = {}
        self._reporters: list[Callable[..., None]] = []
        own = {"bootstrap.servers": cluster.brokers, "batch.size": batch_bytes, "error_cb": self._complain}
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

    def close(self) -> None:
        self._producer.purge()
        self._producer.close()
        self._reporters.clear()

    def _failed(self, place: int, error: KafkaError, _record: Message) -> None:
        self._failures[place] = error

    def _complain(self, error: KafkaError) -> None:
        if error.code() != KafkaError._ALL_BROKERS_DOWN:  # That follows, and would hide, the error that says why.
            self.complaint = error.str()


def check_topics(cluster: Cluster, topics: list[str], timeout: float = 5) -> str:
    """Reach the brokers and the topics, and say what was found. It blocks, and creates nothing."""
    errors: list[KafkaError] = []
    own = {"bootstrap.servers": cluster.brokers, "allow.auto.create.topics": False, "error_cb": errors.append}
    producer = Producer(cluster.options | own)
    try:
        answers = {topic: producer.list_topics(topic, timeout).topics[topic].error for topic in topics}
    except KafkaException as failure:
        producer.poll(0)
        why = next((each for each in errors if each.code() != KafkaError._ALL_BROKERS_DOWN), failure.args[0])
        raise SetupError(f"can't reach Kafka at {cluster.brokers}: {why.str()}") from None
    finally:
        producer.close()
    if bad := [f"{topic} {TOPIC_TROUBLE.get(error.code(), error.str())}" for topic, error in answers.items() if error]:
        raise SetupError(f"on Kafka at {cluster.brokers}, the topic {'; the topic '.join(bad)}")
    return f"Kafka at {cluster.brokers} has {', '.join(answers)}"
