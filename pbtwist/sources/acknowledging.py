"""The TCP port of a listener, on which a sender may ask for acknowledgements. `wire/` has the rules."""

from collections.abc import Sequence

from twisted.internet.interfaces import IPushProducer
from twisted.internet.protocol import connectionDone
from twisted.python.failure import Failure
from zope.interface import implementer

from pbtwist.config.listen import Listen
from pbtwist.core.batches import Notes
from pbtwist.runtime.component import Component, Context
from pbtwist.runtime.tasks import Signal
from pbtwist.sources.connections import Connection, PartialFrames
from pbtwist.sources.inlet import Inlet, plain_address
from pbtwist.sources.tcp import FramedConnection, ListenerSource
from pbtwist.wire.acknowledgements import (
    COUNT,
    FRAMING,
    GREETING,
    BrokenExchange,
    Request,
    may_become_request,
    read_request,
)
from pbtwist.wire.cisco_headers import XrFramer
from pbtwist.wire.framing import Fault, Framer, LengthFramer
from pbtwist.wire.tallies import Tallies, Tally

_TOPIC = "acknowledged"


class Acknowledgements(Component):
    """This keeps the tallies for all listeners, since a sender may come back to another."""

    title = "the acknowledgements"

    def __init__(self, context: Context, inlets: Sequence[Inlet]) -> None:
        super().__init__(context)
        self.tallies = Tallies({})
        self._inlets = inlets
        self._is_loaded, self._loaded = False, Signal()
        for inlet in inlets:
            inlet.note_watchers.append(self._committed)
        context.metrics.reading(
            "pbtwist_acknowledged_senders", "Senders whose counts are remembered", lambda: len(self.tallies)
        )

    def start(self) -> None:
        if self._inlets:
            self.run(self._load())

    async def join(self, request: Request, connection: "ListenerConnection") -> None:
        await self._loaded.until(lambda: self._is_loaded)
        if not connection.framer.broken:  # It may have closed meanwhile.
            connection.tally = self.tallies.join(request, plain_address(connection.host), connection)
            if forgotten := self.tallies.shrink():
                connection.inlet.commit({(_TOPIC, key): None for key in forgotten})

    async def _load(self) -> None:
        self.tallies = Tallies(await self._inlets[0].notes(_TOPIC))
        self._is_loaded = True
        self._loaded.notify()

    def _committed(self, notes: Notes) -> None:
        for (topic, key), note in notes.items():
            if topic == _TOPIC and note:
                self.tallies.committed(key, note)


@implementer(IPushProducer)
class ListenerConnection(FramedConnection):
    """Its first bytes show whether the sender asks for acknowledgements. One that doesn't is told nothing."""

    source: "FramedSource"

    def __init__(self, source: "FramedSource", host: str) -> None:
        super().__init__(source, host)
        self.has_asked = False
        self.tally: Tally | None = None
        self._start: bytes | None = b""  # These are the first bytes, for as long as they leave that open.
        self._greeting = GREETING

    def dataReceived(self, data: bytes) -> None:
        try:
            if self._start is not None:
                self._open(self._start + data)
            elif not self.has_asked:
                super().dataReceived(data)
            elif self._greeting:
                raise BrokenExchange("it sent frames before its request was answered")
            elif not self.framer.broken:
                super().dataReceived(data)
        except BrokenExchange as error:
            self.source.turn_away(self.host, "bad_request", str(error))
            self.dismiss()

    def _open(self, start: bytes) -> None:
        if may_become_request(start):
            self._start = start
            return
        self._start = None
        if request := read_request(start):
            self.has_asked, self.framer = True, LengthFramer(FRAMING)
            self.transport.registerProducer(self, True)
            self.source.run(self.source.acknowledgements.join(request, self))
        else:
            super().dataReceived(start)

    def take(self, frames: list[bytes], size: int, faults: list[Fault]) -> None:
        if not (tally := self.tally):
            super().take(frames, size, faults)
            return
        if frames:
            self.inlet.add(self, frames, size, self.host, notes={(_TOPIC, tally.key): tally.take(len(frames))})
        # An oversize frame counts too, or it would be sent for ever. It is longer than a read, so no frame follows it.
        if faults:
            self.inlet.flush()
            self.inlet.refuse(faults, self.host, {(_TOPIC, tally.key): tally.take(len(faults))})

    def acknowledge(self, count: int) -> None:
        greeting, self._greeting = self._greeting, b""
        self.transport.write(greeting + COUNT.pack(count))

    def dismiss(self) -> None:
        self.abandon("truncated", "the connection was closed")
        self.transport.abortConnection()

    def abandon(self, reason: str, why: str) -> None:
        if self.has_asked:  # The sender still has the frame that was under way, so that is no reject.
            self.framer.abandon(reason, why)
            return
        self.framer.feed(self._start or b"")
        super().abandon(reason, why)

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        super().connectionLost(reason)
        if self.tally:
            self.source.acknowledgements.tallies.leave(self.tally, self)

    def pauseProducing(self) -> None:
        """Twisted's buffer is full of counts, and would grow for as long as the sender reads none."""
        self.source.turn_away(self.host, "bad_request", "it does not read its acknowledgements")
        self.dismiss()

    def resumeProducing(self) -> None:
        """A pause ends the connection, so there is nothing to resume."""

    def stopProducing(self) -> None:
        """`connectionLost` follows."""


class FramedSource(ListenerSource):
    def __init__(
        self, inlet: Inlet, partial: PartialFrames, listen: Listen, acknowledgements: Acknowledgements
    ) -> None:
        super().__init__(inlet, partial, listen)
        self.acknowledgements = acknowledgements

    def make_framer(self) -> Framer:
        framing = self.listen.framed_by
        return XrFramer() if framing == "cisco" else LengthFramer(framing)

    def make_connection(self, host: str) -> Connection:
        return ListenerConnection(self, host)

    async def finish(self) -> None:
        """Acknowledge what has been taken, or a sender that moves to another collector would repeat it there."""
        asking = [each for each in self.connections if isinstance(each, ListenerConnection) and each.has_asked]
        for connection in asking:
            connection.abandon("truncated", "the collector stopped")
            connection.hold(0)
        self.inlet.flush()
        tallies = [each.tally for each in asking if each.tally]
        while any(each.synced < each.taken for each in tallies) and self.context.time_left(1) > 0:
            await self.sleep(0.01)
        await super().finish()
