"""A `[[listen]]` table."""

from typing import Literal, Self

from msgspec.structs import replace

from pbtwist.config.forms import Interface, Network, Port, Size, parse_size
from pbtwist.config.outputs import VENDORS, Formatted
from pbtwist.config.sections import ServerTls

Framing = Literal["len32", "len16", "varint", "cisco"]


class Listen(Formatted, frozen=True):
    udp: Port | None = None
    tcp: Port | None = None
    grpc: Port | None = None
    interface: Interface | None = None
    framing: Framing | None = None
    allow: tuple[Network, ...] | None = None
    receive_buffer: Size = parse_size("32MiB")
    tls: ServerTls | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.ports:
            raise ValueError("a listener needs `udp` or `tcp`, or `grpc`")
        if not (self.udp or self.tcp) and (self.type or self.framing or self.format not in (None, *VENDORS)):
            raise ValueError("`grpc` is for the vendors' dial-out, so it takes no `type`, `format` or `framing`")
        if self.udp and self.tls:
            raise ValueError("`tls` can't protect `udp`; give that port a listener of its own")
        if self.tcp is None and self.framing in ("len16", "varint"):
            raise ValueError("`framing` is for `tcp`; a datagram holds one message")
        if self.udp and self.format == "huawei" and not self.framing:
            raise ValueError("Huawei's header for UDP is not supported; have the device use gRPC, and set `grpc`")
        if self.format in ("bare", "ves") and not self.type:
            raise ValueError(f"a listener whose `format` is {self.format!r} needs a `type`; VES has a port in [ves]")
        if self.receive_buffer > 1 << 30:
            raise ValueError("`receive_buffer` can be 1GiB at most")

    @property
    def ports(self) -> dict[str, int]:
        return {protocol: port for protocol in ("udp", "tcp", "grpc") if (port := getattr(self, protocol))}

    @property
    def number(self) -> int:
        """This is its first port."""
        return next(iter(self.ports.values()))

    @property
    def name(self) -> str:
        """This tells it from every other listener, also after a restart, as in "tcp/57500"."""
        return f"{next(iter(self.ports))}/{self.number}" + (f"/{self.interface}" if self.interface else "")

    @property
    def framed_by(self) -> Framing:
        return self.framing or ("cisco" if self.format == "cisco" else "len32")

    @property
    def sockets(self) -> list[Self]:
        """This is the listener again, once for each of its ports."""
        sockets = []
        if self.udp:
            sockets.append(
                replace(self, tcp=None, grpc=None, framing="cisco" if self.framed_by == "cisco" else "len32")
            )
        if self.tcp:
            sockets.append(replace(self, udp=None, grpc=None, framing=self.framed_by))
        if self.grpc:
            sockets.append(replace(self, udp=None, tcp=None, framing=None, type=None, format=None))
        return sockets
