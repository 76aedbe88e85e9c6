"""The keyspace that 0.1.0 wrote, opened by the store alone. tests/released/ checks the answers of a whole collector."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import pytest

from pbtwist.config.cassandra import CassandraSettings
from pbtwist.core.rows import TIME, TableName
from pbtwist.stores.cassandra.cluster import schema_cql
from pbtwist.stores.cassandra.migration import alterations
from pbtwist.stores.cassandra.segments import DAY
from tests.released import keyspaces
from tests.released.support import read
from tests.stores.blocks import Compactor
from tests.stores.support import HOUR, NOON, TABLE, check, now


@pytest.fixture
def old(cassandra, cql):
    yield (name := keyspaces.load(cassandra, read("keyspace")))
    cql.execute(f"DROP KEYSPACE {name}")


def check_whole_and_compactable(driven, cql, keyspace, folder):
    stored = Counter()
    for *name, rows, part in cql.execute(f"SELECT stat_name, stat_attr, rows, part FROM {keyspace}.segments"):
        stored[TableName(*name)] += 0 if part else rows
    assert stored
    for table, rows in stored.items():
        one = Compactor(driven, folder, table=table, column=TIME)
        assert len(times := one.values()) == rows
        for _, bundles in groupby(one.bundles(), lambda bundle: bundle.first // DAY):
            one.compact(list(bundles))
        assert (set(one.kinds()), one.values()) == ({"block"}, times)
    comments = cql.execute("SELECT comment FROM system_schema.tables WHERE keyspace_name = %s", [keyspace])
    assert {comment for (comment,) in comments} == {"pbtwist format 2"}  # This is what 0.1.0 refuses.


def test_collectors_that_start_together_finish_a_migration_that_was_killed(open_cassandra, cql, old, tmp_path):
    for statement in [*alterations(old, "events"), alterations(old, "partitions")[0]]:
        cql.execute(statement)
    with ThreadPoolExecutor(3) as pool:
        stores = list(pool.map(lambda _: open_cassandra(keyspace=old), range(3)))
    check_whole_and_compactable(stores[0], cql, old, tmp_path)


def test_the_printed_cql_is_all_the_ddl_that_an_upgrade_needs(cassandra, open_cassandra, cql, old, tmp_path):
    settings = CassandraSettings(hosts=(cassandra.address,), keyspace=old)
    assert check(settings, None).endswith("and will be upgraded to format 2")
    for statement in schema_cql(settings, None).split(";")[:-1]:
        cql.execute(statement)
    assert check(settings, None).endswith("has replication 1 in datacenter1")
    version = cql.execute("SELECT schema_version FROM system.local").one()
    check_whole_and_compactable(open_cassandra(keyspace=old), cql, old, tmp_path)
    assert cql.execute("SELECT schema_version FROM system.local").one() == version


def test_old_rows_that_will_expire_are_ready_only_while_their_first_has_long_to_live(
    open_cassandra, cql, old, tmp_path
):
    key = {"stat_name": "M", "stat_attr": "M", "hour": NOON // HOUR}

    def insert(table, **values):
        text = f"INSERT INTO {old}.{table} ({', '.join(key | values)}) VALUES ({', '.join('?' * len(key | values))})"
        cql.execute(cql.prepare(text + " USING TTL 9000"), list((key | values).values()))

    insert("hours", retention=4 * HOUR, listed=True)
    for run, age in [(1, HOUR), (2, 3 * HOUR + 1)]:
        insert("partitions", stretch=f"{run}-0-8191", writer=1, extent=(NOON, NOON, 4 * HOUR))
        insert("segments", stretch=f"{run}-0-8191", arrived=now() - age, batch_no=1, place=0, part=0)
    cql.execute(
        f"UPDATE {old}.columns SET traits = (0, false, false) WHERE shelf = 0 AND stat_name = 'M' AND stat_attr = 'M'"
        " AND name = 'T' AND kind = 'int' AND tag = false AND retention = 0"
    )
    one = Compactor(open_cassandra(keyspace=old), tmp_path)
    one.store.flush(TABLE)
    assert [bundle.ready for bundle in one.bundles()] == [True, False]
    assert 8900 < cql.execute(f"SELECT MAX(TTL(stamp)) FROM {old}.changes").one()[0] <= 9000
