"""What the random queries don't reach: exact values, changed types, names, and mistakes."""

import csv
import io
import json
import math
import random
from dataclasses import replace
from decimal import Decimal

import pyarrow as pa
import pytest

from pbtwist.core.roles import Role, marker
from pbtwist.core.rows import ID_HIGH, Column, TableName
from pbtwist.query import layouts
from pbtwist.query.engine import Engine, Job, Limits
from pbtwist.query.errors import Gone, QueryError
from pbtwist.query.names import find_table
from pbtwist.stores.contract import Table
from tests.query.support import ListStore, S, attribute, plan_of, row, tag

NAME, N, U, D = tag("name"), attribute("n"), attribute("n", "uint"), attribute("n", "double")
AWKWARD = "a'\"\\\n\0\u2028 é; DROP TABLE input0 --"


def rows_of(column, *values):
    return [row(seconds, {column: value}) for seconds, value in enumerate(values, 1)]


def column(answer, key="n"):
    return [each.get(key) for each in answer]


def term(op, value, value2=None, name="n"):
    return [[{"name": name, "op": op, "value": value, "value2": value2}]]


@pytest.mark.parametrize(
    ("kind", "stored", "shown"),
    [
        ("int", [-(2**63), 2**63 - 1], None),
        ("uint", [0, 2**64 - 1], None),
        ("bool", [True, False], None),
        ("string", ["", AWKWARD], None),
        ("bytes", [b"", b"\xc0\xa8\0\1"], ["", "wKgAAQ=="]),
        ("double", [5e-324, 1.7976931348623157e308, 0.1 + 0.2, 1e22], None),
        ("double", [math.nan, math.inf, -math.inf], ["NaN", "Infinity", "-Infinity"]),
        ("uint[]", [[3, 0, 2**64 - 1], []], None),
        ("string[]", [["b", AWKWARD]], None),
        ("bytes[]", [[b"\xff"]], [["/w=="]]),
        ("double[]", [[0.5, math.nan, -math.inf]], [[0.5, "NaN", "-Infinity"]]),
    ],
)
def test_values_come_back_exactly(ask, kind, stored, shown):
    assert column(ask(rows_of(attribute("n", kind), *stored), "T", "n")) == (shown or stored)


def test_durations_keep_their_nanoseconds(ask):
    stored = [Decimal("315576000000.000000001"), Decimal("-0.5"), Decimal(100), Decimal(0)]
    rows = rows_of(attribute("n", "decimal"), *stored)
    assert column(ask(rows, "T", "n", exact=True)) == stored
    assert ask(rows, "SUM(n)", exact=True) == [{"SUM(n)": sum(stored)}]
    assert column(ask(rows, "n", where=term(6, "315576000000.0000000005"), exact=True)) == stored[:1]


def test_integer_aggregates_stay_exact_past_64_bits(ask):
    rows = rows_of(U, 2**64 - 1, 0, 2**64 - 2)
    (answer,) = ask(rows, "SUM(n)", "MAX(n) * 8", "INCREASE(n)", "PERCENTILES(n)")
    assert answer["SUM(n)"] == 2**65 - 3
    assert answer["MAX(n) * 8"] == 2**67 - 8
    assert answer["INCREASE(n)"] == answer["PERCENTILES(n)"]["50"] == 2**64 - 2
    assert ask(rows_of(N, -(2**63), 2**63 - 1), "INCREASE(n)") == [{"INCREASE(n)": 2**64 - 1}]


@pytest.mark.parametrize(
    ("where", "found"),
    [
        (term(1, 2**64 - 2), [2**64 - 2]),
        (term(1, str(2**64 - 1)), [2**64 - 1]),
        (term(1, 5.5), []),
        (term(1, "5.0"), [5]),
        (term(3, 4.5, 5.5), [5]),
        (term(5, -1), []),
        (term(6, "1e400"), []),
        (term(5, "Infinity"), [5, 2**64 - 2, 2**64 - 1]),
        (term(7, "1844"), [2**64 - 2, 2**64 - 1]),
    ],
)
def test_comparisons_are_exact(ask, where, found):
    assert column(ask(rows_of(tag("n", "uint"), 5, 2**64 - 2, 2**64 - 1), "n", where=where)) == found


