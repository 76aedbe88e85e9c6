"""A statement can read no file, write nothing, load nothing, change no setting and outlast no limit."""

import threading

import pyarrow as pa
import pytest

from pbtwist.query.engine import Job, Limits
from pbtwist.query.errors import QueryError, QueryTooLarge, TooSlow
from pbtwist.query.isolation.children import ChildError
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


@pytest.fixture
def ask(tmp_path):
    (tmp_path / "secret.csv").write_text("word\nhidden\n")
    lookups = {"known": Lookup(pa.table({"n": [1]}))}
    return Asker(tmp_path, table("t", [row(1, {column("n"): 1})]), lookups=lookups)


def state(ask):
    """Return all that the next query could find in the database."""
    listings = ("tables() WHERE NOT internal", "views() WHERE NOT internal", "variables()", "databases()")
    settings = (
        "SELECT name, value FROM duckdb_settings() WHERE name NOT LIKE '%temp_dir%' AND name NOT LIKE 'allowed_dir%'"
    )
    with ask.child() as db:
        return db, [db.rows(f"SELECT count(*) FROM duckdb_{each}") for each in listings], db.rows(settings)


def test_a_statement_can_only_ask(ask, tmp_path):
    ask("SELECT 1")
    before = state(ask)
    for text in READING + WRITING + INSIDE:
        with pytest.raises(QueryError) as raised:
            ask(text.format(tmp_path))
        assert "hidden" not in str(raised.value), text
    assert state(ask) == before
    assert [path.name for path in tmp_path.iterdir()] == ["secret.csv"]


def test_the_database_itself_refuses_files_and_settings(ask, tmp_path):
    """This is the second defence, for a statement that got past the first."""
    for text in READING + WRITING:
        with pytest.raises(ChildError, match=r"disabled|locked|not exist|ircular"), ask.child() as db:
            db.rows(text.format(tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == ["secret.csv"]


def test_a_statement_leaves_nothing_in_the_database_that_the_next_one_uses(ask):
    ask("SELECT 1")
    before = state(ask)
    assert ask("WITH x AS MATERIALIZED (FROM t) SELECT count(*) AS n FROM x JOIN known USING (n)") == [{"n": 1}]
    assert state(ask) == before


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
    with pytest.raises(QueryError, match="at most 64 times"):
        ask(" UNION ALL ".join(["FROM known"] * 65))
    for text in (
        "SELECT " + "abs(" * 600 + "1" + ")" * 600,
        "SELECT " + "(SELECT " * 60 + "1+" * 20 + f"[{'1,' * 9000}1]" + ")" * 60,
    ):
        with pytest.raises(QueryError, match=r"nested too deeply|depth limit"):
            ask(text)


def test_a_store_that_fails_midway_gives_no_partial_answer(tmp_path):
    with pytest.raises(StoreAway, match="it went"):
        Asker(tmp_path, Counting(3, StoreAway("it went")))("SELECT sum(n) FROM M")
