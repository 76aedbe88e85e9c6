"""Times, terms and JSON as people write them."""

import random
from contextlib import suppress
from datetime import timedelta, timezone

import pytest
from twisted.web.test.requesthelper import DummyRequest

from pbtwist.query.errors import QueryError
from pbtwist.query.request import bucket_for, parse_query
from pbtwist.query.terms import parse_conditions
from pbtwist.query.times import parse_time
from pbtwist.web.requests import series_query
from tests.query.support import NOW, ListStore, S, attribute, row, tag

MAY = 1_779_028_200 * S  # 2026-05-17 14:30 UTC


@pytest.mark.parametrize(
    ("text", "time"),
    [
        ("now", NOW),
        ("now-10m", NOW - 600 * S),
        ("-10m", NOW - 600 * S),
        (" NOW + 1h30m", NOW + 5400 * S),
        ("now-1.5d", NOW - 129_600 * S),
        ("2026-05-17T14:30:00Z", MAY),
        ("2026-05-17t14:30:00.000001z", MAY + 1),
        ("2026-05-17 14:30 UTC", MAY),
        ("2026-05-17T09:30-05:00", MAY),
        ("2026-05-17 16:30", MAY),
        ("2026/5/17 16:30", MAY),
        ("2026 May 17 16:30:00.000000", MAY),
        ("May 17, 2026 16:30", MAY),
        ("2026-05-17", MAY - 59_400 * S),
        ("0", 0),
        *((str(MAY * 1000 // 1000**power), MAY) for power in range(4)),
    ],
)
def test_times(text, time):
    assert parse_time(text, NOW, unit=None, zone=timezone(timedelta(hours=2))) == time


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("05/06/2026", "day or the month first"),
        ("now-10", "length of time"),
        ("20260517", "YYYY-MM-DD"),
        ("", "not a time"),
    ],
)
def test_unclear_times_are_refused(text, why):
    with pytest.raises(QueryError, match=why):
        parse_time(text, NOW, unit=None)


@pytest.mark.parametrize(
    ("text", "term"),
    [
        ("a=v", [1, "v"]),
        ("a = v ", [1, "v"]),
        ("a=x=y", [1, "x=y"]),
        ("a=xe-*", [7, "xe-"]),
        ("a=1<5", [3, "1", "5"]),
        ("a!=1<5", [4, "1", "5"]),
        ("a!=v", [2, "v"]),
        ("a<=5", [5, "5"]),
        ("a>=5", [6, "5"]),
        ("a~x<.*", [8, "x<.*"]),
        ("a== <b>*", [1, " <b>*"]),
        ("a!==<b>*", [2, "<b>*"]),
        ('a=="x" OR b=y', [1, '"x" OR b=y']),
        ("a == ams1", [1, "ams1"]),
        ("a == x*", [1, "x*"]),
        ('a="ams1"', [1, "ams1"]),
        ("a = ' x* OR b=1<2'", [1, " x* OR b=1<2"]),
        ("a='it's'", [1, "it's"]),
        ('a=""', [1, ""]),
        ('a="x y"<"z"', [3, "x y", "z"]),
        ("a=black and white", [1, "black and white"]),
        ("a=f(x) :)", [1, "f(x) :)"]),
        ("a>5", [10, "5"]),
        ("a < -5", [11, "-5"]),
        ("a<>5", [2, "5"]),
        ("a=~ams.*", [8, "ams.*"]),
        ('a !~ "x|y"', [12, "x|y"]),
        ("a=*time.out*", [8, r".*time\.out.*"]),
        ("a!=x*", [12, "x.*"]),
        ("a=10.0.0.0/8", [13, "10.0.0.0/8"]),
        ("a!=2001:db8::/32", [14, "2001:db8::/32"]),
        ("a=10.0.0.1/8", [1, "10.0.0.1/8"]),
        ("(a=x)", [1, "x"]),
        ("(( a~(x|[)])\\) ))", [8, "(x|[)])\\)"]),
    ],
)
def test_terms(text, term):
    ((found,),) = parse_conditions([text])
    assert list(found.values()) == ["a", *term]


@pytest.mark.parametrize(
    ("texts", "meant"),
    [
        (["a=x OR a=y"], "a x, a y"),
        (["a=x AND b=y or c='z' and d==w"], "a x b y, c z d w"),
        (["(a=x OR a=y) AND b=z"], "a x b z, a y b z"),
        (["a=x OR a=y", "b=z"], "a x b z, a y b z"),
        (["a|b=x|y"], "a x b y"),
        (["(zone)=x OR (M.(zone)=y)"], "(zone) x, M.(zone) y"),
        (["SUM(a)>1 AND (SUM(a) + SUM(b)) * 8<2"], "SUM(a) 1 (SUM(a) + SUM(b)) * 8 2"),
    ],
)
def test_terms_combine(texts, meant):
    lists = (" ".join(f"{term['name']} {term['value']}" for term in terms) for terms in parse_conditions(texts))
    assert ", ".join(lists) == meant


@pytest.mark.parametrize(
    ("text", "why"),
    [
        *((text, "write a=v") for text in ("a", "=v", "", "(=v)")),
        ("(a=x", "not closed"),
        ("(a=x) b=y", "AND or OR should come before 'b=y'"),
        ("a|b=x", "as many values as names"),
        ("(" * 5000 + "a=x", "deep"),
        (" AND ".join(["(a=x OR a=y)"] * 50), "multiplied out"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_terms(text, why):
    with pytest.raises(QueryError, match=why):
        parse_conditions([text])


def test_a_date_as_the_end_takes_in_its_day():
    query = parse_query(
        b'{"table": "M", "start_time": "2026-05-17", "end_time": "2026-05-17", "select_fields": ["n"]}', NOW
    )
    assert (query.start, query.end) == (MAY - 52_200 * S, MAY + 34_200 * S - 1)


def test_json_as_editors_save_it():
    clean = b'{"table": "M",\n"start_time": 1.7e15, "end_time": "now", "select_fields": ["n"]}'
    assert parse_query(b"\xef\xbb\xbf\r\n" + clean.replace(b"\n", b"\r\n"), NOW) == parse_query(clean, NOW)
    assert parse_query(clean, NOW).start == 1_700_000_000 * S
    for broken in (b"", clean[:-1], clean.decode().encode("utf-16"), b"[" * 100_000):
        with pytest.raises(QueryError, match="not valid JSON"):
            parse_query(broken, NOW)


@pytest.mark.parametrize(
    ("seconds", "points", "bucket"), [(0, 300, 1), (600, 120, 5), (601, 120, 10), (3e7, 100, 345_600)]
)
def test_buckets_are_round(seconds, points, bucket):
    assert bucket_for(int(seconds) * S, points) == bucket * S


def test_nonsense_is_only_ever_a_query_error(ask):
    rng = random.Random(1)
    kinds = ["int", "uint", "double", "decimal", "string", "bytes", "bool", "int[]"]
    store = ListStore(
        [row(1, {tag("a"): "x", **{attribute(kind[0] + kind[-1:].strip("]"), kind): None for kind in kinds}})]
    )
    names = ["T", "UUID", "a", "it", "ut", "de", "dl", "sg", "bs", "bl", "i", "*", "T="]
    values = [
        "",
        "1",
        "-1e999999999",
        "1e-999999999",
        "nan",
        "sNaN",
        "1_0",
        "\u0661",
        "'",
        "\0",
        "(",
        "true",
        "now-9999y",
        "0001-01-01",
        "::/0",
        "5ms",
        1.5,
        2**70,
    ]
    functions = [
        "{}",
        "{}",
        "SUM({})",
        "MIN({})",
        "RATE({})",
        "PERCENTILES({})",
        "CLASS({})",
        "LAST({})",
        "P50({}) / MAX(dl)",
        "{} - de",
        "COUNT({})",
        "T=.5",
        "T=7",
    ]
    answered = 0
    for _ in range(400):
        suffixes = ["", "", "", " * 1e18", " * -.5", " AS '"]
        select = [
            rng.choice(functions).format(rng.choice(names)) + rng.choice(suffixes) for _ in range(rng.randint(1, 3))
        ]
        term = {
            "name": rng.choice(names),
            "op": rng.randint(1, 14),
            "value": rng.choice(values),
            "value2": rng.choice(values),
        }
        late = term | {"name": rng.choice(select)}
        more = rng.choice([{"where": [term]}, {"filter": [late]}, {"top": 1}, {"sort_fields": select[:1], "top": 2}])
        with suppress(QueryError):
            ask(store, *select, **more)
            answered += 1
        request = DummyRequest([])
        request.args = {b"table": [b"M"], b"select": [field.encode(errors="replace") for field in select]}
        request.addArg(rng.choice([b"from", b"top", b"where"]), str(term["value"]).encode(errors="replace"))
        with suppress(QueryError):
            series_query(request, NOW)
    assert answered > 50
