"""What every store promises. Each test runs on both, against the same expected values."""

import math
import random
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pyarrow as pa
import pytest

from pbtwist.core.batches import Batch
from pbtwist.core.rows import ARRIVED, KINDS, LATEST_TIME, SOURCE, SYSTEM_COLUMNS, TIME, Column, TableName
from pbtwist.stores.contract import Scan, WriteSummary
from testbed.collector import wait_for
from tests.stores.support import HOUR, NAME, NOON, TABLE, N, make_rows, now

EXTREMES = {
    "string": ["", "null", "NaN", 'a"b\\c', "'; DROP TABLE x; --", "\x00\n\r\x1b", "é€😀\u2028", "a\\xae", "],["],
    "bytes": [b"", b"\x00", bytes(range(256)), b"\x9e\xe9\x65"],  # the last is "null" in base64
    "bool": [True, False],
    "int": [0, -1, -(2**63), 2**63 - 1],
    "uint": [0, 2**53 + 1, 2**63, 2**64 - 1],
    "double": [0.0, -0.0, math.nan, math.inf, -math.inf, 5e-324, 1.7976931348623157e308, 0.1, 1e22],
    "decimal": [Decimal(text) for text in ("0E-9", "1E-9", "-315576000000.999999999", "1.500000000")],
}


def same(found, expected):
    """Unlike `==`, this tells 0.0 from -0.0 and takes a NaN for itself."""
    assert list(map(repr, found)) == list(map(repr, expected))


def test_a_new_store_is_empty(store):
    store.write()
    assert store.tables() == []
    assert store.span(TABLE) is None
    assert store.read(N) == []
    store.drop(TABLE)


def test_every_kind_of_value_comes_back_exactly(store):
    for kind in KINDS:
        scalars = EXTREMES[kind.removesuffix("[]")]
        values = [None, *scalars] if kind in EXTREMES else [scalars, None, [], scalars[::-1]]
        column, table = Column(f"K{kind}.v", kind), TableName(f"K{kind}", f"K{kind}")
        batch = list(KINDS).index(kind) * 100
        alone = [make_rows({column: [value] * 3}, batch + n, table=table) for n, value in enumerate(values, 2)]
        store.write(make_rows({column: values}, batch + 1, table=table), *alone)
        same(store.read(column, table=table), values + [value for value in values for _ in range(3)])


def test_runs_of_equal_values_come_back_exactly(store):
    rng = random.Random(1)
    columns = {}
    for kind in KINDS:
        scalars = EXTREMES[kind.removesuffix("[]")]
        values = [None, *scalars] if kind in EXTREMES else [None, [], scalars]
        runs = [[value] * rng.choice([1, 2, 9, 300]) for value in rng.choices(values, k=400)]
        columns[Column(f"M.{kind}", kind)] = [value for run in runs for value in run][:3000]
    columns[Column("M.zeros", "double")] = [0.0] * 1000 + [-0.0] * 1000 + [0.0] * 1000
    store.write(make_rows(columns))
    same(store.read(*columns), zip(*columns.values(), strict=True))


def test_system_columns_come_back(store):
    rows = make_rows({SOURCE: ["::1", "10.0.0.2"], TIME: [1, LATEST_TIME]}, run=2**48 - 1, batch=2**40 - 1)
    store.write(rows)
    assert store.read(*SYSTEM_COLUMNS) == list(zip(*(rows.columns[c].to_pylist() for c in SYSTEM_COLUMNS), strict=True))
    assert store.columns() == SYSTEM_COLUMNS
    assert store.span(TABLE) == (1, LATEST_TIME)


def test_rows_with_equal_tags_and_time_are_all_kept(store):
    alike = {TIME: [NOON] * 300, NAME: ["a"] * 300}
    store.write(make_rows(alike), make_rows(alike, batch=2), make_rows(alike, run=8))
    assert store.read(NAME) == ["a"] * 900


