"""A `[[listen]]` table."""

from ipaddress import ip_network
from typing import Literal

from pbtwist.config.values import Port, Section, ServerTls, Size


class Listen(Section, frozen=True):
    udp: Port | None = None
    tcp: Port | None = None
    interface: str | None = None
    framing: Literal["len32", "len16", "varint"] = "len32"
    type: str | None = None
    format: str | None = None
    allow: tuple[str, ...] | None = None
    receive_buffer: Size = Size.parse("32MiB")
    tls: ServerTls | None = None

    def __post_init__(self) -> None:
        if self.udp is None and self.tcp is None:
            raise ValueError("a listener needs `udp` or `tcp`")
        if self.udp and self.tls:
            raise ValueError("`tls` can't protect `udp`; give that port a listener of its own")
        if self.tcp is None and self.framing != "len32":
            raise ValueError("`framing` is for `tcp`; a datagram holds one message")
        if self.kind in ("bare", "ves"):
            raise ValueError(f"a listener whose `format` is {self.format!r} needs a `type`; VES has a port in [ves]")
        for network in self.allow or ():
            ip_network(network, strict=False)

    @property
    def kind(self) -> str:
        """Its batches have this kind in the journal."""
        return (self.format or ("bare" if self.type else "envelope")) + (f":{self.type}" if self.type else "")
