"""The HTTP API of a real collector."""

import csv
import json
import urllib.request
from datetime import UTC, datetime
from urllib.parse import urlencode

import pytest
from prometheus_client.parser import text_string_to_metric_families

from pbtwist import client
from pbtwist.web.api import Api
from testbed.collector import free_port, http, wait_for
from tests.support import proto
from tests.web.support import BASE, MARKUP, RATES, REPORTS, body, get

INNER = "StatTable.TestMessage.TestMessage.tm_inner"
PORTS = "StatTable.Switch.Switch.ports"


def test_contrails_own_query_runs_unchanged(filled):
    total = "SUM(TestMessage.tm_inner.tm_inner_counter)"
    query = body(INNER, "T=60", "TestMessage.tm_name", total, where=[[{"name": "Source", "value": "", "op": 7}]])
    answer = get(filled, "/analytics/query", body=query)
    assert answer == {"value": [{"T=": 120_000_000, "TestMessage.tm_name": "TestMessage", total: 3}]}


def test_an_r2_query_runs_unchanged(filled):
    query = body("StatTable.TestMessage.tm_inner", "tm_name", "MAX(tm_inner.tm_inner_counter)", "COUNT(tm_inner)")
    assert get(filled, "/analytics/query", body=query)["value"] == [
        {"tm_name": "TestMessage", "MAX(tm_inner.tm_inner_counter)": 2, "COUNT(tm_inner)": 2}
    ]


def test_an_asynchronous_query(filled):
    def begin(query):
        status, answer = http(f"{filled.api}/analytics/query", query, {"Expect": "202-accepted"})
        assert status == 202
        return json.loads(answer)["href"]

    link = begin(query := body(PORTS, "T", "port", "octets"))
    (chunk,) = wait_for(lambda: get(filled, link)["chunks"], "the answer")
    assert get(filled, link)["progress"] == 100
    assert get(filled, chunk["href"]) == get(filled, chunk["href"]) == get(filled, "/analytics/query", body=query)

    for each in (query, query | {"end_time": 1}):
        link = begin(each)
        (chunk,) = wait_for(lambda link=link: get(filled, link)["chunks"], "the answer")
        # Contrail's client takes the first and the last line as they are, and each other as a row, after any comma.
        first, *lines, last = http(filled.api + chunk["href"])[1].decode().splitlines()
        assert (first, last) == ('{"value": [', "]}")
        rows = [json.loads(line.removeprefix(",")) for line in lines]
        assert rows == get(filled, "/analytics/query", body=each)["value"]

    link = begin(body(PORTS, "port", where=[{"name": "port", "op": 8, "value": "("}]))
    wait_for(lambda: http(filled.api + link)[0] == 400, "the error")
    assert http(f"{filled.api}/analytics/query/0123")[0] == 410


def test_listings_link_to_each_other(filled):
    def follow(links, name):
        return get(filled, next(each["href"] for each in links if each["name"] == name).removeprefix(filled.api))

    tables = follow(get(filled, "/analytics"), "tables")
    assert [(each["type"], each["display_name"]) for each in tables] == [
        ("STAT", name) for name in ("Switch", "Switch.ports", "TestMessage", "TestMessage.tm_inner")
    ]
    table = follow(tables, "StatTable.Switch.Switch")
    assert {each["name"]: (each["datatype"], each["index"]) for each in follow(table, "schema")["columns"]} == {
        "T": ("int", False),
        "UUID": ("string", False),
        "Source": ("string", True),
        "Switch.name": ("string", True),
        "Switch.load": ("double", False),
    }
    assert follow(follow(follow(tables, PORTS), "column-values"), "Switch.ports.port") == [MARKUP, "eth0", "eth1"]
    assert get(filled, "/analytics/table/ports/column-values/port?to=5000") == []
    assert get(filled, f"/analytics/table/{INNER}/schema?with=span")["span"] == [123456789, 123456789]


