"""The listeners that take statistics: the one on `port`, and each `[[listen]]`."""

import sys
from collections import Counter
from collections.abc import Callable

from pbtwist.config.listen import Listen
from pbtwist.config.settings import Config
from pbtwist.runtime.component import Apply, Component, Context
from pbtwist.runtime.tls import check_certificate, server_options
from pbtwist.sources.inlet import Inlet, allow_list
from pbtwist.sources.tcp import PartialFrames, TcpSource
from pbtwist.sources.udp import UdpSource
from pbtwist.wire.cisco_headers import XrFramer
from pbtwist.wire.framing import Framer, LengthFramer


class LengthPrefixedSource(TcpSource):
    def __init__(self, inlet: Inlet, partial: PartialFrames, listen: Listen) -> None:
        super().__init__(inlet, partial, listen.interface, listen.tcp or 0)
        self._listen = listen

    def make_framer(self) -> Framer:
        framing = self._listen.framed_by
        return XrFramer() if framing == "cisco" else LengthFramer(framing)

    def prepare(self, config: Config) -> Apply:
        listen = config.socket_like(self._listen)
        tls = server_options(listen.tls) if listen.tls else None

        def apply() -> None:
            self.allows, self.tls = allow_list(listen.allow), tls

        return apply

    def check(self) -> str | None:
        return check_certificate(self._listen.tls) if self._listen.tls else None


class Listeners(Component):
    title = "the listeners"

    def __init__(self, context: Context, make_inlet: Callable[[str], Inlet], partial: PartialFrames) -> None:
        sockets = context.config.sockets
        inlets = {kind: make_inlet(kind) for kind in {listen.kind for listen in sockets}}
        dropped = context.metrics.counter("pbtwist_udp_dropped", "Datagrams read and not taken in", "reason")
        self._udp = [UdpSource(inlets[listen.kind], listen, dropped) for listen in sockets if listen.udp]
        tcp = [LengthPrefixedSource(inlets[listen.kind], partial, listen) for listen in sockets if listen.tcp]
        super().__init__(context, *inlets.values(), *self._udp, *tcp)
        context.metrics.reading(
            "pbtwist_udp_kernel_drops", "Datagrams that found the buffer full", self._kernel_drops, "port", rising=True
        )
        context.metrics.reading(
            "pbtwist_udp_receive_buffer_bytes",
            "What the kernel granted",
            lambda: {str(source.number): source.receive_buffer() for source in self._udp if source.running},
            "port",
        )

    def start(self) -> None:
        for listen in self.context.config.listeners:
            ports = {"UDP": listen.udp, "TLS" if listen.tls else "TCP": listen.tcp}
            self.log.info(
                "Taking {what} messages on {ports} of {where}",
                what=listen.kind.partition("@")[0].replace(":", " ").strip().replace("envelope", "self-describing"),
                ports=" and ".join(f"{name} port {port}" for name, port in ports.items() if port),
                where=listen.interface or "every address",
            )

    def _kernel_drops(self) -> Counter[str]:
        drops: Counter[str] = Counter()
        for source in self._udp:
            if source.running and sys.platform == "linux":
                drops[str(source.number)] += source.kernel_drops()
        return drops
