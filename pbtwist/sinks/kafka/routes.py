"""A Kafka sink, with its runner, for each VES route that has a topic."""

from collections import defaultdict

from pbtwist.config.routes import plan_routes
from pbtwist.config.settings import Config
from pbtwist.hv_ves.metrics import HvVesMetrics
from pbtwist.journal.journal import Journal
from pbtwist.runtime.component import Apply, Component
from pbtwist.sinks.kafka.producer import Cluster, check_topics
from pbtwist.sinks.kafka.sink import Destination, KafkaSink
from pbtwist.sinks.runner import Runner


class KafkaRoutes(Component):
    """The sink of a route that a reload takes away stays, to deliver what was accepted for it."""

    title = "Kafka"

    def __init__(self, journal: Journal, metrics: HvVesMetrics) -> None:
        super().__init__(journal.context)
        self._journal, self._metrics = journal, metrics
        self._sinks: dict[str, KafkaSink] = {}
        self.context.metrics.reading(
            "pbtwist_kafka_stalled",
            "1 while Kafka won't take a route's events",
            lambda: {route: sink.trouble is not None for route, sink in self._sinks.items()},
            "route",
        )

    def prepare(self, config: Config) -> Apply:
        routes = plan_routes(config).items()
        destinations = {
            name: Destination(Cluster.of(route.kafka), route.topic) for name, route in routes if route.topic
        }

        def apply() -> None:
            for route, destination in destinations.items():
                if route not in self._sinks:
                    self._sinks[route] = KafkaSink(self.context, route, destination, self._metrics)
                    Runner(self._journal, self._sinks[route]).setServiceParent(self)
                self._sinks[route].destination = destination

        return apply

    def check(self) -> str:
        topics = defaultdict(list)
        for route in plan_routes(self.context.config).values():
            if route.topic:
                topics[route.kafka].append(route.topic)
        found = [check_topics(Cluster.of(settings), names) for settings, names in topics.items()]
        return "; ".join(found) or "no route leads to Kafka"
