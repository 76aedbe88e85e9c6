"""Connections that the collector makes on the reactor, with the same TLS as its other clients."""

import socket
import ssl
from contextlib import suppress
from typing import Any, cast

from twisted.internet import error
from twisted.internet.defer import CancelledError
from twisted.internet.endpoints import TCP4ClientEndpoint
from twisted.internet.protocol import Factory, Protocol, connectionDone
from twisted.python.failure import Failure

from pbtwist.runtime.component import Context

_LOOKUP_THREADS = 8


class Dialler:
    """Twisted's HostnameEndpoint refuses a name such as core_r1, and takes a cancellation for a failed look-up."""

    def __init__(self, context: Context) -> None:
        self._reactor = context.reactor
        self._threads = context.worker(context.reactor, "names", _LOOKUP_THREADS)

    async def connect(self, host: str, port: int, timeout: float, protocol: Protocol) -> None:
        """Try each of the host's addresses in turn. If none answers, raise OSError with the last one's cause."""
        factory: Factory[Any] = Factory.forProtocol(lambda: protocol)
        factory.noisy = False
        cause = "it has no address"
        for address in await self._threads(_addresses, host):
            try:
                await TCP4ClientEndpoint(self._reactor, address, port, timeout).connect(factory)  # It takes IPv6 too.
            except error.ConnectingCancelledError:
                raise CancelledError from None
            except error.ConnectError as failure:
                cause = "timed out" if isinstance(failure, error.TimeoutError) else str(failure.args[0])
            else:
                return
        raise OSError(cause)


def _addresses(host: str) -> list[str]:
    """`getnameinfo` keeps the zone of a link-local address."""
    found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return [socket.getnameinfo(cast(tuple[str, int], each[4]), socket.NI_NUMERICHOST)[0] for each in found]


class TlsClient(Protocol):
    """It is the protocol of a TCP connection, and the transport of `inner`, which gets each read in one piece.

    Twisted's own TLS would need a second set-up, and a copy of the trusted authorities for each peer.
    """

    transport: Any

    def __init__(self, inner: Protocol, context: ssl.SSLContext, server_name: str) -> None:
        self._inner: Any = inner
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=server_name)
        self._is_verified = False
        self._unsent = b""  # It waits until the peer is verified.
        self._failure: Failure | None = None

    def connectionMade(self) -> None:
        self._inner.makeConnection(self)
        self.dataReceived(b"")

    def dataReceived(self, data: bytes) -> None:
        self._incoming.write(data)
        records = []
        try:
            if not self._is_verified:
                self._tls.do_handshake()
                self._is_verified = True
                self.write(b"")
            while record := self._tls.read(1 << 14):
                records.append(record)
            self.transport.loseConnection()
        except ssl.SSLWantReadError:
            self.transport.write(self._outgoing.read())
        except ssl.SSLError as failure:
            self._failure = self._failure or Failure(failure)
            self.transport.abortConnection()
        if records:
            self._inner.dataReceived(b"".join(records))

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        self._inner.connectionLost(self._failure or reason)

    def write(self, data: bytes) -> None:
        self._unsent += data
        if self._unsent and self._is_verified:
            with suppress(ssl.SSLError):  # The connection has failed, and reading it has told why.
                self._tls.write(self._unsent)
            self._unsent = b""
            self.transport.write(self._outgoing.read())

    def abortConnection(self) -> None:
        self.transport.abortConnection()
