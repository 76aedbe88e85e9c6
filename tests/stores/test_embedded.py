"""What is particular to the embedded store: rows that move between DuckDB and files, and what a crash leaves."""

import random
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pbtwist.core import ids
from pbtwist.core.errors import SetupError
from pbtwist.core.rows import ARRIVED, ID_HIGH, ID_LOW, SOURCE, TIME, Column, Rows, TableName
from pbtwist.stores.contract import Scan, StoreAway
from pbtwist.stores.embedded import recent
from pbtwist.stores.embedded.writing import EmbeddedDatabase
from testbed.stores import make_store, scanned
from tests.stores.support import positions

NAME, OTHER = TableName("M", "M"), TableName("M", "M.other")
TAG = Column("M.tag", "string", tag=True)
BULK = recent.BULK_ROWS


def rows(batch, count, name=NAME, tag="t"):
    """Each row's `T` is its batch's number, in millions, plus its place. It arrived at that time."""
    high, low = ids.message_ids(1, batch << ids.PLACE_BITS, count).T
    times = pa.array(np.arange(count) + batch * 10**6)
    inherited = pa.DictionaryArray.from_arrays(np.arange(count) % 2, pa.array([tag, None]))
    columns = {
        TIME: times,
        SOURCE: pa.repeat("a", count),
        ARRIVED: times,
        ID_HIGH: pa.array(high),
        ID_LOW: pa.array(low),
    }
    return Rows(name, columns | {TAG: inherited} if tag else columns, positions(1, batch, 0, count))


def times(store, name=NAME):
    return sorted(time for batch in scanned(store, Scan(name, [TIME])) for time in batch.column(0).to_pylist())


def files(folder):
    return sorted(folder.glob("rows/*/*"))


@pytest.fixture
def store(tmp_path):
    yield (store := make_store(None, data_dir=tmp_path))
    store._close()


def expire(store, before):
    for name in store._change(lambda database: database.discard_expired(lambda _: before)):
        store._change(lambda database, name=name: database.trim(name, before))


@pytest.mark.parametrize("seed", range(3))
def test_rows_are_there_once_through_moves_replays_expiry_and_restarts(store, seed, monkeypatch):
    monkeypatch.setattr(recent, "MAX_PIECES", 4)
    monkeypatch.setattr(recent, "MAX_BYTES", 40_000)
    rng, expected = random.Random(seed), {NAME: [], OTHER: []}
    for batch in range(1, 30):
        parts = [rows(batch, rng.choice([1, 50, 3000, BULK]), name, rng.choice(["t", None])) for name in expected]
        for _ in range(rng.choice([1, 1, 2])):
            store._write(parts)
            if rng.random() < 0.1:
                store._close()
        before = (batch - rng.randrange(6)) * 10**6 + 20 if rng.random() < 0.2 else 0
        expire(store, before)
        for part in parts:
            kept = [time for time in expected[part.table] + part.columns[TIME].to_pylist() if time >= before]
            assert times(store, part.table) == kept
            assert store.span(part.table) == ((kept[0], kept[-1]) if kept else None)
            expected[part.table] = kept


def test_a_trickle_makes_few_files(store, tmp_path, monkeypatch):
    monkeypatch.setattr(recent, "MAX_PIECES", 2)
    for batch in range(1, 31):
        store._write([rows(batch, 1)])
    assert (len(times(store)), len(files(tmp_path))) == (30, 1)


def test_a_scan_keeps_its_files_through_a_drop(store, tmp_path):
    for batch in (1, 2):
        store._write([rows(batch, BULK)])
    scan = scanned(store, Scan(NAME, [TIME]))
    first = next(scan)
    store.drop(NAME)
    assert len(first) + sum(map(len, scan)) == 2 * BULK
    expire(store, 0)
    assert files(tmp_path) == []


def test_a_file_from_a_write_that_never_committed_is_not_read(store, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(EmbeddedDatabase, "_list", lambda *_: 1 / 0)
        with pytest.raises(StoreAway):
            store._change(lambda database: database.write([rows(1, BULK)]))
    assert len(files(tmp_path)) == 1
    assert (times(store), files(tmp_path)) == ([], [])
    store._write([rows(1, BULK)])
    assert len(times(store)) == BULK


def test_files_are_never_deleted_for_a_missing_or_older_catalogue(store, tmp_path):
    store._write([rows(1, BULK)])
    store._close()
    shutil.copy(tmp_path / "rows.duckdb", tmp_path / "backup")
    for batch in (2, 3):
        store._write([rows(batch, BULK)])
    store._close()
    (tmp_path / "rows.duckdb").unlink()
    with pytest.raises(SetupError, match="is missing; restore it"):
        make_store(None, data_dir=tmp_path)
    shutil.copy(tmp_path / "backup", tmp_path / "rows.duckdb")
    with pytest.raises(SetupError, match="newer than the catalogue"):
        make_store(None, data_dir=tmp_path)
    assert len(files(tmp_path)) == 3


def test_a_damaged_file_is_named_and_stops_no_write(store, tmp_path):
    store._write([rows(1, BULK)])
    (file,) = files(tmp_path)
    data = bytearray(file.read_bytes())
    chunk = pq.read_metadata(file).row_group(0).column(0)
    data[chunk.data_page_offset + chunk.total_compressed_size - 3] ^= 0xFF
    file.write_bytes(data)
    with pytest.raises(StoreAway, match=f"{file} is damaged"):
        times(store)
    store._write([rows(2, BULK)])
    expire(store, 10**6 + 5)
    assert sum(map(len, scanned(store, Scan(NAME, [TIME], start=2 * 10**6)))) == BULK


def test_a_scan_of_a_long_tag_comes_in_bounded_batches(store):
    store._write([rows(1, 6000, tag="x" * 20_000)])
    sizes = [(len(batch), batch.nbytes) for batch in scanned(store, Scan(NAME, [TIME, TAG]))]
    assert sum(count for count, _ in sizes) == 6000
    assert max(size for _, size in sizes) < 20e6


def test_many_tables_that_are_large_only_together(store):
    tag = random.Random(1).randbytes(50_000).hex()  # too long for LZ4 to see it repeat
    names = [TableName("M", f"M.t{number}") for number in range(100)]
    for batch in (1, 2, 3):
        store._write([rows(batch, 44, name, tag) for name in names])
    assert {len(times(store, name)) for name in names} == {132}


def test_pieces_in_lz4_are_read_beside_new_ones(store, monkeypatch):
    parts = [rows(batch, 50, NAME, "t") for batch in (1, 2)]
    with monkeypatch.context() as earlier:
        earlier.setattr(recent, "_ZSTD", pa.Codec("lz4"))
        store._write(parts[:1])
    store._write(parts[1:])
    expected = [time for part in parts for time in part.columns[TIME].to_pylist()]
    assert times(store, NAME) == expected
    store.flush(NAME)
    assert times(store, NAME) == expected