def test_series(filled):
    first, last = filled.moments[0], filled.moments[-1]
    parameters = {"table": "ports", "from": first * 1000, "to": last * 1000, "points": 5, "top": 1}
    select = ["Switch.ports.port", "RATE(ports.octets) * 8 AS in.bps,COUNT(Switch.ports)"]
    url = f"{filled.api}/analytics/series?" + urlencode(
        parameters | {"select": select, "where": ["port=eth*", ""]}, True
    )
    with urllib.request.urlopen(url) as response:
        assert response.headers["X-Bucket-Seconds"] == "60"
        points = json.load(response)
    assert [point.pop("time") for point in points] == list(range(first // 60 * 60_000, last * 1000 + 1, 60_000))
    assert sum(point.pop("COUNT(ports)") for point in points) == REPORTS
    assert points[1:] == [{"port": "eth1", "in_bps": 24_000}] * (len(points) - 1)


def test_a_numeric_tag_in_a_series_is_a_string(filled):
    points = get(filled, "/analytics/series?table=tm_inner&from=0&select=tm_inner_status,MAX(tm_inner_counter)")
    assert [point["tm_inner_status"] for point in points] == ["1", "2"]


@pytest.mark.parametrize(
    ("path", "query", "status", "text"),
    [
        ("query", [], 400, "Expected `object`"),
        ("query", body("prots", "T"), 410, f"the nearest are:\n  {PORTS}"),
        ("query", body("ports", "SUM(octetz)"), 404, "the nearest are:\n  Switch.ports.octets"),
        ("query", body("ports", "\x1b[31m"), 404, r"'\x1b[31m'"),
        ("query", body("ports", "x" * 2_000_000), 413, "larger than"),
        ("query?format=xml", body("ports", "T"), 400, "try json or csv"),
        ("query", None, 405, "method not allowed"),
        ("export", body("ports", "T", sort=2), 400, "can't be sorted"),
        ("export", body("ports", "T", where=[{"name": "port", "op": 8, "value": "("}]), 400, "regular expression"),
        ("series?table=ports&select=port", None, 400, "needs an aggregate"),
        ("series?table=ports&selct=port", None, 400, "try select"),
        ("series?select=SUM(octets)", None, 400, "give `table`"),
        ("table/ports/column-values/prot", None, 404, "Switch.ports.port"),
        ("table/%ff/schema", None, 400, "not UTF-8"),
        ("sql", {"query": "SELECT 1"}, 400, 'such as {"sql": "SELECT 1"}'),
        ("sql", {"sql": "SELECT octetz FROM ports"}, 404, "the nearest are:\n  octets"),
        ("sql?format=csv&with=columns", {"sql": "SELECT 1"}, 400, "only for JSON"),
        ("prometheus?table=ports&select=port", None, 400, "select an aggregate"),
        ("prometheus?table=ports&select=T=60,SUM(octets)", None, 400, "can't be a label"),
        ("prometheus?table=ports&select=PERCENTILES(octets)", None, 400, "P95"),
        ("prometheus?table=ports&select=SUM(octets)+AS+in-bytes", None, 400, "can't name a gauge"),
        ("prometheus?table=ports&select=SUM(octets),SUM(octets)/2+AS+sum_octets", None, 400, "two gauges"),
        ("prometheus?select=SUM(octets)", None, 400, "give `table`"),
        ("query?format=csv&format=json", body("ports", "T"), 400, "give `format` once"),
        ("flows", None, 404, "not found"),
    ],
)
def test_errors_are_text(filled, path, query, status, text):
    got_status, got_text = http(f"{filled.api}/analytics/{path}", query)
    assert got_status == status
    assert text in got_text.decode()


def test_dropping_needs_the_whole_name(filled):
    assert http(f"{filled.api}/analytics/table/ports", method="DELETE")[0] == 400
    assert len(get(filled, "/analytics/tables")) == 4


def test_no_route_ignores_a_parameter_or_a_body(filled):
    routes = [(rule.rule, method) for rule in Api.app.url_map.iter_rules() for method in rule.methods - {"HEAD"}]
    assert len(routes) > 15
    for rule, method in routes:
        url = f"{filled.api}/analytics" + rule.replace("<name>", PORTS).replace("<column>", "port")
        status, text = http(f"{url}?user=u7", method=method)
        assert (status, b"no parameter 'user'" in text) == (400, True), rule
        assert http(url, {"where": "user=u7"}, method=method)[0] == 400, rule
    assert http(f"{filled.api}/analytics/table/{PORTS}?where=port=eth0", method="DELETE")[0] == 400
    assert http(f"{filled.api}/analytics/query?format=csv", body("ports", "T"), {"Expect": "202-accepted"})[0] == 400
    assert get(filled, "/analytics/table/ports/column-values/port?where=port=eth*&where=port!=eth0") == ["eth1"]


def test_sql_through_each_interface(filled, monkeypatch):
    text = "SELECT port, max(octets) AS top, max(T) AS at, 1 / 3 AS third FROM ports GROUP BY 1 ORDER BY 2 DESC"
    moment = datetime.fromtimestamp(filled.moments[-1], UTC)
    first = {"port": "eth1", "top": BASE + filled.moments[-1] * 3000, "at": moment, "third": 1 / 3}
    as_json = first | {"at": f"{moment:%Y-%m-%dT%H:%M:%S}.000000Z"}
    assert get(filled, "/analytics/sql", body={"sql": text})["value"][0] == as_json
    assert client.sql(text, api=filled.api).to_pylist()[0] == first
    assert (
        json.loads(filled.cli("sql", "-", "-f", "JSON", input=f"\ufeff{text};\r\n").stdout.splitlines()[0]) == as_json
    )
    assert next(csv.DictReader(filled.cli("sql", text, "-f", "csv").stdout.splitlines()))["top"] == str(first["top"])
    monkeypatch.setenv("TZ", "UTC")
    table = filled.cli("sql", f"-- The busiest\n{text}").stdout
    assert table.splitlines()[1].split() == ["eth1", str(first["top"]), *str(moment).split(), "0.333"]
    assert r"\x1b[31m" in table
    with pytest.raises(client.QueryError, match="no table 'prots'") as raised:
        client.sql("FROM prots", api=filled.api)
    assert raised.value.status == 410
    with pytest.raises(client.QueryError, match=r"no collector answers .* with api="):
        client.sql(text, api=f"127.0.0.1:{free_port()}")


def test_gauges_are_in_prometheus_format(filled):
    select = "name AS switch,ports.port,RATE(octets) * 8 AS bps,MAX(octets),LAST(name) AS who"
    status, text = http(
        f"{filled.api}/analytics/prometheus?" + urlencode({"table": "ports", "select": select, "last": "1h"})
    )
    families = list(text_string_to_metric_families(text.decode()))
    assert (status, [(each.name, each.type) for each in families]) == (
        200,
        [("bps", "gauge"), ("max_octets", "gauge"), ("who", "gauge")],
    )
    assert {(each.labels["switch"], each.labels["port"]): each.value for each in families[0].samples} == {
        ("sw1", port): rate * 8 for port, rate in RATES.items()
    }
    assert f'max_octets{{switch="sw1",port="eth0"}} {BASE + filled.moments[-1] * 1000}\n' in text.decode()
    assert {(each.labels["value"], each.value) for each in families[2].samples} == {("sw1", 1)}
    empty = http(f"{filled.api}/analytics/prometheus?table=ports&select=COUNT(*)+AS+n&where=port=none")
    assert empty == (200, b"# TYPE n gauge\n")


def test_gauges_that_are_not_finite_are_spelled_as_prometheus_reads_them(filled):
    """DuckDB's own cast would write -nan, for which Prometheus refuses the whole scrape."""
    huge = "MAX(load)" + " * 100000000000000000000000000000000000" * 9
    select = f"{huge} AS high,0 - {huge} AS low,{huge} * 0 AS neither"
    _, text = http(f"{filled.api}/analytics/prometheus?" + urlencode({"table": "Switch", "select": select}))
    assert text.decode().splitlines()[1::2] == ["high{} Infinity", "low{} -Infinity", "neither{} NaN"]


def test_queries_are_counted(filled):
    def counts():
        return [filled.metric("pbtwist_queries_total", outcome=outcome) for outcome in ("answered", "invalid")]

    before = counts()
    for field in ("T", "T", "nonsense"):
        http(f"{filled.api}/analytics/query", body("ports", field))
    assert counts() == [before[0] + 2, before[1] + 1]


def test_groups_that_lack_a_label_stay_apart_from_those_in_which_it_is_empty(start):
    collector = start()
    schema = proto(
        'syntax = "proto2"; message M { optional string a = 1; optional string b = 2; optional int32 n = 3; }'
    )
    groups = [{"a": "", "b": ""}, {"a": ""}, {"b": ""}, {}, {"a": "x"}]
    collector.send_tcp(*(schema.envelope("M", each | {"n": n}, time=0) for n, each in enumerate(groups)))
    collector.settle(len(groups))
    (family,) = text_string_to_metric_families(
        http(f"{collector.api}/analytics/prometheus?table=M&select=a,b,SUM(n)")[1].decode()
    )
    as_prometheus_reads = {each.value: {k: v for k, v in each.labels.items() if v} for each in family.samples}
    assert as_prometheus_reads == {
        0: {},
        1: {"pbtwist_absent": "b"},
        2: {"pbtwist_absent": "a"},
        3: {"pbtwist_absent": "a,b"},
        4: {"a": "x", "pbtwist_absent": "b"},
    }


def test_a_column_lists_all_its_values_unless_a_limit_is_given(start):
    collector, names = start(), [f"port{n:05}" for n in range(12_000)]
    schema = proto('syntax = "proto3"; message Rack { message P { string name = 1; } repeated P ports = 1; }')
    collector.send_tcp(*[schema.envelope("Rack", {"ports": [{"name": name} for name in names[::-1]]})] * 2)
    collector.settle(2)
    assert get(collector, "/analytics/table/ports/column-values/name") == names
    assert get(collector, "/analytics/table/ports/column-values/name?limit=3") == names[:3]
