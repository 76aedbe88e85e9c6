"""Whatever the store is spared, an answer equals that of plain DuckDB, given all the rows as ordinary tables."""

import random

import duckdb
import pyarrow as pa
import pytest

from pbtwist.query.errors import QueryError
from tests.query.sql.support import Asker, column, table
from tests.query.support import row

HOUR = 3600
START = 1_700_006_400  # This is a midnight.
NAME, QUEUE = column("name", "string", tag=True, series=True), column("queue", "uint", tag=True, series=True)
N, D = column("n", "uint"), column("d", "double")
TAG_TESTS = [
    "{}name = 'r1'",
    "{}name IN ('r0', 'r2')",
    "{}name LIKE 'r%'",
    "{}name IS NULL",
    "coalesce({}name, 'r1') <> 'r2'",
    "1 = {}queue",
    "{}queue IS NOT DISTINCT FROM 0",
    "({0}queue = 0 OR {0}name = 'r0')",
    "({0}queue IS NULL AND {0}name = 'r0' OR {0}name = 'r1')",
    "{}n % 3 = 0",
]
AGGREGATES = [
    *("count(*)", "count({}d)", "sum({}n)", "avg({}n)", "min({}n)", "max({}d)", "sum({}d)", "avg({}d)"),
    *("count(DISTINCT {}name)", "max({}name)", "sum({}n) FILTER ({}queue = 1)", "count(*) FILTER ({}name = 'r1')"),
]
OTHER_AGGREGATES = ["median({}d)", "sum({}d + 1)", "epoch(max({}T))", "count({}name)", "sum({}queue)", "wavg({}d, 2)"]
KEYS = [
    *("{}name", "{}queue", "upper({}name)", "epoch({}T::DATE)", "hour({}T)", "epoch(date_trunc('day', {}T))"),
    *(f"epoch(time_bucket(INTERVAL {width}, {{}}T))" for width in ("1 HOUR", "5 HOURS", "90 MINUTES", "1 MONTH")),
]


def make_rows(rng):
    return [
        {
            "T": START + step * 2700 + rng.choice([0, 0, 17]),
            "name": name,
            "queue": queue,
            "n": rng.choice([None, 2**64 - 1, *[rng.randrange(1000)] * 4]),
            "d": rng.choice([None, *[rng.randint(-40, 40) / 4] * 4]),
        }
        for step in range(40)
        for name in ("r0", "r1", "r2", None)
        for queue in (0, 1)
        if rng.random() < 0.7
    ]


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    folder, rng, plain, stores = tmp_path_factory.mktemp("sql"), random.Random(1), duckdb.connect(), []
    plain.execute("SET TimeZone = 'UTC'")
    for name in "ab":
        rows = make_rows(rng)
        own = [row(r["T"], {NAME: r["name"], QUEUE: r["queue"], N: r["n"], D: r["d"]}) for r in rows]
        stores.append(store := table(name, own, bundle=50))
        store.compact(folder, list(store.bundles)[:-1])
        schema = pa.schema({"T": "int64", "name": "string", "queue": "uint64", "n": "uint64", "d": "double"})
        plain.register("given", pa.Table.from_pylist(rows, schema))
        plain.execute(f"CREATE TABLE {name} AS SELECT * REPLACE (to_timestamp(T) AS T) FROM given")
    return Asker(folder, *stores), plain


def conditions(rng, prefixes, most=3):
    def moment():
        return f"to_timestamp({START + rng.randrange(41) * rng.choice([2700, HOUR])})"

    def one(prefix):
        sign = rng.choice(["<", "<=", ">", ">=", ">", ">=", "="])
        on_time = [f"{prefix}T {sign} {moment()}", f"{moment()} {sign} {prefix}T"]
        on_time.append(f"{prefix}T BETWEEN {moment()} - INTERVAL 9 HOURS AND {moment()}")
        return rng.choice(on_time) if rng.random() < 0.45 else rng.choice(TAG_TESTS).format(prefix)

    return [one(rng.choice(prefixes)) for _ in range(rng.randint(0, most))] or ["true"]


def selection(rng, prefixes):
    keys = rng.sample(KEYS, rng.randint(0, 2))
    chosen = rng.sample(AGGREGATES, rng.randint(not keys, 3)) + rng.sample(OTHER_AGGREGATES, rng.random() < 0.15)
    return ", ".join(f"{each.replace('{}', rng.choice(prefixes))} AS c{n}" for n, each in enumerate(keys + chosen))


def one_table(rng):
    return f"SELECT {selection(rng, ['', 'a.'])} FROM a WHERE {' AND '.join(conditions(rng, ['', 'a.']))} GROUP BY ALL"


def a_join(rng):
    kind = rng.choice(["", "", "LEFT", "LEFT", "RIGHT", "FULL", "SEMI", "ANTI", "ASOF", "ASOF LEFT"])
    seen = ["a."] if kind in ("SEMI", "ANTI") else ["a.", "a.", "b."]
    where, shared = conditions(rng, seen), ["name", "queue", "T"][0 if "ASOF" in kind else rng.randrange(3) :]
    if rng.random() < 0.5:
        link = f"USING ({', '.join(shared)})"
        where += [each for each in conditions(rng, [""]) if "name" in shared and "n %" not in each]
    else:
        link = "ON " + " AND ".join(
            f"a.{each} {'>=' if 'ASOF' in kind and each == 'T' else '='} b.{each}" for each in shared
        )
        link += "" if "ASOF" in kind else " AND " + " AND ".join(conditions(rng, ["a.", "b."], 2))
    return f"SELECT {selection(rng, seen)} FROM a {kind} JOIN b {link} WHERE {' AND '.join(where)} GROUP BY ALL"


