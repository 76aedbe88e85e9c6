"""A gRPC connection on the reactor, whichever side has dialled."""

from typing import Any

from twisted.internet.interfaces import IPushProducer
from twisted.internet.protocol import connectionDone
from twisted.python.failure import Failure
from zope.interface import implementer

from pbtwist.runtime import twisted_internals
from pbtwist.sources.connections import ConnectedSource, Connection
from pbtwist.sources.inlet import Inlet
from pbtwist.wire.grpc import Call, Delivery, GrpcEnd
from pbtwist.wire.http2 import FIRST_WINDOW

ALL_WINDOWS = 64 << 20
"""A source's connections share this much window. What they have been granted still comes after a pause."""

_LARGEST_WINDOW = 2 << 20

_EXPANSION = 1 << 20
"""A connection may expand this many bytes, or one message, in each turn of the reactor."""

_MAX_UNREAD = 64 << 10

_SMALL_READ = 32 << 10
_REST = 0.02
"""A connection with one small read after another rests this long. Waking costs more than a message does."""


class GrpcConnection(Connection):
    """While it is paused it grants no window, and goes on reading, so that the peer's pings are answered."""

    def __init__(self, source: ConnectedSource, inlet: Inlet, host: str, end: GrpcEnd) -> None:
        super().__init__(source, inlet, host)
        self.end = end
        self._resting = self._is_due = False
        self._small_until = 0.0
        self._unread = _Unread()
        self._loss: Failure | None = None  # The connection has closed, with compressed messages still waiting.

    def inlet_for(self, call: Call) -> Inlet:
        return self.inlet

    def worked(self, has_delivered: bool) -> None:
        """This is called after all that has been read so far is dealt with, as far as it can be."""

    def connectionMade(self) -> None:
        self._tcp: Any = twisted_internals.below_tls(self.transport)
        self._tcp.setTcpNoDelay(True)  # A peer may be waiting for the few bytes of a grant.
        self._tcp.registerProducer(self._unread, True)
        super().connectionMade()
        self.transport.write(self.end.http.outgoing())

    def dataReceived(self, data: bytes) -> None:
        self.saw_read(self._tcp, len(data))
        self.end.receive(data, self.last_read)
        if self._work() and len(data) < _SMALL_READ and not self.source.context.stop_began:
            if self.last_read < self._small_until and not self._resting:
                self._resting = True
                self._tcp.pauseProducing()
                self.source.reactor.callLater(_REST, self._wake)
            self._small_until = self.last_read + 2 * _REST

    def pause_changed(self) -> None:
        self.last_read = self.source.reactor.seconds()
        if not self.paused:
            self._work_soon()

    def is_quiet(self, since: float) -> bool:
        return super().is_quiet(since) and not (self._resting or self._is_due)

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        if self.end.waiting:
            self._loss = reason
        else:
            super().connectionLost(reason)

    def abandon(self, reason: str, why: str) -> None:
        for delivery in self.end.abandon(reason, why):
            self._deliver(delivery)
        if self._loss:
            self._work_soon()

    def _work(self) -> bool:
        """Pass on what has come, and answer. Say whether frames came, with nothing that the peer may be waiting for."""
        end, has_delivered = self.end, False
        for delivery in end.take(0 if self.paused else _EXPANSION):
            self._deliver(delivery)
            has_delivered = True
        if end.waiting:
            self._work_soon()
        elif not self.paused:
            end.http.grant(max(FIRST_WINDOW, min(_LARGEST_WINDOW, ALL_WINDOWS // len(self.source.connections))))
        if answer := end.http.outgoing():
            if self._unread.is_too_much(len(answer)):
                end.error = end.error or "it doesn't read what it is sent"
            self.transport.write(answer)
        if end.error:
            self._tcp.abortConnection()
        self.hold(end.buffered)
        self.worked(has_delivered)
        return has_delivered and not answer

    def _deliver(self, delivery: Delivery) -> None:
        call, frames, faults = delivery
        if frames:
            self.inlet_for(call).add(self, frames, sum(map(len, frames)), self.host, call.metadata)
        if faults:
            self.inlet_for(call).refuse(faults, self.host)

    def _work_soon(self) -> None:
        """Adding to an inlet can change the pause, so what that sets off waits for the reactor's next turn."""
        if not self._is_due and not (self.paused and self.end.waiting):
            self._is_due = True
            self.source.reactor.callLater(0, self._go_on)

    def _go_on(self) -> None:
        self._is_due = False
        if self in self.source.connections:
            self.last_read = self.source.reactor.seconds()
            self._work()
            if self._loss and not self.end.waiting:
                super().connectionLost(self._loss)

    def _wake(self) -> None:
        self._resting, self.last_read = False, self.source.reactor.seconds()  # Bytes may be waiting in the kernel.
        self._tcp.resumeProducing()


@implementer(IPushProducer)
class _Unread:
    """Twisted pauses this while its buffer is full. A peer that sends and never reads could make that grow for ever."""

    _excess: int | None = None

    def is_too_much(self, size: int) -> bool:
        """Count bytes that are about to be written."""
        if self._excess is None:
            return False
        self._excess += size
        return self._excess > _MAX_UNREAD

    def pauseProducing(self) -> None:
        self._excess = self._excess or 0

    def resumeProducing(self) -> None:
        self._excess = None

    def stopProducing(self) -> None:
        pass
