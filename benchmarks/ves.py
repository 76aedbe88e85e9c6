"""VES events from the socket to Kafka's acknowledgement, with the journal on, beside a loop that only produces."""

import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from confluent_kafka import Producer

from benchmarks.figures import Figure, show
from pbtwist import ves
from testbed.collector import wait_for
from testbed.hv_ves import HvVes, stream
from testbed.kafka import Kafka

CONNECTIONS = 4
PARTITIONS = 12
WORKLOADS = {298: (400_000, 0.10, 0.20), 8192: (40_000, 0.13, 0.33)}
"""By size: events in a round, the share of the bare loop's rate that HV-VES 1.11 reached elsewhere, and our target."""


def make_event(size: int) -> tuple[bytes, bytes]:
    """The key and value of an event of `size` bytes: a full header with random ids, and random bytes for the rest."""
    event = ves.event(
        "perf3gpp",
        os.urandom(8).hex(),
        eventName="perf3gpp_gnb-acme_pmMeasResult",
        eventType="performance",
        nfNamingCode="gnb",
        nfcNamingCode="cucp",
        nfVendorName="Acme Networks",
        reportingEntityId=os.urandom(16),
        sourceId=os.urandom(16),
        timeZoneOffset="UTC+02:00",
    )
    event.eventFields = os.urandom(size - event.ByteSize())
    event.eventFields = event.eventFields[: size - event.ByteSize()]
    return event.commonEventHeader.SerializeToString(), event.SerializeToString()


def bare_loop(kafka: Kafka, topic: str, events: list[tuple[bytes, bytes]]) -> float:
    """CPU-seconds."""
    settings = {"enable.idempotence": True, "linger.ms": 20, "queue.buffering.max.kbytes": 32 << 10, "log_level": 0}
    producer = Producer({"bootstrap.servers": kafka.address, "partitioner": "murmur2_random", **settings})
    producer.produce(topic, b"connect")
    producer.flush()
    produce = producer.produce
    began = time.process_time()
    for key, value in events:
        while True:
            try:
                produce(topic, value, key)
                break
            except BufferError:
                producer.poll(0.01)
    producer.flush()
    return time.process_time() - began


def collect(collector: HvVes, kafka: Kafka, topic: str, events: list[tuple[bytes, bytes]]) -> tuple[float, float]:
    """The collector's CPU-seconds, and the time on the clock."""

    def send(data: bytes) -> None:
        with collector.connect() as sock:
            sock.sendall(data)

    streams = [b"".join(ves.frame(value) for _, value in events[n::CONNECTIONS]) for n in range(CONNECTIONS)]
    before = collector.metric("hvves_messages_sent_total")
    cpu, began = collector.cpu_seconds(), time.monotonic()
    with ThreadPoolExecutor(CONNECTIONS) as pool:
        list(pool.map(send, streams))
    # Ask the broker until near the end, since each reading of the metrics costs the collector some milliseconds.
    wait_for(lambda: kafka.count(topic) >= before + len(events), "the records", 120, 0.1)
    collector.wait_for_sent(before + len(events))
    return collector.cpu_seconds() - cpu, time.monotonic() - began


def measure(quick: bool = False) -> list[Figure]:
    figures = []
    with tempfile.TemporaryDirectory() as folder, Kafka(Path(folder, "kafka")) as kafka:
        for size, (count, hv_ves, target) in WORKLOADS.items():
            count //= 10 if quick else 1
            events = [make_event(size) for _ in range(count)]
            topic, bare_topic = (kafka.create_topic(partitions=PARTITIONS) for _ in range(2))
            with HvVes(Path(folder, str(size)), {"perf3gpp": stream(kafka.address, topic)}) as collector:
                collect(collector, kafka, topic, events[: count // 10])
                rounds = [
                    (bare_loop(kafka, bare_topic, events), *collect(collector, kafka, topic, events)) for _ in range(3)
                ]
                memory = collector.peak_memory() / 1e6
            if kafka.count(topic) != 3 * count + count // 10:
                raise RuntimeError(f"{kafka.count(topic)} records reached Kafka")
            bare, cpu, wall = map(statistics.median, zip(*rounds, strict=True))
            figures += [
                Figure(
                    f"VES to Kafka, {size:,} B",
                    f"{count / cpu:,.0f} events per CPU-second ({count / wall:,.0f} a second)",
                    f"bare produce loop {count / bare:,.0f}: {bare / cpu:.2f}; HV-VES's share {hv_ves:.2f}",
                    f"{target:.2f}",
                    bare / cpu >= target,
                ),
                Figure(f"VES to Kafka, {size:,} B: peak memory", f"{memory:.0f} MB", "", "under 300 MB", memory < 300),
            ]
    return figures


if __name__ == "__main__":
    show(measure())
