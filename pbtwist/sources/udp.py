"""A message in each datagram."""

import socket
import struct
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from twisted.internet.protocol import DatagramProtocol

from pbtwist.config.listen import Listen
from pbtwist.config.settings import Config
from pbtwist.runtime import twisted_internals
from pbtwist.runtime.component import Apply
from pbtwist.runtime.losses import LossKind
from pbtwist.runtime.ports import ListeningPort
from pbtwist.sources.inlet import Feed, Inlet, allow_list, plain_address
from pbtwist.wire.cisco_headers import open_datagram
from pbtwist.wire.framing import Fault

_LARGEST_DATAGRAM = 65_535
_SMALL_BUFFER = 4 << 20
_REST = 0.002
"""After a read the port rests this long, less than a slice of decoding. Waking costs more than a datagram does."""
_SO_RCVBUFFORCE, _SO_MEMINFO = 33, 55  # These are Linux's, and Python doesn't name them.
_MEMINFO = struct.Struct("9I")  # It ends with the socket's count of drops.


class UdpSource(ListeningPort, DatagramProtocol, Feed):
    protocol = "UDP"
    noisy = False
    _resting = False
    _allows: Callable[[str], bool] | None

    def __init__(self, inlet: Inlet, listen: Listen) -> None:
        super().__init__(inlet.context, listen.interface, listen.udp or 0)
        self._inlet, self._listen = inlet, listen
        self._dropped: Counter[tuple[str, str]] = Counter()  # It goes by reason and host, and holds one read's.
        self._kernel_drops = 0
        self._has_header = listen.framed_by == "cisco"
        self._asked = 0

    def logPrefix(self) -> str:
        return self.purpose

    def prepare(self, config: Config) -> Apply:
        super().prepare(config)

        def apply() -> None:
            self._listen = config.socket_like(self._listen)
            self._allows = allow_list(self._listen.allow)
            if self.listening:
                self._size_buffer()

        return apply

    def claim(self) -> None:
        with self.bind(self.number) as sock:
            self.listening = self.reactor.adoptDatagramPort(sock.fileno(), sock.family, self, _LARGEST_DATAGRAM)
        twisted_internals.set_datagram_budget(self.listening, 2 << 20)  # This makes up for a slice of decoding.
        self._size_buffer()

    def start(self) -> None:
        self._inlet.attach(self)
        if sys.platform == "linux":
            self.every(1, self._count_kernel_drops)
        if self.receive_buffer() < min(self._asked, _SMALL_BUFFER):
            self.log.warn(
                "UDP port {port} has a receive buffer of only {size} bytes, so the kernel may drop bursts. "
                "To allow more: sysctl -w net.core.rmem_max=33554432",
                port=self.number,
                size=self.receive_buffer(),
            )

    async def stop(self) -> None:
        twisted_internals.set_datagram_budget(self.listening, self.receive_buffer())
        self.listening.doRead()

    def datagramReceived(self, datagram: bytes, addr: tuple[str, int]) -> None:
        if not self._resting:
            self._resting = True
            self.listening.stopReading()  # What the socket holds now is still read.
            self.reactor.callLater(_REST, self._wake)
        if self.paused:
            self._dropped["journal_full", addr[0]] += 1
        elif self._allows and not self._allows(addr[0]):
            self._dropped["not_allowed", addr[0]] += 1
        elif not self._has_header:
            self._inlet.add(self, [datagram], len(datagram), addr[0])
        elif isinstance(message := open_datagram(datagram), Fault):
            self._inlet.refuse([message], addr[0])
        elif message is not None:
            self._inlet.add(self, [message], len(message), addr[0])

    def receive_buffer(self) -> int:
        return self.listening.getHandle().getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)

    def kernel_drops(self) -> int:
        """Count the datagrams that found the receive buffer full. Only Linux tells."""
        return _MEMINFO.unpack(self.listening.getHandle().getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, _MEMINFO.size))[-1]

    def _wake(self) -> None:
        self._resting = False
        if self.running:
            self.listening.startReading()
        if self._dropped:
            self._count_dropped()

    def _count_dropped(self) -> None:
        dropped, self._dropped = self._dropped, Counter()
        for (reason, host), count in dropped.items():
            self.context.losses.count(LossKind.DROPPED, reason, by=count, sender=(sender := plain_address(host)))
            if reason == "not_allowed":
                self.throttled.warn("Dropped a datagram from {sender}: it is not in `allow`", sender, sender=sender)

    def _count_kernel_drops(self) -> None:
        before, self._kernel_drops = self._kernel_drops, self.kernel_drops()
        if new := (self._kernel_drops - before) % (1 << 32):
            self.context.losses.count(LossKind.KERNEL, str(self.number), by=new)

    def _size_buffer(self) -> None:
        """Linux caps the size silently, except for a privileged process. Other systems refuse one that is too large.

        A size that is unchanged is not asked for again, as the process may have dropped its privileges since.
        """
        size, sock = min(self._listen.receive_buffer, 1 << 30), self.listening.getHandle()
        if size == self._asked:
            return
        self._asked = size
        tries = [(socket.SO_RCVBUF, min(size, _SMALL_BUFFER)), (socket.SO_RCVBUF, size)]
        for option, asked in tries + [(_SO_RCVBUFFORCE, size)] * (sys.platform == "linux"):
            with suppress(OSError):
                sock.setsockopt(socket.SOL_SOCKET, option, asked)
