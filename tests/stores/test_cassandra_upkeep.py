"""What keeps Cassandra small and quick over years: expiry, disk space, and rows whose times are all over the place."""

import math
import random
import re
import time
from contextlib import suppress

import numpy as np
import pytest
from twisted.logger import capturedLogs, formatEvent

from pbtwist.core.rows import ARRIVED, LATEST_TIME, SYSTEM_COLUMNS, TIME, TableName
from pbtwist.stores.cassandra import expiring, schema, ttls
from pbtwist.stores.cassandra.segments import DAY
from testbed.cassandra import new_keyspace
from testbed.collector import wait_for
from tests.query.support import ask
from tests.stores.blocks import Compactor
from tests.stores.support import HOUR, NAME, NOON, TABLE, N, make_rows, now
from tests.stores.test_cassandra_blocks import killed_at, summary
from tests.stores.test_retention import compact

OTHER = TableName("Other", "Other")


@pytest.fixture
def count(cql, keyspace):
    return lambda table: cql.execute(f"SELECT COUNT(*) FROM {keyspace}.{table}").one()[0]


def compaction_of(cql, keyspace):
    query = "SELECT compaction FROM system_schema.tables WHERE keyspace_name = %s AND table_name = 'segments'"
    return dict(cql.execute(query, [keyspace]).one()[0])


def test_disk_returns_although_an_older_file_lives_on_and_after_a_drop(open_cassandra, cassandra, cql, request):
    request.addfinalizer(lambda: cql.execute(f"DROP KEYSPACE {keyspace}"))
    store, rng = open_cassandra(keyspace=(keyspace := new_keyspace())), random.Random(1)
    # This is how earlier releases made the table, but that waits of hours and days are left out.
    earlier = {name: value for name, value in schema.compaction(None).items() if "tombstone" not in name}
    earlier |= {"expired_sstable_check_frequency_seconds": "0", "tombstone_compaction_interval": "0"}
    cql.execute(schema.set_compaction(keyspace, earlier) + " AND gc_grace_seconds = 0")

    def write(store, table, rows):
        texts = [rng.randbytes(500).hex() for _ in range(rows)]
        times = [NOON + n % 20 * HOUR for n in range(rows)]  # With many partitions, the keys of two files overlap.
        store.write(make_rows({NAME._replace(tag=False): texts, TIME: times}, batch=rows, table=table))
        cassandra.nodetool("flush", keyspace, "segments")

    def size():
        with suppress(FileNotFoundError):
            return cassandra.disk_bytes(keyspace)
        return math.inf

    write(store, OTHER, 1000)
    kept = size()
    write(store := open_cassandra(keyspace=keyspace, retention=3), TABLE, 4000)
    wait_for(lambda: not store.read(N), "the rows to expire")
    assert size() > 4 * kept

    def has_shrunk():
        cassandra.nodetool("enableautocompaction", keyspace, "segments")  # It looks for work now, and not in minutes.
        return size() < 1.1 * kept

    wait_for(has_shrunk, lambda: f"about {kept} bytes, and not {size()}", 60)
    for command in re.findall(r"nodetool (\w+ \w+)", store.drop(OTHER)):
        cassandra.nodetool(*command.split())
    wait_for(lambda: size() < kept / 5, lambda: f"the dropped rows to leave the disk, which has {size()} bytes")


def test_the_window_grows_with_the_longest_retention_and_an_administrators_choices_stay(open_cassandra, cql, request):
    request.addfinalizer(lambda: cql.execute(f"DROP KEYSPACE {keyspace}"))
    store = open_cassandra(keyspace=(keyspace := new_keyspace()), retention=86400)
    cql.execute(schema.set_compaction(keyspace, compaction_of(cql, keyspace) | {"tombstone_threshold": "0.5"}))
    for batch, (types, hours) in enumerate([({}, "1"), ({"M": math.inf}, "168"), ({}, "168")]):
        store.reload(86400, **types)
        store.write(make_rows({N: [1]}, batch))
        assert compaction_of(cql, keyspace).items() >= {
            ("compaction_window_size", hours),
            ("tombstone_threshold", "0.5"),
        }


def test_rows_that_outlast_every_ttl_are_written_compacted_and_in_time_deleted(open_cassandra, count, tmp_path):
    years = math.ceil((ttls.LAST_EXPIRY - time.time()) / 86400 / 365) + 1
    store = open_cassandra(retention=years * 365 * 86400)
    store.write(make_rows({N: [1, 2]}))
    assert (compact(store, tmp_path, TABLE), store.read(N)) == (2, [1, 2])
    for days, tables in [(-1, 1), (1, 0)]:
        expiring.sweep(store._store._connection, store._store._imposed, now() + (years * 365 + days) * DAY)
        assert [len(store.tables()), *map(count, ("segments", "partitions", "hours", "chunks"))] == [tables] * 5


