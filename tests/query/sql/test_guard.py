"""A statement can read no file, write nothing, load nothing, change no setting and outlast no limit."""

import threading

import duckdb
import pyarrow as pa
import pytest

from pbtwist.query.engine import Job, Limits
from pbtwist.query.errors import QueryError, QueryTooLarge, TooSlow
from pbtwist.query.sql.lookups import Lookup
from pbtwist.stores.contract import StoreAway
from tests.query.sql.support import Asker, column, table
from tests.query.support import row
from tests.query.test_limits import Counting

READING = [
    "FROM '{}/secret.csv'",
    "FROM read_csv('{}/secret.csv')",
    "FROM read_text('{}/secret.csv')",
    "FROM glob('{}/*')",
    "SELECT (FROM read_text('{}/secret.csv') SELECT content)",
    "DESCRIBE FROM read_csv('{}/secret.csv')",
    "FROM query('FROM read_csv(''{}/secret.csv'')')",
    "FROM query_table('{}/secret.csv')",
    'WITH "{0}/secret.csv" AS (FROM "{0}/secret.csv") FROM "{0}/secret.csv"',
    'WITH RECURSIVE "{0}/secret.csv" AS (FROM "{0}/secret.csv" UNION SELECT 1) FROM "{0}/secret.csv"',
]
WRITING = [
    "COPY (SELECT 1) TO '{}/written.csv'",
    "ATTACH '{}/written.db'",
    "EXPORT DATABASE '{}/written'",
    "SELECT 1; COPY (SELECT 1) TO '{}/written.csv'",
    "INSTALL '{}/mock.duckdb_extension'",
    "LOAD '{}/mock.duckdb_extension'",
    "SET GLOBAL memory_limit = '1TB'",
    "SET enable_external_access = true",
    "SET GLOBAL TimeZone = 'Asia/Tokyo'",
    "RESET lock_configuration",
    "PRAGMA threads = 64",
]
INSIDE = [
    "CREATE TABLE kept AS SELECT 1",
    "CREATE MACRO kept() AS 1",
    "DELETE FROM t",
    "WITH gone AS (DELETE FROM t RETURNING *) FROM gone",
    "SET VARIABLE kept = 1",
    "SET max_temp_directory_size = '1TB'",
    "EXPLAIN ANALYZE SELECT 1",
    "CALL enable_logging()",
    "FROM enable_logging()",
    "FROM range(1), enable_profiling()",
    "SELECT json_serialize_plan('FROM enable_logging()')",
    "SELECT write_log('kept'), setseed(0.5)",
    "SELECT current_setting('temp_directory')",
    "SELECT name.current_setting() FROM (SELECT 'temp_directory' AS name)",
    "SELECT system.main.current_setting('temp_directory')",
    "SELECT pg_sleep(1)",
    "FROM duckdb_settings()",
    "FROM pg_catalog.pg_settings",
    "WITH pg_settings AS (FROM pg_settings) FROM pg_settings",
    "FROM (WITH pg_settings AS (SELECT 1) SELECT 1), pg_settings",
    "SELECT 1 UNION SELECT 2 LIMIT (SELECT count(*) FROM pg_settings)",
    "VALUES ((SELECT count(*) FROM pg_settings))",
    "FROM t PIVOT (sum(n) FOR n IN (SELECT name FROM pg_settings))",
    "SHOW TABLES",
    "SELECT $1",
    "SELECT 1\0; SELECT 2",
]
HUGE_VALUES = [
    "SELECT repeat('x', 2_000_000)",
    "SELECT range(2_000_000)",
    "SELECT lpad('x', 2_000_000, 'y')",
    "SELECT rpad('x', n::INT, 'y') FROM t",
    "SELECT printf('%2000000d', 1)",
    "SELECT format('{{:>{{}}}}', 1, 2_000_000)",
    "SELECT list_reduce(['a', 'b'], lambda a, b: a || a)",
]


@pytest.fixture
def ask(tmp_path):
    (tmp_path / "secret.csv").write_text("word\nhidden\n")
    lookups = {"known": Lookup(pa.table({"n": [1]}))}
    return Asker(tmp_path, table("t", [row(1, {column("n"): 1})]), lookups=lookups)


def state(ask):
    """Return all that the next query could find in the database."""
    ((db, _),) = ask.engine._idle
    listings = ("tables() WHERE NOT internal", "views() WHERE NOT internal", "variables()", "databases()")
    found = [db.cursor().execute(f"SELECT count(*) FROM duckdb_{each}").fetchall() for each in listings]
    settings = (
        "SELECT name, value FROM duckdb_settings() WHERE name NOT LIKE '%temp_dir%' AND name NOT LIKE 'allowed_dir%'"
    )
    return found, db.cursor().execute(settings).fetchall()


