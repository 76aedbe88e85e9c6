"""What is particular to Cassandra, seen through the store and behind its back."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from cassandra import ReadFailure

from pbtwist.config.cassandra import CassandraSettings
from pbtwist.core.errors import SetupError
from pbtwist.core.rows import ARRIVED, SOURCE, SYSTEM_COLUMNS, TIME
from pbtwist.stores.cassandra.cluster import schema_cql
from pbtwist.stores.cassandra.schema import TABLES
from pbtwist.stores.contract import StoreAway
from testbed.cassandra import new_keyspace
from testbed.collector import wait_for
from tests.stores.support import HOUR, NAME, NOON, TABLE, N, check, make_rows, now


@pytest.fixture
def own_keyspace(cql):
    """One that doesn't exist yet, for a test that changes its schema."""
    yield (name := new_keyspace())
    cql.execute(f"DROP KEYSPACE IF EXISTS {name}")


def test_the_index_spares_a_scan_the_other_routers(open_cassandra):
    store = open_cassandra()
    store.write(make_rows({NAME: [f"r{n % 200}" for n in range(40_000)]}))
    found = store.read(NAME, tags=[{NAME: "r7"}])
    assert found.count("r7") == 200
    assert len(found) <= 1024


def test_any_collector_answers_for_all_and_sees_anothers_drop(open_cassandra):
    one, other = open_cassandra(), open_cassandra()
    one.write(make_rows({N: [1]}, run=1))
    other.write(make_rows({NAME: ["b"]}, run=2))
    assert one.read(N, NAME) == other.read(N, NAME) == [(1, None), (None, "b")]
    other.drop(TABLE)
    one.write(make_rows({N: [3]}, run=1, batch=2))
    assert (other.read(N), other.columns()) == ([3], (*SYSTEM_COLUMNS, N))


def test_a_drop_by_a_collector_whose_clock_is_ahead_hides_no_later_rows(open_cassandra):
    behind, ahead = open_cassandra(), open_cassandra()
    behind.write(make_rows({N: [1]}))
    ahead._store._connection.timestamp(after=now() + HOUR)
    ahead.drop(TABLE)
    behind.write(make_rows({N: [2]}, batch=2))
    assert ahead.read(N) == [2]


def test_a_drop_frees_the_segments_too(open_cassandra, cql, keyspace):
    store = open_cassandra()
    store.write(make_rows({TIME: [NOON + n * HOUR for n in range(30)]}))
    store.drop(TABLE)
    assert not [row for name in TABLES.keys() - {"events"} for row in cql.execute(f"SELECT * FROM {keyspace}.{name}")]


def test_a_segment_that_lacks_a_part_is_not_read(open_cassandra, cql, keyspace):
    store = open_cassandra()
    store.write(make_rows({NAME: ["a", "x" * 700_000]}))
    key = "stat_name, stat_attr, hour, stretch, arrived, batch_no, place, part"
    (middle,) = (row for row in cql.execute(f"SELECT {key} FROM {keyspace}.segments") if row.part == 1)
    cql.execute(f"DELETE FROM {keyspace}.segments WHERE {' AND '.join(f'{k} = %s' for k in key.split(', '))}", middle)
    assert store.read(NAME) == ["a"]


def test_retention_becomes_ttl_for_the_directory_too(open_cassandra, cql, keyspace):
    day = 86400
    open_cassandra(retention=30 * day).write(make_rows({N: [1], ARRIVED: [now() - 24 * HOUR]}))
    for table, column, expected in [
        ("segments", "data", 29 * day),
        ("partitions", "extent", 29 * day),
        ("hours", "listed", 30 * day + 600),
        ("columns", "traits", 30 * day + 600),
    ]:
        (ttl,) = cql.execute(f"SELECT TTL({column}) FROM {keyspace}.{table}").one()
        assert ttl == pytest.approx(expected, abs=30)


def test_a_shorter_retention_elsewhere_hides_no_rows_and_leaves_nothing_behind(open_cassandra, cql, keyspace):
    keeping, brief = open_cassandra(), open_cassandra(retention=1)
    keeping.write(make_rows({N: [1]}, run=1))
    brief.write(make_rows({N: [2], NAME: ["brief"]}, run=2))
    wait_for(lambda: NAME not in keeping.columns(), "the brief column to expire")
    assert (keeping.read(N), keeping.columns()) == ([1], (*SYSTEM_COLUMNS, N))
    assert not cql.execute(f"SELECT * FROM {keyspace}.segments WHERE tags CONTAINS 'M.name=brief'").all()