def test_terms_on_other_kinds(ask):
    assert column(ask(rows_of(tag("n"), "a", AWKWARD), "n", where=term(1, AWKWARD))) == [AWKWARD]
    assert column(ask(rows_of(tag("n"), "7", "UP"), "n", where=term(1, 7))) == ["7"]
    assert column(ask(rows_of(attribute("n", "bool"), True, False), "n", where=term(1, False))) == [False]
    assert column(ask(rows_of(attribute("n", "bytes"), b"\xff", b"a"), "n", where=term(1, "/w=="))) == ["/w=="]
    lists = rows_of(attribute("n", "int[]"), [1, 2], [12], [], None)
    assert column(ask(lists, "n", where=term(9, 2))) == [[1, 2]]
    assert column(ask(lists, "n", where=term(2, 2))) == [[], [12]]


NOON, LATE, NEXT = (
    f"2026-05-{each}Z" for each in ("17T12:00:00.000000001", "17T23:59:59.999999999", "18T00:00:00.000000000")
)
ADDRESSES = [
    "10.0.0.0/8",
    "10.255.0.1",
    "100.0.0.1",
    "10.0.0.256",
    "2001:db8::1",
    "2001:DB8:0:0:0:0:0:2",
    "2001:db80::",
    "::1",
]
FLOAT = -2.299999952316284  # A `float` that was set to -2.3 holds this.


