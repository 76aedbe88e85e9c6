"""Listening ports.

A port is bound before twistd forks or drops its privileges, so a failure reaches the terminal and a low port works.
Nothing is accepted until the reactor runs.
"""

import re
import socket
from collections.abc import Callable
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from twisted.internet.defer import maybeDeferred
from twisted.internet.endpoints import serverFromString
from twisted.internet.error import CannotListenError
from twisted.internet.interfaces import IAddress, IListeningPort, IProtocol
from twisted.internet.protocol import ServerFactory
from twisted.python.failure import Failure

from pbtwist.config.settings import Config
from pbtwist.core.errors import SetupError
from pbtwist.runtime.component import Apply, Component, Context

Accept = Callable[[Any], IProtocol | None]
"""It is given a peer's address, and returns the connection's protocol, or None to close the connection."""

_HOST_AND_PORT = re.compile(
    r"(?!(?:tcp6?|ssl|unix|systemd|haproxy):)([\w-]+(?:\.[\w-]+)*|\[[\w:.%]+\]|):(\d{1,5})", re.IGNORECASE
)


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host.strip("[]").removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host.lower().rstrip(".") == "localhost"


def _covers(host: str | None, other: str | None) -> bool:
    """Say whether a port that is bound to one host takes that port of the other too."""
    host, other = ((each or "::").strip("[]") for each in (host, other))
    return host in ("::", other) or (host == "0.0.0.0" and ":" not in other)


class ListeningPort(Component):
    """A port of one address. Without `host` it takes IPv4 and IPv6 on every address."""

    protocol: str
    purpose = "UDP intake"
    listening: Any = None  # Twisted's port is here once it is bound.

    def __init__(self, context: Context, host: str | None, number: int) -> None:
        super().__init__(context)
        self.host, self.number = "127.0.0.1" if (host or "").lower() == "localhost" else host, number
        self.title = f"{self.protocol} port {number}" + (f" of {host}" if host else "")

    def prepare(self, config: Config) -> Apply | None:
        """Try all that can be tried without taking the port, which a running collector may have."""
        self.declare(f"{self.protocol} port {self.number}")
        self.bind(0).close()
        return None

    def declare(self, name: str) -> None:
        """Raise SetupError if another component wants the same port."""
        for other in self.context.ports.setdefault(name, {}).keys() - {self}:
            if _covers(self.host, host := self.context.ports[name][other]) or _covers(host, self.host):
                raise SetupError(f"{name} is used twice")
        self.context.ports[name][self] = self.host

    def check(self) -> str:
        return f"it may be opened for {self.purpose}, if it is free at the start"

    def bind(self, number: int) -> socket.socket:
        """Return a socket that is bound, and doesn't block."""
        host = self.host or ("::" if socket.has_dualstack_ipv6() else "0.0.0.0")
        stream = self.protocol == "TCP"
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            with socket.socket(family, socket.SOCK_STREAM if stream else socket.SOCK_DGRAM) as sock:
                if family == socket.AF_INET6:
                    sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
                if stream:
                    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
                    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)  # Accepted sockets inherit it.
                sock.bind((host.strip("[]"), number))
                if stream:
                    sock.listen(65_535)  # The kernel lowers this to its limit. Some Pythons have a SOMAXCONN of 128.
                sock.setblocking(False)
                return sock.dup()
        except (OSError, TypeError) as error:  # A name that can't be encoded is a TypeError.
            raise SetupError(f"can't listen on {self.title}: {getattr(error, 'strerror', error)}") from None

    async def close(self) -> None:
        await maybeDeferred(self.listening.stopListening)


class _Factory(ServerFactory[Any]):
    noisy = False

    def __init__(self, accept: Accept, purpose: str) -> None:
        self.buildProtocol, self.logPrefix = accept, lambda: purpose  # type: ignore[method-assign,assignment]


class TcpPort(ListeningPort):
    protocol = "TCP"

    def __init__(self, context: Context, host: str | None, number: int, accept: Accept, purpose: str) -> None:
        super().__init__(context, host, number)
        self.purpose, self._factory = purpose, _Factory(accept, purpose)

    @property
    def exposed(self) -> bool:
        """Whether other machines can reach it."""
        return not (self.host and is_loopback(self.host))

    def claim(self) -> None:
        with self.bind(self.number) as sock:
            self.listening = self.reactor.adoptStreamPort(sock.fileno(), sock.family, self._factory)


class EndpointPort(TcpPort):
    """A port that one of Twisted's endpoint strings describes, such as "tcp:6060" or "unix:/run/api"."""

    def __init__(self, context: Context, description: str, accept: Accept, purpose: str) -> None:
        number = re.match(r"(?:tcp6?|ssl):(?:.*\bport=)?(\d+)", description)
        host = re.search(r"interface=((?:\\.|[^:])*)", description)
        super().__init__(context, host and host[1].replace("\\", ""), int(number[1]) if number else 0, accept, purpose)
        self.title = description

    @property
    def exposed(self) -> bool:
        """Of a socket that systemd is to pass, this can only be known once it is taken."""
        address: IAddress | None = self.listening and self.listening.getHost()
        return not is_loopback(getattr(address, "host", "::1")) if address else bool(self.number) and super().exposed

    def prepare(self, config: Config) -> None:
        if not self.title.startswith("systemd:"):
            self._explained(lambda: serverFromString(self.reactor, self.title))
        if self.number > 65535:
            raise SetupError(f"{self.title!r}, for {self.purpose}, names a port above 65535")
        if path := re.match(r"unix:(?:address=)?([^:]+)", self.title):
            if not Path(path[1]).parent.is_dir():
                raise SetupError(f"can't listen on {self.title}: there is no such folder")
            self.declare(path[1])
        elif self.number:
            super().prepare(config)

    def claim(self) -> None:
        outcome: list[IListeningPort | Failure] = []
        self._explained(
            lambda: serverFromString(self.reactor, self.title).listen(self._factory).addBoth(outcome.append)
        )
        if isinstance(outcome[0], Failure):
            self._explained(outcome[0].raiseException)
        self.listening = outcome[0]

    def _explained(self, call: Callable[[], object]) -> None:
        try:
            call()
        except CannotListenError as error:
            raise SetupError(
                f"can't listen on {self.title}: {getattr(error.socketError, 'strerror', error.socketError)}"
            ) from None
        except Exception as error:  # The parsers of endpoints raise whatever they happen to meet.
            forms = "a port, HOST:PORT, a Twisted endpoint or 'off'"
            raise SetupError(f"{self.title!r}, for {self.purpose}, is not {forms}: {error}") from None


def service_port(context: Context, where: int | str, accept: Accept, purpose: str) -> TcpPort:
    """`where` is a port of 127.0.0.1, HOST:PORT, or an endpoint string."""
    match = _HOST_AND_PORT.fullmatch(f"127.0.0.1:{where}" if isinstance(where, int) else where)
    if match and 0 < int(match[2]) < 65536:
        return TcpPort(context, match[1] or None, int(match[2]), accept, purpose)
    return EndpointPort(context, str(where), accept, purpose)
