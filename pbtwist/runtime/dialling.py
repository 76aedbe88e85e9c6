"""Connections that the collector makes on the reactor, with the same TLS as its other clients."""

import socket
import ssl
from contextlib import suppress
from typing import Any

from twisted.internet.defer import Deferred
from twisted.internet.endpoints import HostnameEndpoint
from twisted.internet.protocol import Factory, Protocol, connectionDone
from twisted.python.failure import Failure

from pbtwist.runtime.tasks import Reactor

_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


def connect(reactor: Reactor, host: str, port: int, timeout: float, protocol: Protocol) -> Deferred[Any]:
    """Try each of the host's addresses. Unlike Twisted's `connectProtocol`, this logs nothing."""
    factory: Factory[Any] = Factory.forProtocol(lambda: protocol)
    factory.noisy = False
    return HostnameEndpoint(reactor, host, port, timeout).connect(factory)


def keep_alive(sock: socket.socket) -> None:
    """Have the kernel notice within a minute that a silent peer is gone. gRPC's own pings get a client thrown out."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
    for name in _KEEPALIVE.keys() & vars(socket).keys():
        sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE[name])


class TlsClient(Protocol):
    """It is the protocol of a TCP connection, and the transport of `inner`, which gets each read in one piece.

    Twisted's own TLS would need a second set-up, and a copy of the trusted authorities for each peer.
    """

    transport: Any

    def __init__(self, inner: Protocol, context: ssl.SSLContext, server_name: str) -> None:
        self._inner: Any = inner
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=server_name)
        self._unsent = b""  # It waits for the handshake, and so for the peer to be verified.
        self._failure: Failure | None = None

    def connectionMade(self) -> None:
        self._inner.makeConnection(self)
        self.dataReceived(b"")

    def dataReceived(self, data: bytes) -> None:
        self._incoming.write(data)
        records = []
        try:
            self._tls.do_handshake()
            self.write(b"")
            while record := self._tls.read(1 << 14):
                records.append(record)
            self.transport.loseConnection()
        except ssl.SSLWantReadError:
            self.transport.write(self._outgoing.read())
        except ssl.SSLError as error:
            self._failure = self._failure or Failure(error)
            self.transport.abortConnection()
        if records:
            self._inner.dataReceived(b"".join(records))

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        self._inner.connectionLost(self._failure or reason)

    def write(self, data: bytes) -> None:
        self._unsent += data
        if self._unsent and self._tls.version():
            with suppress(ssl.SSLError):  # The connection has failed, and reading it has told why.
                self._tls.write(self._unsent)
            self._unsent = b""
            self.transport.write(self._outgoing.read())

    def abortConnection(self) -> None:
        self.transport.abortConnection()