def test_a_scan_does_not_walk_over_what_has_expired(open_cassandra, cql, keyspace):
    """Cassandra aborts a read that meets too many tombstones, and each expired tag is one."""
    store = open_cassandra(retention=600)
    soon_gone = now() - 598_000_000
    store.write(
        *(
            make_rows({NAME: [f"{batch}.{n}" for n in range(100)], ARRIVED: [soon_gone] * 100}, batch)
            for batch in range(120)
        ),
        make_rows({NAME: ["alive"]}, 120),
    )

    def a_plain_read_aborts():
        try:
            cql.execute(f"SELECT * FROM {keyspace}.segments")
        except ReadFailure:
            return True

    wait_for(a_plain_read_aborts, "the tombstones", every=0.5)
    assert store.read(NAME) == store.read(NAME, tags=[{SOURCE: "10.0.0.1"}]) == ["alive"]


def test_collectors_that_start_together_make_one_schema(open_cassandra, own_keyspace):
    def start(run):
        store = open_cassandra(keyspace=own_keyspace)
        store.write(make_rows({N: [run]}, run=run))
        return store

    with ThreadPoolExecutor(4) as pool:
        stores = list(pool.map(start, range(4)))
    assert [store.read(N) for store in stores] == [[0, 1, 2, 3]] * 4


def test_a_keyspace_that_is_dropped_is_made_again(open_cassandra, cql, own_keyspace):
    store = open_cassandra(keyspace=own_keyspace)
    store.write(make_rows({N: [1]}))
    cql.execute(f"DROP KEYSPACE {own_keyspace}")
    with pytest.raises(StoreAway, match="does not exist"):
        store.write(rows := make_rows({N: [2]}, batch=2))
    store.write(rows)
    assert store.read(N) == [2]

    def answers():
        with suppress(StoreAway):
            return store.tables() == []

    cql.execute(f"DROP KEYSPACE {own_keyspace}")
    wait_for(answers, "a store that only reads to recover too")


def test_check_creates_nothing_and_the_printed_schema_is_complete(cassandra, cql, own_keyspace, open_cassandra):
    settings = CassandraSettings(hosts=(cassandra.address,), keyspace=own_keyspace, replication=1)
    found = f"Cassandra 5.0.9, 1 node in datacenter1; the keyspace {own_keyspace} "
    for _ in range(2):
        assert check(settings, None) == found + "will be created, with replication 1 in datacenter1"
    for statement in schema_cql(settings, 86400).split(";")[:-1]:
        cql.execute(statement)
    assert check(settings, None) == found + "has replication 1 in datacenter1"

    for comment, words in [("pbtwist format 3", "from a newer pbtwist"), ("payroll", "is not pbtwist's")]:
        cql.execute(f"ALTER TABLE {own_keyspace}.events WITH comment = '{comment}'")
        with pytest.raises(StoreAway, match=words):
            open_cassandra(keyspace=own_keyspace)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"local_dc": "paris"}, "`local_dc` names the data centre 'paris', but Cassandra has only datacenter1"),
        ({"replication": {"oslo": 1}}, "`replication` names the data centre 'oslo'"),
        ({"replication": 3}, "`replication` asks for 3 replicas in datacenter1, which has only 1 node"),
    ],
)
def test_settings_that_do_not_fit_the_cluster_are_named(cassandra, settings, words):
    with pytest.raises(SetupError, match=words):
        check(CassandraSettings(hosts=(cassandra.address,), keyspace="never_made", **settings), None)


def test_the_consistency_is_used_for_rows_and_not_for_the_schema(open_cassandra, cql, own_keyspace):
    """The keyspace has two replicas, of which this lone node can give one. three_nodes.py has enough of them."""
    with pytest.raises(StoreAway, match=r"is TWO, which needs 2 replicas, but .* would have replication 1 in"):
        open_cassandra(keyspace=own_keyspace, consistency="TWO")
    cql.execute(
        f"CREATE KEYSPACE {own_keyspace} WITH replication = {{'class': 'SimpleStrategy', 'replication_factor': 2}}"
    )
    with pytest.raises(StoreAway, match=r"1 of the 2 replicas that TWO needs"):
        open_cassandra(keyspace=own_keyspace, consistency="TWO")
    assert cql.execute(f"SELECT COUNT(*) FROM {own_keyspace}.segments").one()[0] == 0  # It got as far as making this.


def test_an_old_cassandra_is_named(open_cassandra, cql):
    """Cassandra 4 doesn't run on this Java, so the node is made to claim that version."""
    claim = "UPDATE system.local SET release_version = %s WHERE key = 'local'"
    cql.execute(claim, ["4.1.9"])
    try:
        with pytest.raises(StoreAway, match=r"Cassandra is version 4\.1\.9; pbtwist needs 5\.0 or later"):
            open_cassandra()
    finally:
        cql.execute(claim, ["5.0.9"])
