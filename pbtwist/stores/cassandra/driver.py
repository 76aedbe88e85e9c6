"""Setting the driver up from our settings."""

import socket
import ssl
from typing import Any

import cassandra
from cassandra import policies
from cassandra.auth import PlainTextAuthProvider
from cassandra.cluster import EXEC_PROFILE_DEFAULT, Cluster, DefaultConnection, ExecutionProfile
from cassandra.query import tuple_factory
from cassandra.timestamps import MonotonicTimestampGenerator

from pbtwist.config.cassandra import CassandraSettings, split_host
from pbtwist.config.values import ClientTls, read_secret, read_text
from pbtwist.core.errors import SetupError
from pbtwist.stores.contract import StoreAway

REQUEST_TIMEOUT = 12
"""Seconds; above Cassandra's own limits, whose errors say more."""


class _Connection(DefaultConnection):  # type: ignore[misc]
    # The default of 4 KB costs a system call, and a wait for the GIL, every few rows.
    in_buffer_size = out_buffer_size = 256 << 10

    # The driver fails any request that finds the socket's buffer full, which would make a burst look like an outage.
    # We bound what is in flight ourselves.
    _socket_writable = property(lambda _: True, lambda _, value: None)


class _RetryElsewhere(policies.RetryPolicy):  # type: ignore[misc]
    """All our statements are idempotent, so a timeout, as when a replica has just died, earns a second try."""

    def on_read_timeout(self, query: Any, *_: Any, retry_num: int, **__: Any) -> tuple[int, None]:
        return self.RETHROW if retry_num else self.RETRY, None

    on_write_timeout = on_read_timeout


class _TlsContext(ssl.SSLContext):
    """The driver knows nodes only by address. This verifies the names that the user gave."""

    shared_name: str | None
    names: dict[str, str]

    def wrap_socket(self, sock: socket.socket, server_hostname: str, **options: Any) -> ssl.SSLSocket:  # type: ignore[override]
        name = self.shared_name or self.names.get(server_hostname, server_hostname)
        return super().wrap_socket(sock, server_hostname=name, **options)


def _tls_context(files: ClientTls, shared_name: str | None) -> _TlsContext:
    context = _TlsContext(ssl.PROTOCOL_TLS_CLIENT)
    context.shared_name, context.names = shared_name, {}
    if files.ca:
        try:
            context.load_verify_locations(cadata=read_text(files.ca).encode("ascii", "ignore").decode())
        except (ssl.SSLError, ValueError):
            raise SetupError(f"{files.ca} holds no PEM certificate") from None
    else:
        context.load_default_certs()
    if files.cert:
        key = files.key or files.cert
        for path in (files.cert, key):
            read_text(path)  # for an error that names the file
        try:
            context.load_cert_chain(files.cert, key, password="")  # without one, OpenSSL would ask on the terminal
        except ssl.SSLError:
            raise SetupError(f"{files.cert} and {key} are not a PEM certificate and its unencrypted key") from None
    return context


def credentials(settings: CassandraSettings) -> tuple[Any, _TlsContext | None]:
    """Read the password and the TLS files. Raises SetupError."""
    password = settings.password_file and read_secret(settings.password_file)
    return (
        PlainTextAuthProvider(settings.user, password) if password else None,
        None if settings.tls is None else _tls_context(settings.tls, settings.server_name),
    )


def new_cluster(settings: CassandraSettings) -> Any:
    """Not yet connected. Files and host names are read afresh each time, as either may have changed in an outage."""
    login, tls = credentials(settings)
    addresses = _resolve(settings.hosts)
    if tls:
        tls.names = {address: name for (address, _), name in addresses.items()}
    profile = ExecutionProfile(
        load_balancing_policy=policies.TokenAwarePolicy(policies.DCAwareRoundRobinPolicy(settings.local_dc or "")),
        retry_policy=_RetryElsewhere(),
        consistency_level=cassandra.ConsistencyLevel.name_to_value[settings.consistency.upper()],
        request_timeout=REQUEST_TIMEOUT,
        row_factory=tuple_factory,
        speculative_execution_policy=policies.ConstantSpeculativeExecutionPolicy(2, 1),  # past a node that hangs
    )
    return Cluster(
        list(addresses),
        auth_provider=login,
        ssl_context=tls,
        connection_class=_Connection,
        protocol_version=4,  # the driver frames version 5 in Python, and older servers could not say what they are
        compression="lz4",
        execution_profiles={EXEC_PROFILE_DEFAULT: profile},
        reconnection_policy=policies.ExponentialReconnectionPolicy(0.5, 4, max_attempts=None),
        timestamp_generator=MonotonicTimestampGenerator(warn_on_drift=False),
        control_connection_timeout=REQUEST_TIMEOUT,
        idle_heartbeat_interval=5,
        idle_heartbeat_timeout=REQUEST_TIMEOUT,
    )


def _resolve(hosts: tuple[str, ...]) -> dict[tuple[str, int], str]:
    """The name behind each address and port."""
    addresses: dict[tuple[str, int], str] = {}
    for name, port in map(split_host, hosts):
        try:
            addresses |= {(str(e[4][0]), port): name for e in socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)}
        except (OSError, UnicodeError):
            continue  # one node is enough to find the others
    if not addresses:
        raise StoreAway(f"can't find the address of Cassandra's host {', '.join(hosts)}")
    return addresses