def check(both, text):
    ask, plain = both
    result = plain.execute(text)
    names = [each[0] for each in result.description]
    expected = [{k: v for k, v in zip(names, each, strict=True) if v is not None} for each in result.fetchall()]

    def tidy(rows):
        return sorted(repr({k: f"{v:.11g}" if isinstance(v, float) else v for k, v in each.items()}) for each in rows)

    assert tidy(ask(text)) == tidy(expected), text
    return any(value for each in expected for value in each.values())


@pytest.mark.parametrize("make", [one_table, a_join])
def test_random_statements(both, make):
    rng = random.Random(14)
    assert sum(check(both, make(rng)) for _ in range(100)) > 55


@pytest.mark.parametrize(
    "text",
    [
        "SELECT DISTINCT name FROM a",
        "SELECT DISTINCT name, count(*) OVER (PARTITION BY name) AS c FROM a",
        "SELECT name, sum(d) d, rank() OVER (ORDER BY sum(n), name) FROM a GROUP BY 1 HAVING count(*) > 9 ORDER BY d",
        "SELECT name, queue, sum(d) AS s FROM a GROUP BY ROLLUP (name, queue)",
        "SELECT count(*) AS c FROM a, b WHERE a.T = b.T AND b.name = 'r1' AND a.T > '2023-11-15 09:00+02'",
        "SELECT count(*) AS c FROM a LEFT JOIN b USING (T, name) JOIN a AS c ON c.T = b.T WHERE c.T < '2023-11-16'",
        "SELECT count(*) AS c FROM a WHERE n > (SELECT avg(d) FROM b WHERE b.name = a.name AND T = a.T)",
        "SELECT name, (SELECT count(*) FROM b WHERE b.name = x.name) AS c FROM a AS x GROUP BY name",
        "SELECT count(*) AS c FROM a, LATERAL (SELECT a.d * 2 AS twice) WHERE twice > 3",
        "WITH a AS (SELECT * FROM a WHERE queue = 1) SELECT x.name, count(*) c FROM a x JOIN a y USING (T) GROUP BY 1",
        "WITH x AS NOT MATERIALIZED (SELECT d FROM a) SELECT sum(d) AS s FROM (FROM x UNION ALL FROM x)",
        "WITH RECURSIVE r(i) AS (SELECT 0 UNION ALL SELECT i + count(*) FROM r, a WHERE i < 500 GROUP BY i) FROM r",
        "SELECT name FROM a WHERE queue = 0 EXCEPT SELECT name FROM b WHERE name <> 'r1' ORDER BY name",
        "FROM (SELECT name, queue, d FROM a) PIVOT (sum(d) FOR queue IN (0, 1))",
        "SELECT name.upper() AS u, max(COLUMNS('^(n|d)$')) FROM a GROUP BY 1",
        "SELECT count(*) AS c FROM a WHERE T > NULL OR true",
        "SELECT count(*) + 1 AS c FROM a WHERE T > NULL",
        "SELECT count(*) AS c FROM a WHERE T < 'infinity' AND T > '-infinity' AND T < now() AND T <= current_date",
        "SELECT count(*) AS c FROM a WHERE T > '1960-01-01' AND T < '12000-01-01'",
        "SELECT sum(x) AS s FROM a, unnest([d, 1]) AS u(x)",
        "SELECT max(d), 1 + 2, min(name) || 'x' FROM a",
        "SELECT count(*) AS c FROM a JOIN b USING (T) JOIN a AS c ON c.n = a.n WHERE T > '2023-11-15 09:00'",
        "SELECT count(*) c FROM a JOIN b USING (T) JOIN a x ON x.n = a.n JOIN b y USING (T) WHERE y.T < '2023-11-16'",
        "SELECT name, (SELECT count(a.name)) AS c FROM a GROUP BY name",
        "SELECT name FROM a GROUP BY name HAVING (SELECT count(a.queue)) > 40",
        "SELECT count(*) AS c FROM a WHERE queue < COLUMNS('^(n|d)$') AND T >= COLUMNS('^T$')",
        "SELECT count(*) AS c FROM a SEMI JOIN b ON a.n = b.n JOIN a AS c USING (name) WHERE name = 'r1'",
    ],
)
def test_other_shapes(both, text):
    assert check(both, text)


@pytest.mark.parametrize("kind", ["", "LEFT"])
@pytest.mark.parametrize("rest", ["WHERE T", "JOIN a AS c USING (T) WHERE b.T", "JOIN a AS c USING (T) WHERE a.T"])
def test_the_times_of_an_asof_join_are_not_taken_as_equal(both, kind, rest):
    join = f"a ASOF {kind} JOIN b USING (name, queue, T)"
    assert check(both, f"SELECT count(*) AS n, count(a.n) AS m FROM {join} {rest} < '2023-11-15 09:00'")


@pytest.mark.parametrize("kind", ["RIGHT", "FULL"])
def test_an_asof_join_that_duckdb_can_get_wrong_is_refused(both, kind):
    with pytest.raises(QueryError, match="ASOF LEFT JOIN"):
        both[0](f"SELECT count(*) FROM a ASOF {kind} JOIN b USING (name, T)")


@pytest.mark.parametrize(
    "text",
    [
        "SELECT count(*) FROM a LEFT JOIN b USING (name) WHERE T > '2023-11-15 09:00'",
        "SELECT max(d) FROM a JOIN (SELECT name, 100 AS d FROM b) USING (name)",
    ],
)
def test_an_ambiguous_name_is_refused_even_where_the_store_would_take_it(both, text):
    with pytest.raises(QueryError, match="Ambiguous"):
        both[0](text)
