"""Binding ports.

A service binds in its constructor. That is before twistd forks or drops its privileges, so a failure reaches the
terminal and a low port works; nothing is accepted until the reactor runs.
"""

import socket

from twisted.internet.endpoints import serverFromString
from twisted.internet.error import CannotListenError
from twisted.internet.interfaces import IListeningPort, IProtocolFactory
from twisted.python.failure import Failure

from pbtwist.core.errors import SetupError
from pbtwist.runtime.tasks import Reactor


def bind(interface: str | None, port: int, kind: socket.SocketKind) -> socket.socket:
    """A non-blocking socket. Without `interface` it takes IPv4 and IPv6 on every address."""
    stream = kind == socket.SOCK_STREAM
    host = interface or ("::" if socket.has_dualstack_ipv6() else "0.0.0.0")
    sock = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, kind)
    try:
        if sock.family == socket.AF_INET6:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
        if stream:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)  # accepted sockets inherit it
        sock.bind((host.strip("[]"), port))
        if stream:
            sock.listen(socket.SOMAXCONN)
    except OSError as error:
        sock.close()
        where = f"{'TCP' if stream else 'UDP'} port {port}" + (f" of {interface}" if interface else "")
        raise SetupError(f"can't listen on {where}: {error.strerror}") from None
    sock.setblocking(False)
    return sock


def listen_on(reactor: Reactor, where: int | str, factory: IProtocolFactory, purpose: str) -> IListeningPort:
    """Listen on a port of 127.0.0.1, or on a Twisted endpoint string."""
    description = f"tcp:{where}:interface=127.0.0.1" if isinstance(where, int) else where
    factory.logPrefix = lambda: purpose  # type: ignore[attr-defined]
    outcome: list[IListeningPort | Failure] = []
    try:
        serverFromString(reactor, description).listen(factory).addBoth(outcome.append)
        if isinstance(outcome[0], Failure):
            outcome[0].raiseException()
    except CannotListenError as error:
        raise SetupError(f"can't listen on {where} for {purpose}: {error.socketError.strerror}") from None
    except Exception as error:  # endpoint parsers raise whatever they happen to meet
        raise SetupError(f"{where!r}, for {purpose}, is not a port, a Twisted endpoint or 'off': {error}") from None
    return outcome[0]
