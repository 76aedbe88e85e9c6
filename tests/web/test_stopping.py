"""Long queries and slow clients, on a million rows."""

import json
import os
import subprocess
from http.client import HTTPConnection, IncompleteRead

import pyarrow.parquet as pq
import pytest

from benchmarks.queries_data import ROUND_ROWS, TABLE, Fleet
from testbed.collector import Collector, http, wait_for
from tests.web.support import body

ROWS = 400 * ROUND_ROWS
SLOW = body(TABLE, "UUID", *(f"PERCENTILES(octets) * {n}" for n in range(1, 17)), limit=1)
WIDE = body(TABLE, "T", "UUID", "router", "name", "octets")


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    with Collector(tmp_path_factory.mktemp("large"), config="[api]\nmax_queries = 1") as collector:
        collector.fleet = Fleet()
        collector.fleet.fill(collector, ROWS)
        yield collector
        assert "Traceback" not in collector.log


def begin(collector, path, query):
    connection = HTTPConnection("127.0.0.1", collector.api_port, timeout=60)
    connection.request("POST", f"/analytics/{path}", json.dumps(query))
    return connection


def in_progress(collector, count):
    wait_for(lambda: collector.metric("pbtwist_queries_in_progress") == count, f"{count} queries in progress")


def ended(collector, outcome):
    return collector.metric("pbtwist_queries_total", outcome=outcome)


def test_an_export_has_every_row(large):
    for name in ("rows.parquet", "rows.csv"):
        assert f"Wrote {ROWS:,} rows" in large.cli("export", TABLE, "-s", "name", "speed", "-o", name).stderr
    assert pq.read_table(large.folder / "rows.parquet")["speed"].to_numpy().sum() == ROWS * 10_000
    assert (large.folder / "rows.csv").read_bytes().count(b",10000\r\n") == ROWS


def test_a_query_whose_client_has_gone_is_stopped(large):
    before = ended(large, "abandoned")
    connection = begin(large, "query", SLOW)
    in_progress(large, 1)
    connection.close()
    in_progress(large, 0)
    assert ended(large, "abandoned") == before + 1


def test_a_stalled_export_holds_up_only_other_queries(large):
    before = ended(large, "abandoned")
    export = begin(large, "export?format=csv", WIDE)
    assert export.getresponse().status == 200
    waiting = [begin(large, "query", body(TABLE, "T", end_time=1)) for _ in range(64)]
    in_progress(large, 65)

    assert http(f"{large.api}/analytics/query", WIDE)[0] == 503
    assert http(f"{large.api}/analytics/tables")[0] == 200
    large.fleet.fill(large, ROUND_ROWS)
    in_progress(large, 65)

    export.close()
    assert {connection.getresponse().status for connection in waiting} == {200}
    assert ended(large, "abandoned") == before + 1


def test_a_long_listing_holds_up_no_query(large):
    def in_shell(line):
        large.cli("shell", "--data-dir", large.data_dir, input=line).check_returncode()

    in_shell("import threading; store.gate = threading.Event(); store.span = lambda _, g=store.gate: g.wait() and None")
    listings = [HTTPConnection("127.0.0.1", large.api_port, timeout=60) for _ in range(3)]
    for connection in listings:
        connection.request("GET", "/analytics/tables?with=columns,span")
    assert large.query(TABLE.removeprefix("StatTable."), "COUNT(*)")[0]["COUNT(*)"] >= ROWS
    in_shell("del store.span; store.gate.set()")
    assert {connection.getresponse().status for connection in listings} == {200}


def test_stopping_the_collector_cuts_exports_short_and_says_so(large):
    command = [large.bin / "pbtwist", "export", TABLE, "-o", "-"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | {"PBTWIST_API": large.api}, **pipes) as export:
        assert export.stdout.read(4) == b"T,So"
        large.stop()
        assert b"broke off its answer" in export.communicate()[1]
    large.start()
    response = (connection := begin(large, "export?format=csv", WIDE)).getresponse()
    large.stop()
    with pytest.raises((IncompleteRead, ConnectionError)):
        response.read()
    connection.close()
    large.start()


def test_a_slow_query_is_stopped(large):
    large.stop()
    large.config_file.write_text('[api]\nquery_timeout = "300ms"')
    large.start()
    assert http(f"{large.api}/analytics/query", SLOW) == (504, b"the query took more than 0.3 s; narrow it\n")
    endless = "WITH RECURSIVE r(i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM r) SELECT max(i) FROM r"
    assert http(f"{large.api}/analytics/sql", {"sql": endless})[0] == 504
    in_progress(large, 0)
    assert ended(large, "too_slow") == 2
    large.fleet.fill(large, ROUND_ROWS)
