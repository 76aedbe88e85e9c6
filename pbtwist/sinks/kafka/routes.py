"""A Kafka sink, with its runner, for each VES route that has a topic, and for each topic that `publish` names."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from pbtwist.config.kafka import KafkaSettings
from pbtwist.config.outputs import TOPIC
from pbtwist.config.routes import KAFKA, plan_routes
from pbtwist.config.settings import Config
from pbtwist.decoding.restating import Restater
from pbtwist.hv_ves.metrics import HvVesMetrics
from pbtwist.journal.journal import Journal
from pbtwist.runtime.component import Apply, Component
from pbtwist.runtime.kafka import Cluster, check_topics
from pbtwist.sinks.kafka.records import EventRecords, FrameRecords
from pbtwist.sinks.kafka.sink import KafkaSink, KafkaTopic, MakeRecords
from pbtwist.sinks.runner import Runner


class _Wanted(NamedTuple):
    sink_name: str
    title: str
    make_records: MakeRecords
    kafka: KafkaSettings
    topic: str


class KafkaRoutes(Component):
    """A sink that a reload takes away stays, to deliver what was accepted for it."""

    title = "Kafka"

    def __init__(self, journal: Journal, ves_metrics: HvVesMetrics | None) -> None:
        """A collector that has nothing to do with VES has no `ves_metrics`."""
        super().__init__(journal.context)
        self._journal, self._ves_metrics = journal, ves_metrics
        self._sinks: dict[str, KafkaSink] = {}
        self.context.metrics.reading(
            "pbtwist_kafka_stalled",
            "1 while Kafka won't take a route's messages",
            lambda: {name.removeprefix(KAFKA): sink.trouble is not None for name, sink in self._sinks.items()},
            "route",
        )

    def prepare(self, config: Config) -> Apply:
        destinations = {each: KafkaTopic(Cluster.of(each.kafka), each.topic) for each in self._wanted(config)}

        def apply() -> None:
            for (name, title, make_records, _, _), destination in destinations.items():
                if name not in self._sinks:
                    self._sinks[name] = KafkaSink(self.context, name, title, make_records, destination)
                    Runner(self._journal, self._sinks[name]).setServiceParent(self)
                self._sinks[name].destination = destination

        return apply

    def check(self) -> str:
        topics = defaultdict(list)
        for each in self._wanted(self.context.config):
            topics[each.kafka].append(each.topic)
        found = [check_topics(Cluster.of(settings), names) for settings, names in topics.items()]
        return "; ".join(found) or "no route leads to Kafka"

    def _wanted(self, config: Config) -> Iterator[_Wanted]:
        if self._ves_metrics:
            events = partial(EventRecords, self._ves_metrics)
            for name, route in plan_routes(config).items():
                if route.topic:
                    yield _Wanted(KAFKA + name, f"the VES route {name}", events, route.kafka, route.topic)
        config.check_brokers()
        for topic in config.topics:
            frames = partial(FrameRecords, Restater())
            yield _Wanted(TOPIC + topic, f"publishing to {topic}", frames, config.kafka, topic)
