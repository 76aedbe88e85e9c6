"""How Kafka is reached, by those who publish and those who consume."""

import base64
import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Producer
from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from pbtwist.config.files import read_text
from pbtwist.config.kafka import KafkaSettings
from pbtwist.core.errors import SetupError
from pbtwist.runtime.tls import read_certificates

TOPIC_TROUBLE = {
    KafkaError.UNKNOWN_TOPIC_OR_PART: "does not exist",
    KafkaError._UNKNOWN_TOPIC: "does not exist",
    KafkaError.TOPIC_AUTHORIZATION_FAILED: "is forbidden to this user",
    KafkaError.TOPIC_EXCEPTION: "can't be written to",
}
"""These errors come from a cluster that works, and will still take other topics."""

_TRUSTED_FOR_SERVERS = bytes.fromhex("300c 300a 0608 2b06010505070301")
"""This is the DER that `openssl x509 -addtrust serverAuth` puts after a certificate."""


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
            files = {"ssl.certificate.pem": tls.cert, "ssl.key.pem": tls.key or tls.cert}
            options |= {name: read_text(file) for name, file in files.items() if file}
            if tls.ca and hasattr(os, "memfd_create"):
                options["ssl.ca.location"] = _trusting(*read_certificates(tls.ca))
            elif tls.ca:  # Beyond Linux, only a root will do.
                options["ssl.ca.pem"] = read_text(tls.ca)
            options["ssl.endpoint.identification.algorithm"] = "https"
            try:
                Producer(options).close()  # With no brokers, it only loads the certificates.
            except KafkaException as error:
                raise SetupError(f"can't use the TLS files for Kafka: {error.args[0].str()}") from None
        return cls(",".join(settings.addresses), options, settings.timeout)


@cache
def _trusting(*certificates: x509.Certificate) -> str:
    """Return the path of a file in memory that has librdkafka trust each authority, whether or not it is a root.

    librdkafka lacks the option by which our other clients do that. But OpenSSL also ends a chain at a certificate that
    is marked as trusted, and reads such marks only from a file. Equal certificates get the same path, so a reload sees
    no change in them.
    """
    with open(os.memfd_create("kafka-ca"), "wb", closefd=False) as file:
        for each in certificates:
            text = base64.encodebytes(each.public_bytes(Encoding.DER) + _TRUSTED_FOR_SERVERS)
            file.write(b"-----BEGIN TRUSTED CERTIFICATE-----\n%b-----END TRUSTED CERTIFICATE-----\n" % text)
        return f"/proc/self/fd/{file.fileno()}"


def is_cause(error: KafkaError) -> bool:
    """The error that all brokers are down follows the one that says why, and would hide it."""
    return error.code() != KafkaError._ALL_BROKERS_DOWN


def unreachable(cluster: Cluster, errors: Iterable[KafkaError], failure: KafkaException) -> SetupError:
    """A call that fails says only that it timed out. The first of the client's own `errors` may say why."""
    return SetupError(
        f"can't reach Kafka at {cluster.brokers}: {next(filter(is_cause, errors), failure.args[0]).str()}"
    )


def check_topics(cluster: Cluster, topics: list[str], timeout: float = 5) -> str:
    """Reach the brokers and the topics, and say what was found. It blocks, and creates nothing."""
    errors: list[KafkaError] = []
    own = {"bootstrap.servers": cluster.brokers, "allow.auto.create.topics": False, "error_cb": errors.append}
    producer = Producer(cluster.options | own)
    try:
        answers = {topic: producer.list_topics(topic, timeout).topics[topic].error for topic in topics}
    except KafkaException as failure:
        producer.poll(0)
        raise unreachable(cluster, errors, failure) from None
    finally:
        producer.close()
    if bad := [f"{topic} {TOPIC_TROUBLE.get(error.code(), error.str())}" for topic, error in answers.items() if error]:
        raise SetupError(f"on Kafka at {cluster.brokers}, the topic {'; the topic '.join(bad)}")
    return f"Kafka at {cluster.brokers} has {', '.join(answers)}"
