"""A real Kafka broker, on loopback ports of its own."""

import base64
import subprocess
import uuid
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Self

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaException, Message, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic

from testbed import jvm
from testbed.certificates import Authority
from testbed.collector import free_port, wait_for

ARTIFACTS = ("org.apache.kafka:kafka_2.13:4.4.0", "org.slf4j:slf4j-simple:1.7.36")
USER = "collector"
PASSWORD = "kafka-s3cret"


class Kafka(jvm.Jvm):
    """Starts on entering a `with`; may be stopped, killed, paused and started again on the same folder and ports.

    `address` is open to all. `sasl` takes USER and PASSWORD by PLAIN or SCRAM, `sasl_tls` does so over TLS, and
    `tls` wants a client certificate from `authority`. Topics are made only by `create_topic`. With `joins`, it is the
    second broker of that one's cluster.
    """

    def __init__(self, folder: Path, heap: str = "400m", joins: "Kafka | None" = None) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.classpath = jvm.classpath(*ARTIFACTS)
        self.authority = Authority(folder)
        self.address, self.sasl, self.tls, self.sasl_tls, controller = (f"127.0.0.1:{free_port()}" for _ in range(5))
        self.controller: str = joins.controller if joins else controller
        properties = folder / "server.properties"
        properties.write_text(self._properties(folder, is_first=not joins))
        java = [f"-Xmx{heap}", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-cp", self.classpath]
        cluster = base64.urlsafe_b64encode(b"pbtwist-testbed!").decode().rstrip("=")
        users = [f"--add-scram=SCRAM-SHA-{bits}=[name={USER},password={PASSWORD}]" for bits in (256, 512)]
        subprocess.run(
            [
                "java",
                *java,
                "kafka.tools.StorageTool",
                "format",
                "-t",
                cluster,
                "-c",
                properties,
                *([] if joins else ["--standalone", *users]),
            ],
            check=True,
            capture_output=True,
        )
        super().__init__([*java, "kafka.Kafka", properties], folder / "kafka.log")

    def _properties(self, folder: Path, is_first: bool) -> str:
        cert, key = self.authority.issue("broker")
        (folder / "keystore.pem").write_text(key.read_text() + cert.read_text())
        listeners = {"PLAINTEXT": self.address, "SASL_PLAINTEXT": self.sasl, "SSL": self.tls, "SASL_SSL": self.sasl_tls}
        plain = f'org.apache.kafka.common.security.plain.PlainLoginModule required user_{USER}="{PASSWORD}";'
        scram = "org.apache.kafka.common.security.scram.ScramLoginModule required;"
        logins = {"plain": plain, "scram-sha-256": scram, "scram-sha-512": scram}
        control = {"CONTROLLER": self.controller} if is_first else {}
        settings = {
            "process.roles": "broker,controller" if is_first else "broker",
            "node.id": 1 if is_first else 2,
            "controller.quorum.bootstrap.servers": self.controller,
            "controller.listener.names": "CONTROLLER",
            "listeners": ",".join(f"{name}://{at}" for name, at in (listeners | control).items()),
            "listener.security.protocol.map": ",".join(
                [*(f"{name}:{name}" for name in listeners), "CONTROLLER:PLAINTEXT"]
            ),
            "sasl.enabled.mechanisms": ",".join(logins).upper(),
            **{
                f"listener.name.{listener}.{mechanism}.sasl.jaas.config": login
                for listener in ("sasl_plaintext", "sasl_ssl")
                for mechanism, login in logins.items()
            },
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": folder / "keystore.pem",
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": self.authority.cert,
            "listener.name.ssl.ssl.client.auth": "required",
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "allow.everyone.if.no.acl.found": "true",
            "super.users": "User:ANONYMOUS",
            "log.dirs": folder / "data",
            "log.cleaner.dedupe.buffer.size": 2 << 20,
            "auto.create.topics.enable": "false",
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "transaction.state.log.num.partitions": 1,
            "group.initial.rebalance.delay.ms": 0,
            "broker.session.timeout.ms": 4000,  # a killed broker can't register again any sooner
            "broker.heartbeat.interval.ms": 500,
            "num.network.threads": 1,
            "num.io.threads": 2,
        }
        return "".join(f"{name}={value}\n" for name, value in settings.items())

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.kill()

    def start(self) -> Self:
        starts = self.log.count("Kafka Server started") if self._log_file.exists() else 0
        self.spawn()
        self.wait_until(lambda: self.log.count("Kafka Server started") > starts)
        return self

    def admin(self) -> AdminClient:
        """Keep a reference to it for as long as its futures are pending."""
        return AdminClient({"bootstrap.servers": self.address, "log_level": 0})

    def create_topic(self, name: str = "", partitions: int = 3, config: dict[str, str] | None = None) -> str:
        """Returns its name, which is a new one unless given."""
        name = name or f"topic-{uuid.uuid4().hex[:12]}"
        admin = self.admin()
        admin.create_topics([NewTopic(name, partitions, 1, config=config or {})])[name].result(60)
        wait_for(lambda: len(self._ends(name)) == partitions, f"the topic {name}")
        return name

    def count(self, topic: str) -> int:
        return sum(self._ends(topic).values())

    def committed(self, topic: str, group: str, partitions: int = 1) -> list[int]:
        """Return the group's offset in each of the first partitions, which is 0 where it has none."""
        with closing(self._consumer(group)) as consumer:
            found = consumer.committed([TopicPartition(topic, each) for each in range(partitions)], 30)
        return [max(0, each.offset) for each in found]

    def records(self, topic: str) -> Iterator[Message]:
        """All that the topic holds now, in order within each partition."""
        ends = wait_for(lambda: self._ends(topic), f"the topic {topic}")
        left = {partition for partition, end in ends.items() if end}
        consumer = self._consumer()
        try:
            consumer.assign([TopicPartition(topic, partition, OFFSET_BEGINNING) for partition in left])
            while left:
                for record in wait_for(lambda: consumer.consume(10_000, 0.05), f"records of {topic}", 60, 0):
                    if record.error():
                        raise KafkaException(record.error())
                    if record.offset() + 1 >= ends[record.partition()]:
                        left.discard(record.partition())
                    yield record
        finally:
            consumer.close()

    def _consumer(self, group: str = "testbed") -> Consumer:
        settings = {"group.id": group, "enable.auto.commit": False, "fetch.wait.max.ms": 20, "log_level": 0}
        return Consumer({"bootstrap.servers": self.address, "fetch.queue.backoff.ms": 10, **settings})

    def _ends(self, topic: str) -> dict[int, int]:
        """Each partition's next offset; nothing while the topic is missing or lacks a leader."""
        consumer = self._consumer()
        try:
            partitions = consumer.list_topics(topic, 30).topics[topic].partitions
            return {each: consumer.get_watermark_offsets(TopicPartition(topic, each), 30)[1] for each in partitions}
        except KafkaException:
            return {}
        finally:
            consumer.close()