def test_dictionary_arrays_are_taken(store):
    names = pa.DictionaryArray.from_arrays(pa.array([2, 0, 1, None], pa.int32()), ["a", None, "c", "unused"])
    store.write(make_rows({NAME: names}))
    assert store.read(NAME) == ["c", "a", None, None]


def test_columns_are_added_as_they_appear_and_keep_each_type(store):
    changed, unknown = Column("M.n", "double"), Column("M.never", "string[]")
    store.write(make_rows({N: [1]}))
    store.write(make_rows({NAME: ["a"], changed: [0.5]}, batch=2), make_rows({N: [3]}, batch=2, first=1))
    assert store.read(N, changed, NAME, unknown) == [
        (1, None, None, None),
        (None, 0.5, "a", None),
        (3, None, None, None),
    ]
    assert store.columns()[:5] == SYSTEM_COLUMNS
    assert sorted(store.columns()[5:]) == sorted([N, changed, NAME])


def test_columns_are_listed_in_the_order_of_their_schema(store):
    columns = [Column(f"M.{name}", "int") for name in "zam"]
    store.write(make_rows({column: [1] for column in columns}))
    assert store.columns() == (*SYSTEM_COLUMNS, *columns)


def test_names_are_exact(store):
    long = "M." + "x" * 2000
    columns = [Column(name, "int") for name in ("M.rx", "M.RX", "M.select", long, long + "y", "M.M.rx")]
    other = TableName("m", "m")
    store.write(make_rows({column: [n] for n, column in enumerate(columns)}), make_rows({columns[0]: [9]}, table=other))
    assert store.read(*columns) == [(0, 1, 2, 3, 4, 5)]
    assert store.read(*columns[:2], table=other) == [(9, None)]
    assert sorted(table.name for table in store.tables()) == [TABLE, other]


def test_flags_describe_the_newest_rows(store):
    key, counter = N._replace(tag=True, series=True), N._replace(counter=True)
    for batch, column in enumerate([N, key, counter, N]):
        store.write(make_rows({column: [1]}, batch))
        assert store.columns()[5:] == (column,)
    store.write(make_rows({key: [1]}, 10), make_rows({counter: [1]}, 11))
    assert store.columns()[5:] == (counter,)


def test_the_time_range_is_exact_and_includes_both_ends(store):
    times = [1, NOON - 1, NOON, NOON + 1, NOON + HOUR - 1, NOON + HOUR, NOON + 48 * HOUR]
    store.write(make_rows({TIME: times, N: range(7)}))
    for start in [0, *times]:
        for end in [*times, LATEST_TIME]:
            assert store.read(N, start=start, end=end) == [n for n, t in enumerate(times) if start <= t <= end]
    assert store.span(TABLE) == (1, times[-1])


def test_a_scan_may_ask_for_one_column_twice(store):
    store.write(make_rows({N: [4, 5]}))
    assert store.read(N, TIME, N, start=NOON + 1) == [(5, NOON + 1, 5)]


def test_a_hint_never_hides_a_wanted_row(store):
    tags = {
        NAME: ["", "a", "a=b", "é" * 300, "x" * 100_000],
        Column("M.q", "uint", tag=True): [0, 1, 2**64 - 1],
        Column("M.up", "bool", tag=True): [True, False],
        Column("M.d", "double", tag=True): [0.0, -0.0, 1.5],
        Column("M.addr", "bytes", tag=True): [b"\0", b"\xff"],
        SOURCE: ["10.0.0.1", "::1"],
    }
    rng = random.Random(1)
    data = {column: rng.choices(values, k=300) for column, values in tags.items()}
    store.write(make_rows(data | {N: range(300)}))
    for _ in range(25):
        hints = [
            {column: rng.choice(tags[column]) for column in rng.sample(list(tags), rng.randint(1, 5))}
            for _ in range(rng.choice([1, 1, 2, 3, 40]))
        ]
        wanted = {n for n in range(300) if any(all(data[c][n] == v for c, v in hint.items()) for hint in hints)}
        found = store.read(N, tags=hints)
        assert len(found) == len(set(found))
        assert wanted <= set(found)