def test_a_statement_can_only_ask(ask, tmp_path):
    ask("SELECT 1")
    before = state(ask)
    for text in READING + WRITING + INSIDE + HUGE_VALUES:
        with pytest.raises(QueryError) as raised:
            ask(text.format(tmp_path))
        assert "hidden" not in str(raised.value), text
    assert ask("SELECT lpad(n::VARCHAR, 3, '0') AS a, printf('%5.1f', n / 2) AS b FROM t") == [
        {"a": "001", "b": "  0.5"}
    ]
    assert state(ask) == before
    assert [path.name for path in tmp_path.iterdir()] == ["secret.csv"]


def test_the_database_itself_refuses_files_and_settings(ask, tmp_path):
    """This is the second defence, for a statement that got past the first."""
    ask("SELECT 1")
    ((db, _),) = ask.engine._idle
    for text in READING + WRITING:
        with pytest.raises(duckdb.Error, match=r"disabled|locked|not exist|ircular"), db.cursor() as cursor:
            cursor.execute(text.format(tmp_path)).fetchall()
    assert [path.name for path in tmp_path.iterdir()] == ["secret.csv"]


def test_a_statement_leaves_nothing_in_the_database_that_the_next_one_uses(ask):
    ask("SELECT 1")
    before, database = state(ask), ask.engine._idle[0][0]
    assert ask("WITH x AS MATERIALIZED (FROM t) SELECT count(*) AS n FROM x JOIN known USING (n)") == [{"n": 1}]
    assert (state(ask), ask.engine._idle[0][0]) == (before, database)


@pytest.mark.parametrize(
    "text",
    [
        "SELECT sum(n) FROM M",
        "SELECT sum(a.range * b.range) FROM range(1_000_000) a, range(1_000_000) b",
        "WITH RECURSIVE r(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM r) SELECT max(i) FROM r",
    ],
)
def test_another_thread_can_stop_a_statement(tmp_path, text):
    store, job = Counting(), Job()
    threading.Timer(0.1, job.stop, [TooSlow("enough")]).start()
    with pytest.raises(TooSlow):
        Asker(tmp_path, store).raw(text, job=job)
    assert store.open == 0


@pytest.mark.parametrize(
    ("text", "style", "limits", "words"),
    [
        ("SELECT n FROM M", "json", Limits(rows=1000), "more than 1,000 rows"),
        ("SELECT n FROM M", "arrow", Limits(rows=1000), "more than 1,000 rows"),
        ("FROM range(10_000_000_000)", "csv", Limits(disk=100_000), "100,000 bytes of disk"),
        ("SELECT len(list(n)) FROM M", "json", Limits(memory=64_000_000), "query_memory"),
        ("SELECT n FROM M ORDER BY -n", "json", Limits(memory=64_000_000, disk=1_000_000), "query_memory"),
    ],
)
def test_an_endless_statement_meets_a_limit(tmp_path, text, style, limits, words):
    store = Counting()
    with pytest.raises(QueryTooLarge, match=words):
        Asker(tmp_path, store, limits=limits).raw(text, style)
    assert store.open == 0
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_the_statement_itself_is_bounded(ask):
    with pytest.raises(QueryError, match="at most 16 times"):
        ask(" UNION ALL ".join(["FROM t"] * 17))
    with pytest.raises(QueryError, match="at most 100,000 characters"):
        ask("SELECT 1" + " " * 100_000)
    doubling = (
        "SELECT n AS a0, " + ", ".join(f"a{n} + a{n} AS a{n + 1}" for n in range(16)) + " FROM t",
        "WITH c0 AS (FROM t), "
        + ", ".join(f"c{n + 1} AS (FROM c{n} UNION FROM c{n})" for n in range(16))
        + " FROM c16",
        "SELECT " + "nullif(" * 16 + "n" + ", 2)" * 16 + " FROM t",
    )
    for text in doubling:
        with pytest.raises(QueryError, match="over 50,000 parts"):
            ask(text)
    with pytest.raises(QueryError, match="64 grouping sets"):
        ask("SELECT 1 FROM t GROUP BY CUBE (n, n + 1, n + 2, n + 3, n + 4, n + 5, n + 6)")
    with pytest.raises(QueryError, match="100 levels"):
        ask(f"SELECT '{'é' * 200}', " + "(" * 101)
    assert ask(f"SELECT len('é{'(' * 200}') AS n") == [{"n": 201}]


def test_a_store_that_fails_midway_gives_no_partial_answer(tmp_path):
    with pytest.raises(StoreAway, match="it went"):
        Asker(tmp_path, Counting(3, StoreAway("it went")))("SELECT sum(n) FROM M")
