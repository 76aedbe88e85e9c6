"""Sends VES events over the Wire Transfer Protocol, as a network function would."""

from pathlib import Path

from google.protobuf.message import Message

from pbtwist.sending.events import frame
from pbtwist.sending.links import BaseSender, SendError, TcpLink, connect

PORT = 6061


class EventSender(BaseSender):
    """`address` is HOST[:PORT], or that after tls://. It connects again if the collector has closed the connection.

    With TLS the server's name is always verified, against `ca` or else the system's authorities. `cert` and `key`
    are for a collector that asks for a client certificate. Every failure is a SendError, which is an OSError.
    One thread at a time may use it. `close` raises if the collector broke off, as it does at an oversize event.
    """

    link: TcpLink

    def __init__(
        self,
        address: str = f"localhost:{PORT}",
        *,
        timeout: float | None = None,
        ca: Path | str | None = None,
        cert: Path | str | None = None,
        key: Path | str | None = None,
    ) -> None:
        link = connect(address, PORT, timeout=timeout, ca=ca, cert=cert, key=key)
        if not isinstance(link, TcpLink):
            link.close()
            raise SendError(f"can't send to {address}: VES events go over TCP or TLS")
        self.link = link

    def send(self, *events: Message | bytes) -> None:
        """Several events in one call share a write."""
        self.link.renew()
        self.link.write(b"".join(map(frame, events)))
