"""Sets up Cassandra's driver from our settings.

This is the one place that depends on the driver's undocumented attributes, or on how it words its errors.
tests/stores/test_cassandra_driver.py fails if those change.
"""

import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass

import cassandra
from cassandra import policies
from cassandra.auth import PlainTextAuthProvider
from cassandra.cluster import EXEC_PROFILE_DEFAULT, Cluster, DefaultConnection, ExecutionProfile
from cassandra.pool import Host
from cassandra.query import Statement, tuple_factory
from cassandra.timestamps import MonotonicTimestampGenerator

from pbtwist.config.cassandra import CassandraSettings, split_host
from pbtwist.config.files import read_secret
from pbtwist.core.text import printable
from pbtwist.runtime.client_tls import client_context
from pbtwist.stores.contract import StoreAway

REQUEST_TIMEOUT = 12
"""A request may take this many seconds. That is above Cassandra's own limits, whose errors say more."""


class _NodeConnection(DefaultConnection):  # type: ignore[misc]
    # The default of 4 KB costs a system call, and a wait for the GIL, every few rows.
    in_buffer_size = out_buffer_size = 256 << 10

    # The driver fails any request that finds the socket's buffer full, which would make a burst look like an outage.
    # We bound what is in flight ourselves.
    _socket_writable = property(lambda _: True, lambda _, value: None)


class WriteClock(MonotonicTimestampGenerator):  # type: ignore[misc]
    """This gives a write time for each statement, and can be moved forward."""

    def after(self, time: int) -> int:
        """Return a write time. It and all that follow are later than `time`, even if another clock gave that."""
        with self.lock:
            self.last: int = max(self.last, time)
        return self()


class _RetryElsewhere(policies.RetryPolicy):  # type: ignore[misc]
    """All our statements are idempotent, so a timeout, as when a replica has just died, earns a second try."""

    def on_read_timeout(self, query: Statement, *_: object, retry_num: int, **__: object) -> tuple[int, None]:
        return self.RETHROW if retry_num else self.RETRY, None

    on_write_timeout = on_read_timeout


@dataclass
class _NamingContext:
    """This stands in for the driver's SSLContext, so that a certificate is checked for the name that the user gave.

    The driver itself knows nodes only by address, and uses only these two members of a context.
    """

    context: ssl.SSLContext
    name_of: Callable[[str], str]
    check_hostname: bool = True

    def wrap_socket(self, sock: socket.socket, server_hostname: str) -> ssl.SSLSocket:
        return self.context.wrap_socket(sock, server_hostname=self.name_of(server_hostname))


def credentials(settings: CassandraSettings) -> tuple[PlainTextAuthProvider | None, ssl.SSLContext | None]:
    """Read the password and the TLS files, or raise SetupError."""
    password = settings.password_file and read_secret(settings.password_file)
    login = PlainTextAuthProvider(settings.user, password) if password else None
    if settings.tls is None:
        return login, None
    # The empty password keeps OpenSSL from asking for one on the terminal.
    return login, client_context(settings.tls.ca, settings.tls.cert, settings.tls.key, password="")


def new_cluster(settings: CassandraSettings) -> Cluster:
    """Return a cluster that is not yet connected.

    Files and host names are read afresh each time, as either may have changed in an outage.
    """
    login, tls = credentials(settings)
    addresses = _resolve(settings.hosts)
    names = {address: name for (address, _), name in addresses.items()}
    profile = ExecutionProfile(
        load_balancing_policy=policies.TokenAwarePolicy(policies.DCAwareRoundRobinPolicy(settings.local_dc or "")),
        retry_policy=_RetryElsewhere(),
        consistency_level=cassandra.ConsistencyLevel.name_to_value[settings.consistency.upper()],
        request_timeout=REQUEST_TIMEOUT,
        row_factory=tuple_factory,
        speculative_execution_policy=policies.ConstantSpeculativeExecutionPolicy(2, 1),  # This avoids a hung node.
    )
    return Cluster(
        list(addresses),
        auth_provider=login,
        ssl_context=tls and _NamingContext(tls, lambda address: settings.server_name or names.get(address, address)),
        connection_class=_NodeConnection,
        protocol_version=4,  # The driver frames version 5 in Python, and an old server would refuse it unexplained.
        compression="lz4",
        execution_profiles={EXEC_PROFILE_DEFAULT: profile},
        reconnection_policy=policies.ExponentialReconnectionPolicy(0.5, 4, max_attempts=None),
        timestamp_generator=WriteClock(warn_on_drift=False),
        control_connection_timeout=REQUEST_TIMEOUT,
        idle_heartbeat_interval=5,
        idle_heartbeat_timeout=REQUEST_TIMEOUT,
    )


def is_contact_point(cluster: Cluster, host: Host) -> bool:
    """Tell whether the user named this node in `hosts`."""
    return host.endpoint in cluster.endpoints_resolved


def is_tls_failure(error: BaseException) -> bool:
    """The driver passes on a failed handshake only as text, in which Python has named its own source file."""
    return "_ssl.c" in str(error)


def cause_of(error: BaseException) -> str:
    """Return the words of the server or the operating system, without those that the driver puts around them."""
    text = " ".join(str(getattr(error, "message", error)).split())
    return printable(text.partition('message="')[2].removesuffix('"') or text.rpartition("Last error: ")[2])


def _resolve(hosts: tuple[str, ...]) -> dict[tuple[str, int], str]:
    """Return the host name behind each address and port."""
    addresses: dict[tuple[str, int], str] = {}
    for name, port in map(split_host, hosts):
        try:
            addresses |= {(str(e[4][0]), port): name for e in socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)}
        except (OSError, UnicodeError):
            continue  # One node is enough to find the others.
    if not addresses:
        raise StoreAway(f"can't find the address of Cassandra's host {', '.join(hosts)}")
    return addresses
