"""The listeners that take statistics."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from prometheus_client import CollectorRegistry
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from twisted.application.service import MultiService
from twisted.logger import Logger

from pbtwist.config.settings import Listen
from pbtwist.journal.journal import STORE
from pbtwist.runtime.tls import server_options
from pbtwist.sources.intake import Inlet, Intake, allow_list
from pbtwist.sources.tcp import TcpSource
from pbtwist.sources.udp import UdpSource
from pbtwist.wire.framing import LengthFramer

log = Logger()


def socket_settings(listen: Listen) -> tuple[object, ...]:
    """All that a reload can't change."""
    return listen.udp, listen.tcp, listen.interface, listen.framing, listen.type, listen.receive_buffer


class Listeners(MultiService, Collector):
    def __init__(self, intake: Intake, listeners: Sequence[Listen], registry: CollectorRegistry) -> None:
        super().__init__()
        self._listeners = listeners
        self._sources: dict[tuple[object, ...], list[UdpSource | TcpSource]] = {}
        for listen in listeners:
            kind = f"bare:{listen.type}" if listen.type else "envelope"
            inlet = Inlet(intake, kind, partial(intake.journal.append, sinks=[STORE]))
            sources = self._sources[socket_settings(listen)] = []
            if listen.udp:
                sources.append(UdpSource(inlet, listen.interface, listen.udp, listen.receive_buffer))
            if listen.tcp:
                sources.append(TcpSource(inlet, listen.interface, listen.tcp, partial(LengthFramer, listen.framing)))
            for source in sources:
                source.setServiceParent(self)
        self.prepare_reload(listeners)()
        registry.register(self)

    def startService(self) -> None:
        super().startService()
        for listen in self._listeners:
            ports = {"UDP": listen.udp, "TLS" if listen.tls else "TCP": listen.tcp}
            log.info(
                "Taking {what} on {ports} of {where}",
                what=f"bare {listen.type} messages" if listen.type else "self-describing messages",
                ports=" and ".join(f"{name} port {port}" for name, port in ports.items() if port),
                where=listen.interface or "every address",
            )

    def prepare_reload(self, listeners: Sequence[Listen]) -> Callable[[], None]:
        """Read the certificates, and return what puts them and the allow-lists in force."""
        prepared = [(listen, server_options(listen.tls) if listen.tls else None) for listen in listeners]

        def apply() -> None:
            for listen, tls in prepared:
                for source in self._sources.get(socket_settings(listen), ()):
                    source.allows = allow_list(listen.allow)
                    if isinstance(source, TcpSource):
                        source.tls = tls

        return apply

    def collect(self) -> Iterator[Metric]:
        labels = ["port"]
        drops = CounterMetricFamily("pbtwist_udp_kernel_drops", "Datagrams that found the buffer full", labels=labels)
        buffers = GaugeMetricFamily("pbtwist_udp_receive_buffer_bytes", "What the kernel granted", labels=labels)
        by_port: dict[int, list[UdpSource]] = {}
        for source in self:
            if isinstance(source, UdpSource):
                by_port.setdefault(source.port, []).append(source)
        for port, sources in by_port.items():
            buffers.add_metric([str(port)], min(source.receive_buffer for source in sources))
            if counts := [count for source in sources if (count := source.kernel_drops()) is not None]:
                drops.add_metric([str(port)], sum(counts))
        yield from (drops, buffers)
