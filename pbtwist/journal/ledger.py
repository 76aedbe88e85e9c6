"""The journal's metrics. For each sink: pending at start + accepted = delivered + rejected + pending."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from pbtwist.journal.database import Backlog
from pbtwist.journal.packing import Batch


class Ledger(Collector):
    def __init__(self, registry: CollectorRegistry, backlogs: Mapping[str, Backlog], size: Callable[[], int]) -> None:
        def by_sink(name: str, help: str) -> Counter:
            return Counter(f"pbtwist_sink_{name}", help, ["sink"], registry=registry)

        self._backlogs = backlogs
        self.accepted = by_sink("accepted", "Messages synced to the journal for a sink")
        self._delivered = by_sink("delivered", "Messages that a sink's destination has confirmed")
        self._set_aside = by_sink("rejected", "Messages that a sink has set aside")
        self.rejected = Counter("pbtwist_messages_rejected", "Messages set aside", ["reason"], registry=registry)
        self._delay = Histogram(
            "pbtwist_delivery_delay_seconds",
            "From the arrival of a batch's first message to its confirmation",
            ["sink"],
            buckets=(0.1, 0.25, 0.5, 1, 1.5, 2.5, 5, 15, 60, 600, 3600),
            registry=registry,
        )
        self.sync_time = Histogram("pbtwist_journal_sync_seconds", "Time of each synced commit", registry=registry)
        Gauge("pbtwist_journal_bytes", "Size of the batches in the journal", registry=registry).set_function(size)
        registry.register(self)

    def confirmed(self, sink: str, batches: Sequence[Batch], rejects: int, now: float) -> None:
        self._delivered.labels(sink).inc(sum(map(len, batches)) - rejects)
        self._set_aside.labels(sink).inc(rejects)
        for batch in batches:
            self._delay.labels(sink).observe(now - batch.frames["arrived"][0].as_py() / 1e6)

    def lost(self, sink: str, messages: int) -> None:
        self._set_aside.labels(sink).inc(messages)
        self.rejected.labels("damaged").inc(messages)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        pending = GaugeMetricFamily(
            "pbtwist_journal_pending_messages", "Accepted and not yet confirmed", labels=["sink"]
        )
        for sink, backlog in list(self._backlogs.items()):
            pending.add_metric([sink], backlog.messages)
        yield pending
