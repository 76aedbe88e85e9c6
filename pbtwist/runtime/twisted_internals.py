"""All that pbtwist needs of Twisted beyond its interfaces. A test for each function fails if Twisted changes."""

import socket
import time
from typing import Any


def steady_timers(reactor: Any) -> None:
    """Twisted's timers follow the time of day, so none fires for ten minutes if that steps back by ten.

    From here on the reactor's `seconds` run on evenly from their present value.
    """
    offset = reactor.seconds() - time.monotonic()
    reactor.seconds = lambda: offset + time.monotonic()


def set_read_size(transport: Any, size: int) -> None:
    """Have each read of a TCP connection take up to this many bytes, where Twisted would take 64 KiB."""
    transport.bufferSize = size


def set_datagram_budget(port: Any, size: int) -> None:
    """Have a UDP port read up to this many bytes in each turn of the reactor."""
    port.maxThroughput = size


def accept_waiting(port: Any) -> None:
    """Accept all connections that wait at a TCP port. Twisted would take only as many as it found the last time."""
    port.numberAccepts = 1 << 16
    port.doRead()


def below_tls(transport: Any) -> Any:
    """Return the TCP connection that carries a transport, which may be that transport itself."""
    return getattr(transport, "transport", transport)


def socket_of(transport: Any) -> socket.socket:
    """Return the socket of a connection, also through TLS."""
    return transport.socket
