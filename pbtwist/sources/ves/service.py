"""The VES listener, the router and the Kafka sinks, wired together."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from twisted.application.service import Service
from twisted.internet.defer import Deferred, gatherResults
from twisted.internet.ssl import CertificateOptions
from twisted.internet.task import LoopingCall
from twisted.logger import Logger

from pbtwist.config.routes import plan_routes
from pbtwist.config.settings import Config
from pbtwist.config.ves import VesSettings
from pbtwist.hv_ves.keystores import java_options
from pbtwist.hv_ves.metrics import Metrics
from pbtwist.runtime.tasks import background, sleep
from pbtwist.runtime.tls import server_options
from pbtwist.sinks.kafka.producer import Cluster
from pbtwist.sinks.kafka.sink import PREFIX, Destination, KafkaSink
from pbtwist.sources.intake import Intake, allow_list
from pbtwist.sources.ves.listener import VesSource
from pbtwist.sources.ves.quota import Quotas
from pbtwist.sources.ves.router import Router

log = Logger()


def tls_options(settings: VesSettings) -> CertificateOptions | None:
    if settings.java_stores:
        return java_options(settings.java_stores)
    return server_options(settings.tls) if settings.tls else None


class VesService(Service, Collector):
    """With `ves.port` off, it only publishes what the journal still holds."""

    def __init__(self, intake: Intake, config: Config, registry: CollectorRegistry, *, store: bool) -> None:
        self._reactor = intake.reactor
        self._journal = intake.journal
        self._store = store
        self._metrics = Metrics(registry, self._reactor.seconds)
        self.sinks: dict[str, KafkaSink] = {}
        """By route. One whose route is taken away stays, to deliver what was accepted for it."""
        self._quotas = Quotas(self._journal, self.sinks)
        self.router = Router(self._journal, self._quotas, self._metrics)
        self._reviewer = LoopingCall(self._quotas.review)
        self._reviewer.clock = self._reactor
        apply = self.prepare_reload(config)
        self.source: VesSource | None = None
        if config.ves.port != "off":
            interface = config.ves.interface or config.interface
            self.source = VesSource(intake, interface, config.ves.port, self._metrics, self.router.route)
        apply()
        registry.register(self)

    @property
    def trouble(self) -> str | None:
        return self._quotas.trouble

    def prepare_reload(self, config: Config) -> Callable[[], None]:
        """Raises SetupError, having changed nothing; or returns the function that applies the settings."""
        routes = plan_routes(config, store=self._store)
        destinations = {
            name: Destination(Cluster.of(each.kafka), each.topic) for name, each in routes.items() if each.topic
        }
        tls = tls_options(config.ves)

        def apply() -> None:
            for route, destination in destinations.items():
                self._direct(route, destination)
            self.router.routes = routes
            self._drain = config.journal.drain
            if self.source:
                self.source.tls = tls
                self.source.allows = allow_list(config.ves.allow)
                self.source.idle_timeout = config.ves.idle_timeout
                self.source.max_payload = int(config.ves.max_payload)

        return apply

    def startService(self) -> None:
        super().startService()
        for name, route in self.router.routes.items():
            targets = [f"the topic {route.topic}"] * bool(route.topic) + ["rows"] * route.rows
            log.info("VES events for {route} go to {targets}", route=name, targets=" and ".join(targets))
        for sink, backlog in self._journal.backlogs.items():
            if sink.startswith(PREFIX) and backlog.messages and (gone := sink.removeprefix(PREFIX)) not in self.sinks:
                log.warn(
                    "{n} events stay in the journal until the VES route {route} has a topic again",
                    n=backlog.messages,
                    route=gone,
                )
        for each in self.sinks.values():
            each.startService()
        self._rerouting = background(self.router.reroute(), "Routing retried VES events")
        self._reviewer.start(1, now=False)
        if self.source:
            self.source.startService()

    def stopService(self) -> Deferred[None]:
        super().stopService()
        return Deferred.fromCoroutine(self._stop())

    async def _stop(self) -> None:
        if self.source:
            await self.source.stopService()
        self._reviewer.stop()
        self._rerouting.cancel()
        deadline = self._reactor.seconds() + self._drain
        synced = self._journal.sync()
        while self._reactor.seconds() < deadline and (
            not synced.called or any(map(self._draining, self.sinks.values()))
        ):
            await sleep(self._reactor, 0.02)
        await gatherResults([sink.stopService() for sink in self.sinks.values() if sink.running])

    def _draining(self, sink: KafkaSink) -> bool:
        return self._journal.backlogs[sink.name].messages > 0 and not sink.stalled

    def _direct(self, route: str, destination: Destination) -> None:
        if sink := self.sinks.get(route):
            sink.destination = destination
        else:
            sink = self.sinks[route] = KafkaSink(self._reactor, self._journal, route, destination, self._metrics)
            if self.running:
                sink.startService()

    def collect(self) -> Iterator[GaugeMetricFamily]:
        stalled = GaugeMetricFamily(
            "pbtwist_kafka_stalled", "1 while Kafka won't take a route's events", labels=["route"]
        )
        for route, sink in list(self.sinks.items()):
            stalled.add_metric([route], sink.stalled)
        yield stalled
