from contextlib import ExitStack

import pytest

from pbtwist.config.cassandra import CassandraSettings
from pbtwist.stores.cassandra.schema import TABLES
from testbed.cassandra import new_keyspace
from testbed.stores import cassandra_store, make_store, running_reactor
from tests.stores.support import Probed


@pytest.fixture(scope="module")
def reactor():
    with running_reactor() as reactor:
        yield reactor


@pytest.fixture(scope="module")
def cql(cassandra):
    with cassandra.session(schema_metadata_enabled=False) as session:
        yield session


@pytest.fixture(scope="session")
def reused_keyspace():
    return new_keyspace()


@pytest.fixture
def keyspace(cql, reused_keyspace):
    """An empty keyspace. Emptying one is several times quicker than making one."""
    yield reused_keyspace
    made = cql.execute("SELECT table_name FROM system_schema.tables WHERE keyspace_name = %s", [reused_keyspace])
    for future in [cql.execute_async(f"TRUNCATE {reused_keyspace}.{name}") for (name,) in made if name in TABLES]:
        future.result()


@pytest.fixture
def opened(reactor):
    """Opens a store, and closes it after the test."""
    with ExitStack() as stack:

        def opened(store):
            stack.callback((driven := Probed(reactor, store)).close)
            return driven.open()

        yield opened


@pytest.fixture
def open_cassandra(reactor, cassandra, keyspace, opened):
    def open_cassandra(retention=None, **settings):
        settings = {"hosts": (cassandra.address,), "keyspace": keyspace} | settings
        return opened(cassandra_store(reactor, CassandraSettings(**settings), retention))

    return open_cassandra


@pytest.fixture
def open_embedded(reactor, tmp_path, opened):
    return lambda retention=None: opened(make_store(reactor, data_dir=tmp_path, retention=retention))


@pytest.fixture(params=["embedded", "cassandra"])
def open_store(request):
    """Each call opens the same data again."""
    return request.getfixturevalue(f"open_{request.param}")


@pytest.fixture
def store(open_store):
    return open_store()
