"""Relaying to Kafka and consuming from it, beside the same messages over plain TCP."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import load, workloads
from benchmarks.figures import Figure, show
from benchmarks.ingest import share, tcp_cost
from benchmarks.load import Cost
from benchmarks.workloads import Workload
from testbed.collector import wait_for
from testbed.kafka import Kafka

SENDERS = 12


def relay_cost(kafka: Kafka, topic: str, workload: Workload, passes: int) -> Cost:
    with load.collector("--kafka", kafka.address, config=f'publish = "{topic}"\nrows = false') as relay:
        return load.cost(relay, partial(load.over_tcp, relay, workload.messages, passes, SENDERS))


def consumer_cost(kafka: Kafka, topic: str, group: str, workload: Workload, passes: int) -> Cost:
    """The topic is full already. Joining the group is part of the cost."""
    with load.collector("--kafka", kafka.address) as consumer:

        def consume() -> None:
            consumer.reload(f'[[consume]]\ntopic = "{topic}"\ngroup = "{group}"')
            wait_for(lambda: consumer.metric("pbtwist_messages_received_total") >= count, "the records", 600, 1)

        count = len(workload.messages) * passes
        cost = load.cost(consumer, consume)
    if cost.rows != workload.rows * passes:
        raise AssertionError(f"{cost.rows} rows were written, not {workload.rows * passes}")
    return cost


def measure(quick: bool = False) -> Iterator[Figure]:
    runs, passes = (1, 6) if quick else (3, 20)
    with tempfile.TemporaryDirectory() as folder, Kafka(Path(folder)) as kafka:
        for name in ("wide", "small"):
            workload, topic = workloads.standard(name), kafka.create_topic(partitions=6)
            relayed = relay_cost(kafka, topic, workload, passes)
            yield Figure(f"a relay, `{name}`", f"{relayed.messages / relayed.cpu / 1e3:,.0f} k messages/CPU-s")
            pairs = [
                (consumer_cost(kafka, topic, f"{name}-{run}", workload, passes), tcp_cost(workload, passes, SENDERS))
                for run in range(runs)
            ]
            cost, tcp = sorted(pairs, key=lambda pair: pair[0].rate / pair[1].rate)[runs // 2]
            more = (cost.cpu - tcp.cpu) / cost.messages * 1e6
            yield share(f"from Kafka, `{name}`", cost, tcp, f"TCP's, or {more:.1f} µs more for each message", 0.85)


if __name__ == "__main__":
    show(measure())
