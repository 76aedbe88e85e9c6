"""These fail if DuckDB changes the words that the engine depends on. test_limits.py covers running out of memory."""

import duckdb
import pyarrow as pa
import pytest

from pbtwist.query.engine import _explained
from pbtwist.query.errors import QueryError


@pytest.mark.parametrize(
    "failing",
    [
        "regexp_full_match('a', '(' || n)::INT",
        "(n::HUGEINT << 100) * (n::HUGEINT << 100)",
        "('x' || n)::INT",
    ],
    ids=["invalid input", "out of range", "conversion"],
)
@pytest.mark.parametrize("first_bad_row", [1, 3_000_000], ids=["at once", "in mid-stream"])
def test_a_bad_value_is_the_querys_fault(failing, first_bad_row):
    sql = f"SELECT CASE WHEN n >= {first_bad_row} THEN {failing} END FROM range(4_000_000) AS numbers(n)"
    with duckdb.connect() as db, pytest.raises((duckdb.Error, pa.ArrowException, OSError)) as raised:
        for _ in db.sql(sql).to_arrow_reader(100_000):
            pass
    assert type(_explained(raised.value)) is QueryError
