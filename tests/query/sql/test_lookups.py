"""Lookup files, as spreadsheets save them."""

from datetime import UTC, date, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pbtwist.core.errors import SetupError
from pbtwist.query.errors import Gone
from pbtwist.query.sql.lookups import read_lookups
from tests.query.sql.support import Asker, column, table
from tests.query.support import row

PLAIN = 'id,customer,mbps,price\n007,"Müller, Söhne",10000,1.5\n12,"Two\nlines",,20\n'
ROWS = [
    {"id": "007", "customer": "Müller, Söhne", "mbps": 10000, "price": 1.5},
    {"id": "12", "customer": "Two\nlines", "mbps": None, "price": 20},
]
SEMICOLONS = 'id;customer;mbps;price\r\n007;Müller, Söhne;10.000;1,50\r\n12;"Two\nlines";;20\r\n'
SAVED = {
    "plain": PLAIN.encode(),
    "Excel's CSV UTF-8": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "Excel's CSV": PLAIN.encode("cp1252"),
    "an old Mac's": PLAIN.replace("\n", "\r").encode(),
    "a German Excel's": SEMICOLONS.encode("cp1252"),
    "with a declared delimiter": f"sep=;\r\n{SEMICOLONS}".encode(),
    "Excel's Unicode Text": SEMICOLONS.replace(";", "\t").replace("10.000", "10000").encode("utf-16"),
    "with empty cells around it": f"\n,,,\n{PLAIN.replace('5', '5,,')},,,,,\n\n  \n".encode(),
    "formatted": PLAIN.replace("10000", '"10,000"').replace("1.5", "1.50").encode(),
    "typed by hand": 'id, customer , mbps,price \n 007, "Müller, Söhne", 10000 ,1.5\n12,"Two\nlines", ,20'.encode(),
    "all quoted": b'"id","customer","mbps","price"\n'
    + '"007","Müller, Söhne","10000","1.5"\n"12","Two\nlines","","20"'.encode(),
    "by pandas": f",{PLAIN.replace('007', '0,007').replace('12', '1,12')}".encode(),
}


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "file").write_bytes(data)
        return read_lookups({"Inventory": tmp_path / "file"})

    return read


@pytest.mark.parametrize("way", SAVED)
def test_each_way_of_saving_gives_the_same_table(read, way):
    assert read(SAVED[way])["inventory"].values.to_pylist() == ROWS


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["10.100.200.254", "192.168.100.101"], None),
        (["89440000000000000001", "1"], None),
        (["1E5", "2E3"], None),
        (["+4412", "+4413"], None),
        (["07/05/2026", "01/06/2026"], None),
        (["17/05/2026", "01/06/2026"], [date(2026, 5, 17), date(2026, 6, 1)]),
        (["5/17/2026", "#N/A", "1/6/2026"], [date(2026, 5, 17), None, date(2026, 1, 6)]),
        (["17 May 2026"], [date(2026, 5, 17)]),
        (["10\u00a0000", "#DIV/0!", "n/a"], [10000, None, None]),
        (["NA", "EU"], None),
        (["2026-02-30", "2026-02-28"], None),
        (["NA", "null"], None),
        (["1E+11", "-0.5"], [1e11, -0.5]),
        (["9007199254740993", "0"], [9007199254740993, 0]),
        (["TRUE", "false"], [True, False]),
        (["2026-05-17"], [date(2026, 5, 17)]),
        (
            ["2026-05-17 14:30", "2026-05-18"],
            [datetime(2026, 5, 17, 14, 30, tzinfo=UTC), datetime(2026, 5, 18, tzinfo=UTC)],
        ),
        (["2026-05-17T16:30:00+02:00"], [datetime(2026, 5, 17, 14, 30, tzinfo=UTC)]),
    ],
)
def test_a_column_has_a_type_only_if_nothing_is_lost(read, cells, values):
    assert read("\n".join(["x", *cells]).encode())["inventory"].values["x"].to_pylist() == (values or cells)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "it is empty"),
        (b"PK\x03\x04", "it is a workbook"),
        (b"a,A\n1,2", "two of its columns are called 'a'"),
        (b"a,b\n1,Acme, Inc.", "column 3 has no name"),
        (b'a,b\n1,"open\n2,x\n', "never closed"),
        (b"\x00\x01", "neither CSV nor Parquet"),
        (b"PAR1 cut short", "Parquet"),
    ],
)
def test_a_bad_file_is_explained(read, data, words):
    with pytest.raises(SetupError, match=f"the lookup `Inventory` from .*{words}"):
        read(data)


def test_a_key_of_digits_joins_with_a_tag_that_is_text(read, tmp_path):
    cell = column("cell", "string", tag=True)
    store = table("t", [row(1, {cell: name}) for name in ("1", "01", "1.10", "1.1", "north")])
    ask = Asker(tmp_path, store, lookups=read(b"Cell,Site Name\n1,a\n1.10,b\n"))
    for link in ("USING (cell)", "ON t.cell = inventory.cell"):
        assert ask(f'SELECT t.cell, "site name" FROM t JOIN inventory {link} ORDER BY 1') == [
            {"cell": "1", "Site Name": "a"},
            {"cell": "1.10", "Site Name": "b"},
        ]
    assert ask("SELECT count(*) AS n FROM inventory") == [{"n": 2}]
    with pytest.raises(Gone, match='\\[lookups\\]:\n  "inventory"'):
        ask("FROM inventry")


def test_parquet_keeps_its_types_and_a_lookup_hides_a_table(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "file")
    ask = Asker(tmp_path, table("t", [row(1, {})]), lookups=read_lookups({"t": tmp_path / "file"}))
    assert ask("FROM t LIMIT 1") == ROWS[:1]
    assert ask('SELECT count(*) AS n FROM "M.t"') == [{"n": 1}]