def test_a_hint_finds_rows_from_before_the_field_was_a_key(store):
    key = N._replace(tag=True, series=True)
    store.write(make_rows({N: [5]}))
    store.write(make_rows({key: [5]}, batch=2))
    assert store.read(key, tags=[{key: 5}]) == [5, 5]


def batches_of(count, size=700):
    return [
        make_rows({NAME: [f"r{n % 13}" for n in range(size)], N: range(b * size, (b + 1) * size)}, batch=b + 1)
        for b in range(count)
    ]


def test_a_replay_adds_nothing_however_it_groups_the_batches(open_store):
    batches = batches_of(5)
    store = open_store()
    store.write(*batches[:3])
    store.write(*batches[:3])
    store.close()
    store = open_store()
    store.write(*batches[:2])
    store.write(*batches[2:])
    assert store.read(N) == list(range(3500))


def test_a_batch_that_is_cut_between_calls_is_replayed_in_the_same_pieces(open_store):
    pieces = [make_rows({N: range(first, first + 400)}, first=first) for first in (0, 400, 800)]
    store = open_store()
    for piece in pieces[:2]:
        store.write(piece)
    store.close()
    store = open_store()
    for piece in pieces:
        store.write(piece)
    assert store.read(N) == list(range(1200))


def test_a_retracted_write_is_kept_whole_or_can_be_written_in_other_pieces(store, request):
    def piece(start, stop):
        numbers = range(start, stop)
        return make_rows(
            {NAME: [f"r{n % 9}" for n in numbers], N: numbers, ARRIVED: [then] * len(numbers)}, first=start
        )

    def summary(rows):
        return WriteSummary.of([rows], [Batch("", None, run=7, start=int(rows.positions["message"][0]))])

    then = now()
    store.write(make_rows({N: [9999]}, run=8), piece(0, 1000))
    assert not store.retract(summary(piece(1000, 3000)))
    store.write(piece(1000, 3000))
    kept = store.retract(summary(piece(1000, 3000)))
    assert kept == ("embedded" in request.node.name)
    if not kept:
        assert store.read(N) == [*range(1000), 9999]
        for start in range(1000, 3000, 100):
            store.write(piece(start, start + 100))
    assert store.read(N) == [*range(3000), 9999]


def test_rows_go_by_their_positions_and_never_by_their_ids(open_store):
    """A retried message brings an old id to a new position."""
    late = make_rows({N: [1, 2]}, batch=1)._replace(positions=make_rows({N: [1, 2]}, batch=9).positions)
    store = open_store()
    store.write(make_rows({N: [3]}, batch=5))
    store.write(late)
    store.close()
    (store := open_store()).write(late)
    assert store.read(N) == [1, 2, 3]


def test_a_dropped_table_is_gone_and_can_be_written_again(store):
    other = TableName("M", "M.q")
    store.write(make_rows({N: [1, 2], TIME: [NOON, NOON + 9]}), make_rows({N: [3]}, table=other))
    store.drop(TABLE)
    assert ([table.name for table in store.tables()], store.read(N), store.span(TABLE)) == ([other], [], None)
    store.write(make_rows({NAME: ["new"], TIME: [NOON + 5]}, batch=2))
    assert store.read(NAME, N, tags=[{NAME: "new"}]) == [("new", None)]
    assert (store.columns(), store.span(TABLE)) == ((*SYSTEM_COLUMNS, NAME), (NOON + 5, NOON + 5))
    assert store.read(N, table=other) == [3]


def test_retention_counts_from_arrival_whatever_the_time_says(open_store):
    store = open_store(retention=20)
    years_ahead = now() + 25 * 366 * 24 * HOUR
    store.write(
        make_rows({N: [0, 1, 2, 3], TIME: [1, years_ahead, now(), now()], ARRIVED: [now()] * 3 + [now() - 2 * HOUR]})
    )
    wait_for(lambda: store.read(N) == [0, 1, 2], lambda: f"the old row to go: {store.read(N)}")


