"""The cuts and the text, without a server."""

import json
import math
import random
from collections import Counter

from pbtwist.core.rows import ARRIVED, SOURCE, TIME, Column, TableName
from pbtwist.stores.cassandra.segments import MAX_BYTES, MAX_ROWS, PARTITION_BYTES, SLOT, BatchRange, Partition, cut
from tests.stores.support import HOUR, NAME, NOON, TABLE, N, make_rows


def test_a_segment_is_valid_json_that_a_person_can_read():
    columns = {
        NAME: ["b", "a"],
        Column("M.q.d", "double[]"): [[math.nan], [-math.inf]],
        Column("M.q.x", "int"): [None] * 2,
    }
    (segment,) = cut([make_rows(columns, table=TableName("M", "M.q"))])
    data = json.loads(segment.text, parse_constant=lambda word: 1 / 0)
    assert {key: values for key, values in data.items() if not key.startswith("_")} == {
        "T:int": [NOON + 1, NOON],
        "Source:string": ["10.0.0.1"],
        "M.name:string": ["a", "b"],
        ".d:double[]": [["-Infinity"], ["NaN"]],
    }
    assert segment.terms == {"Source=10.0.0.1", "M.name=a", "M.name=b"}


def test_runs_are_written_once():
    (segment,) = cut([make_rows({NAME: ["a", "b"] * 5, N: [None, 4] * 5})])
    assert '".name:string":["a","b"],".name:string*":[5,5]' in segment.text
    assert '".n:uint":[null,4],".n:uint*":[5,5]' in segment.text


def test_segments_are_bounded_by_rows_and_by_bytes():
    assert [segment.rows for segment in cut([make_rows({N: range(2 * MAX_ROWS + 88)})])] == [MAX_ROWS, MAX_ROWS, 88]
    for column, values in [
        (NAME, [f"{n:01000}" for n in range(200)]),
        (Column("M.l", "string[]"), [[f"{n:0100}"] * 10 for n in range(200)]),
    ]:
        lengths = [len(segment.text) for segment in cut([make_rows({column: values})])]
        assert MAX_BYTES * 0.9 < max(lengths) < MAX_BYTES * 1.1


def test_the_segments_of_a_batch_do_not_depend_on_what_is_written_with_it():
    rng = random.Random(1)
    columns = [NAME, Column("M.other", "string", tag=True), Column("M.text", "string")]

    def part(batch, first):
        count = rng.choice([1, 50, 900])
        data = {c: [rng.choice("abc") * rng.randrange(300) for _ in range(count)] for c in rng.sample(columns, 2)}
        data[SOURCE] = rng.choices(["::1", "::2"], k=count)
        data[TIME] = [NOON + rng.randrange(2 * HOUR) for _ in range(count)]
        return make_rows(data, batch, first=first)

    batches = [[part(batch, first) for first in range(0, rng.randint(1, 3000), 1000)] for batch in range(15)]
    apart = [segment for parts in batches for segment in cut(parts)]
    assert list(cut([each for parts in batches for each in parts])) == apart


def test_a_partition_is_bounded_at_any_load():
    for size in (1, 8192, 8193, 100_000, 2 << 20, 30 << 20):
        sharing = Counter(BatchRange.around(1, batch, size) for batch in range(20_000))
        assert max(sharing.values()) * size <= PARTITION_BYTES
        assert all(Partition.of(TABLE, 0, batches, NOON).batches == batches for batches in list(sharing)[:3])


def test_a_partition_closes_with_its_slot_of_arrival_time():
    segments = cut([make_rows({ARRIVED: [NOON, NOON + SLOT - 1, NOON + SLOT]})])
    assert [segment.partition.closes for segment in segments] == [NOON + SLOT, NOON + SLOT, NOON + 2 * SLOT]
    of_format_1 = Partition(TABLE, 0, "00000000000a-32-63")
    assert (of_format_1.batches, of_format_1.closes) == ((10, 32, 63), 0)


def test_names_count_toward_a_partitions_size():
    wide = make_rows({Column(f"M.{n:080}", "int"): [0] for n in range(200)} | {ARRIVED: [1]})
    (segment,) = cut([wide])
    _, first, last = segment.partition.batches
    assert (last - first + 1) * len(segment.text) <= PARTITION_BYTES
