"""The `hvves_*` metrics that ONAP's dashboards read."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy.typing as npt

from pbtwist.runtime.component import Context
from pbtwist.runtime.metrics import CounterMetric

Micros = npt.NDArray[Any]

_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class _Timer:
    """A histogram of seconds, and the longest time of this minute and the last."""

    def __init__(self, context: Context, name: str, help: str) -> None:
        self._clock = context.reactor.seconds
        self._longest: dict[float, float] = {}
        self._histogram = context.metrics.histogram(f"hvves_messages_{name}_seconds", help, _BOUNDS)
        context.metrics.reading(
            f"hvves_messages_{name}_seconds_max", f"{help}: the longest of late", lambda: max(self._recent().values())
        )

    def observe(self, spans: Micros) -> None:
        seconds = spans[spans >= 0] / 1e6  # A sender's clock may be ahead. HV-VES leaves those out too.
        self._histogram.observe(seconds)
        self._longest = self._recent()
        minute = max(self._longest)
        self._longest[minute] = float(seconds.max(initial=self._longest[minute]))

    def _recent(self) -> dict[float, float]:
        minute = self._clock() // 60
        return {each: self._longest.get(each, 0) for each in (minute - 1, minute)}


class HvVesMetrics:
    def __init__(self, context: Context, rejected: CounterMetric) -> None:
        """`rejected` is the journal's count of rejects by reason, whose reasons are HV-VES's causes."""
        self._now, metrics = context.now, context.metrics
        self.connections: Callable[[], tuple[int, int]] = lambda: (0, 0)
        """It gives the numbers of open connections and of closed ones."""
        self._bytes = self._frames = self._payload_bytes = 0
        self._sent: Counter[str] = Counter()
        self._travel = _Timer(context, "to_collector_travel_time", "From lastEpochMicrosec to the frame's arrival")
        self._to_route = _Timer(context, "processing_time_without_routing", "From the frame's arrival to its routing")
        self._age_at_route = _Timer(context, "latency_without_routing", "From lastEpochMicrosec to routing")
        self._to_ack = _Timer(context, "processing_time", "From the frame's arrival to Kafka's acknowledgement")
        self._age_at_ack = _Timer(context, "latency", "From lastEpochMicrosec to Kafka's acknowledgement")

        counter = partial(metrics.reading, rising=True)
        counter("hvves_data_received_bytes", "Bytes read from senders", lambda: self._bytes)
        counter("hvves_messages_received", "Whole frames", lambda: self._frames)
        counter("hvves_messages_received_payload_bytes", "Bytes in their payloads", lambda: self._payload_bytes)
        counter("hvves_connections", "Connections accepted", lambda: sum(self.connections()))
        counter("hvves_disconnections", "Connections ended", lambda: self.connections()[1])
        metrics.reading("hvves_connections_active", "Open connections", lambda: self.connections()[0])

        def with_total(name: str, help: str, label: str, read: Callable[[], Mapping[str, int]]) -> None:
            counter(f"hvves_{name}", help, lambda: sum(read().values()))
            counter(f"hvves_{name}_{label}", f"{help}, by {label}", read, label)

        def causes(*names: str) -> Callable[[], Mapping[str, int]]:
            return lambda: {name: rejected[name,] for name in names}

        with_total("messages_sent", "Events that Kafka has acknowledged", "topic", lambda: self._sent)
        with_total("messages_dropped", "Events set aside", "cause", causes("invalid", "routing", "kafka"))
        with_total(
            "clients_rejected", "Closed for a broken frame", "cause", causes("invalid_marker", "too_big_payload")
        )

    def received(self, size: int, frames: int, payload_bytes: int) -> None:
        self._bytes += size
        self._frames += frames
        self._payload_bytes += payload_bytes

    def validated(self, stamped: Micros, arrived: Micros) -> None:
        now = self._now() * 1e6
        self._travel.observe(arrived - stamped)
        self._to_route.observe(now - arrived)
        self._age_at_route.observe(now - stamped)

    def published(self, topic: str, stamped: Micros, arrived: Micros) -> None:
        now = self._now() * 1e6
        self._sent[topic] += len(arrived)
        self._to_ack.observe(now - arrived)
        self._age_at_ack.observe(now - stamped)
