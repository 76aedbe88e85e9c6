"""Names, types, rates() and latest(), and what reaches the store."""

import math
import random
from decimal import Decimal

import pytest

from pbtwist.core.rows import TIME
from pbtwist.query.errors import QueryError
from pbtwist.query.sql import stored
from pbtwist.query.sql.percentiles import percentiles
from pbtwist.query.sql.received import read_answer
from pbtwist.query.sql.sums import PLAIN_SUM
from tests.query import support
from tests.query.sql.support import Asker, column, table
from tests.query.support import S, row

NAME = column("name", "string", tag=True, series=True)
PORT, STATE = column("ports.port", "string", tag=True, series=True), column("ports.state", "string", tag=True)
OCTETS = column("ports.octets", "uint")
DAY = 86400


def ports():
    """Each minute of a day, four routers report 15 s apart. Port p1 counts 100 a second, and p2 300."""
    return [
        row(
            seconds := minute * 60 + router * 15,
            {
                NAME: f"r{router}",
                PORT: port,
                OCTETS: rate * seconds,
                STATE: "UP" if minute < 1400 or router else "DOWN",
            },
        )
        for minute in range(1440)
        for router in range(4)
        for port, rate in (("p1", 100), ("p2", 300))
    ]


@pytest.fixture(scope="module")
def day(tmp_path_factory):
    folder = tmp_path_factory.mktemp("day")
    return Asker(folder, table("ports", ports()).compact(folder))


@pytest.fixture
def about(tmp_path):
    return lambda *rows: Asker(tmp_path, table("t", list(rows)))


def refusal(ask, text):
    with pytest.raises(QueryError) as raised:
        ask(text)
    return raised.value.status, str(raised.value)


@pytest.mark.parametrize("source", ["ports", "PORTS", '"M.ports"', "M.M.ports", '"StatTable.M.M.ports"'])
def test_any_tail_names_a_table_or_a_column(day, source):
    text = f'SELECT port, "ports.port", p."M.ports.port", PORT AS up, source FROM {source} p WHERE T = to_timestamp(60)'
    assert day(f"{text} ORDER BY 1")[0] == {
        **dict.fromkeys(["port", "ports.port", "M.ports.port", "up"], "p1"),
        "Source": "10.0.0.1",
    }


def test_a_star_gives_the_shortest_names(day):
    (first,) = day("SELECT * FROM ports ORDER BY T, port LIMIT 1")
    assert list(first) == ["T", "Source", "name", "port", "octets", "state", "Message", "UUID"]
    assert [each["column_name"] for each in day("DESCRIBE ports")] == list(first)
    assert day('SELECT max("ports.octets") AS most FROM (FROM ports)') == [{"most": 300 * (DAY - 15)}]


def test_names_that_differ_only_in_case_stay_apart(about):
    fields = {column("message", "string", tag=True): "hello", column("t"): 7, column("x"): 1, column("X"): 2}
    ask, uuid = about(row(1, fields, message=5, entry=3)), "00000000-0000-0007-0000-00000050000"
    assert ask("SELECT message, Message, UUID, t, epoch(T) AS at, x, X FROM t WHERE t = 7 AND T < '1971-01-01'") == [
        {"message": "hello", "Message": f"{uuid}0", "UUID": f"{uuid}3", "t": 7, "at": 1, "x": 1, "X": 2}
    ]
    assert ask("SELECT message FROM (FROM t)") == [{"message": "hello"}]
    assert ask("SELECT message, Message FROM (FROM t)") == [{"message": "hello", "Message": f"{uuid}0"}]
    assert len(ask("FROM t")[0]) == 8


