"""A message in each datagram."""

import socket
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from twisted.application.service import Service
from twisted.internet.defer import Deferred
from twisted.internet.protocol import DatagramProtocol
from twisted.logger import Logger

from pbtwist.runtime.ports import bind
from pbtwist.sources.intake import Inlet, plain_address

_LARGEST_DATAGRAM = 65_535
_SMALL_BUFFER = 4 << 20
_SO_RCVBUFFORCE, _SO_MEMINFO = 33, 55  # Linux's, which Python doesn't name
_MEMINFO = struct.Struct("9I")  # ends with the socket's count of drops

log = Logger()


class UdpSource(Service, DatagramProtocol):
    """`allows` may be set at any time."""

    allows: Callable[[str], bool] | None = None
    noisy = False

    def __init__(self, inlet: Inlet, interface: str | None, port: int, receive_buffer: int) -> None:
        self.port = port
        self._inlet = inlet
        self._intake = intake = inlet.intake
        self._shut = intake.journal.valve.reasons
        with bind(interface, port, socket.SOCK_DGRAM) as sock:
            _enlarge(sock, receive_buffer)
            self.receive_buffer = sock.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)
            self._port = intake.reactor.adoptDatagramPort(sock.fileno(), sock.family, self, _LARGEST_DATAGRAM)
        self._port.maxThroughput = 2 << 20  # for each turn of the reactor; enough to make up for a slice of decoding
        self._wanted = min(receive_buffer, _SMALL_BUFFER)

    def logPrefix(self) -> str:
        return "UDP intake"

    def startService(self) -> None:
        super().startService()
        if self.receive_buffer < self._wanted:
            log.warn(
                "UDP port {port} has a receive buffer of only {size} bytes, so the kernel may drop bursts. "
                "To allow more: sysctl -w net.core.rmem_max=33554432",
                port=self.port,
                size=self.receive_buffer,
            )

    def stopService(self) -> Deferred[None]:
        super().stopService()
        self._port.maxThroughput = self.receive_buffer
        self._port.doRead()
        self._inlet.flush()
        return self._port.stopListening()

    def datagramReceived(self, datagram: bytes, addr: Any) -> None:
        if self._shut:
            self._intake.dropped.labels("journal_full").inc()
        elif self.allows is None or self.allows(addr[0]):
            self._inlet.add([datagram], len(datagram), addr[0])
        else:
            self._intake.dropped.labels("not_allowed").inc()
            sender = plain_address(addr[0])
            self._intake.log.warn("Dropped a datagram from {sender}: it is not in `allow`", about=sender, sender=sender)

    def kernel_drops(self) -> int | None:
        """Datagrams that found the receive buffer full. Only Linux tells."""
        if sys.platform != "linux" or not self.running:
            return None
        return _MEMINFO.unpack(self._port.getHandle().getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, _MEMINFO.size))[-1]


def _enlarge(sock: socket.socket, size: int) -> None:
    """Linux caps the size silently, except for a privileged process; other systems refuse one that is too large."""
    size = min(size, 1 << 30)
    for asked in (min(size, _SMALL_BUFFER), size):
        with suppress(OSError):
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, asked)
    if sys.platform == "linux":
        with suppress(PermissionError):
            sock.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, size)
