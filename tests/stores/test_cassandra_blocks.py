"""Snapshots and blocks on Cassandra, with several collectors, kills and races."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pbtwist.core.batches import Batch
from pbtwist.core.rows import ARRIVED, TIME
from pbtwist.stores.cassandra.compacting import GRACE
from pbtwist.stores.cassandra.segments import DAY, SLOT
from pbtwist.stores.contract import StoreAway, WriteSummary
from testbed.collector import wait_for
from tests.stores.blocks import Compactor
from tests.stores.support import HOUR, NOON, TABLE, N, make_rows, now


class Killed(BaseException):
    pass


@pytest.fixture
def collector(open_cassandra, tmp_path):
    return lambda variant="v", **settings: Compactor(open_cassandra(**settings), tmp_path, variant)


@pytest.fixture
def count(cql, keyspace):
    return lambda table: cql.execute(f"SELECT COUNT(*) FROM {keyspace}.{table}").one()[0]


def row(n, run=None, time=NOON, arrived=None):
    """Unless it is given a run, each row gets a partition of its own."""
    return make_rows({N: [n], TIME: [time], ARRIVED: [arrived or now()]}, batch=n, run=n if run is None else run)


def summary(rows):
    (run, start, _), *_ = rows.positions.tolist()
    return WriteSummary.of([rows], [Batch("", None, run=run, start=start)])


@contextmanager
def before_each_change(compactor, action):
    """Call `action` with 0, 1 and so on, before each group of statements that this collector runs."""
    connection, steps = compactor.store._connection, itertools.count()
    run = connection.run
    connection.run = lambda *arguments: (action(next(steps)), run(*arguments))
    try:
        yield
    finally:
        del connection.run


def killed_at(point, compactor, work):
    def kill(step):
        if step == point:
            raise Killed

    with suppress(Killed), before_each_change(compactor, kill):
        work()
        return False
    return True


def test_a_block_stands_for_its_inputs_for_every_collector_of_its_variant(collector):
    one, other, different = collector(), collector(), collector("other settings")
    one.write(row(1), row(2), row(3, time=NOON + DAY))
    assert [each.rows for each in other.bundles()] == [1, 1, 1]
    one.compact(one.bundles(end=NOON))
    (block,) = other.bundles(end=NOON + 1)
    assert (block.header, block.rows, block.first, block.last, block.ready) == (b"header", 2, NOON, NOON, True)
    assert different.kinds() == ["raw"] * 3
    different.compact(different.bundles(end=NOON))
    for each in (one, different, other):
        each.sweep()
        assert (each.kinds(), each.values()) == (["block", "raw"], [1, 2, 3])
    assert one.bundles(end=NOON) == [block]


def test_a_block_reads_as_a_file_at_any_offset(collector):
    one, rng = collector(), random.Random(1)
    one.write(row(1))
    one.compact(content=(content := rng.randbytes(17_000_001)))  # It needs two partitions.

    def read(seed):
        rng = random.Random(seed)
        with one.snapshot() as snapshot, snapshot.open(snapshot.bundles[0]) as file:
            assert file.size() == len(content)
            for at in [0, 65_535, 65_536, (16 << 20) - 9, len(content) - 1, *rng.sample(range(len(content)), 30)]:
                size = rng.choice([0, 1, 2000, 65_536, 300_000])
                assert file.read_at(size, at) == content[at : at + size]
            file.seek(5)
            assert file.read(7) + file.read() == content[5:]

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(read, range(3)))


def test_a_superseded_block_serves_running_queries_and_then_raises(collector, count):
    one, table = collector(), pa.table({"n": range(100_000)})
    pq.write_table(table, sink := pa.BufferOutputStream())
    one.write(row(1))
    raw = one.bundles()
    one.compact(content=sink.getvalue().to_pybytes())
    with one.snapshot() as snapshot:
        one.store.replace(TABLE, snapshot.bundles, [one.make(raw)])
        one.sweep(GRACE)
        parquet = pq.ParquetFile(snapshot.open(snapshot.bundles[0]))
        assert pq.ParquetFile(snapshot.open(snapshot.bundles[0])).read() == table
        one.sweep()
        with pytest.raises(StoreAway, match="try again"):
            parquet.read()
    assert (one.kinds(), one.values(), count("blocks"), count("chunks")) == (["block"], [1], 1, 4)


def test_a_block_that_has_lost_a_chunk_gives_way_to_its_inputs(collector, cql, keyspace):
    one = collector()
    one.write(row(1))
    one.compact()
    key = cql.execute(f"SELECT made, nonce FROM {keyspace}.chunks").one()
    cql.execute(f"DELETE FROM {keyspace}.chunks WHERE made = %s AND nonce = %s AND section = 0 AND number = 1", key)
    with pytest.raises(StoreAway):
        one.values()
    assert (one.kinds(), one.values()) == (["raw"], [1])


def test_a_partition_is_ready_once_it_is_closed_and_quiet_or_flushed(collector, cql, keyspace):
    one, ahead = collector(), collector()
    one.write(row(1, arrived=now() - 2 * SLOT), row(2))
    assert [each.ready for each in one.bundles()] == [False, False]
    for *key, extent in cql.execute(f"SELECT hour, stretch, writer, extent FROM {keyspace}.partitions").all():
        # Only a new row can have an earlier write time.
        where = "WHERE stat_name = 'M' AND stat_attr = 'M' AND hour = %s AND stretch = %s AND writer = %s"
        earlier = f"UPDATE {keyspace}.partitions USING TIMESTAMP {now() - 28_000_000} SET extent = (%s, %s, %s) {where}"
        cql.execute(earlier, [*extent, *key[:2], 1])
        cql.execute(f"DELETE FROM {keyspace}.partitions {where}", key)
    wait_for(lambda: [each.ready for each in ahead.bundles()] == [True, False], "the closed one to be quiet")
    ahead.store._connection.timestamp(after=now() + HOUR)
    ahead.write(row(3))
    assert not all(each.ready for each in one.bundles())
    one.store.flush(TABLE)
    assert [each.ready for each in one.bundles()] == [True] * 3


def test_a_clock_that_is_ahead_hides_no_change_by_another(collector):
    behind, ahead = collector(), collector()
    ahead.store._connection.timestamp(after=now() + HOUR)
    for n, writer in enumerate([ahead, behind, ahead, behind]):
        writer.write(row(n))
        assert behind.values() == ahead.values() == list(range(n + 1))
        writer.compact()
        assert behind.kinds() == ahead.kinds() == ["block"]
    ahead.store.drop(TABLE)
    assert behind.bundles() == []


def test_a_write_voids_the_blocks_of_its_partition_and_an_earlier_block_serves_again(collector):
    one, other, arrived = collector(), collector(), now()
    one.write(row(1))
    other.compact()
    one.write(row(2, run=7, arrived=arrived))
    other.compact()
    other.sweep(GRACE)
    one.write(row(3, run=7, arrived=arrived))
    other.sweep()
    assert (other.kinds(), other.values()) == (["block", "raw"], [1, 2, 3])


@pytest.mark.parametrize("point", range(4))
def test_a_block_made_in_the_middle_of_a_write_hides_none_of_it(collector, point):
    one, other, arrived = collector(), collector(), now()
    one.write(row(1, run=7, arrived=arrived))

    def compact(step):
        if step == point:
            other.compact()  # This may only find that its listing is out of date.
            other.compact()

    with before_each_change(one, compact):
        one.write(row(2, run=7, arrived=arrived))
    assert one.values() == other.values() == [1, 2]


def test_a_retraction_voids_blocks_wherever_a_first_try_was_killed(collector):
    one, other, arrived = collector(), collector(), now()
    one.write(row(0, run=7, arrived=arrived))
    for point in range(4):
        one.write(rows := row(point + 1, run=7, arrived=arrived))
        other.compact()
        assert other.kinds() == ["block"]
        with before_each_change(one, lambda step, point=point: 1 / (point - step)), pytest.raises(ZeroDivisionError):
            one.retract(summary(rows))
        other.bundles()
        one.retract(summary(rows))
        assert other.values() == [0]


def test_replacing_has_no_effect_if_a_bundle_has_changed_or_gone(collector, count):
    one, arrived = collector(), now()
    one.write(row(1, run=7, arrived=arrived))
    for change in (lambda: one.write(row(2, run=7, arrived=arrived)), one.compact, lambda: one.store.drop(TABLE)):
        new = one.make(old := one.bundles())
        change()
        before = one.bundles(), count("blocks")
        one.store.replace(TABLE, old, [new])
        assert (one.bundles(), count("blocks")) == before


def test_blocks_that_overlap_show_each_row_once_and_converge(collector, count):
    one, other = collector(), collector()
    one.write(*map(row, range(4)))
    raw = one.bundles()
    with before_each_change(one, lambda step: step == 3 and other.compact(raw[:3])):
        one.compact(raw[2:])
    assert count("blocks") == 2
    assert one.bundles() == other.bundles()
    assert (one.kinds(), one.values()) == (["block", "raw"], [0, 1, 2, 3])
    one.compact()
    other.sweep()
    assert (other.kinds(), other.values(), count("blocks")) == (["block"], [0, 1, 2, 3], 1)


def test_a_kill_at_any_step_of_replacing_or_sweeping_changes_no_answer_and_leaks_nothing(collector, count):
    one, other = collector(), collector()
    for point in range(6):
        one.write(row(point))
        assert killed_at(point, one, one.compact) == (point < 5)
        assert one.values() == other.values() == list(range(point + 1))
        killed_at(point, one, one.sweep)
        for _ in range(2):
            other.compact()
        assert one.values() == other.values() == list(range(point + 1))
        other.sweep()
        assert (count("blocks"), count("chunks")) == (1, 4)


def test_a_drop_at_any_step_of_replacing_leaves_no_chunk_even_after_a_kill(collector, count):
    one, other = collector(), collector()
    for dropped, killed in itertools.combinations(range(6), 2):
        one.write(row(1))

        def interfere(step, dropped=dropped, killed=killed):
            if step == dropped:
                other.store.drop(TABLE)
            if step == killed:
                raise Killed

        with suppress(Killed), before_each_change(one, interfere):
            one.compact()
        assert (one.bundles(), other.bundles(), count("chunks")) == ([], [], 0)


def test_a_block_expires_with_its_first_row_and_rows_near_their_end_stay_raw(collector, cql, keyspace):
    one = collector(retention=600)
    one.write(row(1, arrived=now() - 596_000_000), row(2))
    one.store.flush(TABLE)
    assert [each.ready for each in one.bundles()] == [False, True]
    one.compact()
    assert [(each.header, each.ready) for each in one.bundles()] == [(b"header", False)]
    for table, column in [("blocks", "manifest"), ("chunks", "data")]:
        assert GRACE - 9 < cql.execute(f"SELECT TTL({column}) FROM {keyspace}.{table}").one()[0] < GRACE + 9
    wait_for(lambda: one.values() == [2] and one.kinds() == ["raw"], "the block to expire")


def test_scattered_partitions_stay_so_and_make_one_bundle_an_hour(collector, count):
    one = collector()
    one.write(row(1), row(2), row(3), row(4, time=NOON + HOUR))
    one.store.leave(TABLE, (raw := one.bundles())[1:])
    other = collector()
    assert (other.kinds(), other.values()) == (["raw", "scattered", "scattered"], [1, 2, 3, 4])
    other.compact()
    assert (one.kinds(), one.values()) == (["block"], [1, 2, 3, 4])
    other.store.drop(TABLE)
    one.store.leave(TABLE, raw)
    assert (count("partitions"), count("blocks"), count("chunks")) == (0, 0, 0)


def test_a_warm_listing_is_one_query_and_a_write_has_only_its_day_read_again(collector):
    one, queries = collector(), []
    one.write(*(row(n, time=NOON + n * DAY) for n in range(50)))
    one.store.flush(TABLE)
    one.bundles()
    one.store._connection.session.add_request_init_listener(queries.append)
    assert (len(one.bundles()), len(queries)) == (50, 1)
    one.write(row(50))
    queries.clear()
    assert (len(one.bundles()), len(queries)) == (51, 4)


def test_a_day_that_is_one_block_is_listed_without_its_partitions_until_its_rows_change(collector):
    one, other, queries = collector(), collector(), []
    one.write(first := row(1), row(2))
    one.compact()
    other.store._connection.session.add_request_init_listener(queries.append)
    assert (other.kinds(), len(queries)) == (["block"], 2)
    one.write(row(3))
    assert other.kinds() == ["block", "raw"]
    one.compact()
    one.sweep()
    one.retract(summary(first))
    assert other.values() == [2, 3]


def test_collectors_that_write_and_compact_at_once_see_each_confirmed_row_once(collector, count):
    collectors, confirmed = [collector() for _ in range(3)], []

    def work(number):
        own, rng = collectors[number], random.Random(number)
        for n in range(number, 90, 3):
            own.write(row(n, run=n % 3 + n // 9 * 3))
            confirmed.append(n)
            known, found = set(confirmed), own.values()
            assert len(found) == len(set(found))
            assert known <= set(found)
            own.compact(rng.sample(bundles := own.bundles(), min(len(bundles), 3)))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    collectors[0].compact()
    collectors[1].sweep()
    assert (collectors[2].kinds(), collectors[2].values(), count("blocks")) == (["block"], list(range(90)), 1)