def test_a_shorter_retention_reaches_stored_rows_only_when_asked_to(open_cassandra, count, tmp_path):
    keeping, asked = open_cassandra(), open_cassandra(expire_stored_rows=True)
    keeping.write(
        *(make_rows({N: [n], ARRIVED: [now() - n * DAY]}, n, table=each) for n in (1, 9) for each in (TABLE, OTHER))
    )
    for store in (keeping, asked):
        store.reload(M=5 * 86400)
    with capturedLogs() as events:
        for store in (keeping, keeping, asked):
            store._store._sweep()
    (told,) = (text for text in map(formatEvent, events) if "expire_stored_rows" in text)
    assert told.startswith(f"Rows of 1 table, such as {TABLE}, were stored under a longer")
    for _ in ("raw", "compacted"):
        assert (keeping.read(N), asked.read(N), asked.read(N, table=OTHER)) == ([1, 9], [1], [1, 9])
        compact(asked, tmp_path, TABLE)  # Its block stands for the raw rows, also to the other collector.

    def sweep(store):
        expiring.sweep(store._store._connection, store._store._imposed, now() + 6 * DAY)

    sweep(keeping)
    asked.reload(5 * 86400, m=math.inf, Other=math.inf)  # The first name is nearly right.
    sweep(asked)
    asked.reload(M=5 * 86400)
    assert keeping.read(N) == [1, 9]
    point = 0
    while killed_at(point, Compactor(asked, tmp_path), lambda: sweep(asked)):
        point += 1
    assert (keeping.read(N), keeping.columns(), keeping.read(N, table=OTHER)) == ([], None, [1, 9])
    assert [count(name) for name in ("segments", "hours", "blocks", "chunks")] == [2, 1, 0, 0]
    keeping.write(make_rows({N: [3]}, 20))
    assert (asked.read(N), asked.columns()) == ([3], (*SYSTEM_COLUMNS, N))


def test_a_column_that_was_listed_after_the_others_goes_too(open_cassandra, cql, keyspace):
    store = open_cassandra(expire_stored_rows=True)
    store.write(make_rows({N: [1]}))
    key = "shelf = 0 AND stat_name = 'M' AND stat_attr = 'M' AND name = 'M.n' AND kind = 'uint' AND tag = false"
    later = f"USING TIMESTAMP {now() + HOUR} SET traits = (9, false, false)"
    cql.execute(f"UPDATE {keyspace}.columns {later} WHERE {key} AND retention = 0")
    store.reload(86400)
    for hours, tables in [(25, 1), (31, 0)]:
        expiring.sweep(store._store._connection, store._store._imposed, now() + hours * HOUR)
        assert len(store.tables()) == tables


@pytest.mark.parametrize(("years_back", "latest", "per_batch"), [(50, LATEST_TIME, 1), (9, NOON, 100)])
def test_random_times_take_few_partitions_and_blocks(open_cassandra, count, tmp_path, years_back, latest, per_batch):
    store, rng, arrived = open_cassandra(), random.Random(2), now()
    times = [rng.randrange(NOON - years_back * 365 * DAY, latest) if n % 10 else arrived - n for n in range(1000)]
    parts = [
        make_rows({N: range(n, n + per_batch), TIME: times[n : n + per_batch], ARRIVED: [arrived] * per_batch}, n)
        for n in range(0, 1000, per_batch)
    ]
    for rows in (parts[: len(parts) // 2], parts[len(parts) // 2 :]):
        store.write(*rows)
        compact(store, tmp_path, TABLE)
    assert max(count("partitions"), count("blocks")) <= 8
    store.write(*parts[-3:])  # A replay adds nothing, and leaves some rows raw.
    for _ in ("partly raw", "compacted"):
        assert (store.read(TIME), store.span(TABLE)) == (times, (min(times), max(times)))
        for start, end in [sorted(rng.sample(times, 2)) for _ in range(5)] + [(arrived - HOUR, arrived)]:
            assert store.read(TIME, start=start, end=end) == [each for each in times if start <= each <= end]
        compact(store, tmp_path, TABLE)
    store.retract(summary(parts[-1]))
    assert store.read(TIME) == times[:-per_batch]
    store.drop(TABLE)
    assert [count(name) for name in ("segments", "partitions", "hours", "changes", "blocks", "chunks")] == [0] * 6


def test_a_router_whose_clock_is_in_1970_has_right_rates_from_blocks_of_many_days(open_cassandra, tmp_path):
    store, readings, arrived = open_cassandra(), np.arange(1, 12 * 24 * 30), now()
    increases = [{"T=": day * DAY, "INCREASE(n)": 2 * 7 * (288 - 2 * (day == 0))} for day in range(30)]
    for batch, some in enumerate([readings[::2], readings[1::2]]):
        some = some.repeat(2)
        columns = {NAME: ["a", "b"] * (len(some) // 2), N: 7 * some, TIME: some * HOUR // 12}
        store.write(make_rows(columns | {ARRIVED: [arrived] * len(some)}, batch))
        for _ in ("partly raw", "compacted") if batch else ():
            assert ask(store, tmp_path, "T=86400", "INCREASE(n)", sort_fields=["T="], sort=1) == increases
            compact(store, tmp_path, TABLE)
        compact(store, tmp_path, TABLE)
    with store.series.view(TABLE) as view:
        assert [each.rows for each in view.snapshot.bundles] == [2 * len(readings)]


def test_a_day_with_blocks_of_two_variants_is_still_listed_without_its_partitions(open_cassandra, tmp_path):
    before, after, queries = (
        Compactor(open_cassandra(), tmp_path),
        Compactor(open_cassandra(), tmp_path, "new keys"),
        [],
    )
    before.write(make_rows({N: [1]}))
    for each in (before, after):
        each.compact()
    after.store._connection.session.add_request_init_listener(queries.append)
    assert (after.kinds(), len(queries)) == (["block"], 2)
