"""The port that devices dial out to with gRPC. The path of each call says whose format its messages are in."""

from collections.abc import Callable
from typing import Any

from twisted.protocols.tls import TLSMemoryBIOFactory, TLSMemoryBIOProtocol

from pbtwist.config.listen import Listen
from pbtwist.sources.connections import Connection, PartialFrames
from pbtwist.sources.grpc import GrpcConnection
from pbtwist.sources.inlet import Inlet
from pbtwist.sources.tcp import ListenerSource
from pbtwist.wire.dialout import SERVICES
from pbtwist.wire.grpc import Call, GrpcServer


class _DialoutConnection(GrpcConnection):
    source: "DialoutSource"
    end: GrpcServer
    records: list[bytes] | None = None  # Under TLS, those of one read gather here.
    _is_reported = _is_unread = _is_told_to_go = False
    _syncs_awaited = 0

    def inlet_for(self, call: Call) -> Inlet:
        return self.source.inlets[call.service.format]

    def dataReceived(self, data: bytes) -> None:
        if self.source.context.stop_began and not self._is_told_to_go:
            self._is_told_to_go = True
            self.end.http.go_away()  # A device that makes a call for each sample finishes this one, and keeps the next.
        if self.records is None:
            super().dataReceived(data)
        else:
            self.records.append(data)

    def pause_changed(self) -> None:
        """A new connection brings a window of its own, so it isn't read at all until the journal has room."""
        super().pause_changed()
        was_unread, self._is_unread = self._is_unread, self.paused and not self.end.http.greeted
        if self._is_unread != was_unread:
            self._tcp.pauseProducing() if self._is_unread else self._tcp.resumeProducing()

    def is_quiet(self, since: float) -> bool:
        """A device that misses the status of a call would send its messages again."""
        return super().is_quiet(since) and not self._syncs_awaited

    def worked(self, has_delivered: bool) -> None:
        ended, self.end.unconfirmed = self.end.unconfirmed, []
        for inlet in set(map(self.inlet_for, ended)):
            self._syncs_awaited += 1
            inlet.flush().addCallback(self._confirm, [call for call in ended if self.inlet_for(call) is inlet])
        while self.end.refusals:
            self.source.turn_away(self.host, "unknown_call", self.end.refusals.pop())
        if self.end.error and not self._is_reported:
            self._is_reported = True
            self.source.turn_away(self.host, "protocol", self.end.error)

    def _confirm(self, _: int, calls: list[Call]) -> None:
        self._syncs_awaited -= 1
        for call in calls:
            self.end.confirm(call)
        self._work_soon()


class _WholeReads(TLSMemoryBIOProtocol):
    """It passes on each read in one piece. Twisted would pass on each record, and a record may hold just one leaf."""

    def dataReceived(self, data: bytes) -> None:
        connection: Any = self.wrappedProtocol
        connection.records = records = list[bytes]()
        super().dataReceived(data)
        connection.records = None
        if records:
            connection.dataReceived(b"".join(records))


class _WholeReadsFactory(TLSMemoryBIOFactory):
    protocol = _WholeReads


class DialoutSource(ListenerSource):
    tls_factory = _WholeReadsFactory
    tls_protocols = (b"h2",)

    def __init__(self, inlet_of: Callable[[Listen, str], Inlet], partial: PartialFrames, listen: Listen) -> None:
        """All its inlets lead to the same sinks, so any one of them can do the pausing."""
        self.inlets = {each.format: inlet_of(listen, listen.kind_of(each.format)) for each in SERVICES.values()}
        super().__init__(self.inlets["gnmi"], partial, listen)

    def make_connection(self, host: str) -> Connection:
        return _DialoutConnection(self, self.inlet, host, GrpcServer())
