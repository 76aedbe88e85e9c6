"""Framed messages over TCP, with or without TLS."""

from collections.abc import Callable

from OpenSSL import SSL
from twisted.internet.address import IPv4Address, IPv6Address
from twisted.internet.interfaces import IProtocol
from twisted.internet.protocol import Factory
from twisted.internet.ssl import CertificateOptions
from twisted.protocols.tls import TLSMemoryBIOFactory
from twisted.python.failure import Failure

from pbtwist.config.listen import Listen
from pbtwist.config.settings import Config
from pbtwist.runtime import twisted_internals
from pbtwist.runtime.component import Apply
from pbtwist.runtime.losses import LossKind
from pbtwist.runtime.ports import TcpPort
from pbtwist.runtime.tls import check_certificate, server_options
from pbtwist.sources.connections import ConnectedSource, Connection, PartialFrames
from pbtwist.sources.inlet import Inlet, allow_list, plain_address
from pbtwist.wire.framing import Fault, Framer

MAX_CONNECTIONS = 16_384
"""Each listener may have this many."""


class FramedConnection(Connection):
    """One sender's stream of frames."""

    source: "TcpSource"

    def __init__(self, source: "TcpSource", host: str) -> None:
        super().__init__(source, source.inlet, host)
        self.framer = source.make_framer()

    def dataReceived(self, data: bytes) -> None:
        self.saw_read(self.transport, len(data))
        frames, faults = self.framer.feed(data)
        self.source.count(len(data), frames, faults)
        self.take(frames, self.buffered + len(data) - self.framer.buffered, faults)
        if self.framer.broken:
            self.transport.abortConnection()
        self.hold(self.framer.buffered)

    def take(self, frames: list[bytes], size: int, faults: list[Fault]) -> None:
        """Pass on what one read has completed."""
        if frames:
            self.inlet.add(self, frames, size, self.host)
        if faults:
            self.inlet.refuse(faults, self.host)

    def pause_changed(self) -> None:
        self.last_read = self.source.reactor.seconds()
        self.transport.pauseProducing() if self.paused else self.transport.resumeProducing()

    def abandon(self, reason: str, why: str) -> None:
        if faults := self.framer.abandon(reason, why):
            self.inlet.refuse(faults, self.host)


class TcpSource(ConnectedSource):
    """A subclass gives the framing. Its `prepare` may set `allows` and `tls`, which leave open connections alone."""

    allows: Callable[[str], bool] | None = None
    tls: CertificateOptions | None = None
    tls_factory = TLSMemoryBIOFactory
    idle_timeout: float | None = None

    def __init__(self, inlet: Inlet, partial: PartialFrames, interface: str | None, port: int) -> None:
        self._port = TcpPort(inlet.context, interface, port, self._accept, "TCP intake")
        super().__init__(inlet.context, partial, self._port)
        self.title = f"the listener on {self._port.title}"
        self.inlet = inlet
        self.closed = 0
        self.context.metrics.reading(
            "pbtwist_connections_refused",
            "Connections closed unread",
            lambda: self.context.losses.by_reason(LossKind.REFUSED),
            "reason",
            rising=True,
        )

    def make_framer(self) -> Framer:
        raise NotImplementedError

    def make_connection(self, host: str) -> Connection:
        """A subclass whose protocol is more than a framing overrides this, in place of `make_framer`."""
        return FramedConnection(self, host)

    def count(self, size: int, frames: list[bytes], faults: list[Fault]) -> None:
        """This is told of each read, for a subclass that has metrics of its own."""

    def start(self) -> None:
        self.every(1, self._close_idle)

    async def stop(self) -> None:
        twisted_internals.accept_waiting(self._port.listening)
        await self._port.close()
        await super().stop()

    def lost(self, connection: Connection, reason: Failure) -> None:
        self.closed += 1
        if reason.check(SSL.Error):
            self.turn_away(connection.host, "tls", f"TLS failed: {reason.value}")

    def turn_away(self, host: str, reason: str, why: str) -> None:
        sender = plain_address(host)
        self.context.losses.count(LossKind.REFUSED, reason, sender=sender, detail=why)
        self.throttled.warn("Refused a connection from {sender}: {why}", host, sender=sender, why=why)

    def _accept(self, address: IPv4Address | IPv6Address) -> IProtocol | None:
        if self.allows and not self.allows(address.host):
            self.turn_away(address.host, "not_allowed", "it is not in `allow`")
        elif len(self.connections) >= MAX_CONNECTIONS:
            self.turn_away(address.host, "too_many", f"{MAX_CONNECTIONS} are open")
        else:
            plain: Factory[Connection] = Factory.forProtocol(lambda: self.make_connection(address.host))
            return (self.tls_factory(self.tls, False, plain) if self.tls else plain).buildProtocol(address)
        return None

    def _close_idle(self) -> None:
        if self.idle_timeout:
            oldest = self.reactor.seconds() - self.idle_timeout
            for connection in [each for each in self.connections if each.last_read < oldest and not each.paused]:
                connection.cut_off("truncated", "the connection went idle")


class ListenerSource(TcpSource):
    """The TCP port of a `[[listen]]`."""

    tls_protocols: tuple[bytes, ...] = ()  # These are offered by ALPN.

    def __init__(self, inlet: Inlet, partial: PartialFrames, listen: Listen) -> None:
        super().__init__(inlet, partial, listen.interface, listen.number)
        self.listen = listen

    def prepare(self, config: Config) -> Apply:
        listen = config.socket_like(self.listen)
        tls = server_options(listen.tls, self.tls_protocols) if listen.tls else None

        def apply() -> None:
            self.allows, self.tls = allow_list(listen.allow), tls

        return apply

    def check(self) -> str | None:
        return check_certificate(self.listen.tls) if self.listen.tls else None