@pytest.mark.parametrize(
    ("text", "status", "words"),
    [
        ("FROM prots", 410, "no table 'prots'; the nearest are:\n  StatTable.M.M.ports"),
        ("SELECT octetz FROM ports", 404, "no column 'octetz'; the nearest are:\n  octets"),
        ("SELECT p.stat FROM ports p", 404, "the nearest are:\n  state"),
        ("SELECT totl FROM (SELECT 1 AS total FROM ports)", 404, "the nearest are:\n  total"),
        ("FROM ports a JOIN ports b USING (prot)", 404, "the nearest are:\n  port"),
        ("SELECT rat FROM rates('ports', 'octets')", 404, "the nearest are:\n  rate"),
        ("FROM rates('ports', 'octet', '5m')", 404, "the nearest are:\n  M.ports.octets"),
        ("FROM rates('prots', 'octets', '5m')", 410, "StatTable.M.M.ports"),
        ("FROM rates('ports', 'octets', '5')", 400, "not a length of time"),
        ("FROM rates('ports', 'octets', '0s')", 400, "above 0"),
        ("FROM rates('ports')", 400, "write rates('TABLE'"),
        ("FROM latest('ports', 'state', from_ := 'now')", 400, "write latest('TABLE'"),
        ("FROM latest('ports', 'state', since := 'now', until := 'now-1h')", 400, "is after"),
        ("SELECT RATE(octets) FROM ports", 404, "rates('ports'"),
        ("SELECT quantil(octets, 0.5) FROM ports", 404, "try quantile"),
        ("SELECT 1,\n  2 FORM ports", 400, "in line 2"),
        ("", 400, "give one statement"),
        ("SELECT name, sum(octets) FROM ports", 400, "GROUP BY"),
        ("SELECT sum(name) FROM ports", 400, "cast it"),
        ("FROM ports WHERE name > 400", 400, "cast it"),
        ("SELECT octets - 1::UBIGINT FROM ports", 400, "x::HUGEINT - y"),
        ("FROM ports WHERE T > 'yesterday'", 400, "yesterday"),
        ("FROM ports WHERE name ~ '('", 400, "missing )"),
        ("SELECT " + "+".join(["1"] * 900), 400, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_errors_say_what_to_change(day, text, status, words):
    got, message = refusal(day, text)
    assert (got, words in message, "gap_" in message) == (status, True, False), message


def test_an_ambiguous_column_lists_what_it_could_be(about):
    ask = about(row(1, {column("a.id"): 1, column("b.id"): 2}))
    assert refusal(ask, "SELECT id FROM t") == (404, """the column 'id' could be any of:\n  "M.a.id"\n  "M.b.id\"""")
    assert ask('SELECT "b.id" AS id FROM t ORDER BY id') == [{"id": 2}]


def test_values_are_exact_in_every_format(about):
    values = {
        column("big", "uint"): 2**64 - 1,
        column("text", "string"): '=a"\n',
        column("data", "bytes"): b"\0\xff",
        column("up", "decimal"): Decimal("0.000000001"),
        column("bins", "double[]"): [0.1, math.inf],
        column("nan", "double"): math.nan,
    }
    ask, text = (
        about(row(1.000001, values), row(2, {column("big", "uint"): 1})),
        "SELECT * EXCLUDE (Source, Message, UUID)",
    )
    assert ask(f"{text} FROM t ORDER BY T")[0] == {
        "T": "1970-01-01T00:00:01.000001Z",
        "big": 2**64 - 1,
        "text": '=a"\n',
        "data": "AP8=",
        "up": 1e-9,
        "bins": [0.1, "Infinity"],
    }
    assert ask.raw(f"{text} FROM t ORDER BY T", "csv").decode() == (
        'T,big,text,data,up,bins,nan\r\n"1970-01-01T00:00:01.000001Z",18446744073709551615,"\'=a""\n","AP8=",0.000000001,'
        '"[0.1, ""Infinity""]",\r\n"1970-01-01T00:00:02.000000Z",1,,,,,\r\n'
    )
    received = read_answer(ask.raw("SELECT sum(big), sum(big % 7), sum(up), 0.1234567890123456789 FROM t", "arrow"))
    assert [each[0].as_py() for each in received.columns] == [2**64, 2, 1e-9, Decimal("0.1234567890123456789")]
    assert list(map(str, received.schema.types[1:3])) == ["int64", "double"]


def test_any_type_makes_valid_json(about):
    text = """SELECT 100::DECIMAL(5, 0) AS a, 0.5::DECIMAL(2, 2) AS b, 1 / 0 AS c, 'nan'::DOUBLE AS d,
        INTERVAL 1 HOUR AS e, [[1, NULL], []] AS f,
        {'k': ['nan'::FLOAT], 'at': TIMESTAMP '2026-05-17'} AS g, MAP {1: 'x'} AS h, (1, 'y') AS i,
        '{"a":\n 1}'::JSON AS j, DATE '2026-05-17' AS k, 'infinity'::TIMESTAMPTZ AS l, NULL AS m, 1 AS a, 1 // 0 AS n"""
    assert about(row(1, {}))(text) == [
        {
            "a": 100,
            "b": 0.5,
            "d": "NaN",
            "e": "01:00:00",
            "f": [[1, None], []],
            "h": {"1": "x"},
            "i": {"1": 1, "2": "y"},
        }
        | {
            "g": {"k": ["NaN"], "at": "2026-05-17T00:00:00.000000Z"},
            "j": {"a": 1},
            "k": "2026-05-17",
            "l": "infinity",
            "a_1": 1,
        }
    ]


def test_a_field_whose_type_changed_is_one_column(about):
    ask = about(
        row(1, {column("n", "uint"): 2**63, column("status", "uint"): 500}),
        row(2, {column("n", "int"): -1, column("status", "string"): "500"}),
    )
    assert ask("SELECT status, sum(n) AS n FROM t GROUP BY 1") == [{"status": "500", "n": 2**63 - 1}]


def test_a_large_answer_keeps_its_order(about):
    lines = about(row(1, {})).raw("FROM range(400_000) ORDER BY range * 7919 % 400_000", "csv").split()
    assert [int(line) * 7919 % 400_000 for line in lines[1:]] == list(range(400_000))


def test_rates_has_a_row_for_each_series_and_bucket(day):
    assert day("FROM rates('ports', 'octets', '5m') WHERE T = to_timestamp(600) AND name = 'r1' ORDER BY port") == [
        {"T": "1970-01-01T00:10:00.000000Z", "Source": "10.0.0.1", "name": "r1", "port": port, "state": "UP"}
        | {"rate": rate, "increase": rate * 300}
        for port, rate in (("p1", 100), ("p2", 300))
    ]
    text = "SELECT count(*) AS n, max(rate) AS most FROM rates('ports', 'octets', INTERVAL 1 HOUR)"
    assert day(text) == [{"n": 24 * 8, "most": 300}]
    assert day(f"{text} WHERE T > to_timestamp(3600) AND T <= to_timestamp(3 * 3600 + 1)")[0]["n"] == 2 * 8


def test_a_condition_on_time_chooses_whole_buckets(day):
    text, where = "SELECT sum(increase) AS n FROM {}", "WHERE T > to_timestamp(1000) AND T < to_timestamp(1801)"
    rates = "rates('ports', 'octets', '5m')"
    assert (
        day(f"{text.format(rates)} {where}") == day(f"{text.format(f'(FROM {rates})')} {where}") == [{"n": 1600 * 900}]
    )


def test_rates_over_one_range(day):
    text = "SELECT port, sum(increase) AS n FROM rates('ports', 'octets', since := '1970-01-01 01:00', until := {})"
    assert day(text.format("to_timestamp(7199)") + " GROUP BY 1 ORDER BY 1") == [
        {"port": "p1", "n": 400 * 3600},
        {"port": "p2", "n": 1200 * 3600},
    ]


def test_a_sum_of_rates_is_the_rate_of_the_group(day):
    """In each of these short buckets only one of the four routers reports."""
    text = """SELECT sum(rate * 8) AS bps, sum(rate) AS octets FROM rates('ports', 'octets', '15s')
        WHERE port LIKE '%1' AND T BETWEEN to_timestamp(600) AND to_timestamp(700) GROUP BY T"""
    assert day(text) == [{"bps": pytest.approx(3200), "octets": pytest.approx(400)}] * 7


@pytest.mark.parametrize(
    ("beside", "value"),
    [
        ("count(*)", 3),
        ("max(rate)", 100),
        ("sum(increase)", 100 * 570 + 7 * 580),
        ("count(DISTINCT Source)", 3),
        ("sum(rate) FILTER (Source = '10.0.0.2')", 100),
        ("2 * sum(rate) FILTER (name = 'a') + count(*)", 203),
    ],
)
@pytest.mark.parametrize("source", ["{}", "(VALUES ('a'), ('b')) AS known(name) JOIN {} USING (name)"])
def test_a_sum_of_rates_does_not_depend_on_what_stands_beside_it(about, beside, value, source):
    """Router a counts 100 a second and moves to another address at 300 s. Router b counts 7 a second."""
    rows = [row(t, {NAME: "a", OCTETS: 100 * t}, source=f"10.0.0.{1 + (t > 300)}") for t in range(10, 600, 10)]
    ask = about(*rows, *(row(t, {NAME: "b", OCTETS: 7 * t}, source="10.0.0.3") for t in range(10, 600, 10)))
    for bucket in "", ", '10m'":
        rates = source.format(f"rates('t', 'octets'{bucket})")
        [found] = ask(f"SELECT sum(rate) AS total, {beside} AS other FROM {rates}")
        assert found == pytest.approx({"total": 107, "other": value})
    found = ask(
        f"SELECT T, name, sum(rate * 8) AS bps, {beside} FROM {rates} GROUP BY ALL HAVING bps > 0 ORDER BY name"
    )
    assert [each["bps"] for each in found] == pytest.approx([800, 56])


@pytest.mark.parametrize(
    ("text", "is_plain"),
    [
        ("SELECT sum(rate) FROM (FROM {})", True),
        ("WITH a AS (SELECT T, rate * 8 AS bps FROM {}), b AS (SELECT bps AS x FROM a) SELECT sum(b.x) FROM b", True),
        ("SELECT sum(x) FROM (SELECT rate AS x FROM (SELECT rate FROM {}))", True),
        ("SELECT sum(rate) FROM (SELECT T, sum(rate) AS rate FROM {} GROUP BY T)", False),
        ("SELECT max(rate), sum(increase) FROM (FROM {})", False),
        ("SELECT rate / (SELECT sum(rate) FROM {0}) FROM {0} LIMIT 1", False),
    ],
)
def test_a_sum_of_rates_that_come_through_another_select_has_a_warning(day, text, is_plain):
    day(text.format("rates('ports', 'octets', '1h')"))
    assert day.job.warnings() == [PLAIN_SUM] * is_plain


def test_a_sum_of_rates_may_itself_be_called_rate(day):
    text = "SELECT sum(rate) AS rate FROM rates('ports', 'octets', '15s') WHERE T = to_timestamp(600) GROUP BY T"
    assert day(f"{text} HAVING rate > 0") == [{"rate": pytest.approx(1600)}]


def test_a_cast_of_a_tag_fails_only_on_rows_that_the_statement_comes_to(tmp_path):
    reports = [(1, "lo"), (2, "lo"), (3, "xe7"), (4, "xe7")]
    ask = Asker(tmp_path, table("t", [row(at, {PORT: port, OCTETS: at}) for at, port in reports]).compact(tmp_path))
    text = "SELECT DISTINCT port FROM {} WHERE {} AND port[3:]::INT = 7".format
    for source in ("t", "rates('t', 'octets')", "latest('t', 'octets')"):
        assert ask(text(source, "port LIKE 'xe%'")) == [{"port": "xe7"}]
        assert "Could not convert" in refusal(ask, text(source, "true"))[1]
    assert ask(text("t", "T > to_timestamp(2)")) == [{"port": "xe7"}]


@pytest.mark.parametrize(
    ("select", "rest", "is_spared"),
    [
        ("name, queue, quantile_disc(rate, 0.95) * 8", "WHERE T > to_timestamp(900) GROUP BY ALL", True),
        ("queue, quantile(rate * 8, .5), quantile_disc(rate, 0), quantile_disc(rate, 1)", "GROUP BY 1", True),
        ("upper(name), quantile_disc(rate, 0.1)", "WHERE queue = 1 GROUP BY name HAVING quantile(rate, 0.3) > 0", True),
        ("quantile_disc(rate, 0.25)", "", True),
        ("quantile_disc(rate, 0.25)", "WHERE name = 'none'", True),
        ("name IS NULL, quantile_disc(rate, 0.25)", "GROUP BY ALL", False),
        ("name, quantile_disc(rate, 0.25)", "GROUP BY ROLLUP (name)", False),
        ("name, quantile_disc(rate, 0.25)", "WHERE rate > 3 GROUP BY name", False),
        ("name, quantile_disc(rate * -1, 0.25), quantile_disc(rate, -0.25)", "GROUP BY name", False),
        ("name, quantile_disc(rate, 0.25), count(*)", "GROUP BY name", False),
        ("T, quantile_disc(rate, 0.25)", "GROUP BY T", False),
    ],
)
def test_percentiles_of_rates_equal_duckdbs_own(tmp_path, monkeypatch, select, rest, is_spared):
    queue, rng, spared = column("queue", "uint", tag=True, series=True), random.Random(3), []
    rows = [
        row(minute * 60, {NAME: name, queue: number, OCTETS: minute * 1000 + rng.randrange(1000)}, source=source)
        for minute in range(101)
        for name, source in (("r0", "10.0.0.1"), ("r0", "10.0.0.2"), ("r1", "10.0.0.1"), (None, "10.0.0.1"))
        for number in (0, 1)
    ]
    ask = Asker(tmp_path, table("ports", rows, bundle=200), limits=support.Limits(window_rows=300))
    monkeypatch.setattr(stored, "percentiles", lambda *given: spared.append(1) or percentiles(*given))
    text = f"SELECT {select} FROM {{}} {rest} ORDER BY ALL".format
    expected = ask(text("(FROM rates('ports', 'octets', '1m'))"))
    assert (ask(text("rates('ports', 'octets', '1m')")), bool(spared)) == (expected, is_spared)


def test_a_tag_of_a_subquery_does_not_split_the_rates(day):
    text = """SELECT count(*) AS n FROM rates('ports', 'octets')
        JOIN (SELECT name, port, min(state) FROM ports GROUP BY ALL) USING (name, port)"""
    assert day(text) == [{"n": 8}]


def test_latest_has_each_series_last_value(day):
    assert day(
        "SELECT name, port, epoch(T) AS at FROM latest('ports', 'state') WHERE state = 'DOWN' ORDER BY port"
    ) == [{"name": "r0", "port": port, "at": DAY - 60} for port in ("p1", "p2")]
    assert day("SELECT count(*) AS n FROM latest('ports', 'state') WHERE state = 'UP'") == [{"n": 6}]
    assert day(
        "SELECT octets FROM latest('ports', 'octets', until := to_timestamp(100)) WHERE name = 'r1' ORDER BY 1"
    ) == [
        {"octets": 7500},
        {"octets": 22500},
    ]


@pytest.mark.parametrize(
    ("text", "select", "more"),
    [
        ("SELECT name, count(*), avg(octets) FROM ports GROUP BY 1", ["name", "COUNT(*)", "AVG(octets)"], {}),
        ("SELECT date_trunc('hour', T), max(octets) FROM ports GROUP BY 1", ["T=3600", "MAX(octets)"], {}),
        ("SELECT DISTINCT port FROM ports", ["port"], {}),
        (
            "SELECT T, octets FROM ports WHERE name = 'r1' AND port ~ '.2'",
            ["T", "octets"],
            {"where": "name=r1 AND port=p2"},
        ),
        ("SELECT UUID FROM ports WHERE T < to_timestamp(60)", ["UUID"], {"end_time": 60 * S - 1}),
        ("SELECT T, sum(rate) FROM rates('ports', 'octets', '1h') GROUP BY T", ["T=3600", "RATE(octets)"], {}),
        ("SELECT name, port, octets FROM latest('ports', 'octets')", ["name", "port", "LAST(octets)"], {}),
    ],
)
def test_it_reads_no_more_rows_than_the_other_language(day, text, select, more):
    plan, job = support.plan_of(day.engine, *select, **{"table": "ports"} | more), support.Job()
    with day.engine.answer(plan, support.layouts.contrail(plan), job) as file:
        file.seek(0)
        assert len(day(text)) == len(support.json.load(file)["value"])
    assert day.job.rows_read == job.rows_read < 1500


def test_columns_times_and_tags_reach_the_store_across_a_join(tmp_path):
    first, second = table("ports", ports()[:80]), table("other", ports()[:80])
    text = """SELECT a.octets FROM ports a JOIN other b USING (T, name)
        WHERE a.T >= to_timestamp(60) AND T < to_timestamp(120) AND name IN ('r1', 'r2')"""
    assert len(Asker(tmp_path, first, second)(text)) == 8
    for store, columns in ((first, {TIME, NAME, OCTETS}), (second, {TIME, NAME})):
        (scan,) = store.scans
        assert (scan.start, scan.end, set(scan.columns)) == (60 * S, 120 * S - 1, columns)
        assert scan.tags == [{NAME: "r1"}, {NAME: "r2"}]