@pytest.mark.parametrize(
    ("kind", "stored", "cases"),
    [
        ("int", [4, 5, 6], {"n>5": [2], "n<5": [0], "n>4.5": [1, 2], "n<4.5 OR n>=6": [0, 2], "n!~[45]": [2]}),
        ("double", [FLOAT, -2.3, -2.2999999, math.nan], {"n=-2.3": [0, 1], "n<=-2.3": [0, 1], "n>-2.3": [2]}),
        ("double", [16777216.0, 99999997952.0], {"n=16777217": [], "n=100e9": [1]}),
        ("string", ["9.5", "10.25", "100", "x"], {"n>=50": [2], "n=9<11": [0, 1], "n!=9<11": [2, 3], "n>a": [3]}),
        ("string", ["a\ntimeout\nb", "time", "a*"], {"n~.*timeout.*": [0], "n=*timeout*": [0], "n='a*'": [2]}),
        ("decimal", [Decimal("0.499999999"), Decimal("0.5"), Decimal(-90)], {"n>=500ms": [1], "n<-1min": [2]}),
        ("bytes", [b"\x0a\0\0\1", b"\x0b\0\0\1", b"\x0a" * 16], {"n=10.0.0.0/8": [0]}),
        ("string", ADDRESSES, {"n=10.0.0.0/8": [0, 1], "n=2001:db8::/32": [4, 5], "n!=::/0": [0, 1, 2, 3]}),
        ("int", [0, 0], {"T>1970-01-01T00:00:01Z": [1], "T=1970-01-01": [0, 1], "T<2000000": [0]}),
        (
            "string",
            [NOON, LATE, NEXT, "2026-05-17T14:00:00+02:00", "pending", "2026-05-17"],
            {
                "n=2026-05-17": [0, 1, 3, 5],
                "n>2026-05-17": [2],
                "n=2026-05-18T02:00:00+02:00": [2],
                "n=2026-05-17T12:00:00.000000001Z": [0],
                "n<=2026-05-17 12:00": [3, 5],
                "n>now-1h": [],
                "n=now-2y<now": [0, 1, 2, 3],
            },
        ),
    ],
)
def test_terms_compare_by_type(ask, kind, stored, cases):
    rows = rows_of(attribute("n", kind), *stored)
    assert {text: [each["T"] // S - 1 for each in ask(rows, "T", where=text)] for text in cases} == cases


def test_a_filter_knows_the_unit_of_an_aggregate(ask):
    rows = [row(t, {NAME: name, attribute("n", "decimal"): Decimal(t) / 10}) for name, t in (("a", 4), ("b", 6))]
    for text in ("AVG(n)>=500ms", "P95(n)>0.5s", "LAST(T)>1970-01-01T00:00:05Z"):
        assert column(ask(rows, "name", "AVG(n)", "P95(n)", "LAST(T)", filter=text), "name") == ["b"]


def test_a_field_whose_type_changed_is_one_column(ask):
    big = 2**62 + 1
    rows = [
        row(1, {N: 1}),
        row(2, {D: 0.5}),
        row(3, {D: 1.0}),
        row(70, {U: big}),
        row(130, {attribute("n", "string"): "x"}),
    ]
    assert column(ask(rows, "T", "n")) == [1, 0.5, 1, big, "x"]
    assert column(ask(rows, "n")) == [0.5, 1, big, "x"]
    assert column(ask(rows, "T=60", "SUM(n)"), "SUM(n)") == [2.5, big, None]
    assert ask(rows, "MIN(n)", "MAX(n)", "COUNT_DISTINCT(n)") == [
        {"MIN(n)": 0.5, "MAX(n)": big, "COUNT_DISTINCT(n)": 4}
    ]
    assert column(ask(rows, "n", where=term(1, "x"))) == ["x"]
    assert column(ask(rows, "n", where=term(2, 1))) == [0.5, big, "x"]


def test_arithmetic_is_exact_until_it_divides(ask):
    big, other, time = 2**64 - 1, attribute("m", "uint"), attribute("t", "decimal")
    rows = [row(1, {U: big, other: big - 3, time: Decimal("0.000000001")}), row(2, {U: big, other: 0})]
    wanted = {
        "SUM(n) + SUM(m) * 2": 4 * big - 6,
        "-(MAX(n) - MAX(m)) / 2": Decimal("-1.5"),
        "SUM(n) / MIN(m)": None,
        "10 - 2 - COUNT(*)*3": 2,
        "SUM(t) * MAX(n) + 1": big * Decimal("1e-9") + 1,
    }
    assert ask(rows, *wanted, exact=True) == [{key: value for key, value in wanted.items() if value is not None}]
    assert column(ask(rows, "T", "(n) - m AS n")) == [3, big]
    assert ask(rows, "m", "SUM(n) - m AS left", sort_fields=["SUM(M.n)-(m)"])[0] == {"m": big - 3, "left": 3}
    assert ask(rows, "PERCENTILES(m) * 8 AS p")[0]["p"]["99"] == 8 * (big - 3)


def test_a_star_is_every_other_column(ask):
    rows = [row(1, {N: 5, NAME: "a"})] * 2
    assert [list(each) for each in ask(rows, "*")] == [["T", "Source", "name", "n", "UUID"]] * 2
    assert list(ask(rows, "M.n", "T=1 min", "*")[0]) == ["M.n", "T=", "Source", "name", "UUID"]


def test_any_column_can_be_selected(ask):
    rows = [row(1, {attribute(name): n for n, name in enumerate(["(zone)", "zone", "(a.b).c", "5qi", 'a-b, "c"'])})]
    select = ["(zone)", "zone", "SUM(M.(zone)) + 7", "MAX((a.b).c)", "5qi*2", '"a-b, ""c""" AS odd']
    assert list(ask(rows, *select)[0].values()) == [0, 1, 7, 2, 6, 4]
    assert len(ask(rows, "*")[0]) == 8


def test_text_that_is_a_number_is_that_number(ask):
    rows = rows_of(tag("n"), "9.5", "10.25", "100", "n/a", "")
    wanted = {"MAX(n)": 100, "MIN(n)": 9.5, "SUM(n)": 119.75, "P50(n)": 10.25, "AVG(n) * 3": 119.75, "COUNT(n)": 5}
    assert ask(rows, *wanted) == [pytest.approx(wanted)]
    assert ask(rows_of(tag("n"), "b", "a"), "MIN(n)", "SUM(n)") == [{"MIN(n)": "a"}]
    assert ask(rows_of(tag("n"), *[str(2**64 - 1)] * 2), "SUM(n)") == [{"SUM(n)": 2**65 - 2}]
    assert ask(rows_of(attribute("n", "bool"), True, False, True, True), "AVG(n)") == [{"AVG(n)": 0.75}]


@pytest.mark.parametrize(
    ("kind", "value", "text"),
    [("uint", 500, "500"), ("int", -5, "-5"), ("double", 0.5, "0.5"), ("double", 7.0, "7"), ("bool", True, "true")],
)
def test_a_value_that_became_text_stays_in_its_group(ask, kind, value, text):
    rows = rows_of(tag("n", kind), value) + rows_of(tag("n"), text, f"0{text}")
    assert ask(rows, "n", "COUNT(*) AS rows") == [{"n": value, "rows": 2}, {"n": f"0{text}", "rows": 1}]


@pytest.mark.parametrize("compacted", [False, True])
@pytest.mark.parametrize("text", [attribute("n", "string"), tag("n", series=False), tag("n")], ids=str)
def test_a_counter_may_be_text(ask, tmp_path, text, compacted):
    base = 2**64 - 10_000
    steady = [row(t, {NAME: "a", text: "n/a" if t == 50 else str(base + 7 * t)}) for t in range(10, 1000, 10)]
    other = [row(t, {NAME: "b", text: f" +{t / 4}"}) for t in range(10, 1000, 10)]
    changed = [row(t, {NAME: "c", **({U: t} if t < 500 else {text: str(t)})}) for t in range(10, 1000, 10)]
    store = ListStore(steady + other + changed)
    answer = ask(store.compact(tmp_path) if compacted else store, "name", "RATE(n)", "INCREASE(n)")
    assert [list(each.values()) for each in answer] == [["a", 7, 6860], ["b", 0.25, 245], ["c", 1, 980]]


def test_a_reset_gives_no_rate(ask):
    rows = [row(10 * n, {U: value}) for n, value in enumerate([100, 200, 10, 110], 1)]
    assert ask(rows, "T", "RATE(n)") == [{"T": 20 * S, "RATE(n)": 10}, {"T": 40 * S, "RATE(n)": 10}]


def test_entries_that_tie_are_told_apart_even_where_a_batch_ends(ask):
    rows = [row(t, {U: t * (entry + 1)}, t, entry) for t in range(1, 1001) for entry in range(3)]
    answer = ask(ListStore(rows, batch=100, bundle=99), "RATE(n)", "INCREASE(n)", limits=Limits(window_rows=100))
    assert answer == [{"RATE(n)": 6, "INCREASE(n)": 999 * 6}]


def test_many_tags_do_not_make_series_collide(ask):
    tags = [tag(f"t{n}") for n in range(12)]
    rows = [row(t, {U: t * n} | {each: str(n) for each in tags}) for t in (1, 2) for n in range(64)]
    assert column(ask(rows, "t0", "RATE(n) AS n", sort_fields=["n"])) == list(range(64))


def test_equal_rows_merge_unless_uuid_is_selected(ask):
    rows = [row(1, {N: 5, ID_HIGH: high}, message=1) for high in (2**64 - 1, 1)]
    assert ask(rows, "T", "n") == [{"T": S, "n": 5}]
    ids = ["00000000-0000-0001-0000-000000100000", "ffffffff-ffff-ffff-0000-000000100000"]
    assert column(ask(rows, "UUID", "n"), "UUID") == ids
    assert column(ask(rows, "UUID", where=term(1, ids[1], name="UUID")), "UUID") == ids[1:]


PORTS = [row(t, {NAME: name, N: n * t}) for t in (10, 70) for name, n in (("a", 1), ("b", 3), ("c", 2))]


def test_sort_limit_and_filter(ask):
    by_sum = {"sort_fields": ["SUM(M.n)"], "sort": 2}
    assert column(ask(PORTS, "name", "SUM(n)", **by_sum, limit=2), "name") == ["b", "c"]
    assert column(ask(PORTS, "T", sort=2), "T") == [70 * S, 10 * S]
    assert column(ask(PORTS, "T=60", sort_fields=["T="], sort=2), "T=") == [60 * S, 0]
    assert ask(PORTS, "SUM(n)", filter=term(6, 100)[0]) == [{"SUM(n)": 350}]
    either = term(6, 200, name="total") + term(1, "a", name="name")
    assert column(ask(PORTS, "name", "SUM(n) AS total", filter=either), "name") == ["a", "b"]
    assert column(ask(PORTS, "name", "SUM(n)", filter=term(5, 200, name="SUM(n)"), top=1), "name") == ["c"]


def test_top_ranks_by_the_aggregate_that_is_sorted_by(ask):
    answer = ask(PORTS, "T=60", "name", "SUM(n)", "MIN(n) * -1 AS low", sort_fields=["low"], top=1)
    assert [(each["name"], each["low"]) for each in answer] == [("a", -70), ("a", -10)]


def test_totals_are_what_top_ranked_by_and_show_whether_there_are_more_groups(tmp_path):
    engine = Engine(ListStore(PORTS).series, tmp_path, Limits())

    def rows(*select, totals=False, **more):
        plan = engine.plan(replace(plan_of(engine, *select, **more).query, totals=totals))
        with engine.answer(plan, layouts.contrail(plan), Job()) as file:
            file.seek(0)
            return json.load(file)["value"]

    select = "name", "AVG(n) * 8", "RATE(n)", "P50(n)", "LAST(n)"
    for top in (1, 2, 3):
        expected = rows("T=60", *select, top=top) + rows(*select, top=top + 1)
        assert rows("T=60", *select, top=top, totals=True) == expected
    assert rows("T=60", "SUM(n)", top=1, totals=True, limit=9) == rows("T=60", "SUM(n)") + rows("SUM(n)")
    with pytest.raises(QueryError, match="needs `top`"):
        rows("T=60", *select, totals=True)


def test_class_tells_groups_apart_across_time(ask):
    answer = ask(PORTS, "T=60", "name", "CLASS(T=)", "COUNT(M)")
    classes = column(answer, "CLASS(T=)")
    assert classes[:3] == classes[3:]
    assert len(set(classes)) == 3
    assert column(answer, "COUNT(M)") == [1] * 6


def test_what_contrails_clients_send_is_accepted(ask):
    where = [[{"name": "name", "value": "", "op": 7, "value2": None, "suffix": term(6, "200")[0][0]}]]
    unused = {"dir": 1, "session_type": None, "sort": None, "sort_fields": None, "filter": None, "limit": 0}
    assert ask(PORTS, "name", where=where, start_time="1", **unused) == [{"name": "b"}]


def test_equal_tags_are_hinted_to_the_store(ask):
    store = ListStore(PORTS)
    ask(store, "n", where=term(1, "a", name="name") + term(1, "b", name="name"))
    ask(store, "n", where=term(1, "a", name="name") + term(1, 30))
    assert [scan.tags for scan in store.scans] == [[{NAME: "a"}, {NAME: "b"}], []]


def test_an_exact_name_wins_then_an_r2_name_then_a_tail(ask, fails):
    names = ["p.M.x", "p.M.in.x", "p.M.in.X", "p.M.in.T", "p.M.in.y", "p.M.out.y"]
    store = ListStore(
        [row(1, {Column(name, "int"): n for n, name in enumerate(names)})], name=TableName("p.M", "p.M.in")
    )
    for table in ("StatTable.p.M.p.M.in", "StatTable.p.M.in", "StatTable.in", "M.in"):
        assert ask(store, "x", "in.x", "X", "T", "M.in.T", "COUNT(in)", table=table) == [
            {"x": 0, "in.x": 1, "X": 2, "T": S, "M.in.T": 3, "COUNT(in)": 1}
        ]
    assert fails(store, "y", table="in") == (404, "the column 'y' could be any of:\n  p.M.in.y\n  p.M.out.y")
    assert fails(store, "n.y", table="in")[0] == 404


def test_an_ambiguous_table_lists_the_candidates():
    tables = [Table(TableName(name, f"{name}.ports"), ()) for name in "AB"]
    with pytest.raises(Gone, match=r"any of:\n  StatTable.A.A.ports\n  StatTable.B.B.ports"):
        find_table(tables, "ports")


@pytest.mark.parametrize(
    ("select", "more", "status", "text"),
    [
        (["nmae"], {}, 404, "no column 'nmae'; the nearest are:\n  M.name"),
        (["_arrived"], {}, 404, "no column '_arrived'"),
        (["SUMM(n)"], {}, 404, "no function SUMM; try SUM"),
        (["SUM(n"], {}, 400, "'SUM(n' is not a field"),
        (["SUM(UUID)"], {}, 400, "'SUM(UUID)' needs numbers"),
        (["SUM(n * 2)"], {}, 400, "Arithmetic goes outside it"),
        (["SUM(n) / n"], {}, 400, "write an aggregate such as LAST(n)"),
        (["(SUM(n) + 1"], {}, 400, "')' should come at its end"),
        (["SUM(n) 8"], {}, 400, "should come before '8'"),
        (["1 + 2"], {}, 400, "names no column"),
        (["(" * 200 + "n" + ")" * 200], {}, 400, "more than 100 parts"),
        (["P101(n)"], {}, 404, "no function P101"),
        (["T=1mo"], {}, 400, "months and years differ in length"),
        (["RATE(UUID)"], {}, 400, "needs numbers"),
        (["UUID * 2"], {}, 400, "arithmetic on 'UUID' needs numbers"),
        (["T", "T=60"], {}, 400, "either T or T="),
        (["T=0"], {}, 400, "longer than 0"),
        (["n AS x", "name AS x"], {}, 400, "two select fields are called 'x'"),
        ([], {}, 400, "select_fields"),
        (["n"], {"table": "N"}, 410, "no table 'N'; the nearest are:\n  StatTable.M.M"),
        (["n"], {"wehre": []}, 400, "unknown field `wehre`; try where"),
        (["n"], {"where": term(1, "a", name="nam")}, 404, "no column 'nam'"),
        (["n"], {"where": term(1, "ten")}, 400, "the term on 'n' needs a number, and has 'ten'"),
        (["n"], {"where": "n>5ms"}, 400, "only a Duration's unit is known"),
        (["n"], {"where": "n=10.0.0.0/8"}, 400, "a column of addresses"),
        (["SUM(n)"], {"where": "SUM(n)>5"}, 404, "put the term on 'SUM(n)' in `filter`"),
        (["n"], {"where": "T>noon"}, 400, "needs a time"),
        (["n"], {"where": term(3, 1)}, 400, "`value2`"),
        (["n"], {"where": term(15, 1)}, 400, "where[0][0].op"),
        (["n"], {"where": term(8, "a(", name="name")}, 400, "a("),
        (["n"], {"start_time": "yesterday"}, 400, "'yesterday' is not a time"),
        (["n"], {"start_time": "now+1s"}, 400, "is after the end"),
        (["n"], {"sort_fields": ["name"]}, 404, "'name', which is not among the select fields: n"),
        (["PERCENTILES(n)"], {"sort_fields": ["PERCENTILES(n)"]}, 400, "several numbers"),
        (["n"], {"top": 1}, 400, "`top` needs an aggregate"),
        (["n"], {"limit": -1}, 400, "`limit`"),
    ],
)
def test_mistakes_are_named(fails, select, more, status, text):
    got_status, got_text = fails(PORTS, *select, **more)
    assert got_status == status
    assert text in got_text


def test_csv_keeps_text_as_text(tmp_path):
    texts = ["=1+1", "-x", 'a,"b"\r\nc', "", None]
    engine = Engine(ListStore([row(1, {NAME: text, D: -0.5}) for text in texts]).series, tmp_path, Limits())
    pieces = []
    engine.stream_csv(plan_of(engine, "UUID", "name", "n AS =a,b"), Job(), pieces.append)
    text = b"".join(pieces).decode()
    assert [cells[1:] for cells in csv.reader(io.StringIO(text, newline=""))] == [
        ["name", "'=a,b"],
        *([name, "-0.5"] for name in ("'=1+1", "'-x", 'a,"b"\r\nc', "", "")),
    ]
    assert ',"",-0.5\r\n' in text
    assert ",,-0.5\r\n" in text


def exported(rows, folder, *select):
    engine, pieces = Engine(ListStore(rows).series, folder, Limits()), []
    engine.stream_arrow(plan_of(engine, *select), Job(), pieces.append)
    return pa.ipc.open_stream(b"".join(pieces)).read_all()


def test_a_vendors_decimal_is_no_duration(tmp_path):
    celsius = Column("gnmi.temperature.instant", "decimal")
    store = ListStore([row(1, {celsius: Decimal("35.5")})], name=TableName("gnmi", "temperature"))
    engine, pieces = Engine(store.series, tmp_path, Limits()), []
    engine.stream_arrow(plan_of(engine, "instant", table="temperature"), Job(), pieces.append)
    assert pa.ipc.open_stream(b"".join(pieces)).read_all().to_pylist() == [{"instant": Decimal("35.5")}]


def test_arrow_has_a_column_for_each_type(tmp_path):
    table = exported([row(1, {U: 2**64 - 1}), row(2, {D: 0.5})], tmp_path, "T", "UUID", "n")
    assert table["T"].type == pa.timestamp("us", "UTC")
    assert table.drop_columns(["T", "UUID"]).to_pydict() == {"n (int)": [2**64 - 1, None], "n (double)": [None, 0.5]}


def test_arrow_has_types_that_data_frames_compute_with_and_loses_no_value(tmp_path):
    made, took = attribute("made", "string"), attribute("took", "decimal")
    schema = {marker(frozenset([(Role.TIMESTAMP, made.name)])): True}
    rows = [
        row(1, schema | {made: "1969-12-31T23:59:59.000000001Z", took: Decimal("-0.000000002"), U: 3, NAME: "1.5"}),
        row(2, schema | {made: "0001-01-01T00:00:00.000000000Z", took: Decimal(315576000000), U: 2**63, NAME: "2"}),
    ]
    table = exported(rows, tmp_path, "T", "made", "P50(took)", "SUM(n)", "SUM(name)", "MAX(made)").sort_by("T")
    instants = pa.timestamp("ns", "UTC")
    assert table.schema.types[1:6] == [instants, pa.duration("ns"), pa.int64(), pa.float64(), instants]
    assert [each.cast(pa.int64()).to_pylist() for each in table.columns[1:4]] == [
        [1 - 10**9, None],
        [-2, None],
        [3, None],
    ]
    first, second = table["(out of range)"].to_pylist()
    assert first is None
    assert list(json.loads(second).values()) == [rows[1][made], 315576000000, 2**63, rows[1][made]]


def test_a_sort_or_filter_that_names_an_operand_is_not_about_its_formula(ask):
    rows = [row(n, {tag("name"): name, attribute("x"): n}) for n, name in enumerate("abc", 1)]
    assert [each["name"] for each in ask(rows, "name", "6 / SUM(x)", sort_fields=["SUM(x)"])] == ["a", "b", "c"]
    assert ask(rows, "SUM(x) * 8 AS bits", "name", filter="SUM(x)>2") == [{"bits": 24, "name": "c"}]
    assert ask(rows, "T=60", "name", "6 / SUM(x) AS y", sort_fields=["SUM(x)"], top=1) == [
        {"T=": 0, "name": "c", "y": 2}
    ]


def test_percentiles_are_exact_for_close_tiny_and_huge_values(ask):
    rng, inf = random.Random(1), float("inf")
    groups = {
        "close": [2.0**40 + rng.randrange(300) for _ in range(200)],
        "spread": [rng.choice([-1, 0, 1]) * 10 ** rng.uniform(-300, 300) for _ in range(199)] + [inf, -inf],
        "usual": [round(rng.lognormvariate(-3, 1), 3) for _ in range(777)],
        None: [5.0],
    }
    rows = [row(1, {tag("name"): name, attribute("x", "double"): x}) for name, own in groups.items() for x in own]
    for found, own in zip(ask(rows, "name", *(f"P{p}(x)" for p in range(0, 101, 5))), groups.values(), strict=True):
        wanted = [sorted(own)[max(0, -(-len(own) * p // 100) - 1)] for p in range(0, 101, 5)]
        assert [float(found[f"P{p}(x)"]) for p in range(0, 101, 5)] == wanted
