"""These fail if the driver changes something undocumented that `stores.cassandra.driver` depends on.

They need no Cassandra. test_cassandra_security.py covers TLS, and the words of a real node's errors.
"""

import inspect
import ssl
from pathlib import Path

import pytest
from cassandra.cluster import DefaultConnection
from cassandra.connection import Connection, DefaultEndPoint
from cassandra.policies import SimpleConvictionPolicy
from cassandra.pool import Host
from cassandra.protocol import InvalidRequestException, SyntaxException

from pbtwist.config.cassandra import CassandraSettings
from pbtwist.stores.cassandra.driver import cause_of, is_contact_point, is_tls_failure, new_cluster


@pytest.fixture
def cluster():
    """It is never connected."""
    cluster = new_cluster(CassandraSettings(hosts=("127.0.0.1:1",)))
    yield cluster
    cluster.shutdown()


@pytest.mark.parametrize(
    ("reader", "name"),
    [
        (Connection, "_socket_writable"),
        (DefaultConnection, "in_buffer_size"),
        (DefaultConnection, "out_buffer_size"),
    ],
)
def test_the_driver_still_reads_what_we_override(reader, name):
    source = Path(inspect.getfile(reader))  # This may be a compiled module, with its source beside it.
    assert f"self.{name}" in source.with_name(f"{source.name.partition('.')[0]}.py").read_text()


def test_the_write_clock_stays_ahead_once_it_is_moved(cluster):
    clock = cluster.timestamp_generator
    future = clock() + 10**12
    assert future < clock.after(future) < clock() < clock.after(0)


def test_contact_points_are_told_from_other_nodes(cluster):
    hosts = [Host(DefaultEndPoint("127.0.0.1", port), SimpleConvictionPolicy) for port in (1, 2)]
    assert [is_contact_point(cluster, host) for host in hosts] == [True, False]


@pytest.mark.parametrize("kind", [InvalidRequestException, SyntaxException])
def test_a_servers_words_are_found_in_the_drivers_error(kind):
    assert cause_of(kind(kind.error_code, 'no "such"\n table', None).to_exception()) == 'no "such" table'


def test_a_failed_handshake_is_known_by_its_text():
    incoming = ssl.MemoryBIO()
    incoming.write(b"this is not TLS")
    with pytest.raises(ssl.SSLError) as raised:
        ssl.create_default_context().wrap_bio(incoming, ssl.MemoryBIO(), server_hostname="a").do_handshake()
    assert is_tls_failure(OSError(1, raised.value.strerror))
    assert not is_tls_failure(ConnectionRefusedError(111, "Connection refused"))
