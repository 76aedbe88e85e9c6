"""Framed messages over TCP, with or without TLS."""

import socket
from collections.abc import Callable
from typing import Any

from OpenSSL import SSL
from twisted.application.service import Service
from twisted.internet.defer import Deferred
from twisted.internet.protocol import Protocol, ServerFactory, connectionDone
from twisted.internet.ssl import CertificateOptions
from twisted.internet.task import LoopingCall
from twisted.protocols.tls import TLSMemoryBIOFactory
from twisted.python.failure import Failure

from pbtwist.runtime.ports import bind
from pbtwist.runtime.tasks import sleep
from pbtwist.sources.intake import Inlet, Intake, plain_address
from pbtwist.wire.framing import Fault, Framer

MAX_CONNECTIONS = 16_384
"""For each listener."""

MAX_PARTIAL_BYTES = 256 << 20
"""Unfinished frames, over all connections. Past it, those that have waited longest for their next byte are cut off."""

_SMALLEST_READ, _LARGEST_READ = 64 << 10, 512 << 10  # a large buffer is dear where messages trickle


class Connection(Protocol):
    """One sender's stream."""

    transport: Any
    noisy = False

    def __init__(self, source: "TcpSource", host: str) -> None:
        self.source = source
        self.host = host
        self.framer = source.make_framer()
        self.last_read = source.intake.reactor.seconds()
        self.holds: set[str] = set()

    def connectionMade(self) -> None:
        self.source.connections.add(self)
        self.source.intake.connections.inc()
        self.hold("journal", bool(self.source.intake.journal.valve.reasons))

    def dataReceived(self, data: bytes) -> None:
        intake = self.source.intake
        self.last_read = intake.reactor.seconds()
        self.transport.bufferSize = min(_LARGEST_READ, max(_SMALLEST_READ, 2 * len(data)))
        held = self.framer.buffered
        frames, faults = self.framer.feed(data)
        intake.partial_bytes += self.framer.buffered - held
        if frames:
            self.take(frames, held + len(data) - self.framer.buffered)
        if faults:
            self.refuse(faults)
        if self.framer.broken:
            self.transport.abortConnection()
        elif intake.partial_bytes > MAX_PARTIAL_BYTES:
            _shed(intake)

    def take(self, frames: list[bytes], size: int) -> None:
        self.source.inlet.add(frames, size, self.host)

    def refuse(self, faults: list[Fault]) -> None:
        self.source.inlet.refuse(faults, self.host)

    def hold(self, reason: str, paused: bool) -> None:
        """Stop reading for as long as there is any reason to."""
        was_paused = bool(self.holds)
        (self.holds.add if paused else self.holds.discard)(reason)
        if self.holds and not was_paused:
            self.transport.pauseProducing()
        elif was_paused and not self.holds:
            self.last_read = self.source.intake.reactor.seconds()
            self.transport.resumeProducing()

    def cut_off(self, reason: str, why: str) -> None:
        """A reset tells the sender that something was lost, and a plain close that nothing was."""
        if self.framer.buffered:
            self.transport.abortConnection()
        else:
            getattr(self.transport, "transport", self.transport).loseConnection()  # TLS would wait for an answer
        self._abandon(reason, why)

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        intake = self.source.intake
        self.source.connections.discard(self)
        intake.connections.dec()
        self._abandon("truncated", "the connection closed")
        if reason.check(SSL.Error):
            intake.turned_away.labels("tls").inc()
            sender = plain_address(self.host)
            intake.log.warn("TLS with {sender} failed: {why}", about=sender, sender=sender, why=str(reason.value))

    def _abandon(self, reason: str, why: str) -> None:
        self.source.intake.partial_bytes -= self.framer.buffered
        if faults := self.framer.abandon(reason, why):
            self.refuse(faults)


class _Factory(ServerFactory):
    noisy = False

    def __init__(self, build: Callable[[Any], Any]) -> None:
        self._build = build

    def logPrefix(self) -> str:
        return "TCP intake"

    def buildProtocol(self, addr: Any) -> Any:
        return self._build(addr)


class TcpSource(Service):
    """A listener. `allows`, `tls` and `idle_timeout` may be set at any time, and leave open connections alone."""

    allows: Callable[[str], bool] | None = None
    tls: CertificateOptions | None = None
    idle_timeout: float | None = None

    def __init__(self, inlet: Inlet, interface: str | None, port: int, make_framer: Callable[[], Framer]) -> None:
        self.inlet = inlet
        self.intake = inlet.intake
        self.make_framer = make_framer
        self.connections: set[Connection] = set()
        self.intake.streams.append(self.connections)
        self._plain = _Factory(lambda address: self.connection(address.host))
        self._sweeper = LoopingCall(self._close_idle)
        self._sweeper.clock = self.intake.reactor
        with bind(interface, port, socket.SOCK_STREAM) as sock:
            self._port = self.intake.reactor.adoptStreamPort(sock.fileno(), sock.family, _Factory(self._accept))
        self.intake.journal.valve.watchers.append(self._follow_valve)

    def connection(self, host: str) -> Connection:
        return Connection(self, host)

    def startService(self) -> None:
        super().startService()
        self._sweeper.start(1, now=False)

    def stopService(self) -> Deferred[None]:
        super().stopService()
        self._sweeper.stop()
        return Deferred.fromCoroutine(self._stop())

    async def _stop(self) -> None:
        """Senders think that what the kernel holds is delivered, so read on until they are quiet, or for a second."""
        reactor = self.intake.reactor
        self._port.doRead()
        await self._port.stopListening()
        deadline = reactor.seconds() + 1
        while self.connections and (since := reactor.seconds()) < deadline:
            await sleep(reactor, 0.05)
            if all(connection.last_read < since for connection in self.connections):
                break
        for connection in list(self.connections):
            connection.cut_off("truncated", "the collector stopped")
        self.inlet.flush()

    def _accept(self, address: Any) -> Any:
        if self.allows and not self.allows(address.host):
            return self._turn_away(address.host, "not_allowed", "it is not in `allow`")
        if len(self.connections) >= MAX_CONNECTIONS:
            return self._turn_away(address.host, "too_many", f"{MAX_CONNECTIONS} are open")
        return (TLSMemoryBIOFactory(self.tls, False, self._plain) if self.tls else self._plain).buildProtocol(address)

    def _turn_away(self, host: str, reason: str, why: str) -> None:
        self.intake.turned_away.labels(reason).inc()
        self.intake.log.warn(
            "Refused a connection from {sender}: {why}", about=host, sender=plain_address(host), why=why
        )

    def _follow_valve(self) -> None:
        for connection in list(self.connections):
            connection.hold("journal", bool(self.intake.journal.valve.reasons))

    def _close_idle(self) -> None:
        if self.idle_timeout:
            oldest = self.intake.reactor.seconds() - self.idle_timeout
            for connection in [each for each in self.connections if each.last_read < oldest and not each.holds]:
                connection.cut_off("truncated", "the connection went idle")


def _shed(intake: Intake) -> None:
    """Make room for frames that are still arriving."""
    waiting = [each for connections in intake.streams for each in connections if each.framer.buffered]
    for connection in sorted(waiting, key=lambda each: each.last_read):
        if intake.partial_bytes <= MAX_PARTIAL_BYTES * 0.9:
            return
        connection.cut_off("stalled", "too many frames were unfinished at once; cut off")
