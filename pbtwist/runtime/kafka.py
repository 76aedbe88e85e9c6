"""How Kafka is reached, by those who publish and those who consume."""

from dataclasses import dataclass, field
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Producer

from pbtwist.config.values import read_text
from pbtwist.config.ves import KafkaSettings
from pbtwist.core.errors import SetupError

TOPIC_TROUBLE = {
    KafkaError.UNKNOWN_TOPIC_OR_PART: "does not exist",
    KafkaError._UNKNOWN_TOPIC: "does not exist",
    KafkaError.TOPIC_AUTHORIZATION_FAILED: "is forbidden to this user",
    KafkaError.TOPIC_EXCEPTION: "can't be written to",
}
"""These errors come from a cluster that works, and will still take other topics."""


@dataclass(frozen=True)
class Cluster:
    """Brokers and the means to reach them. Files are read at once, while the process has its first privileges."""

    brokers: str
    options: dict[str, Any] = field(repr=False)
    timeout: float

    @classmethod
    def of(cls, settings: KafkaSettings) -> "Cluster":
        protocols = ("sasl_plaintext", "sasl_ssl") if settings.user else ("plaintext", "ssl")
        options: dict[str, Any] = {
            "client.id": "pbtwist",
            "log_level": 0,  # It repeats itself 20 times a second, and errors reach us by callback.
            "enable.metrics.push": False,
            "socket.keepalive.enable": True,
            "socket.nagle.disable": True,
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
        return cls(",".join(settings.addresses), options, settings.timeout)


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