def test_names_expire_with_their_rows_and_come_back_with_new_ones(open_store):
    store = open_store(retention=1.5)
    store.write(make_rows({NAME: ["a"]}))
    assert store.read(NAME) == ["a"]
    wait_for(lambda: not store.tables(), "the table to expire")
    assert (store.read(NAME), store.span(TABLE)) == ([], None)
    store.write(make_rows({NAME: ["a"]}, batch=2))
    assert store.read(NAME, tags=[{NAME: "a"}]) == ["a"]
    assert store.columns() == (*SYSTEM_COLUMNS, NAME)


def test_values_as_large_as_a_message_are_stored(store):
    text, blob, numbers = "\x01é" * 2_700_000, random.Random(1).randbytes(8_000_000), [0] * 2_000_000
    columns = {
        NAME: ["a", text, "c"],
        Column("M.b", "bytes"): [blob, None, b""],
        Column("M.l", "uint[]"): [[], [], numbers],
    }
    store.write(make_rows(columns))
    assert store.read(*columns) == list(zip(*columns.values(), strict=True))


def test_a_large_table_streams_in_batches_and_a_scan_can_be_abandoned(store):
    store.write(*(make_rows({N: range(100_000)}, batch) for batch in range(6)))
    scan = Scan(TABLE, [N])
    sizes = [len(batch) for batch in store.scan(scan) if batch.schema == scan.schema]
    assert sum(sizes) == 600_000
    assert max(sizes) < 300_000
    for _ in range(20):
        batches = store.scan(scan)
        next(batches)
        batches.close()
    store.drop(TABLE)
    assert store.tables() == []


def test_scans_run_beside_writes_and_see_all_that_was_confirmed(store):
    confirmed, batches = [0], batches_of(20)

    def watch():
        while (known := confirmed[0]) < len(batches):
            found = store.read(N)
            assert found[: known * 700] == list(range(known * 700))
            assert len(found) == len(set(found))
            time.sleep(0.01)

    with ThreadPoolExecutor(3) as pool:
        watchers = [pool.submit(watch) for _ in range(3)]
        try:
            for batch in batches:
                store.write(batch)
                confirmed[0] += 1
        finally:
            confirmed[0] = len(batches)
    for watcher in watchers:
        watcher.result()


@pytest.mark.parametrize("seed", range(3))
def test_random_writes_replays_and_scans_agree_with_a_list(store, seed):
    rng = random.Random(seed)
    columns = [Column(f"M.{kind}", kind, tag=kind in ("string", "int")) for kind in KINDS]

    def value(kind):
        scalars = EXTREMES[kind.removesuffix("[]")]
        return rng.choice([None, rng.choice(scalars) if kind in EXTREMES else rng.choices(scalars, k=rng.randrange(3))])

    model, unconfirmed = [], []
    for batch in range(1, 12):
        first, arrived = 0, now()
        for _ in range(rng.randint(1, 3)):
            count = rng.choice([1, 2, 40, 400])
            data = {column: [value(column.kind) for _ in range(count)] for column in rng.sample(columns, 5)}
            data |= {TIME: [NOON + rng.randrange(3 * HOUR) for _ in range(count)], ARRIVED: [arrived] * count}
            unconfirmed.append(make_rows(data, batch, first=first))
            model += [dict(zip(data, row, strict=True)) for row in zip(*data.values(), strict=True)]
            first += count
        store.write(*unconfirmed)
        if rng.random() < 0.5:
            unconfirmed = []
    for _ in range(6):
        start, end = sorted(NOON + rng.randrange(-HOUR, 4 * HOUR) for _ in range(2))
        chosen = rng.sample(columns, 6)
        expected = [tuple(map(row.get, chosen)) for row in model if start <= row[TIME] <= end]
        same(store.read(*chosen, start=start, end=end), expected)
    assert store.span(TABLE) == (min(row[TIME] for row in model), max(row[TIME] for row in model))
