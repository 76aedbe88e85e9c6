"""Carries a sender's frames over UDP, TCP or TLS. Calls block, and every failure is a SendError."""

import select
import socket
import ssl
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from pbtwist.core.errors import SetupError
from pbtwist.runtime.client_tls import client_context, wrong_name
from pbtwist.wire.framing import MAX_FRAME, PREFIXES

MAX_DATAGRAM = 65_507
_CONNECT_TIMEOUT = 10
_CLOSE_TIMEOUT = 30


class SendError(OSError, SetupError):
    """A sender could not connect or send. The text names the cause."""


class TooLarge(SendError, ValueError):
    """Nothing was sent, and the link is still good."""


class Link(ABC):
    """A Link is a socket to one collector. Each subclass opens its own kind, and knows how large a frame may be."""

    def __init__(self, address: str, host: str, port: int) -> None:
        self._address, self._host, self._port = address, host, port
        with self._explained():
            self._socket = self._open()

    @abstractmethod
    def _open(self) -> socket.socket:
        """Return a connected socket."""

    @abstractmethod
    def check_size(self, size: int) -> None:
        """Raise TooLarge if a frame of this many bytes can't be sent."""

    @abstractmethod
    def send(self, frame: bytes) -> None:
        """Hand one frame to the kernel."""

    @abstractmethod
    def renew(self) -> bool:
        """Get ready to send, and return True if the collector may be a new one, which has seen no schema."""

    def close(self, wait: bool = True) -> None:
        self._socket.close()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._explain(error) from error

    def _explain(self, error: OSError) -> SendError:
        return SendError(f"can't send to {self._address}: {wrong_name(error, self._host) or error.strerror or error}")


class UdpLink(Link):
    def _open(self) -> socket.socket:
        # IPv4 is preferred: nothing would tell us that a collector listens on only that one of localhost's addresses.
        family, kind, _, _, address = min(socket.getaddrinfo(self._host, self._port, type=socket.SOCK_DGRAM))
        sock = socket.socket(family, kind)
        sock.connect(address)
        return sock

    def check_size(self, size: int) -> None:
        if size > MAX_DATAGRAM:
            raise TooLarge(f"{size:,} bytes don't fit in a datagram, which holds {MAX_DATAGRAM:,}; use TCP")

    def renew(self) -> bool:
        """An earlier datagram may have bounced. A program should outlive its collector, so that is no error."""
        return bool(self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))

    def send(self, frame: bytes) -> None:
        self.check_size(len(frame))
        try:
            self._socket.send(frame)
        except ConnectionRefusedError:  # An earlier datagram bounced just now, and this one was not sent.
            self.send(frame)
        except OSError as error:
            raise self._explain(error) from error


class TcpLink(Link):
    def __init__(
        self, address: str, host: str, port: int, framing: str, timeout: float | None, tls: ssl.SSLContext | None
    ) -> None:
        self._prefix = PREFIXES[framing].write
        self._limit = 0xFFFF if framing == "len16" else MAX_FRAME
        self._timeout = timeout
        self._tls = tls
        super().__init__(address, host, port)

    def _open(self) -> socket.socket:
        sock = socket.create_connection((self._host, self._port), self._timeout or _CONNECT_TIMEOUT)
        if self._tls:
            sock = self._tls.wrap_socket(sock, server_hostname=self._host)
        sock.settimeout(self._timeout)
        self._poll = select.poll()
        self._poll.register(sock, select.POLLIN)
        return sock

    def check_size(self, size: int) -> None:
        if size > self._limit:
            raise TooLarge(f"a frame of {size:,} bytes is over the limit of {self._limit:,}")

    def renew(self) -> bool:
        """Connect again if the collector has closed its end: the next write would seem to work, and be lost."""
        if self._socket.fileno() >= 0 and not self._poll.poll(0):
            return False
        with self._explained():
            if self._socket.fileno() >= 0 and not self._ended():
                return False
            self._socket.close()
            self._socket = self._open()
        return True

    def send(self, frame: bytes) -> None:
        self.check_size(len(frame))
        self.write(self._prefix(len(frame)) + frame)

    def write(self, data: bytes) -> None:
        """Send bytes that are framed already."""
        try:
            self._socket.sendall(data)
        except BaseException as error:
            self._socket.close()  # Half a frame may have gone, so the stream can't be used again.
            if isinstance(error, OSError):
                raise self._explain(error) from error
            raise

    def close(self, wait: bool = True) -> None:
        """A collector closes its end once it has read all of ours. A reset instead means that it has not."""
        with self._socket as sock, self._explained():
            if wait and sock.fileno() >= 0:
                sock.settimeout(self._timeout or _CLOSE_TIMEOUT)
                with suppress(TimeoutError):  # The collector is paused, and the kernel goes on delivering.
                    # This bypasses TLS, whose own shutdown would take a refusal of our certificate for a goodbye.
                    socket.socket.shutdown(sock, socket.SHUT_WR)
                    sock.recv(1)

    def _ended(self) -> bool:
        """Tell whether the collector has closed its end. It sends only TLS's own records, and a refusal is raised."""
        self._socket.setblocking(False)
        try:
            self._socket.recv(1)
        except (BlockingIOError, ssl.SSLWantReadError):
            self._socket.settimeout(self._timeout)
            return False
        except ConnectionError:
            pass
        except ssl.SSLError:
            self._socket.close()
            raise
        return True


class BaseSender:
    """A sender owns a link. If an error ends a `with` block, the link is closed without waiting."""

    link: Link

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self.link.close(wait=kind is None)

    def close(self) -> None:
        """Close the link. Over TCP, wait until the collector has read everything, and raise if it broke off."""
        self.link.close()


def connect(
    address: str,
    default_port: int,
    *,
    framing: str = "len32",
    timeout: float | None = None,
    ca: Path | str | None = None,
    cert: Path | str | None = None,
    key: Path | str | None = None,
) -> Link:
    """`address` is HOST[:PORT], perhaps after udp://, tcp:// or tls://. Without those, `ca` or `cert` means TLS."""
    try:
        parts = urlsplit(address if "://" in address else f"{'tls' if ca or cert else 'tcp'}://{address}")
        host, port = parts.hostname, parts.port or default_port
        if not host or parts.scheme not in ("udp", "tcp", "tls"):
            raise ValueError
    except ValueError:
        raise SendError(
            f"{address!r} is not an address such as host:{default_port}, [::1]:{default_port} or udp://host"
        ) from None
    if parts.scheme != "tls" and (ca or cert):
        raise SendError(f"{address} is not encrypted, so certificates would do nothing; use tls://")
    if parts.scheme == "udp":
        return UdpLink(address, host, port)
    try:
        tls = client_context(ca, cert, key) if parts.scheme == "tls" else None
    except SetupError as error:
        raise SendError(str(error)) from None
    return TcpLink(address, host, port, framing, timeout, tls)
