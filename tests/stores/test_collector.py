"""Both stores behind a real collector: the same messages give the same answers, and known faults are absent."""

import json
import re
import shlex
import subprocess
from collections import Counter, defaultdict

import pytest

from pbtwist.stores.cassandra.segments import PARTITION_BYTES, Partition
from testbed.collector import BIN, Collector, http, wait_for
from tests.examples import example
from tests.stores.support import HOUR, NOON, now
from tests.support import ROOT, proto

FAULTS = """syntax = "proto3"; message Q {uint32 queue = 1; uint64 drops = 2;}
message %s {string name = 1; uint64 n = 2; double d = 3; optional string status = 4; bytes addr = 5;
  map<string, int64> m = 6; repeated Q q = 9; repeated uint32 bins = 12;}"""


def message(name, time=NOON, /, **fields):
    return proto(FAULTS % name).envelope(name, fields, time)


def deliver(collector, *messages):
    before = collector.metric("pbtwist_sink_delivered_total", sink="store")
    collector.send_tcp(*messages)
    collector.settle(before + len(messages))


def equal(name, value):
    return [[{"name": name, "value": value, "op": 1}]]


@pytest.fixture(scope="module")
def collectors(request, tmp_path_factory):
    """Each is started when first asked for, so that the embedded store's tests need no Java."""
    started = {}

    def get(store):
        if store not in started:
            flags = request.getfixturevalue("cassandra").flags("manual") if store == "cassandra" else ()
            started[store] = Collector(tmp_path_factory.mktemp(store), *flags, config='retention = "30d"').start()
        return started[store]

    yield get
    for each in started.values():
        each.kill()


@pytest.fixture(params=["embedded", "cassandra"])
def collector(request, collectors):
    return collectors(request.param)


@pytest.mark.usefixtures("cassandra")
def test_both_stores_give_equal_answers(collectors):
    messages = [
        message(
            "Same",
            NOON + n * 7_000_000,
            name=f"r{n % 7}",
            n=2**64 - 1 - n,
            d=[0.5, float("nan"), float("-inf"), -2.25][n % 4],
            addr=bytes([n % 256]),
            m={"a": -n},
            q=[{"queue": q, "drops": n * q} for q in range(n % 4)],
            bins=list(range(n % 3)),
            **({"status": "UP"} if n % 5 else {}),
        )
        for n in range(1200)
    ]
    within = {"start_time": NOON + 700_000_000, "end_time": NOON + 7_000_000_000}
    queries = [
        ("Same.Same", ["T", "Source", "name", "n", "d", "status", "addr", "bins"], {}),
        ("Same.Same", ["name", "status", "COUNT(Same)", "SUM(n)", "MAX(d)", "MIN(d)"], within),
        ("Same.Same", ["T", "n"], {"where": equal("name", "r3") + equal("status", "UP"), **within}),
        ("Same.Same.m", ["T=600", "key", "SUM(value)"], {"where": equal("name", "r1")}),
        ("Same.Same.q", ["T=3600", "name", "INCREASE(drops)", "COUNT_DISTINCT(queue)"], {}),
    ]

    def answers(collector):
        deliver(collector, *messages)
        schemas = [http(f"{collector.api}/analytics/table/StatTable.{table}/schema") for table, _, _ in queries]
        found = [sorted(map(json.dumps, collector.query(table, *select, **more))) for table, select, more in queries]
        assert all(found)
        return found, [json.loads(schema)["columns"] for _, schema in schemas]

    assert answers(collectors("cassandra")) == answers(collectors("embedded"))


def test_long_tags_are_stored_and_found(collector):
    names = [f"{n:01000}" for n in range(200)] + ["x" * 100_000]
    deliver(collector, *(message("Long", name=name, n=n) for n, name in enumerate(names)))
    assert collector.query("Long.Long", "COUNT(Long)") == [{"COUNT(Long)": 201}]
    for n in (0, 117, 200):
        assert collector.query("Long.Long", "n", where=equal("name", names[n])) == [{"n": n}]


def test_a_far_future_time_harms_no_row(collector):
    times = [now() + (25 * 366 * 24 * HOUR if n == 50 else 0) for n in range(100)]
    deliver(collector, *(message("Ahead", time, n=n) for n, time in enumerate(times)))
    assert {row["n"]: row["T"] for row in collector.query("Ahead.Ahead", "T", "n")} == dict(enumerate(times))


def test_a_common_tag_makes_no_huge_partition(collector, request):
    deliver(collector, *[message("Common", status="UP", q=[{"drops": 10**18 + q} for q in range(1000)])] * 1000)
    count = "COUNT(Common.q)"
    assert collector.query("Common.Common.q", count, where=equal("status", "UP")) == [{count: 1_000_000}]
    if "--cassandra" in collector.flags:
        sizes, batches = Counter(), defaultdict(set)
        query = "SELECT stat_attr, stretch, batch_no, data FROM manual.segments WHERE tags CONTAINS 'Common.status=UP'"
        for table, stretch, batch, data in request.getfixturevalue("cql").execute(query):
            key = table, Partition(table, 0, stretch).batches
            sizes[key] += len(data)
            batches[key].add(batch)
        assert sizes.total() > 30_000_000
        for (table, stretch), size in sizes.items():  # as they would be, had this load filled the whole stretch
            assert size / len(batches[table, stretch]) * (stretch.last - stretch.first + 1) <= PARTITION_BYTES


def test_a_row_written_after_a_drop_is_found(collector):
    deliver(collector, message("Again", name="a", n=1))
    dropped = collector.cli("drop", "--yes", "Again.Again")
    assert dropped.returncode == 0, dropped.stderr
    deliver(collector, message("Again", name="a", n=2))
    assert collector.query("Again.Again", "n", where=equal("name", "a")) == [{"n": 2}]


@pytest.mark.parametrize("store", ["embedded", "cassandra"])
def test_names_expire_and_a_query_from_time_zero_still_answers(start, store, request):
    flags = (
        request.getfixturevalue("cassandra").flags(request.getfixturevalue("keyspace")) if store != "embedded" else ()
    )
    collector = start(*flags, config='retention = "4s"')
    deliver(collector, *(message("Brief", NOON + n % 50 * HOUR, name=f"new{n}") for n in range(15_000)))

    def listed(path):
        return json.loads(http(f"{collector.api}/analytics/{path}")[1])

    assert listed("table/StatTable.Brief.Brief/column-values/Brief.name")
    wait_for(lambda: not listed("tables"), "the table to expire", every=0.2)
    deliver(collector, message("Brief", name="new7", n=1))
    assert collector.query("Brief.Brief", "name", "n") == [{"name": "new7", "n": 1}]
    assert collector.query("Brief.Brief", "n", where=equal("name", "new7")) == [{"n": 1}]


def test_the_manuals_query_finds_the_defining_example_by_tag(collectors, cassandra):
    deliver(collectors("cassandra"), example())
    manual = (ROOT / "docs" / "cassandra-layout.md").read_text()
    command, shown = re.search(r"```sh\n(cqlsh .*?)```.*?```json\n(.*?)```", manual, re.DOTALL).groups()
    _, *arguments = shlex.split(command.replace("pbtwist.", "manual."))
    output = subprocess.run(
        [BIN / "cqlsh", *arguments, cassandra.host, str(cassandra.port)], capture_output=True, text=True, check=True
    ).stdout
    segments = [json.loads(text) for text in re.findall(r"\{.*\}", output)]
    assert len(segments) == 2, output
    assert json.loads(shown) in [{k: v for k, v in each.items() if not k.startswith("_")} for each in segments]
