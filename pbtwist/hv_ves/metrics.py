"""The `hvves_*` metrics that ONAP's dashboards read. Plain numbers, so that a whole batch is counted at once."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

Micros = npt.NDArray[Any]

_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Timer:
    """A histogram of seconds, and the longest time of this minute and the last."""

    def __init__(self, name: str, help: str, now: Callable[[], float]) -> None:
        self._name = f"hvves_messages_{name}_seconds"
        self._help = help
        self._now = now
        self._counts = np.zeros(len(_BOUNDS) + 1, np.int64)
        self._sum = 0.0
        self._longest: dict[int, float] = {}

    def observe(self, spans: Micros) -> None:
        seconds = spans[spans >= 0] / 1e6  # a sender's clock may be ahead; HV-VES leaves those out too
        if len(seconds):
            self._counts += np.bincount(np.searchsorted(_BOUNDS, seconds), minlength=len(self._counts))
            self._sum += float(seconds.sum())
            minute = int(self._now() // 60)
            self._longest = {
                minute - 1: self._longest.get(minute - 1, 0),
                minute: max(self._longest.get(minute, 0), float(seconds.max())),
            }

    def collect(self) -> Iterator[Metric]:
        buckets = zip([*map(str, map(float, _BOUNDS)), "+Inf"], self._counts.cumsum().tolist(), strict=True)
        yield HistogramMetricFamily(self._name, self._help, list(buckets), self._sum)
        minute = int(self._now() // 60)
        longest = max(self._longest.get(minute - 1, 0), self._longest.get(minute, 0))
        yield GaugeMetricFamily(f"{self._name}_max", f"{self._help}: the longest of late", longest)


class Metrics(Collector):
    def __init__(self, registry: CollectorRegistry, now: Callable[[], float]) -> None:
        self._now = now
        self.bytes = self.messages = self.payload_bytes = self.connections = self.disconnections = 0
        self.sent: Counter[str] = Counter()
        self.dropped = Counter(invalid=0, routing=0, kafka=0)
        self.clients_rejected = Counter(invalid_marker=0, too_big_payload=0)
        self._travel = Timer("to_collector_travel_time", "From lastEpochMicrosec to the frame's arrival", now)
        self._to_route = Timer("processing_time_without_routing", "From the frame's arrival to its routing", now)
        self._age_at_route = Timer("latency_without_routing", "From lastEpochMicrosec to routing", now)
        self._to_ack = Timer("processing_time", "From the frame's arrival to Kafka's acknowledgement", now)
        self._age_at_ack = Timer("latency", "From lastEpochMicrosec to Kafka's acknowledgement", now)
        registry.register(self)

    def validated(self, stamped: Micros, arrived: Micros) -> None:
        now = self._now() * 1e6
        self._travel.observe(arrived - stamped)
        self._to_route.observe(now - arrived)
        self._age_at_route.observe(now - stamped)

    def published(self, topic: str, stamped: Micros, arrived: Micros) -> None:
        now = self._now() * 1e6
        self.sent[topic] += len(arrived)
        self._to_ack.observe(now - arrived)
        self._age_at_ack.observe(now - stamped)

    def collect(self) -> Iterator[Metric]:
        for name, help, value in (
            ("data_received_bytes", "Bytes read from senders", self.bytes),
            ("messages_received", "Whole frames", self.messages),
            ("messages_received_payload_bytes", "Bytes in the payloads of whole frames", self.payload_bytes),
            ("connections", "Connections accepted", self.connections),
            ("disconnections", "Connections ended", self.disconnections),
        ):
            yield CounterMetricFamily(f"hvves_{name}", help, value)
        yield GaugeMetricFamily("hvves_connections_active", "Open connections", self.connections - self.disconnections)
        for name, help, label, counts in (
            ("messages_sent", "Events that Kafka has acknowledged", "topic", dict(self.sent)),
            ("messages_dropped", "Events set aside", "cause", dict(self.dropped)),
            ("clients_rejected", "Connections closed for a broken frame", "cause", dict(self.clients_rejected)),
        ):
            yield CounterMetricFamily(f"hvves_{name}", help, sum(counts.values()))
            family = CounterMetricFamily(f"hvves_{name}_{label}", f"{help}, by {label}", labels=[label])
            for key, count in counts.items():
                family.add_metric([key], count)
            yield family
        for timer in (self._travel, self._to_route, self._age_at_route, self._to_ack, self._age_at_ack):
            yield from timer.collect()
