"""Framed messages over TCP, with or without TLS."""

from collections.abc import Callable
from typing import Any

from OpenSSL import SSL
from twisted.internet.address import IPv4Address, IPv6Address
from twisted.internet.interfaces import IProtocol
from twisted.internet.protocol import Factory, Protocol, connectionDone
from twisted.internet.ssl import CertificateOptions
from twisted.protocols.tls import TLSMemoryBIOFactory
from twisted.python.failure import Failure

from pbtwist.runtime import twisted_internals
from pbtwist.runtime.component import Component
from pbtwist.runtime.ports import TcpPort
from pbtwist.sources.inlet import Feed, Inlet, plain_address
from pbtwist.wire.framing import Fault, Framer

MAX_CONNECTIONS = 16_384
"""Each listener may have this many."""

MAX_PARTIAL_BYTES = 256 << 20
"""The unfinished frames of all connections may hold this much."""

_SMALLEST_READ, _LARGEST_READ = 64 << 10, 512 << 10  # A large buffer is dear where messages trickle.


class PartialFrames:
    """The budget for unfinished frames, which all TCP sources share."""

    def __init__(self) -> None:
        self.size = 0
        self.sources: list[TcpSource] = []

    def make_room(self) -> None:
        """Cut off the connections that have waited longest for their next byte."""
        waiting = [each for source in self.sources for each in source.connections if each.framer.buffered]
        for connection in sorted(waiting, key=lambda each: each.last_read):
            if self.size > MAX_PARTIAL_BYTES * 0.9:
                connection.cut_off("stalled", "too many frames were unfinished at once; cut off")


class Connection(Protocol, Feed):
    """One sender's stream."""

    transport: Any  # It is a TCP connection, or TLS over one.

    def __init__(self, source: "TcpSource", host: str) -> None:
        self.source = source
        self.host = host
        self.framer = source.make_framer()
        self.last_read = source.reactor.seconds()

    def connectionMade(self) -> None:
        self.source.connections.add(self)
        self.source.inlet.attach(self)

    def dataReceived(self, data: bytes) -> None:
        source = self.source
        self.last_read = source.reactor.seconds()
        twisted_internals.set_read_size(self.transport, min(_LARGEST_READ, max(_SMALLEST_READ, 2 * len(data))))
        held = self.framer.buffered
        frames, faults = self.framer.feed(data)
        source.partial.size += self.framer.buffered - held
        source.count(len(data), frames, faults)
        if frames:
            source.inlet.add(self, frames, held + len(data) - self.framer.buffered, self.host)
        if faults:
            source.inlet.refuse(faults, self.host)
        if self.framer.broken:
            self.transport.abortConnection()
        elif source.partial.size > MAX_PARTIAL_BYTES:
            source.partial.make_room()

    def pause_changed(self) -> None:
        self.last_read = self.source.reactor.seconds()
        self.transport.pauseProducing() if self.paused else self.transport.resumeProducing()

    def cut_off(self, reason: str, why: str) -> None:
        """A reset tells the sender that something was lost, and a plain close that nothing was."""
        if self.framer.buffered:
            self.transport.abortConnection()
        else:
            twisted_internals.below_tls(self.transport).loseConnection()  # TLS would wait for an answer.
        self._abandon(reason, why)

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        self.source.connections.discard(self)
        self.source.inlet.detach(self)
        self.source.closed += 1
        self._abandon("truncated", "the connection closed")
        if reason.check(SSL.Error):
            self.source.turn_away(self.host, "tls", f"TLS failed: {reason.value}")

    def _abandon(self, reason: str, why: str) -> None:
        self.source.partial.size -= self.framer.buffered
        if faults := self.framer.abandon(reason, why):
            self.source.inlet.refuse(faults, self.host)


class TcpSource(Component):
    """A subclass gives the framing. Its `prepare` may set `allows` and `tls`, which leave open connections alone."""

    allows: Callable[[str], bool] | None = None
    tls: CertificateOptions | None = None
    idle_timeout: float | None = None

    def __init__(self, inlet: Inlet, partial: PartialFrames, interface: str | None, port: int) -> None:
        self._port = TcpPort(inlet.context, interface, port, self._accept, "TCP intake")
        super().__init__(inlet.context, self._port)
        self.title = f"the listener on {self._port.title}"
        self.inlet, self.partial = inlet, partial
        self.connections: set[Connection] = set()
        self.closed = 0
        partial.sources.append(self)
        metrics = self.context.metrics
        self._refused = metrics.counter("pbtwist_connections_refused", "Connections closed unread", "reason")
        metrics.reading(
            "pbtwist_connections",
            "Open TCP connections from senders",
            lambda: sum(len(source.connections) for source in partial.sources),
        )

    def make_framer(self) -> Framer:
        raise NotImplementedError

    def count(self, size: int, frames: list[bytes], faults: list[Fault]) -> None:
        """This is told of each read, for a subclass that has metrics of its own."""

    def start(self) -> None:
        self.every(1, self._close_idle)

    async def stop(self) -> None:
        """Senders think that what the kernel holds is delivered, so read on until they are quiet, or for a second."""
        self._port.listening.doRead()
        await self._port.close()
        while self.connections:
            since = self.reactor.seconds()
            await self.sleep(0.05)
            if self.context.time_left(1) <= 0 or all(each.last_read < since for each in self.connections):
                break
        for connection in list(self.connections):
            connection.cut_off("truncated", "the collector stopped")

    def turn_away(self, host: str, reason: str, why: str) -> None:
        self._refused.inc(reason)
        self.throttled.warn("Refused a connection from {sender}: {why}", host, sender=plain_address(host), why=why)

    def _accept(self, address: IPv4Address | IPv6Address) -> IProtocol | None:
        if self.allows and not self.allows(address.host):
            self.turn_away(address.host, "not_allowed", "it is not in `allow`")
        elif len(self.connections) >= MAX_CONNECTIONS:
            self.turn_away(address.host, "too_many", f"{MAX_CONNECTIONS} are open")
        else:
            plain: Factory[Connection] = Factory.forProtocol(lambda: Connection(self, address.host))
            return (TLSMemoryBIOFactory(self.tls, False, plain) if self.tls else plain).buildProtocol(address)
        return None

    def _close_idle(self) -> None:
        if self.idle_timeout:
            oldest = self.reactor.seconds() - self.idle_timeout
            for connection in [each for each in self.connections if each.last_read < oldest and not each.paused]:
                connection.cut_off("truncated", "the connection went idle")
