"""Turns the driver's errors into StoreAway, in words that say what to fix."""

from collections.abc import Iterator
from contextlib import contextmanager

import cassandra
from cassandra.cluster import NoHostAvailable
from cassandra.connection import ConnectionException
from cassandra.protocol import ErrorMessage

from pbtwist.config.cassandra import CassandraSettings
from pbtwist.core.errors import SetupError
from pbtwist.stores.cassandra.driver import cause_of, is_tls_failure
from pbtwist.stores.contract import StoreAway

_ERRORS = (cassandra.DriverException, NoHostAvailable, ConnectionException, ErrorMessage, OSError)


class ConnectionBroken(StoreAway):
    """Only connecting anew can help.

    The driver reconnects by itself, but not to a new address or with a new password, nor does it make a dropped
    keyspace again.
    """


class Unreachable(ConnectionBroken):
    """No node answers. How that shows varies during one outage."""


@contextmanager
def explained(settings: CassandraSettings, connecting: bool = False) -> Iterator[None]:
    """Turn whatever the driver raises into StoreAway."""
    try:
        yield
    except SetupError as error:
        raise StoreAway(str(error)) from error
    except _ERRORS as error:
        raise _explain(_most_telling(error), settings, connecting) from error


def _most_telling(error: BaseException) -> BaseException:
    """A node that answered has more to say than one that didn't."""
    if isinstance(error, NoHostAvailable) and isinstance(error.errors, dict):
        return min(error.errors.values(), key=_is_silence, default=error)
    return error


def _is_silence(error: BaseException) -> bool:
    return isinstance(error, OSError | ConnectionException | NoHostAvailable) and not is_tls_failure(error)


def _explain(error: BaseException, settings: CassandraSettings, connecting: bool) -> StoreAway:
    where = f"Cassandra at {', '.join(settings.hosts)}"
    text = cause_of(error)
    if isinstance(error, cassandra.AuthenticationFailed):
        if not settings.user:
            return StoreAway(f"{where} wants a login: set `user` and `password_file` under [cassandra]")
        login = f"the user {settings.user!r} with the password in {settings.password_file}"
        return StoreAway(f"{where} refused {login}: {text}")
    if isinstance(error, cassandra.Unauthorized):
        return StoreAway(f"{where} says: {text}. An administrator can run what `pbtwist check --print-cql` prints")
    if isinstance(error, cassandra.Unavailable):
        needed = f"{error.required_replicas} replicas that {settings.consistency.upper()} needs"
        return StoreAway(
            f"{where} has only {error.alive_replicas} of the {needed} for the keyspace {settings.keyspace}"
        )
    if isinstance(error, cassandra.Timeout):
        return StoreAway(f"{where} did not hear from enough replicas in time")
    if isinstance(error, cassandra.OperationTimedOut | TimeoutError):
        return Unreachable(f"{where} did not answer in time")
    if is_tls_failure(error):
        return ConnectionBroken(f"TLS with {where} failed: {text}")
    if not _is_silence(error):
        return (ConnectionBroken if isinstance(error, cassandra.InvalidRequest) else StoreAway)(f"{where} says: {text}")
    if not connecting:
        return Unreachable(f"lost the connection to {where}")
    if isinstance(error, ConnectionException | ConnectionResetError):
        return StoreAway(f"{where} closed the connection; it may expect other `tls` settings")
    return Unreachable(f"can't reach {where}: {text}")
