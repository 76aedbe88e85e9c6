"""The listeners that take statistics: the one on `port`, and each `[[listen]]`."""

import sys
from collections import Counter
from collections.abc import Callable, Sequence

from pbtwist.config.listen import Listen
from pbtwist.runtime.component import Component, Context
from pbtwist.runtime.losses import LossKind
from pbtwist.sources.acknowledging import Acknowledgements, FramedSource
from pbtwist.sources.connections import PartialFrames
from pbtwist.sources.dialout import DialoutSource
from pbtwist.sources.inlet import Inlet
from pbtwist.sources.udp import UdpSource


class Listeners(Component):
    title = "the listeners"

    def __init__(
        self, context: Context, make_inlet: Callable[[str, Sequence[str]], Inlet], partial: PartialFrames
    ) -> None:
        inlets: dict[tuple[str, Sequence[str]], Inlet] = {}

        def inlet(listen: Listen, kind: str = "") -> Inlet:
            if (key := (kind or listen.kind, listen.sinks)) not in inlets:
                inlets[key] = make_inlet(*key)
            return inlets[key]

        sockets = context.config.sockets
        self._udp = [UdpSource(inlet(listen), listen) for listen in sockets if listen.udp]
        acknowledgements = Acknowledgements(context, list({inlet(listen) for listen in sockets if listen.tcp}))
        tcp = [FramedSource(inlet(listen), partial, listen, acknowledgements) for listen in sockets if listen.tcp]
        grpc = [DialoutSource(inlet, partial, listen) for listen in sockets if listen.grpc]
        super().__init__(context, *inlets.values(), acknowledgements, *self._udp, *tcp, *grpc)
        context.metrics.reading(
            "pbtwist_udp_dropped",
            "Datagrams read and not taken in",
            lambda: context.losses.by_reason(LossKind.DROPPED),
            "reason",
            rising=True,
        )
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
            stream = "TLS" if listen.tls else "TCP"
            own = listen.kind.partition("@")[0].replace(":", " ").strip()
            for what, ports in (
                ("self-describing" if own == "envelope" else own, {"UDP": listen.udp, stream: listen.tcp}),
                ("gRPC dial-out", {stream: listen.grpc}),
            ):
                if any(ports.values()):
                    self.log.info(
                        "Taking {what} messages on {ports} of {where}",
                        what=what,
                        ports=" and ".join(f"{name} port {port}" for name, port in ports.items() if port),
                        where=listen.interface or "every address",
                    )

    def _kernel_drops(self) -> Counter[str]:
        drops: Counter[str] = Counter()
        for source in self._udp:
            if source.running and sys.platform == "linux":
                drops[str(source.number)] += source.kernel_drops()
        return drops
