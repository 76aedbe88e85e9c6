"""What all sources on TCP have in common, whichever side dials."""

from typing import Any

from twisted.internet.protocol import Protocol, connectionDone
from twisted.python.failure import Failure

from pbtwist.runtime import twisted_internals
from pbtwist.runtime.component import Component, Context
from pbtwist.sources.inlet import Feed, Inlet

MAX_PARTIAL_BYTES = 256 << 20
"""The unfinished frames of all connections may hold this much."""

_SMALLEST_READ, _LARGEST_READ = 64 << 10, 512 << 10  # A large buffer is dear where messages trickle.


class PartialFrames:
    """The budget for unfinished frames, which all sources on TCP share."""

    def __init__(self) -> None:
        self.size = 0
        self.sources: list[ConnectedSource] = []

    def make_room(self) -> None:
        """Cut off the connections that have waited longest for their next byte."""
        waiting = [each for source in self.sources for each in source.connections if each.buffered]
        for connection in sorted(waiting, key=lambda each: each.last_read):
            if self.size > MAX_PARTIAL_BYTES * 0.9:
                connection.cut_off("stalled", "too many frames were unfinished at once; cut off")


class Connection(Protocol, Feed):
    """One peer's connection. A subclass reads it, and says what a pause means."""

    transport: Any  # It is a TCP connection, or TLS over one.

    def __init__(self, source: "ConnectedSource", inlet: Inlet, host: str) -> None:
        self.source, self.inlet, self.host = source, inlet, host
        self.last_read = source.reactor.seconds()
        self.buffered = 0

    def connectionMade(self) -> None:
        self.source.connections.add(self)
        self.inlet.attach(self)

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        self.source.connections.discard(self)
        self.inlet.detach(self)
        self.abandon("truncated", "the connection closed")
        self.hold(0)
        self.source.lost(self, reason)

    def abandon(self, reason: str, why: str) -> None:
        """Read no more, and set aside any frame that was under way."""
        raise NotImplementedError

    def is_quiet(self, since: float) -> bool:
        """Say whether a stop has nothing more to wait for on this connection."""
        return self.last_read < since

    def cut_off(self, reason: str, why: str) -> None:
        """A reset tells the sender that something was lost, and a plain close that nothing was."""
        if self.buffered:
            self.transport.abortConnection()
        else:
            twisted_internals.below_tls(self.transport).loseConnection()  # TLS would wait for an answer.
        self.abandon(reason, why)
        self.hold(0)

    def saw_read(self, transport: Any, size: int) -> None:
        self.last_read = self.source.reactor.seconds()
        twisted_internals.set_read_size(transport, min(_LARGEST_READ, max(_SMALLEST_READ, 2 * size)))

    def hold(self, size: int) -> None:
        """Record how many bytes of unfinished frames the connection now holds. That may get it cut off."""
        partial, grown = self.source.partial, size - self.buffered
        partial.size += grown
        self.buffered = size
        if grown > 0 and partial.size > MAX_PARTIAL_BYTES:
            partial.make_room()


class ConnectedSource(Component):
    def __init__(self, context: Context, partial: PartialFrames, *parts: Component) -> None:
        super().__init__(context, *parts)
        self.partial = partial
        self.connections: set[Connection] = set()
        partial.sources.append(self)
        context.metrics.reading(
            "pbtwist_connections",
            "Open TCP connections with senders",
            lambda: sum(len(source.connections) for source in partial.sources),
        )

    def lost(self, connection: Connection, reason: Failure) -> None:
        """This is told of each connection that has closed."""

    async def stop(self) -> None:
        await self.finish()

    async def finish(self) -> None:
        """Senders think that what the kernel holds is delivered, so read on until they are quiet, or for a second."""
        while self.connections:
            since = self.reactor.seconds()
            await self.sleep(0.05)
            if self.context.time_left(1) <= 0 or all(each.is_quiet(since) for each in self.connections):
                break
        for connection in list(self.connections):
            connection.cut_off("truncated", "the collector stopped")
