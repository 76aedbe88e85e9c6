"""Where a sender sends to, and the sockets that lead there."""

import re
import socket
import ssl
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from pbtwist.core.addresses import with_port
from pbtwist.core.errors import SetupError
from pbtwist.runtime.client_tls import client_context, wrong_name
from pbtwist.sending.errors import SendError

_CONNECT_TIMEOUT = 10

_KEEP_ALIVE = {"TCP_KEEPIDLE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}
"""A paused collector says nothing for any length of time, so only the kernel can tell that its machine has gone."""

_REFUSAL = re.compile("ALERT_.*(CERTIFICATE|UNKNOWN_CA|ACCESS_DENIED|DECRYPT_ERROR|HANDSHAKE_FAILURE|PROTOCOL_VERSION)")
"""Other alerts, as for a damaged record or a load balancer's internal error, end only one connection."""


class Destination:
    """`address` is HOST[:PORT], perhaps after udp://, tcp:// or tls://. Without those, `ca` or `cert` means TLS."""

    def __init__(
        self, address: str, default_port: int, ca: Path | str | None, cert: Path | str | None, key: Path | str | None
    ) -> None:
        try:
            parts = urlsplit(address if "://" in address else f"{'tls' if ca or cert else 'tcp'}://{address}")
            self.host, self.port = (parts.hostname or "").encode("idna").decode(), parts.port or default_port
            if not self.host or parts.scheme not in ("udp", "tcp", "tls"):
                raise ValueError
        except ValueError:
            raise SendError(
                f"{address!r} is not an address such as host:{default_port}, [::1]:{default_port} or udp://host"
            ) from None
        if parts.scheme != "tls" and (ca or cert):
            raise SendError(f"{address} is not encrypted, so certificates would do nothing; use tls://")
        self.address, self.scheme = address, parts.scheme
        self._files = ca, cert, key
        try:
            self._tls = client_context(*self._files) if self.scheme == "tls" else None
        except SetupError as error:
            raise SendError(str(error)) from None

    @property
    def url(self) -> str:
        """This is the address with nothing left to a default."""
        return f"{self.scheme}://{with_port(self.host, self.port)}"

    def reread_certificates(self) -> None:
        """They may have been renewed. If they are being written just now, the next failure leads here again."""
        with suppress(SetupError):
            self._tls = client_context(*self._files)

    def open_datagrams(self) -> socket.socket:
        # IPv4 is preferred: nothing would tell us that a collector listens on only that one of localhost's addresses.
        family, kind, _, _, address = min(socket.getaddrinfo(self.host, self.port, type=socket.SOCK_DGRAM))
        sock = socket.socket(family, kind)
        sock.connect(address)
        return sock

    def open_stream(self, options: dict[str, int]) -> socket.socket:
        """Return a socket that doesn't block, and has yet to shake hands. It gets those options that the system has."""
        sock = socket.create_connection((self.host, self.port), _CONNECT_TIMEOUT)
        sock.setblocking(False)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in {"TCP_NODELAY": 1, **_KEEP_ALIVE, **options}.items():
            if hasattr(socket, name):
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        if self._tls:
            return self._tls.wrap_socket(sock, server_hostname=self.host, do_handshake_on_connect=False)
        return sock

    def why(self, error: Exception) -> str:
        if isinstance(error, OSError):
            return wrong_name(error, self.host) or error.strerror or str(error)
        return str(error)

    def error(self, why: str, unacknowledged: int = 0) -> SendError:
        return SendError(f"can't send to {self.address}: {why}", unacknowledged)


def is_refusal(error: Exception) -> bool:
    """Tell whether one end has refused the other's certificate, which no waiting will mend."""
    is_alert = isinstance(error, ssl.SSLError) and bool(_REFUSAL.search(error.reason or ""))
    return is_alert or isinstance(error, ssl.SSLCertVerificationError)
